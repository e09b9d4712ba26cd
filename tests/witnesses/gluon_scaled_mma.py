"""Block-scaled products. Every row has its own scale for each 32 of depth, in cells of TMEM that Triton chooses."""

from functools import partial

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell
from triton.experimental.gluon.language.nvidia.blackwell import TensorMemoryLayout, TensorMemoryScalesLayout, mbarrier

from tests.witnesses.gluon_mma import E4M3, operand, stored_operand
from tests.witnesses.gluon_tiles import write
from tests.witnesses.trial import Answer, integers
from tests.witnesses.triton_launch import compile_trial

DEPTH, BLOCK = 128, 32


@gluon.jit
def multiply(
    a, b, a_scale, b_scale, c, A: gl.constexpr, B: gl.constexpr, SA: gl.constexpr, SB: gl.constexpr, D: gl.constexpr
):
    done = mbarrier.allocate_mbarrier()
    mbarrier.init(done, 1)
    a_tile, b_tile = operand(a, A), operand(b, B).permute((1, 0))
    a_scales, b_scales = operand(a_scale, SA), operand(b_scale, SB)
    total = blackwell.allocate_tensor_memory(gl.float32, [a_tile.shape[0], b_tile.shape[1]], D)
    blackwell.fence_async_shared(cluster=D.two_ctas)
    if D.two_ctas:
        blackwell.cluster.barrier()
    blackwell.tcgen05_mma_scaled(
        a_tile, b_tile, total, a_scales, b_scales, "e4m3", "e4m3", use_acc=False, mbarriers=[done]
    )
    mbarrier.wait(done, 0)
    write(c, total.load())


def product(ctas, n):
    """A pair splits A's scales as it does A. Each CTA has all of B's."""
    pair, m = ctas == 2, 128 * ctas
    a, b = integers(m, DEPTH, below=5), integers(n, DEPTH, below=5, seed=1)
    a_power, b_power = (integers(rows, DEPTH // BLOCK, below=3, seed=rows + i) for i, rows in enumerate((m, n)))
    (a_stored, a_plan), (b_stored, b_plan) = (stored_operand(each, E4M3, "K128", pair) for each in (a, b))
    c = torch.empty(m, n)
    arguments = {
        "a": a_stored,
        "b": b_stored,
        "a_scale": (a_power + 127).to(torch.uint8),
        "b_scale": (b_power + 127).to(torch.uint8),
        "c": c,
    }
    constants = {
        "A": a_plan,
        "B": b_plan,
        "SA": (*a_power.shape, None, TensorMemoryScalesLayout([[1, 0]] * pair)),
        "SB": (*b_power.shape, None, TensorMemoryScalesLayout([[0, 0]] * pair)),
        "D": TensorMemoryLayout((128, n), 1, [[1, 0]] * pair, pair),
    }
    a, b = (codes * 2.0 ** power.repeat_interleave(BLOCK, 1) for codes, power in ((a, a_power), (b, b_power)))
    return compile_trial(multiply, arguments, constants, [Answer(c, a @ b.T)], num_ctas=ctas)


WITNESSES = {"scaled-mma-M128": partial(product, 1, 128), "scaled-mma-pair-M256": partial(product, 2, 256)}
