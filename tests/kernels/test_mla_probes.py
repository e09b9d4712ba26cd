"""What random inputs would hide, on every way through the MLA kernels: a dropped key, a wrong scale, a stray row."""

import math
from functools import partial

import pytest
import torch

from tests.accuracy import Random, assert_rows_within, same_bits
from tests.kernels.cases import DEVICE, also, indices
from tests.kernels.mla_cases import ANY_SCALE, FP8, NZ, OTHERS, PLAIN, Q_SCALE, SCALED, SELECTED, SPARSE, paths

EVERY_PATH = paths(SCALED, PLAIN, FP8, SPARSE, SELECTED, full=(NZ, ANY_SCALE, *OTHERS))
RANDOM = {"seed": 1, "dtype": torch.float32, "device": DEVICE}


@EVERY_PATH
def test_a_zero_query_gives_the_log_of_the_key_count(kernels, path):
    lengths = [1, 2, 0, 129, 127]
    case = path.random(lengths)
    case.q.zero_()
    with kernels(seed=1, sms=4):
        out, lse = case.run()
    expected = torch.tensor(lengths, device=DEVICE).double().log()[:, None, None].expand_as(lse)
    torch.testing.assert_close(lse.double(), expected, atol=1e-5, rtol=0)
    case.check(out, lse)


@EVERY_PATH
def test_a_query_aimed_at_one_key_returns_its_value(kernels, path):
    # The ends of the sequence, of pages, of tiles of 64 and 128, of the splits, and of the last box.
    targets = indices([0, 1, 31, 32, 63, 64, 127, 128, 255, 256, 383, 384, 447, 448, 458, 459]).long()
    case = path.random([460])
    latent, rope = case.cache.read(case.slots(0, targets.repeat(case.q.shape[2] // 16)))
    case.q[0, 0] = torch.cat((latent, rope), -1)
    with kernels(seed=2, sms=4):
        out, _ = case.run()
    assert_rows_within(out[0, 0], case.values(latent), path.bounds[0])


@paths(SCALED, PLAIN, FP8, SPARSE, SELECTED, NZ, full=(ANY_SCALE, *OTHERS))
def test_unused_bytes_of_0xff_give_the_bits_that_zeros_do(kernels, path):
    """The two runs also have different schedules."""
    cases, results = [path.random([133, 5], fill=fill) for fill in (0xFF, 0)], []
    for seed, case in enumerate(cases):
        with kernels(seed, sms=2):
            results.append(case.run())
    cases[0].check(*results[0])
    assert all(map(same_bits, *results))


@pytest.mark.parametrize("base", [[1.0], [0.75, 1.3, -0.75, -1.3]], ids=["powers of two", "any"])
@paths(SCALED, full=(ANY_SCALE, SPARSE))
def test_scales_that_differ_fourfold_between_neighbours_are_each_honoured(kernels, path, base):
    case = (path if base == [1] else path.replace(format="656_amax")).random([140])
    positions = torch.arange(140, device=DEVICE)
    slots, steps = case.slots(0, positions), positions[:, None] + torch.arange(4, device=DEVICE)
    case.cache.scale[slots // 64, slots % 64] = indices(base, torch.float32) * 2.0**-10 * 4.0 ** (steps % 3)
    with kernels(sms=2):
        results = case.run()
    case.check(*results)


@pytest.mark.parametrize("size", [2.0**-12, 2.0**11])
@paths(full=[ANY_SCALE])
def test_fp16_survives_tiny_and_huge_scales(kernels, path, size):
    case, random = path.random([200]), Random(**RANDOM)
    case.write(0, random.normal(200, 512) * size, random.normal(200, 64) * size)
    case.options["softmax_scale"] /= size
    with kernels(sms=2):
        results = case.run()
    case.check(*results)


@pytest.mark.parametrize("direction, heads", [(1, None), (1, 29), also(-1, None)])
@paths(PLAIN, FP8, full=[ANY_SCALE])
def test_scores_that_keep_rising_or_falling(kernels, path, direction, heads):
    """From rows that never rescale to rows that always do. An e4m3 P must not saturate while its maximum lags."""
    case, rope = path.random([512], heads=heads, softmax_scale=4.0), torch.zeros(512, 64, device=DEVICE)
    rope[:, 0] = direction * torch.linspace(-5, 5, 512, device=DEVICE)
    case.write(0, Random(**RANDOM).normal(512, 512), rope)
    case.q /= 32
    case.q[..., 512] = torch.linspace(0, 1, case.q.shape[2], device=DEVICE)
    with kernels(sms=1 if path.kernel == "narrow" else 2):  # no split
        results = case.run()
    case.check(*results)


def under_a_heavy_key(kernels, path, place, gaps):
    """One key lies `gaps` log2 units above 4,095 equal ones, which hold most of the weight. Each head has its own."""
    case, rope = path.random([4096], softmax_scale=math.log(2)), torch.zeros(4096, 64, device=DEVICE)
    rope[place, :2] = 448 * 0.013  # the largest e4m3 value of the cache, so it is stored exactly
    case.write(0, Random(**RANDOM).normal(4096, 512, mean=1.0), rope)
    case.options["softmax_scale"] *= 11 / (rope[place, 0].item() * 256 * Q_SCALE)
    case.q.zero_()
    case.q[..., 512], case.q[..., 513] = 256 * Q_SCALE, (gaps(case.q.shape[2]) / 11 - 1) * 256 * Q_SCALE
    with kernels(sms=1 if path.kernel == "narrow" else 2):
        return case, case.run()


@pytest.mark.parametrize("place", [0, also(4095)], ids=["first", "last"])
@paths(FP8, full=(ANY_SCALE,))
def test_a_key_2048_times_heavier_does_not_erase_4095_others(kernels, path, place):
    case, results = under_a_heavy_key(kernels, path, place, lambda heads: torch.full([heads], 11.0, device=DEVICE))
    case.check(*results)


@paths(full=(FP8,))
def test_subnormal_probabilities_are_off_by_at_most_a_seventh(kernels, path):
    """The limit in docs/operators.md. An e4m3 P is 3 to 7 subnormal steps here, and every key is rounded alike."""
    case, results = under_a_heavy_key(kernels, path, 0, partial(torch.linspace, 10.1, 11.4, device=DEVICE))
    case.call().check(*results, bound=1 / 7)
