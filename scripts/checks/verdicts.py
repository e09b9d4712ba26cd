"""Keeps what each mutant did to each launch, so that after an edit only the kernels that changed are tried again.

A verdict holds for one checker, one kernel's code without its line info, and one input.
"""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import ptxcheck
from scripts.checks import mutants
from scripts.checks.mutants import Mutant
from scripts.checks.replay import Replay
from scripts.checks.same_code import without_line_info


class Verdicts:
    """A file with a line for each trial: its name, a tab, and the kind of the fault, if there was one."""

    def __init__(self, file: Path, replays: Iterable[Replay]) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
        self._file = file
        self._known = dict(line.split("\t") for line in file.read_text().splitlines())
        checker = _checker_source()
        self._digests = {id(replay): _digest(replay, checker) for replay in replays}

    def first_fault(self, mutant: Mutant, replays: list[Replay]) -> str | None:
        """The kind of fault with which one of a kernel's launches catches the mutant, or None if it survives all."""
        trials = {
            f"{self._digests[id(replay)]} {mutant.index} {mutant.change}": replay
            for replay in replays
            if replay.hits[mutant.index]  # the others never reach the change
        }
        if caught := next(filter(None, map(self._known.get, trials)), None):
            return caught
        for name, replay in trials.items():
            if name in self._known:
                continue
            fault = mutant.applied_to(replay).fault()
            with self._file.open("a") as file:
                file.write(f"{name}\t{fault.kind if fault else ''}\n")
            if fault:
                return fault.kind
        return None


def _checker_source() -> bytes:
    """All that decides a verdict. The cost model does not."""
    checker = Path(ptxcheck.__file__).parent
    files = [file for file in sorted(checker.rglob("*.py")) if not file.is_relative_to(checker / "cost")]
    return b"".join(file.read_bytes() for file in (*files, Path(mutants.__file__)))


def _digest(replay: Replay, checker: bytes) -> str:
    """The statements that ran stand for the scalar arguments."""
    digest = hashlib.sha256(checker)
    digest.update(repr((without_line_info(replay.ptx), replay.geometry, replay.hits)).encode())
    for memory in replay.before:
        digest.update(memory.numpy().tobytes())
    return digest.hexdigest()[:24]
