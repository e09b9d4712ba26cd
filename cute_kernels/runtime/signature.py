"""What a compiled kernel assumes about its arguments: their names, and each tensor's dtype and rank.

Sizes, strides and scalar values are all read at run time, so none of them can cause a second compilation.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from cute_kernels.runtime.launch import map_leaves

INT32_MAX = 2**31 - 1
MAX_LENGTH = 2**30  # of a sequence: it keeps positions, with a tile's padding, in 32 bits


class TensorType(NamedTuple):
    dtype: torch.dtype
    rank: int


def signature_of(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Replace each argument by its type: a `TensorType`, "int" or "float". Sizes must fit the device's 32 bits."""

    def type_of(name: str, value: torch.Tensor | int | float) -> TensorType | str:
        if isinstance(value, float):
            return "float"
        size = max(value.shape, default=0) if isinstance(value, torch.Tensor) else abs(value)
        if size > INT32_MAX:
            raise ValueError(f"{name} needs a size of {size}, and the kernels take at most {INT32_MAX}")
        return TensorType(value.dtype, value.ndim) if isinstance(value, torch.Tensor) else "int"

    return {name: map_leaves(functools.partial(type_of, name), tree) for name, tree in arguments.items()}
