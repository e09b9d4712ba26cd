"""The description of one kernel launch, which the DSL traces for the GPU and a checker evaluates on integers.

A kernel's `describe` runs on both, so it may add and multiply sizes but never branch on one. Anything that needs a
decision is worked out by the launcher and arrives as a scalar argument.
"""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch

Size = Any  # an int, or the DSL's Int64 while the host function is traced


@dataclass(frozen=True)
class Operand:
    """A tensor argument as `describe` sees it. As a kernel parameter it is a pointer and its 64-bit strides."""

    dtype: torch.dtype
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]  # in elements
    memory: Any  # opaque to `describe`


@dataclass(frozen=True)
class TensorMap:
    """The fields of `cuTensorMapEncodeTiled`, innermost dimension first."""

    tensor: Operand
    dims: tuple[Size, ...]
    strides: tuple[Size, ...]  # in bytes, for every dimension but the first
    box: tuple[Size, ...]
    swizzle: int  # 0, 32, 64 or 128 bytes

    @classmethod
    def of(cls, tensor: Operand, box: tuple[Size, ...], swizzle: int) -> "TensorMap":
        """Map a whole tensor whose last stride is 1. `box` is in the tensor's own order."""
        strides = tuple(stride * tensor.dtype.itemsize for stride in tensor.strides[:-1])
        return cls(tensor, tensor.shape[::-1], strides[::-1], box[::-1], swizzle)


@dataclass(frozen=True)
class Launch:
    grid: tuple[Size, Size, Size]
    threads: int
    params: Mapping[str, Any]  # tensor maps, operands, 32-bit scalars, and dataclasses of those
    shared_bytes: int = 0
    cluster: int = 1  # CTAs along x
    blocks_per_sm: int = 1
    pdl: bool = True

    def flat_params(self) -> list[Any]:
        """The entry's parameters in order: every tensor map, then the operands and scalars."""
        return sorted(leaves(self.params), key=lambda param: not isinstance(param, TensorMap))


class Kernel(Protocol):
    """A frozen dataclass whose fields are everything that is fixed at compile time."""

    @property
    def name(self) -> str: ...

    def describe(self, arguments: Mapping[str, Any]) -> Launch:
        """Lay out a launch from the call's arguments, where each tensor has become an `Operand`."""

    def run(self, params: Mapping[str, Any]) -> None:
        """The device code. Tensor maps arrive as `TmaMap`, operands as `GlobalTensor`, scalars as Int32 or Float32."""


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Rebuild a tree of mappings and dataclasses with `function` applied to each leaf. None stays None."""
    if tree is None:
        return None
    if isinstance(tree, Mapping):
        return {name: map_leaves(function, child) for name, child in tree.items()}
    if dataclasses.is_dataclass(tree) and not isinstance(tree, Operand | TensorMap | type):
        return type(tree)(**map_leaves(function, vars(tree)))
    return function(tree)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found
