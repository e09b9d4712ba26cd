"""What the drop-ins share."""

import math
from typing import Any

import torch

from cute_kernels.formats import E4M3, FP32, LATENT, ROPE, SCALE_GROUP, UNNAMED_FORMATS
from cute_kernels.ops.checks import FLOATS, check_bulk, check_tensor
from cute_kernels.ops.mla.cache import MlaCache

OutAndLse = tuple[torch.Tensor, torch.Tensor]
Widths = tuple[int, int]  # a query's latent channels and its rotary ones

LOG2_E = math.log2(math.e)
WITH_ROPE = (LATENT, ROPE)
WITHOUT_ROPE = (LATENT, 0)  # or with it among the 512, as in DeepSeek-V4
FP32_SCALED_ROW = LATENT + FP32.bytes_for(LATENT // SCALE_GROUP)  # bytes, with no RoPE
_BYTES = (E4M3.dtype, torch.uint8, torch.int8)  # FlashMLA also takes its bytes as int8


def require(**options: tuple[Any, ...]) -> None:
    """Refuse what we lack. Each option is its value, and then the values that can be honoured."""
    for name, option in options.items():
        if option[0] is option[1]:  # the usual case, on every warm call
            continue
        value, *allowed = option
        is_tensor = isinstance(value, torch.Tensor)
        if is_tensor or value not in allowed:
            shown = "a tensor" if is_tensor else repr(value)
            raise ValueError(
                f"{name} is {shown}; cute_kernels supports only {' or '.join(map(repr, allowed))}"
            )


def split_query(
    name: str, q: torch.Tensor, widths: Widths, *leading: str
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Returns views of a joined query's latent channels, and of its rotary ones if it has any."""
    latent, rope = widths
    check_tensor(name, q, (*FLOATS, E4M3.dtype), (*leading, "heads", latent + rope))
    return (q[..., :latent], q[..., latent:]) if rope else (q, None)


def wrap_pool(
    name: str,
    pool: torch.Tensor,
    widths: Widths = WITH_ROPE,
    scale: torch.Tensor | None = None,
    is_split: bool = False,
) -> MlaCache:
    """View a pool as a cache. These libraries tell its format by the sizes of a query and a row.

    Only DeepSeek-V4.1's sizes each fit two formats. With `is_split`, a page's scales are after all
    its rows, and otherwise in them.
    """
    check_tensor(name, pool, (*FLOATS, *_BYTES), (..., "row"))
    possible = [
        variant
        for format in UNNAMED_FORMATS
        for variant in format.variants
        if variant.widths == widths and (variant.dtype is None) == (pool.dtype in FLOATS)
    ]
    fitting = [each for each in possible if each.width == pool.shape[-1]]
    if not fitting:
        sizes = " or ".join(dict.fromkeys(str(each.width) for each in possible))
        raise ValueError(
            f"{name} has rows of {pool.shape[-1]} {pool.dtype}; "
            f"for queries of {sum(widths)} channels they must be {sizes} long"
        )
    if len(fitting) > 1:
        fitting = [each for each in fitting if each.keeps_scales_apart == is_split]
    (format,) = fitting
    # A row with scales in it has several types, so its pool's own says nothing.
    return MlaCache.wrap(pool.view(torch.uint8) if format.has_scales else pool, format.name, scale)


def wrap_fp32_scales(name: str, pool: torch.Tensor) -> MlaCache:
    """View rows that start with 512 e4m3 values and their four fp32 scales, and have no RoPE."""
    check_tensor(name, pool, _BYTES, (..., "row"))
    size = FP32_SCALED_ROW
    if pool.ndim == 4:
        pool = pool.squeeze(2 if pool.shape[2] == 1 else 1)
    if pool.ndim != 3 or pool.shape[2] < size:
        raise ValueError(
            f"{name} has shape {list(pool.shape)}; it must be [pages, page, {size} or more]"
        )
    check_bulk(name, pool)
    rows = pool.view(torch.uint8)
    return MlaCache(rows[..., :LATENT], None, rows[..., LATENT:size].view(FP32.dtype))


def widened(q: torch.Tensor) -> torch.Tensor:
    """For the calls whose kernels take no e4m3 queries. bf16 holds them exactly."""
    return q.bfloat16() if getattr(q, "dtype", None) is E4M3.dtype else q
