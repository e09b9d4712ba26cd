import functools
import itertools

import pytest
import torch

import cute_kernels as ck
import ptxcheck
from cute_kernels import reference
from cute_kernels.reference.linear import quantise_rows
from tests.helpers.accuracy import BOUND, Random, assert_rows_within, same_bits
from tests.kernels.cache_formats import FORMATS, LAYOUTS, SLOTS, assert_same_bytes, build
from tests.kernels.cases import BF16, DEVICE, FP16, Prolog, also, indices, poisoned
from tests.kernels.launches import ONLY_IN_PTXCHECK, assert_weights_stream_across_launches, weight_bytes_loaded

INT8 = {"down": "int8", "up": "int8", "smooth": True}
CASES = {
    "several items a CTA": ((40,), 2, {}, {"heads": 3}),
    "pairs, with an odd head and tile": ((3, 90), 2, {}, {"rank": 144, "hidden": 72, "heads": 3, "format": "auto"}),
    "pairs, with a short last item": ((261,), 6, {}, {"rank": 144, "hidden": 72, "heads": 4, "format": "auto"}),
    "one CTA to a tile of 128": also((2, 35), 2, {}, {"rank": 136, "hidden": 72}),
    "pairs that share the depth": also((130,), 148, {}, {"hidden": 7168, "heads": 1}),
    "the same for a short item": also((70,), 148, {}, {"hidden": 7168, "heads": 1}),
    "a head split over two whole SMs": also((70,), 8, {}, {"rank": 2048, "hidden": 72, "heads": 1}),
    "the same for GLM-5's in blocks": also((90,), 8, {"up": "blocks"}, {"rank": 3072, "heads": 1, "nope": 192}),
    "a long query": ((5,), 1, {}, {"rank": 2120, "heads": 1, "hidden": 72, "rule": "amax"}),
    "blocks on clusters": ((9,), 14, {"down": "blocks", "up": "blocks"}, {"hidden": 1040, "rank": 1088, "nope": 192}),
}


@pytest.mark.parametrize("leading, sms, modes, options", CASES.values(), ids=CASES)
def test_matches_the_reference(kernels, leading, sms, modes, options):
    case = Prolog.random(leading, **options).quantised(**modes)
    case.x[(0,) * len(leading)] = 0
    with kernels(len(leading), sms):
        results = case.run()
    case.check(*results)


@pytest.mark.also_on("sm_90a")
@pytest.mark.parametrize("leading", [(), (0,), (3, 0), (1,), (5,), (11,), (33,), (64,), (2, 2, 3), (300,)], ids=str)
def test_any_token_count(kernels, leading):
    case = Prolog.random(leading, hidden=64, rank=64, heads=1)
    with kernels(sms=2):
        results = case.run()
    case.check(*results)


@pytest.mark.parametrize("peak", [127, -127 * 8], ids=["no rounding", "coarse steps, with ties"])
def test_int8_products_are_exact(kernels, peak):
    """Without a rotation, the cache's rotary part is the product itself. The peak meets zero weights."""
    case, random = Prolog.random((5,), heads=1, format="auto", dtype=FP16).quantised(**INT8), Random(2, FP16, DEVICE)
    x = random.normal(5, 256, std=30).round().clamp(-126, 126)
    x[:, 200], case.weights[3][200], case.weights[3][7] = peak, 0, -128
    case.scales["dequant_scale_w_dkv_kr"].fill_(-1 / 64)
    case = case.replace(x=x, cos=case.cos * 0 + 1, sin=case.sin * 0, options={"rope_order": "pairs"})
    with kernels(sms=1):
        results = case.run()
    case.check(*results)
    step = abs(peak) / 127
    exact = (x.double() / step).round() * step @ case.weights[3][:, 512:].double() / -64
    assert torch.equal(case.cache.read(case.slots)[1], exact.to(FP16).float())


@pytest.mark.parametrize(
    "leading, modes",
    [
        ((2, 9), INT8),
        *(
            also(leading, {**INT8, **changes})
            for leading, changes in [((9,), {"smooth": False}), ((33,), {}), ((9,), {"up": "e4m3", "smooth": False})]
        ),
    ],
    ids=str,
)
def test_cq_gets_the_definitions_own_codes(kernels, leading, modes):
    """So the queries meet the bound for 16 bits. Codes of cq before its norm is rounded would miss it."""
    case = Prolog.random(leading, hidden=400, rank=144, dtype=FP16).quantised(**modes)
    case.x[(0,) * len(leading)] = 0
    with kernels(sms=1):
        results = case.run()
    case.check(*results)
    expected = reference.mla_prolog(case.x, *case.weights, case.cos, case.sin, **case.scales, precision=torch.float64)
    for result, wanted in zip(results[:2], expected[:2], strict=True):
        assert_rows_within(result, wanted, BOUND[BF16])


