"""Sparse MLA: `append_mla` and `sparse_mla`, for prompts and decoding alike.

DeepSeek-V3.2 and GLM-5 get sparse_layer.py, with our indexer. In any other model vLLM's indexer
selects the keys, and the base class here turns their positions into rows of the pool.
"""

from typing import Any, ClassVar

import torch
from torch.utils.weak import WeakIdKeyDictionary
from vllm.model_executor.layers.attention.sparse_mla_attention import (
    SparseMLACommonImpl,
    SparseMLACommonMetadata,
    SparseMLACommonMetadataBuilder,
)
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata
from vllm.v1.attention.backends.mla.sparse_utils import align_blocks_to_rows, flat_kv_row_view

from cute_kernels.ops.mla.cache import MlaCache
from cute_kernels.ops.mla.sparse import sparse_mla
from cute_kernels.plugins.vllm import SPARSE_MLA, fused_layer, sparse_layer
from cute_kernels.plugins.vllm.common import (
    CompilingBuilder,
    MadeUpBatch,
    MlaPool,
    Queries,
    query_parts,
)
from cute_kernels.plugins.vllm.mla import MlaBackend


class SparseMlaBackend(MlaBackend):
    @staticmethod
    def get_name() -> str:
        return SPARSE_MLA

    @staticmethod
    def get_impl_cls() -> type:
        return SparseMlaImpl

    @staticmethod
    def get_builder_cls() -> type:
        return SparseMlaBuilder

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        return align_blocks_to_rows(super().customize_spec(spec))


class SparseMlaBuilder(SparseMLACommonMetadataBuilder, CompilingBuilder):
    metadata_cls = SparseMLACommonMetadata
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._init_reorder_batch_threshold(1, supports_spec_as_decode=True)
        self.topk_mask_workspace = None  # for a form of prefill that this back end does not use
        for name in self.layer_names:
            layer = self.vllm_config.compilation_config.static_forward_context[name]
            if not isinstance(layer, sparse_layer.SparseLayer):
                fused_layer.say_unfit(layer.impl.why_unfused)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> SparseMLACommonMetadata:
        self.compile_layers_once(self.layer_names, common_attn_metadata)
        return super().build(common_prefix_len, common_attn_metadata, fast_build)


class SparseMlaImpl(MlaPool, SparseMLACommonImpl):
    supports_dense_mha_prefill = False
    # Positions are converted on a second stream only where several layers share the result.
    group_conversion_decode_only: ClassVar[bool] = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._rows = WeakIdKeyDictionary()
        # This stands unless `watch_for_layers` meets DeepSeek-V3.2's layer around us.
        self.why_unfused = "its attention is sparse, and not of DeepSeek-V3.2's own class"
        sparse_layer.watch_for_layers()

    def rehearse(self, layer: Any, batch: MadeUpBatch) -> None:
        if isinstance(layer, sparse_layer.SparseLayer):
            layer.rehearse(batch)
            return
        self.rehearse_append(layer, batch)
        q = batch.rows(self.num_heads, self.head_size)
        selected = self.topk_indices_buffer[: len(q)]
        self._attend(layer, q, selected, counts=selected.new_empty(len(q)))

    def _forward_mqa_kernel(
        self,
        q: Queries,
        kv_cache: torch.Tensor,
        topk_indices: torch.Tensor,
        valid_counts: torch.Tensor,
        *,
        layer: Any,
        block_size: int,
        is_decode: bool,
    ) -> tuple[torch.Tensor, None]:
        return self._attend(layer, q, topk_indices, valid_counts), None

    def _attend(self, layer: Any, q: Queries, selected: torch.Tensor, counts: torch.Tensor) -> Any:
        q_nope, q_rope = query_parts(q)
        rows = self._rows_of(layer.kv_cache, layer._k_scale)
        return sparse_mla(q_nope, q_rope, rows, selected, counts=counts, softmax_scale=self.scale)

    def _rows_of(self, pool: torch.Tensor, scale: torch.Tensor) -> MlaCache:
        """Returns the pool as pages of one row, for indices that count other layers' rows too."""
        if pool not in self._rows:
            rows, _ = flat_kv_row_view(pool.detach(), pool.shape[1])
            self._rows[pool] = rows[:, None]
        return self.cache_of(self._rows[pool], scale)
