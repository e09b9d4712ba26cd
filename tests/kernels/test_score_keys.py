"""`score_keys` and DeepGEMM's calls write each token's scores, and nothing past its length."""

import math

import pytest
import torch

import cute_kernels as ck
import ptxcheck
from cute_kernels import reference
from cute_kernels.compat import deep_gemm
from cute_kernels.formats import INDEX_FORMATS
from cute_kernels.reference.index_cache import as_stored, decoded, encoded
from cute_kernels.reference.indexer import FP32_MAX, SELECTION_BOUND
from tests.kernels.cases import BF16, DEVICE, FP16, also, indices, poisoned
from tests.kernels.launches import ONLY_IN_PTXCHECK, captured
from tests.kernels.test_select_keys import problem

E4M3, FP32 = torch.float8_e4m3fn, torch.float32
# Of a score's error, over its row's largest. A result in bf16 is rounded once, from fp32 sums.
BOUNDS = {FP32: SELECTION_BOUND, BF16: 2**-8}


def scoring(lengths, width=None, dtype=FP32, q_dtype=BF16, **options):
    """`lengths` has each token's, for each entry of the batch."""
    given = problem([max(own) for own in lengths], tokens=len(lengths[0]), dtype=q_dtype, **options)
    del given["seq_lens"], given["cu_seqlens_q"]
    shape = (len(lengths), len(lengths[0]), width or max(map(max, lengths)) + 3)
    return given | {"lengths": indices(lengths), "scores": poisoned(*shape, dtype=dtype)}


def check(given):
    arguments = {name: value for name, value in given.items() if name != "requests"}
    scores = given["scores"]
    expected = torch.full_like(scores, math.nan, dtype=torch.float64)
    reference.score_keys(**arguments | {"scores": expected}, precision=torch.float64)
    assert torch.equal(scores.isnan(), expected.isnan())
    assert_close(scores.nan_to_num(), expected.nan_to_num())


def assert_close(scores, expected):
    size = torch.where(expected > -FP32_MAX, expected.abs(), 0).amax(-1, keepdim=True)
    assert ((scores - expected).abs() <= BOUNDS[scores.dtype] * size).all()


@pytest.mark.also_on("sm_90a")
@pytest.mark.parametrize(
    ("format", "heads", "q_dtype"), [("fp8", 32, BF16), also("mxfp4", 64, BF16), also("fp8_ue8m0", 5, FP16)]
)
def test_each_token_has_a_length_of_its_own(launching, format, heads, q_dtype):
    """The eleventh entry's tokens lie in two warps' worth of rows."""
    lengths = [[300, 7, 129], [0, 0, 0], [-5, 128, 0], *[[0, 0, 1]] * 7, [2, 3, 140], [64, 64, 64]]
    given = scoring(lengths, heads=heads, format=format, q_dtype=q_dtype)
    with launching("index_scores", sms=3):
        ck.score_keys(**given)
    check(given)
    assert (~given["scores"].isnan()).sum(-1).tolist() == given["lengths"].clamp_min(0).tolist()


@pytest.mark.parametrize("width", [100, 500])
def test_a_length_is_cut_to_the_scores_and_the_table_and_a_missing_page_scores_lowest(kernels, width):
    given = scoring([[128, 128], [70, 70]], width=width + 8)
    whole, given["scores"] = given["scores"], given["scores"][..., 3:-5]
    given["lengths"][0, 1] = 2**31 - 1
    given["block_table"][1, 0] = -1
    with kernels(sms=2):
        ck.score_keys(**given)
    check(given)
    assert (~whole[0].isnan()).sum(-1).tolist() == [min(width, 128)] * 2
    assert (given["scores"][1, :, :64] == -FP32_MAX).all()


@ONLY_IN_PTXCHECK
def test_neighbours_of_one_request_load_their_keys_once(kernels):
    given = scoring([[250], [256], [0], [90], [255], [40]])
    requests = indices([7, 7, 7, 2, 7, 7])
    given["block_table"] = given["block_table"][[1, 1, 1, 3, 4, 4]]
    grouped = given | {"scores": given["scores"].clone(), "requests": requests}
    with kernels(sms=1) as report:
        ck.score_keys(**given)
        ck.score_keys(**grouped)
    check(grouped)
    check(given)
    apart, together = (launch.counts["bytes into shared memory"] for launch in report.launches)
    assert (apart, together) == (8 * 128 * 132, 5 * 128 * 132)


