"""Index arithmetic for values that are never negative. The DSL's `//` rounds down, at eight more instructions."""

import cutlass
from cutlass import Int32, Int64, Uint32


def divide(value: int | Int32, divisor: int | Int32) -> tuple[Int32, Int32]:
    """The quotient and the remainder."""
    quotient = Int32(Uint32(value) // Uint32(divisor))
    return quotient, value - quotient * divisor


def ceil_divide(value: int | Int32, divisor: int | Int32) -> Int32:
    return divide(value + divisor - 1, divisor)[0]


def clamp(value: Int32 | Int64, low: int | Int32, high: int | Int32) -> Int32:
    """`value` may be negative here, and have 64 bits. `low` is at most `high`."""
    kind = type(value)
    return Int32(cutlass.min(cutlass.max(value, kind(low)), kind(high)))
