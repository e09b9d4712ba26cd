"""Finds where a team's work starts on the line of ticks that `split_kv.py` describes.

Each CTA does this for itself, so there is no planning launch. A warp cuts the requests into 128
runs and takes a prefix sum of their ticks. The run that holds the team's first tick is cut up in
the same way, until it is a single request. A batch of up to 128 requests takes one round, and
one of up to 32 a shorter round, with a request for each lane.
"""

from collections.abc import Callable
from functools import reduce

import cutlass
import cutlass.cute as cute
from cutlass import Int32, select_
from cutlass.cute.arch import WARP_SIZE

from cute_kernels.pipelines.integers import Divisor, ceil_div
from cute_kernels.pipelines.loops import nonempty_range
from cute_kernels.pipelines.memory import Registers
from cute_kernels.pipelines.reduce import running_sums

_RUNS_PER_LANE = 4

TicksOf = Callable[[Int32], Int32]  # a request's ticks, by its index. Zero past the last request


@cute.jit
def find_start(
    ticks_of: cutlass.Constexpr[TicksOf],
    requests: Int32,
    team: Int32,
    teams: cutlass.Constexpr[Divisor],
    least_ticks: Int32,
) -> tuple[Int32, Int32, Int32]:
    """Return the team's first request, its first tick in that request, and every team's ticks.

    A whole warp calls this. A team that has no work gets a request past the last.
    """
    search = Registers.holding(Int32(0), requests, Int32(0), Int32(0))
    if requests <= WARP_SIZE:
        _narrow(search, [ticks_of(cute.arch.lane_idx())], Int32(1), team, teams, least_ticks)
    while search.get()[1] > 1:
        first, count, _, _ = search.get()
        run_length = ceil_div(count, WARP_SIZE * _RUNS_PER_LANE)
        lane_first = first + cute.arch.lane_idx() * _RUNS_PER_LANE * run_length
        run_ticks = _ticks_of_runs(ticks_of, lane_first, run_length)
        _narrow(search, run_ticks, run_length, team, teams, least_ticks)
    request, _, tick, team_ticks = search.get()
    return request, tick, team_ticks


def _narrow(
    search: Registers,
    run_ticks: list[Int32],
    run_length: Int32,
    team: Int32,
    teams: Divisor,
    least_ticks: Int32,
) -> None:
    """One round. The wanted tick is counted from request `first`, where the lanes' runs start."""
    first, _, tick, team_ticks = search.get()
    # Only the first round covers the whole batch, so only its total is used. The prefix sum would
    # give it too, but later.
    total = cute.arch.warp_redux_sync(sum(run_ticks), "add")
    run_ends = running_sums(*run_ticks)
    even_ticks = cutlass.max(ceil_div(total, teams), least_ticks)
    is_first_round = team_ticks == 0
    tick = Int32(select_(is_first_round, team * even_ticks, tick))
    team_ticks = Int32(select_(is_first_round, even_ticks, team_ticks))

    # Skip the runs that end before the wanted tick.
    lane_runs_before = sum(Int32(end <= tick) for end in run_ends)
    up_to_lane = cute.arch.lane_idx() * len(run_ends) + lane_runs_before
    runs_before = cute.arch.warp_redux_sync(
        Int32(select_(lane_runs_before > 0, up_to_lane, 0)), "max"
    )
    ends_before = [Int32(select_(end <= tick, end, 0)) for end in run_ends]
    lane_ticks_before = reduce(cutlass.max, ends_before)
    next_first = first + runs_before * run_length
    ticks_before = cute.arch.warp_redux_sync(lane_ticks_before, "max")
    search.set(next_first, run_length, tick - ticks_before, team_ticks)


def _ticks_of_runs(ticks_of: TicksOf, first: Int32, run_length: Int32) -> list[Int32]:
    """Add up each of this lane's runs. They advance together, so that their loads overlap."""
    totals = Registers.holding(*[Int32(0)] * _RUNS_PER_LANE)
    for done in nonempty_range(0, run_length):
        sums = [
            total + ticks_of(first + run * run_length + done)
            for run, total in enumerate(totals.get())
        ]
        totals.set(*sums)
    return totals.get()
