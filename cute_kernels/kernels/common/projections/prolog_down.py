"""The MLA prolog's down projection: compressed = x · [w_dq | w_dkv_kr].

A unit of work is a tile of weight rows. The spare warp gathers each token's RoPE factors.

The query's RMSNorm needs a whole row, which this kernel spreads over many CTAs. So it leaves
partial sums of squares, and a later launch finishes the norm. How depends on the type of w_uq_qr:

- bf16, or dequantised to it: this kernel multiplies by gamma, and the up projection applies 1/rms
  after its product, which is linear. Its activations then need nothing but TMA. If they are to be
  smoothed, they get a copy of their own, since `cq` is not.
- fp16: the whole norm comes before the product, in the up projection's input stage or, for many
  tokens, in `QueryNorm`. A row may lie anywhere in fp16's range before its norm, so no factor is
  safe on it until its rms is known.
- 8-bit products: the whole norm comes just before the quantisation, since its rounding changes
  the codes. But ahead of a pair with block scales this kernel may make the codes (query_codes.py).
"""

import operator
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Numeric, Vector, if_generate, select_

from cute_kernels.formats import LATENT, ROPE
from cute_kernels.kernels.common.gemm.block_scales import BlockScales
from cute_kernels.kernels.common.gemm.config import GemmConfig
from cute_kernels.kernels.common.gemm.inputs import Activations
from cute_kernels.kernels.common.gemm.kernel import Projection, weight_map
from cute_kernels.kernels.common.gemm.parts import FeatureRow, Operator, Product, TokenRow
from cute_kernels.kernels.common.gemm.schedule import Item, Schedule
from cute_kernels.kernels.common.optional import OptionalTensor
from cute_kernels.kernels.common.projections.amax import PartialAmax
from cute_kernels.kernels.common.projections.query_codes import QueryCodes
from cute_kernels.pipelines import pdl
from cute_kernels.pipelines.cluster import COLUMNS
from cute_kernels.pipelines.integers import clamp, divide
from cute_kernels.pipelines.memory import GlobalTensor, Registers, TensorArgument, choose, vector
from cute_kernels.pipelines.reduce import sum_of_squares
from cute_kernels.pipelines.roles import GROUP_WARPS, thread_in_group
from cute_kernels.pipelines.tma import TmaMap

# A rotary pair's factors are (cos, -sin) for its even channel and (cos, sin) for its odd one. The
# first of each two multiplies the channel itself, and the second its partner.
PAIR_FACTORS = 4


@dataclass(frozen=True)
class PrologDown(Projection):
    def tensor_maps(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "weights": weight_map(arguments["weights"], arguments["tile_rows"]),
            "x": arguments["x"].mapped(self.config, arguments["schedule"]),
        }

    def bind(self, params: Mapping[str, Any]) -> Operator:
        return _DownOperator(self.config, **params)


@dataclass(frozen=True)
class SmoothedQuery:
    """A kernel argument: the query of `compressed` again, times a factor for each channel."""

    factors: TensorArgument  # [rank]
    out: TensorArgument  # [token, rank]


class _FeatureFactors(NamedTuple):
    gamma: Numeric | None
    smooth: Float32 | None
    for_amax: Float32 | None


