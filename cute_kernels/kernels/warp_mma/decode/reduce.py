"""A query row's max and sum over keys, which are spread over eight lanes in each math warp.

Lanes 4g + t with the same t have the same rows, at most eight. Once those lanes have combined their
values, lane 4g + t keeps only that of its g-th row. That is the row which it *keeps*.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import cutlass.cute as cute
from cutlass import Float32, Int32, if_generate, select_

from cute_kernels.kernels.common.decode.config import WORD_BYTES
from cute_kernels.kernels.warp_mma.decode.config import TILE_KEYS
from cute_kernels.kernels.warp_mma.decode.cta import MATH_BARRIER, Cta
from cute_kernels.kernels.warp_mma.decode.mma import Fragment, multiply_rows
from cute_kernels.pipelines import fragments
from cute_kernels.pipelines.memory import Registers, load_shared, store_shared_if
from cute_kernels.pipelines.reduce import Combine
from cute_kernels.pipelines.roles import GROUP_WARPS, warp_in_group

_STRETCH_KEYS = 2048  # a power of two


def row_maxima(cta: Cta, values: Sequence[Float32]) -> list[Float32]:
    """Return the largest of each of a thread's rows, over all the threads that have it."""
    return _over_warps(cta, _over_lanes(values, cute.arch.fmax), cute.arch.fmax)


@dataclass(frozen=True)
class RowSums:
    """The running sums of a thread's rows, in two levels.

    Each addition to a sum that holds an attention sink may lose 2⁻²⁴ of it, and always in the same
    direction if the other keys are alike. With one level, 128K keys would move the LSE by 2e-4.
    """

    recent: Registers  # of each row, over this thread's keys in the present stretch
    earlier: Registers  # of the kept row, over the warp's keys in the stretches before

    @classmethod
    def of_zeros(cls, cta: Cta) -> "RowSums":
        zeros = [Float32(0)] * cta.config.rows_per_thread
        return cls(recent=Registers.holding(*zeros), earlier=Registers.holding(Float32(0)))

    def add(self, probs: Fragment) -> None:
        terms = zip(self.recent.get(), probs[0], probs[1], strict=True)
        self.recent.set(*[row_sum + upper + lower for row_sum, upper, lower in terms])

    def rescale(self, corrections: Sequence[Float32]) -> None:
        self.recent.set(*multiply_rows(self.recent.get(), corrections))
        self.earlier.set(self.earlier.get()[0] * _of_kept_row(corrections))

    def end_tile(self, tile_start: Int32) -> None:
        """Stretches end at fixed keys, so a row's bits do not depend on its item's first tile."""
        ends_stretch = (tile_start & (_STRETCH_KEYS - 1)) >= _STRETCH_KEYS - TILE_KEYS
        if_generate(ends_stretch, self._end_stretch)

    def totals(self, cta: Cta) -> list[Float32]:
        """Return each row's sum over all the item's keys."""
        self._end_stretch()
        return _over_warps(cta, self.earlier.get()[0], operator.add)

    def _end_stretch(self) -> None:
        self.earlier.set(self.earlier.get()[0] + _over_lanes(self.recent.get(), operator.add))
        self.recent.set(*[Float32(0)] * self.recent.count)


def _of_kept_row(values: Sequence[Float32]) -> Float32:
    """With only four rows, the upper lanes get the first, and nothing reads their results."""
    kept = values[0]
    for index, value in enumerate(values[1:], 1):
        kept = Float32(select_(fragments.own_row() == index, value, kept))
    return kept


def _over_lanes(values: Sequence[Float32], combine: Combine) -> Float32:
    """Combine each row's values within the warp, and return the kept row's."""
    for lane_bit in (4, 8, 16):
        values = [combine(value, cute.arch.shuffle_sync_bfly(value, lane_bit)) for value in values]
    return _of_kept_row(values)


def _over_warps(cta: Cta, kept: Float32, combine: Combine) -> list[Float32]:
    """Combine the warps' kept values, and return the results for all of this thread's rows.

    The warps must meet at another barrier before the next call, which overwrites `warp_results`.
    """

    def address_of(row: Int32) -> Int32:
        return cta.warp_results + row * GROUP_WARPS * WORD_BYTES

    index = fragments.own_row()
    kept_row = (index >> 1) * fragments.N + fragments.own_column() + (index & 1)
    own_address = address_of(kept_row) + warp_in_group() * WORD_BYTES
    store_shared_if(index < cta.config.rows_per_thread, own_address, kept)
    MATH_BARRIER.sync()
    return [
        reduce(combine, load_shared(address_of(row), Float32, GROUP_WARPS).to_elements())
        for row in cta.own_rows
    ]
