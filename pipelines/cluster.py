"""Sums an accumulator over the CTAs of a cluster."""

from collections.abc import Sequence
from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import AddressSpace, Int32, Numeric, if_generate

from pipelines import barriers
from pipelines.barriers import BarrierPool, mbarrier
from pipelines.memory import Registers, load_shared
from pipelines.roles import GROUP_THREADS, GROUP_WARPS, thread_in_group

COLUMNS = 16  # exchanged at a time


@dataclass(frozen=True)
class ClusterReducer:
    """One warpgroup in each of `size` CTAs. Each CTA owns an equal run of the columns, and adds them in rank order."""

    BYTES = COLUMNS * GROUP_THREADS * 4

    size: int
    inbox: Int32  # [source rank][vector][thread]
    full: Int32
    empty: Int32
    phase: Registers

    @classmethod
    def create(cls, pool: BarrierPool, size: int, inbox: Int32) -> "ClusterReducer":
        full, empty = (pool.take(1, size * GROUP_WARPS) for _ in range(2))
        return cls(size, inbox, full, empty, Registers.holding(Int32(0)))

    def reduce(self, values: Sequence[Numeric]) -> list[Numeric]:
        """Take a thread's COLUMNS fp32 or int32 values, and return the sums of the ones that this CTA owns."""
        owned, lane, (phase,) = COLUMNS // self.size, cute.arch.lane_idx(), self.phase.get()
        width = min(owned, 4)

        def slot(source: int | Int32, column: int) -> Int32:
            return self.inbox + ((source * owned + column) * GROUP_THREADS + thread_in_group() * width) * 4

        barriers.wait(self.empty, phase ^ 1)
        # Each warp tells each owner what it is about to send there.
        size = owned * 32 * 4
        if_generate(lane < self.size, lambda: cute.arch.mbarrier_arrive_and_expect_tx(mbarrier(self.full), size, lane))
        for first in range(0, COLUMNS, width):
            at = slot(cute.arch.block_idx_in_cluster(), first % owned)
            words = tuple(value.bitcast(Int32) for value in values[first : first + width])
            pointer = cute.make_ptr(Int32, at, AddressSpace.smem, assumed_align=4 * width)
            cute.arch.store_async_dsmem(pointer, words, mbarrier(self.full), first // owned)
        barriers.wait_in_cluster(self.full, phase)
        self.phase.set(phase ^ 1)

        sums = []
        for column in range(0, owned, width):
            total, *others = (load_shared(slot(source, column), values[0].dtype, width) for source in range(self.size))
            sums += sum(others, total).to_elements()
        cute.arch.sync_warp()
        if_generate(lane < self.size, lambda: cute.arch.mbarrier_arrive(mbarrier(self.empty), lane))
        return sums
