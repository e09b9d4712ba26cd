"""MLA's attention inside SGLang's own layer, and the choice between its two forms.

Absorbed attention reads the cache. For expanded attention SGLang writes the cache itself, and
hands over each head's keys and values: first the new tokens', then the earlier ones' in chunks.
"""

from typing import Any

import torch

from cute_kernels.formats import LATENT
from cute_kernels.ops.gqa.attention import attention
from cute_kernels.ops.mla.append import append_mla
from cute_kernels.ops.mla.cache import MlaCache
from cute_kernels.ops.mla.decode import mla_decode
from cute_kernels.plugins.fused import MAX_ABSORBED_TOKENS, Requests


def cache_of(stored: Any, page_size: int) -> MlaCache:
    """An FP8 pool has no scale: SGLang's own writers, which share it, ignore a checkpoint's."""
    pool = stored.key()
    pages = pool[: len(pool) - len(pool) % page_size].unflatten(0, (-1, page_size))
    return MlaCache.wrap(pages[:, :, 0], "fp8" if pool.itemsize == 1 else "auto")


def is_absorbed(layer: Any) -> bool:
    """Which of an MLA layer's two RadixAttentions this is. Only one has values of the latent."""
    return layer.tp_k_head_num == 1 and layer.v_head_dim == LATENT


def expanding_pays(batch: Any) -> bool:
    """Every key of the batch is expanded, so the mean key must have enough queries to repay it."""
    if not batch.forward_mode.is_extend_without_speculative():
        return False
    lengths = zip(batch.extend_seq_lens_cpu, batch.extend_prefix_lens_cpu, strict=True)
    return sum((new - MAX_ABSORBED_TOKENS) * (earlier + new) for new, earlier in lengths) > 0


def append(k: torch.Tensor, slots: torch.Tensor, cache: MlaCache) -> None:
    append_mla(k[..., :LATENT], k[..., LATENT:], slots, cache)


def attend_absorbed(q: torch.Tensor, cache: MlaCache, requests: Requests, scale: float) -> Any:
    return mla_decode(
        q[..., :LATENT],
        q[..., LATENT:],
        cache,
        requests.block_table,
        requests.seq_lens,
        softmax_scale=scale,
        cu_seqlens_q=requests.cu_seqlens_q,
        max_seqlen_q=requests.max_seqlen_q,
    )


def attend_expanded(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    requests: Requests,
    scale: float,
    chunk_starts: torch.Tensor | None,
) -> Any:
    """Returns the output and its LSE. `chunk_starts` says that the keys are earlier tokens'."""
    return attention(
        q,
        k,
        v,
        cu_seqlens_q=requests.cu_seqlens_q,
        cu_seqlens_k=requests.cu_seqlens_q if chunk_starts is None else chunk_starts,
        max_seqlen_q=requests.max_seqlen_q,
        softmax_scale=scale,
        causal=chunk_starts is None,
        return_lse=True,
    )
