"""The operators as parts of a model. Importing this needs neither transformers nor safetensors."""

import importlib
from types import ModuleType

from cute_kernels.nn.distributed import merge_across
from cute_kernels.nn.mla_attention import MlaAttention
from cute_kernels.nn.step import Step
from cute_kernels.nn.v4.attention import V4Attention

__all__ = ["MlaAttention", "Step", "V4Attention", "merge_across"]


def __getattr__(name: str) -> ModuleType:
    """`huggingface` is imported when it is asked for, since transformers is optional."""
    if name != "huggingface":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
