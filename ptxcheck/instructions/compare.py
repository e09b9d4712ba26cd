"""Comparison and selection (ISA §9.7.6)."""

from collections.abc import Callable

import numpy as np

from ptxcheck.instructions.decoding import Decoding, elements, elementwise, handles, operation, reader, writer
from ptxcheck.machine.warp import Step, Warp
from ptxcheck.numerics import PRED, SCALARS

_TESTS: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    **dict.fromkeys(("lt", "lo"), np.less),
    **dict.fromkeys(("le", "ls"), np.less_equal),
    **dict.fromkeys(("gt", "hi"), np.greater),
    **dict.fromkeys(("ge", "hs"), np.greater_equal),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}
_COMBINE = {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor}


@handles("setp")
def set_predicate(op: Decoding) -> Step:
    name, dtype, combine = op.need(*_TESTS), op.pick(SCALARS), op.choose(_COMBINE)
    test = np.not_equal if name == "ne" and dtype.kind in "iu" else _TESTS[name]
    destinations, a, b, *c = op.operands(4 if combine else 3)
    writers, read_a, read_b = (
        [writer(each, PRED) for each in elements(destinations)],
        reader(a, dtype),
        reader(b, dtype),
    )
    if not combine and len(writers) == 1:
        return elementwise(test, writers[0], read_a, read_b)
    read_c = reader(c[0], PRED) if c else None

    def run(warp: Warp) -> None:
        result = test(read_a(warp), read_b(warp))
        results = [_COMBINE[combine](r, read_c(warp)) if combine and read_c else r for r in (result, ~result)]
        for write, value in zip(writers, results, strict=False):
            write(warp, value)

    return run


def _choose(a: np.ndarray, b: np.ndarray, condition: np.ndarray) -> np.ndarray:
    return np.where(condition, a, b)


@handles("selp")
def select(op: Decoding) -> Step:
    dtype = op.pick(SCALARS)
    return operation(op, _choose, dtype, dtype, dtype, PRED)
