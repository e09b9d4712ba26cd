"""Products with 16-bit and 8-bit weights.

A weight is [in, out], and a stored value times its scale is the real one.
"""

from typing import Any

import torch

from cute_kernels.formats import UE8M0
from cute_kernels.reference.cache import quantise, scale_for

BLOCK = 128  # the side of a weight block, and the channels that share an activation scale beside it
# Output channels that share a packed block scale: half a block, since heads of 192 channels start
# in the middle of one.
SCALE_ROWS = 64

# The weights of each product, with the keyword of its smoothing.
_PRODUCTS = {("w_dq", "w_dkv_kr"): "", ("w_uq_qr",): "smooth_scales_cq", ("w_o",): "smooth_scales"}


def has_blocks(weight: torch.Tensor, scale: torch.Tensor) -> bool:
    """Whether `scale` is [in / 128, out / 128] rather than [out] or [1, out]."""
    return scale.shape not in (weight.shape[1:], (1, weight.shape[1]))


def are_powers_of_two(scale: torch.Tensor) -> bool:
    """Whether ue8m0 holds each of these fp32 values."""
    return torch.equal(scale.to(UE8M0.dtype).float(), scale)


def quantise_rows(
    values: torch.Tensor, dtype: torch.dtype, width: int, in_ue8m0: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the codes of [..., channels], and a scale for each `width` channels.

    A group of zeros has a scale of zero. `in_ue8m0` rounds the others up to powers of two.
    """
    amax = torch.stack([group.abs().amax(-1) for group in values.split(width, -1)], -1)
    scale = scale_for(amax, dtype)
    if in_ue8m0:
        scale = scale.double().log2().ceil().exp2().float()
    return quantise(values, _spread(scale, width, values.shape[-1]), dtype), scale


def linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    scale: torch.Tensor | None = None,
    smooth: torch.Tensor | None = None,
    x_scale: torch.Tensor | None = None,
    precision: torch.dtype = torch.float32,
) -> torch.Tensor:
    """Returns x · weight, not rounded.

    An 8-bit weight quantises x to its own type, unless `x_scale` says that it has been. If its
    `scale` has the type ue8m0, those of x are powers of two as well.
    """
    if scale is None:
        return x.to(precision) @ weight.to(precision)
    in_ue8m0 = scale.dtype is UE8M0.dtype
    if in_ue8m0:
        scale = scale.float()
    depth, columns = weight.shape
    if has_blocks(weight, scale):
        width = BLOCK
        scale = _spread(scale, BLOCK, columns)
    else:
        width = depth
        scale = scale.reshape(1, columns)
    if x_scale is None:
        smoothed = x.float() if smooth is None else x.float() * smooth.flatten()
        x, x_scale = quantise_rows(smoothed, weight.dtype, width, in_ue8m0)

    exact = torch.float64 if weight.dtype is torch.int8 else precision  # fp64 holds any int32 sum
    total = x_scale.new_zeros((), dtype=precision)
    groups = zip(x.split(width, -1), weight.split(width), strict=True)
    for group, (codes, rows) in enumerate(groups):
        sums = (codes.to(exact) @ rows.to(exact)).to(precision)
        total = total + sums * x_scale[..., group, None] * scale[group]
    return total


def dequantised(weight: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """Returns the fp32 values of an 8-bit weight."""
    scale = scale.float()
    if not has_blocks(weight, scale):
        return weight.float() * scale
    depth, width = weight.shape
    return weight.float() * _spread(_spread(scale.T, BLOCK, depth).T, BLOCK, width)


def routes(weights: dict[str, torch.Tensor], scales: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the keywords of a reference for each way in which the kernels may do its products.

    The first is the definition. 8-bit weights may meet unquantised activations instead. Beside
    block scales that are powers of two, the activations' may be rounded up to such.
    """
    ways = [weights | scales]
    for group, smooth_name in _PRODUCTS.items():
        found: dict[str, Any] = {name: scales.get(f"dequant_scale_{name}") for name in group}
        if any(each is None for each in found.values()):
            continue
        unquantised: dict[str, Any] = {}
        for name, scale in found.items():
            unquantised |= {name: dequantised(weights[name], scale), f"dequant_scale_{name}": None}
            if (smooth := scales.get(smooth_name)) is not None:
                unquantised |= {name: unquantised[name] * smooth.reshape(-1, 1), smooth_name: None}
        others = [unquantised]
        if all(
            has_blocks(weights[n], each) and are_powers_of_two(each) for n, each in found.items()
        ):
            others.append(
                {f"dequant_scale_{name}": each.to(UE8M0.dtype) for name, each in found.items()}
            )
        ways += [way | changes for way in ways for changes in others]
    return ways


def quantise_weight(
    weight: torch.Tensor, dtype: torch.dtype, blocks: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the codes, and a scale for each column or for each block."""
    weight = weight.float()
    if not blocks:
        scale = scale_for(weight.abs().amax(0), dtype)
        return quantise(weight, scale, dtype), scale
    column_amax = torch.stack([rows.abs().amax(0) for rows in weight.split(BLOCK)])
    block_amax = torch.stack([columns.amax(1) for columns in column_amax.split(BLOCK, 1)], 1)
    scale = scale_for(block_amax, dtype)
    depth, width = weight.shape
    by_row = _spread(scale.T, BLOCK, depth).T
    return quantise(weight, _spread(by_row, BLOCK, width), dtype), scale


def _spread(scale: torch.Tensor, width: int, size: int) -> torch.Tensor:
    """Repeat each value for `width` channels, to `size` in all. The last group may be short."""
    return scale.repeat_interleave(width, -1)[..., :size]
