"""The prolog before multi-head latent attention in its absorbed form, and the output after it."""

import torch

from cute_kernels.reference.cache import quantise
from cute_kernels.reference.linear import linear


def rms_norm(values: torch.Tensor, gamma: torch.Tensor, eps: float) -> torch.Tensor:
    return values * torch.rsqrt(values.square().mean(-1, keepdim=True) + eps) * gamma


def rotate(
    values: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, order: str = "halves"
) -> torch.Tensor:
    """Apply RoPE to interleaved pairs.

    It returns two halves, as Hugging Face does, or the pairs in place, as vLLM does. A table has a
    column for each channel of the two halves, or one for each pair.
    """
    even = values[..., 0::2]
    odd = values[..., 1::2]
    pairs = even.shape[-1]
    first = even * cos[..., :pairs] - odd * sin[..., :pairs]
    second = odd * cos[..., -pairs:] + even * sin[..., -pairs:]
    return torch.stack((first, second), -2 if order == "halves" else -1).flatten(-2)


def mla_prolog(
    x: torch.Tensor,
    w_dq: torch.Tensor,
    w_uq_qr: torch.Tensor,
    w_uk: torch.Tensor,
    w_dkv_kr: torch.Tensor,
    gamma_cq: torch.Tensor,
    gamma_ckv: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    *,
    eps_cq: float = 1e-5,
    eps_ckv: float = 1e-5,
    dequant_scale_w_dq: torch.Tensor | None = None,
    dequant_scale_w_uq_qr: torch.Tensor | None = None,
    dequant_scale_w_dkv_kr: torch.Tensor | None = None,
    smooth_scales_cq: torch.Tensor | None = None,
    dequant_scale_x: torch.Tensor | None = None,
    positions: torch.Tensor | None = None,
    rope_order: str = "halves",
    q_scale: torch.Tensor | float | None = None,
    precision: torch.dtype = torch.float32,
) -> tuple[torch.Tensor, ...]:
    """Returns q_nope, q_rope and cq, then the latent and rotary rows that belong in the cache."""
    dtype = w_uk.dtype
    heads, nope, latent_width = w_uk.shape

    def rounded(values: torch.Tensor) -> torch.Tensor:
        return values.to(dtype).to(precision)

    def down(weight: torch.Tensor, scale: torch.Tensor | None) -> torch.Tensor:
        return rounded(linear(x, weight, scale, x_scale=dequant_scale_x, precision=precision))

    if positions is not None:
        cos = cos[positions.long().clamp(0, len(cos) - 1)]
        sin = sin[positions.long().clamp(0, len(sin) - 1)]
    cos = cos.to(precision)
    sin = sin.to(precision)

    cq = rounded(rms_norm(down(w_dq, dequant_scale_w_dq), gamma_cq, eps_cq))
    q = rounded(linear(cq, w_uq_qr, dequant_scale_w_uq_qr, smooth_scales_cq, precision=precision))
    q = q.unflatten(-1, (heads, w_uq_qr.shape[1] // heads))
    q_nope = torch.einsum("...hd,hdc->...hc", q[..., :nope], w_uk.to(precision)).to(dtype)
    q_rope = rotate(q[..., nope:], cos.unsqueeze(-2), sin.unsqueeze(-2), rope_order).to(dtype)
    if q_scale is not None:
        divisor = torch.as_tensor(q_scale, dtype=torch.float32, device=x.device).reshape(())
        q_nope = quantise(q_nope.float(), divisor, torch.float8_e4m3fn)
        q_rope = quantise(q_rope.float(), divisor, torch.float8_e4m3fn)

    kv = down(w_dkv_kr, dequant_scale_w_dkv_kr)
    latent = rms_norm(kv[..., :latent_width], gamma_ckv, eps_ckv)
    rope = rotate(kv[..., latent_width:], cos, sin, rope_order)
    return q_nope, q_rope, cq.to(dtype), latent.to(dtype), rope.to(dtype)


def mla_output(
    attention: torch.Tensor,
    w_uv: torch.Tensor,
    w_o: torch.Tensor,
    *,
    dequant_scale_w_o: torch.Tensor | None = None,
    smooth_scales: torch.Tensor | None = None,
    gate: torch.Tensor | None = None,
    precision: torch.dtype = torch.float32,
) -> torch.Tensor:
    dtype = w_uv.dtype
    values = torch.einsum("...hc,hcd->...hd", attention.to(precision), w_uv.to(precision))
    if gate is not None:
        values = values * gate.to(precision).sigmoid().reshape(values.shape)
    values = values.to(dtype).flatten(-2)
    return linear(values, w_o, dequant_scale_w_o, smooth_scales, precision=precision).to(dtype)
