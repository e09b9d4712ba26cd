import pytest
import torch

import cute_kernels as ck
import ptxcheck
from tests.helpers.accuracy import Random, same_bits
from tests.kernels.cases import BF16, DEVICE, FP16, Output, also, as_linear, poisoned
from tests.kernels.launches import ONLY_IN_PTXCHECK, assert_weights_stream_across_launches, weight_bytes_loaded

CASES = {
    "several items a CTA": ((40,), 1, None, {"heads": 3, "hidden": 392}),
    "pairs, with an odd tile": ((2, 135), 2, None, {"heads": 2, "value": 208, "hidden": 16}),
    "pairs, with the least hidden size": also((2, 135), 2, None, {"heads": 2, "value": 216, "hidden": 8}),
    "int8 pairs, with a short last item": ((261,), 2, "int8", {"heads": 2, "value": 64, "hidden": 272, "dtype": FP16}),
    "a split": ((2, 9), 12, None, {"heads": 6, "value": 256, "hidden": 136}),
    "int8 on a cluster": ((11,), 4, "int8", {"heads": 9, "value": 240, "hidden": 136, "dtype": FP16}),
    "int8 for many tokens": ((70,), 1, "int8", {"heads": 3, "value": 80, "dtype": FP16}),
}


@pytest.mark.parametrize("seed", [0, also(1), also(2)])
@pytest.mark.parametrize("leading, sms, mode, options", CASES.values(), ids=CASES)
def test_matches_the_reference(kernels, seed, leading, sms, mode, options):
    case = Output.random(leading, **options).quantised(mode, smooth=True)
    case.attention[(0,) * len(leading)] = 0
    with kernels(seed, sms):
        result = case.run()
    case.check(result)


@pytest.mark.needs_tcgen05("only it has pairs")
@pytest.mark.parametrize("leading, sms, heads", [((290,), 4, 2), also((3, 97), 4, 7), also((258,), 12, 56)], ids=str)
def test_just_past_256_tokens_a_pair_multiplies_few_more_than_there_are(kernels, leading, sms, heads):
    case = Output.random(leading, heads=heads, hidden=256)
    with kernels(sms=sms) as report:
        result = case.run()
    case.check(result)
    if report:
        least = result.numel() * heads * 128
        assert report.launches[-1].counts["MMA multiply-adds"] <= 1.35 * least


GATED = {
    "16-bit weights": ((2, 9), 1, None, {"heads": 3, "value": 72}),
    "pairs": also((2, 135), 2, None, {"heads": 2, "value": 208, "hidden": 16}),
    "a split": also((3,), 12, None, {"heads": 1, "value": 32}),
    "blocks": also((2, 20), 1, "blocks", {"heads": 2}),
    "smoothed int8": also((2, 135), 2, "int8", {"heads": 2, "value": 256, "hidden": 16}),
    "int8 products, whose scales follow the gate": also((11,), 1, "int8", {"heads": 3, "dtype": FP16}),
}


@pytest.mark.also_on("sm_90a")
@pytest.mark.parametrize("leading, sms, mode, options", GATED.values(), ids=GATED)
def test_a_gate(kernels, leading, sms, mode, options):
    case = Output.random(leading, **options).quantised(mode, smooth=True).gated()
    with kernels(sms=sms):
        result = case.run()
    case.check(result)


def test_gates_that_are_wide_open_or_shut_keep_or_drop_their_channels_exactly(kernels):
    case = Output.random((5,))
    is_open = torch.arange(256, device=DEVICE) % 3 == 0
    sizes = torch.tensor([200, 1e30, torch.inf, 200, 200], device=DEVICE)[:, None]
    gate = torch.where(is_open, sizes, -sizes).to(BF16)  # [tokens, heads · value]
    without_shut_rows = Output(case.attention, case.w_uv, case.w_o * is_open[:, None])
    with kernels(sms=1):
        assert torch.equal(ck.mla_output(case.attention, case.packed(), gate=gate), without_shut_rows.run())


@pytest.mark.parametrize(
    "shape, dtype, error",
    [((5, 2, 64), BF16, "has shape"), ((4, 256), BF16, "has shape"), ((5, 256), FP16, "has dtype")],
)
def test_a_gate_of_another_shape_or_type_is_refused(shape, dtype, error):
    case = Output.random((5,))
    with pytest.raises((ValueError, TypeError), match=f"gate {error}"):
        ck.mla_output(case.attention, case.packed(), gate=torch.zeros(shape, dtype=dtype, device=DEVICE))


@pytest.mark.also_on("sm_90a")
def test_wrapped_block_scales_are_read_as_they_are_stored(kernels):
    case = Output.random((5,), hidden=392).quantised("blocks")
    w = ck.MlaOutputWeights.wrap(as_linear(case.w_uv), as_linear(case.w_o), **case.scales)
    with kernels(sms=1):
        results = ck.mla_output(case.attention, w), case.run()
    case.check(results[0])
    assert same_bits(*results)


