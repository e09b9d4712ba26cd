"""`mla_output` with DeepSeek-V3's sizes."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

import torch

import cute_kernels as ck
from cute_kernels import reference
from cute_kernels.bench.calls import Batch
from cute_kernels.bench.cases.problem import (
    BenchProblem,
    Device,
    Outputs,
    check_rows,
    product_flops,
    total_bytes,
    weight_format,
)
from cute_kernels.bench.cases.stock import StockLinear
from cute_kernels.bench.inputs import Inputs
from cute_kernels.bench.layers import MlaLayer
from cute_kernels.reference.accuracy import BOUND, nearest
from cute_kernels.reference.linear import routes


@dataclass(frozen=True, eq=False)
class MlaOutput(BenchProblem):
    attention: torch.Tensor
    w_uv: torch.Tensor
    w_o: torch.Tensor
    scale: torch.Tensor | None  # of an 8-bit w_o
    packed: ck.MlaOutputWeights

    @classmethod
    def random(
        cls,
        device: Device,
        *,
        tokens: int,
        heads: int,
        hidden: int = 7168,
        int8: bool = False,
        blocks: bool = False,
        any_scale: bool = False,
        value: int = 128,
    ) -> Self:
        inputs = Inputs(device)
        layer = MlaLayer(
            hidden,
            heads=heads,
            value=value,
            weights=weight_format(int8, blocks),
            any_scale=any_scale,
        )
        unpacked = layer.output_weights(inputs)
        (w_uv, w_o), scales = unpacked
        arguments = layer.mla_output(inputs, Batch.of_tokens(tokens), unpacked).arguments
        return cls(arguments["out"], w_uv, w_o, scales["dequant_scale_w_o"], arguments["w"])

    @cached_property
    def _stock_output(self) -> StockLinear:
        return StockLinear(self.w_o, self.scale)

    @property
    def unfused_note(self) -> str:
        return self._stock_output.note

    def run(self) -> Outputs:
        return (ck.mla_output(self.attention, self.packed),)

    def unfused(self) -> Outputs:
        return (self.unfused_on(self.attention),)

    def unfused_on(self, attention: torch.Tensor) -> torch.Tensor:
        values = attention.new_empty(*attention.shape[:2], self.w_uv.shape[2])
        torch.bmm(attention.transpose(0, 1), self.w_uv, out=values.transpose(0, 1))
        return self._stock_output(values.flatten(1))

    def check(self, outputs: Outputs) -> float:
        ways = routes({"w_uv": self.w_uv, "w_o": self.w_o}, {"dequant_scale_w_o": self.scale})
        define = partial(reference.mla_output, self.attention, precision=torch.float64)
        (y,) = outputs
        (expected,) = nearest(outputs, ([define(**way)] for way in ways))
        return check_rows("y", y, expected, BOUND[self.w_o.dtype])

    @property
    def least_bytes(self) -> int:
        result = len(self.attention) * self.w_o.shape[1] * self.attention.itemsize
        return total_bytes(self.attention, self.w_uv, self.w_o, self.scale) + result

    @property
    def flops(self) -> dict[int, int]:
        return product_flops(len(self.attention), self.w_uv, self.w_o)
