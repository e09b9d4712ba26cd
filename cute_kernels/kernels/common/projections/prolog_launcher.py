"""Launches `mla_prolog`: the down projection, and then the up projection.

With many tokens, a small launch before an 8-bit product quantises its input, and one before an fp16
up projection normalises the query. prolog_down.py says who applies which part of that norm.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from cute_kernels.kernels.calls import PrologCall
from cute_kernels.kernels.common.block_rows import writer_of
from cute_kernels.kernels.common.gemm.config import CHAIN_SLAB, ROWS, Input
from cute_kernels.kernels.common.gemm.inputs import Activations
from cute_kernels.kernels.common.gemm.norm import Norm
from cute_kernels.kernels.common.gemm.plan import (
    GemmBackend,
    GemmPlan,
    activations_for,
    as_bytes,
    plan,
    prepare_rehearsed,
    scratch,
    weight_scales,
)
from cute_kernels.kernels.common.gemm.product_launch import ProductLaunch
from cute_kernels.kernels.common.next_keys import NextKeys
from cute_kernels.kernels.common.optional import OptionalTensor
from cute_kernels.kernels.common.projections.amax import PartialAmax
from cute_kernels.kernels.common.projections.prolog_down import (
    PAIR_FACTORS,
    PrologDown,
    SmoothedQuery,
)
from cute_kernels.kernels.common.projections.prolog_norm import QueryNorm
from cute_kernels.kernels.common.projections.prolog_up import PrologUp
from cute_kernels.kernels.common.projections.query_codes import SCRATCH_BYTES, QueryCodes
from cute_kernels.runtime.executor import Executor, Start

# Of weights, which an up projection on half of an SM has fetched before the down projection ends.
_EARLY_BYTES = 16 << 20
# And those that it has by its own start, if it begins only as the down projection's products end.
_FEW_BYTES = 8 << 20


@dataclass(frozen=True)
class _Intermediates:
    """What the down projection leaves for the later launches."""

    compressed: torch.Tensor  # [outer, inner, rank + 576]
    norm: Norm  # of the query: the partial sums of squares, and gamma if it is still to be applied
    maxima: torch.Tensor | None  # [outer, inner, partial]
    smoothed: torch.Tensor | None  # [outer, inner, rank]
    codes: QueryCodes | None
    rope_factors: torch.Tensor  # [token, pair, PAIR_FACTORS]


def prepare(executor: Executor, gemm: GemmBackend, call: PrologCall) -> list[Start]:
    def prepare_for_grid(on: Executor, planned_grid: Sequence[int]) -> list[Start]:
        down, up = products(on, gemm, call, planned_grid)
        return down.prepare(on) + up.prepare(on)

    return prepare_rehearsed(executor, gemm, call.x.shape[:2], prepare_for_grid)


def products(
    executor: Executor, gemm: GemmBackend, call: PrologCall, planned_grid: Sequence[int]
) -> tuple[ProductLaunch, ProductLaunch]:
    """Plan the down and up projections for a grid of tokens: the call's own, or a rehearsal's."""
    w = call.w
    down = plan(
        gemm,
        executor.target,
        planned_grid,
        w.dtype,
        w.down[None],
        w.down_scale,
        takes_codes=call.x_scale is not None,
        ue8m0_scales=w.has_ue8m0_scales,
    )
    up = plan(
        gemm,
        executor.target,
        planned_grid,
        w.dtype,
        w.up,
        w.up_scale,
        chain_depth=w.absorb.shape[2],
        transposed_chain=w.absorb.stride(2) != 1,
        normalises=w.up.dtype is torch.float16,
    )
    if down.config.dequantised and up.config.dequantised:
        hurries = w.up.nbytes + w.absorb.nbytes > _FEW_BYTES
        down = replace(down, schedule=replace(down.schedule, hurries_next=int(hurries)))
    makes_codes = _down_can_quantise(call, down, up)
    if makes_codes:
        down = _in_whole_blocks(down, features=len(w.down))
    elif up.config.multiplies_codes and up.config.input is Input.LOADED:
        # The launch that quantises the query comes next, and would crowd onto the idle SMs.
        down = replace(down, schedule=replace(down.schedule, overlaps_next=0))
    between = _allocate(executor, call, down, up, makes_codes)
    return _down(executor, gemm, call, down, between), _up(executor, gemm, call, up, between)


def _down_can_quantise(call: PrologCall, down: GemmPlan, up: GemmPlan) -> bool:
    """Return whether query_codes.py serves. A thread of the down projection must be a feature."""
    takes_block_codes = up.config.scales_each_slab and up.config.pair
    return takes_block_codes and down.config.dequantised and call.w.smooth is None


def _in_whole_blocks(down: GemmPlan, features: int) -> GemmPlan:
    """Return the same plan with a block of features in each tile."""
    units = math.ceil(features / ROWS)
    schedule = down.schedule.of_units(units, down.schedule.clusters, down.config.sides)
    return GemmPlan(replace(down.config, scratch_bytes=SCRATCH_BYTES), schedule, ROWS)


def _allocate(
    executor: Executor, call: PrologCall, down: GemmPlan, up: GemmPlan, makes_codes: bool
) -> _Intermediates:
    w = call.w
    grid = call.x.shape[:2]
    tokens, rank = call.cq.shape
    compressed = scratch(executor, (*grid, len(w.down)), w.dtype)

    applies_gamma_early = w.dtype is torch.bfloat16 and (
        makes_codes or not up.config.multiplies_codes
    )
    norm = Norm(
        squares=executor.empty((tokens, down.partials), torch.float32),
        partials=down.partials_of(rank),
        width=rank,
        eps=w.eps_cq,
        gamma=None if applies_gamma_early else w.gamma_cq,
    )

    # Smoothing follows the norm's rounding, so with it no maximum can be known ahead.
    maxima = None
    if up.config.finds_peaks and w.smooth is None:
        maxima = executor.empty((*grid, down.partials), torch.float32)

    smoothed = None
    if up.config.dequantised and w.smooth is not None:
        smoothed = scratch(executor, (*grid, rank), w.dtype)

    codes = None
    if makes_codes:
        scales = executor.empty((tokens, math.ceil(rank / ROWS)), torch.float32)
        codes = QueryCodes(scratch(executor, (tokens, rank), torch.uint8), scales)

    # The loads should coalesce. Neighbouring threads have neighbouring tokens in a pair of CTAs,
    # and otherwise neighbouring channels.
    pairs = call.q_rope.shape[2] // 2
    if up.config.tokens_on_m:
        rope_factors = executor.empty((pairs, tokens, PAIR_FACTORS), torch.float32).transpose(0, 1)
    else:
        rope_factors = executor.empty((tokens, pairs, PAIR_FACTORS), torch.float32)
    return _Intermediates(
        compressed=compressed,
        norm=norm,
        maxima=maxima,
        smoothed=smoothed,
        codes=codes,
        rope_factors=rope_factors,
    )


def _down(
    executor: Executor, gemm: GemmBackend, call: PrologCall, down: GemmPlan, between: _Intermediates
) -> ProductLaunch:
    w = call.w
    if call.x_scale is None:
        # No earlier kernel of ours has left partial maxima, so x itself stands in for them.
        x, launches = activations_for(executor, down, call.x, smooth=None, peaks=call.x)
    else:
        x = Activations(as_bytes(call.x)[:, :, None], call.x_scale)
        launches = []

    amax = None
    if between.maxima is not None:
        amax = PartialAmax(between.maxima.flatten(0, 1), factors=w.gamma_cq)
    smoothed = None
    if between.smoothed is not None:
        smoothed = SmoothedQuery(w.smooth, between.smoothed.flatten(0, 1))
    arguments = dict(
        schedule=down.schedule,
        weights=as_bytes(w.down)[None],
        scales=weight_scales(w.down_scale, w.scale_rows),
        x=x,
        gamma=w.gamma_cq if between.norm.gamma is None else None,
        cos=call.cos,
        sin=call.sin,
        positions=OptionalTensor.of(executor, call.positions, 2, call.slots.dtype),
        amax=amax,
        smoothed=smoothed,
        codes=between.codes,
        squares=between.norm.squares,
        last_position=call.cos.shape[1] - 1,
        tile_rows=down.rows,
        hidden=w.down.shape[1],
        compressed=between.compressed.flatten(0, 1),
        rope_factors=between.rope_factors,
        rank=call.cq.shape[1],
    )
    kernel = gemm.kernel(PrologDown("mla_prolog_down", down.config))
    return ProductLaunch(kernel, arguments, ahead=launches)


def _up(
    executor: Executor, gemm: GemmBackend, call: PrologCall, up: GemmPlan, between: _Intermediates
) -> ProductLaunch:
    w = call.w
    rank = call.cq.shape[1]
    nope_dim = w.absorb.shape[2]
    compressed = between.compressed.flatten(0, 1)

    cq = call.cq.view(*call.x.shape[:2], rank)
    if w.up.dtype is torch.float16 and up.config.input is Input.LOADED:
        query = Activations(cq[:, :, None])
        launches = [
            executor.prepare(QueryNorm(), norm=between.norm, compressed=compressed, cq=call.cq)
        ]
    elif between.codes is not None:
        codes = between.codes.codes.view(*cq.shape[:2], 1, rank)
        query = Activations(codes, between.codes.scales.unflatten(0, cq.shape[:2]), between.norm)
        launches = []
    else:
        values = between.compressed[:, :, :rank] if between.smoothed is None else between.smoothed
        query, launches = activations_for(
            executor, up, values, w.smooth, between.maxima, between.norm, normalised=cq
        )

    q_scale = call.q_scale[None] if isinstance(call.q_scale, torch.Tensor) else None
    next_keys = None
    if up.config.blocks_per_sm > 1:
        leaves_hbm_idle = w.up.nbytes + w.absorb.nbytes <= _EARLY_BYTES
        next_keys = NextKeys.of(executor, call.next_attention if leaves_hbm_idle else None)
    arguments = dict(
        schedule=up.schedule,
        w_nope=as_bytes(w.up)[:, :nope_dim],
        w_rope=as_bytes(w.up)[:, nope_dim:],
        w_uk=w.absorb.unflatten(1, (-1, CHAIN_SLAB)).mT if up.config.transposed_chain else w.absorb,
        scales=weight_scales(w.up_scale, w.scale_rows),
        query=query,
        gamma_ckv=w.gamma_ckv,
        slots=call.slots,
        cache=writer_of(executor, call.cache),
        q_nope=as_bytes(call.q_nope),
        q_rope=as_bytes(call.q_rope),
        cq=call.cq,
        q_scale=OptionalTensor.of(executor, q_scale, 1, torch.float32),
        q_scale_number=call.q_scale if isinstance(call.q_scale, float) else 1.0,
        keeps_pairs=int(call.keeps_pairs),
        norm=None if launches else between.norm,  # either launch writes `cq`
        next_keys=next_keys,
        eps_ckv=w.eps_ckv,
        compressed=compressed,
        rope_factors=between.rope_factors,
        rank=rank,
    )
    kernel = gemm.kernel(PrologUp("mla_prolog_up", up.config))
    return ProductLaunch(kernel, arguments, ahead=launches)
