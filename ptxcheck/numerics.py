"""PTX's types as NumPy types, and the roundings that NumPy lacks."""

import ml_dtypes
import numpy as np

U8, U16, U32, U64 = (np.dtype(f"u{size}") for size in (1, 2, 4, 8))
S32, F16, F32, F64, PRED = (np.dtype(kind) for kind in (np.int32, np.float16, np.float32, np.float64, bool))
BF16, E4M3, E5M2 = (np.dtype(kind) for kind in (ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2))
E2M1 = np.dtype(ml_dtypes.float4_e2m1fn)

BITS = {f"b{8 * size}": np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
INTEGERS = BITS | {
    f"{sign}{8 * size}": np.dtype(f"{code}{size}") for sign, code in ("uu", "si") for size in (1, 2, 4, 8)
}
FLOATS = {"f16": F16, "bf16": BF16, "f32": F32}
PAIRS = {"f16x2": F16, "bf16x2": BF16, "f32x2": F32, "e4m3x2": E4M3, "e5m2x2": E5M2}
SCALARS = INTEGERS | FLOATS | {"f64": F64}

_SMALLEST_NORMAL = np.float32(2.0**-126)


def unsigned(size: int) -> np.dtype:
    return BITS[f"b{8 * size}"]


def flush(values: np.ndarray) -> np.ndarray:
    """`.ftz`: an fp32 subnormal becomes a zero of its sign."""
    return values * ~(np.abs(values) < _SMALLEST_NORMAL)


def narrow(values: np.ndarray, dtype: np.dtype, saturate: bool = False) -> np.ndarray:
    """Round fp32 to nearest even. `.satfinite` turns infinities too into the largest finite value, and keeps NaN."""
    if saturate:
        largest = np.float32(ml_dtypes.finfo(dtype).max)
        values = np.minimum(np.maximum(values, -largest), largest)
    return values.astype(dtype)


def fused_multiply_add(a: np.ndarray, b: np.ndarray, c: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """a · b + c with one rounding. The product is exact in fp64, and the sum is rounded to odd on its way down."""
    product, addend = a.astype(F64) * b.astype(F64), c.astype(F64)
    total = product + addend
    if dtype == F32 and np.count_nonzero(total.view(U64) << np.uint64(36)) == total.size:
        return total.astype(F32)  # no lane can be on a tie
    rest = total - product
    total = _to_odd(total, (product - (total - rest)) + (addend - rest))
    if dtype == F32:
        return total.astype(F32)
    single = total.astype(F32)
    return _to_odd(single, total - single).astype(dtype)


def add_rounding_down(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """fp32 `.rm`. Rounding to odd in fp64 keeps the side on which the exact sum lies."""
    first, second = a.astype(F64), b.astype(F64)
    total = first + second
    rest = total - first
    total = _to_odd(total, (first - (total - rest)) + (second - rest))
    nearest = np.where(total == 0, -(-a - b), total.astype(F32))  # opposite numbers give -0
    return np.where(nearest > total, np.nextafter(nearest, np.float32(-np.inf)), nearest)


def _to_odd(rounded: np.ndarray, error: np.ndarray) -> np.ndarray:
    inexact = np.isfinite(rounded) & (np.abs(error) > 0) & (rounded.view(unsigned(rounded.itemsize)) & 1 == 0)
    if not np.count_nonzero(inexact):
        return rounded
    return np.where(inexact, np.nextafter(rounded, np.copysign(np.inf, error).astype(rounded.dtype)), rounded)
