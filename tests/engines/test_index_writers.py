"""The engines' own Triton kernels write the indexer's keys with the bytes that `IndexCache` does."""

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

import cute_kernels as ck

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
