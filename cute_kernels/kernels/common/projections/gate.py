"""The output gate, whose sigmoid multiplies the result of the product with w_uv."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Float32, Int32, Vector

from cute_kernels.kernels.common.softmax import LOG2_E, exp2
from cute_kernels.pipelines.integers import Divisor, divide
from cute_kernels.pipelines.memory import TensorArgument, vector


@dataclass(frozen=True)
class Gate:
    """A kernel argument. Its grid of tokens is its own, since its strides are."""

    values: TensorArgument  # [outer, inner, head, feature]
    inner: Divisor
    last_token: Int32

    @classmethod
    def of(cls, gate: torch.Tensor) -> "Gate":
        outer, inner = gate.shape[:2]
        return cls(gate, Divisor.of(inner), last_token=outer * inner - 1)

    def load_tokens(self, head: Int32, feature: Int32, first: Int32, count: int) -> Vector:
        """Load one feature of some neighbouring tokens. Any past the last repeat it."""
        tokens = [cutlass.min(first + i, self.last_token) for i in range(count)]
        places = [divide(token, self.inner) for token in tokens]
        return vector([self.values.load((*place, head, feature)) for place in places])

    def load_features(self, head: Int32, first: Int32, token: Int32, count: int) -> Vector:
        """Load some neighbouring features of one token."""
        return self.values.load((*divide(token, self.inner), head, first), count)


def sigmoid(gates: Vector) -> Vector:
    """In fp32. Where the exponential overflows, the reciprocal is zero, as it should be."""
    exponents = (gates.to(Float32) * -LOG2_E).to_elements()
    return vector([cute.arch.rcp_approx(1 + exp2(each)) for each in exponents])
