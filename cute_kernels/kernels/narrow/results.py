"""The narrow kernel's epilogue: the output accumulator goes to the caller's tensor, or to a partial result."""

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, select_

from cute_kernels.kernels.narrow.cta import Cta
from cute_kernels.kernels.narrow.format import CHUNK_CHANNELS
from pipelines import tmem
from pipelines.memory import GlobalTensor
from pipelines.roles import thread_in_group, warp_in_group

_ROWS_AT_ONCE = 8


def output_column(cta: Cta, chunk: int | Int32) -> Int32:
    """A product gives every channel against every copy of P. A warp's 32 channels want their own group's."""
    config, format = cta.config, cta.config.format
    copy = (warp_in_group() * format.copies * 32 // format.values[0].channels) % format.copies
    return cta.output + chunk * config.width + copy * config.rows


@cute.jit
def store_rows(
    cta: cutlass.Constexpr, item: cutlass.Constexpr, factor: Float32, lse: Float32, scales: cutlass.Constexpr
) -> None:
    """Lane r of every warp brings row r's factor and LSE. Thread t has channel t of each chunk, and its `scales`."""
    thread, chunks = thread_in_group(), cta.config.format.values
    exists, values, own_lse = cta.p.schedule.destination(item, thread & (cta.config.rows - 1), cta.p.out, cta.p.lse)
    address = Int64(select_(exists, values.address, Int64(0)))
    if exists & (thread < cta.config.rows):
        own_lse.store((0,), lse)
    cta.weights.drain()
    tmem.fence_after_sync()
    for first in cutlass.range(0, cta.config.rows, _ROWS_AT_ONCE, unroll=1):
        rows = [[cute.arch.shuffle_sync(x, first + i) for x in (address, factor)] for i in range(_ROWS_AT_ONCE)]
        parts = tmem.load([output_column(cta, i) + first for i in range(len(chunks))], _ROWS_AT_ONCE)
        for i, (start, scale) in enumerate(rows):
            row = GlobalTensor(values.dtype, start, values.strides).moved(thread * 2)
            wanted = (start != 0) & (thread < chunks[0].channels)
            for chunk, part in enumerate(parts):
                # An item without keys never wrote its accumulator, so a product with zero would not do.
                value = Float32(select_(scale == 0, 0.0, part[i] * (scale * scales[chunk])))
                row.store_bits_if(wanted, (chunk * CHUNK_CHANNELS,), value.to(values.dtype))
    tmem.fence_before_sync()
