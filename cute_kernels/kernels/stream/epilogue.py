"""The epilogue warps. They add a cluster's parts, apply the scales, and call the product's `finish` or `finish_row`.

Thread t owns lane t of every accumulator: a feature, or in a pair's products that are not chained, a token.
"""

from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import cutlass
import torch
from cutlass import Boolean, Float32, Int32, Numeric, Vector, if_generate, select_

from cute_kernels.kernels.stream.config import ROWS, SHORT_TOKENS, SLAB
from cute_kernels.kernels.stream.cta import Cta, Share, Tile
from cute_kernels.kernels.stream.parts import Piece, Product, Strip, TokenRow
from cute_kernels.kernels.stream.widen import widen_slab
from cute_kernels.reference.linear import SCALE_ROWS
from pipelines import mma, pdl, tmem
from pipelines.barriers import NamedBarrier
from pipelines.cluster import COLUMNS
from pipelines.integers import divide
from pipelines.loops import nonempty_range
from pipelines.memory import Registers, element_type, load_shared, store_shared, swizzled, vector
from pipelines.ring import Ring, Stage
from pipelines.roles import GROUP_THREADS, thread_in_group


def finish(cta: Cta) -> None:
    shares = cta.first_shares(cta.group)
    cta.operator.prefetch(shares[0].item)
    for share in shares:
        _prefetch_scales(cta, share)
    # An accumulator fills only after another role's PDL wait, so only loads that come before it need one here.
    if any(product.prepare or product.scales for share in shares for product in share.products):
        pdl.wait_for_inputs()
    chain = Ring.select(cta.chains, cta.group) if cta.chains else None
    for share in cta.shares(cta.group):
        with ExitStack() as held:
            stage = held.enter_context(chain.acquire()) if chain and share.product.finish is None else None
            for tiles in share.passes():
                for row in _finish_pass(cta, share, [_Row.of(cta, tile, stage) for tile in tiles]):
                    if row.product.finish is None and share.tiles == 1:
                        held.close()  # the chained product need not wait for the results beside this one
    for ring in (chain, cta.widened):
        if ring:
            ring.drain()  # the MMA issuer's last commit must land before the CTA exits
    if cta.config.blocks:
        tmem.fence_before_sync()


def _prefetch_scales(cta: Cta, share: Share) -> None:
    thread = thread_in_group()
    for product, first_row in (tile for index in range(share.tiles) for tile in share.tiles_at(index)):
        if product.scales is not None:
            feature = first_row + cutlass.min(thread, product.rows - 1)
            row = product.first_scale + cutlass.min(feature, product.features - 1)
            slab = cutlass.min(share.first + (thread & 15) * 8, share.end - 1)
            product.scales.prefetch((divide(row, SCALE_ROWS)[0], slab) if cta.config.blocks else (row,))


@dataclass(frozen=True)
class _Row:
    """This thread's row of a tile, with what can be loaded before the result is there."""

    product: Product
    first: Int32  # the tile's first feature
    chain: Any
    feature: Any = None  # these four are None if the row is a token
    live: Any = None
    prepared: Any = None
    scale: Float32 | None = None  # and this one if there is a scale for each block

    @classmethod
    def of(cls, cta: Cta, tile: Tile, chain: Stage | None) -> "_Row":
        product, first = tile
        if cta.config.pair and not product.chained:
            return cls(product, first, chain)
        feature, scale = first + thread_in_group(), None
        live = (thread_in_group() < product.rows) & (feature < product.features)
        if product.scales is not None and len(product.scales.strides) == 1:
            scale = product.scales.load_if(live, (product.first_scale + feature,))
        prepared = product.prepare(feature, live) if product.prepare else None
        return cls(product, first, chain, feature, live, prepared, scale)


def _finish_pass(cta: Cta, share: Share, rows: list[_Row]) -> Iterator[_Row]:
    """Yields each row when it is done."""
    if cta.config.blocks and not share.product.chained:
        (row,) = rows
        _add_blocks(cta, share, divide(row.product.first_scale + row.feature, SCALE_ROWS)[0], row.live)
        _hand_out(cta, share, row, cta.spare_columns, None)
        yield row
        return
    if cta.config.widened:
        for _ in share.slabs():
            widen_slab(cta, share)
    with cta.factors.wait() if share.product.has_factors else nullcontext() as factors:
        for row in rows:
            with cta.accumulators.wait() as accumulator:
                (_hand_out_token if row.feature is None else _hand_out)(cta, share, row, accumulator.address, factors)
            yield row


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


