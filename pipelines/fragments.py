"""Products by one warp, with every operand in its registers: `mma.sync`, `ldmatrix`, `stmatrix`.

A step is sums[16, 8] += a[16, depth] · b[8, depth]ᵀ over 32 bytes of depth. Lane 4g + t holds these
fragments (§9.7.14.5):

    a     four words: bytes 4t to 4t + 3 of rows g and g + 8, and then the same from byte 16 on
    b     two words: the same bytes of row g
    sums  four values: columns 2t and 2t + 1 of row g, and then of row g + 8

Tiles in shared memory are given as a function from a row and a byte to their address.
"""

from collections.abc import Callable, Sequence
from typing import Any

import cutlass.cute as cute
import torch
from cutlass import Float16, Int32, Numeric, dsl_user_op, select_
from cutlass.experimental import primitives

from cute_kernels.pipelines.convert import widen
from cute_kernels.pipelines.memory import shared_pointer, vector

M = 16
N = 8
STEP_BYTES = 32
_QUAD = 4  # lanes that share a row

Words = Sequence[Int32]
Tile = Callable[[Int32, Int32], Int32]

_FORMS = {
    torch.float16: "m16n8k16.row.col.f32.f16.f16.f32",
    torch.bfloat16: "m16n8k16.row.col.f32.bf16.bf16.f32",
    torch.float8_e4m3fn: "m16n8k32.row.col.f32.e4m3.e4m3.f32",
    torch.int8: "m16n8k32.row.col.satfinite.s32.s8.s8.s32",
}
_OPERANDS = (
    "{ {$w0}, {$w1}, {$w2}, {$w3} }, "  # the new sums
    "{ {$r0}, {$r1}, {$r2}, {$r3} }, "  # a
    "{ {$r4}, {$r5} }, "  # b
    "{ {$r6}, {$r7}, {$r8}, {$r9} }"  # the old sums
)


@dsl_user_op
def multiply(
    sums: Sequence[Numeric],
    a: Words,
    b: Words,
    dtype: torch.dtype,
    *,
    loc: Any = None,
    ip: Any = None,
) -> list[Numeric]:
    """Return the sums after one more step. They are fp32, or int32 for int8."""
    results = cute.arch.inline_ptx(
        f"mma.sync.aligned.{_FORMS[dtype]} {_OPERANDS};",
        write_only_types=[sums[0].dtype] * len(sums),
        read_only_args=[*a, *b, *sums],
        loc=loc,
    )
    return list(results)


def own_row() -> Int32:
    """Return g, the first of this lane's two rows of a step's sums."""
    return cute.arch.lane_idx() >> 2


def own_column() -> Int32:
    """Return 2t, the first of this lane's two columns of a step's sums."""
    return 2 * (cute.arch.lane_idx() & 3)


@dsl_user_op
def load(row: Int32, transposed: bool = False, *, loc: Any = None, ip: Any = None) -> list[Int32]:
    """Load four 8×8 matrices of 16-bit items, and give each lane a word of each.

    Lane 8m + r gives the address of row r of matrix m.
    """
    layout = primitives.MMALayout.COL if transposed else primitives.MMALayout.ROW
    return list(primitives.ldmatrix(shared_pointer(row), 4, layout, loc=loc).to_elements())


@dsl_user_op
def store(row: Int32, words: Words, *, loc: Any = None, ip: Any = None) -> None:
    """Store matrices from the registers that `load` would fill."""
    primitives.stmatrix(shared_pointer(row), list(words), primitives.MMALayout.ROW, loc=loc)


@dsl_user_op
def load_a(tile: Tile, row: int | Int32, byte: int, *, loc: Any = None, ip: Any = None) -> Words:
    """Load 16 rows from `row` on, as the a of the step that starts at `byte`."""
    # Matrices 0 and 1 are the rows' first 16 bytes, and 2 and 3 their second.
    lane = cute.arch.lane_idx()
    lane_row = row + (lane & 15)
    lane_byte = byte + (lane & 16)
    return load(tile(lane_row, lane_byte), loc=loc)


@dsl_user_op
def load_b(
    tile: Tile, row: int | Int32, byte: int, *, loc: Any = None, ip: Any = None
) -> list[Words]:
    """Load two b operands: 8 rows from `row` on, and the next 8."""
    # Matrices 0 and 1 are the two 16-byte halves of the first 8 rows, and 2 and 3 of the next 8.
    lane = cute.arch.lane_idx()
    lane_row = row + (lane & 7) + (lane >> 4 << 3)
    lane_byte = byte + 2 * (lane & 8)
    words = load(tile(lane_row, lane_byte), loc=loc)
    return [words[:2], words[2:]]


def widened(operand: Words, stored: torch.dtype) -> list[Words]:
    """Turn an 8-bit a or b into the fp16 operands of two steps, exactly.

    A lane keeps its own four bytes, so a step has its 16 channels in the order
    0 1 4 5 8 9 12 13 2 3 6 7 10 11 14 15. That is harmless if the other operand has the same order:
    if it was widened too, or stored by `in_widened_order`.
    """
    middle = len(operand) // 2
    steps = []
    for half in (operand[:middle], operand[middle:]):
        pairs = widen(vector(half), stored, Float16).to_elements()
        steps.append(in_widened_order(pairs))
    return steps


def in_widened_order(pairs: Words) -> Words:
    return [*pairs[::2], *pairs[1::2]]


def row_of_sums(
    upper: Sequence[Numeric], lower: Sequence[Numeric], lane: Int32, g: Int32, which: Int32
) -> list[Numeric]:
    """Gather all eight columns of one row of two steps' sums into this lane.

    Lanes 4g to 4g + 3 share four rows, and this lane gets the one numbered `which`. Each of the 32
    rows must be wanted by one lane. In round j, lane 4g + t sends its part of row number t ^ j.
    """
    columns = []
    for parity in range(2):
        own = [upper[parity], upper[2 + parity], lower[parity], lower[2 + parity]]
        received = [
            cute.arch.shuffle_sync(value, _QUAD * g + (which ^ j))
            for j, value in enumerate(_swapped(own, lane))
        ]
        columns.append(_swapped(received, which))
    even, odd = columns
    return [value for pair in zip(even, odd, strict=True) for value in pair]


def _swapped(values: Sequence[Numeric], index: Int32) -> Sequence[Numeric]:
    """Return values[i ^ index] for each i below four, by selects: registers cannot be indexed."""
    for bit in (1, 2):
        values = [
            type(value)(select_((index & bit) != 0, values[i ^ bit], value))
            for i, value in enumerate(values)
        ]
    return values
