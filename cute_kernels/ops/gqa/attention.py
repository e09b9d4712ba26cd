"""Attention with 16-bit or e4m3 queries on a 4-, 8- or 16-bit cache: dense, ragged or paged."""

import numbers
from typing import Any, NamedTuple

import torch

from cute_kernels import reference
from cute_kernels.formats import E2M1, E4M3, INTERLEAVED_PAGE_STEP, NVFP4, Part, Row
from cute_kernels.kernels.calls import ATTENTION_KERNELS, AttentionCall, Paged, Ragged, Scalar
from cute_kernels.ops import backend, checks
from cute_kernels.ops.checks import FLOATS, INDICES, check_tensor
from cute_kernels.ops.gqa import nvfp4
from cute_kernels.ops.gqa.cache import split_scale, typed, without_repeats
from cute_kernels.ops.registry import operator
from cute_kernels.reference.attention import channels_of
from cute_kernels.reference.masks import Reach, Window
from cute_kernels.reference.mla_attention import output_dtype


def _fake(
    q: torch.Tensor, v: torch.Tensor, v_block_scale: torch.Tensor | None, **_: Any
) -> tuple[torch.Tensor, ...]:
    out = q.new_empty((*q.shape[:-1], channels_of(v, v_block_scale)), dtype=output_dtype(q))
    lse = q.new_empty(q.shape[:-1], dtype=torch.float32)
    return out, lse


@operator(results=2, fake=_fake, writes=("out",))
def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    k_scale: torch.Tensor | float | None = None,
    v_scale: torch.Tensor | float | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window: Window = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    seq_lens: torch.Tensor | None = None,
    cu_seqlens_q: torch.Tensor | None = None,
    cu_seqlens_k: torch.Tensor | None = None,
    max_seqlen_q: int | None = None,
    kv_dtype: torch.dtype | None = None,
    kernel: str | None = None,
    chunk: int | None = None,
    batch_invariant: bool = False,
    q_scale: torch.Tensor | float | None = None,
    k_block_scale: torch.Tensor | None = None,
    v_block_scale: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    return_lse: bool = False,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """softmax(softmax_scale · q · (k · k_scale)ᵀ) · (v · v_scale).

    q is [batch, tokens, heads, D], or [tokens, heads, D] with cu_seqlens_q. k and v are
    [batch, keys, kv_heads, ·] with optional seq_lens, or [keys, kv_heads, ·] with cu_seqlens_k, or
    [pages, page, kv_heads, ·] with block_table and seq_lens. kv_dtype says what a uint8 cache
    holds. A scale is a scalar, or has k's rank and broadcasts against k's shape with D replaced by
    the number of channel groups.

    With k_block_scale and v_block_scale, e4m3 [..., D / 16], the cache is NVFP4: k and v hold two
    channels in a byte, and k_scale and v_scale are scalars or have one value for each head.

    e4m3 queries need an e4m3 or NVFP4 cache, and are multiplied by q_scale: a number, or an fp32
    tensor of one element. Their output is bf16, unless `out` is fp16.

    Masks are aligned bottom-right. `window=(left, right)` lets a query see so many keys before and
    after its own, with None for no limit; an int is a causal window that counts the query's own
    key. With `chunk`, a query sees only the keys of its own run of so many positions. max_seqlen_q
    is a hint for ragged queries, and `kernel` overrides the choice between "decode" and "prefill".
    With `batch_invariant`, a row's bits do not depend on the call's other rows.

    Returns the output, and with `return_lse` also the fp32 natural-log LSE. A row with no keys
    gives zeros and -inf, or its sink.
    """
    requests = _check_queries(q, cu_seqlens_q, sinks)
    is_nvfp4 = nvfp4.is_nvfp4(k_block_scale, v_block_scale)
    if is_nvfp4:
        k = nvfp4.checked_codes("k", k, kv_dtype)
        v = nvfp4.checked_codes("v", v, kv_dtype)
    else:
        k = typed("k", k, kv_dtype, output_dtype(q))
        v = typed("v", v, kv_dtype, output_dtype(q))
    q_scale = _checked_q_scale(q_scale, q, k, v)
    indices = _Indices(block_table, seq_lens, cu_seqlens_q, cu_seqlens_k)
    _check_keys(q, k, v, requests, indices)
    if is_nvfp4:
        k_block_scale = nvfp4.checked_block_scales("k", k_block_scale, k)
        v_block_scale = nvfp4.checked_block_scales("v", v_block_scale, v)
        _check_interleaved(v_block_scale, v, block_table)
    split = nvfp4.split_global_scale if is_nvfp4 else split_scale
    k_scales, k_factor = split("k_scale", k_scale, k)
    v_scales, v_factor = split("v_scale", v_scale, v)
    softmax_scale = _checked_softmax_scale(softmax_scale, q) * k_factor
    _check_mask(causal, window, chunk)
    _check_options(softcap, max_seqlen_q, kernel, batch_invariant)
    out_shape = (*q.shape[:-1], channels_of(v, v_block_scale))
    dtype = output_dtype(q)
    if out is not None:
        if q.dtype is E4M3.dtype and getattr(out, "dtype", None) is torch.float16:
            dtype = torch.float16
        checks.check_output("out", out, dtype, out_shape)
    scales = {"q_scale": q_scale, "k_scale": k_scales, "v_scale": v_scales}
    block_scales = {"k_block_scale": k_block_scale, "v_block_scale": v_block_scale}
    device = checks.common_device(
        q=q, k=k, v=v, **scales, **block_scales, sinks=sinks, out=out, **indices._asdict()
    )

    executor = backend.executor_for(device)
    if executor is None:
        result, lse = reference.attention(
            q.float() * (1.0 if q_scale is None else q_scale) if q.dtype is E4M3.dtype else q,
            k,
            v,
            k_scale=k_scales,
            v_scale=v_factor if v_scales is None else v_scales,
            softmax_scale=softmax_scale,
            causal=causal,
            window=window,
            chunk=chunk,
            softcap=softcap,
            sinks=sinks,
            k_block_scale=k_block_scale,
            v_block_scale=v_block_scale,
            **indices._asdict(),
        )
        out = result.to(dtype) if out is None else out.copy_(result)
        return (out, lse) if return_lse else out

    checks.check_kernel_dtype("q", dtype)
    if out is None:
        out = executor.empty(out_shape, dtype)
    lse = executor.empty(out_shape[:-1], torch.float32)
    # On dense keys, a scale for each request would pass for one a head in a batch of one, and be
    # applied another way. So for batch invariance, any scale of that rank is applied by token.
    guards_rank = batch_invariant and block_table is None and not is_nvfp4
    k_part, k_by_name = _describe("k", k, k_scales, by_token=guards_rank and _is_4d(k_scale))
    v_part, v_by_name = _describe("v", v, v_scales, by_token=guards_rank and _is_4d(v_scale))
    call = AttentionCall(
        is_mla=False,
        q={"k": _batched(q)},
        out=_batched(out),
        lse=lse if cu_seqlens_q is None else lse[None],
        cu_seqlens_q=cu_seqlens_q,
        max_seqlen_q=_planned_tokens(q, hint=max_seqlen_q),
        row=Row(keys=(k_part,), value=v_part),
        cache={"k": _batched(k), "v": _batched(v)},
        source=Paged(block_table, seq_lens) if cu_seqlens_k is None else Ragged(cu_seqlens_k),
        scales=k_by_name | v_by_name,
        block_scales={
            name: _batched(scales)
            for name, scales in (("k", k_block_scale), ("v", v_block_scale))
            if scales is not None
        },
        softmax_scale=softmax_scale,
        q_scale=q_scale,
        out_scale=v_factor if v_part.element.is_quantised else None,
        reach=Reach.of(causal, window, chunk),
        softcap=None if softcap is None else checks.finite("softcap", softcap),
        sinks=sinks,
        kernel=kernel,
        batch_invariant=batch_invariant,
    )
    backend.launch(executor, call)
    return (out, lse) if return_lse else out


