"""Finds a threshold that a wanted number of a team's values reach, and stores those that do.

The values are in registers, as vectors of four. Their order is by warp, then vector, then lane, so
that a warp's loads are contiguous. They are finite, or -inf where there is none.

A round counts the values that reach a pivot, which takes one trade and no atomics. The next pivot
comes from a secant through the logarithms of the last two counts, which are nearly linear in the
tail of most distributions. Late rounds bisect the floats' bits, so no values take more than 50.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Numeric, Uint32, if_generate, select_

from cute_kernels.kernels.common.indexer.passing import VECTOR, Passing
from cute_kernels.kernels.common.indexer.scores import LOWEST, PADDING
from cute_kernels.kernels.common.indexer.team import Team
from cute_kernels.pipelines import floats
from cute_kernels.pipelines.memory import Registers
from cute_kernels.pipelines.reduce import running_sums

WARP_SIZE = cute.arch.WARP_SIZE

_SECANT_ROUNDS = 16
_ALL_BUT_SIGN = 0x7FFFFFFF
_NO_ORDINAL = 0x7FFFFFFF  # above that of any number
# The least of n warps' maxima is reached by about n (ln n + 0.58) values, whatever their spread.
_ABOVE_A_WARP = 3
_COUNT_BITS = 8  # hold a warp's count in one vector, so that a word scans four vectors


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

    def start(self, pivot: Float32, count: Int32) -> None:
        self.state.set(pivot, log_count(count))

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
    team: Team
    values: Registers
    has_values: Boolean  # the same for a whole warp. One without any only joins the trades
    signs: Registers  # for each of the thread's vectors, at the last pivot: see `_sum_of_signs`
    warp_counts: Registers  # lane w has that of warp w

    @classmethod
    def of(cls, team: Team, values: Registers, has_values: Boolean) -> "Candidates":
        signs = Registers.holding(*[Int32(0)] * (values.count // VECTOR))
        return cls(team, values, has_values, signs, Registers.holding(Int32(0)))

    def survey(self, secant: Secant) -> tuple[Float32, Float32]:
        """Return the top value and a first pivot, and give the secant a point to start from.

        The pivot is the least of the threads' maxima, which a tenth to a quarter of the values
        reach. Like the secant's point it goes by ranks, so a few outliers cannot move it.
        """
        values = self.values.get()
        own = largest(values)
        has_enough = (own > LOWEST) & ((values[-1] > PADDING) | (self.team.warp == 0))
        bid = Int32(select_(has_enough, _ordinal(own), _NO_ORDINAL))
        tops, bids = self.team.trade([_warp_max(_ordinal(own)), _warp_min(bid)])

        has_bid = (bids != _NO_ORDINAL) & (cute.arch.lane_idx() < self.team.warps)
        top = _warp_max(tops)
        least_top = cutlass.min(_warp_min(Int32(select_(has_bid, tops, _NO_ORDINAL))), top)
        secant.start(_from_ordinal(least_top), _ABOVE_A_WARP * _warp_sum(Int32(has_bid)))
        return _from_ordinal(top), _from_ordinal(cutlass.min(_warp_min(bids), top))

    def find_threshold(
        self, wanted: Wanted, bound: Float32, top: Float32, guess: Float32, secant: Secant
    ) -> tuple[Float32, Int32]:
        """Return a threshold, and how many values reach it. Every thread of the team calls this.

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

    def store_passing(
        self, threshold: Float32, firsts: Sequence[Int32], store: Callable[[Passing], None]
    ) -> None:
        """Store, in order, the numbers of the values that reach what `find_threshold` returned.

        `firsts` has the number of each vector's first value.
        """

        def store_all() -> None:
            counts = [VECTOR - _negatives(signs) for signs in self.signs.get()]
            places = _places(self.team, counts, self.warp_counts.get()[0])
            for place, first, own in zip(places, firsts, _vectors(self.values.get()), strict=True):
                store(Passing(own, threshold, first, place))

        if_generate(self.has_values, store_all)

    def _count(self, pivot: Float32) -> Int32:
        own = Registers.holding(Int32(0))
        self.signs.set(*[Int32(0)] * self.signs.count)  # which frees the last round's registers

        def count_own() -> None:
            signs = self._signs(pivot)
            self.signs.set(*signs)
            own.set(self.values.count - _negatives(sum(signs)))

        if_generate(self.has_values, count_own)
        warp_counts = self.team.count(own.get()[0])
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
        places = _places(self.team, counts, self.team.count(sum(counts)))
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


def largest(values: Sequence[Float32]) -> Float32:
    """As a tree of threes, since one instruction may take three."""
    while len(values) > 1:
        threes = (values[first : first + 3] for first in range(0, len(values), 3))
        values = [reduce(cute.arch.fmax, three) for three in threes]
    return values[0]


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


def _places(team: Team, counts: Sequence[Int32], warp_counts: Int32) -> list[Int32]:
    """Return how many of the counted values come before each of the thread's vectors."""
    is_earlier = cute.arch.lane_idx() < team.warp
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


def _warp_min(value: Int32) -> Int32:
    return cute.arch.warp_redux_sync(value, "min")


def _warp_max(value: Int32) -> Int32:
    return cute.arch.warp_redux_sync(value, "max")


def _ordinal(value: Float32) -> Int32:
    """Number the floats in their order, with both zeros as 0."""
    bits = value.bitcast(Int32)
    return Int32(select_(bits < 0, -(bits & _ALL_BUT_SIGN), bits))


def _from_ordinal(ordinal: Int32) -> Float32:
    return Int32(select_(ordinal < 0, -ordinal | ~_ALL_BUT_SIGN, ordinal)).bitcast(Float32)
