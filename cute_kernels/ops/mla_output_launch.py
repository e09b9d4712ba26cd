"""Launches the kernels of a checked `mla_output` call."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from cute_kernels.ops import checks
from cute_kernels.ops.projection import as_token_grid, check_kernel_sizes, plan
from cute_kernels.runtime.executor import Executor

if TYPE_CHECKING:
    from cute_kernels.ops.mla_output import MlaOutputWeights


def run(executor: Executor, out: torch.Tensor, w: "MlaOutputWeights") -> torch.Tensor:
    if w.output_scale is not None:
        raise ValueError("dequant_scale_w_o was given, which only the reference takes; the kernels need a 16-bit w_o")
    (heads, value, _), hidden = w.values.shape, w.output.shape[0]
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
