"""What a GPU or its driver would refuse, or do something undefined with, is a fault."""

import pytest
import torch

import ptxcheck
from tests.checker.handwritten import (
    MMA_128x8_F16,
    allocate,
    default_map,
    free,
    init,
    mma,
    run,
    tma_load,
    wait,
)

WORDS = torch.zeros(2048, dtype=torch.int32)
WARPGROUPS = {"block": (256, 1, 1), "registers": 128}


def budgets(first, second):
    return f"""setp.lt.u32 %p0, %t, 128; @%p0 setmaxnreg.inc.sync.aligned.u32 {first};
        @!%p0 setmaxnreg.dec.sync.aligned.u32 {second};"""


def one_mma(*arguments):
    return init(1, 1) + allocate() + mma(*arguments) + wait(8, 0) + "tcgen05.fence::after_thread_sync;" + free()


SCALED_128x8 = 1 << 17 | 1 << 23 | 1 << 27
WARPGROUP = {"block": (128, 1, 1)}


def one_scaled_mma(descriptor=SCALED_128x8, scale="%r2"):
    """Each thread stores `scale` in four columns, which serve both operands. %r2 is its lane in the warp."""
    return f"""{init(1, 1)} {allocate()} and.b32 %r2, %t, 31; add.u32 %r3, %tmem, 16; mad.lo.u32 %r4, %warp, 0x200000, %r3;
        tcgen05.st.sync.aligned.32x32b.x4.b32 [%r4], {{{scale}, {scale}, {scale}, {scale}}};
        tcgen05.wait::st.sync.aligned; tcgen05.fence::before_thread_sync; bar.sync 0; tcgen05.fence::after_thread_sync;
        @%first tcgen05.mma.cta_group::1.kind::mxf8f6f4.block_scale [%tmem], %desc, %desc, {descriptor}, [%r3], [%r3], 0;
        @%first tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%bar+8];
        {wait(8, 0)} tcgen05.fence::after_thread_sync; {free()}"""


