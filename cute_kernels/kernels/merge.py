"""Merges attention states in a fixed order. A state is an LSE, and values that are normalised by their own sum."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Float32, Int32, Vector, select_

from cute_kernels.kernels.softmax import LOG2_E, NO_KEY_YET, exp2, log2
from cute_kernels.runtime.executor import Executor
from cute_kernels.runtime.launch import Launch
from pipelines import pdl
from pipelines.memory import GlobalTensor, Registers, TensorArgument, vector

State = tuple[Float32, Vector]
_CHANNELS_A_THREAD = 4
_FIRST_PARTS, _PARTS_AT_ONCE = 4, 8  # whose loads are in flight together. In a large batch the first few are all


def merge(states: Sequence[State]) -> State:
    """An empty state has an LSE of -inf and finite values."""
    top = reduce(cute.arch.fmax, (lse for lse, _ in states), Float32(NO_KEY_YET))
    weights = [exp2((lse - top) * LOG2_E) for lse, _ in states]
    total = sum(weights[1:], weights[0])
    inverse = Float32(select_(total == 0, 0.0, cute.arch.rcp_approx(total)))
    terms = [[weight * x for x in values.to_elements()] for weight, (_, values) in zip(weights, states, strict=True)]
    merged = [sum(others, first) * inverse for first, *others in zip(*terms, strict=True)]
    return top + log2(total) * math.log(2), vector(merged)


@dataclass(frozen=True)
class Splits:
    """The partial results of split-KV attention. Each worker may open one split row tile and continue another."""

    values: TensorArgument  # [opens, worker, row, channel]
    lse: TensorArgument
    records: TensorArgument  # [worker, row, 4]: how many parts follow the one that it opened, and the output's index
    step: Int32  # from the worker with one part to the worker with the next

    @classmethod
    def allocate(
        cls, executor: Executor, teams: int, team_size: int, rows: int, channels: int, dtype: torch.dtype
    ) -> "Splits":
        shape = (teams * team_size, rows)
        values, lse = executor.empty((2, *shape, channels), dtype), executor.empty((2, *shape), torch.float32)
        return cls(values, lse, executor.empty((*shape, 4), torch.int32), team_size)


@dataclass(frozen=True)
class MergeSplits:
    """One CTA for each record."""

    channels: int
    name: str = "merge_splits"

    def describe(self, arguments: Mapping[str, Any]) -> Launch:
        params = {name: arguments[name] for name in ("splits", "out", "lse")}
        workers, rows, _ = arguments["splits"].records.shape
        return Launch((workers, rows, 1), self.channels // _CHANNELS_A_THREAD, params)

    def run(self, params: Mapping[str, Any]) -> None:
        pdl.let_next_kernel_start()
        pdl.wait_for_inputs()
        _merge_row(params["splits"], params["out"], params["lse"])


@cute.jit
def _merge_row(splits: cutlass.Constexpr, out: cutlass.Constexpr[GlobalTensor], lse: cutlass.Constexpr) -> None:
    cta, row, _ = cute.arch.block_idx()
    channel = cute.arch.thread_idx()[0] * _CHANNELS_A_THREAD
    followers, *index = splits.records.load((cta, row, 0), 4).to_elements()
    if followers > 0:
        load = partial(_load_parts, splits, cta, row, channel, followers)
        lse_so_far, values = merge(load(0, _FIRST_PARTS))
        so_far = Registers.holding(lse_so_far, *values.to_elements())
        for first in cutlass.range(_FIRST_PARTS, followers + 1, _PARTS_AT_ONCE, unroll=1):
            _add_parts(so_far, load(first, _PARTS_AT_ONCE))
        out.store((*index, channel), vector(so_far.get()[1:]))
        if channel == 0:
            lse.store(index, so_far.get()[0])


def _load_parts(
    splits: Splits, cta: Int32, row: Int32, channel: Int32, last: Int32, first: int | Int32, count: int
) -> list[State]:
    states = []
    for part in (first + i for i in range(count)):
        index, exists = (Int32(part == 0), cta + part * splits.step, row), part <= last
        lse = Float32(select_(exists, splits.lse.load_if(exists, index), -Float32.inf))
        states.append((lse, splits.values.load_if(exists, (*index, channel), _CHANNELS_A_THREAD).to(Float32)))
    return states


def _add_parts(so_far: Registers, parts: list[State]) -> None:
    lse, *values = so_far.get()
    lse, merged = merge([(lse, vector(values)), *parts])
    so_far.set(lse, *merged.to_elements())
