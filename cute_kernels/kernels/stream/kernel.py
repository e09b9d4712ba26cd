"""Projections: weights stream through the tensor cores on M, and tokens sit on N.

    warps  role               in           takes from                    gives to
    0-3    epilogue ¹         epilogue.py  accumulators, factors         global memory, chain
    4-7    input stage        inputs.py    raw                           activations, factors
    8      weight loader ²    loaders.py                                 weights
    9      activation loader  loaders.py                                 activations, or raw
    10     MMA issuer         products.py  weights, activations, chain   accumulators
    11     the operator's errand
    ¹ In a pair there are eight, and the other roles move up.
    ² It starts before the previous kernel ends, if the weights are constant.

    ring          one stage                           lives in
    weights       128 rows × 128 bytes: a slab        shared memory
    activations   N tokens × a slab                   shared memory
    raw           N tokens × 128 16-bit values        shared memory
    factors       N fp32 values                       shared memory
    chain         N tokens × a product's rows         shared memory
    accumulators  128 rows × N                        TMEM, from column 0
    widened       a slab of both operands in 16 bits  TMEM after those; the activations in shared memory

An operator subclasses `StreamKernel` and lists the `Product`s of one work item. With a split, each CTA of the cluster
takes a part of the depth, and the epilogues add their parts through distributed shared memory. Where the GPU has no
int8 MMA, the epilogue warps stand between the first two rings and the MMA issuer, and fill `widened`.

Many tokens run on CTA pairs, whose item is two units of weights by two tiles of tokens. Each CTA loads one of each, and
the leader's MMAs read both CTAs' shared memory. The tokens then sit on M, so a CTA gets its own tile against both
units. A chained product needs just that: it has the weights on M again, and takes half of N from each CTA.
An item whose tiles have up to 64 tokens is *short*: its M is 128, not 256.
"""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from cute_kernels.kernels.stream.config import SLAB, Input, StreamConfig
from cute_kernels.kernels.stream.cta import Cta
from cute_kernels.kernels.stream.epilogue import finish
from cute_kernels.kernels.stream.inputs import stage_inputs
from cute_kernels.kernels.stream.loaders import load_activations, load_weights
from cute_kernels.kernels.stream.parts import Operator
from cute_kernels.kernels.stream.products import issue
from cute_kernels.runtime.launch import Launch, Operand, Size, TensorMap
from pipelines import mma, tmem
from pipelines.roles import Warpgroup, dispatch
from pipelines.tma import TmaMap


def weight_map(weights: Operand, rows: Size, transposed: bool = False) -> TensorMap:
    depth = SLAB // weights.dtype.itemsize
    return TensorMap.of(weights, (1, depth, rows) if transposed else (1, rows, depth), mma.SWIZZLE, constant=True)


@dataclass(frozen=True)
class StreamKernel(ABC):
    name: str
    config: StreamConfig

    @abstractmethod
    def tensor_maps(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments that TMA reads. The rest reach the device as they are."""

    @abstractmethod
    def bind(self, params: Mapping[str, Any]) -> Operator: ...

    def describe(self, arguments: Mapping[str, Any]) -> Launch:
        return Launch(
            grid=(arguments["schedule"].clusters * self.config.cluster, 1, 1),
            threads=self.config.threads,
            params={**arguments, **self.tensor_maps(arguments)},
            shared_bytes=self.config.shared.size,
            cluster=self.config.cluster,
            blocks_per_sm=self.config.blocks_per_sm,
        )

    def run(self, params: Mapping[str, Any]) -> None:
        config, at = self.config, self.config.shared.addresses()
        if config.input is not Input.LOADED:  # one tile has all the tokens, which spares each role two divisions
            params = {**params, "schedule": dataclasses.replace(params["schedule"], tiles=1, tiles_per_row=1)}
        for tensor_map in _maps(params):
            tensor_map.prefetch()
        with tmem.allocated(config.tmem_columns, at["mailbox"], config.cluster, config.pair) as columns:
            cta = Cta.set_up(config, self.bind(params), at, columns)
            epilogue, inputs, rest = config.registers
            single_warps = [partial(role, cta) for role in (load_weights, load_activations, issue)]
            groups = (
                Warpgroup(epilogue, [partial(finish, cta)], copies=config.sides),
                Warpgroup(inputs, [partial(stage_inputs, cta)]),
                Warpgroup(rest, [*single_warps, cta.operator.errand]),
            )
            dispatch(groups, config.blocks_per_sm)


def _maps(params: Mapping[str, Any]) -> list[TmaMap]:
    groups = (vars(param).values() for param in params.values() if hasattr(param, "__dataclass_fields__"))
    return [each for group in (params.values(), *groups) for each in group if isinstance(each, TmaMap)]
