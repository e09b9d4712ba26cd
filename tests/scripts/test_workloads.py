"""The workloads reach every kernel and nearly every branch, and breaking a kernel makes them fail."""

import dataclasses
import functools
import importlib
import inspect
import itertools
import operator
import pkgutil
import re
from collections import defaultdict

import pytest
import torch

import cute_kernels.kernels
import ptxcheck
from cute_kernels.kernels.common.gemm.kernel import Projection
from cute_kernels.pipelines.loops import ONCE_MARK
from cute_kernels.runtime.launch import Kernel, TensorMap
from scripts.checks.mutants import mutants, source_text
from scripts.checks.replay import record
from scripts.workloads import ALL_WORKLOADS, WORKLOADS, Workload
from scripts.workloads.rare_paths import RARE_PATHS
from tests.kernels.audit import audit
from tests.kernels.cases import BF16, FP16, also
from tests.kernels.split_tiles import SMS, SplitTiles

BY_NAME = {workload.name: workload for workload in ALL_WORKLOADS}


def kernel_classes():
    names = (module.name for module in pkgutil.walk_packages(cute_kernels.kernels.__path__, "cute_kernels.kernels."))
    classes = {kind for name in names for _, kind in inspect.getmembers(importlib.import_module(name), inspect.isclass)}
    return (
        {kind for kind in classes if hasattr(kind, "describe") or issubclass(kind, Projection)}
        - set(filter(inspect.isabstract, classes))
        - {Kernel}
    )


def test_every_kernel_is_in_a_workload(launches):
    for workload in ALL_WORKLOADS:
        with ptxcheck.checking(sms=workload.sms, arch=workload.arch):
            workload.call()
    kernels = [kernel for kernel, _ in launches]
    projections = [kernel.projection for kernel in kernels if hasattr(kernel, "projection")]
    assert set(map(type, kernels + projections)) == kernel_classes()


@pytest.mark.full
def test_workloads_take_both_sides_of_95_percent_of_each_kernels_branches():
    launches = defaultdict(list)
    types = ((BF16, BF16), (FP16, FP16), (FP16, torch.float32))
    # No small call has so many parts. On a whole GPU some warps are left without work.
    merges = [Workload("many parts", sms, SplitTiles(*pair).merge) for pair in types for sms in (SMS, 148)]
    runs = [*itertools.product(range(3), [*WORKLOADS, *merges]), *enumerate(RARE_PATHS)]
    for seed, workload in runs:
        with ptxcheck.checking(seed, sms=workload.sms) as report:
            workload.call()
        for launch in report.launches:
            audit(launch)
            if workload not in RARE_PATHS or launch.binary in launches:  # those bring in no kernel of their own
                launches[launch.binary].append(launch.branches)

    short = {}
    for binary, runs in launches.items():
        one_sided = [line for line in runs[0] if functools.reduce(operator.or_, (run[line] for run in runs)) != 3]
        by_design = binary.ptx.read_text().count(ONCE_MARK)  # these loops cannot go round
        if len(one_sided) - by_design > 0.05 * (len(runs[0]) - by_design):
            short[str(binary.ptx)] = (len(runs[0]), one_sided)
    assert not short


@functools.cache
def last_launch(name):
    return [replay for replay in record(BY_NAME[name]) if replay.kernel != "merge_splits"][-1]


def removed_waits(replay):
    """One for each line of source; `make mutate` tries every unrolled copy."""
    waits = (mutant for mutant in mutants(replay.program) if "try_wait" in mutant.statement.opcode)
    return {mutant.statement.source: mutant for mutant in waits}.values()


@pytest.mark.parametrize(
    "name",
    [
        also("prolog on a cluster"),
        "prolog on one SM",
        "decode on one SM",
        also("int8 prefill on one pair"),
        "decode on sm_90a",
        also("prolog on sm_120a"),
    ],
)
def test_removing_any_barrier_wait_is_caught(name):
    replay = last_launch(name)
    assert replay.fault(seed=1) is None
    assert len(removed_waits(replay)) >= 6  # both sides of three rings, which is the least that a kernel here has
    assert [str(wait.statement) for wait in removed_waits(replay) if not wait.applied_to(replay).fault()] == []


def test_mutation_finds_the_stage_counts():
    """It finds them by the text of their source line, which a rewording of the ring would hide."""
    assert any("stage" in mutant.change for mutant in mutants(last_launch("decode on one SM").program))


def test_fault_names_the_kernel_the_warps_and_both_source_lines():
    replay = last_launch("decode on one SM")
    (wait,) = (wait for wait in removed_waits(replay) if "keys.acquire()" in source_text(wait.statement))
    headline, *accesses = str(wait.applied_to(replay).fault()).splitlines()
    assert headline.startswith("mla_decode: race")
    assert len(accesses) == 2
    for access in accesses:
        assert re.search(r"CTA .* warp \d+ at PTX line \d+ \(tcgen05.*decode/\w+.py:\d+$", access)


@pytest.mark.parametrize("name", ["output on one SM", "prolog on one SM", "decode on one SM"])
def test_changing_any_tensor_maps_swizzle_gives_a_wrong_answer(name):
    replay = last_launch(name)
    maps = {key: argument for key, argument in replay.arguments.items() if isinstance(argument, TensorMap)}
    assert len(maps) >= 2
    for key, tensor_map in maps.items():
        arguments = {**replay.arguments, key: dataclasses.replace(tensor_map, swizzle=0)}
        assert dataclasses.replace(replay, arguments=arguments).fault().kind == "wrong answer"
