"""Checks of the cos and sin that a prolog takes."""

import torch

from cute_kernels.ops import checks
from cute_kernels.ops.checks import FLOATS, INDICES, check_tensor


def table_rows(
    cos: torch.Tensor, positions: torch.Tensor | None, leading: torch.Size
) -> torch.Size:
    """Returns the leading sizes of cos and sin: a row for each token, or for each position."""
    if positions is None:
        return leading
    check_tensor("positions", positions, INDICES, leading)
    check_tensor("cos", cos, FLOATS, ("positions", "channels"))
    checks.check_not_empty(cos=cos)
    return cos.shape[:1]


def checked_table(name: str, table: torch.Tensor, rows: torch.Size, width: int) -> torch.Tensor:
    """View cos or sin as [*rows, 2, pairs]. With one column a pair, both halves are the same."""
    pairs = width // 2
    check_tensor(name, table, FLOATS, (..., "channels"))
    if table.shape[-1] not in (pairs, width):
        raise ValueError(
            f"{name} has shape {list(table.shape)}; it must have {width} columns, or {pairs}: "
            "one a pair"
        )
    try:
        return table.unflatten(-1, (-1, pairs)).expand(*rows, 2, pairs)
    except RuntimeError:
        wanted = [*rows, table.shape[-1]]
        raise ValueError(
            f"{name} has shape {list(table.shape)}; it must broadcast to {wanted}"
        ) from None
