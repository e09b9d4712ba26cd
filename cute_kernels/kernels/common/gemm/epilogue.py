"""The part of the epilogue that both back ends share, once each thread has its row of a result.

It adds the parts of a split-K cluster through distributed shared memory, and applies the scales.
It then calls the product's `finish`, or fills the chained tile. The parts are added in rank order
and before the scales, so a result does not depend on timing, and int32 sums stay exact.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Numeric, if_generate, select_

from cute_kernels.kernels.common.gemm.block_scales import BlockScales
from cute_kernels.kernels.common.gemm.config import (
    CHAIN_SLAB,
    FACTOR_BYTES,
    FEW_TOKENS,
    ROWS,
    SLAB,
    WIDEST_SPLIT,
    Input,
)
from cute_kernels.kernels.common.gemm.cta import CtaWork, GemmCta, WeightTile
from cute_kernels.kernels.common.gemm.parts import FeatureRow, Product
from cute_kernels.pipelines import pdl
from cute_kernels.pipelines.barriers import NamedBarrier
from cute_kernels.pipelines.integers import divide
from cute_kernels.pipelines.loops import nonempty_range, plain_range
from cute_kernels.pipelines.memory import (
    SECTOR_BYTES,
    GlobalTensor,
    element_type,
    load_shared,
    store_shared,
    swizzled,
    vector,
)
from cute_kernels.pipelines.parties import Stage
from cute_kernels.pipelines.roles import GROUP_THREADS, thread_in_group, warp_in_group

EPILOGUE_WARPS = NamedBarrier(1, GROUP_THREADS)

_SECTOR_SCALES = SECTOR_BYTES // FACTOR_BYTES

# Takes a first column and a count, and returns those sums of this thread's row.
SumReader = Callable[[Int32, int], list[Numeric]]


def start_epilogue(cta: GemmCta) -> None:
    """Ask L2 for what the first item's epilogues will load, and make the PDL wait if need be."""
    item_work = cta.first_item_work(cta.epilogue_group)
    cta.operator.prefetch(item_work[0].item)
    for work in item_work:
        for index in range(work.tiles):
            for tile in work.tiles_of_pass(index):
                _prefetch_scales(cta, work, tile)

    # A merged input's stage waits before it signals, so only loads ahead of its result need a wait
    # here. The activation loader signals first, and with one slab its own wait would serve nobody.
    products = [product for work in item_work for product in work.products]
    loads_ahead = any(each.prepare is not None or each.scales is not None for each in products)
    if loads_ahead or cta.config.input is not Input.MERGED:
        pdl.wait_for_inputs()


def _prefetch_scales(cta: GemmCta, work: CtaWork, tile: WeightTile) -> None:
    product = tile.product
    if product.scales is None:
        return
    thread = thread_in_group()
    row = tile.first_row + cutlass.min(thread, product.rows - 1)
    feature = cutlass.min(row, product.features - 1)
    if isinstance(product.scales, BlockScales):
        # Neighbouring features share a row of scales, so 16 threads each take a sector of it.
        slab = cutlass.min(work.first_slab + (thread & 15) * _SECTOR_SCALES, work.end_slab - 1)
        product.scales_of(feature).prefetch(slab)
    else:
        product.scales.prefetch((product.first_scale + feature,))


@dataclass(frozen=True, kw_only=True)
class ResultRow:
    """This thread's row of a tile's result, with what can be loaded before the sums are there."""

    product: Product
    first_feature: Int32  # of the tile
    chained_tile: Any  # its address, if the result goes there
    # These are None if the row is a token.
    feature: Any = None
    live: Any = None  # whether the feature exists
    prepared: Any = None
    scale: Float32 | None = None  # also None if each block has one

    @classmethod
    def of(cls, cta: GemmCta, tile: WeightTile, chained_tile: Int32 | None) -> "ResultRow":
        product = tile.product
        if cta.config.tokens_on_m and not product.chained:
            return cls(product=product, first_feature=tile.first_row, chained_tile=chained_tile)

        feature = tile.first_row + thread_in_group()
        live = (thread_in_group() < product.rows) & (feature < product.features)
        scale = None
        if isinstance(product.scales, GlobalTensor):
            scale = product.scales.load_if(live, (product.first_scale + feature,))
        return cls(
            product=product,
            first_feature=tile.first_row,
            chained_tile=chained_tile,
            feature=feature,
            live=live,
            prepared=None if product.prepare is None else product.prepare(feature, live),
            scale=scale,
        )

    @property
    def is_token(self) -> bool:
        return self.feature is None


