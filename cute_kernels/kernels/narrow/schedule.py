"""How decode attention is cut up. An item is a tile of one request's query rows against a range of its key tiles."""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Int32

from cute_kernels.kernels.narrow.config import KEYS
from cute_kernels.kernels.narrow.sliding import PagedKeys
from pipelines.integers import ceil_divide, divide


@dataclass(frozen=True)
class Item:
    request: Int32
    split: Int32
    first_token: Int32
    first_head: Int32
    length: Int32
    first_tile: Int32
    end_tile: Int32


@dataclass(frozen=True)
class Schedule:
    """A row tile is one TMA box of Q: a power of two of heads, by as many tokens as fill it."""

    tokens: Int32  # new ones in each request
    heads: Int32
    box_tokens: Int32
    box_heads: Int32
    head_shift: Int32  # log2(box_heads)
    head_tiles: Int32
    row_tiles: Int32
    splits: Int32
    items: Int32
    ctas: Int32

    @staticmethod
    def rows_for(tokens: int, heads: int) -> int:
        return 16 if tokens << (heads - 1).bit_length() <= 16 else 32

    @classmethod
    def plan(cls, batch: int, tokens: int, heads: int, max_length: int, sms: int) -> "Schedule":
        rows = cls.rows_for(tokens, heads)
        head_shift = (min(heads, rows) - 1).bit_length()
        box_heads, box_tokens = 1 << head_shift, rows >> head_shift
        head_tiles = -(-heads // box_heads)
        row_tiles = head_tiles * -(-tokens // box_tokens)
        # Split only to fill idle SMs, which bounds the partial results at one tile for each SM.
        splits = max(1, min(sms // (batch * row_tiles), -(-max_length // KEYS)))
        items = batch * row_tiles * splits
        return cls(
            tokens, heads, box_tokens, box_heads, head_shift, head_tiles, row_tiles, splits, items, min(items, sms)
        )

    def item(self, index: Int32, keys: PagedKeys) -> Item:
        # Row tiles of the same keys run side by side, and meet in L2.
        part, row_tile = divide(index, self.row_tiles)
        request, split = divide(part, self.splits)
        token_tile, head_tile = divide(row_tile, self.head_tiles)
        length = keys.length(request)
        tiles = ceil_divide(length, KEYS)
        per_split = ceil_divide(tiles, self.splits)
        return Item(
            request=request,
            split=split,
            first_token=token_tile * self.box_tokens,
            first_head=head_tile * self.box_heads,
            length=length,
            first_tile=split * per_split,
            end_tile=cutlass.min(tiles, (split + 1) * per_split),
        )

    def row(self, item: Item, row: Int32) -> tuple[tuple[Int32, Int32, Int32], Boolean]:
        """A tile row's (request, token, head), and whether Q has such a row."""
        token, head = item.first_token + (row >> self.head_shift), item.first_head + (row & (self.box_heads - 1))
        return (item.request, token, head), (token < self.tokens) & (head < self.heads)

    def first_row_seeing(self, item: Item, position: Int32) -> Int32:
        """The causal mask: the key at `position` is hidden from the rows before this one."""
        token = position - (item.length - self.tokens) - item.first_token
        return cutlass.min(cutlass.max(token, 0), self.box_tokens) << self.head_shift
