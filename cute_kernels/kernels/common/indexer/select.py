"""The selector: a team (team.py) finds a row's best `topk` scores, exactly, and writes the slots.

If `topk` maxima reach some threshold, then so do `topk` of the values under them, and nothing under
another maximum is among the best. So the team descends the levels of scores.py with a list:

1. It starts at the lowest level that fits its registers: 24,576 values, for a `topk` of 2048.
2. It finds a threshold that at least `topk` values reach, but no more than the list holds.
3. It loads the eight values under each listed one, and repeats that on the level below.
4. With the scores it loads their pages. It finds exactly `topk`, and stores their slots.

Lists keep their order, and of values that tie at a threshold the first are kept. So the slots come
out by rising position, and the lower position wins a tie.

The scorer lets this kernel start only once all before it have ended. So after a scorer, a team
finds its row's request and length ahead of its PDL wait.
"""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, if_generate, select_

from cute_kernels.kernels.common.indexer.passing import NO_SLOTS, VECTOR, Passing
from cute_kernels.kernels.common.indexer.requests import Requests
from cute_kernels.kernels.common.indexer.scores import FAN, LOWEST, PADDING, Scores
from cute_kernels.kernels.common.indexer.team import (
    CLUSTER_CTAS,
    EXCHANGE_BYTES,
    ClusterTeam,
    CtaTeam,
    Team,
)
from cute_kernels.kernels.common.indexer.threshold import (
    Candidates,
    Secant,
    Wanted,
    largest,
    log_count,
    repeat_while,
)
from cute_kernels.kernels.common.paging import KeyRange
from cute_kernels.pipelines import pdl
from cute_kernels.pipelines.barriers import BarrierPool
from cute_kernels.pipelines.integers import ceil_div
from cute_kernels.pipelines.loops import lane_after, nonempty_range
from cute_kernels.pipelines.memory import WORD_BYTES, GlobalTensor, Registers, SharedLayout
from cute_kernels.runtime.launch import Launch

WARP_SIZE = cute.arch.WARP_SIZE
_THREAD_SLOTS = 4  # of the result, in a team of one CTA
_THREAD_ENTRIES = 6  # of the list, likewise. The eight values under each then take 48 registers
_MAX_WARPS = 16  # of an SM. More would leave a thread too few registers
MAX_TOPK = _MAX_WARPS * WARP_SIZE * _THREAD_SLOTS

_ENTRY_LANES = FAN // VECTOR  # that load the values under one entry
_LOG_GROWTH = 0.14  # of a count from one level to the next, which is about a tenth
_FOLDS = 8  # maxima that a thread makes at a time, so that their loads overlap
_PADDING_BITS = 0xFF800000


@dataclass(frozen=True)
class Selector:
    warps: int  # of a team
    ctas: int = 1
    name: str = "select_keys"

    @classmethod
    def of(cls, topk: int) -> "Selector":
        least_warps = cute.ceil_div(topk, WARP_SIZE * _THREAD_SLOTS)
        return cls(warps=max(1 << (least_warps - 1).bit_length(), 2))

    @classmethod
    def on_a_cluster(cls) -> "Selector":
        return cls(warps=WARP_SIZE, ctas=CLUSTER_CTAS)

    @property
    def threads(self) -> int:
        """Of a team."""
        return self.warps * WARP_SIZE

    @property
    def room(self) -> int:
        """The entries of the list."""
        return min(self.warps, _MAX_WARPS) * WARP_SIZE * _THREAD_ENTRIES

    @property
    def most_slots(self) -> int:
        return min(self.threads * _THREAD_SLOTS, MAX_TOPK)

    @property
    def shared(self) -> SharedLayout:
        barriers = {"barriers": BarrierPool.BYTES} if self.ctas > 1 else {}
        return SharedLayout({"list": self.room * WORD_BYTES, "boxes": EXCHANGE_BYTES, **barriers})

    def describe(self, arguments: Mapping[str, Any]) -> Launch:
        params = dict(arguments)
        params["requests"] = params["requests"].with_constant_lengths(params["follows_scorer"])
        return Launch(
            grid=(params.pop("rows") * self.ctas, 1, 1),
            threads=self.threads // self.ctas,
            params=params,
            shared_bytes=self.shared.size,
            cluster=self.ctas,
            blocks_per_sm=_MAX_WARPS * self.ctas // self.warps,
        )

    def run(self, params: Mapping[str, Any]) -> None:
        params["requests"].prefetch_lengths()
        team = self._team()
        pdl.let_next_kernel_start()
        if_generate(params["follows_scorer"] == 0, pdl.wait_for_inputs)
        _Row(self, team, **params).run()

    def _team(self) -> Team:
        shared = self.shared.addresses()
        if self.ctas == 1:
            return CtaTeam.create(self.warps, shared["list"], shared["boxes"])
        pool = BarrierPool(shared["barriers"])
        return ClusterTeam.create(self.room, shared["list"], shared["boxes"], pool)


