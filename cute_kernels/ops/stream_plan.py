"""Chooses how the weight-streaming template runs a product: its configuration, its tiles and its input."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from cute_kernels.kernels.stream.config import FEW_TOKENS, ROWS, SLAB, Input, StreamConfig
from cute_kernels.kernels.stream.inputs import Activations
from cute_kernels.kernels.stream.quantise import Quantise
from cute_kernels.kernels.stream.schedule import Schedule
from cute_kernels.runtime.executor import Executor
from cute_kernels.runtime.target import LARGE_CLUSTER_SHARE, Target
from pipelines.cluster import COLUMNS
from pipelines.roles import GROUP_WARPS

# For ranking plans, in clocks and in bytes a clock for one SM.
_LINK_RATE, _L2_RATE = 64, 46
_EXCHANGE, _QUANTISE_SLAB, _FINISH_TOKEN = 700, 250, 12
_MIN_MAPPED_BYTES = 128 * 1024  # some drivers need this much behind a view that TMA reads: see docs/operators.md


@dataclass(frozen=True)
class Plan:
    config: StreamConfig
    schedule: Schedule
    rows: int  # of one tile of weights
    units: int

    @property
    def partials(self) -> int:
        """How many values `Piece.store_partials` leaves for a token."""
        return self.units * GROUP_WARPS

    @property
    def needs_peaks(self) -> bool:
        return self.config.input is Input.QUANTISED and not self.config.blocks


def plan(
    target: Target,
    grid: Sequence[int],
    dtype: torch.dtype,
    weights: torch.Tensor,
    scales: torch.Tensor | None = None,
    *,
    takes_codes: bool = False,
    chain_depth: int = 0,
) -> Plan:
    """For weights [head, feature, depth]. With `chain_depth` a unit is a head, and otherwise a tile of rows."""
    few, blocks = math.prod(grid) <= FEW_TOKENS, scales is not None and scales.ndim == 2
    widened = weights.dtype is torch.int8 and target.arch == "sm_103a"
    if few and scales is not None:
        tokens = FEW_TOKENS
    elif math.prod(grid) <= 2 * FEW_TOKENS and scales is None:
        tokens = 2 * FEW_TOKENS
    else:
        tokens = 128 if blocks or widened or chain_depth > ROWS else 256
    source = Input.QUANTISED if few and scales is not None and not takes_codes else Input.LOADED
    config = StreamConfig(dtype, weights.dtype, tokens, 1, source, blocks, widened, chain_depth=chain_depth)
    return _cheapest(config, tuple(grid), tuple(weights.shape), target.sms)


@functools.lru_cache(maxsize=4096)
def _cheapest(config: StreamConfig, grid: tuple[int, int], shape: tuple[int, int, int], sms: int) -> Plan:
    """All batches of few tokens are ranked as one size, so that a token's result has the same bits in each."""
    (heads, features, depth), few = shape, math.prod(grid) <= FEW_TOKENS
    slabs = -(-depth * config.weights.itemsize // SLAB)

    def build(grid: tuple[int, int], split: int, rows: int, tile: int) -> tuple[Schedule, int]:
        units = heads * (1 if config.chain_depth else -(-features // rows))
        usable = sms if split <= 2 else max(round(sms * LARGE_CLUSTER_SHARE), split)
        return Schedule.plan(*grid, units, usable // split, tile), units

    def clocks(choice: tuple[int, int, int]) -> float:
        split, rows, _ = choice
        schedule, _ = build((1, COLUMNS) if few else grid, *choice)
        n, rate = schedule.n, min(_LINK_RATE, _L2_RATE * sms / (schedule.clusters * split))
        least = max(2 * n, ROWS + n, _QUANTISE_SLAB * (config.input is Input.QUANTISED))
        # A chained item loads two tiles with each slab, and then a few without activations.
        passes, exchanges, results = (2.3, 1 + split, 6) if config.chain_depth else (1, 1, 1)
        streaming = passes * -(-slabs // split) * max(least, (rows + n) * SLAB / rate)
        finishing = (split > 1) * exchanges * _EXCHANGE * n / COLUMNS + results * _FINISH_TOKEN * n / split
        return -(-schedule.items // schedule.clusters) * (streaming + finishing)

    splits = [n for n in (1, 2, 4) if n <= min(slabs, sms) and (n == 1 or few or not config.chain_depth)]
    heights = [features // 2] if config.chain_depth else range(ROWS, 24, -8)
    tiles = [config.tokens] if few else range(config.tokens, FEW_TOKENS - 1, -COLUMNS)
    split, rows, tile = min(itertools.product(splits, heights, tiles), key=clocks)
    if config.chain_depth and split > 1:  # the exchange takes the room of a longer chained tile
        config = dataclasses.replace(config, tokens=FEW_TOKENS)
    schedule, units = build(grid, split, rows, min(tile, config.tokens))
    return Plan(dataclasses.replace(config, split=split), schedule, rows, units)


def scratch(executor: Executor, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Memory of which TMA will read a slice."""
    size = math.prod(shape)
    return executor.empty((max(size, _MIN_MAPPED_BYTES // dtype.itemsize),), dtype)[:size].view(*shape)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Kernels see int8 and e4m3 tensors as bytes."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


def activations_for(
    executor: Executor, plan: Plan, values: torch.Tensor, smooth: torch.Tensor | None, peaks: torch.Tensor | None
) -> tuple[Activations, list[Callable[[], None]]]:
    """The input of a product from 16-bit values [outer, inner, depth], and the launch that must come first, if any."""
    config, (*grid, depth) = plan.config, values.shape
    if config.weights is config.dtype:
        return Activations(values[:, :, None]), []
    if config.input is Input.QUANTISED:
        smooth, peaks = None if smooth is None else smooth[None], peaks if plan.needs_peaks else None
        return Activations(values[:, :, None], None, smooth, peaks, None if peaks is None else peaks.shape[2]), []
    codes = executor.empty(values.shape, torch.uint8)
    scales = executor.empty((*grid, -(-depth // SLAB) if config.blocks else 1), torch.float32)
    kernel = Quantise(config.weights, config.blocks)
    launch = executor.prepare(
        kernel, values=values, smooth=smooth, out=codes, scales=scales, inner=grid[1], depth=depth
    )
    return Activations(codes[:, :, None], scales), [launch]
