"""Reads and writes an MLA cache in PyTorch. A stored value times its scale is the real one."""

from dataclasses import dataclass

import torch

from cute_kernels.formats import FORMATS, LARGEST, NZ_BYTES, PLAIN_FORMAT
from cute_kernels.reference.blocks import decoded, encoded_latent

OptionalScale = torch.Tensor | float | None  # None is 1

MIN_POW2_SCALE = 1e-4  # as in vLLM


@dataclass(frozen=True, eq=False)
class CacheViews:
    latent: torch.Tensor  # [pages, page, channels]. With `block_scales`, uint8 means e2m1
    rope: torch.Tensor | None  # [pages, page, 64]
    scale: torch.Tensor | None = None  # [], [512], or [pages, page, 4], which `write` computes
    rope_scale: torch.Tensor | None = None  # [] or [64]
    layout: str = "PA_BSND"
    scale_rule: str = "pow2"
    format: str = PLAIN_FORMAT  # as it was named, or for tensors of the caller's own the nearest
    block_scales: torch.Tensor | None = None  # uint8 [pages, page, bytes], if the format has blocks

    @property
    def pages(self) -> int:
        return self.latent.shape[0]

    @property
    def page_size(self) -> int:
        return self.latent.shape[1]

    @property
    def token_scales(self) -> torch.Tensor | None:
        return self.scale if self.scale is not None and self.scale.ndim == 3 else None

    def read(
        self, slots: torch.Tensor, precision: torch.dtype = torch.float32
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the real latent and rotary values in `slots` [n], which must be in the pool.

        Where queries have no rotary part, the first is the whole row and the second is [n, 0].
        """
        rows = (slots // self.page_size, slots % self.page_size)
        format = FORMATS[self.format]
        stored = self.blocks(self.latent)[rows].flatten(1)
        if self.block_scales is not None and format.blocks is not None:
            latent = decoded(stored, self.block_scales[rows], format.blocks, precision)
        elif self.token_scales is not None:
            latent = stored.to(precision) * self._for_each_channel(self.token_scales[rows])
        else:
            latent = stored.to(precision) * _or_one(self.scale)
        if self.rope is None:
            return latent, latent[:, :0]
        rope = self.blocks(self.rope)[rows].flatten(1).to(precision) * _or_one(self.rope_scale)
        return (
            (torch.cat((latent, rope), 1), rope[:, :0]) if format.is_all_value else (latent, rope)
        )

    def write(
        self, slots: torch.Tensor, latent: torch.Tensor, rope: torch.Tensor | None = None
    ) -> None:
        """Store real values, as `read` returns them. A slot outside the pool is skipped."""
        slots = slots.long()
        kept = (slots >= 0) & (slots < self.pages * self.page_size)
        rows = (slots[kept] // self.page_size, slots[kept] % self.page_size)

        def store(part: torch.Tensor, values: torch.Tensor, scale: torch.Tensor | None) -> None:
            blocks = self.blocks(part)
            blocks[rows] = quantise(values, scale, part.dtype).unflatten(1, blocks.shape[2:])

        format = FORMATS[self.format]
        if format.is_all_value:
            latent, rope = latent.split([format.length_of("latent"), format.length_of("rope")], 1)
        latent = latent[kept].float()
        if self.block_scales is not None:
            self.latent[rows], self.block_scales[rows] = encoded_latent(latent, format)
        elif self.token_scales is not None:
            scales = self._scales_for(latent, groups=self.token_scales.shape[2])
            self.token_scales[rows] = scales
            store(self.latent, latent, self._for_each_channel(scales))
        else:
            store(self.latent, latent, self.scale)
        if self.rope is not None:
            assert rope is not None, "the cache has a rotary part"
            store(self.rope, rope[kept].float(), self.rope_scale)

    def _for_each_channel(self, scales: torch.Tensor) -> torch.Tensor:
        return scales.repeat_interleave(self.latent.shape[2] // scales.shape[1], 1)

    def _scales_for(self, latent: torch.Tensor, groups: int) -> torch.Tensor:
        amax = latent.unflatten(1, (groups, -1)).abs().amax(-1)
        scale = scale_for(amax, self.latent.dtype)
        if self.scale_rule == "pow2":
            return scale.clamp_min(MIN_POW2_SCALE).double().log2().ceil().exp2().float()
        return scale

    def blocks(self, part: torch.Tensor) -> torch.Tensor:
        """View a part as [pages, page, block, channel in block].

        `PA_NZ` keeps a page's rows together in each 32-byte block. Other layouts have one block.
        """
        if self.layout != "PA_NZ":
            return part.unsqueeze(2)
        width = NZ_BYTES // part.element_size()
        return part.view(self.pages, part.shape[2] // width, self.page_size, width).transpose(1, 2)


def _or_one(scale: torch.Tensor | None) -> torch.Tensor | float:
    return 1.0 if scale is None else scale


def scale_for(amax: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Returns the scale that makes the magnitude `amax` the type's largest code."""
    # The divisor is a tensor, since CUDA would multiply by a Python scalar's inverse.
    return amax / amax.new_full((), LARGEST[dtype])


def quantise(values: torch.Tensor, scale: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    """Returns values / scale, rounded to nearest even.

    An 8-bit type saturates, and a scale of zero gives zeros.
    """
    if scale is not None:
        values = torch.where(scale == 0, 0.0, values / scale)
    if dtype is torch.int8:
        values = values.round().clamp(-128, 127)
    elif dtype in LARGEST:
        values = values.clamp(-LARGEST[dtype], LARGEST[dtype])
    return values.to(dtype)
