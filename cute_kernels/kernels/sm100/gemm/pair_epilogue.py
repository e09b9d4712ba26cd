"""The epilogue where a pair has the tokens on M. A thread has one token, and walks its features.

A CTA has its own tile of tokens against both of the item's units, and a warpgroup for each unit.

    item    the first unit's result     the second's
    whole   lanes 0 to 127              the same lanes, in the columns that follow
    short   lanes 0 to 63               lanes 64 to 127, in the same columns
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, Int32, Numeric, Vector, select_

from cute_kernels.kernels.common.gemm.block_scales import ScaleRow
from cute_kernels.kernels.common.gemm.config import (
    CHAIN_SLAB,
    FACTOR_BYTES,
    ROWS,
    SHORT_TOKENS,
    SLAB,
)
from cute_kernels.kernels.common.gemm.cta import CtaWork
from cute_kernels.kernels.common.gemm.epilogue import ResultRow
from cute_kernels.kernels.common.gemm.parts import Product, Strip, TokenRow
from cute_kernels.kernels.sm100.gemm.cta import Cta
from cute_kernels.pipelines import floats
from cute_kernels.pipelines.cluster import COLUMNS
from cute_kernels.pipelines.integers import divide
from cute_kernels.pipelines.loops import after, nonempty_range, once
from cute_kernels.pipelines.memory import (
    GlobalTensor,
    Registers,
    element_type,
    load_shared,
    store_shared,
    swizzled,
    vector,
)
from cute_kernels.pipelines.parties import Stage
from cute_kernels.pipelines.roles import thread_in_group
from cute_kernels.pipelines.sm100 import tmem
from cute_kernels.reference.linear import SCALE_ROWS

# Each is 16 bytes.
_SCALES_PER_LOAD = 4
_VALUES_PER_STORE = 8


class _Place(NamedTuple):
    """Where a thread's results are."""

    # In the tile of tokens. In a short item, a thread whose lane has the other unit is past it.
    token: Int32
    column: Int32  # the first, in an accumulator

    @classmethod
    def of(cls, cta: Cta, work: CtaWork, product: Product) -> "_Place":
        group = cta.epilogue_group
        if not cta.config.has_short_items:
            return cls(thread_in_group(), group * product.rows)
        is_short = work.item.n <= SHORT_TOKENS
        token = thread_in_group() ^ Int32(select_(is_short, group * SHORT_TOKENS, 0))
        return cls(token, Int32(select_(is_short, 0, group * product.rows)))


