"""The template's budgets on `mma.sync`, where accumulators live in the math warps' registers."""

from dataclasses import dataclass

from cute_kernels.kernels.common.gemm.config import (
    FEW_TOKENS,
    GemmConfig,
    GemmRegisters,
    Prefetching,
)
from cute_kernels.kernels.warp_mma.budget import SHARED_BYTES

MANY_TOKENS = 64  # in the largest tile, since each math thread holds a sum for every token


@dataclass(frozen=True)
class WarpGemmConfig(GemmConfig):
    most_blocks_per_sm: int = 1  # that the GPU has shared memory for

    def __post_init__(self) -> None:
        super().__post_init__()
        assert self.tokens <= MANY_TOKENS
        assert not self.pair

    @property
    def blocks_per_sm(self) -> int:
        # Half of an SM's registers hold the sums of few tokens only.
        return self.most_blocks_per_sm if self.tokens == FEW_TOKENS else 1

    @property
    def registers(self) -> GemmRegisters:
        # Each budget adds up to all that the CTA is launched with.
        if self.blocks_per_sm == 2 and self.block_scales and self.chain_depth and self.split > 1:
            # The math warps keep a slab's sums beside the totals, and the cluster's addresses.
            return GemmRegisters(epilogue=120, inputs=80, single_warps=40)
        if self.blocks_per_sm == 2:
            return GemmRegisters(epilogue=112, inputs=88, single_warps=40)
        return GemmRegisters(epilogue=232, inputs=200, single_warps=72)

    @property
    def shared_limit(self) -> int:
        return SHARED_BYTES

    @property
    def loaded_stages(self) -> int:
        return 3

    @property
    def prefetching(self) -> Prefetching:
        # An H100 keeps about 25 MB in L2, which is 12 boxes for each SM. Two launches must fit.
        return Prefetching(ahead=4, batch=2)
