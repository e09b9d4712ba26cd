"""`sglang.Engine` as a user starts it, with a process for each rank, and each rank's kernels in ptxcheck."""

import os
import sys
from pathlib import Path

from tests.engines.sglang import on_cpu, server  # isort: skip

from sglang.srt.entrypoints.engine import Engine
from sglang.srt.managers.scheduler import run_scheduler_process

import ptxcheck
from tests.engines.harness import free_port
from tests.engines.sglang.answers import TOP, Answer


def scheduler(*args, **kwargs):
    """SGLang kills its ranks, so each writes its launches down as they end."""
    with Path(os.environ["LAUNCHES"], str(os.getpid())).open("w", buffering=1) as file:

        def note(kernel, done, clusters):
            if done == clusters:
                print(kernel, file=file)

        with ptxcheck.checking(sms=server.SMS, progress=note):
            run_scheduler_process(*args, **kwargs)


class CheckedEngine(Engine):
    run_scheduler_process_func = staticmethod(scheduler)


def generate(path, prompt, tokens, **options):
    sys.modules["__main__"] = on_cpu  # a spawned process imports that first
    with CheckedEngine(model_path=path, nccl_port=free_port(), **server.OPTIONS | options) as engine:
        sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
        result = engine.generate(input_ids=prompt, sampling_params=sampling, return_logprob=True, top_logprobs_num=TOP)
    tops = result["meta_info"]["output_top_logprobs"]
    top_tokens = [[token for _, token, _ in top] for top in tops]
    return Answer(prompt, result["output_ids"], top_tokens, [[value for value, _, _ in top] for top in tops])
