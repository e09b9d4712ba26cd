"""8-bit weights on each route: dequantised, against quantised activations, or in block-scaled MMAs."""

import math

import pytest
import torch

import cute_kernels as ck
import ptxcheck
from cute_kernels import reference
from cute_kernels.formats import UE8M0
from cute_kernels.reference.linear import dequantised, routes
from tests.helpers.accuracy import BOUND, Random, assert_rows_within, row_errors, same_bits
from tests.kernels.cases import BF16, DEVICE, FP16, Output, Prolog, also, as_linear
from tests.kernels.launches import ONLY_IN_PTXCHECK

DEQUANTISES = pytest.mark.needs_tcgen05("only that back end dequantises weights")


def unquantised(case):
    w_o = dequantised(case.w_o, case.scales["dequant_scale_w_o"])
    if case.scales["smooth_scales"] is not None:
        w_o *= case.scales["smooth_scales"][:, None]
    return reference.mla_output(case.attention, case.w_uv, w_o, precision=torch.float64)


# Tiles start within blocks, rows and depths end within them, and 19 slabs are two batches of scales.
OUTPUTS = {
    "one CTA": ((3,), 1, {"heads": 19, "hidden": 136}),
    "a split, with short tiles": ((2, 19), 12, {"heads": 5, "value": 208, "hidden": 200}),
    "a pair": ((101,), 2, {"heads": 3, "value": 176, "hidden": 328}),
    "pairs that share the depth": also((2, 60), 8, {"heads": 32, "hidden": 256}),
    "a pair with one accumulator": also((250,), 2, {"heads": 2, "value": 64, "hidden": 520}),
}


@DEQUANTISES
@pytest.mark.parametrize("mode", ["blocks", also("int8"), also("e4m3")])
@pytest.mark.parametrize("leading, sms, sizes", OUTPUTS.values(), ids=OUTPUTS)
def test_a_decode_step_is_as_exact_as_with_bf16_weights(launching, leading, sms, sizes, mode):
    case = Output.random(leading, **sizes).quantised(mode, smooth=True)
    w = case.packed()
    with launching("linear", "linear", sms=sms):
        result = case.run(w)
    assert_rows_within(result, unquantised(case), BOUND[BF16])
    assert (row_errors(result, unquantised(case)) < row_errors(case.expected(), unquantised(case))).all()


@DEQUANTISES
@pytest.mark.parametrize(
    "tokens, sms, mode",
    [
        (37, 2, "blocks"),
        (101, 2, "int8"),
        *(also(tokens, sms, "blocks") for tokens, sms in [(1, 2), (128, 4), (30, 148)]),
        also(30, 148, "int8"),
        also(5, 1, "e4m3"),
    ],
)
def test_a_prolog_of_a_decode_step_too(launching, tokens, sms, mode):
    case = Prolog.random((tokens,), hidden=336, rank=192, heads=3).quantised(mode, mode, smooth=True)
    w = case.packed()
    with launching("mla_prolog_down", "mla_prolog_up", sms=sms):
        results = case.run(w)
    case.check(*results)
    weights = list(case.weights)
    for index, name in ((0, "w_dq"), (1, "w_uq_qr"), (3, "w_dkv_kr")):
        weights[index] = dequantised(weights[index], case.scales[f"dequant_scale_{name}"])
    if mode != "blocks":
        weights[1] *= case.scales["smooth_scales_cq"][:, None]
    expected = reference.mla_prolog(case.x, *weights, case.cos, case.sin, precision=torch.float64)
    for result, wanted in zip(results, expected[:3], strict=True):
        assert_rows_within(result, wanted, BOUND[BF16])


@pytest.mark.parametrize(
    "tokens, sms, hidden, dtype",
    [(1030, 2, 16, BF16), also(300, 2, 400, FP16), also(200, 8, 256, FP16), also(5, 1, 200, FP16)],
)
def test_quantised_activations_follow_the_definition(kernels, tokens, sms, hidden, dtype):
    """The values are the attention's own first channels, so the reference has the same codes."""
    case = Output.random((tokens,), heads=1 if tokens > 1000 else 9, value=144, hidden=hidden, dtype=dtype)
    case.w_uv = torch.eye(512, 144, dtype=dtype, device=DEVICE).repeat(len(case.w_uv), 1, 1)
    case = case.quantised("blocks")
    with kernels(sms=sms):
        result = case.run()
    assert_rows_within(result, case.expected(), BOUND[dtype])


@pytest.mark.parametrize("tokens, nope, dtype", [(261, 128, FP16), also(1030, 128, BF16), also(300, 192, FP16)])
def test_a_prompts_prolog(kernels, tokens, nope, dtype):
    case = Prolog.random((tokens,), hidden=144, rank=192, heads=3, nope=nope, dtype=dtype)
    case = case.quantised("blocks", "blocks")
    with kernels(sms=2):
        results = case.run()
    case.check(*results)


