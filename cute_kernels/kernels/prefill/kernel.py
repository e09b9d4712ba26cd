"""Prefill attention on a CTA pair: S = Q·Kᵀ and O += P·V, for Q tiles of 256 rows and 128 keys at a time.

Each CTA holds half of every Q tile, and loads and converts half of K and V. The leader issues the products for both.
With up to 128 value channels there are two Q tiles, which share the converted K and V and take turns with the scores'
columns. With 512 a Q tile has only 128 rows, each *folded* over two lanes, and P goes through shared memory.

    warps       role             takes from                     gives to
    4 a Q tile  softmax          scores                         weights, and the output through TMEM
    2           key converter    raw keys                       keys
    2           value converter  raw values                     values
    1           planner                                         items, which every other role takes; query
    1           key loader                                      raw keys
    1           value loader                                    raw values
    1           issuer           query, keys, weights, values   scores, and the output accumulator

    ring        stages           one stage, in one CTA                  lives in
    items       2                an `Item`                              shared memory
    query       1                128 rows × D, for each Q tile          shared memory
    keys, raw   config.STAGES    64 keys × up to 192 channels           shared memory
    values, raw config.STAGES    128 keys × up to 64 channels           shared memory
    scores      1 in all         128 rows × 128 keys                    TMEM, columns 0 to 127
    weights     1 a Q tile       P: 128 rows × 128 keys                 TMEM, 64 columns each from 128
    (output)                     128 rows × Dv, for each Q tile         TMEM, from column 256

The scores go back as soon as they are in registers, so the next QK runs during their softmax, as does the last PV.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from cute_kernels.kernels.items import Items
from cute_kernels.kernels.paging import MIN_PAGE_SIZE, OptionalTensor
from cute_kernels.kernels.prefill import config as budget
from cute_kernels.kernels.prefill.config import KEYS, PAIR, PrefillConfig
from cute_kernels.kernels.prefill.feed import Feed, Source
from cute_kernels.kernels.prefill.results import Results
from cute_kernels.kernels.prefill.schedule import Item, Schedule
from cute_kernels.kernels.prefill.softmax import Softmax, own_row, probed_key
from cute_kernels.kernels.row_softmax import Partners, rescale
from cute_kernels.kernels.softmax import Logits, sink_logit
from cute_kernels.runtime.launch import Launch, TensorMap
from pipelines import barriers, mma, pdl, tmem
from pipelines.barriers import BarrierPool, NamedBarrier
from pipelines.loops import nonempty_range
from pipelines.memory import GlobalTensor, element_type
from pipelines.ring import Mma, Relay, Ring, Tma, Warps
from pipelines.roles import GROUP_THREADS, GROUP_WARPS, Warpgroup, dispatch
from pipelines.tma import TmaMap


@dataclass(frozen=True)
class _Params:
    query: TmaMap  # [batch, token, head, channel]
    keys: Source
    values: Source
    key_scales: GlobalTensor | None  # [kv_head], folded into the logits
    value_scales: GlobalTensor | None  # [kv_head], folded into the output, as is `out_scale`
    out_scale: Float32
    logits: Logits
    sinks: OptionalTensor
    schedule: Schedule
    results: Results


@dataclass(frozen=True)
class PrefillAttention:
    config: PrefillConfig
    name = "attention_prefill"

    def describe(self, arguments: Mapping[str, Any]) -> Launch:
        config, schedule = self.config, arguments["schedule"]
        query_box = (1, schedule.box_tokens, schedule.box_heads, mma.DEPTH)
        params = {
            **arguments,
            "query": TensorMap.of(arguments["query"], query_box, mma.SWIZZLE),
            "keys": arguments["keys"].mapped(config.keys, config.stored, schedule.keys.box_rows),
            "values": arguments["values"].mapped(config.values, config.stored, schedule.keys.box_rows),
        }
        return Launch((PAIR * schedule.pairs, 1, 1), 32 * config.warps, params, config.shared.size, cluster=PAIR)

    def run(self, params: Mapping[str, Any]) -> None:
        at = self.config.shared.addresses()
        with tmem.allocated(tmem.COLUMNS, at["mailbox"], PAIR, pair=True) as base:
            cta = _Cta.set_up(self.config, _Params(**params), at, base)
            pdl.let_next_kernel_start()
            pdl.wait_for_inputs()
            feeds, (softmax, convert, issue) = (cta.keys, cta.values), self.config.registers
            groups = (
                Warpgroup(softmax, [cta.role(cta.softmax)], copies=self.config.query_tiles),
                Warpgroup(convert, [cta.role(feed.convert) for feed in feeds], role_warps=budget.CONVERTER_WARPS),
                Warpgroup(issue, [cta.plan, *(cta.role(feed.load) for feed in feeds), cta.issue]),
            )
            dispatch(groups, blocks_per_sm=1)


@dataclass(frozen=True)
class _Cta:
    config: PrefillConfig
    p: _Params
    items: Items
    query: Relay  # the planner tells the leader when this CTA's half has landed
    keys: Feed
    values: Feed
    scores: tuple[Ring, ...]  # one of each for each Q tile
    weights: tuple[Ring, ...]  # once it is drained, its producer holds the output accumulator
    partners: Partners
    output: Int32
    last_commit: Int32  # an mbarrier

    @classmethod
    def set_up(cls, config: PrefillConfig, p: _Params, at: Mapping[str, Int32], base: Int32) -> "_Cta":
        pool, issuer, softmax = BarrierPool(at["barriers"]), Mma(pair=True), Warps(GROUP_WARPS, tmem=True, pair=True)
        tiles, columns = range(config.query_tiles), {name: base + first for name, first in config.columns.items()}
        weights = [at["weights"] if config.is_folded else columns["weights"] + i * KEYS // 2 for i in tiles]
        weigher = dataclasses.replace(softmax, shared=config.is_folded)
        cta = cls(
            config,
            p,
            items=Items.create(pool, at["items"], Item, readers=config.warps - 1, stages=2),  # Q allows no more lead
            query=Relay.create(pool, at["query"], 0, 1, Tma(), Warps(1, pair=True), issuer),
            keys=Feed.create(pool, at, config, "keys", p.keys, p.schedule.keys),
            values=Feed.create(pool, at, config, "values", p.values, p.schedule.keys),
            scores=tuple(Ring.create(pool, columns["scores"], 0, 1, issuer, softmax) for _ in tiles),
            weights=tuple(Ring.create(pool, address, 0, 1, weigher, issuer) for address in weights),
            partners=Partners(at["partners"], NamedBarrier(1, GROUP_THREADS)),
            output=columns["output"],
            last_commit=pool.take(1, arrivals=1),
        )
        for tensor_map in (p.query, p.keys.cache.rows, p.values.cache.rows):
            tensor_map.prefetch()
        pool.publish(PAIR)
        return cta

    @property
    def dtype(self) -> Any:
        return element_type(self.config.dtype)

    def plan(self) -> None:
        self.p.schedule.for_own_items(self._start)
        self.items.close()

    def _start(self, item: Item) -> None:
        self.items.publish(item)
        config, schedule, rank = self.config, self.p.schedule, cute.arch.block_idx_in_cluster()
        corners = [
            (item.batch, item.first_token + schedule.first_token(tile, rank), item.first_head, channel)
            for tile in range(config.query_tiles)
            for channel in range(0, config.head_dim, mma.DEPTH)
        ]
        with cute.arch.elect_one():  # the tensor cores stand idle from the last item's last QK until Q is here
            for corner in corners:
                self.p.query.prefetch_box(corner)
        size = len(corners) * mma.SWIZZLE * schedule.box_tokens * schedule.box_heads
        with self.query.to_fill.acquire(size) as stage, cute.arch.elect_one():
            for slab, corner in enumerate(corners):
                self.p.query.load(corner, stage.address + slab * config.slab_bytes, stage.barrier)
        self.query.to_pass.skip()

    def role(self, work: Callable[[Item], None]) -> Callable[[], None]:
        return partial(self.items.for_each, work)

    @cute.jit
    def issue(self) -> None:
        self.items.for_each(self.multiply)
        # No commit may land in a CTA that has exited. They land in order, so both CTAs wait for one more.
        if cute.arch.block_idx_in_cluster() == 0:
            Mma(pair=True).signal(self.last_commit)
        barriers.wait(self.last_commit, 0)

    @cute.jit
    def multiply(self, item: cutlass.Constexpr) -> None:
        """Each Q tile in turn has its QK for this key tile and its PV for the one before, as far as it sees either."""
        config = self.config
        if cute.arch.block_idx_in_cluster() == 0:
            query = self.query.to_use.peek()
            for tile in nonempty_range(item.first_tile, item.end_tile + 1):
                if tile == item.end_tile:
                    self.query.to_use.release()
                for query_tile in cutlass.range_constexpr(config.query_tiles):
                    first, end = self.p.schedule.tiles(item, query_tile)
                    if (tile >= first) & (tile < end):
                        self._multiply_keys(query_tile, query.address + query_tile * config.query_tile_bytes)
                    # K goes back before PV, which leaves its refill more of the shared-memory port than QK does.
                    self._release_shared(self.keys, query_tile, tile < item.end_tile)
                    if (tile > first) & (tile <= end):
                        self._multiply_values(query_tile, tile > first + 1)
                    self._release_shared(self.values, query_tile, tile > item.first_tile)

    def _release_shared(self, feed: Feed, query_tile: int, has_panel: Boolean) -> None:
        if self.config.shares_panels and query_tile == self.config.query_tiles - 1:
            cutlass.if_generate(has_panel, lambda: feed.panels.release())

    def _blocks(self, feed: Feed) -> Iterator[tuple[int, int, Int32]]:
        """The panel, the number in it and the address of each block of a key tile."""
        for panel in range(feed.cut.panels):
            stage = feed.panels.peek()
            for block in range(feed.cut.blocks):
                yield panel, block, stage.address + block * feed.cut.block_bytes
            if not self.config.shares_panels:
                feed.panels.release()

    def _multiply_keys(self, query_tile: int, query: Int32) -> None:
        config = self.config
        with self.scores[query_tile].acquire() as scores:
            if config.query_tiles > 1:
                self.scores[1 - query_tile].drain()  # the two have the same columns
            for slab, (_, _, keys) in enumerate(self._blocks(self.keys)):
                q, k = mma.KMajor(query + slab * config.slab_bytes), mma.KMajor(keys)
                mma.multiply(scores.address, q, k, self.dtype, PAIR * config.rows, KEYS, slab > 0, pair=True)

    def _multiply_values(self, query_tile: int, started: Boolean) -> None:
        config, cut = self.config, self.values.cut
        with self.weights[query_tile].wait() as weights:
            for panel, block, values in self._blocks(self.values):
                in_tmem = mma.InTmem(weights.address + block * mma.TMEM_COLUMNS)
                p = mma.KMajor(weights.address + block * config.slab_bytes) if config.is_folded else in_tmem
                output = self.output + (query_tile * cut.panels + panel) * config.own_channels // cut.panels
                v, m, n = mma.NMajor(values, cut.width), PAIR * config.rows, cut.panel_channels
                mma.multiply(output, p, v, self.dtype, m, n, block > 0 or started, pair=True)

    @cute.jit
    def softmax(self, item: cutlass.Constexpr) -> None:
        p, config, query_tile = self.p, self.config, cute.arch.warp_idx() >> 2
        scores, weights = Ring.select(self.scores, query_tile), Ring.select(self.weights, query_tile)
        output = self.output + query_tile * config.own_channels
        row, (first, end) = p.schedule.row(item, query_tile, own_row(config)), p.schedule.tiles(item, query_tile)
        logits = dataclasses.replace(p.logits, scale=p.logits.scale * _of_head(p.key_scales, item))
        own = Softmax.start(config, row, logits, self.partners)
        entry = p.schedule.keys.entry(item.keys, probed_key(config, first), MIN_PAGE_SIZE)
        for tile in cutlass.range(first, end, unroll=1):
            page = p.schedule.keys.place(item.keys, probed_key(config, tile), MIN_PAGE_SIZE, entry)
            entry = p.schedule.keys.entry(item.keys, probed_key(config, tile + 1), MIN_PAGE_SIZE)
            with scores.wait() as stage:
                own.read(stage.address)
            factor, words = own.weigh(tile, page.exists)
            is_stale = ~cute.arch.vote_all_sync((factor == 1) | (tile == first) | ~row.exists)
            with weights.acquire() as stage:
                own.write(stage.address, words)
                if is_stale:
                    rescale(output, config.own_channels, factor)

        factor, lse = own.finish(sink_logit(p.sinks, row.index[2], row.exists))
        factor = factor * p.out_scale * _of_head(p.value_scales, item)
        weights.drain()
        tmem.fence_after_sync()
        p.results.store(config, row, output, factor, lse)
        tmem.fence_before_sync()


def _of_head(scales: GlobalTensor | None, item: Item) -> Float32:
    return Float32(1 if scales is None else scales.load((item.kv_head,)))
