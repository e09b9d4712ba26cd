"""New keys and values → their slots in a paged cache, quantised."""

from dataclasses import replace
from typing import Any

import torch

from cute_kernels import reference
from cute_kernels.formats import E2M1
from cute_kernels.kernels.calls import AppendKvCall, NewRows
from cute_kernels.ops import backend, checks
from cute_kernels.ops.checks import FLOATS, INDICES, check_tensor
from cute_kernels.ops.gqa import nvfp4
from cute_kernels.ops.gqa.cache import split_scale, typed
from cute_kernels.ops.registry import operator
from cute_kernels.ops.token_grid import as_token_grid

BLOCK_SCALE_RULES = ("amax", "4over6")
_WRITTEN = ("k_cache", "v_cache", "k_scale_out", "v_scale_out", "k_block_scale", "v_block_scale")


@operator(writes=_WRITTEN)
def append_kv(
    k: torch.Tensor,
    v: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    slots: torch.Tensor,
    *,
    k_scale: torch.Tensor | float | None = None,
    v_scale: torch.Tensor | float | None = None,
    k_scale_out: torch.Tensor | None = None,
    v_scale_out: torch.Tensor | None = None,
    kv_dtype: torch.dtype | None = None,
    k_block_scale: torch.Tensor | None = None,
    v_block_scale: torch.Tensor | None = None,
    block_scale_rule: str = "amax",
) -> None:
    """Write k and v [..., kv_heads, ·] to the `slots` [...] of caches [pages, page, kv_heads, ·].

    An 8-bit cache stores each value divided by its scale. k_scale and v_scale are read, and are
    shaped as for `attention`. k_scale_out and v_scale_out, [pages, page, kv_heads, groups], are
    written: each group's largest magnitude over the type's. kv_dtype says what a uint8 cache holds.
    A slot outside the pool is skipped.

    With k_block_scale and v_block_scale, which are written, the cache is NVFP4 as for `attention`.
    A block's largest magnitude becomes the code 6. The `block_scale_rule` "4over6" makes it 4 where
    that leaves a smaller error.
    """
    check_tensor("k", k, FLOATS, (..., "kv_heads", "D"))
    check_tensor("v", v, (k.dtype,), (*k.shape[:-1], "Dv"))
    check_tensor("slots", slots, INDICES, k.shape[:-2])
    checks.check_choice("block_scale_rule", block_scale_rule, BLOCK_SCALE_RULES)
    if nvfp4.is_nvfp4(k_block_scale, v_block_scale):
        if k_scale_out is not None or v_scale_out is not None:
            raise ValueError(
                "k_scale_out or v_scale_out was given with block scales; "
                "those are the only ones that NVFP4 computes"
            )
        keys = _nvfp4_rows("k", k, k_cache, k_scale, k_block_scale, kv_dtype)
        values = _nvfp4_rows("v", v, v_cache, v_scale, v_block_scale, kv_dtype)
    elif block_scale_rule != "amax":
        raise ValueError(
            f"block_scale_rule is {block_scale_rule!r}; it needs k_block_scale and v_block_scale"
        )
    else:
        keys = checked_rows("k", k, k_cache, k_scale, k_scale_out, kv_dtype)
        values = checked_rows("v", v, v_cache, v_scale, v_scale_out, kv_dtype)
    check_together(keys, values, slots)

    executor = backend.executor_for(k.device)
    if executor is None:
        run_reference(keys, values, slots, block_scale_rule)
        return

    checks.check_kernel_dtype("k", k.dtype)
    grid = as_token_grid(slots.shape, k=k, v=v, slots=slots)
    keys = replace(keys, new=grid["k"])
    values = replace(values, new=grid["v"])
    backend.launch(executor, AppendKvCall(keys, values, grid["slots"], block_scale_rule))


def checked_rows(
    name: str,
    new: torch.Tensor,
    cache: torch.Tensor,
    scale: torch.Tensor | float | None,
    scale_out: torch.Tensor | None,
    kv_dtype: torch.dtype | None,
) -> NewRows:
    """Check the arguments for K or for V, whose `name` is "k" or "v"."""
    if 0 in new.shape[-2:]:
        raise ValueError(
            f"{name} has shape {list(new.shape)}; it must have at least one head and one channel"
        )
    cache = typed(f"{name}_cache", cache, kv_dtype, new.dtype)
    check_tensor(f"{name}_cache", cache, (cache.dtype,), ("pages", "page", *new.shape[-2:]))
    _check_memory(name, new, cache)

    if scale_out is None:
        scales, constant = split_scale(f"{name}_scale", scale, cache)
    elif scale is None:
        check_tensor(f"{name}_scale_out", scale_out, FLOATS, (*cache.shape[:3], "groups"))
        checks.check_writable(f"{name}_scale_out", scale_out)
        scales, constant = split_scale(f"{name}_scale_out", scale_out, cache)
    else:
        raise ValueError(
            f"{name}_scale and {name}_scale_out were both given; a scale is either read or computed"
        )
    return NewRows(
        name=name,
        new=new,
        cache=cache,
        scale=scales,
        constant_scale=constant,
        computes_scale=scale_out is not None,
    )


def _nvfp4_rows(
    name: str,
    new: torch.Tensor,
    cache: torch.Tensor,
    scale: torch.Tensor | float | None,
    block_scale: torch.Tensor | None,
    kv_dtype: torch.dtype | None,
) -> NewRows:
    cache = nvfp4.checked_codes(f"{name}_cache", cache, kv_dtype)
    check_tensor(f"{name}_cache", cache, (cache.dtype,), ("pages", "page", "kv_heads", "D / 2"))
    check_tensor(name, new, FLOATS, (..., cache.shape[2], E2M1.count_in(cache.shape[3])))
    _check_memory(name, new, cache)
    block_scale = nvfp4.checked_block_scales(name, block_scale, cache)
    checks.check_writable(f"{name}_block_scale", block_scale)
    scales, constant = nvfp4.split_global_scale(f"{name}_scale", scale, cache)
    return NewRows(
        name=name,
        new=new,
        cache=cache,
        scale=scales,
        constant_scale=constant,
        computes_scale=False,
        block_scales=block_scale,
    )


def _check_memory(name: str, new: torch.Tensor, cache: torch.Tensor) -> None:
    checks.check_bulk(name, new)
    checks.check_bulk(f"{name}_cache", cache)
    checks.check_writable(f"{name}_cache", cache)


def check_together(keys: NewRows, values: NewRows, slots: torch.Tensor) -> None:
    """Check that both caches have the same slots, and that all is on one device."""
    check_tensor("v_cache", values.cache, (values.cache.dtype,), (*keys.cache.shape[:3], "Dv"))
    checks.common_device(
        k=keys.new,
        v=values.new,
        k_cache=keys.cache,
        v_cache=values.cache,
        slots=slots,
        k_scale=keys.scale,
        v_scale=values.scale,
        k_block_scale=keys.block_scales,
        v_block_scale=values.block_scales,
    )


def run_reference(
    keys: NewRows, values: NewRows, slots: torch.Tensor, block_scale_rule: str = "amax"
) -> None:
    scales: dict[str, Any] = {"block_scale_rule": block_scale_rule}
    for rows in (keys, values):
        keyword = f"{rows.name}_scale_out" if rows.computes_scale else f"{rows.name}_scale"
        scales[keyword] = rows.constant_scale if rows.scale is None else rows.scale
        scales[f"{rows.name}_block_scale"] = rows.block_scales
    reference.append_kv(keys.new, values.new, keys.cache, values.cache, slots, **scales)
