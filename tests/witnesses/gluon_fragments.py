"""Which register of which thread holds which element, for TMEM loads and stores, `ldmatrix` and `stmatrix`.

A tile goes in by one instruction and comes out by another, since the same layout twice would cancel.
"""

from functools import partial

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell

from tests.witnesses.gluon_tiles import offsets, write
from tests.witnesses.trial import Answer, integers
from tests.witnesses.triton_launch import compile_trial


@gluon.jit
def through_tmem(x, y, M: gl.constexpr, N: gl.constexpr, FIRST: gl.constexpr, SECOND: gl.constexpr):
    tile = blackwell.allocate_tensor_memory(gl.int32, [M, N], blackwell.TensorMemoryLayout((M, N), 1))
    first: gl.constexpr = tile.get_reg_layout(instr_variant=FIRST)
    second: gl.constexpr = tile.get_reg_layout(instr_variant=SECOND)
    tile.store(gl.load(x + offsets(M, N, first)))
    write(y, tile.load(second))
    tile.store(gl.load(x + M * N + offsets(M, N, second)))
    write(y + M * N, tile.load(first))


def tmem_crossing(rows, columns, first, second):
    x = integers(2, rows, columns, below=2**30).int()
    y = torch.empty_like(x)
    constants = {"M": rows, "N": columns, "FIRST": first, "SECOND": second}
    return compile_trial(through_tmem, {"x": x, "y": y}, constants, [Answer(y, x)])


@gluon.jit
def through_shared(x, y, M: gl.constexpr, N: gl.constexpr, IN: gl.constexpr, SHARED: gl.constexpr, OUT: gl.constexpr):
    tile = gl.allocate_shared_memory(x.dtype.element_ty, [M, N], SHARED, gl.load(x + offsets(M, N, IN)))
    write(y, tile.load(OUT))


def matrix_crossing(dtype, rows, transposed, stores):
    """Each warp has `rows` × 16 bytes in the layout of `mma.sync`'s fragments, which Triton moves with these."""
    per_word, columns = 4 // dtype.itemsize, 16 // dtype.itemsize
    in_word = [[0, 1], [0, 2]][: per_word // 2]
    registers = [*in_word, *([8 << i, 0] for i in range((rows // 8).bit_length() - 1))]
    lanes = [[0, per_word], [0, 2 * per_word], [1, 0], [2, 0], [4, 0]]
    shape = [4 * rows, columns]
    fragments = gl.DistributedLinearLayout(registers, lanes, [[rows, 0], [2 * rows, 0]], [], shape)
    plain = gl.BlockedLayout([1, 1], [8, 4], [4, 1], [1, 0])
    x = integers(*shape, below=128).to(dtype)
    y = torch.empty_like(x)
    constants = {
        "M": shape[0],
        "N": columns,
        "IN": fragments if stores else plain,
        "SHARED": gl.SwizzledSharedLayout(1, 1, 1, [0, 1] if transposed else [1, 0]),
        "OUT": plain if stores else fragments,
    }
    return compile_trial(through_shared, {"x": x, "y": y}, constants, [Answer(y, x)])


WITNESSES = {
    **{
        f"tmem-{shape}-x{repeats}": partial(tmem_crossing, 128, columns * repeats, shape, "32x32b")
        for shape, columns in (("16x64b", 2), ("16x128b", 4), ("16x256b", 8))
        for repeats in (1, 2, 4, 8, 16, 32)
        if columns * repeats <= 64
    },
    **{
        f"tmem-16x32bx2-x{repeats}": partial(tmem_crossing, 64, 2 * repeats, "32x32b", "16x64b")
        for repeats in (1, 2, 4, 8, 16, 32)
    },
    **{
        f"{name}-b16-x{count}{'-trans' * transposed}": partial(
            matrix_crossing, torch.float16, 8 * count, transposed, stores
        )
        for name, stores in (("ldmatrix", False), ("stmatrix", True))
        for count in (1, 2, 4)
        for transposed in (False, True)
    },
    **{
        f"ldmatrix-b8-x{count}-trans": partial(matrix_crossing, torch.int8, 16 * count, True, False) for count in (1, 2)
    },
}
