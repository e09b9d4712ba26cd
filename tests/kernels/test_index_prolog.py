"""`index_prolog` makes the indexer's queries and weights, and writes its keys as the reference does."""

import contextlib
import math

import pytest
import torch

import cute_kernels as ck
from cute_kernels import reference
from cute_kernels.bench.calls import Batch
from cute_kernels.bench.inputs import Inputs
from cute_kernels.bench.layers import Indexer, MlaLayer
from cute_kernels.formats import INDEX_FORMATS
from cute_kernels.reference.index_cache import decoded, encoded
from cute_kernels.reference.linear import dequantised
from tests.helpers.accuracy import BOUND, Random, assert_rows_within, row_errors, same_bits
from tests.kernels.cases import BF16, DEVICE, FP16, also, as_linear, indices, poisoned

HIDDEN, RANK = 136, 128
LAUNCHES = ("linear", "linear", "index_finish")


def problem(*leading, heads=3, dtype=BF16, weights="16-bit", format="fp8", hadamard=False, **options):
    """Returns the operator's arguments and the reference's weights. The pool's pages are padded apart."""
    random = Random(0, dtype, DEVICE)
    unpacked = Indexer(HIDDEN, RANK, heads, dtype=dtype, weights=weights).index_weights(random) | options
    width, pages = INDEX_FORMATS[format].width, math.prod(leading) // 16 + 2
    pool = poisoned(pages, 16 * width + 32)[:, :-32].unflatten(1, (16, width))
    cos, sin = random.rotary(*leading, 32, dtype=torch.float32)
    given = {
        "x": random.normal(*leading, HIDDEN),
        "cq": random.normal(*leading, RANK),
        "w": ck.IndexWeights.pack(**unpacked),
        "cos": cos,
        "sin": sin,
        "slots": random.distinct(*leading, below=pages * 16, dtype=torch.int64),
        "keys": ck.IndexCache.wrap(pool, format, hadamard=hadamard),
    }
    return given, unpacked


def check(given, unpacked, q, weights):
    keys, slots = given["keys"], given["slots"].flatten()
    arguments = {name: given.get(name) for name in ("x", "cq", "cos", "sin", "positions")}
    expected = reference.index_prolog(**arguments, **unpacked, hadamard=keys.hadamard, precision=torch.float64)
    assert_rows_within(q, expected[0], BOUND[q.dtype])
    assert_rows_within(weights, expected[1], BOUND[q.dtype])

    # A last bit of k may change a code, so the cache is held to the error of the reference's own rounding.
    kept = (slots >= 0) & (slots < keys.pages * keys.page_size)
    k = expected[2].flatten(0, -2)[kept]
    rounding = row_errors(decoded(*encoded(k, keys.described), keys.described, torch.float64), k)
    assert_rows_within(keys.read(slots[kept]), k, rounding + BOUND[q.dtype])
    is_written = torch.zeros(keys.pages * keys.page_size, dtype=torch.bool, device=DEVICE).index_fill(0, slots[kept], 1)
    assert all((part.flatten(0, 1)[~is_written] == 0xFF).all() for part in (keys.codes, keys.scales))


@pytest.mark.also_on("sm_90a")
@pytest.mark.parametrize(
    "options",
    [
        also({}),
        also({"interleaved": True, "hadamard": True, "heads": 9}),
        also({"format": "mxfp4", "hadamard": True}),
        also({"format": "fp8_ue8m0", "interleaved": True, "dtype": FP16, "heads": 33, "eps": 0.1}),
    ],
    ids=str,
)
def test_few_tokens_of_which_some_have_no_slot(launching, options):
    given, unpacked = problem(2, 3, **options)
    given["slots"][0] = indices([-1, 2**32 + 3, 32], torch.int64)
    with launching(*LAUNCHES):
        results = ck.index_prolog(**given)
    check(given, unpacked, *results)


@pytest.mark.parametrize("format", ["fp8", also("fp8_ue8m0"), also("mxfp4")])
def test_the_bytes_are_the_references_for_ties_zeros_and_extremes(kernels, format):
    """With a gamma of zero and no rotation, the key is beta."""
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6, 0.26, 0, -0.0, 0.1, 1.0625, 1.1875, 4.9, 3])
    first = torch.cat((ties, -ties))
    keys = [
        torch.cat([first * size for size in sizes])
        for sizes in ((1, 2**-20, 1.03125, 0), (0, 0, 0, 0), (2.0**125, 2.0**-125, 1, 448 / 6), (2**-20,) * 4)
    ]
    for key in keys:
        given, _ = problem(1, format=format, gamma=torch.zeros(128, device=DEVICE), beta=key.to(DEVICE))
        given |= {"cos": torch.ones_like(given["cos"]), "sin": torch.zeros_like(given["sin"])}
        expected = ck.IndexCache.wrap(given["keys"].pool.clone(), format)
        expected.write(given["slots"], key.to(DEVICE, BF16)[None])
        with kernels(sms=1):
            ck.index_prolog(**given)
        assert torch.equal(given["keys"].scales, expected.scales)
        assert torch.equal(*(each.read(given["slots"]) for each in (given["keys"], expected)))  # but for a zero's sign