@pytest.mark.needs_tcgen05("only it dequantises weights")
@pytest.mark.parametrize(
    "leading, sms, hidden, rank",
    [((161,), 2, 144, 192), also((3, 70), 4, 400, 320), also((150,), 16, 7168, 192)],
    ids=str,
)
def test_the_down_projection_quantises_the_query_no_worse_than_the_definition(launching, leading, sms, hidden, rank):
    case = Prolog.random(leading, hidden=hidden, rank=rank, heads=max(sms, 8)).quantised("blocks", "blocks")
    case.x *= torch.logspace(-3, 3, leading[-1], device=DEVICE)[:, None].to(BF16)
    case.x[(0,) * len(leading)] = 0
    w = case.packed()
    with launching("mla_prolog_down", "mla_prolog_up", sms=sms):
        results = case.run(w)
    case.check(*results)

    weights = list(case.weights)
    for index, name in ((0, "w_dq"), (3, "w_dkv_kr")):
        weights[index] = dequantised(weights[index], case.scales[f"dequant_scale_{name}"])
    scale = case.scales["dequant_scale_w_uq_qr"]
    tables = {"cos": case.cos, "sin": case.sin, "precision": torch.float64}
    defined = reference.mla_prolog(case.x, *weights, **tables, dequant_scale_w_uq_qr=scale)
    weights[1] = dequantised(weights[1], scale)
    exact = reference.mla_prolog(case.x, *weights, **tables)
    for result, quantised, wanted in zip(results[:2], defined, exact, strict=False):
        error, allowed = ((each.double() - wanted.double()).norm() for each in (result, quantised))
        assert 0.5 * allowed < error < 1.02 * allowed  # a smaller one would show that nothing was quantised


@ONLY_IN_PTXCHECK
@pytest.mark.full
@pytest.mark.parametrize("tokens", [1, 32, 33, 64, 65, 128])
def test_no_launch_quantises_in_a_decode_step_of_deepseek(tokens):
    output = Output.random((tokens,), heads=16, hidden=7168).quantised("blocks")
    prolog = Prolog.random((tokens,), hidden=7168, rank=1536, heads=16).quantised("blocks", "blocks")
    with ptxcheck.checking(execute=False) as plan:
        prolog.run(), output.run()
    assert [launch.kernel for launch in plan.launches] == ["mla_prolog_down", "mla_prolog_up", "linear", "linear"]


def powers_of_two(scale, seed=0):
    """Each block gets its own, so that any other block's would show."""
    steps = Random(seed, torch.float32, DEVICE).normal(*scale.shape).round()
    return (scale.abs().log2().round() + steps).exp2()


def is_block_scaled(launch):
    return any("block_scale" in form for form in launch.forms)


def prompt_on_powers_of_two(leading, heads, hidden, dtype):
    """The values are the attention's own first channels, whose size differs by token and by head."""
    case = Output.random(leading, heads=heads, value=144, hidden=hidden, dtype=dtype)
    case.w_uv = torch.eye(512, 144, dtype=dtype, device=DEVICE).repeat(heads, 1, 1)
    case.attention *= Random(1, dtype, DEVICE).normal(*leading, heads, 1).exp2()
    case = case.quantised("blocks")
    case.scales["dequant_scale_w_o"] = powers_of_two(case.scales["dequant_scale_w_o"])
    return case


PROMPTS = {
    "two groups of slabs, and a short last tile": ((2, 150), 2, 4, 400, FP16),
    "one accumulator for several items": also((1030,), 2, 1, 512, BF16),
    "pairs that share a group of slabs": also((200,), 8, 33, 144, FP16),
}


@DEQUANTISES
@pytest.mark.parametrize("leading, sms, heads, hidden, dtype", PROMPTS.values(), ids=PROMPTS)
def test_tensor_cores_apply_scales_that_are_powers_of_two(kernels, leading, sms, heads, hidden, dtype):
    case = prompt_on_powers_of_two(leading, heads, hidden, dtype)
    tokens = case.attention.view(-1, heads, 512)
    tokens[0], tokens[1, 0, 3], tokens[2, 0, 5] = 0, math.nan, math.inf
    with kernels(sms=sms) as report:
        result = case.run()
    assert not report or is_block_scaled(report.launches[-1])

    case.scales["dequant_scale_w_o"] = case.scales["dequant_scale_w_o"].to(UE8M0.dtype)
    result, expected, exact = (each.flatten(0, -2) for each in (result, case.expected(), unquantised(case)))
    assert (result[0] == 0).all() and not result[1:3].isfinite().any()
    assert_rows_within(result[3:], expected[3:], BOUND[dtype])
    assert_rows_within(result[3:], exact[3:], BOUND[case.w_o.dtype])


