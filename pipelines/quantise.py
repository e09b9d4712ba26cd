"""Finding the largest magnitude among fp32 values, and rounding them to an 8-bit type.

Magnitudes are compared as integers. Their bits have the same order, and a NaN's are above
infinity's, so a NaN wins and reaches the result through the scale. A float `max` would drop it.
"""

from collections.abc import Sequence

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Float16, Float32, Int8, Int16, Int32, Uint8, Vector, if_generate, select_

from cute_kernels.pipelines import floats
from cute_kernels.pipelines.convert import PAIRS
from cute_kernels.pipelines.memory import Registers, vector

_ALL_BUT_SIGN = 0x7FFFFFFF
_USUAL_SCALE = 2.0**60  # within this factor of 1, no step of a division by the inverse underflows


def larger(a: Float32, b: Float32) -> Float32:
    """Return the larger of two magnitudes."""
    return cutlass.max(a.bitcast(Int32), b.bitcast(Int32)).bitcast(Float32)


def magnitude(value: Float32) -> Float32:
    return (value.bitcast(Int32) & _ALL_BUT_SIGN).bitcast(Float32)


def largest_magnitude(values: Sequence[Float32], lanes: int) -> Float32:
    """Return the largest magnitude in each aligned run of `lanes` threads, a power of two."""
    largest = Int32(0)
    for value in values:
        largest = cutlass.max(largest, value.bitcast(Int32) & _ALL_BUT_SIGN)
    if lanes == cute.arch.WARP_SIZE:
        return cute.arch.warp_redux_sync(largest, "max").bitcast(Float32)
    for step in range(lanes.bit_length() - 1):
        largest = cutlass.max(largest, cute.arch.shuffle_sync_bfly(largest, 1 << step))
    return largest.bitcast(Float32)


def quantise(values: Vector, scale: Float32, stored: torch.dtype) -> Vector:
    """Return the bytes of values / scale. A scale of zero gives zeros."""
    return to_bytes([divided(value, scale) for value in values.to_elements()], stored)


def divided(value: Float32, scale: Float32) -> Float32:
    """Return value / scale, or zero if the scale is zero."""
    return Float32(select_(scale == 0, 0.0, value / scale))


def all_divided(values: Sequence[Float32], scale: Float32) -> list[Float32]:
    """Return `divided` of each of an even number of values, with one division for a usual scale."""
    quotients = Registers.holding(*values)

    def by_inverse() -> None:
        inverse = 1 / scale
        estimates = floats.multiply(values, inverse)
        pairs = zip(refined(estimates, values, scale, inverse), estimates, strict=True)
        # The step turns an infinity into NaN, and may lose a zero's sign.
        quotients.set(*[Float32(select_(cute.math.absf(q) > 0, q, first)) for q, first in pairs])

    def one_by_one() -> None:
        quotients.set(*[divided(value, scale) for value in values])

    size = magnitude(scale)
    if_generate((size > 1 / _USUAL_SCALE) & (size < _USUAL_SCALE), by_inverse, one_by_one)
    return quotients.get()


def refined(
    estimates: Sequence[Float32], values: Sequence[Float32], scale: Float32, inverse: Float32
) -> list[Float32]:
    """Improve values · inverse, as estimates of values / scale, by one step of Newton's method.

    Quotients of 16-bit values often land on a tie, where the inverse's error would pick the code.
    """
    remainders = floats.multiply_add(estimates, -scale, values)
    return floats.multiply_add(remainders, inverse, estimates)


def to_bytes(scaled: Sequence[Float32], stored: torch.dtype) -> Vector:
    """Round an even number of values to the nearest `stored`, with ties to even, and saturate."""
    if stored is torch.int8:
        return vector([_to_int8(value) for value in scaled]).bitcast(Uint8)
    pairs = zip(scaled[::2], scaled[1::2], strict=True)
    return vector([_to_fp8_pair(first, second, stored) for first, second in pairs]).bitcast(Uint8)


def rounded_to_e4m3(value: Float32) -> tuple[Uint8, Float32]:
    """Return the byte of `to_bytes`, and the value that it holds."""
    pair = _to_fp8_pair(value, value, torch.float8_e4m3fn)
    code = "cvt.rn.f16x2.e4m3x2 {$w0}, {$r0};"
    halves = cute.arch.inline_ptx(code, write_only_types=[Int32], read_only_args=[pair])
    return Uint8(pair), vector([halves]).bitcast(Float16)[0].to(Float32)


def _to_int8(value: Float32) -> Int8:
    code = "cvt.rni.s32.f32 {$w0}, {$r0};"
    whole = cute.arch.inline_ptx(code, write_only_types=[Int32], read_only_args=[value])
    return Int8(cutlass.min(cutlass.max(whole, -128), 127))


def _to_fp8_pair(first: Float32, second: Float32, stored: torch.dtype) -> Int16:
    # The instruction puts its first source in the upper byte.
    code = f"cvt.rn.satfinite.{PAIRS[stored]}.f32 {{$w0}}, {{$r1}}, {{$r0}};"
    return cute.arch.inline_ptx(code, write_only_types=[Int16], read_only_args=[first, second])
