"""Turns raw cache rows in shared memory into a warp's A operands. It applies no scale, so is exact.

A *step* is one MMA's 16 of depth. pipelines/fragments.py says which values each lane holds.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Float16, Int32, select_

from cute_kernels.kernels.common.decode.blocks import LANE_CHANNELS
from cute_kernels.kernels.common.decode.chunks import BOX_BYTES, Chunk, ChunkedRow
from cute_kernels.kernels.warp_mma.decode.config import TILE_KEYS
from cute_kernels.kernels.warp_mma.decode.cta import Cta
from cute_kernels.pipelines import fragments
from cute_kernels.pipelines.convert import permute, widen
from cute_kernels.pipelines.fragments import STEP_BYTES, M, Words
from cute_kernels.pipelines.memory import vector
from cute_kernels.pipelines.roles import warp_in_group

# `ldmatrix` transposes 16-bit items, so of 8-bit values it moves two channels together. A word then
# has two channels of one key and the same of the next. This `prmt` gives each half one channel.
_SORT_BY_CHANNEL = 0x3120


class ChannelPair(NamedTuple):
    """The two channels of the output that a lane has in each 16."""

    first: Int32
    stride: int  # from there to the second


def key_steps(cta: Cta, chunk: Chunk, stage: Int32) -> Iterator[Words]:
    """Yield this warp's 16 keys, 16 channels at a time.

    Widened channels come in another order. query.py stores Q in that order, which costs less than
    sorting K. A row that is no key reaches only its own scores, which the softmax masks.
    """
    for byte in range(0, chunk.element.bytes_for(chunk.channels), STEP_BYTES):
        words = fragments.load_a(cta.raw_rows(stage).at, M * warp_in_group(), byte)
        if chunk.element.is_quantised:
            yield from fragments.widened(words, chunk.element.dtype)
        else:
            yield words


def value_steps(
    cta: Cta, chunk: Chunk, stage: Int32, channel: Int32, is_key: Callable[[Int32], Boolean]
) -> Iterator[Words]:
    """Yield 16 channels from `channel` on, transposed, 16 keys at a time.

    A row that is no key reads as zeros.
    """
    # Each lane gives `ldmatrix` the address of 16 bytes of one key.
    lane = cute.arch.lane_idx()
    if chunk.element.is_quantised:
        # Those are all 16 channels, so one load covers 32 keys, or two steps.
        keys_per_load = 2 * M
        key = lane
        byte = channel
    else:
        # Bit 3 of the lane picks the second 8 channels, and bit 4 the second 8 keys.
        keys_per_load = M
        key = (lane & 7) | (lane >> 4 << 3)
        byte = chunk.element.bytes_for(channel + (lane & 8))

    for first_key in range(0, TILE_KEYS, keys_per_load):
        # The swizzle repeats every 8 keys, so later loads only add a constant.
        row = cta.raw_rows(stage).at(key, byte) + first_key * BOX_BYTES
        address = Int32(select_(is_key(first_key + key), row, cta.zeros))
        words = fragments.load(address, transposed=True)
        if chunk.element.is_quantised:
            by_channel = [permute(word, 0, _SORT_BY_CHANNEL) for word in words]
            widened = widen(vector(by_channel), chunk.element.dtype, Float16).to_elements()
            yield widened[:4]
            yield widened[4:]
        else:
            yield words


def channels_of_lane(chunked: ChunkedRow, lane: Int32) -> ChannelPair:
    """Return which of the 16 channels from `value_steps` end up in a lane's output."""
    mma_row = lane >> 2  # the lane has this row of the result, and the one 8 further on
    if chunked.pools:  # they come from common/decode/blocks.py instead
        return ChannelPair(LANE_CHANNELS * mma_row, stride=1)
    if chunked.value_chunks[0].element.is_quantised:
        return ChannelPair(2 * mma_row, stride=1)  # bytes were transposed in pairs
    return ChannelPair(mma_row, stride=8)
