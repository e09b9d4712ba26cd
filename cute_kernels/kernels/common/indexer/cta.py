"""A scorer's parameters, its items, and the rings that it has on both back ends."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import cutlass
from cutlass import Boolean, Float32, Int32

from cute_kernels.kernels.common.indexer import codes
from cute_kernels.kernels.common.indexer.config import (
    BOX_MASK_OFFSET,
    SCALE_BOX_BYTES,
    SCALE_STAGE_BYTES,
    SWIZZLE,
    ScorerConfig,
)
from cute_kernels.kernels.common.indexer.given_rows import GivenRows, GivenScores
from cute_kernels.kernels.common.indexer.requests import Requests
from cute_kernels.kernels.common.indexer.scores import Scores
from cute_kernels.kernels.common.items import Items
from cute_kernels.pipelines.barriers import BarrierPool
from cute_kernels.pipelines.integers import Divisor
from cute_kernels.pipelines.memory import WORD_BYTES, TensorArgument, load_shared, swizzled
from cute_kernels.pipelines.parties import Party, Stage, Tma, Warps
from cute_kernels.pipelines.ring import Ring
from cute_kernels.runtime.launch import Launch, TensorMap

_NO_SWIZZLE = 0


@dataclass(frozen=True, kw_only=True)
class Params:
    q: TensorArgument  # [outer, inner, head, channel]: 16 bits, e4m3, or bytes of e2m1
    q_scales: TensorArgument | None  # [outer, inner, head, group]: the bytes of ue8m0
    weights: TensorArgument  # [outer, inner, head]
    codes: TensorArgument  # [page, row, byte]; a tensor map on the device
    scales: TensorArgument  # [page, row], as words; a tensor map on the device
    scores: Scores | GivenScores
    requests: Requests | GivenRows
    first_row: Int32  # of the chunk
    end_row: Int32
    heads: Int32
    topk: Int32
    box_bits: Int32  # log2 of the keys in a box
    ctas: Divisor


def describe(
    config: ScorerConfig, arguments: Mapping[str, Any], threads: int, blocks_per_sm: int = 1
) -> Launch:
    """Lay out a scorer's launch, and turn the cache into tensor maps."""
    rows = arguments["requests"].keys.box_rows
    width = config.format.code_bytes
    maps = {
        "codes": TensorMap.of(arguments["codes"], (1, rows, width), swizzle=width),
        "scales": TensorMap.of(arguments["scales"], (1, rows), _NO_SWIZZLE),
    }
    return Launch(
        grid=(arguments["ctas"].value, 1, 1),
        threads=threads,
        params={**arguments, **maps},
        shared_bytes=config.shared.size,
        blocks_per_sm=blocks_per_sm,
    )


@dataclass(frozen=True)
class Item:
    """Some neighbouring rows of one request, against a range of its keys."""

    tokens: Int32
    start: Int32  # a multiple of the tile
    end: Int32
    row: Int32  # the first
    seen: Int32  # the keys that it sees. Each further row sees at most one more


_LOOP_FIELDS = 3  # of an item


@dataclass(frozen=True)
class _ScaleLoader(Tma):
    """It also stores a mask in each stage, and arrives a second time for that."""

    @property
    def arrivals(self) -> int:
        return 2

    def leave(self, stage: Stage, loc: Any) -> None:
        Warps(1).leave(stage, loc)


class KeyScales(NamedTuple):
    word: Int32  # the key's four bytes of scales
    exists: Boolean  # whether its page is in the pool


class Readers(NamedTuple):
    """The consumer of each ring that both back ends have."""

    raw_keys: Party
    scales: Party
    item_warps: int


@dataclass(frozen=True)
class ScorerCta:
    """Every role gets this."""

    config: ScorerConfig
    params: Params
    items: Items
    raw_keys: Ring
    scales: Ring

    @classmethod
    def create(
        cls,
        config: ScorerConfig,
        params: Params,
        pool: BarrierPool,
        readers: Readers,
        **own_rings: Ring,
    ) -> Self:
        """Every thread calls this. It ends with a barrier, after which the rings may be used."""
        shared = config.shared.addresses()

        def ring(name: str, stride: int, stages: int, producer: Party) -> Ring:
            return Ring.create(pool, shared[name], stride, stages, producer, getattr(readers, name))

        cta = cls(
            config=config,
            params=params,
            items=Items.create(pool, shared["items"], Item, readers.item_warps, _LOOP_FIELDS),
            raw_keys=ring("raw_keys", config.key_bytes, config.key_stages, Tma()),
            scales=ring("scales", SCALE_STAGE_BYTES, config.scale_stages, _ScaleLoader()),
            **own_rings,
        )
        params.codes.prefetch()
        params.scales.prefetch()
        pool.publish(cluster=1)
        return cta

    def for_each_item(self, work: Callable[[Self, Item], None]) -> None:
        self.items.for_each(partial(work, self))

    def query_address(self, stage: Int32, column: Int32, byte: Int32) -> Int32:
        """Return where a byte of one head's query lies in a stage of queries."""
        half = byte >> (SWIZZLE.bit_length() - 1)
        tile = stage + half * (self.config.columns * SWIZZLE)
        return swizzled(tile, column, byte & (SWIZZLE - 1), SWIZZLE)

    def scale_box_address(self, stage: Int32, box: Int32) -> Int32:
        box_bytes = Int32(WORD_BYTES) << self.params.box_bits
        return stage + box * cutlass.max(box_bytes, SCALE_BOX_BYTES)

    def key_scales(self, stage: Int32, key: Int32) -> KeyScales:
        """Read what a stage of `scales` has for one key of its tile."""
        box = key >> self.params.box_bits
        in_box = key - (box << self.params.box_bits)
        word = load_shared(self.scale_box_address(stage, box) + in_box * WORD_BYTES, Int32)
        boxes = load_shared(stage + BOX_MASK_OFFSET, Int32)
        return KeyScales(word, exists=((boxes >> box) & 1) != 0)

    def store_score(
        self, item: Item, token: Int32, position: Int32, total: Float32, scales: KeyScales
    ) -> None:
        """Write one key's sum over a token's heads. The whole warp calls this."""
        if not self.config.is_4_bit:
            total = total * codes.stored_scale(scales.word, self.config.format)
        row = item.row + token - self.params.first_row
        is_seen = position < item.seen + token
        self.params.scores.store(row, position, total, is_seen, scales.exists)
