"""What a scorer fixes at compile time, on either back end."""

from dataclasses import dataclass

import torch
from cutlass import Int32

from cute_kernels.formats import E2M1, INDEX_CHANNELS, INDEX_FORMATS, IndexFormat
from cute_kernels.kernels.common.items import Items
from cute_kernels.pipelines.memory import WORD_BYTES, SharedLayout

TILE_KEYS = 128
HEAD_STEP = 32  # heads are padded to a multiple of this, with weights of zero
MAX_HEADS = 64
SWIZZLE = 128  # bytes of a row of the query tile. A 16-bit tile is two of these, one after another

# TMA writes to multiples of 128 bytes, so a box of 16 keys' scales takes the room of 32.
SCALE_BOX_BYTES = 128
BOX_MASK_OFFSET = 2 * TILE_KEYS * WORD_BYTES  # in a stage of scales: a bit for each box that exists
SCALE_STAGE_BYTES = BOX_MASK_OFFSET + SCALE_BOX_BYTES
BARRIER_BYTES = 1024
_WEIGHTS_BYTES = 1024  # room for 256 columns, which keeps the next tile on its swizzle's period


@dataclass(frozen=True, kw_only=True)
class ScorerConfig:
    format_name: str
    heads: int  # padded
    query_bits: int  # of q as it is given: 16, or 8 for e4m3 and 4 for e2m1
    dtype: torch.dtype  # that the MMAs multiply. It holds the rounded queries and keys exactly
    columns: int  # the most heads of an item, over all its tokens
    pass_columns: int  # the most in one pass over a tile: all of those, or half
    query_stages: int
    key_stages: int
    scale_stages: int

    @property
    def format(self) -> IndexFormat:
        return INDEX_FORMATS[self.format_name]

    @property
    def is_4_bit(self) -> bool:
        """Whether the scales go into the operands. An 8-bit key's scale multiplies its score."""
        return self.format.element is E2M1

    @property
    def tokens(self) -> int:
        """The most rows of an item."""
        return self.columns // self.heads

    @property
    def pass_tokens(self) -> int:
        return self.pass_columns // self.heads

    def passes(self, tokens: Int32) -> int | Int32:
        """How many passes over each tile an item of so many rows makes."""
        return 1 if self.pass_columns == self.columns else 1 + Int32(tokens > self.pass_tokens)

    @property
    def query_bytes(self) -> int:
        """Of an item's tile of queries. A weight for each column follows it."""
        return self.columns * INDEX_CHANNELS * self.dtype.itemsize

    @property
    def query_stage_bytes(self) -> int:
        return self.query_bytes + _WEIGHTS_BYTES

    @property
    def key_bytes(self) -> int:
        return TILE_KEYS * self.format.code_bytes

    @property
    def shared(self) -> SharedLayout:
        return SharedLayout(
            {
                "queries": self.query_stages * self.query_stage_bytes,
                "raw_keys": self.key_stages * self.key_bytes,
                "scales": self.scale_stages * SCALE_STAGE_BYTES,
                "items": Items.BYTES,
                "barriers": BARRIER_BYTES,
                "tmem_base": WORD_BYTES,
            }
        )
