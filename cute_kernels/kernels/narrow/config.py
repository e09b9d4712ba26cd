"""The narrow attention kernel's compile-time shape, and the budgets that follow from it."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from cute_kernels.kernels.items import Items
from cute_kernels.kernels.loader import Way
from pipelines import mma, tmem
from pipelines.memory import RESERVED_BYTES_PER_CTA, SHARED_BYTES_PER_SM, SharedLayout
from pipelines.reduce import GroupReducer

KEYS = 128  # in a tile: one for each TMEM lane and each softmax thread
BOX_ROWS = 32  # at most. A sequence's last box is read whole, and each box costs the loader an instruction
BOX_BYTES = 128  # of one key
CHUNK_CHANNELS = 128
CHUNK_COLUMNS = 64  # of TMEM, for 128 × 128 converted values
KEY_STAGES = 2
SCALE_ROW_BYTES = KEYS * 4
SCALES_AHEAD = 128 * 1024  # bytes of K and V that stream in while one batch of scales is on its way
BARRIER_BYTES = 1024

THREADS = 512
CONVERT_REGISTERS = 96


@dataclass(frozen=True)
class Chunk:
    """Up to 128 channels of a cache row, which are loaded and converted together."""

    source: str  # the cache tensor, by its argument name
    first: int  # channel, of that tensor and of the query
    channels: int  # 64 or 128
    stored: torch.dtype
    query: str | None  # the query tensor that meets it, if it is part of the key
    value: bool

    @property
    def boxes(self) -> int:
        """TMA fills the rest of a box with zeros when 64 bytes end the row."""
        return -(-self.channels * self.stored.itemsize // BOX_BYTES)

    @property
    def raw_bytes(self) -> int:
        return self.boxes * KEYS * BOX_BYTES


@dataclass(frozen=True)
class Scales:
    """A tensor of scales, with one for each key and group of channels. That may be a view with strides of 0."""

    source: str
    groups: int = 1
    at_once: int = 1  # groups that one aligned vector load brings

    @classmethod
    def of(cls, source: str, tensor: torch.Tensor | None) -> "Scales":
        if tensor is None:
            return cls(source)
        *strides, inner = tensor.stride()
        steps = [stride for size, stride in zip(tensor.shape, strides, strict=False) if size > 1]
        at_once = math.gcd(4, tensor.shape[-1], tensor.data_ptr() // tensor.itemsize, *steps)
        return cls(source, tensor.shape[-1], at_once if inner == 1 else 1)


@dataclass(frozen=True)
class Format:
    """What a key's row of the cache holds. The budgets and the roles' loops follow from this."""

    chunks: tuple[Chunk, ...]
    key_group: int  # channels that share a scale
    value_group: int
    scales: tuple[Scales, ...]  # the key's are first and the value's last. A 16-bit cache has none

    @classmethod
    def separate(cls, stored: torch.dtype, dims: tuple[int, int], scales: tuple[Scales, Scales]) -> "Format":
        """K and V in tensors of their own."""
        chunks = tuple(
            Chunk(source, first, min(dim - first, CHUNK_CHANNELS), stored, query, value=query is None)
            for source, query, dim in zip("kv", ("q", None), dims, strict=True)
            for first in range(0, dim, CHUNK_CHANNELS)
        )
        key_group, value_group = (dim // scale.groups for dim, scale in zip(dims, scales, strict=True))
        return cls(chunks, key_group, value_group, scales if stored.itemsize == 1 else ())

    @property
    def keys(self) -> list[Chunk]:
        return [chunk for chunk in self.chunks if chunk.query]

    @property
    def values(self) -> list[Chunk]:
        return [chunk for chunk in self.chunks if chunk.value]

    @property
    def key_channels(self) -> int:
        return sum(chunk.channels for chunk in self.keys)

    @property
    def value_channels(self) -> int:
        return sum(chunk.channels for chunk in self.values)

    @property
    def scale_count(self) -> int:
        return sum(scales.groups for scales in self.scales)

    @property
    def copies(self) -> int:
        """Groups in one chunk of the value. Their copies of P stand side by side, and make one wide product."""
        return max(self.values[0].channels // self.value_group, 1)

    @property
    def max_rows(self) -> int:
        """Fine groups leave neither TMEM nor registers for 32."""
        return 32 if self.copies == 1 and self.scale_count <= 8 else 16

    @property
    def runs(self) -> list[range]:
        """The key's channels, cut wherever a group or a chunk ends."""
        cuts = {cut for step in (CHUNK_CHANNELS, self.key_group) for cut in range(0, self.key_channels, step)}
        return list(itertools.starmap(range, itertools.pairwise([*sorted(cuts), self.key_channels])))


