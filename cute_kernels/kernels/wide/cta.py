"""What the wide kernel's roles share: its parameters, its rings and its milestones."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from cute_kernels.kernels.factor import Factor
from cute_kernels.kernels.items import Items
from cute_kernels.kernels.loader import Source
from cute_kernels.kernels.paging import OptionalTensor
from cute_kernels.kernels.split_kv import Item, Schedule
from cute_kernels.kernels.wide.config import MASK_BYTES, MASKS, PAIR, ROWS, SOFTMAX_GROUPS, WARPS, WideConfig
from pipelines.barriers import BarrierPool
from pipelines.integers import ceil_divide
from pipelines.memory import GlobalTensor, Registers
from pipelines.milestones import Milestone
from pipelines.ring import Mma, Relay, Ring, Warps
from pipelines.roles import GROUP_WARPS


@dataclass(frozen=True)
class Params:
    query: Mapping[str, GlobalTensor]  # [batch, token, head, word], by the part of the key that it meets
    cache: Mapping[str, Source]
    token_scales: GlobalTensor | None  # [page, row, 1, group], which the converter applies
    channel_scales: Mapping[str, GlobalTensor]  # which go into Q, and the latent's into the output too
    logit_scale: Float32
    score_factor: Factor
    out_factor: Factor
    sinks: OptionalTensor
    schedule: Schedule
    out: GlobalTensor  # [batch, token, head, channel]
    lse: GlobalTensor


@dataclass(frozen=True)
class Tiles:
    """An item's key tiles. They are numbered through all the pair's items."""

    first: Int32
    end: Int32


@dataclass(frozen=True)
class Cta:
    config: WideConfig
    p: Params
    at: Mapping[str, Int32]  # buffers in shared memory
    columns: Mapping[str, Int32]  # and in TMEM
    items: Items
    query: Ring
    to_load: Mapping[str, Ring]  # the rings of cache rows, as the loader sees them
    to_feed: Mapping[str, Ring]  # as the feeder does
    operands: Mapping[str, Ring]  # and as the issuers do
    scored: Milestone
    scores_read: Milestone
    exchanged: Milestone
    weighted: Milestone
    accumulated: Milestone

    @classmethod
    def set_up(cls, config: WideConfig, p: Params, at: Mapping[str, Int32], base: Int32) -> "Cta":
        pool, issuer, feeder = BarrierPool(at["barriers"]), Mma(pair=True), Warps(GROUP_WARPS, shared=True, pair=True)
        ring = {name: (pool, at[name], parts[-1].end, config.stages[name]) for name, parts in config.parts.items()}
        if config.converts:
            to_load = to_feed = {"raw": Ring.create(*ring["raw"], config.way.party, Warps(GROUP_WARPS, shared=True))}
            operands = {"keys": Ring.create(*ring["keys"], feeder, issuer)}
        else:
            relays = {name: Relay.create(*ring[name], config.way.party, feeder, issuer) for name in ring}
            sides = ("to_fill", "to_pass", "to_use")
            to_load, to_feed, operands = ({name: getattr(relays[name], side) for name in ring} for side in sides)
        in_tmem = Warps(GROUP_WARPS, tmem=True, pair=True)
        cta = cls(
            config,
            p,
            at,
            columns={name: base + column for name, column in config.columns.items()},
            items=Items.create(pool, at["items"], Item, readers=WARPS - 1, uniform=3),
            query=Ring.create(pool, base, 0, 1, in_tmem, issuer),
            to_load=to_load,
            to_feed=to_feed,
            operands=operands,
            scored=Milestone.create(pool, issuer, SOFTMAX_GROUPS),
            scores_read=Milestone.create(pool, in_tmem),
            exchanged=Milestone.create(pool, Warps(GROUP_WARPS), SOFTMAX_GROUPS),
            weighted=Milestone.create(pool, Warps(GROUP_WARPS, shared=True, tmem=True, pair=True)),
            accumulated=Milestone.create(pool, issuer, SOFTMAX_GROUPS),
        )
        for source in p.cache.values():
            source.prefetch_map()
        pool.publish(PAIR)
        return cta

    @property
    def rank(self) -> Int32:
        return cute.arch.block_idx_in_cluster()

    def for_each_item(self, work: Callable[["Cta", Item, Tiles], Any]) -> None:
        done = Registers.holding(Int32(0))

        def number(item: Item) -> None:
            (first,) = done.get()
            end = first + ceil_divide(cutlass.max(item.end - item.start, 0), self.config.keys)
            work(self, item, Tiles(first, end))
            done.set(end)

        self.items.for_each(number)

    def row(self, lane: Int32) -> Int32:
        """Which of an item's rows a TMEM lane has."""
        return self.rank * ROWS + (lane & (ROWS - 1))

    def mask(self, tile: Int32) -> Int32:
        """The address of a tile's bits, which say which of its keys exist."""
        return self.at["masks"] + (tile & (MASKS - 1)) * MASK_BYTES

    def logit_scale(self) -> Float32:
        return self.p.logit_scale * self.p.score_factor.load()
