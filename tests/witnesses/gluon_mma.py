"""One product for each operand layout.

Threads write the operands at addresses that Triton works out, so no rule of TMA can cancel a wrong rule of the MMA.
"""

from functools import partial

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell
from triton.experimental.gluon.language.nvidia.blackwell import TensorMemoryLayout, mbarrier

from tests.witnesses.gluon_tiles import by_rows, offsets, write
from tests.witnesses.trial import Answer, integers
from tests.witnesses.triton_launch import TYPE_NAMES, compile_trial


@gluon.jit
def operand(pointer, PLAN: gl.constexpr):
    """[M or N, K]."""
    rows: gl.constexpr = PLAN[0]
    columns: gl.constexpr = PLAN[1]
    dtype: gl.constexpr = pointer.dtype.element_ty
    if PLAN[2] is None:
        tile = blackwell.allocate_tensor_memory(dtype, [rows, columns], PLAN[3])
        tile.store(gl.load(pointer + offsets(rows, columns, tile.get_reg_layout())))
    else:
        tile = gl.allocate_shared_memory(
            dtype, [rows, columns], PLAN[3], gl.load(pointer + offsets(rows, columns, PLAN[2]))
        )
    return tile


@gluon.jit
def multiply(a, b, c, A: gl.constexpr, B: gl.constexpr, D: gl.constexpr, A_T: gl.constexpr, B_T: gl.constexpr):
    done = mbarrier.allocate_mbarrier()
    mbarrier.init(done, 1)
    a_stored, b_stored = operand(a, A), operand(b, B)
    a_tile = a_stored.permute((1, 0)) if A_T else a_stored
    b_tile = b_stored if B_T else b_stored.permute((1, 0))
    total = blackwell.allocate_tensor_memory(c.dtype.element_ty, [a_tile.shape[0], b_tile.shape[1]], D)
    blackwell.fence_async_shared(cluster=D.two_ctas)
    if D.two_ctas:
        blackwell.cluster.barrier()
    blackwell.tcgen05_mma(a_tile, b_tile, total, use_acc=False, mbarriers=[done])
    mbarrier.wait(done, 0)
    write(c, total.load())


def _core_matrices(stored):
    """Blocks of 8 rows × 16 bytes, one after another. Triton finds the descriptor's strides from this."""
    rows, columns = ([1 << bit for bit in range(size.bit_length() - 1)] for size in stored.shape)
    down, along = [[row, 0] for row in rows], [[0, column] for column in columns]
    in_block = columns.index(16 // stored.itemsize)
    return gl.SharedLinearLayout([*along[:in_block], *down[:3], *along[in_block:], *down[3:]])


def stored_operand(matrix, dtype, place, pair):
    """The operand as it lies in memory, and how the kernel brings it there. A pair splits M, and N of B."""
    major, swizzle = place.rstrip("0123456789"), int(place.lstrip("TEKMN") or 0)
    stored = (matrix.T if major == "MN" else matrix).contiguous().to(dtype)
    ctas = [[0, 1] if major == "MN" else [1, 0]] * pair
    if place == "TMEM":
        block = (len(matrix) >> pair, matrix.shape[1])
        return stored, (*stored.shape, None, TensorMemoryLayout(block, 1, ctas, pair))
    row_bytes = stored.shape[1] * dtype.itemsize >> (pair and major == "MN")
    shared = gl.NVMMASharedLayout(swizzle, 8 * dtype.itemsize, cga_layout=ctas) if swizzle else _core_matrices(stored)
    return stored, (*stored.shape, by_rows(dtype.itemsize, row_bytes, ctas), shared)


def product(dtype, ctas, m, a_place, b_place):
    """A place is TMEM, or the major dimension and the swizzle's bytes."""
    pair, k = ctas == 2, 128 // dtype.itemsize
    # Two swizzle atoms along N where they fit, so that the step between them matters.
    n = min(256, ctas * max(32, 2 * int(b_place[2:]) // dtype.itemsize if b_place.startswith("MN") else 0))
    a, b = integers(m, k, below=5), integers(n, k, below=5, seed=1)
    c = torch.empty(m, n, dtype=torch.int32 if dtype is torch.int8 else torch.float32)
    (a_stored, a_plan), (b_stored, b_plan) = (
        stored_operand(a, dtype, a_place, pair),
        stored_operand(b, dtype, b_place, pair),
    )
    constants = {
        "A": a_plan,
        "B": b_plan,
        "D": TensorMemoryLayout((m // ctas, n), 1, [[1, 0]] * pair, pair),
        "A_T": a_place.startswith("MN"),
        "B_T": b_place.startswith("MN"),
    }
    arguments = {"a": a_stored, "b": b_stored, "c": c}
    return compile_trial(multiply, arguments, constants, [Answer(c, a @ b.T)], num_ctas=ctas)


BF16, F16, E4M3 = torch.bfloat16, torch.float16, torch.float8_e4m3fn
SHARED = [f"{major}{swizzle}" for major in ("K", "MN") for swizzle in (0, 32, 64, 128)]

CASES = [
    # dtype, CTAs, M, A, B
    *[(BF16, 1, 128, "TMEM", b) for b in SHARED],
    *[(F16, 1, 128, "TMEM", b) for b in ("K128", "MN32", "MN64", "MN128")],
    *[(BF16, 1, 128, a, "K128") for a in SHARED],
    *[(dtype, 1, m, "K128", "K128") for dtype in (F16, E4M3, torch.int8) for m in (64, 128)],
    *[(dtype, 1, 128, "MN128", "K128") for dtype in (F16, torch.int8)],
    (BF16, 1, 64, "K128", "K128"),
    (BF16, 1, 64, "TMEM", "MN128"),
    *[(E4M3, 1, 128, "TMEM", b) for b in ("K64", "K128", "MN0", "MN32", "MN128")],
    *[(E4M3, 1, 64, "TMEM", b) for b in ("K64", "K128", "MN128")],
    *[(E4M3, 1, m, "K64", "MN128") for m in (64, 128)],
    (E4M3, 1, 128, "MN128", "K32"),
    (torch.float8_e5m2, 1, 128, "K64", "MN64"),
    (torch.float32, 1, 128, "K128", "K128"),
    *[(dtype, 2, 128, "K128", "K128") for dtype in (BF16, F16, torch.int8)],
    *[(dtype, 2, 256, "K128", "K128") for dtype in (BF16, F16, E4M3, torch.int8)],
    *[(dtype, 2, 256, "MN128", "K128") for dtype in (BF16, F16)],
    *[(dtype, 2, 256, "TMEM", b) for dtype in (BF16, F16) for b in ("MN64", "MN128")],
    (BF16, 2, 256, "TMEM", "K128"),
    (E4M3, 2, 256, "K64", "K64"),
    *[(E4M3, 2, 256, "TMEM", b) for b in ("MN32", "MN64")],
    *[(dtype, 2, 128, "K128", "MN128") for dtype in (E4M3, BF16, F16)],
]


def _name(dtype, ctas, m, a_place, b_place):
    return f"mma-{TYPE_NAMES[dtype]}-{'pair-' * (ctas - 1)}M{m}-{a_place}-{b_place}"


WITNESSES = {_name(*case): partial(product, *case) for case in CASES}
