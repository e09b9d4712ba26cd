"""Chooses how the weight-streaming template runs a product: its configuration, its tiles and its input."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from cute_kernels.kernels.stream.config import BOXES_AHEAD, FEW_TOKENS, ROWS, SLAB, Input, StreamConfig
from cute_kernels.kernels.stream.inputs import Activations
from cute_kernels.kernels.stream.norm import Norm
from cute_kernels.kernels.stream.quantise import Quantise, Unquantised
from cute_kernels.kernels.stream.schedule import Schedule
from cute_kernels.runtime.executor import Executor
from cute_kernels.runtime.target import LARGE_CLUSTER_SHARE, Target
from pipelines.cluster import COLUMNS
from pipelines.roles import GROUP_WARPS

# For ranking plans, in clocks and in bytes a clock for one SM.
_LINK_RATE, _L2_RATE, _HBM_RATE = 64, 46, 25
_EXCHANGE, _QUANTISE_SLAB, _FINISH_TOKEN = 700, 250, 12
_SHORT_SAVING = 0.4  # of a whole item's time
_MIDDLE_LIMITS = (128, 256, 512, 1024)  # tokens, at one of which the middle kernel gives way
REHEARSED_TOKENS = (1, 2 * FEW_TOKENS, _MIDDLE_LIMITS[0], _MIDDLE_LIMITS[-1] + 1)  # between them, they get every kernel
_MIN_MAPPED_BYTES = 128 * 1024  # some drivers need this much behind a view that TMA reads: see docs/operators.md


@dataclass(frozen=True)
class Plan:
    config: StreamConfig
    schedule: Schedule
    rows: int  # of one tile of weights

    @property
    def partials(self) -> int:
        """How many values `Piece.store_partials` leaves for a token."""
        return self.schedule.units * GROUP_WARPS

    def partials_of(self, features: int) -> int:
        """How many of those the first `features` have a part in."""
        return -(-features // self.rows) * GROUP_WARPS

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
    blocks, widened = scales is not None and scales.ndim == 2, weights.dtype is torch.int8 and target.arch == "sm_103a"
    source = Input.LOADED if scales is None or takes_codes else Input.QUANTISED
    tokens = 2 * FEW_TOKENS if scales is None else FEW_TOKENS
    few = StreamConfig(dtype, weights.dtype, tokens, 1, source, blocks, widened, chain_depth=chain_depth)
    problem = _Problem(target.sms, *weights.shape)
    config = next(config for limit, config in _variants(problem, few) if math.prod(grid) <= limit)
    return _cheapest(problem, config, tuple(grid))


@dataclass(frozen=True)
class _Problem:
    sms: int
    heads: int
    features: int
    depth: int

    def slabs(self, config: StreamConfig) -> int:
        return -(-self.depth * config.weights.itemsize // SLAB)

    def heights(self, config: StreamConfig) -> list[int]:
        """A pair stores whole sectors, and its two units must be of one head."""
        if config.chain_depth:
            return [self.features // 2]
        if not config.pair:
            return list(range(ROWS, 24, -8))
        heights = range(ROWS, 0, -COLUMNS) if self.features % COLUMNS == 0 else ()
        return [rows for rows in heights if self.heads == 1 or -(-self.features // rows) % 2 == 0]

    def allows(self, config: StreamConfig) -> bool:
        return config.split <= self.slabs(config) and config.cluster <= self.sms and bool(self.heights(config))

    def clusters(self, config: StreamConfig) -> int:
        usable = self.sms if config.cluster <= 2 else max(round(self.sms * LARGE_CLUSTER_SHARE), config.cluster)
        return usable // config.cluster

    def plan(self, config: StreamConfig, grid: Sequence[int], rows: int, tile: int) -> Plan:
        units = self.heads * (1 if config.chain_depth else -(-self.features // rows))
        outer, inner = grid
        return Plan(config, Schedule.plan(outer, inner, units, self.clusters(config), tile, config.sides), rows)

    def clocks(self, plan: Plan) -> float:
        config, schedule, rows, n = plan.config, plan.schedule, plan.rows, plan.schedule.n
        in_use = min(schedule.items, self.clusters(config)) * config.cluster / self.sms
        rate = min(_LINK_RATE, _L2_RATE / in_use)
        columns = config.sides * rows if config.pair else n  # of an accumulator
        least = max(2 * columns, ROWS + columns // config.sides, _QUANTISE_SLAB * (config.input is Input.QUANTISED))
        # A chained item loads two tiles with each slab, and then a few without activations.
        passes, exchanges, results = (2.3, 1 + config.split, 6) if config.chain_depth else (1, 1, 1)
        # Busy tensor cores lower the clock, and a pair's cores work on 256 tokens however few there are.
        heat = 2 * columns * in_use * (config.tokens == ROWS)
        streaming = passes * -(-self.slabs(config) // config.split) * (max(least, (rows + n) * SLAB / rate) + heat)
        exchanging = (config.split > 1) * exchanges * _EXCHANGE * columns / COLUMNS
        finishing = (exchanging + results * _FINISH_TOKEN * columns / config.split) / config.sides
        waves = -(-schedule.items // schedule.clusters)
        short_waves = waves // period if (period := schedule.short_period(config.sides)) else 0
        return (waves - _SHORT_SAVING * short_waves) * (streaming + finishing)

    def late_clocks(self, config: StreamConfig) -> float:
        """What HBM takes for the weights that a half-SM kernel has not asked for when the previous kernel ends."""
        plan = _cheapest(self, config, (1, 1))
        early = plan.schedule.clusters * config.cluster * (config.weight_stages + BOXES_AHEAD) * plan.rows
        return max(self.heads * self.features * self.slabs(config) - early, 0) * SLAB / (self.sms * _HBM_RATE)


@functools.lru_cache(maxsize=256)
def _variants(problem: _Problem, few: StreamConfig) -> list[tuple[float, StreamConfig]]:
    """The three kernels of a product, each with the most tokens that it gets. Only the weights decide them."""

    def clocks(config: StreamConfig, tokens: int) -> float:
        return problem.clocks(_cheapest(problem, config, (1, tokens)))

    def allowed(*configs: StreamConfig) -> list[StreamConfig]:
        return list(filter(problem.allows, configs))

    def loss(limit: int, config: StreamConfig) -> float:
        sizes = (tokens for tokens in (few.tokens + FEW_TOKENS, *_MIDDLE_LIMITS) if tokens <= limit)
        return sum(math.log(clocks(config, tokens) / clocks(many, tokens)) for tokens in sizes)

    tokens = FEW_TOKENS if few.chain_depth else few.tokens  # the exchange takes the room of a longer chained tile
    fews = allowed(few, *(dataclasses.replace(few, tokens=tokens, split=n) for n in (2, 4)))
    few = min(fews, key=lambda config: clocks(config, 1) + problem.late_clocks(config))
    alone = dataclasses.replace(few, tokens=ROWS, split=1, input=Input.LOADED)
    kinds = allowed(alone, *([dataclasses.replace(alone, pair=True)] if alone.can_pair else []))
    many, splits = kinds[-1], [1] if few.chain_depth else [1, 2, 4]
    middles = allowed(*(dataclasses.replace(kind, split=n) for kind in kinds for n in splits))
    limit, middle = min(itertools.product(_MIDDLE_LIMITS, middles), key=lambda choice: loss(*choice))
    return [(few.tokens, few), (limit, middle), (math.inf, many)]


@functools.lru_cache(maxsize=4096)
def _cheapest(problem: _Problem, config: StreamConfig, grid: tuple[int, ...]) -> Plan:
    """All batches of few tokens are ranked as one size, so that a token's result has the same bits in each."""
    few = math.prod(grid) <= FEW_TOKENS
    tiles = [config.tokens] if few else range(config.tokens, FEW_TOKENS - 1, -COLUMNS)
    choices, ranked = itertools.product(problem.heights(config), tiles), (1, COLUMNS) if few else grid
    rows, tile = min(choices, key=lambda choice: problem.clocks(problem.plan(config, ranked, *choice)))
    return problem.plan(config, grid, rows, tile)


