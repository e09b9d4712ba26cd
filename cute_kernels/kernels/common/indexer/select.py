"""The selector: a CTA finds one row's best `topk` scores, exactly, and writes their slots.

If `topk` maxima reach some threshold, then so do `topk` of the values under them, and nothing under
another maximum is among the best. So the CTA descends the levels of scores.py with a list:

1. It starts at the lowest level that fits its registers: 24,576 values, for a `topk` of 2048.
2. It finds a threshold that at least `topk` values reach, but no more than the list holds.
3. It loads the eight values under each listed one, and repeats that on the level below.
4. Of the scores it lists exactly `topk`, and looks up their pages.

Lists keep their order, and of values that tie at a threshold the first are kept. So the slots come
out by rising position, and the lower position wins a tie.

The scorer lets this kernel start only once all before it have ended. So after a scorer, a CTA finds
its row's request and length ahead of its PDL wait.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, if_generate, select_

from cute_kernels.kernels.common.indexer.requests import Requests
from cute_kernels.kernels.common.indexer.scores import FAN, LOWEST, PADDING, Scores
from cute_kernels.kernels.common.indexer.threshold import (
    VECTOR,
    Candidates,
    Exchange,
    Secant,
    Wanted,
    log_count,
    repeat_while,
)
from cute_kernels.kernels.common.paging import KeyRange
from cute_kernels.pipelines import pdl
from cute_kernels.pipelines.barriers import sync_all
from cute_kernels.pipelines.integers import ceil_div
from cute_kernels.pipelines.loops import lane_after, nonempty_range
from cute_kernels.pipelines.memory import (
    WORD_BYTES,
    GlobalTensor,
    Registers,
    SharedLayout,
    load_shared,
)
from cute_kernels.runtime.launch import Launch

WARP_SIZE = cute.arch.WARP_SIZE
_THREAD_SLOTS = 4  # of the result
_THREAD_ENTRIES = 6  # of the list. The eight values under each then take 48 registers
_MAX_WARPS = 16  # more would leave a thread too few registers
MAX_TOPK = _MAX_WARPS * WARP_SIZE * _THREAD_SLOTS

_ENTRY_LANES = FAN // VECTOR  # that load the values under one entry
_LOG_GROWTH = 0.14  # of a count from one level to the next, which is about a tenth
_FOLDS = 8  # maxima that a thread makes at a time, so that their loads overlap
_PADDING_BITS = 0xFF800000


@dataclass(frozen=True)
class Selector:
    warps: int
    name: str = "select_keys"

    @classmethod
    def of(cls, topk: int) -> "Selector":
        least_warps = cute.ceil_div(topk, WARP_SIZE * _THREAD_SLOTS)
        return cls(warps=max(1 << (least_warps - 1).bit_length(), 2))

    @property
    def threads(self) -> int:
        return self.warps * WARP_SIZE

    @property
    def room(self) -> int:
        """The entries of the list."""
        return self.threads * _THREAD_ENTRIES

    @property
    def shared(self) -> SharedLayout:
        return SharedLayout({"list": self.room * WORD_BYTES, "exchange": Exchange.BYTES})

    def describe(self, arguments: Mapping[str, Any]) -> Launch:
        params = dict(arguments)
        params["requests"] = params["requests"].with_constant_lengths(params["follows_scorer"])
        return Launch(
            grid=(params.pop("rows"), 1, 1),
            threads=self.threads,
            params=params,
            shared_bytes=self.shared.size,
            blocks_per_sm=_MAX_WARPS // self.warps,
        )

    def run(self, params: Mapping[str, Any]) -> None:
        shared = self.shared.addresses()
        exchange = Exchange(shared["exchange"], self.warps, box=Registers.holding(Int32(0)))
        params["requests"].prefetch_lengths()
        pdl.let_next_kernel_start()
        if_generate(params["follows_scorer"] == 0, pdl.wait_for_inputs)
        _Row(self, exchange, shared["list"], **params).run()


@dataclass(frozen=True)
class _Row:
    kernel: Selector
    exchange: Exchange
    list_address: Int32

    scores: Scores
    requests: Requests
    slots: GlobalTensor  # [row, topk]
    counts: GlobalTensor
    first_row: Int32
    follows_scorer: Int32
    topk: Int32
    page_size: Int32

    def run(self) -> None:
        row = self.first_row + cute.arch.block_idx()[0]
        request, seen = self.requests.of_row(row)
        is_long = seen > self.topk
        pdl.wait_for_inputs()
        if_generate(is_long, lambda: self._list_best(request, seen))

        keys = self.requests.keys
        sequence = KeyRange(request, base=Int32(0), begin=Int32(0), end=seen)
        thread = cute.arch.thread_idx()[0]
        columns = [thread + i * self.kernel.threads for i in range(_THREAD_SLOTS)]
        listed = [self._listed_index(cutlass.min(column, self.topk - 1)) for column in columns]
        positions = [Int32(select_(is_long, *pair)) for pair in zip(listed, columns, strict=True)]
        entries = [keys.entry(sequence, position) for position in positions]
        for column, position, entry in zip(columns, positions, entries, strict=True):
            place = keys.place(sequence, position, entry=entry)
            slot = Int32(select_(place.exists, place.page * self.page_size + place.row, -1))
            self.slots.store_bits_if(column < self.topk, (row, column), slot)
        self.counts.store_bits_if(thread == 0, (row,), cutlass.min(seen, self.topk))

    def _list_best(self, request: Int32, seen: Int32) -> None:
        top_level, top_length = self._climb(seen)
        entries = Registers.holding(ceil_div(top_length, FAN))
        limits = Registers.holding(Float32(LOWEST), Float32(0), Float32(0))  # bound, top, guess
        secant = Secant.unknown()

        for descent in nonempty_range(0, top_level + 1):
            is_top = descent == 0
            level = top_level - descent
            candidates, firsts = self._load_level(level, entries.get()[0], is_top)
            if_generate(is_top, partial(self._survey, request, seen, candidates, limits, secant))

            roughly = self.topk + (self.topk >> 3)
            wanted = Wanted(
                least=self.topk,
                most=Int32(select_(level == 0, self.topk, self.kernel.room)),
                aim=Int32(select_(level == 0, self.topk, roughly)),
            )
            bound, top, guess = limits.get()
            threshold, count = candidates.find_threshold(wanted, bound, top, guess, secant)
            candidates.write_list(threshold, firsts, self.list_address)

            # The level below has nearly the same slope, and a few more values at each pivot.
            guess = secant.pivot_for(log_count(self.topk) - _LOG_GROWTH)
            secant.forget_point()
            limits.set(threshold, top, _at_most(cute.arch.fmax(guess, threshold), top))
            entries.set(count)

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
            indices = [first + i * threads + cute.arch.thread_idx()[0] for i in range(_FOLDS)]
            loads = [
                [_load(below, index < length, index * FAN + i) for i in range(0, FAN, VECTOR)]
                for index in indices
            ]
            for index, (left, right) in zip(indices, loads, strict=True):
                maximum = _largest([*left, *right])
                self._level(level).store_bits_if(index < padded_length, (index,), maximum)
        sync_all()

    def _load_level(
        self, level: Int32, entries: Int32, is_top: Boolean
    ) -> tuple[Candidates, list[Int32]]:
        """Load the values under the listed entries, or at the top under the first so many.

        Also returns the index of each vector's first value.
        """
        lane = lane_after(level)
        warp_entries = WARP_SIZE * _THREAD_ENTRIES
        warp_start = cute.arch.warp_idx() * warp_entries
        steps = range(0, warp_entries, WARP_SIZE // _ENTRY_LANES)
        values = Registers.holding(*[Float32(PADDING)] * (len(steps) * VECTOR))
        firsts = Registers.holding(*[Int32(0)] * len(steps))

        def load(parent_of: Callable[[Int32], Int32]) -> None:
            own_entries = [warp_start + step + (lane >> 1) for step in steps]
            firsts.set(*[parent_of(entry) * FAN + (lane & 1) * VECTOR for entry in own_entries])
            pairs = zip(own_entries, firsts.get(), strict=True)
            loads = [_load(self._level(level), entry < entries, first) for entry, first in pairs]
            values.set(*itertools.chain(*loads))

        has_values = warp_start < entries
        if_generate(has_values & is_top, partial(load, lambda entry: entry))
        if_generate(has_values & ~is_top, partial(load, self._listed_index))
        return Candidates.of(self.exchange, values, has_values), firsts.get()

    def _survey(
        self, request: Int32, seen: Int32, candidates: Candidates, limits: Registers, secant: Secant
    ) -> None:
        """Find the row's top score, and guess halfway between that and the least of a sample."""
        self.requests.prefetch_pages(request, seen)
        values = candidates.values.get()
        sample = [Float32(select_(value > LOWEST, -value, LOWEST)) for value in values[:VECTOR]]
        top, least_negated = self.exchange.largest(_largest(values), _largest(sample))
        guess = cute.arch.fmax(0.5 * top - 0.5 * least_negated, Float32(LOWEST))
        limits.set(Float32(LOWEST), top, _at_most(guess, top))
        secant.start(top)

    def _level(self, level: Int32) -> GlobalTensor:
        return self.scores.level(cute.arch.block_idx()[0], level)

    def _listed_index(self, entry: Int32) -> Int32:
        return load_shared(self.list_address + entry * WORD_BYTES, Int32)


def _load(level: GlobalTensor, wanted: Boolean, index: Int32) -> list[Float32]:
    return list(level.load_if(wanted, (index,), VECTOR, otherwise=_PADDING_BITS).to_elements())


def _largest(values: Sequence[Float32]) -> Float32:
    """As a tree of threes, since one instruction may take three."""
    while len(values) > 1:
        threes = (values[first : first + 3] for first in range(0, len(values), 3))
        values = [reduce(cute.arch.fmax, three) for three in threes]
    return values[0]


def _at_most(value: Float32, limit: Float32) -> Float32:
    return Float32(select_(value < limit, value, limit))
