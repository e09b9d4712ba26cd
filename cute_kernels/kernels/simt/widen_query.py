"""Widens e4m3 queries to bf16, exactly, for a cache that has 16-bit products alone.

An NVFP4 code times its scale has more digits than e4m3. A thread takes 16 channels.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import cutlass.cute as cute
import torch
from cutlass import BFloat16, if_generate

from cute_kernels.kernels.calls import AttentionCall
from cute_kernels.pipelines import pdl
from cute_kernels.pipelines.convert import widen
from cute_kernels.pipelines.integers import divide
from cute_kernels.runtime.executor import Executor, Start
from cute_kernels.runtime.launch import Launch
from cute_kernels.runtime.memory import as_int32

THREADS = 128
THREAD_WORDS = 4  # that it reads


@dataclass(frozen=True)
class WidenQuery:
    """Both `q` and `wide` are int32 [batch, token, head, word]."""

    name: str = "widen_query"

    def describe(self, arguments: Mapping[str, Any]) -> Launch:
        params = dict(arguments)
        blocks = params.pop("blocks")
        _, tokens, heads, _ = params["q"].shape
        return Launch((blocks, 1, 1), THREADS, {**params, "tokens": tokens, "heads": heads})

    def run(self, params: Mapping[str, Any]) -> None:
        pdl.let_next_kernel_start()
        pdl.wait_for_inputs()
        thread = cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0]

        def widen_channels() -> None:
            row, thread_in_row = divide(thread, params["threads_per_row"])
            token, head = divide(row, params["heads"])
            index = (*divide(token, params["tokens"]), head)
            word = thread_in_row * THREAD_WORDS
            codes = params["q"].load((*index, word), THREAD_WORDS)
            params["wide"].store((*index, 2 * word), widen(codes, torch.float8_e4m3fn, BFloat16))

        if_generate(thread < params["threads"], widen_channels)


def prepare(executor: Executor, call: AttentionCall) -> tuple[Start, AttentionCall]:
    """Return the launch, and the call that takes its result. That keeps its `q_scale`."""
    ((name, q),) = call.q.items()
    wide = executor.empty(q.shape, torch.bfloat16)
    words = as_int32(q)
    threads = words.numel() // THREAD_WORDS
    start = executor.prepare(
        WidenQuery(),
        q=words,
        wide=wide.view(torch.int32),
        threads=threads,
        threads_per_row=words.shape[-1] // THREAD_WORDS,
        blocks=cute.ceil_div(threads, THREADS),
    )
    q_scale = 1.0 if call.q_scale is None else call.q_scale
    return start, replace(call, q={name: wide}, q_scale=q_scale)
