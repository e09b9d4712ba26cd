"""The two converters, which turn raw cache bytes in shared memory into A operands in TMEM.

They apply no scale, so they are exact. A cache that already has the product's type takes the same
path, without the widening. Both hand a raw stage back as soon as it is in their registers, so the
loader can refill it while they wait for room in TMEM.

A chunk goes in two halves, and each half is read while the one before it is widened.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import zip_longest

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Boolean, Constexpr, Int32, Vector, if_generate

from cute_kernels.kernels.common.converter import Converter
from cute_kernels.kernels.common.decode.chunks import Chunk
from cute_kernels.kernels.common.split_kv import Item
from cute_kernels.kernels.sm100.decode.config import TILE_KEYS
from cute_kernels.kernels.sm100.decode.cta import Cta
from cute_kernels.kernels.sm100.decode.query import rewrite_query
from cute_kernels.pipelines.loops import nonempty_range, plain_range
from cute_kernels.pipelines.memory import Registers, vector
from cute_kernels.pipelines.roles import thread_in_group, warp_in_group
from cute_kernels.pipelines.sm100 import mma, tmem

_WARP_CHANNELS = 32  # of a chunk of V: a warp can reach only its own 32 lanes of TMEM
_HALVES = 2
_RUN_CHANNELS = 16  # that one transposing read, and one store to TMEM, cover
_OPERAND_BITS = 16  # of a value of V in TMEM


@cute.jit
def convert_keys(cta: Constexpr[Cta], item: Constexpr[Item]) -> None:
    if cutlass.const_expr(cta.config.chunked.hi_lo_parts):
        rewrite_query(cta, item)
    for _ in cutlass.range(item.start, item.end, TILE_KEYS, unroll=1):
        _convert_key_tile(cta)


def _convert_key_tile(cta: Cta) -> None:
    """Thread t moves key t to TMEM lane t.

    A row that is no key passes as it is. It reaches only its own scores, which the softmax masks.
    """
    chunks = cta.config.chunked.key_chunks

    def read_half(chunk: Chunk, half: int) -> Vector:
        ring = cta.raw_ring(chunk)
        raw = ring.oldest if half else ring.peek().address
        channels = chunk.channels // _HALVES
        converter = _converter(chunk, cta.config.qk_dtype(chunk))
        return converter.read(cta.raw_rows(raw), thread_in_group(), channels, half * channels)

    ahead = read_half(chunks[0], 0)
    for chunk, following in zip_longest(chunks, chunks[1:]):
        dtype = cta.config.qk_dtype(chunk)
        second = read_half(chunk, 1)
        first = _widened(chunk, ahead, dtype)
        cta.raw_ring(chunk).release()
        with cta.keys.acquire() as stage:
            tmem.store(stage.address, first, wait=False)
            if following is not None:
                ahead = read_half(following, 0)
            tmem.store(stage.address + first.numel(), _widened(chunk, second, dtype))


def convert_values(cta: Cta, item: Item) -> None:
    for tile_start in plain_range(item.start, item.end, TILE_KEYS):
        _convert_value_tile(cta, item, tile_start)


def _convert_value_tile(cta: Cta, item: Item, tile_start: Int32) -> None:
    """Channel c of all the tile's keys goes to TMEM lane c. A half is 64 of the keys."""
    config = cta.config
    chunks = config.chunked.value_chunks
    read_half = partial(_read_value_half, cta, item, tile_start, chunks[0])
    # A word that was read fills one column, or two if it has been widened.
    store = partial(tmem.store_fragments, columns=_OPERAND_BITS // chunks[0].element.bits)

    def widened(words: Sequence[Int32]) -> list[Vector]:
        middle = len(words) // 2
        runs = (vector(words[:middle]), vector(words[middle:]))
        return [_widened(chunks[0], run, config.pv_dtype) for run in runs]

    ahead = Registers.holding(*read_half(0))
    # The chunks are all alike, so one body serves. Unrolled, their addresses would be hoisted into
    # more registers than there are.
    for index in nonempty_range(0, len(chunks)):
        second = read_half(1)
        first = widened(ahead.get())
        cta.raw_values.release()
        with ExitStack() as held:
            column = held.enter_context(cta.values.acquire()).address
            store(column, first, wait=config.value_pieces == _HALVES)
            if config.value_pieces == _HALVES:
                held.close()
            if_generate(index + 1 < len(chunks), lambda: ahead.set(*read_half(0)))
            last = widened(second)
            if config.value_pieces == _HALVES:
                column = held.enter_context(cta.values.acquire()).address
            else:
                column += config.value_ring.stride // _HALVES
            store(column, last)


def _read_value_half(
    cta: Cta, item: Item, tile_start: Int32, chunk: Chunk, half: int
) -> list[Int32]:
    """Read the warp's two runs of 16 channels, one after the other. `ldmatrix` transposes them."""
    raw = cta.raw_values.oldest if half else cta.raw_values.peek().address
    keys = TILE_KEYS // _HALVES
    rows = cta.raw_rows(raw + half * keys * cta.config.chunked.box_bytes)
    warp_channel = warp_in_group() * _WARP_CHANNELS

    def is_wanted(key: Int32) -> Boolean:
        # The product always has 128 channels, so a narrower chunk is padded with zeros.
        is_in_chunk = warp_channel < chunk.channels
        if cta.config.load_method.zeroes_non_keys:
            return is_in_chunk
        # A box at either end of the sequence also brings rows that are not its keys.
        return is_in_chunk & item.sequence.holds(tile_start + half * keys + key)

    converter = _converter(chunk, cta.config.pv_dtype)
    words = []
    for offset in range(0, _WARP_CHANNELS, _RUN_CHANNELS):
        run = converter.read_transposed(rows, keys, warp_channel + offset, is_wanted, cta.zeros)
        words += run.to_elements()
    return words


def _converter(chunk: Chunk, dtype: torch.dtype) -> Converter:
    return Converter(chunk.element, mma.input_type(dtype))


def _widened(chunk: Chunk, words: Vector, dtype: torch.dtype) -> Vector:
    """Return the words in the product's type. e4m3 keys meet an e4m3 Q as they are."""
    return words if chunk.element.dtype is dtype else _converter(chunk, dtype).widen(words)
