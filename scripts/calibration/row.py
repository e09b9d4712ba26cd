"""One published measurement, and how to get the same figure from modelled times."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from ptxcheck import Session

Workload = Callable[[Session], object]  # hashable, and equal to another that makes the same launches


@dataclass(frozen=True)
class Row:
    group: str
    name: str
    column: str
    published: float
    unit: str
    source: str
    workloads: tuple[Workload, ...]  # each is timed alone, from a cold L2
    figure: Callable[[Sequence[float], float], float]  # from the µs of each workload and the clock in GHz
    dirty_l2: bool = False  # the benchmark emptied the L2 by writing


def random_tensor(*shape: int, dtype: torch.dtype, seed: int = 0) -> torch.Tensor:
    """Standard normal values, quick at any size. They repeat with a prime period, so that rows still differ."""
    tensor = torch.empty(shape, dtype=dtype)
    block = torch.randn(min(tensor.numel(), 1_000_003), generator=torch.Generator().manual_seed(seed)).to(dtype)
    for part in tensor.view(-1).split(len(block)):
        part.copy_(block[: len(part)])
    return tensor
