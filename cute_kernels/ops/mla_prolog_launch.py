"""Launches the kernels of a checked `mla_prolog` call."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch

from cute_kernels.ops import checks
from cute_kernels.ops.token_grid import as_token_grid
from cute_kernels.reference.cache import LATENT, ROPE
from cute_kernels.runtime.executor import Executor

if TYPE_CHECKING:
    from cute_kernels.ops.mla_prolog import Outputs, PrologCall

NOPE_SIZES = (64, 128, 192, 256)


def run(executor: Executor, call: "PrologCall") -> "Outputs":
    w, leading = call.w, call.x.shape[:-1]
    (heads, _, rank), nope = w.up.shape, w.absorb.shape[2]
    checks.check_kernel_dtype("w", w.dtype)
    checks.check_kernel_sizes(w.down, hidden=w.down.shape[1])
    checks.check_kernel_sizes(w.up, rank=rank)
    if nope not in NOPE_SIZES:
        raise ValueError(f"w has {nope} non-rotary channels a head; the kernels need 64, 128, 192 or 256")

    q_dtype = w.dtype if call.q_scale is None else torch.float8_e4m3fn
    q_nope, q_rope = (executor.empty((*leading, heads, width), q_dtype) for width in (LATENT, ROPE))
    cq = executor.empty((*leading, rank), w.dtype)
    if call.x.numel() > 0:
        from cute_kernels.ops.stream_plan import REHEARSED_TOKENS

        call, outputs = _on_token_grid(call), (q_nope.view(-1, heads, LATENT), q_rope.view(-1, heads, ROPE), cq)
        executor.rehearse(lambda dry: [_prepare(dry, call, outputs, (1, tokens)) for tokens in REHEARSED_TOKENS])
        for launch in _prepare(executor, call, outputs, call.x.shape[:2]):
            launch()
    return q_nope, q_rope, cq


def _on_token_grid(call: "PrologCall") -> "PrologCall":
    """Tables that `positions` indexes become one row of such a grid."""
    names = ["x", "slots", *(("cos", "sin") if call.positions is None else ("positions",))]
    names += ["x_scale"] * (call.x_scale is not None)
    views = as_token_grid(call.x.shape[:-1], **{name: getattr(call, name) for name in names})
    changes = {"cos": call.cos[None], "sin": call.sin[None], **dict(zip(names, views, strict=True))}
    return dataclasses.replace(call, **changes)  # type: ignore[arg-type]


def _prepare(
    executor: Executor, call: "PrologCall", outputs: "Outputs", planned: Sequence[int]
) -> list[Callable[[], None]]:
    """The kernels are chosen for a `planned` grid of tokens, which is the real one unless this is a rehearsal."""
    from cute_kernels.kernels.cache_writer import MlaCacheWriter
    from cute_kernels.kernels.optional import OptionalTensor
    from cute_kernels.kernels.stream.inputs import Activations
    from cute_kernels.kernels.stream.linear import Peaks
    from cute_kernels.kernels.stream.norm import Norm
    from cute_kernels.kernels.stream.prolog_down import Down
    from cute_kernels.kernels.stream.prolog_up import Up
    from cute_kernels.ops.stream_plan import activations_for, as_bytes, plan, scratch

    w, grid, (q_nope, q_rope, cq), tokens = call.w, call.x.shape[:2], outputs, len(outputs[0])
    (features, hidden), rank, nope = w.down.shape, w.up.shape[2], w.absorb.shape[2]
    down = plan(executor.target, planned, w.dtype, w.down[None], w.down_scale, takes_codes=call.x_scale is not None)
    up = plan(executor.target, planned, w.dtype, w.up, w.up_scale, chain_depth=nope)

    compressed = scratch(executor, (*grid, features), w.dtype)
    squares = executor.empty((tokens, down.partials), torch.float32)
    norm = Norm(squares, down.partials_of(rank), rank, w.eps_cq, w.gamma_cq, w.gain)
    # Smoothing follows the norm's rounding, so then no peak can be known ahead.
    peaks = executor.empty((*grid, down.partials), torch.float32) if up.needs_peaks and w.smooth is None else None
    # Neighbouring threads read neighbouring tokens in a pair, and otherwise neighbouring channels.
    turns = executor.empty((ROPE // 2, tokens, 4) if up.config.pair else (tokens, ROPE // 2, 4), torch.float32)
    turns = turns.transpose(0, 1) if up.config.pair else turns
    shared = {"compressed": compressed.flatten(0, 1), "turns": turns, "rank": rank}
    if call.x_scale is None:
        x, quantise_x = activations_for(executor, down, call.x, None, peaks=call.x)
    else:
        x, quantise_x = Activations(as_bytes(call.x)[:, :, None], call.x_scale), []
    query, quantise_query = activations_for(executor, up, compressed[:, :, :rank], w.smooth, peaks, norm)
    q_scale = call.q_scale[None] if isinstance(call.q_scale, torch.Tensor) else None

    launch_down = executor.prepare(
        Down("mla_prolog_down", down.config),
        schedule=down.schedule,
        weights=as_bytes(w.down)[None],
        scales=w.down_scale,
        x=x,
        column_scale=w.column_scale,
        cos=call.cos,
        sin=call.sin,
        positions=OptionalTensor.of(executor, call.positions, 2, call.slots.dtype),
        peaks=None if peaks is None else Peaks(peaks.flatten(0, 1), w.gamma_cq),
        squares=squares,
        last_position=call.cos.shape[1] - 1,
        rows=down.rows,
        hidden=hidden,
        **shared,
    )
    launch_up = executor.prepare(
        Up("mla_prolog_up", up.config),
        schedule=up.schedule,
        w_nope=as_bytes(w.up)[:, :nope],
        w_rope=as_bytes(w.up)[:, nope:],
        w_uk=w.absorb,
        scales=w.up_scale,
        query=query,
        gamma_ckv=w.gamma_ckv,
        slots=call.slots,
        cache=MlaCacheWriter.of(executor, call.cache),
        q_nope=as_bytes(q_nope),
        q_rope=as_bytes(q_rope),
        cq=cq.view(tokens, rank),
        q_scale=OptionalTensor.of(executor, q_scale, 1, torch.float32),
        q_scale_number=call.q_scale if isinstance(call.q_scale, float) else 1.0,
        in_place=int(call.in_place),
        norm=norm,
        eps_ckv=w.eps_ckv,
        **shared,
    )
    return [*quantise_x, launch_down, *quantise_query, launch_up]
