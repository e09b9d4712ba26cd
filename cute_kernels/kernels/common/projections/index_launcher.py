"""Launches `index_prolog`: the two projections, and then what follows them on each head.

With many tokens, a small launch before an 8-bit projection quantises its input.
"""

import math
from collections.abc import Sequence

import cutlass.cute as cute
import torch

from cute_kernels.kernels.common.cache_writer import SlotPool
from cute_kernels.kernels.common.gemm.plan import (
    GemmBackend,
    activations_for,
    as_bytes,
    plan,
    prepare_rehearsed,
    weight_scales,
)
from cute_kernels.kernels.common.gemm.product_launch import ProductLaunch
from cute_kernels.kernels.common.optional import OptionalTensor
from cute_kernels.kernels.common.projections.index_finish import WARP_HEADS, IndexFinish
from cute_kernels.kernels.common.projections.linear import LinearProjection
from cute_kernels.kernels.index_calls import IndexPrologCall
from cute_kernels.pipelines.integers import Divisor
from cute_kernels.reference.indexer import weight_factor
from cute_kernels.runtime.executor import Executor, Start


def prepare(executor: Executor, gemm: GemmBackend, call: IndexPrologCall) -> list[Start]:
    def prepare_for_grid(on: Executor, planned_grid: Sequence[int]) -> list[Start]:
        key, query, finish = launches(on, gemm, call, planned_grid)
        return [*key.prepare(on), *query.prepare(on), finish]

    return prepare_rehearsed(executor, gemm, call.x.shape[:2], prepare_for_grid)


def launches(
    executor: Executor, gemm: GemmBackend, call: IndexPrologCall, planned_grid: Sequence[int]
) -> tuple[ProductLaunch, ProductLaunch, Start]:
    """Plan the key, the query and the finish for a grid of tokens: the call's, or a rehearsal's."""
    w = call.w

    def project(
        values: torch.Tensor, weights: torch.Tensor, scales: torch.Tensor | None, out: torch.Tensor
    ) -> ProductLaunch:
        planned = plan(gemm, executor.target, planned_grid, w.dtype, weights[None], scales)
        # No earlier kernel of ours has left partial maxima, so the values stand in for them.
        activations, quantise = activations_for(executor, planned, values, None, peaks=values)
        features, depth = weights.shape
        arguments = dict(
            schedule=planned.schedule,
            weights=as_bytes(weights)[None],
            out=out.view(-1, 1, features),
            tile_rows=planned.rows,
            features=features,
            depth=depth,
            scales=weight_scales(scales, w.scale_rows),
            activations=activations,
            amax=None,
            smooth=None,
            gate=None,
        )
        kernel = gemm.kernel(LinearProjection("linear", planned.config))
        return ProductLaunch(kernel, arguments, ahead=quantise)

    projected = executor.empty((len(call.q), len(w.key)), w.dtype)
    return (
        project(call.x, w.key, None, projected),
        project(call.cq, w.query, w.query_scale, call.q),
        _prepare_finish(executor, call, projected),
    )


def _prepare_finish(executor: Executor, call: IndexPrologCall, projected: torch.Tensor) -> Start:
    w = call.w
    keys = call.keys
    if keys.pages == 0:  # an empty tensor has no address. No slot leads to this page
        keys = type(keys)(executor.empty((1, *keys.pool.shape[1:]), torch.uint8), keys.format)
    tokens = len(call.q)
    token_warps = math.ceil(w.heads / WARP_HEADS) + 1
    return executor.prepare(
        IndexFinish(keys.format),
        projected=projected,
        q=call.q,
        weights=call.weights,
        gamma=w.gamma,
        beta=w.beta,
        cos=call.cos,
        sin=call.sin,
        positions=OptionalTensor.of(executor, call.positions, 2, call.slots.dtype),
        slots=call.slots,
        codes=keys.codes,
        scales=keys.scales,
        pool=SlotPool.of(call.keys.pool),
        inner=Divisor.of(call.x.shape[1]),
        token_warps=Divisor.of(token_warps),
        tokens=tokens,
        heads=w.heads,
        last_position=call.cos.shape[1] - 1,
        interleaved=int(w.interleaved),
        hadamard=int(call.keys.hadamard),
        eps=w.eps,
        weight_factor=weight_factor(w.heads),
        blocks=cute.ceil_div(tokens * token_warps, IndexFinish.WARPS),
    )
