"""Checks of an NVFP4 cache, for `attention` and `append_kv`, and the views of vLLM's pages."""

import operator
from typing import NamedTuple

import torch

from cute_kernels.formats import E2M1, E4M3, NVFP4, NVFP4_WIDTHS, SCALE_INTERLEAVE
from cute_kernels.ops import checks
from cute_kernels.ops.checks import check_tensor
from cute_kernels.ops.gqa.cache import split_scale, without_repeats

_PACKED = torch.float4_e2m1fn_x2
_WORD_BYTES = 4  # the kernels load scales in words


class Nvfp4Views(NamedTuple):
    """The arguments of `attention` and `append_kv` that are parts of one pool. All are uint8."""

    k: torch.Tensor
    v: torch.Tensor
    k_block_scale: torch.Tensor
    v_block_scale: torch.Tensor


def nvfp4_views(pool: torch.Tensor, *, interleaved_v_scales: bool) -> Nvfp4Views:
    """Cut vLLM's uint8 pool [pages, 2 · kv_heads, page, 9 · D / 16] into views.

    Only a whole page of it has a meaning: K's codes, K's scales, V's codes and V's scales. In each
    of those, heads and tokens have the order that the pool's strides give them. With
    `interleaved_v_scales`, as on SM100, the V scales of each four tokens alternate.
    """
    check_tensor("pool", pool, (torch.uint8,), ("pages", "2 · kv_heads", "page", "9 · D / 16"))
    checks.check_instance("interleaved_v_scales", interleaved_v_scales, bool)
    # This makes a tracer fix these sizes. Inductor loses a written view's offset if it is symbolic.
    both_heads, page_size, row_bytes = (operator.index(size) for size in pool.shape[1:])
    if both_heads % 2 or row_bytes not in [9 * width // 16 for width in NVFP4_WIDTHS]:
        raise ValueError(
            f"pool has shape {list(pool.shape)}; it must be [pages, 2 · kv_heads, page, "
            f"9 · D / 16], where D is one of {NVFP4_WIDTHS}"
        )
    heads = both_heads // 2
    scale_bytes = row_bytes // 9
    heads_first = pool[:1].is_contiguous()
    stored = pool if heads_first else pool.transpose(1, 2)
    if not stored[:1].is_contiguous():
        raise ValueError(f"pool has strides {list(pool.stride())}; each page must be dense")
    if interleaved_v_scales and (page_size % SCALE_INTERLEAVE or not heads_first):
        raise ValueError(
            f"pool has shape {list(pool.shape)} and strides {list(pool.stride())}; interleaved "
            f"scales need contiguous pages of a multiple of {SCALE_INTERLEAVE} tokens"
        )

    def by_token(part: torch.Tensor) -> torch.Tensor:
        if heads_first:
            return part.unflatten(1, (heads, page_size, -1)).transpose(1, 2)
        return part.unflatten(1, (page_size, heads, -1))

    sizes = [heads * page_size * size for size in (row_bytes - scale_bytes, scale_bytes)]
    k, k_scales, v, v_scales = stored.flatten(1).split(sizes * 2, dim=1)
    if interleaved_v_scales:
        v_scales = v_scales.unflatten(1, (heads, -1, scale_bytes, SCALE_INTERLEAVE))
        v_scales = v_scales.permute(0, 2, 4, 1, 3)
    else:
        v_scales = by_token(v_scales)
    return Nvfp4Views(by_token(k), by_token(v), by_token(k_scales), v_scales)


def is_nvfp4(k_block_scale: torch.Tensor | None, v_block_scale: torch.Tensor | None) -> bool:
    if (k_block_scale is None) != (v_block_scale is None):
        raise ValueError(
            "only one of k_block_scale and v_block_scale was given; an NVFP4 cache needs both"
        )
    return k_block_scale is not None


def checked_codes(name: str, codes: torch.Tensor, kv_dtype: torch.dtype | None) -> torch.Tensor:
    """Returns K or V as bytes."""
    if kv_dtype not in (None, _PACKED):
        raise TypeError(f"kv_dtype is {kv_dtype!r}; with block scales it must be {_PACKED} or None")
    check_tensor(name, codes, (torch.uint8, _PACKED), (..., "kv_heads", "D / 2"))
    if E2M1.count_in(codes.shape[-1]) not in NVFP4_WIDTHS:
        raise ValueError(
            f"{name} has shape {list(codes.shape)}; NVFP4 has two channels to a byte, "
            f"and a head's channels must be one of {NVFP4_WIDTHS}"
        )
    return codes.view(torch.uint8)


def checked_block_scales(
    side: str, scales: torch.Tensor | None, codes: torch.Tensor
) -> torch.Tensor:
    """Returns the block scales of `side`, which is "k" or "v", as bytes."""
    name = f"{side}_block_scale"
    assert scales is not None
    check_tensor(name, scales, (E4M3.dtype, torch.uint8), (...,))
    *rows, heads, size = codes.shape
    count = E2M1.count_in(size) // NVFP4.channels
    inner_strides = {-1: 1}
    if side == "v" and scales.ndim == 5 and codes.ndim == 4:
        pages, page_size = rows
        if page_size % SCALE_INTERLEAVE:
            raise ValueError(
                f"{name} has 5 dimensions, and a page has {page_size} tokens; "
                f"interleaved scales need a multiple of {SCALE_INTERLEAVE}"
            )
        rows = [pages, page_size // SCALE_INTERLEAVE, SCALE_INTERLEAVE]
        inner_strides = {1: SCALE_INTERLEAVE * count, 2: 1, -1: SCALE_INTERLEAVE}
    check_tensor(name, scales, (scales.dtype,), (*rows, heads, count))
    if scales.numel():
        _check_words(name, scales, inner_strides)
    return scales.view(torch.uint8)


def _check_words(name: str, scales: torch.Tensor, inner_strides: dict[int, int]) -> None:
    """Check that some dimensions have these strides, and that the others keep words aligned."""
    wanted = {dim % scales.ndim: stride for dim, stride in inner_strides.items()}
    for dim, (size, stride) in enumerate(zip(scales.shape, scales.stride(), strict=True)):
        fits = stride == wanted[dim] if dim in wanted else stride % _WORD_BYTES == 0
        if size > 1 and not fits:
            described = ", ".join(str(wanted.get(each, "4n")) for each in range(scales.ndim))
            raise ValueError(
                f"{name} has strides {list(scales.stride())}; they must be [{described}]"
            )
    if offset := scales.data_ptr() % _WORD_BYTES:
        raise ValueError(
            f"{name} starts {offset} bytes past a boundary; "
            f"it must be aligned to {_WORD_BYTES} bytes"
        )


def split_global_scale(
    name: str, scale: torch.Tensor | float | None, codes: torch.Tensor
) -> tuple[torch.Tensor | None, float]:
    """`split_scale` for the scale that multiplies the blocks' own."""
    scales, constant = split_scale(name, scale, codes)
    if scales is None:
        return None, constant
    distinct = without_repeats(scales)
    if distinct.numel() > distinct.shape[-2]:
        raise ValueError(
            f"{name} has shape {list(scales.shape)}; "
            "beside block scales it must be a scalar, or have one value for each head"
        )
    return distinct, constant
