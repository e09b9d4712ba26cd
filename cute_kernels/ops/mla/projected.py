"""MLA attention and `mla_output` in one call, which for a small batch saves a launch."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch

from cute_kernels.formats import LATENT
from cute_kernels.kernels.calls import AttentionCall, OutputCall, ProjectedCall
from cute_kernels.ops import backend, checks
from cute_kernels.ops.mla.cache import MlaCache
from cute_kernels.ops.mla.decode import mla_decode
from cute_kernels.ops.mla.output import MlaOutputWeights, mla_output
from cute_kernels.ops.mla.sparse import sparse_mla
from cute_kernels.ops.registry import operator
from cute_kernels.reference.mla_attention import output_dtype


def _fake(q_nope: torch.Tensor, w: MlaOutputWeights, **_: Any) -> tuple[torch.Tensor, ...]:
    return (q_nope.new_empty((*q_nope.shape[:-2], w.output.shape[0]), dtype=w.dtype),)


@operator(results=1, fake=_fake, writes=("out",))
def mla_decode_output(
    q_nope: torch.Tensor,
    q_rope: torch.Tensor | None,
    cache: MlaCache,
    block_table: torch.Tensor | None,
    seq_lens: torch.Tensor,
    w: MlaOutputWeights,
    *,
    softmax_scale: torch.Tensor | float,
    q_scale: torch.Tensor | float | None = None,
    sinks: torch.Tensor | None = None,
    causal: bool = True,
    cu_seqlens_q: torch.Tensor | None = None,
    max_seqlen_q: int | None = None,
    gate: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Returns `mla_output(mla_decode(...), w)`, which is [..., hidden]. `out` is contiguous."""
    attend = partial(
        inspect.unwrap(mla_decode),
        q_nope,
        q_rope,
        cache,
        block_table,
        seq_lens,
        softmax_scale=softmax_scale,
        q_scale=q_scale,
        sinks=sinks,
        causal=causal,
        cu_seqlens_q=cu_seqlens_q,
        max_seqlen_q=max_seqlen_q,
    )
    return _projected(attend, q_nope, w, gate, out)


@operator(results=1, fake=_fake, writes=("out",))
def sparse_mla_output(
    q_nope: torch.Tensor,
    q_rope: torch.Tensor | None,
    cache: MlaCache,
    indices: torch.Tensor,
    w: MlaOutputWeights,
    *,
    softmax_scale: torch.Tensor | float,
    counts: torch.Tensor | None = None,
    q_scale: torch.Tensor | float | None = None,
    sinks: torch.Tensor | None = None,
    gate: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Returns `mla_output(sparse_mla(...), w)`, which is [..., hidden]. `out` is contiguous."""
    attend = partial(
        inspect.unwrap(sparse_mla),
        q_nope,
        q_rope,
        cache,
        indices,
        softmax_scale=softmax_scale,
        counts=counts,
        q_scale=q_scale,
        sinks=sinks,
    )
    return _projected(attend, q_nope, w, gate, out)


def _projected(
    attend: Callable[[], torch.Tensor],
    q_nope: torch.Tensor,
    w: MlaOutputWeights,
    gate: torch.Tensor | None,
    out: torch.Tensor | None,
) -> torch.Tensor:
    """Let both operators check their arguments and build their calls, and launch those as one."""
    checks.check_instance("w", w, MlaOutputWeights)
    checks.check_instance("q_nope", q_nope, torch.Tensor)
    checks.check_tensor("q_nope", q_nope, (q_nope.dtype,), (..., len(w.values), LATENT))
    if output_dtype(q_nope) is not w.dtype:
        raise TypeError(
            f"q_nope has dtype {q_nope.dtype}, which attends in {output_dtype(q_nope)}; "
            f"w is for {w.dtype}"
        )
    if out is not None:
        checks.check_output("out", out, w.dtype, (*q_nope.shape[:-2], len(w.output)))
        if not out.is_contiguous():
            raise ValueError(f"out has strides {list(out.stride())}; it must be contiguous")
    device = checks.common_device(q_nope=q_nope, w=w.values, out=out)

    with backend.collecting() as calls:
        result: torch.Tensor = inspect.unwrap(mla_output)(attend(), w, gate=gate)
    executor = backend.executor_for(device)
    if executor is None:
        return result if out is None else out.copy_(result)

    out = result if out is None else out
    if out.numel() > 0:
        *attention, output = calls
        output = replace(cast(OutputCall, output), result=out)
        backend.launch(executor, ProjectedCall(cast(list[AttentionCall], attention), output))
    return out
