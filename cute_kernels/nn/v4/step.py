"""Where one step's tokens stand: in their requests, in the rings, and among the compressed keys."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, TypeVar

import torch

from cute_kernels.nn.step import Step

Shared = TypeVar("Shared")


class Groups(NamedTuple):
    """The groups of tokens that a step completes. There is room for as many as it could."""

    requests: torch.Tensor
    starts: torch.Tensor  # the position of each one's first token
    slots: torch.Tensor  # of their compressed keys, and -1 where there is no such group


@dataclass(frozen=True, eq=False, kw_only=True)
class V4Step:
    """Made by `V4Attention.plan`, once for all of a model's layers. Its tokens are flat."""

    batch: Step  # how the caller's tokens are arranged
    block_table: torch.Tensor  # int32
    most_new: int  # tokens in one request
    ring_count: int  # that the cache has

    # For each token.
    requests: torch.Tensor
    positions: torch.Tensor  # -1 for padding

    # For each request.
    rings: torch.Tensor
    earlier: torch.Tensor  # its tokens from before the step
    lengths: torch.Tensor
    offsets: torch.Tensor  # a new token's place among the step's, less its position

    _shared: dict[tuple, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, batch: Step, rings: torch.Tensor, ring_count: int) -> Self:
        """A request whose ring does not exist is padding."""
        if batch.cu_seqlens_q is None:
            count, tokens = batch.positions.shape
            bounds = torch.arange(count + 1, device=rings.device) * tokens
        else:
            bounds = batch.cu_seqlens_q.long()
        has_ring = (rings >= 0) & (rings < ring_count)
        lengths = batch.seq_lens.long().clamp(min=0).where(has_ring, 0)
        requests = batch.requests.expand(batch.positions.shape).flatten()
        positions = batch.positions.flatten().long().clamp(min=-1)
        return cls(
            batch=batch,
            block_table=batch.block_table.int(),
            most_new=batch.shape[-1],
            ring_count=ring_count,
            requests=requests,
            positions=positions.where(has_ring[requests], -1),
            rings=rings.long().where(has_ring, 0),
            earlier=(lengths - bounds.diff()).clamp(min=0),
            lengths=lengths,
            offsets=bounds[1:] - lengths,
        )

    @property
    def tokens(self) -> int:
        return len(self.positions)

    def shared(self, key: tuple, compute: Callable[[], Shared]) -> Shared:
        """Returns what `compute` gave the first layer that asked with this key."""
        if key not in self._shared:
            self._shared[key] = compute()
        return self._shared[key]

    def kept_slots(self, ring_size: int) -> torch.Tensor:
        """Returns each token's slot in rings of this size, or -1 if a later token takes that."""

        def compute() -> torch.Tensor:
            oldest = (self.lengths - ring_size).clamp(min=0)
            slots = self.rings[self.requests] * ring_size + self.positions % ring_size
            return slots.where(self.positions >= oldest[self.requests], -1)

        return self.shared(("kept slots", ring_size), compute)

    def completed_groups(self, ratio: int) -> Groups:
        def compute() -> Groups:
            batch = len(self.lengths)
            most = min((self.tokens + batch * (ratio - 1)) // ratio, self.tokens)
            totals = self.lengths // ratio
            ends = (totals - self.earlier // ratio).cumsum(0)
            places = torch.arange(most, device=ends.device)
            requests = torch.searchsorted(ends, places, right=True).clamp(max=batch - 1)
            numbers = places + (totals - ends)[requests]

            keys = self.batch.page_size // ratio
            width = self.block_table.shape[1]
            pages = self.block_table[requests, (numbers // keys).clamp(max=width - 1)].long()
            exists = (places < ends[-1]) & (numbers < width * keys) & (pages >= 0)
            slots = pages * keys + numbers % keys
            return Groups(requests, numbers * ratio, slots.where(exists, -1))

        return self.shared(("groups", ratio), compute)

    def compressed_counts(self, ratio: int) -> torch.Tensor:
        """Returns how many compressed keys each token sees: those that end no later than it."""
        return self.shared(("counts", ratio), lambda: ((self.positions + 1) // ratio).int())

    def compressed_slots(self, ratio: int) -> torch.Tensor:
        """Returns for each token the slots of all the keys that its request has room for."""

        def compute() -> torch.Tensor:
            keys = self.batch.page_size // ratio
            in_page = torch.arange(keys, dtype=torch.int32, device=self.block_table.device)
            return (self.block_table[..., None] * keys + in_page).flatten(1)[self.requests]

        return self.shared(("compressed slots", ratio), compute)

    def table_by_token(self) -> torch.Tensor:
        return self.shared(("table",), lambda: self.block_table[self.requests])
