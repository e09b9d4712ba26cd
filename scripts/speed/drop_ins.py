"""A decoding step's call of each drop-in, with the arguments that the engines give it. Values are zeros."""

from functools import partial
from typing import Any

import torch

from cute_kernels.compat import flashinfer, flashmla, sglang, vllm

BATCH, HEADS, PAGES, PAGE, TOPK = 8, 16, 64, 64, 128
E4M3, BF16 = torch.float8_e4m3fn, torch.bfloat16


def calls() -> dict[str, partial]:
    return _trtllm_calls() | _flash_mla_calls() | _v4_calls() | _vllm_calls()


def _zeros(*shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
    return torch.zeros(shape, dtype=dtype)


def _trtllm_calls() -> dict[str, partial]:
    dense = partial(
        flashinfer.trtllm_batch_decode_with_kv_cache_mla,
        query=_zeros(BATCH, 1, HEADS, 576, dtype=E4M3),
        kv_cache=_zeros(PAGES, 1, PAGE, 576, dtype=E4M3),
        workspace_buffer=_zeros(16),
        qk_nope_head_dim=128,
        kv_lora_rank=512,
        qk_rope_head_dim=64,
        block_tables=_zeros(BATCH, PAGES),
        seq_lens=_zeros(BATCH),
        max_seq_len=4096,
        bmm1_scale=0.1,
        bmm2_scale=0.75,
    )
    name = "`trtllm_batch_decode_with_kv_cache_mla`"
    return {
        name: dense,
        f"{name}, sparse": partial(dense, block_tables=_zeros(BATCH, 1, TOPK), sparse_mla_top_k=TOPK),
        f"{name}, DCP with the LSE": partial(
            dense, enable_dcp=True, cp_world=2, causal_seqlens_kv_global=_zeros(BATCH), return_lse=True
        ),
    }


def _flash_mla_calls() -> dict[str, partial]:
    decode: dict[str, Any] = {
        "q": _zeros(BATCH, 1, HEADS, 576, dtype=BF16),
        "k_cache": _zeros(PAGES, PAGE, 1, 576, dtype=BF16),
        "block_table": _zeros(BATCH, PAGES),
        "cache_seqlens": _zeros(BATCH),
        "head_dim_v": 512,
        "tile_scheduler_metadata": flashmla.get_mla_metadata()[0],
        "softmax_scale": 0.1,
    }
    sparse: dict[str, Any] = decode | {
        "k_cache": _zeros(PAGES, PAGE, 1, 656, dtype=torch.uint8),
        "indices": _zeros(BATCH, 1, TOPK),
    }
    prefill: dict[str, Any] = {
        "q": _zeros(BATCH, HEADS, 576, dtype=BF16),
        "kv": _zeros(PAGES * PAGE, 1, 576, dtype=BF16),
        "indices": _zeros(BATCH, 1, TOPK),
        "sm_scale": 0.1,
        "topk_length": _zeros(BATCH),
    }
    return {
        "`flash_mla_with_kvcache`": partial(flashmla.flash_mla_with_kvcache, **decode, causal=True),
        "`flash_mla_with_kvcache`, sparse": partial(flashmla.flash_mla_with_kvcache, **sparse),
        "`flash_mla_with_kvcache`, sparse, SGLang's": partial(sglang.flash_mla_with_kvcache, **sparse),
        "`flash_mla_sparse_fwd`": partial(flashmla.flash_mla_sparse_fwd, **prefill),
        "`flash_mla_sparse_fwd`, SGLang's": partial(sglang.flash_mla_sparse_fwd, **prefill),
    }


def _v4_calls() -> dict[str, partial]:
    """These have one query row, since a torch operator on the queries or the output would here do a GPU's work."""
    sinks = _zeros(1, dtype=torch.float32)
    window, compressed = (_zeros(PAGES, 72, 1, 584, dtype=torch.uint8) for _ in range(2))
    decode = partial(
        flashmla.flash_mla_with_kvcache,
        q=_zeros(1, 1, 1, 512, dtype=BF16),
        k_cache=window,
        block_table=None,
        cache_seqlens=None,
        head_dim_v=512,
        tile_scheduler_metadata=flashmla.get_mla_metadata()[0],
        indices=_zeros(1, 1, 128),
        topk_length=_zeros(1),
        softmax_scale=0.1,
        attn_sink=sinks,
        extra_k_cache=compressed,
        extra_indices_in_kvcache=_zeros(1, 1, 512),
        extra_topk_length=_zeros(1),
    )
    trtllm = partial(
        flashinfer.trtllm_batch_decode_sparse_mla_dsv4,
        query=_zeros(1, 1, 512, dtype=E4M3),
        swa_kv_cache=_zeros(PAGES, 2, PAGE, 512, dtype=E4M3)[:, 0],
        workspace_buffer=_zeros(16),
        sparse_indices=_zeros(1, 640),
        sparse_indices_are_storage_offsets=True,
        compressed_kv_cache=_zeros(PAGES, 2, PAGE, 512, dtype=E4M3)[:, 0],
        sparse_topk_lens=_zeros(1),
        seq_lens=_zeros(1),
        bmm1_scale=0.1,
        bmm2_scale=0.75,
        sinks=sinks,
        cum_seq_lens_q=_zeros(2),
        max_q_len=1,
        out=_zeros(1, 1, 512, dtype=BF16),
    )
    return {
        "`flash_mla_with_kvcache`, V4": decode,
        "`flash_mla_with_kvcache`, V4, SGLang's": partial(sglang.flash_mla_with_kvcache, **decode.keywords),
        "`flash_mla_with_kvcache`, V4, `return_lse=False`": partial(decode, return_lse=False),
        "`trtllm_batch_decode_sparse_mla_dsv4`, e4m3": trtllm,
    }


def _vllm_calls() -> dict[str, partial]:
    slots = _zeros(BATCH, dtype=torch.int64)
    q_scale, k_scale, v_scale = (torch.ones(()) for _ in range(3))
    latent, rope = _zeros(BATCH, 576, dtype=BF16).split((512, 64), 1)
    mla_pool = _zeros(PAGES, PAGE, 656, dtype=torch.uint8)
    _, k, v = _zeros(BATCH, HEADS + 4, 128, dtype=BF16).split((HEADS, 2, 2), 1)
    k_cache, v_cache = _zeros(PAGES, 2, PAGE, 256, dtype=E4M3).transpose(1, 2).split(128, -1)
    return {
        "`concat_and_cache_mla`": partial(
            vllm.concat_and_cache_mla, latent, rope, mla_pool, slots, kv_cache_dtype="fp8_ds_mla", scale=k_scale
        ),
        "`reshape_and_cache_flash`": partial(
            vllm.reshape_and_cache_flash, k, v, k_cache, v_cache, slots, "fp8", k_scale, v_scale
        ),
        "`flash_attn_varlen_func`, e4m3": partial(
            vllm.flash_attn_varlen_func,
            q=_zeros(BATCH, HEADS, 128, dtype=E4M3),
            k=k_cache,
            v=v_cache,
            out=_zeros(BATCH, HEADS, 128, dtype=BF16),
            cu_seqlens_q=_zeros(BATCH + 1),
            max_seqlen_q=1,
            seqused_k=_zeros(BATCH),
            max_seqlen_k=4096,
            softmax_scale=0.1,
            causal=True,
            window_size=[-1, -1],
            block_table=_zeros(BATCH, PAGES),
            softcap=0,
            fa_version=4,
            q_descale=q_scale.expand(BATCH, 2),
            k_descale=k_scale.expand(BATCH, 2),
            v_descale=v_scale.expand(BATCH, 2),
        ),
    }
