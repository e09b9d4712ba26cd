"""The weights of `mla_prolog`, packed or wrapped."""

from dataclasses import dataclass
from typing import Any, Self

import torch

from cute_kernels.formats import LATENT, ROPE
from cute_kernels.kernels.calls import PrologWeights
from cute_kernels.ops import checks, weights
from cute_kernels.ops.checks import FLOATS, check_tensor
from cute_kernels.ops.saved import saved_as
from cute_kernels.ops.weights import PackedWeights, packed, unpacked_scale, wrapped
from cute_kernels.reference.linear import BLOCK, SCALE_ROWS


@saved_as("cute_kernels.ops.mla_prolog")
@dataclass(frozen=True, eq=False)
class MlaPrologWeights(PrologWeights, PackedWeights):
    """The weights of `mla_prolog`. `pack` or `wrap` makes them."""

    _SLICED = ("up",)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Load the first release's files too."""
        # For a 16-bit `up`, those hold gamma_cq as column scales times a gain.
        if "gain" in state:
            rank = state["up"].shape[2]
            gamma = state.pop("column_scale")[:rank] * state.pop("gain")
            if state["gamma_cq"] is None:
                state["gamma_cq"] = gamma
        state.setdefault("scale_rows", SCALE_ROWS)
        state.setdefault("has_ue8m0_scales", False)
        vars(self).update(state)

    @classmethod
    @torch.no_grad()
    def pack(
        cls,
        w_dq: torch.Tensor,
        w_uq_qr: torch.Tensor,
        w_uk: torch.Tensor,
        w_dkv_kr: torch.Tensor,
        gamma_cq: torch.Tensor,
        gamma_ckv: torch.Tensor,
        *,
        eps_cq: float = 1e-5,
        eps_ckv: float = 1e-5,
        dequant_scale_w_dq: torch.Tensor | None = None,
        dequant_scale_w_uq_qr: torch.Tensor | None = None,
        dequant_scale_w_dkv_kr: torch.Tensor | None = None,
        smooth_scales_cq: torch.Tensor | None = None,
    ) -> Self:
        """Copy weights once, at load time.

        They are [in, out] with any strides, so `linear.weight.T` works: w_dq [hidden, rank];
        w_uq_qr [rank, heads · (nope + 64)]; w_uk [heads, nope, 512]; w_dkv_kr [hidden, 576].

        w_uk has the activations' type. The others may be int8 or e4m3, w_dq and w_dkv_kr together,
        and then have fp32 scales: [out] or [1, out], or for e4m3 [in / 128, out / 128], rounded up.
        Block scales may also be ue8m0, as docs/mla.md describes.
        """
        check_tensor("w_uk", w_uk, FLOATS, ("heads", "nope", LATENT))
        check_tensor("w_dq", w_dq, (w_uk.dtype, *weights.BYTES), ("hidden", "rank"))
        hidden, rank = w_dq.shape
        _check_up(w_uq_qr, w_uk, gamma_cq, gamma_ckv, rank)
        checks.check_not_empty(w_dq=w_dq, w_uk=w_uk)
        dq_scale = weights.packed_scale("w_dq", w_dq, dequant_scale_w_dq)
        check_tensor("w_dkv_kr", w_dkv_kr, (w_dq.dtype,), (hidden, LATENT + ROPE))
        dkv_scale = weights.packed_scale("w_dkv_kr", w_dkv_kr, dequant_scale_w_dkv_kr)
        up_scale = weights.packed_scale("w_uq_qr", w_uq_qr, dequant_scale_w_uq_qr)
        checks.common_device(
            w_dq=w_dq,
            w_uq_qr=w_uq_qr,
            w_uk=w_uk,
            w_dkv_kr=w_dkv_kr,
            gamma_cq=gamma_cq,
            gamma_ckv=gamma_ckv,
        )
        return cls(
            absorb=packed(w_uk.mT),
            down=packed(torch.cat((w_dq.T, w_dkv_kr.T))),
            up=packed(w_uq_qr.T.unflatten(0, (len(w_uk), -1)), is_sliced=True),
            down_scale=_joined_scales(dq_scale, dkv_scale, rank),
            up_scale=up_scale,
            smooth=weights.packed_smooth("smooth_scales_cq", smooth_scales_cq, w_uq_qr, up_scale),
            gamma_cq=packed(gamma_cq, torch.float32),
            gamma_ckv=packed(gamma_ckv, torch.float32),
            has_ue8m0_scales=weights.holds_ue8m0(w_dq, dequant_scale_w_dq)
            and weights.holds_ue8m0(w_dkv_kr, dequant_scale_w_dkv_kr),
            eps_cq=float(eps_cq),
            eps_ckv=float(eps_ckv),
        )

    @classmethod
    def wrap(
        cls,
        w_dq_dkv_kr: torch.Tensor,
        w_uq_qr: torch.Tensor,
        w_uk: torch.Tensor,
        gamma_cq: torch.Tensor,
        gamma_ckv: torch.Tensor,
        *,
        eps_cq: float = 1e-5,
        eps_ckv: float = 1e-5,
        dequant_scale_w_dq_dkv_kr: torch.Tensor | None = None,
        dequant_scale_w_uq_qr: torch.Tensor | None = None,
        smooth_scales_cq: torch.Tensor | None = None,
    ) -> Self:
        """As `pack`, but nothing is copied.

        A matrix's input channels must be innermost, as in `linear.weight.T`. Beside a 16-bit
        w_uq_qr, w_uk may also have its 512 channels innermost, as a slice of kv_b_proj has them.
        w_dq_dkv_kr [hidden, rank + 576] is w_dq and w_dkv_kr side by side, as engines hold them.
        """
        check_tensor("w_uk", w_uk, FLOATS, ("heads", "nope", LATENT))
        dtypes = (w_uk.dtype, *weights.BYTES)
        check_tensor("w_dq_dkv_kr", w_dq_dkv_kr, dtypes, ("hidden", "rank + 576"))
        rank = w_dq_dkv_kr.shape[1] - LATENT - ROPE
        if rank < 1:
            raise ValueError(
                f"w_dq_dkv_kr has shape {list(w_dq_dkv_kr.shape)}; it must be [hidden, rank + 576]"
            )
        _check_up(w_uq_qr, w_uk, gamma_cq, gamma_ckv, rank)
        checks.check_not_empty(w_dq_dkv_kr=w_dq_dkv_kr, w_uk=w_uk)
        checks.common_device(
            w_dq_dkv_kr=w_dq_dkv_kr,
            w_uq_qr=w_uq_qr,
            w_uk=w_uk,
            gamma_cq=gamma_cq,
            gamma_ckv=gamma_ckv,
        )
        down_scale = weights.wrapped_scale("w_dq_dkv_kr", w_dq_dkv_kr, dequant_scale_w_dq_dkv_kr)
        up_scale = weights.wrapped_scale("w_uq_qr", w_uq_qr, dequant_scale_w_uq_qr)
        if down_scale is not None and down_scale.ndim == 2 and rank % BLOCK:
            raise ValueError(
                f"w_dq_dkv_kr has block scales and a rank of {rank}; "
                f"it must be a multiple of {BLOCK}"
            )
        lies_as_loaded = w_uk.stride(2) == 1 and w_uq_qr.dtype is w_uk.dtype
        return cls(
            absorb=wrapped("w_uk.mT", w_uk.mT).mT if lies_as_loaded else wrapped("w_uk", w_uk),
            down=wrapped("w_dq_dkv_kr", w_dq_dkv_kr),
            up=wrapped("w_uq_qr", w_uq_qr).unflatten(0, (len(w_uk), -1)),
            down_scale=down_scale,
            up_scale=up_scale,
            smooth=weights.wrapped_smooth("smooth_scales_cq", smooth_scales_cq, w_uq_qr, up_scale),
            gamma_cq=wrapped("gamma_cq", gamma_cq),
            gamma_ckv=wrapped("gamma_ckv", gamma_ckv),
            scale_rows=BLOCK,
            has_ue8m0_scales=weights.is_ue8m0(down_scale),
            eps_cq=float(eps_cq),
            eps_ckv=float(eps_ckv),
        )


