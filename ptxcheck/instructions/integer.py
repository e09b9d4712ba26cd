"""Integer arithmetic (ISA §9.7.1), logic and shifts (§9.7.8), and `prmt` (§9.7.9.7)."""

from collections.abc import Callable

import numpy as np

from ptxcheck.faults import unsupported
from ptxcheck.instructions.decoding import Decoding, constant, elementwise, handles, operation, reader, writer
from ptxcheck.machine.warp import Step
from ptxcheck.numerics import BITS, INTEGERS, PRED, U8, U32, U64

_BINARY = {"add": np.add, "sub": np.subtract, "min": np.minimum, "max": np.maximum}
_LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


def arithmetic(op: Decoding) -> Step:
    """The integer forms of the opcodes that `floating` also has."""
    dtype = op.pick(INTEGERS)
    if op.name in ("min", "max") and op.flag("relu"):
        extreme = _BINARY[op.name]
        return operation(op, lambda a, b: np.maximum(extreme(a, b), 0), dtype, dtype, dtype)
    if op.name in _BINARY:
        return operation(op, _BINARY[op.name], dtype, dtype, dtype)
    if op.name in ("neg", "abs"):
        return operation(op, np.negative if op.name == "neg" else np.abs, dtype, dtype)
    if op.name == "div":
        return operation(op, lambda a, b: _unless_by_zero((a - np.fmod(a, b)) // b, b), dtype, dtype, dtype)
    return _multiply(op, dtype)


def _unless_by_zero(result: np.ndarray, divisor: np.ndarray) -> np.ndarray:
    """The ISA leaves division by zero to the machine, so it gives poison."""
    return np.where(divisor == 0, ~divisor, result)


@handles("rem")
def remainder(op: Decoding) -> Step:
    dtype = op.pick(INTEGERS)
    return operation(op, lambda a, b: _unless_by_zero(np.fmod(a, b), b), dtype, dtype, dtype)


def _multiply(op: Decoding, dtype: np.dtype) -> Step:
    part, bits = op.need("lo", "hi", "wide"), 8 * dtype.itemsize
    if part == "wide" and bits == 64:
        raise unsupported("a 128-bit product")
    wide = np.dtype(f"{dtype.kind}{2 * dtype.itemsize}") if bits < 64 else np.dtype(object)
    products: dict[str, Callable[..., np.ndarray]] = {
        "lo": np.multiply,
        "hi": lambda a, b: (a.astype(wide) * b.astype(wide) >> bits).astype(dtype),
        "wide": lambda a, b: a.astype(wide) * b,
    }
    product, result = products[part], wide if part == "wide" else dtype
    if op.name == "mul":
        return operation(op, product, result, dtype, dtype)
    return operation(op, lambda a, b, c: product(a, b) + c, result, dtype, dtype, result)


@handles("and", "or", "xor")
def logic(op: Decoding) -> Step:
    dtype = op.pick(BITS | {"pred": PRED})
    return operation(op, _LOGIC[op.name], dtype, dtype, dtype)


@handles("not")
def invert(op: Decoding) -> Step:
    dtype = op.pick(BITS | {"pred": PRED})
    return operation(op, np.invert, dtype, dtype)


@handles("lop3")
def three_input_logic(op: Decoding) -> Step:
    op.need("b32")
    destination, *sources, table = op.operands(5)
    terms = [row for row in range(8) if constant(table) >> row & 1]

    def look_up(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        result = np.zeros_like(a)
        for row in terms:
            result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return elementwise(look_up, writer(destination, U32), *(reader(source, U32) for source in sources))


@handles("shl", "shr")
def shift(op: Decoding) -> Step:
    """The amount is clamped to the width. NumPy's shifts treat an amount equal to the width as PTX does."""
    dtype, function = op.pick(INTEGERS), np.left_shift if op.name == "shl" else np.right_shift
    width = np.full(32, 8 * dtype.itemsize, U32)
    return operation(op, lambda a, b: function(a, np.minimum(b, width).astype(dtype)), dtype, dtype, U32)


@handles("shf")
def funnel_shift(op: Decoding) -> Step:
    left, clamp, _ = op.need("l", "r") == "l", op.need("clamp", "wrap") == "clamp", op.need("b32")

    def funnel(low: np.ndarray, high: np.ndarray, amount: np.ndarray) -> np.ndarray:
        both, amount = high.astype(U64) << 32 | low, np.minimum(amount, 32) if clamp else amount & 31
        return (both << amount >> 32 if left else both >> amount).astype(U32)

    return operation(op, funnel, U32, U32, U32, U32)


@handles("bfe")
def extract_field(op: Decoding) -> Step:
    dtype = op.pick({name: INTEGERS[name] for name in ("u32", "s32", "u64", "s64")})
    bits = 8 * dtype.itemsize

    def extract(a: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
        spare = (bits - np.minimum(length & 0xFF, bits)).astype(dtype)
        return a >> np.minimum(start & 0xFF, bits).astype(dtype) << spare >> spare

    return operation(op, extract, dtype, dtype, U32, U32)


@handles("bfi")
def insert_field(op: Decoding) -> Step:
    dtype = op.pick({"b32": U32, "b64": U64})

    def insert(field: np.ndarray, base: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
        start = (start & 0xFF).astype(dtype)
        mask = ~(~np.zeros_like(base) << (length & 0xFF).astype(dtype)) << start
        return base & ~mask | field << start & mask

    return operation(op, insert, dtype, dtype, dtype, U32, U32)


@handles("popc", "clz")
def count_bits(op: Decoding) -> Step:
    dtype = op.pick({"b32": U32, "b64": U64})
    count = int.bit_count if op.name == "popc" else lambda value: 8 * dtype.itemsize - value.bit_length()
    return operation(op, lambda a: np.array(list(map(count, a.tolist())), U32), U32, dtype)


@handles("prmt")
def permute_bytes(op: Decoding) -> Step:
    op.need("b32")
    nibbles = np.arange(0, 16, 4, dtype=U32)

    def permute(a: np.ndarray, b: np.ndarray, control: np.ndarray) -> np.ndarray:
        selectors = control[:, None] >> nibbles
        picked = ((b.astype(U64) << 32 | a)[:, None] >> (selectors & 7) * 8).astype(U8)
        return np.where(selectors & 8, (picked >> 7) * 0xFF, picked).view(U32).ravel()

    return operation(op, permute, U32, U32, U32, U32)
