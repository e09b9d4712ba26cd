"""The epilogue warps on tcgen05.

Thread t owns lane t of every accumulator. That is a feature, or a token where a pair has the tokens
on M: pair_epilogue.py has that case.
"""

from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from functools import partial

from cutlass import Float32, Int32, Numeric, if_generate, select_

from cute_kernels.kernels.common.gemm.cta import CtaWork
from cute_kernels.kernels.common.gemm.epilogue import (
    ResultRow,
    finish_feature,
    load_factors,
    start_epilogue,
)
from cute_kernels.kernels.common.gemm.input_warps import stage_context
from cute_kernels.kernels.sm100.gemm.cta import Cta
from cute_kernels.kernels.sm100.gemm.pair_epilogue import finish_token, finish_token_in_blocks
from cute_kernels.kernels.sm100.gemm.parked import park_weights
from cute_kernels.kernels.sm100.gemm.widen import widen_slab
from cute_kernels.pipelines.cluster import COLUMNS
from cute_kernels.pipelines.loops import nonempty_range
from cute_kernels.pipelines.memory import Registers, vector
from cute_kernels.pipelines.parties import Stage
from cute_kernels.pipelines.ring import Ring
from cute_kernels.pipelines.sm100 import tmem


def run_epilogues(cta: Cta) -> None:
    start_epilogue(cta)
    chain = Ring.select(cta.chains, cta.epilogue_group) if cta.chains else None
    for work in cta.all_work(cta.epilogue_group):
        _finish_work(cta, work, chain)

    # The MMA issuer's last commit to these rings must land before the CTA exits.
    if chain is not None:
        chain.drain()
    if cta.config.widened:
        cta.widened.drain()
    if cta.config.scales_each_slab and not cta.config.pair:
        # The running sums are in no ring, so no hand-back has fenced them for TMEM's release.
        tmem.fence_before_sync()


def _finish_work(cta: Cta, work: CtaWork, chain: Ring | None) -> None:
    with ExitStack() as holding_chain:
        chained_tile = None
        if chain is not None and work.product.finish is None:
            chained_tile = holding_chain.enter_context(chain.acquire()).address
        for tiles in work.passes():
            rows = [ResultRow.of(cta, tile, chained_tile) for tile in tiles]
            for finished in _finish_pass(cta, work, rows):
                if finished.product.finish is None and work.tiles == 1:
                    # The chained product need not wait for the results that are joined to this one.
                    holding_chain.close()


def _finish_pass(cta: Cta, work: CtaWork, rows: list[ResultRow]) -> Iterator[ResultRow]:
    """Finish this thread's row of each joined product, and yield it when it is done."""
    if cta.config.scales_each_slab and not work.product.chained:
        (row,) = rows
        if row.is_token:
            finish_token_in_blocks(cta, work, row)
        else:
            _add_scaled_slabs(cta, work, row)
            _finish_feature(cta, work, row, cta.spare_columns, factors=None)
        yield row
        return

    if cta.config.dequantised and work.product.stage is not None:
        # The input warps are busy with the weights.
        if_generate(cta.column_group == 0, partial(work.product.stage, stage_context(cta, work)))
    if cta.config.parks_weights:
        park_weights(cta)
    if cta.config.widened:
        for _ in work.slabs():
            widen_slab(cta, work)
    with cta.factors.wait() if work.product.has_factors else nullcontext() as factors:
        for row in rows:
            with cta.accumulators.wait() as accumulator:
                if row.is_token:
                    finish_token(cta, work, row, accumulator.address, factors)
                else:
                    _finish_feature(cta, work, row, accumulator.address, factors)
            yield row


def _add_scaled_slabs(cta: Cta, work: CtaWork, row: ResultRow) -> None:
    """With block scales, multiply each slab's own accumulator by both scales, and add them up.

    The scales are thus used in fp32, as they are stored. The running sums stay in TMEM, so that the
    registers do not grow with the tokens.
    """
    scales = row.product.scales_of(row.feature)
    # Each slab's scale is loaded one slab ahead, to hide its latency.
    next_scale = Registers.holding(scales.fetch(work.first_slab))
    for slab in work.slabs():
        weight_scale = scales.value(*next_scale.get())
        following = scales.fetch(work.slab_after(slab))
        with cta.factors.wait() as factors, cta.accumulators.wait() as accumulator:
            for first in nonempty_range(0, work.item.tokens, COLUMNS):
                columns = [accumulator.address + first, cta.spare_columns + first]
                slab_sums, totals = tmem.load(columns, COLUMNS)
                terms = zip(
                    slab_sums.to_elements(),
                    load_factors(factors, first, COLUMNS),
                    totals.to_elements(),
                    strict=True,
                )
                new_totals = []
                for slab_sum, token_scale, total in terms:
                    scaled = slab_sum * token_scale * weight_scale
                    # At the first slab, TMEM still has an earlier tile's totals.
                    earlier = Float32(select_(slab > work.first_slab, total, 0.0))
                    new_totals.append(scaled + earlier)
                tmem.store(cta.spare_columns + first, vector(new_totals).bitcast(Int32))
        next_scale.set(following)


def _finish_feature(
    cta: Cta, work: CtaWork, row: ResultRow, result: Int32, factors: Stage | None
) -> None:
    # A pair's product has both CTAs' tokens side by side, and a warpgroup for each.
    own_columns = result + cta.epilogue_group * work.item.n

    def read_sums(first: Int32, count: int) -> list[Numeric]:
        return cta.load_sums(work, own_columns + first, count)

    finish_feature(cta, work, row, read_sums, factors)
