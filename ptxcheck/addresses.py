"""Turns a memoised launch, which is all numbers, back into one on tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from cute_kernels.runtime.launch import Operand, map_leaves
from cute_kernels.runtime.signature import Numbers, from_numbers
from ptxcheck.faults import Fault


def arguments_at(signature: Mapping[str, Any], numbers: Numbers, tensors: Sequence[torch.Tensor]) -> dict[str, Any]:
    """Each address must lie in the storage of one of `tensors`."""
    storages = [tensor.untyped_storage() for tensor in tensors]

    def view(leaf: Any) -> Any:
        if not isinstance(leaf, Operand):
            return leaf
        if 0 in leaf.shape:
            return torch.empty_strided(leaf.shape, leaf.strides, dtype=leaf.dtype)
        for storage in storages:
            offset, rest = divmod(leaf.memory - storage.data_ptr(), leaf.dtype.itemsize)
            if 0 <= offset * leaf.dtype.itemsize < storage.nbytes() and not rest:
                return torch.empty(0, dtype=leaf.dtype).set_(storage).as_strided(leaf.shape, leaf.strides, offset)
        raise Fault("out of bounds", f"address {leaf.memory:#x} is in none of the call's tensors")

    return map_leaves(view, from_numbers(signature, numbers))