def _hand_out(cta: Cta, share: Share, row: _Row, result: Int32, factors: Stage | None) -> None:
    config, product, item = cta.config, row.product, share.item
    split = 1 if product.chained else config.split
    # Each CTA finishes some tokens of the cluster's result, but every CTA needs all of the chained tile.
    copies = split if product.finish is None else 1
    result += cta.group * item.n

    def hand_out(first: Int32, width: int) -> None:
        values, column = _load_sums(cta, share, result + first, width), first
        if split > 1:
            values = cta.reducer.reduce(values * copies)
            column += cta.reducer.rank * len(values) if copies == 1 else 0
        if factors is not None:
            values = [Float32(v) * f for v, f in zip(values, _factors(factors, column, len(values)), strict=True)]
        if row.scale is not None:
            values = [Float32(value) * row.scale for value in values]
        if product.finish is None:
            if_generate(row.live if product.rows < ROWS else True, partial(_chain, cta, row, column, values))
        else:
            tokens, barrier = (item.token + column, item.kept - column), NamedBarrier(1, GROUP_THREADS)
            product.finish(Piece(row.feature, row.live, *tokens, values, row.prepared, cta.at["scratch"], barrier))

    width = 2 * COLUMNS if config.pair else config.exchanged // copies
    if split == 8:  # one exchange serves the tile, and the fewest tokens get a narrower one
        if_generate(item.tokens > split, partial(hand_out, Int32(0), width), partial(hand_out, Int32(0), split))
        return
    for first in nonempty_range(0, item.tokens, width):
        hand_out(first, width)


def _hand_out_token(cta: Cta, share: Share, row: _Row, result: Int32, factors: Stage | None) -> None:
    product, item, split, is_short = row.product, share.item, cta.config.split, share.item.n <= SHORT_TOKENS
    # The second unit's result lies beside the first's, or for a short item in the upper 64 lanes.
    result += Int32(select_(is_short, 0, cta.group * product.rows))
    place = thread_in_group() ^ Int32(select_(is_short, cta.group * SHORT_TOKENS, 0))  # of the token in its tile
    factor = factors and load_shared(factors.address + place * 4, Float32)
    part = cta.reducer.rank if split > 1 else 0

    def values(first: Int32, width: int, feature: Int32) -> Vector:
        exists, index, table = feature < product.features, product.first_scale + feature, product.scales
        loads = [table.load_if(exists, (index + i,), 4) for i in range(0, width // split, 4)] if table else []
        scales = [scale for load in loads for scale in load.to_elements()]
        sums = _load_sums(cta, share, result + first, width)
        floats = vector([Float32(value) for value in (cta.reducer.reduce(sums) if split > 1 else sums)])
        floats = floats if factor is None else floats * factor
        return floats * vector(scales) if scales else floats

    def strips(width: int) -> Iterator[Strip]:
        for first in nonempty_range(0, product.rows, width):
            feature = row.first + first + part * (width // split)
            yield Strip(feature, partial(values, first, width, feature))

    if product.finish_row is not None:
        token = item.token + cutlass.min(place, item.tokens - 1)
        product.finish_row(TokenRow(token, place < item.kept, part, strips))
        return
    for strip in strips(2 * COLUMNS):
        slab, depth = divide(strip.feature, mma.DEPTH)
        halves = strip.values().to(element_type(cta.config.dtype)).to_elements()
        for i in range(0, len(halves), 8):
            at = swizzled(cta.chain_slab(row.chain, slab), place, (depth + i) * 2, SLAB)
            store_shared(at, vector(halves[i : i + 8]))


def _load_sums(cta: Cta, share: Share, column: Int32, count: int) -> list[Numeric]:
    (values,) = tmem.load([column], count)
    if share.stored is torch.int8:  # widened products of integers are whole numbers too
        values = values.to(Int32) if cta.config.widened else values.bitcast(Int32)
    return list(values.to_elements())


def _factors(stage: Stage, column: Int32, count: int) -> list[Float32]:
    width = min(count, 4)
    loads = (load_shared(stage.address + (column + i) * 4, Float32, width) for i in range(0, count, width))
    return [factor for load in loads for factor in load.to_elements()]


def _chain(cta: Cta, row: _Row, column: Int32, values: list[Float32]) -> None:
    slab, depth = divide(row.feature, mma.DEPTH)
    for i, value in enumerate(values):
        at = swizzled(cta.chain_slab(row.chain, slab), column + i, depth * 2, SLAB)
        store_shared(at, value.to(element_type(cta.config.dtype)))
