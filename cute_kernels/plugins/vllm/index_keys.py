"""The back end of the indexer's cache, in a layer that sparse_layer.py has taken over.

vLLM's own plans DeepGEMM's calls in every step, and needs pages of 64. `select_keys` takes the
runner's buffers as they are.
"""

from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary
from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache
from vllm.utils import deep_gemm
from vllm.utils.math_utils import cdiv, next_power_of_2
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    max_decode_query_len,
)

from cute_kernels.ops.indexer.cache import IndexCache
from cute_kernels.plugins.fused import Requests
from cute_kernels.plugins.vllm.common import Backend

# By pool, which vLLM replaces after it has profiled memory. The views must not keep one alive.
_views = WeakIdKeyDictionary()


class IndexKeys(DeepseekV32IndexerCache):
    def get_attn_backend(self) -> type:
        return IndexBackend

    @property
    def keys(self) -> IndexCache:
        """In the format of vLLM's own writer, which some steps use and other servers may read."""
        pool = self.kv_cache
        if pool not in _views:
            format = "fp8_ue8m0" if deep_gemm.mqa_logits_use_mx_scales() else "fp8"
            _views[pool] = IndexCache.wrap(pool.detach().view(torch.uint8), format)
        return _views[pool]


class IndexBackend(Backend):
    @staticmethod
    def get_name() -> str:
        return "CUTE_KERNELS_INDEXER"

    @staticmethod
    def get_builder_cls() -> type:
        return IndexBuilder


class IndexBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, *args: Any, **kwargs: Any) -> None:  # the base's is abstract
        super().__init__(*args, **kwargs)
        self._most_decoded = max_decode_query_len(self.vllm_config)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Requests:
        batch = common_attn_metadata
        table = batch.block_table_tensor
        if batch.max_query_len > self._most_decoded:
            # A prompt's scratch, and so its number of launches, grows with the table's width. Each
            # width is planned anew, so there are few. Only decoding batches are in full graphs.
            pages = cdiv(batch.max_seq_len, self.kv_cache_spec.block_size)
            table = table[:, : next_power_of_2(pages)]
        return Requests(table, batch.seq_lens, batch.query_start_loc, batch.max_query_len)
