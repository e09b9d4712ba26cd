"""Calls of the decode, pair and prefill kernels."""

import inspect
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import torch

import cute_kernels as ck
from cute_kernels.kernels.calls import AttentionCall, Paged
from cute_kernels.ops import backend
from scripts.workloads.tensors import SCALE, SPIKE, random


def _mla_cache(format: str, decades: tuple[float, float] = (0, 1.5), **options: Any) -> ck.MlaCache:
    cache = ck.MlaCache.allocate(12, 64, format, **options)
    growth = torch.logspace(*decades, 768)[:, None]  # later keys score higher, so that the softmax rescales
    growth[170] *= SPIKE
    cache.write(torch.arange(768), random(768, 512) * growth, random(768, 64))
    return cache


def decode(heads: int, lengths: list[int], dtype: torch.dtype, format: str = "fp8_ds_mla") -> object:
    table, seq_lens = torch.arange(80).int().expand(len(lengths), 80), torch.tensor(lengths).int()
    q_nope, q_rope = (random(len(lengths), 1, heads, width, dtype=dtype) for width in (512, 64))
    return ck.mla_decode(q_nope, q_rope, _mla_cache(format), table, seq_lens, softmax_scale=SCALE)


def before_weights(attend: Callable[..., object], *arguments: Any, **options: Any) -> object:
    """Call an operator as a layer does, but without the projections around it."""
    with backend.collecting() as calls:
        result = inspect.unwrap(attend)(*arguments, **options)
    if executor := backend.executor_for(torch.device("cpu")):
        weights = (random(40_000), random(40_008))
        (call,) = cast(list[AttentionCall], calls)
        is_dense = isinstance(call.source, Paged)
        backend.launch(executor, replace(call, follows_prolog=is_dense, next_weights=weights))
    return result


def decode_in_a_layer(heads: int, dtype: torch.dtype, format: str) -> object:
    """Ragged queries, after 130 requests that have none. One request has several tiles of rows."""
    seq_lens = torch.tensor([0] * 130 + [700, 130, 0]).int()
    starts = torch.tensor([0] * 131 + [1, 4, 5]).int()
    table = torch.arange(12).int().expand(len(seq_lens), 12)
    q_nope, q_rope = (random(5, heads, width, dtype=dtype) for width in (512, 64))
    options = {"softmax_scale": SCALE, "cu_seqlens_q": starts, "max_seqlen_q": 1, "kernel": "narrow"}
    return before_weights(ck.mla_decode, q_nope, q_rope, _mla_cache(format), table, seq_lens, **options)


def decode_in_two_row_sets() -> object:
    """In each request one set of rows has no query, so that the other raises its max alone."""
    q_nope, q_rope = (random(2, 1, 40, width) for width in (512, 64))
    for q in (q_nope, q_rope):
        q[0, :, :32] = q[1, :, 32:] = 0
    table, seq_lens = torch.arange(12).int().expand(2, 12), torch.tensor([768, 768]).int()
    return ck.mla_decode(q_nope, q_rope, _mla_cache("fp8"), table, seq_lens, softmax_scale=SCALE)


def e4m3_decode(lengths: list[int]) -> object:
    """Ragged queries, after 130 requests that have none. Scores rise and fall."""
    seq_lens = torch.tensor([0] * 130 + lengths).int()
    table = torch.arange(12).roll(4).int().expand(len(seq_lens), 12)
    starts = (torch.arange(len(table) + 1) - 130).clamp_min(0).int()
    q_nope, q_rope = (random(len(lengths), 8, width, dtype=torch.float8_e4m3fn) for width in (512, 64))
    return ck.mla_decode(
        q_nope, q_rope, _mla_cache("fp8"), table, seq_lens, softmax_scale=SCALE, cu_seqlens_q=starts, max_seqlen_q=1
    )


