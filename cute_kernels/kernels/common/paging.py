"""Finds a request's keys. Paged, dense and ragged layouts differ only in run-time values.

A cache is [page, row, head, channel]. Dense keys are one page a request, and ragged keys share a
single page. Keys that are named by their slots have a table with one entry a key. Lengths and
entries are clamped or tested as they are read, so no value in them leads outside the pool.

Keys are loaded in boxes that never cross a page, and TMA fills a box that holds no key with zeros.
The boxes at a sequence's two ends also bring rows that are not its keys. Those may be NaN, which a
masked P of zero would not stop, so whoever reads V must put zeros in their place.
"""

from dataclasses import dataclass, replace
from typing import Any

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Boolean, Int32, select_

from cute_kernels.kernels.common.optional import OptionalTensor
from cute_kernels.pipelines.integers import Divisor, clamp, divide
from cute_kernels.runtime.executor import Executor
from cute_kernels.runtime.signature import INT32_MAX, MAX_LENGTH

MIN_PAGE_SIZE = 16  # that is loaded in boxes
SECTOR_ENTRIES = 8  # of a 32-bit table
_NO_PAGE = -1  # outside every tensor map, so TMA fills its boxes with zeros


@dataclass(frozen=True)
class KeyRange:
    """One request's keys. Only positions from `begin` to `end` are ever used."""

    request: Int32
    base: Int32  # the row of position 0, when keys are ragged
    begin: Int32
    end: Int32

    def holds(self, first: Int32, count: int | Int32 = 1) -> Boolean:
        """Whether any of `count` positions from `first` on is a key."""
        return (first < self.end) & (first + count > self.begin)


@dataclass(frozen=True)
class Place:
    """Where a key, or the first of a run of keys, lies in the cache."""

    page: Int32  # -1 unless it exists
    row: Int32
    exists: Boolean


