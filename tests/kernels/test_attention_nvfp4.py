"""`attention` on an NVFP4 cache, as vLLM lays its pages out. Every unused byte is 0xFF."""

import math

import pytest
import torch

import cute_kernels as ck
from cute_kernels import reference
from cute_kernels.runtime.memory import extent
from tests.helpers.accuracy import BOUND, LSE_BOUND, Random, assert_rows_within
from tests.kernels.cases import BF16, DEVICE, FP16, also, indices, poisoned

E4M3 = torch.float8_e4m3fn
KV_HEADS = 2


def paged(lengths, dim, interleaved, page=16):
    """Random codes, and scales that differ from block to block and from key to key."""
    random, generator = Random(0, torch.float32, DEVICE), torch.Generator().manual_seed(0)
    columns = math.ceil(max(lengths) / page)
    pages = len(lengths) * columns + 1
    views = ck.nvfp4_views(poisoned(pages, 2 * KV_HEADS, page, 9 * dim // 16), interleaved_v_scales=interleaved)
    table = 1 + random.permutation(pages - 1, torch.int32).view(-1, columns)
    for entries, length in zip(table.long(), lengths, strict=True):
        positions = torch.arange(length, device=DEVICE)
        at, row = entries[positions // page], positions % page
        for codes in (views.k, views.v):
            drawn = torch.randint(256, (length, KV_HEADS, dim // 2), dtype=torch.uint8, generator=generator)
            codes[at, row] = drawn.to(DEVICE)
        for scales in (views.k_block_scale, views.v_block_scale):
            drawn = random.normal(length, KV_HEADS, dim // 16, std=0.7).exp().to(E4M3).view(torch.uint8)
            scales[(at, row) if scales.ndim == 4 else (at, row // 4, row % 4)] = drawn
    by_head = torch.tensor([0.3, 0.2], device=DEVICE).view(1, 1, KV_HEADS, 1)
    paging = {"block_table": table, "seq_lens": indices(lengths)}
    return views._asdict() | paging | {"k_scale": by_head, "v_scale": by_head.flip(2) * 50}


def passes(kernels, q, kernel=None, q_scale=None, sms=4, **arguments):
    with kernels(sms=sms):
        out, lse = ck.attention(q, **arguments, kernel=kernel, q_scale=q_scale, return_lse=True)
    real = q.double() * (1 if q_scale is None else q_scale)
    expected, expected_lse = reference.attention(real, **arguments, precision=torch.float64)
    assert_rows_within(out, expected, BOUND[out.dtype])
    torch.testing.assert_close(lse, expected_lse.float(), atol=LSE_BOUND, rtol=LSE_BOUND)


def queries(*shape, dtype=BF16):
    return Random(1, torch.float32, DEVICE).normal(*shape).to(dtype)


@pytest.mark.also_on("sm_90a")
@pytest.mark.parametrize(
    "dim, interleaved, tokens, dtype",
    [
        (128, True, 1, BF16),
        also(64, False, 3, FP16),
        also(64, True, 1, BF16),
        also(128, False, 4, FP16),
        also(256, True, 1, FP16),
        also(256, False, 3, BF16),
        also(512, False, 1, BF16),
        also(512, True, 3, BF16),
    ],
)
def test_decode(kernels, dim, interleaved, tokens, dtype):
    q = queries(3, tokens, 8 * KV_HEADS, dim, dtype=dtype)
    passes(kernels, q, "decode", **paged([701, 0, 18], dim, interleaved), causal=True)


@pytest.mark.full
@pytest.mark.also_on("sm_120a")
def test_the_narrowest_heads_have_barriers_for_all_their_stages(kernels):
    passes(kernels, queries(2, 1, 2 * KV_HEADS, 64), "decode", **paged([70, 3], 64, interleaved=True), causal=True)


@pytest.mark.parametrize(
    "dim, interleaved, dtype",
    [
        (128, True, BF16),
        also(64, True, FP16),
        also(64, False, BF16),
        also(128, False, FP16),
        also(256, True, BF16),
        also(512, False, FP16),
        also(512, True, BF16),
    ],
)
def test_ragged_prompts_after_cached_keys(kernels, dim, interleaved, dtype):
    q = queries(75, 2 * KV_HEADS, dim, dtype=dtype)
    ragged = {"cu_seqlens_q": indices([0, 70, 75]), "causal": True}
    passes(kernels, q, "prefill", **paged([301, 5], dim, interleaved), **ragged)


@pytest.mark.parametrize("kernel", ["decode", also("prefill")])
def test_e4m3_queries_with_a_window_and_sinks(kernels, kernel):
    q = queries(2, 2, 4 * KV_HEADS, 2 * 128, dtype=E4M3)[..., 128:]
    options = {"causal": True, "window": 100, "sinks": queries(4 * KV_HEADS, dtype=torch.float32)}
    q_scale = torch.tensor(0.7, device=DEVICE)
    passes(kernels, q, kernel, q_scale, **paged([250, 30], 128, interleaved=True), **options)


@pytest.mark.full
@pytest.mark.parametrize("kernel", ["decode", "prefill"])
def test_ragged_keys_that_start_on_any_row(kernels, kernel):
    cache = paged([160], 128, interleaved=False, page=160)
    names = ("k", "v", "k_block_scale", "v_block_scale")
    ragged = {"cu_seqlens_q": indices([0, 2, 5]), "cu_seqlens_k": indices([0, 7, 160])}
    q = queries(5, 4 * KV_HEADS, 128)
    passes(kernels, q, kernel, **{name: cache[name][1] for name in names}, **ragged, k_scale=0.2, causal=True)


@pytest.mark.full
def test_a_prompt_on_scales_that_are_aligned_only_to_words(kernels):
    """`batch_invariant` chooses the prefill kernel wherever that is able."""
    cache = paged([70, 3], 128, interleaved=True)
    for name in ("k_block_scale", "v_block_scale"):
        scales = cache[name]
        cache[name] = poisoned(4 + extent(scales))[4:].as_strided(scales.shape, scales.stride()).copy_(scales)
    q = queries(2, 3, 2 * KV_HEADS, 128)
    with kernels(sms=4):
        out = ck.attention(q, **cache, causal=True, batch_invariant=True)
    expected, _ = reference.attention(q.double(), **cache, causal=True, precision=torch.float64)
    assert_rows_within(out, expected, BOUND[BF16])
