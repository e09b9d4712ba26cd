"""A whole layer in one call, where attention reads its lengths and its table while the prolog still runs."""

import pytest
import torch

import cute_kernels as ck
from cute_kernels.bench.calls import Batch
from cute_kernels.bench.inputs import Inputs
from cute_kernels.bench.layers import MlaLayer
from tests.helpers.accuracy import same_bits
from tests.kernels.cases import DEVICE, FP16, also, indices


def layer_call(batch, device=DEVICE, seed=0, **layer):
    return MlaLayer(**{"hidden": 256, "rank": 128, "heads": 2} | layer).mla_layer(Inputs(device, seed=seed), batch)


def in_two_calls(x, prolog, cos, sin, slots, cache, output, q_scale=None, **attention):
    q_nope, q_rope, _ = ck.mla_prolog(x, prolog, cos, sin, slots, cache, q_scale=q_scale)
    return ck.mla_decode_output(q_nope, q_rope, cache, w=output, q_scale=q_scale, **attention)


CASES = {
    "split keys": (Batch(3, keys=400), {}),
    "ragged draft tokens on block weights": also(Batch(3, 2, 300, ragged=True), {"weights": "fp8-blocks"}),
    "many tokens on int8 weights": also(Batch(35, 2, 40), {"weights": "int8"}),
    "fp16 on small pages": also(Batch(2, keys=300), {"dtype": FP16, "page_size": 8}),
    "e4m3 queries": also(Batch(2, keys=300), {"cache": "fp8", "fp8_query": True}),
    "an NVFP4 cache": also(Batch(2, keys=300), {"cache": "nvfp4_ds_mla"}),
    "a pair kernel": also(Batch(1, 3, 300), {"heads": 24}),
}


@pytest.mark.parametrize("batch, layer", CASES.values(), ids=CASES)
def test_it_has_the_bits_of_two_calls_and_attention_starts_after_the_prologs_wait(kernels, batch, layer):
    whole, apart = layer_call(batch, **layer), layer_call(batch, **layer)
    with kernels(sms=6) as report:
        result = whole()
    with kernels(sms=6):
        expected = in_two_calls(**apart.arguments)
    assert result.isfinite().all() and same_bits(result, expected)
    assert same_bits(whole.arguments["cache"].pool, apart.arguments["cache"].pool)
    if report:
        (up,) = (launch for launch in report.launches if launch.kernel == "mla_prolog_up")
        assert not up.triggers_before_its_wait


def test_a_gate_reaches_the_output_stage(kernels):
    call = layer_call(Batch(3, keys=100))
    gate = torch.full((3, 1, 256), torch.inf, dtype=torch.bfloat16, device=DEVICE)
    gate[1] = -torch.inf
    with kernels(sms=6):
        plain, gated = call(), call.with_arguments(gate=gate)()
    assert same_bits(gated[::2], plain[::2]) and plain[1].any() and not gated[1].any()


def strided(tensor, dtype):
    """The same values in every other element, from an odd one on."""
    return tensor.new_full((*tensor.shape[:-1], 2 * tensor.shape[-1] + 1), -7, dtype=dtype)[..., 1::2].copy_(tensor)


def padded_call(seed, tokens, index_dtype):
    """As an engine fills a graph of four requests and six rows: the rows past `tokens` hold NaN, and have no slot."""
    call = layer_call(Batch(6, keys=300, ragged=True), seed=seed)
    given = call.arguments
    ends = indices(tokens).cumsum(0)
    real = sum(tokens)
    seq_lens = given["seq_lens"][:4].where(indices(tokens) > 0, 0)
    table = given["block_table"][:4]
    given["x"][real:] = torch.nan
    given["slots"].fill_(-1)
    for request, count in enumerate(tokens):
        positions = seq_lens[request] - count + torch.arange(count, device=DEVICE)
        given["slots"][ends[request] - count : ends[request]] = table[request, positions // 64] * 64 + positions % 64
    return call.with_arguments(
        block_table=strided(table, index_dtype),
        seq_lens=strided(seq_lens, index_dtype),
        cu_seqlens_q=strided(torch.nn.functional.pad(ends, (1, 0)), index_dtype),
        out=torch.full_like(given["x"], torch.nan),
    )


@pytest.mark.parametrize("index_dtype", [torch.int32, also(torch.int64)])
def test_a_replayed_plan_serves_another_padded_batch_with_strided_tables(kernels, index_dtype):
    batches = [(0, [1, 1, 1, 0]), (1, [3, 1, 0, 0])]
    calls = [padded_call(*batch, index_dtype) for batch in batches]
    with kernels(sms=6) as report:
        for call in calls:
            assert call() is call.arguments["out"]
        assert not report or [len(plans) for plans in report.plans.values() if plans] == [1]

    for call, (seed, tokens) in zip(calls, batches, strict=True):
        apart = padded_call(seed, tokens, torch.int32).arguments
        with kernels(sms=6):
            expected = in_two_calls(**apart)
        result = call.arguments["out"]
        assert result[: sum(tokens)].isfinite().all() and result[: sum(tokens)].any(1).all()
        assert not result[sum(tokens) :].any()
        assert same_bits(result, expected) and same_bits(call.arguments["cache"].pool, apart["cache"].pool)


@pytest.mark.parametrize("device", dict.fromkeys(["cpu", DEVICE]))
def test_a_call_that_attention_refuses_writes_no_row(kernels, device):
    call = layer_call(Batch(2, keys=70), device).with_arguments(seq_lens=indices([5]).to(device))
    before = call.arguments["cache"].pool.clone()
    assert "seq_lens" in ck.supports(ck.mla_layer, **call.arguments)
    with pytest.raises(ValueError, match="seq_lens"):
        call()
    with kernels(), pytest.raises(ValueError, match="seq_lens"):
        call()
    assert same_bits(call.arguments["cache"].pool, before)


def test_the_reference_traces_and_takes_an_empty_batch():
    call, again = layer_call(Batch(2, keys=70), "cpu"), layer_call(Batch(2, keys=70), "cpu")
    traced = torch.compile(ck.mla_layer, fullgraph=True, backend="aot_eager")
    assert same_bits(traced(**call.arguments), in_two_calls(**again.arguments))
    per_request = ("x", "cos", "sin", "slots", "block_table", "seq_lens")
    assert call.with_arguments(**{name: call.arguments[name][:0] for name in per_request})().shape == (0, 1, 256)
