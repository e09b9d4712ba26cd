"""ptxcheck's float conversions, which rest on ml_dtypes, agree with torch's on every value that can tell them apart."""

import pytest
import torch

import ptxcheck

DTYPES = {
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
}
KERNEL = """
.target sm_100a
.entry convert(.param .u64 x, .param .u64 y, .param .u64 end) {{
    .reg .b64 from, to, last;
    .reg .b32 lane;
    .reg .b{source_bits} first, second;
    .reg .b{result_bits} result;
    .reg .pred more;
    mov.u32 lane, %laneid;
    ld.param.u64 from, [x];
    ld.param.u64 to, [y];
    ld.param.u64 last, [end];
    add.u64 last, last, from;
    mad.wide.u32 from, lane, {source_step}, from;
    mad.wide.u32 to, lane, {result_step}, to;
  next:
    {load}
    {opcode} result, {operands};
    st.global.b{result_bits} [to], result;
    add.u64 from, from, {source_stride};
    add.u64 to, to, {result_stride};
    setp.lt.u64 more, from, last;
    @more bra next;
}}
"""


def inputs(source, result):
    """Every value of a narrow type. For fp32: every result, every tie between two, and the neighbours of each."""
    if source.itemsize < 4:
        every = torch.arange(256**source.itemsize, dtype=torch.int32)
        return every.to(torch.uint8 if source.itemsize == 1 else torch.int16).view(source)
    exact = inputs(result, None).double()
    finite = exact[exact.isfinite()].unique()
    beyond = 2 * finite[-1:] - finite[-2:-1]
    steps = torch.cat([-beyond, finite, beyond])
    points = torch.cat([exact, steps, (steps[1:] + steps[:-1]) / 2]).float()
    values = torch.cat([points, *(points.nextafter(torch.tensor(way * torch.inf)) for way in (-1, 1))])
    return torch.cat([values, values[: -len(values) % 64]])


def run(opcode, x, y):
    result_name, source_name = opcode.split(".")[-2:]
    per_lane = 2 if result_name.endswith("x2") else 1
    source_step, result_step = per_lane * x.itemsize, per_lane * y.itemsize
    two_sources = per_lane == 2 and source_name == "f32"  # the first operand goes to the upper half
    ptx = KERNEL.format(
        opcode=opcode,
        operands="second, first" if two_sources else "first",
        load="ld.global.v2.b32 {first, second}, [from];" if two_sources else f"ld.global.b{8 * source_step} first, [from];",
        source_bits=32 if two_sources else 8 * source_step,
        result_bits=8 * result_step,
        source_step=source_step,
        result_step=result_step,
        source_stride=32 * source_step,
        result_stride=32 * result_step,
    )
    with ptxcheck.checking() as session:
        session.run(ptx, ptxcheck.Geometry((1, 1, 1), (32, 1, 1)), {"x": x, "y": y, "end": x.nbytes})


@pytest.mark.parametrize(
    "opcode",
    [
        *(f"cvt.f32.{half}" for half in ("f16", "bf16")),
        *(f"cvt.rn.{half}{pair}.f32" for half in ("f16", "bf16") for pair in ("", "x2")),
        *(f"cvt.rn.satfinite.{to}x2.f32" for to in ("f16", "bf16", "e4m3", "e5m2")),
        *(f"cvt.rn.{half}x2.{byte}x2" for half in ("f16", "bf16") for byte in ("e4m3", "e5m2")),
        *(f"cvt.rn.satfinite.{byte}x2.{half}x2" for half in ("f16", "bf16") for byte in ("e4m3", "e5m2")),
        "cvt.rn.bf16.f16",
        "cvt.rn.f16.bf16",
    ],
)
def test_conversion_gives_the_bits_that_torch_gives(opcode):
    result, source = (DTYPES[name.removesuffix("x2")] for name in opcode.split(".")[-2:])
    x = inputs(source, result)
    y = torch.empty(len(x), dtype=result)
    run(opcode, x, y)

    limit = torch.finfo(result).max if "satfinite" in opcode else torch.inf
    expected, found = x.float().clamp(-limit, limit).to(result).float(), y.float()
    numbers = ~expected.isnan()
    assert torch.equal(found.isnan(), ~numbers)
    assert torch.equal(found[numbers].view(torch.int32), expected[numbers].view(torch.int32))
