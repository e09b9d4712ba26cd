"""Floating-point arithmetic: fp32 (ISA §9.7.3), half precision (§9.7.4) and mixed precision (§9.7.5).

Approximate instructions return the correctly rounded result, which is within every bound that the ISA gives them.
"""

import functools
from collections.abc import Callable

import numpy as np

from ptxcheck.faults import unsupported
from ptxcheck.instructions import integer
from ptxcheck.instructions.decoding import Decoding, handles, operation
from ptxcheck.machine.warp import Step
from ptxcheck.numerics import (
    F32,
    F64,
    FLOATS,
    INTEGERS,
    PAIRS,
    U32,
    add_rounding_down,
    flush,
    fused_multiply_add,
    unsigned,
)

Function = Callable[..., np.ndarray]

_TYPES = FLOATS | {name: PAIRS[name] for name in ("f16x2", "bf16x2", "f32x2")}
_BINARY = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}
_UNARY: dict[str, Function] = {
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "ex2": np.exp2,
    "lg2": np.log2,
    "tanh": np.tanh,
    "sin": np.sin,
    "cos": np.cos,
}


def _lanewise(op: Decoding, make: Callable[[np.dtype], Function], arity: int) -> Step:
    """Apply `make(element type)` to scalars or to packed pairs, with `.ftz` where it is asked for."""
    name = op.need(*_TYPES)
    element, function = _TYPES[name], make(_TYPES[name])
    if op.flag("ftz"):
        if element != F32:
            raise unsupported(".ftz on 16-bit values")
        plain = function
        function = lambda *values: flush(plain(*map(flush, values)))  # noqa: E731
    if name in PAIRS:
        packed = unsigned(2 * element.itemsize)
        return operation(
            op, lambda *ab: function(*[v.view(element) for v in ab]).view(packed), packed, *[packed] * arity
        )
    if element == F32 and arity > 1 and (half := op.choose(("f16", "bf16"))):  # all sources but the last are 16-bit
        sources = [*[FLOATS[half]] * (arity - 1), F32]
        return operation(op, lambda *values: function(*[value.astype(F32) for value in values]), F32, *sources)
    return operation(op, function, element, *[element] * arity)


@handles("add", "sub", "mul", "div")
def binary(op: Decoding) -> Step:
    """NumPy works 16-bit values in fp32, which is wide enough for the second rounding to change nothing."""
    if op.has(INTEGERS):
        return integer.arithmetic(op)
    if op.name == "add" and op.has(("f32", "f32x2")) and op.flag("rm"):
        return _lanewise(op, lambda _: add_rounding_down, 2)
    op.choose(("rn", "approx", "full") if op.name == "div" else ("rn",))
    return _lanewise(op, lambda _: _BINARY[op.name], 2)


@handles("fma", "mad")
def multiply_add(op: Decoding) -> Step:
    if op.name == "mad" and op.has(INTEGERS):
        return integer.arithmetic(op)
    op.need("rn")
    return _lanewise(op, lambda dtype: functools.partial(fused_multiply_add, dtype=dtype), 3)


@handles("neg", "abs")
def sign(op: Decoding) -> Step:
    if op.has(INTEGERS):
        return integer.arithmetic(op)
    return _lanewise(op, lambda _: np.negative if op.name == "neg" else np.abs, 1)


@handles("min", "max")
def extreme(op: Decoding) -> Step:
    """A NaN loses, unless `.NaN` is given. `.xorsign.abs` compares magnitudes, and gives the sign of the product."""
    if op.has(INTEGERS):
        return integer.arithmetic(op)
    pair = ((np.fmin, np.fmax), (np.minimum, np.maximum))[op.flag("NaN")][op.name == "max"]
    if op.flag("xorsign"):
        op.need("abs")
        return _lanewise(op, lambda _: lambda a, b: pair(np.abs(a), np.abs(b)) * _sign(a) * _sign(b), 2)
    arity = 3 if len(op.statement.operands) == 4 else 2
    return _lanewise(op, lambda _: pair if arity == 2 else lambda a, b, c: pair(pair(a, b), c), arity)


def _sign(values: np.ndarray) -> np.ndarray:
    return np.where(np.signbit(values), -1, 1).astype(values.dtype)


@handles(*_UNARY)
def transcendental(op: Decoding) -> Step:
    op.need("approx", "rn")
    function = _UNARY[op.name]
    return _lanewise(op, lambda dtype: lambda a: function(a.astype(F64)).astype(dtype), 1)


@handles("copysign")
def copy_sign(op: Decoding) -> Step:
    op.need("f32")
    return operation(op, lambda a, b: a & 0x80000000 | b & 0x7FFFFFFF, U32, U32, U32)
