"""The operators as parts of a model. Importing this needs neither transformers nor safetensors."""

from cute_kernels.nn import huggingface
from cute_kernels.nn.distributed import merge_across
from cute_kernels.nn.mla_attention import MlaAttention
from cute_kernels.nn.step import Step

__all__ = ["MlaAttention", "Step", "huggingface", "merge_across"]