@dataclass(frozen=True)
class Keys:
    """A kernel parameter that maps each request's positions to places in the cache."""

    block_table: OptionalTensor
    lengths: OptionalTensor
    starts: OptionalTensor  # cu_seqlens_k
    pages: Int32
    entry_rows: Divisor  # the positions that one entry of the table stands for
    box_rows: Int32  # a power of two that divides the page, if a request has several
    max_length: Int32  # what the block table or the page holds
    slot_page_size: Int32 = None  # the page size, if the table holds slots
    # For selected keys: so many requests, which are one sequence's newest tokens, share a length.
    tokens: Int32 = None

    @staticmethod
    def refusal(name: str, page_size: int) -> str | None:
        """Why a kernel that loads only boxes cannot take such pages, or None if it can."""
        if page_size % MIN_PAGE_SIZE == 0:
            return None
        return (
            f"{name} has pages of {page_size} rows; the kernel needs a multiple of {MIN_PAGE_SIZE}"
        )

    @classmethod
    def of(
        cls,
        executor: Executor,
        cache: torch.Tensor,
        block_table: torch.Tensor | None,
        seq_lens: torch.Tensor | None,
        cu_seqlens: torch.Tensor | None,
        max_box_rows: int,
    ) -> "Keys":
        """Paged, dense or ragged keys."""
        pages, page_size = cache.shape[:2]
        pages_per_request = 1 if block_table is None else block_table.shape[1]
        is_power_of_two = page_size.bit_count() == 1
        if block_table is None or (pages_per_request == 1 and not is_power_of_two):
            # A box may hang over the end of a request's only page, so that page may have any size.
            entry_rows = MAX_LENGTH
            box_rows = max_box_rows
        else:
            entry_rows = min(page_size, MAX_LENGTH)
            largest_dividing_power = page_size & -page_size
            box_rows = min(largest_dividing_power, max_box_rows)
        return cls(
            block_table=OptionalTensor.of(executor, block_table, rank=2, dtype=torch.int32),
            lengths=OptionalTensor.of(executor, seq_lens, rank=1, dtype=torch.int32),
            starts=OptionalTensor.of(executor, cu_seqlens, rank=1, dtype=torch.int32),
            pages=pages,
            entry_rows=Divisor.of(entry_rows),
            box_rows=box_rows,
            max_length=min(pages_per_request * page_size, MAX_LENGTH),
        )

    @classmethod
    def of_slots(
        cls,
        executor: Executor,
        cache: torch.Tensor,
        indices: torch.Tensor,
        counts: torch.Tensor | None,
    ) -> "Keys":
        """Request i has the first `counts[i]` slots of `indices[i]`, or all of them."""
        pages, page_size = cache.shape[:2]
        if pages * page_size > INT32_MAX:
            raise ValueError(
                f"the cache has {pages * page_size} slots; the kernels can index {INT32_MAX}"
            )
        keys = cls.of(executor, cache, indices, counts, cu_seqlens=None, max_box_rows=1)
        return replace(
            keys,
            starts=keys.starts.never_given(),
            max_length=indices.shape[1],
            slot_page_size=page_size,
        )

    @classmethod
    def selected(
        cls,
        executor: Executor,
        k: torch.Tensor,
        seq_lens: torch.Tensor,
        tokens: int,
        max_box_rows: int,
    ) -> "Keys":
        """Each of a sequence's `tokens` newest tokens is a request, with a page of its own."""
        keys = cls.of(
            executor,
            k,
            block_table=None,
            seq_lens=seq_lens,
            cu_seqlens=None,
            max_box_rows=max_box_rows,
        )
        return replace(keys, tokens=tokens)

    def prefetch(self, request: Int32) -> None:
        """Ask L2 for the start of a request's entries. A warp calls this."""
        last_key = self.max_length - 1
        is_slots = self.slot_page_size is not None
        last_column = last_key if is_slots else divide(last_key, self.entry_rows)[0]
        column = cutlass.min(cute.arch.lane_idx() * SECTOR_ENTRIES, last_column)
        self.block_table.prefetch((request, column))

    def prefetch_slots(self, request: Int32) -> None:
        """Ask L2 for a sector of a request's slots from each thread of the CTA."""
        column = cutlass.min(cute.arch.thread_idx()[0] * SECTOR_ENTRIES, self.max_length - 1)
        self.block_table.values.prefetch((request, column))

    def prefetch_length(self, request: Int32) -> None:
        self.starts.prefetch((request,))
        if self.tokens is None:
            self.lengths.prefetch((request,))

    def sequence(self, request: Int32, exists: bool | Boolean = True) -> KeyRange:
        """A request's keys. One that does not exist has none, and nothing is read for it."""
        start = self.starts.load_if(exists, (request,))
        stop = self.starts.load_if(exists, (request + 1,))
        given_length = self._given_length(request, exists)
        base = clamp(start, 0, self.max_length)
        ragged_length = clamp(stop, base, self.max_length) - base
        # The length comes from `lengths`, or else from `starts`, or else it is the whole page.
        room = self.starts.otherwise(ragged_length, self.max_length)
        length = self.lengths.otherwise(given_length, room)
        end = Int32(select_(Boolean(exists), length, 0))
        return KeyRange(request=request, base=base, begin=Int32(0), end=end)

    def _given_length(self, request: Int32, exists: bool | Boolean) -> Int32:
        if self.tokens is None:
            return clamp(self.lengths.load_if(exists, (request,)), 0, self.max_length)
        # A selected token has no more keys than it can see, which leaves out the tokens after it.
        sequence, token = divide(request, self.tokens)
        later_tokens = self.tokens - 1 - token
        length = self.lengths.load_if(exists, (sequence,))
        return clamp(length, later_tokens, self.max_length + later_tokens) - later_tokens

    def entry(self, sequence: KeyRange, first: Int32, count: int | Int32 = 1) -> Any:
        """Start reading the table's entry for `place`, which is the first to wait for it.

        The entry has the table's own type, which may be 64 bits wide.
        """
        column = divide(first, self.entry_rows)[0] if self.slot_page_size is None else first
        return self.block_table.load_if(sequence.holds(first, count), (sequence.request, column))

    def place(
        self, sequence: KeyRange, first: Int32, count: int | Int32 = 1, entry: Any = None
    ) -> Place:
        """Where `count` positions of one page start.

        They exist if the page is in the pool and any of them is a key.
        """
        if entry is None:
            entry = self.entry(sequence, first, count)
        if self.slot_page_size is not None:
            return self._place_of_slot(sequence, first, entry)
        listed_page = clamp(entry, _NO_PAGE, self.pages)
        # Without a table, dense keys have page `request`, and ragged keys the only page.
        page = self.block_table.otherwise(
            listed_page, cutlass.min(sequence.request, self.pages - 1)
        )
        exists = sequence.holds(first, count) & (page >= 0) & (page < self.pages)
        _, row_in_page = divide(first, self.entry_rows)
        row = sequence.base + row_in_page
        return Place(Int32(select_(exists, page, _NO_PAGE)), row, exists)

    def _place_of_slot(self, sequence: KeyRange, position: Int32, entry: Any) -> Place:
        slots = self.pages * self.slot_page_size
        slot = clamp(entry, -1, slots)
        exists = sequence.holds(position) & (slot >= 0) & (slot < slots)
        page, row = divide(slot, self.slot_page_size)
        return Place(Int32(select_(exists, page, _NO_PAGE)), row, exists)
