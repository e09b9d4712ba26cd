import math

import pytest
import torch

import cute_kernels as ck
from tests.accuracy import BOUND, Random, assert_rows_within, same_bits
from tests.kernels.cases import BF16, DEVICE, FP16, Decode, indices, poisoned

CASES = {
    # Few SMs make each CTA take several items and wrap every ring; many SMs split every sequence.
    "several items a CTA": ([700, 1, 129, 64], 1, {}),
    "splits": ([700, 1, 129], 148, {"dtype": FP16}),
    "two row tiles and any scale": ([300, 17], 3, {"heads": 40, "page": 16, "rule": "amax"}),
    "causal tokens": ([260, 2, 130], 2, {"heads": 6, "tokens": 5, "page": 32, "dtype": FP16, "rule": "amax"}),
}


@pytest.mark.parametrize("lengths, sms, options", CASES.values(), ids=CASES)
def test_matches_the_reference(kernels, seed, lengths, sms, options):
    case = Decode.random(lengths, seed=seed, **options)
    with kernels(seed, sms):
        results = case.run()
    case.check(*results)


@pytest.mark.parametrize("heads, tokens", [(1, 1), (1, 33), (3, 2), (12, 3), (17, 1), (64, 2), (127, 1), (128, 1)])
def test_any_head_count_with_splits_and_several_tokens(kernels, heads, tokens):
    case = Decode.random([150], heads=heads, tokens=tokens)
    with kernels():
        results = case.run()
    case.check(*results)


@pytest.mark.parametrize("page", [16, 32, 128, 256, 4096])
def test_any_page_size(kernels, page):
    case = Decode.random([391, 15], page=page)
    with kernels(sms=1):
        results = case.run()
    case.check(*results)