def sparse(counts: list[int], heads: int = 24, run: Callable[..., object] = operator.call) -> object:
    """On an int8 cache with a scale for each channel. Every seventh index is invalid, and scores rise and fall."""
    scale, rope_scale = (random(width, dtype=torch.float32, std=0.2) for width in (512, 64))
    slots = torch.arange(768).roll(256).int().masked_fill(torch.arange(768) % 7 == 3, -1).expand(len(counts), 768)
    q_nope, q_rope = (random(len(counts), heads, width) for width in (512, 64))
    cache = _mla_cache("int8", scale=scale, rope_scale=rope_scale)
    return run(ck.sparse_mla, q_nope, q_rope, cache, slots, softmax_scale=SCALE, counts=torch.tensor(counts).int())


def two_pools(
    formats: tuple[str, str],
    heads: int,
    counts: list[int],
    extra_counts: list[int],
    run: Callable[..., object] = operator.call,
) -> object:
    """Every seventh index is invalid, and scores rise and fall."""
    caches = [ck.MlaCache.allocate(12, 64, format) for format in formats]
    growth = torch.logspace(0, 1.5, 768)[:, None]
    growth[700] *= SPIKE
    for cache in caches:
        cache.write(torch.arange(768), random(768, 512) * growth, None)
    slots = torch.arange(768).roll(256).int().masked_fill(torch.arange(768) % 7 == 3, -1).expand(len(counts), 768)
    extra: dict[str, Any] = {
        "extra_cache": caches[1],
        "extra_indices": slots,
        "extra_counts": torch.tensor(extra_counts).int(),
    }
    q = random(len(counts), heads, 512)
    if heads > 32:
        q[0, 32:] = q[-1, :32] = 0  # so that each set of 32 rows raises its max alone
    return run(
        ck.sparse_mla, q, None, caches[0], slots, softmax_scale=SCALE, counts=torch.tensor(counts).int(), **extra
    )


def sparse_in_clusters(counts: list[int], heads: int = 7, run: Callable[..., object] = operator.call) -> object:
    """Few enough tokens for one wave. A CTA has one item, so only long ones take its rings round."""
    slots = torch.arange(max(counts)).remainder(768).int().expand(len(counts), -1)
    q_nope, q_rope = (random(len(counts), heads, width) for width in (512, 64))
    cache = _mla_cache("fp8")
    return run(ck.sparse_mla, q_nope, q_rope, cache, slots, softmax_scale=SCALE, counts=torch.tensor(counts).int())


def sparse_without_counts() -> object:
    q_nope, q_rope = (random(1, 7, width) for width in (512, 64))
    return ck.sparse_mla(q_nope, q_rope, _mla_cache("fp8"), torch.arange(250).int()[None], softmax_scale=SCALE)


def nvfp4(kernel: str | None, tokens: list[int] | int, lengths: list[int], gap: int = 0, **options: Any) -> object:
    """With e4m3 queries, which a launch of its own widens."""
    views = ck.nvfp4_views(torch.zeros(48, 2, 16, 72, dtype=torch.uint8), interleaved_v_scales=True)
    for codes in (views.k, views.v):
        codes.copy_(random(*codes.shape, dtype=torch.float8_e4m3fn).view(torch.uint8))
    for scales in (views.k_block_scale, views.v_block_scale):
        growth = torch.logspace(-1, 1, 48).view(48, *[1] * (scales.ndim - 1))  # so that the softmax rescales
        scales.copy_((random(*scales.shape) * growth).to(torch.float8_e4m3fn).view(torch.uint8))
    q, starts = _queries(tokens, 2, 128, dtype=torch.float8_e4m3fn)
    return ck.attention(
        q,
        **views._asdict(),
        block_table=(torch.arange(320, dtype=torch.int32) % 48).expand(len(lengths), 320),
        seq_lens=torch.tensor(lengths, dtype=torch.int32),
        cu_seqlens_q=starts,
        max_seqlen_q=None if isinstance(tokens, int) else max(tokens),
        q_scale=SCALE,
        kernel=kernel,
        out=torch.zeros(*q.shape[:-1], 128 + gap, dtype=torch.bfloat16)[..., :128],
        **options,
    )


