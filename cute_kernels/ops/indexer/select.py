"""The indexer's queries → the slots of each token's best keys, as `sparse_mla` takes them."""

from typing import Any

import torch

from cute_kernels import reference
from cute_kernels.formats import E4M3, INDEX_CHANNELS
from cute_kernels.kernels.index_calls import SCRATCH_BYTES, SelectCall
from cute_kernels.ops import backend, checks
from cute_kernels.ops.checks import FLOATS, INDICES, check_tensor
from cute_kernels.ops.indexer.cache import IndexCache
from cute_kernels.ops.registry import operator

_SCRATCH_BYTES_A_KEY = 5  # for each token: a score, and a share of the maxima above it


def scratch_bytes(tokens: int, room: int) -> int:
    """About what a call allocates, if a row of its block table has room for so many keys."""
    return min(tokens * room * _SCRATCH_BYTES_A_KEY, SCRATCH_BYTES)


def _fake(q: torch.Tensor, topk: int, **_: Any) -> tuple[torch.Tensor, ...]:
    leading = q.shape[:-2]
    return q.new_empty((*leading, topk), dtype=torch.int32), q.new_empty(leading, dtype=torch.int32)


@operator(results=2, fake=_fake, writes=("out",))
def select_keys(
    q: torch.Tensor,
    weights: torch.Tensor,
    keys: IndexCache,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    *,
    topk: int = 2048,
    cu_seqlens_q: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Choose for each token the `topk` keys with the highest Σ weights[h] · relu(q[h] · key).

    q is [batch, tokens, heads, 128], in floats or e4m3, and weights [batch, tokens, heads]. With
    cu_seqlens_q they have no batch dimension. seq_lens [batch] counts the new tokens, which see
    each other causally, and block_table is [batch, pages]. Of equal scores the lower position wins,
    and a NaN ranks last.

    Returns int32 slots [..., topk], by rising position and then -1, and int32 counts [...]. The
    slots go to `out` if that is given, which is contiguous.
    """
    checks.check_instance("keys", keys, IndexCache)
    leading = ("batch", "tokens") if cu_seqlens_q is None else ("tokens",)
    check_tensor("q", q, (*FLOATS, E4M3.dtype), (*leading, "heads", INDEX_CHANNELS))
    checks.check_bulk("q", q)
    if q.shape[-2] == 0:
        raise ValueError(f"q has shape {list(q.shape)}; it must have a head or more")
    check_tensor("weights", weights, FLOATS, q.shape[:-1])
    checks.check_instance("topk", topk, int)
    if topk < 1:
        raise ValueError(f"topk is {topk}; it must be 1 or more")
    requests = len(q) if cu_seqlens_q is None else checks.ragged_requests(cu_seqlens_q)
    check_tensor("block_table", block_table, INDICES, (requests, "pages"))
    check_tensor("seq_lens", seq_lens, INDICES, (requests,))
    if out is not None:
        check_tensor("out", out, (torch.int32,), (*q.shape[:-2], topk))
        if not out.is_contiguous():
            raise ValueError(f"out has strides {list(out.stride())}; it must be contiguous")
    device = checks.common_device(
        q=q,
        weights=weights,
        keys=keys.pool,
        block_table=block_table,
        seq_lens=seq_lens,
        cu_seqlens_q=cu_seqlens_q,
        out=out,
    )

    executor = backend.executor_for(device)
    if executor is None:
        slots, counts = reference.select_keys(
            q, weights, keys, block_table, seq_lens, topk=topk, cu_seqlens_q=cu_seqlens_q
        )
        return slots if out is None else out.copy_(slots), counts

    if q.dtype is not E4M3.dtype:
        checks.check_kernel_dtype("q", q.dtype)
    checks.check_bulk("keys.pool", keys.pool.flatten(1))
    slots = executor.empty((*q.shape[:-2], topk), torch.int32) if out is None else out
    counts = executor.empty(q.shape[:-2], torch.int32)
    is_ragged = cu_seqlens_q is not None
    call = SelectCall(
        q=q[None] if is_ragged else q,
        weights=weights[None] if is_ragged else weights,
        keys=keys,
        block_table=block_table,
        seq_lens=seq_lens,
        cu_seqlens_q=cu_seqlens_q,
        slots=slots.view(-1, topk),
        counts=counts.view(-1),
    )
    backend.launch(executor, call)
    return slots, counts
