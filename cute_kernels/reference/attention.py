"""Attention on a KV cache of 4, 8 or 16 bits, appending to the cache, and merging two results."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from cute_kernels.formats import E2M1, NVFP4, SCALE_INTERLEAVE
from cute_kernels.reference.blocks import decoded, encoded_nvfp4
from cute_kernels.reference.cache import OptionalScale, quantise, scale_for
from cute_kernels.reference.masks import Reach, Window, query_spans

RowIndex = tuple[torch.Tensor, ...]  # an index for each dimension of a cache before its heads

_SCORES_AT_ONCE = 2**22  # bounds the memory of a long prompt
# In fp32 a larger cap changes no logit that a softmax can resolve, and a smaller one leaves them
# all as good as zero.
_LEAST_SOFTCAP = 2.0**-40
_MOST_SOFTCAP = 2.0**40


class _RequestKeys(NamedTuple):
    length: int
    positions: torch.Tensor  # of those of its keys that are in the pool
    rows: RowIndex  # where those are


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    k_scale: OptionalScale = None,
    v_scale: OptionalScale = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window: Window = None,
    chunk: int | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    seq_lens: torch.Tensor | None = None,
    cu_seqlens_q: torch.Tensor | None = None,
    cu_seqlens_k: torch.Tensor | None = None,
    k_block_scale: torch.Tensor | None = None,
    v_block_scale: torch.Tensor | None = None,
    precision: torch.dtype = torch.float32,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the output and the LSE. A cache row that no query sees is never read."""
    heads, head_dim = q.shape[-2:]
    kv_heads = k.shape[-2]
    reach = Reach.of(causal, window, chunk)
    if softmax_scale is None:
        softmax_scale = head_dim**-0.5
    if softcap is not None:
        softcap = tamed_softcap(softcap)
    if sinks is None:
        sinks = torch.full((heads,), -torch.inf, device=q.device)
    out = q.new_zeros((*q.shape[:-1], channels_of(v, v_block_scale)))
    lse = sinks.float().expand(q.shape[:-1]).clone()

    requests: Sequence[int | slice] = range(len(q))
    if cu_seqlens_q is not None:
        requests = [slice(span.start, span.stop) for span in query_spans(cu_seqlens_q, len(q))]
    requests_keys = _keys(k, block_table, seq_lens, cu_seqlens_k)
    for request, (length, positions, rows) in zip(requests, requests_keys, strict=True):
        tokens = len(q[request])
        query_positions = torch.arange(length - tokens, length, device=q.device)
        unseen = int((positions < reach.first_key(length - tokens)).sum())
        positions = positions[unseen:]
        rows = tuple(index[unseen:] for index in rows)
        keys = _read(k, k_scale, k_block_scale, rows, precision)
        values = _read(v, v_scale, v_block_scale, rows, precision)

        tokens_at_once = max(_SCORES_AT_ONCE // max(heads * len(positions), 1), 1)
        for start in range(0, tokens, tokens_at_once):
            some = slice(start, start + tokens_at_once)
            # t is a token, h a KV head, g a query head of its group, k a key, and d a channel.
            queries = q[request][some].to(precision).unflatten(1, (kv_heads, -1))
            scores = torch.einsum("thgd,khd->thgk", queries, keys).flatten(1, 2) * softmax_scale
            if softcap is not None:
                scores = softcap * torch.tanh(scores / softcap)
            seen = reach.sees(query_positions[some], positions)
            scores.masked_fill_(~seen[:, None], -torch.inf)
            row_lse = torch.logaddexp(scores.logsumexp(-1), sinks.to(precision))
            weights = _weights(scores, row_lse[..., None]).unflatten(1, queries.shape[1:3])
            out[request][some] = torch.einsum("thgk,khd->thgd", weights, values).flatten(1, 2)
            lse[request][some] = row_lse
    return out, lse


def channels_of(cache: torch.Tensor, block_scale: torch.Tensor | None) -> int:
    """Returns the channels of a head. With block scales, a byte holds two."""
    return cache.shape[-1] if block_scale is None else E2M1.count_in(cache.shape[-1])


def tamed_softcap(softcap: float) -> float:
    """Returns a cap with the same effect, whose products and quotients fp32 can hold."""
    return min(max(softcap, _LEAST_SOFTCAP), _MOST_SOFTCAP)


def append_kv(
    k: torch.Tensor,
    v: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    slots: torch.Tensor,
    *,
    k_scale: OptionalScale = None,
    v_scale: OptionalScale = None,
    k_scale_out: torch.Tensor | None = None,
    v_scale_out: torch.Tensor | None = None,
    k_block_scale: torch.Tensor | None = None,
    v_block_scale: torch.Tensor | None = None,
    block_scale_rule: str = "amax",
) -> None:
    """Store k and v [..., heads, ·] in caches [pages, page, heads, ·].

    A slot outside the pool is skipped.
    """
    pages, page_size = k_cache.shape[:2]
    slots = slots.long()
    kept = (slots >= 0) & (slots < pages * page_size)
    rows = (slots[kept] // page_size, slots[kept] % page_size)
    if k_block_scale is not None and v_block_scale is not None:
        _write_nvfp4(k_cache, rows, k[kept].float(), k_scale, k_block_scale, block_scale_rule)
        _write_nvfp4(v_cache, rows, v[kept].float(), v_scale, v_block_scale, block_scale_rule)
    else:
        _write(k_cache, rows, k[kept].float(), k_scale, k_scale_out)
        _write(v_cache, rows, v[kept].float(), v_scale, v_scale_out)


def merge_states(
    out_a: torch.Tensor,
    lse_a: torch.Tensor,
    out_b: torch.Tensor,
    lse_b: torch.Tensor,
    *,
    precision: torch.dtype = torch.float32,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns attention over the union of two sets of keys.

    An infinite LSE marks an empty state, whose output is ignored.
    """
    lse_a = lse_a.to(precision).masked_fill(lse_a.isinf(), -torch.inf)
    lse_b = lse_b.to(precision).masked_fill(lse_b.isinf(), -torch.inf)
    lse = torch.logaddexp(lse_a, lse_b)

    def weighted(out: torch.Tensor, own_lse: torch.Tensor) -> torch.Tensor:
        is_empty = own_lse[..., None] == -torch.inf
        return torch.where(is_empty, 0.0, out.to(precision) * _weights(own_lse, lse)[..., None])

    merged = weighted(out_a, lse_a) + weighted(out_b, lse_b)
    return merged.to(out_a.dtype), lse.float()


def _weights(logits: torch.Tensor, lse: torch.Tensor) -> torch.Tensor:
    """Returns exp(logits - lse), which in a row with no keys is zero rather than NaN."""
    return (logits - torch.where(lse == -torch.inf, 0.0, lse)).exp()


def _keys(
    k: torch.Tensor,
    block_table: torch.Tensor | None,
    seq_lens: torch.Tensor | None,
    cu_seqlens_k: torch.Tensor | None,
) -> Iterator[_RequestKeys]:
    if cu_seqlens_k is not None:
        bounds = cu_seqlens_k.long().clamp(0, len(k)).tolist()
        for start, end in itertools.pairwise(bounds):
            positions = torch.arange(max(end - start, 0), device=k.device)
            yield _RequestKeys(len(positions), positions, (start + positions,))
        return
    pool_pages, page_size = k.shape[:2]
    if block_table is None:
        block_table = torch.arange(pool_pages, device=k.device)[:, None]
    room = block_table.shape[1] * page_size
    for request, entries in enumerate(block_table.long()):
        length = room if seq_lens is None else min(max(int(seq_lens[request]), 0), room)
        positions = torch.arange(length, device=k.device)
        pages = entries[positions // page_size]
        present = (pages >= 0) & (pages < pool_pages)
        positions = positions[present]
        yield _RequestKeys(length, positions, (pages[present], positions % page_size))


def _read(
    cache: torch.Tensor,
    scale: OptionalScale,
    block_scale: torch.Tensor | None,
    rows: RowIndex,
    precision: torch.dtype,
) -> torch.Tensor:
    if block_scale is None:
        return cache[rows].to(precision) * _per_channel(scale, cache, rows, precision)
    codes = cache.view(torch.uint8)[rows]
    values = decoded(codes, block_scale[_scale_rows(block_scale, rows)], NVFP4, precision)
    return values * _per_head(scale, values)


def _write_nvfp4(
    cache: torch.Tensor,
    rows: RowIndex,
    values: torch.Tensor,
    scale: OptionalScale,
    block_scale: torch.Tensor,
    rule: str,
) -> None:
    codes, scales = encoded_nvfp4(values, _per_head(scale, values), tries_four=rule == "4over6")
    cache.view(torch.uint8)[rows] = codes
    block_scale.view(torch.uint8)[_scale_rows(block_scale, rows)] = scales


def _scale_rows(block_scale: torch.Tensor, rows: RowIndex) -> RowIndex:
    """Interleaved scales have two dimensions for a page's tokens."""
    if block_scale.ndim < 5:
        return rows
    page, token = rows
    return page, token // SCALE_INTERLEAVE, token % SCALE_INTERLEAVE


def _per_head(scale: OptionalScale, values: torch.Tensor) -> torch.Tensor:
    """Returns a scalar, or a scale for each head, as [heads or 1, 1]."""
    if not isinstance(scale, torch.Tensor):
        return values.new_full((1, 1), 1.0 if scale is None else scale)
    return scale.reshape(-1, 1).to(values.dtype)


def _write(
    cache: torch.Tensor,
    rows: RowIndex,
    values: torch.Tensor,
    scale: OptionalScale,
    scale_out: torch.Tensor | None,
) -> None:
    if scale_out is not None:
        amax = values.unflatten(-1, (scale_out.shape[-1], -1)).abs().amax(-1)
        scale_out[rows] = scale_for(amax, cache.dtype).to(scale_out.dtype)
        scale = scale_out  # as rounded, which is what a reader will multiply by
    cache[rows] = quantise(values, _per_channel(scale, cache, rows, torch.float32), cache.dtype)


def _per_channel(
    scale: OptionalScale, cache: torch.Tensor, rows: RowIndex, precision: torch.dtype
) -> torch.Tensor:
    """Returns scales that broadcast against `cache[rows]`."""
    if not isinstance(scale, torch.Tensor):
        return torch.full((), 1.0 if scale is None else scale, dtype=precision, device=cache.device)
    if scale.numel() == 1:
        return scale.reshape(()).to(precision)
    groups = scale.shape[-1]
    per_group = scale.expand(*cache.shape[:-1], groups)[rows].to(precision)
    return per_group.repeat_interleave(cache.shape[-1] // groups, -1)
