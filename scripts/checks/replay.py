"""Records the workloads' launches with their memory, so that each can be run again alone with changes."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from random import Random
from typing import Any

import torch

import ptxcheck
from cute_kernels.runtime.executor import intercepting
from cute_kernels.runtime.launch import Operand, TensorMap
from cute_kernels.runtime.target import Target
from ptxcheck.machine.launch import Argument
from ptxcheck.program import Program
from scripts.workloads import Workload

# Replays are grouped by their program, so the same PTX must always give the same one.
_program_of = functools.cache(Program)


@dataclass(frozen=True)
class Replay:
    workload: str
    kernel: str
    program: Program
    geometry: ptxcheck.Geometry
    arguments: Mapping[str, Argument]
    registers: int
    memory: list[torch.Tensor]  # the bytes of every storage
    before: list[torch.Tensor]
    after: list[torch.Tensor]
    hits: list[int]  # how often a warp reached each statement
    ptx: str

    @property
    def instructions(self) -> int:
        return sum(self.hits)

    def fault(self, seed: int = 0) -> ptxcheck.Fault | None:
        """Run the launch again. A difference in any byte of memory is a fault of the kind "wrong answer"."""
        for memory, before in zip(self.memory, self.before, strict=True):
            memory.copy_(before)
        try:
            with ptxcheck.checking(seed) as session:
                session.run(self.program, self.geometry, self.arguments, self.registers, name=self.kernel)
        except ptxcheck.Fault as fault:
            if fault.kind in ("syntax", "unsupported"):
                raise  # the mutant was never tried
            return fault
        return None if all(map(torch.equal, self.memory, self.after)) else ptxcheck.Fault("wrong answer", "")


@dataclass
class _Recorder(ptxcheck.Session):
    workload: str = ""
    replays: list[Replay] = field(default_factory=list)

    def run(
        self, ptx: Any, geometry: ptxcheck.Geometry, arguments: Mapping[str, Argument], registers: int = 32, **rest: Any
    ) -> None:
        unmapped = (each.tensor if isinstance(each, TensorMap) else each for each in arguments.values())
        tensors = (each.memory if isinstance(each, Operand) else each for each in unmapped)
        storages = [tensor.untyped_storage() for tensor in tensors if isinstance(tensor, torch.Tensor)]
        memory = [torch.empty(0, dtype=torch.uint8).set_(storage) for storage in storages]
        before = [each.clone() for each in memory]
        program = _program_of(ptx)
        super().run(program, geometry, arguments, registers, **rest)
        after = [each.clone() for each in memory]
        launch = (self.workload, rest["name"], program, geometry, arguments, registers)
        self.replays.append(Replay(*launch, memory, before, after, self.launches[-1].hits, ptx))


def record(workload: Workload) -> list[Replay]:
    recorder = _Recorder(Target(workload.arch, workload.sms, has_driver=False), Random(0), workload=workload.name)
    with intercepting(recorder):
        workload.call()
    return recorder.replays
