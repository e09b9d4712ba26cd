"""MLA attention in the absorbed form: dense, sparse, and over gathered keys.

Each returns the output and the LSE. Keys are [latent | rope], shared by all heads, and values are
the latent unless they are given.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from cute_kernels.reference.cache import CacheViews
from cute_kernels.reference.masks import query_spans

Scalar = torch.Tensor | float


class SeenKeys(NamedTuple):
    """What one query token attends to. The tensors are [keys, channels]."""

    token: tuple[int, ...]  # its index in the queries
    latent: torch.Tensor
    rope: torch.Tensor
    values: torch.Tensor


def output_dtype(q_nope: torch.Tensor) -> torch.dtype:
    return torch.bfloat16 if q_nope.dtype is torch.float8_e4m3fn else q_nope.dtype


def mla_decode(
    q_nope: torch.Tensor,
    q_rope: torch.Tensor | None,
    cache: CacheViews,
    block_table: torch.Tensor | None,
    seq_lens: torch.Tensor,
    *,
    causal: bool = True,
    cu_seqlens_q: torch.Tensor | None = None,
    precision: torch.dtype = torch.float32,
    **options: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Query j of a request's n sees its first `seq_len - n + 1 + j` keys.

    `options` are those of `attend`.
    """
    if block_table is None:
        table = torch.arange(len(seq_lens), device=seq_lens.device)[:, None]
    else:
        table = block_table.long()
    requests: list[list[tuple[int, ...]]]  # the indices of each one's tokens
    if cu_seqlens_q is None:
        batch, count = q_nope.shape[:2]
        requests = [[(request, token) for token in range(count)] for request in range(batch)]
    else:
        requests = [[(token,) for token in span] for span in query_spans(cu_seqlens_q, len(q_nope))]

    def seen() -> Iterator[SeenKeys]:
        lengths = seq_lens.long().clamp(0, table.shape[1] * cache.page_size).tolist()
        for tokens, length, entries in zip(requests, lengths, table, strict=True):
            positions = torch.arange(length, device=entries.device)
            pages = entries[positions // cache.page_size]
            present = (pages >= 0) & (pages < cache.pages)
            positions = positions[present]
            slots = pages[present] * cache.page_size + positions % cache.page_size
            latent, rope = cache.read(slots, precision)
            for position, token in enumerate(tokens, length - len(tokens)):
                keys = int((positions <= position).sum()) if causal else len(positions)
                yield SeenKeys(token, latent[:keys], rope[:keys], values=latent[:keys])

    return attend(q_nope, q_rope, seen(), precision=precision, **options)


def sparse_mla(
    q_nope: torch.Tensor,
    q_rope: torch.Tensor | None,
    cache: CacheViews,
    indices: torch.Tensor,
    *,
    counts: torch.Tensor | None = None,
    extra_cache: CacheViews | None = None,
    extra_indices: torch.Tensor | None = None,
    extra_counts: torch.Tensor | None = None,
    precision: torch.dtype = torch.float32,
    **options: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    """A token sees each slot of each pool as often as its first `counts` indices name it."""

    def seen() -> Iterator[SeenKeys]:
        for token in itertools.product(*(range(size) for size in indices.shape[:-1])):
            latent, rope = cache.read(_named_slots(cache, indices, counts, token), precision)
            if extra_cache is not None and extra_indices is not None:
                slots = _named_slots(extra_cache, extra_indices, extra_counts, token)
                extra_latent, extra_rope = extra_cache.read(slots, precision)
                latent = torch.cat((latent, extra_latent))
                rope = torch.cat((rope, extra_rope))
            yield SeenKeys(token, latent, rope, values=latent)

    return attend(q_nope, q_rope, seen(), precision=precision, **options)


def _named_slots(
    cache: CacheViews, indices: torch.Tensor, counts: torch.Tensor | None, token: tuple[int, ...]
) -> torch.Tensor:
    slots = indices[token].long()
    if counts is not None:
        slots = slots[: max(int(counts[token]), 0)]
    return slots[(slots >= 0) & (slots < cache.pages * cache.page_size)]


def selected_attention(
    q_nope: torch.Tensor,
    q_rope: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    seq_lens: torch.Tensor,
    *,
    precision: torch.dtype = torch.float32,
    **options: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Token j of n sees the first `seq_len - n + 1 + j` of its own keys, or all of them."""
    tokens, topk = k.shape[1:3]
    latent_width = q_nope.shape[-1]

    def seen() -> Iterator[SeenKeys]:
        for request, length in enumerate(seq_lens.tolist()):
            for token in range(tokens):
                count = min(max(length - tokens + 1 + token, 0), topk)
                keys = k[request, token, :count].to(precision)
                values = v[request, token, :count].to(precision)
                latent = keys[:, :latent_width]
                rope = keys[:, latent_width:]
                yield SeenKeys((request, token), latent, rope, values)

    return attend(q_nope, q_rope, seen(), precision=precision, **options)


def attend(
    q_nope: torch.Tensor,
    q_rope: torch.Tensor | None,
    seen: Iterable[SeenKeys],
    *,
    precision: torch.dtype,
    softmax_scale: Scalar,
    q_scale: Scalar | None = None,
    out_scale: Scalar | None = None,
    sinks: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """A sink is one more logit with no value. A token that `seen` leaves out has no keys."""
    out = q_nope.new_zeros(q_nope.shape, dtype=output_dtype(q_nope))
    if sinks is None:
        sinks = out.new_full(out.shape[-2:-1], -torch.inf, dtype=precision)
    sinks = sinks.to(precision)
    lse = sinks.float().expand(out.shape[:-1]).clone()
    for token, latent, rope, values in seen:
        scores = q_nope[token].to(precision) @ latent.T
        if q_rope is not None:
            scores = scores + q_rope[token].to(precision) @ rope.T
        scores = scores * softmax_scale * (1.0 if q_scale is None else q_scale)
        logits = torch.cat((sinks[:, None], scores), -1)
        # With the clamp, a sink of +inf takes all the weight and gives no NaN.
        weights = logits.clamp_max(torch.finfo(precision).max).softmax(-1)
        out[token] = weights[:, 1:] @ values * (1.0 if out_scale is None else out_scale)
        lse[token] = logits.logsumexp(-1)
    return out, lse