def unpacked(w: MlaPrologWeights) -> dict[str, Any]:
    """Returns the weights as `pack` and the reference take them, by keyword."""
    return {
        "w_dq": w.down[: w.rank].T,
        "w_uq_qr": w.up.flatten(0, 1).T,
        "w_uk": w.absorb.contiguous().mT,  # so that the reference adds in one order
        "w_dkv_kr": w.down[w.rank :].T,
        "gamma_cq": w.gamma_cq,
        "gamma_ckv": w.gamma_ckv,
        "eps_cq": w.eps_cq,
        "eps_ckv": w.eps_ckv,
        "dequant_scale_w_dq": unpacked_scale(w.down_scale, end=w.rank, rows=w.scale_rows),
        "dequant_scale_w_uq_qr": unpacked_scale(w.up_scale, rows=w.scale_rows),
        "dequant_scale_w_dkv_kr": unpacked_scale(w.down_scale, first=w.rank, rows=w.scale_rows),
        "smooth_scales_cq": w.smooth,
    }


def _check_up(
    w_uq_qr: torch.Tensor,
    w_uk: torch.Tensor,
    gamma_cq: torch.Tensor,
    gamma_ckv: torch.Tensor,
    rank: int,
) -> None:
    heads, nope, latent = w_uk.shape
    check_tensor("w_uq_qr", w_uq_qr, (w_uk.dtype, *weights.BYTES), (rank, heads * (nope + ROPE)))
    check_tensor("gamma_cq", gamma_cq, FLOATS, (rank,))
    check_tensor("gamma_ckv", gamma_ckv, FLOATS, (latent,))


def _joined_scales(
    dq_scale: torch.Tensor | None, dkv_scale: torch.Tensor | None, rank: int
) -> torch.Tensor | None:
    """Returns the scales of the one matrix that w_dq and w_dkv_kr become."""
    if dq_scale is None or dkv_scale is None:
        return None
    if dq_scale.ndim != dkv_scale.ndim:
        raise ValueError(
            "dequant_scale_w_dq and dequant_scale_w_dkv_kr are of different kinds; "
            "x is quantised once for both, so both must be per column or both per block"
        )
    if dq_scale.ndim == 2 and rank % SCALE_ROWS:
        raise ValueError(
            f"w_dq has block scales and a rank of {rank}; it must be a multiple of {SCALE_ROWS}"
        )
    return packed(torch.cat((dq_scale, dkv_scale)))
