"""The replay's clockwork: moments that remember what led to them, units that serve in turn, and a loop of processes."""

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Callable, Generator
from typing import Any

# (clocks, what the time since the previous moment went on, that moment). Followed back, it is the critical path.
Moment = tuple[float, str, Any]
START: Moment = (0.0, "", None)
Process = Generator[float | None, None, None]  # yields the time at which it goes on, or None to be woken by another


def after(moment: Moment, clocks: float, cause: str) -> Moment:
    return moment[0] + clocks, cause, moment[2] if moment[1] == cause else moment


def latest(first: Moment, second: Moment) -> Moment:
    return second if second[0] > first[0] else first


def critical_path(moment: Moment) -> Counter[str]:
    causes: Counter[str] = Counter()
    while (previous := moment[2]) is not None:
        causes[moment[1]] += moment[0] - previous[0]
        moment = previous
    return causes


class Unit:
    """Serves one request at a time, in the order that they come."""

    def __init__(self, name: str) -> None:
        self.name, self.free, self.busy = name, START, 0.0

    def serve(self, now: Moment, clocks: float) -> Moment:
        self.busy += clocks
        self.free = after(latest(now, self.free), clocks, self.name)
        return self.free


class Countdown:
    """Happens when it has been reached `count` times, at the latest of those moments."""

    __slots__ = ("_waiters", "count", "moment")

    def __init__(self, count: int) -> None:
        self.count, self.moment = count, START
        self._waiters: list[Callable[[Moment], None]] = []

    def reach(self, moment: Moment) -> None:
        self.count, self.moment = self.count - 1, latest(self.moment, moment)
        while self._waiters and not self.count:
            self._waiters.pop(0)(self.moment)

    def then(self, waiter: Callable[[Moment], None]) -> None:
        if self.count:
            self._waiters.append(waiter)
        else:
            waiter(self.moment)


class Loop:
    def __init__(self) -> None:
        self._queue: list[tuple[float, int, Process]] = []
        self._order = itertools.count()
        self.horizon = math.inf  # until when the running process is the only one that can act

    def wake(self, process: Process, time: float) -> None:
        heapq.heappush(self._queue, (time, next(self._order), process))
        self.horizon = self._queue[0][0]

    def at(self, moment: Moment, action: Callable[[Moment], None]) -> None:
        def once() -> Process:
            action(moment)
            yield None

        self.wake(once(), moment[0])

    def run(self) -> None:
        queue = self._queue
        while queue:
            process = heapq.heappop(queue)[2]
            self.horizon = queue[0][0] if queue else math.inf
            if (time := next(process, None)) is not None:
                self.wake(process, time)
