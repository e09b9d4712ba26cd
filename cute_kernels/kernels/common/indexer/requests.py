"""Which request a row belongs to, and how many keys it sees. A warp reads 32 requests at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import cutlass
import cutlass.cute as cute
from cutlass import Int32, select_

from cute_kernels.kernels.common.optional import OptionalTensor
from cute_kernels.kernels.common.paging import SECTOR_ENTRIES, Keys
from cute_kernels.pipelines.integers import Divisor, ceil_div, clamp, divide
from cute_kernels.pipelines.loops import nonempty_range
from cute_kernels.pipelines.memory import Registers
from cute_kernels.pipelines.reduce import lanes_where
from cute_kernels.runtime.launch import declared_constant


@dataclass(frozen=True)
class Span:
    """One request's rows. A request that does not exist has none."""

    request: Int32
    first: Int32
    end: Int32
    length: Int32  # its keys: the most that a row sees


@dataclass(frozen=True)
class Requests:
    keys: Keys
    starts: OptionalTensor  # cu_seqlens_q
    count: Int32
    rows: Int32  # of all requests
    inner: Divisor  # the rows of a request, or all rows if they are ragged

    def with_constant_lengths(self, are_constant: Int32) -> "Requests":
        """For `describe`: declare whether no kernel in flight writes what `spans` reads."""
        lengths, starts = (
            declared_constant(each, are_constant) for each in (self.keys.lengths, self.starts)
        )
        return replace(self, keys=replace(self.keys, lengths=lengths), starts=starts)

    def spans(self, first_row: Int32, end_row: Int32) -> Iterator[Span]:
        """Loop at run time over the requests that may have some of these rows, with one a lane."""
        lane = cute.arch.lane_idx()
        first_request = self.starts.otherwise(Int32(0), divide(first_row, self.inner)[0])
        end_request = self.starts.otherwise(self.count, ceil_div(end_row, self.inner))
        earlier_falls = Registers.holding(Int32(0))

        loop_end = cutlass.max(end_request, first_request + 1)
        for first in nonempty_range(first_request, loop_end, cute.arch.WARP_SIZE):
            request = first + lane
            exists = request < end_request
            entries = [self.starts.load_if(exists, (request + i,)) for i in range(2)]
            length = self.keys.sequence(request, exists).end
            start, stop = (
                self.starts.otherwise(clamp(entry, 0, self.rows), (request + i) * self.inner.value)
                for i, entry in enumerate(entries)
            )

            # The first entry that falls ends the batch, so that no row has two requests.
            falls = lanes_where(stop < start)
            falls_so_far = earlier_falls.get()[0] | (falls << (cute.arch.WARP_SIZE - 1 - lane))
            earlier_falls.set(earlier_falls.get()[0] | falls)
            is_used = exists & (falls_so_far == 0)
            yield Span(
                request=request,
                first=Int32(select_(is_used, start, 0)),
                end=Int32(select_(is_used, stop, 0)),
                length=length,
            )

    def seen_by(self, span: Span, row: Int32) -> Int32:
        later_rows = span.end - 1 - row
        return cutlass.max(span.length - later_rows, 0)

    def first_long_row(self, span: Span, topk: Int32) -> Int32:
        """Return the first row that sees over `topk` keys, and so needs scores."""
        long_rows = cutlass.max(span.length - topk, 0)
        return cutlass.max(span.first, span.end - long_rows)

    def prefetch_lengths(self) -> None:
        """Ask L2 for what `spans` will read. Each thread calls this, even before the PDL wait."""
        request = cutlass.min(cute.arch.thread_idx()[0] * SECTOR_ENTRIES, self.count - 1)
        request = cutlass.max(request, 0)
        self.keys.lengths.values.prefetch((request,))
        self.starts.values.prefetch((request * self.starts.given,))

    def prefetch_pages(self, request: Int32, length: Int32, thread: Int32) -> None:
        """Ask L2 for a request's entries of the table, or the first ones if it has very many."""
        last_entry, _ = divide(length - 1, self.keys.entry_rows)
        entry = cutlass.min(thread * SECTOR_ENTRIES, last_entry)
        self.keys.block_table.values.prefetch((request, entry))

    def of_row(self, row: Int32) -> tuple[Int32, Int32]:
        """Return the row's request, and the keys that it sees. A row of padding sees none."""
        found = Registers.holding(Int32(0), Int32(0))
        for span in self.spans(row, row + 1):
            is_own = (span.first <= row) & (row < span.end)
            pairs = zip((span.request, self.seen_by(span, row)), found.get(), strict=True)
            found.set(*[Int32(select_(is_own, new, old)) for new, old in pairs])
        request, seen = (cute.arch.warp_redux_sync(each, "max") for each in found.get())
        return request, seen
