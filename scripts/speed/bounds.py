"""Records what each workload's kernels count, in bounds.toml. A test fails when a count passes its bound."""

import argparse
import math
import re
import tomllib
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

import ptxcheck
from scripts.workloads import ALL_WORKLOADS, Workload

TABLE = Path(__file__).with_suffix(".toml")
HEADER = "# Bounds on counted figures, from `python -m scripts.speed.bounds`. Rewrite them only when growth is meant.\n"
COUNTS = (
    "global bytes loaded",
    "global bytes stored",
    "shared port cycles",
    "bank conflict cycles",
    "tensor cycles",
    "MUFU cycles",
    "issue slots",
)
HEADROOM = 1.03  # the schedule decides how often a wait is retried

Counts = dict[str, dict[str, int]]  # by kernel


def count(workload: Workload) -> Counts:
    with ptxcheck.checking(sms=workload.sms, arch=workload.arch) as report:
        workload.call()
    return counts_of(report.launches)


def counts_of(launches: Iterable[ptxcheck.LaunchRecord]) -> Counts:
    kernels: dict[str, Counter[str]] = defaultdict(Counter)
    for launch in launches:
        kernels[launch.kernel] += launch.counts + Counter(launches=1)
    return {kernel: {name: counts[name] for name in ("launches", *COUNTS)} for kernel, counts in kernels.items()}


def excesses(counts: Counts, bounds: Counts) -> list[str]:
    """A kernel that has no bounds may count nothing."""
    return [
        f"{kernel}: {value} {name}, over {bound}"
        for kernel, figures in counts.items()
        for name, value in figures.items()
        if value > (bound := bounds.get(kernel, {}).get(name, 0))
    ]


def recorded() -> dict[str, Counts]:
    return tomllib.loads(TABLE.read_text())


def _with_headroom(counts: Counts) -> Counts:
    return {
        kernel: {name: math.floor(value * HEADROOM) for name, value in figures.items()}
        for kernel, figures in counts.items()
    }


def _lines(table: dict[str, Counts]) -> Iterable[str]:
    for workload in ALL_WORKLOADS:
        for kernel, figures in table.get(workload.name, {}).items():
            yield f'\n["{workload.name}".{kernel}]\n'
            yield from (f'"{name}" = {value}\n' for name, value in figures.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only the workloads whose names have this regex")
    pattern = parser.parse_args().pattern
    table = recorded()
    for workload in (each for each in ALL_WORKLOADS if re.search(pattern, each.name)):
        table[workload.name] = _with_headroom(count(workload))
        TABLE.write_text(HEADER + "".join(_lines(table)))  # so that an interruption loses nothing


if __name__ == "__main__":
    main()