def wide_decode(
    format: str, dtype: torch.dtype, lengths: list[int], tokens: list[int], gap: int, uneven_pages: tuple[int, ...] = ()
) -> object:
    """28 heads, with `gap` channels between the output's rows. The scales of `uneven_pages` are no powers of two."""
    cache = _mla_cache(format, decades=(-1, 1))
    for page in uneven_pages:
        assert cache.token_scales is not None
        cache.token_scales[page] *= 0.9
    table = (torch.arange(20, dtype=torch.int32) % 12).expand(len(lengths), 20)
    return ck.mla_decode(
        random(sum(tokens), 28, 512, dtype=dtype),
        random(sum(tokens), 28, 64, dtype=dtype),
        cache,
        table,
        torch.tensor(lengths, dtype=torch.int32),
        softmax_scale=SCALE,
        cu_seqlens_q=torch.tensor([0, *tokens]).cumsum(0).int(),
        max_seqlen_q=3,
        kernel="wide",
        out=torch.zeros(sum(tokens), 28, 512 + gap, dtype=torch.bfloat16)[..., :512],
    )


def _queries(tokens: list[int] | int, *row: int, dtype: torch.dtype = torch.bfloat16) -> tuple[torch.Tensor, Any]:
    """Returns q and its starts: ragged tokens, or one token for each of so many requests."""
    if isinstance(tokens, int):
        return random(tokens, 1, *row, dtype=dtype), None
    return random(sum(tokens), *row, dtype=dtype), torch.tensor([0, *tokens]).cumsum(0).int()


def gqa_decode(heads: int, lengths: list[int], tokens: list[int] | int, dim: int = 128, **options: Any) -> object:
    growth = torch.logspace(0, 1.5, 768).view(48, 16, 1, 1)
    k, v = (random(48, 16, 2, dim, std=std).to(torch.float8_e4m3fn) for std in (1, 2))
    q, starts = _queries(tokens, heads, dim)
    return ck.attention(
        q,
        k,
        v,
        k_scale=growth,
        v_scale=growth.flip(0),
        block_table=(torch.arange(320, dtype=torch.int32) % 48).expand(len(lengths), 320),
        seq_lens=torch.tensor(lengths, dtype=torch.int32),
        cu_seqlens_q=starts,
        max_seqlen_q=None if starts is None else 2,
        causal=True,
        **options,
    )


def prefill(
    dim: int,
    stored: torch.dtype,
    tokens: list[int],
    lengths: list[int],
    gap: int = 0,
    dtype: torch.dtype = torch.bfloat16,
    **options: Any,
) -> object:
    """On pages of 16, with `gap` channels between the output's rows. Several requests are ragged."""
    pages = max(-(-max(lengths) // 16), 40)
    growth = torch.logspace(0, 1.5, 40)[:, None, None, None]  # later keys score higher, so that the softmax rescales
    k, v = (random(40, 16, 1, dim) * growth).to(stored), random(40, 16, 1, dim, std=9.0).to(stored)
    if stored is torch.int8:
        options |= {"k_scale": random(40, 16, 1, 2), "v_scale": random(40, 16, 1, 2)}
    if dtype is torch.float16:  # one scale a key, and some values beyond fp16
        options |= {"k_scale": random(40, 16, 1, 1), "v_scale": random(40, 16, 1, 1) * growth**2}
    rows = (sum(tokens), 2) if len(tokens) > 1 else (1, *tokens, 2)
    out = torch.zeros(*rows, dim + gap, dtype=dtype if dtype.itemsize == 2 else torch.bfloat16)[..., :dim]
    return ck.attention(
        random(*rows, dim, dtype=dtype),
        k,
        v,
        block_table=(torch.arange(pages, dtype=torch.int32) % 40).expand(len(tokens), pages),
        seq_lens=torch.tensor(lengths, dtype=torch.int32),
        cu_seqlens_q=torch.tensor([0, *tokens]).cumsum(0).int() if len(tokens) > 1 else None,
        out=out,
        **{"kernel": "prefill", **options},
    )
