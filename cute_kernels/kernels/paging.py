"""Finds a request's queries and keys. Paged, dense and ragged layouts differ only in run-time values.

A cache is [page, row, head, channel]. Dense keys are one page a request, and ragged keys share a single page.
Keys that are named by their slots have a table with one entry a key.

Keys are loaded in boxes that never cross a page, and TMA fills a box that holds no key with zeros. The boxes at a
sequence's two ends also bring rows that are not its keys. Those may be NaN, which a masked P of zero would not stop,
so whoever reads V must put zeros in their place.
"""

import dataclasses
from collections.abc import Sequence as Index
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Boolean, Float32, Int32, select_

from cute_kernels.runtime.executor import Executor
from cute_kernels.runtime.signature import INT32_MAX, MAX_LENGTH
from pipelines.integers import clamp, divide
from pipelines.loops import nonempty_range
from pipelines.memory import Registers, TensorArgument
from pipelines.reduce import warp_sum

MIN_PAGE_SIZE = 16  # that is loaded in boxes
_ONE_PAGE = 30  # a page shift beyond any position
_SURVEYED = 4  # requests that a lane has in flight


@dataclass(frozen=True)
class OptionalTensor:
    """A tensor that a call may leave out without causing another compilation."""

    values: TensorArgument
    given: Int32

    @classmethod
    def of(cls, executor: Executor, tensor: torch.Tensor | None, rank: int, dtype: torch.dtype) -> "OptionalTensor":
        return cls(executor.empty((1,) * rank, dtype), 0) if tensor is None else cls(tensor, 1)

    def load_if(self, wanted: bool | Boolean, index: Index[Int32], count: int | None = None) -> Any:
        """Zero, if it is not wanted or was not given. Nothing here waits for the load."""
        return self.values.load_if((self.given != 0) & wanted, index, count)

    def moved(self, origin: Index[Int32]) -> "OptionalTensor":
        """The same strides from another origin, so that many loads near it share one address calculation."""
        return OptionalTensor(dataclasses.replace(self.values, address=self.values.part(origin).address), self.given)

    def otherwise(self, loaded: Any, default: Any) -> Any:
        kind = type(loaded)
        return kind(select_(self.given != 0, loaded, kind(default)))


@dataclass(frozen=True)
class Sequence:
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
    page: Int32  # -1, which TMA fills with zeros, unless it exists
    row: Int32
    exists: Boolean


