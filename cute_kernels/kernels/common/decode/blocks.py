"""Reads slabs (slabs.py), and widens their codes times their block scales. This is exact.

K is read along a key, in the channels' own order. V must be transposed, and `ldmatrix` moves no
less than 16 bits, which are four codes of e2m1. So lane 4j + t gets channels 4j to 4j + 3 of a
warp's 32, for keys 2t and 2t + 1 of each eight. Wider values are read in that order too, since two
pools add into one output. The epilogue undoes it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import cutlass.cute as cute
from cutlass import Int32, Numeric, if_generate, select_

from cute_kernels.formats import E2M1, UE8M0, Part, log2
from cute_kernels.kernels.common.converter import SwizzledTile
from cute_kernels.kernels.common.decode.cta import DecodeCta
from cute_kernels.kernels.common.decode.slabs import HALF_CHANNELS, WORD_SCALES, Half, PoolRow
from cute_kernels.pipelines import convert, fragments
from cute_kernels.pipelines.fragments import permute
from cute_kernels.pipelines.memory import WORD_BYTES, load_shared, vector
from cute_kernels.pipelines.roles import warp_in_group

WARP_CHANNELS = 32  # of a chunk of V
LANE_CHANNELS = 4
NEIGHBOUR_ROWS = 8  # of the MMA's A, between channels 2i and 2i + 1
_MATRIX_KEYS = 8
_VECTOR_BYTES = 16
_CHUNK_CHANNELS = 2 * HALF_CHANNELS

# Selectors of `prmt` that interleave two words' low halves, or their high ones.
_BYTES_IN_TURN = (0x5140, 0x7362)
_HALVES_IN_TURN = (0x5410, 0x7632)


def channel_of_row(row: Int32) -> Int32:
    """Return the channel of a chunk that `ValueRun.widened` puts in a row of the MMA's A."""
    return (row & -WARP_CHANNELS) | (row & 7) * LANE_CHANNELS | (row >> 3) & 3


