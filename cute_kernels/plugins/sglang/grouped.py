"""Grouped-query attention on SGLang's pools of keys and values."""

from typing import Any

import torch

from cute_kernels.ops.gqa.append import append_kv
from cute_kernels.ops.gqa.attention import attention
from cute_kernels.plugins.fused import Requests


class GroupedCache:
    """One layer's pools, as [pages, page, kv_heads, channels]."""

    def __init__(self, layer: Any, stored: Any, page_size: int) -> None:
        """`layer` is a RadixAttention, and `stored` its KVLayer."""
        self._layer = layer
        self._keys, self._values = (_as_pages(pool, page_size) for pool in stored.kv())
        # A checkpoint may bring scales that a 16-bit cache has no use for.
        is_quantised = self._keys.itemsize == 1
        self._k_scale = layer.k_scale if is_quantised else None
        self._v_scale = layer.v_scale if is_quantised else None

    def append(self, k: torch.Tensor, v: torch.Tensor, slots: torch.Tensor) -> None:
        append_kv(
            k, v, self._keys, self._values, slots, k_scale=self._k_scale, v_scale=self._v_scale
        )

    def attend(
        self, q: torch.Tensor, requests: Requests, sinks: torch.Tensor | None, chunk: int | None
    ) -> Any:
        """`chunk` is the model's, and applies to the layers that ask for it."""
        layer = self._layer
        # SGLang's size does not count the query's own key.
        has_window = layer.sliding_window_size > 0
        return attention(
            q,
            self._keys,
            self._values,
            k_scale=self._k_scale,
            v_scale=self._v_scale,
            block_table=requests.block_table,
            seq_lens=requests.seq_lens,
            cu_seqlens_q=requests.cu_seqlens_q,
            max_seqlen_q=requests.max_seqlen_q,
            softmax_scale=layer.scaling,
            causal=True,
            window=(layer.sliding_window_size, 0) if has_window else None,
            chunk=chunk if layer.use_irope else None,
            softcap=layer.logit_cap or None,
            sinks=sinks,
        )


def _as_pages(pool: torch.Tensor, page_size: int) -> torch.Tensor:
    """From [slots, heads, channels], or from SGLANG_USE_HND_KVCACHE's [pages, heads, page, ·]."""
    if pool.ndim == 4:
        return pool.transpose(1, 2)
    return pool[: len(pool) - len(pool) % page_size].unflatten(0, (-1, page_size))
