"""Reads and writes the indexer's cache of keys in PyTorch. formats.py describes its bytes."""

from dataclasses import dataclass

import torch

from cute_kernels.formats import E2M1, INDEX_FORMATS, INDEX_SCALE_BYTES, IndexFormat
from cute_kernels.reference.blocks import from_e2m1, power_of_two_scales, to_e2m1


@dataclass(frozen=True, eq=False)
class IndexViews:
    pool: torch.Tensor  # uint8 [pages, page, bytes], where only a whole page has a meaning
    format: str
    hadamard: bool = False  # whether queries and keys are turned by the Hadamard matrix

    @property
    def described(self) -> IndexFormat:
        return INDEX_FORMATS[self.format]

    @property
    def pages(self) -> int:
        return self.pool.shape[0]

    @property
    def page_size(self) -> int:
        return self.pool.shape[1]

    @property
    def codes(self) -> torch.Tensor:
        """uint8 [pages, page, bytes of a key]."""
        size = self.described.code_bytes
        return self.pool.flatten(1)[:, : self.page_size * size].unflatten(1, (-1, size))

    @property
    def scales(self) -> torch.Tensor:
        """uint8 [pages, page, 4]."""
        first = self.page_size * self.described.code_bytes
        return self.pool.flatten(1)[:, first:].unflatten(1, (-1, INDEX_SCALE_BYTES))

    def read(self, slots: torch.Tensor, precision: torch.dtype = torch.float32) -> torch.Tensor:
        """Returns the real keys [n, 128] in `slots` [n], which must be in the pool."""
        format = self.described
        rows = (slots // self.page_size, slots % self.page_size)
        scales = self.scales[rows].view(format.scale.dtype)[:, : format.groups]
        return decoded(self.codes[rows], scales, format, precision)

    def write(self, slots: torch.Tensor, keys: torch.Tensor) -> None:
        """Store real keys [n, 128]. A slot outside the pool is skipped."""
        format = self.described
        slots = slots.long()
        kept = (slots >= 0) & (slots < self.pages * self.page_size)
        rows = (slots[kept] // self.page_size, slots[kept] % self.page_size)
        codes, scales = encoded(keys[kept], format)
        self.codes[rows] = codes
        self.scales[rows] = as_stored(scales, format)


def encoded(values: torch.Tensor, format: IndexFormat) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the codes of [..., 128] as bytes, and fp32 scales [..., groups].

    A group with an infinity or a NaN gets a scale of NaN.
    """
    groups = values.float().unflatten(-1, (format.groups, format.group))
    scales = power_of_two_scales(groups.abs().amax(-1), format.element, format.least_amax)
    scaled = (groups / scales[..., None]).flatten(-2)
    if format.element is E2M1:
        return to_e2m1(scaled), scales
    return scaled.to(format.element.dtype).view(torch.uint8), scales


def as_stored(scales: torch.Tensor, format: IndexFormat) -> torch.Tensor:
    """Returns the four bytes that hold each key's scales [n, groups]."""
    stored = scales.new_empty((len(scales), INDEX_SCALE_BYTES), dtype=torch.uint8)
    stored.view(format.scale.dtype).copy_(scales)
    return stored


def decoded(
    codes: torch.Tensor, scales: torch.Tensor, format: IndexFormat, precision: torch.dtype
) -> torch.Tensor:
    """Returns the real values of what `encoded` gives."""
    values = from_e2m1(codes) if format.element is E2M1 else codes.view(format.element.dtype)
    groups = values.to(precision).unflatten(-1, (format.groups, format.group))
    return (groups * scales.to(precision)[..., None]).flatten(-2)
