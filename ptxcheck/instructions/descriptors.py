"""The MMA's instruction descriptor (ISA §9.7.16.4.2) and shared-memory descriptor (§9.7.16.3, §9.7.16.4.1)."""

import functools
from dataclasses import dataclass, replace

import numpy as np

from ptxcheck.faults import Fault, unsupported
from ptxcheck.machine.tensor_map import GRANULE, swizzle
from ptxcheck.numerics import BF16, E4M3, E5M2, F16, F32, S32, U8
from ptxcheck.ordering.shadow import Footprint, footprint

DEPTH_BYTES = 32  # of K, in every kind
SCALED_KIND = "kind::mxf8f6f4"
_SWIZZLES = {0: 0, 2: 128, 4: 64, 6: 32}
# kind → (the accumulator's code and type, the operands' types by code)
KINDS = {
    "kind::f16": (1, F32, {0: F16, 1: BF16}),
    "kind::tf32": (1, F32, {2: F32}),
    "kind::f8f6f4": (1, F32, {0: E4M3, 1: E5M2}),
    "kind::i8": (2, S32, {0: U8, 1: np.dtype(np.int8)}),
}


def _field(value: int, low: int, bits: int) -> int:
    return value >> low & (1 << bits) - 1


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise Fault("descriptor", message)


@dataclass(frozen=True)
class Shape:
    m: int
    n: int
    accumulator: np.dtype
    types: tuple[np.dtype, np.dtype]  # of A and B
    transposed: tuple[bool, bool]
    negated: bool
    scale_bytes: tuple[int, int] | None = None  # with block scales: which byte of a TMEM word is A's, and which B's


@functools.cache
def decode_shape(descriptor: int, kind: str, group: int) -> Shape:
    if kind == SCALED_KIND:
        return _decode_scaled_shape(descriptor, group)
    code, accumulator, types = KINDS[kind]
    m, n = _field(descriptor, 24, 5) << 4, _field(descriptor, 17, 6) << 3
    a, b = _field(descriptor, 7, 3), _field(descriptor, 10, 3)
    transposed = bool(descriptor >> 15 & 1), bool(descriptor >> 16 & 1)
    _require(
        not descriptor & (1 << 6 | 1 << 23 | 7 << 29), f"instruction descriptor {descriptor:#x} sets reserved bits"
    )
    if descriptor & 0b1100 or (_field(descriptor, 4, 2) == 0 and kind in ("kind::f16", "kind::f8f6f4")):
        raise unsupported("a sparse MMA, a saturating one, or an fp16 accumulator")
    if kind == "kind::f8f6f4" and {a, b} & {3, 4, 5}:
        raise unsupported("a 4-bit or 6-bit operand")
    _require(_field(descriptor, 4, 2) == code and a in types and b in types, f"{descriptor:#x} has no types of {kind}")
    _require(kind != "kind::f16" or a == b, "one operand is fp16 and the other bf16")
    _require(kind != "kind::i8" or not descriptor & 3 << 13, "integer operands cannot be negated")
    _require(m in (64 * group, 128 * group), f"M = {m} does not exist with cta_group::{group}")
    step = 8 * group
    if (kind == "kind::i8" and (n > 32 or group == 2)) or (transposed[1] and types[b].itemsize == 1):
        step *= 2
    _require(0 < n <= 256 and n % step == 0, f"N = {n} must be a multiple of {step}, up to 256")
    if kind == "kind::tf32" and any(transposed):
        raise unsupported("a transposed tf32 operand")
    return Shape(m, n, accumulator, (types[a], types[b]), transposed, (descriptor >> 13 ^ descriptor >> 14) & 1 == 1)


def _decode_scaled_shape(descriptor: int, group: int) -> Shape:
    """Table 43 differs from that of `kind::f8f6f4` in the scales' fields, and in having no M of 64."""
    reserved = 0b1011 | 1 << 6 | 7 << 24 | 1 << 31
    _require(not descriptor & reserved, f"instruction descriptor {descriptor:#x} sets reserved bits")
    _require(bool(descriptor >> 23 & 1), f"the scales of {SCALED_KIND} must be ue8m0")
    unscaled = descriptor & ~(3 << 4 | 1 << 23 | 3 << 29) | 1 << 4
    shape = decode_shape(unscaled, "kind::f8f6f4", group)
    if shape.m != 128 * group:
        raise unsupported("block scales on a pair with M = 128")
    return replace(shape, scale_bytes=(_field(descriptor, 29, 2), _field(descriptor, 4, 2)))


@dataclass(frozen=True, eq=False)
class SharedOperand:
    granules: np.ndarray  # [rows, 2] when K-major, and [K, rows / elements in a granule] when not
    pieces: Footprint
    span: tuple[int, int]
    rows: int
    transposed: bool
    mode: str

    def read(self, shared: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """[rows, K]."""
        values = shared.view(GRANULE).take(self.granules).view(dtype)
        return values.T[: self.rows] if self.transposed else values


@functools.lru_cache(maxsize=1 << 14)
def decode_operand(descriptor: int, rows: int, element: int, transposed: bool) -> SharedOperand:
    start, leading, stride = (_field(descriptor, low, 14) << 4 for low in (0, 16, 32))
    layout, fixed = descriptor >> 61, _field(descriptor, 46, 3)
    _require(fixed == 1 and not _field(descriptor, 53, 8), f"matrix descriptor {descriptor:#x} has wrong fixed bits")
    if layout == 1 or descriptor >> 52 & 1 or (layout and _field(descriptor, 49, 3)):  # a base offset needs a swizzle
        raise unsupported("a 32-byte swizzle atom, a base offset or an absolute leading address")
    _require(layout in _SWIZZLES, f"swizzle mode {layout} does not exist")
    width = _SWIZZLES[layout]
    _require(
        start % (8 * width or 1) < max(width, 1), f"a tile at {start:#x} is off its {8 * width}-byte swizzle pattern"
    )

    # The canonical layouts of §9.7.16.3.3, in bytes: `along` counts granules of the contiguous dimension.
    if transposed:
        k, along = np.ogrid[: DEPTH_BYTES // element, : -(-rows * element // 16)]
        if width:
            offsets = along * 16 % width + along * 16 // width * leading + k % 8 * width + k // 8 * stride
        else:
            offsets = along * stride + k % 8 * 16 + k // 8 * leading
    else:
        row, along = np.ogrid[:rows, : DEPTH_BYTES // 16]
        offsets = row % 8 * (width or 16) + row // 8 * stride + along * (16 if width else leading)
    addresses = swizzle(start + offsets, width)
    span = int(addresses.min()), int(addresses.max()) + 16
    mode = f"{'MN' if transposed else 'K'}-major swizzle {width}"
    return SharedOperand(addresses >> 4, footprint(addresses, 16), span, rows, transposed, mode)
