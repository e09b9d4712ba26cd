"""Each target has its own limits and instructions, and NVIDIA's assembler agrees about the instructions."""

import re
import subprocess

import pytest
import triton

import ptxcheck
from cute_kernels.runtime.target import Target
from ptxcheck import cubin
from ptxcheck.program import Program
from ptxcheck.targets import RESTRICTIONS
from tests.checker.handwritten import mma, module, run

SM100 = ("sm_100a", "sm_103a")
SM120 = ("sm_120a", "sm_121a")
BLACKWELL = (*SM100, *SM120)
DATA_CENTRE = ("sm_90a", *SM100)
EVERY = ("sm_90a", *BLACKWELL)

LOAD = "cp.async.bulk.tensor.2d.shared::{}.global.mbarrier::complete_tx::bytes{} [%smem], [%map, {}], [%bar]{};"
BOX = "{0, 0}"
ROWS = "{0, 0, 1, 2, 3}"
HALF = ".reg .b16 %h;"
WARP_MMA = "mma.sync.aligned.m16n8k32.row.col.{} {{%r0, %r1, %r2, %r3}}, {{%t, %t, %t, %t}}, {{%t, %t}}, {{%r0, %r1, %r2, %r3}};"

# A statement, and the targets that have it.
INSTRUCTIONS = {
    "tcgen05": ("tcgen05.fence::before_thread_sync;", SM100),
    "int8 tcgen05": (mma().replace("kind::f16", "kind::i8"), ("sm_100a",)),
    "add of pairs": ("add.rn.f32x2 %d0, %d1, %d2;", BLACKWELL),
    "fma of pairs": ("fma.rn.f32x2 %d0, %d1, %d2, %d3;", BLACKWELL),
    "mixed add": (HALF + "add.rn.f32.bf16 %r0, %h, %r1;", BLACKWELL),
    "max of three": ("max.NaN.f32 %r0, %r1, %r2, %r3;", BLACKWELL),
    "max of two": ("max.NaN.f32 %r0, %r1, %r2;", EVERY),
    "redux of floats": ("redux.sync.max.f32 %r0, %r1, -1;", SM100),
    "redux of integers": ("redux.sync.max.s32 %r0, %r1, -1;", EVERY),
    "e4m3 to bf16": (HALF + "cvt.rn.bf16x2.e4m3x2 %r0, %h;", BLACKWELL),
    "e5m2 to bf16": (HALF + "cvt.rn.bf16x2.e5m2x2 %r0, %h;", BLACKWELL),
    "bf16 to e4m3": (HALF + "cvt.rn.satfinite.e4m3x2.bf16x2 %h, %r0;", BLACKWELL),
    "e4m3 to f16": (HALF + "cvt.rn.f16x2.e4m3x2 %r0, %h;", EVERY),
    "e2m1 to f16": (".reg .b8 %b; cvt.rn.f16x2.e2m1x2 %r0, %b;", BLACKWELL),
    "e2m1 to bf16": (".reg .b8 %b; cvt.rn.bf16x2.e2m1x2 %r0, %b;", BLACKWELL),
    "s2f6 to bf16": (HALF + "cvt.rn.scaled::n2::ue8m0.bf16x2.s2f6x2 %r0, %h, %h;", BLACKWELL),
    "ldmatrix of bytes": ("ldmatrix.sync.aligned.m16n16.x1.trans.shared.b8 {%r0, %r1}, [%smem];", BLACKWELL),
    "stmatrix": ("stmatrix.sync.aligned.m8n8.x1.trans.shared.b16 [%smem], {%r0};", EVERY),
    "256-bit store": ("st.global.v8.b32 [%data], {%t, %t, %t, %t, %t, %t, %t, %t};", BLACKWELL),
    "256-bit load": ("ld.global.v4.b64 {%d0, %d1, %d2, %d3}, [%data];", BLACKWELL),
    "128-bit store": ("st.global.v2.b64 [%data], {%d0, %d1};", EVERY),
    "e4m3 mma.sync": (WARP_MMA.format("f32.e4m3.e4m3.f32"), EVERY),
    "st.async": ("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%smem], %t, [%bar];", EVERY),
    "TMA to its own CTA": (LOAD.format("cta", "", BOX, ""), EVERY),
    "TMA to shared::cluster": (LOAD.format("cluster", "", BOX, ""), DATA_CENTRE),
    "TMA multicast": (HALF + LOAD.format("cluster", ".multicast::cluster", BOX, ", %h"), DATA_CENTRE),
    "TMA for a pair": (LOAD.format("cluster", ".cta_group::2", BOX, ""), SM100),
    "gather4": (LOAD.format("cta", ".tile::gather4", ROWS, ""), BLACKWELL),
    "gather4 to shared::cluster": (LOAD.format("cluster", ".tile::gather4", ROWS, ""), SM100),
    "gather4 prefetch": (f"cp.async.bulk.prefetch.tensor.2d.L2.global.tile::gather4 [%map, {ROWS}];", SM100),
    "scatter4": (f"cp.async.bulk.tensor.2d.global.shared::cta.tile::scatter4.bulk_group [%map, {ROWS}], [%smem];", SM100),
}  # fmt: skip


