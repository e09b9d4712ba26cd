"""Keeps HBM busy while attention ends, with the weights of the launches that follow it.

Those cannot ask for their own yet, since attention's CTAs fill the SMs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import cutlass.cute as cute
import torch
from cutlass import Boolean, Int32
from cutlass.cute.arch import WARP_SIZE

from cute_kernels.pipelines.memory import SECTOR_BYTES, TensorArgument
from cute_kernels.runtime import memory
from cute_kernels.runtime.executor import Executor, Start

# What HBM delivers from the last keys to the next launch's first load, which more would hold up.
_MOST_BYTES = 24 << 20
# With fewer CTAs than this takes, the next launches find idle SMs and ask for themselves.
_MOST_BYTES_A_CTA = 256 << 10
_TENSORS = 2


def fitting(weights: Sequence[torch.Tensor], ctas: int) -> Sequence[torch.Tensor]:
    """Return as many of the weights as there is time for. They are in the order of their use."""
    budget = min(_MOST_BYTES, ctas * _MOST_BYTES_A_CTA)
    while sum(memory.extent(each) for each in weights) > budget:
        weights = weights[:-1]
    return weights


@dataclass(frozen=True)
class Stretch:
    """A kernel parameter: the memory from one tensor's first byte to its last."""

    bytes: TensorArgument
    size: Int32

    @classmethod
    def all_of(cls, executor: Executor, weights: Sequence[torch.Tensor]) -> dict[str, "Stretch"]:
        """There are always as many, so that one compiled kernel serves."""
        stretches = [cls(memory.as_bytes(each), memory.extent(each)) for each in weights]
        while len(stretches) < _TENSORS:
            stretches.append(cls(executor.empty((1,), torch.uint8), size=0))
        return {str(index): stretch for index, stretch in enumerate(stretches)}

    def prefetch(self) -> None:
        """Ask L2 for this CTA's share. One warp of each calls this."""
        thread = cute.arch.block_idx()[0] * WARP_SIZE + cute.arch.lane_idx()
        step = cute.arch.grid_dim()[0] * WARP_SIZE * SECTOR_BYTES
        self.bytes.prefetch_sectors(thread * SECTOR_BYTES, self.size, step)


def are_all_asked_for(stretches: Mapping[str, Stretch]) -> Boolean:
    last = stretches.get(str(_TENSORS - 1))
    return Boolean(False) if last is None else last.size > 0


@dataclass(frozen=True)
class Prefetching:
    """Starts an attention kernel that leaves all of its call's `next_weights` in L2."""

    start: Start

    def __call__(self) -> None:
        self.start()
