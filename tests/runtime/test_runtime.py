"""Compiling, the disk cache, and the host side of a launch."""

import logging
import subprocess
import sys
import threading
from functools import partial

import pytest
import torch

import cute_kernels as ck
import ptxcheck
from cute_kernels.kernels.common.merge import MergeSplits, Splits
from cute_kernels.runtime import cache, compiler, sources
from cute_kernels.runtime.context import OncePerThread
from cute_kernels.runtime.signature import signature_of, to_numbers
from cute_kernels.runtime.target import ARCHITECTURES
from scripts.workloads import WORKLOADS
from tests.helpers.glm_cases import Glm
from tests.kernels.audit import audit_binary
from tests.kernels.cases import as_cases
from tests.kernels.launches import kernels_of


def merge_arguments(dtype=torch.bfloat16):
    splits = Splits(torch.zeros(2, 1, 3, 512, dtype=dtype), torch.zeros(2, 1, 3), torch.zeros(1, 8).int(), 1)
    out, lse = torch.zeros(1, 1, 3, 512, dtype=dtype), torch.zeros(1, 1, 3)
    return {"splits": splits, "out": out, "lse": lse, "blocks": 1, "channels": 512, "channel_shift": 9}


def build_merge(kernel=None, dtype=torch.bfloat16, arch="sm_100a"):
    return cache.build(kernel or MergeSplits(), signature_of(merge_arguments(dtype)), arch)


def test_cache_key_covers_config_signature_target_dsl_and_source(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("CUTE_KERNELS_CACHE", str(tmp_path / "cache"))
    caplog.set_level(logging.INFO, "cute_kernels")
    first = build_merge()
    assert build_merge() == first and len(caplog.records) == 1

    others = [build_merge(MergeSplits("other")), build_merge(dtype=torch.float16), build_merge(arch="sm_103a")]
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


@pytest.mark.parametrize("workload", as_cases(WORKLOADS), ids=lambda workload: workload.name)
def test_cached_host_function_loads_and_takes_the_numbers_and_refuses_a_cpu_device(workload, launches):
    """That is as far as the launch path can be followed without a GPU."""
    with ptxcheck.checking(sms=workload.sms):
        workload.call()
    assert launches
    for kernel, arguments in launches:
        host_function = compiler.load(cache.build(kernel, signature_of(arguments), "sm_100a").object_file)
        numbers, on_cpu = to_numbers(arguments)[0], torch.empty(1, dtype=torch.uint8)
        with pytest.raises(ValueError, match="device_type"):
            host_function(numbers, on_cpu, 0)
        for wrong in (numbers[:-1], [*numbers[:-1], "text"]):  # so the numbers above had passed their checks
            with pytest.raises((TypeError, ValueError), match="numbers"):
                host_function(wrong, on_cpu, 0)


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape[-1], dtype=dtype).expand(shape)


@pytest.mark.parametrize("down, up", [(None, None), (None, torch.int8), (torch.int8, torch.int8)], ids=str)
def test_a_warm_up_covers_other_batches_lengths_tables_pools_and_scales(down, up):
    """With DeepSeek's sizes for 16 heads, and one shard of GLM's."""

    def weight(name, depth, columns, dtype):
        scale = {f"dequant_scale_{name}": torch.ones(columns)} if dtype else {}
        return {name: torch.empty(columns, depth, dtype=dtype or torch.bfloat16).T, **scale}

    matrices = weight("w_dq", 7168, 1536, down) | weight("w_dkv_kr", 7168, 576, down)
    matrices |= weight("w_uq_qr", 1536, 16 * 192, up)
    prolog = ck.MlaPrologWeights.pack(**matrices, w_uk=zeros(16, 128, 512), gamma_cq=zeros(1536), gamma_ckv=zeros(512))
    output = ck.MlaOutputWeights.pack(zeros(16, 512, 128), **weight("w_o", 2048, 7168, up))
    glm = Glm.random(1, hidden=1024, heads=12).w

    def step(batch, pages=4, page=64, width=1, scale=0.1):
        pool, rotary = ck.MlaCache.allocate(pages, page, "fp8_ds_mla"), zeros(64)
        slots, table = zeros(batch, 1, dtype=torch.int64), zeros(batch, width, dtype=torch.int32)
        q_nope, q_rope = zeros(batch, 1, 16, 512), zeros(batch, 1, 16, 64)
        ck.mla_prolog(zeros(batch, 1, 7168), prolog, rotary, rotary, slots, pool)
        ck.mla_decode(q_nope, q_rope, pool, table, table[:, 0], softmax_scale=scale)
        ck.mla_output(q_nope, output)
        ck.glm_qkv(zeros(batch, 1024), None, glm, zeros(batch, 32), zeros(batch, 32))

    warm = kernels_of(partial(step, 8))
    later = [(1, 9, 16, 500, 1), (37, 2, 256, 3, 0.3), *((n,) for n in (32, 33, 64, 65, 129, 257, 600, 1024, 5000))]
    assert set().union(*(kernels_of(partial(step, *sizes), rehearses=False) for sizes in later)) <= warm.keys()
    for name in ("mla_prolog_down", "mla_prolog_up", "glm_qkv"):
        assert len({kernel for kernel in warm.values() if kernel.name == name}) <= 4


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


def on_target(arch, workload):
    """By default the second target gets one kernel whose code differs there, since a B300 has no int8 MMA."""
    is_default = (arch == "sm_100a" and not workload.full) or workload.name == "int8 output on one SM"
    return pytest.param(arch, workload, id=f"{arch}-{workload.name}", marks=[pytest.mark.full] * (not is_default))


@pytest.mark.parametrize(
    "arch, workload", [on_target(arch, each) for arch in ARCHITECTURES.values() for each in WORKLOADS]
)
def test_kernels_assemble_for_both_targets_without_spills_and_keep_their_budgets(arch, workload):
    with ptxcheck.checking(sms=workload.sms, arch=arch, execute=False) as report:
        workload.call()
    assert report.launches
    for launch in report.launches:
        assert f".target {arch}" in launch.binary.ptx.read_text()
        audit_binary(launch.binary)


def test_each_thread_binds_its_context_once_and_tries_again_after_a_failure():
    bound = []

    def bind():
        bound.append(threading.current_thread().name)
        if len(bound) == 1:
            raise RuntimeError("no context")

    once = OncePerThread(bind)
    with pytest.raises(RuntimeError):
        once()
    for name in ("first", "second"):
        once()
        thread = threading.Thread(target=lambda: [once(), once()], name=name)
        thread.start()
        thread.join()
    assert bound == [threading.current_thread().name] * 2 + ["first", "second"]


def test_importing_the_library_imports_neither_the_dsl_nor_the_checker():
    code = "import sys, cute_kernels; print(sorted({'cutlass', 'ptxcheck', 'pipelines'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout == "[]\n"
