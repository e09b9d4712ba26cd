"""Twins: two neighbouring KV heads of up to 64 channels, which share a tile.

A tile costs as much for 64 channels as for 128. So two such heads lie side by side in each chunk,
and the schedule sees one KV head that has the query heads of both.

- Each twin is a group of K, with its own scores for all the rows. A row takes those of its twin.
- There is one P, in which a row has its twin's scale of V.
- PV gives each row the channels of both twins, and the epilogue stores the right half.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import cutlass.cute as cute
import torch
from cutlass import Boolean, Float32, Int32, select_

from cute_kernels.kernels.calls import AttentionCall
from cute_kernels.kernels.common.decode.chunks import TWIN_CHANNELS
from cute_kernels.kernels.common.split_kv import Item, Schedule
from cute_kernels.pipelines.reduce import lanes_where


def serve(call: AttentionCall) -> bool:
    """Return whether a call's heads can be twins.

    Their scales of V may lie further apart than an fp16 P reaches. And a row's bits follow the
    larger of the two, which a batch-invariant call does not allow.
    """
    parts = call.row.parts
    is_narrow = all(part.channels <= TWIN_CHANNELS and part.groups == 1 for part in parts)
    is_narrow &= not call.row.has_blocks
    has_range = call.dtype is not torch.float16 or not call.row.value.element.is_quantised
    return is_narrow and has_range and call.kv_heads % 2 == 0 and call.may_split_keys


@dataclass(frozen=True)
class TwinRows:
    """Which of an item's rows belong to the second twin."""

    bits: Int32

    @classmethod
    def of(cls, schedule: Schedule, item: Item) -> "TwinRows":
        (_, _, head), _ = schedule.row(item, cute.arch.lane_idx())
        in_group = head - item.kv_head * schedule.group
        return cls(lanes_where(2 * in_group >= schedule.group))

    def is_second(self, row: int | Int32) -> Boolean:
        return (self.bits >> row) & 1 != 0

    def choose(self, first: Sequence[Float32], second: Sequence[Float32]) -> list[Float32]:
        """Return each row's value from its own twin's list."""
        pairs = enumerate(zip(first, second, strict=True))
        return [Float32(select_(self.is_second(row), b, a)) for row, (a, b) in pairs]
