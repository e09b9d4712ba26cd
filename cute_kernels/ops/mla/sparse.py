"""MLA attention of each query token over the cache slots that it names, in decode or prefill."""

from dataclasses import replace

import torch

from cute_kernels import reference
from cute_kernels.formats import E4M3
from cute_kernels.kernels.calls import AttentionCall, Slots
from cute_kernels.ops import backend, checks
from cute_kernels.ops.checks import INDICES, check_tensor
from cute_kernels.ops.mla import attention
from cute_kernels.ops.mla.attention import MlaOptions, QueryRows
from cute_kernels.ops.mla.cache import MlaCache
from cute_kernels.ops.registry import operator
from cute_kernels.ops.token_grid import as_token_grid


@operator(results=2, fake=attention.fake_results, writes=("out",))
def sparse_mla(
    q_nope: torch.Tensor,
    q_rope: torch.Tensor | None,
    cache: MlaCache,
    indices: torch.Tensor,
    *,
    softmax_scale: torch.Tensor | float,
    counts: torch.Tensor | None = None,
    q_scale: torch.Tensor | float | None = None,
    out_scale: torch.Tensor | float | None = None,
    sinks: torch.Tensor | None = None,
    kernel: str | None = None,
    batch_invariant: bool = False,
    extra_cache: MlaCache | None = None,
    extra_indices: torch.Tensor | None = None,
    extra_counts: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    return_lse: bool = False,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """Attend with q_nope [..., heads, 512] and q_rope [·, 64] to the slots in indices [..., topk].

    An index outside the pool is skipped wherever it stands, and a slot named twice counts twice.
    With counts [...], a token uses only that many of its first indices. The other arguments and the
    results are those of `mla_decode`.

    A token also sees the slots of extra_cache that extra_indices and extra_counts name, in the same
    softmax. The two caches may differ in format and page size, and q_rope must be None.
    """
    checks.check_instance("cache", cache, MlaCache)
    attention.check_queries(q_nope, q_rope, out, (...,), cache.widths)
    attention.check_cache(cache, q_nope.dtype)
    options = MlaOptions(
        softmax_scale=softmax_scale,
        q_scale=q_scale,
        out_scale=out_scale,
        sinks=sinks,
        kernel=kernel,
        batch_invariant=batch_invariant,
    ).checked(heads=q_nope.shape[-2])
    leading = q_nope.shape[:-2]
    check_tensor("indices", indices, INDICES, (*leading, "topk"))
    if counts is not None:
        check_tensor("counts", counts, INDICES, leading)
    if extra_cache is not None and extra_indices is not None:
        _check_both_caches(q_nope, cache, extra_cache)
        check_tensor("extra_indices", extra_indices, INDICES, (*leading, "topk"))
        if extra_counts is not None:
            check_tensor("extra_counts", extra_counts, INDICES, leading)
    elif any(each is not None for each in (extra_cache, extra_indices, extra_counts)):
        raise ValueError(
            "some of the second pool's arguments were given; "
            "it needs both extra_cache and extra_indices"
        )
    keys = {
        "indices": indices,
        "counts": counts,
        "extra_indices": extra_indices,
        "extra_counts": extra_counts,
    }
    device = checks.common_device(
        q_nope=q_nope,
        q_rope=q_rope,
        cache=cache.latent,
        extra_cache=None if extra_cache is None else extra_cache.latent,
        **keys,
        **options.scales_and_sinks,
        out=out,
    )

    executor = backend.executor_for(device)
    if executor is None:
        result, lse = reference.sparse_mla(
            q_nope,
            q_rope,
            cache,
            indices,
            counts=counts,
            extra_cache=extra_cache,
            extra_indices=extra_indices,
            extra_counts=extra_counts,
            **options.scales_and_sinks,
        )
        out = result if out is None else out.copy_(result)
        return (out, lse) if return_lse else out

    rows = QueryRows.allocate(executor, q_nope, q_rope, out)
    grid = as_token_grid(leading, **rows._asdict(), **keys)
    backend.launch(executor, *_calls(grid, cache, extra_cache, options))
    return (rows.out, rows.lse) if return_lse else rows.out


def _check_both_caches(q: torch.Tensor, cache: MlaCache, extra_cache: MlaCache) -> None:
    checks.check_instance("extra_cache", extra_cache, MlaCache)
    if q.dtype is E4M3.dtype:
        raise TypeError(
            f"q_nope has dtype {q.dtype}; "
            "with extra_cache it must be torch.float16 or torch.bfloat16"
        )
    for name, each in (("cache", cache), ("extra_cache", extra_cache)):
        # Rows with no separate rotary part have only one width.
        if each.widths[1]:
            raise ValueError(
                f"{name} has a separate rotary part; "
                "with two pools, each row must be both key and value, and q_rope None"
            )
        if any(part.group or part.by_channel for part in each.row.parts):
            raise ValueError(
                f"{name} has fp32 scales by token or by channel; "
                "with two pools, each must have block scales, one scalar scale or none"
            )
        if each.layout == "PA_NZ":
            raise ValueError(f"{name} has the layout 'PA_NZ'; with two pools, neither may")
    attention.check_cache(extra_cache, q.dtype, name="extra_cache")


def _calls(
    grid: dict[str, torch.Tensor],
    cache: MlaCache,
    extra_cache: MlaCache | None,
    options: MlaOptions,
) -> list[AttentionCall]:
    """Returns a call for each line of the token grid, in which each token is a request.

    The lines run along the longer side, so there is only one if the token dimensions merge.
    """
    outer, inner = grid["indices"].shape[:2]
    shorter_dim = 1 if inner < outer else 0
    calls = []
    for index in range(min(outer, inner)):
        line = {name: view.select(shorter_dim, index) for name, view in grid.items()}
        tokens = QueryRows(line["q_nope"], line.get("q_rope"), line["out"], line["lse"])
        requests = tokens.viewed(lambda tensor: tensor.unsqueeze(1))
        source = Slots(line["indices"], line.get("counts"))
        call = attention.attention_call(requests, cache, source, options)
        if extra_cache is not None:
            extra_source = Slots(line["extra_indices"], line.get("extra_counts"))
            extra = attention.attention_call(requests, extra_cache, extra_source, options)
            if not extra.is_empty:
                call = extra if call.is_empty else replace(call, extra=extra)
        calls.append(call)
    return calls
