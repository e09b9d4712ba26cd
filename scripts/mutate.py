"""Breaks each wait, arrive, fence, commit, byte count and stage count of every kernel in turn, and lists survivors.

A mutant is caught if ptxcheck reports a fault, or if any byte of memory ends up different. The exit status is 1 if
fewer than 95% are caught, or if a survivor has no explanation in survivors.toml.
"""

import argparse
import multiprocessing
import re
import sys
import tomllib
from collections import Counter, defaultdict
from pathlib import Path

import torch
from tqdm import tqdm

from scripts.mutants import Mutant, mutants, source_text
from scripts.replay import Replay, record
from scripts.workloads import WORKLOADS

REQUIRED = 0.95

_jobs: list[tuple[Mutant, list[Replay]]] = []  # filled before the workers fork


def _try(index: int) -> str | None:
    mutant, replays = _jobs[index]
    faults = (mutant.applied_to(replay).fault() for replay in replays)
    return next((fault.kind for fault in faults if fault), None)


def explanation(mutant: Mutant) -> str | None:
    survivors = tomllib.loads(Path(__file__).with_name("survivors.toml").read_text())["survivor"]
    matching = (
        survivor["reason"]
        for survivor in survivors
        if re.match(survivor["opcode"], mutant.statement.opcode) and survivor["source"] in source_text(mutant.statement)
    )
    return next(matching, None)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernel", nargs="?", default="", help="only kernels whose name contains this")
    wanted = parser.parse_args().kernel
    torch.set_num_threads(1)  # a thread pool does not survive the fork

    by_program = defaultdict(list)
    for workload in tqdm(WORKLOADS, desc="recording"):
        for replay in record(workload):
            if wanted in replay.kernel:
                by_program[replay.program].append(replay)
    _jobs.extend((mutant, replays) for program, replays in by_program.items() for mutant in mutants(program))
    if not _jobs:
        parser.error(f"no kernel's name contains {wanted!r}")
    kinds: Counter[str] = Counter()
    survivors = []
    with multiprocessing.get_context("fork").Pool() as pool:
        results = tqdm(pool.imap(_try, range(len(_jobs))), total=len(_jobs), desc="mutants")
        for (mutant, replays), kind in zip(_jobs, results, strict=True):
            if kind:
                kinds[kind] += 1
            else:
                survivors.append(mutant)
                tqdm.write(f"{replays[0].kernel}: {mutant.change} at {mutant.statement}")
                tqdm.write(f"    {explanation(mutant) or 'UNEXPLAINED'}")

    caught = len(_jobs) - len(survivors)
    print(f"{caught} of {len(_jobs)} mutants caught ({caught / len(_jobs):.1%}):", dict(kinds))
    return int(caught < REQUIRED * len(_jobs) or not all(explanation(mutant) for mutant in survivors))


if __name__ == "__main__":
    sys.exit(main())
