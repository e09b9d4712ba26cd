"""The host side: how an operator's launcher gets a plan from a back end, and sets up its input."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from cute_kernels.formats import WORD_SCALES
from cute_kernels.kernels.common.gemm.block_scales import BlockScales
from cute_kernels.kernels.common.gemm.config import FEW_TOKENS, ROWS, SLAB, GemmConfig, Input
from cute_kernels.kernels.common.gemm.inputs import Activations
from cute_kernels.kernels.common.gemm.kernel import GemmKernel, Projection
from cute_kernels.kernels.common.gemm.norm import Norm
from cute_kernels.kernels.common.gemm.quantise import (
    Quantise,
    QuantiseBlocks,
    Unquantised,
)
from cute_kernels.kernels.common.gemm.schedule import Schedule
from cute_kernels.pipelines.cluster import COLUMNS
from cute_kernels.pipelines.roles import GROUP_WARPS
from cute_kernels.runtime.executor import Executor, Start
from cute_kernels.runtime.memory import padded_count
from cute_kernels.runtime.target import LARGE_CLUSTER_FRACTION, Target

SPLITS = (1, 2, 4)  # split-K serves weights with few rows and much depth, or few heads

# Every batch of few tokens is ranked as this many. All then get the same tiles and the same split,
# so a token's result has the same bits in each.
RANKED_FEW_TOKENS = COLUMNS

# Shorter tiles let few weights cover the SMs in one wave. A swizzle repeats every eight rows.
_LEAST_ROWS = 32
_TILE_HEIGHTS = range(ROWS, _LEAST_ROWS - 1, -8)

# A chained item loads two tiles with each slab, and then a few without activations.
_CHAINED_PASSES = 2.3
_EXCHANGE_CLOCKS = 700  # for a cluster to add 16 columns


@dataclass(frozen=True)
class GemmPlan:
    """How one product is launched."""

    config: GemmConfig
    schedule: Schedule
    rows: int  # of one tile of weights

    @property
    def partials(self) -> int:
        """How many values `FeatureRow.store_partials` leaves for a token."""
        return self.schedule.units * GROUP_WARPS

    def partials_of(self, features: int) -> int:
        """How many of those the first `features` have a part in."""
        return math.ceil(features / self.rows) * GROUP_WARPS


class GemmBackend(Protocol):
    """What a back end's `gemm/launcher.py` defines."""

    MANY_TOKENS: int  # in its largest tile
    # Between them, these counts get every kernel of a product. An operator's first call compiles
    # them all, so that no later count has to compile.
    REHEARSED_TOKENS: tuple[int, ...]

    def config(self, target: Target, **choices: Any) -> GemmConfig:
        """The back end's config, from the fields of `GemmConfig`."""

    def plan(
        self,
        target: Target,
        grid: Sequence[int],
        few: GemmConfig,
        shape: Sequence[int],
        ue8m0_scales: bool,
    ) -> GemmPlan:
        """Plan for weights of this shape, given the config for few tokens and no split.

        With `ue8m0_scales`, the block scales of both operands can be powers of two.
        """

    def kernel(self, projection: Projection) -> GemmKernel: ...


def prepare_rehearsed(
    executor: Executor,
    gemm: GemmBackend,
    grid: Sequence[int],
    prepare_for_grid: Callable[[Executor, Sequence[int]], list[Start]],
) -> list[Start]:
    """Prepare a call's launches for its grid of tokens, and rehearse those of every other grid.

    `prepare_for_grid` must not come back here. `Rehearsal` would take that for a rerun and skip it.
    """

    def rehearse(dry: Executor) -> None:
        for tokens in gemm.REHEARSED_TOKENS:
            prepare_for_grid(dry, (1, tokens))

    executor.rehearse(rehearse)
    return prepare_for_grid(executor, grid)


def plan(
    gemm: GemmBackend,
    target: Target,
    grid: Sequence[int],
    dtype: torch.dtype,
    weights: torch.Tensor,
    scales: torch.Tensor | None = None,
    *,
    takes_codes: bool = False,
    normalises: bool = False,
    chain_depth: int = 0,
    transposed_chain: bool = False,
    ue8m0_scales: bool = False,
) -> GemmPlan:
    """Plan the product of an [outer, inner] grid of tokens with weights [head, feature, depth].

    If it `takes_codes`, the activations are quantised already. If it `normalises`, few tokens go
    through the input warps even ahead of 16-bit weights. With a `chain_depth` a unit is a head, and
    otherwise a tile of rows. `ue8m0_scales` promises block scales that are powers of two.
    """
    quantises = scales is not None and not takes_codes
    few = gemm.config(
        target,
        dtype=dtype,
        weights=weights.dtype,
        tokens=FEW_TOKENS,
        input=Input.QUANTISED if quantises or normalises else Input.LOADED,
        block_scales=scales is not None and scales.ndim == 2,
        chain_depth=chain_depth,
        transposed_chain=transposed_chain,
    )
    return gemm.plan(target, grid, few, weights.shape, ue8m0_scales and quantises)


