"""What the parts of the layer do to rows, in stock PyTorch."""

from typing import NamedTuple

import torch

from cute_kernels.formats import ROPE


class Rotation(NamedTuple):
    """RoPE for each of some tokens. It turns channels 2i and 2i + 1 of a row's last 64."""

    cos: torch.Tensor  # [tokens, 32, 1]
    sin: torch.Tensor  # [tokens, 32, 2]: what each channel takes of the other in its pair

    @classmethod
    def of(cls, angles: torch.Tensor, gain: float) -> "Rotation":
        sin = angles.sin() * gain
        return cls(angles.cos()[..., None] * gain, torch.stack((-sin, sin), -1))

    def inverse(self) -> "Rotation":
        return Rotation(self.cos, -self.sin)

    def apply_(self, rows: torch.Tensor) -> torch.Tensor:
        """Turn rows [tokens, channels] or [tokens, heads, channels] in place."""
        cos = self.cos if rows.ndim == 2 else self.cos[:, None]
        sin = self.sin if rows.ndim == 2 else self.sin[:, None]
        pairs = rows[..., -ROPE:].unflatten(-1, (-1, 2))
        pairs.copy_(torch.addcmul(pairs * cos, pairs.flip(-1), sin))
        return rows


def normalised(rows: torch.Tensor, gamma: torch.Tensor, eps: float) -> torch.Tensor:
    """The RMS norm, in fp32."""
    return torch.nn.functional.rms_norm(rows.float(), gamma.shape, gamma, eps)


class Scatter(NamedTuple):
    """Writes rows to their slots in a pool [pages, page, width], and skips those outside it.

    To leave rows out, their count would have to be read on the host. So each such row repeats the
    write of a valid one instead, or if there is none writes back what slot 0 holds.
    """

    sources: torch.Tensor  # the row that each write takes
    pages: torch.Tensor
    places: torch.Tensor  # in those pages
    has_valid: torch.Tensor  # [1]

    @classmethod
    def of(cls, slots: torch.Tensor, pages: int, page_size: int) -> "Scatter":
        is_valid = (slots >= 0) & (slots < pages * page_size)
        any_valid = is_valid.int().argmax(0, keepdim=True)
        has_valid = is_valid[any_valid]
        sources = torch.arange(len(slots), device=slots.device).where(is_valid, any_valid)
        slots = slots[sources].where(has_valid, 0)
        return cls(sources, slots // page_size, slots % page_size, has_valid)

    def put(self, rows: torch.Tensor, pool: torch.Tensor) -> None:
        pool[self.pages, self.places] = rows[self.sources].where(self.has_valid, pool[0, 0])
