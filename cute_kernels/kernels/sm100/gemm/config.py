"""The template's budgets on tcgen05, where accumulators live in TMEM."""

from dataclasses import dataclass

import torch

from cute_kernels.kernels.common.gemm.config import (
    FEW_TOKENS,
    MAX_STAGES,
    MERGED_SLABS,
    ROWS,
    GemmConfig,
    GemmRegisters,
    Input,
    Prefetching,
)
from cute_kernels.pipelines.architectures import SM_100A
from cute_kernels.pipelines.cluster import COLUMNS
from cute_kernels.pipelines.sm100 import mma, scaled_mma, tmem

WIDENED_HALVES = 2  # a slab of 8 bits becomes two of 16 bits
WIDENED_COLUMNS = WIDENED_HALVES * mma.TMEM_COLUMNS
PARKED_SLABS = MERGED_SLABS - 1  # which half of TMEM holds beside one accumulator
SCALE_STAGES = 2

_HALF_SM_TOKENS = 64  # up to this tile, a CTA takes half of an SM's registers, TMEM and memory
_MIN_STAGES = 2  # of each ring in TMEM
_MAX_STAGES = 4


@dataclass(frozen=True)
class TmemConfig(GemmConfig):
    has_int8_mma: bool = True  # sm_103a has none

    def __post_init__(self) -> None:
        super().__post_init__()
        assert not (self.scales_in_mma and self.chain_depth)
        if self.pair:
            assert self.tokens == ROWS and self.input is Input.LOADED and self.can_pair
        assert self.accumulator_stages >= _MIN_STAGES or self.parks_weights

    @property
    def widened(self) -> bool:
        """Whether both operands are int8, and must become `dtype` on their way to the MMA."""
        return self.weights is torch.int8 and not self.has_int8_mma and not self.dequantised

    @property
    def column_groups(self) -> int:
        """A head's six results leave TMEM one after another, when its weights have all come."""
        is_plain = self.cluster == 1 and not self.widened and not self.scales_each_slab
        return 2 if self.chain_depth and self.blocks_per_sm == 1 and is_plain else 1

    @property
    def blocks_per_sm(self) -> int:
        return 2 if self.tokens <= _HALF_SM_TOKENS and not self.pair else 1

    @property
    def registers(self) -> GemmRegisters:
        # Each budget adds up to all that the CTA is launched with.
        if self.pair and self.scales_each_slab:
            # An epilogue thread holds its token's running sums for a whole tile of weights.
            return GemmRegisters(epilogue=192, inputs=80, single_warps=48)
        if self.pair:
            return GemmRegisters(epilogue=144, inputs=160, single_warps=64)
        if self.column_groups > 1 and self.dequantised:
            return GemmRegisters(epilogue=152, inputs=128, single_warps=80)
        if self.column_groups > 1:
            return GemmRegisters(epilogue=168, inputs=96, single_warps=80)
        if self.blocks_per_sm == 1 and self.dequantised:  # whose spare warp may write the cache
            return GemmRegisters(epilogue=232, inputs=168, single_warps=104)
        if self.blocks_per_sm == 1:
            return GemmRegisters(epilogue=232, inputs=200, single_warps=72)
        if self.input is Input.MERGED:
            return GemmRegisters(epilogue=80, inputs=120, single_warps=40)
        if self.dequantised and not self.chain_depth:
            return GemmRegisters(epilogue=112, inputs=80, single_warps=48)
        if self.dequantised:  # whose spare warp writes the cache
            return GemmRegisters(epilogue=88, inputs=72, single_warps=80)
        if self.widened and self.chain_depth:
            # An epilogue that both widens and fills a chained tile would spill with less.
            return GemmRegisters(epilogue=112, inputs=88, single_warps=40)
        return GemmRegisters(epilogue=104, inputs=88, single_warps=48)

    @property
    def shared_limit(self) -> int:
        return SM_100A.shared_bytes_for(self.blocks_per_sm)

    @property
    def loaded_stages(self) -> int:
        """As many as the weights have, if there is room. Otherwise the weights come first."""
        if self.dequantised:  # whose stages are twice as large
            return 2 if self.blocks_per_sm == 2 and self.tokens > FEW_TOKENS else 3
        has_room = self.blocks_per_sm == 1 and not self.chain_depth and not self.widened
        return MAX_STAGES if has_room else 3

    @property
    def prefetching(self) -> Prefetching:
        return Prefetching(ahead=14, batch=4)

    @property
    def token_buffers(self) -> dict[str, int]:
        stages = _MIN_STAGES if self.widened else 0
        return super().token_buffers | {"widened": stages * WIDENED_HALVES * self.tile_bytes}

    @property
    def finished_columns(self) -> int:
        """Twice as many save round trips, where registers and the inbox have room for them."""
        if self.split == 1:
            has_room = self.tokens_on_m or (self.blocks_per_sm == 1 and not self.multiplies_codes)
        elif self.chain_depth:
            has_room = self.blocks_per_sm == 1
        else:
            has_room = self.dequantised
        return 2 * COLUMNS if has_room else super().finished_columns

    @property
    def can_pair(self) -> bool:
        """Whether a pair has an epilogue for these products.

        It cannot add the parts of a chained tile. Nor can it chain a result whose weights were on
        M, since each CTA then has one unit for both tiles of tokens, and needs both for one.
        """
        cannot_chain = self.split > 1 or self.dequantised
        return not self.widened and not (self.chain_depth and cannot_chain)

    @property
    def has_weights_in_tmem(self) -> bool:
        return self.widened or self.dequantised or self.parks_weights

    @property
    def parks_weights(self) -> bool:
        return self.input is Input.MERGED

    @property
    def widened_columns(self) -> int:
        return PARKED_SLABS * mma.TMEM_COLUMNS if self.parks_weights else WIDENED_COLUMNS

    @property
    def can_join_products(self) -> bool:
        # A cluster does better with one product after the other, which overlaps its exchanges.
        # But converters would wait for each product's scales, and 8-bit products for its peaks.
        is_unsplit = not self.scales_each_slab and not self.widened and self.split == 1
        return is_unsplit or self.dequantised or (self.finds_peaks and not self.widened)

    @property
    def tmem_columns(self) -> int:
        return tmem.COLUMNS // self.blocks_per_sm

    @property
    def accumulator_columns(self) -> int:
        return self.tokens * self.sides

    @property
    def fits_accumulators(self) -> bool:
        """Whether TMEM has room for only one accumulator of the largest tile.

        Their size is then set at run time, and a tile that is small enough still gets two. With
        one, the loaders go on filling their rings during an epilogue.
        """
        is_crowded = self.pair or self.blocks_per_sm == 2
        return self.scales_in_mma or (self.dequantised and is_crowded and not self.chain_depth)

    @property
    def accumulator_space(self) -> int:
        """The columns that all the accumulators have."""
        if self.scales_in_mma:
            return self.tmem_columns - SCALE_STAGES * scaled_mma.COLUMNS
        stages = 1 if self.fits_accumulators else self.accumulator_stages
        return stages * self.accumulator_columns

    @property
    def widened_stages(self) -> int:
        """With two, a converter waits for the MMAs on the slab that it handed over before last."""
        if self.parks_weights:
            return 1
        if not self.dequantised:
            return _MIN_STAGES if self.widened else 0
        accumulators = 1 if self.fits_accumulators else _MIN_STAGES
        free_columns = self.tmem_columns - accumulators * self.accumulator_columns
        return min(_MAX_STAGES, free_columns // WIDENED_COLUMNS)

    @property
    def accumulator_stages(self) -> int:
        """They come first in TMEM. Running sums for block scales, or widened weights, follow."""
        if self.fits_accumulators:
            return _MIN_STAGES  # at most
        running_sums = self.tokens if self.scales_each_slab and not self.pair else 0
        free_columns = self.tmem_columns - running_sums - self.widened_stages * self.widened_columns
        return min(_MAX_STAGES, free_columns // self.accumulator_columns)