@dataclass(frozen=True)
class GemmProblem:
    """A product's weights on a GPU. A back end adds its estimate of clocks, to rank plans by."""

    sms: int
    heads: int
    features: int
    depth: int

    def slabs(self, config: GemmConfig) -> int:
        return math.ceil(self.depth / config.slab_channels)

    def slabs_per_item(self, config: GemmConfig) -> float:
        """About how many stages of weights one CTA streams for an item."""
        return self.passes(config) * math.ceil(self.slabs(config) / config.split)

    def passes(self, config: GemmConfig) -> float:
        """About how many tiles of the whole depth an item has."""
        return _CHAINED_PASSES if config.chain_depth else 1

    def exchange_clocks(self, config: GemmConfig, columns: int) -> float:
        """What split-K takes to add an item's results, which have so many columns."""
        if config.split == 1:
            return 0
        # A chained item has two results to share out, and gathers the chained tile.
        results = 2.5 if config.chain_depth else 1
        return results * _EXCHANGE_CLOCKS * columns / COLUMNS

    def tile_heights(self, config: GemmConfig) -> Sequence[int]:
        """The rows that a tile of weights may have."""
        if config.chain_depth:
            return [self.features // 2]  # the operator cuts up a head, and this is only the mean
        return _TILE_HEIGHTS

    def max_clusters(self, config: GemmConfig) -> int:
        usable_sms = self.sms
        if config.cluster > 2:
            usable_sms = max(round(self.sms * LARGE_CLUSTER_FRACTION), config.cluster)
        return usable_sms // config.cluster

    def plan(
        self, config: GemmConfig, grid: Sequence[int], rows: int, tile_tokens: int
    ) -> GemmPlan:
        outer, inner = grid
        units_per_head = 1 if config.chain_depth else math.ceil(self.features / rows)
        schedule = Schedule.plan(
            outer,
            inner,
            units=self.heads * units_per_head,
            max_clusters=self.max_clusters(config),
            tile_tokens=tile_tokens,
            sides=config.sides,
        )
        return GemmPlan(config, schedule, rows)


def scratch(executor: Executor, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Allocate memory of which TMA will read a slice. The padding spares that slice a copy."""
    size = math.prod(shape)
    padded = padded_count(shape, dtype) if executor.target.stages_small_views else size
    return executor.empty((padded,), dtype)[:size].view(*shape)


def weight_scales(
    scales: torch.Tensor | None, scale_rows: int
) -> torch.Tensor | BlockScales | None:
    """Returns `Product.scales`. `scale_rows` rows of weights share a row of block scales."""
    if scales is None or scales.ndim == 1:
        return scales
    return BlockScales(as_bytes(scales), shift=scale_rows.bit_length() - 1)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Kernels see all 8-bit tensors as bytes."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


def activations_for(
    executor: Executor,
    plan: GemmPlan,
    values: torch.Tensor,
    smooth: torch.Tensor | None,
    peaks: torch.Tensor | None,
    norm: Norm | None = None,
    normalised: torch.Tensor | None = None,
) -> tuple[Activations, list[Start]]:
    """Make a product's input of 16-bit values [outer, inner, depth].

    Also returns the launch that must come first, if there is one. That launch, and nothing else,
    writes the values after their `norm` to `normalised`. peaks.py says what `peaks` holds.
    Ahead of dequantised weights no warp touches the values, so they must be smoothed already.
    """
    config = plan.config
    rows = Unquantised(values=values, norm=norm, smooth=smooth, depth=values.shape[2])
    if config.input is Input.QUANTISED:
        return _for_input_warps(config, rows, peaks), []
    if not config.multiplies_codes:
        return Activations(values[:, :, None], norm=norm), []

    outer, inner, depth = values.shape
    scales_per_token = math.ceil(depth / SLAB) if config.block_scales else 1
    codes = executor.empty(values.shape, torch.uint8)
    if config.scales_in_mma:
        words = math.ceil(scales_per_token / WORD_SCALES)
        scales = executor.empty((words, outer * inner), torch.int32)
        written = scales[..., None].view(torch.uint8)
    else:
        scales = written = executor.empty((outer, inner, scales_per_token), torch.float32)
    kernel: Quantise | QuantiseBlocks = Quantise(config.weights)
    if config.block_scales:
        kernel = QuantiseBlocks(config.weights, in_ue8m0=config.scales_in_mma)
    quantise = executor.prepare(
        kernel, source=rows, out=codes, scales=written, normalised=normalised
    )
    return Activations(codes[:, :, None], scales), [quantise]


def _for_input_warps(
    config: GemmConfig, rows: Unquantised, peaks: torch.Tensor | None
) -> Activations:
    gamma = None if rows.norm is None else rows.norm.gamma
    activations = Activations(
        rows.values[:, :, None],
        norm=rows.norm,
        gamma=None if gamma is None else gamma[None],
        smooth=None if rows.smooth is None else rows.smooth[None],
    )
    if not config.finds_peaks:
        return activations
    if peaks is None:
        return dataclasses.replace(activations, rows=rows)
    return dataclasses.replace(activations, peaks=peaks, peak_count=peaks.shape[2])
