"""Merges two attention results whose keys were disjoint. A thread takes eight channels."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32, Vector, select_

from cute_kernels.kernels.calls import AttentionState, MergeCall
from cute_kernels.kernels.common.states import merge
from cute_kernels.pipelines import pdl
from cute_kernels.pipelines.integers import divide
from cute_kernels.pipelines.memory import vector
from cute_kernels.runtime.executor import Executor, Start
from cute_kernels.runtime.launch import Launch

THREADS = 128
THREAD_CHANNELS = 8  # 16 bytes of 16-bit values


@dataclass(frozen=True)
class MergeStates:
    name: str = "merge_states"

    def describe(self, arguments: Mapping[str, Any]) -> Launch:
        params = dict(arguments)
        blocks = params.pop("blocks")
        _, inner, heads = params["merged"].lse.shape
        return Launch((blocks, 1, 1), THREADS, {**params, "inner": inner, "heads": heads})

    def run(self, params: Mapping[str, Any]) -> None:
        pdl.let_next_kernel_start()
        pdl.wait_for_inputs()
        _MergeStatesThread(**params).run()


@dataclass(frozen=True)
class _MergeStatesThread:
    a: AttentionState
    b: AttentionState
    merged: AttentionState
    threads: Int32  # that have a row
    threads_per_row: Int32
    inner: Int32
    heads: Int32

    @cute.jit
    def run(self) -> None:
        thread = cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0]
        if thread < self.threads:
            row, thread_in_row = divide(thread, self.threads_per_row)
            token, head = divide(row, self.heads)
            index = (*divide(token, self.inner), head)
            channel = thread_in_row * THREAD_CHANNELS
            lse, values = merge([_load(self.a, index, channel), _load(self.b, index, channel)])
            self.merged.out.store((*index, channel), values)
            if thread_in_row == 0:
                self.merged.lse.store(index, lse)


def _load(
    state: AttentionState, index: tuple[Int32, ...], channel: Int32
) -> tuple[Float32, Vector]:
    """Return a row's LSE and the thread's values, or -inf and zeros if the row had no keys."""
    lse = state.lse.load(index)
    loaded = state.out.load((*index, channel), THREAD_CHANNELS).to(Float32)
    # Either infinity marks such a row. Its values may be unwritten, and a weight of zero would not
    # clear a NaN.
    is_empty = (lse == Float32.inf) | (lse == -Float32.inf)
    values = [Float32(select_(is_empty, 0.0, value)) for value in loaded.to_elements()]
    return Float32(select_(is_empty, -Float32.inf, lse)), vector(values)


def prepare(executor: Executor, call: MergeCall) -> list[Start]:
    channels = call.a.out.shape[-1]
    if channels % THREAD_CHANNELS or channels == 0:
        raise ValueError(
            f"out_a has {channels} channels; "
            f"the kernel needs a positive multiple of {THREAD_CHANNELS}"
        )
    threads_per_row = channels // THREAD_CHANNELS
    threads = call.merged.lse.numel() * threads_per_row
    if threads == 0:
        return []
    start = executor.prepare(
        MergeStates(),
        a=call.a,
        b=call.b,
        merged=call.merged,
        threads=threads,
        threads_per_row=threads_per_row,
        blocks=cute.ceil_div(threads, THREADS),
    )
    return [start]
