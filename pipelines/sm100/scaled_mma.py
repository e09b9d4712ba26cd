"""A CTA pair's product of e4m3 tiles whose rows the tensor cores scale by powers of two.

The scales are ue8m0 bytes in TMEM (§9.7.16.10.7). Row r of an operand has the word in column r / 32
and lane r % 32, and each quarter of the lanes holds a copy. An MMA names the byte that it takes, so
a word serves four products. Each CTA has the scales of its own 128 rows of a, and of all of b.
"""

from collections.abc import Sequence
from typing import Any

import cutlass.cute as cute
from cutlass import BFloat16, Boolean, Int32, dsl_user_op
from cutlass.experimental import primitives

from cute_kernels.pipelines.memory import vector
from cute_kernels.pipelines.sm100 import mma, tmem

WORD_SCALES = 4
A_COLUMNS = 4
B_COLUMNS = 8
COLUMNS = 16  # for both operands' scales, with b's aligned to their number

_M = 256
_STEPS = 4  # instructions for 128 bytes of depth

# The instruction descriptor (§9.7.16.4.2). Zeros elsewhere stand for K-major e4m3 operands.
_B_BYTE_BIT = 4
_N_BIT = 17  # N / 8
_UE8M0_BIT = 23
_M_BIT = 27  # M / 128
_A_BYTE_BIT = 29


def store_scales(scales: Int32, of_a: Sequence[Int32], of_b: Sequence[Int32]) -> None:
    """Four warps each write a copy. Lane l gives the words of rows l, l + 32, and so on."""
    tmem.store(scales, vector(of_a), wait=False)
    tmem.store(scales + COLUMNS - B_COLUMNS, vector(of_b))


@dsl_user_op
def multiply(
    accumulator: Int32,
    a: mma.KMajor,
    b: mma.KMajor,
    scales: Int32,
    byte: Int32,
    n: int | Int32,
    accumulate: bool | Boolean,
    *,
    loc: Any = None,
    ip: Any = None,
) -> None:
    """As `mma.multiply` for a pair with m = 256. A row has one scale for the whole depth."""
    shape = (_M >> 7 << _M_BIT) | (Int32(n) >> 3 << _N_BIT)
    instruction = shape | (1 << _UE8M0_BIT) | (byte << _A_BYTE_BIT) | (byte << _B_BYTE_BIT)

    tmem.fence_after_sync(loc=loc)
    with cute.arch.elect_one():
        for step in range(_STEPS):
            primitives.tcgen05_mma_block_scale(
                "mxf8f6f4",
                "cta_2",
                tmem.pointer(accumulator),
                a.operand(BFloat16, step),  # an 8-bit tile is laid out as a 16-bit one
                b.operand(BFloat16, step),
                instruction,
                accumulate if step == 0 else True,
                scale_a=tmem.pointer(scales),
                scale_b=tmem.pointer(scales + COLUMNS - B_COLUMNS),
                loc=loc,
            )
