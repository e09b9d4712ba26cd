"""The scratch in which the scorer leaves a chunk's scores for the selector.

A row of it holds *levels*. Level 0 has a score for each key, and each value of a higher level is
the maximum of eight below. The scorer writes levels 0 and 1, and the selector any others:

    ... level 2 | level 1 | level 0

Every score is finite, so that the selector can compare by subtracting. -inf pads a level's end.
"""

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64, select_

from cute_kernels.kernels.common.indexer.heads import QUAD
from cute_kernels.pipelines.memory import WORD_BYTES, GlobalTensor, TensorArgument
from cute_kernels.reference.indexer import FP32_MAX

FAN_BITS = 3
FAN = 1 << FAN_BITS  # values under one maximum. They fill a sector
LOWEST = -FP32_MAX  # of a score
PADDING = -float("inf")


def level_start(width: int | Int32, level: int | Int32) -> int | Int32:
    """A level starts a quarter of its own length in, on a sector. The higher ones fit before it."""
    return (width >> (FAN_BITS * level + 2)) & -FAN


@dataclass(frozen=True)
class Scores:
    values: TensorArgument  # fp32 [row of the chunk, `row_length`]
    width: Int32  # the keys that a row has room for, in whole tiles

    @staticmethod
    def row_length(width: int) -> int:
        return width + width // 4

    def level(self, row: Int32, level: int | Int32) -> GlobalTensor:
        """Return one level of a row."""
        start = level_start(self.width, level)
        row_values = self.values.part((row,))
        address = row_values.address + Int64(start) * WORD_BYTES
        return GlobalTensor(Float32, address, strides=(1,))

    def store(
        self, row: Int32, position: Int32, score: Float32, is_seen: Boolean, exists: Boolean
    ) -> None:
        """Write the scores of a warp's 32 keys, one from each lane as in `own_key`."""
        finite = finite_score(score, exists)
        value = Float32(select_(is_seen, finite, PADDING))
        self.level(row, 0).store((position,), value)
        for bit in range(FAN_BITS):
            value = cute.arch.fmax(value, cute.arch.shuffle_sync_bfly(value, QUAD << bit))
        is_first = cute.arch.lane_idx() < QUAD
        self.level(row, 1).store_bits_if(is_first, (position >> FAN_BITS,), value)


def finite_score(score: Float32, exists: Boolean) -> Float32:
    """Clamp to fp32's range. A missing key gets the lowest score, as a NaN does from `max`."""
    score = Float32(select_(exists, score, LOWEST))
    code = "max.f32 {$w0}, {$r0}, 0fFF7FFFFF; min.f32 {$w0}, {$w0}, 0f7F7FFFFF;"
    return cute.arch.inline_ptx(code, write_only_types=[Float32], read_only_args=[score])
