"""Grouped-query attention: `append_kv` and `attention` on vLLM's pool."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch.utils.weak import WeakIdKeyDictionary
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionImpl,
    AttentionType,
    CommonAttentionMetadata,
)

from cute_kernels.ops.gqa.append import append_kv
from cute_kernels.ops.gqa.attention import attention
from cute_kernels.plugins.fused import Requests
from cute_kernels.plugins.vllm import GQA
from cute_kernels.plugins.vllm.common import PLAIN_CACHES, Backend, CompilingBuilder, MadeUpBatch

# What a pool of bytes holds, by vLLM's `kv_cache_dtype`.
_QUANTISED_CACHES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


class GqaBackend(Backend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = [*PLAIN_CACHES, *_QUANTISED_CACHES]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return GQA

    @staticmethod
    def get_impl_cls() -> type["GqaImpl"]:
        return GqaImpl

    @staticmethod
    def get_builder_cls() -> type["GqaBuilder"]:
        return GqaBuilder

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return list(range(16, 513, 16))

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True


@dataclass
class GqaMetadata:
    """These fields have the names by which vLLM's models and drafters read any back end's."""

    num_actual_tokens: int
    max_query_len: int
    query_start_loc: torch.Tensor
    seq_lens: torch.Tensor
    block_table: torch.Tensor
    slot_mapping: torch.Tensor


class GqaBuilder(CompilingBuilder):
    """The metadata is views of the runner's buffers, so a graph's replay sees each new batch."""

    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:  # the base's is marked abstract
        super().__init__(*args, **kwargs)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> GqaMetadata:
        batch = common_attn_metadata
        if batch.causal is not True:
            raise ValueError(f"the batch is not causal; the {GQA} back end serves only decoders")
        self.compile_layers_once(self.layer_names, batch)
        return GqaMetadata(
            num_actual_tokens=batch.num_actual_tokens,
            max_query_len=batch.max_query_len,
            query_start_loc=batch.query_start_loc,
            seq_lens=batch.seq_lens,
            block_table=batch.block_table_tensor,
            slot_mapping=batch.slot_mapping,
        )

    def update_draft_decode_metadata(self, metadata: GqaMetadata) -> None:
        """Nothing is derived from the lengths."""


class GqaImpl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,  # vLLM then gives it that layer's pool
        sinks: torch.Tensor | None = None,
    ) -> None:
        if alibi_slopes is not None:
            raise ValueError(f"the model has ALiBi slopes, which the {GQA} back end cannot apply")
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.num_kv_heads = num_kv_heads
        self.kv_cache_dtype = kv_cache_dtype
        # Some models read these three, in the form that vLLM's own back ends give them.
        self.sliding_window = (-1, -1) if sliding_window is None else (sliding_window - 1, 0)
        self.logits_soft_cap = logits_soft_cap or 0
        self.sinks = sinks
        self._views = WeakIdKeyDictionary()  # weak, as vLLM replaces its pools after profiling

    def do_kv_cache_update(
        self,
        layer: Any,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        if kv_cache.numel() == 0:
            return
        tokens = len(slot_mapping)
        k_cache, v_cache = self._keys_and_values(kv_cache)
        append_kv(
            key[:tokens], value[:tokens], k_cache, v_cache, slot_mapping, **self._scales(layer)
        )

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: GqaMetadata | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise ValueError(f"an output scale was given; the {GQA} back end writes 16 bits")
        if attn_metadata is None:  # vLLM is profiling memory, and has no pool yet
            return output.zero_()
        requests = Requests(
            block_table=attn_metadata.block_table,
            seq_lens=attn_metadata.seq_lens,
            cu_seqlens_q=attn_metadata.query_start_loc,
            max_seqlen_q=attn_metadata.max_query_len,
        )
        self._attend(layer, query, kv_cache, requests, output)
        return output

    def rehearse(self, layer: Any, batch: MadeUpBatch) -> None:
        pool = layer.kv_cache
        value_width = pool.shape[-1] - self.head_size
        key = batch.rows(self.num_kv_heads, self.head_size)
        value = batch.rows(self.num_kv_heads, value_width)
        self.do_kv_cache_update(layer, key, value, pool, batch.slots)
        query = batch.rows(self.num_heads, self.head_size)
        output = batch.rows(self.num_heads, value_width)
        self._attend(layer, query, pool, batch.requests, output)

    def _attend(
        self,
        layer: Any,
        query: torch.Tensor,
        pool: torch.Tensor,
        requests: Requests,
        output: torch.Tensor,
    ) -> None:
        attention(
            query,
            *self._keys_and_values(pool),
            **self._scales(layer),
            softmax_scale=self.scale,
            causal=True,
            window=self.sliding_window,
            softcap=self.logits_soft_cap or None,
            sinks=self.sinks,
            block_table=requests.block_table,
            seq_lens=requests.seq_lens,
            cu_seqlens_q=requests.cu_seqlens_q,
            max_seqlen_q=requests.max_seqlen_q,
            out=output,
        )

    def _keys_and_values(self, pool: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """vLLM's pool is [pages, kv_heads, page, D + Dv], in any order in memory."""
        views = self._views.get(pool)
        if views is None:
            rows = pool.detach().transpose(1, 2)
            rows = rows.view(_QUANTISED_CACHES.get(self.kv_cache_dtype, pool.dtype))
            views = rows[..., : self.head_size], rows[..., self.head_size :]
            self._views[pool] = views
        return views

    def _scales(self, layer: Any) -> dict[str, Any]:
        """Each has one element, or one a head."""
        if self.kv_cache_dtype in PLAIN_CACHES:
            return {}
        return {
            "k_scale": layer._k_scale.view(1, 1, -1, 1),
            "v_scale": layer._v_scale.view(1, 1, -1, 1),
        }
