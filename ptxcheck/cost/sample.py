"""Picks the clusters of a launch that stand for the rest, and works out how much of their reading reaches HBM."""

import bisect
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ptxcheck.cost.hardware import Chip
from ptxcheck.limits import Geometry, Residency
from ptxcheck.machine.trace import SECTOR, ClusterTrace, GlobalAccess, Prefetch, TmaLoad, TmaStore, Traffic

if TYPE_CHECKING:
    from ptxcheck.machine.global_memory import Region
    from ptxcheck.machine.launch import RunningLaunch
    from ptxcheck.program import Program

_INSTRUCTION_BUDGET = 4_000_000  # of a launch. Once it is spent, further strata reuse the nearest trace


@dataclass(frozen=True)
class Stratum:
    """`weight` consecutive clusters, and the trace of the first."""

    trace: ClusterTrace
    weight: int


@dataclass(frozen=True)
class Reads:
    """A launch's first reads of one tensor."""

    size: int  # if no two clusters read the same bytes
    from_hbm: float  # the share that no other cluster has covered, and no store of the launch before
    only_prefetches: bool


@dataclass(frozen=True)
class Sample:
    name: str
    program: "Program"
    geometry: Geometry
    residency: Residency
    strata: list[Stratum]
    roles: dict[int, str]
    reads: dict["Region", Reads]


def run_strata(launch: "RunningLaunch", chip: Chip, sms: int, progress: Callable[[int, int], None]) -> list[Stratum]:
    """Strata are sized so that the sample makes as many waves on `sms` as the grid does on the chip."""
    size, clusters = math.prod(launch.geometry.cluster), launch.clusters()
    if sms < size:
        raise ValueError(f"a cluster of {size} CTAs needs a sample of at least {size} SMs, and it has {sms}")
    share = chip.cluster_places(chip.sms, size) / chip.cluster_places(sms, size)
    starts = list(itertools.takewhile(lambda i: i < len(clusters), (round(k * share) for k in itertools.count())))

    traces: dict[int, ClusterTrace] = {}
    for start in _ends_first(starts):
        if len(traces) < 2 or sum(launch.hits) < _INSTRUCTION_BUDGET:
            traces[start] = launch.run(clusters[start])
            progress(len(traces), len(starts))
    run = sorted(traces)
    nearest = (traces[run[bisect.bisect_right(run, start) - 1]] for start in starts)
    weights = (end - start for start, end in itertools.pairwise([*starts, len(clusters)]))
    return list(itertools.starmap(Stratum, zip(nearest, weights, strict=True)))


def _ends_first(starts: list[int]) -> list[int]:
    """The first and the last, and then ever more finely between them."""
    order = sorted(range(1, len(starts) - 1), key=lambda i: -(i & -i))
    return [starts[i] for i in dict.fromkeys([0, len(starts) - 1, *order])]


def _global_events(trace: ClusterTrace) -> Iterator[GlobalAccess | Prefetch | TmaLoad | TmaStore]:
    stretches = (stretch for cta in trace for warp in cta.warps for stretch in warp)
    for event in (event for stretch in stretches for events in stretch.events.values() for event in events):
        if isinstance(event, GlobalAccess | Prefetch | TmaLoad | TmaStore):
            yield event


def traffic_of(trace: ClusterTrace) -> Iterator[tuple[Traffic, bool]]:
    """With whether it writes."""
    for event in _global_events(trace):
        yield event.traffic, event.writes if isinstance(event, GlobalAccess) else isinstance(event, TmaStore)


def loaded_regions(strata: list[Stratum]) -> set["Region"]:
    return {
        event.traffic.region
        for stratum in strata
        for event in _global_events(stratum.trace)
        if (isinstance(event, GlobalAccess) and not event.writes) or (isinstance(event, TmaLoad) and event.receivers)
    }


def first_touches(strata: list[Stratum]) -> list[Counter["Region"]]:
    """The bytes of each region that are read, written, and either, if no two clusters touch the same ones."""
    totals = [Counter["Region"]() for _ in range(3)]
    for stratum in strata:
        parts: dict[tuple[Region, int], list[np.ndarray]] = defaultdict(list)
        for traffic, writes in traffic_of(stratum.trace):
            for kind in (writes, 2):
                parts[traffic.region, kind].append(traffic.sectors)
        for (region, kind), sectors in parts.items():
            totals[kind][region] += len(np.unique(np.concatenate(sectors))) * SECTOR * stratum.weight
    return totals