def finish_feature(
    cta: GemmCta, work: CtaWork, row: ResultRow, read_sums: SumReader, factors: Stage | None
) -> None:
    """Finish a row that is a feature, some tokens at a time. Sums are read in order, and once."""
    config = cta.config
    split = 1 if row.product.chained else config.split
    width = config.finished_columns
    # Few tokens make one exchange, and the next launch waits for the stores and not for the inbox.
    stores_first = split > 1 and row.product.finish is not None and config.tokens <= 2 * FEW_TOKENS

    def finish_columns(first: Int32, count: int) -> None:
        # Each CTA of a split gets an equal run of the columns.
        owned = count // split
        column = first + cta.reducer.rank * owned if split > 1 else first
        for_tokens = None
        if (prepare := row.product.prepare_tokens) is not None:
            for_tokens = prepare(row.feature, work.item.token + column, owned)
        values = read_sums(first, count)
        if split > 1:
            # A warp without rows has nothing to send.
            has_rows = warp_in_group() * cute.arch.WARP_SIZE < row.product.rows
            wanted = Int32(select_(has_rows, work.item.tokens - first, 0))
            values = cta.reducer.reduce(values, wanted, keep=stores_first)
        values = _scaled(values, row, factors, column)
        if row.product.finish is None:
            _fill_chained_tile(cta, work, row, first, values)
        else:
            _deliver(cta, work, row, column, values, for_tokens)
        if stores_first:
            cta.reducer.release()

    if split == WIDEST_SPLIT:
        # One exchange serves the tile. With at most a token for each CTA, it is a narrower one.
        whole_tile = partial(finish_columns, Int32(0), width)
        one_token_each = partial(finish_columns, Int32(0), split)
        if_generate(work.item.tokens > split, whole_tile, one_token_each)
    else:
        groups = config.column_groups
        loop = nonempty_range if groups == 1 else plain_range
        for first in loop(cta.column_group * width, work.item.tokens, groups * width):
            finish_columns(first, width)


def load_factors(stage: Stage, column: Int32, count: int) -> list[Float32]:
    """The factors of `count` tokens from `column` on, in loads of up to 16 bytes."""
    width = min(count, 4)
    factors: list[Float32] = []
    for i in range(0, count, width):
        loaded = load_shared(stage.address + (column + i) * FACTOR_BYTES, Float32, width)
        factors.extend(loaded.to_elements())
    return factors


def _scaled(
    values: list[Numeric], row: ResultRow, factors: Stage | None, column: Int32
) -> list[Numeric]:
    """The sums, times each token's factor and the feature's scale, where there are such."""
    if factors is not None:
        pairs = zip(values, load_factors(factors, column, len(values)), strict=True)
        values = [Float32(value) * factor for value, factor in pairs]
    if row.scale is not None:
        values = [Float32(value) * row.scale for value in values]
    return values


def _deliver(
    cta: GemmCta,
    work: CtaWork,
    row: ResultRow,
    column: Int32,
    values: list[Numeric],
    for_tokens: Any,
) -> None:
    """Give finished values to the operator."""
    assert row.product.finish is not None
    piece = FeatureRow(
        feature=row.feature,
        live=row.live,
        token=work.item.token + column,
        count=work.item.stored_tokens - column,
        values=values,
        prepared=row.prepared,
        for_tokens=for_tokens,
        scratch=cta.smem["scratch"],
        barrier=EPILOGUE_WARPS,
    )
    row.product.finish(piece)


def _fill_chained_tile(
    cta: GemmCta, work: CtaWork, row: ResultRow, first: Int32, values: list[Float32]
) -> None:
    """This product's features are the next one's depth, laid out as TMA would have loaded it."""
    rounded = vector(values).to(element_type(cta.config.dtype))
    if cta.config.split > 1:
        # Each CTA has finished its own run of the columns from `first` on, and needs them all.
        own_tokens = work.item.tokens - first - cta.reducer.rank * len(values)
        words = cta.reducer.gather(rounded.bitcast(Int32).to_elements(), (own_tokens + 1) >> 1)
        rounded = vector(words).bitcast(rounded.dtype)

    def store() -> None:
        slab, channel = divide(row.feature, CHAIN_SLAB)
        # `first` is a multiple of the swizzle's eight rows, so the pattern starts again there.
        tile = cta.chain_slab(row.chained_tile, slab) + first * SLAB
        for i, value in enumerate(rounded.to_elements()):
            store_shared(swizzled(tile, i, channel * 2, SLAB), value)

    if_generate(row.live if row.product.rows < ROWS else True, store)