CASES = {
    "shared load past the block": ("ld.shared.b32 %r0, [%smem+20480];", {}, "out of bounds"),
    "shared load before the block": ("ld.shared.b32 %r0, [%smem-4];", {}, "out of bounds"),
    "global load past the tensor": ("ld.global.b32 %r0, [%data+256];", {}, "out of bounds: .*data"),
    "global load past a view": ("ld.global.b32 %r0, [%data+16];", {"data": WORDS[:4]}, "out of bounds"),
    "global load before a view": ("ld.global.b32 %r0, [%data+-4];", {"data": WORDS[4:]}, "out of bounds"),
    "null pointer": ("mov.b64 %d0, 0; ld.global.b32 %r0, [%d0];", {}, "out of bounds"),
    "misaligned shared vector": ("ld.shared.v2.b32 {%r0, %r1}, [%smem+4];", {}, "misaligned"),
    "misaligned global base": ("ld.global.v2.b32 {%r0, %r1}, [%data];", {"data": WORDS[1:]}, "misaligned"),
    "TMA destination off 128 bytes": (
        init(1) + tma_load(tile="%smem+64"), {"tensor_map": default_map(swizzle=0)}, "misaligned: .*128 bytes"
    ),
    "TMA tile off its swizzle pattern": (init(1) + tma_load(tile="%smem+512"), {}, "misaligned: .*1024 bytes"),
    "TMA tile past the block": (init(1) + tma_load(tile="%smem+20480"), {}, "out of bounds"),
    "TMA box off 16 bytes": (init(1) + tma_load().replace("{0, 0}", "{1, 0}"), {}, "misaligned"),
    "map with a zero dimension": ("", {"tensor_map": default_map(dims=(32, 0))}, "launch: .*dims"),
    "map of rank 6": ("", {"tensor_map": default_map(dims=(1,) * 6, strides=(16,) * 5, box=(4,) * 6)}, "launch: .*rank"),
    "map with a stride off 16": ("", {"tensor_map": default_map(strides=(120,))}, "launch: .*strides"),
    "map with a misaligned base": ("", {"tensor_map": default_map(source=WORDS[1:])}, "launch: .*address"),
    "map with a box above 256": ("", {"tensor_map": default_map(box=(32, 257))}, "launch: .*256"),
    "map with a box row off 16": ("", {"tensor_map": default_map(box=(3, 8), swizzle=0)}, "launch: .*multiple of 16"),
    "map with a box wider than its swizzle": ("", {"tensor_map": default_map(swizzle=64)}, "launch: .*swizzle"),
    "map larger than its tensor": ("", {"tensor_map": default_map(dims=(32, 33))}, "out of bounds"),
    "grid that its cluster does not divide": ("", {"grid": (3, 1, 1), "cluster": (2, 1, 1)}, "does not divide"),
    "empty grid": ("", {"grid": (0, 1, 1)}, "launch: grid"),
    "grid y above 65535": ("", {"grid": (1, 65536, 1)}, "launch: grid"),
    "shared memory above 227 KB": ("", {"shared_bytes": 227 * 1024 + 1}, "launch: .*shared memory"),
    "two blocks that do not fit": ("", {"shared_bytes": 114 * 1024, "blocks_per_sm": 2}, "launch: .*shared memory"),
    "too many registers": ("", {"block": (512, 1, 1), "registers": 129}, "launch: .*registers"),
    "register budgets beyond the pool": (budgets(200, 64), WARPGROUPS, "(?s)deadlock.*registers from a pool"),
    "register budget going the wrong way": (budgets(120, 64), WARPGROUPS, "registers: .*wrong way"),
    "setmaxnreg in part of a warpgroup": ("@%warp0 setmaxnreg.dec.sync.aligned.u32 64;", WARPGROUPS, "registers"),
    "TMEM never freed": (allocate(), {}, "tmem: .*without freeing"),
    "TMEM count not a power of two": (allocate(96), {}, "tmem: 96 columns"),
    "TMEM taken to start at zero": (
        allocate() + "mov.b32 %r1, 0; @%warp0 tcgen05.st.sync.aligned.32x32b.x1.b32 [%r1], {%t};", {}, "out of bounds"
    ),
    "accumulator past its allocation": (one_mma(MMA_128x8_F16 + (7 << 17)), {}, "out of bounds: TMEM"),
    "MMA with M = 96": (one_mma(MMA_128x8_F16 - (2 << 24)), {}, "descriptor: M = 96"),
    "MMA with N = 0": (one_mma(MMA_128x8_F16 - (1 << 17)), {}, "descriptor: N = 0"),
    "MMA with a reserved bit": (one_mma(MMA_128x8_F16 | 1 << 23), {}, "descriptor: .*reserved"),
    "MMA with fp16 and bf16": (one_mma(MMA_128x8_F16 | 1 << 7), {}, "descriptor: .*bf16"),
    "block scales that are not ue8m0": (one_scaled_mma(SCALED_128x8 ^ 1 << 23), WARPGROUP, "descriptor: .*ue8m0"),
    "block scales with M = 64": (one_scaled_mma(SCALED_128x8 ^ 3 << 26), WARPGROUP, "descriptor: .*reserved"),
    "block scales that differ by quarter": (one_scaled_mma(scale="%t"), WARPGROUP, "tmem: .*each quarter"),
    "matrix descriptor without its version": (one_mma(MMA_128x8_F16, "0x4000004000010040"), {}, "descriptor: .*fixed"),
    "matrix descriptor with swizzle 3": (one_mma(MMA_128x8_F16, "0x6000404000010040"), {}, "descriptor: swizzle"),
    "MMA tile off its swizzle pattern": (one_mma(MMA_128x8_F16, "0x4000404000010048"), {}, "descriptor: .*pattern"),
    "MMA tile past the block": (one_mma(MMA_128x8_F16, "0x4000404000010440"), {}, "out of bounds"),
    "a collective that some lanes skip": ("@%leader bra skip; bar.sync 1; skip: bar.sync 0;", {}, "deadlock"),
    "ldmatrix after a lane's exit": (
        "@%first exit; ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [%smem];", {}, "divergence: .*exited"
    ),
    "unknown instruction": ("wgmma.fence.sync.aligned;", {}, "unsupported: PTX line 17"),
    "unknown modifier": ("exit; add.rz.f32 %r0, %r1, %r2;", {}, r"unsupported: PTX line 17.*\.rz"),
}  # fmt: skip


@pytest.mark.parametrize("body, options, message", CASES.values(), ids=CASES)
def test_is_refused(body, options, message):
    with pytest.raises(ptxcheck.Fault, match=message):
        run(body, **options)


@pytest.mark.parametrize(
    "body, options",
    [
        (one_mma(), {}),
        (one_scaled_mma(), WARPGROUP),
        (init(1) + tma_load(tile="%smem+128") + wait(0, 0), {"tensor_map": default_map(swizzle=0)}),
        (budgets(192, 64), WARPGROUPS),
        ("", {"shared_bytes": 227 * 1024}),
        ("", {"shared_bytes": 113 * 1024, "blocks_per_sm": 2}),
    ],
)
def test_the_limit_itself_is_accepted(body, options):
    assert run(body + "@%first st.global.b32 [%data], 7;", **options)[0] == 7


def test_scalar_that_overflows_its_parameter():
    ptx = ".target sm_100a\n.entry k(.param .u32 n) { ret; }"
    with ptxcheck.checking() as session, pytest.raises(ptxcheck.Fault, match="count = 2147483648 overflows"):
        session.run(ptx, ptxcheck.Geometry((1, 1, 1), (32, 1, 1)), {"count": 2**31})
