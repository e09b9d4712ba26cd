"""The warp that finds this pair's items, tells the other roles, and loads Q.

An item's cost is the key tiles that its mask leaves, which only the device knows. So every CTA's planner deals out all
the items, each to the pair that has the least work so far, and keeps its own pair's. All reach the same deal, with no
atomics and no scratch memory.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce

import cutlass
import cutlass.cute as cute
from cutlass import Int32, select_

from cute_kernels.kernels.items import of_lane
from cute_kernels.kernels.paging import Sequence
from cute_kernels.kernels.prefill.cta import Cta
from cute_kernels.kernels.prefill.schedule import MAX_PAIRS, Item, Schedule
from cute_kernels.kernels.queries import Span
from pipelines import mma
from pipelines.integers import ceil_divide, divide
from pipelines.loops import nonempty_range
from pipelines.memory import Registers
from pipelines.reduce import running_sums

_PAIRS_PER_LANE = MAX_PAIRS // 32
_PAIR_BITS = 7
_ITEM_COST = 2  # what starting and finishing an item takes, in key tiles


def plan(cta: Cta) -> None:
    _for_own_items(cta.p.schedule, partial(_start, cta))
    cta.items.close()


def _start(cta: Cta, item: Item) -> None:
    cta.items.publish(item)
    config, schedule, rank = cta.config, cta.p.schedule, cute.arch.block_idx_in_cluster()
    corners = [
        (item.batch, item.first_token + schedule.first_token(tile, rank), item.first_head, channel)
        for tile in range(config.query_tiles)
        for channel in range(0, config.head_dim, mma.DEPTH)
    ]
    with cute.arch.elect_one():  # the tensor cores stand idle from the last item's last QK until Q is here
        for corner in corners:
            cta.p.query.prefetch_box(corner)
    size = len(corners) * mma.SWIZZLE * schedule.box_tokens * schedule.box_heads
    with cta.query.to_fill.acquire(size) as stage, cute.arch.elect_one():
        for slab, corner in enumerate(corners):
            cta.p.query.load(corner, stage.address + slab * config.slab_bytes, stage.barrier)
    cta.query.to_pass.skip()


@cute.jit
def _for_own_items(schedule: cutlass.Constexpr, work: cutlass.Constexpr) -> None:
    """The lanes read 32 requests at a time, and then make 32 of their items at a time."""
    lane, dealer = cute.arch.lane_idx(), _Dealer.start(schedule.pairs)
    queries = schedule.queries.surveyed(schedule.keys)
    for first_request in nonempty_range(0, queries.spans, 32):
        span, keys = queries.request(schedule.keys, first_request + lane)
        (ends,) = running_sums(ceil_divide(span.count, schedule.item_tokens) * schedule.head_tiles)
        (total,) = _from_lane(Int32(31), ends)
        for first in cutlass.range(0, total, 32, unroll=1):
            item = _item(schedule, span, keys, ends, first + lane)
            cost = item.end_tile - item.first_tile + _ITEM_COST
            dealer.deal(cutlass.min(total - first, 32), cost, partial(_with_lanes_item, work, item))


def _item(schedule: Schedule, span: Span, keys: Sequence, ends: Int32, number: Int32) -> Item:
    """Each lane brings a request, and the count of items up to its end.

    A request's last tokens go first: a causal mask makes them the dearest, and cheap items are best kept for last.
    """
    owner = _first_lane_above(ends, number)
    request, base, length, end = _from_lane(owner, keys.request, keys.base, keys.end, ends)
    batch, first_token, tokens = _from_lane(owner, span.batch, span.first, span.count)
    token_tile, head_tile = divide(end - 1 - number, schedule.head_tiles)
    skipped = token_tile * schedule.item_tokens
    count, position = cutlass.min(tokens - skipped, schedule.item_tokens), length - tokens + skipped
    seen = schedule.mask.first_key(position), schedule.mask.end_key(position + count - 1, length)
    keys, head = Sequence(request, base, *seen), head_tile * schedule.box_heads
    return Item(keys, batch, first_token + skipped, count, position, head, divide(head, schedule.group)[0])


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
