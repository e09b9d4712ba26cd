"""`mla_output` with DeepSeek-V3's sizes."""

from dataclasses import dataclass
from typing import Self

import torch

import cute_kernels as ck
from cute_kernels import reference
from cute_kernels.reference.cache import LATENT
from scripts.cases.inputs import Inputs
from scripts.cases.problem import BOUND, Device, Outputs, Problem, check_rows, total_bytes

VALUE = 128


@dataclass(frozen=True, eq=False)
class MlaOutput(Problem):
    attention: torch.Tensor
    w_uv: torch.Tensor
    w_o: torch.Tensor
    packed: ck.MlaOutputWeights

    @classmethod
    def random(cls, device: Device, *, tokens: int, heads: int, hidden: int = 7168) -> Self:
        inputs = Inputs(device, torch.bfloat16)
        w_uv, w_o = inputs.weight(heads, LATENT, VALUE), inputs.weight(heads * VALUE, hidden)
        return cls(inputs.normal(tokens, heads, LATENT), w_uv, w_o, ck.MlaOutputWeights.pack(w_uv, w_o))

    def run(self) -> Outputs:
        return (ck.mla_output(self.attention, self.packed),)

    def unfused(self) -> Outputs:
        values = self.attention.new_empty(*self.attention.shape[:2], VALUE)
        torch.bmm(self.attention.transpose(0, 1), self.w_uv, out=values.transpose(0, 1))
        return (values.flatten(1) @ self.w_o,)

    def check(self, outputs: Outputs) -> float:
        (y,) = outputs
        expected = reference.mla_output(self.attention, self.w_uv, self.w_o, precision=torch.float64)
        return check_rows("y", y, expected, BOUND[expected.dtype])

    @property
    def least_bytes(self) -> int:
        result = len(self.attention) * self.w_o.shape[1] * self.attention.itemsize
        return total_bytes(self.attention, self.w_uv, self.w_o) + result

    @property
    def flops(self) -> dict[int, int]:
        return {16: 2 * len(self.attention) * (self.w_uv.numel() + self.w_o.numel())}
