"""How the decode kernel cuts a cache's row into chunks and groups. This is all compile-time data.

A *chunk* is up to 128 channels of one part of the row. K and V are loaded, converted and multiplied
a chunk at a time. A *group* is the channels that share a scale. Either may span several of the
other:

    cache                          chunks                       key groups       value groups
    head size 128, a scale a head  K, V                         128              128
    head size 128, groups of 32    K, V                         4 × 32           4 × 32
    head size 256, no scales       2 of K, 2 of V               256              256
    MLA, four scales a token       4 latent (K and V), 1 rope   4 × 128, and 64  4 × 128
    twins: two heads of size 64    K, V                         2 × 64           128

The rings' sizes and the roles' loops all follow from this, so no role knows a cache format. A
row with scales by block is seen here as it is after them, in Q's type: see slabs.py.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import cutlass.cute as cute
import torch
from cutlass import Int32

from cute_kernels.formats import ELEMENTS, Element, Part, Row
from cute_kernels.kernels.calls import AttentionCall
from cute_kernels.kernels.common.decode.slabs import PoolRow, Slab, scales_a_load

CHUNK_CHANNELS = 128
BOX_BYTES = 128  # of one key in a TMA box: the widest row that TMA can swizzle

# The widths that are compiled. Any other multiple of WIDTH_STEP is padded with zeros to the next.
HEAD_DIMS = (64, 128, 192, 256, 512)
VALUE_DIMS = (64, 128, 256, 512)
WIDTH_STEP = 16
TWIN_CHANNELS = CHUNK_CHANNELS // 2  # of each of two KV heads that share a chunk

_MAX_COARSE_SCALES = 8  # of one key


def padded(width: int, widths: Iterable[int]) -> int:
    """Return the least of `widths` that holds `width`."""
    return min(each for each in widths if each >= width)


@dataclass(frozen=True)
class Chunk:
    """Up to 128 channels of a cache row, which are loaded and converted together."""

    part: Part
    first: int  # channel, within the part
    channels: int  # 64 or 128. Those past the part's end arrive as zeros, and are not stored
    is_key: bool
    is_value: bool  # a chunk of MLA's latent is both
    has_twins: bool = False  # whether its halves are two KV heads

    @property
    def element(self) -> Element:
        return self.part.element

    @property
    def is_padded(self) -> bool:
        return self.first + self.channels > self.part.channels

    @property
    def box_bytes(self) -> int:
        return self.element.bytes_for(TWIN_CHANNELS) if self.has_twins else BOX_BYTES

    @property
    def boxes(self) -> int:
        """The TMA boxes side by side in it. A chunk of 64 bytes takes one, half of it zeros."""
        return cute.ceil_div(self.element.bytes_for(self.channels), self.box_bytes)

    def box_start(self, box: int, kv_head: Int32) -> tuple[Int32, int]:
        """Return the cache's head that a box is in, and the box's first byte within that."""
        if self.has_twins:
            return 2 * kv_head + box, 0
        return kv_head, self.element.bytes_for(self.first) + box * BOX_BYTES

    def raw_bytes(self, keys: int) -> int:
        """Return the shared memory that it takes for so many keys, before it is converted."""
        return self.boxes * keys * self.box_bytes


@dataclass(frozen=True)
class TokenScales:
    """How to load one part's scales, of which each token has one for each group."""

    part_name: str
    groups: int = 1
    vector_length: int = 1  # groups that one load brings
    is_by_head: bool = False  # whether all tokens are known to have the same

    @classmethod
    def of(cls, part_name: str, tensor: torch.Tensor | None) -> "TokenScales":
        if tensor is None:
            return cls(part_name)
        groups = tensor.shape[-1]
        if tensor.stride(-1) != 1:
            return cls(part_name, groups)
        return cls(part_name, groups, scales_a_load(tensor))


