"""The host's side of the narrow kernel, for every operator that runs it. It uses shapes, and reads no tensor."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch

from cute_kernels.kernels.factor import Factor
from cute_kernels.kernels.loader import Source, Way, rows_of
from cute_kernels.kernels.narrow.config import NarrowConfig
from cute_kernels.kernels.narrow.format import KEYS, Format
from cute_kernels.kernels.narrow.kernel import NarrowAttention
from cute_kernels.kernels.optional import OptionalTensor
from cute_kernels.kernels.paging import Keys
from cute_kernels.kernels.queries import Queries
from cute_kernels.kernels.softmax import Logits, Mask
from cute_kernels.kernels.split_kv import Schedule, Tiling, heads_in_tile
from cute_kernels.runtime.executor import Executor


@dataclass(frozen=True)
class Decode:
    name: str
    format: Format
    q: Mapping[str, torch.Tensor]  # these three by the names in `format`
    cache: Mapping[str, torch.Tensor]
    scales: Mapping[str, torch.Tensor | None]
    queries: Queries
    keys: Keys
    mask: Mask
    logits: Logits
    max_tokens: int  # of a request. A hint, if queries are ragged
    sinks: torch.Tensor | None
    score_factor: Factor
    out_factor: Factor
    channel_scales: Mapping[str, torch.Tensor] = field(default_factory=dict)
    nz: bool = False  # the cache's layout

    def prepare(self, executor: Executor, out: torch.Tensor, lse: torch.Tensor) -> Callable[[], None]:
        kv_heads = next(iter(self.cache.values())).shape[2]
        rows = 16 if self.max_tokens * out.shape[2] // kv_heads <= 16 else self.format.max_rows
        tiling = self._tiling(out.shape[2] // kv_heads, rows)
        schedule = Schedule.plan(executor, tiling, self.queries, self.keys, self.mask, out, kv_heads, self.max_tokens)
        parts = {name: rows_of(part, self.nz) for name, part in self.cache.items()}
        way, dtype = Way.choose(self.keys, *parts.values()), next(iter(self.q.values())).dtype
        attend = executor.prepare(
            NarrowAttention(self.name, NarrowConfig(dtype, rows, self.format, way)),
            queries={name: q.view(torch.uint8) if q.itemsize == 1 else q for name, q in self.q.items()},
            cache={name: Source.of(way, part) for name, part in parts.items()},
            scales={name: OptionalTensor.of(executor, scale, 4, torch.float32) for name, scale in self.scales.items()},
            channel_scales=self.channel_scales,
            score_factor=self.score_factor,
            out_factor=self.out_factor,
            sinks=OptionalTensor.of(executor, self.sinks, 1, torch.float32),
            logits=self.logits,
            schedule=schedule,
            out=out,
            lse=lse,
        )
        return schedule.with_merge(executor, attend, out, lse)

    def _tiling(self, group: int, rows: int) -> Tiling:
        """A tile's rows are one TMA box of Q. Most requests of a ragged batch have one token."""
        heads = heads_in_tile(group, 1 if self.queries.starts.given else self.max_tokens, rows)
        return Tiling(KEYS, heads, min(rows // heads, self.max_tokens))
