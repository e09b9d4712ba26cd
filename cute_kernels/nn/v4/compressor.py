"""Makes one key of each group of `ratio` tokens, in the step that brings the group's last token.

    values, gates = x · w
    key           = norm(Σ softmax(gates + bias) ⊙ values)      over the tokens, channel by channel

Where groups overlap, a token has two sets of values and gates: the second for its own group's key,
and the first for the next group's.
"""

import math
from dataclasses import dataclass

import torch

from cute_kernels.nn.v4.rows import normalised, put_rows
from cute_kernels.nn.v4.step import V4Step


@dataclass(frozen=True, eq=False)
class Compressor:
    weight: torch.Tensor  # [2 · sets · width, hidden]: of the values, and then of the gates
    bias: torch.Tensor  # fp32 [ratio, sets · width], by a token's place in its group
    gamma: torch.Tensor  # fp32 [width]
    eps: float

    def __call__(self, x: torch.Tensor, step: V4Step, rings: torch.Tensor) -> torch.Tensor:
        """Returns the fp32 keys of `step.completed_groups`, before RoPE, and updates the rings."""
        ratio = len(self.bias)
        width = len(self.gamma)
        sets = self.bias.shape[1] // width
        groups = step.completed_groups(ratio)
        requests = groups.requests[:, None]
        positions = groups.starts[:, None] + torch.arange(
            -(sets - 1) * ratio, ratio, device=x.device
        )

        projected = torch.nn.functional.linear(x, self.weight)
        ring_size = rings.shape[1]
        old = rings[step.rings[requests], positions % ring_size]
        new = projected[(step.offsets[requests] + positions).clamp(0, step.tokens - 1)]
        members = old.where((positions < step.earlier[requests])[..., None], new)
        put_rows(rings, step.kept_slots(ring_size), projected)

        values, gates = members.chunk(2, -1)
        gates = gates + self.bias.repeat(sets, 1)
        if sets > 1:
            # A request's first group has none before it, and there its ring may hold anything.
            exists = (positions >= 0)[..., None]
            values = _own_sets(values, ratio, width).where(exists, 0)
            gates = _own_sets(gates, ratio, width).where(exists, -math.inf)
        return normalised((gates.softmax(1) * values).sum(1), self.gamma, self.eps)


def _own_sets(members: torch.Tensor, ratio: int, width: int) -> torch.Tensor:
    """From [groups, 2 · ratio, 2 · width], the set that each token gives to this group."""
    return torch.cat((members[:, :ratio, :width], members[:, ratio:, width:]), 1)
