"""Weights at load time: packing or wrapping them, quantising them, and undoing Ascend's layout."""

import math
from typing import Any, ClassVar, Self

import torch

from cute_kernels.formats import NZ_BYTES, UE8M0
from cute_kernels.ops import arguments, checks
from cute_kernels.ops.checks import FLOATS, check_tensor
from cute_kernels.ops.nvtx import nvtx_range
from cute_kernels.reference import linear
from cute_kernels.reference.linear import BLOCK, SCALE_ROWS
from cute_kernels.runtime import memory

BYTES = (torch.int8, torch.float8_e4m3fn)  # the types of a quantised weight

_PACKED_SCALES = 4  # ue8m0 bytes in an int32


class PackedWeights:
    """A base for a frozen dataclass of weights. They must not change while a call is running."""

    _SLICED: ClassVar[tuple[str, ...]] = ()  # the fields of which TMA reads slices

    def __post_init__(self) -> None:
        # Kernels load weights before the previous kernel in the stream has finished, so packing
        # must have finished.
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    @property
    def device(self) -> torch.device:
        first_field = next(iter(vars(self).values()))
        return first_field.device

    def to(self, device: torch.device | str | int) -> Self:
        fields: dict[str, Any] = dict(vars(self))
        for name, value in vars(self).items():
            if isinstance(value, torch.Tensor):
                fields[name] = value.to(device=device)
                if name in self._SLICED and fields[name] is not value:
                    fields[name] = packed(fields[name], is_sliced=True)
        return type(self)(**fields)


def packed(
    weight: torch.Tensor, dtype: torch.dtype | None = None, *, is_sliced: bool = False
) -> torch.Tensor:
    """Returns a contiguous copy.

    If TMA will read slices of it, it is padded, so that `small_views` need not copy those.
    """
    dtype = dtype or weight.dtype
    if is_sliced:
        return memory.padded_zeros(weight.shape, dtype, weight.device).copy_(weight)
    return torch.empty(weight.shape, dtype=dtype, device=weight.device).copy_(weight)


def wrapped(name: str, weight: torch.Tensor) -> torch.Tensor:
    """Returns a view of a vector, or of a matrix [..., in, out] as [..., out, in].

    It raises unless the kernels can read that where it is.
    """
    arguments.check_memory(name, weight)
    is_vector = weight.ndim == 1
    view = weight.detach() if is_vector else weight.detach().mT
    transpose = "" if is_vector else ".mT"
    if view.stride(-1) != 1:
        stride = "its stride" if is_vector else "the stride of its input channels"
        raise ValueError(
            f"{name} has strides {list(weight.stride())}; wrap copies nothing, "
            f"so {stride} must be 1. Use pack, or keep {name}{transpose}.contiguous(){transpose}"
        )
    checks.check_bulk(name + transpose, view)
    return view


