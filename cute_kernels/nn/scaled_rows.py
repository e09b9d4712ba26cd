"""8-bit keys or values [batch, heads, tokens, D + 16] whose rows each end in an fp32 scale."""

import torch

from cute_kernels.formats import QUANTISED
from cute_kernels.nn.tracing import opaque
from cute_kernels.ops.checks import ALIGNMENT
from cute_kernels.ops.gqa.append import append_kv


def empty(like: torch.Tensor, tokens: int, stored: torch.dtype) -> torch.Tensor:
    return like.new_empty((*like.shape[:2], tokens, like.shape[3] + ALIGNMENT), dtype=stored)


def width(rows: torch.Tensor) -> int:
    """Returns the channels of a row, without its scale."""
    return rows.shape[-1] - (ALIGNMENT if rows.dtype in QUANTISED else 0)


def split(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Views of the values and of their scales. Rows of 16 bits have none."""
    if rows.dtype not in QUANTISED:
        return rows, None
    return rows[..., :-ALIGNMENT], rows[..., -ALIGNMENT:].view(torch.float32)[..., :1]


def write(
    k: torch.Tensor, v: torch.Tensor, k_rows: torch.Tensor, v_rows: torch.Tensor, first: int
) -> None:
    """Quantise k and v [batch, heads, tokens, ·] into the rows from `first` on."""
    k_cache, k_scale = split(k_rows.transpose(1, 2))
    v_cache, v_scale = split(v_rows.transpose(1, 2))
    # Each sequence is one page.
    pages = torch.arange(len(k), device=k.device)[:, None]
    slots = pages * k_rows.shape[2] + torch.arange(first, first + k.shape[2], device=k.device)
    append_kv(
        k.transpose(1, 2),
        v.transpose(1, 2),
        k_cache,
        v_cache,
        slots,
        k_scale_out=k_scale,
        v_scale_out=v_scale,
    )


def _empty_bytes(
    k: torch.Tensor, v: torch.Tensor, stored: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    return empty(k, k.shape[2], torch.uint8), empty(v, v.shape[2], torch.uint8)


@opaque(fake=_empty_bytes)
def quantised_bytes(
    k: torch.Tensor, v: torch.Tensor, stored: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns new rows for k and v, as uint8.

    Every operator of torch takes that type, and none changes its bits. A scale's bytes may be a
    NaN in `stored`, which a compiled copy need not keep.
    """
    k_rows, v_rows = _empty_bytes(k, v, stored)
    write(k, v, k_rows.view(stored), v_rows.view(stored), 0)
    return k_rows, v_rows
