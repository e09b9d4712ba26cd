"""The tile scheduler: the warp that finds this pair's items, tells the other roles, and loads Q.

An item's cost is the key tiles that its mask leaves, which only the device knows. So every CTA's
planner runs the same load balancer over all the items, and keeps its own pair's. They all reach the
same answer, with no planning launch and no atomics. A request's items are consecutive, so they run
at about the same time and share its keys in L2.
"""

from dataclasses import dataclass, replace
from functools import partial

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.cute.arch import shuffle_sync

from cute_kernels.kernels.common.items import of_lane
from cute_kernels.kernels.common.mask import NO_LIMIT
from cute_kernels.kernels.common.merge import SplitRecord
from cute_kernels.kernels.common.paging import KeyRange
from cute_kernels.kernels.common.queries import Queries, Span
from cute_kernels.kernels.sm100.prefill.balancer import KeySplit, LoadBalancer, first_lane_above
from cute_kernels.kernels.sm100.prefill.cta import Cta
from cute_kernels.kernels.sm100.prefill.load import load_query
from cute_kernels.kernels.sm100.prefill.schedule import Item, Schedule
from cute_kernels.kernels.sm100.prefill.tiling import KEYS
from cute_kernels.pipelines.integers import ceil_div, divide
from cute_kernels.pipelines.loops import nonempty_range, plain_range
from cute_kernels.pipelines.memory import Registers
from cute_kernels.pipelines.reduce import running_sums, warp_sum
from cute_kernels.runtime.signature import MAX_LENGTH


@dataclass(frozen=True, kw_only=True)
class _LaneItems:
    """An item for each lane. It is made again wherever needed, since to hold it would spill."""

    schedule: Schedule
    span: Span  # this and the next two are of the request that this lane has read
    keys: KeyRange
    items_end: Int32  # where its items end, counted from lane 0's item
    request_lane: Int32  # the lane that has read the request of this lane's item

    def item(self, lane: Int32) -> Item:
        request_lane = shuffle_sync(self.request_lane, lane)
        # A request's last tokens go first: a causal mask makes them the dearest, and greedy
        # balancing does best with the cheap items last.
        index = shuffle_sync(self.items_end, request_lane) - 1 - lane
        token_tile, head_tile = divide(index, self.schedule.head_tiles)
        span = of_lane(self.span, request_lane)
        keys = of_lane(self.keys, request_lane)
        return self.schedule.item(span, keys, token_tile, head_tile)


@cute.jit
def plan(cta: cutlass.Constexpr) -> None:
    """The lanes read 32 requests at a time, and then make 32 of their items at a time."""
    schedule = cta.params.schedule
    lane = cute.arch.lane_idx()
    queries = schedule.queries.surveyed()
    target = Int32(0)
    if schedule.splits_keys != 0:
        target = _target_load(schedule, queries)
    balancer = LoadBalancer.start(schedule.pairs, target)

    for first_request in nonempty_range(0, queries.spans, 32):
        span, keys = queries.request(schedule.keys, first_request + lane)
        token_tiles = ceil_div(span.count, schedule.item_tokens)
        (ends,) = running_sums(token_tiles * schedule.head_tiles.value)
        total = shuffle_sync(ends, Int32(31))
        for first in cutlass.range(0, total, 32, unroll=1):
            items = _LaneItems(
                schedule=schedule,
                span=span,
                keys=keys,
                items_end=ends - first,
                request_lane=first_lane_above(ends, first + lane),
            )
            count = cutlass.min(total - first, 32)
            costs = items.item(lane).cost
            balancer.assign(count, costs, partial(_start, cta, items), partial(_announce, items))
    cta.items.close()

    # The merge reads every worker's record, so clear those of the workers that continue no item.
    if (cute.arch.block_idx()[0] == 0) & (lane == 0):
        schedule.splits.announce(Int32(0), None)
        first_unused = balancer.splits.get()[0] + 1
        workers = schedule.splits_keys * schedule.pairs + 1
        for worker in plain_range(first_unused, workers):
            schedule.splits.announce(worker, None)


def _target_load(schedule: Schedule, queries: Queries) -> Int32:
    """Estimate the mean load of a pair, in key tiles. An error costs only time."""
    work = Registers.holding(Float32(0))
    for first in nonempty_range(0, queries.spans, 32):
        span, keys = queries.request(schedule.keys, first + cute.arch.lane_idx())
        token_tiles = ceil_div(span.count, schedule.item_tokens)
        # A request's middle item stands for all of them. A causal mask's costs rise in steps, so it
        # may be half a tile below the mean. Too low a target would leave the last item no room, and
        # so unsplit.
        middle = schedule.item(span, keys, token_tiles >> 1, Int32(0))
        middle_cost = Float32(middle.cost)
        is_causal = schedule.mask.right < NO_LIMIT
        mean_cost = middle_cost + 0.5 * Float32(is_causal)
        work.set(work.get()[0] + Float32(token_tiles) * mean_cost)
    total_work = warp_sum(work.get()[0]) * Float32(schedule.head_tiles.value)
    mean_load = total_work * cute.arch.rcp_approx(Float32(schedule.pairs))
    return Int32(cutlass.min(mean_load, Float32(MAX_LENGTH))) + 1


def _start(cta: Cta, items: _LaneItems, lane: Int32, split: KeySplit) -> None:
    """Set this CTA's roles to work on some of the keys of one lane's item."""
    whole = items.item(lane)
    begin = (whole.first_tile + split.first) * KEYS
    end = (whole.first_tile + split.end) * KEYS
    keys = replace(
        whole.keys, begin=cutlass.max(whole.keys.begin, begin), end=cutlass.min(whole.keys.end, end)
    )
    item = replace(whole, keys=keys, worker=split.worker, is_first_split=Int32(split.first == 0))
    cta.items.publish(item)
    load_query(cta, item)


def _announce(items: _LaneItems, lane: Int32, first_worker: Int32, last_worker: Int32) -> None:
    """Tell the merge which rows the workers after an item's first one continue."""
    schedule = items.schedule
    item = items.item(lane)
    with cute.arch.elect_one():
        for worker in plain_range(first_worker + 1, last_worker + 1):
            record = SplitRecord(
                earlier_splits=worker - first_worker,
                split_count=last_worker - first_worker + 1,
                tokens=item.tokens,
                box_heads=schedule.box_heads,
                heads=schedule.box_heads,
                batch=item.batch,
                token=item.first_token,
                head=item.first_head,
            )
            schedule.splits.announce(worker, record)