@dataclass(frozen=True)
class Keys:
    block_table: OptionalTensor
    lengths: OptionalTensor
    starts: OptionalTensor  # cu_seqlens_k
    pages: Int32
    page_shift: Int32  # log2 of the page size; without a table, more than any position has
    box_rows: Int32  # a power of two that divides the page
    max_length: Int32  # what the block table or the page holds
    slot_rows: Int32 = None  # the page size, if the table holds slots
    tokens: Int32 = None  # if a length is shared by this many requests, which are one sequence's newest tokens

    @staticmethod
    def refusal(name: str, page_size: int, table_width: int | None = None) -> str | None:
        """Give `table_width` for a kernel that has all the loader's ways. Any other needs pages that hold a box."""
        least = MIN_PAGE_SIZE if table_width is None else 1
        if table_width == 1 or (page_size >= least and page_size.bit_count() == 1):
            return None
        other = f"{least} or more" if table_width is None else "or a block table of one page a sequence"
        return f"{name} has pages of {page_size} rows; the kernel needs a power of two, {other}"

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
        pages, page_size = cache.shape[:2]
        indices = zip((block_table, seq_lens, cu_seqlens), (2, 1, 1), strict=True)
        table, lengths, starts = (OptionalTensor.of(executor, tensor, rank, torch.int32) for tensor, rank in indices)
        if block_table is None or page_size.bit_count() > 1:
            return cls(table, lengths, starts, pages, _ONE_PAGE, max_box_rows, min(page_size, MAX_LENGTH))
        max_length = min(block_table.shape[1] * page_size, MAX_LENGTH)
        return cls(table, lengths, starts, pages, page_size.bit_length() - 1, min(page_size, max_box_rows), max_length)

    @classmethod
    def of_slots(
        cls, executor: Executor, cache: torch.Tensor, indices: torch.Tensor, counts: torch.Tensor | None
    ) -> "Keys":
        """Request i has the first `counts[i]` slots of `indices[i]`, or all of them."""
        keys, (pages, page_size) = cls.of(executor, cache, indices, counts, None, 1), cache.shape[:2]
        if pages * page_size > INT32_MAX:
            raise ValueError(f"the cache has {pages * page_size} slots; the kernels can index {INT32_MAX}")
        return dataclasses.replace(keys, page_shift=0, max_length=indices.shape[1], slot_rows=page_size)

    @classmethod
    def selected(
        cls, executor: Executor, k: torch.Tensor, seq_lens: torch.Tensor, tokens: int, max_box_rows: int
    ) -> "Keys":
        """Each of a sequence's `tokens` is a request with a page of its own, and uses no more of it than it can see."""
        return dataclasses.replace(cls.of(executor, k, None, seq_lens, None, max_box_rows), tokens=tokens)

    def _length(self, request: Int32, exists: bool | Boolean) -> Int32:
        if self.tokens is None:
            return clamp(self.lengths.load_if(exists, (request,)), 0, self.max_length)
        owner, token = divide(request, self.tokens)
        later = self.tokens - 1 - token
        return clamp(self.lengths.load_if(exists, (owner,)), later, self.max_length + later) - later

    def sequence(self, request: Int32, exists: bool | Boolean = True) -> Sequence:
        """A request that does not exist has no keys, and nothing is read for it."""
        first, last = (self.starts.load_if(exists, (request + i,)) for i in range(2))
        length = self._length(request, exists)
        base = clamp(first, 0, self.max_length)
        room = self.starts.otherwise(clamp(last, base, self.max_length) - base, self.max_length)
        return Sequence(
            request, base, Int32(0), Int32(select_(Boolean(exists), self.lengths.otherwise(length, room), 0))
        )

    def entry(self, sequence: Sequence, first: Int32, count: int | Int32 = 1) -> Any:
        """Start reading the block table for `place`, which is the first to wait for it."""
        return self.block_table.load_if(sequence.holds(first, count), (sequence.request, first >> self.page_shift))

    def place(self, sequence: Sequence, first: Int32, count: int | Int32 = 1, entry: Any = None) -> Place:
        """Where `count` positions of one page start. They exist if the page is in the pool and any is a key."""
        entry = self.entry(sequence, first, count) if entry is None else entry
        if self.slot_rows is not None:
            slots = self.pages * self.slot_rows
            slot = clamp(entry, -1, slots)
            exists = sequence.holds(first) & (slot >= 0) & (slot < slots)
            page, row = divide(slot, self.slot_rows)
            return Place(Int32(select_(exists, page, -1)), row, exists)
        page = self.block_table.otherwise(clamp(entry, -1, self.pages), cutlass.min(sequence.request, self.pages - 1))
        exists = sequence.holds(first, count) & (page >= 0) & (page < self.pages)
        row = sequence.base + (first & ((Int32(1) << self.page_shift) - 1))
        return Place(Int32(select_(exists, page, -1)), row, exists)


@dataclass(frozen=True)
class Span:
    """One request's query tokens, in a Q of [batch, token, head, channel]."""

    batch: Int32
    first: Int32
    count: Int32


@dataclass(frozen=True)
class Share:
    """How two kernels divide a call's requests, when only one of them splits keys.

    That one takes those of up to `few` tokens. It also takes one whose keys are so many that the other kernel would be
    at it long after the rest were done: more than all longer requests' tokens times keys, over `spare`. Such requests
    cannot have more than `spare` tokens between them.
    """

    splits_keys: Int32  # whether this kernel is that one
    few: Int32
    spare: Int32

    @classmethod
    def of(cls, splits_keys: bool, limits: tuple[int, int] | None) -> "Share":
        """Without limits this kernel takes everything."""
        return cls(1, MAX_LENGTH, 0) if limits is None else cls(int(splits_keys), *limits)


