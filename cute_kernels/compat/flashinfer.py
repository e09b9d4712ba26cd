"""FlashInfer 0.7.8's MLA decoding, from `flashinfer.mla`."""

from typing import Any, cast

import torch

from cute_kernels.compat.common import (
    LOG2_E,
    WITH_ROPE,
    WITHOUT_ROPE,
    OutAndLse,
    require,
    split_query,
    widened,
    wrap_fp32_scales,
    wrap_pool,
)
from cute_kernels.compat.flashinfer_v4 import trtllm_batch_decode_sparse_mla_dsv4
from cute_kernels.compat.query_tokens import QueryTokens
from cute_kernels.formats import FORMATS, LATENT, MLA_WIDTHS
from cute_kernels.ops import checks
from cute_kernels.ops.checks import check_tensor
from cute_kernels.ops.mla.decode import mla_decode
from cute_kernels.ops.mla.sparse import sparse_mla
from cute_kernels.ops.registry import replayed
from cute_kernels.reference.mla_attention import output_dtype

__all__ = [
    "nvfp4_sparse_mla_decode",
    "trtllm_batch_decode_sparse_mla_dsv4",
    "trtllm_batch_decode_with_kv_cache_mla",
]


def trtllm_batch_decode_with_kv_cache_mla(
    query: torch.Tensor,
    kv_cache: torch.Tensor,
    workspace_buffer: torch.Tensor | None,
    qk_nope_head_dim: int,
    kv_lora_rank: int,
    qk_rope_head_dim: int,
    block_tables: torch.Tensor,
    seq_lens: torch.Tensor | None,
    max_seq_len: int,
    sparse_mla_top_k: int = 0,
    out: torch.Tensor | None = None,
    bmm1_scale: float | torch.Tensor = 1.0,
    bmm2_scale: float | torch.Tensor = 1.0,
    sinks: list[torch.Tensor] | torch.Tensor | None = None,
    skip_softmax_threshold_scale_factor: float | None = None,
    enable_pdl: bool | None = None,
    backend: str = "auto",
    is_var_seq: bool = True,
    uses_shared_paged_kv_idx: bool = True,
    lse: torch.Tensor | None = None,
    return_lse: bool = False,
    cute_dsl_impl: str = "auto",
    kv_scale_format: str = "auto",
    cum_seq_lens_q: torch.Tensor | None = None,
    max_q_len: int | None = None,
    multi_ctas_kv_counter_buffer: torch.Tensor | None = None,
    sparse_mla_top_k_lens: torch.Tensor | None = None,
    enable_dcp: bool = False,
    cp_world: int = 1,
    cp_rank: int = 0,
    causal_seqlens_kv_global: torch.Tensor | None = None,
    use_fp16_softmax: bool | None = None,
    return_lse_base: str | None = None,
    batch_invariant: bool = False,
) -> torch.Tensor | OutAndLse:
    """The LSE is [tokens, heads], and -inf for a row with no keys.

    Its base is `return_lse_base`, or else that of the back end that FlashInfer would take: e for
    "cute-dsl", which DCP and ragged queries choose too, and otherwise 2. Workspaces and hints for
    scheduling are not used.
    """
    if (kv_lora_rank, qk_rope_head_dim) not in MLA_WIDTHS:
        require(kv_lora_rank=(kv_lora_rank, *dict(MLA_WIDTHS)))
        ropes = [rope for latent, rope in MLA_WIDTHS if latent == kv_lora_rank]
        require(qk_rope_head_dim=(qk_rope_head_dim, *ropes))
    require(
        skip_softmax_threshold_scale_factor=(skip_softmax_threshold_scale_factor, None, 0),
        backend=(backend, "auto", "trtllm-gen", "cute-dsl", "cudnn", "xqa", "sparse"),
        uses_shared_paged_kv_idx=(uses_shared_paged_kv_idx, True),
        use_fp16_softmax=(use_fp16_softmax, None, False),
        return_lse_base=(return_lse_base, None, "basee", "base2"),
        kv_scale_format=(kv_scale_format, "auto", "pow2_fp32", "arbitrary_fp32"),  # we read any
    )
    if not sparse_mla_top_k:
        require(sparse_mla_top_k_lens=(sparse_mla_top_k_lens, None))
    if enable_dcp:
        require(sparse_mla_top_k=(sparse_mla_top_k, 0))
    else:
        require(
            cp_world=(cp_world, 1),
            cp_rank=(cp_rank, 0),
            causal_seqlens_kv_global=(causal_seqlens_kv_global, None),
        )
    if return_lse or lse is not None:  # FlashInfer does not say whether its LSE counts the sink
        require(sinks=(sinks, None))
        if batch_invariant:  # it has no default base then
            require(return_lse_base=(return_lse_base, "basee", "base2"))
    if isinstance(sinks, list | tuple) and len(sinks) == 1:
        sinks = sinks[0]
    if enable_dcp:
        # The rank holds every cp_world-th key, so the causal edge is no diagonal here: each token
        # becomes a request.
        tokens = QueryTokens(query, cum_seq_lens_q)
        seq_lens = _own_keys(tokens, seq_lens, causal_seqlens_kv_global, cp_world, cp_rank)
        block_tables = tokens.spread("block_tables", block_tables, "pages")
    needs_lse = bool(return_lse) or lse is not None
    state = _attend(
        query,
        kv_cache,
        kv_lora_rank,
        qk_rope_head_dim,
        kv_scale_format,
        block_tables,
        seq_lens,
        cum_seq_lens_q,
        max_q_len,
        sparse_mla_top_k,
        sparse_mla_top_k_lens,
        backend,
        enable_dcp,
        bmm1_scale,
        bmm2_scale,
        sinks,
        batch_invariant,
        out,
        lse,
        needs_lse,
    )
    if not needs_lse:
        return state

    result, our_lse = state
    if return_lse_base is None:
        is_ragged_auto = backend == "auto" and cum_seq_lens_q is not None
        is_cute_dsl = enable_dcp or backend == "cute-dsl" or is_ragged_auto
        return_lse_base = "basee" if is_cute_dsl else "base2"
    if return_lse_base == "base2":
        our_lse.mul_(LOG2_E)
    lse = our_lse if lse is None else lse.copy_(our_lse)
    return (result, lse) if return_lse else result


