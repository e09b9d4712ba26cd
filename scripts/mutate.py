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
    ptx = mutant.apply(replays[0].ptx)
    return next(filter(None, (replay.failure(ptx) for replay in replays)), None)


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

    by_ptx = defaultdict(list)
    for workload in tqdm(WORKLOADS, desc="recording"):
        for replay in record(workload):
            if wanted in replay.kernel:
                by_ptx[replay.ptx].append(replay)
    _jobs.extend((mutant, replays) for ptx, replays in by_ptx.items() for mutant in mutants(ptx))
    if not _jobs:
        parser.error(f"no kernel's name contains {wanted!r}")
    with multiprocessing.get_context("fork").Pool() as pool:
        failures = list(tqdm(pool.imap(_try, range(len(_jobs))), total=len(_jobs), desc="mutants"))

    survivors = [job for job, failure in zip(_jobs, failures, strict=True) if failure is None]
    for mutant, replays in survivors:
        print(f"{replays[0].kernel}: {mutant.change} at {mutant.statement}\n    {explanation(mutant) or 'UNEXPLAINED'}")
    caught = len(_jobs) - len(survivors)
    print(
        f"{caught} of {len(_jobs)} mutants caught ({caught / len(_jobs):.1%}):", dict(Counter(filter(None, failures)))
    )
    return int(caught < REQUIRED * len(_jobs) or not all(explanation(mutant) for mutant, _ in survivors))


if __name__ == "__main__":
    sys.exit(main())
