"""Index arithmetic on the device, for values that are never negative.

The DSL's `//`, `%` and `cute.ceil_div` are signed, and correct their rounding for negative values.
These are unsigned. The table counts the SASS instructions of a kernel that loads a value, divides
it and stores the result (DSL 4.8, sm_100a):

                                        here   the DSL's
    ceil_div by 64                        11          17
    ceil_div by a run-time value          29          38
    divide by 64                          11          19
    divide by a run-time value            31          40
    divide by a `Divisor`                 18         117   with `cute.FastDivmodDivisorV2`
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64, Uint32, Uint64

from cute_kernels.pipelines.memory import Registers

_TOP_BIT = 1 << 31


@dataclass(frozen=True)
class Divisor:
    """A divisor that the host knows, so that a multiplication and a shift replace the division.

    This is CUTLASS's FastDivmod as three plain scalars, which is all that a `Launch` can describe.
    The DSL's would have to be built on the device, where working out the reciprocal costs more than
    the division that it saves.
    """

    value: Int32
    # 2^(31 + shift) / value. Rounded up, it is exact for any 31-bit dividend. Its top bit is always
    # set, and is left out so that it fits an Int32.
    reciprocal: Int32
    shift: Int32  # log2(value), rounded up

    @classmethod
    def of(cls, value: int) -> "Divisor":
        shift = (value - 1).bit_length()
        reciprocal = cute.ceil_div(_TOP_BIT << shift, value)
        return cls(value, reciprocal - _TOP_BIT, shift)


def divide(value: int | Int32, divisor: int | Int32 | Divisor) -> tuple[Int32, Int32]:
    """Return the quotient and the remainder."""
    if isinstance(divisor, Divisor):
        # Doubling the value turns a shift by 31 into taking the product's high word.
        doubled = Uint64(Uint32(value) << 1)
        reciprocal = Uint64(Uint32(divisor.reciprocal) | Uint32(_TOP_BIT))
        quotient = Int32(doubled * reciprocal >> 32) >> divisor.shift
    else:
        quotient = Int32(Uint32(value) // Uint32(divisor))
    return quotient, value - quotient * _value_of(divisor)


def divide_unless(
    is_known: Boolean, known: tuple[int | Int32, int | Int32], value: Int32, divisor: Int32
) -> list[Int32]:
    """Branch around a division whose result is mostly `known`, where its latency would show."""
    result = Registers.holding(*map(Int32, known))
    cutlass.if_generate(~is_known, lambda: result.set(*divide(value, divisor)))
    return result.get()


def ceil_div(value: int | Int32, divisor: int | Int32 | Divisor) -> Int32:
    quotient, _ = divide(value + _value_of(divisor) - 1, divisor)
    return quotient


def clamp(value: Int32 | Int64, low: int | Int32, high: int | Int32) -> Int32:
    """Clamp a value, which may be negative here and have 64 bits. `low` is at most `high`."""
    kind = type(value)
    return Int32(cutlass.min(cutlass.max(value, kind(low)), kind(high)))


def _value_of(divisor: int | Int32 | Divisor) -> int | Int32:
    return divisor.value if isinstance(divisor, Divisor) else divisor