@replayed("trtllm_batch_decode_with_kv_cache_mla", writes=("out",))
def _attend(
    query: torch.Tensor,
    kv_cache: torch.Tensor,
    latent: int,
    rope: int,
    scale_format: str,
    block_tables: torch.Tensor,
    seq_lens: torch.Tensor | None,
    starts: torch.Tensor | None,
    max_q_len: int | None,
    top_k: int,
    counts: torch.Tensor | None,
    backend: str,
    is_by_token: bool,
    softmax_scale: float | torch.Tensor,
    out_scale: float | torch.Tensor,
    sinks: list[torch.Tensor] | torch.Tensor | None,
    batch_invariant: bool,
    out: torch.Tensor | None,
    lse: torch.Tensor | None,
    needs_lse: bool,
) -> torch.Tensor | OutAndLse:
    """Returns the output, and if it is needed a new LSE in base e, of the shape that `lse` has.

    With `is_by_token`, block_tables and seq_lens have a row for each token.
    """
    tokens = QueryTokens(query, starts)
    widths = (latent, rope)
    q_nope, q_rope = split_query("query", query, widths, *tokens.names)
    checks.check_instance("kv_cache", kv_cache, torch.Tensor)
    if widths == WITHOUT_ROPE and kv_cache.itemsize == 1 and kv_cache.shape[-1] > LATENT:
        require(kv_scale_format=(scale_format, "arbitrary_fp32"))  # V4's rows have their own call
        cache = wrap_fp32_scales("kv_cache", kv_cache)
    else:
        cache = wrap_pool("kv_cache", kv_cache, widths)
    lse_shape: tuple[int, ...] = (tokens.count, query.shape[-2])
    if out is not None:
        check_tensor("out", out, (output_dtype(query),), q_nope.shape)
    if lse is not None:
        lse_shape = lse_shape if lse.ndim == 2 else query.shape[:-1]
        check_tensor("lse", lse, (torch.float32,), lse_shape)
    options: dict[str, Any] = {
        "softmax_scale": softmax_scale,
        "out_scale": out_scale,
        "sinks": sinks,
        "return_lse": True,
        "batch_invariant": batch_invariant,
    }

    lengths = cast(torch.Tensor, seq_lens)  # mla_decode refuses None
    if top_k:
        # FlashInfer's batch-invariant kernels read no seq_lens.
        if counts is None and seq_lens is not None and not batch_invariant:
            if backend == "sparse" or cache.token_scales is not None:  # its SM120 kernels
                counts = tokens.own_counts(seq_lens)
            else:
                counts = tokens.visible("seq_lens", seq_lens)
        if counts is not None:
            counts = tokens.shaped("sparse_mla_top_k_lens", counts)
        indices = tokens.shaped("block_tables", block_tables, top_k)
        state = sparse_mla(q_nope, q_rope, cache, indices, counts=counts, out=out, **options)
    elif is_by_token:
        flat_nope = q_nope.reshape(tokens.count, 1, *q_nope.shape[-2:])
        flat_rope = None if q_rope is None else q_rope.reshape(*flat_nope.shape[:-1], rope)
        options["out"] = None if out is None else out.view(flat_nope.shape)
        state = mla_decode(flat_nope, flat_rope, cache, block_tables, lengths, **options)
    else:
        options |= {"cu_seqlens_q": starts, "max_seqlen_q": max_q_len}
        state = mla_decode(q_nope, q_rope, cache, block_tables, lengths, out=out, **options)

    result, our_lse = cast(OutAndLse, state)
    result = result.view(q_nope.shape) if out is None else out
    return (result, our_lse.view(lse_shape)) if needs_lse else result