@dataclass(frozen=True)
class _Row:
    kernel: Selector
    team: Team

    scores: Scores
    requests: Requests
    slots: GlobalTensor  # [row, topk]
    counts: GlobalTensor
    first_row: Int32
    follows_scorer: Int32
    topk: Int32
    page_size: Int32

    def run(self) -> None:
        row = self.first_row + self.team.row
        request, seen = self.requests.of_row(row)
        sequence = KeyRange(request, base=Int32(0), begin=Int32(0), end=seen)
        slots = self.slots.part((row,))
        pdl.wait_for_inputs()
        best, every = (partial(store, sequence, slots) for store in (self._best, self._every_key))
        if_generate(seen > self.topk, best, every)
        self.counts.store_bits_if(self.team.thread == 0, (row,), cutlass.min(seen, self.topk))

    def _every_key(self, sequence: KeyRange, slots: GlobalTensor) -> None:
        firsts = range(0, self.kernel.most_slots, self.kernel.threads)
        positions = [first + self.team.thread for first in firsts]
        entries = [self.requests.keys.entry(sequence, position) for position in positions]
        for position, entry in zip(positions, entries, strict=True):
            slot = self._slot(sequence, position, entry, otherwise=-1)
            slots.store_bits_if(position < self.topk, (position,), slot)

    def _slot(self, sequence: KeyRange, position: Int32, entry: Any, otherwise: int) -> Int32:
        place = self.requests.keys.place(sequence, position, entry=entry)
        return Int32(select_(place.exists, place.page * self.page_size + place.row, otherwise))

    def _best(self, sequence: KeyRange, slots: GlobalTensor) -> None:
        top_level, top_length = self._climb(sequence.end)
        entries = Registers.holding(ceil_div(top_length, FAN))
        limits = Registers.holding(Float32(LOWEST), Float32(0), Float32(0))  # bound, top, guess
        secant = Secant.unknown()

        for descent in nonempty_range(0, top_level + 1):
            is_top = descent == 0
            level = top_level - descent
            candidates, firsts = self._load_level(sequence, level, entries.get()[0], is_top)
            if_generate(is_top, partial(self._survey, sequence, candidates, limits, secant))

            roughly = self.topk + (self.topk >> 3)
            wanted = Wanted(
                least=self.topk,
                most=Int32(select_(level == 0, self.topk, self.kernel.room)),
                aim=Int32(select_(level == 0, self.topk, roughly)),
            )
            bound, top, guess = limits.get()
            threshold, count = candidates.find_threshold(wanted, bound, top, guess, secant)
            self._keep(partial(candidates.store_passing, threshold, firsts), level, slots)

            # The level below has nearly the same slope, and a few more values at each pivot.
            guess = secant.pivot_for(log_count(self.topk) - _LOG_GROWTH)
            secant.forget_point()
            limits.set(threshold, top, _at_most(cute.arch.fmax(guess, threshold), top))
            entries.set(count)

    def _keep(self, store_passing: Callable[..., None], level: Int32, slots: GlobalTensor) -> None:
        """The search's trades have ordered this after all reads of the old list."""

        def write_list() -> None:
            store_passing(self.team.add_to_list)
            self.team.sync()

        write_slots = partial(store_passing, partial(Passing.store_slots, row=slots))
        if_generate(level > 0, write_list, write_slots)

    def _climb(self, seen: Int32) -> tuple[Int32, Int32]:
        """Return the lowest level that fits the registers, and its length. Make it if need be."""
        most = self.kernel.room * FAN
        top = Registers.holding(Int32(0), seen)

        def climb_one() -> Boolean:
            level, length_below = top.get()
            length = ceil_div(length_below, FAN)
            # The scorer has written level 1.
            if_generate(level > 0, partial(self._write_maxima, level + 1, length))
            top.set(level + 1, length)
            return length > most

        if_generate(seen > most, lambda: repeat_while(climb_one))
        level, length = top.get()
        return level, length

    def _write_maxima(self, level: Int32, length: Int32) -> None:
        below = self._level(level - 1)
        padded_length = ceil_div(length, FAN) * FAN
        threads = self.kernel.threads
        for first in nonempty_range(0, length, _FOLDS * threads):
            indices = [first + i * threads + self.team.thread for i in range(_FOLDS)]
            loads = [
                [_load(below, index < length, index * FAN + i) for i in range(0, FAN, VECTOR)]
                for index in indices
            ]
            for index, (left, right) in zip(indices, loads, strict=True):
                maximum = largest([*left, *right])
                self._level(level).store_bits_if(index < padded_length, (index,), maximum)
        self.team.sync()

    def _load_level(
        self, sequence: KeyRange, level: Int32, entries: Int32, is_top: Boolean
    ) -> tuple[Candidates, list[Int32]]:
        """Load the values under the listed entries, or at the top under the first so many.

        Also returns the index of each vector's first value, or among the scores its slot.
        """
        lane = lane_after(level)
        warp_entries = self.kernel.room // self.kernel.warps
        warp_start = self.team.warp * warp_entries
        steps = range(0, warp_entries, WARP_SIZE // _ENTRY_LANES)
        own_entries = [warp_start + step + (lane >> 1) for step in steps]
        values = Registers.holding(*[Float32(PADDING)] * (len(steps) * VECTOR))
        firsts = Registers.holding(*[Int32(0)] * len(steps))

        def find(parent_of: Callable[[Int32], Int32]) -> None:
            firsts.set(*[parent_of(entry) * FAN + (lane & 1) * VECTOR for entry in own_entries])

        def load_values() -> None:
            pairs = zip(own_entries, firsts.get(), strict=True)
            loads = [_load(self._level(level), entry < entries, first) for entry, first in pairs]
            values.set(*itertools.chain(*loads))

        def load_scores() -> None:
            # A vector lies within a page. Past the list's end stands anything, so it is cut off.
            pairs = zip(own_entries, firsts.get(), strict=True)
            positions = [Int32(select_(entry < entries, first, 0)) for entry, first in pairs]
            pages = [self.requests.keys.entry(sequence, position) for position in positions]
            load_values()
            found = zip(positions, pages, strict=True)
            firsts.set(*[self._slot(sequence, *each, otherwise=NO_SLOTS) for each in found])

        def load() -> None:
            if_generate(is_top, partial(find, lambda entry: entry), partial(find, self.team.listed))
            if_generate(level > 0, load_values, load_scores)

        has_values = warp_start < entries
        if_generate(has_values, load)
        return Candidates.of(self.team, values, has_values), firsts.get()

    def _survey(
        self, sequence: KeyRange, candidates: Candidates, limits: Registers, secant: Secant
    ) -> None:
        self.requests.prefetch_pages(sequence.request, sequence.end, self.team.thread)
        limits.set(Float32(LOWEST), *candidates.survey(secant))

    def _level(self, level: Int32) -> GlobalTensor:
        return self.scores.level(self.team.row, level)


def _load(level: GlobalTensor, wanted: Boolean, index: Int32) -> list[Float32]:
    return list(level.load_if(wanted, (index,), VECTOR, otherwise=_PADDING_BITS).to_elements())


def _at_most(value: Float32, limit: Float32) -> Float32:
    return Float32(select_(value < limit, value, limit))
