"""Attention and the output stage in one call, where the product with w_uv merges split keys for itself."""

import math

import pytest
import torch

import cute_kernels as ck
from cute_kernels.bench.calls import Batch
from cute_kernels.bench.inputs import Inputs
from cute_kernels.bench.layers import MlaLayer
from tests.helpers.accuracy import BOUND, assert_rows_within, same_bits
from tests.kernels.cases import BF16, DEVICE, FP16, also, indices

MERGED_IN_PLACE = ["linear", "linear"]


def decode(lengths, tokens=1, **layer):
    layer = MlaLayer(**{"hidden": 64, "heads": 2} | layer)
    call = layer.mla_decode_output(Inputs(DEVICE), Batch(len(lengths), tokens, max(lengths)))
    return call.with_arguments(seq_lens=indices(lengths))


def on_the_cpu(call, attend=ck.mla_decode):
    """The reference of the two operators, one after the other."""
    given = {name: value.cpu() if isinstance(value, torch.Tensor) else value for name, value in call.arguments.items()}
    cache = given["cache"]
    scale = cache.scale.cpu() if cache.format == "fp8" else None
    given["cache"] = ck.MlaCache.wrap(cache.pool.cpu(), cache.format, scale)
    w, gate = given.pop("w").to("cpu"), given.pop("gate", None)
    return ck.mla_output(attend(**given), w, gate=gate).to(DEVICE)


def run(kernels, call, sms, after_attention=MERGED_IN_PLACE):
    with kernels(sms=sms) as report:
        result = call()
    assert not report or [launch.kernel for launch in report.launches[1:]] == after_attention
    return result


CASES = {
    "whole, split and empty requests": ([700, 0, 3, 420, 1], 1, 6, {}),
    "more parts than a batch of loads": also([6800, 130], 1, 60, {}),
    "a batch of loads that ends with its token": also([4096, 3900, 130], 1, 65, {"heads": 33}),
    "tiles of draft tokens that cross requests": also([900, 260, 5], 3, 8, {"heads": 3}),
    "several row tiles, and values of 256": also([600, 300], 2, 80, {"heads": 20, "value": 256}),
    "a pair's partial results": also([500, 300], 3, 48, {"heads": 24, "value": 64}),
    "fp16": also([700, 90], 1, 4, {"dtype": FP16, "cache": "auto"}),
    "e4m3 queries": also([700, 90], 1, 4, {"cache": "fp8", "fp8_query": True}),
    "no rotary part": also([700, 90], 1, 4, {"cache": "nvfp4_ds_v41", "widths": (512, 0)}),
}


@pytest.mark.parametrize("lengths, tokens, sms, layer", CASES.values(), ids=CASES)
def test_matches_the_two_operators(kernels, lengths, tokens, sms, layer):
    call = decode(lengths, tokens, **layer)
    result = run(kernels, call, sms)
    assert_rows_within(result, on_the_cpu(call), BOUND[result.dtype])


@pytest.mark.needs_tcgen05("on mma.sync a tile has 16 tokens, and an SM one tile")
def test_two_tiles_of_32_tokens_on_each_sm_need_no_launch_to_merge(kernels):
    call = decode([*[2] * 15, 900, *[2] * 15], tokens=2)
    assert_rows_within(run(kernels, call, sms=2), on_the_cpu(call), BOUND[BF16])


@pytest.mark.parametrize("is_sparse", [False, also(True)])
def test_a_gate(kernels, is_sparse):
    call, attend = decode([700, 3, 300], tokens=2), ck.mla_decode
    if is_sparse:
        call = MlaLayer(64, heads=2, topk=500).sparse_mla_output(Inputs(DEVICE), Batch(3, keys=512))
        attend = ck.sparse_mla
    *outer, inner, _, _ = call.arguments["q_nope"].shape
    call = call.with_arguments(gate=Inputs(DEVICE).normal(*outer, inner + 1, 512, std=3)[..., 1:, 256:])
    assert_rows_within(run(kernels, call, sms=6), on_the_cpu(call, attend), BOUND[BF16])


def test_out_gets_the_result_in_a_planned_call_too(kernels):
    call = decode([700, 3])
    with kernels(sms=6):
        expected = call()
        for _ in range(2):
            out = torch.full_like(expected, math.nan)
            assert call.with_arguments(out=out)() is out
            assert same_bits(out, expected)
        with pytest.raises(ValueError, match=r"out has strides .* it must be contiguous"):
            call.with_arguments(out=expected.repeat(1, 1, 2)[..., :64])()


@pytest.mark.also_on("sm_90a")
def test_sinks_and_a_nan_that_stays_in_its_own_request(kernels):
    call = decode([400, 400, 400]).with_arguments(sinks=torch.tensor([math.inf, 2.0], device=DEVICE))
    clean = run(kernels, call, sms=4)
    assert_rows_within(clean, on_the_cpu(call), BOUND[BF16])
    call.arguments["q_nope"][1] = math.nan
    spoiled = run(kernels, call, sms=4)
    assert spoiled[1].isnan().all() and same_bits(spoiled[::2], clean[::2])


@pytest.mark.full
def test_ragged_queries_with_padding(kernels):
    call = decode([500, 9, 300], tokens=2)
    flat = {name: call.arguments[name].flatten(0, 1) for name in ("q_nope", "q_rope")}
    call = call.with_arguments(**flat, cu_seqlens_q=indices([0, 3, 3, 5]))
    assert_rows_within(run(kernels, call, sms=6), on_the_cpu(call), BOUND[BF16])


@pytest.mark.full
@pytest.mark.parametrize("weights", ["fp8-blocks", "int8"])
def test_sparse_attention_and_8_bit_weights(kernels, weights):
    call = MlaLayer(64, heads=2, topk=500, weights=weights).sparse_mla_output(Inputs(DEVICE), Batch(3, keys=512))
    stored = call.arguments["w"].output.dtype
    assert_rows_within(run(kernels, call, sms=6), on_the_cpu(call, ck.sparse_mla), BOUND[stored])


@pytest.mark.parametrize(
    "lengths, layer",
    [([300, *[1] * 128], {}), also([700], {"dtype": FP16})],
    ids=["too many tokens for each SM", "fp32 partial results"],
)
def test_the_merge_keeps_its_launch(kernels, lengths, layer):
    call = decode(lengths, **layer)
    result = run(kernels, call, 2, ["merge_splits", *MERGED_IN_PLACE])
    assert_rows_within(result, on_the_cpu(call), BOUND[result.dtype])


def test_weights_for_other_heads_or_another_type_are_refused():
    call = decode([5])
    with pytest.raises(ValueError, match="q_nope has shape"):
        call.with_arguments(w=decode([5], heads=3).arguments["w"])()
    with pytest.raises(TypeError, match=r"w is for torch\.float16"):
        call.with_arguments(w=decode([5], dtype=FP16).arguments["w"])()
