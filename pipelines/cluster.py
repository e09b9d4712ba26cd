"""Sums an accumulator over the CTAs of a cluster, and turns it so that one warp holds a column."""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import AddressSpace, Float32, Int32, Vector, const_expr
from cutlass.experimental import primitives

from pipelines.barriers import BarrierPool, NamedBarrier, mbarrier
from pipelines.memory import Registers, load_shared, shared_pointer, store_shared
from pipelines.roles import GROUP_WARPS, warp_in_group

COLUMNS = 16  # exchanged at a time
ROWS_PER_LANE = 4
_COLUMN_BYTES = 128 * 4


@dataclass(frozen=True)
class ClusterReducer:
    """One warpgroup in each of `size` CTAs. Column c belongs to CTA c % size, which adds the parts in rank order."""

    BYTES = COLUMNS * _COLUMN_BYTES

    size: int
    inbox: Int32  # [source rank][owned column][row]
    group: NamedBarrier  # stands in for the two mbarriers when the CTA is alone
    full: Int32
    empty: Int32
    phase: Registers

    @classmethod
    def create(cls, pool: BarrierPool, size: int, inbox: Int32, group: NamedBarrier) -> "ClusterReducer":
        full, empty = (pool.take(1, size * GROUP_WARPS) if size > 1 else None for _ in range(2))
        return cls(size, inbox, group, full, empty, Registers.holding(Int32(0)))

    def reduce(self, values: Vector, rows: int) -> list[tuple[Int32, Vector]]:
        """Take COLUMNS columns of an accumulator of 64 or 128 rows, as `tmem.load` gives them.

        Returns this warp's columns, each with the sums for rows `4 · lane` to `4 · lane + 3`, modulo `rows`.
        """
        self._send(values, rows)
        owned = COLUMNS // self.size
        first_row = (cute.arch.lane_idx() * ROWS_PER_LANE) & (rows - 1)
        columns = []
        for turn in range(owned // GROUP_WARPS):
            slot = turn * GROUP_WARPS + warp_in_group()
            at = self.inbox + slot * _COLUMN_BYTES + first_row * 4
            total, *others = (
                load_shared(at + source * owned * _COLUMN_BYTES, Float32, ROWS_PER_LANE) for source in range(self.size)
            )
            columns.append((slot * self.size + self._rank(), sum(others, total)))
        self._release()
        return columns

    def _rank(self) -> Any:
        return cute.arch.block_idx_in_cluster() if self.size > 1 else 0

    @cute.jit
    def _send(self, values: Vector, rows: cutlass.Constexpr) -> None:
        lane, rows_per_warp = cute.arch.lane_idx(), rows // GROUP_WARPS
        row = warp_in_group() * rows_per_warp + lane
        at = self.inbox + self._rank() * (self.BYTES // self.size) + row * 4
        if const_expr(self.size == 1):
            if lane < rows_per_warp:
                for column in cutlass.range_constexpr(COLUMNS):
                    store_shared(at + column * _COLUMN_BYTES, values[column])
            self.group.sync()
        else:
            (phase,) = self.phase.get()
            cute.arch.mbarrier_wait(mbarrier(self.empty), phase ^ 1)
            if lane < self.size:  # each warp tells each owner what it is about to send there
                size = COLUMNS // self.size * rows_per_warp * 4
                cute.arch.mbarrier_arrive_and_expect_tx(mbarrier(self.full), size, lane)
            if lane < rows_per_warp:
                for column in cutlass.range_constexpr(COLUMNS):
                    slot = cute.make_ptr(Int32, at + column // self.size * _COLUMN_BYTES, AddressSpace.smem)
                    word = values[column].bitcast(Int32)
                    cute.arch.store_async_dsmem(slot, word, mbarrier(self.full), column % self.size)
            _wait_in_cluster(self.full, phase)
            self.phase.set(phase ^ 1)

    @cute.jit
    def _release(self) -> None:
        if const_expr(self.size == 1):
            self.group.sync()
        else:
            cute.arch.sync_warp()
            lane = cute.arch.lane_idx()
            if lane < self.size:
                cute.arch.mbarrier_arrive(mbarrier(self.empty), lane)


@cute.jit
def _wait_in_cluster(barrier: Int32, phase: Int32) -> None:
    """`st.async` releases at cluster scope, so its data is acquired at that scope too."""
    while not primitives.mbarrier_try_wait_parity(shared_pointer(barrier), phase, scope="cluster", order="acquire"):
        pass
