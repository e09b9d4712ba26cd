"""What each warp did, in its own order and with no times. Counts are sums over this, and the cost model replays it."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from ptxcheck.machine.global_memory import Region

SECTOR = 32  # bytes: the least that the caches move


@dataclass(slots=True, eq=False)
class Signal:
    """What a wait ends on: one phase of an mbarrier, one use of a barrier, or one group of bulk stores."""

    rank: int | None = None  # of the CTA that holds the mbarrier
    senders: int = 0


@dataclass(slots=True)
class Sender:
    """An event that counts towards signals. Which phase it meets is known only when it lands."""

    signals: list[Signal] = field(default_factory=list, kw_only=True)

    def sends(self, signal: Signal) -> None:
        if signal not in self.signals:
            self.signals.append(signal)
            signal.senders += 1


@dataclass(slots=True)
class Traffic:
    """The global memory that one instruction touches."""

    region: "Region"
    sectors: np.ndarray
    size: int  # the bytes that were asked for


def sectors_of(starts: np.ndarray, size: int) -> np.ndarray:
    """The sectors under runs of `size` bytes, with repeats only where runs share one."""
    first, last = (starts.reshape(-1, 1) + offset >> 5 for offset in (0, size - 1))
    sectors = first + np.arange(-(-(size + SECTOR - 1) // SECTOR))
    return sectors[sectors <= last].astype(np.uint32)


@dataclass(slots=True)
class SharedAccess:
    cycles: int  # of the port
    conflicts: int  # those of the cycles that bank conflicts add
    remote_bytes: int  # in another CTA
    writes: bool


@dataclass(slots=True)
class GlobalAccess:
    traffic: Traffic
    writes: bool


@dataclass(slots=True)
class TmemAccess:
    size: int
    writes: bool


@dataclass(slots=True)
class TmaLoad(Sender):
    map: int  # its offset among the parameters
    traffic: Traffic
    size: int  # in each receiver, with the zero fill
    receivers: list[int]  # none for a prefetch into L2
    gathers: bool
    last_lane: bool  # of those that issue one together


@dataclass(slots=True)
class TmaStore(Sender):
    """Its two signals are that its group has read shared memory, and has written."""

    map: int
    traffic: Traffic
    last_lane: bool


@dataclass(slots=True)
class Prefetch:
    traffic: Traffic


@dataclass(slots=True)
class MapPrefetch:
    map: int


@dataclass(slots=True)
class RemoteStore(Sender):
    size: int


@dataclass(slots=True, frozen=True)
class Multiply:
    m: int
    n: int
    depth: int
    group: int
    a_in_tmem: bool

    @property
    def cycles(self) -> int:
        """Of each CTA's tensor core. A CTA that is alone with M = 64 leaves half of it idle."""
        return self.n // (4 if (self.group, self.m) == (2, 128) else 2)

    @property
    def full_rate_cycles(self) -> float:
        return self.m * self.n / (256 * self.group)

    @property
    def a_cycles(self) -> int:
        """Of the shared-memory port. A row of an operand is 32 bytes, and the port gives 128 a cycle."""
        return 0 if self.a_in_tmem else self.m // self.group // 4

    @property
    def port_cycles(self) -> int:
        return self.a_cycles + self.n // self.group // 4


@dataclass(slots=True)
class Commit(Sender):
    pass


@dataclass(slots=True)
class Arrive(Sender):
    barrier: str  # "mbarrier", "cta", "cluster" or "relaxed cluster"


@dataclass(slots=True)
class Await:
    signal: Signal


@dataclass(slots=True)
class Drain:
    """The warp waits for its own accesses."""

    what: str  # "shared", "global loads", "tmem loads" or "tmem stores"


@dataclass(slots=True)
class TmemColumns:
    change: int  # negative when they are freed


class Shuffle:
    pass


class AwaitEarlierKernels:
    pass


class LetNextKernelStart:
    pass


@dataclass(slots=True)
class Stretch:
    """Statements that ran one after the other, with the events of each."""

    first: int
    end: int
    events: dict[int, list[object]] = field(default_factory=dict)


@dataclass(frozen=True)
class CtaTrace:
    warps: list[list[Stretch]]
    bytes_in_flight: int  # the most that its TMA loads had under way, where each lands as late as it may


ClusterTrace = list[CtaTrace]