@pytest.mark.parametrize("format", ["fp8", also("mxfp4")])
def test_a_token_of_nan_spoils_its_own_results_alone(kernels, format):
    given, _ = problem(2, format=format)
    given["x"][0, 5] = given["cq"][0, 5] = math.nan
    with kernels(sms=1):
        results = ck.index_prolog(**given)
    for result in (*results, given["keys"].read(given["slots"])):
        assert result[0].isnan().all() and result[1].isfinite().all()


@pytest.mark.parametrize("turned", [False, True])
def test_wrapped_weights_strided_tokens_and_tables_of_positions(kernels, turned):
    given, unpacked = problem(2, 3, heads=9, hadamard=turned, interleaved=turned)
    table = Random(1, BF16, DEVICE).rotary(9, 32, dtype=torch.float32)
    given |= {name: torch.cat((half, half), 1) for name, half in zip(("cos", "sin"), table, strict=True)}
    given["positions"] = indices([[8, 0, -1], [3, 2**32, 3]], torch.int64)
    given |= {name: poisoned(3, 2, 160, dtype=BF16).transpose(0, 1)[..., 8 : 8 + width].copy_(given[name])
              for name, width in (("x", HIDDEN), ("cq", RANK))}  # fmt: skip
    w_k_w = as_linear(torch.cat((unpacked["w_k"], unpacked["w_w"]), 1))
    given["w"] = ck.IndexWeights.wrap(unpacked["w_q"], w_k_w, unpacked["gamma"], unpacked["beta"], interleaved=turned)
    with kernels(sms=1):
        results = ck.index_prolog(**given)
    check(given, unpacked, *results)
    assert given["w"].key.data_ptr() == w_k_w.data_ptr()


@pytest.mark.full
@pytest.mark.also_on("sm_90a")
@pytest.mark.parametrize("weights", ["16-bit", "fp8-blocks", "int8"])
@pytest.mark.parametrize("tokens", [5, 300])
def test_prompts_and_8_bit_weights(kernels, weights, tokens):
    given, unpacked = problem(tokens, heads=16 if weights == "16-bit" else 2, weights=weights)
    with kernels(sms=4):
        q, head_weights = ck.index_prolog(**given)
    ways = [unpacked]
    if weights != "16-bit":  # such weights may meet unquantised activations
        widened = dequantised(unpacked["w_q"], unpacked["dequant_scale_w_q"])
        ways.append(unpacked | {"w_q": widened, "dequant_scale_w_q": None})
    arguments = {name: given[name] for name in ("x", "cq", "cos", "sin")}
    nearest = min(ways, key=lambda way: row_errors(q, reference.index_prolog(**arguments, **way)[0]).max())
    check(given, nearest, q, head_weights)


