"""Hidden state → absorbed queries, and a new row in the cache."""

import math
from dataclasses import dataclass
from typing import Self

import torch

from cute_kernels import reference
from cute_kernels.ops import checks
from cute_kernels.ops.cache import MlaCache, check_kernel_cache
from cute_kernels.ops.checks import FLOATS, INDICES, check_tensor
from cute_kernels.ops.nvtx import nvtx_range
from cute_kernels.ops.projection import PackedWeights, as_token_grid, check_kernel_sizes, packed, plan
from cute_kernels.reference.cache import LATENT, ROPE
from cute_kernels.runtime.executor import Executor, executor_for

Outputs = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


@dataclass(frozen=True, eq=False)
class MlaPrologWeights(PackedWeights):
    down: torch.Tensor  # [rank + 576, hidden]: w_dq, then w_dkv_kr
    up: torch.Tensor  # [heads, nope + 64, rank]
    absorb: torch.Tensor  # [heads, 512, nope]
    column_scale: torch.Tensor  # [rank + 576]: gamma_cq / gain, then ones
    gamma_ckv: torch.Tensor
    gain: float  # a power of two at least max|gamma_cq|, so that scaling cannot overflow fp16 before the norm
    eps_cq: float
    eps_ckv: float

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
        """Prepare weights once, at load time. They are [in, out] with any strides, so `linear.weight.T` works.

        w_dq [hidden, rank]; w_uq_qr [rank, heads · (nope + 64)]; w_uk [heads, nope, 512]; w_dkv_kr [hidden, 576].
        """
        checks.reject_quantisation(
            dequant_scale_w_dq=dequant_scale_w_dq,
            dequant_scale_w_uq_qr=dequant_scale_w_uq_qr,
            dequant_scale_w_dkv_kr=dequant_scale_w_dkv_kr,
            smooth_scales_cq=smooth_scales_cq,
        )
        check_tensor("w_uk", w_uk, FLOATS, ("heads", "nope", LATENT))
        check_tensor("w_dq", w_dq, (w_uk.dtype,), ("hidden", "rank"))
        (heads, nope, _), (hidden, rank) = w_uk.shape, w_dq.shape
        check_tensor("w_uq_qr", w_uq_qr, (w_uk.dtype,), (rank, heads * (nope + ROPE)))
        check_tensor("w_dkv_kr", w_dkv_kr, (w_uk.dtype,), (hidden, LATENT + ROPE))
        check_tensor("gamma_cq", gamma_cq, FLOATS, (rank,))
        check_tensor("gamma_ckv", gamma_ckv, FLOATS, (LATENT,))
        checks.check_not_empty(w_dq=w_dq, w_uk=w_uk)
        checks.common_device(
            w_dq=w_dq, w_uq_qr=w_uq_qr, w_uk=w_uk, w_dkv_kr=w_dkv_kr, gamma_cq=gamma_cq, gamma_ckv=gamma_ckv
        )
        gain = 2.0 ** math.frexp(gamma_cq.abs().max().item())[1]
        return cls(
            down=packed(torch.cat((w_dq.T, w_dkv_kr.T))),
            up=packed(w_uq_qr.T).view(heads, nope + ROPE, rank),
            absorb=packed(w_uk.mT),
            column_scale=packed(torch.nn.functional.pad(gamma_cq.float() / gain, (0, LATENT + ROPE), value=1.0)),
            gamma_ckv=packed(gamma_ckv.float()),
            gain=gain,
            eps_cq=float(eps_cq),
            eps_ckv=float(eps_ckv),
        )


@nvtx_range
@torch.no_grad()
def mla_prolog(
    x: torch.Tensor,
    w: MlaPrologWeights,
    cos: torch.Tensor,
    sin: torch.Tensor,
    slots: torch.Tensor,
    cache: MlaCache,
    *,
    dequant_scale_x: torch.Tensor | None = None,
) -> Outputs:
    """Project x [..., hidden] to queries, and write each token's key to its slot of the cache.

    cos and sin broadcast to [..., 64]. slots is [...], and a token whose slot is outside the pool writes nothing.
    Returns q_nope [..., heads, 512], q_rope [..., heads, 64] and the normalised low-rank query cq [..., rank].
    """
    checks.reject_quantisation(dequant_scale_x=dequant_scale_x)
    checks.check_instance("w", w, MlaPrologWeights)
    checks.check_instance("cache", cache, MlaCache)
    check_tensor("x", x, (w.dtype,), (..., w.down.shape[1]))
    checks.check_bulk("x", x)
    leading = x.shape[:-1]
    cos, sin = _rotary_table("cos", cos, leading), _rotary_table("sin", sin, leading)
    check_tensor("slots", slots, INDICES, leading)
    if cache.format == "auto":
        check_tensor("cache.latent", cache.latent, (w.dtype,), (...,))
    for name, part in (("latent", cache.latent), ("rope", cache.rope), ("scale", cache.token_scales)):
        if part is not None:
            checks.check_writable(f"cache.{name}", part)
    device = checks.common_device(x=x, w=w.down, cos=cos, sin=sin, slots=slots, cache=cache.latent)

    executor = executor_for(device)
    if executor is None:
        return _run_reference(x, w, cos, sin, slots, cache)
    return _run_kernels(executor, x, w, cos, sin, slots, cache)


def _rotary_table(name: str, table: torch.Tensor, leading: torch.Size) -> torch.Tensor:
    check_tensor(name, table, FLOATS, (..., ROPE))
    try:
        return table.expand(*leading, ROPE)
    except RuntimeError:
        raise ValueError(f"{name} has shape {list(table.shape)}; it must broadcast to {[*leading, ROPE]}") from None


def _run_reference(
    x: torch.Tensor, w: MlaPrologWeights, cos: torch.Tensor, sin: torch.Tensor, slots: torch.Tensor, cache: MlaCache
) -> Outputs:
    rank = w.up.shape[2]
    weights = (w.down[:rank].T, w.up.flatten(0, 1).T, w.absorb.mT, w.down[rank:].T)
    q_nope, q_rope, cq, latent, rope = reference.mla_prolog(
        x, *weights, w.column_scale[:rank] * w.gain, w.gamma_ckv, cos, sin, eps_cq=w.eps_cq, eps_ckv=w.eps_ckv
    )
    cache.write(slots.flatten(), latent.reshape(-1, LATENT), rope.reshape(-1, ROPE))
    return q_nope.contiguous(), q_rope, cq


def _run_kernels(
    executor: Executor,
    x: torch.Tensor,
    w: MlaPrologWeights,
    cos: torch.Tensor,
    sin: torch.Tensor,
    slots: torch.Tensor,
    cache: MlaCache,
) -> Outputs:
    from cute_kernels.kernels.cache_writer import MlaCacheWriter
    from cute_kernels.kernels.stream.config import StreamConfig
    from cute_kernels.kernels.stream.prolog import DOWN_ROWS, MAX_RANK, NOPE, Down, Up

    (features, hidden), (heads, _, rank), leading = w.down.shape, w.up.shape, x.shape[:-1]
    checks.check_kernel_dtype("w", w.dtype)
    check_kernel_cache(cache, "mla_prolog", ("auto", "fp8_ds_mla"))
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
    writer = MlaCacheWriter(
        latent=cache.latent if cache.format == "auto" else cache.latent.view(torch.uint8),
        rope=cache.rope,
        scale=cache.token_scales,
        page_size=cache.page_size,
        slots=cache.pages * cache.page_size,
        pow2_scales=int(cache.scale_rule == "pow2"),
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
        cache=writer,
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