class _Indices(NamedTuple):
    """The arguments that say where each request's queries and keys are."""

    block_table: torch.Tensor | None
    seq_lens: torch.Tensor | None
    cu_seqlens_q: torch.Tensor | None
    cu_seqlens_k: torch.Tensor | None


def _check_queries(
    q: torch.Tensor, cu_seqlens_q: torch.Tensor | None, sinks: torch.Tensor | None
) -> int:
    """Returns the number of requests."""
    check_tensor("q", q, (*FLOATS, E4M3.dtype), (...,))
    rank = 4 if cu_seqlens_q is None else 3
    if q.ndim != rank or 0 in q.shape[-2:]:
        raise ValueError(
            f"q has shape {list(q.shape)}; it must be [batch, tokens, heads, D], "
            "or [tokens, heads, D] with cu_seqlens_q, and neither heads nor D may be zero"
        )
    checks.check_bulk("q", q)
    if sinks is not None:
        check_tensor("sinks", sinks, FLOATS, (q.shape[-2],))
    return len(q) if cu_seqlens_q is None else checks.ragged_requests(cu_seqlens_q)


def _check_keys(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, requests: int, indices: _Indices
) -> None:
    """Check that the keys are dense, ragged or paged, and that they fit the queries."""
    block_table, seq_lens, _, cu_seqlens_k = indices
    rows: tuple[int | str, ...] = (requests, "keys")
    if cu_seqlens_k is not None:
        if block_table is not None or seq_lens is not None:
            other = "seq_lens" if block_table is None else "block_table"
            raise ValueError(
                f"cu_seqlens_k was given with {other}; "
                "it is for ragged keys, which take nothing else"
            )
        check_tensor("cu_seqlens_k", cu_seqlens_k, INDICES, (requests + 1,))
        rows = ("keys",)
    elif block_table is not None:
        if seq_lens is None:
            raise ValueError("block_table was given without seq_lens; paged keys need both")
        check_tensor("block_table", block_table, INDICES, (requests, "pages"))
        rows = ("pages", "page")
    elif k.ndim == 3:
        raise ValueError(
            f"k has shape {list(k.shape)}; "
            "ragged keys need cu_seqlens_k, and others have 4 dimensions"
        )
    if seq_lens is not None:
        check_tensor("seq_lens", seq_lens, INDICES, (requests,))
    if k.dtype is E2M1.dtype and E2M1.count_in(k.shape[-1]) != q.shape[-1]:
        raise ValueError(
            f"k has shape {list(k.shape)}; NVFP4 has two channels to a byte, "
            f"so its last size must be half of q's {q.shape[-1]}"
        )
    columns = k.shape[-1] if k.dtype is E2M1.dtype else q.shape[-1]
    check_tensor("k", k, (k.dtype,), (*rows, "kv_heads", columns))
    check_tensor("v", v, (k.dtype,), (*k.shape[:-1], "Dv"))
    if k.shape[-2] == 0 or q.shape[-2] % k.shape[-2]:
        raise ValueError(f"k has {k.shape[-2]} heads; that must divide q's {q.shape[-2]}")
    checks.check_bulk("k", k)
    checks.check_bulk("v", v)


