"""The arithmetic of merging attention's states.

A state is attention over some of a row's keys: an LSE, and values normalised by their own sum. An
empty state has an LSE of -inf and finite values.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import cutlass.cute as cute
from cutlass import Float32, Vector, select_

from cute_kernels.kernels.common.softmax import LOG2_E, NO_KEY_YET, exp2, log2, minus_max
from cute_kernels.pipelines import floats
from cute_kernels.pipelines.memory import Registers, vector

State = tuple[Float32, Vector]  # the LSE and the values


def merge(states: Sequence[State]) -> State:
    """Attention over all the states' keys."""
    largest = _largest_lse(states, Float32(NO_KEY_YET))
    weights = [weight_of(lse, largest) for lse, _ in states]
    inverse, lse = normaliser(sum(weights[1:], weights[0]), largest)
    return lse, vector(_weighted_sum(states, [weight * inverse for weight in weights]))


def weight_of(lse: Float32, largest: Float32) -> Float32:
    return exp2(minus_max(lse, largest) * LOG2_E)


def normaliser(total: Float32, largest: Float32) -> tuple[Float32, Float32]:
    """From the sum of the weights: what makes them add up to one, and the merged LSE."""
    inverse = Float32(select_(total == 0, 0.0, cute.arch.rcp_approx(total)))
    return inverse, largest + log2(total) * math.log(2)


@dataclass(frozen=True)
class Merging:
    """A merge that is under way. Nothing is normalised until its end."""

    largest_lse: Registers
    weighted: Registers  # the sum of the weights, and then that of each value times its weight

    @classmethod
    def of(cls, states: Sequence[State]) -> "Merging":
        largest = _largest_lse(states, Float32(NO_KEY_YET))
        return cls(Registers.holding(largest), Registers.holding(*_weighted(states, largest)))

    def add(self, states: Sequence[State]) -> None:
        largest = _largest_lse(states, *self.largest_lse.get())
        self._refer_to(largest)
        pairs = zip(self.weighted.get(), _weighted(states, largest), strict=True)
        self.weighted.set(*[old + new for old, new in pairs])

    def state(self) -> State:
        total, *values = self.weighted.get()
        inverse, lse = normaliser(total, *self.largest_lse.get())
        return lse, vector(floats.multiply(values, inverse))

    def _refer_to(self, largest: Float32) -> None:
        kept = weight_of(self.largest_lse.get()[0], largest)
        self.weighted.set(*[each * kept for each in self.weighted.get()])
        self.largest_lse.set(largest)


def _largest_lse(states: Sequence[State], at_least: Float32) -> Float32:
    return reduce(cute.arch.fmax, [lse for lse, _ in states], at_least)


def _weighted_sum(states: Sequence[State], weights: Sequence[Float32]) -> list[Float32]:
    sums = floats.multiply(states[0][1].to_elements(), weights[0])
    for (_, values), weight in zip(states[1:], weights[1:], strict=True):
        sums = floats.multiply_add(values.to_elements(), weight, sums)
    return sums


def _weighted(states: Sequence[State], largest: Float32) -> list[Float32]:
    weights = [weight_of(lse, largest) for lse, _ in states]
    return [sum(weights[1:], weights[0]), *_weighted_sum(states, weights)]
