"""Stores the output where V came through common/decode/blocks.py, in that file's order.

Read back as fragments, it gives a lane four neighbouring channels of two query rows in each eight.
So no value passes between lanes, as they must in column_results.py.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64, select_

from cute_kernels.kernels.common.decode import blocks
from cute_kernels.kernels.common.decode.chunks import CHUNK_CHANNELS
from cute_kernels.kernels.common.merge import Destination
from cute_kernels.pipelines import floats
from cute_kernels.pipelines.convert import pack
from cute_kernels.pipelines.memory import GlobalTensor, vector
from cute_kernels.pipelines.roles import warp_in_group
from cute_kernels.pipelines.sm100 import tmem

_BLOCK_ROWS = 8  # of which a lane has two
_BLOCK_WORDS = 4  # in each half of what `load_fragments` gives


def store(
    columns: Sequence[Int32],
    rows: int,
    exists: Boolean,
    out: Destination,
    factor: Float32,
    channels: int,
    wait: Callable[[], None],
) -> None:
    """The arguments are those of `column_results.store`, and `factor` includes any scale."""
    first_channel = warp_in_group() * blocks.WARP_CHANNELS + blocks.own_channel()
    # An address of zero says that there is no such row, which saves shuffling a flag.
    address = vector([Int64(select_(exists, out.address, Int64(0)))]).bitcast(Int32).to_elements()
    # The output's columns are query rows, and a lane has those that it has of V's, which are keys.
    own_rows = [
        first + blocks.own_key() + i for first in range(0, rows, _BLOCK_ROWS) for i in (0, 1)
    ]
    factors = [cute.arch.shuffle_sync(factor, row) for row in own_rows]
    addresses = [
        vector([cute.arch.shuffle_sync(half, row) for half in address]).bitcast(Int64)[0]
        for row in own_rows
    ]
    wait()

    def store_as(typed: GlobalTensor) -> None:
        item_bytes = typed.dtype.width // 8
        targets = [
            replace(typed, address=each).moved(first_channel * item_bytes) for each in addresses
        ]
        for chunk, column in enumerate(columns):
            halves = [half.to_elements() for half in tmem.load_fragments(column, rows)]
            for row, target in enumerate(targets):
                block, in_pair = divmod(row, 2)
                word = block * _BLOCK_WORDS + in_pair
                sums = [half[word + i] for half in halves for i in (0, 2)]
                wanted = addresses[row] != 0
                if channels < CHUNK_CHANNELS:
                    wanted &= first_channel < channels
                _store_channels(target, wanted, chunk * CHUNK_CHANNELS, sums, factors[row])

    # A partial result may have another type than the caller's tensor.
    out.write(store_as)


def _store_channels(
    row: GlobalTensor, wanted: Boolean, channel: int, sums: Sequence[Float32], factor: Float32
) -> None:
    values = floats.multiply(sums, factor)
    is_fp32 = row.dtype is Float32
    packed = vector(values).bitcast(Int32) if is_fp32 else pack(values, row.dtype, saturate=False)
    # An item without keys never wrote its accumulator, whose NaN a factor of zero would keep.
    words = [Int32(select_(factor == 0, 0, word)) for word in packed.to_elements()]
    for i in range(0, len(words), 2):
        row.store_bits_if(wanted, (channel + i,), vector(words[i : i + 2]))
