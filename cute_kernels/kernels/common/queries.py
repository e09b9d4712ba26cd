"""Finds a request's query tokens, dense or ragged, and whether they are this kernel's to take.

Ragged queries are a batch of one. The padding after the requests and the padding before them count
as two more requests, which have no keys. So their rows are written like any others:

    token     0 1 2 3 4 5 6 7 8     with cu_seqlens_q = [1, 4, 6]
    request   3 0 0 0 1 1 2 2 2
"""

from dataclasses import dataclass, replace

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Boolean, Int32, select_
from cutlass.cute.arch import WARP_SIZE

from cute_kernels.kernels.common.optional import OptionalTensor
from cute_kernels.kernels.common.paging import KeyRange, Keys
from cute_kernels.pipelines.integers import clamp
from cute_kernels.pipelines.loops import nonempty_range
from cute_kernels.pipelines.memory import Registers
from cute_kernels.runtime.executor import Executor
from cute_kernels.runtime.signature import MAX_LENGTH

_REQUESTS_IN_FLIGHT = 4  # in one lane of the survey


@dataclass(frozen=True)
class Span:
    """One request's query tokens, in a Q of [batch, token, head, channel]."""

    batch: Int32
    first: Int32
    count: Int32


@dataclass(frozen=True)
class TokenRange:
    """The requests that a kernel takes, by their count of tokens. The others are another's."""

    least: Int32 = 0
    most: Int32 = MAX_LENGTH


@dataclass(frozen=True)
class Queries:
    """A kernel parameter that maps each request to its tokens."""

    starts: OptionalTensor  # cu_seqlens_q
    requests: Int32  # without the two of padding
    tokens: Int32  # Q's second dimension
    token_range: TokenRange | None
    # `surveyed` finds these on the device.
    live_requests: Int32 = None  # those before `starts` first falls
    padding_start: Int32 = None  # the token after their last

    @classmethod
    def of(
        cls,
        executor: Executor,
        q: torch.Tensor,
        cu_seqlens: torch.Tensor | None = None,
        token_range: TokenRange | None = None,
    ) -> "Queries":
        return cls(
            starts=OptionalTensor.of(executor, cu_seqlens, rank=1, dtype=torch.int32),
            requests=len(q) if cu_seqlens is None else len(cu_seqlens) - 1,
            tokens=q.shape[1],
            token_range=token_range,
        )

    @property
    def spans(self) -> Int32:
        """The requests, with the two of padding if queries are ragged. `given` is 0 or 1."""
        return self.requests if self.starts.given is None else self.requests + 2 * self.starts.given

    @property
    def max_tokens_taken(self) -> int:
        """On the host: a bound on the tokens that this kernel takes, along Q's second dimension."""
        if self.token_range is None:
            return self.tokens
        return min(self.tokens, self.spans * self.token_range.most)

    def surveyed(self) -> "Queries":
        """Find where a ragged batch ends. A whole warp calls this before `request`.

        The batch ends where `starts` first falls, as it does if it is padded with 0 or -1. Were
        later requests taken, two of them could write the same row.
        """
        found = Registers.holding(self.requests, Int32(0))  # `live_requests` and `padding_start`
        is_ragged = self.starts.is_given
        cutlass.if_generate(is_ragged & (self.requests > 0), lambda: self._survey(found))
        live_requests, padding_start = found.get()
        return replace(self, live_requests=live_requests, padding_start=padding_start)

    def _survey(self, found: Registers) -> None:
        for first in nonempty_range(0, self.requests, WARP_SIZE * _REQUESTS_IN_FLIGHT):
            for i in range(_REQUESTS_IN_FLIGHT):
                self._survey_request(found, first + WARP_SIZE * i + cute.arch.lane_idx())
        # The lane with the earliest fall has the answer. If none fell, the largest end is it.
        lane_live, lane_end = found.get()
        live = cute.arch.warp_redux_sync(lane_live, "min")
        end = cute.arch.warp_redux_sync(Int32(select_(lane_live == live, lane_end, 0)), "max")
        found.set(live, end)

    def _survey_request(self, found: Registers, request: Int32) -> None:
        """Update one lane's findings. They stay as they are from its first fall on."""
        live, end = found.get()
        exists = request < self.requests
        start = clamp(self.starts.load_if(exists, (request,)), 0, self.tokens)
        stop = clamp(self.starts.load_if(exists, (request + 1,)), 0, self.tokens)
        is_live = request < live
        live = Int32(select_(is_live & (stop < start), request, live))
        end = Int32(select_(is_live, cutlass.max(start, stop), end))
        found.set(live, end)

    def request(self, keys: Keys, index: Int32) -> tuple[Span, KeyRange]:
        """A request's tokens and keys. One of another kernel, or past `spans`, has no tokens."""
        is_real = index < self.requests
        is_padding_after = index == self.requests
        is_padding_before = (index == self.requests + 1) & (self.requests > 0)
        # The padding before the requests runs from token 0 to the start of request 0.
        start, stop = self._bounds(Int32(select_(is_real, index, 0)), is_real | is_padding_before)
        first_of_padding = select_(is_padding_after, self.padding_start, Int32(0))
        first = Int32(select_(is_real, start, first_of_padding))
        end_of_padding = select_(is_padding_after, self.tokens, start)
        count = Int32(select_(is_real, stop, end_of_padding)) - first
        sequence = keys.sequence(index, is_real)

        is_taken = (index < self.live_requests) | (~is_real & (index < self.spans))
        if self.token_range is not None:
            is_taken &= (count >= self.token_range.least) & (count <= self.token_range.most)
        batch = self.starts.otherwise(Int32(0), index)
        return Span(batch, first, Int32(select_(is_taken, count, 0))), sequence

    def _bounds(self, request: Int32, exists: Boolean) -> tuple[Int32, Int32]:
        """A request's first token, and the one after its last. A dense request has all of them."""
        start = self.starts.load_if(exists, (request,))
        stop = self.starts.load_if(exists, (request + 1,))
        first = clamp(start, 0, self.tokens)
        return first, self.starts.otherwise(clamp(stop, first, self.tokens), self.tokens)
