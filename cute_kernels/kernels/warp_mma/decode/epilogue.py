"""The epilogue, which the math warps run after an item's last tile.

The output goes from registers to the caller's tensor, or to a partial result if keys were split.
"""

from collections.abc import Sequence
from functools import partial

from cutlass import Boolean, Float32, Int32, select_

from cute_kernels.kernels.common.softmax import normaliser_and_lse, sink_logit
from cute_kernels.kernels.common.split_kv import Item
from cute_kernels.kernels.warp_mma.decode.cta import Cta
from cute_kernels.kernels.warp_mma.decode.dequant import ChannelPair, channels_of_lane
from cute_kernels.kernels.warp_mma.decode.mma import OutputAccumulator, OutputBlock
from cute_kernels.pipelines.loops import lane_after
from cute_kernels.pipelines.memory import GlobalTensor, vector
from cute_kernels.pipelines.roles import thread_in_group

_LSE_THREADS = 4  # the first four lanes have every query row between them


def store_rows(
    cta: Cta,
    item: Item,
    output: OutputAccumulator,
    row_max: Sequence[Float32],
    row_sum: Sequence[Float32],
) -> None:
    """Normalise this thread's two channels in every 16 and store them, with the rows' LSEs."""
    params = cta.params
    out_factor = params.out_factor.load()
    # `lane_after` keeps these addresses from being hoisted, to hold registers in the main loop.
    lane = lane_after(item.tokens)
    in_block = channels_of_lane(cta.config.chunked, lane)
    channels = ChannelPair(in_block.first + output.warp_channel, in_block.stride)
    for block in output.blocks:
        _scale_by_channel(cta, block, channels)

    def store_row(i: int, exists: Boolean, row_factor: Float32, out: GlobalTensor) -> None:
        for block in output.blocks:
            # A row that sees no key may still have met a NaN in V, which only a select stops.
            values = [
                Float32(select_(row_factor == 0, 0.0, sums[i] * (row_factor * out_factor)))
                for sums in block.get()
            ]
            _store_pair(out, block, channels, exists, values)

    rows = cta.rows_of(lane)
    sinks = _load_sinks(cta, item, rows)
    for i, row in enumerate(rows):
        row_factor, lse = normaliser_and_lse(row_max[i], row_sum[i], sinks[i])
        exists, out_row, lse_slot = params.schedule.destination(item, row, params.out, params.lse)
        lse_slot.store_bits_if(exists & (thread_in_group() < _LSE_THREADS), (0,), lse)
        # A partial result may have another type than the caller's tensor, which `write` picks.
        out_row.from_channel(channels.first).write(partial(store_row, i, exists, row_factor))


def _scale_by_channel(cta: Cta, block: OutputBlock, channels: ChannelPair) -> None:
    scales = cta.params.channel_scales.get(block.chunk.part.name)
    if scales is None:
        return
    first = block.chunk.first + block.offset + channels.first
    upper_scale = scales.load((first,))
    lower_scale = scales.load((first + channels.stride,))
    upper, lower = block.get()
    block.set(([x * upper_scale for x in upper], [x * lower_scale for x in lower]))


def _load_sinks(cta: Cta, item: Item, rows: Sequence[Int32]) -> list[Float32]:
    """If the request's keys are split, only the item with the first of them counts the sinks."""
    located = [cta.params.schedule.row(item, row) for row in rows]
    return [
        sink_logit(cta.params.sinks, head, exists & (item.is_first_split != 0))
        for (_, _, head), exists in located
    ]


def _store_pair(
    out: GlobalTensor,
    block: OutputBlock,
    channels: ChannelPair,
    row_exists: Boolean,
    values: Sequence[Float32],
) -> None:
    """Store a block's two values of one row. `out` starts at the thread's first channel."""
    offset = block.chunk.first + block.offset
    wanted = row_exists
    if block.chunk.is_padded:
        # A part's width is a multiple of 16, so both channels are inside it or neither is.
        wanted &= offset + channels.first < block.chunk.part.channels
    if channels.stride == 1:
        out.store_bits_if(wanted, (offset,), vector(values).to(out.dtype))
    else:
        out.store_bits_if(wanted, (offset,), values[0].to(out.dtype))
        out.store_bits_if(wanted, (offset + channels.stride,), values[1].to(out.dtype))
