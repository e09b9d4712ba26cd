"""How the decode kernel cuts a row whose scales the converters apply. This is compile-time data.

NVFP4 and DeepSeek-V4's formats have a one-byte scale for each *block* of 16 to 64 channels. That is
too many for a product each. But a code times such a scale is exact in 16 bits, so the converters
multiply as they widen (blocks.py), and the other roles see a plain row of Q's type. That also lets
one softmax run over two pools of different formats, so all calls with two pools come this way.

A raw stage is then no chunk but a *slab*: the same bytes of each key, one TMA box wide. A chunk's
two *halves* of 64 channels each lie in one slab.

    row                  slabs  a chunk is
    512 e4m3             4      a slab
    512 e2m1             2      half a slab
    512 bf16             8      two slabs
    448 e4m3, 64 bf16    4 + 1  a slab; the last has a half of each type
    K and V of 128 e2m1  1 + 1  a slab, of 64 bytes
"""

import math
from dataclasses import dataclass
from functools import cached_property

import cutlass.cute as cute
import torch
from cutlass import Int32

from cute_kernels.formats import SCALE_INTERLEAVE, WORD_SCALES, Part, Row
from cute_kernels.kernels.calls import AttentionCall
from cute_kernels.runtime.memory import as_int32

HALF_CHANNELS = 64

_WIDEST_SLAB = 128  # bytes that TMA can swizzle
_NARROWEST_SLAB = 64  # bytes that the four lanes of a cp.async take
_MAX_VECTOR_WORDS = 4  # in one load, which is at most 16 bytes
_INTERLEAVED_RANK = 5


@dataclass(frozen=True)
class Slab:
    """The loader treats it as a `Chunk` of one box."""

    part: Part
    first_byte: int
    box_bytes: int
    is_value: bool

    @property
    def boxes(self) -> int:
        return 1

    def box_start(self, box: int, kv_head: Int32) -> tuple[Int32, int]:
        return kv_head, self.first_byte

    def raw_bytes(self, keys: int) -> int:
        return keys * self.box_bytes


@dataclass(frozen=True)
class Half:
    slab: Slab
    first: int  # channel, within the slab's part

    @property
    def part(self) -> Part:
        return self.slab.part


@dataclass(frozen=True)
class ScaleWords:
    """How to load one part's block scales, four to a word."""

    part_name: str
    words: int  # of one key
    vector_length: int  # words that one load brings
    is_interleaved: bool  # whether a stored word has one scale of each of four keys

    @classmethod
    def of(cls, part_name: str, scales: torch.Tensor) -> "ScaleWords":
        return cls(
            part_name=part_name,
            words=scales.shape[-1] // WORD_SCALES,
            vector_length=scales_a_load(as_words(scales)),
            is_interleaved=is_interleaved(scales),
        )


def scales_a_load(scales: torch.Tensor) -> int:
    """Return how many values one load may bring from a last dimension of stride 1."""
    *outer_sizes, count = scales.shape
    # A vector load must be aligned to its size, whichever token and head it is for.
    start = scales.data_ptr() // scales.itemsize
    strides = zip(outer_sizes, scales.stride(), strict=False)
    steps = [step for size, step in strides if size > 1]
    return math.gcd(_MAX_VECTOR_WORDS, count, start, *steps)


def is_interleaved(scales: torch.Tensor) -> bool:
    return scales.ndim == _INTERLEAVED_RANK


def as_words(scales: torch.Tensor) -> torch.Tensor:
    """View block scales as int32 [page, row, head, word]. Interleaved, a row is four keys."""
    if is_interleaved(scales):
        pages, quads, _, heads, count = scales.shape
        page_stride, quad_stride, _, head_stride, _ = scales.stride()
        size = (pages, quads, heads, SCALE_INTERLEAVE * count)
        scales = scales.as_strided(size, (page_stride, quad_stride, head_stride, 1))
    return as_int32(scales)


@dataclass(frozen=True)
class PoolRow:
    """A row as one pool stores it."""

    row: Row
    scale_words: tuple[ScaleWords, ...]

    @classmethod
    def of(cls, call: AttentionCall) -> "PoolRow":
        names = [part.name for part in call.row.parts if part.blocks]
        return cls(call.row, tuple(ScaleWords.of(name, call.block_scales[name]) for name in names))

    @property
    def slab_bytes(self) -> int:
        widest = max(part.element.bytes_for(part.channels) for part in self.row.parts)
        return _WIDEST_SLAB if widest > _NARROWEST_SLAB else _NARROWEST_SLAB

    @property
    def value_parts(self) -> tuple[Part, ...]:
        return self.row.keys if self.row.is_all_value else (self.row.value,)

    @cached_property
    def slabs(self) -> tuple[Slab, ...]:
        """All the slabs, in the order in which they are loaded. TMA pads a part's last."""
        return tuple(
            Slab(part, first_byte, self.slab_bytes, is_value=part in self.value_parts)
            for part in self.row.parts
            for first_byte in range(0, part.element.bytes_for(part.channels), self.slab_bytes)
        )

    @property
    def key_halves(self) -> list[Half]:
        return self._halves(self.row.keys)

    @property
    def value_halves(self) -> list[Half]:
        return self._halves(self.value_parts)

    @property
    def has_finite_values(self) -> bool:
        """Whether V's codes have no NaN, so that a scale of zero clears a row that is no key."""
        return all(part.element.bits < 8 for part in self.value_parts)

    @property
    def is_interleaved(self) -> bool:
        return any(each.is_interleaved for each in self.scale_words)

    # One key's words of scales, numbered in the order of `scale_words`

    @property
    def word_count(self) -> int:
        return sum(each.words for each in self.scale_words)

    def scale_words_of(self, part: Part) -> ScaleWords:
        return next(each for each in self.scale_words if each.part_name == part.name)

    def first_word_of(self, part: Part) -> int:
        earlier = self.scale_words[: self.scale_words.index(self.scale_words_of(part))]
        return sum(each.words for each in earlier)

    def _halves(self, parts: tuple[Part, ...]) -> list[Half]:
        halves = []
        for part in parts:
            slabs = [slab for slab in self.slabs if slab.part == part]
            for index in range(cute.ceil_div(part.channels, HALF_CHANNELS)):
                first = index * HALF_CHANNELS
                slab = slabs[part.element.bytes_for(first) // self.slab_bytes]
                halves.append(Half(slab, first))
        return halves
