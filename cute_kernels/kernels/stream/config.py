"""The weight-streaming template's compile-time choices, and the budgets that follow from them."""

import enum
from dataclasses import dataclass

import torch

from pipelines import mma, tmem
from pipelines.barriers import BarrierPool
from pipelines.cluster import ClusterReducer
from pipelines.memory import RESERVED_BYTES_PER_CTA, SHARED_BYTES_PER_SM, SharedLayout
from pipelines.roles import GROUP_THREADS

ROWS = 128  # the MMA's M. A product may load fewer, and nothing reads the other lanes
SLAB = mma.SWIZZLE  # the bytes of depth in one stage
WEIGHT_STAGE_BYTES = ROWS * SLAB
MAX_STAGES = 6
FEW_TOKENS = 32  # up to here, a kernel quantises its own activations
SMOOTH_BYTES = SLAB * 4
WIDENED_STAGES, WIDENED_COLUMNS = 2, 2 * mma.TMEM_COLUMNS
# How far L2 prefetches lead the loads. They keep HBM busy through the hand-off between kernels, but many more would
# push out of L2 what the earlier kernel has still to read.
BOXES_AHEAD = 14
PREFETCH_BATCH = 4  # boxes


class Input(enum.Enum):
    """How activations reach the MMA."""

    LOADED = enum.auto()  # by TMA
    QUANTISED = enum.auto()  # by TMA in 16 bits, and then through the input warps
    COMPUTED = enum.auto()  # from the input warps alone


@dataclass(frozen=True)
class StreamConfig:
    dtype: torch.dtype  # fp16 or bf16
    weights: torch.dtype  # that, int8 or e4m3. The activations reach the MMA in the same type
    tokens: int  # the most in one tile
    split: int = 1  # CTAs in a cluster, each of which takes a part of the depth
    input: Input = Input.LOADED
    blocks: bool = False  # whether the scales change with every slab
    widened: bool = False  # whether int8 must become `dtype` first, as on sm_103a
    transposed: bool = False  # whether the 8-bit weights are [head, depth, feature]
    constant_weights: bool = True  # whether they may be loaded while the previous kernel is still running
    factors: bool = True  # whether 8-bit activations have a scale for each token
    chain_depth: int = 0  # the rows of a result that is another product's activations
    scratch_bytes: int = 0  # for the operator's own use

    def __post_init__(self) -> None:
        assert self.tokens in (16, 32, 64, 128, 256) and self.split in (1, 2, 4, 8)
        assert self.input is not Input.QUANTISED or self.tokens == FEW_TOKENS
        assert not self.blocks or (self.tokens <= ROWS and not self.widened)
        assert self.epilogue_groups == 1 or self.runs_side_by_side
        assert self.chain_depth % mma.DEPTH == 0 and self.scratch_bytes % 16 == 0
        assert self.weight_stages >= 2 and self.accumulator_stages >= 2 and self.shared.fits(self.blocks_per_sm)

    @property
    def blocks_per_sm(self) -> int:
        """With few tokens a CTA takes half of an SM, so that the next launch can stream weights beside it."""
        return 2 if self.tokens <= 64 else 1

    @property
    def registers(self) -> tuple[int, int, int]:
        """Of the epilogue, input and issue warps."""
        if self.blocks_per_sm == 2:
            return 104, 88, 48
        return (144, 160, 64) if self.epilogue_groups == 2 else (232, 200, 72)

    @property
    def epilogue_groups(self) -> int:
        """A chained product of many tokens is short and has large results, so two warpgroups take turns at them."""
        return 2 if self.chain_depth and self.tokens == 256 else 1

    @property
    def threads(self) -> int:
        return (self.epilogue_groups + 2) * GROUP_THREADS

    @property
    def runs_side_by_side(self) -> bool:
        """Whether products may share a pass over their activations. A cluster would rather overlap its exchanges."""
        return not self.blocks and not self.widened and self.split == 1

    @property
    def tmem_columns(self) -> int:
        return tmem.COLUMNS // self.blocks_per_sm

    @property
    def accumulator_stages(self) -> int:
        """They come first in TMEM. The running sums of a blocked product, or widened weights, follow."""
        reserved = self.tokens * self.blocks + WIDENED_STAGES * WIDENED_COLUMNS * self.widened
        return min(4, (self.tmem_columns - reserved) // self.tokens)

    @property
    def tile_bytes(self) -> int:
        """One slab of the largest token tile."""
        return self.tokens * SLAB

    @property
    def factor_stages(self) -> int:
        is_scaled = self.factors and self.weights is not self.dtype
        return min(4, 512 // self.tokens) if is_scaled or self.chain_depth else 0

    @property
    def weight_stages(self) -> int:
        room = SHARED_BYTES_PER_SM // self.blocks_per_sm - RESERVED_BYTES_PER_CTA - sum(self._buffers.values())
        return min(MAX_STAGES, room // WEIGHT_STAGE_BYTES)

    @property
    def shared(self) -> SharedLayout:
        return SharedLayout({"weights": self.weight_stages * WEIGHT_STAGE_BYTES, **self._buffers})

    @property
    def _buffers(self) -> dict[str, int]:
        quantised = self.input is Input.QUANTISED
        return {
            "activations": (2 if quantised else 3) * self.tile_bytes,
            "chain": self.chain_depth // mma.DEPTH * self.tile_bytes,
            "widened": WIDENED_STAGES * 2 * self.tile_bytes * self.widened,
            "raw": 3 * (SMOOTH_BYTES + 2 * self.tile_bytes) * quantised,
            "inbox": ClusterReducer.BYTES * (self.split > 1),
            "factors": self.factor_stages * self.tokens * 4,
            "notes": self.tokens * 4 * (quantised or self.blocks),
            "scratch": self.scratch_bytes,
            "barriers": BarrierPool.BYTES,
            "mailbox": 16,
        }
