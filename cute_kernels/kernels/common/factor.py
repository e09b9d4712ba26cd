"""A scale that callers give as Python numbers, as scalars on the device, or as both."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce

import cutlass.cute as cute
import torch
from cutlass import Float32, Int32
from cutlass.cute.arch import WARP_SIZE

from cute_kernels.kernels.common.optional import OptionalTensor
from cute_kernels.pipelines.memory import GlobalTensor
from cute_kernels.pipelines.reduce import warp_max
from cute_kernels.runtime.executor import Executor


@dataclass(frozen=True)
class Factor:
    """A product of named terms. One kernel serves whether each is a number, a tensor or absent."""

    number: Float32  # the product of the terms that are numbers
    tensors: Mapping[str, OptionalTensor]  # one for every term, given or not

    @classmethod
    def of(cls, executor: Executor, **terms: torch.Tensor | float | None) -> "Factor":
        tensors = {}
        for name, term in terms.items():
            tensor = term.view(1) if isinstance(term, torch.Tensor) else None
            tensors[name] = OptionalTensor.of(executor, tensor, rank=1, dtype=torch.float32)
        numbers = [term for term in terms.values() if isinstance(term, float)]
        return cls(math.prod(numbers, start=1.0), tensors)

    def load(self) -> Float32:
        """The product. Call this after the PDL wait, since the kernel before may compute a term."""
        # All the loads start before any is used, so that they overlap.
        loaded = [tensor.load_if(True, (0,)) for tensor in self.tensors.values()]
        product = self.number
        for tensor, value in zip(self.tensors.values(), loaded, strict=True):
            product = product * tensor.otherwise(value, 1.0)
        return product


def largest_scale(scales: GlobalTensor, channels: int, lane: Int32 | None = None) -> Float32:
    """The largest magnitude among scales by channel. A whole warp calls this."""
    lane = cute.arch.lane_idx() if lane is None else lane
    own = [scales.load((first + lane,)) for first in range(0, channels, WARP_SIZE)]
    magnitudes = (cute.arch.fmax(scale, -scale) for scale in own)
    return warp_max(reduce(cute.arch.fmax, magnitudes))
