"""Chooses how a product runs on tcgen05, by an estimate of each choice's clocks.

Most products have three to five kernels. Only the weights decide them, so a rehearsal finds all.

    tokens                       kernel
    up to 32 or 64               half an SM, with split-K
    more, while SMs are idle     for a chained product on few heads: one CTA, with split-K
    up to 128, 256, 512 or 1024  one CTA or a pair, with split-K
    each of those in turn        the same, or 8-bit products, where the kernels above dequantise
    257 to 512                   for plain 16-bit products: a pair that has the weights on M
    more                         a pair, or one CTA where the weights rule a pair out

The rows and the tokens of a tile are run-time values, and are chosen for each call.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from cute_kernels.kernels.common.gemm.config import FEW_TOKENS, PAIR, ROWS, SLAB, GemmConfig, Input
from cute_kernels.kernels.common.gemm.kernel import Projection
from cute_kernels.kernels.common.gemm.plan import RANKED_FEW_TOKENS, SPLITS, GemmPlan, GemmProblem
from cute_kernels.kernels.sm100.gemm.config import TmemConfig
from cute_kernels.kernels.sm100.gemm.kernel import TmemGemm
from cute_kernels.pipelines.architectures import Feature
from cute_kernels.pipelines.cluster import COLUMNS
from cute_kernels.runtime.target import Target

# Bytes a clock for one SM: through its own link, and its share of L2's and of HBM's rate.
_LINK_RATE = 64
_L2_RATE = 46
_HBM_RATE = 25

_MMA_COLUMN_CLOCKS = 2  # of the tensor cores, for one slab and one column of an accumulator
_QUANTISE_SLAB_CLOCKS = 250  # of the input warps
_DEQUANTISE_SLAB_CLOCKS = 300
_SCALE_COLUMN_CLOCKS = 3.4  # of a pair's epilogue, to scale one column of a slab's sums
# A launch to quantise: its hand-off, and its values a clock on each SM. `_slab_clocks` throttles as
# in a long run, and so overstates a short product by half. These are overstated to match.
_QUANTISE_LAUNCH_CLOCKS = 11000
_QUANTISE_RATE = 7
_FINISH_COLUMN_CLOCKS = 12  # of an epilogue warpgroup
_CHAINED_RESULTS = 6  # tiles that a chained item finishes: two, and four of the chained product
_NEAR = 1.1  # times the best time, which is not worth another kernel
_SHORT_SAVING = 0.4  # of a whole item's time. A short one still streams all of its weights

_MIDDLE_LIMITS = (128, 256, 512, 1024)  # tokens, at one of which the middle kernel gives way

MANY_TOKENS = ROWS
REHEARSED_TOKENS: tuple[int, ...] = (1, 2 * FEW_TOKENS, *_MIDDLE_LIMITS, _MIDDLE_LIMITS[-1] + 1)


def config(target: Target, **choices: Any) -> TmemConfig:
    return TmemConfig(**choices, has_int8_mma=target.has(Feature.INT8_TCGEN05))


def kernel(projection: Projection) -> TmemGemm:
    return TmemGemm(projection)


def plan(
    target: Target, grid: Sequence[int], few: GemmConfig, shape: Sequence[int], ue8m0_scales: bool
) -> GemmPlan:
    assert isinstance(few, TmemConfig)
    if few.multiplies_codes and few.input is Input.QUANTISED and few.dtype is torch.bfloat16:
        few = replace(few, dequantised=True, input=Input.LOADED)
    if few.input is Input.LOADED and not few.multiplies_codes:
        # With no raw ring, half an SM has room for a longer tile.
        few = replace(few, tokens=2 * FEW_TOKENS)
    heads, features, depth = shape
    problem = _TmemProblem(
        sms=target.sms, heads=heads, features=features, depth=depth, ue8m0_scales=ue8m0_scales
    )
    tokens = math.prod(grid)
    variant = next(each for each in _variants(problem, few) if tokens <= each.max_tokens)
    return _best_tiles(problem, variant.config, tuple(grid))


@dataclass(frozen=True)
class _TmemProblem(GemmProblem):
    ue8m0_scales: bool

    def tile_heights(self, config: GemmConfig) -> Sequence[int]:
        if config.chain_depth or not config.tokens_on_m:
            return super().tile_heights(config)
        # A pair's threads store whole sectors, of 16 features.
        if self.features % COLUMNS:
            return []
        heights = [ROWS] if config.scales_each_slab else range(ROWS, 0, -COLUMNS)
        if self.heads == 1:
            return heights
        # Its two units meet the same activations, so they must be of one head.
        return [rows for rows in heights if math.ceil(self.features / rows) % 2 == 0]

    def allows(self, config: GemmConfig) -> bool:
        each_cta_has_a_slab = config.split <= self.slabs(config)
        cluster_fits = config.cluster <= self.sms
        return each_cta_has_a_slab and cluster_fits and len(self.tile_heights(config)) > 0

    def exchange_clocks(self, config: GemmConfig, columns: int) -> float:
        clocks = super().exchange_clocks(config, columns)
        if config.pair and not config.tokens_on_m:
            # Its long exchanges fill the link between SMs, over which a wider split sends more.
            return clocks * 2 * (1 - 1 / config.split)
        return clocks

    def clocks(self, plan: GemmPlan) -> float:
        """Estimate a launch's time, to rank it against others."""
        config = plan.config
        columns = config.sides * (plan.rows if config.tokens_on_m else plan.schedule.n)  # of N
        mainloop = self.slabs_per_item(config) * self._slab_clocks(plan, columns)

        results = _CHAINED_RESULTS if config.chain_depth else 1
        finishing = results * _FINISH_COLUMN_CLOCKS * columns / config.split
        # Each side of a pair brings an epilogue warpgroup.
        epilogue = (self.exchange_clocks(config, columns) + finishing) / config.sides

        waves = plan.schedule.waves
        short_period = plan.schedule.short_period(config.sides) if config.has_short_items else 0
        short_waves = waves // short_period if short_period else 0
        items = waves - _SHORT_SAVING * short_waves
        return self._quantising_clocks(plan) + items * (mainloop + epilogue)

    def _quantising_clocks(self, plan: GemmPlan) -> float:
        """Of the launch that comes first, if there is one."""
        if not plan.config.multiplies_codes or plan.config.input is not Input.LOADED:
            return 0
        values = plan.schedule.outer * plan.schedule.inner * self.depth
        return _QUANTISE_LAUNCH_CLOCKS + values / (_QUANTISE_RATE * self.sms)

    def _slab_clocks(self, plan: GemmPlan, columns: int) -> float:
        """A slab takes as long as the slowest of the units that it goes through."""
        config = plan.config
        busy_clusters = min(plan.schedule.items, self.max_clusters(config))
        busy_share = busy_clusters * config.cluster / self.sms
        load_rate = min(_LINK_RATE, _L2_RATE / busy_share)

        # A dequantised slab meets two tiles of tokens, which a head's two products share.
        token_tiles = 1 if config.chain_depth else config.tiles_per_slab
        loading = (plan.rows + token_tiles * plan.schedule.n) * SLAB / load_rate
        converting: float = _QUANTISE_SLAB_CLOCKS if config.input is Input.QUANTISED else 0
        if config.dequantised:
            converting = _DEQUANTISE_SLAB_CLOCKS
        elif config.scales_each_slab and config.pair:
            converting = _SCALE_COLUMN_CLOCKS * columns
        reading_operands = ROWS + columns // config.sides  # shared memory gives a row a clock
        multiplying = _MMA_COLUMN_CLOCKS * config.tiles_per_slab * columns
        # Busy tensor cores lower the clock, and a pair's work on 256 tokens however few there are.
        throttling = multiplying * busy_share if config.blocks_per_sm == 1 else 0
        return max(loading, converting, reading_operands, multiplying) + throttling

    def late_clocks(self, config: GemmConfig) -> float:
        """HBM's time for the weights that are not yet asked for when the previous kernel ends."""
        plan = _best_tiles(self, config, (1, 1))
        ctas = plan.schedule.clusters * config.cluster
        early_boxes = ctas * (config.weight_stages + config.prefetching.ahead)
        early_bytes = early_boxes * plan.rows * SLAB
        all_bytes = self.heads * self.features * self.slabs(config) * SLAB
        return max(all_bytes - early_bytes, 0) / (self.sms * _HBM_RATE)


