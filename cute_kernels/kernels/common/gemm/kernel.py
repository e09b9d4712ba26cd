"""A launch of the template: an operator's `Projection`, inside a back end's `GemmKernel`."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cute_kernels.kernels.common.gemm.block_scales import BlockScales
from cute_kernels.kernels.common.gemm.config import CHAIN_SLAB, ROWS, SLAB, GemmConfig, Input
from cute_kernels.kernels.common.gemm.cta import GemmCta
from cute_kernels.kernels.common.gemm.parts import Operator
from cute_kernels.pipelines.tma import TmaMap
from cute_kernels.runtime.launch import Launch, Operand, Size, TensorMap


def weight_map(weights: Operand, rows: Size, transposed: bool = False) -> TensorMap:
    """A tensor map whose box is one slab of a tile of `rows` rows."""
    channels = SLAB // weights.dtype.itemsize
    box = (1, channels, rows) if transposed else (1, rows, channels)
    return TensorMap.of(weights, box, SLAB, constant=True)


def transposed_chain_map(weights: Operand) -> TensorMap:
    """The same for a `transposed_chain`. Its weights are [head, run of 64 features, depth, 64]."""
    box = (1, ROWS // CHAIN_SLAB, CHAIN_SLAB, CHAIN_SLAB)
    return TensorMap.of(weights, box, SLAB, constant=True)


@dataclass(frozen=True)
class Projection(ABC):
    """An operator on the host: the kernel's name, and what is compiled into it."""

    name: str
    config: GemmConfig

    @abstractmethod
    def tensor_maps(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Replacements for the arguments that TMA reads. The rest reach the device as they are."""

    @abstractmethod
    def bind(self, params: Mapping[str, Any]) -> Operator:
        """Make the operator from the kernel's parameters. Every thread runs this, at the start."""


@dataclass(frozen=True)
class GemmKernel(ABC):
    projection: Projection

    @property
    def name(self) -> str:
        return self.projection.name

    @property
    def config(self) -> GemmConfig:
        return self.projection.config

    def describe(self, arguments: Mapping[str, Any]) -> Launch:
        scales = {
            name: each.as_constant()
            for name, each in arguments.items()
            if isinstance(each, BlockScales)
        }
        return Launch(
            grid=(arguments["schedule"].clusters * self.config.cluster, 1, 1),
            threads=self.config.threads,
            params={**arguments, **scales, **self.projection.tensor_maps(arguments)},
            shared_bytes=self.config.shared.size,
            cluster=self.config.cluster,
            blocks_per_sm=self.config.blocks_per_sm,
        )

    @abstractmethod
    def run(self, params: Mapping[str, Any]) -> None: ...

    def start(self, params: Mapping[str, Any]) -> Mapping[str, Any]:
        """Prefetch the tensor maps, as a CTA's first step, and return the parameters to bind."""
        if self.config.input in (Input.QUANTISED, Input.COMPUTED):
            # One tile has all the tokens. As constants, these spare each role two divisions.
            schedule = dataclasses.replace(params["schedule"], tiles=1, tiles_per_row=1)
            params = {**params, "schedule": schedule}
        for tensor_map in _tensor_maps(params):
            tensor_map.prefetch()
        return params


def run_spare_warp(cta: GemmCta) -> None:
    cta.operator.spare_warp_role()


def _tensor_maps(params: Mapping[str, Any]) -> list[TmaMap]:
    """Those among the parameters, and among the fields of any that is a dataclass."""
    values = list(params.values())
    for param in params.values():
        if dataclasses.is_dataclass(param):
            values.extend(vars(param).values())
    return [value for value in values if isinstance(value, TmaMap)]
