"""FlashMLA's decode and sparse prefill, with the further arguments of the copy in vLLM 0.36."""

import math
from dataclasses import dataclass
from typing import Any, cast

import torch

from cute_kernels.compat.common import (
    WITH_ROPE,
    WITHOUT_ROPE,
    OutAndLse,
    Widths,
    require,
    split_query,
    wrap_fp32_scales,
    wrap_pool,
)
from cute_kernels.formats import LATENT
from cute_kernels.ops import checks
from cute_kernels.ops.checks import FLOATS, INDICES, check_tensor
from cute_kernels.ops.mla.decode import mla_decode
from cute_kernels.ops.mla.sparse import sparse_mla
from cute_kernels.ops.registry import replayed

NO_ROPE_FORMAT = "V32_NO_ROPE"  # SGLang's name for 528 bytes that end in four fp32 scales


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
    kv_format: str | None = None,
    use_legacy: bool = False,
    return_lse: bool = True,
) -> tuple[torch.Tensor, Any]:
    """The LSE is [batch, heads, tokens] in base e.

    It leaves the sink out, and is +inf for a row with no keys. With `return_lse=False`, which is
    ours, it is None and the kernel applies the sink, so nothing else is launched.

    A cache's format follows from the sizes of a query and a row, and each works dense or sparse.
    Rows of 528 and 288 bytes hold their own scales, as in FlashMLA since 2026-09-30. Its older
    pages have the same shape, and need `use_legacy`. That and `kv_format` are from SGLang's copy.
    """
    require(head_dim_v=(head_dim_v, LATENT))
    state = _attend_to_pages(
        q,
        k_cache,
        kv_format,
        bool(use_legacy),
        block_table,
        cache_seqlens,
        softmax_scale,
        causal,
        indices,
        topk_length,
        extra_k_cache,
        extra_indices_in_kvcache,
        extra_topk_length,
        attn_sink,
        out,
        enable_batch_invariant or _has_one_part(tile_scheduler_metadata),
        descale_q,
        descale_k,
        return_lse,
    )
    if not return_lse:
        return state[0], None
    out, lse = _finished(state, attn_sink)
    return out, lse.mT.contiguous()


@replayed("flash_mla_with_kvcache", writes=("out",))
def _attend_to_pages(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    kv_format: str | None,
    is_split: bool,
    block_table: torch.Tensor | None,
    cache_seqlens: torch.Tensor | None,
    softmax_scale: float | None,
    causal: bool,
    indices: torch.Tensor | None,
    topk_length: torch.Tensor | None,
    extra_k_cache: torch.Tensor | None,
    extra_indices: torch.Tensor | None,
    extra_topk_length: torch.Tensor | None,
    attn_sink: torch.Tensor | None,
    out: torch.Tensor | None,
    batch_invariant: bool,
    descale_q: torch.Tensor | None,
    descale_k: torch.Tensor | None,
    needs_lse: bool,
) -> OutAndLse:
    widths = _widths_of(q)
    require(kv_format=(kv_format, None, "V32" if widths == WITH_ROPE else NO_ROPE_FORMAT))
    q_nope, q_rope = split_query("q", q, widths, "batch", "tokens")
    _check_one_head("k_cache", k_cache)
    if kv_format == NO_ROPE_FORMAT:
        require(descale_k=(descale_k, None), extra_k_cache=(extra_k_cache, None))
        cache = wrap_fp32_scales("k_cache", k_cache)
    else:
        cache = wrap_pool("k_cache", k_cache, widths, descale_k, is_split)
    _check_sink(attn_sink, q)
    options: dict[str, Any] = {
        "softmax_scale": q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale,
        "q_scale": descale_q,
        "sinks": None if needs_lse else attn_sink,
        "out": out,
        "return_lse": True,
        "batch_invariant": batch_invariant,
    }

    if extra_k_cache is None:
        require(
            extra_indices_in_kvcache=(extra_indices, None),
            extra_topk_length=(extra_topk_length, None),
        )
    elif indices is None or extra_indices is None or widths == WITH_ROPE:
        raise ValueError(
            f"extra_k_cache was given; it needs queries of {LATENT} channels, "
            "indices and extra_indices_in_kvcache"
        )
    else:
        _check_one_head("extra_k_cache", extra_k_cache)
        check_tensor("extra_indices_in_kvcache", extra_indices, INDICES, (*q.shape[:2], "topk"))
        options["extra_cache"] = wrap_pool(
            "extra_k_cache", extra_k_cache, widths, descale_k, is_split
        )
        options["extra_indices"] = extra_indices
        options["extra_counts"] = _by_token("extra_topk_length", extra_topk_length, q)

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
        options["counts"] = _by_token("topk_length", topk_length, q)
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
    *,
    return_lse: bool = True,
) -> tuple[torch.Tensor, None, Any]:
    """The LSE is [tokens, heads], and otherwise as above. Rows are 576 or 512 wide.

    `max_logits`, which vLLM and SGLang both drop, is None.
    """
    require(d_v=(d_v, LATENT))
    state = _attend_to_rows(q, kv, indices, sm_scale, attn_sink, topk_length, out, return_lse)
    if not return_lse:
        return state[0], None, None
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
    needs_lse: bool,
) -> OutAndLse:
    widths = _widths_of(q)
    q_nope, q_rope = split_query("q", q, widths, "tokens")
    check_tensor("kv", kv, FLOATS, ("keys", 1, q.shape[-1]))
    check_tensor("indices", indices, INDICES, (len(q), 1, "topk"))
    _check_sink(attn_sink, q)
    state = sparse_mla(
        q_nope,
        q_rope,
        wrap_pool("kv", kv, widths),
        indices[:, 0],
        softmax_scale=sm_scale,
        counts=topk_length,
        sinks=None if needs_lse else attn_sink,
        out=out,
        return_lse=True,
    )
    return cast(OutAndLse, state)


def _widths_of(q: torch.Tensor) -> Widths:
    checks.check_instance("q", q, torch.Tensor)
    return WITHOUT_ROPE if q.shape[-1:] == (LATENT,) else WITH_ROPE


def _check_one_head(name: str, pool: torch.Tensor) -> None:
    checks.check_instance(name, pool, torch.Tensor)
    if pool.ndim == 4:  # several KV heads on pages of one row would pass for FlashInfer's layout
        check_tensor(name, pool, (pool.dtype,), ("pages", "page", 1, "row"))


def _by_token(name: str, lengths: torch.Tensor | None, q: torch.Tensor) -> torch.Tensor | None:
    """Give each token its request's length. With one token a request, that is a view."""
    if lengths is None:
        return None
    check_tensor(name, lengths, INDICES, q.shape[:1])
    return lengths[:, None].expand(q.shape[:2]).contiguous()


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
        keys_weight = lse.sub(sink).sigmoid_().nan_to_num_(0.0)  # NaN if both are -inf
        out.mul_(keys_weight.unsqueeze(-1))
    return out, lse.nan_to_num_(math.nan, posinf=math.inf, neginf=math.inf)
