"""Threads t and t + 64 of a softmax group have the same row, but no warp reaches another's TMEM lanes."""

from dataclasses import dataclass

from cutlass import Int32, Numeric, Vector

from cute_kernels.kernels.wide.config import ROWS, SOFTMAX_GROUPS
from pipelines.barriers import BarrierPool, NamedBarrier
from pipelines.memory import load_shared, store_shared, vector
from pipelines.milestones import Milestone
from pipelines.ring import Warps
from pipelines.roles import GROUP_THREADS, GROUP_WARPS, thread_in_group, warp_in_group


@dataclass(frozen=True)
class Trade:
    """A buffer in shared memory through which those two swap words, once a tile. The groups hold it in turn."""

    address: Int32
    barrier: int  # the first of two named barriers
    done: Milestone

    @classmethod
    def create(cls, pool: BarrierPool, address: Int32, barrier: int) -> "Trade":
        return cls(address, barrier, Milestone.create(pool, Warps(GROUP_WARPS), SOFTMAX_GROUPS))

    def send(self, tile: Int32, words: Vector) -> None:
        elements = words.to_elements()
        self.done.wait(tile - 1)
        for i in range(0, len(elements), 4):
            store_shared(self._box(thread_in_group() ^ ROWS, i), vector(elements[i : i + 4]))

    def receive(self, tile: Int32, kind: type[Numeric], count: int) -> list[Numeric]:
        NamedBarrier(self.barrier + (warp_in_group() & 1), 64).sync()
        quads = [load_shared(self._box(thread_in_group(), i), kind, 4) for i in range(0, count, 4)]
        self.done.reach(tile)
        return [word for quad in quads for word in quad.to_elements()]

    def _box(self, thread: Int32, word: int) -> Int32:
        return self.address + thread * 16 + word * 4 * GROUP_THREADS