def checker_takes(statement, target):
    try:
        Program(module(statement, target))
    except ptxcheck.Fault as fault:
        assert fault.kind == "target"
        assert target in fault.message
        return False
    return True


def assembler_takes(statement, target, folder):
    """As an instruction, and not as a call."""
    source = folder / "probe.ptx"
    binary = folder / "probe.cubin"
    source.write_text(module(statement, target).replace(".version 9.1", ".version 9.2"))
    command = [triton.knobs.nvidia.ptxas_blackwell.path, f"-arch={target}", source, "-o", binary]
    if subprocess.run(command, capture_output=True).returncode:
        return False
    return "async" not in statement or "CALL" not in cubin.sass(binary)


@pytest.mark.parametrize("statement, targets", INSTRUCTIONS.values(), ids=INSTRUCTIONS)
def test_instruction_is_refused_where_it_is_missing(statement, targets):
    assert {target for target in EVERY if checker_takes(statement, target)} == set(targets)


@pytest.mark.parametrize("statement, targets", INSTRUCTIONS.values(), ids=INSTRUCTIONS)
def test_assembler_agrees(statement, targets, tmp_path):
    assert {target for target in EVERY if assembler_takes(statement, target, tmp_path)} == set(targets)


@pytest.mark.parametrize("target", ["sm_90a", "sm_100a", "sm_120a"])
def test_proxy_fence_assembles_as_the_release_fence_that_it_is_taken_for(target, tmp_path):
    def fences(fence):
        assert assembler_takes(f"ld.shared.b32 %r0, [%smem]; {fence} st.global.b32 [%data], %r0;", target, tmp_path)
        return re.findall(r"(?:MEMBAR|FENCE)[\w.]*", cubin.sass(tmp_path / "probe.cubin"))

    assert fences("") == []
    assert fences("fence.proxy.async.shared::cta;") == fences("fence.release.sync_restrict::shared::cta.cluster;") != []


def test_every_restriction_has_a_case():
    programs = [Program(module(statement, "sm_100a")) for statement, _ in INSTRUCTIONS.values()]
    statements = [statement for program in programs for statement in program.statements]

    assert [each.what for each in RESTRICTIONS if not any(map(each.covers, statements))] == []


SMALL = {"shared_bytes": 0, "registers": 16}
# The targets, the rest of the launch, the field that is at its limit, that limit, and the refusal beyond it.
LIMITS = [
    (DATA_CENTRE, {}, "shared_bytes", 232_448, "shared memory"),
    (SM120, {}, "shared_bytes", 101_376, "shared memory"),
    (DATA_CENTRE, {"blocks_per_sm": 2}, "shared_bytes", 115_712, "shared memory"),
    (SM120, {"blocks_per_sm": 2}, "shared_bytes", 50_176, "shared memory"),
    (DATA_CENTRE, SMALL | {"block": (512, 1, 1)}, "blocks_per_sm", 4, "threads"),
    (SM120, SMALL | {"block": (512, 1, 1)}, "blocks_per_sm", 3, "threads"),
    (DATA_CENTRE, SMALL | {"block": (32, 1, 1)}, "blocks_per_sm", 32, "CTAs"),
    (SM120, SMALL | {"block": (32, 1, 1)}, "blocks_per_sm", 24, "CTAs"),
    (EVERY, {"block": (256, 1, 1), "blocks_per_sm": 2}, "registers", 128, "registers"),
]


@pytest.mark.parametrize("targets, launch, field, limit, message", LIMITS)
def test_launch_may_reach_a_limit_and_not_pass_it(targets, launch, field, limit, message):
    for target in targets:
        assert run("@%first st.global.b32 [%data], 7;", target=target, **launch, **{field: limit})[0] == 7
        with pytest.raises(ptxcheck.Fault, match=f"launch: .*{message}.*{target}"):
            run("", target=target, **launch, **{field: limit + 1})


@pytest.mark.parametrize("target", EVERY)
def test_cluster_has_at_most_eight_ctas(target):
    body = "setp.eq.and.u32 %p0, %rank, 7, %first; @%p0 st.global.b32 [%data], 7;"
    assert run(body, target=target, grid=(8, 1, 1), cluster=(8, 1, 1))[0] == 7
    with pytest.raises(ptxcheck.Fault, match="launch: cluster"):
        run(body, target=target, grid=(9, 1, 1), cluster=(9, 1, 1))


@pytest.mark.parametrize("header, message", [(".target sm_80", "unsupported: .*sm_80"), ("", "syntax: .*no .target")])
def test_module_must_name_a_known_target(header, message):
    with pytest.raises(ptxcheck.Fault, match=message):
        Program(f"{header}\n.entry k() {{ ret; }}")


def test_a_session_takes_a_targets_fields():
    target = Target("sm_100a", 8, forces_warp_mma=True)
    with ptxcheck.checking(**vars(target)) as session:
        assert session.target == target and session.target.backend == "warp_mma"
