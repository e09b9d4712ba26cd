"""The rows of `score_keys`, each of which has a length of its own and a row of the caller's scores.

`GivenRows` stands in the scorer for `Requests`, and `GivenScores` for `Scores`. Neighbouring rows
of one request are multiplied together as far as the longest sees, and so load their keys once.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Uint32, select_

from cute_kernels.kernels.common.indexer.requests import Span
from cute_kernels.kernels.common.indexer.scores import finite_score
from cute_kernels.kernels.common.optional import OptionalTensor
from cute_kernels.kernels.common.paging import SECTOR_ENTRIES, Keys
from cute_kernels.pipelines.integers import Divisor, clamp, divide
from cute_kernels.pipelines.loops import nonempty_range
from cute_kernels.pipelines.memory import TensorArgument
from cute_kernels.pipelines.reduce import lanes_where

WARP_SIZE = cute.arch.WARP_SIZE


@dataclass(frozen=True)
class GivenRows:
    keys: Keys
    lengths: TensorArgument  # [entry of the batch, token]
    requests: OptionalTensor  # [entry]. Without it, each entry is a request
    rows: Int32
    inner: Divisor  # the rows of an entry

    def spans(self, first_row: Int32, end_row: Int32) -> Iterator[Span]:
        """Loop at run time over the rows, with one a lane. A run's first lane has its span."""
        lane = cute.arch.lane_idx()
        for offset in nonempty_range(0, end_row - first_row, WARP_SIZE):
            row = first_row + offset + lane
            exists = row < end_row
            entry, token = divide(row, self.inner)
            length = self.lengths.load_if(exists, (entry, token))
            starts_run = (lane == 0) | ~exists | self._is_new_request(entry, token, exists)

            length = clamp(length, 0, self.keys.max_length)
            longest, end = _largest_to_end_of_run(starts_run, length, row + 1)
            has_span = starts_run & exists
            yield Span(
                request=entry,
                first=Int32(select_(has_span, row, 0)),
                end=Int32(select_(has_span, end, 0)),
                length=longest,
            )

    def seen_by(self, span: Span, row: Int32) -> Int32:
        """A bound. `GivenScores` cuts each row at its own length."""
        return span.length

    def first_long_row(self, span: Span, topk: Int32) -> Int32:
        return span.first

    def prefetch_lengths(self) -> None:
        row = cutlass.min(cute.arch.thread_idx()[0] * SECTOR_ENTRIES, self.rows - 1)
        entry, token = divide(row, self.inner)
        self.lengths.prefetch((entry, token))
        self.requests.values.prefetch((entry * self.requests.given,))

    def _is_new_request(self, entry: Int32, token: Int32, exists: Boolean) -> Boolean:
        own, before = (
            self.requests.load_if(exists & (at >= 0), (at,)) for at in (entry, entry - 1)
        )
        return (token == 0) & ((self.requests.given == 0) | (own != before))


def _largest_to_end_of_run(starts_run: Boolean, *values: Int32) -> list[Int32]:
    """Return each value's maximum over this lane and the later ones of its run."""
    lane = cute.arch.lane_idx()
    # Bit i says that lane + 1 + i starts a run, or is past the warp.
    past_warp = Uint32(1 << (WARP_SIZE - 1))
    later_starts = ((Uint32(lanes_where(starts_run)) >> 1) | past_warp) >> Uint32(lane)
    largest = list(values)
    for distance in (1, 2, 4, 8, 16):
        is_in_run = (later_starts & ((1 << distance) - 1)) == 0
        other = Int32(select_(is_in_run, lane + distance, lane))
        largest = [cutlass.max(each, cute.arch.shuffle_sync(each, other)) for each in largest]
    return largest


@dataclass(frozen=True)
class GivenScores:
    values: TensorArgument  # [entry of the batch, token, key]
    lengths: TensorArgument
    inner: Divisor
    width: Int32  # the most keys that are scored

    def store(
        self, row: Int32, position: Int32, score: Float32, is_seen: Boolean, exists: Boolean
    ) -> None:
        index = divide(row, self.inner)
        length = clamp(self.lengths.load(index), 0, self.width)
        value = finite_score(score, exists).to(self.values.dtype)
        self.values.store_bits_if(position < length, (*index, position), value)
