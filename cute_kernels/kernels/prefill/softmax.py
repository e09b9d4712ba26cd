"""A softmax thread's scores, from their TMEM slot to the point where their maximum can be taken."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Boolean, Float32, Int32, select_

from cute_kernels.kernels.paging import MIN_PAGE_SIZE
from cute_kernels.kernels.prefill.config import KEYS
from cute_kernels.kernels.prefill.schedule import Row
from cute_kernels.kernels.row_softmax import WORD, RowSoftmax, bits_between, times
from cute_kernels.kernels.softmax import Logits
from pipelines import tmem
from pipelines.memory import vector


def probed_key(tile: int | Int32) -> Int32:
    """The key of a tile whose page this lane looks up. Lanes 0 to 7 between them meet every page."""
    return tile * KEYS + (cute.arch.lane_idx() * MIN_PAGE_SIZE & (KEYS - 1))


@dataclass(frozen=True)
class Scores:
    row: Row
    logits: Logits
    is_linear: Boolean  # whether a logit is a positive multiple of its score
    softmax: RowSoftmax

    @classmethod
    def start(cls, row: Row, logits: Logits, dtype: torch.dtype) -> "Scores":
        is_linear = ~logits.has_cap & (logits.scale > 0)
        scale = Float32(select_(is_linear, logits.scale, 1.0))
        return cls(row, logits, is_linear, RowSoftmax.start(KEYS, dtype, scale))

    def read(self, slot: Int32, first_key: Int32, page_exists: Boolean) -> None:
        self._make_linear(slot)
        parts = tmem.load([slot + column for column in range(0, KEYS, WORD)], WORD)
        self.softmax.scores.set(*(score for part in parts for score in part.to_elements()))
        self._mask(first_key, page_exists)

    def write(self, slot: Int32) -> None:
        """Put P over the first half of the scores."""
        for first, words in self.softmax.weights():
            tmem.store(slot + first // 2, words, wait=first + WORD == KEYS)

    @cute.jit
    def _make_linear(self, slot: Int32) -> None:
        """Turn the scores into logits where they lie, which keeps this rare case's code small."""
        if ~self.is_linear:
            for first in cutlass.range(0, KEYS, WORD, unroll=1):
                logits = times(tmem.load([slot + first], WORD)[0], self.logits.scale)
                if self.logits.has_cap:
                    logits = vector([self.logits.capped(x) for x in logits.to_elements()])
                tmem.store(slot + first, logits)

    @cute.jit
    def _mask(self, first_key: Int32, page_exists: Boolean) -> None:
        begin, end = self.row.first_key - first_key, self.row.end_key - first_key
        if ~cute.arch.vote_all_sync(page_exists & (begin <= 0) & (end >= KEYS)):
            self.softmax.mask([_seen(first, begin, end, page_exists) for first in range(0, KEYS, WORD)])


def _seen(first: int, begin: Int32, end: Int32, page_exists: Boolean) -> Int32:
    """One word of the mask. Two lanes have looked up its pages."""
    is_here = page_exists & (cute.arch.lane_idx() >> 1 == first // WORD)
    page_bits = Int32(select_(is_here, Int32(0xFFFF) << (probed_key(0) & (WORD - 1)), 0))
    return cute.arch.warp_redux_sync(page_bits, "add") & bits_between(begin - first, end - first)
