"""Conversions between packed 4-bit, 8-bit and 16-bit values.

A word is 32 bits, and its first value is its lowest. In inline PTX, `{$r0}` is the first operand
that is read and `{$w0}` the first that is written.
"""

from collections.abc import Sequence
from typing import Any

import cutlass.cute as cute
import torch
from cutlass import BFloat16, Float16, Float32, Int32, Numeric, Vector

from cute_kernels.pipelines.architectures import Feature, has
from cute_kernels.pipelines.memory import element_type, vector

# PTX's names for two values in one register.
PAIRS = {
    Float16: "f16x2",
    BFloat16: "bf16x2",
    torch.float8_e4m3fn: "e4m3x2",
    torch.float8_e5m2: "e5m2x2",
}

# A byte with its sign flipped, under the byte 0x64, is the fp16 number 1024 + 128 + value. And
# 0x6480 is 1024 + 128.
_INT8_TO_FP16 = (
    "{ .reg .b32 biased, low, high, offset; "
    "xor.b32 biased, {$r0}, 0x80808080; mov.b32 offset, 0x64806480;\n"
    "prmt.b32 low, biased, 0x64646464, 0x4140; prmt.b32 high, biased, 0x64646464, 0x4342;\n"
    "sub.f16x2 {$w0}, low, offset; sub.f16x2 {$w1}, high, offset; }"
)
# s2f6 is int8 over 64, and the ue8m0 scale 0x85 is 64.
_INT8_TO_BF16 = (
    "{ .reg .b16 low, high, scale; mov.b32 {low, high}, {$r0}; mov.b16 scale, 0x8585;\n"
    "cvt.rn.satfinite.scaled::n2::ue8m0.bf16x2.s2f6x2 {$w0}, low, scale;\n"
    "cvt.rn.satfinite.scaled::n2::ue8m0.bf16x2.s2f6x2 {$w1}, high, scale; }"
)
_FP8_TO_16_BITS = (
    "{ .reg .b16 low, high; mov.b32 {low, high}, {$r0}; "
    "cvt.rn.%s {$w0}, low; cvt.rn.%s {$w1}, high; }"
)
_E2M1_TO_16_BITS = (
    "{ .reg .b8 b0, b1, b2, b3; mov.b32 {b0, b1, b2, b3}, {$r0};\n"
    "cvt.rn.%s.e2m1x2 {$w0}, b0; cvt.rn.%s.e2m1x2 {$w1}, b1;\n"
    "cvt.rn.%s.e2m1x2 {$w2}, b2; cvt.rn.%s.e2m1x2 {$w3}, b3; }"
)
# Where e2m1's three bits of magnitude go in a 16-bit float, and the pair of powers of two that then
# makes up for its larger bias.
_E2M1_PLACES = {Float16: (9, 0x74007400), BFloat16: (6, 0x7E807E80)}
# For x, and a factor a + b: high = x · a + x · b, and low = (x · a - high) + x · b. That
# difference is exact for an x that came from 8 bits.
_PRODUCT_IN_TWO = (
    "{ .reg .b32 high, low; mul.rn.%s low, {$r0}, {$r2}; fma.rn.%s high, {$r0}, {$r1}, low;\n"
    "neg.%s low, high; fma.rn.%s low, {$r0}, {$r1}, low; fma.rn.%s {$w1}, {$r0}, {$r2}, low;\n"
    "mov.b32 {$w0}, high; }"
)


def widen(words: Vector, stored: torch.dtype, dtype: type[Numeric]) -> Vector:
    """Turn words of `stored` values into words of two `dtype` values, in the same order.

    From e4m3, e5m2 and int8 this is exact. It takes one instruction a pair, but for int8 to fp16.
    Hopper has no conversion to bf16, and goes by way of fp32.
    """
    if stored in (torch.float16, torch.bfloat16):
        assert element_type(stored) is dtype
        return words
    if dtype is BFloat16 and not has(Feature.NARROW_CONVERSIONS):
        values = widen(words, stored, Float16).bitcast(Float16).to(Float32)
        return pack(values.to_elements(), BFloat16, saturate=False)
    if stored is torch.int8:
        code = _INT8_TO_FP16 if dtype is Float16 else _INT8_TO_BF16
    else:
        code = _FP8_TO_16_BITS.replace("%s", f"{PAIRS[dtype]}.{PAIRS[stored]}")
    wide: list[Int32] = []
    for word in words.to_elements():
        wide += _two_words(code, word)
    return vector(wide)


def widen_low_pair(word: Int32, stored: torch.dtype, dtype: type[Numeric]) -> Int32:
    """Widen the first two 8-bit floats of a word."""
    if dtype is BFloat16 and not has(Feature.NARROW_CONVERSIONS):
        values = vector([widen_low_pair(word, stored, Float16)]).bitcast(Float16).to(Float32)
        return pack(values.to_elements(), BFloat16, saturate=False)[0]
    halves = "{ .reg .b16 low, high; mov.b32 {low, high}, {$r0}; "
    return _one_word(halves + f"cvt.rn.{PAIRS[dtype]}.{PAIRS[stored]} {{$w0}}, low; }}", word)


