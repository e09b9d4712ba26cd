"""Dense MLA: `append_mla` and `mla_decode` on vLLM's pool.

vLLM splits a batch in two. Requests with few new tokens come to `forward_mqa`. For prompts, its
own `forward_mha` expands the keys and calls an MLA prefill back end, which may be ours.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    CommonAttentionMetadata,
    max_decode_query_len,
)

from cute_kernels.formats import LATENT, ROPE
from cute_kernels.ops.mla.decode import mla_decode
from cute_kernels.plugins.fused import Requests
from cute_kernels.plugins.vllm import MLA, fused_layer
from cute_kernels.plugins.vllm.common import (
    MLA_FORMATS,
    Backend,
    CompilingBuilder,
    MadeUpBatch,
    MlaPool,
    Queries,
    query_parts,
)
from cute_kernels.plugins.vllm.options import Options

PAGE_SIZE = 64  # unless the user gives one: a tile of keys is then two loads


class MlaBackend(Backend, MLACommonBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = list(MLA_FORMATS)

    @staticmethod
    def get_name() -> str:
        return MLA

    @staticmethod
    def get_impl_cls() -> type:
        return MlaImpl

    @staticmethod
    def get_builder_cls() -> type:
        return MlaBuilder

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [LATENT + ROPE]

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return PAGE_SIZE


@dataclass
class DecodeMetadata(MLACommonDecodeMetadata):
    requests: Requests


class MlaBuilder(MLACommonMetadataBuilder, CompilingBuilder):
    """A decoding batch's metadata is views of the runner's buffers, which a replay reads anew."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN
    supports_draft_decode_metadata_update = True

    def __init__(
        self,
        kv_cache_spec: Any,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        # The base raises this to the length of a request that has draft tokens.
        self.reorder_batch_threshold = Options.of(vllm_config).max_absorbed_tokens
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self.layer_names = layer_names
        for name in layer_names:
            impl = vllm_config.compilation_config.static_forward_context[name].impl
            if impl.fused_layer is None:
                fused_layer.say_unfit(impl.why_unfused)

    @classmethod
    def get_varlen_cudagraph_max_query_len(cls, vllm_config: VllmConfig, kv_cache_spec: Any) -> int:
        return max_decode_query_len(vllm_config)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> MLACommonMetadata:
        self.compile_layers_once(self.layer_names, common_attn_metadata)
        return super().build(common_prefix_len, common_attn_metadata, fast_build)

    def update_draft_decode_metadata(self, metadata: MLACommonMetadata) -> None:
        """Nothing is derived from the lengths."""

    def _build_decode(
        self,
        block_table_tensor: torch.Tensor,
        seq_lens_device: torch.Tensor,
        query_start_loc_cpu: torch.Tensor,
        query_start_loc_device: torch.Tensor,
        **_: Any,
    ) -> DecodeMetadata:
        # The `max_query_len` that vLLM offers counts the batch's prompts too.
        most_new_tokens = int(query_start_loc_cpu.diff().max())
        requests = Requests(
            block_table=block_table_tensor,
            seq_lens=seq_lens_device,
            cu_seqlens_q=query_start_loc_device,
            max_seqlen_q=most_new_tokens,
        )
        return DecodeMetadata(
            block_table=block_table_tensor,
            seq_lens=seq_lens_device,
            dcp_tot_seq_lens=None,
            requests=requests,
        )


class MlaImpl(MlaPool, MLACommonImpl):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fused_layer: fused_layer.FusedLayer | None = None  # if one has taken over
        # This stands unless `watch_for_layers` meets vLLM's generic layer around us.
        self.why_unfused = "the model builds its layer from classes of its own"
        fused_layer.watch_for_layers()

    def forward_mqa(
        self,
        q: Queries,
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: MLACommonMetadata,
        layer: Any,
    ) -> tuple[torch.Tensor, None]:
        return self._attend(layer, q, attn_metadata.decode.requests), None

    def rehearse(self, layer: Any, batch: MadeUpBatch) -> None:
        self.rehearse_append(layer, batch)
        self._attend(layer, batch.rows(self.num_heads, self.head_size), batch.requests)
        if self.fused_layer is not None:
            self.fused_layer.rehearse(batch)

    def _attend(self, layer: Any, q: Queries, requests: Requests) -> Any:
        q_nope, q_rope = query_parts(q)
        return mla_decode(
            q_nope,
            q_rope,
            self.cache_of(layer.kv_cache, layer._k_scale),
            requests.block_table,
            requests.seq_lens,
            softmax_scale=self.scale,
            cu_seqlens_q=requests.cu_seqlens_q,
            max_seqlen_q=requests.max_seqlen_q,
        )
