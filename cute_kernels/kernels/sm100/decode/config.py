"""The decode kernel's compile-time shape, and how it spends registers, shared memory and TMEM."""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass.cute as cute
import torch

from cute_kernels.kernels.common.decode.chunks import Chunk, ChunkedRow
from cute_kernels.kernels.common.decode.config import (
    FEW_ROWS,
    MANY_ROWS,
    ZERO_BYTES,
    DecodeConfig,
    RawRingSizes,
    RingSize,
)
from cute_kernels.kernels.common.items import Items
from cute_kernels.kernels.common.loader import LoadMethod
from cute_kernels.pipelines.architectures import SM_100A
from cute_kernels.pipelines.memory import SharedLayout
from cute_kernels.pipelines.reduce import GroupReducer
from cute_kernels.pipelines.roles import GROUP_THREADS
from cute_kernels.pipelines.sm100 import mma, tmem

TILE_KEYS = 128  # one for each TMEM lane, and so for each softmax thread
THREADS = 4 * GROUP_THREADS
WARPS = THREADS // cute.arch.WARP_SIZE
BARRIER_BYTES = 1024
MOST_ROWS = 2 * MANY_ROWS  # a third size of tile, for the caches that leave room for it

_SHARED_BYTES = SM_100A.shared_bytes_for(1)
# Up to these sizes Q and P have two stages. A larger one has one, and leaves the room to the raw
# rings: its tile takes long enough to hide the wait.
_MAX_DOUBLED_QUERY_BYTES = 20 * 1024
_MAX_DOUBLED_PROBS_BYTES = 8 * 1024

_CHUNK_COLUMNS = 64  # of TMEM, for 128 × 128 converted values: a column holds two
_SCORE_COLUMNS = 64  # for all the stages of scores
_KEY_STAGES = 2  # one is converted while the other is multiplied
_MAX_VALUE_STAGES = 4  # the most chunks that a tile of V has

# The bytes of K and V that one batch of scales should cover. Scales wait in HBM's queue behind all
# that the raw rings have asked for, so a small batch holds the softmax back.
_SCALES_AHEAD_BYTES = 256 * 1024
_BATCH_WITHOUT_SCALES = 2  # tiles, where the scale loader reads only the block table
_MAX_BLOCK_BATCH = 6  # tiles, of block scales
_MANY_SCALES = 16  # of one key


class DecodeRegisters(NamedTuple):
    """Registers for a thread of each warpgroup. They add up to an SM's 65,536 over 128."""

    softmax: int
    key_converter: int
    value_converter: int
    single_warps: int  # the scale loader is the one that needs many


class QueryBox(NamedTuple):
    """128 bytes of each row of Q, which is the most that one swizzled TMA box can have."""

    part_name: str
    first: int  # channel


class TmemColumns(NamedTuple):
    """The first column of each buffer."""

    keys: int
    scores: int
    output: int
    values: int


def max_rows(chunked: ChunkedRow) -> int:
    return FEW_ROWS if chunked.has_fine_groups else MANY_ROWS


def fits_most_rows(chunked: ChunkedRow, dtype: torch.dtype) -> bool:
    """Whether shared memory holds such a Q and P beside a tile of MLA's raw rows.

    It has no room for a copy of P for each scale of a token, for low terms, or for 16-bit rows.
    """
    is_plain = not chunked.scales and not chunked.hi_lo_parts
    is_8_bit = all(chunk.element.is_quantised for chunk in chunked.chunks)
    has_small_stages = is_8_bit or bool(chunked.pools)
    return is_plain and has_small_stages and dtype.itemsize == 2