def widen_e2m1(word: Int32, dtype: type[Numeric]) -> list[Int32]:
    """Turn eight codes into four words of two `dtype` values, in the same order."""
    if has(Feature.NARROW_CONVERSIONS):
        code = _E2M1_TO_16_BITS.replace("%s", PAIRS[dtype])
        return list(cute.arch.inline_ptx(code, write_only_types=[Int32] * 4, read_only_args=[word]))
    place, power = _E2M1_PLACES[dtype]
    # `mul` takes no constant for a pair.
    code = f"{{ .reg .b32 p; mov.b32 p, {power}; mul.{PAIRS[dtype]} {{$w0}}, {{$r0}}, p; }}"
    words = []
    for byte in range(4):
        codes = permute(word, word >> 4, 0x0400 + 0x0101 * byte)  # one at the bottom of each half
        bits = (codes & 0x00070007) << place | (codes & 0x00080008) << 12
        words.append(_one_word(code, bits))
    return words


def zip_nibbles(first: Int32, second: Int32) -> tuple[Int32, Int32]:
    """Pair each 4-bit code with the other word's, in a byte: the even codes, and then the odd."""
    code = "lop3.b32 {$w0}, {$r0}, {$r1}, 0x0F0F0F0F, 0xE4;"  # the first where the mask is set
    return _one_word(code, first, second << 4), _one_word(code, first >> 4, second)


def spread(pair: Int32) -> tuple[Int32, Int32]:
    """Repeat each value of a word in both halves. As an operand of `multiply` that is free."""
    return _two_words(
        "{ .reg .b16 low, high; mov.b32 {low, high}, {$r0};\n"
        "mov.b32 {$w0}, {low, low}; mov.b32 {$w1}, {high, high}; }",
        pair,
    )


def widen_ue8m0(word: Int32) -> Int32:
    """Turn bytes 0 and 2 into a bf16 pair. 2^-127 becomes zero, and NaN infinity."""
    return (word & 0x00FF00FF) << 7


def permute(low: Int32, high: int | Int32, selector: int | Int32) -> Int32:
    """Pick four of two words' eight bytes, each named by a hex digit of `selector`."""
    code = "prmt.b32 {$w0}, {$r0}, {$r1}, {$r2};"
    operands = [low, Int32(high), Int32(selector)]
    return cute.arch.inline_ptx(code, write_only_types=[Int32], read_only_args=operands)


def multiply(pair: Int32, factors: Int32, dtype: type[Numeric]) -> Int32:
    """Multiply two words of two `dtype` values."""
    return _one_word(f"mul.{PAIRS[dtype]} {{$w0}}, {{$r0}}, {{$r1}};", pair, factors)


def scale_pairs(words: Vector, factor: Float32, dtype: type[Numeric]) -> Vector:
    """Multiply words of two `dtype` values by `factor`.

    The factor is rounded to `dtype` first, so mind fp16's range.
    """
    (factors,) = pack([factor, factor], dtype).to_elements()
    return vector([multiply(word, factors, dtype) for word in words.to_elements()])


def scale_pairs_in_two(
    words: Vector, factor: Float32, dtype: type[Numeric]
) -> tuple[Vector, Vector]:
    """Multiply as `scale_pairs` does, but return high and low parts that keep twice the digits."""
    # Not `pack_in_two`: the compiler would take its first word apart, and put it together again
    # for each use.
    rounded = factor.to(dtype).to(Float32)
    rest = factor - rounded
    high_factors = pack([rounded, rounded], dtype)[0]
    low_factors = pack([rest, rest], dtype)[0]

    code = _PRODUCT_IN_TWO.replace("%s", PAIRS[dtype])
    products = [_two_words(code, word, high_factors, low_factors) for word in words.to_elements()]
    high = vector([word for word, _ in products])
    low = vector([word for _, word in products])
    return high, low


def pack(values: Sequence[Float32], dtype: type[Numeric], saturate: bool = True) -> Vector:
    """Round fp32 values into words of two `dtype` values."""
    rounding = "rn.satfinite" if saturate else "rn"
    # The instruction puts its first source in the upper half.
    code = f"cvt.{rounding}.{PAIRS[dtype]}.f32 {{$w0}}, {{$r1}}, {{$r0}};"
    bits = [value.bitcast(Int32) for value in values]  # a float operand would cost a move
    pairs = zip(bits[::2], bits[1::2], strict=True)
    return vector([_one_word(code, first, second) for first, second in pairs])


def pack_in_two(values: Sequence[Float32], dtype: type[Numeric]) -> tuple[Vector, Vector]:
    """Return the words of `pack`, and words that hold what it rounded away."""
    high = pack(values, dtype, saturate=False)
    rest = vector(values) - high.bitcast(dtype).to(Float32)
    return high, pack(rest.to_elements(), dtype, saturate=False)


def _one_word(code: str, *operands: Int32) -> Int32:
    return cute.arch.inline_ptx(code, write_only_types=[Int32], read_only_args=list(operands))


def _two_words(code: str, *operands: Int32) -> Any:
    results = [Int32, Int32]
    return cute.arch.inline_ptx(code, write_only_types=results, read_only_args=list(operands))