@dataclass(frozen=True)
class ChunkedRow:
    """A cache's row as the decode kernel sees it. Every count of channels includes the padding."""

    row: Row
    scales: tuple[TokenScales, ...]  # none; K's and then V's; or the latent's, which serve both
    hi_lo_parts: tuple[str, ...]  # of the key, that meet a high and a low term of Q. See factors.py
    has_twins: bool = False  # see sm100/decode/twins.py
    pools: tuple[PoolRow, ...] = ()  # what is stored, if the converters apply scales

    @classmethod
    def of(cls, call: AttentionCall, has_twins: bool = False) -> "ChunkedRow":
        row = call.row
        if row.has_blocks or call.extra is not None:
            return cls._of_pools(call.pools)
        if not call.is_mla and row.value.element.is_quantised:
            # A scale for a whole tensor or head is read as each token's own, through strides of 0,
            # so one compiled kernel serves them all.
            row = Row(keys=(_with_group(row.keys[0]),), value=_with_group(row.value))
        scaled = [part.name for part in row.parts if part.group]
        if has_twins:
            return cls(row, tuple(TokenScales(name, groups=2) for name in scaled), (), has_twins)
        scales = tuple(TokenScales.of(name, call.scales.get(name)) for name in scaled)
        return cls(row, scales, hi_lo_parts=call.hi_lo_parts)

    @classmethod
    def _of_pools(cls, calls: list[AttentionCall]) -> "ChunkedRow":
        """Any further scale of a whole head or pool is read as each token's own."""
        call = calls[0]
        has_scales = not call.is_mla or any(each.scales for each in calls)

        def widened(name: str, channels: int) -> Part:
            return Part(name, channels, ELEMENTS[call.dtype], channels if has_scales else None)

        keys = tuple(widened(name, q.shape[-1]) for name, q in call.q.items())
        row = Row(keys, value=widened(call.row.value.name, call.row.value_channels))
        scales = tuple(TokenScales(part.name, is_by_head=True) for part in row.parts if part.group)
        return cls(row, scales, hi_lo_parts=(), pools=tuple(map(PoolRow.of, calls)))

    # Chunks

    @cached_property
    def chunks(self) -> tuple[Chunk, ...]:
        """All the chunks, in the order in which they are loaded."""
        chunks = []
        for part in self.row.parts:
            is_key = part in self.row.keys
            is_value = part == self.row.value
            end = padded(part.channels, HEAD_DIMS if is_key else VALUE_DIMS)
            for first in range(0, end, CHUNK_CHANNELS):
                is_full = self.has_twins or (is_value and bool(self.pools))
                channels = CHUNK_CHANNELS if is_full else min(end - first, CHUNK_CHANNELS)
                chunks.append(Chunk(part, first, channels, is_key, is_value, self.has_twins))
        return tuple(chunks)

    @property
    def box_bytes(self) -> int:
        """Every box has this width."""
        return self.longest_raw_stages[0].box_bytes

    def raw_stages(self, pool: PoolRow | None) -> Sequence[Chunk | Slab]:
        """Return what the loader brings for one tile, a raw stage at a time."""
        return self.chunks if pool is None else pool.slabs

    @property
    def longest_raw_stages(self) -> Sequence[Chunk | Slab]:
        """Those of the pool that has the most."""
        return max(map(self.raw_stages, self.pools or [None]), key=len)

    @property
    def key_chunks(self) -> list[Chunk]:
        return [chunk for chunk in self.chunks if chunk.is_key]

    @property
    def value_chunks(self) -> list[Chunk]:
        """These all have the same element and the same width."""
        return [chunk for chunk in self.chunks if chunk.is_value]

    @property
    def key_and_value_chunks(self) -> list[Chunk]:
        return [chunk for chunk in self.chunks if chunk.is_key and chunk.is_value]

    @property
    def key_channels(self) -> int:
        return sum(chunk.channels for chunk in self.key_chunks)

    @property
    def value_channels(self) -> int:
        return sum(chunk.channels for chunk in self.value_chunks)

    def channels_of(self, part_name: str) -> int:
        return sum(chunk.channels for chunk in self.chunks if chunk.part.name == part_name)

    def start_of(self, part_name: str) -> int:
        """Return the channel of the whole key at which one of its parts starts."""
        names = [part.name for part in self.row.keys]
        return sum(self.channels_of(name) for name in names[: names.index(part_name)])

    # Groups

    @property
    def key_group_channels(self) -> int:
        """The channels that add into the same scores."""
        if self.has_twins:
            return TWIN_CHANNELS
        if not self.scales and not self.hi_lo_parts:
            return self.key_channels
        # MLA's rope is then one more group, and shorter than the others.
        first_part = self.row.keys[0]
        return self.channels_of(first_part.name) // first_part.groups

    @property
    def key_group_parts(self) -> list[str]:
        """The name of the part in which each of the key's groups starts."""
        starts = range(0, self.key_channels, self.key_group_channels)
        return [self.key_chunks[start // CHUNK_CHANNELS].part.name for start in starts]

    @property
    def key_segments(self) -> list[range]:
        """The key's channels, cut wherever a group or a chunk ends."""
        chunk_starts = range(0, self.key_channels, CHUNK_CHANNELS)
        group_starts = range(0, self.key_channels, self.key_group_channels)
        cuts = sorted({*chunk_starts, *group_starts, self.key_channels})
        return [range(start, stop) for start, stop in itertools.pairwise(cuts)]

    @property
    def value_groups(self) -> int:
        """Each of these needs its own copy of P, multiplied by its own scales."""
        return self.row.value.groups

    @property
    def value_group_channels(self) -> int:
        return self.value_channels // self.value_groups

    @property
    def groups_per_value_chunk(self) -> int:
        return max(self.value_chunks[0].channels // self.value_group_channels, 1)

    @property
    def has_fine_groups(self) -> bool:
        """Whether the scales and the copies of P leave room for only 16 query rows."""
        return self.groups_per_value_chunk > 1 or self.scale_count > _MAX_COARSE_SCALES

    # One key's scales, numbered in the order of `scales`

    @property
    def scale_count(self) -> int:
        return sum(scales.groups for scales in self.scales)

    @property
    def scale_words(self) -> int:
        """The words of block scales that follow those."""
        return max((pool.word_count for pool in self.pools), default=0)

    @property
    def key_scale_indices(self) -> range:
        """The number of each key group's scale. MLA's rope, the last group, never has one."""
        return range(self.scales[0].groups if self.scales else 0)

    @property
    def value_scale_indices(self) -> range:
        """The number of each value group's scale. It is empty if there are none."""
        count = self.scales[-1].groups if self.scales else 0
        return range(self.scale_count - count, self.scale_count)

    # A row of Q in shared memory: all the key's channels, and then any low terms

    @property
    def hi_lo_channels(self) -> range:
        """The key's channels that meet both a high and a low term of Q."""
        if not self.hi_lo_parts:
            return range(0)
        start = self.start_of(self.hi_lo_parts[0])
        return range(start, start + sum(self.channels_of(name) for name in self.hi_lo_parts))

    @property
    def query_channels(self) -> int:
        return TWIN_CHANNELS if self.has_twins else self.key_channels + len(self.hi_lo_channels)

    @property
    def low_term_offset(self) -> int:
        """The channels from a high term to its low term."""
        return self.key_channels - self.hi_lo_channels.start


def _with_group(part: Part) -> Part:
    return replace(part, group=part.group or part.channels)
