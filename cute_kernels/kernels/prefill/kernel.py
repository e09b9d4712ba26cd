"""Prefill attention on a CTA pair: S = Q·Kᵀ and O += P·V, for Q tiles of 256 rows and 128 keys at a time.

Each CTA holds half of every Q tile, and loads and converts half of K and V. The leader issues the products for both.
With up to 128 value channels there are two Q tiles, which share the converted K and V, and the tensor core works for
one while the other is in its softmax. With more there is one, whose QK runs two key tiles ahead of its PV.

    warps       role             takes from            gives to
    4 a Q tile  softmax          scores                scores (as P), and the output through TMEM
    2           key converter    raw keys              keys
    2           value converter  raw values            values
    1           planner                                items, which every other role takes; query
    1           key loader                             raw keys
    1           value loader                           raw values
    1           issuer           query, keys, values   scores, and the output accumulator

    ring        stages           one stage, in one CTA                  lives in
    items       4                an `Item`                              shared memory
    query       1                128 rows × D, for each Q tile          shared memory
    keys, raw   config.STAGES    64 keys × up to 192 channels           shared memory
    values, raw config.STAGES    128 keys × up to 64 channels           shared memory
    scores      2 in all         128 rows × 128 keys                    TMEM, columns 0 to 255
    (output)                     128 rows × Dv, for each Q tile         TMEM, from column 256

A score slot comes back from the softmax holding P. The issuer multiplies that by V and then puts the next scores in
the same slot, so a full slot also says that the PV before it has finished.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, const_expr

from cute_kernels.kernels.items import Items
from cute_kernels.kernels.paging import MIN_PAGE_SIZE, OptionalTensor
from cute_kernels.kernels.prefill import config as budget
from cute_kernels.kernels.prefill.config import KEYS, PAIR, ROWS, PrefillConfig
from cute_kernels.kernels.prefill.feed import Feed, Source
from cute_kernels.kernels.prefill.results import Results
from cute_kernels.kernels.prefill.schedule import Item, Schedule
from cute_kernels.kernels.prefill.softmax import Scores, probed_key
from cute_kernels.kernels.row_softmax import rescale
from cute_kernels.kernels.softmax import Logits, sink_logit
from cute_kernels.runtime.launch import Launch, TensorMap
from pipelines import barriers, mma, pdl, tmem
from pipelines.barriers import BarrierPool
from pipelines.loops import nonempty_range
from pipelines.memory import GlobalTensor, element_type
from pipelines.ring import Mma, Relay, Ring, Tma, Warps
from pipelines.roles import GROUP_WARPS, Warpgroup, dispatch, thread_in_group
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
    scores: tuple[Ring, ...]  # one for each Q tile
    output: Int32
    last_commit: Int32  # an mbarrier

    @classmethod
    def set_up(cls, config: PrefillConfig, p: _Params, at: Mapping[str, Int32], base: Int32) -> "_Cta":
        pool, issuer, softmax = BarrierPool(at["barriers"]), Mma(pair=True), Warps(GROUP_WARPS, tmem=True, pair=True)
        tiles = range(config.query_tiles)
        cta = cls(
            config,
            p,
            items=Items.create(pool, at["items"], Item, readers=config.warps - 1),
            query=Relay.create(pool, at["query"], 0, 1, Tma(), Warps(1, pair=True), issuer),
            keys=Feed.create(pool, at, config, "keys", p.keys, p.schedule.keys),
            values=Feed.create(pool, at, config, "values", p.values, p.schedule.keys),
            scores=tuple(Ring.create(pool, base + i * KEYS, KEYS, config.lag, issuer, softmax) for i in tiles),
            output=base + budget.SCORE_SLOTS * KEYS,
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
        self.p.schedule.for_own_items(self.config, self._start)
        self.items.close()

    def _start(self, item: Item) -> None:
        self.items.publish(item)
        schedule, tiles, slabs = self.p.schedule, self.config.query_tiles, self.config.head_dim // mma.DEPTH
        size = tiles * slabs * mma.SWIZZLE * schedule.box_tokens * schedule.box_heads
        with self.query.to_fill.acquire(size) as stage, cute.arch.elect_one():
            for tile in range(tiles):
                token = item.first_token + schedule.first_token(tile, cute.arch.block_idx_in_cluster())
                for slab in range(slabs):
                    rows = stage.address + (tile * slabs + slab) * budget.QUERY_SLAB_BYTES
                    self.p.query.load((item.batch, token, item.first_head, slab * mma.DEPTH), rows, stage.barrier)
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
        lag = self.config.lag
        if cute.arch.block_idx_in_cluster() == 0:
            query = self.query.to_use.peek()
            for tile in nonempty_range(item.first_tile, item.end_tile + lag):
                if tile == item.end_tile:
                    self.query.to_use.release()
                for query_tile in cutlass.range_constexpr(self.config.query_tiles):
                    self._turn(item, tile, query_tile, query.address + query_tile * self.config.query_tile_bytes)
                if const_expr(self.config.shares_panels):
                    if tile >= item.first_tile + lag:
                        self.values.panels.release()
                    if tile < item.end_tile:
                        self.keys.panels.release()

    @cute.jit
    def _turn(self, item: cutlass.Constexpr, tile: Int32, query_tile: cutlass.Constexpr, query: Int32) -> None:
        """PV for the key tile that was in the slot, and QK for this one, as far as this Q tile sees either."""
        (first, end), lag = self.p.schedule.tiles(item, query_tile), self.config.lag
        if (tile >= first) & (tile < end + lag):
            with self.scores[query_tile].acquire() as slot:
                if tile >= first + lag:
                    self._multiply_values(query_tile, slot.address, tile > first + lag)
                if tile < end:
                    self._multiply_keys(query, slot.address)

    def _blocks(self, feed: Feed) -> Iterator[tuple[int, int, Int32]]:
        """The panel, the number in it and the address of each block of a key tile."""
        for panel in range(feed.cut.panels):
            stage = feed.panels.peek()
            for block in range(feed.cut.blocks):
                yield panel, block, stage.address + block * feed.cut.block_bytes
            if not self.config.shares_panels:
                feed.panels.release()

    def _multiply_keys(self, query: Int32, slot: Int32) -> None:
        for slab, (_, _, keys) in enumerate(self._blocks(self.keys)):
            q = mma.KMajor(query + slab * budget.QUERY_SLAB_BYTES)
            mma.multiply(slot, q, mma.KMajor(keys), self.dtype, PAIR * ROWS, KEYS, slab > 0)

    def _multiply_values(self, query_tile: int, slot: Int32, started: Boolean) -> None:
        cut, output = self.values.cut, self.output + query_tile * self.config.pass_channels
        for panel, block, values in self._blocks(self.values):
            p, v = mma.InTmem(slot + block * mma.TMEM_COLUMNS), mma.NMajor(values, cut.width)
            n = cut.panel_channels
            mma.multiply(output + panel * n, p, v, self.dtype, PAIR * ROWS, n, block > 0 or started)

    @cute.jit
    def softmax(self, item: cutlass.Constexpr) -> None:
        p, channels = self.p, self.config.pass_channels
        query_tile = cute.arch.warp_idx() >> 2
        scores, output = Ring.select(self.scores, query_tile), self.output + query_tile * channels
        row, (first, end) = p.schedule.row(item, query_tile, thread_in_group()), p.schedule.tiles(item, query_tile)
        scale = p.logits.scale * _of_head(p.key_scales, item)
        own = Scores.start(row, dataclasses.replace(p.logits, scale=scale), self.config.dtype)
        entry = p.schedule.keys.entry(item.keys, probed_key(first), MIN_PAGE_SIZE)
        for tile in cutlass.range(first, end, unroll=1):
            page = p.schedule.keys.place(item.keys, probed_key(tile), MIN_PAGE_SIZE, entry)
            entry = p.schedule.keys.entry(item.keys, probed_key(tile + 1), MIN_PAGE_SIZE)
            with scores.wait() as slot:
                own.read(slot.address, tile * KEYS, page.exists)
                factor = own.softmax.follow(own.softmax.top())
                is_stale = ~cute.arch.vote_all_sync((factor == 1) | (tile == first) | ~row.exists)
                own.write(slot.address)
                if is_stale:
                    if const_expr(self.config.lag > 1):
                        scores.peek(ahead=True)  # the last tile's PV may still be running
                    rescale(output, channels, factor)

        factor, lse = own.softmax.finish(sink_logit(p.sinks, row.index[2], row.exists))
        factor = factor * p.out_scale * _of_head(p.value_scales, item)
        for _ in cutlass.range_constexpr(self.config.lag):  # the slots come round once more, after the last PV
            scores.skip()
        tmem.fence_after_sync()
        p.results.store(item, row, output, channels, factor, lse)
        tmem.fence_before_sync()


def _of_head(scales: GlobalTensor | None, item: Item) -> Float32:
    return Float32(1 if scales is None else scales.load((item.kv_head,)))
