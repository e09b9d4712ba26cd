"""The product on a merged input, which comes all at once and some time after the launch.

Its weights wait for it on the SM, and all but the last slab in TMEM. An MMA on few tokens takes
less than half as long from there. A CTA has one item, so no ring has a second lap of tokens.
"""

from cutlass import Int32

from cute_kernels.kernels.common.converter import SwizzledTile
from cute_kernels.kernels.common.gemm.config import ROWS, SLAB
from cute_kernels.kernels.common.gemm.cta import CtaWork
from cute_kernels.kernels.sm100.gemm.config import PARKED_SLABS
from cute_kernels.kernels.sm100.gemm.cta import Cta
from cute_kernels.pipelines.loops import nonempty_range
from cute_kernels.pipelines.roles import thread_in_group
from cute_kernels.pipelines.sm100 import mma, tmem


def park_weights(cta: Cta) -> None:
    """The epilogue warps do this, having nothing else to do yet. Thread t takes row t to lane t."""
    for slab in nonempty_range(0, PARKED_SLABS):
        with cta.weights.wait() as stage:
            words = SwizzledTile(stage.address, SLAB).load(thread_in_group(), SLAB)
        tmem.store(cta.widened.base + slab * mma.TMEM_COLUMNS, words)
    cta.widened.hand_over(wait=False)


def multiply_parked(cta: Cta, work: CtaWork) -> None:
    """Nothing is filled twice, so the MMA issuer hands back no stage."""
    parked = cta.widened.peek().address
    last_slab = cta.weights.peek_at(Int32(PARKED_SLABS))
    dtype = mma.input_type(cta.config.dtype)
    stride = cta.activations.stride
    sums = cta.accumulators.base
    tokens = cta.activations.peek().address
    deep = mma.KMajor(tokens, next_tile_bytes=stride)
    depth = range(PARKED_SLABS * mma.DEPTH)
    mma.multiply(sums, mma.InTmem(parked), deep, dtype, ROWS, work.item.n, False, depth=depth)
    rest = mma.KMajor(tokens + PARKED_SLABS * stride)
    mma.multiply(sums, mma.KMajor(last_slab), rest, dtype, ROWS, work.item.n, True)
    cta.accumulators.hand_over(wait=False)
