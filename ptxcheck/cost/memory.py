"""HBM and L2, which the whole chip shares. A sampled cluster's requests count for every cluster that it stands for."""

import heapq
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ptxcheck.cost.events import START, Moment, Unit, after, latest
from ptxcheck.cost.hardware import Hardware
from ptxcheck.cost.sample import Reads
from ptxcheck.machine.trace import SECTOR, Traffic

if TYPE_CHECKING:
    from ptxcheck.machine.global_memory import Region


@dataclass
class _Ahead:
    """What one launch has prefetched of a tensor, and left for a later one to load."""

    first_fetch: int
    last_fetch: int
    size: float = 0


class Client:
    """One cluster's view of the L2."""

    def __init__(self, weight: int, reads: Mapping["Region", Reads]) -> None:
        self.weight = weight
        self.reads = reads  # of its whole launch
        self._fetches: dict[Region, np.ndarray] = {}

    def fetches(self, region: "Region") -> np.ndarray:
        """For each sector, the number of the fetch that brought it in."""
        if region not in self._fetches:
            self._fetches[region] = np.zeros(region.sectors, np.int32)
        return self._fetches[region]


class Memory:
    def __init__(self, hardware: Hardware) -> None:
        self._hardware, self.hbm, self.l2 = hardware, Unit("HBM"), Unit("L2")
        self._sms = hardware.chip.sms
        self._hbm_rate = hardware.hbm_tb_per_s * 1000 / hardware.ghz
        self._arrivals: list[Moment] = [START]  # of each fetch
        self._filled = [0.0]  # all the bytes that had been fetched by then
        self._oldest_kept = 1
        self._under_way: list[tuple[float, float]] = []  # (arrival, bytes)
        self._in_flight = 0.0
        self._ahead: dict[int, _Ahead] = {}  # by storage
        self._dirty = hardware.l2_bytes * hardware.l2_starts_dirty

    @property
    def hbm_bytes(self) -> float:
        return self.hbm.busy * self._hbm_rate

    def read(self, now: Moment, traffic: Traffic, client: Client, leaves_l2: bool) -> tuple[Moment, float]:
        """When the data could reach an SM with a link of its own to spare, and the latency that is part of that."""
        hardware, fetches = self._hardware, client.fetches(traffic.region)
        known = fetches[traffic.sectors]
        missing = traffic.sectors[known < self._oldest_kept]
        reads, storage = client.reads.get(traffic.region), traffic.region.storage.data_ptr()
        share = reads.from_hbm if reads and len(missing) else 0
        ahead = self._ahead.get(storage) if reads and not reads.only_prefetches else None
        if reads and ahead and ahead.first_fetch >= self._oldest_kept:
            share = max(0, share - ahead.size / reads.size)
        latency = hardware.hbm_ns * hardware.ghz if share else hardware.l2_latency
        arrival = after(self._through_l2(now, traffic, client) if leaves_l2 else now, latency, "memory latency")
        if len(missing) < len(known):
            arrival = latest(arrival, self._arrivals[known.max()])
        if ahead:  # which of those sectors it wants is not known, so it waits for the last
            arrival = latest(arrival, self._arrivals[ahead.last_fetch])
        if reads and share:
            size = len(missing) * SECTOR * share * client.weight
            arrival = self._fetch(now, size, latency, arrival)
            fetches[missing] = number = len(self._arrivals) - 1
            if reads.only_prefetches:
                left = self._ahead.setdefault(storage, _Ahead(number, number))
                left.last_fetch, left.size = number, left.size + size
        return arrival, latency

    def write(self, now: Moment, traffic: Traffic, client: Client) -> Moment:
        """A store is over once it is in L2. Its way on to HBM delays only others, until the L2 is full of stores."""
        fetches = client.fetches(traffic.region)
        fresh = int(np.count_nonzero(fetches[traffic.sectors] < self._oldest_kept)) * SECTOR * client.weight
        self._evict(fresh)  # it is written back in place of what it evicts
        backlog = self.hbm.serve(now, fresh / self._hbm_rate)[0] - now[0] - self._hardware.l2_bytes / self._hbm_rate
        fetches[traffic.sectors] = self._remember(now, fresh)
        accepted = latest(self._through_l2(now, traffic, client), after(now, backlog, "HBM"))
        return after(accepted, self._hardware.l2_latency, "memory latency")

    def _through_l2(self, now: Moment, traffic: Traffic, client: Client) -> Moment:
        size = len(traffic.sectors) * SECTOR * client.weight
        return self.l2.serve(now, size / (self._hardware.l2_rate * self._sms))

    def _fetch(self, now: Moment, size: float, latency: float, earliest: Moment) -> Moment:
        while self._under_way and self._under_way[0][0] <= now[0]:
            self._in_flight -= heapq.heappop(self._under_way)[1]
        size += self._evict(size)
        self._in_flight += size
        crowded = after(now, self._in_flight / self._sms / self._hardware.hbm_crowding, "memory latency")
        served = latest(self.hbm.serve(now, size / self._hbm_rate), crowded)
        arrival = latest(after(served, latency, "memory latency"), earliest)
        heapq.heappush(self._under_way, (arrival[0], size))
        self._remember(arrival, size)
        return arrival

    def _evict(self, size: float) -> float:
        """The bytes that must be written back to make room."""
        written = min(size, self._dirty)
        self._dirty -= written
        return written

    def _remember(self, arrival: Moment, size: float) -> int:
        self._arrivals.append(arrival)
        self._filled.append(self._filled[-1] + size)
        while self._filled[-1] - self._filled[self._oldest_kept] > self._hardware.l2_bytes:
            self._oldest_kept += 1
        return len(self._arrivals) - 1
