"""Launches the kernels of a checked `mla_prolog` call."""

from typing import TYPE_CHECKING

import torch

from cute_kernels.ops import checks
from cute_kernels.ops.projection import as_token_grid, check_kernel_sizes, plan
from cute_kernels.reference.cache import LATENT, ROPE
from cute_kernels.runtime.executor import Executor

if TYPE_CHECKING:
    from cute_kernels.ops.mla_prolog import Outputs, PrologCall


def run(executor: Executor, call: "PrologCall") -> "Outputs":
    from cute_kernels.kernels.cache_writer import MlaCacheWriter
    from cute_kernels.kernels.stream.config import StreamConfig
    from cute_kernels.kernels.stream.prolog import DOWN_ROWS, MAX_RANK, NOPE, Down, Up

    x, w, slots, cache = call.x, call.w, call.slots, call.cache
    _refuse_other_modes(call)
    cos, sin = call.cos.flatten(-2), call.sin.flatten(-2)
    (features, hidden), (heads, _, rank), leading = w.down.shape, w.up.shape, x.shape[:-1]
    checks.check_kernel_dtype("w", w.dtype)
    check_kernel_sizes(hidden=hidden, rank=rank)
    if rank > MAX_RANK:
        raise ValueError(f"w has a query rank of {rank}; the kernels take at most {MAX_RANK}")
    if w.absorb.shape[2] != NOPE:
        raise ValueError(f"w has {w.absorb.shape[2]} non-rotary channels a head; the kernels need {NOPE}")

    q_nope, q_rope, cq = (
        executor.empty((*leading, *row), w.dtype) for row in ((heads, LATENT), (heads, ROPE), (rank,))
    )
    if x.numel() == 0:
        return q_nope, q_rope, cq
    x, cos, sin, slots = as_token_grid(leading, x=x, cos=cos, sin=sin, slots=slots)
    grid, tiles = x.shape[:2], -(-features // DOWN_ROWS)
    # TMA reads a column slice of this. Some drivers need 128 KiB behind such a view: see docs/operators.md.
    size = grid.numel() * features
    compressed = executor.empty((max(size, 128 * 1024 // w.dtype.itemsize),), w.dtype)[:size].view(*grid, features)
    squares = executor.empty((*grid, tiles), torch.float32)

    split, schedule = plan(grid, tiles, hidden, executor.target.sms)
    down = executor.prepare(
        Down("mla_prolog_down", StreamConfig(w.dtype, DOWN_ROWS, split)),
        schedule=schedule,
        weights=w.down[None],
        x=x[:, :, None],
        column_scale=w.column_scale,
        compressed=compressed,
        squares=squares,
        hidden=hidden,
        rank=rank,
    )
    up = executor.prepare(
        Up("mla_prolog_up", StreamConfig(w.dtype, NOPE, chained=True)),
        schedule=plan(grid, heads, rank, executor.target.sms, may_split=False)[1],
        w_nope=w.up[:, :NOPE],
        w_rope=w.up[:, NOPE:],
        w_uk=w.absorb,
        query=compressed[:, :, None, :rank],
        compressed=compressed,
        squares=squares,
        gamma_ckv=w.gamma_ckv,
        cos=cos,
        sin=sin,
        slots=slots,
        cache=MlaCacheWriter.of(executor, cache),
        q_nope=q_nope.view(*grid, heads, LATENT),
        q_rope=q_rope.view(*grid, heads, ROPE),
        cq=cq.view(*grid, rank),
        rank=rank,
        gain=w.gain,
        eps_cq=w.eps_cq,
        eps_ckv=w.eps_ckv,
    )
    down()
    up()
    return q_nope, q_rope, cq


def _refuse_other_modes(call: "PrologCall") -> None:
    modes = {
        "dequant_scale_w_dq": call.w.down_scale is not None,
        "dequant_scale_w_uq_qr": call.w.up_scale is not None,
        "positions": call.positions is not None,
        "rope_order='pairs'": call.in_place,
        "q_scale": call.q_scale is not None,
        "a table of 32 columns": 0 in (call.cos.stride(-2), call.sin.stride(-2)),
    }
    for name, is_given in modes.items():
        if is_given:
            raise ValueError(f"{name} was given, which only the reference takes; the kernels need the default")
