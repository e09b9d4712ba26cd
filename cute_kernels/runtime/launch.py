"""What a kernel is to the runtime, and the description of one launch.

A kernel is a frozen dataclass with two methods. `describe` turns its arguments' shapes and strides
into a `Launch`, and `run` is the device code.

The DSL traces `describe` into the host function, and a checker evaluates it on integers. So it may
add and multiply sizes, but never branch on one. Anything that needs a decision is worked out by the
launcher, and arrives as a scalar argument.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch

Size = Any  # an int, or the DSL's Int64 while the host function is traced


@dataclass(frozen=True)
class Operand:
    """A tensor as `describe` sees it. As a kernel parameter it is a pointer and 64-bit strides."""

    dtype: torch.dtype
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]  # in elements
    memory: Any  # opaque to `describe`
    constant: bool = False  # no kernel writes it, so it may be loaded before the PDL wait


@dataclass(frozen=True)
class TensorMap:
    """The fields of `cuTensorMapEncodeTiled`, innermost dimension first."""

    tensor: Operand
    dims: tuple[Size, ...]
    strides: tuple[Size, ...]  # in bytes, for every dimension but the first
    box: tuple[Size, ...]
    swizzle: int  # 0, 32, 64 or 128 bytes
    constant: bool = False  # as for an `Operand`

    @classmethod
    def of(
        cls, tensor: Operand, box: tuple[Size, ...], swizzle: int, constant: bool = False
    ) -> "TensorMap":
        """Map a whole tensor whose last stride is 1. `box` is in the tensor's own order."""
        strides = tuple(stride * tensor.dtype.itemsize for stride in tensor.strides[:-1])
        return cls(
            tensor=tensor,
            dims=tensor.shape[::-1],
            strides=strides[::-1],
            box=box[::-1],
            swizzle=swizzle,
            constant=constant,
        )


@dataclass(frozen=True)
class Launch:
    grid: tuple[Size, Size, Size]
    threads: int
    params: Mapping[str, Any]  # tensor maps, operands, 32-bit scalars, and dataclasses of those
    shared_bytes: int = 0
    cluster: Size = 1  # CTAs along x
    blocks_per_sm: int = 1
    pdl: bool = True  # whether it may start before the kernel in front of it has finished

    def flat_params(self) -> dict[str, Any]:
        """Return the entry's parameters in order: every tensor map, then operands and scalars."""
        params = dict(named_leaves(self.params))
        maps = {name: param for name, param in params.items() if isinstance(param, TensorMap)}
        others = {name: param for name, param in params.items() if name not in maps}
        return maps | others


class Kernel(Protocol):
    """A frozen dataclass whose fields are everything that is fixed at compile time."""

    @property
    def name(self) -> str: ...

    def describe(self, arguments: Mapping[str, Any]) -> Launch:
        """Lay out a launch from the call's arguments, in which each tensor is an `Operand`."""

    def run(self, params: Mapping[str, Any]) -> None:
        """Trace the device code.

        Tensor maps arrive as `TmaMap`, operands as `GlobalTensor`, and scalars as Int32 or Float32.
        """


def declared_constant(params: Any, are_constant: Size) -> Any:
    """For `describe`: declare whether no kernel in flight writes any operand among the params."""

    def declare(leaf: Any) -> Any:
        is_operand = isinstance(leaf, Operand)
        return dataclasses.replace(leaf, constant=are_constant) if is_operand else leaf

    return map_leaves(declare, params)


def describe(kernel: Kernel, arguments: Mapping[str, Any]) -> Launch:
    """Evaluate a kernel's description on real tensors and plain integers."""

    def operand(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        return Operand(leaf.dtype, tuple(leaf.shape), leaf.stride(), memory=leaf)

    return kernel.describe(map_leaves(operand, arguments))


@functools.cache  # planning a call walks its arguments several times, and these tests are slow
def _is_branch(kind: type) -> bool:
    if issubclass(kind, Operand | TensorMap):
        return False
    return issubclass(kind, Mapping) or dataclasses.is_dataclass(kind)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `function` to each leaf of a tree of mappings and dataclasses. None stays None."""
    kind: type = type(tree)
    if not _is_branch(kind):
        return None if tree is None else function(tree)
    if isinstance(tree, Mapping):
        return {name: map_leaves(function, child) for name, child in tree.items()}
    return kind(**{name: map_leaves(function, child) for name, child in vars(tree).items()})


def named_leaves(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the leaves in the order that `map_leaves` visits them, each with its dotted path."""
    kind: type = type(tree)
    if _is_branch(kind):
        children = tree if isinstance(tree, Mapping) else vars(tree)
        for name, child in children.items():
            yield from named_leaves(child, f"{path}.{name}" if path else name)
    elif tree is not None:
        yield path, tree


def leaves(tree: Any) -> list[Any]:
    return [leaf for _, leaf in named_leaves(tree)]
