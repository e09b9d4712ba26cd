"""A compiled outside kernel, with its arguments and the answer that it must give."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

import ptxcheck
from ptxcheck.machine.launch import Argument


@dataclass
class Answer:
    output: torch.Tensor
    expected: torch.Tensor
    tolerance: float = 0.0

    def is_right(self) -> bool:
        return bool(((self.output.double() - self.expected.double()).abs() <= self.tolerance).all())


@dataclass
class Trial:
    ptx: str
    geometry: ptxcheck.Geometry
    arguments: Mapping[str, Argument]
    registers: int
    answers: Sequence[Answer]

    def run(self, seed: int = 0) -> ptxcheck.LaunchRecord:
        for answer in self.answers:
            answer.output.view(torch.uint8).fill_(0xFF)
        with ptxcheck.checking(seed) as session:
            session.run(self.ptx, self.geometry, self.arguments, self.registers, outside=True)
        return session.launches[0]

    def is_right(self) -> bool:
        return all(answer.is_right() for answer in self.answers)


def integers(*shape: int, below: int, seed: int = 0) -> torch.Tensor:
    """Random integers of magnitude under `below`."""
    return torch.randint(1 - below, below, shape, generator=torch.Generator().manual_seed(seed))