def _check_interleaved(
    scales: torch.Tensor, v: torch.Tensor, block_table: torch.Tensor | None
) -> None:
    if scales.ndim == 5 and (block_table is None or v.shape[1] % INTERLEAVED_PAGE_STEP):
        raise ValueError(
            f"v_block_scale has shape {list(scales.shape)}; interleaved scales need a block_table, "
            f"and pages of a multiple of {INTERLEAVED_PAGE_STEP} tokens"
        )


def _checked_q_scale(
    scale: torch.Tensor | float | None, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
) -> Scalar | None:
    if q.dtype is not E4M3.dtype and scale is not None:
        raise ValueError(f"q_scale was given, but q is {q.dtype}; only e4m3 queries have a scale")
    if q.dtype is E4M3.dtype and k.dtype is not E2M1.dtype and not k.dtype is v.dtype is q.dtype:
        raise TypeError(
            f"q has dtype {q.dtype}, which needs k and v of the same; on this cache of {k.dtype} "
            f"and {v.dtype} it must be torch.float16 or torch.bfloat16"
        )
    return checks.optional_scalar("q_scale", scale)


def _checked_softmax_scale(scale: float | None, q: torch.Tensor) -> float:
    return q.shape[-1] ** -0.5 if scale is None else checks.finite("softmax_scale", scale)


def _check_mask(causal: bool, window: Window, chunk: int | None) -> None:
    checks.check_instance("causal", causal, bool)
    checks.check_optional_int("chunk", chunk, least=1)
    if isinstance(window, tuple) and len(window) == 2:
        checks.check_optional_int("window's left side", window[0], least=-1)
        checks.check_optional_int("window's right side", window[1], least=-1)
    elif window is not None:
        if not isinstance(window, numbers.Integral):
            raise TypeError(
                f"window is a {type(window).__name__}; "
                "it must be an int, a tuple (left, right) or None"
            )
        checks.check_optional_int("window", window, least=1)
        if not causal:
            raise ValueError(
                "window was given without causal=True; "
                "a window with two sides is a tuple (left, right)"
            )


def _check_options(
    softcap: float | None, max_seqlen_q: int | None, kernel: str | None, batch_invariant: bool
) -> None:
    checks.check_instance("batch_invariant", batch_invariant, bool)
    checks.check_optional_int("max_seqlen_q", max_seqlen_q, least=0)
    if softcap is not None and checks.finite("softcap", softcap) <= 0:
        raise ValueError(f"softcap is {softcap}; it must be positive, or None")
    if kernel is not None:
        checks.check_choice("kernel", kernel, ATTENTION_KERNELS)


def _planned_tokens(q: torch.Tensor, hint: int | None) -> int:
    """Returns the tokens of one request that the kernels plan for. A hint is for ragged queries."""
    tokens = q.shape[-3]
    if q.ndim == 4 or hint is None:
        return tokens
    return min(max(int(hint), 1), tokens)


def _is_4d(scale: object) -> bool:
    return isinstance(scale, torch.Tensor) and scale.ndim == 4


def _batched(tensor: torch.Tensor) -> torch.Tensor:
    """View a ragged tensor as a batch of one."""
    return tensor[None] if tensor.ndim == 3 else tensor


def _describe(
    name: str, cache: torch.Tensor, scale: torch.Tensor | None, by_token: bool
) -> tuple[Part, dict[str, torch.Tensor]]:
    """Returns K or V as a part of a row, and its entry of `AttentionCall.scales` if it has one."""
    if scale is None:
        return _part_of(name, cache), {}
    scale = without_repeats(scale)
    pages, page_size, _, groups = _batched(scale).shape
    by_token = by_token or groups > 1 or pages * page_size > 1
    expanded = scale.expand(*_batched(cache).shape[:3], groups)
    return _part_of(name, cache, groups if by_token else None), {name: expanded}


def _part_of(name: str, cache: torch.Tensor, groups: int | None = None) -> Part:
    if cache.dtype is E2M1.dtype:  # any other bytes have been viewed as their type
        return Part(name, E2M1.count_in(cache.shape[-1]), E2M1, blocks=NVFP4)
    return Part.of(name, cache, groups)
