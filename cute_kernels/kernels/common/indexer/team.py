"""The warps that select one row together: those of a CTA, or of a cluster.

A team shows each of its warps a word or two from all the others, and keeps the list of indices that
leads from one level to the next. One SM takes microseconds just to load and compare a long row's
candidates. So where SMs are idle, a cluster shares that work, at the price of a slower exchange.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Int32, select_
from cutlass.cute.arch import WARP_SIZE

from cute_kernels.kernels.common.indexer.passing import Passing
from cute_kernels.pipelines.barriers import BarrierPool, sync_all, sync_cluster_memory
from cute_kernels.pipelines.cluster import Mailboxes
from cute_kernels.pipelines.integers import divide
from cute_kernels.pipelines.memory import (
    WORD_BYTES,
    Registers,
    load_shared,
    store_shared_if,
    vector,
)
from cute_kernels.pipelines.roles import GROUP_WARPS

CLUSTER_CTAS = WARP_SIZE // GROUP_WARPS  # of one warpgroup each, so that a lane stands for a warp
_MOST_WORDS = 2  # that a warp trades at once
EXCHANGE_BYTES = Mailboxes.bytes(CLUSTER_CTAS, WARP_SIZE, _MOST_WORDS)


@dataclass(frozen=True)
class Team(ABC):
    warps: int
    list_address: Int32

    @property
    @abstractmethod
    def row(self) -> Int32:
        """The team's row, among those of the launch."""

    @property
    @abstractmethod
    def warp(self) -> Int32:
        """This warp's number in the team."""

    @property
    def thread(self) -> Int32:
        return self.warp * WARP_SIZE + cute.arch.lane_idx()

    @abstractmethod
    def trade(self, words: Sequence[Int32]) -> Sequence[Int32]:
        """Give lane w the words of warp w, modulo the warps. It orders reads of the list."""

    @abstractmethod
    def add_to_list(self, passing: Passing) -> None: ...

    @abstractmethod
    def sync(self) -> None:
        """Let the whole team see what it has written, to the list or to global memory."""

    def listed(self, entry: Int32) -> Int32:
        """A warp may read only its own run of the entries."""
        return load_shared(self.list_address + entry * WORD_BYTES, Int32)

    def count(self, own: Int32) -> Int32:
        """Give lane w the sum over warp w, and further lanes zero."""
        (count,) = self.trade([cute.arch.warp_redux_sync(own, "add")])
        return Int32(select_(cute.arch.lane_idx() < self.warps, count, 0))


@dataclass(frozen=True)
class CtaTeam(Team):
    """Trades go through two boxes in turn, and so take one barrier."""

    boxes: Int32
    box: Registers  # the offset of the next

    @classmethod
    def create(cls, warps: int, list_address: Int32, boxes: Int32) -> "CtaTeam":
        return cls(warps, list_address, boxes, box=Registers.holding(Int32(0)))

    @property
    def row(self) -> Int32:
        return cute.arch.block_idx()[0]

    @property
    def warp(self) -> Int32:
        return cute.arch.warp_idx()

    def trade(self, words: Sequence[Int32]) -> Sequence[Int32]:
        lane = cute.arch.lane_idx()
        size = len(words) * WORD_BYTES
        (box,) = self.box.get()
        self.box.set(box ^ (EXCHANGE_BYTES // 2))
        store_shared_if(lane == 0, self.boxes + box + self.warp * size, vector(words))
        sync_all()
        at = self.boxes + box + (lane & (self.warps - 1)) * size
        return load_shared(at, Int32, len(words)).to_elements()

    def add_to_list(self, passing: Passing) -> None:
        passing.store_shared(self.list_address)

    def sync(self) -> None:
        sync_all()


@dataclass(frozen=True)
class ClusterTeam(Team):
    """Each CTA has room for the whole list, and is sent only the entries that its warps read."""

    cta_entries: int
    mailboxes: Mailboxes

    @classmethod
    def create(
        cls, room: int, list_address: Int32, boxes: Int32, pool: BarrierPool
    ) -> "ClusterTeam":
        mailboxes = Mailboxes.create(pool, CLUSTER_CTAS, WARP_SIZE, boxes, _MOST_WORDS)
        pool.publish(CLUSTER_CTAS)
        return cls(WARP_SIZE, list_address, room // CLUSTER_CTAS, mailboxes)

    @property
    def row(self) -> Int32:
        row, _ = divide(cute.arch.block_idx()[0], CLUSTER_CTAS)
        return row

    @property
    def warp(self) -> Int32:
        return cute.arch.block_idx_in_cluster() * GROUP_WARPS + cute.arch.warp_idx()

    def trade(self, words: Sequence[Int32]) -> Sequence[Int32]:
        rank, run = divide(cute.arch.lane_idx(), GROUP_WARPS)
        return self.mailboxes.trade_words(words, read_run=run, read_rank=rank)

    def add_to_list(self, passing: Passing) -> None:
        passing.store_in_cluster(self.list_address, self.cta_entries)

    def sync(self) -> None:
        sync_cluster_memory()
