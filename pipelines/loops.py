"""Run-time loops for plain Python functions, which the DSL does not rewrite as it does `cute.jit`s.

A Python variable carries nothing from one iteration to the next. Use `memory.Registers` for that.
"""

from collections.abc import Iterator

import cutlass.cute as cute
from cutlass import Int32, LoopUnroll, for_generate, yield_out
from cutlass._mlir import ir
from cutlass._mlir.dialects import llvm

ONCE_MARK = "// a loop of one round"  # in the PTX, for whoever counts branches that are never taken


def plain_range(first: int | Int32, end: int | Int32, step: int | Int32 = 1) -> Iterator[Int32]:
    """Loop at run time. The body is traced once, and is not unrolled."""
    for index in for_generate(Int32(first), Int32(end), Int32(step), unroll=LoopUnroll(count=1)):
        yield Int32(index)
        yield_out()


def nonempty_range(first: int | Int32, end: int | Int32, step: int | Int32 = 1) -> Iterator[Int32]:
    """Loop over a range that is known not to be empty, so that it needs no test on the way in."""
    is_nonempty = Int32(first) < Int32(end)
    llvm.intr_assume(is_nonempty.ir_value(), [], ir.DenseI32ArrayAttr.get([]))
    return plain_range(first, end, step)


def after(index: Int32, value: Int32) -> Int32:
    """Return the value, made to depend on a loop's index, which must not be negative.

    Addresses that follow from it then stay in the loop. Hoisted out, they would hold registers
    throughout, and spill.
    """
    code = "shr.u32 {$w0}, {$r0}, 31;"  # zero, though the compiler cannot tell
    return value + cute.arch.inline_ptx(code, write_only_types=[Int32], read_only_args=[index])


def once(index: Int32) -> Iterator[Int32]:
    """Make a loop of one round, into and out of which the assembler moves no instruction.

    `index` is that of the loop around it, as for `after`.
    """
    code = f"shr.u32 {{$w0}}, {{$r0}}, 31; {ONCE_MARK}\n"
    zero = cute.arch.inline_ptx(code, write_only_types=[Int32], read_only_args=[index])
    return nonempty_range(0, zero + 1)


def lane_after(index: Int32) -> Int32:
    return after(index, cute.arch.lane_idx())
