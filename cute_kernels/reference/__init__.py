"""Plain PyTorch definitions: the specification, and what CPU tensors run.

Weights are [in, out]. Arithmetic is in `precision`, and results are rounded to the activation type
where shown.
"""

from cute_kernels.reference.attention import append_kv, attention, merge_states
from cute_kernels.reference.cache import CacheViews
from cute_kernels.reference.glm import glm_qkv
from cute_kernels.reference.indexer import index_prolog, score_keys, select_keys
from cute_kernels.reference.mla import mla_output, mla_prolog
from cute_kernels.reference.mla_attention import mla_decode, selected_attention, sparse_mla

__all__ = [
    "CacheViews",
    "append_kv",
    "attention",
    "glm_qkv",
    "index_prolog",
    "merge_states",
    "mla_decode",
    "mla_output",
    "mla_prolog",
    "score_keys",
    "select_keys",
    "selected_attention",
    "sparse_mla",
]
