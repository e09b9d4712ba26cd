"""The converters: raw cache bytes in shared memory → 16-bit A operands in TMEM. No scale is applied, so it is exact."""

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Vector, select_
from cutlass.cute.arch import lane_idx

from cute_kernels.kernels.narrow.config import BOX_BYTES, KEYS, Chunk
from cute_kernels.kernels.narrow.cta import Cta
from cute_kernels.kernels.narrow.schedule import Item
from pipelines import tmem
from pipelines.convert import widen
from pipelines.memory import load_shared, load_shared_transposed, swizzled, vector
from pipelines.roles import thread_in_group, warp_in_group


@cute.jit
def convert_keys(cta: cutlass.Constexpr, item: cutlass.Constexpr) -> None:
    """A row that is no key passes as it is. It reaches only its own scores, which the softmax replaces."""
    for _ in cutlass.range(item.start, item.end, KEYS, unroll=1):
        for chunk in cta.config.format.keys:
            with cta.raw(chunk).wait() as raw:
                words = _own_key(raw.address, chunk)
            words = widen(words, chunk.stored, cta.dtype)
            with cta.keys.acquire() as stage:
                tmem.store(stage.address, words)


@cute.jit
def convert_values(cta: cutlass.Constexpr, item: cutlass.Constexpr) -> None:
    for tile in cutlass.range(item.start, item.end, KEYS, unroll=1):
        for chunk in cta.config.format.values:
            with cta.raw_values.wait() as raw:
                halves = [_own_channels(cta, item, tile, raw.address, chunk, half) for half in range(2)]
            halves = [widen(words, chunk.stored, cta.dtype) for words in halves]
            with cta.values.acquire() as stage:
                # A word that was read holds four 8-bit keys of a channel or two 16-bit ones: two columns, or one.
                tmem.store_fragments(stage.address, halves, columns=2 // chunk.stored.itemsize)


def _address(raw: Int32, key: Int32, byte: int | Int32) -> Int32:
    return swizzled(raw + (byte >> 7) * (KEYS * BOX_BYTES), key, byte & (BOX_BYTES - 1), BOX_BYTES)


def _own_key(raw: Int32, chunk: Chunk) -> Vector:
    addresses = (_address(raw, thread_in_group(), i) for i in range(0, chunk.channels * chunk.stored.itemsize, 16))
    return vector([word for address in addresses for word in load_shared(address, Int32, 4).to_elements()])


def _own_channels(cta: Cta, item: Item, tile: Int32, raw: Int32, chunk: Chunk, half: int) -> Vector:
    """All the tile's keys for 16 of this warp's 32 channels. In place of a row that is no key, it reads zeros."""
    size, lane = chunk.stored.itemsize, lane_idx()
    channel = warp_in_group() * 32 + half * 16
    key, byte = (lane, channel) if size == 1 else ((lane & 7) | (lane >> 4 << 3), (channel + (lane & 8)) * 2)
    address, words = _address(raw, key, byte), []
    for first in range(0, KEYS, 32 // size):
        exists = item.sequence.holds(tile + first + key) & (warp_in_group() * 32 < chunk.channels)
        row = Int32(select_(exists, address + first * BOX_BYTES, cta.zeros))
        words += load_shared_transposed(row, size).to_elements()
    return vector(words)
