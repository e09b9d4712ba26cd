"""The epilogue warps. Thread t owns row t of every tile: it adds the parts, applies the scales, and calls `finish`."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Boolean, Float32, Int32, Numeric, if_generate, select_

from cute_kernels.kernels.stream.config import ROWS, SLAB
from cute_kernels.kernels.stream.cta import Cta, Share
from cute_kernels.kernels.stream.parts import Piece
from cute_kernels.kernels.stream.widen import widen_slab
from pipelines import mma, pdl, tmem
from pipelines.barriers import NamedBarrier
from pipelines.cluster import COLUMNS
from pipelines.integers import divide
from pipelines.loops import nonempty_range
from pipelines.memory import Registers, element_type, load_shared, store_shared, swizzled, vector
from pipelines.ring import Stage
from pipelines.roles import GROUP_THREADS, thread_in_group

SCALE_ROWS = 64  # that share a block scale, once packed


def finish(cta: Cta) -> None:
    cta.operator.prefetch(cta.first_item)
    for share in cta.shares_of(cta.first_item):
        _prefetch_scales(cta, share)
    pdl.wait_for_inputs()
    for share in cta.shares():
        with cta.chain.acquire() if share.product.finish is None else nullcontext() as chain:
            for row in share.tile_rows():
                _finish_tile(cta, share, row, chain)
    for ring in (cta.chain, cta.widened):
        if ring:
            ring.drain()  # the MMA issuer's last commit must land before the CTA exits
    if cta.config.blocks:
        tmem.fence_before_sync()


def _prefetch_scales(cta: Cta, share: Share) -> None:
    product, thread = share.product, thread_in_group()
    if product.scales is not None:
        for tile in range(share.tiles):
            feature = share.first_row + tile * product.rows + cutlass.min(thread, product.rows - 1)
            row = product.first_scale + cutlass.min(feature, product.features - 1)
            slab = cutlass.min(share.first + (thread & 15) * 8, share.end - 1)
            product.scales.prefetch((divide(row, SCALE_ROWS)[0], slab) if cta.config.blocks else (row,))


def _finish_tile(cta: Cta, share: Share, first_row: Int32, chain: Any) -> None:
    product, feature = share.product, first_row + thread_in_group()
    live = (thread_in_group() < product.rows) & (feature < product.features)
    prepared = product.prepare(feature, live) if product.prepare else None
    hand_out = partial(_hand_out, cta, share, feature, live, prepared, chain)
    if cta.config.blocks and not product.chained:
        _add_blocks(cta, share, divide(product.first_scale + feature, SCALE_ROWS)[0], live)
        hand_out(cta.spare_columns, None, None)
        return
    scale = product.scales and product.scales.load_if(live, (product.first_scale + feature,))
    if cta.config.widened:
        for _ in share.slabs():
            widen_slab(cta, share)
    full_factors = cta.factors.wait() if product.has_factors else nullcontext()
    with full_factors as factors, cta.accumulators.wait() as accumulator:
        hand_out(accumulator.address, factors, scale)


def _add_blocks(cta: Cta, share: Share, scale_row: Int32, live: Boolean) -> None:
    """Every slab has its own accumulator and scales. The running sums stay in TMEM, whatever the number of tokens."""
    scales, sums = share.product.scales, cta.spare_columns
    assert scales is not None
    upcoming = Registers.holding(scales.load_if(live, (scale_row, share.first)))
    for slab in share.slabs():
        (scale,) = upcoming.get()
        following = scales.load_if(live & (slab + 1 < share.end), (scale_row, slab + 1))
        with cta.factors.wait() as factors, cta.accumulators.wait() as accumulator:
            for first in nonempty_range(0, share.item.tokens, COLUMNS):
                parts, totals = tmem.load([accumulator.address + first, sums + first], COLUMNS)
                terms = zip(parts.to_elements(), _factors(factors, first, COLUMNS), totals.to_elements(), strict=True)
                added = [p * f * scale + Float32(select_(slab > share.first, total, 0.0)) for p, f, total in terms]
                tmem.store(sums + first, vector(added).bitcast(Int32))
        upcoming.set(following)


def _hand_out(
    cta: Cta,
    share: Share,
    feature: Int32,
    live: Boolean,
    prepared: Any,
    chain: Stage,
    result: Int32,
    factors: Stage | None,
    scale: Float32 | None,
) -> None:
    config, product, item = cta.config, share.product, share.item
    split = 1 if product.chained else config.split
    # Each CTA finishes some tokens of the cluster's result, but every CTA needs all of the chained tile.
    copies = split if product.finish is None else 1
    for first in nonempty_range(0, item.tokens, COLUMNS // copies):
        values, column = _load_sums(cta, share, result + first, COLUMNS // copies), first
        if split > 1:
            values = cta.reducer.reduce(values * copies)
            column += cute.arch.block_idx_in_cluster() * len(values) if copies == 1 else 0
        if factors is not None:
            values = [Float32(v) * f for v, f in zip(values, _factors(factors, column, len(values)), strict=True)]
        if scale is not None:
            values = [Float32(value) * scale for value in values]
        if product.finish is None:
            if_generate(live if product.rows < ROWS else True, partial(_chain, cta, chain, feature, column, values))
        else:
            tokens, barrier = (item.token + column, item.tokens - column), NamedBarrier(1, GROUP_THREADS)
            product.finish(Piece(feature, live, *tokens, values, prepared, cta.at["scratch"], barrier))


def _load_sums(cta: Cta, share: Share, column: Int32, count: int) -> list[Numeric]:
    (values,) = tmem.load([column], count)
    if share.stored is torch.int8:  # widened products of integers are whole numbers too
        values = values.to(Int32) if cta.config.widened else values.bitcast(Int32)
    return list(values.to_elements())


def _factors(stage: Stage, column: Int32, count: int) -> list[Float32]:
    width = min(count, 4)
    loads = (load_shared(stage.address + (column + i) * 4, Float32, width) for i in range(0, count, width))
    return [factor for load in loads for factor in load.to_elements()]


def _chain(cta: Cta, chain: Stage, feature: Int32, column: Int32, values: list[Float32]) -> None:
    slab, depth = divide(feature, mma.DEPTH)
    for i, value in enumerate(values):
        at = swizzled(cta.chain_slab(chain, slab), column + i, depth * 2, SLAB)
        store_shared(at, value.to(element_type(cta.config.dtype)))
