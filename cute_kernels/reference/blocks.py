"""Codes that have a scale of one byte for each block of channels: e2m1 and e4m3, as bytes."""

import functools
import math

import torch

from cute_kernels.formats import E2M1, E4M3, NVFP4, UE8M0, Blocks, Element, Format

_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_E2M1_SIGN = 8

LEAST_AMAX = 1e-4  # under a ue8m0 scale of an MLA row, a smaller amax counts as this
LEAST_E4M3 = 2.0**-9  # and no e4m3 scale of one is smaller than this


def to_e2m1(values: torch.Tensor) -> torch.Tensor:
    """Round to the nearest code, with ties to the even one, saturate, and pack two to a byte."""
    # Filled on the device, since a graph cannot capture a copy from the host.
    magnitudes = torch.stack([values.new_full((), each) for each in _E2M1_MAGNITUDES])
    ties = (magnitudes[1:] + magnitudes[:-1]) / 2
    down = torch.bucketize(values.abs().contiguous(), ties)
    up = torch.bucketize(values.abs().contiguous(), ties, right=True)
    codes = torch.where(down % 2 == 0, down, up) + _E2M1_SIGN * values.signbit()
    return (codes[..., 0::2] | codes[..., 1::2] << 4).to(torch.uint8)


def from_e2m1(codes: torch.Tensor) -> torch.Tensor:
    """A code is the sign and the three bits from the mantissa's top on, of a small fp16."""
    nibbles = torch.stack((codes & 15, codes >> 4), -1).flatten(-2).to(torch.int16)
    bits = (nibbles & _E2M1_SIGN) << 12 | (nibbles & 7) << 9
    return bits.view(torch.float16).float() * 2.0**14


def power_of_two_scales(amax: torch.Tensor, element: Element, least_amax: float) -> torch.Tensor:
    """Returns the least powers of two that bring `amax` within the codes, or NaN if none does."""
    assert element.largest is not None
    scales = (amax.clamp_min(least_amax).double() / element.largest).log2().ceil().exp2().float()
    return torch.where(amax.isfinite(), scales, math.nan)


def decoded(
    codes: torch.Tensor, scales: torch.Tensor, blocks: Blocks, precision: torch.dtype
) -> torch.Tensor:
    """Returns the values of codes [..., ·], which are uint8 for e2m1, and their scales' bytes."""
    values = from_e2m1(codes) if codes.dtype is E2M1.dtype else codes
    values = values.to(precision).unflatten(-1, (-1, blocks.channels))
    count = values.shape[-2]
    in_order = scales[..., blocks.byte_of(torch.arange(count, device=scales.device), count)]
    typed = _from_ue8m0(in_order) if blocks.element is UE8M0 else in_order.view(E4M3.dtype)
    return (values * typed.to(precision)[..., None]).flatten(-2)


def encoded_latent(latent: torch.Tensor, format: Format) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the codes of an MLA row's fp32 latent [n, ·], and the bytes of its scales."""
    blocks = format.blocks
    assert blocks is not None
    values = latent.unflatten(-1, (-1, blocks.channels))
    amax = values.abs().amax(-1, keepdim=True)
    if blocks.element is UE8M0:
        scales = power_of_two_scales(amax, E4M3, LEAST_AMAX)
        codes = (values / scales).flatten(-2).to(E4M3.dtype)
    else:
        scales = _rounded_to_e4m3((amax * (1 / 6)).clamp_min(LEAST_E4M3))
        quotients = (
            values * scales.reciprocal() if format.multiplies_by_inverse else values / scales
        )
        codes = to_e2m1(quotients.flatten(-2))

    count = values.shape[-2]
    stored = latent.new_zeros((len(latent), format.length_of("scale")), dtype=torch.uint8)
    places = blocks.byte_of(torch.arange(count, device=latent.device), count)
    stored[:, places] = scales[..., 0].to(blocks.element.dtype).view(torch.uint8)
    return codes, stored


def encoded_nvfp4(
    rows: torch.Tensor, scale: torch.Tensor, tries_four: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the codes of fp32 rows [..., D] of K or V, and the bytes of their blocks' scales.

    `scale` [..., 1] multiplies those. A block's amax becomes the code 6, or with `tries_four` the
    code 4 if that leaves a smaller squared error. Each step is rounded as in FlashInfer's writer.
    """
    values = rows.unflatten(-1, (-1, NVFP4.channels))
    scale = scale[..., None]
    for_six = _quotient(values.abs().amax(-1, keepdim=True), 6 * scale.abs())

    def encoded(unrounded: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        own = _rounded_to_e4m3(unrounded)
        return to_e2m1(values * _quotient(torch.ones_like(own), own * scale)), own

    def squared_error(codes: torch.Tensor, own: torch.Tensor) -> torch.Tensor:
        errors = (from_e2m1(codes) * own * scale - values).square()
        return functools.reduce(torch.add, errors.split(1, -1))  # in order, as the kernel sums

    codes, own = encoded(for_six)
    if tries_four:
        other_codes, other = encoded(for_six * 1.5)
        is_better = squared_error(other_codes, other) < squared_error(codes, own)
        codes = torch.where(is_better, other_codes, codes)
        own = torch.where(is_better, other, own)
    return codes.flatten(-2), own[..., 0].to(E4M3.dtype).view(torch.uint8)


def _from_ue8m0(exponents: torch.Tensor) -> torch.Tensor:
    """By its bits, since Inductor lacks the type. One more makes 0 a subnormal, and 255 a NaN."""
    is_end = (exponents == 0) | (exponents == 255)
    return (exponents.int() << 23 | is_end.int() << 22).view(torch.float32)


def _quotient(dividend: torch.Tensor, divisor: torch.Tensor) -> torch.Tensor:
    return torch.where(divisor == 0, 0.0, dividend / divisor)


def _rounded_to_e4m3(values: torch.Tensor) -> torch.Tensor:
    assert E4M3.largest is not None
    return values.clamp(-E4M3.largest, E4M3.largest).to(E4M3.dtype).float()