@pytest.mark.full
def test_a_long_run_strided_views_and_64_bit_indices(kernels):
    given = scoring([[130 + i] for i in range(70)], page=48)
    given["block_table"] = given["block_table"][-1:].long().expand(70, -1)
    given["lengths"] = given["lengths"].long().repeat(1, 2)[:, 1:]
    given["lengths"][40] -= 2**32
    given["scores"] = given["scores"].permute(2, 1, 0).contiguous().permute(2, 1, 0)
    given["requests"] = (indices(range(70)) // 67).long() << 32
    with kernels(sms=3):
        ck.score_keys(**given)
    check(given)


@pytest.mark.parametrize("empty", ["tokens", "table", "width", "pool"])
def test_empty_arguments(kernels, empty):
    given = scoring([[70]])
    if empty == "tokens":
        given |= {name: given[name][:, :0] for name in ("q", "weights", "lengths", "scores")}
    given["block_table"] = given["block_table"][:, : 0 if empty == "table" else None]
    given["keys"] = ck.IndexCache.wrap(given["keys"].pool[: 0 if empty == "pool" else None], "fp8")
    with kernels(sms=1):
        ck.score_keys(**given | {"scores": given["scores"][..., : 0 if empty == "width" else None]})
    assert (given["scores"] == -FP32_MAX).sum() == (~given["scores"].isnan()).sum() == (70 if empty == "pool" else 0)


def quantised(given, has_scales):
    """Returns q as DeepGEMM takes it, its weights, and the real values that the two stand for."""
    format = given["keys"].described
    codes, scales = encoded(given["q"], format)
    real = decoded(codes, scales, format, torch.float64)
    values = codes.view(torch.int8 if format.name == "mxfp4" else E4M3)
    if not has_scales:  # an engine folds them into the weights
        return (values, None), (given["weights"] * scales[..., 0]).flatten(0, 1), real
    packed = as_stored(scales.flatten(0, 2), format).view(torch.int32).view(codes.shape[:3])
    return (values, packed), given["weights"].flatten(0, 1), real


def as_sglang(q, cache, weights, lengths, table, schedule, width):
    return deep_gemm.fp8_paged_mqa_logits(q[0], cache, weights, lengths, table, schedule, width, clean_logits=False)


def with_last_lengths_and_clean_tails(q, cache, weights, lengths, table, schedule, width):
    logits = deep_gemm.fp8_paged_mqa_logits(q[0], cache, weights, lengths[:, -1], table, schedule, width, True)
    assert (logits == -math.inf).sum(-1).tolist() == (width - lengths).flatten().tolist()
    return logits


def as_sglang_in_4_bits(*arguments):
    return deep_gemm.fp8_fp4_paged_mqa_logits(*arguments, False, logits_dtype=FP32)


def a_row_a_token(q, cache, weights, lengths, table, schedule):
    """The form that both engines use on a B200, with bf16 weights."""
    requests = indices(range(len(table))).repeat_interleave(lengths.shape[1])
    q = tuple(part.flatten(0, 1)[:, None] for part in q)
    return (q, cache, weights.bfloat16(), lengths.view(-1, 1), table[requests], schedule), requests


def as_vllm_on_a_b200(*arguments):
    given, requests = a_row_a_token(*arguments[:-1])
    return deep_gemm.fp8_fp4_paged_mqa_logits(*given, max_model_len=arguments[-1], logits_dtype=BF16, indices=requests)


def as_sglang_on_a_b200(*arguments):
    given, requests = a_row_a_token(*arguments[:-1])
    return deep_gemm.fp8_fp4_paged_mqa_logits(*given, arguments[-1], indices=requests)


@pytest.mark.also_on("sm_90a")
@pytest.mark.parametrize(
    ("call", "format", "dtype"),
    [
        also(as_sglang, "fp8", FP32),
        also(with_last_lengths_and_clean_tails, "fp8", FP32),
        also(as_sglang_in_4_bits, "mxfp4", FP32),
        (as_vllm_on_a_b200, "fp8_ue8m0", BF16),
        also(as_sglang_on_a_b200, "mxfp4", BF16),
    ],
)
def test_deepgemms_calls_score_the_very_queries_that_they_are_given(launching, call, format, dtype):
    """The expected scores come from the real values, with none of the reference's rounding."""
    given = scoring([[199, 200], [30, 31]], format=format)
    given["weights"] = given["weights"].bfloat16().float()
    keys, table, lengths = given["keys"], given["block_table"], given["lengths"]
    q, weights, real = quantised(given, has_scales=format != "fp8")
    schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths, 64, 148)
    assert schedule.shape == (149, 2) and schedule.dtype is torch.int32
    with launching("index_scores", sms=2, reads_on_host=call is with_last_lengths_and_clean_tails):
        logits = call(q, keys.pool[:, :, None], weights, lengths, table, schedule, 260)

    assert (logits.shape, logits.dtype, logits.stride(0) * logits.itemsize % 1024) == ((4, 260), dtype, 0)
    for row, length in enumerate(lengths.flatten().tolist()):
        positions = torch.arange(length, device=DEVICE)
        k = keys.read(table[row // 2, positions // 64].long() * 64 + positions % 64, torch.float64)
        expected = (k @ real.flatten(0, 1)[row].T).relu() @ given["weights"].flatten(0, 1)[row].double()
        assert_close(logits[row, :length], expected)


def test_every_code_of_a_query_keeps_its_value():
    """However far below its largest code a head stays, rounding it to the keys' format changes nothing."""
    for name, codes in (("fp8", torch.arange(127)), ("mxfp4", torch.arange(8) * 0x11)):
        format = INDEX_FORMATS[name]
        heads = codes.minimum(codes[:, None]).to(torch.uint8)[:, torch.arange(format.code_bytes) % len(codes)]
        real = decoded(heads, torch.ones(len(heads), format.groups), format, FP32)
        assert torch.equal(decoded(*encoded(real, format), format, FP32), real)


@ONLY_IN_PTXCHECK
def test_a_captured_call_follows_new_lengths(kernels, monkeypatch):
    given = scoring([[200], [150]])
    wanted, given["lengths"] = given["lengths"], indices([[3], [0]])
    replay = captured(monkeypatch)
    with kernels(sms=2):
        ck.score_keys(**given)
        given["lengths"].copy_(wanted)
        replay()
    check(given)


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("q", lambda q: q[0], "q is a Tensor; it must be the values and their scales"),
        ("q", lambda q: (q[0].bfloat16(), None), "q has dtype torch.bfloat16"),
        ("q", lambda q: (q[0].view(torch.int8)[..., :64], None), "e2m1 needs them"),
        ("q", lambda q: (q[0], torch.ones(1, 2, 32, device=DEVICE)), "q's scales has dtype torch.float32"),
        ("kv_cache", lambda cache: cache[..., :68], r"kv_cache has shape .* 1, 132\]"),
        ("context_lens", lambda lengths: lengths.T, "context_lens has shape"),
        ("max_context_len", lambda _: None, "max_context_len is None"),
        ("clean_logits", lambda _: BF16, "clean_logits is a dtype"),
        ("logits_dtype", lambda _: FP16, "logits_dtype is torch.float16"),
        ("indices", lambda _: indices([0, 0]), "indices has shape"),
    ],
)
def test_deepgemms_calls_refuse_a_bad_argument_by_name(name, spoil, message):
    given = scoring([[9, 10]])
    q, weights, _ = quantised(given, has_scales=False)
    arguments = {"q": q, "kv_cache": given["keys"].pool[:, :, None], "weights": weights, "schedule_meta": None}
    arguments |= {"context_lens": given["lengths"], "block_table": given["block_table"], "max_context_len": 16}
    with ptxcheck.checking(), pytest.raises((TypeError, ValueError), match=message):
        deep_gemm.fp8_fp4_paged_mqa_logits(**arguments | {name: spoil(arguments.get(name))})