def finish_token(
    cta: Cta, work: CtaWork, row: ResultRow, accumulator: Int32, factors: Stage | None
) -> None:
    product = row.product
    place = _Place.of(cta, work, product)
    factor = None
    if factors is not None:
        factor = load_shared(factors.address + place.token * FACTOR_BYTES, Float32)

    def strip_values(first: Int32, width: int, feature: Int32) -> Vector:
        scales = _load_scales(product, feature, width // cta.config.split)
        values = _whole_sums(cta, cta.load_sums(work, accumulator + place.column + first, width))
        if factor is not None:
            values = values * factor
        return values * vector(scales) if scales else values

    _deliver(cta, work, row, place, partial(nonempty_range, 0, product.rows), strip_values)


def finish_token_in_blocks(cta: Cta, work: CtaWork, row: ResultRow) -> None:
    """With block scales each slab has an accumulator of its own, which is scaled and added.

    A thread's token and a block of weights have one scale each, so a sum costs one multiply-add.
    The running sums are registers, which is why a tile's rows must be known when it is compiled.
    """
    product = row.product
    rows = product.rows if isinstance(product.rows, int) else ROWS
    place = _Place.of(cta, work, product)
    # Or the addresses that follow from it would be hoisted out of the loop over items, and spill.
    place = place._replace(token=after(work.item.token, place.token))
    totals, prepared = _add_scaled_slabs(cta, work, row, place, rows)
    if product.has_factors:
        with cta.factors.wait() as factors:
            factor = load_shared(factors.address + place.token * FACTOR_BYTES, Float32)
        totals = floats.multiply(totals, factor)

    def strip_values(first: int, width: int, feature: Int32) -> Vector:
        return _whole_sums(cta, totals[first : first + width])

    _deliver(cta, work, row, place, partial(range, 0, rows), strip_values, prepared)


def _add_scaled_slabs(
    cta: Cta, work: CtaWork, row: ResultRow, place: _Place, rows: int
) -> tuple[list[Float32], Any]:
    """Return the sums, and what the product's `prepare_row` has loaded meanwhile."""
    product = row.product
    assert product.activation_scales is not None
    span = math.gcd(rows, SCALE_ROWS)  # features that are sure to share a scale
    scale_rows = [product.scales_of(row.first_feature + first) for first in range(0, rows, span)]
    token = work.item.place(cutlass.min(place.token, work.item.tokens - 1))
    scale_rows.append(ScaleRow(product.activation_scales.part(token)))

    step = 2 * COLUMNS  # of a slab's sums, which fit in registers beside the running ones
    totals = [Registers.holding(*[Float32(0)] * step) for _ in range(rows // step)]
    # Each slab's scales are loaded one slab ahead, to hide their latency.
    next_scales = Registers.holding(*[each.fetch(work.first_slab) for each in scale_rows])
    prepared = None if product.prepare_row is None else product.prepare_row(_token(work, place))
    for slab in work.slabs():
        *weight_scales, token_scale = map(ScaleRow.value, scale_rows, next_scales.get())
        scales = [scale * token_scale for scale in weight_scales]
        next_scales.set(*[each.fetch(work.slab_after(slab)) for each in scale_rows])
        with cta.accumulators.wait() as accumulator:
            address = tmem.own_address(accumulator.address + place.column)
            for first, total in zip(range(0, rows, step), totals, strict=True):
                for _ in once(slab):  # ptxas would load ahead until it spilled
                    # Short runs of registers are easier to place than a long one.
                    runs = tmem.load_at([address + first, address + first + COLUMNS], COLUMNS)
                    sums = [value for run in runs for value in run.to_elements()]
                    total.set(*floats.multiply_add(sums, scales[first // span], total.get()))
    return [value for total in totals for value in total.get()], prepared


def _whole_sums(cta: Cta, sums: Sequence[Numeric]) -> Vector:
    """In fp32. In a split, the result is this CTA's share of them, added up over the cluster."""
    if cta.config.split > 1:
        sums = cta.reducer.reduce(sums)
    return vector([Float32(value) for value in sums])


def _deliver(
    cta: Cta,
    work: CtaWork,
    row: ResultRow,
    place: _Place,
    starts: Callable[[int], Iterable[Any]],
    strip_values: Callable[[Any, int, Int32], Vector],
    prepared: Any = None,
) -> None:
    """Give the row to the operator or the chained tile. `starts` loops over strips of a width."""
    item = work.item
    split = cta.config.split
    rank = cta.reducer.rank if split > 1 else 0

    def strips(width: int) -> Iterator[Strip]:
        for first in starts(width):
            feature = row.first_feature + first + rank * (width // split)
            yield Strip(feature, partial(strip_values, first, width, feature))

    if row.product.finish_row is None:
        for strip in strips(2 * COLUMNS):
            _store_in_chained_tile(cta, row.chained_tile, place.token, strip)
    else:
        token = _token(work, place)
        live = place.token < item.stored_tokens
        row.product.finish_row(
            TokenRow(token=token, live=live, part=rank, strips=strips, prepared=prepared)
        )


def _token(work: CtaWork, place: _Place) -> Int32:
    """A thread past the tile's tokens gets the last."""
    return work.item.token + cutlass.min(place.token, work.item.tokens - 1)


def _load_scales(product: Product, feature: Int32, count: int) -> list[Float32]:
    """The weights' scales for `count` features from `feature` on, or none for 16-bit weights."""
    if not isinstance(product.scales, GlobalTensor):
        return []
    exists = feature < product.features
    first = product.first_scale + feature
    loads = [
        product.scales.load_if(exists, (first + i,), _SCALES_PER_LOAD)
        for i in range(0, count, _SCALES_PER_LOAD)
    ]
    return [scale for load in loads for scale in load.to_elements()]


def _store_in_chained_tile(cta: Cta, chained_tile: Int32, place: Int32, strip: Strip) -> None:
    slab, channel = divide(strip.feature, CHAIN_SLAB)
    rounded = strip.values().to(element_type(cta.config.dtype)).to_elements()
    for i in range(0, len(rounded), _VALUES_PER_STORE):
        at = swizzled(cta.chain_slab(chained_tile, slab), place, (channel + i) * 2, SLAB)
        store_shared(at, vector(rounded[i : i + _VALUES_PER_STORE]))
