"""Split-KV for a sparse call that fits one wave: a cluster for each row tile, and no other launch.

`split_kv.py` balances any batch, at the price of a search ahead of the first load and of a launch
for the merge. A sparse call seldom needs that, since most tokens use all their room for keys. Here
a CTA's one item follows from its number. With two row tiles of five key tiles, in clusters of 3:

    CTA        0     1     2   3     4     5
    row tile   0     0     0   1     1     1
    key tiles  0 1   2 3   4   0 1   2 3   4

A CTA whose share has no keys stores an empty partial result, so every row tile has as many splits.
They go to the same scratch. After a barrier the cluster merges them, with `merge.py`'s code.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import cutlass
import cutlass.cute as cute
from cutlass import Int32, if_generate

from cute_kernels.kernels.calls import AttentionCall
from cute_kernels.kernels.common import arguments
from cute_kernels.kernels.common.merge import SplitRecord, TileMerge
from cute_kernels.kernels.common.paging import Keys
from cute_kernels.kernels.common.split_kv import Item, Schedule
from cute_kernels.kernels.common.split_plan import SplitPlan, Tiling
from cute_kernels.pipelines import pdl
from cute_kernels.pipelines.barriers import sync_cluster_memory
from cute_kernels.pipelines.integers import Divisor, ceil_div, divide
from cute_kernels.pipelines.loops import plain_range
from cute_kernels.pipelines.memory import GlobalTensor
from cute_kernels.runtime.executor import Executor, Start
from cute_kernels.runtime.target import Target

_MOST_CTAS = 8  # of a cluster that every GPU allows
_MERGE_TILES = 2  # the key tiles that take a CTA as long as a launch of the merge does


def cluster_size(target: Target, row_tiles: int, key_tiles: int) -> int | None:
    """Return the CTAs that should share each row tile, or None if `split_kv.py` is the faster."""
    sizes = [size for size in range(1, _MOST_CTAS + 1) if row_tiles <= target.clusters_of(size)]
    if not sizes:
        return None
    share = cute.ceil_div(key_tiles, max(sizes))
    balanced_share = row_tiles * key_tiles / target.sms
    return cute.ceil_div(key_tiles, share) if share <= balanced_share + _MERGE_TILES else None


@dataclass(frozen=True)
class ClusterSchedule(Schedule):
    """Each CTA counts as a team. A request has one token and one KV head, as sparse calls do."""

    cluster: Divisor | None = None  # its CTAs
    channels: Int32 = None  # of the output
    channel_shift: Int32 = None  # log2 of the scratch's channels

    @classmethod
    def of(
        cls, executor: Executor, call: AttentionCall, tiling: Tiling, keys: Keys, cluster: int
    ) -> "ClusterSchedule":
        head_tiles = cute.ceil_div(call.heads, tiling.heads)
        ctas = call.requests * head_tiles * cluster
        plan = SplitPlan(head_tiles, team_size=1, teams=ctas, tick_keys=tiling.keys)
        queries = arguments.queries(executor, call)
        schedule = cls.of_plan(executor, call, tiling, queries, keys, plan)
        return replace(
            schedule,
            overlaps_next=1,
            cluster=Divisor.of(cluster),
            channels=call.out.shape[3],
            channel_shift=schedule.splits.channel_shift,
        )

    @property
    def cluster_ctas(self) -> Int32:
        assert self.cluster is not None
        return self.cluster.value

    def with_merge(self, executor: Executor, attend: Start, call: AttentionCall) -> list[Start]:
        return [attend]

    def prefetch_tables(self) -> None:
        request, _, _ = self._place()
        self.keys.prefetch_length(request)
        self.keys.prefetch_slots(request)

    def only_item(self) -> "OnlyItem":
        """Every thread calls this. It makes the PDL wait for all the roles."""
        request, head, rank = self._place()
        pdl.wait_for_inputs()
        sequence = self.keys.sequence(request)
        key_tiles = (sequence.end + self._tick_keys - 1) >> self.log2_tick_keys
        share = ceil_div(key_tiles, self.cluster) << self.log2_tick_keys
        item = Item(
            tokens=Int32(1),
            start=rank * share,
            end=cutlass.min((rank + 1) * share, sequence.end),
            begin=Int32(0),
            request=request,
            base=sequence.base,
            kv_head=Int32(0),
            position=sequence.end - 1,
            batch=request,
            token=Int32(0),
            head=head,
            heads=cutlass.min(self.group - head, self.box_heads),
            is_first_split=Int32(rank == 0),
            later_splits=self.cluster_ctas - 1 - rank,
        )
        return OnlyItem(item)

    def merge_in_cluster(self, out: GlobalTensor, lse: GlobalTensor, warps: int) -> None:
        """The CTA has stored its item's result by now."""
        request, head, rank = self._place()
        record = SplitRecord(
            earlier_splits=rank,
            split_count=self.cluster_ctas,
            tokens=Int32(1),
            box_heads=self.box_heads,
            heads=cutlass.min(self.group - head, self.box_heads),
            batch=request,
            token=Int32(0),
            head=head,
        )
        tile = _ClusterMerge(
            record=record,
            warp=cute.arch.warp_idx(),
            warps=Int32(warps),
            splits=self.splits,
            out=out,
            lse=lse,
            channels=self.channels,
            channel_shift=self.channel_shift,
        )

        def meet_and_merge() -> None:
            sync_cluster_memory()
            of_few = partial(tile.by_threads, vectors=2, loads=_MOST_CTAS)
            of_many = partial(tile.by_threads, vectors=1, loads=_MOST_CTAS)
            if_generate(self.cluster_ctas <= _MOST_CTAS // 2, of_few, of_many)

        if_generate(self.cluster_ctas > 1, meet_and_merge)

    def _place(self) -> tuple[Int32, Int32, Int32]:
        """Return the CTA's request, the first head of its row tile, and its rank in the cluster."""
        row_tile, rank = divide(cute.arch.block_idx()[0], self.cluster)
        request, head_tile = divide(row_tile, self.by.head_tiles)
        return request, head_tile * self.box_heads, rank


class _ClusterMerge(TileMerge):
    def _turns(self, tasks: Int32, at_a_time: int) -> Iterator[Int32]:
        """Here the CTA that opened the tile takes its turns too."""
        ctas = self.record.split_count
        warp_in_tile = self.warp * ctas + self.record.earlier_splits
        return plain_range(warp_in_tile * at_a_time, tasks, self.warps * ctas * at_a_time)


@dataclass(frozen=True)
class OnlyItem:
    """It stands for the ring of `Items` where every role knows the item already."""

    item: Item

    def publish(self, item: Item) -> None:
        """No role has to be told."""

    def for_each(self, work: Callable[[Item], None]) -> None:
        # These steer the roles' loops: see `Items.uniform`.
        start = cute.arch.make_warp_uniform(self.item.start)
        end = cute.arch.make_warp_uniform(self.item.end)
        work(replace(self.item, start=start, end=end))
