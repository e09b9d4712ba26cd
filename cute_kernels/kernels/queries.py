"""Finds a request's query tokens, dense or ragged, and whether they are this kernel's to take."""

import dataclasses
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Boolean, Float32, Int32, select_

from cute_kernels.kernels.optional import OptionalTensor
from cute_kernels.kernels.paging import Keys, Sequence
from cute_kernels.runtime.executor import Executor
from cute_kernels.runtime.signature import MAX_LENGTH
from pipelines.integers import clamp
from pipelines.loops import nonempty_range
from pipelines.memory import Registers
from pipelines.reduce import warp_sum

_SURVEYED = 4  # requests that a lane has in flight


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
