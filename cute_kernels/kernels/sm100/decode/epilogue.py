"""The epilogue, which the softmax warps run after an item's last tile.

The output goes from TMEM to the caller's tensor, or to a partial result if the keys were split.
"""

from collections.abc import Sequence
from functools import partial

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32

from cute_kernels.kernels.common.decode.chunks import TWIN_CHANNELS
from cute_kernels.kernels.common.split_kv import Item
from cute_kernels.kernels.sm100 import column_results
from cute_kernels.kernels.sm100.decode import epilogue_blocks
from cute_kernels.kernels.sm100.decode.cta import Cta
from cute_kernels.kernels.sm100.decode.twins import TwinRows
from cute_kernels.pipelines.roles import thread_in_group, warp_in_group
from cute_kernels.pipelines.sm100 import tmem


def output_column(cta: Cta, chunk_index: int | Int32) -> Int32:
    """Return the first of the TMEM columns in which this warp's 32 channels have their output.

    A chunk with several groups was multiplied by every group's copy of P, and only one is right.
    """
    config = cta.config
    copies = config.chunked.groups_per_value_chunk
    chunk_channels = config.chunked.value_chunks[0].channels
    warp_channel = warp_in_group() * cute.arch.WARP_SIZE
    # The modulo keeps the warps that lie past a 64-channel chunk within the accumulator.
    copy = (warp_channel * copies // chunk_channels) % copies
    return cta.output + chunk_index * config.pv_columns + copy * config.rows


def await_output(cta: Cta) -> None:
    """Wait for the PV products so far, and order this thread's TMEM accesses after them."""
    cta.probs.drain()
    tmem.fence_after_sync()


@cute.jit
def store_rows(
    cta: Constexpr[Cta],
    item: Constexpr[Item],
    row_set: Constexpr[range],
    row_factor: Float32,
    lse: Float32,
    channel_factors: Constexpr[Sequence[Float32]],
    twins: Constexpr[TwinRows | None],
) -> None:
    """Normalise the output of some rows and store it, with its LSE.

    Lane r of every warp brings the factor and LSE of the set's row r. Thread t has channel t of
    each chunk, and brings a factor for each of those.
    """
    params = cta.params
    rows = len(row_set)
    chunks = cta.config.chunked.value_chunks
    thread = thread_in_group()
    lane_row = row_set.start + (thread & (rows - 1))
    exists, out_row, lse_slot = params.schedule.destination(item, lane_row, params.out, params.lse)
    stores_lse = exists & (thread < rows)

    channel = thread
    if cutlass.const_expr(twins is not None):
        exists &= twins.is_second(lane_row) == (thread >= TWIN_CHANNELS)
        channel = thread & (TWIN_CHANNELS - 1)

    columns = [output_column(cta, i) + row_set.start for i in range(len(chunks))]
    channels = chunks[0].part.channels  # without the padding
    wait = partial(await_output, cta)
    if cutlass.const_expr(bool(cta.config.chunked.pools)):
        # Such a cache has no scales by channel, so all the factors are the same.
        factor = row_factor * channel_factors[0]
        epilogue_blocks.store(columns, rows, exists, out_row, factor, channels, wait)
    else:
        column_results.store(
            columns, rows, exists, out_row, row_factor, channel_factors, channels, channel, wait
        )
    lse_slot.store_bits_if(stores_lse, (0,), lse)
    # The next item's first PV product overwrites the output, or else TMEM is freed.
    tmem.fence_before_sync()
