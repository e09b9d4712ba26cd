"""Block scales that are powers of two, which a pair's MMAs apply themselves.

The sums then stay in TMEM for the whole depth. The input warps, which have no other work, put both
operands' exponents where the MMAs read them. A stage has those of a *group*: the four slabs whose
bytes make a word. Groups count from slab 0, so a CTA of a split may use only part of one.
"""

from collections.abc import Iterator

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from cute_kernels.kernels.common.gemm.block_scales import BlockScales
from cute_kernels.kernels.common.gemm.config import PAIR
from cute_kernels.kernels.common.gemm.cta import CtaWork, WeightTile
from cute_kernels.kernels.sm100.gemm.cta import Cta
from cute_kernels.pipelines import pdl
from cute_kernels.pipelines.integers import ceil_div, divide
from cute_kernels.pipelines.loops import nonempty_range
from cute_kernels.pipelines.sm100 import mma, scaled_mma
from cute_kernels.pipelines.sm100.scaled_mma import A_COLUMNS, B_COLUMNS, WORD_SCALES

_WARP_SIZE = cute.arch.WARP_SIZE


def store_scale_factors(cta: Cta) -> None:
    """The input warps' role. Each of them does the same, for its own quarter of TMEM."""
    pdl.wait_for_inputs()
    for work in cta.all_work(side=0):
        for (tile,) in work.passes():
            _store_for_pass(cta, work, tile)
    cta.operator.after_input_stages()
    cta.scale_factors.drain()  # the MMA issuer's last commit must land before the CTA exits


def multiply_scaled(cta: Cta, work: CtaWork) -> None:
    """The MMA issuer's pass."""
    with cta.accumulators.acquire() as accumulator:
        for group in _groups(work):
            first = cutlass.max(group * WORD_SCALES, work.first_slab)
            end = cutlass.min((group + 1) * WORD_SCALES, work.end_slab)
            with cta.scale_factors.wait() as scales:
                for slab in nonempty_range(first, end):
                    with cta.activations.wait() as tokens, cta.weights.wait() as weights:
                        scaled_mma.multiply(
                            accumulator.address,
                            mma.KMajor(tokens.address),
                            mma.KMajor(weights.address),
                            scales.address,
                            byte=slab & (WORD_SCALES - 1),
                            n=PAIR * work.product.rows,
                            accumulate=slab > work.first_slab,
                        )


def _groups(work: CtaWork) -> Iterator[Int32]:
    first, _ = divide(work.first_slab, WORD_SCALES)
    return nonempty_range(first, ceil_div(work.end_slab, WORD_SCALES))


def _store_for_pass(cta: Cta, work: CtaWork, tile: WeightTile) -> None:
    """The `tile` is the pair's first. The second has the rows that follow it."""
    product = tile.product
    assert isinstance(product.scales, BlockScales) and product.activation_scales is not None
    item = work.item
    lane = cute.arch.lane_idx()
    columns = [cutlass.min(i * _WARP_SIZE + lane, item.tokens - 1) for i in range(A_COLUMNS)]

    # The weights have few blocks. Four lanes load a group's bytes for each, and pass the word on.
    block, byte = divide(lane, WORD_SCALES)
    first_block = product.block_of(tile.first_row)
    last_block = product.block_of(tile.first_row + PAIR * product.rows - 1)
    loaded_row = product.scales.row(cutlass.min(first_block + block, last_block))
    blocks = [product.block_of(tile.first_row + i * _WARP_SIZE + lane) for i in range(B_COLUMNS)]
    source_lanes = [(each - first_block) * WORD_SCALES for each in blocks]

    for group in _groups(work):
        of_tokens = [product.activation_scales.load((group, item.token + each)) for each in columns]
        slab = cutlass.min(group * WORD_SCALES + byte, work.end_slab - 1)
        word = loaded_row.exponent(loaded_row.fetch(slab)) << (8 * byte)
        for distance in (1, 2):
            word |= cute.arch.shuffle_sync_bfly(word, distance)
        of_weights = [cute.arch.shuffle_sync(word, source) for source in source_lanes]
        with cta.scale_factors.acquire() as stage:
            scaled_mma.store_scales(stage.address, of_tokens, of_weights)