@dataclass(frozen=True)
class _DownOperator(Operator):
    config: GemmConfig
    schedule: Schedule
    weights: TmaMap  # [1, rank + 576, hidden]
    scales: GlobalTensor | BlockScales | None
    x: Activations
    gamma: GlobalTensor | None  # [rank], if it is applied here
    cos: GlobalTensor  # [outer, inner, half, pair], or [1, position, half, pair]
    sin: GlobalTensor
    positions: OptionalTensor  # [outer, inner]
    compressed: GlobalTensor  # [token, rank + 576]: the query, the latent and the rotary key
    squares: GlobalTensor  # [token, 4 · unit]: partial sums over the query's features
    amax: PartialAmax | None
    smoothed: SmoothedQuery | None
    codes: QueryCodes | None
    rope_factors: GlobalTensor  # [token, pair, PAIR_FACTORS]
    last_position: Int32
    tile_rows: Int32
    hidden: Int32
    rank: Int32

    def products(self, unit: Int32) -> list[Product]:
        product = Product(
            weights=self.weights,
            depth=self.hidden,
            rows=self.tile_rows,
            first_row=unit * self.tile_rows,
            features=self.rank + LATENT + ROPE,
            scales=self.scales,
            prepare=self._load_factors,
            finish=partial(self._store_feature, unit),
            finish_row=partial(self._store_token, unit),
            **self.x.product_fields(self.config),
        )
        return [product]

    def prefetch(self, item: Item) -> None:
        feature = cutlass.min(item.unit * self.tile_rows + thread_in_group(), self.rank - 1)
        if self.gamma is not None:
            self.gamma.prefetch((feature,))
        if self.amax is not None:
            self.amax.prefetch(feature)
        if self.smoothed is not None:
            self.smoothed.factors.prefetch((feature,))

    def _load_factors(self, feature: Int32, live: Boolean) -> _FeatureFactors:
        in_query = live & (feature < self.rank)
        for_amax = None if self.amax is None else self.amax.load_factor(feature, in_query)
        gamma = None if self.gamma is None else self.gamma.load_if(in_query, (feature,))
        smooth = None
        if self.smoothed is not None:
            smooth = self.smoothed.factors.load_if(in_query, (feature,))
        return _FeatureFactors(gamma, smooth, for_amax)

    def _store_feature(self, unit: Int32, piece: FeatureRow) -> None:
        factors: _FeatureFactors = piece.prepared
        in_query = piece.live & (piece.feature < self.rank)
        scaled = piece.values
        if factors.gamma is not None:
            gamma = Float32(select_(in_query, factors.gamma.to(Float32), 1.0))
            scaled = [value * gamma for value in piece.values]
        rounded = vector(scaled).to(self.compressed.dtype).to_elements()
        piece.store(self.compressed, (piece.feature,), rounded)
        if self.smoothed is not None:
            smoothed = (vector(scaled) * factors.smooth).to(self.compressed.dtype).to_elements()
            replace(piece, live=in_query).store(self.smoothed.out, (piece.feature,), smoothed)
        if self.codes is not None:
            store_codes = partial(self.codes.store, piece, unit, in_query, scaled)
            if_generate(unit * self.tile_rows < self.rank, store_codes)

        squares = [
            Float32(select_(in_query, self._sum_of_squares(vector([value])), 0.0))
            for value in piece.values
        ]
        piece.store_partials(self.squares, unit, squares, operator.add)
        if self.amax is not None:
            self.amax.store(piece, unit, in_query, rounded, factors.for_amax)

    def _store_token(self, unit: Int32, row: TokenRow) -> None:
        squares = Registers.holding(Float32(0))
        width = COLUMNS // self.config.split  # each CTA of a split gets its part of a strip
        last_strip = self.rank + LATENT + ROPE - width
        for strip in row.strips(COLUMNS):
            # Past the query the loads are clamped rather than skipped, which needs no branch.
            channel = (cutlass.min(strip.feature, self.rank - width),)
            gamma = None if self.gamma is None else self.gamma.load(channel, width)
            smooth = None if self.smoothed is None else self.smoothed.factors.load(channel, width)
            values = strip.values()
            rounded = values.to(self.compressed.dtype)
            if gamma is not None:
                in_query = strip.feature < self.rank
                scaled = values * gamma.to(Float32)
                rounded = choose(in_query, scaled.to(rounded.dtype), rounded)
                if self.smoothed is not None:
                    smoothed = (scaled * smooth).to(rounded.dtype)
                    row.store(self.smoothed.out, (strip.feature,), smoothed, in_query)
            row.store(self.compressed, (strip.feature,), rounded, strip.feature <= last_strip)

            (so_far,) = squares.get()
            more = select_(strip.feature < self.rank, self._sum_of_squares(values), 0.0)
            squares.set(so_far + Float32(more))

        # The norm adds four partial sums for each unit, as `_store_feature` leaves them. Here each
        # CTA of a split has one, and fills the rest of its places with zeros.
        places = GROUP_WARPS // self.config.split
        partials = squares.get() + [Float32(0) for _ in range(places - 1)]
        padded = vector(partials)
        row.store(self.squares, (unit * GROUP_WARPS + row.part * places,), padded)

    def _sum_of_squares(self, values: Vector) -> Float32:
        """The definition rounds the product to 16 bits before its norm, so this does too."""
        return sum_of_squares(values.to(self.compressed.dtype).to(Float32))

    @cute.jit
    def spare_warp_role(self) -> None:
        """Gather the RoPE factors a launch early.

        A read of the tables misses L2, and in the up projection it would queue behind the weights.
        """
        pdl.wait_for_inputs()
        tokens = self.schedule.outer * self.schedule.inner
        ctas = self.schedule.clusters * self.config.cluster
        for token in cutlass.range(cute.arch.block_idx()[0], tokens, ctas, unroll=1):
            self._gather_rope_factors(token)

    def _gather_rope_factors(self, token: Int32) -> None:
        outer, inner = divide(token, self.schedule.inner)
        pair = cute.arch.lane_idx()
        position = clamp(self.positions.load_if(True, (outer, inner)), 0, self.last_position)
        # Without positions, the tables have a row for each token of the grid.
        row = (self.positions.otherwise(Int32(0), outer), self.positions.otherwise(position, inner))
        cos = [self.cos.load((*row, half, pair)).to(Float32) for half in range(2)]
        sin = [self.sin.load((*row, half, pair)).to(Float32) for half in range(2)]
        self.rope_factors.store((token, pair, 0), vector([cos[0], -sin[0], cos[1], sin[1]]))
