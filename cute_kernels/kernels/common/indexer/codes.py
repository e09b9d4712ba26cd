"""The arithmetic of the indexer's formats: scales that are powers of two, and e2m1.

e2m1 needs no conversion instruction, which only some GPUs have. Its codes are fp32's or bf16's
three bits from the mantissa's top on, for values that are 2^126 times smaller.
"""

import struct
from collections.abc import Sequence

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32, Vector, select_

from cute_kernels.formats import FP32, Element, IndexFormat
from cute_kernels.pipelines.convert import scale_pairs
from cute_kernels.pipelines.memory import vector
from cute_kernels.pipelines.quantise import largest_magnitude

_MANTISSA_BITS = 23
_MANTISSA = (1 << _MANTISSA_BITS) - 1
_ALL_BUT_SIGN = 0x7FFFFFFF
_BIAS = 127
_NAN_EXPONENT = 255
_INFINITY_BITS = _NAN_EXPONENT << _MANTISSA_BITS
_TOP_OF_MANTISSA = 1 << (_MANTISSA_BITS - 1)

_E2M1_SHIFT = _MANTISSA_BITS - 1
_E2M1_FACTOR = 2.0**126
WORD_CODES = 8  # of e2m1


def scale_exponent(values: Sequence[Float32], lanes: int, format: IndexFormat) -> Int32:
    """Return the ue8m0 scale of a group that is spread over an aligned run of `lanes` threads."""
    return exponent_for(largest_magnitude(values, lanes), format.element, format.least_amax)


def exponent_for(magnitude: Float32, element: Element, least: float) -> Int32:
    """Return the least ue8m0 scale that brings a magnitude, or `least`, within the codes."""
    assert element.largest is not None
    amax = cutlass.max(magnitude.bitcast(Int32), _bits(least))
    # The difference of two floats' bits has their quotient's exponent. This rounds it up.
    exponent = ((amax - _bits(element.largest) + _MANTISSA) >> _MANTISSA_BITS) + _BIAS
    return Int32(select_(amax < _INFINITY_BITS, exponent, _NAN_EXPONENT))


def from_ue8m0(exponent: Int32) -> Float32:
    # The byte 0 is a subnormal, and 255 a NaN. The same bit of the mantissa makes both.
    is_end = (exponent == 0) | (exponent == _NAN_EXPONENT)
    mantissa = Int32(select_(is_end, _TOP_OF_MANTISSA, 0))
    return ((exponent << _MANTISSA_BITS) | mantissa).bitcast(Float32)


def unscaled(values: Sequence[Float32], exponent: Int32) -> list[Float32]:
    """Divide by the scale that `scale_exponent` found."""
    inverse = from_ue8m0((2 * _BIAS - exponent) & 0xFF)
    return [value * inverse for value in values]


def stored_scale(word: Int32, format: IndexFormat, group: int = 0) -> Float32:
    """Return one scale from a key's four bytes of them."""
    if format.scale is FP32:
        return word.bitcast(Float32)
    return from_ue8m0((word >> (8 * group)) & 0xFF)


def to_e2m1(value: Float32) -> Int32:
    """Return the nearest code of a value that is at most 6 in magnitude."""
    bits = _rounded_bits(value)
    return ((bits >> _E2M1_SHIFT) & 7) | ((bits >> 28) & 8)


def saturated(value: Float32) -> Float32:
    """Return a value for `to_e2m1` that has the code of this one, which may be any."""
    bits = value.bitcast(Int32)
    size = cutlass.min(bits & _ALL_BUT_SIGN, _bits(6.0))
    # The product with 2^-126 drops up to two bits, which could make a tie of what was near one.
    # So they are folded into the third.
    size = (size | ((size & 3) + 3)) & ~3
    return (size | (bits & ~_ALL_BUT_SIGN)).bitcast(Float32)


def packed_e2m1(values: Sequence[Float32]) -> Int32:
    """Return the nearest codes of up to eight values of any size, the first lowest."""
    return sum(to_e2m1(saturated(value)) << (4 * i) for i, value in enumerate(values))


def rounded_to_e2m1(value: Float32) -> Float32:
    """Return the value of that code."""
    return (_rounded_bits(value) & -_TOP_OF_MANTISSA).bitcast(Float32) * _E2M1_FACTOR


def widened_e2m1(word: Int32, scale: Float32) -> Vector:
    """Turn eight codes into four words of bf16, exactly. Word i has channels i and i + 4."""
    pairs = []
    for shifted in (word, word >> 8):
        for nibble in (0, 4):
            # The product puts one copy of each code under the magnitude, and one under the sign.
            codes = shifted & (0x000F000F << nibble)
            pairs.append((codes * (0x1040 >> nibble)) & Int32(0x81C081C0 - (1 << 32)))
    # Two products, since 2^126 times the scale may be past bf16's range.
    code = "{ .reg .b32 factor; mov.b32 factor, 0x7E807E80; mul.bf16x2 {$w0}, {$r0}, factor; }"
    values = [
        cute.arch.inline_ptx(code, write_only_types=[Int32], read_only_args=[pair])
        for pair in pairs
    ]
    return scale_pairs(vector(values), scale, BFloat16)


def _rounded_bits(value: Float32) -> Int32:
    bits = (value * (1 / _E2M1_FACTOR)).bitcast(Int32)
    is_odd = (bits >> _E2M1_SHIFT) & 1  # a tie then rounds up, to the even code
    return bits + (_TOP_OF_MANTISSA // 2 - 1) + is_odd


def _bits(number: float) -> int:
    return struct.unpack("i", struct.pack("f", number))[0]
