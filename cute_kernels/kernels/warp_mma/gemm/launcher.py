"""Chooses how a product runs on `mma.sync`, by an estimate of each choice's clocks.

A product has at most three kernels.

    tokens     tile
    up to 32   32 tokens, with split-K. The kernel quantises its own input
    up to 64   64 tokens, with split-K unless the product is chained
    more       64 tokens
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from cute_kernels.kernels.common.gemm.config import FEW_TOKENS, SLAB, GemmConfig, Input
from cute_kernels.kernels.common.gemm.kernel import Projection
from cute_kernels.kernels.common.gemm.plan import RANKED_FEW_TOKENS, SPLITS, GemmPlan, GemmProblem
from cute_kernels.kernels.warp_mma.budget import most_blocks_per_sm
from cute_kernels.kernels.warp_mma.gemm.config import MANY_TOKENS, WarpGemmConfig
from cute_kernels.kernels.warp_mma.gemm.kernel import WarpGemm
from cute_kernels.runtime.target import Target

__all__ = ["MANY_TOKENS", "REHEARSED_TOKENS", "config", "kernel", "plan"]

REHEARSED_TOKENS: tuple[int, ...] = (1, MANY_TOKENS, MANY_TOKENS + 1)

_LINK_RATE = 40  # bytes a clock between one SM and L2

# Of the math warps, for one slab of 32 tokens.
_SLAB_CLOCKS = 300
_BLOCK_SCALED_SLAB_CLOCKS = 700

_NO_SPLIT = (1,)


def config(target: Target, **choices: Any) -> WarpGemmConfig:
    return WarpGemmConfig(**choices, most_blocks_per_sm=most_blocks_per_sm(target))


def kernel(projection: Projection) -> WarpGemm:
    return WarpGemm(projection)


def plan(
    target: Target, grid: Sequence[int], few: GemmConfig, shape: Sequence[int], ue8m0_scales: bool
) -> GemmPlan:
    """Threads apply block scales here, so it makes no difference whether they are ue8m0."""
    heads, features, depth = shape
    problem = _WarpProblem(
        sms=target.sms,
        heads=heads,
        features=features,
        depth=depth,
        memory_rate=target.architecture.memory_rate,
    )
    tokens = math.prod(grid)
    many = replace(few, tokens=MANY_TOKENS, input=Input.LOADED)
    # Batches that fit a tile are ranked as one size, so a token's result has the same bits in each.
    if tokens <= FEW_TOKENS:
        best = _fastest(problem, few, RANKED_FEW_TOKENS, SPLITS)
    elif tokens <= MANY_TOKENS:
        best = _fastest(problem, many, MANY_TOKENS, _NO_SPLIT if few.chain_depth else SPLITS)
    else:
        best = _fastest(problem, many, tokens, _NO_SPLIT)
    return problem.plan(best.config, grid, best.rows, best.config.tokens)


@dataclass(frozen=True)
class _WarpProblem(GemmProblem):
    memory_rate: float

    def clocks(self, plan: GemmPlan) -> float:
        """Estimate a launch's time, to rank it against others."""
        config = plan.config
        schedule = plan.schedule
        slab_clocks = _BLOCK_SCALED_SLAB_CLOCKS if config.block_scales else _SLAB_CLOCKS
        multiplying = slab_clocks * config.tokens / FEW_TOKENS
        loading = (plan.rows + schedule.n) * SLAB / _LINK_RATE
        in_each_cta = schedule.waves * self.slabs_per_item(config) * max(multiplying, loading)

        boxes = self.passes(config) * self.slabs(config) * schedule.units
        from_memory = boxes * plan.rows * SLAB / (self.sms * self.memory_rate)

        exchanging = schedule.waves * self.exchange_clocks(config, schedule.n)
        # Neither hides the other whole, so a CTA that only just keeps up with memory is worse than
        # one with slack.
        return math.hypot(in_each_cta, from_memory) + exchanging


@functools.lru_cache(maxsize=4096)
def _fastest(
    problem: _WarpProblem, unsplit: GemmConfig, tokens: int, splits: tuple[int, ...]
) -> GemmPlan:
    """The plan for so many tokens whose split and rows take the least time."""
    widest = min(problem.slabs(unsplit), problem.sms)  # each CTA needs a slab, and an SM
    configs = [replace(unsplit, split=split) for split in splits if split <= widest]
    plans = [
        problem.plan(config, (1, tokens), rows, config.tokens)
        for config in configs
        for rows in problem.tile_heights(config)
    ]
    return min(plans, key=problem.clocks)
