"""Merges the splits of split-KV attention in a fixed order: one CTA a query row, four channels a thread."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, select_

from cute_kernels.runtime.launch import Launch
from pipelines import pdl
from pipelines.integers import divide
from pipelines.loops import nonempty_range
from pipelines.memory import GlobalTensor, Registers, vector
from pipelines.reduce import warp_max


@dataclass(frozen=True)
class MergeSplits:
    channels: int
    name: str = "merge_splits"

    def describe(self, arguments: Mapping[str, Any]) -> Launch:
        splits, batch, tokens, heads = arguments["partial_lse"].shape
        params = {**arguments, "splits": splits, "tokens": tokens, "heads": heads}
        return Launch((batch * tokens * heads, 1, 1), self.channels // 4, params)

    def run(self, params: Mapping[str, Any]) -> None:
        pdl.let_next_kernel_start()
        pdl.wait_for_inputs()
        _Merge(**params).merge_row()


@dataclass(frozen=True)
class _Merge:
    partial: GlobalTensor  # [split, batch, token, head, channel], each normalised by its own sum
    partial_lse: GlobalTensor
    out: GlobalTensor
    lse: GlobalTensor
    splits: Int32
    tokens: Int32
    heads: Int32

    @cute.jit
    def merge_row(self) -> None:
        row, channel = cute.arch.block_idx()[0], cute.arch.thread_idx()[0] * 4
        token, head = divide(row, self.heads)
        index = (*divide(token, self.tokens), head)

        lane_top = Registers.holding(Float32(-Float32.inf))
        for first in nonempty_range(0, self.splits, 32):
            own_split = cutlass.min(first + cute.arch.lane_idx(), self.splits - 1)
            lane_top.set(cute.arch.fmax(*lane_top.get(), self.partial_lse.load((own_split, *index))))
        top = warp_max(*lane_top.get())

        sums = Registers.holding(*[Float32(0)] * 5)  # of the weights, then of the four weighted channels
        for split in nonempty_range(0, self.splits):
            lse = self.partial_lse.load((split, *index))
            if lse != -Float32.inf:  # a split without keys has no partial result
                weight = cute.math.exp2((lse - top) * math.log2(math.e), fastmath=True)
                terms = (1.0, *self.partial.load((split, *index, channel), 4).to_elements())
                sums.set(*[so_far + weight * term for so_far, term in zip(sums.get(), terms, strict=True)])

        total, *merged = sums.get()
        self.out.store((*index, channel), vector(merged) * Float32(select_(total == 0, 0.0, 1 / total)))
        if channel == 0:
            self.lse.store(index, top + cute.math.log2(total, fastmath=True) * math.log(2))