class _Variant(NamedTuple):
    max_tokens: float
    config: TmemConfig


@functools.lru_cache(maxsize=256)
def _variants(problem: _TmemProblem, unsplit_few: TmemConfig) -> list[_Variant]:
    """The kernels of a product, from the fewest tokens to the most."""
    few = _for_few_tokens(problem, unsplit_few)
    single = replace(few, tokens=MANY_TOKENS, split=1, input=Input.LOADED)
    # Few heads leave room for a second tile of tokens, which is quicker than giving up the split.
    variants = [_Variant(2 * few.tokens if _fits_two_tiles(problem, few) else few.tokens, few)]
    variants += _for_few_heads(problem, single)
    served = max(each.max_tokens for each in variants)

    unsplit = [single, *_paired(problem, single)]
    eight_bit = _paired(problem, replace(single, dequantised=False)) if few.dequantised else []
    if eight_bit:
        return [*variants, *_for_8_bit_weights(problem, unsplit, eight_bit[0], served)]
    middle = _middle(problem, unsplit, served)
    past_one_pair = _past_one_pair(problem, unsplit[-1], middle)
    in_order = sorted([*past_one_pair, middle], key=lambda each: each.max_tokens)
    return [*variants, *in_order, _Variant(math.inf, unsplit[-1])]


