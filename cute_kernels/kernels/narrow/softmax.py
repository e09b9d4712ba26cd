"""Online softmax for a warpgroup in which each thread has one key and all the tile's query rows. Logits are base 2.

A row's maximum would have to cross threads, so it is only followed lazily: the threads keep a shared reference for
each row, and vote to raise it when a logit passes it by more than `SLACK`. Sums stay in their threads until the end.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, select_

from pipelines.memory import Registers
from pipelines.reduce import GroupReducer, broadcast

SLACK = 8
HEADROOM = 6
# A weight, which is a probability times a scale, is below 2^(HEADROOM + 1) after a raise and must never leave fp16.
assert HEADROOM + 1 + SLACK <= 15
_MAX_SCALE_EXPONENT = 60  # keeps probabilities, which carry the inverse of the scale, well inside fp32
_NO_KEY_YET = -1e30  # finite, so that a masked logit minus the reference is -inf and not NaN


def exp2(x: Float32) -> Float32:
    return cute.math.exp2(x, fastmath=True)


def scale_bias(scales: list[Float32]) -> Float32:
    """What to add to a key's logits before comparing them, so that its probabilities times its scales fit 16 bits."""
    exponent = reduce(cutlass.max, ((scale.bitcast(Int32) >> 23) & 0xFF for scale in scales)) - 127
    return Float32(cutlass.min(cutlass.max(exponent, -_MAX_SCALE_EXPONENT), _MAX_SCALE_EXPONENT) - HEADROOM)


@dataclass(frozen=True)
class OnlineSoftmax:
    reducer: GroupReducer
    references: Registers  # one for each row, the same in every thread
    own_reference: Registers  # that of row `lane % rows`, since registers cannot be indexed at run time
    sums: Registers

    @classmethod
    def start(cls, reducer: GroupReducer, rows: int) -> "OnlineSoftmax":
        unset = Float32(_NO_KEY_YET)
        references, sums = Registers.holding(*[unset] * rows), Registers.holding(*[Float32(0)] * rows)
        return cls(reducer, references, Registers.holding(unset), sums)

    def must_raise(self, logits: list[Float32], bias: Float32) -> cutlass.Boolean:
        excess = reduce(cute.arch.fmax, map(operator.sub, logits, self.references.get()))
        return self.reducer.barrier.any(excess + bias > SLACK)

    def raise_references(self, logits: list[Float32], bias: Float32, rescale: Callable[[list[Float32]], None]) -> None:
        """`rescale` gets each row's factor for the output that has been accumulated so far."""
        (old,) = self.own_reference.get()
        new = cute.arch.fmax(old, self.reducer.reduce([logit + bias for logit in logits], cute.arch.fmax))
        factors = broadcast(exp2(old - new), len(logits))
        self.sums.set(*map(operator.mul, self.sums.get(), factors))
        rescale(factors)  # before the new references take their registers
        self.own_reference.set(new)
        self.references.set(*broadcast(new, len(logits)))

    def probabilities(self, logits: list[Float32]) -> list[Float32]:
        probabilities = [exp2(x) for x in map(operator.sub, logits, self.references.get())]
        self.sums.set(*map(operator.add, self.sums.get(), probabilities))
        return probabilities

    def finish(self) -> tuple[Float32, Float32]:
        """For row `lane % rows`: one over its sum, and its natural-log LSE. A row with no keys gives 0 and -inf."""
        total = self.reducer.reduce(self.sums.get(), operator.add)
        (reference,) = self.own_reference.get()
        inverse = Float32(select_(total == 0, 0.0, 1 / total))
        return inverse, (reference + cute.math.log2(total, fastmath=True)) * math.log(2)
