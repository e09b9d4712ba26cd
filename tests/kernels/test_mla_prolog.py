import pytest
import torch

import cute_kernels as ck
from tests.accuracy import same_bits
from tests.kernels.cases import BF16, DEVICE, FP16, Prolog, indices, poisoned

CASES = {
    "several items a CTA": ((70,), 2, {"heads": 3}),
    "split of four": ((2, 3), 40, {"hidden": 1096, "rank": 40, "dtype": FP16, "rule": "amax"}),
    "split of two": ((19,), 24, {"hidden": 1536, "rank": 136, "heads": 1, "format": "auto"}),
    "16-bit cache": ((5,), 3, {"rank": 2120, "heads": 1, "hidden": 72, "dtype": FP16, "format": "auto"}),
}


@pytest.mark.parametrize("leading, sms, options", CASES.values(), ids=CASES)
def test_matches_the_reference(kernels, seed, leading, sms, options):
    case = Prolog.random(leading, **options)
    with kernels(seed, sms):
        results = case.run()
    case.check(*results)


@pytest.mark.parametrize("leading", [(), (0,), (3, 0), (1,), (11,), (33,), (64,), (2, 2, 3), (300,)], ids=str)
def test_any_token_count(kernels, leading):
    case = Prolog.random(leading, hidden=64, rank=64, heads=1)
    with kernels(sms=4):
        results = case.run()
    case.check(*results)


@pytest.mark.parametrize("rule", ["pow2", "amax"])
def test_groups_that_differ_fourfold_get_the_rules_own_scales(kernels, seed, rule):
    case = Prolog.random((6,), rule=rule)
    case.weights[5] *= (4.0 ** torch.arange(4, device=DEVICE)).repeat_interleave(128)
    case.x[0] = 0
    plain = Prolog.random((6,), format="auto").replace(x=case.x, weights=case.weights)
    with kernels(seed, sms=4):
        results, _ = case.run(), plain.run()
    case.check(*results)

    # Quantising the 16-bit cache's rows with the reference must give the 8-bit cache, byte for byte.
    expected = poisoned(*case.pools[0].shape)
    ck.MlaCache.wrap(expected, "fp8_ds_mla", scale_rule=rule).write(case.slots, *plain.cache.read(case.slots))
    assert torch.equal(case.pools[0], expected)


def test_fp16_values_near_overflow_before_the_norm(kernels):
    case = Prolog.random((4,), dtype=FP16)
    case.weights[0] *= 64
    case.weights[3][:, :512] *= 64
    case.weights[4] *= 8
    case.x *= 256
    assert 30000 < (case.x.float() @ case.weights[0].float()).abs().max() < 65504
    with kernels(sms=4):
        results = case.run()
    case.check(*results)


@pytest.mark.parametrize("dtype, far", [(torch.int32, 2**31 - 1), (torch.int64, 2**32 + 1)])
def test_token_with_a_slot_outside_the_pool_writes_nothing_and_gets_its_query(kernels, dtype, far):
    case = Prolog.random((6,))
    case = case.replace(slots=indices([-1, 31, far, 32, 0, -far], dtype), cos=case.cos.float(), sin=case.sin.float())
    with kernels(sms=4):
        results = case.run()
    case.check(*results)


@pytest.mark.parametrize("leading", [(3, 2), (2, 70), (40, 2)], ids=str)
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
    with kernels(sms=4):
        expected, results = clean.run(), strided.run()
    clean.check(*expected)
    assert all(map(same_bits, results, expected))
    assert torch.equal(layers[:, 1], clean.pools[0]) and (layers[:, 0] == 0xFF).all()


def test_a_tokens_result_does_not_depend_on_its_batch(kernels):
    case = Prolog.random((20,), hidden=1024, rank=64, heads=1)
    alone = case.replace(**{name: getattr(case, name)[17:18] for name in ("x", "cos", "sin", "slots")})
    with kernels():
        together, single = case.run(), alone.run()
    assert all(same_bits(a[17:18], b) for a, b in zip(together, single, strict=True))


def test_pool_beyond_4_gib(kernels):
    pool = torch.empty(2**32 // (16 * 656) + 8, 16, 656, dtype=torch.uint8, device=DEVICE)
    slots = indices([len(pool) * 16 - 1, len(pool) * 8], torch.int64)
    case = Prolog.random((2,)).replace(slots=slots, pools=[], cache=ck.MlaCache.wrap(pool, "fp8_ds_mla"))
    with kernels(sms=4):
        results = case.run()
    case.check(*results)


def test_reference_case_at_full_size(kernels):
    """fp16, 4 requests of 2 tokens, 128 heads, and 1127 pages of 128 rows in two tensors."""
    case = Prolog.random((4, 2), hidden=7168, rank=1536, heads=128, dtype=FP16, std=0.02)
    pools = [poisoned(1127, 128, 1, width, dtype=FP16) for width in (512, 64)]
    slots = torch.linspace(0, 1127 * 128 - 1, 8, device=DEVICE).long().view(4, 2)
    case = case.replace(slots=slots, pools=pools, cache=ck.MlaCache(*pools))
    with kernels():
        results = case.run()
    case.check(*results)
