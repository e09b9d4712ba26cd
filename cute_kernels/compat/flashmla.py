"""FlashMLA's decode and sparse prefill, with the further arguments of the copy in vLLM 0.35."""

import math
from dataclasses import dataclass
from typing import Any, cast

import torch

from cute_kernels.compat.common import OutAndLse, require, split_query, wrap_pool
from cute_kernels.formats import LATENT
from cute_kernels.ops import checks
from cute_kernels.ops.checks import FLOATS, INDICES, check_tensor
from cute_kernels.ops.mla.decode import mla_decode
from cute_kernels.ops.mla.sparse import sparse_mla
from cute_kernels.ops.registry import replayed


@dataclass
class FlashMLASchedMeta:
    """Engines keep one and fill its fields. Our kernels schedule themselves, and read none."""

    have_initialized: bool = False
    config: Any = None
    tile_scheduler_metadata: torch.Tensor | None = None
    num_splits: torch.Tensor | None = None


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    block_table: torch.Tensor | None,
    cache_seqlens: torch.Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: Any,
    num_splits: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: torch.Tensor | None = None,
    attn_sink: torch.Tensor | None = None,
    extra_k_cache: torch.Tensor | None = None,
    extra_indices_in_kvcache: torch.Tensor | None = None,
    topk_length: torch.Tensor | None = None,
    extra_topk_length: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    enable_batch_invariant: bool = False,
    *,
    descale_q: torch.Tensor | None = None,
    descale_k: torch.Tensor | None = None,
) -> OutAndLse:
    """The LSE is [batch, heads, tokens] in base e.

    It leaves the sink out, and is +inf for a row with no keys.

    The cache's format follows from its rows: 576 values of 16 or 8 bits, or 656 bytes. Each works
    dense or sparse.
    """
    require(
        head_dim_v=(head_dim_v, LATENT),
        extra_k_cache=(extra_k_cache, None),
        extra_indices_in_kvcache=(extra_indices_in_kvcache, None),
        extra_topk_length=(extra_topk_length, None),
    )
    state = _attend_to_pages(
        q,
        k_cache,
        block_table,
        cache_seqlens,
        softmax_scale,
        causal,
        indices,
        attn_sink,
        topk_length,
        out,
        enable_batch_invariant or _has_one_part(tile_scheduler_metadata),
        descale_q,
        descale_k,
    )
    out, lse = _finished(state, attn_sink)
    return out, lse.mT.contiguous()


@replayed("flash_mla_with_kvcache", writes=("out",))
def _attend_to_pages(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    block_table: torch.Tensor | None,
    cache_seqlens: torch.Tensor | None,
    softmax_scale: float | None,
    causal: bool,
    indices: torch.Tensor | None,
    attn_sink: torch.Tensor | None,
    topk_length: torch.Tensor | None,
    out: torch.Tensor | None,
    batch_invariant: bool,
    descale_q: torch.Tensor | None,
    descale_k: torch.Tensor | None,
) -> OutAndLse:
    checks.check_instance("k_cache", k_cache, torch.Tensor)
    if k_cache.ndim == 4:  # several KV heads on pages of one row would pass for FlashInfer's layout
        check_tensor("k_cache", k_cache, (k_cache.dtype,), ("pages", "page", 1, "row"))
    q_nope, q_rope = split_query("q", q, "batch", "tokens")
    cache = wrap_pool("k_cache", k_cache, descale_k)
    _check_sink(attn_sink, q)
    options: dict[str, Any] = {
        "softmax_scale": q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale,
        "q_scale": descale_q,
        "out": out,
        "return_lse": True,
        "batch_invariant": batch_invariant,
    }

    if indices is None:
        require(topk_length=(topk_length, None))
        if block_table is None or cache_seqlens is None:
            raise ValueError(
                "indices is None, so attention is dense; it needs block_table and cache_seqlens"
            )
        options["causal"] = causal
        state = mla_decode(q_nope, q_rope, cache, block_table, cache_seqlens, **options)
    else:
        require(causal=(causal, False))
        if topk_length is not None:
            check_tensor("topk_length", topk_length, INDICES, q.shape[:1])
            options["counts"] = topk_length[:, None].expand(q.shape[:2]).contiguous()
        state = sparse_mla(q_nope, q_rope, cache, indices, **options)
    return cast(OutAndLse, state)


def flash_mla_sparse_fwd(
    q: torch.Tensor,
    kv: torch.Tensor,
    indices: torch.Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: torch.Tensor | None = None,
    topk_length: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> tuple[torch.Tensor, None, torch.Tensor]:
    """The LSE is [tokens, heads], and otherwise as above.

    `max_logits`, which vLLM and SGLang both drop, is None.
    """
    require(d_v=(d_v, LATENT))
    state = _attend_to_rows(q, kv, indices, sm_scale, attn_sink, topk_length, out)
    out, lse = _finished(state, attn_sink)
    return out, None, lse


@replayed("flash_mla_sparse_fwd", writes=("out",))
def _attend_to_rows(
    q: torch.Tensor,
    kv: torch.Tensor,
    indices: torch.Tensor,
    sm_scale: float,
    attn_sink: torch.Tensor | None,
    topk_length: torch.Tensor | None,
    out: torch.Tensor | None,
) -> OutAndLse:
    q_nope, q_rope = split_query("q", q, "tokens")
    check_tensor("kv", kv, FLOATS, ("keys", 1, q.shape[-1]))
    check_tensor("indices", indices, INDICES, (len(q), 1, "topk"))
    _check_sink(attn_sink, q)
    state = sparse_mla(
        q_nope,
        q_rope,
        wrap_pool("kv", kv),
        indices[:, 0],
        softmax_scale=sm_scale,
        counts=topk_length,
        out=out,
        return_lse=True,
    )
    return cast(OutAndLse, state)


def _has_one_part(metadata: Any) -> bool:
    """vLLM's dense back end asks for batch invariance by a schedule that gives one SM all work."""
    schedule = getattr(metadata, "tile_scheduler_metadata", None)
    return schedule is not None and len(schedule) == 1


def _check_sink(sink: torch.Tensor | None, q: torch.Tensor) -> None:
    if sink is not None:
        check_tensor("attn_sink", sink, FLOATS, q.shape[-2:-1])
        checks.common_device(q=q, attn_sink=sink)


def _finished(state: OutAndLse, sink: torch.Tensor | None) -> OutAndLse:
    """Apply the sink to the output, and mark a row with no keys by an LSE of +inf.

    The kernels are not given the sink, since the keys' own LSE cannot be had back from one that a
    large sink dominates.
    """
    out, lse = state
    if sink is not None:
        keys_weight = (lse - sink).sigmoid().nan_to_num(0.0)  # NaN with no keys and a sink of -inf
        out.mul_(keys_weight[..., None])
    return out, lse.nan_to_num_(math.nan, posinf=math.inf, neginf=math.inf)
