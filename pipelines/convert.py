"""Conversions between packed 8-bit and 16-bit floats, one instruction a pair."""

import cutlass.cute as cute
from cutlass import BFloat16, Float16, Float32, Int16, Int32, Numeric, Uint8, Vector

from pipelines.memory import vector

E4M3_MAX = 448.0
_PAIRS = {Float16: "f16x2", BFloat16: "bf16x2"}


def widen_e4m3(words: Vector, dtype: type[Numeric]) -> Vector:
    """Turn each word of four e4m3 values into two words of 16-bit values. This is exact."""
    to = _PAIRS[dtype]
    code = (
        "{ .reg .b16 low, high; mov.b32 {low, high}, {$r0}; "
        f"cvt.rn.{to}.e4m3x2 {{$w0}}, low; cvt.rn.{to}.e4m3x2 {{$w1}}, high; }}"
    )
    pairs = (
        cute.arch.inline_ptx(code, write_only_types=[Int32, Int32], read_only_args=[w]) for w in words.to_elements()
    )
    return vector([word for pair in pairs for word in pair])


def recast_bf16(words: Vector, dtype: type[Numeric]) -> Vector:
    """Turn words of two bf16 values into words of two `dtype` values. fp16 saturates."""
    if dtype is BFloat16:
        return words
    return _narrow(words.bitcast(BFloat16).to(Float32), "f16x2", Int32)


def narrow_to_e4m3(values: Vector) -> Vector:
    """Round fp32 values to e4m3, saturating, and return their bytes."""
    return _narrow(values, "e4m3x2", Int16).bitcast(Uint8)


def _narrow(values: Vector, to: str, packed: type[Numeric]) -> Vector:
    code = f"cvt.rn.satfinite.{to}.f32 {{$w0}}, {{$r1}}, {{$r0}};"  # the first source goes to the upper half
    elements = values.to_elements()
    pairs = zip(elements[::2], elements[1::2], strict=True)
    return vector([cute.arch.inline_ptx(code, write_only_types=[packed], read_only_args=list(pair)) for pair in pairs])
