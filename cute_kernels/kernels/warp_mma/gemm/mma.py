"""One pass over the slabs. A math warp multiplies its 32 rows of weights by all of the tokens."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Float32, Int32, Numeric, if_generate

from cute_kernels.kernels.common.gemm.config import FACTOR_BYTES, SLAB
from cute_kernels.kernels.common.gemm.cta import CtaWork, GemmCta
from cute_kernels.kernels.common.gemm.epilogue import ResultRow
from cute_kernels.kernels.warp_mma.gemm.dequant import (
    as_mma_operands,
    holder_of_row,
    load_transposed_16_bit_halves,
    load_weight_halves,
    mma_type,
)
from cute_kernels.pipelines import fragments
from cute_kernels.pipelines.fragments import STEP_BYTES, N, Words
from cute_kernels.pipelines.loops import after, lane_after
from cute_kernels.pipelines.memory import Registers, load_shared, swizzled
from cute_kernels.pipelines.roles import warp_in_group

_LOADED_TOKENS = 2 * N  # by one `ldmatrix`. A tile's N is a multiple of this


class _Sums(NamedTuple):
    """A lane's sums of eight tokens: four for the warp's first 16 rows, and four for the others."""

    upper: Sequence[Numeric]
    lower: Sequence[Numeric]

    @classmethod
    def zeros(cls, stored: torch.dtype) -> "_Sums":
        zero = Int32(0) if stored is torch.int8 else Float32(0)
        return cls([zero] * 4, [zero] * 4)


class _Totals(NamedTuple):
    """The same, where they last from slab to slab."""

    upper: Registers
    lower: Registers

    @classmethod
    def holding(cls, sums: _Sums) -> "_Totals":
        return cls(Registers.holding(*sums.upper), Registers.holding(*sums.lower))

    def get(self) -> _Sums:
        return _Sums(self.upper.get(), self.lower.get())

    def set(self, sums: _Sums) -> None:
        self.upper.set(*sums.upper)
        self.lower.set(*sums.lower)


def multiply_pass(cta: GemmCta, work: CtaWork, row: ResultRow) -> list[Numeric]:
    """Return this thread's row of the result, with a value for each token."""
    zeros = _Sums.zeros(work.weight_type)
    totals = [_Totals.holding(zeros) for _ in range(cta.config.tokens // N)]
    if cta.config.block_scales and not work.product.chained:
        _add_scaled_slabs(cta, work, row, totals)
    else:
        _add_slabs(cta, work, totals)

    # One shuffle a value takes the fragments to a row for each thread, as TMEM would have them.
    lane = lane_after(row.first_feature)
    g, which = holder_of_row(lane, cta.config.transposed)
    values: list[Numeric] = []
    for total in totals:
        upper, lower = total.get()
        values.extend(fragments.row_of_sums(upper, lower, lane, g, which))
    return values


def _add_slabs(cta: GemmCta, work: CtaWork, totals: list[_Totals]) -> None:
    chained = work.product.chained
    starts = _load_starts(work, 0, cta.config.tokens)
    for slab in work.slabs():
        if chained:
            tokens = cta.chain_slab(cta.smem["chain"], slab)
        else:
            tokens = cta.activations.peek().address
        with cta.weights.wait() as weights:
            before = [total.get() for total in totals]
            added = _multiply_slab(cta, work, weights.address, tokens, starts, before)
            for total, sums in zip(totals, added, strict=True):
                total.set(sums)
        if not chained:
            cta.activations.release(fence=False)  # the weights' fence serves


def _add_scaled_slabs(cta: GemmCta, work: CtaWork, row: ResultRow, totals: list[_Totals]) -> None:
    """With block scales, a slab has sums of its own, which are scaled and added to the totals.

    Half of the tokens go at a time, since those sums take registers beside the totals.
    """
    scales = row.product.scales_of(row.feature)
    # Each slab's scale is loaded one slab ahead, to hide its latency.
    next_scale = Registers.holding(scales.fetch(work.first_slab))
    half_tile = cta.config.tokens // 2

    def add_half(
        first: int, row_scales: list[Float32], factors: Int32, tokens: Int32, weights: Int32
    ) -> None:
        starts = _load_starts(work, first, half_tile)
        zeros = [_Sums.zeros(work.weight_type)] * (half_tile // N)
        slab_sums = _multiply_slab(cta, work, weights, tokens, starts, zeros)
        for i, sums in enumerate(slab_sums, start=first // N):
            at = factors + (N * i + fragments.own_column()) * FACTOR_BYTES
            token_scales = load_shared(at, Float32, 2).to_elements()
            _add_scaled(totals[i].upper, sums.upper, row_scales[:2], token_scales)
            _add_scaled(totals[i].lower, sums.lower, row_scales[2:], token_scales)

    for slab in work.slabs():
        # A tile may start anywhere in a block, so this lane's four rows may differ in their scales.
        # Each comes from the thread that will finish that row.
        own_scale = scales.value(*next_scale.get())
        first_row = fragments.own_row()
        row_scales = [cute.arch.shuffle_sync(own_scale, first_row + 8 * i) for i in range(4)]
        next_scale.set(scales.fetch(work.slab_after(slab)))

        factors = cta.factors.peek().address
        tokens = cta.activations.peek().address
        with cta.weights.wait() as weights:
            add_half(0, row_scales, factors, tokens, weights.address)
            second = partial(add_half, half_tile, row_scales, factors, tokens, weights.address)
            if_generate(half_tile < work.item.n, second)
        # The weights' fence serves for these too.
        cta.activations.release(fence=False)
        cta.factors.release(fence=False)


def _add_scaled(
    total: Registers,
    sums: Sequence[Numeric],
    row_scales: Sequence[Float32],
    token_scales: Sequence[Float32],
) -> None:
    """Scale a fragment, which is two rows by two tokens, and add it to the total."""
    scaled = [Float32(value) * token_scales[i % 2] for i, value in enumerate(sums)]
    added = [cute.math.fma(scaled[i], row_scales[i // 2], old) for i, old in enumerate(total.get())]
    total.set(*added)


def _load_starts(work: CtaWork, first: int, count: int) -> list[int | Int32]:
    """The first token of each `ldmatrix`, for `count` tokens from `first` on.

    A stage ends with the tile, so loads past it repeat its last tokens. Those sums are not used.
    """
    later = range(first + _LOADED_TOKENS, first + count, _LOADED_TOKENS)
    return [first] + [cutlass.min(token, work.item.n - _LOADED_TOKENS) for token in later]


def _multiply_slab(
    cta: GemmCta,
    work: CtaWork,
    weights: Int32,
    tokens: Int32,
    starts: list[int | Int32],
    sums: list[_Sums],
) -> list[_Sums]:
    """Add one slab's products to `sums`, of which there are two for each of `starts`."""
    config = cta.config
    stored = work.weight_type
    warp = warp_in_group()
    if stored is torch.int8 and config.chain_depth and config.blocks_per_sm > 1:
        warp = after(weights, warp)  # kept from slab to slab, the rows' addresses would spill

    token_tile = partial(swizzled, tokens, width=SLAB)
    for byte in range(0, SLAB, STEP_BYTES):
        if config.transposed_chain and work.product.chained:
            upper, lower = load_transposed_16_bit_halves(weights, warp, byte)
        else:
            upper, lower = load_weight_halves(weights, warp, byte, config.transposed)
        upper_a = as_mma_operands(upper, stored)
        lower_a = as_mma_operands(lower, stored)
        added: list[_Sums] = []
        for start in starts:
            for eight_tokens in fragments.load_b(token_tile, start, byte):
                b = as_mma_operands(eight_tokens, stored)
                before = sums[len(added)]
                upper_sums = _multiply(before.upper, upper_a, b, stored)
                lower_sums = _multiply(before.lower, lower_a, b, stored)
                added.append(_Sums(upper_sums, lower_sums))
        sums = added
    return sums


def _multiply(
    sums: Sequence[Numeric], a_steps: list[Words], b_steps: list[Words], stored: torch.dtype
) -> Sequence[Numeric]:
    for a, b in zip(a_steps, b_steps, strict=True):
        sums = fragments.multiply(sums, a, b, mma_type(stored))
    return sums
