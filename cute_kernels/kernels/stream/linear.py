"""out[token, head] = activations[token, head] · weights[head]ᵀ, with nothing fused. Both halves of `mla_output`."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from cute_kernels.kernels.stream.config import Product
from cute_kernels.kernels.stream.kernel import Operator, StreamKernel, activation_map, weight_map
from cute_kernels.kernels.stream.schedule import Schedule
from cute_kernels.runtime.launch import TensorMap
from pipelines.integers import ceil_divide, divide
from pipelines.memory import GlobalTensor
from pipelines.tma import TmaMap

TILE_ROWS = 128


@dataclass(frozen=True)
class Linear(StreamKernel):
    def tensor_maps(self, arguments: Mapping[str, Any]) -> dict[str, TensorMap]:
        return {
            "weights": weight_map(arguments["weights"], TILE_ROWS),
            "activations": activation_map(arguments["activations"], arguments["schedule"]),
        }

    def bind(self, params: Mapping[str, Any]) -> Operator:
        return _Linear(**params)


@dataclass(frozen=True)
class _Linear(Operator):
    schedule: Schedule
    weights: TmaMap  # [head, features, depth]
    activations: TmaMap  # [outer, inner, head, depth]
    out: GlobalTensor  # [outer, inner, head, features]
    features: Int32
    depth: Int32

    def products(self, unit: Int32) -> list[Product]:
        head, tile = divide(unit, ceil_divide(self.features, TILE_ROWS))
        store = partial(self._store, head)
        return [Product(self.weights, self.activations, self.depth, TILE_ROWS, store, head, head, tile * TILE_ROWS)]

    @cute.jit
    def _store(self, head: Int32, piece: cutlass.Constexpr) -> None:
        if piece.feature < self.features:
            self.out.store((*piece.token, head, piece.feature), piece.values)