def _past_one_pair(problem: _TmemProblem, pair: TmemConfig, middle: _Variant) -> list[_Variant]:
    """On M, a few more tokens than a pair's 256 cost as much as 256 more. So these go on N."""
    limit = 2 * PAIR * ROWS
    # A pair's two units meet the same activations, so they must be of one head.
    if not pair.pair or problem.heads > 1 or pair.chain_depth or pair.weights is not pair.dtype:
        return []
    clocks = functools.partial(_clocks_of_doubling, problem, limit)
    best = min(_with_splits(problem, [replace(pair, weights_on_m=True)]), key=clocks)
    below = middle.config if middle.max_tokens >= limit // 2 else pair
    usual = middle.config if middle.max_tokens >= limit else pair
    if clocks(usual) <= _NEAR * clocks(best):
        return []
    return [_Variant(limit // 2, below), _Variant(limit, best)]


def _for_few_heads(problem: _TmemProblem, single: TmemConfig) -> list[_Variant]:
    """A chained product split in two, for as long as the SMs would otherwise be idle.

    Its CTAs take whole SMs. Behind a launch that does so, two would share the first SM to be free.
    """
    halved = replace(single, split=2)
    if not single.chain_depth or single.multiplies_codes or not problem.allows(halved):
        return []
    tiles = problem.max_clusters(halved) // problem.heads
    limits = [each for each in (2 * FEW_TOKENS, *_MIDDLE_LIMITS) if each <= tiles * FEW_TOKENS]
    if not limits or _clocks(problem, halved, limits[-1]) >= _clocks(problem, single, limits[-1]):
        return []
    return [_Variant(limits[-1], halved)]


def _for_8_bit_weights(
    problem: _TmemProblem, dequantising: list[TmemConfig], eight_bit: TmemConfig, served: float
) -> list[_Variant]:
    """A kernel for each doubling of the tokens. One that is needed anyway serves if it nearly ties.

    A decode step gets no launch to quantise. Prompts want 8-bit products, at twice the rate.
    """
    variants: list[_Variant] = []
    for limit in (each for each in _MIDDLE_LIMITS if each > served):
        is_decode_step = limit == _MIDDLE_LIMITS[0]
        for_prompts = [] if is_decode_step else [eight_bit]
        needed = for_prompts + [each.config for each in variants]
        clocks = functools.partial(_clocks_of_doubling, problem, limit)
        best = min(_with_splits(problem, dequantising + for_prompts), key=clocks)
        spare = min(needed, key=clocks, default=best)
        variants.append(_Variant(limit, spare if clocks(spare) <= _NEAR * clocks(best) else best))
    return [*variants, _Variant(math.inf, eight_bit)]


def _clocks_of_doubling(problem: _TmemProblem, limit: int, config: TmemConfig) -> float:
    """The geometric mean of both ends of the range that goes up to `limit` tokens."""
    least = limit // 2 + FEW_TOKENS
    return math.sqrt(_clocks(problem, config, least) * _clocks(problem, config, limit))


def _middle(problem: _TmemProblem, unsplit: list[TmemConfig], served: float) -> _Variant:
    """The kernel for more than `served` tokens, and the limit, that gain most on `unsplit[-1]`."""
    sample_sizes = (int(served) + FEW_TOKENS, *(each for each in _MIDDLE_LIMITS if each > served))

    def loss(variant: _Variant) -> float:
        """Negative for a gain. Logarithms give each of the sizes that it serves the same weight."""
        return sum(
            math.log(_clocks(problem, variant.config, each) / _clocks(problem, unsplit[-1], each))
            for each in sample_sizes
            if each <= variant.max_tokens
        )

    allowed = _with_splits(problem, unsplit)
    return min((_Variant(limit, each) for limit in _MIDDLE_LIMITS for each in allowed), key=loss)


def _with_splits(problem: _TmemProblem, unsplit: list[TmemConfig]) -> list[TmemConfig]:
    splits = (1,) if unsplit[0].chain_depth else SPLITS
    configs = [replace(each, split=split) for each in unsplit for split in splits]
    return [each for each in configs if problem.allows(each)]


def _fits_two_tiles(problem: _TmemProblem, config: GemmConfig) -> bool:
    """Whether a chained product is split, and still has clusters for two tiles of every head."""
    is_split_chain = config.chain_depth > 0 and config.split > 1 and config.input is Input.LOADED
    return is_split_chain and 2 * problem.heads <= problem.max_clusters(config)


def _paired(problem: _TmemProblem, single: TmemConfig) -> list[TmemConfig]:
    """The same on a pair of CTAs, if that can be."""
    if not single.can_pair:
        return []
    # A chained product's accumulators leave no TMEM for scales.
    scales_in_mma = problem.ue8m0_scales and single.scales_each_slab and not single.chain_depth
    pair = replace(single, pair=True, scales_in_mma=scales_in_mma)
    return [pair] if problem.allows(pair) else []


def _for_few_tokens(problem: _TmemProblem, unsplit: TmemConfig) -> TmemConfig:
    """The split that is the fastest for one token."""
    # The exchange's inbox takes the room that a longer chained tile would need.
    tokens = FEW_TOKENS if unsplit.chain_depth else unsplit.tokens
    with_split = [replace(unsplit, tokens=tokens, split=split) for split in SPLITS if split > 1]
    allowed = [each for each in (unsplit, *with_split) if problem.allows(each)]
    return min(allowed, key=lambda each: _clocks(problem, each, 1) + problem.late_clocks(each))


def _clocks(problem: _TmemProblem, config: GemmConfig, tokens: int) -> float:
    return problem.clocks(_best_tiles(problem, config, (1, tokens)))


@functools.lru_cache(maxsize=4096)
def _best_tiles(problem: _TmemProblem, config: GemmConfig, grid: tuple[int, ...]) -> GemmPlan:
    """The plan for a config whose tiles have the rows and the tokens that take the least time."""
    ranked_grid = grid
    # A tile's length changes no sum, and a shorter one has less to exchange.
    shortest = COLUMNS if _fits_two_tiles(problem, config) else FEW_TOKENS
    tile_lengths: Sequence[int] = range(config.tokens, shortest - 1, -COLUMNS)
    if math.prod(grid) <= FEW_TOKENS:
        ranked_grid = (1, RANKED_FEW_TOKENS)
        tile_lengths = [COLUMNS if shortest == COLUMNS else config.tokens]

    def clocks(tile: tuple[int, int]) -> float:
        rows, tile_tokens = tile
        return problem.clocks(problem.plan(config, ranked_grid, rows, tile_tokens))

    tiles = itertools.product(problem.tile_heights(config), tile_lengths)
    rows, tile_tokens = min(tiles, key=clocks)
    return problem.plan(config, grid, rows, tile_tokens)
