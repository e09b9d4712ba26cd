"""Finds a threshold that a wanted number of a CTA's values reach, and lists those that do.

The values are in registers, as vectors of four. Their order is by warp, then vector, then lane, so
that a warp's loads are contiguous. They are finite, or -inf where there is none.

A round counts the values that reach a pivot, which takes one barrier and no atomics. The next pivot
comes from a secant through the logarithms of the last two counts, which are nearly linear in the
tail of most distributions. Late rounds bisect the floats' bits, so no values take more than 50.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Numeric, Uint32, if_generate, select_

from cute_kernels.kernels.common.indexer.scores import LOWEST, PADDING
from cute_kernels.pipelines import floats
from cute_kernels.pipelines.barriers import sync_all
from cute_kernels.pipelines.memory import (
    WORD_BYTES,
    Registers,
    load_shared,
    store_shared_if,
    vector,
)
from cute_kernels.pipelines.reduce import running_sums

WARP_SIZE = cute.arch.WARP_SIZE
VECTOR = 4

_SECANT_ROUNDS = 16
_ALL_BUT_SIGN = 0x7FFFFFFF
_COUNT_BITS = 8  # hold a warp's count in one vector, so that a word scans four vectors

# It takes the list's address, the threshold, the first index and the four values.
_LIST_VECTOR = (
    "{ .reg .pred p; .reg .b32 at, index; mov.b32 at, {$r0}; "
    + "".join(
        f"setp.ge.f32 p, {{$r{3 + i}}}, {{$r1}}; add.s32 index, {{$r2}}, {i}; "
        f"@p st.shared.b32 [at], index; @p add.s32 at, at, {WORD_BYTES}; "
        for i in range(VECTOR)
    )
    + "}"
)


@dataclass(frozen=True)
class Exchange:
    """Shows every warp of the CTA a word or two from each. Two boxes in turn take one barrier."""

    BYTES = 2 * WARP_SIZE * WORD_BYTES  # for 16 warps

    address: Int32
    warps: int
    box: Registers

    def count(self, own: Int32) -> Int32:
        """Give lane w the sum over warp w, and further lanes zero."""
        (count,) = self._trade([_warp_sum(own)])
        return Int32(select_(cute.arch.lane_idx() < self.warps, count, 0))

    def largest(self, *own: Float32) -> list[Float32]:
        by_warp = self._trade([cute.arch.warp_redux_sync(_ordinal(each), "max") for each in own])
        return [_from_ordinal(cute.arch.warp_redux_sync(each, "max")) for each in by_warp]

    def _trade(self, words: Sequence[Int32]) -> Sequence[Int32]:
        lane = cute.arch.lane_idx()
        size = len(words) * WORD_BYTES
        (box,) = self.box.get()
        self.box.set(box ^ (self.BYTES // 2))
        store_shared_if(lane == 0, self.address + box + cute.arch.warp_idx() * size, vector(words))
        sync_all()
        at = self.address + box + (lane & (self.warps - 1)) * size
        return load_shared(at, Int32, len(words)).to_elements()


class Wanted(NamedTuple):
    """How many values must reach the threshold."""

    least: Int32
    most: Int32
    aim: Int32


@dataclass(frozen=True)
class Secant:
    """A line through the last two pivots, against log2 of their counts."""

    state: Registers  # the last pivot, its logarithm, and the slope

    @classmethod
    def unknown(cls) -> "Secant":
        return cls(Registers.holding(*[Float32(0)] * 3))

    def start(self, top: Float32) -> None:
        self.state.set(top, log_count(Int32(1)))

    def add(self, pivot: Float32, count: Int32) -> None:
        """Equal counts keep the slope that was known, and so does a forgotten point."""
        last_pivot, last_log, slope = self.state.get()
        log = log_count(count)
        rise = log - last_log
        new_slope = (pivot - last_pivot) * cute.arch.rcp_approx(rise)
        slope = Float32(select_(cute.math.absf(rise) > 0, new_slope, slope))
        self.state.set(pivot, log, slope)

    def pivot_for(self, log: Float32) -> Float32:
        """It may be NaN."""
        last_pivot, last_log, slope = self.state.get()
        return last_pivot + (log - last_log) * slope

    def forget_point(self) -> None:
        self.state.set(Float32(0), Float32(float("nan")))


def log_count(count: Int32) -> Float32:
    code = "lg2.approx.ftz.f32 {$w0}, {$r0};"
    shifted = Float32(count) + 0.5  # so that zero has one
    return cute.arch.inline_ptx(code, write_only_types=[Float32], read_only_args=[shifted])


@dataclass(frozen=True)
class Candidates:
    exchange: Exchange
    values: Registers
    has_values: Boolean  # the same for a whole warp. One without any only joins the barriers
    signs: Registers  # for each of the thread's vectors, at the last pivot: see `_sum_of_signs`
    warp_counts: Registers  # lane w has that of warp w

    @classmethod
    def of(cls, exchange: Exchange, values: Registers, has_values: Boolean) -> "Candidates":
        signs = Registers.holding(*[Int32(0)] * (values.count // VECTOR))
        return cls(exchange, values, has_values, signs, Registers.holding(Int32(0)))

    def find_threshold(
        self, wanted: Wanted, bound: Float32, top: Float32, guess: Float32, secant: Secant
    ) -> tuple[Float32, Int32]:
        """Return a threshold, and how many values reach it. Every thread of the CTA calls this.

        At least `wanted.least` values reach `bound`, and none exceeds `top`. The guess is finite.
        If too many tie at the threshold, the later ones are dropped.
        """
        # The least wanted reach `low`. Only those that are `above`, which are fewer, reach `high`.
        bracket = Registers.holding(bound, _from_ordinal(_ordinal(top) + 1))
        above = Registers.holding(Int32(0))
        next_pivot = Registers.holding(guess)
        found = Registers.holding(guess)
        progress = Registers.holding(Int32(0), Int32(0))  # the rounds, and the last count
        aim = log_count(wanted.aim)

        def bisect() -> None:
            low, high = (_ordinal(end) for end in bracket.get())
            next_pivot.set(_from_ordinal(cutlass.max((low >> 1) + (high >> 1), low + 1)))
            if_generate(low + 1 >= high, drop_ties)

        def drop_ties() -> None:
            tie, beyond = bracket.get()
            self._drop_ties(tie, beyond, kept=wanted.least - above.get()[0])
            next_pivot.set(tie)

        def run_round() -> Boolean:
            (pivot,) = next_pivot.get()
            count = self._count(pivot)
            rounds = progress.get()[0] + 1
            progress.set(rounds, count)
            found.set(pivot)

            is_low = count >= wanted.least
            low, high = bracket.get()
            low = Float32(select_(is_low, pivot, low))
            high = Float32(select_(is_low, high, pivot))
            bracket.set(low, high)
            above.set(Int32(select_(is_low, above.get()[0], count)))
            secant.add(pivot, count)
            next_pivot.set(_within(low, high, top, secant.pivot_for(aim)))

            misses = (count < wanted.least) | (count > wanted.most)
            if_generate(misses & (rounds >= _SECANT_ROUNDS), bisect)
            return misses

        repeat_while(run_round)
        return found.get()[0], progress.get()[1]

    def write_list(self, threshold: Float32, firsts: Sequence[Int32], address: Int32) -> None:
        """List, in order, the indices of the values that reach what `find_threshold` returned.

        `firsts` has the index of each vector's first value. The search's barriers have ordered this
        after all reads of the old list.
        """

        def write() -> None:
            counts = [VECTOR - _negatives(signs) for signs in self.signs.get()]
            places = _places(counts, self.warp_counts.get()[0])
            for place, first, own in zip(places, firsts, _vectors(self.values.get()), strict=True):
                bits = [value.bitcast(Int32) for value in own]  # a float operand would cost a move
                operands = [address + place * WORD_BYTES, threshold, first, *bits]
                cute.arch.inline_ptx(_LIST_VECTOR, read_only_args=operands)

        if_generate(self.has_values, write)
        sync_all()

    def _count(self, pivot: Float32) -> Int32:
        own = Registers.holding(Int32(0))
        self.signs.set(*[Int32(0)] * self.signs.count)  # which frees the last round's registers

        def count_own() -> None:
            signs = self._signs(pivot)
            self.signs.set(*signs)
            own.set(self.values.count - _negatives(sum(signs)))

        if_generate(self.has_values, count_own)
        warp_counts = self.exchange.count(own.get()[0])
        self.warp_counts.set(warp_counts)
        return _warp_sum(warp_counts)

    def _signs(self, pivot: Float32) -> list[Int32]:
        # The sum is negative just where a value is below the pivot. If both are zeros it is +0,
        # since 0 - pivot is.
        differences = floats.add(self.values.get(), Float32(0) - pivot)
        return [_sum_of_signs(four) for four in _vectors(differences)]

    def _drop_ties(self, tie: Float32, beyond: Float32, kept: Int32) -> None:
        """Keep the first so many of the values that equal `tie`. `beyond` is the next float."""
        vectors = _vectors(self.values.get())
        # Comparisons would be shared with those below, and their results held in registers.
        pairs = zip(self._signs(beyond), self._signs(tie), strict=True)
        counts = [_negatives(with_ties - without) for with_ties, without in pairs]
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


def _within(low: Float32, high: Float32, top: Float32, guess: Float32) -> Float32:
    """Return the guess if it lies between the two, and otherwise about their midpoint."""
    # Until some pivot has been too low, step down by as much again as the search has come.
    step_down = cute.arch.fmax(2 * high - top, low)
    midpoint = Float32(select_(low > LOWEST, 0.5 * low + 0.5 * high, step_down))
    return Float32(select_((low < guess) & (guess < high), guess, midpoint))


def _sum_of_signs(four: Sequence[Float32]) -> Int32:
    """Return a word from which `_negatives` counts these values. Such words may be added first.

    One `prmt` fills the halves of a word with the signs of two values (§9.7.9.7).
    """
    code = "prmt.b32 {$w0}, {$r0}, {$r1}, 0xFFBB;"
    bits = [value.bitcast(Int32) for value in four]
    left, right = (
        cute.arch.inline_ptx(code, write_only_types=[Int32], read_only_args=pair)
        for pair in (bits[:2], bits[2:])
    )
    return left + right


def _negatives(signs: Int32) -> Int32:
    # With a in the low halves and b in the high ones, the word is -(a + 2^16 · (b - a)).
    return Int32(Uint32(signs * -0x20001) >> 16)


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


def _vectors(values: Sequence[Numeric]) -> list[Sequence[Numeric]]:
    return [values[first : first + VECTOR] for first in range(0, len(values), VECTOR)]


def _warp_sum(value: Int32) -> Int32:
    return cute.arch.warp_redux_sync(value, "add")


def _ordinal(value: Float32) -> Int32:
    """Number the floats in their order, with both zeros as 0."""
    bits = value.bitcast(Int32)
    return Int32(select_(bits < 0, -(bits & _ALL_BUT_SIGN), bits))


def _from_ordinal(ordinal: Int32) -> Float32:
    return Int32(select_(ordinal < 0, -ordinal | ~_ALL_BUT_SIGN, ordinal)).bitcast(Float32)
