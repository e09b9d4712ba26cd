"""Takes the library's launches on CPU tensors, and runs their compiled PTX."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any

import torch

from cute_kernels.runtime.cache import Binary, build
from cute_kernels.runtime.executor import Executor, Starter, intercepting
from cute_kernels.runtime.launch import Kernel, Launch, Operand, describe
from cute_kernels.runtime.signature import signature_of
from cute_kernels.runtime.target import Target
from ptxcheck import cubin
from ptxcheck.addresses import arguments_at
from ptxcheck.cost.counts import Tally
from ptxcheck.faults import Fault
from ptxcheck.limits import Geometry
from ptxcheck.machine.cta import POISON
from ptxcheck.machine.launch import Argument, RunningLaunch
from ptxcheck.ordering.pdl import Predecessors
from ptxcheck.program import Program, load_program

Progress = Callable[[str, int, int], None]  # the kernel, its finished clusters, and all its clusters


@dataclass(frozen=True)
class LaunchRecord:
    kernel: str
    geometry: Geometry
    registers: int
    tally: Tally
    forms: frozenset[str]  # each opcode that ran, with its modifiers and what its descriptors said
    branches: dict[int, int]  # by PTX line: bit 0 if some lane fell through, bit 1 if some lane jumped
    hits: list[int]  # how often a warp reached each statement
    findings: list[Fault]  # an outside kernel's faults of ordering
    binary: Binary | None = None
    triggers_before_its_wait: bool = False

    @property
    def counts(self) -> Counter[str]:
        return self.tally.total()

    @property
    def roles(self) -> dict[str, Counter[str]]:
        """The counts of each set of warps that run the same code."""
        return self.tally.by_role()


@dataclass
class Session:
    target: Target
    random: Random
    progress: Progress | None = None
    execute: bool = True
    launches: list[LaunchRecord] = field(default_factory=list)
    plans: dict[tuple, Any] | None = field(default=None, kw_only=True)  # with a table, calls are memoised as on a GPU
    _earlier: Predecessors = field(default_factory=Predecessors)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        tensor.view(-1).view(torch.uint8).fill_(POISON)
        return tensor

    def prepare(self, kernel: Kernel, **arguments: Any) -> Callable[[], None]:
        # The signature is derived from these very tensors, and promises no more than their dtype and rank.
        binary = build(kernel, signature_of(arguments), self.target.arch)
        ptx, launch = binary.ptx.read_text(), describe(kernel, arguments)
        geometry = Geometry(
            launch.grid,
            (launch.threads, 1, 1),
            launch.shared_bytes,
            (launch.cluster, 1, 1),
            launch.pdl,
            launch.blocks_per_sm,
        )
        registers = cubin.resources(binary.cubin).registers
        return functools.partial(
            self.run, ptx, geometry, _arguments(launch), registers, name=kernel.name, binary=binary
        )

    def starter(self, kernel: Kernel, signature: Mapping[str, Any]) -> Starter:
        return lambda numbers, tensors: self.prepare(kernel, **arguments_at(signature, numbers, tensors))()

    def rehearse(self, variants: Callable[[Executor], object]) -> None:
        """Only what runs is compiled here."""

    def run(
        self,
        ptx: str | Program,
        geometry: Geometry,
        arguments: Mapping[str, Argument],
        registers: int = 32,
        *,
        outside: bool = False,
        name: str | None = None,
        binary: Binary | None = None,
    ) -> None:
        """Run any PTX. `arguments` are in the entry's order; a tensor is passed as its address."""
        program = load_program(ptx) if isinstance(ptx, str) else ptx
        name = name or program.entry.name
        try:
            launch = RunningLaunch(program, geometry, registers, self.random, self._earlier, outside)
            launch.bind(arguments)
            tally = Tally(program)
            if self.execute:
                self._execute(name, launch, tally)
        except Fault as fault:
            fault.kernel = name
            raise
        self._earlier = launch.pdl.outcome
        self.launches.append(_record(name, launch, tally, registers, binary))

    def _execute(self, name: str, launch: RunningLaunch, tally: Tally) -> None:
        clusters = launch.clusters()
        self.random.shuffle(clusters)
        for done, index in enumerate(clusters, 1):
            tally.add(launch.run(index))
            if self.progress:
                self.progress(name, done, len(clusters))


def _arguments(launch: Launch) -> dict[str, Argument]:
    arguments: dict[str, Argument] = {}
    for name, param in launch.flat_params().items():
        if isinstance(param, Operand):
            arguments[name] = param if param.constant else param.memory
            arguments |= {f"{name}.stride({i})": stride for i, stride in enumerate(param.strides)}
        else:
            arguments[name] = param
    return arguments


def _record(name: str, launch: RunningLaunch, tally: Tally, registers: int, binary: Binary | None) -> LaunchRecord:
    statements = launch.program.statements
    described = {pc for pc, _ in launch.modes}
    forms = {f"{statements[pc].opcode} [{mode}]" for pc, mode in launch.modes}
    forms |= {statements[pc].opcode for pc, hits in enumerate(launch.hits) if hits and pc not in described}
    branches = {
        s.line: ways
        for s, ways in zip(statements, launch.branches, strict=True)
        if s.guard and s.opcode.startswith("bra")
    }
    findings = list(launch.findings.values())
    is_early = launch.pdl.triggers_before_its_wait
    return LaunchRecord(
        name, launch.geometry, registers, tally, frozenset(forms), branches, launch.hits, findings, binary, is_early
    )


@contextlib.contextmanager
def checking(
    seed: int = 0,
    *,
    sms: int = 148,
    arch: str = "sm_100a",
    progress: Progress | None = None,
    execute: bool = True,
    has_driver: bool = False,
    forces_warp_mma: bool = False,
) -> Iterator[Session]:
    """Inside the block, operators on CPU tensors run their kernels here. The seed picks the schedule.

    With `execute=False` kernels are compiled and their launches checked and recorded, but they do not run.
    With `has_driver=True` small views are staged, as on a GPU. That adds copies, and changes no other launch's kernel.
    The target's keywords are the fields of a `Target`, so `**vars(target)` checks what a real GPU would run.
    """
    target = Target(arch, sms, has_driver=has_driver)
    if forces_warp_mma:
        target = replace(target, forces_warp_mma=True)
    session = Session(target, Random(seed), progress, execute, plans={})
    with intercepting(session):
        yield session
