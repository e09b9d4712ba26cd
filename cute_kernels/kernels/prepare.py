"""From a checked call to its launches. Importing this imports the DSL and every kernel."""

import math
from dataclasses import replace
from functools import partial
from typing import Protocol, assert_never

import torch

from cute_kernels.formats import UE8M0
from cute_kernels.kernels import calls
from cute_kernels.kernels.common.gemm.plan import GemmBackend
from cute_kernels.kernels.common.indexer import launcher as select_launcher
from cute_kernels.kernels.common.projections import (
    glm_launcher,
    index_launcher,
    indexed_launcher,
    output_launcher,
    prolog_launcher,
)
from cute_kernels.kernels.simt import append_kv, append_mla, merge_states, stage_view, widen_query
from cute_kernels.kernels.sm100 import backend as sm100
from cute_kernels.kernels.warp_mma import backend as warp_mma
from cute_kernels.runtime.executor import Executor, Start
from cute_kernels.runtime.signature import MAX_LENGTH


class Backend(Protocol):
    """What `<back end>/backend.py` defines."""

    gemm: GemmBackend
    index_scorer: select_launcher.ScorerFactory

    def prepare_attention(self, executor: Executor, call: calls.AttentionCall) -> list[Start]: ...


BACKENDS: dict[str, Backend] = {"sm100": sm100, "warp_mma": warp_mma}  # by `Target.backend`


def prepare(executor: Executor, call: calls.OperatorCall) -> list[Start]:
    """Check and compile the call's launches, and start none."""
    backend = BACKENDS[executor.target.backend]
    match call:
        case calls.AttentionCall():
            return _prepare_attention(executor, backend, call)
        case calls.PrologCall():
            return prolog_launcher.prepare(executor, backend.gemm, call)
        case calls.OutputCall():
            return output_launcher.prepare(executor, backend.gemm, call)
        case calls.ProjectedCall():
            *others, last = call.attention
            weights = (call.output.w.values, call.output.w.output)
            attention = [*others, replace(last, next_weights=weights)]
            starts = [start for each in attention for start in prepare(executor, each)]
            return output_launcher.prepare_after_attention(executor, backend.gemm, call, starts)
        case calls.LayerCall():
            attention = [replace(each, follows_prolog=True) for each in call.rest.attention]
            rest = replace(call.rest, attention=attention)
            prolog = replace(call.prolog, next_attention=attention[0])
            return prepare(executor, prolog) + prepare(executor, rest)
        case calls.GlmCall():
            return glm_launcher.prepare(executor, backend.gemm, call)
        case calls.IndexPrologCall():
            return index_launcher.prepare(executor, backend.gemm, call)
        case calls.IndexedPrologCall():
            return indexed_launcher.prepare(executor, backend.gemm, call)
        case calls.SelectCall():
            return select_launcher.prepare(executor, backend.index_scorer, call)
        case calls.ScoreCall():
            return select_launcher.prepare_scores(executor, backend.index_scorer, call)
        case calls.AppendKvCall():
            return append_kv.prepare(executor, call)
        case calls.AppendMlaCall():
            return append_mla.prepare(executor, call)
        case calls.MergeCall():
            return merge_states.prepare(executor, call)
        case calls.CopyCall():
            return stage_view.prepare_copy(executor, call)
        case calls.FenceCall():
            return stage_view.prepare_fence(executor)
        case _:
            assert_never(call)


def _prepare_attention(
    executor: Executor, backend: Backend, call: calls.AttentionCall
) -> list[Start]:
    if call.is_empty:
        return [partial(_write_empty_rows, call)]
    # Lengths are on the device, so the limit is on what a request has room for.
    max_keys = sum(each.max_keys for each in call.pools)
    if max_keys > MAX_LENGTH:
        raise ValueError(
            f"a request has room for {max_keys} keys, and the kernels take at most "
            f"{MAX_LENGTH}; pass a narrower block table, or fewer keys or indices"
        )
    for each in call.pools:
        _check_range(each)
    if call.is_mla and "rope" in call.cache:
        _check_rope(call)
    if call.row.has_blocks and call.dtype.itemsize == 1:
        widen, call = widen_query.prepare(executor, call)
        return [widen, *backend.prepare_attention(executor, call)]
    if call.extra is not None:
        call = replace(_with_own_scale(call), extra=_with_own_scale(call.extra))
    if call.is_mla and call.pool.dtype is torch.float16 and not call.row.has_separate_value:
        # An out_scale makes the partial results fp32, and one warm-up must cover calls either way.
        other = replace(call, out_scale=1.0 if call.out_scale is None else None)
        executor.rehearse(lambda dry: backend.prepare_attention(dry, other))
    return backend.prepare_attention(executor, call)


def _with_own_scale(call: calls.AttentionCall) -> calls.AttentionCall:
    """A pool's one scale does not factor out of a softmax that has another pool's keys too."""
    if call.cache_scale is None:
        return call
    scales = {call.row.value.name: call.cache_scale.expand(*call.pool.shape[:3], 1)}
    return replace(call, cache_scale=None, scales=scales)


def _check_range(call: calls.AttentionCall) -> None:
    blocks = call.row.value.blocks
    if blocks is not None and blocks.element == UE8M0 and call.dtype is torch.float16:
        raise TypeError(
            "q_nope is torch.float16, whose range does not hold a cache with ue8m0 scales; "
            "the kernels need torch.bfloat16"
        )


def _check_rope(call: calls.AttentionCall) -> None:
    stored = call.cache["rope"].dtype
    if stored is torch.float32:
        raise ValueError(
            "cache.rope is torch.float32; the kernels need a rotary part of 8 or 16 bits"
        )
    if stored is torch.float16 and call.dtype is torch.bfloat16:
        raise ValueError(
            "cache.rope is torch.float16, which bf16 products would round; "
            "q_rope must be torch.float16 too"
        )


def _write_empty_rows(call: calls.AttentionCall) -> None:
    call.out.zero_()
    if call.sinks is None:
        call.lse.fill_(-math.inf)
    else:
        call.lse.copy_(call.sinks)
