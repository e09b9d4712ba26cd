"""How prefill is cut up. An item is some tokens of one request, by some query heads of one KV head."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, select_

from cute_kernels.kernels.paging import Keys, Sequence
from cute_kernels.kernels.prefill.config import KEYS, PAIR, PrefillConfig
from cute_kernels.kernels.queries import Queries
from cute_kernels.kernels.softmax import Mask
from pipelines.integers import ceil_divide, divide
from pipelines.roles import thread_in_group, warp_in_group

MAX_PAIRS = 96  # that the planner can follow: three in each lane
_MIN_FILL = 15 / 16  # of a Q tile's rows, by its box


@dataclass(frozen=True)
class Item:
    keys: Sequence  # cut down to what its tokens see
    batch: Int32
    first_token: Int32
    tokens: Int32  # zero ends the pair's work
    position: Int32  # of the first token among the keys
    first_head: Int32
    kv_head: Int32

    @property
    def first_tile(self) -> Int32:
        return divide(self.keys.begin, KEYS)[0]

    @property
    def end_tile(self) -> Int32:
        return ceil_divide(self.keys.end, KEYS)


@dataclass(frozen=True)
class Row:
    """One of a CTA's query rows."""

    index: tuple[Int32, Int32, Int32]  # (batch, token, head)
    exists: Boolean
    first_key: Int32
    end_key: Int32


def own_row(config: PrefillConfig) -> Int32:
    return thread_in_group() & (config.rows - 1)


def own_half(config: PrefillConfig) -> Int32:
    """Of a folded row."""
    return warp_in_group() >> 1 if config.is_folded else Int32(0)


@dataclass(frozen=True)
class Schedule:
    """A CTA's rows of one Q tile are one TMA box: `box_heads` heads of one group, by as many tokens as fit."""

    queries: Queries
    keys: Keys
    mask: Mask
    group: Int32
    box_heads: Int32
    box_tokens: Int32
    item_tokens: Int32
    head_tiles: Int32  # the items that have the same tokens
    pairs: Int32

    @classmethod
    def plan(
        cls, config: PrefillConfig, queries: Queries, keys: Keys, mask: Mask, heads: int, group: int, sms: int
    ) -> "Schedule":
        rows = config.rows
        box_heads = max(n for n in range(1, rows + 1) if group % n == 0 and rows // n * n >= _MIN_FILL * rows)
        box_tokens, head_tiles = rows // box_heads, heads // box_heads
        item_tokens = config.query_tiles * PAIR * box_tokens
        token_tiles = -(-queries.tokens // item_tokens)
        most_items = head_tiles * (
            token_tiles + queries.requests if queries.starts.given else token_tiles * queries.requests
        )
        pairs = max(min(sms // PAIR, most_items, MAX_PAIRS), 1)
        return cls(queries, keys, mask, group, box_heads, box_tokens, item_tokens, head_tiles, pairs)

    def first_token(self, query_tile: int | Int32, rank: int | Int32) -> Int32:
        """Of one CTA's box, counted from its item's first."""
        return (query_tile * PAIR + rank) * self.box_tokens

    def tiles(self, item: Item, query_tile: int | Int32) -> tuple[Int32, Int32]:
        """The range of key tiles that a Q tile sees. It lies within the item's even when it is empty."""
        token = self.first_token(query_tile, 0)
        last = cutlass.min(self.first_token(query_tile + 1, 0), item.tokens) - 1
        first = divide(self.mask.first_key(item.position + cutlass.min(token, last)), KEYS)[0]
        end = ceil_divide(self.mask.end_key(item.position + last, item.keys.end), KEYS)
        return first, Int32(select_(token < item.tokens, end, first))

    def row(self, item: Item, query_tile: Int32, row: Int32) -> Row:
        """A row that does not exist sees what the last token does, so that it makes no more tiles need a mask."""
        in_box, head = divide(row, self.box_heads)
        token = self.first_token(query_tile, cute.arch.block_idx_in_cluster()) + in_box
        position = item.position + cutlass.min(token, item.tokens - 1)
        return Row(
            index=(item.batch, item.first_token + token, item.first_head + head),
            exists=(in_box < self.box_tokens) & (token < item.tokens),
            first_key=self.mask.first_key(position),
            end_key=self.mask.end_key(position, item.keys.end),
        )
