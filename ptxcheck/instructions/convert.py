"""`mov` (ISA §9.7.9.3, §9.7.9.4) and `cvt` (§9.7.9.21)."""

import functools

import numpy as np

from ptxcheck.faults import unsupported
from ptxcheck.instructions.decoding import Decoding, elements, handles, malformed, operation, reader, writer
from ptxcheck.machine.warp import Step, Warp
from ptxcheck.numerics import (
    E2M1,
    F32,
    F64,
    FLOATS,
    INTEGERS,
    PAIRS,
    PRED,
    SCALARS,
    U8,
    U16,
    U32,
    flush,
    narrow,
    unsigned,
)

_TO_INTEGER = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


@handles("mov")
def move(op: Decoding) -> Step:
    dtype = op.pick(SCALARS | {"pred": PRED})
    destinations, sources = map(elements, op.operands(2))
    count = max(len(destinations), len(sources))
    if count == 1:
        return operation(op, lambda value: value, dtype, dtype)
    if count not in (2, 4) or count > dtype.itemsize or min(len(destinations), len(sources)) > 1:
        raise malformed("mov packs or unpacks two or four elements")
    part = unsigned(dtype.itemsize // count)

    if len(sources) > 1:
        write, readers = writer(destinations[0], dtype), [reader(source, part) for source in sources]
        return lambda warp: write(warp, _interleave([read(warp) for read in readers], part).view(dtype))

    read, writers = reader(sources[0], dtype), [writer(destination, part) for destination in destinations]

    def unpack(warp: Warp) -> None:
        parts = read(warp).view(part)
        for i, write_part in enumerate(writers):
            write_part(warp, parts[i::count].copy())

    return unpack


def _interleave(parts: list[np.ndarray], dtype: np.dtype) -> np.ndarray:
    """Each lane's elements side by side, the first lowest."""
    packed = np.empty(32 * len(parts), dtype)
    for i, part in enumerate(parts):
        packed[i :: len(parts)] = part
    return packed


@handles("cvt")
def convert(op: Decoding) -> Step:
    if op.flag("s2f6x2"):
        return _from_fixed_point(op)
    if op.statement.opcode.endswith("16x2.e2m1x2"):
        return _from_four_bits(op)
    to, source = (op.need(*INTEGERS, *FLOATS, *PAIRS) for _ in range(2))
    if source in INTEGERS:
        return _from_integer(op, to, INTEGERS[source])
    if source in PAIRS and to in PAIRS:
        return _between_pairs(op, PAIRS[to], PAIRS[source])
    if source == "f32" and to in PAIRS and to != "f32x2":
        op.need("rn")
        element, saturate, packed = PAIRS[to], _saturates(op, PAIRS[to]), unsigned(2 * PAIRS[to].itemsize)
        return operation(
            op, lambda a, b: narrow(_interleave([b, a], F32), element, saturate).view(packed), packed, F32, F32
        )
    if source in FLOATS and to not in PAIRS:
        return _from_float(op, SCALARS[to], FLOATS[source])
    raise unsupported(op.statement.opcode)


def _saturates(op: Decoding, dtype: np.dtype) -> bool:
    return bool(op.need("satfinite")) if dtype.itemsize == 1 else op.flag("satfinite")


def _from_integer(op: Decoding, to: str, source: np.dtype) -> Step:
    if to in PAIRS or (to == "bf16" and source.itemsize > 2):
        raise unsupported(op.statement.opcode)
    dtype: np.dtype = SCALARS[to]
    if to in FLOATS:
        op.need("rn")
    elif op.flag("sat"):
        low, high = max(np.iinfo(dtype).min, np.iinfo(source).min), min(np.iinfo(dtype).max, np.iinfo(source).max)
        return operation(op, lambda a: a.clip(low, high).astype(dtype), dtype, source)
    return operation(op, lambda a: a.astype(dtype), dtype, source)


def _from_float(op: Decoding, dtype: np.dtype, source: np.dtype) -> Step:
    widen = flush if source == F32 and op.flag("ftz") else lambda a: a.astype(F32)
    if dtype.kind in "iu":
        whole, limits = op.pick(_TO_INTEGER), np.iinfo(dtype)
        op.flag("sat")  # a float always saturates on its way to an integer
        if dtype.itemsize == 8:
            raise unsupported(op.statement.opcode)
        return operation(
            op,
            lambda a: np.nan_to_num(whole(widen(a)).astype(F64)).clip(limits.min, limits.max).astype(dtype),
            dtype,
            source,
        )
    if dtype == source:
        whole = op.pick(_TO_INTEGER)
        return operation(op, lambda a: whole(widen(a)).astype(dtype), dtype, source)
    if dtype == F32:
        return operation(op, widen, F32, source)
    op.need("rn")
    saturate = op.flag("satfinite")
    return operation(op, lambda a: narrow(widen(a), dtype, saturate), dtype, source)


def _between_pairs(op: Decoding, to: np.dtype, source: np.dtype) -> Step:
    op.need("rn")
    if (source.itemsize, to.itemsize) == (1, 2):
        return operation(op, _widening_table(source, to, op.flag("satfinite")).take, U32, U16)
    if (source.itemsize, to.itemsize) == (2, 1):
        op.need("satfinite")
        return operation(op, lambda a: narrow(a.view(source).astype(F32), to, True).view(U16), U16, U32)
    raise unsupported(op.statement.opcode)


def _from_four_bits(op: Decoding) -> Step:
    """A byte's upper four bits go to the upper half. e2m1 has no infinity or NaN (§5.2.3)."""
    op.need("rn"), op.need("e2m1x2")
    values = np.arange(16, dtype=U8).view(E2M1).astype(F32).astype(PAIRS[op.need("f16x2", "bf16x2")])
    codes = np.arange(256)
    table = np.stack([values[codes & 15], values[codes >> 4]], axis=1).view(U32).ravel()
    return operation(op, table.take, U32, U8)


def _from_fixed_point(op: Decoding) -> Step:
    """s2f6 is int8 over 64 (§5.2.4). Each half of the result has its own ue8m0 scale, in which 255 is NaN."""
    if not op.statement.opcode.endswith("bf16x2.s2f6x2"):
        raise unsupported(op.statement.opcode)
    op.need("rn"), op.need("bf16x2"), op.need("scaled::n2::ue8m0")
    saturate = op.flag("satfinite")
    values, exponents = np.arange(256, dtype=U8).view(np.int8) / 64, np.arange(256)[:, None]
    with np.errstate(over="ignore", invalid="ignore"):
        products = np.where(exponents == 255, np.nan, values * 2.0 ** (exponents - 127)).astype(F32)
        table = narrow(products, PAIRS["bf16x2"], saturate).view(U16)
    return operation(op, lambda a, scales: table[scales.view(U8), a.view(U8)].view(U32), U32, U16, U16)


@functools.cache
def _widening_table(source: np.dtype, to: np.dtype, saturate: bool) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return narrow(np.arange(1 << 16, dtype=U16).view(source).astype(F32), to, saturate).view(U32)
