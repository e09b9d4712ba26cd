"""Breaks each wait, arrive, fence, commit, byte count and stage count of every kernel in turn, and lists survivors.

A mutant is caught if ptxcheck reports a fault, or if any byte of memory ends up different. The exit status is 1 if
fewer than 95% of a back end's are caught, or if a survivor has no explanation in survivors.toml.
"""

import argparse
import bisect
import gc
import itertools
import multiprocessing
import re
import sys
import tomllib
from collections import Counter, defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from tqdm import tqdm

import ptxcheck
from cute_kernels.runtime.target import Target
from ptxcheck.program import Program
from scripts.checks.mutants import Mutant, mutants, source_text
from scripts.checks.replay import Replay, record
from scripts.checks.verdicts import Verdicts
from scripts.docs_tables import markdown, publish
from scripts.workloads import ALL_WORKLOADS

REQUIRED = 0.95  # of each back end's mutants
FAMILIES = {"Decode": "_decode", "MLA on a pair": "mla_wide", "Prefill": "prefill", "Projections and the rest": ""}

_jobs: list[tuple[Mutant, list[Replay], Verdicts]] = []  # filled before the workers fork


def _try(index: int) -> str | None:
    mutant, replays, verdicts = _jobs[index]
    return verdicts.first_fault(mutant, replays)


def explain(replay: Replay, mutant: Mutant, known: list[dict[str, Any]]) -> str | None:
    """Uses up one of the matching entry's count, so that an entry cannot hide a new survivor."""
    subjects = {
        "kernel": replay.kernel,
        "workload": replay.workload,
        "opcode": mutant.statement.opcode,
        "source": source_text(mutant.statement),
    }
    for entry in known:
        is_its_back_end = entry.get("backend", "sm100") == Target(replay.program.entry.target, 1).backend
        if (
            is_its_back_end
            and entry["count"]
            and all(re.search(entry.get(key, ""), subject) for key, subject in subjects.items())
        ):
            entry["count"] -= 1
            return entry["reason"]
    return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernel", nargs="?", default="", help="only kernels whose name matches this pattern")
    parser.add_argument("--backend", choices=("sm100", "warp_mma"), help="only this back end's workloads")
    parser.add_argument("--workload", default="", help="only workloads whose name matches this pattern")
    parser.add_argument("--docs", action="store_true", help="rewrite the docs' table, after a run of everything")
    parser.add_argument("--verdicts", type=Path, default="build/verdicts.txt", help="where runs keep what they found")
    options = parser.parse_args()
    if options.docs and (options.kernel or options.backend or options.workload):
        parser.error("--docs needs every kernel")
    wanted = options.kernel
    workloads = [each for each in ALL_WORKLOADS if options.backend in (None, Target(each.arch, each.sms).backend)]
    workloads = [each for each in workloads if re.search(options.workload, each.name)]
    torch.set_num_threads(1)  # a thread pool does not survive the fork

    by_program: dict[Program, list[Replay]] = defaultdict(list)
    for workload in tqdm(workloads, desc="recording"):
        with ptxcheck.checking(sms=workload.sms, arch=workload.arch, execute=False) as plan:
            workload.call()
        for replay in record(workload) if any(re.search(wanted, launch.kernel) for launch in plan.launches) else ():
            if re.search(wanted, replay.kernel):
                bisect.insort(by_program[replay.program], replay, key=lambda replay: replay.instructions)
    verdicts = Verdicts(options.verdicts, itertools.chain(*by_program.values()))
    for program, replays in by_program.items():
        _jobs.extend((mutant, replays, verdicts) for mutant in mutants(program))
    if not _jobs:
        parser.error(f"no kernel's name matches {wanted!r}")
    kinds: Counter[str] = Counter()
    outcomes: dict[str, dict[str, list[bool]]] = defaultdict(lambda: defaultdict(list))
    known, reasons = tomllib.loads(Path(__file__).with_name("survivors.toml").read_text())["survivor"], []
    gc.freeze()  # or each worker would search all the recorded programs for cycles, again and again
    with multiprocessing.get_context("fork").Pool() as pool:
        results = tqdm(pool.imap(_try, range(len(_jobs))), total=len(_jobs), desc="mutants")
        for (mutant, replays, _), kind in zip(_jobs, results, strict=True):
            family = next(name for name, pattern in FAMILIES.items() if pattern in replays[0].kernel)
            outcomes[Target(replays[0].program.entry.target, 1).backend][family].append(bool(kind))
            if kind:
                kinds[kind] += 1
            else:
                reasons.append(explain(replays[0], mutant, known))
                tqdm.write(f"{replays[0].kernel} in '{replays[0].workload}': {mutant.change} at {mutant.statement}")
                tqdm.write(f"    {reasons[-1] or 'UNEXPLAINED'}")

    by_backend = {backend: list(itertools.chain(*families.values())) for backend, families in outcomes.items()}
    rows = []
    for backend, families in outcomes.items():
        for family, caught in [*sorted(families.items()), ("All", by_backend[backend])]:
            rows.append((f"`{backend}`", family, f"{sum(caught):,} of {len(caught):,}", f"{fmean(caught):.1%}"))
    table = markdown(("Back end", "Kernels", "Mutants caught", "Share"), rows)
    print(table, dict(kinds), sep="\n\n")
    if options.docs:
        publish("mutation", table)
    return int(min(map(fmean, by_backend.values())) < REQUIRED or not all(reasons))


if __name__ == "__main__":
    sys.exit(main())
