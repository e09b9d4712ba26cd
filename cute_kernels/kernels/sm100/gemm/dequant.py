"""The role that turns 8-bit weights into bf16, in place of the input warps' own.

The activations then stay as they are. Nothing has to quantise them, in this launch or ahead of it,
and the sums stay in TMEM for the whole depth. A scale for each row is left to the epilogue.

A block's scale is applied here: exactly, if it is a power of two. Another is rounded to bf16, and
so is each product, which errs about a tenth as much as rounding the activations to e4m3 would. fp16
lacks the range for that, and for activations that are smoothed or not yet normalised.

Thread t takes row t to TMEM lane t, from which the MMA reads its A operand.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Boolean, Float32, Int32, Vector, if_generate, select_

from cute_kernels.kernels.common.converter import SwizzledTile
from cute_kernels.kernels.common.gemm.block_scales import BlockScales
from cute_kernels.kernels.common.gemm.config import SLAB
from cute_kernels.kernels.common.gemm.cta import CtaWork, WeightTile
from cute_kernels.kernels.sm100.gemm.cta import Cta
from cute_kernels.pipelines.convert import scale_pairs, widen
from cute_kernels.pipelines.loops import after, lane_after, nonempty_range
from cute_kernels.pipelines.memory import Registers, vector
from cute_kernels.pipelines.roles import thread_in_group, warp_in_group
from cute_kernels.pipelines.sm100 import tmem

_BATCH = 16  # slabs whose scales a warp loads together: one for each lane of half of it
_STEP_WORDS = 8  # of a row, which a thread converts at a time


def dequantise_weights(cta: Cta) -> None:
    """It reads only constants, so it fills its ring while the previous kernel still runs."""
    for work in cta.all_work(cta.side):
        for tiles in work.passes():
            if cta.config.block_scales and not work.product.chained:
                _dequantise_pass(cta, work, tiles)
            else:
                # Chained weights have 16 bits, and come this way so their ring keeps one consumer.
                ahead = Registers.holding(*_read_next_slab(cta))
                for slab in work.slabs():
                    _move_slabs(cta, work, ahead, slab, [None] * len(tiles))
            _hand_over(cta)
    cta.widened.drain()  # the MMA issuer's last commit must land before the CTA exits


def _dequantise_pass(cta: Cta, work: CtaWork, tiles: Sequence[WeightTile]) -> None:
    # Or what follows from it would be hoisted out of the loops over items and passes, and spill.
    lane = lane_after(work.item.token + tiles[0].first_row)
    tables = [_WarpScales.of(tile, lane) for tile in tiles]

    def load_batch(first: Int32) -> list[Int32]:
        slab = cutlass.min(first + (lane & (_BATCH - 1)), work.end_slab - 1)
        # An address that is kept takes two registers for each tile, and three tiles would spill.
        return [table.scales.row(after(first, table.block)).fetch(slab) for table in tables]

    # A scale may have to queue behind the weights for HBM, so it is asked for a batch ahead.
    next_batch = Registers.holding(*load_batch(work.first_slab))
    ahead = Registers.holding(*_read_next_slab(cta))
    for first in nonempty_range(work.first_slab, work.end_slab, _BATCH):
        fetched = zip(tables, next_batch.get(), strict=True)
        batches = [table.scales.row(table.block).value(each) for table, each in fetched]
        next_batch.set(*load_batch(first + _BATCH))
        for i in nonempty_range(0, cutlass.min(_BATCH, work.end_slab - first)):
            pairs = zip(tables, batches, strict=True)
            scales = [cute.arch.shuffle_sync(each, table.first_lane + i) for table, each in pairs]
            _move_slabs(cta, work, ahead, first + i, scales)


def _move_slabs(
    cta: Cta, work: CtaWork, ahead: Registers, slab: Int32, scales: Sequence[Float32 | None]
) -> None:
    """Convert one slab of each joined product."""
    for index, scale in enumerate(scales):
        is_first = slab == work.first_slab if index == 0 else False
        is_last = slab + 1 == work.end_slab if index == len(scales) - 1 else False
        _move_slab(cta, work, ahead, scale, is_first, is_last)


class _WarpScales(NamedTuple):
    """A warp's 32 rows of weights lie in at most two blocks. Half of it loads each one's scales."""

    scales: BlockScales
    block: Int32  # whose scales this lane loads
    first_lane: Int32  # of the half that loads the scales of this lane's own row

    @classmethod
    def of(cls, tile: WeightTile, lane: Int32) -> "_WarpScales":
        product = tile.product

        def feature_of(lane: int | Int32) -> Int32:
            """Rows past the tile count as its last."""
            row = warp_in_group() * cute.arch.WARP_SIZE + lane
            return tile.first_row + cutlass.min(row, product.rows - 1)

        loaded = feature_of(Int32(select_(lane < _BATCH, 0, cute.arch.WARP_SIZE - 1)))
        is_in_first = product.block_of(feature_of(lane)) == product.block_of(feature_of(0))
        first_lane = Int32(select_(is_in_first, 0, _BATCH))
        assert isinstance(product.scales, BlockScales)
        return cls(product.scales, product.block_of(loaded), first_lane)


def _move_slab(
    cta: Cta,
    work: CtaWork,
    ahead: Registers,
    scale: Float32 | None,
    is_first: bool | Boolean,
    is_last: bool | Boolean,
) -> None:
    """Convert a slab whose first half is `ahead`. Each half is read under the one before it.

    Its stores to TMEM land, and are handed over, under the next slab's loads and first step.
    """
    # A chained item has several products to keep track of, and whole steps would spill.
    is_tight = cta.config.chain_depth > 0
    step = _STEP_WORDS // 2 if is_tight else _STEP_WORDS

    def converted(words: Sequence[Int32]) -> Iterator[Vector]:
        for first in range(0, len(words), step):
            wide = widen(vector(words[first : first + step]), work.weight_type, BFloat16)
            yield wide if scale is None else scale_pairs(wide, scale, BFloat16)

    def store(column: Int32, steps: Iterable[Vector]) -> Int32:
        for wide in steps:
            tmem.store(column, wide, wait=False)
            column = column + wide.numel()
        return column

    second_half = _read_half(cta.weights.oldest, 1)
    first_steps = converted(ahead.get())
    opening = next(first_steps)
    if_generate(~Boolean(is_first), partial(_hand_over, cta))
    column = cta.widened.peek_free()
    tmem.fence_after_sync()
    column = store(column, itertools.chain([opening], first_steps))
    cta.weights.release()
    if_generate(~Boolean(is_last), lambda: ahead.set(*_read_next_slab(cta)))
    store(column, converted(second_half))


def _read_next_slab(cta: Cta) -> Sequence[Int32]:
    return _read_half(cta.weights.peek().address, 0)


def _read_half(stage: Int32, half: int) -> Sequence[Int32]:
    size = SLAB // 2
    return SwizzledTile(stage, SLAB).load(thread_in_group(), size, half * size).to_elements()


def _hand_over(cta: Cta) -> None:
    tmem.wait_for_stores()
    cta.widened.hand_over(wait=False)
