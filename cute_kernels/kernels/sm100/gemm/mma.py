"""The warp that issues MMAs. In a pair, only the leader's does."""

from contextlib import nullcontext
from functools import partial
from typing import Any

from cutlass import Boolean, Int32, if_generate

from cute_kernels.kernels.common.gemm.config import CHAIN_SLAB, PAIR, ROWS, SHORT_TOKENS, SLAB
from cute_kernels.kernels.common.gemm.cta import CtaWork
from cute_kernels.kernels.common.gemm.parts import Product
from cute_kernels.kernels.sm100.gemm.config import WIDENED_HALVES
from cute_kernels.kernels.sm100.gemm.cta import Cta
from cute_kernels.kernels.sm100.gemm.parked import multiply_parked
from cute_kernels.kernels.sm100.gemm.scale_factors import multiply_scaled
from cute_kernels.pipelines.parties import Stage
from cute_kernels.pipelines.sm100 import mma


def issue_mmas(cta: Cta) -> None:
    if_generate(cta.side == 0, partial(_multiply_all, cta))


def _multiply_all(cta: Cta) -> None:
    for work in cta.all_work(side=0):
        with cta.chains[work.chain].wait() if work.product.chained else nullcontext() as chain:
            for _ in work.passes():
                _multiply_pass(cta, work, chain)


def _multiply_pass(cta: Cta, work: CtaWork, chain: Stage | None) -> None:
    multiply_slab = _multiply_widened_slab if cta.config.widened else _multiply_slab
    if cta.config.parks_weights:
        multiply_parked(cta, work)
    elif cta.config.scales_in_mma:
        multiply_scaled(cta, work)
    elif cta.config.scales_each_slab and not work.product.chained:
        # The scales change with the slab, so each gets an accumulator, and the epilogue adds them.
        for slab in work.slabs():
            with cta.accumulators.acquire() as accumulator:
                multiply_slab(cta, work, slab, chain, [accumulator], accumulate=False)
    else:
        with cta.accumulators.acquire_several(len(work.products)) as accumulators:
            for slab in work.slabs():
                accumulate = slab > work.first_slab
                multiply_slab(cta, work, slab, chain, accumulators, accumulate)


def _multiply_slab(
    cta: Cta,
    work: CtaWork,
    slab: Int32,
    chain: Any,
    accumulators: list[Stage],
    accumulate: bool | Boolean,
) -> None:
    """One stage of activations meets a stage of weights for each joined product."""
    ring = cta.widened if cta.config.dequantised else cta.weights
    issue = _issue_from_tmem if cta.config.dequantised else _issue
    with nullcontext() if work.product.chained else cta.activations.wait() as stage:
        tokens = cta.chain_slab(chain.address, slab) if stage is None else stage.address
        for product, accumulator in zip(work.products, accumulators, strict=True):
            with ring.wait() as weights:
                issue(cta, work, product, accumulator.address, weights.address, tokens, accumulate)


def _issue(
    cta: Cta,
    work: CtaWork,
    product: Product,
    accumulator: Int32,
    weights_at: Int32,
    tokens_at: Int32,
    accumulate: bool | Boolean,
) -> None:
    config = cta.config
    tokens = mma.KMajor(tokens_at)
    # An NMajor tile's width counts 16-bit elements, whatever its type.
    weights = mma.NMajor(weights_at, SLAB // 2) if config.transposed else mma.KMajor(weights_at)
    if config.transposed_chain and product.chained:
        weights = mma.NMajor(weights_at, CHAIN_SLAB, tiles=ROWS // CHAIN_SLAB)
    dtype = mma.input_type(work.weight_type)
    multiply = partial(
        mma.multiply, accumulator, dtype=dtype, accumulate=accumulate, pair=config.pair
    )
    if config.tokens_on_m and not product.chained:
        tokens_on_m = partial(multiply, tokens, weights, n=PAIR * product.rows)
        whole = partial(tokens_on_m, m=PAIR * ROWS)
        short = partial(tokens_on_m, m=PAIR * SHORT_TOKENS)
        if_generate(work.item.n > SHORT_TOKENS, whole, short)
    else:
        multiply(weights, tokens, m=config.sides * ROWS, n=config.sides * work.item.n)


def _issue_from_tmem(
    cta: Cta,
    work: CtaWork,
    product: Product,
    accumulator: Int32,
    weights_at: Int32,
    tokens_at: Int32,
    accumulate: bool | Boolean,
) -> None:
    """A dequantised slab meets two tiles of tokens. A chained product's always had 16 bits."""
    config = cta.config
    tiles = 1 if product.chained else config.tiles_per_slab
    mma.multiply(
        accumulator,
        mma.InTmem(weights_at),
        mma.KMajor(tokens_at, next_tile_bytes=cta.operator.schedule.n * SLAB),
        dtype=mma.input_type(config.dtype),
        m=config.sides * ROWS,
        n=config.sides * work.item.n,
        accumulate=accumulate,
        depth=range(tiles * mma.DEPTH),
        pair=config.pair,
    )


def _multiply_widened_slab(
    cta: Cta,
    work: CtaWork,
    slab: Int32,
    chain: Any,
    accumulators: list[Stage],
    accumulate: bool | Boolean,
) -> None:
    """The same from the `widened` ring. A chained product's slab had 16 bits, and fills half."""
    (accumulator,) = accumulators
    chained = work.product.chained
    with cta.widened.wait() as stage:
        for half in range(1 if chained else WIDENED_HALVES):
            weights = mma.InTmem(stage.address + half * mma.TMEM_COLUMNS)
            if chained:
                tokens = mma.KMajor(cta.chain_slab(chain.address, slab))
            else:
                tokens = mma.KMajor(cta.widened_tokens(stage, half))
            mma.multiply(
                accumulator.address,
                weights,
                tokens,
                dtype=mma.input_type(cta.config.dtype),
                m=ROWS,
                n=work.item.n,
                accumulate=accumulate if half == 0 else True,
            )
