"""Runs one cluster to its end: warps in a seeded random order, and asynchronous work only when every warp is stuck."""

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ptxcheck.faults import Fault, Site
from ptxcheck.machine.cta import Cta, Rendezvous
from ptxcheck.machine.warp import Wait, Warp
from ptxcheck.ordering.clocks import Agents

if TYPE_CHECKING:
    from ptxcheck.machine.launch import RunningLaunch

_SWITCH_PROBABILITY = 0.05  # at each branch; a warp that blocks always gives way
_TIME_OUTS = 4  # rounds of failed `try_wait`s that change nothing, before they count as a deadlock
_SPIN_LIMIT = 2_000_000  # branches with no synchronisation at all


class Cluster:
    def __init__(self, launch: "RunningLaunch", index: tuple[int, ...], blocks: list[tuple[int, int, int]]) -> None:
        self.launch, self.index = launch, index
        self.agents = Agents(len(blocks), -(-launch.geometry.threads // 32))
        self.events = 0  # counts changes to any barrier
        self.ctas = [Cta(self, rank, block) for rank, block in enumerate(blocks)]
        self.warps = [warp for cta in self.ctas for warp in cta.warps]
        self.barrier = Rendezvous(self.agents.nothing())
        self._quiet = (-1, 0)  # the event count, and for how many switches it has stood
        self.pair_requests: dict[tuple[int, str], Any] = {}  # the first half of a cta_group::2 allocation
        self._in_flight: dict[object, deque[tuple[Callable[[], bool | None], Site]]] = {}

    def defer(self, work: Callable[[], bool | None], site: Site, queue: object = None) -> None:
        """Land `work` later. A queue keeps its order, and goes straight on after work that returns True."""
        self._in_flight.setdefault(work if queue is None else queue, deque()).append((work, site))

    def settle_barrier(self) -> None:
        if self.barrier.warps and self.barrier.settle(self.warps):
            self.barrier = Rendezvous(self.agents.nothing())

    def run(self) -> None:
        random, time_outs, events = self.launch.random, 0, -1
        order = random.sample(self.warps, len(self.warps))
        while True:
            if warp := next((warp for warp in order if warp.runnable()), None):
                self._run_warp(warp)
                order.remove(warp)
                order.insert(random.randrange(len(self.warps)), warp)
            elif self._in_flight:
                self._land(random.choice(list(self._in_flight)))
            elif live := [warp for warp in self.warps if warp.alive]:
                time_outs, events = time_outs + 1 if events == self.events else 0, self.events
                self._time_out(live, time_outs)
            else:
                return

    def _run_warp(self, warp: Warp) -> None:
        chance = self.launch.random.random
        while path := warp.runnable():
            warp.run(path)
            if chance() < _SWITCH_PROBABILITY:
                self._check_for_spinning(warp)
                return

    def _check_for_spinning(self, warp: Warp) -> None:
        events, switches = self._quiet
        self._quiet = (self.events, switches + 1 if events == self.events else 0)
        if switches > _SPIN_LIMIT * _SWITCH_PROBABILITY:
            raise Fault("deadlock", f"about {_SPIN_LIMIT} branches have run with no synchronisation", warp.site())

    def _land(self, key: object) -> None:
        queue = self._in_flight[key]
        while queue:
            work, site = queue.popleft()
            try:
                if not work():
                    break
            except Fault as fault:
                fault.site = fault.site or site
                raise
        if not queue:
            del self._in_flight[key]

    def _time_out(self, live: list[Warp], rounds: int) -> None:
        polling = [(w, path) for w in live for path in w.paths if type(path.wait) is Wait and path.wait.may_time_out]
        if not polling or rounds > _TIME_OUTS:
            raise Fault("deadlock", "no warp can move\n  " + "\n  ".join(line for w in live for line in w.blockers()))
        for warp, path in polling:
            warp.run(path)