@dataclass(frozen=True)
class KeyCodes:
    """Some channels of one key, whose loads may still be in flight."""

    part: Part
    words: Sequence[Int32]
    scales: Sequence[tuple[Int32, int | Int32]]  # of each block: a word, and which of its bytes

    def widened(self, dtype: type[Numeric]) -> list[Int32]:
        element = self.part.element
        if element == E2M1:
            pairs = [pair for word in self.words for pair in convert.widen_e2m1(word, dtype)]
        else:
            pairs = list(convert.widen(vector(self.words), element.dtype, dtype).to_elements())
        if not self.scales:
            return pairs
        factors = [factor_pair(self.part, word, word, byte, dtype) for word, byte in self.scales]
        share = len(pairs) // len(factors)
        return [convert.multiply(pair, factors[i // share], dtype) for i, pair in enumerate(pairs)]


def factor_pair(
    part: Part, first: Int32, second: Int32, byte: int | Int32, dtype: type[Numeric]
) -> Int32:
    """Return the same byte of two words of scales as a pair of `dtype`."""
    assert part.blocks is not None
    if part.blocks.element == UE8M0:
        return convert.widen_ue8m0(permute(first, second, byte * 0x0101 + 0x0400))
    both = permute(first, second, byte * 0x11 + 0x40)
    return convert.widen(vector([both]), part.blocks.element.dtype, dtype)[0]


@dataclass(frozen=True)
class TileReader:
    cta: DecodeCta
    table: Int32 | None  # the tile's stage of the scale ring, if the row has block scales

    @property
    def pool(self) -> PoolRow:
        assert self.cta.pool_row is not None
        return self.cta.pool_row

    def scale_of(self, part: Part, channel: int | Int32) -> tuple[int | Int32, int | Int32]:
        """Return where a channel's scales are: their row of the stage, and their byte in a word."""
        assert part.blocks is not None
        block = channel >> log2(part.blocks.channels)
        byte = part.blocks.byte_of(block, part.channels // part.blocks.channels)
        word = self.pool.first_word_of(part) + (byte >> log2(WORD_SCALES))
        return self.cta.config.scale_word_offset(word), byte & (WORD_SCALES - 1)

    def read_key(
        self,
        half: Half,
        stage: Int32,
        key: Int32,
        first: int | Int32 = 0,
        channels: int = HALF_CHANNELS,
    ) -> KeyCodes:
        """Start reading some of a half's channels from its slab's stage, and their scales."""
        part = half.part
        raw = self.cta.raw_rows(stage)
        half_byte = part.element.bytes_for(half.first) - half.slab.first_byte
        byte = half_byte + part.element.bytes_for(first)
        size = part.element.bytes_for(channels)
        if size < _VECTOR_BYTES:
            words = load_shared(raw.at(key, byte), Int32, size // WORD_BYTES)
        else:
            words = raw.load(key, size, byte)
        if part.blocks is None:
            return KeyCodes(part, words.to_elements(), scales=[])

        def load_word(row: int | Int32) -> Int32:
            return load_shared(self.table + row + key * WORD_BYTES, Int32)

        load_once = cache(load_word) if isinstance(first, int) else load_word
        starts = range(0, channels, part.blocks.channels)
        places = [self.scale_of(part, half.first + first + start) for start in starts]
        scales = [(load_once(row), byte) for row, byte in places]
        return KeyCodes(part, words.to_elements(), scales)

    def for_each_value_chunk(self, work: Callable[["ValueRun"], None], loop: Callable) -> None:
        """Run `work` on this warp's 32 channels of each chunk of V, once their slabs are here.

        `loop` gives the chunks' numbers. It is `range`, or a loop at run time.
        """
        halves = self.pool.value_halves
        part = halves[0].part
        has_mixed_chunk = halves[-1].part != part
        chunks = cute.ceil_div(len(halves), 2)
        warp_channel = warp_in_group() * WARP_CHANNELS
        for index in loop(0, chunks - has_mixed_chunk):
            # The warps that lie past a narrow head read it again, and their output is not stored.
            in_chunk = warp_channel & (min(part.channels, _CHUNK_CHANNELS) - 1)
            work(self._run(part, index, index * _CHUNK_CHANNELS + in_chunk))
        if has_mixed_chunk:
            self._mixed_chunk(work, chunks - 1, warp_channel)

    def _run(self, part: Part, index: int | Int32, channel: Int32) -> "ValueRun":
        ring = self.cta.raw_values
        slab_channels = part.element.count_in(self.pool.slab_bytes)
        stage = ring.peek().address
        if slab_channels < _CHUNK_CHANNELS:
            is_second = (channel & slab_channels) != 0
            stage = Int32(select_(is_second, ring.peek_ahead(1), stage))
            release = self._release_two
        elif min(slab_channels, part.channels) > _CHUNK_CHANNELS:
            release = partial(if_generate, index & 1 == 1, ring.release)
        else:
            release = ring.release
        return ValueRun(self, part, index, channel, self.cta.raw_rows(stage), release)

    def _mixed_chunk(
        self, work: Callable[["ValueRun"], None], index: int, warp_channel: Int32
    ) -> None:
        """Two warps take the end of one part, and two the other part."""
        ring = self.cta.raw_values
        stages = (ring.peek().address, ring.peek_ahead(1))

        def take(half: Half, stage: Int32) -> None:
            channel = half.first + (warp_channel & (HALF_CHANNELS - 1))
            raw = self.cta.raw_rows(stage)
            work(ValueRun(self, half.part, index, channel, raw, self._release_two))

        first, second = map(partial, (take, take), self.pool.value_halves[-2:], stages)
        if_generate(warp_channel < HALF_CHANNELS, first, second)

    def _release_two(self) -> None:
        self.cta.raw_values.release()
        self.cta.raw_values.release(fence=False)


@dataclass(frozen=True)
class ValueRun:
    """A warp's 32 channels of one chunk of V."""

    reader: TileReader
    part: Part
    chunk_index: int | Int32
    channel: Int32  # the first, within the part
    raw: SwizzledTile
    release: Callable[[], None]  # hands back the slabs that no later chunk needs

    def read(self, keys: range) -> list[Sequence[Int32]]:
        """Start reading a multiple of 32 keys. Each eight give the lane one, two or four words."""
        element = self.part.element
        lane = cute.arch.lane_idx()
        warp_byte = element.bytes_for(self.channel) & (self.raw.width - 1)
        if element == E2M1:
            # The swizzle repeats within eight rows, so later keys are a plain offset away.
            address = self.raw.at(lane, warp_byte)
            loads = [
                fragments.load(address + first * self.raw.width, transposed=True)
                for first in keys[:: cute.arch.WARP_SIZE]
            ]
            return [[word] for words in loads for word in words]

        size = element.bytes_for(LANE_CHANNELS)
        byte = warp_byte + fragments.own_row() * size
        addresses = [self.raw.at(fragments.own_column() + i, byte) for i in range(2)]

        def load(address: Int32) -> Sequence[Int32]:
            if size == WORD_BYTES:
                return [load_shared(address, Int32)]
            return load_shared(address, Int32, size // WORD_BYTES).to_elements()

        return [
            [word for address in addresses for word in load(address + first * self.raw.width)]
            for first in keys[::_MATRIX_KEYS]
        ]

    def widened(
        self, keys: range, codes: Sequence[Sequence[Int32]], dtype: type[Numeric]
    ) -> tuple[list[Int32], list[Int32]]:
        """Return what `read` gave as the fragments of two A operands of 16 rows."""
        by_matrix = [self._by_channel(words, dtype) for words in codes]
        if self.part.blocks is not None:
            pairs = zip(by_matrix, self._factors(keys, dtype), strict=True)
            by_matrix = [
                [convert.multiply(pair, factor, dtype) for pair in channels]
                for channels, factor in pairs
            ]
        first = [pair for channels in by_matrix for pair in channels[:2]]
        second = [pair for channels in by_matrix for pair in channels[2:]]
        return first, second

    def _by_channel(self, words: Sequence[Int32], dtype: type[Numeric]) -> Sequence[Int32]:
        """Turn four channels of two keys into a word for each channel."""
        element = self.part.element
        if element == E2M1:
            return convert.widen_e2m1_across(words[0], dtype)
        if element.bits == 8:
            in_turn = [permute(words[0], words[1], each) for each in _BYTES_IN_TURN]
            return convert.widen(vector(in_turn), element.dtype, dtype).to_elements()
        return [permute(words[i], words[2 + i], each) for i in range(2) for each in _HALVES_IN_TURN]

    def _factors(self, keys: range, dtype: type[Numeric]) -> list[Int32]:
        """Return the scales of the lane's two keys in each eight."""
        lane_channel = self.channel + fragments.own_row() * LANE_CHANNELS
        row, byte = self.reader.scale_of(self.part, lane_channel)
        address = self.reader.table + row + fragments.own_column() * WORD_BYTES
        loads = [load_shared(address + key * WORD_BYTES, Int32, 2) for key in keys[::_MATRIX_KEYS]]
        return [factor_pair(self.part, words[0], words[1], byte, dtype) for words in loads]
