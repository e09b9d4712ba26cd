"""Measures the CPU time that a call spends in this library's Python, with no GPU.

Calls on CPU tensors go to an executor that allocates and drops the launches. That leaves out what follows on a GPU: the
look-up of the stream, tvm-ffi, the encoding of tensor maps and the launch itself.
"""

import argparse
import functools
import time
import timeit
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from cute_kernels.bench.calls import Batch, Call
from cute_kernels.bench.inputs import Inputs
from cute_kernels.bench.layers import GqaLayer, MlaLayer
from cute_kernels.runtime.executor import Starter, intercepting
from cute_kernels.runtime.launch import Kernel
from cute_kernels.runtime.target import Target
from scripts.docs_tables import markdown, publish
from scripts.speed import drop_ins

# The time follows the number of tensors and launches, and not their sizes.
MLA, GQA = MlaLayer(512, 256, 16), GqaLayer(12, 1, hidden=1024, weights="int8")
BLOCKS = MlaLayer(512, 256, 16, weights="fp8-blocks")
FEW, MANY = Batch(8), Batch(64)


class Dropping:
    def __init__(self) -> None:
        self.target, self.device, self.plans = Target("sm_100a", 148), torch.device("cpu"), dict[tuple, Any]()

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def prepare(self, kernel: Kernel, **arguments: Any) -> Callable[[], None]:
        return lambda: None

    def rehearse(self, variants: object) -> None: ...

    def starter(self, kernel: Kernel, signature: Mapping[str, Any]) -> Starter:
        return lambda numbers, tensors: None


def calls() -> Iterator[tuple[str, Call]]:
    recipes = (*MLA.recipes(), MLA.sparse_mla, MLA.selected_attention, *GQA.recipes())
    for name, recipe in {recipe.__name__: recipe for recipe in recipes}.items():
        yield name, recipe(Inputs("cpu"), FEW)
    for recipe in (BLOCKS.mla_prolog, BLOCKS.mla_output):
        yield f"{recipe.__name__}, FP8 blocks, 64 tokens", recipe(Inputs("cpu"), MANY)


def microseconds(call: Callable[[], object], calls: int) -> float:
    return timeit.timeit(call, timer=time.process_time, number=calls) / calls * 1e6


def measure(run: Callable[[], object], calls: int) -> tuple[float, float]:
    """Of a warm call, and of one with shapes that are new."""
    executor = Dropping()

    def afresh() -> None:
        executor.plans.clear()
        run()

    with intercepting(executor):
        run()
        return microseconds(run, calls), microseconds(afresh, 1)


def best_rows(runs: Mapping[str, Callable[[], object]], calls: int, repeats: int) -> list[tuple[str, str, str]]:
    """Other processes only ever add to a time, and for seconds on end. So the calls take turns, and the best counts."""
    rounds = [{name: measure(run, calls) for name, run in runs.items()} for _ in range(repeats)]
    rows = []
    for name in runs:
        warm, afresh = map(min, zip(*(each[name] for each in rounds), strict=True))
        rows.append((name, f"{warm:.0f}", f"{round(afresh, -1):,.0f}"))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=40)
    parser.add_argument("--docs", action="store_true", help="rewrite the docs' tables")
    options = parser.parse_args()
    operators = {name: functools.partial(call.operator, **call.arguments) for name, call in calls()}
    for key, heading, runs in (("host-time", "Operator", operators), ("drop-in-time", "Drop-in", drop_ins.calls())):
        rows = best_rows(runs, options.calls, options.repeats)
        table = markdown((heading, "Warm, measured µs", "With new shapes"), rows)
        print(table, end="\n\n")
        if options.docs:
            publish(key, table)


if __name__ == "__main__":
    main()