@dataclass(frozen=True)
class Sm100DecodeConfig(DecodeConfig):
    TILE_KEYS = TILE_KEYS
    LEAST_TILES = 1
    OVERLAPS = True

    def __post_init__(self) -> None:
        chunked = self.chunked
        raw = self.raw_rings
        assert self.rows in (FEW_ROWS, max_rows(chunked), MOST_ROWS)
        assert self.shared.size <= _SHARED_BYTES
        assert raw.values.stages >= 1 and self.value_ring.stages >= 1
        # A chunk that is both key and value may stay in its stage until the tile's scores are done.
        assert raw.values.stages >= len(chunked.key_and_value_chunks)
        # An e4m3 Q has no room for scales by channel, and the operators give it no others.
        assert self.dtype.itemsize == 2 or not chunked.hi_lo_parts

    @property
    def row_sets(self) -> list[range]:
        """A tile's rows, in as many as a warp has lanes for: some steps give each row a lane."""
        size = min(self.rows, cute.arch.WARP_SIZE)
        return [range(first, first + size) for first in range(0, self.rows, size)]

    # The products

    def qk_dtype(self, chunk: Chunk) -> torch.dtype:
        """Return the type in which a chunk of K meets Q.

        A part that meets two terms of Q may lie outside fp16's range, or its ratios take Q there.
        """
        return torch.bfloat16 if chunk.part.name in self.chunked.hi_lo_parts else self.dtype

    @property
    def pv_dtype(self) -> torch.dtype:
        """The type in which V meets P, which always has 16 bits.

        An e4m3 P would round the keys beside an attention sink to zero. Nor would it save time,
        since HBM is the limit.
        """
        return torch.bfloat16 if self.dtype.itemsize == 1 else self.dtype

    @property
    def pv_columns(self) -> int:
        """The N of a PV product.

        If a chunk of V has several groups, their copies of P stand side by side and make one wider
        product. Each channel's result is then in the columns of its own group's copy.
        """
        return self.chunked.groups_per_value_chunk * self.rows

    @property
    def probs_tile_bytes(self) -> int:
        """The size of one PV product's B operand, which is [key, `pv_columns`]."""
        return TILE_KEYS * self.pv_columns * self.pv_dtype.itemsize

    # Registers

    @property
    def registers(self) -> DecodeRegisters:
        """A converter holds up to 64 words of a chunk. The softmax holds several for each row."""
        row = self.chunked.row
        has_rotary_part = not row.is_all_value and not row.has_separate_value
        # More for the scale loader's block scales, unless the softmax would then spill.
        if self.rows == MOST_ROWS and self.chunked.pools and not has_rotary_part:
            return DecodeRegisters(
                softmax=232, key_converter=88, value_converter=104, single_warps=88
            )
        if self.rows == MOST_ROWS:
            return DecodeRegisters(
                softmax=240, key_converter=88, value_converter=104, single_warps=80
            )
        if self.rows == MANY_ROWS and self.chunked.pools:
            return DecodeRegisters(
                softmax=200, key_converter=104, value_converter=112, single_warps=96
            )
        if self.rows == MANY_ROWS:
            return DecodeRegisters(
                softmax=208, key_converter=96, value_converter=112, single_warps=96
            )
        if self.chunked.scale_words and self.chunked.row.has_separate_value:
            # NVFP4's converters hold few raw words, and its tiles pass faster than scales arrive.
            return DecodeRegisters(
                softmax=152, key_converter=88, value_converter=96, single_warps=176
            )
        if self.chunked.scale_count > _MANY_SCALES:
            # The softmax and the scale loader each hold all of a key's scales at once.
            return DecodeRegisters(
                softmax=160, key_converter=88, value_converter=104, single_warps=160
            )
        return DecodeRegisters(
            softmax=152, key_converter=104, value_converter=104, single_warps=152
        )

    @property
    def scale_batch(self) -> int:
        if self.chunked.scales or self.chunked.scale_words:
            wanted = _SCALES_AHEAD_BYTES // self.raw_tile_bytes
        else:
            wanted = _BATCH_WITHOUT_SCALES
        fitting = self.scale_tiles_within(self.registers.single_warps)
        tiles = max(min(wanted, fitting), 1)
        if self.chunked.scale_words:
            return min(tiles, _MAX_BLOCK_BATCH)
        return 1 << (tiles.bit_length() - 1)  # rounded down to a power of two

    # Shared memory

    @property
    def prefetches(self) -> bool:
        return self.rows == MOST_ROWS and self.load_method is LoadMethod.BOXES

    @property
    def query_box_channels(self) -> int:
        return mma.SWIZZLE // self.dtype.itemsize

    @property
    def query_box_bytes(self) -> int:
        return self.rows * mma.SWIZZLE

    @property
    def query_boxes(self) -> list[QueryBox]:
        """The boxes of Q in a stage, in the order of the key's channels. Any low terms follow."""
        if self.chunked.has_twins:
            return [QueryBox(self.chunked.key_chunks[0].part.name, 0)]
        return [
            QueryBox(chunk.part.name, chunk.first + offset)
            for chunk in self.chunked.key_chunks
            for offset in range(0, chunk.channels, self.query_box_channels)
        ]

    @property
    def low_term_bytes(self) -> int:
        """The distance from a high term of Q to its low term."""
        return self.chunked.low_term_offset // self.query_box_channels * self.query_box_bytes

    @property
    def query_ring(self) -> RingSize:
        boxes = cute.ceil_div(self.chunked.query_channels, self.query_box_channels)
        stage_bytes = boxes * self.query_box_bytes
        return RingSize(stage_bytes, stages=2 if stage_bytes <= _MAX_DOUBLED_QUERY_BYTES else 1)

    @property
    def probs_ring(self) -> RingSize:
        stage_bytes = self.chunked.value_groups * TILE_KEYS * self.rows * self.pv_dtype.itemsize
        return RingSize(stage_bytes, stages=2 if stage_bytes <= _MAX_DOUBLED_PROBS_BYTES else 1)

    @property
    def raw_rings(self) -> RawRingSizes:
        """These get all that is left, since the bytes in flight are what hides HBM's latency."""
        room = _SHARED_BYTES - sum(self._other_buffers.values())
        # A key's stage is soon free again, and from L2 it is soon full. The values need the room.
        return self.raw_rings_within(room, most_key_stages=1 if self.prefetches else None)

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
            "query": self.query_ring.total,
            "probs": self.probs_ring.total,
            "scales": self.scale_ring.total,
            "items": Items.BYTES,
            "reducer": GroupReducer.BYTES,
            "barriers": BARRIER_BYTES,
            "zeros": ZERO_BYTES,
            "tmem_base": 16,  # where `tcgen05.alloc` leaves its result
        }

    # TMEM

    @property
    def key_ring(self) -> RingSize:
        return RingSize(_CHUNK_COLUMNS, _KEY_STAGES)

    @property
    def score_ring(self) -> RingSize:
        return RingSize(self.rows, stages=_SCORE_COLUMNS // self.rows)

    @property
    def value_ring(self) -> RingSize:
        """It gets what is left, so that V can be converted while its P is still to come."""
        columns = _CHUNK_COLUMNS // self.value_pieces
        fitting = (tmem.COLUMNS - self.tmem_columns.values) // columns
        return RingSize(columns, stages=min(fitting, _MAX_VALUE_STAGES))

    @property
    def value_pieces(self) -> int:
        """The stages that share a chunk's keys. Where only a chunk fits, its halves take turns."""
        return 2 if self.rows == MOST_ROWS else 1

    @property
    def tmem_columns(self) -> TmemColumns:
        scores = self.key_ring.total
        output = scores + self.score_ring.total
        output_columns = len(self.chunked.value_chunks) * self.pv_columns
        values = output + cute.round_up(output_columns, _CHUNK_COLUMNS)
        return TmemColumns(keys=0, scores=scores, output=output, values=values)
