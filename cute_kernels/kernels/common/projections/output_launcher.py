"""Launches `mla_output`: each head's product with w_uv, and then the whole row's with w_o."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from cute_kernels.kernels.calls import OutputCall, ProjectedCall
from cute_kernels.kernels.common import next_weights
from cute_kernels.kernels.common.gemm.config import FEW_TOKENS, ROWS, Input
from cute_kernels.kernels.common.gemm.inputs import Activations
from cute_kernels.kernels.common.gemm.plan import (
    GemmBackend,
    GemmPlan,
    activations_for,
    as_bytes,
    plan,
    prepare_rehearsed,
    weight_scales,
)
from cute_kernels.kernels.common.gemm.schedule import Schedule
from cute_kernels.kernels.common.merge import MergeStart, Splits
from cute_kernels.kernels.common.projections.amax import PartialAmax
from cute_kernels.kernels.common.projections.gate import Gate
from cute_kernels.kernels.common.projections.linear import LinearProjection
from cute_kernels.kernels.common.projections.unmerged import SCRATCH_BYTES, UnmergedRows
from cute_kernels.runtime.executor import Executor, Start

_SHORT_TILE = 16  # tokens, which one CTA on each SM merges soon enough
_DECODE_TOKENS = 128  # up to which a step has no launch for the merge


def prepare(executor: Executor, gemm: GemmBackend, call: OutputCall) -> list[Start]:
    grid = call.attended.shape[:2]
    return prepare_rehearsed(executor, gemm, grid, lambda on, grid: _prepare(on, gemm, call, grid))


def prepare_after_attention(
    executor: Executor, gemm: GemmBackend, call: ProjectedCall, attention: list[Start]
) -> list[Start]:
    """Returns the attention's launches and the output's, whose first does the merge if it can."""
    output = call.output
    attended = call.attention[0].out

    def unmerged(splits: Splits) -> UnmergedRows:
        whole = output.attended.flatten(0, 1)
        return UnmergedRows(whole, splits, len(splits.records), batch_tokens=attended.shape[1])

    def rehearse(dry: Executor) -> None:
        prepare(dry, gemm, output)
        if _merging_plan(dry, gemm, output, tokens=1) is not None:
            splits = Splits.allocate(dry, 1, 1, 1, attended, has_scaled_values=False)
            _prepare(dry, gemm, output, (1, 1), unmerged(splits))

    executor.rehearse(rehearse)
    grid = output.attended.shape[:2]
    match attention:
        case [attend, MergeStart(splits)] if (
            len(call.attention) == 1
            and splits.values.dtype is attended.dtype
            and _merging_plan(executor, gemm, output, math.prod(grid)) is not None
        ):
            are_in_l2 = isinstance(attend, next_weights.Prefetching)
            return [attend, *_prepare(executor, gemm, output, grid, unmerged(splits), are_in_l2)]
    return attention + _prepare(executor, gemm, output, grid)


def _merging_plan(
    executor: Executor, gemm: GemmBackend, call: OutputCall, tokens: int
) -> GemmPlan | None:
    """Plan the product with w_uv on unmerged rows, or return None if that would be the slower.

    One warpgroup merges a tile, so the tokens are spread over all the SMs. Long tiles get two CTAs
    on each, although the product with w_o then has no room to start early. If that is still not
    enough, `merge_splits` is worth its launch.
    """
    heads, value_dim, _ = call.w.values.shape
    units = heads * math.ceil(value_dim / ROWS)
    config = gemm.config(
        executor.target,
        dtype=call.w.dtype,
        weights=call.w.dtype,
        tokens=FEW_TOKENS,
        input=Input.MERGED,
        scratch_bytes=SCRATCH_BYTES,
    )
    ctas = executor.target.sms
    if tokens > ctas // units * _SHORT_TILE and config.parks_weights:
        ctas *= config.blocks_per_sm
    tiles = ctas // units
    if tokens > tiles * config.merged_tokens:
        if tokens > _DECODE_TOKENS or not config.parks_weights:
            return None
        tiles = math.ceil(tokens / config.merged_tokens)
        ctas = tiles * units
    schedule = Schedule.plan(1, tokens, units, ctas, math.ceil(tokens / tiles))
    return GemmPlan(config, schedule, rows=min(value_dim, ROWS))


def _prepare(
    executor: Executor,
    gemm: GemmBackend,
    call: OutputCall,
    planned_grid: Sequence[int],
    unmerged: UnmergedRows | None = None,
    weights_are_in_l2: bool = False,
) -> list[Start]:
    """Choose kernels for a grid of tokens, which is the call's own unless this is a rehearsal."""
    w = call.w

    def prepare_linear(
        planned: GemmPlan,
        weights: torch.Tensor,
        activations: Activations | UnmergedRows,
        out: torch.Tensor,
        scales: torch.Tensor | None = None,
        amax: PartialAmax | None = None,
        smooth: torch.Tensor | None = None,
        gate: Gate | None = None,
    ) -> Start:
        heads, features, depth = weights.shape
        return executor.prepare(
            gemm.kernel(LinearProjection("linear", planned.config)),
            schedule=planned.schedule,
            weights=as_bytes(weights),
            out=out.view(-1, heads, features),
            tile_rows=planned.rows,
            features=features,
            depth=depth,
            scales=weight_scales(scales, w.scale_rows),
            activations=activations,
            amax=amax,
            smooth=smooth,
            gate=gate,
        )

    w_uv = w.values
    w_o = w.output[None]  # as a single head
    if unmerged is None:
        uv_plan = plan(gemm, executor.target, planned_grid, w.dtype, w_uv)
    else:
        merging = _merging_plan(executor, gemm, call, math.prod(planned_grid))
        assert merging is not None
        schedule = replace(merging.schedule, overlaps_next=int(not weights_are_in_l2))
        uv_plan = replace(merging, schedule=schedule)
    o_plan = plan(
        gemm,
        executor.target,
        planned_grid,
        w.dtype,
        w_o,
        w.output_scale,
        ue8m0_scales=w.has_ue8m0_scales,
    )

    grid = call.attended.shape[:2]
    heads, value_dim, _ = w_uv.shape
    values = executor.empty((*grid, heads * value_dim), w.dtype)
    maxima = None
    amax = None
    if o_plan.config.finds_peaks:
        maxima = executor.empty((*grid, uv_plan.partials), torch.float32)
        amax = PartialAmax(maxima.flatten(0, 1), factors=w.smooth)
    o_input, quantise = activations_for(executor, o_plan, values, w.smooth, maxima)

    attended = unmerged or Activations(call.attended)
    smooth = w.smooth if o_plan.config.dequantised else None
    gate = None if call.gate is None else Gate.of(call.gate)
    multiply_uv = prepare_linear(
        uv_plan, w_uv, attended, values, amax=amax, smooth=smooth, gate=gate
    )
    multiply_o = prepare_linear(o_plan, w_o, o_input, call.result, scales=w.output_scale)
    return [multiply_uv, *quantise, multiply_o]
