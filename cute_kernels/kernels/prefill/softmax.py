"""Online softmax for a warpgroup in which each thread has one query row and all 128 keys of a tile.

Nothing crosses threads but votes on whether a warp needs the mask, or the rescale, at all.
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Numeric, Vector, select_

from cute_kernels.kernels.paging import MIN_PAGE_SIZE
from cute_kernels.kernels.prefill.config import KEYS
from cute_kernels.kernels.prefill.schedule import Row
from cute_kernels.kernels.softmax import NO_KEY_YET, SLACK, Logits, exp2, finish
from pipelines import tmem
from pipelines.integers import clamp
from pipelines.memory import Registers, vector

_CHAINS = 4  # independent maxima, which hide the ALU's latency
_WORD = 32  # keys in one word of the mask, and in one store of P


def probed_key(tile: int | Int32) -> Int32:
    """The key of a tile whose page this lane looks up. Lanes 0 to 7 between them meet every page."""
    return tile * KEYS + (cute.arch.lane_idx() * MIN_PAGE_SIZE & (KEYS - 1))


@dataclass(frozen=True)
class RowSoftmax:
    row: Row
    logits: Logits
    scores: Registers
    state: Registers  # the reference, and the sum of the probabilities

    @classmethod
    def start(cls, row: Row, logits: Logits) -> "RowSoftmax":
        scores = Registers.holding(*[Float32(0)] * KEYS)
        return cls(row, logits, scores, Registers.holding(Float32(NO_KEY_YET), Float32(0)))

    def read(self, slot: Int32, first_key: Int32, page_exists: Boolean) -> Float32:
        """Take a slot's scores, and raise the reference if need be. Returns the factor for the output so far."""
        self._make_linear(slot)
        parts = tmem.load([slot + column for column in range(0, KEYS, _WORD)], _WORD)
        self.scores.set(*(score for part in parts for score in part.to_elements()))
        self._mask(first_key, page_exists)
        (old, total), top = self.state.get(), _maximum(self.scores.get()) * self._scale
        reference = Float32(select_(top > old + SLACK, top, old))
        factor = exp2(old - reference)
        self.state.set(reference, total * factor)
        return factor

    def write(self, slot: Int32, dtype: type[Numeric]) -> None:
        """Put P over the first half of the scores."""
        scores, (reference, total), scale = self.scores.get(), self.state.get(), self._scale
        sums = total, Float32(0)
        for first in range(0, KEYS, _WORD):
            weights: list[Float32] = []
            for pair in zip(scores[first : first + _WORD : 2], scores[first + 1 : first + _WORD : 2], strict=True):
                weights += map(exp2, cute.arch.fma_packed_f32x2(pair, (scale, scale), (-reference, -reference)))
                sums = cute.arch.add_packed_f32x2(sums, tuple(weights[-2:]))
            tmem.store(slot + first // 2, vector(weights).to(dtype).bitcast(Int32), wait=first + _WORD == KEYS)
        self.state.set(reference, sums[0] + sums[1])

    def finish(self, sink: Float32) -> tuple[Float32, Float32]:
        reference, total = self.state.get()
        return finish(reference, total, sink)

    @property
    def _is_linear(self) -> Boolean:
        """Whether a logit is a positive multiple of its score, so that the maximum and -inf can be taken first."""
        return ~self.logits.has_cap & (self.logits.scale > 0)

    @property
    def _scale(self) -> Float32:
        return Float32(select_(self._is_linear, self.logits.scale, 1.0))

    @cute.jit
    def _make_linear(self, slot: Int32) -> None:
        """Turn the scores into logits where they lie, which keeps this rare case's code small."""
        if ~self._is_linear:
            for first in cutlass.range(0, KEYS, _WORD, unroll=1):
                logits = times(tmem.load([slot + first], _WORD)[0], self.logits.scale)
                if self.logits.has_cap:
                    logits = vector([self.logits.capped(x) for x in logits.to_elements()])
                tmem.store(slot + first, logits)

    @cute.jit
    def _mask(self, first_key: Int32, page_exists: Boolean) -> None:
        begin, end = self.row.first_key - first_key, self.row.end_key - first_key
        if ~cute.arch.vote_all_sync(page_exists & (begin <= 0) & (end >= KEYS)):
            self.scores.set(*_masked(self.scores.get(), begin, end, page_exists))


def _masked(scores: list[Float32], begin: Int32, end: Int32, page_exists: Boolean) -> list[Float32]:
    """Bits, since the assembler turns a word of them into predicates seven at a time."""
    lane = cute.arch.lane_idx()
    masked: list[Float32] = []
    page_bits = Int32(select_(page_exists, Int32(0xFFFF) << (probed_key(0) & (_WORD - 1)), 0))
    for first in range(0, KEYS, _WORD):
        pages = cute.arch.warp_redux_sync(Int32(select_(lane >> 1 == first // _WORD, page_bits, 0)), "add")
        bits = pages & _bits_below(end - first) & ~_bits_below(begin - first)
        masked += (Float32(select_((bits >> i) & 1 != 0, scores[first + i], -Float32.inf)) for i in range(_WORD))
    return masked


def _bits_below(count: Int32) -> Int32:
    return Int32(select_(count >= _WORD, -1, (Int32(1) << clamp(count, 0, _WORD - 1)) - 1))


def _maximum(values: list[Float32]) -> Float32:
    """The assembler fuses each two of these into one three-way instruction."""
    tops = values[:_CHAINS]
    for i in range(_CHAINS, len(values), 2):
        chain = i // 2 % _CHAINS
        tops[chain] = cute.arch.fmax(cute.arch.fmax(tops[chain], values[i]), values[i + 1])
    return cute.arch.fmax(cute.arch.fmax(tops[0], tops[1]), cute.arch.fmax(tops[2], tops[3]))


def times(values: Vector, factor: Float32) -> Vector:
    elements = values.to_elements()
    pairs = zip(elements[::2], elements[1::2], strict=True)
    return vector([x for pair in pairs for x in cute.arch.mul_packed_f32x2(pair, (factor, factor))])
