"""Attention output in the latent space → hidden state."""

from dataclasses import dataclass
from typing import Any, Self

import torch

from cute_kernels import reference
from cute_kernels.formats import LATENT
from cute_kernels.kernels.calls import OutputCall, OutputWeights
from cute_kernels.ops import backend, checks, weights
from cute_kernels.ops.checks import FLOATS, check_tensor
from cute_kernels.ops.registry import operator
from cute_kernels.ops.saved import saved_as
from cute_kernels.ops.token_grid import as_token_grid
from cute_kernels.ops.weights import PackedWeights, packed, wrapped
from cute_kernels.reference.linear import BLOCK, SCALE_ROWS


@saved_as("cute_kernels.ops.mla_output")
@dataclass(frozen=True, eq=False)
class MlaOutputWeights(OutputWeights, PackedWeights):
    """The weights of `mla_output`. `pack` or `wrap` makes them."""

    @classmethod
    @torch.no_grad()
    def pack(
        cls,
        w_uv: torch.Tensor,
        w_o: torch.Tensor,
        *,
        dequant_scale_w_o: torch.Tensor | None = None,
        smooth_scales: torch.Tensor | None = None,
    ) -> Self:
        """Copy w_uv [heads, 512, value] and w_o [heads · value, hidden] once, at load time.

        Any strides will do. w_o may be int8 or e4m3, with fp32 scales: [out] or [1, out], or for
        e4m3 [in / 128, out / 128], rounded up.
        Block scales may also be ue8m0, as docs/mla.md describes.
        """
        _check_matrices(w_uv, w_o)
        scale = weights.packed_scale("w_o", w_o, dequant_scale_w_o)
        smooth = weights.packed_smooth("smooth_scales", smooth_scales, w_o, scale)
        return cls(
            values=packed(w_uv.mT),
            output=packed(w_o.T),
            output_scale=scale,
            smooth=smooth,
            scale_rows=SCALE_ROWS,
            has_ue8m0_scales=weights.holds_ue8m0(w_o, dequant_scale_w_o),
        )

    @classmethod
    def wrap(
        cls,
        w_uv: torch.Tensor,
        w_o: torch.Tensor,
        *,
        dequant_scale_w_o: torch.Tensor | None = None,
        smooth_scales: torch.Tensor | None = None,
    ) -> Self:
        """As `pack`, but nothing is copied.

        A matrix's input channels must be innermost, as in `linear.weight.T`.
        """
        _check_matrices(w_uv, w_o)
        scale = weights.wrapped_scale("w_o", w_o, dequant_scale_w_o)
        smooth = weights.wrapped_smooth("smooth_scales", smooth_scales, w_o, scale)
        return cls(
            values=wrapped("w_uv", w_uv),
            output=wrapped("w_o", w_o),
            output_scale=scale,
            smooth=smooth,
            scale_rows=BLOCK,
            has_ue8m0_scales=weights.is_ue8m0(scale),
        )


def _check_matrices(w_uv: torch.Tensor, w_o: torch.Tensor) -> None:
    check_tensor("w_uv", w_uv, FLOATS, ("heads", LATENT, "value"))
    heads, _, value = w_uv.shape
    check_tensor("w_o", w_o, (w_uv.dtype, *weights.BYTES), (heads * value, "hidden"))
    checks.check_not_empty(w_uv=w_uv, w_o=w_o)
    checks.common_device(w_uv=w_uv, w_o=w_o)


def _gate_by_head(gate: torch.Tensor, out: torch.Tensor, w: MlaOutputWeights) -> torch.Tensor:
    """Check a gate of either shape, and view it as [..., heads, value]."""
    heads, value, _ = w.values.shape
    checks.check_instance("gate", gate, torch.Tensor)
    is_flat = gate.ndim < out.ndim
    row = (heads * value,) if is_flat else (heads, value)
    check_tensor("gate", gate, (w.dtype,), (*out.shape[:-2], *row))
    checks.check_bulk("gate", gate)
    return gate.unflatten(-1, (heads, value)) if is_flat else gate


def _fake(out: torch.Tensor, w: MlaOutputWeights, **_: Any) -> tuple[torch.Tensor, ...]:
    return (out.new_empty((*out.shape[:-2], w.output.shape[0])),)


@operator(results=1, fake=_fake)
def mla_output(
    out: torch.Tensor, w: MlaOutputWeights, *, gate: torch.Tensor | None = None
) -> torch.Tensor:
    """Project the attention's output [..., heads, 512] to [..., hidden].

    The sigmoid of `gate`, [..., heads, value] or [..., heads · value], multiplies w_o's input.
    """
    checks.check_instance("w", w, MlaOutputWeights)
    heads, value, latent = w.values.shape
    check_tensor("out", out, (w.dtype,), (..., heads, latent))
    checks.check_bulk("out", out)
    if gate is not None:
        gate = _gate_by_head(gate, out, w)
    device = checks.common_device(out=out, w=w.values, gate=gate)

    executor = backend.executor_for(device)
    if executor is None:
        scale = weights.unpacked_scale(w.output_scale, rows=w.scale_rows)
        return reference.mla_output(
            out, w.values.mT, w.output.T, dequant_scale_w_o=scale, smooth_scales=w.smooth, gate=gate
        )

    checks.check_kernel_dtype("w", w.dtype)
    checks.check_kernel_sizes(w.output, value=value)
    leading = out.shape[:-2]
    result = executor.empty((*leading, len(w.output)), w.dtype)
    if out.numel() > 0:
        attended = as_token_grid(leading, out=out)["out"]
        gate = as_token_grid(leading, gate=gate).get("gate")
        backend.launch(executor, OutputCall(attended, w, result, gate))
    return result
