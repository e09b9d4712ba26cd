"""Launches `indexed_prolog`: the launches of `mla_prolog` and of `index_prolog`, in fewer.

    apart                          shared, in a decode step
    down, up, key, query, finish   down beside key, up beside query, finish

The indexer's key needs only x, as the down projection does. Its query needs only `cq`, and so can
take the up projection's own input, which lacks just the 1/rms that each applies after its product.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch

from cute_kernels.kernels.calls import IndexedPrologCall
from cute_kernels.kernels.common.gemm.config import ROWS, Input
from cute_kernels.kernels.common.gemm.kernel import GemmKernel
from cute_kernels.kernels.common.gemm.plan import GemmBackend
from cute_kernels.kernels.common.gemm.schedule import Schedule
from cute_kernels.kernels.common.gemm.side_by_side import SideBySide, can_share_a_launch
from cute_kernels.kernels.common.projections import index_launcher, prolog_launcher
from cute_kernels.runtime.executor import Executor, Start
from cute_kernels.runtime.launch import Kernel
from cute_kernels.runtime.target import Target


@dataclass(frozen=True)
class _Planned:
    """A launch that is not prepared yet."""

    kernel: Any
    arguments: dict[str, Any]

    def __call__(self) -> None:
        raise AssertionError("only a prepared launch can start")


@dataclass
class _Planner:
    """An executor that allocates, and hands each launch back as it was asked for."""

    target: Target
    empty: Callable[[Sequence[int], torch.dtype], torch.Tensor]

    def prepare(self, kernel: Kernel, **arguments: Any) -> Start:
        return _Planned(kernel, arguments)


def prepare(executor: Executor, gemm: GemmBackend, call: IndexedPrologCall) -> list[Start]:
    def rehearse(dry: Executor) -> None:
        for tokens in gemm.REHEARSED_TOKENS:
            _prepare(dry, gemm, call, planned_grid=(1, tokens))

    executor.rehearse(rehearse)
    return _prepare(executor, gemm, call, planned_grid=call.prolog.x.shape[:2])


def _prepare(
    executor: Executor, gemm: GemmBackend, call: IndexedPrologCall, planned_grid: Sequence[int]
) -> list[Start]:
    planner = cast(Executor, _Planner(executor.target, executor.empty))
    prolog = prolog_launcher.prepare_for_grid(planner, gemm, call.prolog, planned_grid)
    index = index_launcher.prepare_for_grid(planner, gemm, call.index, planned_grid)
    launches = cast(list[_Planned], prolog + index)
    # Neither has a launch to quantise, nor has any other back end been modelled so.
    if (len(prolog), len(index)) == (2, 3) and executor.target.backend == "sm100":
        down, up, key, query, finish = launches
        first = _beside(executor.target, down, key, split=down.kernel.config.split)
        second = None
        if call.prolog.w.smooth is None and _is_plain(up.kernel) and _is_plain(query.kernel):
            on_own_input = query.arguments | {"activations": up.arguments["query"]}
            second = _beside(executor.target, up, replace(query, arguments=on_own_input), split=1)
        launches = [first or down, second or up]
        launches += [each for each, shared in ((key, first), (query, second)) if not shared]
        launches.append(finish)
    return [executor.prepare(each.kernel, **each.arguments) for each in launches]


def _is_plain(kernel: GemmKernel) -> bool:
    """Whether its 16-bit activations go from TMA straight to the MMA."""
    return kernel.config.input is Input.LOADED and not kernel.config.multiplies_codes


def _beside(target: Target, first: _Planned, linear: _Planned, split: int) -> _Planned | None:
    """Join a plain product to a launch if that can be, on the clusters that are left."""
    has_norm = linear.arguments["activations"].norm is not None
    config = replace(linear.kernel.config, split=split, finishes_norm=has_norm)
    own_config = first.kernel.config
    if not can_share_a_launch(own_config, config):
        return None

    old = linear.arguments["schedule"]
    units = math.ceil(linear.arguments["features"] / ROWS) if split == 1 else old.units
    rows = ROWS if split == 1 else linear.arguments["tile_rows"]
    schedule = Schedule.plan(old.outer, old.inner, units, 1, old.box_tokens)

    # Counted in the launch's clusters. With too few items for one, some CTAs would have none.
    size = own_config.cluster
    room = max(2 * target.clusters_of(size) - first.arguments["schedule"].clusters, 1)
    wanted = schedule.items * split // size
    if wanted == 0:
        return None
    schedule = replace(schedule, clusters=min(wanted, room) * size // split)

    second = replace(linear.kernel, projection=replace(linear.kernel.projection, config=config))
    arguments = linear.arguments | {"schedule": schedule, "tile_rows": rows}
    return _Planned(
        SideBySide(first.kernel, second), {"first": first.arguments, "second": arguments}
    )
