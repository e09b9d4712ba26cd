"""Stores a transposed output, which has a TMEM lane for each channel and a column for each row.

A thread thus holds one channel of many query rows, and a warp's store covers 32 neighbouring
channels of a row or two. What belongs to row r is worked out once, by lane r, and shuffled to the
rest.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64, if_generate, select_

from cute_kernels.kernels.common.merge import Destination
from cute_kernels.pipelines import floats
from cute_kernels.pipelines.convert import pack
from cute_kernels.pipelines.loops import plain_range
from cute_kernels.pipelines.memory import GlobalTensor, vector
from cute_kernels.pipelines.reduce import lanes_where
from cute_kernels.pipelines.roles import GROUP_THREADS, thread_in_group
from cute_kernels.pipelines.sm100 import tmem

_CHUNK_CHANNELS = GROUP_THREADS  # one for each thread
_ROWS_PER_PASS = 8
_PASS_MASK = (1 << _ROWS_PER_PASS) - 1
# Selectors of `prmt` for two words [row, next row] of neighbouring channels, the lane's own first.
_OF_FIRST_ROW = 0x5410
_OF_NEXT_ROW = 0x3276


class _TwoRows(NamedTuple):
    factors: list[Float32]
    addresses: list[Int64]  # of those that this lane stores: both in fp32, and one in 16 bits


def store(
    columns: Sequence[Int32],
    rows: int,
    exists: Boolean,
    out: Destination,
    factor: Float32,
    scales: Sequence[Float32],
    channels: int | None = None,
    channel: Int32 | None = None,
    wait: Callable[[], None] = lambda: None,
) -> None:
    """Store each value times its row's `factor` and its channel's scale. A warpgroup calls this.

    Each of `columns` is the first of a chunk of 128 channels. Lane r of every warp brings `exists`,
    `out` and `factor` for row r. Thread t brings the `scales` of channel t of each chunk.
    `channels` is how many the output has, if it ends before the last chunk does. `channel` is
    where the thread's value goes in a chunk, if that is not channel t. `wait` waits for the sums.
    """
    channel = thread_in_group() if channel is None else channel
    # An address of zero says that there is no such row, which saves shuffling a flag.
    address = vector([Int64(select_(exists, out.address, Int64(0)))]).bitcast(Int32)
    existing_rows = lanes_where(exists)
    total_channels = channels or len(columns) * _CHUNK_CHANNELS
    is_odd = (channel & 1) != 0
    wait()

    def look_up(typed: GlobalTensor, row: Int32) -> _TwoRows:
        def address_of(row: Int32) -> Int64:
            halves = [cute.arch.shuffle_sync(half, row) for half in address.to_elements()]
            return vector(halves).bitcast(Int64)[0]

        stored = (row, row + 1) if typed.dtype is Float32 else (row + (channel & 1),)
        factors = [cute.arch.shuffle_sync(factor, row + i) for i in range(2)]
        return _TwoRows(factors, addresses=[address_of(each) for each in stored])

    def store_row(
        typed: GlobalTensor, row_address: Int64, first: Int32, words: Sequence[Int32]
    ) -> None:
        """Write a word of each chunk, at its channel `first`."""
        item_bytes = typed.dtype.width // 8
        target = replace(typed, address=row_address).moved(first * item_bytes)
        step = _CHUNK_CHANNELS * item_bytes
        whole_chunks, rest = divmod(total_channels, _CHUNK_CHANNELS)
        if whole_chunks:
            target.store_spaced_if(row_address != 0, words[:whole_chunks], step)
        if rest:
            wanted = (row_address != 0) & (first < rest)
            target.moved(whole_chunks * step).store_spaced_if(wanted, [words[whole_chunks]], step)

    def store_two_rows(
        typed: GlobalTensor, two_rows: _TwoRows, sums: Sequence[Sequence[Float32]]
    ) -> None:
        factors, addresses = two_rows
        scaled = [
            floats.multiply(pair, floats.multiply(factors, scale))
            for pair, scale in zip(sums, scales, strict=True)
        ]
        if typed.dtype is Float32:
            for i in range(2):
                words = [pair[i].bitcast(Int32) for pair in scaled]
                store_row(typed, addresses[i], channel, _zeroed_if(factors[i] == 0, words))
            return
        # Neighbouring lanes trade, so that each has two channels of one of the rows.
        selector = Int32(select_(is_odd, _OF_NEXT_ROW, _OF_FIRST_ROW))
        packed = [pack(pair, typed.dtype, saturate=False)[0] for pair in scaled]
        words = [
            cute.arch.prmt(own, cute.arch.shuffle_sync_bfly(own, 1), selector) for own in packed
        ]
        own_factor = Float32(select_(is_odd, factors[1], factors[0]))
        store_row(typed, addresses[0], channel & -2, _zeroed_if(own_factor == 0, words))

    def store_pass(typed: GlobalTensor, first_row: Int32) -> None:
        # These shuffles come first, since nothing moves across the wait for TMEM.
        looked_up = {i: look_up(typed, first_row + i) for i in range(0, _ROWS_PER_PASS, 2)}
        by_chunk = tmem.load([column + first_row for column in columns], _ROWS_PER_PASS)
        for i, two_rows in looked_up.items():
            store_two_rows(typed, two_rows, [(sums[i], sums[i + 1]) for sums in by_chunk])

    def store_as(typed: GlobalTensor) -> None:
        for first_row in plain_range(0, rows, _ROWS_PER_PASS):
            has_rows = (existing_rows >> first_row) & _PASS_MASK != 0
            if_generate(has_rows, partial(store_pass, typed, first_row))

    # A partial result may have another type than the caller's tensor.
    out.write(store_as)


def _zeroed_if(has_no_keys: Boolean, words: Sequence[Int32]) -> list[Int32]:
    """An item without keys never wrote its accumulator, whose NaN a factor of zero would keep."""
    return [Int32(select_(has_no_keys, 0, Int32(word))) for word in words]
