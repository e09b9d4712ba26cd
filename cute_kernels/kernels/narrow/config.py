"""The narrow attention kernel's compile-time shape, and the budgets that follow from it."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from cute_kernels.kernels.items import Items
from cute_kernels.kernels.loader import Way
from cute_kernels.kernels.narrow.format import KEYS, Chunk, Format
from pipelines import mma, tmem
from pipelines.memory import RESERVED_BYTES_PER_CTA, SHARED_BYTES_PER_SM, SharedLayout
from pipelines.reduce import GroupReducer

BOX_ROWS = 32  # at most. A sequence's last box is read whole, and each box costs the loader an instruction
CHUNK_COLUMNS = 64  # of TMEM, for 128 × 128 converted values
KEY_STAGES = 2
SCALE_ROW_BYTES = KEYS * 4
# The most bytes of K and V that one batch of scales covers. Scales wait in HBM's queue behind all that the raw rings
# hold, so a small batch holds the softmax back.
SCALES_AHEAD = 256 * 1024
BARRIER_BYTES = 1024

THREADS = 512
_MANY_SCALES = 16  # of one key. With more, the softmax and the scale loader need some of the converters' registers


@dataclass(frozen=True)
class NarrowConfig:
    dtype: torch.dtype  # of Q, and of both products: fp16, bf16 or e4m3
    rows: int  # query rows in a tile: 16 or 32
    format: Format
    way: Way

    def __post_init__(self) -> None:
        assert self.rows in (16, self.format.max_rows) and self.shared.fits(1)
        assert min(self.stages.values()) >= 1
        # e4m3 has no room for V's scales in P, nor for K's in Q.
        assert self.dtype.itemsize == 2 or not (self.format.scales or self.format.by_channel)
        # A chunk that is both key and value stays until its tile's scores are done.
        assert self.stages["raw_values"] >= sum(chunk.value for chunk in self.format.keys)

    @property
    def registers(self) -> tuple[int, ...]:
        """For the softmax, the key and value converters, and the single warps."""
        if self.rows > 16:
            return 208, 96, 112, 96
        return (160, 88, 104, 160) if self.format.scale_count > _MANY_SCALES else (152, 96, 112, 152)

    @property
    def query_slabs(self) -> list[tuple[str, int]]:
        """The tensor and the first channel of each 128-byte tile of Q, in the order that the keys come."""
        parts = ((chunk.query, chunk.first, chunk.channels) for chunk in self.format.chunks if chunk.query)
        depth = mma.SWIZZLE // self.dtype.itemsize
        return [(name, first + offset) for name, first, channels in parts for offset in range(0, channels, depth)]

    @property
    def width(self) -> int:
        """The N of a PV product."""
        return self.format.copies * self.rows

    @property
    def scale_batch(self) -> int:
        """Tiles whose scales are in flight at once, in the registers of one warp. A power of two."""
        by_registers = (self.registers[-1] - 48) // (4 * (1 + self.format.scale_count))  # for a lane's four keys
        wanted = SCALES_AHEAD // sum(chunk.raw_bytes for chunk in self.format.chunks) if self.format.scales else 2
        return 1 << max(min(wanted, by_registers), 1).bit_length() - 1

    @property
    def stage_bytes(self) -> dict[str, int]:
        """The rings in shared memory, with the swizzled ones first."""
        copies = self.format.value_channels // self.format.value_group
        return {
            "raw_keys": max(chunk.raw_bytes for chunk in self._only_keys),
            "raw_values": max(chunk.raw_bytes for chunk in self.format.values),
            "query": len(self.query_slabs) * self.rows * mma.SWIZZLE,
            "weights": copies * KEYS * self.rows * self.dtype.itemsize,
            "scales": (1 + self.format.scale_count) * SCALE_ROW_BYTES,
        }

    @property
    def stages(self) -> dict[str, int]:
        """A large query or P has one stage: its tile is long enough to hide the wait. Raw bytes get what is left."""
        size = self.stage_bytes
        stages = {
            "query": 2 if size["query"] <= 20 * 1024 else 1,
            "weights": 2 if size["weights"] <= 8 * 1024 else 1,
            "scales": self.scale_batch + 1,
        }
        used = RESERVED_BYTES_PER_CTA + sum(_SMALL.values()) + sum(size[name] * n for name, n in stages.items())
        values = min((tmem.COLUMNS - self.columns["values"]) // CHUNK_COLUMNS, 4)
        in_tmem = {"keys": KEY_STAGES, "scores": CHUNK_COLUMNS // self.rows, "values": values}
        return self._raw_stages(SHARED_BYTES_PER_SM - used) | stages | in_tmem

    def _raw_stages(self, room: int) -> dict[str, int]:
        """The split that lets the loader run furthest ahead, in tiles."""
        key_bytes, value_bytes = (self.stage_bytes[name] for name in ("raw_keys", "raw_values"))
        splits = ((keys, (room - keys * key_bytes) // value_bytes) for keys in range(1, room // key_bytes))
        keys, values = max(splits, key=lambda n: min(n[0] / len(self._only_keys), n[1] / len(self.format.values)))
        return {"raw_keys": keys, "raw_values": values}

    @property
    def _only_keys(self) -> list[Chunk]:
        return [chunk for chunk in self.format.chunks if not chunk.value]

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
