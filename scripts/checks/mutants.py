"""Ways to break one synchronising instruction of a kernel's PTX."""

import copy
import dataclasses
import linecache
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ptxcheck.machine.warp import Warp
from ptxcheck.program import Program
from ptxcheck.ptx.syntax import Immediate, Operand, Register, Statement
from scripts.checks.replay import Replay

Instructions = list[tuple[str, list[Operand]]]
Rewrite = Callable[[Statement, Register], Instructions]  # given a spare register, what to run in the statement's place


def _remove(statement: Statement, spare: Register) -> Instructions:
    return []


def _always_pass(statement: Statement, spare: Register) -> Instructions:
    return [("mov.pred", [statement.operands[0], Immediate(1)])]


def _vote_in_the_warp_alone(statement: Statement, spare: Register) -> Instructions:
    return [("vote.sync.any.pred", [statement.operands[0], statement.operands[-1], Immediate(-1)])]


def _narrow_the_scope(statement: Statement, spare: Register) -> Instructions:
    return [(statement.opcode.replace(".cluster.", ".cta."), statement.operands)]


def _add_to_last(amount: int) -> Rewrite:
    def rewrite(statement: Statement, spare: Register) -> Instructions:
        *others, last = statement.operands
        return [("add.s32", [spare, last, Immediate(amount)]), (statement.opcode, [*others, spare])]

    return rewrite


# what the change is called, the opcodes that it applies to, and the change
_CHANGES: tuple[tuple[str, str, Rewrite], ...] = (
    ("wait removed", r"mbarrier\.try_wait", _always_pass),
    (
        "wait removed",
        r"tcgen05\.wait|cp\.async\.wait|griddepcontrol\.wait|bar(rier)?\.(warp\.|cta\.)?sync|barrier\.cluster\.wait",
        _remove,
    ),
    ("wait removed", r"bar(rier)?\.(cta\.)?red\.or", _vote_in_the_warp_alone),
    ("arrive removed", r"(cp\.async\.)?mbarrier\.arrive|barrier\.cluster\.arrive", _remove),
    ("fence removed", r"fence|tcgen05\.fence", _remove),
    ("scope narrowed", r"mbarrier\..*\.cluster\.", _narrow_the_scope),
    ("commit removed", r"tcgen05\.commit", _remove),
    ("too few bytes", r"mbarrier\..*expect_tx", _add_to_last(-16)),
    ("too many bytes", r"mbarrier\..*expect_tx", _add_to_last(16)),
    ("too few arrivals", r"mbarrier\.init", _add_to_last(-1)),
    ("too many arrivals", r"mbarrier\.init", _add_to_last(1)),
    ("a stage too few", "wrap", _add_to_last(-1)),
    ("a stage too many", "wrap", _add_to_last(1)),
)


@dataclass(frozen=True)
class Mutant:
    change: str
    statement: Statement
    index: int  # of the statement in its program
    rewrite: Rewrite

    def applied_to(self, replay: Replay) -> Replay:
        """Only the one statement is decoded again, since loading a whole kernel takes longer than most runs."""
        program = copy.copy(replay.program)
        spare = Register(len(program.poisoned_registers), 32, "spare")
        steps = [
            program.decode(dataclasses.replace(self.statement, opcode=opcode, operands=operands))
            for opcode, operands in self.rewrite(self.statement, spare)
        ]

        def run(warp: Warp) -> Any:
            return next(filter(None, (step(warp) for step in steps)), None)

        program.poisoned_registers = [*program.poisoned_registers, np.zeros(32, np.uint32)]
        program.steps = [*program.steps[: self.index], run, *program.steps[self.index + 1 :]]
        return dataclasses.replace(replay, program=program)


def source_text(statement: Statement) -> str:
    file, _, line = statement.source.rpartition(":")
    return linecache.getline(file, int(line)).strip() if file else ""


def mutants(program: Program) -> Iterator[Mutant]:
    for index, statement in enumerate(program.statements):
        # A stage count is no instruction of its own: it is the comparison at which a ring's cursor wraps.
        wraps = statement.opcode.startswith("setp") and "== self.stages" in source_text(statement)
        for change, pattern, rewrite in _CHANGES:
            if re.match(pattern, "wrap" if wraps else statement.opcode):
                yield Mutant(change, statement, index, rewrite)
