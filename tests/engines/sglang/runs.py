"""Calls a function of `scenarios` in a new process. SGLang is imported once, in a process that the others fork from."""

import multiprocessing
import pkgutil
from concurrent.futures import ProcessPoolExecutor

SCENARIOS = "tests.engines.sglang.scenarios"


def run(name, *args, **kwargs):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([SCENARIOS])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_call, name, args, kwargs).result()


def _call(name, args, kwargs):
    return pkgutil.resolve_name(f"{SCENARIOS}:{name}")(*args, **kwargs)
