"""Launches the kernels of a checked `mla_output` call."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from cute_kernels.ops import checks
from cute_kernels.ops.token_grid import as_token_grid
from cute_kernels.runtime.executor import Executor

if TYPE_CHECKING:
    from cute_kernels.ops.mla_output import MlaOutputWeights


def run(executor: Executor, out: torch.Tensor, w: "MlaOutputWeights") -> torch.Tensor:
    from cute_kernels.ops.stream_plan import REHEARSED_TOKENS

    checks.check_kernel_dtype("w", w.dtype)
    checks.check_kernel_sizes(w.output, value=w.values.shape[1])
    leading = out.shape[:-2]
    result = executor.empty((*leading, len(w.output)), w.dtype)
    if out.numel() > 0:
        (out,) = as_token_grid(leading, out=out)
        executor.rehearse(lambda dry: [_prepare(dry, out, w, result, (1, tokens)) for tokens in REHEARSED_TOKENS])
        for launch in _prepare(executor, out, w, result, out.shape[:2]):
            launch()
    return result


def _prepare(
    executor: Executor, out: torch.Tensor, w: "MlaOutputWeights", result: torch.Tensor, planned: Sequence[int]
) -> list[Callable[[], None]]:
    """The kernels are chosen for a `planned` grid of tokens, which is the real one unless this is a rehearsal."""
    from cute_kernels.kernels.stream.inputs import Activations
    from cute_kernels.kernels.stream.linear import Linear, Peaks
    from cute_kernels.ops.stream_plan import Plan, activations_for, as_bytes, plan

    def prepare(plan: Plan, weights: torch.Tensor, out: torch.Tensor, **parts: Any) -> Callable[[], None]:
        heads, features, depth = weights.shape
        return executor.prepare(
            Linear("linear", plan.config),
            schedule=plan.schedule,
            weights=as_bytes(weights),
            out=out.view(-1, heads, features),
            rows=plan.rows,
            features=features,
            depth=depth,
            **parts,
        )

    (heads, value, _), grid, w_o = w.values.shape, out.shape[:2], w.output[None]
    first = plan(executor.target, planned, w.dtype, w.values)
    second = plan(executor.target, planned, w.dtype, w_o, w.output_scale)
    values = executor.empty((*grid, heads * value), w.dtype)
    peaks = executor.empty((*grid, first.partials), torch.float32) if second.needs_peaks else None
    activations, quantise = activations_for(executor, second, values, w.smooth, peaks)
    peaks_out = None if peaks is None else Peaks(peaks.flatten(0, 1), w.smooth)
    return [
        prepare(first, w.values, values, scales=None, activations=Activations(out), peaks=peaks_out),
        *quantise,
        prepare(second, w_o, result, scales=w.output_scale, activations=activations, peaks=None),
    ]
