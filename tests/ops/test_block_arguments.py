"""Errors around block scales, rows with no rotary part and a second pool. Each names its cause, and writes nothing."""

import pytest
import torch

import cute_kernels as ck
from cute_kernels.bench.calls import Batch
from cute_kernels.bench.inputs import Inputs
from cute_kernels.bench.layers import GqaLayer, MlaLayer, TwoPoolLayer
from cute_kernels.kernels.calls import AttentionCall
from cute_kernels.ops import backend
from cute_kernels.runtime.executor import Rehearsal, intercepting
from cute_kernels.runtime.target import Target

BF16, E4M3, PAIRS = torch.bfloat16, torch.float8_e4m3fn, torch.float4_e2m1fn_x2
BATCH = Batch(2, keys=64)
allocate, wrap = ck.MlaCache.allocate, ck.MlaCache.wrap


def pool(*shape):
    return torch.zeros(shape, dtype=torch.uint8)


def views(pool, interleaved=False):
    return ck.nvfp4_views(pool, interleaved_v_scales=interleaved)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: wrap(pool(2, 4, 528), "nvfp4_ds_v41"), ValueError, r"must be \[pages, page, 288\]"),
        (lambda: wrap(pool(2, 4, 584).view(E4M3), "fp8_ds_v4"), TypeError, "must be torch.uint8"),
        (lambda: wrap(pool(2, 4, 592)[..., :584], "fp8_ds_v4"), ValueError, "page must be contiguous"),
        (lambda: wrap(pool(2, 3, 584), "fp8_ds_v4"), ValueError, "aligned to 16 bytes"),
        (lambda: wrap(pool(2, 0, 584), "fp8_ds_v4"), ValueError, "at least one row"),
        (lambda: wrap(pool(2, 4, 352), "nvfp4_ds_mla", 0.5), ValueError, "hold their own scales"),
        (lambda: wrap(pool(2, 4, 528), "mxfp8_ds_v41", scale_rule="amax"), ValueError, "a rule of its own"),
        (lambda: allocate(2, 4, "nvfp4_ds_mla", layout="PA_NZ"), ValueError, "PA_NZ"),
        (lambda: allocate(2, 4, "fp8_ds_mla", widths=(512, 0)), ValueError, r"must be \(512, 64\)"),
        (lambda: allocate(2, 4, "fp8", widths=(256, 0)), ValueError, "widths is"),
        (lambda: ck.MlaCache(pool(2, 4, 256), None), ValueError, r"must be \[pages, page, 512\]"),
        (lambda: ck.MlaCache(pool(2, 4, 512), None, rope_scale=2.0), ValueError, "no rotary part"),
        (lambda: views(pool(2, 3, 16, 72)), ValueError, "2 · kv_heads"),
        (lambda: views(pool(2, 2, 16, 54)), ValueError, "D is one of"),
        (lambda: views(pool(2, 2, 16, 80)[..., :72]), ValueError, "page must be dense"),
        (lambda: views(pool(2, 2, 6, 72), True), ValueError, "multiple of 4 tokens"),
        (lambda: views(pool(2, 16, 4, 72).transpose(1, 2), True), ValueError, "contiguous pages"),
    ],
)
def test_a_bad_pool(make, error, message):
    with pytest.raises(error, match=message):
        make()


def two_pools(device="cpu"):
    return TwoPoolLayer(heads=2, window=8, topk=16, page_size=4).sparse_mla(Inputs(device), BATCH)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q_rope": torch.zeros(2, 2, 64, dtype=BF16)}, ValueError, "q_rope was given.* must be None"),
        ({"cache": allocate(2, 4, "fp8")}, TypeError, "q_rope is None"),
        ({"extra_cache": allocate(2, 4, "fp8_ds_mla")}, ValueError, "extra_cache has a separate rotary part"),
        ({"extra_cache": ck.MlaCache(pool(2, 4, 512), None, torch.ones(512))}, ValueError, "by token or by channel"),
        ({"cache": ck.MlaCache(pool(2, 4, 512), None, torch.ones(2, 4, 4))}, ValueError, "by token or by channel"),
        ({"extra_cache": allocate(2, 4, "fp8", widths=(512, 0), layout="PA_NZ")}, ValueError, "PA_NZ"),
        ({"extra_cache": allocate(2, 4, "auto", widths=(512, 0), dtype=torch.half)}, TypeError, "extra_cache.latent"),
        ({"extra_cache": pool(2, 4, 584)}, TypeError, "extra_cache is a Tensor"),
        ({"extra_cache": None}, ValueError, "needs both extra_cache and extra_indices"),
        ({"extra_indices": None}, ValueError, "needs both extra_cache and extra_indices"),
        ({"extra_indices": torch.zeros(3, 16, dtype=torch.int32)}, ValueError, "extra_indices has shape"),
        ({"extra_counts": torch.zeros(2)}, TypeError, "extra_counts has dtype"),
        ({"q_nope": torch.zeros(2, 2, 512, dtype=E4M3)}, TypeError, "needs an 'fp8' cache"),
        (
            {"q_nope": torch.zeros(2, 2, 512, dtype=E4M3), "cache": allocate(2, 4, "fp8", widths=(512, 0))},
            TypeError,
            "with extra_cache it must be",
        ),
    ],
)
def test_a_bad_call_on_two_pools(changes, error, message):
    with pytest.raises(error, match=message):
        two_pools().with_arguments(**changes)()


