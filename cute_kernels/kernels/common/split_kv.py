"""Split-KV for the decode and pair kernels: the device balances the keys by their real lengths.

    row tile  some of a request's query rows, all of one KV head
    worker    a CTA, or a CTA pair
    team      workers that take neighbouring row tiles over the same keys at the same time, so
              that the keys and scales which they share come from HBM once
    pass      one trip of a team over a request's keys. It covers a row tile for each member
    tick      the unit of cost. A pass has one for each key tile (K), and some for its epilogue (e),
              unless it is so long that the loads hide that

All passes are laid end to end, and each team takes an equal run of ticks. With three teams, and
requests of 2, 7 and 3 key tiles that need one pass each:

    request   0 0 0   1 1 1 1 1 1 1 1   2 2 2 2
    tick      K K e   K K K K K K K e   K K K e
    team      0 0 0   0 0 1 1 1 1 1 2   2 2 2 2

Requests 0 and 2 stay whole, and go straight to the output. Request 1 has two splits, in teams 0
and 1, whose partial results `merge.py` combines. Epilogue ticks only weigh the balance, so team 2
has nothing to do for request 1. Only a worker's first and last items can be splits, which bounds
the scratch at two partial results a worker.

The same call always gives the same bits, but the rest of a batch moves a request's cuts, unless
the schedule is `unsplit`. On the host, `split_plan.py` sizes the teams. On the device,
`split_search.py` finds a team's first tick, and `Schedule.for_each_item` walks on from there.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, select_

from cute_kernels.kernels.calls import AttentionCall
from cute_kernels.kernels.common import arguments
from cute_kernels.kernels.common.items import Items
from cute_kernels.kernels.common.mask import Mask
from cute_kernels.kernels.common.merge import Destination, SplitRecord, Splits
from cute_kernels.kernels.common.paging import KeyRange, Keys
from cute_kernels.kernels.common.queries import Queries, Span
from cute_kernels.kernels.common.split_plan import SplitPlan, Tiling, plan_splits
from cute_kernels.kernels.common.split_search import find_start
from cute_kernels.pipelines import pdl
from cute_kernels.pipelines.integers import Divisor, ceil_div, divide, divide_unless
from cute_kernels.pipelines.memory import GlobalTensor, Registers
from cute_kernels.runtime.executor import Executor, Start
from cute_kernels.runtime.launch import declared_constant

_GUESS_BITS = 4  # of fraction, in the requests of a team
_REQUESTS_BEFORE_GUESS = 7
_SECTOR_LENGTHS = 4  # if they have 64 bits


@dataclass(frozen=True)
class Item:
    """A row tile against a range of its keys."""

    # These three steer the roles' loops, so they come first: see `Items.uniform`.
    tokens: Int32  # zero ends the worker's items
    start: Int32  # the position of the first key tile. Tiles follow until `end`
    end: Int32
    begin: Int32  # the first position that any of the rows sees
    request: Int32
    base: Int32  # the cache row of position 0, when keys are ragged
    kv_head: Int32
    position: Int32  # of the first token
    # The first row's index in Q.
    batch: Int32
    token: Int32
    head: Int32
    heads: Int32  # that exist, of the tile's `box_heads`
    is_first_split: Int32  # whether it is the row tile's first split, or its only one
    later_splits: Int32  # which the next teams have

    @property
    def sequence(self) -> KeyRange:
        return KeyRange(request=self.request, base=self.base, begin=self.begin, end=self.end)

    @property
    def is_whole(self) -> Boolean:
        return (self.is_first_split != 0) & (self.later_splits == 0)

    @property
    def rows(self) -> Int32:
        return self.tokens * self.heads


@dataclass(frozen=True)
class _Request:
    span: Span
    sequence: KeyRange
    origin: Int32  # the position at which a pass starts
    key_ticks: Int32  # of one pass
    row_tiles: Int32  # for one KV head
    ticks: Int32  # of all its passes


@dataclass(frozen=True)
class _Divisors:
    """Some of a schedule's sizes again. A CTA's first load waits for a chain of these divisions."""

    box_heads: Divisor
    box_tokens: Divisor
    head_tiles: Divisor
    team_size: Divisor
    teams: Divisor


@dataclass(frozen=True)
class Schedule:
    """A kernel parameter. `plan` and `with_merge` run on the host, and the rest on the device."""

    queries: Queries
    keys: Keys
    mask: Mask
    kv_heads: Int32
    group: Int32  # query heads to a KV head
    # A row tile's shape, and Q's TMA box. Tile row r is head r % box_heads of token r // box_heads.
    box_heads: Int32
    box_tokens: Int32
    head_tiles: Int32  # that cover a group
    team_size: Int32
    teams: Int32
    log2_tick_keys: Int32
    log2_worker_ctas: Int32
    epilogue_ticks: Int32
    hiding_ticks: Int32
    least_ticks: Int32
    splits: Splits
    by: _Divisors
    may_split: Int32  # zero if the shapes show that no keys will be split
    # Whether the next kernel should start before this one ends. The merge should not: it has
    # nothing to do ahead of its wait, and its CTAs would crowd onto the first SMs to be free.
    overlaps_next: Int32
    # If nonzero, a team takes the whole of each pass whose last tick it has.
    unsplit: Int32 = None

    @classmethod
    def plan(
        cls, executor: Executor, call: AttentionCall, tiling: Tiling, keys: Keys
    ) -> "Schedule":
        """Size the teams and allocate their partial results, without reading any tensor."""
        queries = arguments.queries(executor, call)
        plan = plan_splits(call, tiling, queries, keys.max_length, executor.target.sms)
        return cls.of_plan(executor, call, tiling, queries, keys, plan)

    @classmethod
    def of_plan(
        cls,
        executor: Executor,
        call: AttentionCall,
        tiling: Tiling,
        queries: Queries,
        keys: Keys,
        plan: SplitPlan,
    ) -> Self:
        rows = tiling.heads * tiling.tokens
        splits = Splits.allocate(
            executor, plan.teams, plan.team_size, rows, call.out, call.has_scaled_values
        )
        may_split = not tiling.unsplit and plan.teams > 1 and keys.max_length > plan.tick_keys
        return cls(
            queries=queries,
            keys=keys,
            mask=arguments.mask(call),
            kv_heads=call.kv_heads,
            group=call.group,
            box_heads=tiling.heads,
            box_tokens=tiling.tokens,
            head_tiles=plan.head_tiles,
            team_size=plan.team_size,
            teams=plan.teams,
            log2_tick_keys=plan.tick_keys.bit_length() - 1,
            log2_worker_ctas=tiling.ctas.bit_length() - 1,
            epilogue_ticks=tiling.epilogue,
            hiding_ticks=tiling.hiding_tiles,
            least_ticks=tiling.least_ticks,
            splits=splits,
            by=_Divisors(
                box_heads=Divisor.of(tiling.heads),
                box_tokens=Divisor.of(tiling.tokens),
                head_tiles=Divisor.of(plan.head_tiles),
                team_size=Divisor.of(plan.team_size),
                teams=Divisor.of(plan.teams),
            ),
            may_split=int(may_split),
            overlaps_next=int(not may_split or bool(call.next_weights)),
            unsplit=None if tiling.unsplit is None else int(tiling.unsplit),
        )

    @property
    def cluster_ctas(self) -> int | Int32:
        """The CTAs that must share a cluster for the schedule's sake."""
        return 1

    def with_merge(self, executor: Executor, attend: Start, call: AttentionCall) -> list[Start]:
        """Add the merge if any keys could be split. Only the device knows whether they were."""
        return self.splits.with_merge(executor, attend, call.out, call.lse, bool(self.may_split))

    def merge_in_cluster(self, out: GlobalTensor, lse: GlobalTensor, warps: int) -> None:
        """Every thread calls this last. There is nothing to do where the merge is a launch."""

    def with_constant_tables(self, are_constant: Int32) -> "Schedule":
        """For `describe`: declare whether no kernel in flight writes the lengths and the table."""
        keys, queries = (
            declared_constant(each, are_constant) for each in (self.keys, self.queries)
        )
        return replace(self, keys=keys, queries=queries)

    # What any role may ask about an item's rows.

    @property
    def worker(self) -> Int32:
        return cute.arch.block_idx()[0] >> self.log2_worker_ctas

    def row(self, item: Item, row: Int32) -> tuple[tuple[Int32, Int32, Int32], Boolean]:
        """A tile row's index in Q, and whether the item has such a row."""
        token, head = divide(row, self.by.box_heads)
        index = (item.batch, item.token + token, item.head + head)
        return index, (token < item.tokens) & (head < item.heads)

    def nth_row(self, item: Item, n: Int32) -> Int32:
        """The tile row that is the item's nth. Past the last, it is one that the item lacks."""
        token, head = divide(cutlass.min(n, item.rows), item.heads)
        return token * self.box_heads + head

    def destination(
        self, item: Item, row: Int32, out: GlobalTensor, lse: GlobalTensor
    ) -> tuple[Boolean, Destination, GlobalTensor]:
        """Whether the item has a tile row, and where that row's channels and LSE are stored."""
        index, exists = self.row(item, row)
        is_whole = item.is_whole
        scratch_index = (item.is_first_split, self.worker, row)
        row_out, row_lse = self.splits.destination(is_whole, out, lse, index, scratch_index)
        return exists, row_out, row_lse

    def end_key(self, item: Item, row: Int32) -> Int32:
        """The position after the last that a tile row sees."""
        token, _ = divide(row, self.by.box_heads)
        return self.mask.end_key(item.position + token, item.end)

    def rows_seeing(self, item: Item, key: Int32) -> tuple[Int32, Int32]:
        """The first tile row that sees the key at a position, and the one after the last."""
        first, end = self.mask.queries_seeing(key, item.position, self.box_tokens)
        return first * self.box_heads, end * self.box_heads

    def prefetch_tables(self) -> None:
        """Ask L2 for what the walk will read. Every warp calls this, as its first step.

        The first load of keys waits for all the lengths and then for the table. The worker's place
        in an even batch is a guess at its request, and each warp takes one of those around it.
        """
        requests = self.queries.requests
        of_thread = cutlass.min(cute.arch.thread_idx()[0] * _SECTOR_LENGTHS, requests - 1)
        self.keys.prefetch_length(of_thread)
        self.queries.starts.prefetch((of_thread,))

        team, _ = divide(self.worker, self.by.team_size)
        per_team, _ = divide(requests << _GUESS_BITS, self.by.teams)
        guess = team * per_team >> _GUESS_BITS
        request = cutlass.max(guess - _REQUESTS_BEFORE_GUESS, 0) + cute.arch.warp_idx()
        cutlass.if_generate(request < requests, partial(self.keys.prefetch, request))

    def any_keys(self) -> tuple[KeyRange, Int32, Int32]:
        """A request, a position and a KV head that some worker will read. It takes no search.

        Each team names a request of its own, or else an even share of one.
        """
        team, member = divide(self.worker, self.by.team_size)
        requests = cutlass.min(self.queries.requests, self.teams)
        request, share = divide(team * requests, self.by.teams)
        sequence = self.keys.sequence(request)
        first_key = self.mask.first_key(sequence.end - 1)
        keys_a_share, _ = divide(sequence.end - first_key, self.by.teams)
        return sequence, first_key + share * keys_a_share, cutlass.min(member, self.kv_heads - 1)

    # The walk over a team's ticks, which one warp of each CTA makes.

    def publish(self, items: Items) -> None:
        """Hand each of the worker's items to the other roles. This is a planner warp's role."""
        self.for_each_item(items.publish)
        items.close()

    def for_each_item(self, work: Callable[[Item], None], may_be_early: bool = False) -> None:
        """Run `work` on the worker's items, and tell the merge which row tile it continues.

        If the warp `may_be_early`, it has perhaps not made its PDL wait, which `work` then does.
        """
        replace(self, queries=self.queries.surveyed())._walk(work, may_be_early)

    @cute.jit
    def _walk(
        self, work: cutlass.Constexpr[Callable[[Item], None]], may_be_early: cutlass.Constexpr[bool]
    ) -> None:
        team, member = divide(self.worker, self.by.team_size)
        first_request, first_tick, team_ticks = find_start(
            self._ticks_of, self.queries.spans, team, self.by.teams, self.least_ticks
        )
        cursor = Registers.holding(first_request, first_tick, team_ticks)
        has_record = Registers.holding(Int32(0))
        # Each round takes what the team has of one pass, or steps over a request without tokens.
        while self._has_ticks_left(cursor):
            index, tick, ticks_left = cursor.get()
            request = self._request(index)
            pass_ticks = self._pass_ticks(request.key_ticks)
            pass_index, tick_in_pass = divide_unless(tick < pass_ticks, (0, tick), tick, pass_ticks)
            row_tile = pass_index * self.team_size + member
            taken = cutlass.min(cutlass.min(pass_ticks - tick_in_pass, ticks_left), request.ticks)
            has_rows = row_tile < request.row_tiles * self.kv_heads
            if has_rows & self._makes_item(request, tick_in_pass, taken):
                start_tick = self._if_unsplit(0, otherwise=tick_in_pass)
                end_tick = self._if_unsplit(request.key_ticks, otherwise=tick_in_pass + taken)
                item = self._item(request, row_tile, start_tick, end_tick, team_ticks)
                work(item)
                if item.is_first_split == 0:
                    self._announce(self._record(item, tick_in_pass, team_ticks))
                    has_record.set(Int32(1))
            ends_request = tick + taken == request.ticks
            next_index = index + Int32(ends_request)
            next_tick = Int32(select_(ends_request, 0, tick + taken))
            cursor.set(next_index, next_tick, ticks_left - taken)
        # The merge reads every worker's record, and the scratch is not initialised.
        if has_record.get()[0] == 0:
            if cutlass.const_expr(may_be_early):
                pdl.wait_for_inputs()  # there may have been no item
            self._announce(None)

    def _has_ticks_left(self, cursor: Registers) -> Boolean:
        index, _, ticks_left = cursor.get()
        return (index < self.queries.spans) & (ticks_left > 0)

    def _makes_item(self, request: _Request, tick_in_pass: Int32, taken: Int32) -> Boolean:
        # A row tile without keys is an item too, since its rows must still be written.
        has_keys = tick_in_pass < cutlass.max(request.key_ticks, 1)
        ends_pass = tick_in_pass + taken == self._pass_ticks(request.key_ticks)
        return self._if_unsplit(Int32(ends_pass), otherwise=Int32(has_keys)) != 0

    def _if_unsplit(self, value: int | Int32, otherwise: Int32) -> Int32:
        if self.unsplit is None:
            return otherwise
        return Int32(select_(self.unsplit != 0, value, otherwise))

    @property
    def _tick_keys(self) -> Int32:
        return Int32(1) << self.log2_tick_keys

    @property
    def _origin_alignment(self) -> Int32:
        """A TMA box, so that no box crosses a page. An unsplit pass starts on a whole tick."""
        if self.unsplit is None:
            return self.keys.box_rows
        return Int32(select_(self.unsplit != 0, self._tick_keys, self.keys.box_rows))

    def _pass_ticks(self, key_ticks: Int32) -> Int32:
        return key_ticks + Int32(select_(key_ticks < self.hiding_ticks, self.epilogue_ticks, 0))

    def _ticks_of(self, index: Int32) -> Int32:
        return self._request(index).ticks

    def _request(self, index: Int32) -> _Request:
        span, sequence = self.queries.request(self.keys, index)
        # Keys before the first token's window cost no ticks.
        first_key = self.mask.first_key(sequence.end - span.count)
        origin = first_key & -self._origin_alignment
        key_ticks = (sequence.end - origin + self._tick_keys - 1) >> self.log2_tick_keys
        row_tiles = ceil_div(span.count, self.by.box_tokens) * self.head_tiles
        passes = ceil_div(row_tiles * self.kv_heads, self.by.team_size)
        return _Request(
            span=span,
            sequence=sequence,
            origin=origin,
            key_ticks=key_ticks,
            row_tiles=row_tiles,
            ticks=passes * self._pass_ticks(key_ticks),
        )

    def _item(
        self,
        request: _Request,
        row_tile: Int32,
        first_tick: Int32,
        end_tick: Int32,
        team_ticks: Int32,
    ) -> Item:
        """A row tile against some ticks of its pass, less the key tiles that none of it sees."""
        has_one_tile = request.row_tiles == 1
        kv_head, tile_in_kv_head = divide_unless(
            has_one_tile, (row_tile, 0), row_tile, request.row_tiles
        )
        token_tile, head_tile = divide(tile_in_kv_head, self.by.head_tiles)
        token = token_tile * self.box_tokens
        head = head_tile * self.box_heads
        tokens = cutlass.min(request.span.count - token, self.box_tokens)
        length = request.sequence.end
        position = length - request.span.count + token

        first_seen = self.mask.first_key(position)
        tick_keys = self._tick_keys
        keys_of_earlier_splits = first_tick * tick_keys
        unseen_keys = (first_seen - request.origin) & -tick_keys
        start = request.origin + cutlass.max(keys_of_earlier_splits, unseen_keys)
        end_seen = self.mask.end_key(position + tokens - 1, length)
        return Item(
            tokens=tokens,
            start=start,
            end=cutlass.min(end_seen, request.origin + end_tick * tick_keys),
            begin=first_seen,
            request=request.sequence.request,
            base=request.sequence.base,
            kv_head=kv_head,
            position=position,
            batch=request.span.batch,
            token=request.span.first + token,
            head=kv_head * self.group + head,
            heads=cutlass.min(self.group - head, self.box_heads),
            is_first_split=Int32(first_tick == 0),
            later_splits=ceil_div(cutlass.max(request.key_ticks - end_tick, 0), team_ticks),
        )

    def _record(self, item: Item, first_tick: Int32, team_ticks: Int32) -> SplitRecord:
        earlier_splits = ceil_div(first_tick, team_ticks)
        return SplitRecord(
            tokens=item.tokens,
            box_heads=self.box_heads,
            heads=item.heads,
            earlier_splits=earlier_splits,
            split_count=earlier_splits + 1 + item.later_splits,
            batch=item.batch,
            token=item.token,
            head=item.head,
        )

    def _announce(self, record: SplitRecord | None) -> None:
        """Write the worker's record for the merge, from one thread of its first CTA."""
        is_first_lane = cute.arch.lane_idx() == 0
        is_first_cta = cute.arch.block_idx()[0] == self.worker << self.log2_worker_ctas
        is_writer = is_first_lane & is_first_cta
        cutlass.if_generate(is_writer, partial(self.splits.announce, self.worker, record))