@pytest.mark.full
def test_a_pool_past_4_gib(kernels):
    given, _ = problem(2)
    pool = torch.empty(2**32 // (16 * 132) + 3, 16, 132, dtype=torch.uint8, device=DEVICE)
    far = given | {"keys": ck.IndexCache.wrap(pool, "fp8"), "slots": given["slots"] + (len(pool) - 2) * 16}
    with kernels(sms=1):
        ck.index_prolog(**given)
        ck.index_prolog(**far)
    assert same_bits(*(each["keys"].read(each["slots"]) for each in (given, far)))


def test_no_tokens_and_no_pages(kernels):
    given, _ = problem(2)
    with kernels(sms=1):
        results = ck.index_prolog(**given | {"keys": ck.IndexCache.wrap(given["keys"].pool[:0], "fp8")})
        assert all(map(same_bits, results, ck.index_prolog(**given)))
        q, weights = ck.index_prolog(**problem(0)[0])
    assert q.shape == (0, 3, 128) and weights.shape == (0, 3)


def joined(tokens, requests=1, **layer):
    sizes = {"hidden": 1040, "rank": 256, "heads": 2, "topk": 64, "index_heads": 5} | layer
    return MlaLayer(**sizes).indexed_prolog(Inputs(DEVICE), Batch(requests, tokens, keys=256))


def apart(x, w, index_w, cos, sin, slots, cache, keys, **options):
    tables = (options.pop("index_cos", cos), options.pop("index_sin", sin))
    *queries, cq = ck.mla_prolog(x, w, cos, sin, slots, cache, **options)
    return *queries, cq, *ck.index_prolog(x, cq, index_w, *tables, slots, keys)


def assert_as_apart(kernels, sms, call, twin, tables):
    with kernels(sms=sms) as report:
        results = call.with_arguments(**tables)()
    with kernels(sms=sms):
        expected = apart(**twin.arguments | tables)
    assert all(map(same_bits, results[:3], expected[:3]))
    for result, wanted in zip(results[3:5], expected[3:], strict=True):
        assert_rows_within(result, wanted, BOUND[expected[3].dtype])
    slots = call.arguments["slots"].flatten()
    assert all(map(same_bits, call.arguments["cache"].read(slots), twin.arguments["cache"].read(slots)))
    assert_rows_within(
        call.arguments["keys"].read(slots), twin.arguments["keys"].read(slots), BOUND[torch.float8_e4m3fn]
    )
    return report


SHARED_PROLOG = ["mla_prolog_down_beside_linear", "mla_prolog_up_beside_linear", "index_finish"]


@pytest.mark.also_on("sm_90a")
@pytest.mark.parametrize(
    "tokens, sms, layer, shares",
    [
        (5, 2, {}, True),
        also(33, 24, {"weights": "fp8-blocks", "hidden": 7168, "rank": 1536}, True),
        also(3, 148, {"weights": "fp8-blocks", "rank": 2048, "nope": 192, "index_heads": 32}, True),
        also(9, 148, {"rank": 1536, "index_heads": 1}, False),  # too few tiles of queries for a cluster
        also(7, 4, {"weights": "int8", "dtype": FP16}, False),
        also(130, 4, {}, False),
    ],
    ids=str,
)
def test_indexed_prolog_gives_what_the_two_operators_do(kernels, backend, tokens, sms, layer, shares):
    call, twin = joined(tokens, **layer), joined(tokens, **layer)
    own_tables = dict(
        zip(("index_cos", "index_sin"), Random(3, BF16, DEVICE).rotary(1, tokens, 32, dtype=BF16), strict=True)
    )
    report = assert_as_apart(kernels, sms, call, twin, own_tables)
    if report and backend == "sm100":
        assert ([launch.kernel for launch in report.launches] == SHARED_PROLOG) == shares


@pytest.mark.also_on("sm_90a")
@pytest.mark.parametrize("broadcast", [("cos", "sin"), ("index_cos", "index_sin")], ids=str)
def test_indexed_prolog_where_only_one_operators_tables_broadcast(kernels, broadcast):
    call, twin = joined(3, requests=2), joined(3, requests=2)
    own = Random(3, BF16, DEVICE).rotary(2, 3, 32, dtype=BF16)
    tables = {name: call.arguments[name] for name in ("cos", "sin")} | {"index_cos": own[0], "index_sin": own[1]}
    assert_as_apart(kernels, 2, call, twin, tables | {name: tables[name][0] for name in broadcast})


def test_indexed_prolog_refuses_tables_that_together_need_three_token_dimensions(kernels):
    call = joined(4, requests=2)
    given = {name: call.arguments[name].unflatten(1, (2, 2)) for name in ("x", "slots", "cos", "sin")}
    by_request = {f"index_{name}": given[name][:, :1, :1] for name in ("cos", "sin")}
    by_token = {name: given[name][:1, :1] for name in ("cos", "sin")}
    with kernels(sms=2), pytest.raises(ValueError, match="must merge into at most two"):
        call.with_arguments(**given | by_request | by_token)()
    assert not any(part.any() for part in call.written())


@pytest.mark.parametrize("on_kernels", [False, True])
def test_indexed_prolog_writes_neither_cache_if_the_indexers_arguments_are_wrong(kernels, on_kernels):
    call = joined(3)
    cos = call.arguments["cos"]
    other_rank = joined(3, rank=128).arguments["index_w"]
    mistakes = [
        ({"index_cos": cos}, "give both"),
        ({"index_cos": cos[..., :5], "index_sin": cos}, "cos"),
        ({"index_w": other_rank}, "rank of 128"),
    ]
    for changes, cause in mistakes:
        with kernels(sms=2) if on_kernels else contextlib.nullcontext(), pytest.raises(ValueError, match=cause):
            call.with_arguments(**changes)()
    slots = call.arguments["slots"].flatten()
    assert not any(part.any() for part in (*call.arguments["cache"].read(slots), call.arguments["keys"].read(slots)))
