"""The workloads reach every kernel and nearly every branch, and breaking a kernel makes them fail."""

import dataclasses
import functools
import importlib
import inspect
import operator
import pkgutil
import re
from collections import defaultdict

import pytest

import cute_kernels.kernels
import ptxcheck
from cute_kernels.runtime.launch import TensorMap, map_leaves
from scripts.mutants import mutants, source_text
from scripts.replay import record
from scripts.workloads import WORKLOADS
from tests.accuracy import same_bits
from tests.kernels.audit import audit

BY_NAME = {workload.name: workload for workload in WORKLOADS}


def kernel_classes():
    names = (module.name for module in pkgutil.walk_packages(cute_kernels.kernels.__path__, "cute_kernels.kernels."))
    classes = {kind for name in names for _, kind in inspect.getmembers(importlib.import_module(name), inspect.isclass)}
    return {kind for kind in classes if hasattr(kind, "describe") and not inspect.isabstract(kind)}


def test_every_kernel_is_in_a_workload(monkeypatch):
    prepared, prepare = set(), ptxcheck.Session.prepare

    def spy(session, kernel, **arguments):
        prepared.add(type(kernel))
        return prepare(session, kernel, **arguments)

    monkeypatch.setattr(ptxcheck.Session, "prepare", spy)
    for workload in WORKLOADS:
        with ptxcheck.checking(sms=workload.sms, execute=False):
            workload.call()
    assert prepared == kernel_classes()


def test_workloads_take_both_sides_of_95_percent_of_each_kernels_branches():
    launches = defaultdict(list)
    for seed, workload in enumerate(WORKLOADS):
        with ptxcheck.checking(seed, sms=workload.sms) as report:
            workload.call()
        for launch in report.launches:
            audit(launch)
            launches[launch.binary].append(launch.branches)

    short = {}
    for binary, runs in launches.items():
        one_sided = [line for line in runs[0] if functools.reduce(operator.or_, (run[line] for run in runs)) != 3]
        if len(one_sided) > 0.05 * len(runs[0]):
            short[str(binary.ptx)] = (len(runs[0]), one_sided)
    assert not short


@pytest.mark.parametrize("name", ["output on a cluster", "prolog on one SM", "decode on one SM"])
def test_removing_any_mbarrier_wait_is_caught(name):
    replay = record(BY_NAME[name])[-1]
    waits = [mutant for mutant in mutants(replay.ptx) if mutant.statement.opcode.startswith("mbarrier.try_wait")]
    by_source_line = {mutant.statement.source: mutant for mutant in waits}  # `make mutate` tries every unrolled copy
    assert len(by_source_line) >= 7
    assert replay.failure(replay.ptx, seed=1) is None
    assert [source for source, mutant in by_source_line.items() if not replay.failure(mutant.apply(replay.ptx))] == []


def test_fault_names_the_kernel_the_warps_and_both_source_lines():
    def skip_the_wait_for_a_free_key_stage(kernel, ptx, launch):
        for mutant in mutants(ptx):
            if "try_wait" in mutant.statement.opcode and "keys.acquire()" in source_text(mutant.statement):
                ptx = mutant.apply(ptx)
        return ptx, launch

    with ptxcheck.checking(sms=1, edit=skip_the_wait_for_a_free_key_stage), pytest.raises(ptxcheck.Fault) as caught:
        BY_NAME["decode on one SM"].call()
    headline, *accesses = str(caught.value).splitlines()
    assert headline.startswith("mla_decode: race")
    assert len(accesses) == 2
    for access in accesses:
        assert re.search(r"CTA .* warp \d+ at PTX line \d+ \(tcgen05.*narrow/kernel.py:\d+$", access)


@pytest.mark.parametrize("name", ["output on one SM", "prolog on one SM", "decode on one SM"])
def test_changing_a_swizzle_gives_a_wrong_answer(name):
    def unswizzle_first_map(kernel, ptx, launch):
        first = next(iter(launch.flat_params().values()))
        params = map_leaves(
            lambda param: dataclasses.replace(param, swizzle=0) if param is first else param, launch.params
        )
        return ptx, dataclasses.replace(launch, params=params) if isinstance(first, TensorMap) else launch

    results = []
    for edit in (None, unswizzle_first_map):
        with ptxcheck.checking(sms=1, edit=edit):
            result = BY_NAME[name].call()
        results.append(result[0] if isinstance(result, tuple) else result)
    assert not same_bits(*results)
