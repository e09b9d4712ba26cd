"""What the weight-streaming template needs to know: its budgets, and the products that an operator wants of it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from cutlass import Boolean, Int32, Vector

from pipelines import mma
from pipelines.barriers import BarrierPool
from pipelines.cluster import ClusterReducer
from pipelines.memory import SharedLayout
from pipelines.tma import TmaMap

MAX_TOKENS = 64  # in one token tile
ACTIVATION_BYTES = 24 * 1024
MAX_ACTIVATION_STAGES = 8
ACCUMULATOR_STAGES = 4
PREFETCH_BATCH = 4  # boxes
CHAIN_DEPTH = 128
CHAIN_SLAB_BYTES = MAX_TOKENS * mma.SWIZZLE

# Half of an SM's registers, TMEM and shared memory, so that the next launch can stream weights beside this one.
BLOCKS_PER_SM = 2
THREADS = 256
EPILOGUE_REGISTERS, ISSUE_REGISTERS = 184, 72
TMEM_COLUMNS = ACCUMULATOR_STAGES * MAX_TOKENS


@dataclass(frozen=True)
class StreamConfig:
    dtype: torch.dtype
    tile_rows: int  # weight rows in the tallest product: 64 or 128
    split: int = 1  # CTAs in a cluster, each of which takes a part of the depth
    chained: bool = False  # whether one product's result is another's activations

    def __post_init__(self) -> None:
        assert self.tile_rows in (64, 128) and self.split in (1, 2, 4)
        assert not (self.chained and self.split > 1), "each CTA of a split would hold only some chained tokens"
        assert self.shared.fits(BLOCKS_PER_SM)

    @property
    def weight_stage_bytes(self) -> int:
        return self.tile_rows * mma.SWIZZLE

    @property
    def weight_stages(self) -> int:
        """64 KB in flight on every SM saturates HBM."""
        return (64 if self.chained else 80) * 1024 // self.weight_stage_bytes

    @property
    def boxes_ahead(self) -> int:
        """How far L2 prefetches lead the loads. They keep HBM busy through the hand-off from the previous kernel."""
        return 192 * 1024 // self.weight_stage_bytes

    @property
    def shared(self) -> SharedLayout:
        return SharedLayout(
            {
                "weights": self.weight_stages * self.weight_stage_bytes,
                "activations": ACTIVATION_BYTES,
                "chain": CHAIN_DEPTH // mma.DEPTH * CHAIN_SLAB_BYTES if self.chained else 0,
                "inbox": ClusterReducer.BYTES,
                "barriers": BarrierPool.BYTES,
                "mailbox": 16,
            }
        )


@dataclass(frozen=True)
class Piece:
    """What one epilogue thread holds: four neighbouring features of one token, in fp32. A warp shares its token."""

    token: tuple[Int32, Int32]  # (outer, inner)
    feature: Int32  # the first of the four
    values: Vector
    live: Boolean  # false in the lanes past a 64-row tile, which repeat the values of others


@dataclass(frozen=True)
class Product:
    """weights[head, first_row + i · rows : first_row + (i + 1) · rows] · activationsᵀ, for each i below `tiles`."""

    weights: TmaMap  # [head, feature, depth]
    activations: TmaMap | None  # [outer, inner, head, depth]; None takes the chained tile
    depth: int | Int32
    rows: int
    finish: Callable[[Piece], Vector | None]  # the epilogue
    head: int | Int32 = 0
    activation_head: int | Int32 = 0
    first_row: int | Int32 = 0
    tiles: int = 1
    feeds_chain: bool = False  # `finish` then returns the 16-bit values that make up the chained tile

    def corner(self, tile: Int32, slab: Int32) -> tuple[Int32, Int32, Int32]:
        return self.head, self.first_row + tile * self.rows, slab * mma.DEPTH
