"""How prefill is cut into items, and which CTA pair gets which.

An item is some tokens of one request, by some query heads of one KV head. Its cost is the key tiles that its mask
leaves, which only the device knows. So one warp in every CTA deals out all the items, each to the pair that has the
least work so far, and keeps its own pair's. All reach the same deal, with no atomics and no scratch memory.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, select_

from cute_kernels.kernels.items import of_lane
from cute_kernels.kernels.paging import Keys, Queries, Sequence, Span
from cute_kernels.kernels.prefill.config import KEYS, PAIR, PrefillConfig
from cute_kernels.kernels.softmax import Mask
from pipelines.integers import ceil_divide, divide
from pipelines.loops import nonempty_range
from pipelines.memory import Registers
from pipelines.reduce import running_sums

_PAIRS_PER_LANE = 3
_PAIR_BITS = 7
_ITEM_COST = 2  # what starting and finishing an item takes, in key tiles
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
        pairs = max(min(sms // PAIR, most_items, 32 * _PAIRS_PER_LANE), 1)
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

    @cute.jit
    def for_own_items(self, work: cutlass.Constexpr) -> None:
        """A whole warp calls this. Its lanes read 32 requests at a time, and then make 32 of their items at a time."""
        lane, dealer, queries = cute.arch.lane_idx(), _Dealer.start(self.pairs), self.queries.surveyed(self.keys)
        for first_request in nonempty_range(0, queries.spans, 32):
            span, keys = queries.request(self.keys, first_request + lane)
            (ends,) = running_sums(ceil_divide(span.count, self.item_tokens) * self.head_tiles)
            (total,) = _from_lane(Int32(31), ends)
            for first in cutlass.range(0, total, 32, unroll=1):
                item = self._item(span, keys, ends, first + lane)
                cost = item.end_tile - item.first_tile + _ITEM_COST
                dealer.deal(cutlass.min(total - first, 32), cost, partial(_with_lanes_item, work, item))

    def _item(self, span: Span, keys: Sequence, ends: Int32, number: Int32) -> Item:
        """Each lane brings a request, and the count of items up to its end.

        A request's last tokens go first: a causal mask makes them the dearest, and cheap items are best kept for last.
        """
        owner = _first_lane_above(ends, number)
        request, base, length, end = _from_lane(owner, keys.request, keys.base, keys.end, ends)
        batch, first_token, tokens = _from_lane(owner, span.batch, span.first, span.count)
        token_tile, head_tile = divide(end - 1 - number, self.head_tiles)
        skipped = token_tile * self.item_tokens
        count, position = cutlass.min(tokens - skipped, self.item_tokens), length - tokens + skipped
        seen = Sequence(request, base, self.mask.first_key(position), self.mask.end_key(position + count - 1, length))
        head = head_tile * self.box_heads
        return Item(seen, batch, first_token + skipped, count, position, head, divide(head, self.group)[0])


def _with_lanes_item(work: Callable[[Item], None], item: Item, lane: Int32) -> None:
    work(of_lane(item, lane))


@dataclass(frozen=True)
class _Dealer:
    """Each lane follows the work of three pairs. A pair's number is in the low bits, so one minimum finds both."""

    loads: Registers  # counted from the least, so that they cannot overflow
    ahead: Registers  # the pairs before this one that have no item yet

    @classmethod
    def start(cls, pairs: Int32) -> "_Dealer":
        numbers = (cute.arch.lane_idx() + 32 * i for i in range(_PAIRS_PER_LANE))
        loads = (Int32(select_(number < pairs, number, 0)) for number in numbers)  # spare places repeat pair 0
        return cls(Registers.holding(*loads), Registers.holding(_own_pair()))

    @cute.jit
    def deal(self, count: Int32, costs: Int32, keep: cutlass.Constexpr) -> None:
        """Deal the items of the first `count` lanes, and call `keep` with the lane of each that falls to this pair."""
        costs = costs << _PAIR_BITS
        for lane in cutlass.range(self._deal_to_idle_pairs(count, costs), count, unroll=1):
            loads, (cost,) = self.loads.get(), _from_lane(lane, costs)
            least = cute.arch.warp_redux_sync(reduce(cutlass.min, loads), "min")
            pair = least & (2**_PAIR_BITS - 1)
            self.loads.set(*[Int32(select_(load == least, load + cost, load)) - (least - pair) for load in loads])
            if pair == _own_pair():
                keep(lane)

    def _deal_to_idle_pairs(self, count: Int32, costs: Int32) -> Int32:
        """The first round goes in order, so take it in one step: this pair cannot start before its turn."""
        (ahead,) = self.ahead.get()
        first, dealt = _own_pair() - ahead, cutlass.min(ahead, count)

        def after(load: Int32) -> Int32:
            (cost,) = _from_lane((load - first) & 31, costs)
            return Int32(select_((load >= first) & (load < first + dealt), load + cost, load))

        self.loads.set(*map(after, self.loads.get()))
        self.ahead.set(ahead - dealt)
        return dealt


def _own_pair() -> Int32:
    return cute.arch.block_idx()[0] >> 1


def _from_lane(lane: Int32, *values: Int32) -> list[Int32]:
    return [cute.arch.shuffle_sync(value, lane) for value in values]


def _first_lane_above(rising: Int32, limit: Int32) -> Int32:
    """A binary search in which each lane has its own limit. It gives 31 if there is none."""
    lane = Int32(0)
    for step in (16, 8, 4, 2, 1):
        (value,) = _from_lane(lane + step - 1, rising)
        lane += Int32(select_(value <= limit, step, 0))
    return lane
