"""The narrow kernel's epilogue: the output accumulator goes to the caller's tensor, or to a split's partial result."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, select_

from pipelines import tmem
from pipelines.memory import TensorArgument
from pipelines.roles import thread_in_group

_ROWS_AT_ONCE = 8


@dataclass(frozen=True)
class Results:
    out: TensorArgument  # [batch, token, head, channel], written when there is one split
    partial: TensorArgument  # [split, batch, token, head, channel] in fp32, written otherwise
    lse: TensorArgument  # [split, batch, token, head]

    @cute.jit
    def store(
        self,
        config: cutlass.Constexpr,
        schedule: cutlass.Constexpr,
        item: cutlass.Constexpr,
        accumulator: Int32,
        inverse: Float32,
        lse: Float32,
    ) -> None:
        """Lane r of every warp brings row r's `inverse` and `lse`. Thread t holds channel t of each 128."""
        thread = thread_in_group()
        index, exists = schedule.row(item, thread)
        if (thread < config.rows) & exists:
            self.lse.store((item.split, *index), lse)

        if schedule.splits == 1:
            _store_rows(self.out, (), config, schedule, item, accumulator, inverse)
        elif item.first_tile < item.end_tile:  # the merge never reads the partial result of a split without keys
            _store_rows(self.partial, (item.split,), config, schedule, item, accumulator, inverse)


@cute.jit
def _store_rows(
    tensor: cutlass.Constexpr,
    prefix: cutlass.Constexpr,
    config: cutlass.Constexpr,
    schedule: cutlass.Constexpr,
    item: cutlass.Constexpr,
    accumulator: Int32,
    inverse: Float32,
) -> None:
    for first in cutlass.range(0, config.rows, _ROWS_AT_ONCE, unroll=1):
        groups = tmem.load([accumulator + i * config.rows + first for i in range(len(config.values))], _ROWS_AT_ONCE)
        for row in cutlass.range_constexpr(_ROWS_AT_ONCE):
            factor = cute.arch.shuffle_sync(inverse, first + row)
            index, exists = schedule.row(item, first + row)
            if exists:
                for i, group in enumerate(groups):
                    # An item without keys never wrote its accumulator, so a product with zero would not do.
                    value = Float32(select_(factor == 0, 0.0, group[row] * factor))
                    tensor.store((*prefix, *index, i * 128 + thread_in_group()), value)