@dataclass(frozen=True)
class Queries:
    """Ragged queries are a batch of one. The padding after and before the requests is two more, without keys."""

    starts: OptionalTensor  # cu_seqlens_q
    requests: Int32  # without those two
    tokens: Int32  # Q's second dimension
    share: Share | None
    padding: Int32 = None  # `surveyed` finds these two: the first token of the padding,
    work: Float32 = None  # and the tokens times keys of all requests that have more than a few

    @classmethod
    def of(
        cls, executor: Executor, q: torch.Tensor, cu_seqlens: torch.Tensor | None = None, share: Share | None = None
    ) -> "Queries":
        requests = len(q) if cu_seqlens is None else len(cu_seqlens) - 1
        return cls(OptionalTensor.of(executor, cu_seqlens, 1, torch.int32), requests, q.shape[1], share)

    @property
    def spans(self) -> Int32:
        return self.requests + 2 * self.starts.given

    @property
    def most_taken(self) -> int:
        """On the host: a bound on the tokens, along Q's second dimension, that a kernel which splits keys takes."""
        return self.tokens if self.share is None else min(self.tokens, self.spans * self.share.few + self.share.spare)

    def surveyed(self, keys: Keys) -> "Queries":
        """A whole warp calls this before `request`. It does nothing for dense queries that all go to one kernel.

        The padding starts at the largest of `starts`, which is not the last if they are padded with 0 or -1.
        """
        weighs = False if self.share is None else self.share.spare > 0
        padding, work = Registers.holding(Int32(0)), Registers.holding(Float32(0))

        def survey() -> None:
            for first in nonempty_range(0, self.requests, 32 * _SURVEYED):
                for request in (first + 32 * i + cute.arch.lane_idx() for i in range(_SURVEYED)):
                    exists = request < self.requests
                    start, stop = self._bounds(request, exists)
                    padding.set(cutlass.max(*padding.get(), stop))
                    if self.share is not None:
                        tokens = Float32(Int32(select_(stop - start > self.share.few, stop - start, 0)))
                        length = Float32(keys.sequence(request, exists & weighs).end)
                        work.set(cute.math.fma(tokens, length, *work.get()))
            padding.set(cute.arch.warp_redux_sync(*padding.get(), "max"))
            work.set(warp_sum(*work.get()))

        cutlass.if_generate(((self.starts.given != 0) | weighs) & (self.requests > 0), survey)
        return dataclasses.replace(self, padding=padding.get()[0], work=work.get()[0])

    def request(self, keys: Keys, index: Int32) -> tuple[Span, Sequence]:
        """The span is empty for a request that is another kernel's, or is past `spans`."""
        exists = index < self.requests
        is_after, is_before = index == self.requests, (index == self.requests + 1) & (self.requests > 0)
        start, stop = self._bounds(Int32(select_(exists, index, 0)), exists | is_before)
        first = Int32(select_(exists, start, select_(is_after, self.padding, Int32(0))))
        count = Int32(select_(exists, stop, select_(is_after, self.tokens, start))) - first
        sequence, is_taken = keys.sequence(index, exists), index < self.spans
        if self.share is not None:
            is_split = (count <= self.share.few) | (Float32(sequence.end) * Float32(self.share.spare) > self.work)
            is_taken &= Int32(is_split) == self.share.splits_keys
        return Span(self.starts.otherwise(Int32(0), index), first, Int32(select_(is_taken, count, 0))), sequence

    def _bounds(self, request: Int32, exists: Boolean) -> tuple[Int32, Int32]:
        start, stop = (self.starts.load_if(exists, (request + i,)) for i in range(2))
        first = clamp(start, 0, self.tokens)
        return first, self.starts.otherwise(clamp(stop, first, self.tokens), self.tokens)
