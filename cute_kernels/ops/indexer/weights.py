"""`IndexWeights`: the indexer's matrices and norm, packed or wrapped once, at load time."""

from dataclasses import dataclass
from typing import Any, Self

import torch

from cute_kernels.formats import INDEX_CHANNELS
from cute_kernels.kernels.index_calls import IndexParameters
from cute_kernels.ops import checks, weights
from cute_kernels.ops.checks import FLOATS, check_tensor
from cute_kernels.ops.weights import PackedWeights, packed, wrapped
from cute_kernels.reference.linear import BLOCK, SCALE_ROWS


@dataclass(frozen=True, eq=False)
class IndexWeights(IndexParameters, PackedWeights):
    """The weights of `index_prolog`. `pack` or `wrap` makes them."""

    @classmethod
    @torch.no_grad()
    def pack(
        cls,
        w_q: torch.Tensor,
        w_k: torch.Tensor,
        w_w: torch.Tensor,
        gamma: torch.Tensor,
        beta: torch.Tensor,
        *,
        eps: float = 1e-6,
        interleaved: bool = False,
        dequant_scale_w_q: torch.Tensor | None = None,
    ) -> Self:
        """Copy w_q [rank, heads · 128], w_k [hidden, 128], w_w [hidden, heads] and k's LayerNorm.

        Any strides will do. w_q may be int8 or e4m3, with scales as in `MlaPrologWeights.pack`.
        RoPE pairs channel i with i + 32, as in DeepSeek-V3.2, or if `interleaved` 2i with 2i + 1,
        as in GLM-5.
        """
        check_tensor("w_k", w_k, FLOATS, ("hidden", INDEX_CHANNELS))
        check_tensor("w_w", w_w, (w_k.dtype,), (len(w_k), "heads"))
        checks.common_device(w_k=w_k, w_w=w_w)
        w_k_w = torch.cat((w_k, w_w), 1)
        _check(w_q, w_k_w, gamma, beta, interleaved)
        return cls(
            key=packed(w_k_w.T),
            query=packed(w_q.T),
            query_scale=weights.packed_scale("w_q", w_q, dequant_scale_w_q),
            gamma=packed(gamma, torch.float32),
            beta=packed(beta, torch.float32),
            eps=checks.finite("eps", eps),
            interleaved=interleaved,
            scale_rows=SCALE_ROWS,
        )

    @classmethod
    def wrap(
        cls,
        w_q: torch.Tensor,
        w_k_w: torch.Tensor,
        gamma: torch.Tensor,
        beta: torch.Tensor,
        *,
        eps: float = 1e-6,
        interleaved: bool = False,
        dequant_scale_w_q: torch.Tensor | None = None,
    ) -> Self:
        """As `pack`, but nothing is copied. w_k_w [hidden, 128 + heads] is w_k and then w_w.

        A matrix's input channels must be innermost, as in `linear.weight.T`.
        """
        _check(w_q, w_k_w, gamma, beta, interleaved)
        return cls(
            key=wrapped("w_k_w", w_k_w),
            query=wrapped("w_q", w_q),
            query_scale=weights.wrapped_scale("w_q", w_q, dequant_scale_w_q),
            gamma=wrapped("gamma", gamma),
            beta=wrapped("beta", beta),
            eps=checks.finite("eps", eps),
            interleaved=interleaved,
            scale_rows=BLOCK,
        )


def _check(
    w_q: torch.Tensor,
    w_k_w: torch.Tensor,
    gamma: torch.Tensor,
    beta: torch.Tensor,
    interleaved: bool,
) -> None:
    check_tensor("w_k_w", w_k_w, FLOATS, ("hidden", "128 + heads"))
    heads = w_k_w.shape[1] - INDEX_CHANNELS
    if heads < 1:
        raise ValueError(
            f"w_k and w_w have {w_k_w.shape[1]} columns; they need 128, and one for each head"
        )
    check_tensor("w_q", w_q, (w_k_w.dtype, *weights.BYTES), ("rank", heads * INDEX_CHANNELS))
    check_tensor("gamma", gamma, FLOATS, (INDEX_CHANNELS,))
    check_tensor("beta", beta, FLOATS, (INDEX_CHANNELS,))
    checks.check_instance("interleaved", interleaved, bool)
    checks.check_not_empty(w_q=w_q, w_k_w=w_k_w)
    checks.common_device(w_q=w_q, w_k_w=w_k_w, gamma=gamma, beta=beta)


def unpacked(w: IndexWeights) -> dict[str, Any]:
    """Returns the weights as the keywords of `reference.index_prolog`."""
    return {
        "w_q": w.query.T,
        "w_k": w.key[:INDEX_CHANNELS].T,
        "w_w": w.key[INDEX_CHANNELS:].T,
        "gamma": w.gamma,
        "beta": w.beta,
        "eps": w.eps,
        "interleaved": w.interleaved,
        "dequant_scale_w_q": weights.unpacked_scale(w.query_scale, rows=w.scale_rows),
    }
