"""Attention output in the latent space → hidden state."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch

from cute_kernels import reference
from cute_kernels.ops import checks
from cute_kernels.ops.checks import FLOATS, check_tensor
from cute_kernels.ops.nvtx import nvtx_range
from cute_kernels.ops.projection import PackedWeights, as_token_grid, check_kernel_sizes, packed, plan
from cute_kernels.reference.cache import LATENT
from cute_kernels.runtime.executor import Executor, executor_for


@dataclass(frozen=True, eq=False)
class MlaOutputWeights(PackedWeights):
    values: torch.Tensor  # [heads, value, 512]
    output: torch.Tensor  # [hidden, heads · value]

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
        """Prepare w_uv [heads, 512, value] and w_o [heads · value, hidden] once, at load time. Any strides will do."""
        checks.reject_quantisation(dequant_scale_w_o=dequant_scale_w_o, smooth_scales=smooth_scales)
        check_tensor("w_uv", w_uv, FLOATS, ("heads", LATENT, "value"))
        check_tensor("w_o", w_o, (w_uv.dtype,), (w_uv.shape[0] * w_uv.shape[2], "hidden"))
        checks.check_not_empty(w_uv=w_uv, w_o=w_o)
        checks.common_device(w_uv=w_uv, w_o=w_o)
        return cls(packed(w_uv.mT), packed(w_o.T))


@nvtx_range
@torch.no_grad()
def mla_output(out: torch.Tensor, w: MlaOutputWeights) -> torch.Tensor:
    """Project the attention's output [..., heads, 512] to [..., hidden]."""
    checks.check_instance("w", w, MlaOutputWeights)
    (heads, value, _), hidden = w.values.shape, w.output.shape[0]
    check_tensor("out", out, (w.dtype,), (..., heads, LATENT))
    checks.check_bulk("out", out)
    executor = executor_for(checks.common_device(out=out, w=w.values))
    if executor is None:
        return reference.mla_output(out, w.values.mT, w.output.T)

    checks.check_kernel_dtype("w", w.dtype)
    check_kernel_sizes(value=value, hidden=hidden)
    leading = out.shape[:-2]
    result = executor.empty((*leading, hidden), w.dtype)
    if out.numel() == 0:
        return result
    (out,) = as_token_grid(leading, out=out)
    grid = out.shape[:2]
    values = executor.empty((*grid, heads, value), w.dtype)
    first = _linear(executor, out, w.values, values)
    second = _linear(executor, values.view(*grid, 1, -1), w.output[None], result.view(*grid, 1, hidden))
    first()
    second()
    return result


def _linear(executor: Executor, activations: torch.Tensor, weights: torch.Tensor, out: torch.Tensor) -> Callable:
    from cute_kernels.kernels.stream.config import StreamConfig
    from cute_kernels.kernels.stream.linear import TILE_ROWS, Linear

    heads, features, depth = weights.shape
    split, schedule = plan(out.shape[:2], heads * -(-features // TILE_ROWS), depth, executor.target.sms)
    return executor.prepare(
        Linear("linear", StreamConfig(weights.dtype, TILE_ROWS, split)),
        schedule=schedule,
        weights=weights,
        activations=activations,
        out=out,
        features=features,
        depth=depth,
    )
