"""Ways to break one synchronising instruction of a kernel's PTX."""

import linecache
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ptxcheck.ptx.parser import parse
from ptxcheck.ptx.syntax import Statement

Rewrite = Callable[[str, list[str]], str]  # (opcode, operands) → the PTX to put in their place


def _remove(opcode: str, operands: list[str]) -> str:
    return ""


def _always_pass(opcode: str, operands: list[str]) -> str:
    return f"mov.pred {operands[0]}, 1;"


def _vote_in_the_warp_alone(opcode: str, operands: list[str]) -> str:
    return f"vote.sync.any.pred {operands[0]}, {operands[-1]}, -1;"


def _add_to_last(amount: int) -> Rewrite:
    def rewrite(opcode: str, operands: list[str]) -> str:
        *others, last = operands
        return f"{{ .reg .b32 wrong; add.s32 wrong, {last}, {amount}; {opcode} {', '.join(others)}, wrong; }}"

    return rewrite


# what the change is called, the opcodes that it applies to, and the change
_CHANGES: tuple[tuple[str, str, Rewrite], ...] = (
    ("wait removed", r"mbarrier\.try_wait", _always_pass),
    (
        "wait removed",
        r"tcgen05\.wait|griddepcontrol\.wait|bar(rier)?\.(warp\.|cta\.)?sync|barrier\.cluster\.wait",
        _remove,
    ),
    ("wait removed", r"bar(rier)?\.(cta\.)?red\.or", _vote_in_the_warp_alone),
    ("arrive removed", r"mbarrier\.arrive|barrier\.cluster\.arrive", _remove),
    ("fence removed", r"fence|tcgen05\.fence", _remove),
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
    rewrite: Rewrite

    def apply(self, ptx: str) -> str:
        lines, opcode = ptx.split("\n"), self.statement.opcode

        def replace(match: re.Match[str]) -> str:
            assert not match[1], "a guarded instruction needs a rewrite that keeps its guard"
            return self.rewrite(opcode, [operand.strip() for operand in match[2].split(",")])

        pattern = rf"(@\S+\s+)?{re.escape(opcode)}([^;]*);"
        lines[self.statement.line - 1], count = re.subn(pattern, replace, lines[self.statement.line - 1], count=1)
        assert count == 1
        return "\n".join(lines)


def source_text(statement: Statement) -> str:
    file, _, line = statement.source.rpartition(":")
    return linecache.getline(file, int(line)).strip() if file else ""


def mutants(ptx: str) -> Iterator[Mutant]:
    for statement in parse(ptx).statements:
        # A stage count is no instruction of its own: it is the comparison at which a ring's cursor wraps.
        wraps = statement.opcode.startswith("setp") and "== self.stages" in source_text(statement)
        for change, pattern, rewrite in _CHANGES:
            if re.match(pattern, "wrap" if wraps else statement.opcode):
                yield Mutant(change, statement, rewrite)