@pytest.mark.parametrize(("empty", "other"), [("", "extra_"), ("extra_", "")])
@pytest.mark.parametrize("lacks", ["cache", "indices"])
def test_the_kernels_get_no_empty_pool(empty, other, lacks):
    call = two_pools("meta")
    nothing = {"cache": allocate(0, 4, "fp8_ds_v4", device="meta"), "indices": call.arguments["indices"][:, :0]}
    with intercepting(Rehearsal(Target("sm_100a", 148), lambda *_: None), "meta"), backend.collecting() as calls:
        call.with_arguments(**{empty + lacks: nothing[lacks]})()
    (only,) = calls
    assert isinstance(only, AttentionCall) and only.extra is None
    assert only.source.indices.shape == call.arguments[f"{other}indices"].shape


def test_the_limit_on_keys_counts_both_pools():
    call = two_pools("meta")
    widest = call.arguments["extra_indices"][:, :1].expand(-1, 2**30)
    refusal = ck.supports(ck.sparse_mla, **call.arguments | {"extra_indices": widest})
    assert f"room for {2**30 + 8} keys" in refusal


def test_the_prolog_refuses_rows_that_its_weights_do_not_make():
    call = MlaLayer(hidden=64, rank=64, heads=1).mla_prolog(Inputs("cpu"), BATCH)
    with pytest.raises(ValueError, match="write such rows with append_mla"):
        call.with_arguments(cache=allocate(2, 64, "fp8_ds_v4"))()


def test_append_mla_takes_a_rotary_part_only_if_the_cache_has_one():
    latent, rope, slots = torch.ones(2, 512), torch.ones(2, 64), torch.arange(2)
    whole, parted = allocate(1, 4, "fp8_ds_v4"), allocate(1, 4, "nvfp4_ds_mla")
    with pytest.raises(ValueError, match="rope was given"):
        ck.append_mla(latent, rope, slots, whole)
    with pytest.raises(TypeError, match="rope is None"):
        ck.append_mla(latent, None, slots, parted)
    assert not whole.pool.any() and not parted.pool.any()


NVFP4 = GqaLayer(4, 2, cache="nvfp4")
SHARED = [
    ({"v_block_scale": None}, ValueError, "needs both"),
    ({"k_block_scale": None, "v_block_scale": None, "kv_dtype": PAIRS}, TypeError, "need k_block_scale"),
    ({"kv_dtype": E4M3}, TypeError, "with block scales it must be"),
    ({"v_block_scale": torch.zeros(8, 16, 2, 8)}, TypeError, "v_block_scale has dtype"),
    ({"v_block_scale": pool(8, 16, 2, 4)}, ValueError, r"must be \[8, 16, 2, 8\]"),
    ({"v_block_scale": pool(8, 16, 2, 10)[..., :8]}, ValueError, r"must be \[4n, 4n, 4n, 1\]"),
    ({"v_block_scale": pool(8, 16, 2, 12)[..., 2:10]}, ValueError, "aligned to 4 bytes"),
    ({"v_block_scale": pool(8, 4, 4, 2, 8)}, ValueError, r"must be \[4n, 32, 1, 4n, 4\]"),
    ({"k_block_scale": pool(8, 4, 4, 2, 8)}, ValueError, "k_block_scale has shape"),
    ({"v_scale": torch.ones(8, 16, 2, 1)}, ValueError, "one value for each head"),
    ({"v_scale": torch.ones(1, 1, 1, 2)}, ValueError, "one value for each head"),
]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        *SHARED,
        ({"v_cache": pool(8, 16, 2, 48)}, ValueError, "channels must be one of"),
        ({"v_cache": pool(8, 16, 2, 128)}, ValueError, r"v has shape .* must be \[..., 2, 256\]"),
        ({"v_block_scale": pool(1, 16, 2, 8).expand(8, -1, -1, -1)}, ValueError, "it is written"),
        ({"v_scale_out": torch.zeros(8, 16, 2, 1)}, ValueError, "given with block scales"),
        ({"block_scale_rule": "mse"}, ValueError, "block_scale_rule is 'mse'"),
    ],
)
def test_a_bad_append_to_nvfp4_writes_nothing(changes, error, message):
    call = NVFP4.append_kv(Inputs("cpu"), BATCH)
    before = call.written()
    with pytest.raises(error, match=message):
        call.with_arguments(**changes)()
    assert all(map(torch.equal, call.written(), before))


SMALL_PAGES = views(pool(8, 4, 8, 72), True)._asdict()
DENSE = views(pool(2, 4, 16, 72), True)._asdict() | {"block_table": None}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        *SHARED,
        ({"k": pool(8, 16, 2, 128)}, ValueError, "half of q's 128"),
        ({"v": pool(8, 16, 2, 64).view(E4M3)}, TypeError, "v has dtype"),
        (SMALL_PAGES, ValueError, "pages of a multiple of 16"),
        (DENSE, ValueError, "need a block_table"),
    ],
)
def test_bad_attention_on_nvfp4(changes, error, message):
    with pytest.raises(error, match=message):
        NVFP4.attention(Inputs("cpu"), BATCH).with_arguments(**changes)()


def test_only_nvfp4_has_a_rule_for_its_blocks():
    with pytest.raises(ValueError, match="needs k_block_scale"):
        GqaLayer(4, 2).append_kv(Inputs("cpu"), BATCH).with_arguments(block_scale_rule="4over6")()


def test_glm_qkv_refuses_nvfp4_by_name():
    call = GqaLayer(2, 1, hidden=256).glm_qkv(Inputs("cpu"), BATCH)
    codes = {name: pool(8, 16, 1, 64).view(PAIRS) for name in ("k_cache", "v_cache")}
    with pytest.raises(TypeError, match="only attention and append_kv take NVFP4"):
        call.with_arguments(**codes)()
