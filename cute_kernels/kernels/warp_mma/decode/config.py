"""The decode kernel's compile-time shape, and how it spends registers and shared memory."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from cute_kernels.kernels.common.decode.chunks import BOX_BYTES, Chunk
from cute_kernels.kernels.common.decode.config import (
    FEW_ROWS,
    WORD_BYTES,
    ZERO_BYTES,
    DecodeConfig,
    RawRingSizes,
)
from cute_kernels.kernels.common.items import Items
from cute_kernels.kernels.common.loader import LoadMethod
from cute_kernels.kernels.warp_mma.budget import SHARED_BYTES
from cute_kernels.pipelines import fragments
from cute_kernels.pipelines.barriers import BarrierPool
from cute_kernels.pipelines.memory import SharedLayout
from cute_kernels.pipelines.roles import GROUP_THREADS, GROUP_WARPS

TILE_KEYS = GROUP_WARPS * fragments.M  # each math warp scores one MMA's M of them
THREADS = 2 * GROUP_THREADS  # registers are budgeted by the warpgroup, so the loaders have one too
OPERAND_BYTES = 2  # of a value in either product, which is fp16 or bf16

# The bytes of K and V that one batch of scales should cover. Its loads take as long as those of the
# raw rings, so it must reach as far ahead.
_SCALES_AHEAD_BYTES = 64 * 1024
_MIN_SCALE_BATCH = 2  # tiles, if the registers allow
# In each math thread. Any more would leave no registers for a second CTA, and two CTAs of 16 rows
# that share their keys through L2 are faster than one of 32.
_MAX_OUTPUT_REGISTERS = 64
_COPYING_REGISTERS = 88  # of a loader that holds the address of each key that it copies


class WarpDecodeRegisters(NamedTuple):
    """Registers for a thread of each warpgroup. They add up to 512 over the CTAs on an SM."""

    math: int
    loaders: int


@dataclass(frozen=True)
class WarpDecodeConfig(DecodeConfig):
    TILE_KEYS = TILE_KEYS
    # Hopper has no TMA gather, so it copies all sparse keys. With four lanes to a key and not two,
    # each copy touches half as many cache lines.
    COPY_LANES = 4

    most_blocks_per_sm: int

    @property
    def fits(self) -> bool:
        # A chunk that is both key and value stays in its stage from the scores until PV.
        held_stages = 1
        if self.chunked.key_and_value_chunks:
            held_stages = sum(stage.is_value for stage in self.chunked.longest_raw_stages)
        has_stages = self.raw_rings.values.stages >= held_stages
        output_registers = self.chunked.value_channels * self.rows // GROUP_THREADS
        has_registers = output_registers <= _MAX_OUTPUT_REGISTERS
        if self.load_method is LoadMethod.COPY:
            has_registers &= self.registers.loaders >= _COPYING_REGISTERS
        return has_stages and has_registers

    # The products

    def product_dtype(self, chunk: Chunk) -> torch.dtype:
        """Hopper has no conversion from 8 bits to bf16, so bytes become fp16 whatever Q is."""
        return torch.float16 if chunk.element.is_quantised else chunk.element.dtype

    @property
    def normalises_query(self) -> bool:
        """Whether Q could leave fp16's range. Each row is then scaled by a power of two first."""
        meets_bytes = any(chunk.element.is_quantised for chunk in self.chunked.key_chunks)
        has_wide_range = self.dtype is torch.bfloat16 or bool(self.chunked.hi_lo_parts)
        return meets_bytes and has_wide_range

    @property
    def row_blocks(self) -> int:
        """The MMAs side by side that cover the tile's query rows."""
        return self.rows // fragments.N

    @property
    def rows_per_thread(self) -> int:
        """A lane holds two columns of each MMA's result."""
        return 2 * self.row_blocks

    # Registers

    @property
    def blocks_per_sm(self) -> int:
        """A scheduler has one math warp of each CTA, and needs a second to hide its latencies.

        Fine groups need the registers that the second CTA would take.
        """
        return 1 if self.chunked.has_fine_groups else self.most_blocks_per_sm

    @property
    def registers(self) -> WarpDecodeRegisters:
        if self.blocks_per_sm == 1:
            return WarpDecodeRegisters(math=256, loaders=256)  # as at launch, so no `setmaxnreg`
        if self.rows == FEW_ROWS:
            return WarpDecodeRegisters(math=168, loaders=88)
        return WarpDecodeRegisters(math=184, loaders=72)

    @property
    def scale_batch(self) -> int:
        wanted = max(_SCALES_AHEAD_BYTES // self.raw_tile_bytes, _MIN_SCALE_BATCH)
        fitting = self.scale_tiles_within(self.registers.loaders)
        return max(min(wanted, fitting), 1)

    # Shared memory

    @property
    def probs_bytes(self) -> int:
        """The size of one copy of P."""
        return TILE_KEYS * self.rows * OPERAND_BYTES

    @property
    def barrier_bytes(self) -> int:
        """Narrower boxes give the rings more stages, and each stage has two barriers."""
        return BarrierPool.BYTES * BOX_BYTES // self.chunked.box_bytes

    @property
    def raw_rings(self) -> RawRingSizes:
        """These get all that is left, since the bytes in flight are what hides memory's latency."""
        return self.raw_rings_within(SHARED_BYTES - sum(self._other_buffers.values()))

    @property
    def shared(self) -> SharedLayout:
        """The swizzled buffers come first, where they are aligned to the swizzle's period."""
        raw = self.raw_rings
        return SharedLayout(
            {"raw_keys": raw.keys.total, "raw_values": raw.values.total, **self._other_buffers}
        )

    @property
    def _other_buffers(self) -> dict[str, int]:
        return {
            "query": self.rows * self.chunked.query_channels * OPERAND_BYTES,
            "probs": self.chunked.value_groups * self.probs_bytes,
            "scales": self.scale_ring.total,
            "items": Items.BYTES,
            "warp_results": self.rows * GROUP_WARPS * WORD_BYTES,
            "row_factors": self.rows * WORD_BYTES,
            "barriers": self.barrier_bytes,
            "zeros": ZERO_BYTES,
        }
