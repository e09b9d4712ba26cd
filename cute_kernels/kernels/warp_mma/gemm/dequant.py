"""From a slab in shared memory to the operands of `mma.sync`, which `pipelines/fragments` lays out.

A warp has 32 of the tile's 128 rows of weights, as two `a` operands: an upper and a lower half.
"""

from functools import partial

import cutlass.cute as cute
import torch
from cutlass import Int32, select_

from cute_kernels.kernels.common.gemm.config import CHAIN_SLAB, SLAB
from cute_kernels.pipelines import fragments
from cute_kernels.pipelines.architectures import Feature, has
from cute_kernels.pipelines.convert import permute
from cute_kernels.pipelines.fragments import M, Words
from cute_kernels.pipelines.integers import divide
from cute_kernels.pipelines.memory import swizzled

_WARP_ROWS = 2 * M

# Selectors for `prmt`, each of which picks four of two words' bytes.
_EVEN_BYTES = 0x6420
_ODD_BYTES = 0x7531
_SWAP_WORDS = 0x4444  # to XOR into either


def mma_type(stored: torch.dtype) -> torch.dtype:
    """The type in which operands that are `stored` so are multiplied.

    Hopper only emulates e4m3, and its assembler would convert both operands again for every MMA
    that uses them. So they are widened here, once, to fp16, which is exact.
    """
    if stored is torch.float8_e4m3fn and not has(Feature.FP8_WARP_MMA):
        return torch.float16
    return stored


def as_mma_operands(operand: Words, stored: torch.dtype) -> list[Words]:
    """32 bytes of depth as the operand of one MMA, or of two if it is widened."""
    return [operand] if mma_type(stored) is stored else fragments.widened(operand, stored)


def load_weight_halves(slab: Int32, warp: Int32, byte: int, transposed: bool) -> list[Words]:
    """A warp's two `a` operands, for the 32 bytes of depth from `byte` on."""
    first_rows = [warp * _WARP_ROWS + offset for offset in (0, M)]
    if transposed:
        return [_load_transposed(slab, row, byte) for row in first_rows]
    return [fragments.load_a(partial(swizzled, slab, width=SLAB), row, byte) for row in first_rows]


def load_transposed_16_bit_halves(slab: Int32, warp: Int32, byte: int) -> list[Words]:
    """The same from the two square tiles of a `transposed_chain`."""
    lane = cute.arch.lane_idx()
    tile, first_feature = divide(warp * _WARP_ROWS, CHAIN_SLAB)
    # Matrices 0 and 1 are both runs of eight features at the first eight depths.
    depth = byte // 2 + (lane & 7) + (lane >> 4 << 3)
    features = [first_feature + offset + (lane & 8) for offset in (0, M)]
    rows = [swizzled(slab + tile * CHAIN_SLAB * SLAB, depth, 2 * each, SLAB) for each in features]
    return [fragments.load(row, transposed=True) for row in rows]


def _load_transposed(slab: Int32, feature: Int32, depth: int) -> Words:
    """An `a` operand from bytes [depth, feature], of which Hopper's `ldmatrix` transposes pairs.

    So lane 4g + t gets features 2g and 2g + 1 at two depths from each matrix, and two matrices make
    up its depths 4t to 4t + 3. For t of 2 and 3 the matrices swap parts, or the rows of one would
    meet in the swizzle's banks. A `prmt` for each word then sorts the bytes by feature.
    """
    lane = cute.arch.lane_idx()
    matrix = lane >> 3
    t = (lane >> 1) & 3  # of the lanes that will get the row which this one names
    first_of_four = depth + 16 * (matrix >> 1) + 4 * t
    pair_of_four = (matrix ^ (t >> 1)) & 1
    row = first_of_four + 2 * pair_of_four + (lane & 1)
    words = fragments.load(swizzled(slab, row, feature, SLAB), transposed=True)

    swap = Int32(select_((lane & 2) != 0, _SWAP_WORDS, 0))
    return [
        permute(words[i], words[i + 1], swap ^ selector)
        for i in (0, 2)
        for selector in (_EVEN_BYTES, _ODD_BYTES)
    ]


def holder_of_row(row: Int32, transposed: bool) -> tuple[Int32, Int32]:
    """Where the sums of one of a warp's 32 rows are: the `g` and `which` of `row_of_sums`."""
    if not transposed:
        return row & 7, row >> 3
    # `_load_transposed` puts features 2g and 2g + 1 where rows g and g + 8 would be.
    g = (row & 15) >> 1
    half = row >> 4
    return g, (half << 1) | (row & 1)
