"""Σ weight · relu(product) over one token's heads, for a warp's 32 keys.

The products come as `mma.sync` leaves them, on both back ends. Of each block of eight heads, lane
4g + t has heads 2t and 2t + 1, for the keys g, g + 8, g + 16 and g + 24. So a lane loads only a
quarter of the weights. With a key to each thread, those loads would fill the shared-memory port.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Float32, Int32, select_

from cute_kernels.pipelines import floats
from cute_kernels.pipelines.memory import WORD_BYTES, Registers, load_shared
from cute_kernels.pipelines.roles import warp_in_group

QUAD = 4  # lanes that share their four keys
BLOCK_HEADS = 8
_LANE_HEADS = BLOCK_HEADS // QUAD


def own_key() -> Int32:
    """Return the key of the tile whose sum a thread gets. Lane 4g + t has its warp's g + 8t."""
    lane = cute.arch.lane_idx()
    return warp_in_group() * cute.arch.WARP_SIZE + (lane >> 2) + 8 * (lane & (QUAD - 1))


@dataclass(frozen=True)
class HeadSum:
    sums: Registers  # for each of the lane's keys, over its even heads and its odd ones

    @classmethod
    def of_none(cls) -> "HeadSum":
        return cls(Registers.holding(*[Float32(0)] * (QUAD * _LANE_HEADS)))

    def add(self, products: Sequence[Float32], weights: Int32, column: Int32) -> None:
        """Add the block of heads from `column` on. `weights` is the address of the item's."""
        own_column = column + _LANE_HEADS * (cute.arch.lane_idx() & (QUAD - 1))
        pair = load_shared(weights + own_column * WORD_BYTES, Float32, _LANE_HEADS).to_elements()
        positive = [_relu(product) for product in products]
        self.sums.set(*floats.multiply_add(positive, list(pair) * QUAD, self.sums.get()))

    def of_own_key(self) -> Float32:
        """Sum over the quad. At each step a lane keeps half of its keys, and trades the others."""
        sums = self.sums.get()
        values = [even + odd for even, odd in zip(sums[::2], sums[1::2], strict=True)]
        for bit in (1, 2):
            keeps_odd = (cute.arch.lane_idx() & bit) != 0
            halved = []
            for even, odd in zip(values[::2], values[1::2], strict=True):
                kept = Float32(select_(keeps_odd, odd, even))
                sent = Float32(select_(keeps_odd, even, odd))
                halved.append(kept + cute.arch.shuffle_sync_bfly(sent, bit))
            values = halved
        return values[0]


def _relu(value: Float32) -> Float32:
    """Keep a NaN, so that a damaged key ranks last whatever the signs of the weights."""
    code = "max.NaN.f32 {$w0}, {$r0}, 0f00000000;"
    return cute.arch.inline_ptx(code, write_only_types=[Float32], read_only_args=[value])
