"""Compiling, the disk cache, and the host side of a launch."""

import logging
import subprocess
import sys

import pytest
import torch

import cute_kernels as ck
import ptxcheck
from cute_kernels.kernels.merge import MergeSplits, Splits
from cute_kernels.runtime import cache, compiler, sources
from cute_kernels.runtime.signature import signature_of, to_numbers
from cute_kernels.runtime.target import ARCHITECTURES
from scripts.workloads import WORKLOADS
from tests.accuracy import Random
from tests.kernels.audit import audit_binary


def merge_arguments(dtype=torch.bfloat16):
    splits = Splits(torch.zeros(2, 1, 3, 512, dtype=dtype), torch.zeros(2, 1, 3), torch.zeros(1, 8).int(), 1)
    return {"splits": splits, "out": torch.zeros(1, 1, 3, 512, dtype=dtype), "lse": torch.zeros(1, 1, 3), "blocks": 1}


def build_merge(kernel=None, dtype=torch.bfloat16, arch="sm_100a"):
    return cache.build(kernel or MergeSplits(512), signature_of(merge_arguments(dtype)), arch)


def test_cache_key_covers_config_signature_target_dsl_and_source(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("CUTE_KERNELS_CACHE", str(tmp_path / "cache"))
    caplog.set_level(logging.INFO, "cute_kernels")
    first = build_merge()
    assert build_merge() == first and len(caplog.records) == 1

    others = [build_merge(MergeSplits(256)), build_merge(dtype=torch.float16), build_merge(arch="sm_103a")]
    assert ".target sm_103a" in others[-1].ptx.read_text()
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "toolchain", lambda: "another DSL")
        patch.setattr(cache, "_installation", cache._installation.__wrapped__)
        others.append(build_merge())
    with monkeypatch.context() as patch:
        patch.setattr(sources, "digest", lambda *traced: "other source")
        others.append(build_merge())
    assert {first.folder, *(binary.folder for binary in others)} == set((tmp_path / "cache").glob("[!.]*"))
    assert len(caplog.records) == 6


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)
def test_cached_host_function_loads_and_takes_the_numbers_and_refuses_a_cpu_device(workload, monkeypatch):
    """That is as far as the launch path can be followed without a GPU."""
    calls = []
    monkeypatch.setattr(
        ptxcheck.Session, "prepare", lambda _, kernel, **arguments: lambda: calls.append((kernel, arguments))
    )
    with ptxcheck.checking(sms=workload.sms):
        workload.call()
    assert calls
    for kernel, arguments in calls:
        host_function = compiler.load(cache.build(kernel, signature_of(arguments), "sm_100a").object_file)
        numbers, on_cpu = to_numbers(arguments)[0], torch.empty(1, dtype=torch.uint8)
        with pytest.raises(ValueError, match="device_type"):
            host_function(numbers, on_cpu, 0)
        for wrong in (numbers[:-1], [*numbers[:-1], "text"]):  # so the numbers above had passed their checks
            with pytest.raises((TypeError, ValueError), match="numbers"):
                host_function(wrong, on_cpu, 0)


def test_a_warm_up_covers_other_batches_lengths_tables_pools_and_scales(monkeypatch):
    """The projections have one kernel for few tokens and another for many, so it takes a batch of each kind."""
    random = Random()
    prolog = ck.MlaPrologWeights.pack(*random.prolog_weights(64, 64, 16))
    output = ck.MlaOutputWeights.pack(random.normal(16, 512, 8), random.normal(128, 64))

    def step(batch, pages, page, width, scale):
        pool, rotary = ck.MlaCache.allocate(pages, page, "fp8_ds_mla"), random.normal(64)
        slots, table = torch.zeros(batch, 1, dtype=torch.int64), torch.zeros(batch, width, dtype=torch.int32)
        q_nope, q_rope, _ = ck.mla_prolog(random.normal(batch, 1, 64), prolog, rotary, rotary, slots, pool)
        ck.mla_output(ck.mla_decode(q_nope, q_rope, pool, table, table[:, 0], softmax_scale=scale), output)

    built = []
    monkeypatch.setattr("ptxcheck.session.build", lambda *key: built.append(cache.build(*key)) or built[-1])
    with ptxcheck.checking(execute=False) as report:
        step(200, 4, 64, 1, 0.1)
        step(8, 4, 64, 1, 0.1)
        warm = set(built)
        assert "merge_splits" not in [launch.kernel for launch in report.launches]
        step(1, 9, 16, 500, 1)
        step(37, 2, 256, 3, 0.3)
        step(150, 3, 32, 2, 0.2)
    assert set(built) == warm
    assert "merge_splits" in [launch.kernel for launch in report.launches]


def test_more_than_65535_requests_launch_with_bounded_scratch():
    batch, pool = 70000, ck.MlaCache.allocate(1, 64, "fp8_ds_mla")
    q_nope, q_rope = (torch.zeros(width, dtype=torch.bfloat16).expand(batch, 1, 1, width) for width in (512, 64))
    table = torch.zeros(1, dtype=torch.int32).expand(batch, 4096)
    with ptxcheck.checking(execute=False) as report:
        ck.mla_decode(q_nope, q_rope, pool, table, table[:, 0], softmax_scale=1.0)
    grids = {launch.kernel: launch.geometry.grid for launch in report.launches}
    assert grids == {"mla_decode": (148, 1, 1), "merge_splits": (148, 1, 1)}


def test_sizes_beyond_32_bits_are_refused():
    with pytest.raises(ValueError, match="table needs a size of 2147483648"):
        signature_of({"table": torch.zeros(1).expand(2**31)})


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)
@pytest.mark.parametrize("arch", ARCHITECTURES.values())
def test_kernels_assemble_for_both_targets_without_spills_and_keep_their_budgets(arch, workload):
    with ptxcheck.checking(sms=workload.sms, arch=arch, execute=False) as report:
        workload.call()
    assert report.launches
    for launch in report.launches:
        assert f".target {arch}" in launch.binary.ptx.read_text()
        audit_binary(launch.binary)


def test_importing_the_library_imports_neither_the_dsl_nor_the_checker():
    code = "import sys, cute_kernels; print(sorted({'cutlass', 'ptxcheck', 'pipelines'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout == "[]\n"
