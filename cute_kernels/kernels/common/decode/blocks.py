"""Reads slabs (slabs.py), and widens their codes times their block scales. This is exact.

K is read along a key, in the channels' own order. V must be transposed, and `ldmatrix` moves no
less than 16 bits, which are four codes of e2m1. So lane 4j + t gets channels 4j to 4j + 3 of a
warp's 32, for keys 2t and 2t + 1 of each eight. Wider values are read in that order too, since two
pools add into one output. The epilogue undoes it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import product

import cutlass.cute as cute
from cutlass import Int32, Numeric, Uint16, if_generate, select_

from cute_kernels.formats import E2M1, SCALE_INTERLEAVE, UE8M0, WORD_SCALES, Part, log2
from cute_kernels.kernels.common.converter import SwizzledTile
from cute_kernels.kernels.common.decode.chunks import CHUNK_CHANNELS
from cute_kernels.kernels.common.decode.cta import DecodeCta
from cute_kernels.kernels.common.decode.slabs import HALF_CHANNELS, Half, PoolRow
from cute_kernels.pipelines import convert
from cute_kernels.pipelines.convert import permute
from cute_kernels.pipelines.memory import WORD_BYTES, load_shared, load_shared_transposed, vector
from cute_kernels.pipelines.roles import warp_in_group

WARP_CHANNELS = 32  # of a chunk of V
LANE_CHANNELS = 4
_MATRIX_KEYS = 8
_VECTOR_BYTES = 16

# Selectors of `prmt` that interleave two words' low halves, or their high ones.
_BYTES_IN_TURN = (0x5140, 0x7362)
_HALVES_IN_TURN = (0x5410, 0x7632)


def own_channel() -> Int32:
    """Return the first of the lane's channels of V, among its warp's."""
    return cute.arch.lane_idx() & -LANE_CHANNELS


def own_key() -> Int32:
    """Return the first of the lane's two keys in each eight."""
    return 2 * (cute.arch.lane_idx() & 3)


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
        factors = self._factors(dtype)
        share = len(pairs) // len(factors)
        return [convert.multiply(pair, factors[i // share], dtype) for i, pair in enumerate(pairs)]

    def _factors(self, dtype: type[Numeric]) -> list[Int32]:
        """Return each block's scale, in both halves of a word."""
        assert self.part.blocks is not None
        element = self.part.blocks.element
        by_word: dict[int, Sequence[Int32]] = {}  # so that each conversion serves two blocks
        factors = []
        for word, byte in self.scales:
            if element == UE8M0 or not isinstance(byte, int):
                factors.append(_factor_pair(self.part, word, word, byte, dtype))
                continue
            if id(word) not in by_word:
                pairs = convert.widen(vector([word]), element.dtype, dtype).to_elements()
                by_word[id(word)] = [each for pair in pairs for each in convert.spread(pair)]
            factors.append(by_word[id(word)][byte])
        return factors


def _factor_pair(
    part: Part, first: Int32, second: Int32, byte: int | Int32, dtype: type[Numeric]
) -> Int32:
    """Return the same byte of two words of scales as a pair of `dtype`."""
    assert part.blocks is not None
    if part.blocks.element == UE8M0:
        in_even_bytes = permute(first, second, byte * 0x0101 + 0x0400)
        return convert.widen_ue8m0(in_even_bytes)
    in_low_bytes = permute(first, second, byte * 0x11 + 0x40)
    return convert.widen_low_pair(in_low_bytes, part.blocks.element.dtype, dtype)


@dataclass(frozen=True)
class TileReader:
    cta: DecodeCta
    table: Int32  # the tile's stage of the scale ring. None if no pool has block scales
    has_read_keys: bool = False  # whether this warp has, and so has seen their slabs arrive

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
            in_chunk = warp_channel & (min(part.channels, CHUNK_CHANNELS) - 1)
            work(self._run(part, index, index * CHUNK_CHANNELS + in_chunk))
        if has_mixed_chunk:
            self._mixed_chunk(work, chunks - 1, warp_channel)

    def _run(self, part: Part, index: int | Int32, channel: Int32) -> "ValueRun":
        ring = self.cta.raw_values
        slab_channels = part.element.count_in(self.pool.slab_bytes)
        stage = self._value_stage(0)
        if slab_channels < CHUNK_CHANNELS:  # a chunk is two slabs
            is_second = (channel & slab_channels) != 0
            stage = Int32(select_(is_second, self._value_stage(1), stage))
            release = self._release_two
        elif min(slab_channels, part.channels) > CHUNK_CHANNELS:  # a slab is two chunks
            release = partial(if_generate, index & 1 == 1, ring.release)
        else:
            release = ring.release
        return ValueRun(self, part, index, channel, self.cta.raw_rows(stage), release)

    def _mixed_chunk(
        self, work: Callable[["ValueRun"], None], index: int, warp_channel: Int32
    ) -> None:
        """Two warps take the end of one part, and two the other part."""
        first_stage = self._value_stage(0)
        second_stage = self._value_stage(1)

        def take(half: Half, stage: Int32) -> None:
            channel = half.first + (warp_channel & (HALF_CHANNELS - 1))
            raw = self.cta.raw_rows(stage)
            work(ValueRun(self, half.part, index, channel, raw, self._release_two))

        first_half, second_half = self.pool.value_halves[-2:]
        if_generate(
            warp_channel < HALF_CHANNELS,
            partial(take, first_half, first_stage),
            partial(take, second_half, second_stage),
        )

    def _value_stage(self, ahead: int) -> Int32:
        ring = self.cta.raw_values
        is_known = self.has_read_keys and not self.pool.row.has_separate_value
        return ring.address_ahead(ahead) if is_known else ring.peek_ahead(ahead)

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

    def read(self, keys: range) -> list[Int32]:
        """Start reading a multiple of 32 keys: the lane's channels of one key, then of the next."""
        element = self.part.element
        lane = cute.arch.lane_idx()
        warp_byte = element.bytes_for(self.channel) & (self.raw.width - 1)
        words: list[Int32] = []
        if element == E2M1:
            # Of 16 keys, one matrix has the even and the next the odd. So a lane's two words have
            # keys 2t and 2t + 1 in their low halves, and the keys eight further on in their high.
            key = (lane & 0b10110) | (lane & 1) << 3 | (lane >> 3) & 1
            # The swizzle repeats within eight rows, so later keys are a plain offset away.
            address = self.raw.at(key, warp_byte)
            for first in keys[:: cute.arch.WARP_SIZE]:
                words += load_shared_transposed(address + first * self.raw.width, 2).to_elements()
            return words

        size = element.bytes_for(LANE_CHANNELS)
        byte = warp_byte + element.bytes_for(own_channel())
        addresses = [self.raw.at(own_key() + i, byte) for i in range(2)]
        for first, address in product(keys[::_MATRIX_KEYS], addresses):
            row = address + first * self.raw.width
            if size == WORD_BYTES:
                words.append(load_shared(row, Int32))
            else:
                words += load_shared(row, Int32, 2).to_elements()
        return words

    def widened(
        self, codes: Sequence[Int32], factors: Sequence[Int32], dtype: type[Numeric]
    ) -> tuple[list[Int32], list[Int32]]:
        """Return what `read` gave, times its `factors`, as fragments of two 16-row A operands."""
        by_matrix = list(self._by_channel(codes, dtype))
        if factors:
            pairs = zip(by_matrix, factors, strict=True)
            by_matrix = [
                [convert.multiply(pair, factor, dtype) for pair in channels]
                for channels, factor in pairs
            ]
        first = [pair for channels in by_matrix for pair in channels[:2]]
        second = [pair for channels in by_matrix for pair in channels[2:]]
        return first, second

    def _by_channel(
        self, codes: Sequence[Int32], dtype: type[Numeric]
    ) -> Iterator[Sequence[Int32]]:
        """For each eight keys, yield a word of the lane's two keys for each of its channels."""
        element = self.part.element
        if element.bits == 16:
            for i in range(0, len(codes), 4):
                words = product((i, i + 1), _HALVES_IN_TURN)
                yield [permute(codes[j], codes[j + 2], selector) for j, selector in words]
            return
        for first, second in zip(codes[::2], codes[1::2], strict=True):
            if element == E2M1:
                zipped = convert.zip_nibbles(first, second)
                even, odd = (convert.widen_e2m1(word, dtype) for word in zipped)
                yield [even[0], odd[0], even[1], odd[1]]
                yield [even[2], odd[2], even[3], odd[3]]
            else:
                in_turn = [permute(first, second, selector) for selector in _BYTES_IN_TURN]
                yield convert.widen(vector(in_turn), element.dtype, dtype).to_elements()

    def factors(self, keys: range, dtype: type[Numeric]) -> list[Int32]:
        """Return the scales of the lane's two keys in each eight, if the part has any."""
        if self.part.blocks is None:
            return []
        lane_channel = self.channel + own_channel()
        if self.reader.pool.scale_words_of(self.part).is_interleaved:
            return self._interleaved_factors(keys, lane_channel, dtype)
        row, byte = self.reader.scale_of(self.part, lane_channel)
        address = self.reader.table + row + own_key() * WORD_BYTES
        loads = [load_shared(address + key * WORD_BYTES, Int32, 2) for key in keys[::_MATRIX_KEYS]]
        return [_factor_pair(self.part, words[0], words[1], byte, dtype) for words in loads]

    def _interleaved_factors(
        self, keys: range, lane_channel: Int32, dtype: type[Numeric]
    ) -> list[Int32]:
        """Four keys' words have traded bytes, so two keys' scales are neighbours already."""
        assert self.part.blocks is not None
        row, byte = self.reader.scale_of(self.part, lane_channel)
        key = own_key()
        traded_key = (key & -SCALE_INTERLEAVE) | byte
        address = self.reader.table + row + traded_key * WORD_BYTES + (key & (SCALE_INTERLEAVE - 1))
        pairs = [
            load_shared(address + first * WORD_BYTES, Uint16) for first in keys[::_MATRIX_KEYS]
        ]
        stored = self.part.blocks.element.dtype
        return [convert.widen_low_pair(Int32(pair), stored, dtype) for pair in pairs]
