"""Where a tensor's elements lie. Nothing here reads one."""

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch

# What a strided view needs behind it before TMA may read it: see ops/small_views.py. The fault
# reaches 128 KiB from a map's base, but TensorRT-LLM saw it reach on to the next such boundary.
MAPPED_ROOM = 256 * 1024
_MOST_TRIES = 10_000  # for views that torch's slicing made, `may_overlap` needs a handful


def extent(tensor: torch.Tensor) -> int:
    """Return the number of bytes from a tensor's first to its last."""
    strides = tensor.stride()
    last = sum(map(operator.mul, tensor.shape, strides)) - sum(strides)  # Σ (size - 1) · stride
    return (last + 1) * tensor.itemsize if tensor.numel() else 0


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Return a flat view of all the bytes from a tensor's first to its last."""
    return tensor.as_strided((extent(tensor) // tensor.itemsize,), (1,)).view(torch.uint8)


def span(tensor: torch.Tensor) -> range:
    """Return the addresses from a tensor's first byte to its last."""
    start = tensor.data_ptr()
    return range(start, start + extent(tensor)) if tensor.numel() else range(0)


def offset(tensor: torch.Tensor) -> int:
    """Return the bytes of its storage before a tensor's first."""
    return int(tensor.storage_offset()) * tensor.itemsize


def room(tensor: torch.Tensor) -> int:
    """Return the bytes of its storage from a tensor's first on."""
    return tensor.untyped_storage().nbytes() - offset(tensor)


def padded_count(shape: Sequence[int], dtype: torch.dtype) -> int:
    """Return the elements to allocate, so that a slice from the first half has `MAPPED_ROOM`."""
    count = math.prod(shape)
    if count * dtype.itemsize >= 2 * MAPPED_ROOM:
        return count
    return count + MAPPED_ROOM // dtype.itemsize


def padded_zeros(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device | str | int | None
) -> torch.Tensor:
    """Return a contiguous tensor in a storage of `padded_count` elements.

    It is resized and not sliced, so that to `torch.compile` it is no view.
    """
    return torch.zeros(padded_count(shape, dtype), dtype=dtype, device=device).resize_(shape)


def has_own_dispatch(kind: type[torch.Tensor]) -> bool:
    """Whether a subclass decides what its values are.

    A wrapper, such as a collective's result, has no memory at all.
    """
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_same_view(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.data_ptr() != b.data_ptr() or a.shape != b.shape or a.dtype != b.dtype:
        return False
    return all(
        size == 1 or left == right
        for size, left, right in zip(a.shape, a.stride(), b.stride(), strict=True)
    )


def may_overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two tensors share a byte. Views that only interleave, like a pool's K and V, do not.

    The answer is exact, unless the strides are so unrelated that it would take long to find. Then
    it is True.
    """
    a_span = span(a)
    b_span = span(b)
    if a.is_meta or a.device != b.device:
        return False
    if a_span.start >= b_span.stop or b_span.start >= a_span.stop:
        return False
    # Count up from a's first byte and down from b's last. They meet if some steps along the axes of
    # both add up to the distance between those.
    return _may_add_up(_axes(a, b), b_span.stop - 1 - a_span.start)


class _Axis(NamedTuple):
    stride: int  # in bytes
    steps: int  # the most that can be taken


def _axes(*tensors: torch.Tensor) -> list[_Axis]:
    """Return the axes of all the tensors, smallest stride first, merged wherever they can be."""
    axes = []
    for tensor in tensors:
        axes.append(_Axis(1, tensor.itemsize - 1))  # the bytes of an element
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
            axes.append(_Axis(stride * tensor.itemsize, size - 1))

    merged: list[_Axis] = []
    for axis in sorted(axes):
        if axis.stride == 0 or axis.steps == 0:
            continue
        if merged:
            inner = merged[-1]
            ratio, remainder = divmod(axis.stride, inner.stride)
            if remainder == 0 and ratio <= inner.steps + 1:
                # Together they reach every multiple of the smaller stride.
                merged[-1] = _Axis(inner.stride, inner.steps + ratio * axis.steps)
                continue
        merged.append(axis)
    return merged


def _may_add_up(axes: list[_Axis], total: int) -> bool:
    """Whether some steps along the axes cover exactly `total` bytes, or the search gave up."""
    reaches = [0]  # how far the first so many axes can go
    for axis in axes:
        reaches.append(reaches[-1] + axis.stride * axis.steps)

    # The larger strides leave a remainder, which the smaller must be able to reach.
    for smaller in range(len(axes)):
        common_divisor = math.gcd(*(axis.stride for axis in axes[smaller:]))
        if total % common_divisor > reaches[smaller]:
            return False

    # From the largest stride down, try each count of steps that leaves a distance within reach.
    pending = [(len(axes), total)]
    tries = 0
    while pending:
        axes_left, distance = pending.pop()
        if distance == 0:
            return True
        if axes_left == 0:
            continue
        axis = axes[axes_left - 1]
        fewest = max(math.ceil((distance - reaches[axes_left - 1]) / axis.stride), 0)
        most = min(distance // axis.stride, axis.steps)
        counts = range(fewest, most + 1)
        tries += len(counts)
        if tries > _MOST_TRIES:
            return True
        pending += [(axes_left - 1, distance - count * axis.stride) for count in counts]
    return False


def as_int32(tensor: torch.Tensor) -> torch.Tensor:
    """View rows of bytes as words. A dimension of one may have any stride, which `view` refuses."""
    strides = zip(tensor.shape, tensor.stride(), strict=True)
    aligned = [step if size > 1 else 0 for size, step in strides]
    return tensor.view(torch.uint8).as_strided(tensor.shape, aligned).view(torch.int32)
