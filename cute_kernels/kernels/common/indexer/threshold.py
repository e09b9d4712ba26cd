"""Finds a threshold that a wanted number of a CTA's values reach, and lists those that do.

The values are in registers, as vectors of four. Their order is by warp, then vector, then lane, so
that a warp's loads are contiguous. They are finite, or -inf where there is none.

A round counts the values that reach a pivot, which takes one barrier and no atomics. The next pivot
comes from a secant through the logarithms of the last two counts, which are nearly linear in the
tail of most distributions. Late rounds bisect the floats' bits, so any values take under 50.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Uint32, if_generate, select_

from cute_kernels.kernels.common.indexer.scores import LOWEST, PADDING
from cute_kernels.pipelines import floats
from cute_kernels.pipelines.barriers import sync_all
from cute_kernels.pipelines.memory import WORD_BYTES, Registers, load_shared, store_shared_if
from cute_kernels.pipelines.reduce import running_sums

WARP_SIZE = cute.arch.WARP_SIZE
VECTOR = 4
ENTRY_BYTES = 2 * WORD_BYTES  # of the list: a value, and its index in its level

_SECANT_ROUNDS = 12
_ALL_BUT_SIGN = 0x7FFFFFFF
_COUNT_BITS = 8  # hold a warp's count in one vector, so that a word scans four vectors
_LIST_ONE = (
    "setp.ge.f32 p, {$r%d}, {$r1}; @p st.shared.v2.b32 [at], { {$r%d}, {$r%d} }; "
    f"@p add.s32 at, at, {ENTRY_BYTES}; "
)


@dataclass(frozen=True)
class Exchange:
    """Shows every warp of the CTA one word from each. Two boxes in turn need only one barrier."""

    BYTES = 2 * WARP_SIZE * WORD_BYTES

    address: Int32
    warps: int
    box: Registers

    def trade(self, word: Int32, spare: int) -> Int32:
        """Give lane w the word of warp w, and further lanes `spare`."""
        lane = cute.arch.lane_idx()
        (box,) = self.box.get()
        self.box.set(box ^ (self.BYTES // 2))
        words = self.address + box
        store_shared_if(lane == 0, words + cute.arch.warp_idx() * WORD_BYTES, word)
        sync_all()
        loaded = load_shared(words + (lane & (self.warps - 1)) * WORD_BYTES, Int32)
        return Int32(select_(lane < self.warps, loaded, spare))

    def count(self, own: Int32) -> Int32:
        """Give lane w the sum over warp w."""
        return self.trade(_warp_sum(own), spare=0)

    def largest(self, own: Float32) -> Float32:
        in_warp = cute.arch.warp_redux_sync(_ordinal(own), "max")
        by_warp = self.trade(in_warp, spare=-_ALL_BUT_SIGN)
        return _from_ordinal(cute.arch.warp_redux_sync(by_warp, "max"))


class Point(NamedTuple):
    """A pivot, and log2 of how many values reach it."""

    pivot: Float32
    log_count: Float32

    @classmethod
    def of(cls, pivot: Float32, count: Int32) -> "Point":
        return cls(pivot, cute.math.log2(Float32(count) + 0.5, fastmath=True))

    def towards(self, other: "Point", count: Int32) -> Float32:
        """Return where the line through both points has this count. It may be NaN."""
        slope = (self.pivot - other.pivot) * cute.arch.rcp_approx(self.log_count - other.log_count)
        return self.pivot + (Point.of(self.pivot, count).log_count - self.log_count) * slope


@dataclass(frozen=True, kw_only=True)
class Wanted:
    least: Int32  # values that must reach the threshold
    most: int | Int32
    aim: Int32


@dataclass(frozen=True)
class Candidates:
    exchange: Exchange
    values: Registers
    has_values: Boolean  # the same for a whole warp. One without any only joins the barriers
    counts: Registers  # for each of the thread's vectors, at the last pivot
    warp_counts: Registers  # lane w has that of warp w

    @classmethod
    def of(cls, exchange: Exchange, values: Registers, has_values: Boolean) -> "Candidates":
        counts = Registers.holding(*[Int32(0)] * (values.count // VECTOR))
        return cls(exchange, values, has_values, counts, Registers.holding(Int32(0)))

    def find_threshold(
        self, wanted: Wanted, bound: Float32, top: Float32, guess: Float32, known: Point
    ) -> tuple[Float32, Int32]:
        """Return a threshold, and how many values reach it. Every thread of the CTA calls this.

        At least `wanted.least` values reach `bound`, and none exceeds `top`. If too many tie at the
        threshold, the later ones are dropped.
        """
        # The least wanted reach `low`. Only `above`, which are fewer, reach `high`.
        bracket = Registers.holding(_ordinal(bound), _ordinal(top) + 1, Int32(0))
        pivots = Registers.holding(guess, *known)
        progress = Registers.holding(Int32(0), Int32(0))  # the rounds, and the last count

        def choose_pivot(pivot: Float32, count: Int32) -> None:
            low, high, above = bracket.get()
            is_low = count > wanted.most
            low = Int32(select_(is_low, _ordinal(pivot), low))
            high = Int32(select_(is_low, high, _ordinal(pivot)))
            above = Int32(select_(is_low, above, count))
            bracket.set(low, high, above)

            point = Point.of(pivot, count)
            secant = point.towards(Point(*pivots.get()[1:]), wanted.aim)
            pivots.set(_within(low, high, top, secant, progress.get()[0]), *point)

            def drop_ties() -> None:
                self._drop_ties(_from_ordinal(low), kept=wanted.least - above)
                pivots.set(_from_ordinal(low))

            if_generate(low + 1 >= high, drop_ties)

        def run_round() -> Boolean:
            pivot = pivots.get()[0]
            count = self._count(pivot)
            progress.set(progress.get()[0] + 1, count)
            misses = (count < wanted.least) | (count > wanted.most)
            if_generate(misses, lambda: choose_pivot(pivot, count))
            return misses

        repeat_while(run_round)
        return pivots.get()[0], progress.get()[1]

    def write_list(self, threshold: Float32, indices: Sequence[Int32], address: Int32) -> None:
        """List, in order, the values that reach what `find_threshold` returned, with their indices.

        The search's barriers have ordered this after all reads of the old list.
        """
        values = [value.bitcast(Int32) for value in self.values.get()]
        steps = "".join(_LIST_ONE % (2 + i, 2 + i, 2 + VECTOR + i) for i in range(VECTOR))
        code = "{ .reg .pred p; .reg .b32 at; mov.b32 at, {$r0}; " + steps + "}"

        def write() -> None:
            places = _places(self.counts.get(), self.warp_counts.get()[0])
            for place, own, own_indices in zip(
                places, _vectors(values), _vectors(indices), strict=True
            ):
                operands = [address + place * ENTRY_BYTES, threshold, *own, *own_indices]
                cute.arch.inline_ptx(code, read_only_args=operands)

        if_generate(self.has_values, write)
        sync_all()

    def _count(self, pivot: Float32) -> Int32:
        def count_own() -> None:
            # The sum is negative just where a value is below the pivot. If both are zeros it is +0,
            # since 0 - pivot is.
            differences = floats.add(self.values.get(), Float32(0) - pivot)
            signs = [Int32(each.bitcast(Uint32) >> 31) for each in differences]
            self.counts.set(*[VECTOR - sum(own) for own in _vectors(signs)])

        if_generate(self.has_values, count_own)
        warp_counts = self.exchange.count(sum(self.counts.get()))
        self.warp_counts.set(warp_counts)
        return _warp_sum(warp_counts)

    def _drop_ties(self, tie: Float32, kept: Int32) -> None:
        """Keep only the first so many of the values that equal `tie`."""
        vectors = _vectors(self.values.get())
        counts = [sum(Int32(value == tie) for value in own) for own in vectors]
        places = _places(counts, self.exchange.count(sum(counts)))
        values = []
        for place, own in zip(places, vectors, strict=True):
            for value in own:
                values.append(Float32(select_((value == tie) & (place >= kept), PADDING, value)))
                place = place + Int32(value == tie)
        self.values.set(*values)


@cute.jit
def repeat_while(step: Constexpr[Callable[[], Boolean]]) -> None:
    """Run `step` once, and again for as long as it returns true."""
    goes_on = Boolean(True)
    while goes_on:
        goes_on = step()


def _within(low: Int32, high: Int32, top: Float32, secant: Float32, rounds: Int32) -> Float32:
    """Return a pivot strictly between two ordinals: the secant's, or else a midpoint."""
    bottom = _from_ordinal(low)
    ceiling = _from_ordinal(high)
    # Until some pivot has been too low, step down by as much again as the search has come.
    midpoint = Float32(select_(bottom > LOWEST, 0.5 * bottom + 0.5 * ceiling, 2 * ceiling - top))
    guess = Float32(select_((bottom < secant) & (secant < ceiling), secant, midpoint))
    ordinal = Int32(select_(rounds < _SECANT_ROUNDS, _ordinal(guess), (low >> 1) + (high >> 1)))
    return _from_ordinal(cutlass.max(cutlass.min(ordinal, high - 1), low + 1))