FP8_DS_MLA = Format(
    (
        *(Chunk("latent", 128 * i, 128, torch.float8_e4m3fn, "q_nope", value=True) for i in range(4)),
        Chunk("rope", 0, 64, torch.bfloat16, "q_rope", value=False),  # a fifth group, which has no scale
    ),
    key_group=128,
    value_group=128,
    scales=(Scales("latent", groups=4, at_once=4),),
)


@dataclass(frozen=True)
class NarrowConfig:
    dtype: torch.dtype  # of Q, and of both products
    rows: int  # query rows in a tile: 16 or 32
    format: Format
    way: Way

    def __post_init__(self) -> None:
        assert self.rows in (16, self.format.max_rows) and self.shared.fits(1)
        assert min(self.stages.values()) >= 1
        # A chunk that is both key and value stays until its tile's scores are done.
        assert self.stages["raw_values"] >= sum(chunk.value for chunk in self.format.keys)

    @property
    def registers(self) -> tuple[int, int]:
        """For the softmax's warpgroup, and for that of the loaders and issuers."""
        return (152, 168) if self.rows == 16 else (224, 96)

    @property
    def query_slabs(self) -> list[tuple[str, int]]:
        """The tensor and the first channel of each 64-deep tile of Q, in the order that the keys come."""
        parts = ((chunk.query, chunk.first, chunk.channels) for chunk in self.format.chunks if chunk.query)
        return [(name, first + offset) for name, first, channels in parts for offset in range(0, channels, mma.DEPTH)]

    @property
    def width(self) -> int:
        """The N of a PV product."""
        return self.format.copies * self.rows

    @property
    def scale_batch(self) -> int:
        """Tiles whose scales are in flight at once, in the registers of one warp."""
        by_registers = self.registers[1] // 2 // (4 * max(self.format.scale_count, 1))
        return max(min(-(-SCALES_AHEAD // sum(chunk.raw_bytes for chunk in self.format.chunks)), by_registers), 1)

    @property
    def stage_bytes(self) -> dict[str, int]:
        """The rings in shared memory, with the swizzled ones first."""
        raw = max(chunk.raw_bytes for chunk in self.format.chunks)
        return {
            "raw_keys": raw,
            "raw_values": raw,
            "query": len(self.query_slabs) * self.rows * mma.SWIZZLE,
            "weights": self.format.value_channels // self.format.value_group * KEYS * self.rows * 2,
            "scales": (1 + self.format.scale_count) * SCALE_ROW_BYTES,
        }

    @property
    def stages(self) -> dict[str, int]:
        """A large query or P has one stage: its tile is long enough to hide the wait. Raw bytes get what is left."""
        size, chunks = self.stage_bytes, self.format.chunks
        stages = {
            "query": 2 if size["query"] <= 20 * 1024 else 1,
            "weights": 2 if size["weights"] <= 8 * 1024 else 1,
            "scales": self.scale_batch + 1,
        }
        used = RESERVED_BYTES_PER_CTA + sum(_SMALL.values()) + sum(size[name] * n for name, n in stages.items())
        raw = (SHARED_BYTES_PER_SM - used) // size["raw_keys"]
        raw_keys = min(max(raw * sum(not chunk.value for chunk in chunks) // len(chunks), 2), raw - 2)
        values = min((tmem.COLUMNS - self.columns["values"]) // CHUNK_COLUMNS, 4)
        in_tmem = {"keys": KEY_STAGES, "scores": CHUNK_COLUMNS // self.rows, "values": values}
        return {"raw_keys": raw_keys, "raw_values": raw - raw_keys, **stages, **in_tmem}

    @property
    def shared(self) -> SharedLayout:
        return SharedLayout({name: size * self.stages[name] for name, size in self.stage_bytes.items()} | dict(_SMALL))

    @property
    def columns(self) -> dict[str, int]:
        """Where each TMEM buffer starts."""
        scores = KEY_STAGES * CHUNK_COLUMNS
        output = scores + CHUNK_COLUMNS
        values = output + -(-len(self.format.values) * self.width // CHUNK_COLUMNS) * CHUNK_COLUMNS
        return {"keys": 0, "scores": scores, "output": output, "values": values}


_SMALL: Mapping[str, int] = {
    "items": Items.BYTES,
    "reducer": GroupReducer.BYTES,
    "barriers": BARRIER_BYTES,
    "zeros": 16,
    "mailbox": 16,
}