@pytest.mark.also_on("sm_120a")
@pytest.mark.parametrize("mode", [None, "int8"])
@pytest.mark.parametrize("leading", [(), (0,), (2, 0), (1,), (5,), (11,), (32,), (33,), (300,)], ids=str)
def test_any_token_count(kernels, leading, mode):
    case = Output.random(leading, heads=2, hidden=60).quantised(mode, smooth=True)
    with kernels(sms=1):
        result = case.run()
    case.check(result)


def integers(random, *shape, std):
    return random.normal(*shape, std=std).round().clamp(-126, 126)


def test_small_integers_are_exact(kernels):
    random = Random(0, BF16, DEVICE)
    case = Output(*(integers(random, *shape, std=0.5) for shape in ((5, 3, 512), (3, 512, 128), (384, 256))))
    with kernels(sms=1):
        result = case.run()
    assert torch.equal(result, case.expected())


def integer_case(tokens, peak, dtype):
    """y is the attention's first 128 channels. Each token's peak meets zero weights, and sets its scale."""
    random = Random(0, dtype, DEVICE)
    attention, w_o = integers(random, tokens, 3, 512, std=40), integers(random, 384, 136, std=60).to(torch.int8)
    attention[:, 2, 127], w_o[383], w_o[5] = peak, 0, -128
    scale = torch.tensor([-0.25, 1.0], device=DEVICE).repeat(68) / 64
    scales = {"dequant_scale_w_o": scale, "smooth_scales": torch.ones(384, device=DEVICE)}
    return Output(attention, torch.eye(512, 128, dtype=dtype, device=DEVICE).repeat(3, 1, 1), w_o, scales)


def unquantised(case):
    exact = case.attention[:, :, :128].flatten(1).double() @ case.w_o.double() * case.scales["dequant_scale_w_o"]
    return exact.to(case.attention.dtype)


@pytest.mark.parametrize("tokens, arch", [(11, "sm_100a"), (33, "sm_100a"), (11, "sm_103a")])
@pytest.mark.parametrize("peak", [127, -127 * 8], ids=["no rounding", "coarse steps, with ties"])
def test_int8_products_are_exact(kernels, tokens, peak):
    case = integer_case(tokens, peak, FP16)
    with kernels(sms=1):
        result = case.run()
    assert torch.equal(result, case.expected())
    assert torch.equal(result, unquantised(case)) == (peak == 127)


@pytest.mark.parametrize("arch", ["sm_100a", also("sm_103a")])
def test_int8_weights_meet_bf16_tokens_without_rounding_them(kernels):
    case = integer_case(11, -127 * 8, BF16)
    with kernels(sms=1):
        result = case.run()
    assert torch.equal(result, unquantised(case)) and not torch.equal(result, case.expected())


@pytest.mark.parametrize("tokens, dtype", [(5, FP16), (33, FP16), (5, BF16)])
def test_a_nan_spoils_only_its_own_token(kernels, tokens, dtype):
    case = Output.random((tokens,), dtype=dtype).quantised("int8", smooth=True)
    with kernels(sms=1):
        clean = case.run()
        case.attention[0, 1, 7] = torch.nan
        result = case.run()
    assert result[0].isnan().all() and same_bits(result[1:], clean[1:])


@ONLY_IN_PTXCHECK
@pytest.mark.parametrize("tokens, dtype, launches", [(32, FP16, 2), (33, FP16, 3), (33, BF16, 2)])
def test_only_many_tokens_take_a_launch_to_quantise(tokens, dtype, launches):
    with ptxcheck.checking(sms=1) as report:
        Output.random((tokens,), dtype=dtype).quantised("int8", smooth=True).run()
    assert len(report.launches) == launches


@ONLY_IN_PTXCHECK
@pytest.mark.parametrize("mode", [None, also("int8")])
def test_32_tokens_read_each_weight_byte_once_and_do_not_wait_for_the_launch_before(mode):
    case = Output.random((32,), heads=1, value=64, hidden=64).quantised(mode, smooth=True)
    with ptxcheck.modelling(sample_sms=148) as run:
        case.run()
    assert weight_bytes_loaded(run) == case.w_uv.nbytes + case.w_o.nbytes
    assert_weights_stream_across_launches(run)


def test_strided_views_give_the_same_bits(kernels):
    clean = Output.random((3, 2))
    heads_first = poisoned(2, 3, 3, 576, dtype=BF16).permute(1, 2, 0, 3)[:, 1:, :, 64:].copy_(clean.attention)
    weights = torch.nn.Linear(256, 256, dtype=BF16, device=DEVICE).weight
    weights.data.copy_(clean.w_o.T)
    with kernels(sms=1):
        expected, result = clean.run(), Output(heads_first, clean.w_uv.mT.contiguous().mT, weights.T).run()
    assert same_bits(result, expected)
