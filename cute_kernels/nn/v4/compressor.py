"""Makes one key of each group of `ratio` tokens, in the step that brings the group's last token.

    values, gates = x · w
    key           = norm(Σ softmax(gates + bias) ⊙ values)      over the tokens, channel by channel

Where groups overlap, a token has two sets of values and gates: the second for its own group's key,
and the first for the next group's.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from cute_kernels.nn.v4.rows import Scatter, normalised
from cute_kernels.nn.v4.step import V4Step


class _Members(NamedTuple):
    """Where the tokens are that each completed group draws on. All broadcast to [groups, span]."""

    rings: torch.Tensor
    places: torch.Tensor  # in those rings
    rows: torch.Tensor  # among the step's tokens
    is_earlier: torch.Tensor  # than the step, so that it is in its ring
    exists: torch.Tensor  # a request's first group has none before it

    @classmethod
    def of(cls, step: V4Step, ratio: int, span: int, ring_size: int) -> "_Members":
        groups = step.completed_groups(ratio)
        requests = groups.requests[:, None]
        from_start = torch.arange(ratio - span, ratio, device=requests.device)
        positions = groups.starts[:, None] + from_start
        return cls(
            rings=step.rings[requests],
            places=positions % ring_size,
            rows=(step.offsets[requests] + positions).clamp(0, step.tokens - 1),
            is_earlier=positions < step.earlier[requests],
            exists=positions >= 0,
        )


@dataclass(frozen=True, eq=False)
class Compressor:
    weight: torch.Tensor  # [2 · sets · width, hidden]: of the values, and then of the gates
    bias: torch.Tensor  # fp32 [ratio, sets · width], by a token's place in its group
    gamma: torch.Tensor  # fp32 [width]
    eps: float

    @property
    def ratio(self) -> int:
        return len(self.bias)

    def __call__(self, x: torch.Tensor, step: V4Step, rings: torch.Tensor) -> torch.Tensor:
        """Returns the fp32 keys of `step.completed_groups`, before RoPE, and updates the rings."""
        sets = self.bias.shape[1] // len(self.gamma)
        count, size, _ = rings.shape
        sizes = (self.ratio, sets * self.ratio, size)
        members = step.shared(("members", *sizes), lambda: _Members.of(step, *sizes))
        scatter = step.shared(
            ("rings", size), lambda: Scatter.of(step.kept_slots(size), count, size)
        )

        projected = torch.nn.functional.linear(x, self.weight)
        earlier = rings[members.rings, members.places]
        new = projected[members.rows]
        values, gates = earlier.where(members.is_earlier[..., None], new).chunk(2, -1)
        scatter.put(projected, rings)

        gates = (gates.unflatten(1, (sets, -1)) + self.bias).flatten(1, 2)
        if sets > 1:
            # Where there is no such token, the ring holds whatever another request left.
            values = self._own_sets(values).where(members.exists[..., None], 0)
            gates = self._own_sets(gates).where(members.exists[..., None], -math.inf)
        return normalised((gates.softmax(1) * values).sum(1), self.gamma, self.eps)

    def _own_sets(self, both: torch.Tensor) -> torch.Tensor:
        """From [groups, 2 · ratio, 2 · width], the set that each token gives to this group."""
        first, second = both.chunk(2, -1)
        return torch.cat((first[:, : self.ratio], second[:, self.ratio :]), 1)
