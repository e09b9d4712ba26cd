"""Attention kernels for NVIDIA Blackwell and Hopper on an 8-bit KV cache."""

from cute_kernels.ops.gqa.append import append_kv
from cute_kernels.ops.gqa.attention import attention
from cute_kernels.ops.gqa.glm import GlmQkvWeights, attention_pre_quant, glm_qkv
from cute_kernels.ops.gqa.nvfp4 import nvfp4_views
from cute_kernels.ops.indexer.cache import IndexCache
from cute_kernels.ops.indexer.indexed_prolog import indexed_prolog
from cute_kernels.ops.indexer.prolog import index_prolog
from cute_kernels.ops.indexer.score import score_keys
from cute_kernels.ops.indexer.select import select_keys
from cute_kernels.ops.indexer.weights import IndexWeights
from cute_kernels.ops.merge_states import merge_states
from cute_kernels.ops.mla.append import append_mla
from cute_kernels.ops.mla.cache import MlaCache
from cute_kernels.ops.mla.decode import mla_decode
from cute_kernels.ops.mla.layer import mla_layer
from cute_kernels.ops.mla.output import MlaOutputWeights, mla_output
from cute_kernels.ops.mla.projected import mla_decode_output, sparse_mla_output
from cute_kernels.ops.mla.prolog import mla_prolog
from cute_kernels.ops.mla.prolog_weights import MlaPrologWeights
from cute_kernels.ops.mla.selected import selected_attention
from cute_kernels.ops.mla.sparse import sparse_mla
from cute_kernels.ops.supports import supports
from cute_kernels.ops.weights import quantise_weight, weight_from_nz
from cute_kernels.runtime.target import find_gpu as find_gpu

__version__ = "0.2.0"

# The operators and their types.
__all__ = [
    "GlmQkvWeights",
    "IndexCache",
    "IndexWeights",
    "MlaCache",
    "MlaOutputWeights",
    "MlaPrologWeights",
    "append_kv",
    "append_mla",
    "attention",
    "attention_pre_quant",
    "glm_qkv",
    "index_prolog",
    "indexed_prolog",
    "merge_states",
    "mla_decode",
    "mla_decode_output",
    "mla_layer",
    "mla_output",
    "mla_prolog",
    "nvfp4_views",
    "quantise_weight",
    "score_keys",
    "select_keys",
    "selected_attention",
    "sparse_mla",
    "sparse_mla_output",
    "supports",
    "weight_from_nz",
]
