"""An engine's MLA weights → the operators' weights, which share their memory."""

from dataclasses import dataclass

import torch

from cute_kernels.ops.mla.output import MlaOutputWeights
from cute_kernels.ops.mla.prolog_weights import MlaPrologWeights


@dataclass(frozen=True, eq=False)
class Linear:
    """A linear layer as engines hold it: `weight` is [out, in].

    An e4m3 weight in blocks has a `scale` of one of these forms:

        fp32, ue8m0, or its bytes as uint8    [out / 128, in / 128], as in a checkpoint
        int32                                 [out, in / 512], as DeepGEMM packs them

    Any 8-bit weight may instead have an fp32 scale [out].
    """

    weight: torch.Tensor
    scale: torch.Tensor | None = None

    @property
    def transposed_scale(self) -> torch.Tensor | None:
        """The scale of `weight.T`."""
        scale = self.scale
        if scale is None or scale.ndim == 1:
            return scale
        return (scale.view(torch.float8_e8m0fnu) if scale.dtype is torch.uint8 else scale).T


@dataclass(frozen=True, eq=False)
class Norm:
    weight: torch.Tensor
    eps: float


def wrap_mla(
    *,
    down: Linear,
    q_norm: Norm,
    kv_norm: Norm,
    q_up: Linear,
    w_uk: torch.Tensor,
    w_uv: torch.Tensor,
    out: Linear,
) -> tuple[MlaPrologWeights, MlaOutputWeights]:
    """Copies nothing, and raises ValueError or TypeError for what the kernels cannot read in place.

    `down` is q_a_proj and kv_a_proj_with_mqa, joined. w_uk is [heads, nope, 512] and w_uv is
    [heads, 512, value], in a layout that `wrap` takes.
    """
    prolog = MlaPrologWeights.wrap(
        down.weight.T,
        q_up.weight.T,
        w_uk,
        q_norm.weight,
        kv_norm.weight,
        eps_cq=q_norm.eps,
        eps_ckv=kv_norm.eps,
        dequant_scale_w_dq_dkv_kr=down.transposed_scale,
        dequant_scale_w_uq_qr=q_up.transposed_scale,
    )
    output = MlaOutputWeights.wrap(w_uv, out.weight.T, dequant_scale_w_o=out.transposed_scale)
    return prolog, output


def inputs_innermost(matrices: torch.Tensor) -> torch.Tensor:
    """Returns [..., in, out] with a stride of 1 along `in`. It copies only if it must."""
    return matrices if matrices.stride(-2) == 1 else matrices.mT.contiguous().mT
