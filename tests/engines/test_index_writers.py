"""The engines' own Triton kernels write the indexer's keys with the bytes that `IndexCache` does.

Their own callers of DeepGEMM then get the right scores of such keys from our drop-in.
"""

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

import cute_kernels as ck
from cute_kernels.compat import deep_gemm

PAGE = 64
SLOTS = torch.tensor([70, 3, 127, 64, 0, 65])


def keys_of_many_sizes():
    torch.manual_seed(0)
    return (torch.randn(len(SLOTS), 4, 32) * torch.randn(len(SLOTS), 4, 1).mul(2).exp()).flatten(1).bfloat16()


def caches(format):
    """One for the engine to write, and one for us."""
    return [ck.IndexCache.allocate(2, PAGE, format) for _ in range(2)]


@triton.jit
def _write_as_vllm(keys, slots, codes, scales, page_bytes, page, write: tl.constexpr, in_bytes: tl.constexpr):
    channels = tl.arange(0, 128)
    key = tl.load(keys + tl.program_id(0) * 128 + channels)
    slot = tl.load(slots + tl.program_id(0))
    write(
        key, channels < 128, slot, codes, scales, page, page_bytes, channels, 128, False, 16, 16, in_bytes, 448.0, False
    )


def exact_in_e4m3(keys, format):
    """Triton's interpreter does not round to e4m3 as a GPU does, so it gets keys that need no rounding."""
    cache = ck.IndexCache.allocate(2, PAGE, format)
    cache.write(SLOTS, torch.where(keys.abs() < keys.abs().amax(1, keepdim=True) / 1000, 0, keys))
    return cache.read(SLOTS)


@pytest.mark.parametrize("format", ["fp8", "fp8_ue8m0"])
def test_vllms_fp8_writer(format):
    from vllm.models.deepseek_v32.common.kernels import _fp8_quant_and_cache_write as write

    keys, (theirs, ours) = exact_in_e4m3(keys_of_many_sizes(), format), caches(format)
    pool, in_bytes = theirs.pool, format == "fp8_ue8m0"
    views = pool.view(torch.float8_e4m3fn), pool.view(torch.int32 if in_bytes else torch.float32)
    _write_as_vllm[(len(SLOTS),)](keys, SLOTS, *views, pool.stride(0), PAGE, write, in_bytes)
    ours.write(SLOTS, keys)
    assert ours.pool.any() and torch.equal(theirs.pool, ours.pool)


def test_sglangs_fp8_writer():
    from sglang.kernels.ops.kvcache.dsa_index_k_cache import _set_k_and_s_triton
    from sglang.kernels.ops.quantization.act_quant_triton import act_quant

    keys, (theirs, ours) = exact_in_e4m3(keys_of_many_sizes(), "fp8"), caches("fp8")
    _set_k_and_s_triton(theirs.pool.flatten(1), SLOTS, *act_quant(keys, 128, "ue8m0"), PAGE)
    ours.write(SLOTS, keys)
    assert ours.pool.any() and torch.equal(theirs.pool, ours.pool)


def test_sglangs_mxfp4_writer(monkeypatch):
    """It gives no sign to a value that rounds to zero, so values are compared, and not codes."""
    from sglang.kernels.ops.kvcache.dsv4_fp4_index_k_cache import store_fp4_index_k_cache

    # The interpreter gives a scalar condition its operands' type, and then refuses that as a mask.
    store = InterpreterBuilder.create_masked_store
    monkeypatch.setattr(
        InterpreterBuilder,
        "create_masked_store",
        lambda self, at, value, mask, *rest: store(self, at, value, TensorHandle(mask.data != 0, tl.int1), *rest),
    )
    keys, (theirs, ours) = keys_of_many_sizes(), caches("mxfp4")
    keys[0, :8] = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6]) * 2**12
    store_fp4_index_k_cache(keys.float(), theirs.pool.flatten(1), SLOTS, page_size=PAGE, rne=True)
    ours.write(SLOTS, keys)
    assert torch.equal(theirs.scales, ours.scales) and torch.equal(theirs.read(SLOTS), ours.read(SLOTS))
    assert ours.read(SLOTS).any()


def draft_tokens(format):
    """Two requests of two tokens, and their logits by SGLang's reference, which are -inf past a token's length."""
    from sglang.test.kernels.paged_mqa import ref_fp8_paged_mqa_logits

    torch.manual_seed(0)
    keys, plain = ck.IndexCache.allocate(4, PAGE, format), ck.IndexCache.allocate(4, PAGE, "fp8")
    rows = torch.randn(4 * PAGE, 128) * torch.randn(4 * PAGE, 1).exp()
    for cache in (keys, plain):
        cache.write(torch.arange(4 * PAGE), rows)
    q, weights = torch.randn(2, 2, 32, 128).to(torch.float8_e4m3fn), torch.randn(4, 32).bfloat16().float()
    lengths, table = torch.tensor([[99, 100], [6, 7]]).int(), torch.tensor([[2, 0], [3, 1]]).int()
    stored = plain.codes.view(q.dtype), plain.scales.view(torch.float32)[..., 0]
    expected = ref_fp8_paged_mqa_logits(q, *stored, weights, lengths[:, -1], table, 128, PAGE)
    return q, keys.pool[:, :, None], weights, lengths, table.repeat_interleave(2, 0), expected


def assert_logits_close(logits, expected, bound):
    is_seen = expected.isfinite()
    assert ((logits - expected)[is_seen].abs() <= bound * expected[is_seen].abs().max()).all()


def test_sglangs_call_of_deepgemm():
    from sglang.kernels.ops.attention.dsa.paged_mqa_logits import deepgemm_paged_mqa_logits_native as call

    q, pool, weights, lengths, table, expected = draft_tokens("fp8")
    schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths, PAGE, 148)
    arguments = q.flatten(0, 1), pool, weights, lengths, table, schedule, 128
    assert_logits_close(call(deep_gemm.fp8_paged_mqa_logits, *arguments, q_offset=4, B=2, next_n=2), expected, 1e-5)


def test_vllms_call_of_deepgemm_on_a_b200(monkeypatch):
    from vllm.utils import deep_gemm as wrapper

    monkeypatch.setattr(wrapper, "mqa_logits_use_mx_scales", lambda: True)
    for name in ("fp8_fp4_paged_mqa_logits", "get_paged_mqa_logits_metadata"):
        monkeypatch.setattr(wrapper, f"_{name}_impl", getattr(deep_gemm, name))
    q, pool, weights, lengths, table, expected = draft_tokens("fp8_ue8m0")
    q, lengths, requests = q.view(4, 1, 32, 128), lengths.view(4, 1), torch.tensor([0, 0, 1, 1]).int()
    scales, weights = wrapper.mqa_logits_mx_inputs(q, None, weights, torch.bfloat16)
    schedule = wrapper.get_paged_mqa_logits_metadata(lengths, PAGE, 148, indices=requests)
    logits = wrapper.fp8_fp4_paged_mqa_logits(
        (q, scales), pool, weights, lengths, table, schedule, 128, logits_dtype=torch.bfloat16, indices=requests
    )
    assert_logits_close(logits, expected, 2**-8)
