"""Argument checks. Each error names the argument, what it was and what would do."""

import math
import numbers
from collections.abc import Collection, Sequence
from types import EllipsisType

import torch

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)  # the reference takes any as activations, the kernels only HALVES
INDICES = (torch.int32, torch.int64)
ALIGNMENT = 16  # bytes, of a TMA address or stride and of the widest vector access


def check_tensor(
    name: str,
    tensor: torch.Tensor,
    dtypes: Collection[torch.dtype],
    shape: Sequence[int | str | EllipsisType],
) -> None:
    """In `shape`, a string names a free size, and a leading `...` is any number of dimensions."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a torch.Tensor")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {tensor.dtype}; it must be {either(dtypes)}")
    fixed = [size for size in shape if size is not ...]
    rank_fits = tensor.ndim >= len(fixed) if ... in shape else tensor.ndim == len(fixed)
    pairs = zip(reversed(tensor.shape), reversed(fixed), strict=False)
    if not rank_fits or any(isinstance(wanted, int) and size != wanted for size, wanted in pairs):
        described = ", ".join("..." if size is ... else str(size) for size in shape)
        raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be [{described}]")


def check_bulk(name: str, tensor: torch.Tensor) -> None:
    """Check that rows are contiguous and aligned, as TMA and 16-byte vector accesses need."""
    if tensor.numel() == 0:
        return
    *outer, inner = tensor.stride()
    if inner != 1:
        raise ValueError(f"{name} has strides {list(tensor.stride())}; its last stride must be 1")
    unit = ALIGNMENT // tensor.element_size()
    if any(size > 1 and stride % unit for size, stride in zip(tensor.shape, outer, strict=False)):
        raise ValueError(
            f"{name} has strides {list(tensor.stride())}; all but the last must be multiples of "
            f"{unit} elements, so that rows are aligned to {ALIGNMENT} bytes"
        )
    # A traced tensor has no address. The operator that gets it checks it again when it runs.
    if not torch.compiler.is_dynamo_compiling() and (offset := tensor.data_ptr() % ALIGNMENT):
        raise ValueError(
            f"{name} starts {offset} bytes past a boundary; it must be aligned to {ALIGNMENT} bytes"
        )


def check_writable(name: str, tensor: torch.Tensor) -> None:
    """Check that no two elements share an address: each stride must clear all the smaller ones."""
    extent = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < extent and tensor.numel():
            raise ValueError(
                f"{name} has strides {list(tensor.stride())}; "
                "it is written, so it must not be broadcast or overlap itself"
            )
        extent += (size - 1) * stride


def check_output(name: str, tensor: torch.Tensor, dtype: torch.dtype, shape: Sequence[int]) -> None:
    """Check a tensor that the caller gives for a result."""
    check_tensor(name, tensor, (dtype,), shape)
    check_bulk(name, tensor)
    check_writable(name, tensor)


def check_not_empty(**tensors: torch.Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.numel() == 0:
            raise ValueError(f"{name} has shape {list(tensor.shape)}; no size may be zero")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; it must be one of {', '.join(map(repr, choices))}")


def check_instance(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a {kind.__name__}")


def check_optional_int(name: str, value: object, least: int) -> None:
    if value is None:
        return
    if not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be an int or None")
    if int(value) < least:
        raise ValueError(f"{name} is {value}; it must be {least} or more, or None")


def check_activations(dtype: torch.dtype | None) -> None:
    """Check a layer's `dtype` argument."""
    if dtype not in FLOATS:
        raise TypeError(
            f"dtype is {dtype}; it is that of the activations, and must be one of {FLOATS}"
        )


def check_kernel_dtype(name: str, dtype: torch.dtype) -> None:
    if dtype not in HALVES:
        raise TypeError(f"{name} has dtype {dtype}; the kernels need {either(HALVES)}")


def check_kernel_sizes(weight: torch.Tensor, **sizes: int) -> None:
    """Check sizes along the input channels of `weight`, whose rows TMA needs aligned."""
    multiple = ALIGNMENT // weight.itemsize
    for name, size in sizes.items():
        if size % multiple or size == 0:
            raise ValueError(
                f"w has a {name} size of {size}; the kernels need a positive multiple of {multiple}"
            )


def finite(name: str, value: object) -> float:
    """Returns a finite Python number as a float."""
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a Python number")
    # `float` of a float, or `math.isfinite`, would tie a recorded plan to this one value.
    number = value if isinstance(value, float) else float(value)
    if not abs(number) < math.inf:
        raise ValueError(f"{name} is {value}; it must be finite")
    return number


def scalar(name: str, value: torch.Tensor | float) -> torch.Tensor | float:
    """Returns a finite number as a float, or an fp32 tensor of one element with no dimensions."""
    if not isinstance(value, torch.Tensor):
        return finite(name, value)
    check_tensor(name, value, (torch.float32,), (1,) * value.ndim)
    return value.view(())


def optional_scalar(name: str, value: torch.Tensor | float | None) -> torch.Tensor | float | None:
    return None if value is None else scalar(name, value)


def ragged_requests(cu_seqlens_q: torch.Tensor) -> int:
    """Returns the number of requests that a valid cu_seqlens_q describes."""
    check_tensor("cu_seqlens_q", cu_seqlens_q, INDICES, ("requests + 1",))
    check_not_empty(cu_seqlens_q=cu_seqlens_q)
    return len(cu_seqlens_q) - 1


def common_device(**values: object) -> torch.device:
    """Returns the one device of the tensors among the values."""
    devices = [(name, x.device) for name, x in values.items() if isinstance(x, torch.Tensor)]
    first, device = devices[0]
    for name, other in devices[1:]:
        if other != device:
            raise ValueError(
                f"{name} is on {other} and {first} is on {device}; they must be on one device"
            )
    return device


def either(dtypes: Collection[torch.dtype]) -> str:
    """Returns "a or b or c", for a message."""
    return " or ".join(str(dtype) for dtype in dtypes)
