"""The wide kernel's compile-time shape, and the budgets that follow from it. Sizes are those of one CTA."""

from dataclasses import dataclass

import torch

from cute_kernels.kernels.items import Items
from cute_kernels.kernels.loader import Way
from cute_kernels.reference.cache import LATENT, ROPE
from pipelines import mma, tmem
from pipelines.barriers import BarrierPool
from pipelines.memory import SharedLayout
from pipelines.roles import GROUP_THREADS

PAIR = 2
ROWS = 64  # of Q. Each has two TMEM lanes, 64 apart: one for each CTA's channels
CHANNELS = {"latent": LATENT // PAIR, "rope": ROPE // PAIR, "value": LATENT // PAIR}
OUTPUT_COLUMNS = LATENT // PAIR
BOX_ROWS = 64  # at most. A sequence's last box is read whole
SOFTMAX_GROUPS = 2
WARPS = 16
MASKS, MASK_BYTES = 8, 16  # more than the tiles that the feeder can be ahead of the softmax
EPILOGUE_TILES = 2  # what starting and finishing an item costs


@dataclass(frozen=True)
class Part:
    """This CTA's channels of one cache tensor, for a tile's keys: slabs of swizzled rows, one after another."""

    source: str
    dtype: torch.dtype
    keys: int
    offset: int  # in its stage

    @property
    def row_bytes(self) -> int:
        return CHANNELS[self.source] * self.dtype.itemsize

    @property
    def width(self) -> int:
        return min(self.row_bytes, mma.SWIZZLE)

    @property
    def slab_bytes(self) -> int:
        return self.keys * self.width

    @property
    def end(self) -> int:
        return self.offset + self.keys * self.row_bytes


@dataclass(frozen=True)
class WideConfig:
    dtype: torch.dtype  # of Q, and of both products
    latent: torch.dtype  # as stored
    rope: torch.dtype
    way: Way
    separate_values: bool = False

    def __post_init__(self) -> None:
        assert self.columns["scores"] + self.keys <= tmem.COLUMNS and self.shared.fits(1)
        assert max(self.stages.values()) < MASKS
        assert not (self.converts and (self.separate_values or self.dtype.itemsize == 1))

    @property
    def converts(self) -> bool:
        return self.latent is not self.dtype

    @property
    def keys(self) -> int:
        """In a tile, so that a row of P is one swizzled row, and tiles have the same bytes in 8 bits as in 16."""
        return mma.SWIZZLE // self.dtype.itemsize

    @property
    def parts(self) -> dict[str, tuple[Part, ...]]:
        """What a stage holds, for each ring of cache rows."""
        parts = {"keys": self._key_parts(self.dtype, self.dtype)}
        if self.converts:
            parts["raw"] = self._key_parts(self.latent, self.rope)
        if self.separate_values:
            parts["values"] = (Part("value", self.dtype, self.keys, 0),)
        return parts

    def _key_parts(self, latent: torch.dtype, rope: torch.dtype) -> tuple[Part, ...]:
        first = Part("latent", latent, self.keys, 0)
        return first, Part("rope", rope, self.keys, first.end)

    @property
    def loaded(self) -> list[str]:
        """The rings that the loader fills."""
        return ["raw"] if self.converts else list(self.parts)

    @property
    def stages(self) -> dict[str, int]:
        """Three tiles are between their QK and their PV. The rest keeps about 64 KB in flight."""
        if self.converts:
            return {"keys": 3, "raw": 4}
        return {"keys": 2, "values": 4} if self.separate_values else {"keys": 5}

    @property
    def shared(self) -> SharedLayout:
        return SharedLayout(
            {
                **{name: self.stages[name] * parts[-1].end for name, parts in self.parts.items()},
                "weights": ROWS * mma.SWIZZLE,
                "exchange": ROWS * self.keys * 4,
                "tops": SOFTMAX_GROUPS * GROUP_THREADS * 4,
                "sums": SOFTMAX_GROUPS * GROUP_THREADS * 4,
                "masks": MASKS * MASK_BYTES,
                "items": Items.BYTES,
                "barriers": BarrierPool.BYTES,
                "mailbox": 16,
            }
        )

    @property
    def columns(self) -> dict[str, int]:
        """Where each TMEM buffer starts."""
        latent, rope = (part.row_bytes // 4 for part in self.parts["keys"])
        query = OUTPUT_COLUMNS
        return {"output": 0, "latent": query, "rope": query + latent, "scores": -(-(query + latent + rope) // 32) * 32}

    @property
    def registers(self) -> tuple[int, int, int]:
        """For a softmax thread, a feeder's, which holds its share of the next Q, and the rest."""
        return (168, 104, 72) if self.dtype.itemsize == 1 else (120, 192, 80)
