"""The narrow kernel's epilogue: the output accumulator goes to the caller's tensor, or to a partial result."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64, select_

from cute_kernels.kernels.narrow.config import NarrowConfig
from cute_kernels.kernels.narrow.format import CHUNK_CHANNELS
from pipelines import tmem
from pipelines.memory import GlobalTensor, TensorArgument
from pipelines.roles import thread_in_group, warp_in_group

_ROWS_AT_ONCE = 8


def output_column(config: NarrowConfig, output: Int32, chunk: int | Int32) -> Int32:
    """A product gives every channel against every copy of P. A warp's 32 channels want their own group's."""
    copy = (warp_in_group() * config.format.copies * 32 // config.format.values[0].channels) % config.format.copies
    return output + chunk * config.width + copy * config.rows


@dataclass(frozen=True)
class Results:
    out: TensorArgument  # [batch, token, head, channel]
    lse: TensorArgument

    @cute.jit
    def store(
        self,
        config: cutlass.Constexpr,
        schedule: cutlass.Constexpr,
        item: cutlass.Constexpr,
        output: Int32,
        scales: cutlass.Constexpr,
        index: cutlass.Constexpr,
        exists: Boolean,
        factor: Float32,
        lse: Float32,
    ) -> None:
        """Lane r of every warp brings row r's index in Q, whether it exists, its factor and its LSE.

        `scales` are for this thread's channel of each chunk.
        """
        row = (config, output, scales, exists, factor, lse)
        if item.is_whole:
            _store_rows(self.out.part(index), self.lse.part(index), *row)
        else:
            part = schedule.part(item, cute.arch.lane_idx())
            _store_rows(schedule.splits.values.part(part), schedule.splits.lse.part(part), *row)


@cute.jit
def _store_rows(
    values: cutlass.Constexpr,
    own_lse: cutlass.Constexpr,
    config: cutlass.Constexpr,
    output: Int32,
    scales: cutlass.Constexpr,
    exists: Boolean,
    factor: Float32,
    lse: Float32,
) -> None:
    """Thread t holds channel t of each chunk."""
    thread, chunks = thread_in_group(), config.format.values
    if exists & (thread < config.rows):
        own_lse.store((), lse)
    address = Int64(select_(exists, values.address, Int64(0)))
    for first in cutlass.range(0, config.rows, _ROWS_AT_ONCE, unroll=1):
        rows = [[cute.arch.shuffle_sync(x, first + i) for x in (address, factor)] for i in range(_ROWS_AT_ONCE)]
        parts = tmem.load([output_column(config, output, i) + first for i in range(len(chunks))], _ROWS_AT_ONCE)
        for i, (start, scale) in enumerate(rows):
            row = GlobalTensor(values.dtype, start, (Int64(1),))
            for chunk, part in enumerate(parts):
                # An item without keys never wrote its accumulator, so a product with zero would not do.
                value = Float32(select_(scale == 0, 0.0, part[i] * (scale * scales[chunk]))).to(values.dtype)
                row.store_bits_if(
                    (start != 0) & (thread < chunks[0].channels), (chunk * CHUNK_CHANNELS + thread,), value
                )
