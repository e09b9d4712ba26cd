"""out[token, head] = activations[token, head] · weights[head]ᵀ: both products of `mla_output`.

A unit of work is one tile of one head's weight rows.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import cutlass
from cutlass import Boolean, Float32, Int32, Vector

from cute_kernels.kernels.common.gemm.block_scales import BlockScales
from cute_kernels.kernels.common.gemm.config import GemmConfig
from cute_kernels.kernels.common.gemm.inputs import Activations
from cute_kernels.kernels.common.gemm.kernel import Projection, weight_map
from cute_kernels.kernels.common.gemm.parts import FeatureRow, Operator, Product, TokenRow
from cute_kernels.kernels.common.gemm.schedule import Item, Schedule
from cute_kernels.kernels.common.projections.amax import PartialAmax
from cute_kernels.kernels.common.projections.gate import Gate, sigmoid
from cute_kernels.kernels.common.projections.unmerged import UnmergedRows
from cute_kernels.pipelines.cluster import COLUMNS
from cute_kernels.pipelines.integers import ceil_div, divide
from cute_kernels.pipelines.memory import GlobalTensor, vector
from cute_kernels.pipelines.roles import thread_in_group
from cute_kernels.pipelines.tma import TmaMap


@dataclass(frozen=True)
class LinearProjection(Projection):
    def tensor_maps(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        maps: dict[str, Any] = {"weights": weight_map(arguments["weights"], arguments["tile_rows"])}
        activations = arguments["activations"]
        if isinstance(activations, Activations):
            maps["activations"] = activations.mapped(self.config, arguments["schedule"])
        return maps

    def bind(self, params: Mapping[str, Any]) -> Operator:
        return _LinearOperator(self.config, **params)


@dataclass(frozen=True)
class _LinearOperator(Operator):
    config: GemmConfig
    schedule: Schedule
    weights: TmaMap  # [head, features, depth]
    scales: GlobalTensor | BlockScales | None  # of 8-bit weights, which have one head
    activations: Activations | UnmergedRows
    out: GlobalTensor  # [token, head, features]
    amax: PartialAmax | None  # if the next kernel quantises `out` with a scale for each token
    tile_rows: Int32
    features: Int32
    depth: Int32
    # [head · features], if the next product wants `out` smoothed and has no stage that could do it.
    smooth: GlobalTensor | None = None
    gate: Gate | None = None

    def products(self, unit: Int32) -> list[Product]:
        head, first_row = self._locate(unit)
        product = Product(
            weights=self.weights,
            depth=self.depth,
            rows=self.tile_rows,
            head=head,
            activation_head=head,
            first_row=first_row,
            features=self.features,
            scales=self.scales,
            prepare=partial(self._load_factor, head) if self._has_factors else None,
            prepare_tokens=None if self.gate is None else partial(self._load_gates, head),
            finish=partial(self._store_feature, unit, head),
            finish_row=partial(self._store_token, head),
            **self._input_fields(head),
        )
        return [product]

    def prefetch(self, item: Item) -> None:
        factors = self.smooth if self.amax is None else self.amax
        if factors is None:
            return
        head, first_row = self._locate(item.unit)
        feature = cutlass.min(first_row + thread_in_group(), self.features - 1)
        channel = head * self.features + feature
        if isinstance(factors, PartialAmax):
            factors.prefetch(channel)
        else:
            factors.prefetch((channel,))

    @property
    def _has_factors(self) -> bool:
        return self.amax is not None or self.smooth is not None

    def _input_fields(self, head: Int32) -> dict[str, Any]:
        if isinstance(self.activations, UnmergedRows):
            return {"activations": None, "stage": partial(self.activations.merge, head)}
        return self.activations.product_fields(self.config)

    def _locate(self, unit: Int32) -> tuple[Int32, Int32]:
        """Return a unit's head, and its first row of that head's weights."""
        tiles_per_head = ceil_div(self.features, self.tile_rows)
        head, tile = divide(unit, tiles_per_head)
        return head, tile * self.tile_rows

    def _load_factor(self, head: Int32, feature: Int32, live: Boolean) -> Float32:
        channel = head * self.features + feature
        if self.smooth is not None:
            return self.smooth.load_if(live, (channel,))
        assert self.amax is not None
        return self.amax.load_factor(channel, live)

    def _load_gates(self, head: Int32, feature: Int32, first_token: Int32, count: int) -> Vector:
        assert self.gate is not None
        feature = cutlass.min(feature, self.features - 1)
        return self.gate.load_tokens(head, feature, first_token, count)

    def _store_feature(self, unit: Int32, head: Int32, piece: FeatureRow) -> None:
        values = vector(piece.values)
        if self.gate is not None:
            values = values * sigmoid(piece.for_tokens)
        if self.smooth is not None:
            values = values * piece.prepared
        rounded = values.to(self.out.dtype).to_elements()
        piece.store(self.out, (head, piece.feature), rounded)
        if self.amax is not None:
            self.amax.store(piece, unit, piece.live, rounded, piece.prepared)

    def _store_token(self, head: Int32, row: TokenRow) -> None:
        """This leaves no maxima: with tokens enough for a pair, a separate launch quantises."""
        width = COLUMNS // self.config.split  # each CTA of a split gets its part of a strip
        for strip in row.strips(COLUMNS):
            feature = cutlass.min(strip.feature, self.features - width)
            smooth = None
            if self.smooth is not None:
                smooth = self.smooth.load((head * self.features + feature,), width)
            gates = None
            if self.gate is not None:
                gates = self.gate.load_features(head, feature, row.token, width)
            values = strip.values()
            if gates is not None:
                values = values * sigmoid(gates)
            rounded = (values if smooth is None else values * smooth).to(self.out.dtype)
            row.store(self.out, (head, strip.feature), rounded, strip.feature < self.features)
