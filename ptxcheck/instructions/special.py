"""Special registers (ISA §10)."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ptxcheck.faults import unsupported
from ptxcheck.machine.warp import LANE_IDS, Warp


def _thread(warp: Warp) -> tuple[np.ndarray, ...]:
    x, y, _ = warp.cta.launch.geometry.block
    flat = 32 * warp.index + LANE_IDS
    return flat % x, flat // x % y, flat // (x * y)


def _per_cluster(sizes: Any, warp: Warp, operator: Callable[[int, int], int]) -> list[int]:
    return list(map(operator, sizes, warp.cta.launch.geometry.cluster))


# Each takes a Warp, whose attributes mypy has yet to infer when it reads these tables.
_VECTORS: dict[str, Callable[[Any], Any]] = {
    "%tid": _thread,
    "%ntid": lambda warp: warp.cta.launch.geometry.block,
    "%ctaid": lambda warp: warp.cta.block,
    "%nctaid": lambda warp: warp.cta.launch.geometry.grid,
    "%clusterid": lambda warp: warp.cta.cluster.index,
    "%nclusterid": lambda warp: _per_cluster(warp.cta.launch.geometry.grid, warp, int.__floordiv__),
    "%cluster_ctaid": lambda warp: _per_cluster(warp.cta.block, warp, int.__mod__),
    "%cluster_nctaid": lambda warp: warp.cta.launch.geometry.cluster,
}
_SCALARS: dict[str, Callable[[Any], Any]] = {
    "%laneid": lambda warp: LANE_IDS,
    "%cluster_ctarank": lambda warp: warp.cta.rank,
    "%cluster_nctarank": lambda warp: math.prod(warp.cta.launch.geometry.cluster),
    "%dynamic_smem_size": lambda warp: warp.cta.launch.geometry.shared_bytes,
}


def special_register(name: str) -> Callable[[Warp], np.ndarray]:
    vector, _, axis = name.partition(".")
    if name in _SCALARS:
        return lambda warp: np.full(32, _SCALARS[name](warp))
    if vector in _VECTORS and axis in ("x", "y", "z"):
        return lambda warp: np.full(32, _VECTORS[vector](warp)["xyz".index(axis)])
    raise unsupported(f"{name}, which is not a declared register,")
