"""Projections on tcgen05: weights stream through the tensor cores on M, and tokens sit on N.

    warps  role               in                takes from                   gives to
    0-3    epilogue ¹         epilogue.py       accumulators, factors        global memory, chain
    4-7    input stages       input_warps.py ²  raw                          activations, factors
    8      weight loader ³    load.py ²                                      weights
    9      activation loader  load.py ²                                      activations, or raw
    10     MMA issuer         mma.py            weights, activations, chain  accumulators
    11     spare warp         the operator
    ¹ In a pair, or for a long chained tile, there are eight, and the other roles move up.
    ² In `common/gemm`.
    ³ It starts before the previous kernel ends, if the weights are constant.

    ring          one stage                           lives in
    weights       up to 128 rows × a slab             shared memory
    activations   N tokens × a slab                   shared memory
    raw           N tokens × a slab's 16-bit values   shared memory
    factors       N fp32 values                       shared memory
    chain         N tokens × a product's rows         shared memory
    accumulators  128 rows × N                        TMEM, from column 0
    widened       a slab of both operands in 16 bits  TMEM after those, and shared memory
    scale_factors four slabs' ue8m0 scales            TMEM after the accumulators

Two kinds of weights reach the MMA issuer through `widened`. The input warps turn 8-bit weights into
bf16 (dequant.py). Where the GPU has no int8 MMA and the activations are int8 too, the epilogue
warps widen both operands (widen.py). The input warps fill `scale_factors` for block-scaled MMAs
(scale_factors.py).

With hundreds of tokens, a CTA that loads both operands for itself is bound by L2. So they run on
CTA pairs, whose item is two units of weights by two tiles of tokens. Each CTA loads one of each,
and the leader's `cta_group::2` MMAs read both CTAs' shared memory.

A pair has its tokens on M and the weights on N. N may be any multiple of 32, so short and uneven
tiles of weights leave no lanes idle. Each CTA also ends up with its own tokens against both units.
A chained product needs just that: it has the weights on M again and takes half of N from each CTA,
so no result crosses between them. Dequantised weights stay on M, as only A can come from TMEM.

An item whose tiles have up to 64 tokens is *short*, unless its MMAs are block-scaled. Its M is 128,
not 256, so a few tokens past whole items cost less than another whole one.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cute_kernels.kernels.common.gemm.input_warps import run_input_stages
from cute_kernels.kernels.common.gemm.kernel import GemmKernel, run_spare_warp
from cute_kernels.kernels.common.gemm.load import load_activations, load_weights
from cute_kernels.kernels.sm100.gemm.config import TmemConfig
from cute_kernels.kernels.sm100.gemm.cta import Cta
from cute_kernels.kernels.sm100.gemm.dequant import dequantise_weights
from cute_kernels.kernels.sm100.gemm.epilogue import run_epilogues
from cute_kernels.kernels.sm100.gemm.mma import issue_mmas
from cute_kernels.kernels.sm100.gemm.scale_factors import store_scale_factors
from cute_kernels.pipelines.roles import Role, SingleWarps, Warpgroup, dispatch
from cute_kernels.pipelines.sm100 import tmem


@dataclass(frozen=True)
class TmemGemm(GemmKernel):
    def run(self, params: Mapping[str, Any]) -> None:
        config = self.config
        assert isinstance(config, TmemConfig)
        budget = config.registers
        smem = config.shared.addresses()
        params = self.start(params)
        columns = config.tmem_columns
        with tmem.allocated(columns, smem["tmem_base"], config.cluster, config.pair) as base:
            dispatch(
                Cta.set_up(config, self.projection.bind(params), smem, base),
                Warpgroup(run_epilogues, registers=budget.epilogue, copies=config.epilogue_groups),
                Warpgroup(_input_role(config), registers=budget.inputs),
                SingleWarps(
                    load_weights,
                    load_activations,
                    issue_mmas,
                    run_spare_warp,
                    registers=budget.single_warps,
                ),
                blocks_per_sm=config.blocks_per_sm,
            )


def _input_role(config: TmemConfig) -> Role:
    if config.dequantised:
        return dequantise_weights
    return store_scale_factors if config.scales_in_mma else run_input_stages
