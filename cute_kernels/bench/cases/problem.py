"""What the benchmark and the cost model need of any operator."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch

from cute_kernels.bench.inputs import Device as Device
from cute_kernels.reference.accuracy import row_errors

Outputs = tuple[torch.Tensor, ...]

_BIT_FLOPS_PER_CYCLE = 16 * 8192  # one SM does 8192 FLOP a cycle in 16 bits, and twice that in 8


class WrongResult(Exception):
    pass


class BenchProblem(ABC):
    """One call of one operator, with its inputs built."""

    @abstractmethod
    def run(self) -> Outputs:
        """Call our operator."""

    @abstractmethod
    def unfused(self) -> Outputs:
        """The same work in stock PyTorch operators, with no host synchronisation, for a graph."""

    @abstractmethod
    def check(self, outputs: Outputs) -> float:
        """Returns the worst row's error against the float64 reference, or raises `WrongResult`."""

    @property
    @abstractmethod
    def least_bytes(self) -> int:
        """Each input read once and each output written once."""

    @property
    @abstractmethod
    def flops(self) -> dict[int, int]:
        """The FLOPs of the matrix products, by their operands' width in bits."""

    @property
    def least_tensor_cycles(self) -> float:
        """At the peak rate, summed over all SMs."""
        return sum(bits * count for bits, count in self.flops.items()) / _BIT_FLOPS_PER_CYCLE

    @property
    def stages(self) -> tuple["BenchProblem", ...]:
        """The parts that must run one after the other, so that their floors add up."""
        return (self,)

    @property
    def unfused_note(self) -> str:
        """How the stock operators' inputs differ from ours."""
        return ""

    def complete_scratch(self, scratch: torch.Tensor) -> None:  # noqa: B027
        """Fill fresh memory as all of a launch would, if its values steer the next launch.

        The cost model runs only a sample of each launch, and the rest would read as zeros.
        """

    def poison(self) -> None:  # noqa: B027
        """Spoil what the call writes in place, so that an earlier result cannot pass for a new."""


@dataclass(frozen=True)
class Case:
    name: str
    shape: str
    # On a B200: the least bytes at 7.2 TB/s, or the FLOPs at 1.5 PFLOP/s in 16 bits and 3.0 in 8.
    floor_us: float
    target_us: float | None  # on a B200, where one has been set
    build: Callable[[Device], BenchProblem]
    parts: int = 1  # a case too long to model whole is that many like parts, one after the other
    build_part: Callable[[Device], BenchProblem] | None = None
    sample_sms: int | None = None  # for the model, where its usual sample would mislead


def weight_format(int8: bool, blocks: bool) -> str:
    if blocks:
        return "fp8-blocks"
    return "int8" if int8 else "16-bit"


def total_bytes(*tensors: torch.Tensor | None) -> int:
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)


def product_flops(tokens: int, *weights: torch.Tensor) -> dict[int, int]:
    sizes = {weight.itemsize for weight in weights}
    return {
        8 * size: 2 * tokens * sum(w.numel() for w in weights if w.itemsize == size)
        for size in sizes
    }


def check_rows(
    name: str, result: torch.Tensor, expected: torch.Tensor, bound: float | torch.Tensor
) -> float:
    if result.shape != expected.shape:
        raise WrongResult(
            f"{name} has shape {list(result.shape)}, and the reference {list(expected.shape)}"
        )
    errors = row_errors(result, expected)
    wrong = ~(errors <= bound)  # NaN fails the comparison
    if wrong.any():
        raise WrongResult(
            f"{int(wrong.sum())} rows of {name} are past their bound; "
            f"the worst is {errors.max():.2e}"
        )
    return errors.max().item()
