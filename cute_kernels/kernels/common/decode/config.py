"""What is fixed when the decode kernel is compiled, on either back end.

That is only types, widths and the way to load the cache. Lengths, head counts, the page size, the
mask, the softcap and the sinks are read at run time, so they never cause a compilation.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import cutlass.cute as cute
import torch

from cute_kernels.kernels.common.decode.chunks import ChunkedRow
from cute_kernels.kernels.common.loader import SECTOR_LANES, LoadMethod

# The query rows in a tile are one of these.
FEW_ROWS = 16
MANY_ROWS = 32

WORD_BYTES = 4  # of an fp32 or an int32
ZERO_BYTES = 16  # one row of an `ldmatrix`. See `DecodeCta.zeros`

_SCALE_LOADER_BASE_REGISTERS = 48  # what it needs besides those that hold a batch


class RingSize(NamedTuple):
    stride: int  # of one stage: bytes of shared memory, or columns of TMEM
    stages: int

    @property
    def total(self) -> int:
        return self.stride * self.stages


class RawRingSizes(NamedTuple):
    keys: RingSize
    values: RingSize  # a chunk that is both key and value goes through this one


@dataclass(frozen=True)
class DecodeConfig(ABC):
    TILE_KEYS: ClassVar[int]
    LEAST_TILES: ClassVar[int] = 2  # that are worth a partial result
    # Whether the cache loader heeds a call's `follows_prolog` and `next_weights`. Each role then
    # makes its own PDL wait.
    OVERLAPS: ClassVar[bool] = False
    COPY_LANES: ClassVar[int] = SECTOR_LANES  # that share a key, where cp.async loads it

    dtype: torch.dtype  # of Q: fp16, bf16 or e4m3
    rows: int  # query rows in a tile
    chunked: ChunkedRow
    load_method: LoadMethod

    @property
    def blocks_per_sm(self) -> int:
        return 1

    @property
    def prefetches(self) -> bool:
        """Whether the raw rings are too short to hide HBM's latency, so that L2 must help."""
        return False

    @property
    def raw_tile_bytes(self) -> int:
        """The bytes of K and V that the loader brings for one tile."""
        return sum(chunk.raw_bytes(self.TILE_KEYS) for chunk in self.chunked.longest_raw_stages)

    def raw_rings_within(self, room: int, most_key_stages: int | None = None) -> RawRingSizes:
        """Divide `room` bytes between the raw rings, so that the loader can run furthest ahead."""
        stages = self.chunked.longest_raw_stages
        key_chunks = [chunk for chunk in stages if not chunk.is_value]
        value_chunks = [chunk for chunk in stages if chunk.is_value]
        value_bytes = max(chunk.raw_bytes(self.TILE_KEYS) for chunk in value_chunks)
        if not key_chunks:
            return RawRingSizes(RingSize(0, stages=1), RingSize(value_bytes, room // value_bytes))
        key_bytes = max(chunk.raw_bytes(self.TILE_KEYS) for chunk in key_chunks)

        def with_key_stages(stages: int) -> RawRingSizes:
            keys = RingSize(key_bytes, stages)
            return RawRingSizes(keys, RingSize(value_bytes, (room - keys.total) // value_bytes))

        def tiles_ahead(rings: RawRingSizes) -> float:
            return min(rings.keys.stages / len(key_chunks), rings.values.stages / len(value_chunks))

        most_key_stages = most_key_stages or max(room // key_bytes - 1, 1)
        candidates = [with_key_stages(stages) for stages in range(1, most_key_stages + 1)]
        return max(candidates, key=tiles_ahead)

    # A stage of the scale ring is a table of words with a column for each key. Its first row says
    # which keys exist, and each further row has one of their scales, or four of their block scales.

    @property
    def scale_row_bytes(self) -> int:
        return self.TILE_KEYS * WORD_BYTES

    def scale_offset(self, index: int) -> int:
        """Return the bytes from the start of a stage to the row with every key's scale `index`."""
        return (1 + index) * self.scale_row_bytes

    def scale_word_offset(self, word: Any) -> Any:
        """The same for a word of block scales. It may be traced."""
        return self.scale_offset(self.chunked.scale_count) + word * self.scale_row_bytes

    @property
    def scale_ring(self) -> RingSize:
        """It has room for the loader to store a whole batch while the softmax holds one stage.

        Block scales are held from the tile's first conversion to its last, which is a stage more.
        """
        stage_bytes = self.scale_word_offset(self.chunked.scale_words)
        return RingSize(stage_bytes, stages=self.scale_batch + 1 + bool(self.chunked.scale_words))

    @property
    @abstractmethod
    def scale_batch(self) -> int:
        """The tiles whose scales are in flight at once, in the scale loader's registers."""

    @property
    def keys_per_lane(self) -> int:
        """The keys of a tile whose scales one lane of the scale loader fetches."""
        return self.TILE_KEYS // cute.arch.WARP_SIZE

    def scale_tiles_within(self, registers: int) -> int:
        """Return how many tiles' scales fit a scale loader with so many registers."""
        chunked = self.chunked
        own_scales = sum(each.groups for each in chunked.scales if not each.is_by_head)
        registers_per_tile = self.keys_per_lane * (1 + own_scales + chunked.scale_words)
        return (registers - _SCALE_LOADER_BASE_REGISTERS) // registers_per_tile
