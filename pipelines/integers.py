"""Index arithmetic for values that are never negative. The DSL's `//` rounds down, at eight more instructions."""

from cutlass import Int32, Uint32


def divide(value: int | Int32, divisor: int | Int32) -> tuple[Int32, Int32]:
    """The quotient and the remainder."""
    quotient = Int32(Uint32(value) // Uint32(divisor))
    return quotient, value - quotient * divisor


def ceil_divide(value: int | Int32, divisor: int | Int32) -> Int32:
    return divide(value + divisor - 1, divisor)[0]