@pytest.mark.parametrize("dtype, sms", [(BF16, 148), (FP16, 1)])
def test_zero_query_gives_the_log_of_the_key_count(kernels, seed, dtype, sms):
    lengths = [1, 2, 127, 128, 129, 385]
    case = Decode.random(lengths, dtype=dtype, rule="amax")
    case.q_nope.zero_(), case.q_rope.zero_()
    with kernels(seed, sms):
        _, lse = case.run()
    expected = torch.tensor(lengths, device=DEVICE).double().log()[:, None, None].expand_as(lse)
    torch.testing.assert_close(lse.double(), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("dtype, sms", [(BF16, 1), (FP16, 2)])
def test_query_aimed_at_one_key_returns_its_value(kernels, seed, dtype, sms):
    # The ends of the sequence, of pages of 32, of tiles of 128, of the two splits, and of the last box, which slides.
    targets = indices([0, 1, 31, 32, 63, 64, 127, 128, 255, 256, 383, 384, 447, 448, 458, 459]).long()
    case = Decode.random([460], page=32, dtype=dtype)
    latent, rope = case.cache.read(case.slots(0, targets))
    case = case.replace(q_nope=latent[None, None].to(dtype), q_rope=rope[None, None].to(dtype))
    with kernels(seed, sms):
        out, _ = case.run()
    assert_rows_within(out[0, 0], latent, BOUND[dtype])


@pytest.mark.parametrize("dtype, base", [(BF16, 1.0), (FP16, 0.75), (FP16, -1.3)])
def test_scales_that_differ_fourfold_between_neighbours_are_each_honoured(kernels, seed, dtype, base):
    case, positions = Decode.random([270], dtype=dtype), torch.arange(270, device=DEVICE)
    slots, steps = case.slots(0, positions), positions[:, None] + torch.arange(4, device=DEVICE)
    case.cache.scale[slots // 64, slots % 64] = base * 2.0**-10 * 4.0 ** (steps % 3)
    with kernels(seed, sms=1):
        results = case.run()
    case.check(*results)


@pytest.mark.parametrize("size", [2.0**-12, 2.0**11])
def test_fp16_weights_survive_tiny_and_huge_scales(kernels, size):
    case, random = Decode.random([200], dtype=FP16, rule="amax"), Random(1, torch.float32, DEVICE)
    case.write(0, random.normal(200, 512) * size, random.normal(200, 64) * size)
    case.scale /= size
    with kernels(sms=1):
        results = case.run()
    case.check(*results)


@pytest.mark.parametrize("dtype, direction", [(BF16, 1), (FP16, 1), (FP16, -1)])
def test_scores_that_keep_rising_or_falling(kernels, dtype, direction):
    case, random = Decode.random([640], dtype=dtype), Random(1, torch.float32, DEVICE)
    rope = torch.zeros(640, 64, device=DEVICE)
    rope[:, 0] = direction * torch.arange(640, device=DEVICE) / 2
    case.write(0, random.normal(640, 512), rope)
    case.q_rope[..., 0] = torch.linspace(0, 1, 16, device=DEVICE)  # from rows that never rescale to rows that always do
    with kernels(sms=1):
        results = case.run()
    case.check(*results)


def test_one_dominant_key_does_not_erase_4095_others(kernels):
    case, random = Decode.random([4096], dtype=FP16), Random(1, torch.float32, DEVICE)
    rope = torch.zeros(4096, 64, device=DEVICE)
    rope[0, 0] = 11
    case.write(0, random.normal(4096, 512, mean=1.0), rope)
    case.q_nope.zero_(), case.q_rope.fill_(1)
    case.scale = math.log(2)
    with kernels(sms=1):
        results = case.run()
    case.check(*results)


@pytest.mark.parametrize("page, sms", [(16, 1), (256, 148)])
def test_unused_cache_bytes_never_matter(kernels, page, sms):
    pools = poisoned(16, page, 656), torch.zeros_like(poisoned(16, page, 656))
    with kernels(sms=sms):
        dirty, clean = (Decode.random([133, 5], page=page, pool=pool).run() for pool in pools)
    assert not dirty[0].isnan().any()
    assert all(map(same_bits, dirty, clean))


@pytest.mark.parametrize("lengths, sms", [([5, 0], 1), ([5, 0], 148), ([0, -3], 148), ([1, 0], 148)])
def test_empty_sequences_give_zeros_and_minus_infinity(kernels, lengths, sms):
    case = Decode.random([400, 400]).replace(lengths=indices(lengths))  # the wide table forces splits
    with kernels(sms=sms):
        out, lse = case.run()
    case.check(out, lse)
    assert (out[1] == 0).all() and (lse[1] == -math.inf).all()


@pytest.mark.parametrize("batch, tokens, width, pages", [(0, 1, 2, 2), (2, 0, 2, 2), (2, 1, 0, 2), (2, 1, 2, 0)])
def test_calls_with_an_empty_tensor(kernels, batch, tokens, width, pages):
    random, cache = Random(device=DEVICE), ck.MlaCache.allocate(pages, 16, "fp8_ds_mla", device=DEVICE)
    queries = (random.normal(batch, tokens, 16, size) for size in (512, 64))
    case = Decode(*queries, cache, indices(0).expand(batch, width), indices(9).expand(batch))
    with kernels():
        out, lse = case.run()
    assert out.shape == case.q_nope.shape and (out == 0).all()
    assert lse.shape == out.shape[:-1] and (lse == -math.inf).all()


@pytest.mark.parametrize("dtype, far", [(torch.int32, 2**31 - 1), (torch.int64, 2**32 + 1)])
def test_pages_outside_the_pool_are_skipped_and_lengths_are_clamped(kernels, dtype, far):
    case = Decode.random([416, 416], page=32)
    table = case.table.to(dtype)
    table[0, 0], table[0, 4:8], table[0, 9], table[0, 12] = far, -1, case.cache.pages, -far
    table[1] = -1
    case = case.replace(table=table, lengths=indices([far, 416], dtype))
    with kernels(sms=1):
        results = case.run()
    case.check(*results)


def test_strided_views_give_the_same_bits(kernels):
    clean = Decode.random([140, 30], tokens=2, heads=5, pool=poisoned(8, 64, 656))
    layers = poisoned(8, 3, 64, 1, 656, dtype=torch.float8_e4m3fn)
    strided = Decode.random([140, 30], tokens=2, heads=5, pool=layers[:, 1])
    query = torch.cat((clean.q_nope, clean.q_rope), -1).permute(2, 1, 0, 3).contiguous().permute(2, 1, 0, 3)
    strided = strided.replace(
        q_nope=query[..., :512],
        q_rope=query[..., 512:],
        table=clean.table.T.contiguous().T,
        lengths=clean.lengths.repeat_interleave(2)[::2],
    )
    padded = poisoned(2, 2, 7, 528, dtype=BF16)
    with kernels():
        expected, results = clean.run(), strided.run(out=padded[:, :, 1:6, 8:520])
    assert all(map(same_bits, results, expected))
    assert padded.isnan().sum() == padded.numel() - results[0].numel()


def test_pool_beyond_4_gib(kernels):
    small = Decode.random([100])
    pool = torch.empty(2**32 // (64 * 656) + 8, 64, 656, dtype=torch.uint8, device=DEVICE)
    case = small.replace(cache=ck.MlaCache.wrap(pool, "fp8_ds_mla"), table=indices([[len(pool) - 1, len(pool) // 2]]))
    case.write(0, *small.cache.read(small.slots(0, torch.arange(100, device=DEVICE))))
    with kernels():
        results = case.run()
    small.check(*results)


def test_every_schedule_gives_the_same_bits(kernels):
    case, results = Decode.random([300, 140], heads=20), []
    for seed in range(2):
        with kernels(seed):
            results.append(case.run())
    assert all(map(same_bits, *results))
