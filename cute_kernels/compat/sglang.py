"""SGLang 1.0's `flash_mla_interface`: FlashMLA's, but for argument order, metadata and LSE base."""

from typing import Any

import torch

from cute_kernels.compat import flashmla
from cute_kernels.compat.common import FP32_SCALED_ROW, LOG2_E, require
from cute_kernels.compat.flashmla import FlashMLASchedMeta

_SCHEDULE_WORDS = 8


def get_mla_metadata(
    cache_seqlens: torch.Tensor | None = None,
    num_q_tokens_per_head_k: int | None = None,
    num_heads_k: int | None = None,
    num_heads_q: int | None = None,
    is_fp8_kvcache: bool = False,
    topk: int | None = None,
) -> tuple[torch.Tensor | FlashMLASchedMeta, torch.Tensor | None]:
    """Nothing of ours reads a schedule, but SGLang slices it and copies it for its graphs."""
    if cache_seqlens is None:
        return flashmla.get_mla_metadata()
    schedule = cache_seqlens.new_zeros((1, _SCHEDULE_WORDS), dtype=torch.int32)
    return schedule, schedule.new_zeros(len(cache_seqlens) + 1)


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
    descale_q: torch.Tensor | None = None,
    descale_k: torch.Tensor | None = None,
    is_fp8_kvcache: bool = False,
    indices: torch.Tensor | None = None,
    attn_sink: torch.Tensor | None = None,
    extra_k_cache: torch.Tensor | None = None,
    extra_indices_in_kvcache: torch.Tensor | None = None,
    topk_length: torch.Tensor | None = None,
    extra_topk_length: torch.Tensor | None = None,
    kv_format: str | None = None,
    *,
    use_legacy: bool = True,
    heads_per_group: int = 0,
    return_lse: bool = True,
) -> tuple[torch.Tensor, Any]:
    """With `use_legacy`, V4.1's pages have their scales after all their rows."""
    require(heads_per_group=(heads_per_group, 0))
    # A schedule of tensors predates V4.1, so beside one 528 bytes have their older meaning.
    has_old_schedule = indices is not None and isinstance(tile_scheduler_metadata, torch.Tensor)
    if has_old_schedule and kv_format is None and k_cache.shape[-1] == FP32_SCALED_ROW:
        kv_format = flashmla.NO_ROPE_FORMAT
    return flashmla.flash_mla_with_kvcache(
        q,
        k_cache,
        block_table,
        cache_seqlens,
        head_dim_v,
        tile_scheduler_metadata,
        softmax_scale=softmax_scale,
        causal=causal,
        indices=indices,
        attn_sink=attn_sink,
        extra_k_cache=extra_k_cache,
        extra_indices_in_kvcache=extra_indices_in_kvcache,
        topk_length=topk_length,
        extra_topk_length=extra_topk_length,
        descale_q=descale_q,
        descale_k=descale_k,
        kv_format=kv_format,
        use_legacy=use_legacy,
        return_lse=return_lse,
    )


def flash_mla_sparse_fwd(
    q: torch.Tensor,
    kv: torch.Tensor,
    indices: torch.Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: torch.Tensor | None = None,
    topk_length: torch.Tensor | None = None,
    *,
    use_legacy: bool = True,
    return_lse: bool = True,
) -> tuple[torch.Tensor, None, Any]:
    """With `use_legacy` the LSE is in base 2."""
    out, _, lse = flashmla.flash_mla_sparse_fwd(
        q, kv, indices, sm_scale, d_v, attn_sink, topk_length, return_lse=return_lse
    )
    if use_legacy and return_lse:
        lse.mul_(LOG2_E)
    return out, None, lse
