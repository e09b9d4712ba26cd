"""What a softmax thread does to its row of the output accumulator: rescale it, and in the end store it."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, select_

from cute_kernels.kernels.prefill.schedule import Item, Row
from cute_kernels.kernels.prefill.softmax import times
from pipelines import tmem
from pipelines.loops import nonempty_range
from pipelines.memory import TensorArgument, vector

_COLUMNS = 64  # in registers at a time
_STORE = 8  # channels in 16 bytes


def rescale(accumulator: Int32, channels: int, factor: Float32) -> None:
    for first in nonempty_range(0, channels, _COLUMNS):
        (values,) = tmem.load([accumulator + first], _COLUMNS)
        tmem.store(accumulator + first, times(values, factor))


@dataclass(frozen=True)
class Results:
    out: TensorArgument  # [batch, token, head, channel]
    lse: TensorArgument  # [batch, token, head]

    @cute.jit
    def store(
        self,
        item: cutlass.Constexpr,
        row: cutlass.Constexpr,
        accumulator: Int32,
        channels: cutlass.Constexpr,
        factor: Float32,
        lse: Float32,
    ) -> None:
        if row.exists & (item.first_channel == 0):
            self.lse.store(row.index, lse)
        for first in cutlass.range(0, channels, _COLUMNS, unroll=1):
            (values,) = tmem.load([accumulator + first], _COLUMNS)
            if row.exists:
                self._store_channels(item, row, first, values, factor)

    def _store_channels(self, item: Item, row: Row, first: Int32, values: cutlass.Vector, factor: Float32) -> None:
        words = times(values, factor).to(self.out.dtype).bitcast(Int32).to_elements()
        # An item without keys never wrote its accumulator, so a product with zero would not do.
        words = [Int32(select_(factor == 0, 0, word)) for word in words]
        for channel in range(0, _COLUMNS, _STORE):
            piece = vector(words[channel // 2 : (channel + _STORE) // 2]).bitcast(self.out.dtype)
            self.out.store((*row.index, item.first_channel + first + channel), piece)
