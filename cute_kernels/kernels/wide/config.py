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
BLOCK_KEYS = 64  # in one QK product, so that it runs while the softmax reads the block before
BOX_ROWS = 64  # at most. A sequence's last box is read whole
RAW_STAGES = 3
SOFTMAX_GROUPS = 2
WARPS = 16
MASKS, MASK_BYTES = 8, 16  # more than the tiles that the feeder can be ahead of the softmax
EPILOGUE_TILES = 3  # what starting and finishing an item costs


@dataclass(frozen=True)
class Slabs:
    """A stage: this CTA's channels of one cache tensor for a tile's keys, in slabs of swizzled rows."""

    keys: int
    row_bytes: int
    stages: int

    @property
    def width(self) -> int:
        return min(self.row_bytes, mma.SWIZZLE)

    @property
    def slab_bytes(self) -> int:
        return self.keys * self.width

    @property
    def size(self) -> int:
        return self.keys * self.row_bytes


@dataclass(frozen=True)
class Part:
    """One tensor of the cache."""

    name: str
    stored: torch.dtype
    operand: Slabs
    raw: Slabs | None  # if it must be converted

    @property
    def loaded(self) -> Slabs:
        return self.raw or self.operand


@dataclass(frozen=True)
class WideConfig:
    dtype: torch.dtype  # of Q, and of both products
    latent: torch.dtype  # as stored
    rope: torch.dtype
    way: Way
    separate_values: bool = False

    def __post_init__(self) -> None:
        assert self.columns["scores"] + self.keys <= tmem.COLUMNS and self.shared.fits(1)
        assert self.parts["latent"].operand.stages + 2 <= MASKS
        assert self.dtype.itemsize == 2 or self.latent is self.rope is self.dtype, "the converter makes 16 bits"

    @property
    def keys(self) -> int:
        """In a tile, so that a row of P is one swizzled row, and tiles have the same bytes in 8 bits as in 16."""
        return mma.SWIZZLE // self.dtype.itemsize

    @property
    def blocks(self) -> int:
        return self.keys // BLOCK_KEYS

    @property
    def parts(self) -> dict[str, Part]:
        """Up to three tiles of values lie between their QK and their PV. The other stages keep loads in flight."""
        rope, latent = ("rope", self.rope), ("latent", self.latent)
        if self.separate_values:
            parts = [self._part(*rope, 2), self._part(*latent, 2), self._part("value", self.dtype, 4)]
        else:
            parts = [self._part(*rope, 5, if_converted=2), self._part(*latent, 5, if_converted=4)]
        return {part.name: part for part in parts}

    def _part(self, name: str, stored: torch.dtype, stages: int, if_converted: int = 0) -> Part:
        raw = None if stored is self.dtype else Slabs(self.keys, CHANNELS[name] * stored.itemsize, RAW_STAGES)
        operand = Slabs(self.keys, CHANNELS[name] * self.dtype.itemsize, if_converted if raw else stages)
        return Part(name, stored, operand, raw)

    @property
    def key_parts(self) -> list[Part]:
        return [self.parts["rope"], self.parts["latent"]]

    @property
    def value_part(self) -> Part:
        return self.parts["value" if self.separate_values else "latent"]

    @property
    def shared(self) -> SharedLayout:
        return SharedLayout(
            {
                **{name: part.operand.stages * part.operand.size for name, part in self.parts.items()},
                **{f"raw {name}": part.raw.stages * part.raw.size for name, part in self.parts.items() if part.raw},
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
        rope, latent = (part.operand.row_bytes // 4 for part in self.key_parts)
        query = OUTPUT_COLUMNS
        return {"output": 0, "latent": query, "rope": query + latent, "scores": -(-(query + latent + rope) // 32) * 32}

    @property
    def registers(self) -> tuple[int, int, int]:
        """For a softmax thread, a feeder's, which holds its share of the next Q, and the rest."""
        return (168, 104, 72) if self.dtype.itemsize == 1 else (120, 192, 80)
