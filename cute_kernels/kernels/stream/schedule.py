"""How the work is cut up: tiles of tokens, and items that pair a token tile with one unit of weights."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from pipelines.cluster import COLUMNS
from pipelines.integers import divide


@dataclass(frozen=True)
class Item:
    unit: Int32  # the operator's own: a head, or a tile of weight rows
    corner: tuple[Int32, Int32]  # of the token tile
    box_inner: Int32
    token: Int32  # the first, counted along the grid's rows. The tile's others follow it
    tokens: Int32

    def place(self, column: Int32) -> tuple[Int32, Int32]:
        """Where a token of the tile lies in the grid."""
        outer, inner = divide(column, self.box_inner)
        return self.corner[0] + outer, self.corner[1] + inner


@dataclass(frozen=True)
class Schedule:
    """Tokens are an [outer, inner] grid, since a slice of a batch cannot always be viewed as one dimension.

    A tile is one TMA box: some whole rows of that grid, or a part of one row. Every field is a run-time value.
    """

    outer: Int32
    inner: Int32
    box_outer: Int32
    box_inner: Int32
    tiles_per_row: Int32
    tiles: Int32
    items: Int32
    clusters: Int32
    n: Int32  # of the MMA. Columns past the box come from stale shared memory, and nothing uses them

    @classmethod
    def plan(cls, outer: int, inner: int, units: int, max_clusters: int, tile_tokens: int) -> "Schedule":
        box_inner = min(inner, tile_tokens)
        box_outer = min(outer, tile_tokens // box_inner)
        tiles_per_row = -(-inner // box_inner)
        tiles = -(-outer // box_outer) * tiles_per_row
        n = -(-box_outer * box_inner // COLUMNS) * COLUMNS
        items = units * tiles
        return cls(outer, inner, box_outer, box_inner, tiles_per_row, tiles, items, min(items, max_clusters), n)

    @property
    def box_tokens(self) -> Int32:
        return self.box_outer * self.box_inner

    def first_item(self, split: int) -> Int32:
        return divide(cute.arch.block_idx()[0], split)[0]

    def item(self, index: Int32) -> Item:
        # Neighbouring clusters share a unit, so its weights leave HBM once however many tokens there are.
        unit, tile = divide(index, self.tiles)
        tile_outer, tile_inner = divide(tile, self.tiles_per_row)
        outer, inner = tile_outer * self.box_outer, tile_inner * self.box_inner
        tokens = cutlass.min(self.box_outer, self.outer - outer) * cutlass.min(self.box_inner, self.inner - inner)
        return Item(unit, (outer, inner), self.box_inner, outer * self.inner + inner, tokens)
