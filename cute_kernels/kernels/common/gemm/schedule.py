"""Cuts a product into items: each is a tile of tokens by one unit of weights."""

import dataclasses
import math
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Int32, select_

from cute_kernels.kernels.common.gemm.config import PAIR, SHORT_TOKENS
from cute_kernels.pipelines.cluster import COLUMNS
from cute_kernels.pipelines.integers import ceil_div, divide


@dataclass(frozen=True, kw_only=True)
class Item:
    unit: Int32  # the operator's own: a head, or a tile of weight rows
    corner: tuple[Int32, Int32]  # where the tile of tokens starts in their grid
    box_inner: Int32
    token: Int32  # the first, counted along the grid's rows. The tile's others follow it
    tokens: Int32
    # All of them, or none if this only fills up a pair's item, by repeating the last unit or tile.
    stored_tokens: Int32
    n: Int32  # as the schedule's, but in a pair only as many as the item's longer tile needs

    def place(self, column: Int32) -> tuple[Int32, Int32]:
        """The [outer, inner] in the grid of the tile's token number `column`."""
        outer, inner = divide(column, self.box_inner)
        return self.corner[0] + outer, self.corner[1] + inner


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """The items of a launch. Cluster c takes items c, c + `clusters`, and so on.

    Tokens are an [outer, inner] grid, since a slice of a batch cannot always be viewed as one
    dimension. A tile is one TMA box: some whole rows of that grid, or a part of one row. Every
    field is a run-time value, so a new number of tokens compiles nothing.
    """

    outer: Int32
    inner: Int32
    box_outer: Int32
    box_inner: Int32
    tiles_per_row: Int32
    tiles: Int32
    units: Int32
    items: Int32
    clusters: Int32
    n: Int32  # of the MMA. Columns past the box come from stale shared memory, and are not used
    # Zero if the next kernel should start only when this one ends. Its weights are in L2 then, and
    # its CTAs spread evenly over SMs that are all empty.
    overlaps_next: Int32 = 1
    # Zero if it has so few weights that it may wait until this one has used its own. It would
    # otherwise slow these converters down, on the SMs that the two share. None for a
    # kernel that never makes it wait.
    hurries_next: Int32 = None
    earlier_ctas: Int32 = None  # of another kernel in the same grid: see side_by_side.py

    @classmethod
    def plan(
        cls, outer: int, inner: int, units: int, max_clusters: int, tile_tokens: int, sides: int = 1
    ) -> "Schedule":
        # Launchers rank thousands of these, for which `cute.ceil_div` is too slow.
        box_inner = min(inner, tile_tokens)
        box_outer = min(outer, tile_tokens // box_inner)
        tiles_per_row = math.ceil(inner / box_inner)
        tiles = math.ceil(outer / box_outer) * tiles_per_row
        items = math.ceil(units / sides) * math.ceil(tiles / sides)
        schedule = cls(
            outer=outer,
            inner=inner,
            box_outer=box_outer,
            box_inner=box_inner,
            tiles_per_row=tiles_per_row,
            tiles=tiles,
            units=units,
            items=items,
            clusters=min(items, max_clusters),
            n=cute.round_up(box_outer * box_inner, COLUMNS),
        )
        period = schedule.short_period(sides)
        if period == 0 or items <= max_clusters:
            return schedule
        # A count that shares a factor with the period would give some clusters every short item.
        # Of the other counts with the fewest waves, the smallest is the lightest on L2.
        counts = [count for count in range(1, max_clusters + 1) if math.gcd(count, period) == 1]
        clusters = min(counts, key=lambda count: math.ceil(items / count))
        return dataclasses.replace(schedule, clusters=clusters)

    def of_units(self, units: int, max_clusters: int, sides: int = 1) -> "Schedule":
        """On the host: plan again for other units, with the same tiles of tokens."""
        return self.plan(self.outer, self.inner, units, max_clusters, self.box_tokens, sides)

    @property
    def box_tokens(self) -> Int32:
        return self.box_outer * self.box_inner

    @property
    def waves(self) -> int:
        """On the host: the most items that one cluster takes."""
        return math.ceil(self.items / self.clusters)

    def short_period(self, sides: int) -> int:
        """On the host: one item in so many is short, with only the last few tokens. 0 if none."""
        last_outer = (self.outer - 1) % self.box_outer + 1
        last_inner = (self.inner - 1) % self.box_inner + 1
        last_tile_is_alone = self.tiles % sides != 0
        if last_tile_is_alone and last_outer * last_inner <= SHORT_TOKENS < self.n:
            return math.ceil(self.tiles / sides)
        return 0

    def first_item(self, cluster_size: int) -> Int32:
        cta = cute.arch.block_idx()[0]
        if self.earlier_ctas is not None:
            cta -= self.earlier_ctas
        cluster, _ = divide(cta, cluster_size)
        return cluster

    def item(self, index: Int32) -> Item:
        # Neighbouring clusters share a unit, so its weights leave HBM once for all the tokens.
        unit, tile = divide(index, self.tiles)
        return self._item(unit, tile)

    def quarter(self, index: Int32, unit_side: int | Int32, tile_side: int | Int32) -> Item:
        """One unit by one tile of a pair's item, which has two neighbours of each."""
        unit_pair, tile_pair = divide(index, ceil_div(self.tiles, PAIR))
        unit = PAIR * unit_pair + unit_side
        tile = PAIR * tile_pair + tile_side
        other_tile = tile ^ 1

        clamped_unit = cutlass.min(unit, self.units - 1)
        item = self._item(clamped_unit, cutlass.min(tile, self.tiles - 1))
        other = self._item(clamped_unit, cutlass.min(other_tile, self.tiles - 1))

        exists = (unit < self.units) & (tile < self.tiles)
        stored_tokens = Int32(select_(exists, item.tokens, 0))
        n = ceil_div(cutlass.max(item.tokens, other.tokens), COLUMNS) * COLUMNS
        return dataclasses.replace(item, stored_tokens=stored_tokens, n=n)

    def _item(self, unit: Int32, tile: Int32) -> Item:
        tile_outer, tile_inner = divide(tile, self.tiles_per_row)
        outer = tile_outer * self.box_outer
        inner = tile_inner * self.box_inner
        outer_count = cutlass.min(self.box_outer, self.outer - outer)
        inner_count = cutlass.min(self.box_inner, self.inner - inner)
        tokens = outer_count * inner_count
        return Item(
            unit=unit,
            corner=(outer, inner),
            box_inner=self.box_inner,
            token=outer * self.inner + inner,
            tokens=tokens,
            stored_tokens=tokens,
            n=self.n,
        )
