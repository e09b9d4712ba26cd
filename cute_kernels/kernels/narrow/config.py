"""The narrow attention kernel's compile-time shape, and the budgets that follow from it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from cutlass import Float32

from pipelines import mma, tmem
from pipelines.barriers import BarrierPool
from pipelines.memory import RESERVED_BYTES_PER_CTA, SHARED_BYTES_PER_SM, SharedLayout
from pipelines.reduce import GroupReducer

KEYS = 128  # in a tile: one for each TMEM lane and each softmax thread
CHUNK_BYTES = 128  # of one key in one raw stage
RAW_STAGE_BYTES = KEYS * CHUNK_BYTES
KEY_STAGES = 3

THREADS = 512
SOFTMAX_REGISTERS, CONVERT_REGISTERS, ISSUE_REGISTERS = 256, 96, 64


@dataclass(frozen=True)
class Chunk:
    """128 bytes of a cache row. A cache format is a list of these, which the budgets and the roles' loops follow."""

    source: str  # the cache tensor, by its argument name
    first: int  # element of that tensor's row
    stored: torch.dtype  # e4m3 or bf16
    scale: int | None  # which of the row's scales applies
    query: tuple[str, int] | None  # the query tensor and the first channel that meet it, if it is part of the key
    value: bool  # whether it is the next 128 channels of the value

    def __post_init__(self) -> None:
        """What `dequant` can convert."""
        assert self.stored is torch.float8_e4m3fn or (self.stored is torch.bfloat16 and not self.value)

    @property
    def slabs(self) -> int:
        """How many 64-deep products it makes as a key."""
        return CHUNK_BYTES // self.stored.itemsize // mma.DEPTH if self.query else 0

    @property
    def value_slabs(self) -> int:
        return KEYS // mma.DEPTH if self.value else 0

    def scale_from(self, scales: Sequence[Float32]) -> Float32:
        return Float32(1) if self.scale is None else scales[self.scale]


FP8_DS_MLA = (
    Chunk("rope", 0, torch.bfloat16, None, ("q_rope", 0), value=False),
    *(Chunk("latent", 128 * i, torch.float8_e4m3fn, i, ("q_nope", 128 * i), value=True) for i in range(4)),
)


@dataclass(frozen=True)
class NarrowConfig:
    dtype: torch.dtype  # of Q, and of both products
    rows: int  # query rows in a tile: 16 or 32
    chunks: tuple[Chunk, ...]

    def __post_init__(self) -> None:
        assert self.rows in (16, 32) and self.scales in (1, 2, 4)  # a key's scales are one vector load
        assert self.value_stages >= 2 and self.raw_stages > len(self.chunks) and self.shared.fits(1)

    @property
    def keys(self) -> list[Chunk]:
        return [chunk for chunk in self.chunks if chunk.query]

    @property
    def values(self) -> list[Chunk]:
        return [chunk for chunk in self.chunks if chunk.value]

    @property
    def scales(self) -> int:
        return len({chunk.scale for chunk in self.chunks} - {None})

    @property
    def query_slabs(self) -> list[tuple[str, int]]:
        """The tensor and the first channel of each 64-deep tile of Q, in the order that the keys come."""
        queries = ((chunk.query, chunk.slabs) for chunk in self.chunks if chunk.query)
        return [(name, first + slab * mma.DEPTH) for (name, first), slabs in queries for slab in range(slabs)]

    @property
    def query_slab_bytes(self) -> int:
        return self.rows * mma.SWIZZLE

    @property
    def query_bytes(self) -> int:
        return len(self.query_slabs) * self.query_slab_bytes

    @property
    def weight_tile_bytes(self) -> int:
        return KEYS * self.rows * 2

    @property
    def raw_stages(self) -> int:
        """All the shared memory that is left, in whole stages."""
        used = RESERVED_BYTES_PER_CTA + sum(self._fixed_buffers.values())
        return (SHARED_BYTES_PER_SM - used) // RAW_STAGE_BYTES

    @property
    def shared(self) -> SharedLayout:
        return SharedLayout({"raw": self.raw_stages * RAW_STAGE_BYTES, **self._fixed_buffers})

    @property
    def _fixed_buffers(self) -> dict[str, int]:
        return {
            "query": self.query_bytes,
            "weights": len(self.values) * self.weight_tile_bytes,
            "reducer": GroupReducer.BYTES,
            "barriers": BarrierPool.BYTES,
            "mailbox": 16,
        }

    @property
    def columns(self) -> dict[str, int]:
        """Where each TMEM buffer starts. The value ring has the rest."""
        keys = 0
        output = keys + KEY_STAGES * mma.TMEM_COLUMNS
        scores = output + len(self.values) * self.rows
        values = -(-(scores + len(self.keys) * self.rows) // mma.TMEM_COLUMNS) * mma.TMEM_COLUMNS
        return {"keys": keys, "output": output, "scores": scores, "values": values}

    @property
    def value_stages(self) -> int:
        return (tmem.COLUMNS - self.columns["values"]) // mma.TMEM_COLUMNS
