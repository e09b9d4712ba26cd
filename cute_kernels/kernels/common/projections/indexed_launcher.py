"""Launches `indexed_prolog`: the launches of `mla_prolog` and of `index_prolog`, in fewer.

    apart                          shared, in a decode step
    down, up, key, query, finish   down beside key, up beside query, finish

The indexer's key needs only x, as the down projection does. Its query needs only `cq`, and so can
take the up projection's own input, which lacks just the 1/rms that each applies after its product.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from cute_kernels.kernels.calls import IndexedPrologCall
from cute_kernels.kernels.common.gemm.config import ROWS, Input
from cute_kernels.kernels.common.gemm.kernel import GemmKernel
from cute_kernels.kernels.common.gemm.plan import GemmBackend, prepare_rehearsed
from cute_kernels.kernels.common.gemm.product_launch import ProductLaunch
from cute_kernels.kernels.common.gemm.side_by_side import SideBySide, can_share_a_launch
from cute_kernels.kernels.common.projections import index_launcher, prolog_launcher
from cute_kernels.runtime.executor import Executor, Start


def prepare(executor: Executor, gemm: GemmBackend, call: IndexedPrologCall) -> list[Start]:
    grid = call.prolog.x.shape[:2]
    return prepare_rehearsed(executor, gemm, grid, lambda on, grid: _prepare(on, gemm, call, grid))


def _prepare(
    executor: Executor, gemm: GemmBackend, call: IndexedPrologCall, planned_grid: Sequence[int]
) -> list[Start]:
    down, up = prolog_launcher.products(executor, gemm, call.prolog, planned_grid)
    key, query, finish = index_launcher.launches(executor, gemm, call.index, planned_grid)
    with_key = with_query = None
    # Only tcgen05's kernels have been modelled side by side.
    if executor.target.backend == "sm100" and not any(
        each.ahead for each in (down, up, key, query)
    ):
        with_key = _beside(executor, down, key, split=down.kernel.config.split)
        if call.prolog.w.smooth is None and _is_plain(up.kernel) and _is_plain(query.kernel):
            on_own_input = query.arguments | {"activations": up.arguments["query"]}
            with_query = _beside(executor, up, replace(query, arguments=on_own_input), split=1)
    return [
        *([with_key] if with_key else down.prepare(executor)),
        *([with_query] if with_query else up.prepare(executor)),
        *([] if with_key else key.prepare(executor)),
        *([] if with_query else query.prepare(executor)),
        finish,
    ]


def _is_plain(kernel: GemmKernel) -> bool:
    """Whether its 16-bit activations go from TMA straight to the MMA."""
    return kernel.config.input is Input.LOADED and not kernel.config.multiplies_codes


def _beside(
    executor: Executor, first: ProductLaunch, linear: ProductLaunch, split: int
) -> Start | None:
    """Join a plain product to a launch if that can be, on the clusters that are left."""
    has_norm = linear.arguments["activations"].norm is not None
    config = replace(linear.kernel.config, split=split, finishes_norm=has_norm)
    own_config = first.kernel.config
    if not can_share_a_launch(own_config, config):
        return None

    own = linear.arguments["schedule"]
    units = math.ceil(linear.arguments["features"] / ROWS) if split == 1 else own.units
    rows = ROWS if split == 1 else linear.arguments["tile_rows"]
    schedule = own.of_units(units, max_clusters=1)

    # Counted in the launch's clusters. With too few items for one, some CTAs would have none.
    size = own_config.cluster
    room = max(2 * executor.target.clusters_of(size) - first.arguments["schedule"].clusters, 1)
    wanted = schedule.items * split // size
    if wanted == 0:
        return None
    schedule = replace(schedule, clusters=min(wanted, room) * size // split)

    second = replace(linear.kernel, projection=replace(linear.kernel.projection, config=config))
    arguments = linear.arguments | {"schedule": schedule, "tile_rows": rows}
    both = SideBySide(first.kernel, second)
    return executor.prepare(both, first=first.arguments, second=arguments)
