"""The narrow kernel's epilogue: the output accumulator goes to the caller's tensor, or to a split's partial result."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, select_

from pipelines import tmem
from pipelines.memory import GlobalTensor, TensorArgument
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

        # The merge never reads the partial result of a split without keys.
        if (schedule.splits == 1) | (item.first_tile < item.end_tile):
            for first in cutlass.range(0, config.rows, _ROWS_AT_ONCE, unroll=1):
                columns = [accumulator + i * config.rows + first for i in range(len(config.values))]
                groups = tmem.load(columns, _ROWS_AT_ONCE)
                for row in cutlass.range_constexpr(_ROWS_AT_ONCE):
                    factor = cute.arch.shuffle_sync(inverse, first + row)
                    # An item without keys never wrote its accumulator, so a product with zero would not do.
                    values = [Float32(select_(factor == 0, 0.0, group[row] * factor)) for group in groups]
                    index, exists = schedule.row(item, first + row)
                    if exists:
                        if schedule.splits == 1:
                            _store_row(self.out, index, values)
                        else:
                            _store_row(self.partial, (item.split, *index), values)


def _store_row(tensor: GlobalTensor, index: tuple[Int32, ...], values: list[Float32]) -> None:
    for group, value in enumerate(values):
        tensor.store((*index, group * 128 + thread_in_group()), value)
