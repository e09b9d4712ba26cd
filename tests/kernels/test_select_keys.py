"""`select_keys` chooses exactly the best keys, in the form that `sparse_mla` takes."""

import math

import pytest
import torch

import cute_kernels as ck
from cute_kernels import reference
from cute_kernels.formats import INDEX_FORMATS
from cute_kernels.kernels.common.indexer import launcher
from cute_kernels.reference.indexer import FP32_MAX, SELECTION_BOUND, index_scores, selection_errors
from cute_kernels.runtime.executor import Rehearsal, intercepting
from cute_kernels.runtime.target import B200
from tests.helpers.accuracy import Random
from tests.kernels.cases import BF16, DEVICE, FP16, also, indices, poisoned
from tests.kernels.launches import ONLY_IN_PTXCHECK, captured, kernels_of

TOPK = 40
BOTH = ("index_scores", "select_keys")


def problem(lengths, tokens=1, heads=32, format="fp8", page=64, dtype=BF16, pool=None, first_page=0):
    """`tokens` is a list if they are ragged. Bytes that no key uses are 0xFF, and unused entries -1."""
    random = Random(len(lengths), dtype, DEVICE)
    pages = sum(math.ceil(length / page) for length in lengths) + 1
    pool = poisoned(pages, page, INDEX_FORMATS[format].width) if pool is None else pool
    keys = ck.IndexCache.wrap(pool, format)
    table = random.block_table(lengths, page, range(first_page, first_page + pages))
    for entries, length in zip(table, lengths, strict=True):
        positions = torch.arange(length, device=DEVICE)
        sizes = random.normal(length, 4, 1, dtype=torch.float32).exp()  # so that a key's scales differ
        rows = (random.normal(length, 4, 32) * sizes).flatten(1)
        keys.write(entries[positions // page].long() * page + positions % page, rows)
    is_ragged = isinstance(tokens, list)
    leading = (sum(tokens),) if is_ragged else (len(lengths), tokens)
    return {
        "q": random.normal(*leading, heads, 128) * random.normal(*leading, heads, 1).exp(),
        "weights": random.normal(*leading, heads, dtype=torch.float32),
        "keys": keys,
        "block_table": table,
        "seq_lens": indices(lengths),
        "cu_seqlens_q": indices([0, *tokens]).cumsum(0).int() if is_ragged else None,
    }


def check(given, slots, counts):
    errors = selection_errors(slots, counts, index_scores(**given, precision=torch.float64))
    assert slots.dtype is counts.dtype is torch.int32 and counts.shape == given["q"].shape[:-2]
    assert (errors <= SELECTION_BOUND).all(), errors


def with_scores(scores):
    """One token whose scores are exactly these: a key's scale is the size, and its channel the sign."""
    given = problem([len(scores)])
    keys, scores = given["keys"], scores.float().to(DEVICE)
    positions = torch.arange(len(scores), device=DEVICE)
    rows = (given["block_table"][0, positions // 64].long(), positions % 64)
    keys.codes[rows] = (
        torch.eye(2, 128, device=DEVICE)[scores.signbit().long()].to(torch.float8_e4m3fn).view(torch.uint8)
    )
    keys.scales[rows] = scores.abs()[:, None].view(torch.uint8)
    given["q"][0, 0] = torch.eye(32, 128)
    given["weights"][0, 0] = 0
    given["weights"][0, 0, :2] = torch.tensor([1, -1])
    return given


def assert_same(results, expected):
    assert all(map(torch.equal, results, expected))


@pytest.mark.also_on("sm_90a")
@pytest.mark.parametrize(
    ("format", "heads", "dtype"),
    [
        ("fp8", 32, BF16),
        also("mxfp4", 64, BF16),
        also("fp8", 64, FP16),
        also("fp8_ue8m0", 37, BF16),
        also("mxfp4", 3, FP16),
    ],
)
def test_draft_tokens_of_long_short_and_empty_requests(launching, format, heads, dtype):
    given = problem([700, 0, 41, 2, 130], tokens=3, heads=heads, format=format, dtype=dtype)
    with launching(*BOTH, sms=2):
        results = ck.select_keys(**given, topk=TOPK)
    check(given, *results)


def test_e4m3_queries_and_slots_in_a_tensor_of_the_callers(kernels):
    given = problem([200, 30], tokens=[2, 1])
    given["q"] = given["q"].to(torch.float8_e4m3fn)
    out = poisoned(5, TOPK, dtype=torch.int32)[1:4]
    with kernels(sms=2):
        slots, counts = ck.select_keys(**given, topk=TOPK, out=out)
    assert slots is out
    check(given, slots, counts)


@pytest.mark.parametrize("format", ["fp8", also("mxfp4")])
def test_a_ragged_prompt_in_chunks_of_rows(launching, monkeypatch, format):
    """The first request crosses topk, the last follows 33 with no tokens, and two rows are padding."""
    given = problem([50, 300, *[9] * 33, 140], tokens=[21, 1, *[0] * 33, 9], format=format)
    given["cu_seqlens_q"][[0, -1]] += indices([1, -1])
    monkeypatch.setattr(launcher, "SCRATCH_BYTES", 20 * 5 * 384)
    with launching(*BOTH * 2, sms=3):
        results = ck.select_keys(**given, topk=TOPK)
    check(given, *results)


def test_the_first_start_that_falls_ends_the_batch(kernels):
    given = problem([60] * 40, tokens=[1, 1, *[0] * 37, 2])
    given["cu_seqlens_q"][3:] = indices([-1, *[0] * 36, 4])
    with kernels(sms=2):
        slots, counts = ck.select_keys(**given, topk=TOPK)
    check(given, slots, counts)
    assert counts.tolist() == [TOPK, TOPK, 0, 0]


def normal(count):
    return Random(count, torch.float32).normal(count)


def spoilt(count):
    scores = normal(count)
    scores[::3] = math.nan
    scores[1:20:6], scores[2:20:6] = FP32_MAX, -FP32_MAX
    return scores


SCORES = {
    "normal": normal,
    "all equal": torch.ones,
    "few values": lambda count: normal(count).round(),
    "zeros of both signs": lambda count: torch.where(torch.arange(count) % 200 == 7, 1, normal(count) * 0),
    "rising": torch.arange,
    "falling": lambda count: -torch.arange(count),
    "every size": lambda count: normal(count).sign() * (normal(count + 1)[1:] * 25).clamp(-140, 120).exp2(),
    "neighbouring floats": lambda count: 1 + normal(count).mul(30).round() * 2.0**-23,
    "NaN and extremes": spoilt,
    "nearly all NaN": lambda count: torch.where(torch.arange(count) % 97 == 50, -1e30, math.nan),
}


@pytest.mark.parametrize("keys", [also(TOPK + 1), 500, also(3072), also(3073), also(24_577)])
@pytest.mark.parametrize("name", SCORES)
def test_any_scores_give_the_exact_set_and_the_lower_position_wins_a_tie(kernels, name, keys):
    """The selector starts on the scores up to 3072 keys, and on the second level of maxima from 24,577."""
    given = with_scores(SCORES[name](keys))
    with kernels(sms=1):
        results = ck.select_keys(**given, topk=TOPK)
    assert_same(results, reference.select_keys(**given, topk=TOPK))


@pytest.mark.also_on("sm_90a")
@pytest.mark.parametrize(
    ("name", "keys", "topk"),
    [
        ("few values", 3100, TOPK),
        also("rising", 25_000, 256),
        also("normal", 13_000, 700),
        also("normal", 2049, 2048),
        also("normal", 30_000, 2048),
        also("few values", 30_000, 2048),
    ],
)
def test_rows_that_start_on_maxima_and_other_counts(kernels, name, keys, topk):
    given = with_scores(SCORES[name](keys))
    with kernels(sms=1):
        results = ck.select_keys(**given, topk=topk)
    assert_same(results, reference.select_keys(**given, topk=topk))


def on_clusters(kernels, given, topk):
    with kernels(sms=10) as report:
        results = ck.select_keys(**given, topk=topk)
    assert not report or report.launches[-1].geometry.cluster == (8, 1, 1)
    assert_same(results, reference.select_keys(**given, topk=topk))
    return results


@pytest.mark.parametrize("name", SCORES)
def test_a_cluster_gives_the_same_set_for_any_scores(kernels, name):
    on_clusters(kernels, with_scores(SCORES[name](1700)), topk=600)


@pytest.mark.also_on("sm_90a")
@pytest.mark.parametrize(
    ("name", "keys", "topk"),
    [
        ("few values", 24_700, 2048),
        also("rising", 24_577, 513),
        also("normal", 2049, 2048),
        also("normal", 24_576, 2048),
        also("NaN and extremes", 40_000, 1024),
        also("normal", 197_000, 2048),
    ],
)
def test_a_cluster_shares_a_long_rows_list_and_maxima(kernels, name, keys, topk):
    on_clusters(kernels, with_scores(SCORES[name](keys)), topk)


def test_a_cluster_takes_a_short_row_and_one_that_lacks_pages(kernels):
    given = problem([590, 640], page=16)
    given["block_table"][1, 3:7] = -1
    slots, _ = on_clusters(kernels, given, topk=600)
    assert (slots == -1).sum(-1).flatten().tolist() == [10, 24]


@pytest.mark.full
def test_a_row_with_three_levels_of_maxima(kernels):
    given = with_scores(normal(200_001))
    with kernels(sms=1):
        results = ck.select_keys(**given, topk=1)
    assert_same(results, reference.select_keys(**given, topk=1))


@pytest.mark.also_on("sm_90a")
@pytest.mark.parametrize("format", ["fp8", also("fp8_ue8m0"), also("mxfp4")])
def test_damaged_keys_and_missing_pages_rank_last(kernels, format):
    """The first request has just topk good keys. The second lacks some, and the third's query is NaN."""
    given = problem([104, 80, 60], format=format, page=16)
    table, pool = given["block_table"], given["keys"].pool
    pool[table[0, [0, 5]]] = 0xFF
    table[0, [2, 3]] = indices([-1, len(pool)])
    table[1, 1:4] = 2**31 - 1
    given["weights"][:2] = -given["weights"][:2].abs()  # so that a score of zero would win
    given["q"][2, 0, 5, 77] = math.nan
    with kernels(sms=2):
        results = ck.select_keys(**given, topk=TOPK)
    assert_same(results, reference.select_keys(**given, topk=TOPK))
    assert (results[0] == -1).sum(-1).flatten().tolist() == [0, 8, 0]


@pytest.mark.parametrize("page", [48, also(16), also(32), also(256)])
def test_pages_of_other_sizes_padded_apart_and_strided_views(kernels, page):
    pool = poisoned(45, page * 132 + 48)[:, 16:-32].unflatten(1, (page, 132))
    given = problem([600, 90], tokens=2, page=page, pool=pool)
    given["q"] = poisoned(2, 2, 35, 144, dtype=BF16).transpose(0, 1)[:, :, 1:33, 8:-8].copy_(given["q"])
    given["weights"] = given["weights"].permute(2, 1, 0).contiguous().permute(2, 1, 0)
    given["block_table"] = given["block_table"].T.contiguous().T
    given["seq_lens"] = given["seq_lens"].repeat_interleave(2)[::2]
    with kernels(sms=1):
        results = ck.select_keys(**given, topk=TOPK)
    check(given, *results)


@pytest.mark.full
def test_64_bit_indices_are_read_whole_and_weights_may_have_16_bits(kernels):
    given = problem([128, 100, 128], tokens=[2, 1, 1])
    given |= {name: given[name].long() for name in ("block_table", "seq_lens", "cu_seqlens_q")}
    given["weights"] = given["weights"].bfloat16()
    given["seq_lens"][:2] += indices([2**32, -(2**32)], torch.int64)
    given["block_table"][2, 0] += 2**32
    with kernels(sms=2):
        results = ck.select_keys(**given, topk=TOPK)
    assert_same(results, reference.select_keys(**given, topk=TOPK))


@pytest.mark.full
@pytest.mark.also_on("sm_90a")
def test_a_pool_past_4_gib(kernels):
    first_page = 2**32 // (64 * 132) - 2
    pool = torch.empty(first_page + 8, 64, 132, dtype=torch.uint8, device=DEVICE)
    given = problem([400], pool=pool, first_page=first_page)
    with kernels(sms=2):
        results = ck.select_keys(**given, topk=TOPK)
    check(given, *results)


@pytest.mark.parametrize("empty", ["tokens", "requests", "table", "pool"])
def test_empty_arguments(kernels, empty):
    given = problem([70], tokens=[0 if empty == "tokens" else 2])
    if empty == "requests":
        given |= {name: given[name][:-1] for name in ("block_table", "seq_lens", "cu_seqlens_q")}
    if empty == "table":
        given["block_table"] = given["block_table"][:, :0]
    if empty == "pool":
        given["keys"] = ck.IndexCache.wrap(given["keys"].pool[:0], "fp8")
    with kernels(sms=1):
        results = ck.select_keys(**given, topk=TOPK)
    assert_same(results, reference.select_keys(**given, topk=TOPK))
    assert (results[0] == -1).all()


@ONLY_IN_PTXCHECK
def test_short_rows_are_not_scored(kernels):
    given = problem([TOPK, 7], tokens=2)
    with kernels(sms=2) as wide:
        check(given, *ck.select_keys(**given, topk=TOPK))
    with kernels(sms=2) as narrow:
        check(given, *ck.select_keys(**given, topk=64))
    assert wide.launches[0].counts["tensor cycles"] == wide.launches[0].counts["bytes into shared memory"] == 0
    assert [launch.kernel for launch in narrow.launches] == ["select_keys"]


@ONLY_IN_PTXCHECK
@pytest.mark.also_on("sm_90a")
def test_the_selector_reads_lengths_early_only_behind_a_scorer_that_has_waited(kernels):
    given = problem([70])
    with kernels(sms=1) as report:
        check(given, *ck.select_keys(**given, topk=TOPK))
    assert not report.launches[0].triggers_before_its_wait


@pytest.mark.full
def test_a_rows_result_depends_on_neither_its_batch_nor_the_schedule(kernels):
    given = problem([900, 300], tokens=[9, 2])
    alone = given | {"q": given["q"][None, 8:9], "weights": given["weights"][None, 8:9], "cu_seqlens_q": None}
    alone |= {name: given[name][:1] for name in ("block_table", "seq_lens")}
    with kernels(seed=1, sms=5):
        slots, _ = ck.select_keys(**given, topk=TOPK)
    with kernels(seed=2, sms=1):
        assert torch.equal(ck.select_keys(**alone, topk=TOPK)[0][0, 0], slots[8])


@ONLY_IN_PTXCHECK
def test_captured_launches_follow_new_lengths(kernels, monkeypatch):
    given = problem([200, 150])
    replay = captured(monkeypatch)
    with kernels(sms=2):
        results = ck.select_keys(**given, topk=TOPK)
        given["seq_lens"].copy_(indices([17, 131]))
        replay()
    check(given, *results)


def test_the_scratch_of_a_long_prompt_is_bounded():
    tokens = 100_000
    with torch.device("meta"):
        q, weights = torch.empty(1, tokens, 64, 128, dtype=BF16), torch.empty(1, tokens, 64)
        paging = torch.empty(1, 2048, dtype=torch.int32), torch.empty(1, dtype=torch.int32)
        keys = ck.IndexCache.allocate(2048, 64, "fp8", device="meta")
    sizes = []

    class Counting(Rehearsal):
        def empty(self, shape, dtype):
            sizes.append(math.prod(shape) * dtype.itemsize)
            return super().empty(shape, dtype)

    with intercepting(Counting(B200, lambda *_: None), "meta"):
        results = ck.select_keys(q, weights, keys, *paging)
    assert sum(sizes) - sum(result.nbytes for result in results) < 1.001 * launcher.SCRATCH_BYTES


@pytest.mark.parametrize("topk", [64, 600])
@pytest.mark.parametrize("tokens", [3, 50])
def test_a_first_call_with_a_narrow_table_compiles_what_later_ones_launch(topk, tokens):
    narrow, wide = problem([30]), problem([700, 200], tokens=[tokens, 1])
    first = kernels_of(lambda: ck.select_keys(**narrow, topk=topk))
    later = kernels_of(lambda: ck.select_keys(**wide, topk=topk), rehearses=False)
    assert [kernel.name for key, kernel in later.items() if key in first] == list(BOTH)
