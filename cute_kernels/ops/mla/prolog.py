"""Hidden state → absorbed queries, and a new row in the cache."""

import math
from dataclasses import replace
from typing import Any

import torch

from cute_kernels import reference
from cute_kernels.formats import E4M3
from cute_kernels.kernels.calls import PrologCall
from cute_kernels.ops import backend, checks, rotary
from cute_kernels.ops.checks import INDICES, check_tensor
from cute_kernels.ops.mla.cache import MlaCache
from cute_kernels.ops.mla.prolog_weights import MlaPrologWeights, unpacked
from cute_kernels.ops.registry import operator
from cute_kernels.ops.token_grid import as_token_grid
from cute_kernels.reference.linear import BLOCK

ROPE_ORDERS = ("halves", "pairs")
_KERNEL_NOPE_WIDTHS = (64, 128, 192, 256)


def empty_results(
    x: torch.Tensor, w: MlaPrologWeights, q_scale: object, **_: Any
) -> tuple[torch.Tensor, ...]:
    leading = x.shape[:-1]
    q_dtype = w.dtype if q_scale is None else E4M3.dtype
    q_nope = x.new_empty((*leading, w.heads, w.latent), dtype=q_dtype)
    q_rope = x.new_empty((*leading, w.heads, w.rope), dtype=q_dtype)
    cq = x.new_empty((*leading, w.rank), dtype=w.dtype)
    return q_nope, q_rope, cq


@operator(results=3, fake=empty_results, writes=("cache",))
def mla_prolog(
    x: torch.Tensor,
    w: MlaPrologWeights,
    cos: torch.Tensor,
    sin: torch.Tensor,
    slots: torch.Tensor,
    cache: MlaCache,
    *,
    dequant_scale_x: torch.Tensor | None = None,
    positions: torch.Tensor | None = None,
    rope_order: str = "halves",
    q_scale: torch.Tensor | float | None = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Project x [..., hidden] to queries, and write each token's key to its slot of the cache.

    cos and sin broadcast to [..., 64 or 32], or are tables whose rows `positions` [...] picks.
    rope_order is "halves" for Hugging Face's and "pairs" for vLLM's. slots is [...]; a token whose
    slot is outside the pool writes nothing. With dequant_scale_x, x is already 8-bit. With q_scale,
    the queries are divided by it and returned in e4m3.

    Returns q_nope [..., heads, 512], q_rope [..., heads, 64] and the normalised low-rank query cq
    [..., rank].
    """
    checks.check_instance("w", w, MlaPrologWeights)
    checks.check_instance("cache", cache, MlaCache)
    checks.check_choice("rope_order", rope_order, ROPE_ORDERS)
    _check_input(x, dequant_scale_x, w)
    leading = x.shape[:-1]
    latent_width, rope_width = cache.widths
    if cache.widths != (w.latent, w.rope):
        raise ValueError(
            f"cache has {latent_width} latent and {rope_width} rotary channels, and w makes "
            f"{w.latent} and {w.rope}; write such rows with append_mla"
        )
    table_rows = rotary.table_rows(cos, positions, leading)
    cos = rotary.checked_table("cos", cos, table_rows, rope_width)
    sin = rotary.checked_table("sin", sin, table_rows, rope_width)
    check_tensor("slots", slots, INDICES, leading)
    cache.check_writable(w.dtype)
    q_scale = checks.optional_scalar("q_scale", q_scale)
    device = checks.common_device(
        x=x,
        w=w.down,
        cos=cos,
        sin=sin,
        slots=slots,
        cache=cache.latent,
        dequant_scale_x=dequant_scale_x,
        positions=positions,
        q_scale=q_scale,
    )

    executor = backend.executor_for(device)
    if executor is None:
        q_nope, q_rope, cq, latent, rope = reference.mla_prolog(
            x,
            cos=cos.flatten(-2),
            sin=sin.flatten(-2),
            dequant_scale_x=dequant_scale_x,
            positions=positions,
            rope_order=rope_order,
            q_scale=q_scale,
            **unpacked(w),
        )
        cache.write(slots.flatten(), latent.reshape(-1, latent_width), rope.reshape(-1, rope_width))
        return q_nope.contiguous(), q_rope, cq

    _check_kernel_limits(w)
    q_dtype = w.dtype if q_scale is None else E4M3.dtype
    q_nope = executor.empty((*leading, w.heads, latent_width), q_dtype)
    q_rope = executor.empty((*leading, w.heads, rope_width), q_dtype)
    cq = executor.empty((*leading, w.rank), w.dtype)
    if x.numel() > 0:
        call = PrologCall(
            x=x,
            x_scale=dequant_scale_x,
            w=w,
            cos=cos,
            sin=sin,
            positions=positions,
            keeps_pairs=rope_order == "pairs",
            slots=slots,
            cache=cache,
            q_scale=q_scale,
            q_nope=q_nope.view(-1, w.heads, latent_width),
            q_rope=q_rope.view(-1, w.heads, rope_width),
            cq=cq.view(-1, w.rank),
        )
        backend.launch(executor, _on_token_grid(call))
    return q_nope, q_rope, cq


def _check_input(x: torch.Tensor, scale: torch.Tensor | None, w: MlaPrologWeights) -> None:
    if scale is not None and w.down_scale is None:
        raise ValueError(
            f"dequant_scale_x was given, but w_dq is {w.down.dtype}; an 8-bit x needs 8-bit weights"
        )
    dtype = w.dtype if scale is None else w.down.dtype
    check_tensor("x", x, (dtype,), (..., w.hidden))
    checks.check_bulk("x", x)
    if scale is not None and w.down_scale is not None:
        groups = math.ceil(w.hidden / BLOCK) if w.down_scale.ndim == 2 else 1
        check_tensor("dequant_scale_x", scale, (torch.float32,), (*x.shape[:-1], groups))


def _check_kernel_limits(w: MlaPrologWeights) -> None:
    checks.check_kernel_dtype("w", w.dtype)
    checks.check_kernel_sizes(w.down, hidden=w.hidden)
    checks.check_kernel_sizes(w.up, rank=w.rank)
    if w.nope not in _KERNEL_NOPE_WIDTHS:
        raise ValueError(
            f"w has {w.nope} non-rotary channels a head; the kernels need 64, 128, 192 or 256"
        )


def _on_token_grid(call: PrologCall) -> PrologCall:
    """Returns the call with the caller's leading dimensions viewed as [outer, inner]."""
    has_row_a_token = call.positions is None
    grid = as_token_grid(
        call.x.shape[:-1],
        x=call.x,
        slots=call.slots,
        cos=call.cos if has_row_a_token else None,
        sin=call.sin if has_row_a_token else None,
        positions=call.positions,
        x_scale=call.x_scale,
    )
    return replace(
        call,
        x=grid["x"],
        x_scale=grid.get("x_scale"),
        cos=grid["cos"] if has_row_a_token else call.cos[None],
        sin=grid["sin"] if has_row_a_token else call.sin[None],
        positions=grid.get("positions"),
        slots=grid["slots"],
    )