@nvtx_range
@torch.no_grad()
def quantise_weight(
    weight: torch.Tensor,
    dtype: torch.dtype,
    *,
    blocks: bool = False,
    smooth: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Round weight [in, out] to int8 or e4m3, and return it with its fp32 scales.

    The scales are [out], or with `blocks` [in / 128, out / 128]. smooth [in] is what the
    activations will be multiplied by, so the weight's rows are first divided by it.
    """
    check_tensor("weight", weight, FLOATS, ("in", "out"))
    checks.check_not_empty(weight=weight)
    allowed = (torch.float8_e4m3fn,) if blocks else BYTES
    if dtype not in allowed:
        raise TypeError(
            f"dtype is {dtype}; with blocks={blocks} it must be {checks.either(allowed)}"
        )
    if smooth is not None:
        weight = weight.float() / _checked_smooth("smooth", smooth, weight)[:, None]
    return linear.quantise_weight(weight, dtype, blocks)


@nvtx_range
@torch.no_grad()
def weight_from_nz(weight: torch.Tensor) -> torch.Tensor:
    """An ordinary [in, out] weight from an NZ one, which keeps 32 bytes of every row together.

    It is given as [in, out] with its elements in NZ order, or as [out / c, in, c] or
    [out / c, in / 16, 16, c].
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


def packed_scale(
    name: str, weight: torch.Tensor, scale: torch.Tensor | None
) -> torch.Tensor | None:
    """Copy a weight's scales to [out], or to [out / 64, in / 128] with each block's repeated."""
    scale = _checked_scale(name, weight, scale)
    if scale is None:
        return None
    if scale.ndim == 1:
        return packed(scale)
    rows = math.ceil(weight.shape[1] / SCALE_ROWS)
    scale = _as_fp32(scale)[:, : math.ceil(len(weight) / BLOCK)]
    return packed(scale.repeat_interleave(BLOCK // SCALE_ROWS, 0)[:rows])


def wrapped_scale(
    name: str, weight: torch.Tensor, scale: torch.Tensor | None
) -> torch.Tensor | None:
    """View a weight's scales as [out], or by blocks as `_checked_scale` does, with any strides."""
    scale = _checked_scale(name, weight, scale)
    if scale is None:
        return None
    arguments.check_memory(f"dequant_scale_{name}", scale)
    return wrapped(f"dequant_scale_{name}", scale) if scale.ndim == 1 else scale.detach()


def is_ue8m0(scale: torch.Tensor | None) -> bool:
    """Whether a scale's type makes it one of blocks, and a power of two."""
    return scale is not None and scale.dtype in (UE8M0.dtype, torch.int32)


def holds_ue8m0(weight: torch.Tensor, scale: torch.Tensor | None) -> bool:
    """The same, or that its values are such. Only `pack` may ask, since a view's can change."""
    if scale is None or is_ue8m0(scale):
        return is_ue8m0(scale)
    has_values = not scale.is_meta and not memory.has_own_dispatch(type(scale))
    return has_values and linear.has_blocks(weight, scale) and linear.are_powers_of_two(scale)


def _checked_scale(
    name: str, weight: torch.Tensor, scale: torch.Tensor | None
) -> torch.Tensor | None:
    """Returns a view: [out], [out / 128, in / 128], or [out / 128, in / 512] if they are packed.

    A 16-bit weight has None.
    """
    scale_name = f"dequant_scale_{name}"
    if scale is None:
        if weight.dtype in BYTES:
            raise TypeError(f"{name} has dtype {weight.dtype}; an 8-bit weight needs {scale_name}")
        return None
    if weight.dtype not in BYTES:
        raise ValueError(
            f"{scale_name} was given, but {name} is {weight.dtype}; only an 8-bit weight has scales"
        )
    types = (
        (torch.float32,)
        if weight.dtype is torch.int8
        else (torch.float32, UE8M0.dtype, torch.int32)
    )
    check_tensor(scale_name, scale, types, (...,))
    checks.common_device(**{name: weight, scale_name: scale})
    if scale.dtype is torch.int32:
        return _packed_blocks(scale_name, weight, scale)
    if scale.dtype is torch.float32 and not linear.has_blocks(weight, scale):
        return scale.flatten()
    columns = weight.shape[1]
    blocks = [math.ceil(size / BLOCK) for size in weight.shape]
    if list(scale.shape) != blocks or weight.dtype is torch.int8:
        raise ValueError(
            f"{scale_name} has shape {list(scale.shape)}; it must be [{columns}] or [1, "
            f"{columns}] in fp32, or {blocks} for an e4m3 weight in blocks of {BLOCK}"
        )
    return scale.T


def _packed_blocks(name: str, weight: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """DeepGEMM repeats a block's packed scales for each of its columns. This keeps the first's."""
    depth, columns = weight.shape
    check_tensor(name, scale, (torch.int32,), (math.ceil(depth / BLOCK / _PACKED_SCALES), columns))
    firsts = scale[:, ::BLOCK]
    if not scale.is_meta and not torch.equal(
        firsts.repeat_interleave(BLOCK, 1)[:, :columns], scale
    ):
        raise ValueError(
            f"{name} differs between the columns of a block; each {BLOCK} must share their scales"
        )
    return firsts.T


def _as_fp32(blocks: torch.Tensor) -> torch.Tensor:
    """Packed scales may come out with up to three more in each row than the weight has blocks."""
    if blocks.dtype is torch.int32:
        blocks = (
            blocks.clone(memory_format=torch.contiguous_format)
            .view(-1)
            .view(UE8M0.dtype)
            .view(len(blocks), -1)
        )
    return blocks.float()


def unpacked_scale(
    scale: torch.Tensor | None, first: int = 0, end: int | None = None, *, rows: int = SCALE_ROWS
) -> torch.Tensor | None:
    """Returns the scales of a weight's columns `first` to `end`, as the reference takes them.

    `rows` is the weights' `scale_rows`: the output channels that share a row of block scales.
    """
    if scale is None:
        return None
    if scale.ndim == 1:
        return scale[first:end]
    end_row = None if end is None else end // rows
    return _as_fp32(scale[first // rows : end_row : BLOCK // rows]).T


def packed_smooth(
    name: str, smooth: torch.Tensor | None, weight: torch.Tensor, scale: torch.Tensor | None
) -> torch.Tensor | None:
    if smooth is None:
        return None
    _check_smoothable(name, scale)
    return packed(_checked_smooth(name, smooth, weight))


def wrapped_smooth(
    name: str, smooth: torch.Tensor | None, weight: torch.Tensor, scale: torch.Tensor | None
) -> torch.Tensor | None:
    if smooth is None:
        return None
    _check_smoothable(name, scale)
    check_tensor(name, smooth, (torch.float32,), (...,))
    return wrapped(name, _checked_smooth(name, smooth, weight))


def _check_smoothable(name: str, scale: torch.Tensor | None) -> None:
    if scale is None or scale.ndim == 2:
        raise ValueError(
            f"{name} was given; "
            "it must be None unless its weight is 8-bit with a scale for each column"
        )


def _checked_smooth(name: str, smooth: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    checks.check_instance(name, smooth, torch.Tensor)
    check_tensor(name, smooth, FLOATS, (1, len(weight)) if smooth.ndim == 2 else (len(weight),))
    checks.common_device(**{"its weight": weight, name: smooth})
    return smooth.flatten().float()
