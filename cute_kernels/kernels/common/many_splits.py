"""Merges one row that has many splits, in a warp whose threads each have a few of its channels.

Lane i works out the weight of split i, once for the whole warp. Each thread then adds up its own
channels of all the splits, so no values pass between lanes.
"""

from dataclasses import dataclass, replace
from functools import partial

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64, Vector, if_generate, select_

from cute_kernels.kernels.common.softmax import NO_KEY_YET
from cute_kernels.kernels.common.states import State, normaliser, weight_of
from cute_kernels.pipelines import floats
from cute_kernels.pipelines.loops import nonempty_range
from cute_kernels.pipelines.memory import WORD_BYTES, GlobalTensor, Registers, vector
from cute_kernels.pipelines.reduce import warp_max

_SPLITS_PER_TEST = 8  # of whether there are any more


@dataclass(frozen=True)
class Spaced:
    """Where each split has something. All but the first lie a constant step apart."""

    first: Int64
    later: GlobalTensor  # at the place that the first would have among them
    step: Int32  # in bytes

    def of(self, split: Int32) -> GlobalTensor:
        later = self.later.moved(split * self.step).address
        return replace(self.later, address=Int64(select_(split == 0, self.first, later)))


@dataclass(frozen=True)
class SplitRow:
    """All but `values` are the same in a whole warp. A lone split needs no LSE, and gives 0."""

    splits: Int32
    lse: Spaced
    values: Spaced  # this thread's first channel

    def merged(self, channels: int, words_in_flight: int) -> State:
        """Return the row's LSE, and this thread's `channels`."""
        words = channels * self.values.later.dtype.width // (8 * WORD_BYTES)
        batch = words_in_flight // words
        largest = Registers.holding(Float32(NO_KEY_YET))
        total = Registers.holding(Float32(0))  # of the weights
        sums = Registers.holding(*[Float32(0)] * channels)

        def add_some(loads: list[Vector], lane_weight: Float32, first: int) -> None:
            for i in range(first, first + _SPLITS_PER_TEST):
                weight = cute.arch.shuffle_sync(lane_weight, i)
                values = loads[i].to(Float32).to_elements()
                sums.set(*floats.multiply_add(values, weight, sums.get()))
                total.set(total.get()[0] + weight)

        for first in nonempty_range(0, self.splits, batch):
            left = self.splits - first
            lane = cute.arch.lane_idx()
            lse = self._load_lse(first + lane, exists=(lane < left) & (lane < batch))
            loads = self._load_values(first, left, batch, words)

            (earlier,) = largest.get()
            latest = cute.arch.fmax(earlier, warp_max(lse))
            kept = weight_of(earlier, latest)
            largest.set(latest)
            total.set(total.get()[0] * kept)
            sums.set(*floats.multiply(sums.get(), kept))

            add = partial(add_some, loads, weight_of(lse, latest))
            add(0)
            for i in range(_SPLITS_PER_TEST, batch, _SPLITS_PER_TEST):
                if_generate(i < left, partial(add, i))

        inverse, lse = normaliser(*total.get(), *largest.get())
        return lse, vector(floats.multiply(sums.get(), inverse))

    def _load_lse(self, split: Int32, exists: Boolean) -> Float32:
        lse = self.lse.of(split).load_if(exists & (self.splits > 1), ())
        return Float32(select_(exists, lse, -Float32.inf))

    def _load_values(self, first: Int32, left: Int32, batch: int, words: int) -> list[Vector]:
        """Start loading a batch of splits. Those that do not exist are zeros."""
        step = self.values.step
        in_step = self.values.later.moved(first * step)
        rows = [self.values.of(first), *(in_step.moved(i * step) for i in range(1, batch))]
        return [
            replace(row, dtype=Int32).load_if(i < left, (), words).bitcast(row.dtype)
            for i, row in enumerate(rows)
        ]
