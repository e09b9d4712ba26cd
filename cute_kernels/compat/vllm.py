"""vLLM 0.36's cache writers, from `vllm._custom_ops`, and its `flash_attn_varlen_func`."""

from collections.abc import Sequence
from typing import Any

import torch

from cute_kernels.compat.common import OutAndLse, require
from cute_kernels.formats import E4M3, PLAIN_FORMAT, QUANTISED
from cute_kernels.ops import checks
from cute_kernels.ops.checks import FLOATS, INDICES, check_tensor
from cute_kernels.ops.gqa.append import append_kv
from cute_kernels.ops.gqa.attention import attention
from cute_kernels.ops.mla.append import append_mla
from cute_kernels.ops.mla.cache import MlaCache
from cute_kernels.ops.registry import replayed

_PLAIN = ("auto", "float16", "bfloat16")
# Our formats have vLLM's names. It has no int8 MLA cache, and other writers for DeepSeek-V4.
_MLA_FORMATS = {
    **dict.fromkeys(_PLAIN, PLAIN_FORMAT),
    **{name: name for name in ("fp8", "fp8_ds_mla", "nvfp4_ds_mla")},
    "fp8_e4m3": "fp8",
}
_KV_TYPES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


@replayed("concat_and_cache_mla", writes=("kv_cache",))
def concat_and_cache_mla(
    kv_c: torch.Tensor,
    k_pe: torch.Tensor,
    kv_cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    kv_cache_dtype: str,
    scale: torch.Tensor,
    skip_scale: bool = False,
) -> None:
    """Rows past the end of slot_mapping are a graph's padding, and are left out.

    A model without RoPE has a k_pe of no channels. If its rows have room for some, they get zeros.
    """
    require(kv_cache_dtype=(kv_cache_dtype, *_MLA_FORMATS))
    check_tensor("slot_mapping", slot_mapping, INDICES, ("tokens",))
    tokens = len(slot_mapping)
    format = _MLA_FORMATS[kv_cache_dtype]
    is_scaled = format == "fp8" and not skip_scale
    cache = MlaCache.wrap(kv_cache, format, scale if is_scaled else None)
    rope: torch.Tensor | None = k_pe[:tokens]
    if k_pe.shape[-1] == 0:
        _, channels = cache.widths
        rope = kv_c.new_zeros(channels).expand(tokens, channels) if channels else None
    append_mla(kv_c[:tokens], rope, slot_mapping, cache)


@replayed("reshape_and_cache_flash", writes=("key_cache", "value_cache"))
def reshape_and_cache_flash(
    key: torch.Tensor,
    value: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    kv_cache_dtype: str,
    k_scale: torch.Tensor,
    v_scale: torch.Tensor,
) -> None:
    """A scale has one element, or one a head. Rows past the end of slot_mapping are left out."""
    require(kv_cache_dtype=(kv_cache_dtype, *_PLAIN, *_KV_TYPES))
    check_tensor("slot_mapping", slot_mapping, INDICES, ("tokens",))
    options: dict[str, Any] = {"kv_dtype": _KV_TYPES.get(kv_cache_dtype, key.dtype)}
    if kv_cache_dtype in _KV_TYPES:
        options |= {"k_scale": k_scale.view(1, 1, -1, 1), "v_scale": v_scale.view(1, 1, -1, 1)}
    tokens = len(slot_mapping)
    append_kv(key[:tokens], value[:tokens], key_cache, value_cache, slot_mapping, **options)


