"""The host's side of the narrow kernel, for every operator that runs it. It uses shapes, and reads no tensor."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from cute_kernels.kernels.loader import Source, Way, rows_of
from cute_kernels.kernels.merge import MergeSplits, Splits
from cute_kernels.kernels.narrow.config import KEYS, Format, NarrowConfig
from cute_kernels.kernels.narrow.kernel import NarrowAttention
from cute_kernels.kernels.narrow.results import Results
from cute_kernels.kernels.narrow.schedule import MIN_SHARE, Schedule
from cute_kernels.kernels.paging import Keys, OptionalTensor, Queries
from cute_kernels.kernels.softmax import Logits, Mask
from cute_kernels.runtime.executor import Executor
from cute_kernels.runtime.signature import INT32_MAX

_MIN_BUSY = 0.9  # of the SMs, which whole teams must fill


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
    sinks: torch.Tensor | None = None
    out_scale: float = 1.0
    nz: bool = False  # the cache's layout

    def prepare(self, executor: Executor, out: torch.Tensor, lse: torch.Tensor) -> Callable[[], None]:
        kv_heads = next(iter(self.cache.values())).shape[2]
        rows = 16 if self.max_tokens * out.shape[2] // kv_heads <= 16 else self.format.max_rows
        schedule = self._plan(out, kv_heads, rows, executor.target.sms)
        splits = Splits.allocate(executor, schedule.teams, schedule.team_size, rows, out.shape[3])
        parts = {name: rows_of(part, self.nz) for name, part in self.cache.items()}
        way = Way.choose(self.keys, *parts.values())
        attend = executor.prepare(
            NarrowAttention(self.name, NarrowConfig(out.dtype, rows, self.format, way)),
            queries=self.q,
            cache={name: Source.of(way, part) for name, part in parts.items()},
            scales={name: OptionalTensor.of(executor, scale, 4, torch.float32) for name, scale in self.scales.items()},
            sinks=OptionalTensor.of(executor, self.sinks, 1, torch.float32),
            logits=self.logits,
            schedule=schedule,
            results=Results(out, lse, self.out_scale, splits),
        )
        # Prepared even when this call has no use for it, so that a warm-up at one batch size covers them all.
        used = schedule.box_tokens * schedule.box_heads
        merge = executor.prepare(MergeSplits(out.shape[3]), splits=splits, rows=used, out=out, lse=lse)

        def start() -> None:
            attend()
            if schedule.teams > 1 and self.keys.max_length > KEYS:
                merge()

        return start

    def _plan(self, out: torch.Tensor, kv_heads: int, rows: int, sms: int) -> Schedule:
        batch, tokens, heads, _ = out.shape
        group, requests = heads // kv_heads, self.queries.requests
        head_tiles = -(-group // rows)
        box_heads = -(-group // head_tiles)
        box_tokens = min(rows // box_heads, self.max_tokens)
        # A team is no larger than the smallest request, or some of its members would stand idle.
        token_tiles = -(-self.max_tokens // box_tokens) if batch * tokens == requests * self.max_tokens else 1
        units = kv_heads * head_tiles * token_tiles
        sizes = range(min(units, sms), 0, -1)
        team_size = next(size for size in sizes if units % size == 0 and sms // size * size >= _MIN_BUSY * sms)

        taken = min(tokens, (requests + 1) * self.queries.most)  # longer requests are another kernel's
        most_token_tiles = batch * -(-taken // box_tokens) + self.queries.starts.given * requests
        turns = -(-most_token_tiles * head_tiles * kv_heads // team_size) + self.queries.starts.given * requests
        slots = turns * (-(-self.keys.max_length // KEYS) + 1)
        if slots > INT32_MAX // 2:
            raise ValueError(
                f"{batch * tokens} query tokens with room for {self.keys.max_length} keys each are too many for one "
                "call of the decode kernel; pass fewer requests or a narrower block table"
            )
        teams = min(sms // team_size, -(-slots // MIN_SHARE))
        tiling = (box_heads, box_tokens, head_tiles)
        return Schedule(self.queries, self.keys, self.mask, kv_heads, group, *tiling, team_size, teams)