def nvfp4_sparse_mla_decode(
    query: torch.Tensor,
    kv_cache: torch.Tensor,
    indices: torch.Tensor,
    bmm1_scale: float,
    bmm2_scale: float = 1.0,
    out: torch.Tensor | None = None,
    num_ctas_per_token: int | None = None,
    backend: str = "cuda",
) -> torch.Tensor:
    """kv_cache has rows of 352 bytes, in any leading shape. The query may have any heads."""
    require(backend=(backend, "cuda", "cake"))
    return _attend_to_nvfp4(widened(query), kv_cache, indices, bmm1_scale, bmm2_scale, out)


@replayed("nvfp4_sparse_mla_decode", writes=("out",))
def _attend_to_nvfp4(
    query: torch.Tensor,
    kv_cache: torch.Tensor,
    indices: torch.Tensor,
    softmax_scale: float,
    out_scale: float,
    out: torch.Tensor | None,
) -> torch.Tensor:
    q_nope, q_rope = split_query("query", query, WITH_ROPE, "tokens")
    check_tensor("kv_cache", kv_cache, (torch.uint8,), (..., FORMATS["nvfp4_ds_mla"].width))
    if kv_cache.ndim != 3 and kv_cache.is_contiguous():
        kv_cache = kv_cache.view(-1, 1, kv_cache.shape[-1])
    cache = wrap_pool("kv_cache", kv_cache, WITH_ROPE)
    result = sparse_mla(
        q_nope, q_rope, cache, indices, softmax_scale=softmax_scale, out_scale=out_scale, out=out
    )
    return cast(torch.Tensor, result)


def _own_keys(
    tokens: QueryTokens, own_lengths: Any, whole_lengths: Any, ranks: int, rank: int
) -> torch.Tensor:
    """Returns how many of this rank's keys each token sees."""
    if not 0 <= rank < ranks:
        raise ValueError(
            f"cp_rank is {rank}; it must be 0 or more, and less than cp_world's {ranks}"
        )
    visible = tokens.visible("causal_seqlens_kv_global", whole_lengths)
    visible_here = visible.add(ranks - 1 - rank).floor_divide_(ranks)
    return visible_here.minimum(tokens.spread("seq_lens", own_lengths))
