"""MLA attention on rows with block scales, on other widths, and on two pools. Every unused byte is 0xFF."""

import contextlib
import math
from dataclasses import dataclass

import pytest
import torch

import cute_kernels as ck
from cute_kernels import reference
from cute_kernels.formats import FORMATS
from tests.helpers.accuracy import BOUND, LSE_BOUND, Random, assert_rows_within, same_bits
from tests.kernels.cases import BF16, DEVICE, FP16, also, indices, poisoned

V4, MXFP8, NVFP4, NVFP4_MLA = "fp8_ds_v4", "mxfp8_ds_v41", "nvfp4_ds_v41", "nvfp4_ds_mla"


@dataclass
class Pool:
    cache: ck.MlaCache
    slots: torch.Tensor  # that hold keys

    @classmethod
    def random(cls, format, keys=150, page=64, dtype=BF16, widths=(512, 0), pad=None, seed=0, slots=None):
        """Neighbouring blocks and keys differ in size, so that a wrong scale shows."""
        random = Random(seed, dtype, DEVICE)
        is_plain = not FORMATS[format].has_scales
        width = sum(widths) if is_plain else FORMATS[format].width
        pages = math.ceil(keys / page) + 2
        pad = (-page * width % 576 if format == V4 else 0) if pad is None else pad
        pool = poisoned(pages, page * width + pad, dtype=dtype if format == "auto" else torch.uint8)
        scale = 0.02 * (seed + 1) if format == "fp8" else None
        cache = ck.MlaCache.wrap(pool[:, : page * width].unflatten(1, (page, width)), format, scale)
        slots = 1 + random.permutation(pages * page - 1, torch.int64)[:keys] if slots is None else slots
        latent, rope = cache.widths
        sizes = random.normal(keys, latent // 16, 1, std=0.7).exp()
        rows = (random.normal(keys, latent // 16, 16) * sizes).flatten(1)
        cache.write(slots, rows, random.normal(keys, rope) if rope else None)
        return cls(cache, slots)

    def chosen(self, tokens, topk):
        picks = torch.randint(len(self.slots), (tokens, topk), generator=torch.Generator().manual_seed(topk))
        return self.slots[picks.to(DEVICE)].int()


def queries(cache, *leading, dtype=BF16):
    random, (latent, rope) = Random(7, dtype, DEVICE), cache.widths
    return random.normal(*leading, latent), random.normal(*leading, rope) if rope else None


def passes(kernels, name, *arguments, sms=4, kernel_options=None, **options):
    options["softmax_scale"] = 0.05
    with kernels(sms=sms):
        out, lse = getattr(ck, name)(*arguments, **options, **kernel_options or {}, return_lse=True)
    expected, expected_lse = getattr(reference, name)(*arguments, **options, precision=torch.float64)
    assert_rows_within(out, expected, BOUND[out.dtype])
    torch.testing.assert_close(lse, expected_lse.float(), atol=LSE_BOUND, rtol=LSE_BOUND)
    return out, lse


@pytest.mark.also_on("sm_90a")
@pytest.mark.parametrize(
    "first, second, heads, dtype",
    [
        (V4, V4, 5, BF16),
        (MXFP8, NVFP4, 64, BF16),
        also("auto", "fp8", 24, FP16),
        also(V4, V4, 64, BF16),
        also(f"{MXFP8}_split", f"{NVFP4}_split", 16, BF16),
        also(V4, NVFP4, 32, BF16),
        also(MXFP8, MXFP8, 128, BF16),
        also("auto", "auto", 64, BF16),
        also("fp8", "fp8", 64, BF16),
        also("fp8", NVFP4, 16, FP16),
        also(NVFP4, "auto", 40, BF16),
    ],
)
def test_one_softmax_runs_over_two_pools_with_any_counts(kernels, first, second, heads, dtype):
    window, extra = Pool.random(first, dtype=dtype), Pool.random(second, page=2, dtype=dtype, seed=1)
    counts, extra_counts = indices([0, 0, 3, 128, 999]), indices([-1, 70, 0, 1, 140])
    slots, extra_slots = window.chosen(5, 130), extra.chosen(5, 140)
    for each, count in ((slots, counts), (extra_slots, extra_counts)):
        each[torch.arange(each.shape[1], device=DEVICE) >= count[:, None]] = 0  # in the pool, and unwritten
        each[4, 5::7], each[4, 6] = -1, 2**31 - 1
    sinks = Random(2, torch.float32, DEVICE).normal(heads, std=3)
    pools = {"extra_cache": extra.cache, "extra_indices": extra_slots, "extra_counts": extra_counts}
    q = queries(window.cache, 5, heads, dtype=dtype)
    out, lse = passes(kernels, "sparse_mla", *q, window.cache, slots, counts=counts, sinks=sinks, **pools)
    assert (out[0] == 0).all()
    torch.testing.assert_close(lse[0], sinks)


@pytest.mark.needs_tcgen05("only that decode kernel merges in a cluster")
@pytest.mark.parametrize(
    "heads, topk, sms, cluster",
    [(5, 500, 148, 6), (40, 500, 10, 2), also(40, 200, 148, 4), also(64, 2000, 48, 6), also(20, 1900, 48, 6)],
)
def test_a_call_of_one_wave_merges_its_splits_in_the_same_launch(kernels, heads, topk, sms, cluster):
    """Some CTAs of each cluster are left without keys, and in the first all are."""
    window, extra = Pool.random(MXFP8), Pool.random(NVFP4, seed=1)
    options = {
        "counts": indices([0, 130, 0, 7, 130]),
        "extra_cache": extra.cache,
        "extra_indices": extra.chosen(5, topk),
        "extra_counts": indices([0, topk, 129, 0, 1]),
        "sinks": Random(2, torch.float32, DEVICE).normal(heads, std=3),
    }
    reports = []

    @contextlib.contextmanager
    def reporting(sms):
        with kernels(sms=sms) as report:
            yield
        reports.append(report)

    q = queries(window.cache, 5, heads)
    passes(reporting, "sparse_mla", *q, window.cache, window.chosen(5, 130), sms=sms, **options)
    if reports[0]:
        assert [launch.geometry.cluster[0] for launch in reports[0].launches] == [cluster]


@pytest.mark.also_on("sm_120a")
def test_a_tokens_keys_may_be_split_anywhere_in_either_pool(kernels):
    window, extra = Pool.random(V4), Pool.random(V4, seed=1)
    pools = {"extra_cache": extra.cache, "extra_indices": extra.chosen(1, 300)}
    passes(kernels, "sparse_mla", *queries(window.cache, 1, 16), window.cache, window.chosen(1, 200), sms=148, **pools)


@pytest.mark.full
def test_pools_that_tma_cannot_gather_from_and_int64_slots(kernels):
    window, extra = Pool.random(V4, pad=0), Pool.random(NVFP4, seed=1)
    pools = {"extra_cache": extra.cache, "extra_indices": extra.chosen(2, 140).long()}
    passes(kernels, "sparse_mla", *queries(window.cache, 2, 16), window.cache, window.chosen(2, 60).long(), **pools)


@pytest.mark.full
def test_a_batch_invariant_row_keeps_its_bits_in_two_pools(kernels):
    window, extra = Pool.random(MXFP8), Pool.random(NVFP4, seed=1)
    (q, _), slots, extra_slots = queries(window.cache, 3, 16), window.chosen(3, 100), extra.chosen(3, 300)

    def run(tokens):
        arguments = (q[tokens], None, window.cache, slots[tokens])
        pools = {"extra_cache": extra.cache, "extra_indices": extra_slots[tokens]}
        return passes(kernels, "sparse_mla", *arguments, kernel_options={"batch_invariant": True}, **pools)[0]

    assert same_bits(run(slice(3))[1:2], run(slice(1, 2)))


@pytest.mark.also_on("sm_90a")
@pytest.mark.parametrize(
    "format, widths, heads, dtype",
    [
        (NVFP4_MLA, None, 16, FP16),
        also(NVFP4_MLA, None, 128, BF16),
        also(V4, None, 16, BF16),
        also(MXFP8, None, 32, BF16),
        also("auto", (512, 0), 64, BF16),
        also("fp8", (512, 0), 64, BF16),
        also("auto", (256, 64), 32, FP16),
    ],
)
def test_sparse_attention_on_one_pool(kernels, format, widths, heads, dtype):
    pool = Pool.random(format, dtype=dtype, widths=widths)
    slots = pool.chosen(2, 150)
    slots[1, ::3] = -1
    passes(kernels, "sparse_mla", *queries(pool.cache, 2, heads, dtype=dtype), pool.cache, slots)


@pytest.mark.parametrize(
    "format, widths, tokens, dtype",
    [
        (NVFP4_MLA, None, 3, BF16),
        ("fp8", (256, 64), 1, BF16),
        ("auto", (512, 0), 1, BF16),
        also(NVFP4_MLA, None, 1, FP16),
        also(NVFP4_MLA, None, 9, BF16),
        also(V4, None, 2, BF16),
        also(MXFP8, None, 1, BF16),
        also("fp8", (256, 64), 4, BF16),
        also("fp8", (512, 0), 4, torch.float8_e4m3fn),
    ],
)
def test_dense_attention_ends_within_a_page(kernels, format, widths, tokens, dtype):
    table, lengths = indices([[4, 1, 3], [2, -1, -1], [0, 0, 0]]), indices([150, 21, 0])
    places = [(request, torch.arange(int(length), device=DEVICE)) for request, length in enumerate(lengths)]
    slots = torch.cat([table[request, each // 64] * 64 + each % 64 for request, each in places])
    wide = BF16 if dtype.itemsize == 1 else dtype
    cache = Pool.random(format, len(slots), dtype=wide, widths=widths, slots=slots).cache
    q = [None if each is None else each.to(dtype) for each in queries(cache, 3, tokens, 16, dtype=wide)]
    passes(kernels, "mla_decode", *q, cache, table, lengths)


@pytest.mark.parametrize("first, second", [(MXFP8, NVFP4), (NVFP4, V4)])
def test_fp16_queries_are_refused_on_ue8m0_scales_in_either_pool(kernels, first, second):
    window, extra = Pool.random(first, keys=4), Pool.random(second, keys=4)
    pools = {"extra_cache": extra.cache, "extra_indices": extra.chosen(1, 4)}
    q = queries(window.cache, 1, 8, dtype=FP16)
    with kernels(), pytest.raises(TypeError, match="ue8m0 scales; the kernels need"):
        ck.sparse_mla(*q, window.cache, window.chosen(1, 4), softmax_scale=1.0, **pools)
