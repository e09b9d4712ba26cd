"""Multi-head latent attention for decoding, in the absorbed form: prolog, attention, output."""

import torch

from cute_kernels.reference.cache import LATENT, ROPE, CacheViews


def rms_norm(values: torch.Tensor, gamma: torch.Tensor, eps: float) -> torch.Tensor:
    return values * torch.rsqrt(values.square().mean(-1, keepdim=True) + eps) * gamma


def rotate(values: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """RoPE that takes interleaved pairs and returns two halves, as Hugging Face does."""
    even, odd = values[..., 0::2], values[..., 1::2]
    return torch.cat((even, odd), -1) * cos + torch.cat((-odd, even), -1) * sin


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
    precision: torch.dtype = torch.float32,
) -> tuple[torch.Tensor, ...]:
    """Returns q_nope, q_rope and cq, then the latent and rotary rows that belong in the cache."""
    dtype, (heads, nope, _) = w_uk.dtype, w_uk.shape

    def rounded(values: torch.Tensor) -> torch.Tensor:
        return values.to(dtype).to(precision)

    x, cos, sin = x.to(precision), cos.to(precision), sin.to(precision)
    cq = rounded(rms_norm(rounded(x @ w_dq.to(precision)), gamma_cq, eps_cq))
    q = rounded(cq @ w_uq_qr.to(precision)).unflatten(-1, (heads, nope + ROPE))
    q_nope = torch.einsum("...hd,hdc->...hc", q[..., :nope], w_uk.to(precision))
    q_rope = rotate(q[..., nope:], cos.unsqueeze(-2), sin.unsqueeze(-2))
    kv = rounded(x @ w_dkv_kr.to(precision))
    latent, rope = rms_norm(kv[..., :LATENT], gamma_ckv, eps_ckv), rotate(kv[..., LATENT:], cos, sin)
    return tuple(result.to(dtype) for result in (q_nope, q_rope, cq, latent, rope))


def mla_decode(
    q_nope: torch.Tensor,
    q_rope: torch.Tensor,
    cache: CacheViews,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    *,
    softmax_scale: float,
    precision: torch.dtype = torch.float32,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the output and the LSE. Keys are [latent | rope], shared by all heads, and values are the latent."""
    tokens, device = q_nope.shape[1], q_nope.device
    out = q_nope.new_zeros(q_nope.shape)
    lse = torch.full(q_nope.shape[:-1], -torch.inf, dtype=torch.float32, device=device)
    for request, length in enumerate(seq_lens.long().clamp(0, block_table.shape[1] * cache.page_size).tolist()):
        positions = torch.arange(length, device=device)
        pages = block_table[request].long()[positions // cache.page_size]
        present = (pages >= 0) & (pages < cache.pages)
        positions, pages = positions[present], pages[present]
        latent, rope = cache.read(pages * cache.page_size + positions % cache.page_size, precision)
        for token in range(tokens):
            seen = int((positions <= length - tokens + token).sum())
            scores = q_nope[request, token].to(precision) @ latent[:seen].T
            scores = (scores + q_rope[request, token].to(precision) @ rope[:seen].T) * softmax_scale
            out[request, token] = scores.softmax(-1) @ latent[:seen]
            lse[request, token] = scores.logsumexp(-1)
    return out, lse


def mla_output(
    attention: torch.Tensor, w_uv: torch.Tensor, w_o: torch.Tensor, *, precision: torch.dtype = torch.float32
) -> torch.Tensor:
    values = torch.einsum("...hc,hcd->...hd", attention.to(precision), w_uv.to(precision)).to(w_uv.dtype)
    return (values.flatten(-2).to(precision) @ w_o.to(precision)).to(w_uv.dtype)
