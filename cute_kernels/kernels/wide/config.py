"""The wide kernel's compile-time shape, and the budgets that follow from it. Sizes are those of one CTA."""

import itertools
from dataclasses import dataclass

import torch
from cutlass import Int32

from cute_kernels.kernels.items import Items
from cute_kernels.kernels.loader import Way
from cute_kernels.reference.cache import LATENT, ROPE
from pipelines import mma, tmem
from pipelines.barriers import BarrierPool
from pipelines.memory import SharedLayout
from pipelines.roles import GROUP_THREADS

PAIR = 2
ROWS = 64  # of Q. Each has two TMEM lanes, 64 apart: one for each CTA's stage
CHANNELS = {"latent": LATENT // PAIR, "rope": ROPE // PAIR, "value": LATENT // PAIR}
OUTPUT_COLUMNS = LATENT // PAIR
TRADED_KEYS = 32  # of a thread, whose scores it gets half of from the other thread of its row
RAW_STAGES = 3
LAG = 2  # tiles from a QK to its PV, since a softmax takes longer than one tile's products
PREFETCHED_TILES = 2
SOFTMAX_GROUPS = 2
WARPS = 16
REGISTERS = (120, 192, 80)  # of a softmax thread, of a feeder's, which holds its share of the next Q, and of the rest
MASKS, MASK_BYTES = 8, 16  # more than the tiles that the feeder can be ahead of the softmax
EPILOGUE_TILES = 3  # what starting and finishing an item costs


@dataclass(frozen=True)
class Slabs:
    """A stage: some channels of one cache tensor for a tile's first `keys` rows, in slabs of swizzled rows."""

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
    """What a CTA loads of one cache tensor: its own half of the channels, the other CTA's if `crossed`, or all."""

    name: str
    tensor: str
    stored: torch.dtype
    operand: Slabs
    raw: Slabs | None = None  # if it must be converted
    crossed: bool = False

    @property
    def loaded(self) -> Slabs:
        return self.raw or self.operand

    def slabs(self, rank: Int32) -> list[tuple[int, Int32]]:
        """Where each starts in a loaded stage, and in a row of the cache."""
        size, width = self.loaded.row_bytes, self.loaded.width
        first = (rank ^ int(self.crossed)) * (PAIR * CHANNELS[self.tensor] * self.stored.itemsize - size)
        return [(byte * self.loaded.keys, first + byte) for byte in range(0, size, width)]


@dataclass(frozen=True)
class Term:
    """One product of QK: Q by some rows of a part's stage, into as many columns of the scores."""

    part: str
    rows: range
    column: int = 0


@dataclass(frozen=True)
class WideConfig:
    dtype: torch.dtype  # of Q, and of both products
    latent: torch.dtype  # as stored
    rope: torch.dtype
    way: Way
    separate_values: bool = False

    def __post_init__(self) -> None:
        assert self.columns["end"] <= tmem.COLUMNS and self.shared.fits(1)
        assert self.value_part.operand.stages > LAG and self.parts["latent"].operand.stages + 2 <= MASKS
        assert not self.is_8_bit or self.latent is self.rope is self.dtype, "the converter makes 16 bits"

    @staticmethod
    def box_rows(dtype: torch.dtype) -> int:
        """At most: the rows of the smallest stage. A sequence's last box is read whole."""
        return 32 * dtype.itemsize

    @property
    def is_8_bit(self) -> bool:
        return self.dtype.itemsize == 1

    @property
    def keys(self) -> int:
        """In a tile, which has the same bytes in 8 bits as in 16."""
        return mma.SWIZZLE // self.dtype.itemsize

    @property
    def prefetches(self) -> bool:
        """A gather's prefetch would cost TMA as much as the gather."""
        return self.way is Way.BOXES

    @property
    def parts(self) -> dict[str, Part]:
        """LAG + 1 tiles of values lie between their QK and their PV. The other stages keep loads in flight."""
        rope, latent = ("rope", self.rope), ("latent", self.latent)
        if self.is_8_bit:
            far = Part("far", *latent, Slabs(self.keys // 2 - TRADED_KEYS, CHANNELS["latent"], 3), crossed=True)
            parts = [self._half(*latent, 5), far, Part("rope", *rope, Slabs(self.keys // 2, ROPE, 3))]
        elif self.separate_values:
            parts = [self._half(*rope, 2), self._half(*latent, 2), self._half("value", self.dtype, 4)]
        else:
            parts = [self._half(*rope, 5, if_converted=2), self._half(*latent, 5, if_converted=4)]
        return {part.name: part for part in parts}

    def _half(self, name: str, stored: torch.dtype, stages: int, if_converted: int = 0) -> Part:
        raw = None if stored is self.dtype else Slabs(self.keys, CHANNELS[name] * stored.itemsize, RAW_STAGES)
        operand = Slabs(self.keys, CHANNELS[name] * self.dtype.itemsize, if_converted if raw else stages)
        return Part(name, name, stored, operand, raw)

    @property
    def key_parts(self) -> list[Part]:
        return [part for part in self.parts.values() if part.name != "value"]

    @property
    def value_part(self) -> Part:
        return self.parts["value" if self.separate_values else "latent"]

    @property
    def blocks(self) -> list[list[Term]]:
        """The products of QK, in groups whose columns the softmax reads and frees together. See kernel.py."""
        if not self.is_8_bit:
            return [[Term("rope", range(64)), Term("latent", range(64))]]
        # MMAs that add into the same columns keep their order only if they have one shape (ISA §9.7.16.6.2).
        kept = [Term(part, range(32)) for part in ("rope", "far", "latent")]
        kept += [Term(part, range(32, 64), column=32) for part in ("rope", "latent")]
        return [[Term("latent", range(96, 128), column=64)], kept]

    @property
    def shared(self) -> SharedLayout:
        own = {"rope query": ROWS * ROPE, "traded weights": ROWS * self.keys}
        return SharedLayout(
            {
                **{name: part.operand.stages * part.operand.size for name, part in self.parts.items()},
                **{f"raw {name}": part.raw.stages * part.raw.size for name, part in self.parts.items() if part.raw},
                **(own if self.is_8_bit else {"weights": ROWS * mma.SWIZZLE}),
                "traded scores": GROUP_THREADS * TRADED_KEYS * 4,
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
        """Where each TMEM buffer starts. Those with a part's name hold the channels of Q that meet it."""
        own = {"latent": 64, "far": 64, "scores": 96, "weights": 32}
        sizes = {"output": OUTPUT_COLUMNS} | (own if self.is_8_bit else {"latent": 128, "scores": 64, "rope": 16})
        return dict(zip([*sizes, "end"], itertools.accumulate(sizes.values(), initial=0), strict=True))