def scratch(executor: Executor, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Memory of which TMA will read a slice."""
    size = math.prod(shape)
    return executor.empty((max(size, _MIN_MAPPED_BYTES // dtype.itemsize),), dtype)[:size].view(*shape)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Kernels see int8 and e4m3 tensors as bytes."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


def activations_for(
    executor: Executor,
    plan: Plan,
    values: torch.Tensor,
    smooth: torch.Tensor | None,
    peaks: torch.Tensor | None,
    norm: Norm | None = None,
) -> tuple[Activations, list[Callable[[], None]]]:
    """The input of a product from 16-bit values [outer, inner, depth], and the launch that must come first, if any."""
    config, (*grid, depth) = plan.config, values.shape
    source = Unquantised(values, norm, smooth, depth)
    if config.weights is config.dtype:
        return Activations(values[:, :, None], norm=norm), []
    if config.input is Input.QUANTISED:
        gamma, smooth = (None if table is None else table[None] for table in (norm.gamma if norm else None, smooth))
        activations = Activations(values[:, :, None], norm=norm, gamma=gamma, smooth=smooth)
        if not plan.needs_peaks:
            return activations, []
        if peaks is None:
            return dataclasses.replace(activations, rows=source), []
        return dataclasses.replace(activations, peaks=peaks, peak_count=peaks.shape[2]), []
    codes = executor.empty(values.shape, torch.uint8)
    scales = executor.empty((*grid, -(-depth // SLAB) if config.blocks else 1), torch.float32)
    launch = executor.prepare(Quantise(config.weights, config.blocks), source=source, out=codes, scales=scales)
    return Activations(codes[:, :, None], scales), [launch]
