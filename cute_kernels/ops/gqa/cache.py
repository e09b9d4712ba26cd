"""Checks of a KV cache and its scales, which `attention` and `append_kv` share."""

import numbers

import torch

from cute_kernels.formats import E2M1, QUANTISED
from cute_kernels.ops import checks
from cute_kernels.ops.checks import FLOATS, check_tensor


def typed(
    name: str, cache: torch.Tensor, kv_dtype: torch.dtype | None, plain: torch.dtype
) -> torch.Tensor:
    """View the cache as the type that it holds. `plain` is the type of an unquantised one."""
    if torch.float4_e2m1fn_x2 in (kv_dtype, getattr(cache, "dtype", None)):
        raise TypeError(
            f"{name} holds {torch.float4_e2m1fn_x2}; only attention and append_kv take NVFP4, "
            "and they need k_block_scale and v_block_scale"
        )
    dtypes = (*QUANTISED, plain)
    if kv_dtype is not None and kv_dtype not in dtypes:
        raise TypeError(f"kv_dtype is {kv_dtype!r}; it must be {checks.either(dtypes)}")
    checks.check_instance(name, cache, torch.Tensor)
    if cache.dtype is torch.uint8:
        if kv_dtype not in QUANTISED:
            raise TypeError(
                f"{name} has dtype torch.uint8; "
                f"kv_dtype must say if it is {checks.either(QUANTISED)}"
            )
        return cache.view(kv_dtype)
    check_tensor(name, cache, dtypes if kv_dtype is None else (kv_dtype, torch.uint8), (...,))
    return cache


def split_scale(
    name: str, scale: torch.Tensor | float | None, cache: torch.Tensor
) -> tuple[torch.Tensor | None, float]:
    """Returns a scale as a tensor of the cache's rank and 1, or as None and a number."""
    if scale is None:
        return None, 1.0
    if cache.dtype not in (*QUANTISED, E2M1.dtype):
        raise ValueError(
            f"{name} was given for a cache of {cache.dtype}; only an 8-bit cache has scales"
        )
    if isinstance(scale, numbers.Real):
        return None, checks.finite(name, scale)
    if not isinstance(scale, torch.Tensor):
        raise TypeError(
            f"{name} is a {type(scale).__name__}; it must be a number or a torch.Tensor"
        )
    check_tensor(name, scale, FLOATS, (...,))
    if scale.numel() == 1:
        return scale.view((1,) * cache.ndim), 1.0
    *rows, channels = cache.shape
    broadcasts = all(size in (1, full) for size, full in zip(scale.shape, rows, strict=False))
    groups = scale.shape[-1]
    if scale.ndim != cache.ndim or not broadcasts or groups == 0 or channels % groups:
        raise ValueError(
            f"{name} has shape {list(scale.shape)}; "
            f"it must be a scalar, or have {cache.ndim} dimensions and broadcast to "
            f"[{', '.join(map(str, rows))}, groups], where groups divides {channels}"
        )
    return scale, 1.0


def without_repeats(scale: torch.Tensor) -> torch.Tensor:
    """Undo `expand`: a scale that the caller has expanded is no finer for it."""
    for dim, stride in enumerate(scale.stride()):
        if stride == 0:
            scale = scale.narrow(dim, 0, min(scale.shape[dim], 1))
    return scale
