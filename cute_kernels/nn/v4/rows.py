"""What the parts of the layer do to rows, in stock PyTorch."""

from typing import NamedTuple

import torch

from cute_kernels.formats import ROPE


class Rotation(NamedTuple):
    """RoPE for each of some tokens. It turns channels 2i and 2i + 1 of a row's last 64."""

    cos: torch.Tensor  # [tokens, 32]
    sin: torch.Tensor

    def inverse(self) -> "Rotation":
        return Rotation(self.cos, -self.sin)

    def apply_(self, rows: torch.Tensor) -> torch.Tensor:
        """Turn rows [tokens, channels] or [tokens, heads, channels] in place."""
        cos = self.cos if rows.ndim == 2 else self.cos[:, None]
        sin = self.sin if rows.ndim == 2 else self.sin[:, None]
        even, odd = rows[..., -ROPE:].unflatten(-1, (-1, 2)).unbind(-1)
        turned = torch.stack((even * cos - odd * sin, odd * cos + even * sin), -1)
        rows[..., -ROPE:] = turned.flatten(-2)
        return rows


def normalised(rows: torch.Tensor, gamma: torch.Tensor, eps: float) -> torch.Tensor:
    """The RMS norm, in fp32."""
    return torch.nn.functional.rms_norm(rows.float(), gamma.shape, gamma, eps)


def put_rows(pool: torch.Tensor, slots: torch.Tensor, rows: torch.Tensor) -> None:
    """Write rows [n, width] to `slots` [n] of a pool [pages, page, width], or skip them if outside.

    To leave a row out, its count would have to be read on the host. So it repeats the write of the
    first valid row instead, or if there is none writes back what slot 0 holds.
    """
    pages, page_size, _ = pool.shape
    is_valid = (slots >= 0) & (slots < pages * page_size)
    has_valid, first = is_valid.max(0, keepdim=True)
    slots = slots.where(is_valid, slots[first].where(has_valid, 0))
    rows = rows.where(is_valid[:, None], rows[first].where(has_valid, pool[0, 0]))
    pool[slots // page_size, slots % page_size] = rows