def flash_attn_varlen_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    max_seqlen_q: int,
    cu_seqlens_q: torch.Tensor,
    max_seqlen_k: int,
    cu_seqlens_k: torch.Tensor | None = None,
    seqused_k: torch.Tensor | None = None,
    q_v: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | None = None,
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: torch.Tensor | None = None,
    return_softmax_lse: bool = False,
    out: torch.Tensor | None = None,
    scheduler_metadata: torch.Tensor | None = None,
    q_descale: torch.Tensor | None = None,
    k_descale: torch.Tensor | None = None,
    v_descale: torch.Tensor | None = None,
    num_splits: int = 0,
    output_scale: torch.Tensor | None = None,
    fa_version: int = 2,
    s_aux: torch.Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    cp_tot_seqused_k: torch.Tensor | None = None,
    mask_mod: Any = None,
    block_sparse_tensors: Any = None,
    aux_tensors: Any = None,
    aux_tensor_leading_dims: Any = None,
    dynamic_causal: torch.Tensor | None = None,
    gather_kv_indices: torch.Tensor | None = None,
    gather_kv_valid_length: torch.Tensor | None = None,
) -> torch.Tensor | OutAndLse:
    """The LSE is [heads, tokens] in base e. It counts the sink, and is -inf for a row with no keys.

    As in vLLM, a descale applies only to an 8-bit tensor. `num_splits=1` is how vLLM asks for
    batch invariance. Any other count is only a hint, and is not used.
    """
    require(
        q_v=(q_v, None),
        dropout_p=(dropout_p, 0.0),
        alibi_slopes=(alibi_slopes, None),
        return_attn_probs=(return_attn_probs, False),
        output_scale=(output_scale, None),
        cp_world_size=(cp_world_size, 1),
        cp_rank=(cp_rank, 0),
        cp_tot_seqused_k=(cp_tot_seqused_k, None),
        mask_mod=(mask_mod, None),
        block_sparse_tensors=(block_sparse_tensors, None),
        aux_tensors=(aux_tensors, None),
        dynamic_causal=(dynamic_causal, None),
        gather_kv_indices=(gather_kv_indices, None),
        gather_kv_valid_length=(gather_kv_valid_length, None),
    )
    state = _attend(
        q,
        k,
        v,
        q_descale,
        k_descale,
        v_descale,
        softmax_scale,
        causal,
        _window(window_size),
        softcap or None,
        s_aux,
        block_table,
        seqused_k,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        num_splits == 1,
        out,
        bool(return_softmax_lse),
    )
    return (state[0], state[1].T.contiguous()) if return_softmax_lse else state


@replayed("flash_attn_varlen_func", writes=("out",))
def _attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    q_descale: torch.Tensor | None,
    k_descale: torch.Tensor | None,
    v_descale: torch.Tensor | None,
    softmax_scale: float | None,
    causal: bool,
    window: tuple[int | None, int | None] | None,
    softcap: float | None,
    sinks: torch.Tensor | None,
    block_table: torch.Tensor | None,
    seq_lens: torch.Tensor | None,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor | None,
    max_seqlen_q: int,
    batch_invariant: bool,
    out: torch.Tensor | None,
    return_lse: bool,
) -> torch.Tensor | OutAndLse:
    check_tensor("q", q, (*FLOATS, E4M3.dtype), ("tokens", "heads", "D"))
    checks.check_instance("k", k, torch.Tensor)
    q_scale = None
    k_scale = None
    v_scale = None
    if k.dtype in QUANTISED:
        k_scale = _per_head("k_descale", k_descale, k)
        v_scale = _per_head("v_descale", v_descale, k)
    if q.dtype is E4M3.dtype:
        check_tensor("k", k, QUANTISED, (...,))
        q_scale = _per_head("q_descale", q_descale, k)
        if k.dtype is not E4M3.dtype:  # the kernels have no product of two 8-bit types
            q = q.to(torch.bfloat16 if out is None else out.dtype)
    if q_scale is not None:
        if q.dtype is E4M3.dtype and _is_one_fp32(q_scale):
            q_scale = q_scale[..., :1, :]
        else:  # it multiplies a head's scores, just as the keys' scale does
            k_scale = q_scale if k_scale is None else q_scale * k_scale
            q_scale = None
    return attention(
        q,
        k,
        v,
        q_scale=q_scale,
        k_scale=k_scale,
        v_scale=v_scale,
        softmax_scale=softmax_scale,
        causal=causal,
        window=window,
        softcap=softcap,
        sinks=sinks,
        block_table=block_table,
        seq_lens=seq_lens,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        max_seqlen_q=max_seqlen_q,
        batch_invariant=batch_invariant,
        out=out,
        return_lse=return_lse,
    )


def _is_one_fp32(scale: torch.Tensor) -> bool:
    """Whether a scale [..., heads, 1] is one number, as vLLM expands it over the heads."""
    return scale.dtype is torch.float32 and (scale.shape[-2] == 1 or scale.stride(-2) == 0)


def _window(window_size: Sequence[int] | None) -> tuple[int | None, int | None] | None:
    """Any negative side has no limit."""
    if window_size is None:
        return None
    if len(window_size) != 2:
        raise ValueError(f"window_size is {window_size}; it must be (left, right)")
    left, right = window_size
    return (None if left < 0 else left), (None if right < 0 else right)


def _per_head(name: str, descale: torch.Tensor | None, k: torch.Tensor) -> torch.Tensor | None:
    """View a descale [batch, kv_heads] as a scale of k's rank."""
    if descale is None:
        return None
    check_tensor(name, descale, FLOATS, ("batch", k.shape[-2]))
    if len(descale) == 0:
        return None
    if len(descale) > 1 and descale.stride(0):
        raise ValueError(
            f"{name} may differ between requests; it must be one row, expanded over the batch"
        )
    rows = (None,) * (k.ndim - 2)
    return descale[0][(*rows, ..., None)]
