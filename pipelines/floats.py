"""fp32 arithmetic on two values an instruction. It rounds as the scalar forms do, in half their issue slots."""

from collections.abc import Callable, Sequence
from functools import partial

import cutlass.cute as cute
from cutlass import Float32

_Values = Sequence[Float32]


def _by_pairs(operation: Callable[..., _Values], first: _Values, *others: _Values | Float32) -> list[Float32]:
    """`first` has an even number of values. Another operand has as many, or is one value for all."""
    rows = [first, *(each if isinstance(each, Sequence) else [each] * len(first) for each in others)]
    return [x for i in range(0, len(first), 2) for x in operation(*((row[i], row[i + 1]) for row in rows))]


add = partial(_by_pairs, cute.arch.add_packed_f32x2)
subtract = partial(_by_pairs, cute.arch.sub_packed_f32x2)
multiply = partial(_by_pairs, cute.arch.mul_packed_f32x2)
