"""The rings that the template has on tcgen05."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from cutlass import Int32, Numeric, select_

from cute_kernels.kernels.common.gemm.config import SLAB
from cute_kernels.kernels.common.gemm.cta import ClusterPlace, CtaWork, GemmCta
from cute_kernels.kernels.common.gemm.parts import Operator
from cute_kernels.kernels.common.gemm.rings import FENCED_WARPGROUP, GemmRingBuilder
from cute_kernels.kernels.sm100.gemm.config import (
    SCALE_STAGES,
    WIDENED_COLUMNS,
    WIDENED_HALVES,
    TmemConfig,
)
from cute_kernels.pipelines.barriers import BarrierPool
from cute_kernels.pipelines.integers import ceil_div, divide
from cute_kernels.pipelines.parties import Stage, Tma, Warps
from cute_kernels.pipelines.ring import Ring
from cute_kernels.pipelines.roles import GROUP_WARPS
from cute_kernels.pipelines.sm100 import scaled_mma, tmem
from cute_kernels.pipelines.sm100.parties import Mma, TmemWarps


@dataclass(frozen=True, kw_only=True)
class Cta(GemmCta):
    config: TmemConfig
    accumulators: Ring
    chains: list[Ring]  # of one stage each
    # These are rings, or None where the config has no use for them.
    widened: Any
    scale_factors: Any
    spare_columns: Int32  # the TMEM that follows the accumulators

    @classmethod
    def set_up(
        cls, config: TmemConfig, operator: Operator, smem: Mapping[str, Int32], tmem_base: Int32
    ) -> "Cta":
        pool = BarrierPool(smem["barriers"])
        spare_columns = tmem_base + config.accumulator_space

        # In a pair, both CTAs signal the leader's barriers, since only its warp issues MMAs.
        leader = ClusterPlace.of(config).split_rank * config.sides
        issuer = Mma(pair=config.pair, leader=leader)
        epilogue = TmemWarps(GROUP_WARPS * config.epilogue_groups, pair=config.pair, leader=leader)
        chain_warps = GROUP_WARPS * config.column_groups
        chainer = Warps(chain_warps, shared=True, pair=config.pair, leader=leader)
        widener = TmemWarps(GROUP_WARPS, shared=config.widened, pair=config.pair, leader=leader)
        # With the tokens on M, an MMA reads 128 rows of activations, however few there are.
        tile_stride = config.tile_bytes if config.tokens_on_m else operator.schedule.n * SLAB
        rings = GemmRingBuilder(
            config=config,
            schedule=operator.schedule,
            smem=smem,
            pool=pool,
            loader=Tma(pair=config.pair, leader=leader),
            reader=FENCED_WARPGROUP if config.widened else issuer,
            token_stride=config.tiles_per_slab * tile_stride,
        )
        chained_tiles = [smem["chain"] + i * config.chain_bytes for i in range(config.chains)]

        def accumulator_ring() -> Ring:
            stages = config.accumulator_stages
            ring = Ring.create(
                pool, tmem_base, config.accumulator_columns, stages, issuer, epilogue
            )
            if not config.fits_accumulators:
                return ring
            stride = _fitted_columns(config, operator)
            has_room = stages * stride <= config.accumulator_space
            return replace(ring, stride=stride, stages=Int32(select_(has_room, stages, 1)))

        def chain_ring(tile: Int32) -> Ring:
            return Ring.create(pool, tile, stride=0, stages=1, producer=chainer, consumer=issuer)

        def widened_ring() -> Ring:
            stages = config.widened_stages
            return Ring.create(pool, spare_columns, config.widened_columns, stages, widener, issuer)

        def scale_ring() -> Ring:
            stride = scaled_mma.COLUMNS
            return Ring.create(pool, spare_columns, stride, SCALE_STAGES, widener, issuer)

        cta = cls(
            config=config,
            operator=operator,
            smem=smem,
            spare_columns=spare_columns,
            weights=rings.weights(by_warps=config.dequantised or config.parks_weights),
            activations=rings.activations(),
            accumulators=accumulator_ring(),
            chains=[chain_ring(tile) for tile in chained_tiles],
            raw=rings.raw(),
            factors=rings.factors(),
            widened=widened_ring() if config.has_weights_in_tmem else None,
            scale_factors=scale_ring() if config.scales_in_mma else None,
            reducer=rings.reducer(),
            mailboxes=rings.mailboxes(),
        )
        return cta.publish(pool)

    def widened_tokens(self, stage: Stage, half: int | Int32) -> Int32:
        """The address of the activations for one half, 64 channels, of a stage of `widened`."""
        index, _ = divide(stage.address - self.spare_columns, WIDENED_COLUMNS)
        return self.smem["widened"] + (WIDENED_HALVES * index + half) * self.config.tile_bytes

    def load_sums(self, work: CtaWork, column: Int32, count: int) -> list[Numeric]:
        """Read this thread's lane of a result from TMEM: int32 for int8 weights, or else fp32."""
        (sums,) = tmem.load([column], count)
        if work.weight_type is torch.int8 and not self.config.dequantised:
            # Widened operands give whole numbers too, but in fp32.
            sums = sums.to(Int32) if self.config.widened else sums.bitcast(Int32)
        return list(sums.to_elements())


def _fitted_columns(config: TmemConfig, operator: Operator) -> Int32:
    """Those of an accumulator that the MMAs write or the epilogue reads."""
    if config.tokens_on_m:
        (product,) = operator.products(Int32(0))
        return Int32(config.sides * product.rows)
    width = config.finished_columns
    return config.sides * ceil_div(operator.schedule.n, width) * width