@DEQUANTISES
@pytest.mark.full
@pytest.mark.parametrize("tokens, dtype", [(1030, BF16), (300, FP16)])
def test_a_prompts_down_projection_too(kernels, tokens, dtype):
    case = Prolog.random((tokens,), hidden=656, rank=192, heads=1, dtype=dtype).quantised("blocks")
    for seed, name in enumerate(("dequant_scale_w_dq", "dequant_scale_w_dkv_kr")):
        case.scales[name] = powers_of_two(case.scales[name], seed)
    with kernels(sms=2) as report:
        results = case.run()
    assert not report or is_block_scaled(report.launches[1])
    case.check(*results)


@pytest.mark.parametrize(
    "value, is_ue8m0", [(0.5, True), (0.75, False), (-0.5, False), (0.0, False), (math.inf, False)]
)
def test_pack_finds_powers_of_two_and_wrap_goes_by_their_type(value, is_ue8m0):
    case, forms = in_ue8m0((3,))
    scale, weights = case.scales["dequant_scale_w_o"], [as_linear(case.w_uv), as_linear(case.w_o)]
    scale[-1, -1] = value
    assert ck.MlaOutputWeights.pack(*weights, dequant_scale_w_o=scale).has_ue8m0_scales == is_ue8m0
    assert len(routes({"w_o": case.w_o}, case.scales)) == 2 + is_ue8m0
    assert not ck.MlaOutputWeights.wrap(*weights, dequant_scale_w_o=scale).has_ue8m0_scales
    assert all(ck.MlaOutputWeights.wrap(*weights, dequant_scale_w_o=each).has_ue8m0_scales for each in forms.values())


def as_deepgemm_packs(scale, columns):
    """From [in / 128, out / 128]: four exponents to an int32, for every column, with the columns innermost."""
    exponents = (scale.view(torch.int32) >> 23).to(torch.uint8).repeat_interleave(128, 1)[:, :columns].T
    padded = torch.nn.functional.pad(exponents, (0, -len(scale) % 4)).contiguous()
    return padded.view(torch.int32).T.contiguous()


def in_ue8m0(leading):
    case = Output.random(leading, heads=5, hidden=272).quantised("blocks")
    scale = powers_of_two(case.scales["dequant_scale_w_o"]).contiguous()
    case.scales["dequant_scale_w_o"] = scale
    return case, {"bytes": scale.to(torch.float8_e8m0fnu), "packed": as_deepgemm_packs(scale, 272)}


@pytest.mark.parametrize("form, tokens", [("packed", 3), also("bytes", 3), also("packed", 1030), also("bytes", 1030)])
def test_ue8m0_scales_are_read_in_place(kernels, form, tokens):
    case, forms = in_ue8m0((tokens,))
    w = ck.MlaOutputWeights.wrap(as_linear(case.w_uv), as_linear(case.w_o), dequant_scale_w_o=forms[form])
    assert w.output_scale.data_ptr() == forms[form].data_ptr()
    with kernels(sms=1 if tokens < 64 else 2):
        assert same_bits(ck.mla_output(case.attention, w), case.run())


@pytest.mark.parametrize("form", ["bytes", "packed"])
@pytest.mark.parametrize("make", [ck.MlaOutputWeights.pack, ck.MlaOutputWeights.wrap])
def test_ue8m0_scales_mean_the_same_to_the_reference(make, form):
    case, forms = in_ue8m0((3,))
    weights = [as_linear(each).cpu() for each in (case.w_uv, case.w_o)]
    results = [
        ck.mla_output(case.attention.cpu(), make(*weights, dequant_scale_w_o=scale.cpu()))
        for scale in (forms[form], case.scales["dequant_scale_w_o"])
    ]
    assert same_bits(*results)


def test_packed_scales_that_differ_within_a_block_are_refused():
    case, forms = in_ue8m0((3,))
    forms["packed"][1, 130] += 1
    with pytest.raises(ValueError, match="differs between the columns of a block"):
        ck.MlaOutputWeights.pack(case.w_uv, case.w_o, dequant_scale_w_o=forms["packed"])


@pytest.mark.parametrize("factor", [2.0**-90, 2.0**90, 0.0, math.nan])
def test_scales_of_any_size(kernels, factor):
    case = Output.random((3,)).quantised("blocks")
    case.scales["dequant_scale_w_o"] *= factor
    with kernels(sms=1):
        result = case.run()
    if math.isnan(factor):
        assert result.isnan().all()
    else:
        case.check(result)
