"""Puts published B200 measurements through the cost model, and prints the tables of docs/calibration.md."""

import argparse
import itertools
import multiprocessing
from collections.abc import Iterable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

from tqdm import tqdm

import ptxcheck
from ptxcheck.cost.hardware import EXPECTED, HOPEFUL, WARY
from scripts.calibration import ROWS, Row, Workload

TOLERANCE = 0.15
Times = Mapping[Workload, list[float]]  # as expected, and at the two ends of the unknowns


def modelled_times(workload: Workload, dirty_l2: bool) -> list[float]:
    with ptxcheck.modelling() as run:
        workload(run)
    return [run.estimate(replace(end, l2_starts_dirty=dirty_l2)).microseconds for end in (EXPECTED, HOPEFUL, WARY)]


def figures(row: Row, times: Times) -> list[float]:
    return [row.figure(each, EXPECTED.ghz) for each in zip(*(times[w] for w in row.workloads), strict=True)]


def table(group: str, rows: Iterable[Row], times: Times) -> str:
    lines, errors = ["| Row | Measured | Modelled | Error | Range |", "|---" * 5 + "|"], []
    for row in rows:
        modelled = figures(row, times)
        errors.append(modelled[0] / row.published - 1)
        low, expected, high = (f"{figure:.4g}" for figure in (min(modelled), modelled[0], max(modelled)))
        spread = "" if low == high else f"{low} to {high}"
        lines.append(f"| {row.name} | {row.published:g} | {expected} | {errors[-1]:+.0%} | {spread} |")
    summary = f"{sum(abs(error) <= TOLERANCE for error in errors)} of {len(errors)} rows are within {TOLERANCE:.0%}"
    return f"### {group}\n\nIn {row.unit}. Measured by {row.source}. {summary}.\n\n" + "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the rows whose group or name has all of these")
    parser.add_argument("--jobs", type=int, default=2, help="processes, of up to 3 GiB each (default: 2)")
    options = parser.parse_args()
    rows = [row for row in ROWS if all(word.lower() in f"{row.group} {row.name}".lower() for word in options.words)]
    if not rows:
        parser.error(f"no row matches; the groups are {'; '.join(dict.fromkeys(row.group for row in ROWS))}")

    workloads = {workload: row.dirty_l2 for row in rows for workload in row.workloads}
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        results = pool.map(modelled_times, workloads, workloads.values())
        times = dict(zip(workloads, tqdm(results, total=len(workloads), leave=False, disable=None), strict=True))
    print("\n\n".join(table(*group, times) for group in itertools.groupby(rows, lambda row: row.group)))


if __name__ == "__main__":
    main()