@pytest.mark.parametrize("rank", [1552, also(4112)])
def test_a_cluster_finds_the_peak_of_a_smoothed_row_in_any_part_of_it(kernels, arch, rank):
    case = Prolog.random((9,), hidden=64, rank=rank, heads=1, dtype=FP16).quantised(**INT8)
    for channel in (0, rank // 2 + 24, rank - 1):
        smooth = case.scales["smooth_scales_cq"].clone()
        smooth[channel] = 20
        peaked = case.replace(scales=case.scales | {"smooth_scales_cq": smooth})
        with kernels(sms=4) as report:
            results = peaked.run()
        peaked.check(*results)
    is_too_short = rank == 1552 and arch.startswith("sm_12")  # for an RTX, whose slower memory makes a split pay later
    assert not report or is_too_short or report.launches[-1].geometry.cluster[0] > 1


@functools.cache
def rows_for_every_cache():
    """A row of zeros, and one whose rotary part saturates."""
    case = Prolog.random((len(SLOTS),), hidden=64, rank=64, heads=1, format="auto")
    case.x[0], case.x[2] = 0, case.x[2] * 3000
    return case, {}


@pytest.mark.parametrize(
    "format, layout, order",
    [
        pytest.param(format, layout, ("halves", "pairs")[(i + j) % 2], marks=[pytest.mark.full] * (i % 3 != j))
        for (i, format), (j, layout) in itertools.product(enumerate(FORMATS), enumerate(LAYOUTS))
    ],
)
def test_every_cache_gets_the_16_bit_rows_as_the_reference_stores_them(kernels, format, layout, order):
    (cache, pools), (model, expected) = (build(format, layout, BF16) for _ in range(2))
    (case, rows), slots = rows_for_every_cache(), indices(SLOTS, torch.int64)
    case = case.replace(options={"rope_order": order})
    with kernels(sms=1):
        if order not in rows:
            case.check(*case.run())
            rows[order] = case.cache.read(case.slots)
        case.replace(slots=slots, cache=cache).run()
    model.write(slots, *rows[order])
    assert_same_bytes(pools, expected)


@pytest.mark.parametrize("order, columns, repeats", [("halves", 64, 1), ("pairs", 32, 1), ("pairs", 32, 22)])
def test_positions_pick_rows_of_the_tables(kernels, order, columns, repeats):
    table = Random(1, BF16, DEVICE).normal(9, 2 * columns)
    options = {"positions": indices([[8, 0, -1], [3, 2**32, 3]] * repeats, torch.int64), "rope_order": order}
    case = Prolog.random((2 * repeats, 3), hidden=64, heads=1)
    case = case.replace(cos=table[:, :columns], sin=table[:, columns:], options=options)
    with kernels(sms=2):
        results = case.run()
    case.check(*results)


@pytest.mark.parametrize(
    "scale, tokens",
    [(0.05, 5), (-0.001, 5), also(-0.001, 130)],
    ids=["in range", "negative, and saturating", "on a pair"],
)
def test_e4m3_queries_are_the_16_bit_ones_rounded(kernels, scale, tokens):
    case = Prolog.random((tokens,), heads=1)
    with kernels(sms=1 + (tokens > 128)):
        plain = case.run()
        given = [case.replace(options={"q_scale": s}).run() for s in (scale, torch.tensor(scale, device=DEVICE))]
    divisor = torch.tensor(scale, device=DEVICE)
    expected = [(part.float() / divisor).clamp(-448, 448).to(torch.float8_e4m3fn) for part in plain[:2]]
    assert (expected[0].float().abs() == 448).any() == (scale < 0)
    for results in given:
        assert all(map(same_bits, results, (*expected, plain[2])))


@pytest.mark.full
@pytest.mark.parametrize("mode, tokens, dtype", [("int8", 11, torch.float16), ("blocks", 33, torch.float16)])
def test_x_that_arrives_quantised_gives_the_same_bits(kernels, mode, tokens, dtype):
    """In bf16, 8-bit weights meet an unquantised x."""
    case = Prolog.random((tokens,), hidden=272, heads=1, dtype=dtype).quantised(down=mode)
    codes, scale = quantise_rows(case.x.float(), case.weights[0].dtype, 128 if mode == "blocks" else 272)
    with kernels(sms=1):
        expected, results = case.run(), case.replace(x=codes, options={"dequant_scale_x": scale}).run()
    case.check(*expected)
    assert all(map(same_bits, results, expected))


@pytest.mark.parametrize("rule", ["pow2", "amax"])
def test_groups_that_differ_fourfold_get_the_rules_own_scales(kernels, rule):
    case = Prolog.random((6,), rule=rule)
    case.weights[5] *= (4.0 ** torch.arange(4, device=DEVICE)).repeat_interleave(128)
    case.x[0] = 0
    plain = Prolog.random((6,), format="auto").replace(x=case.x, weights=case.weights)
    with kernels(sms=2):
        results, _ = case.run(), plain.run()
    case.check(*results)

    # Quantising the 16-bit cache's rows with the reference must give the 8-bit cache, byte for byte.
    expected = poisoned(*case.pools[0].shape)
    ck.MlaCache.wrap(expected, "fp8_ds_mla", scale_rule=rule).write(case.slots, *plain.cache.read(case.slots))
    assert torch.equal(case.pools[0], expected)


def sampled_at_deepseeks_sizes(modes, tokens, heads):
    case = Prolog.random((tokens,), hidden=7168, rank=1536, heads=heads).quantised(**modes)
    with ptxcheck.modelling(sample_sms=8) as run:
        case.run()
    return case, run


@pytest.mark.full
@ONLY_IN_PTXCHECK
@pytest.mark.parametrize("modes, tokens, launches", [({}, 32, 2), (INT8, 32, 2), (INT8, 128, 2), (INT8, 1025, 4)])
def test_launches_at_deepseeks_sizes(modes, tokens, launches):
    assert len(sampled_at_deepseeks_sizes(modes, tokens, heads=16)[1].launches) == launches


@pytest.mark.full
@ONLY_IN_PTXCHECK
@pytest.mark.parametrize("modes", [{}, INT8], ids=["bf16", "int8"])
@pytest.mark.parametrize("tokens, heads, tiles", [(32, 128, 1), (16, 16, 1), (32, 16, 2)])
def test_weights_are_loaded_once_for_each_tile_of_tokens(modes, tokens, heads, tiles):
    """Only the up projection of few heads has a second tile, on SMs that would otherwise be idle."""
    case, run = sampled_at_deepseeks_sizes(modes, tokens, heads)
    w_dq, w_uq_qr, w_uk, w_dkv_kr = (weight.nbytes for weight in case.weights[:4])
    assert weight_bytes_loaded(run) == pytest.approx(w_dq + w_dkv_kr + tiles * (w_uq_qr + w_uk), rel=0.05)
    assert_weights_stream_across_launches(run)


def test_fp16_values_near_overflow_before_the_norm(kernels):
    case = Prolog.random((4,), dtype=FP16)
    case = case.replace(slots=case.slots.int(), cos=case.cos.float(), sin=case.sin.float())
    case.weights[0] *= 64
    case.weights[3][:, :512] *= 64
    case.weights[4] *= 8
    case.x *= 256
    assert 30000 < (case.x.float() @ case.weights[0].float()).abs().max() < 65504
    with kernels(sms=2):
        results = case.run()
    case.check(*results)


@pytest.mark.also_on("sm_90a")
@pytest.mark.parametrize(
    "leading, sms", [((8,), 2), also((2, 20), 2), also((19,), 2), also((261,), 2), also((8,), 148)], ids=str
)
def test_fp16_rows_of_any_size_share_a_batch(kernels, leading, sms):
    """From subnormal products to nearly the largest, beside a gamma that has one outlier."""
    case = Prolog.random(
        leading, dtype=FP16, format="auto", hidden=1024 if sms == 148 else 256, rank=1024 if sms == 148 else 128
    )
    case = case.replace(slots=case.slots.int(), cos=case.cos.float(), sin=case.sin.float())
    sizes = torch.logspace(-5, 3.7, case.slots.numel(), device=DEVICE).view(*leading, 1)
    case.x *= sizes
    case.weights[4][3] = 40
    with kernels(sms=sms):
        results = case.run()
    case.check(*results)


@pytest.mark.parametrize(
    "tokens, modes, sms",
    [
        (5, {}, 1),
        also(5, {"down": "blocks", "up": "blocks"}, 1),
        also(130, {}, 2),
        also(5, INT8, 1),
        also(5, {"down": "e4m3", "up": "e4m3"}, 1),
        also(33, {"down": "blocks", "up": "blocks"}, 1),
    ],
    ids=str,
)
def test_wrapped_weights_give_the_bits_of_packed_ones(kernels, tokens, modes, sms):
    """Their gammas have 16 bits and their block scales are as stored. The second head starts within a block."""
    case = Prolog.random((tokens,), rank=256).quantised(**modes)
    with kernels(sms=sms):
        expected = [*case.run(), case.pools[0].clone()]
        case.pools[0].fill_(0xFF)
        results = case.replace(wraps=True).run()
    case.check(*results)
    assert all(map(same_bits, (*results, case.pools[0]), expected))


@pytest.mark.full
@pytest.mark.also_on("sm_90a")
@pytest.mark.parametrize("tokens, sms, sizes", [(3, 16, {"nope": 192}), (70, 2, {"dtype": FP16})], ids=str)
def test_w_uk_is_read_as_it_lies_in_a_checkpoint(kernels, tokens, sms, sizes):
    case = Prolog.random((tokens,), rank=256, **sizes).replace(wraps=True)
    with kernels(sms=sms):
        results = case.run()
    case.check(*results)


def test_token_with_a_slot_outside_the_pool_writes_nothing_and_gets_its_query(kernels):
    case = Prolog.random((6,)).replace(slots=indices([-1, 31, 2**32 + 1, 32, 0, -(2**32) - 1], torch.int64))
    with kernels(sms=2):
        results = case.run()
    case.check(*results)


@pytest.mark.parametrize("leading", [(3, 2), (2, 70), also((70, 2))], ids=str)
def test_strided_views_give_the_same_bits(kernels, leading):
    (batch, tokens), clean = leading, Prolog.random(leading, hidden=64, heads=1)
    clean = clean.replace(cos=clean.cos[:1].repeat(batch, 1, 1), sin=clean.sin[:1].repeat(batch, 1, 1))
    x, layers = poisoned(batch, tokens + 1, 96, dtype=BF16), poisoned(clean.cache.pages, 2, 16, 656)
    x[:, 1:, 16:80] = clean.x
    strided = clean.replace(
        x=x[:, 1:, 16:80],
        weights=[weight.mT.contiguous().mT if weight.ndim > 1 else weight.float() for weight in clean.weights],
        cos=clean.cos[:1],
        sin=clean.sin[0].T.contiguous().T,
        slots=clean.slots.T.contiguous().T,
        cache=ck.MlaCache.wrap(layers[:, 1], "fp8_ds_mla"),
    )
    with kernels(sms=2):
        expected, results = clean.run(), strided.run()
    clean.check(*expected)
    assert all(map(same_bits, results, expected))
    assert torch.equal(layers[:, 1], clean.pools[0]) and (layers[:, 0] == 0xFF).all()


def test_a_tokens_result_is_the_same_in_any_batch_of_up_to_32(kernels):
    case = Prolog.random((20,), hidden=1024, rank=64, heads=1)
    alone = case.replace(**{name: getattr(case, name)[17:18] for name in ("x", "cos", "sin", "slots")})
    with kernels(sms=28):
        together, single = case.run(), alone.run()
    assert all(same_bits(a[17:18], b) for a, b in zip(together, single, strict=True))


def test_pool_beyond_4_gib(kernels):
    pool = torch.empty(2**32 // (16 * 656) + 8, 16, 656, dtype=torch.uint8, device=DEVICE)
    slots = indices([len(pool) * 16 - 1, len(pool) * 8], torch.int64)
    case = Prolog.random((2,)).replace(slots=slots, pools=[], cache=ck.MlaCache.wrap(pool, "fp8_ds_mla"))
    with kernels(sms=2):
        results = case.run()
    case.check(*results)


@pytest.mark.full
def test_a_shard_of_glm_5(kernels):
    case = Prolog.random((5,), hidden=6144, rank=2048, heads=2, nope=192, std=0.02)
    with kernels():
        results = case.run()
    case.check(*results)


@pytest.mark.full
def test_reference_case_at_full_size(kernels):
    """fp16, 4 requests of 2 tokens, 128 heads, and 1127 pages of 128 rows in two tensors."""
    case = Prolog.random((4, 2), hidden=7168, rank=1536, heads=128, dtype=FP16, std=0.02)
    pools = [poisoned(1127, 128, 1, width, dtype=FP16) for width in (512, 64)]
    slots = torch.linspace(0, 1127 * 128 - 1, 8, device=DEVICE).long().view(4, 2)
    case = case.replace(slots=slots, pools=pools, cache=ck.MlaCache(*pools))
    with kernels():
        results = case.run()
    case.check(*results)