def _places(counts: Sequence[Int32], warp_counts: Int32) -> list[Int32]:
    """Return how many of the counted values come before each of the thread's vectors."""
    is_earlier = cute.arch.lane_idx() < cute.arch.warp_idx()
    before_vector = _warp_sum(Int32(select_(is_earlier, warp_counts, 0)))
    mask = (1 << _COUNT_BITS) - 1
    places = []
    for four in _vectors(counts):
        packed = sum(count << (_COUNT_BITS * i) for i, count in enumerate(four))
        (up_to_lane,) = running_sums(packed)
        totals = cute.arch.shuffle_sync(up_to_lane, WARP_SIZE - 1)
        for shift in range(0, _COUNT_BITS * len(four), _COUNT_BITS):
            places.append(before_vector + (((up_to_lane - packed) >> shift) & mask))
            before_vector = before_vector + ((totals >> shift) & mask)
    return places


def _vectors(values: Sequence[cutlass.Numeric]) -> list[Sequence[cutlass.Numeric]]:
    return [values[first : first + VECTOR] for first in range(0, len(values), VECTOR)]


def _warp_sum(value: Int32) -> Int32:
    return cute.arch.warp_redux_sync(value, "add")


def _ordinal(value: Float32) -> Int32:
    """Number the floats in their order, with both zeros as 0."""
    bits = value.bitcast(Int32)
    return Int32(select_(bits < 0, -(bits & _ALL_BUT_SIGN), bits))


def _from_ordinal(ordinal: Int32) -> Float32:
    return Int32(select_(ordinal < 0, -ordinal | ~_ALL_BUT_SIGN, ordinal)).bitcast(Float32)
