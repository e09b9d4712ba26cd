"""Weights at load time: packing them and their scales, quantising them, and converting them from Ascend's layout."""

import dataclasses
from typing import Any, Self

import torch

from cute_kernels.ops import checks
from cute_kernels.ops.checks import ALIGNMENT, FLOATS, check_tensor
from cute_kernels.ops.nvtx import nvtx_range
from cute_kernels.reference import linear
from cute_kernels.reference.cache import NZ_BYTES
from cute_kernels.reference.linear import BLOCK, SCALE_ROWS

BYTES = (torch.int8, torch.float8_e4m3fn)


@dataclasses.dataclass(frozen=True, eq=False)
class PackedWeights:
    """Weights in the layout that the kernels stream: depth innermost. They must not change while a call is running."""

    def __post_init__(self) -> None:
        # Kernels load weights before the previous kernel in the stream has finished, so packing must have finished.
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    @property
    def device(self) -> torch.device:
        return self._first.device

    @property
    def dtype(self) -> torch.dtype:
        return self._first.dtype

    def to(self, device: torch.device | str | int) -> Self:
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, torch.Tensor)}
        return dataclasses.replace(self, **{name: tensor.to(device=device) for name, tensor in tensors.items()})

    @property
    def _first(self) -> Any:
        return next(iter(vars(self).values()))


def packed(weight: torch.Tensor) -> torch.Tensor:
    """Contiguous and aligned, copying only if it is not."""
    weight = weight.detach().contiguous()
    return weight.clone() if weight.data_ptr() % ALIGNMENT else weight


@nvtx_range
@torch.no_grad()
def quantise_weight(
    weight: torch.Tensor, dtype: torch.dtype, *, blocks: bool = False, smooth: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Round weight [in, out] to int8 or e4m3. Returns it with its fp32 scales: [out], or [in / 128, out / 128].

    smooth [in] is what the activations will be multiplied by, so the weight's rows are first divided by it.
    """
    check_tensor("weight", weight, FLOATS, ("in", "out"))
    checks.check_not_empty(weight=weight)
    allowed = BYTES[1:] if blocks else BYTES
    if dtype not in allowed:
        raise TypeError(f"dtype is {dtype}; with blocks={blocks} it must be {' or '.join(map(str, allowed))}")
    if smooth is not None:
        weight = weight.float() / _checked_smooth("smooth", smooth, weight)[:, None]
    return linear.quantise_weight(weight, dtype, blocks)


@nvtx_range
@torch.no_grad()
def weight_from_nz(weight: torch.Tensor) -> torch.Tensor:
    """An ordinary [in, out] weight from an NZ one, which keeps 32 bytes of every row together.

    It is given as [in, out] with its elements in NZ order, or as [out / c, in, c] or [out / c, in / 16, 16, c].
    """
    check_tensor("weight", weight, (*FLOATS, *BYTES), (..., "in", "out"))
    width = NZ_BYTES // weight.itemsize
    if weight.ndim == 2 and weight.shape[1] % width == 0:
        weight = weight.reshape(weight.shape[1] // width, len(weight), width)
    if weight.ndim not in (3, 4) or weight.shape[-1] != width:
        raise ValueError(
            f"weight has shape {list(weight.shape)}; it must be [in, a multiple of {width}], "
            f"[out / {width}, in, {width}] or [out / {width}, in / 16, 16, {width}]"
        )
    return weight.flatten(1, -2).transpose(0, 1).flatten(1)


def packed_scale(name: str, weight: torch.Tensor, scale: torch.Tensor | None) -> torch.Tensor | None:
    """A weight's scales as the kernels read them: [out], or [out / 64, in / 128] with the stored values repeated."""
    scale_name, (depth, columns) = f"dequant_scale_{name}", weight.shape
    if scale is None:
        if weight.dtype in BYTES:
            raise TypeError(f"{name} has dtype {weight.dtype}; an 8-bit weight needs {scale_name}")
        return None
    if weight.dtype not in BYTES:
        raise ValueError(f"{scale_name} was given, but {name} is {weight.dtype}; only an 8-bit weight has scales")
    check_tensor(scale_name, scale, (torch.float32,), (...,))
    checks.common_device(**{name: weight, scale_name: scale})
    if not linear.has_blocks(weight, scale):
        return packed(scale.flatten())
    blocks = [-(-depth // BLOCK), -(-columns // BLOCK)]
    if list(scale.shape) != blocks or weight.dtype is torch.int8:
        raise ValueError(
            f"{scale_name} has shape {list(scale.shape)}; it must be [{columns}] or [1, {columns}], "
            f"or {blocks} for an e4m3 weight in blocks of {BLOCK}"
        )
    return packed(scale.T.repeat_interleave(BLOCK // SCALE_ROWS, 0)[: -(-columns // SCALE_ROWS)])


def unpacked_scale(scale: torch.Tensor | None, first: int = 0, end: int | None = None) -> torch.Tensor | None:
    """What `packed_scale` was given for the weight whose columns are `first` to `end`."""
    if scale is None or scale.ndim == 1:
        return None if scale is None else scale[first:end]
    return scale[first // SCALE_ROWS : end and end // SCALE_ROWS : BLOCK // SCALE_ROWS].T


def packed_smooth(
    name: str, smooth: torch.Tensor | None, weight: torch.Tensor, scale: torch.Tensor | None
) -> torch.Tensor | None:
    if smooth is None:
        return None
    if scale is None or scale.ndim == 2:
        raise ValueError(f"{name} was given; it must be None unless its weight is 8-bit with a scale for each column")
    return packed(_checked_smooth(name, smooth, weight))


def _checked_smooth(name: str, smooth: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    checks.check_instance(name, smooth, torch.Tensor)
    check_tensor(name, smooth, FLOATS, (1, len(weight)) if smooth.ndim == 2 else (len(weight),))
    checks.common_device(**{"its weight": weight, name: smooth})
    return smooth.flatten().float()
