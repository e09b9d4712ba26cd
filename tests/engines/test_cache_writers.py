"""The engines' own writers give the caches with block scales the bytes that ours do."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

import cute_kernels as ck
from cute_kernels.formats import FORMATS

PAGE = 4
SLOTS = torch.tensor([7, 3, -1, 4, 0, 9, 11, 2])
TIES = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -6, -0.25, -0.75, -1.25, -1.75, -2.5, -3.5, -5])
NO_ROTATION = torch.cat((torch.ones(1, 32), torch.zeros(1, 32)), 1)
POSITIONS = torch.zeros(len(SLOTS), dtype=torch.int64)


@pytest.fixture(autouse=True)
def rounding_as_on_a_gpu(monkeypatch):
    """Triton's interpreter misrounds to e4m3, and has no e2m1. It gets PyTorch's rounding, and SGLang's."""
    from sglang.test.kernels.deepseek_v4.dsv41_kv_quant_reference import quantize_to_e2m1_codes

    convert = interpreter._convert_float

    def to_float(data, source, wanted, rounding):
        if (source, wanted) == (tl.float32, tl.float8e4nv):
            return torch.tensor(data).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
        if (source, wanted) == (tl.float8e4nv, tl.float32):
            return torch.tensor(data).view(torch.float8_e4m3fn).float().numpy()
        return convert(data, source, wanted, rounding)

    def to_e2m1_pairs(code, constraints, args, dtype, is_pure, pack):
        """The instruction puts its first source in the upper four bits."""
        assert "cvt.rn.satfinite.e2m1x2.f32" in code
        first, second = args if ", $1, $2;" in code else reversed(args)
        upper, lower = (quantize_to_e2m1_codes(torch.tensor(each.handle.data)) for each in (first, second))
        handle = TensorHandle((upper << 4 | lower).numpy().astype(np.uint8), tl.uint8)
        return tl.tensor(handle, tl.block_type(tl.uint8, list(upper.shape)))

    monkeypatch.setattr(interpreter, "_convert_float", to_float)
    monkeypatch.setattr(tl, "inline_asm_elementwise", to_e2m1_pairs)


def rows(width=512):
    """Blocks of many sizes, with a row of tiny ones, one that saturates, and one of ties."""
    torch.manual_seed(0)
    values = torch.randn(len(SLOTS), width // 16, 16) * torch.randn(len(SLOTS), width // 16, 1).mul(2).exp()
    values[0] *= 1e-5
    values[1] *= 1000
    blocks = torch.arange(width // 16)[:, None]
    values[3] = TIES * (8 + blocks % 8) * 2.0 ** (blocks // 8 - 5)
    return values.flatten(1).bfloat16()


def pools(format):
    """One for the engine to write, and one for us. Pages are padded as vLLM pads V4's."""
    size = PAGE * FORMATS[format].width
    storages = [torch.full((3, -(-size // 576) * 576), 0xFF, dtype=torch.uint8) for _ in range(2)]
    return [storage[:, :size].unflatten(1, (PAGE, -1)) for storage in storages]


@pytest.mark.parametrize("format", ["fp8_ds_v4", "mxfp8_ds_v41"])
def test_vllms_writer_of_the_window(format):
    from vllm.models.deepseek_v41.common.ops.cache_utils import quantize_and_insert_k_cache

    theirs, ours = pools(format)
    quantize_and_insert_k_cache(rows(), theirs.flatten(1), SLOTS, PAGE, bytes_per_token=theirs.shape[2])
    ck.append_mla(rows(), None, SLOTS, ck.MlaCache.wrap(ours, format))
    assert torch.equal(theirs, ours)


@pytest.mark.parametrize("format", ["fp8_ds_v4", "mxfp8_ds_v41", "nvfp4_ds_v41"])
def test_vllms_writer_of_compressed_rows(format):
    from vllm.models.deepseek_v41.common.ops.fused_compress_quant_cache import rope_quant_insert

    theirs, ours = pools(format)
    rope_quant_insert(rows(), POSITIONS, NO_ROTATION, theirs, SLOTS, compress_ratio=1)
    ck.append_mla(rows(), None, SLOTS, ck.MlaCache.wrap(ours, format))
    assert torch.equal(theirs, ours)


def test_vllms_writer_of_nvfp4_ds_mla():
    """It normalises first, so it gets signs, whose norm changes nothing, and each row as its gamma."""
    from vllm.models.deepseek_v32.common.kernels import fused_norm_rope

    theirs, ours = pools("nvfp4_ds_mla")
    latent, rope = rows(576).split((512, 64), 1)
    ones = torch.ones(1, 512)
    for token in range(len(SLOTS)):
        one = slice(token, token + 1)
        query, no_indexer = (ones, ones[0], 0.0), (None, None, None, 0.0, None, torch.zeros(1, 16, dtype=torch.int32))
        key = (ones, latent[token].float(), 0.0, rope[one].float(), NO_ROTATION)
        cache = {"slot_mapping": SLOTS[one], "mla_kv_cache": theirs, "mla_kv_cache_dtype": "nvfp4_ds_mla"}
        fused_norm_rope(POSITIONS[one], *query, *key, *no_indexer, **cache, has_indexer=False)
    ck.append_mla(latent, rope, SLOTS, ck.MlaCache.wrap(ours, "nvfp4_ds_mla"))
    assert torch.equal(theirs, ours)


@pytest.mark.parametrize("is_split", [False, True])
@pytest.mark.parametrize(("format", "sizes"), [("mxfp8_ds_v41", (512, 16)), ("nvfp4_ds_v41", (256, 32))])
def test_sglangs_definition_of_v41(format, sizes, is_split):
    """It keeps a ue8m0 scale above 1e-4, where vLLM keeps the amax there. So no such block here is tiny."""
    from sglang.test.kernels.deepseek_v4 import dsv41_kv_quant_reference as sglang

    values = rows()
    if format == "mxfp8_ds_v41":
        values[:, ::32] = 0.05
    quantise = sglang.quantize_k_cache_v41 if format == "mxfp8_ds_v41" else sglang.quantize_k_cache_v41_fp4
    pages = quantise(values.view(2, PAGE, 512))
    theirs = pages[:, : PAGE * sum(sizes)] if is_split else sglang.interleave_pages(pages, PAGE, *sizes)
    ours = ck.MlaCache.allocate(2, PAGE, f"{format}_split" if is_split else format)
    ck.append_mla(values, None, torch.arange(2 * PAGE), ours)
    assert torch.equal(theirs, ours.pool.flatten(1))


def test_sglangs_order_of_interleaved_scales():
    import sglang

    # Importing the file's package would need torchvision.
    path = Path(sglang.__file__).parent / "srt/layers/quantization/nvfp4_kv_cache.py"
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)

    heads, page, slots = 2, 16, torch.tensor([17, 3, 47, 22, 4])
    codes = torch.zeros(len(slots), heads, 64, dtype=torch.uint8)
    scales = torch.randint(1, 127, (2, len(slots), heads, 8), dtype=torch.uint8)
    theirs = torch.zeros(2, 3, heads, page, 8, dtype=torch.uint8)
    pools = torch.zeros(2, 3 * page, heads, 64, dtype=torch.uint8)
    module.store_nvfp4_kv_cache(codes, codes, *scales, slots, *pools, None, None, *theirs, page)

    pool = torch.zeros(3, 2 * heads, page, 72, dtype=torch.uint8)
    views = ck.nvfp4_views(pool, interleaved_v_scales=True)
    views.k_block_scale[slots // page, slots % page] = scales[0]
    views.v_block_scale[slots // page, slots % page // 4, slots % 4] = scales[1]
    ours = pool.view(3, 2, -1)[..., heads * page * 64 :].transpose(0, 1)
    assert torch.equal(theirs.flatten(2), ours)


@pytest.mark.parametrize("order", ["HND", "NHD"])
def test_vllms_views_of_an_nvfp4_page(order):
    from vllm.v1.attention.backends.flashinfer import _nvfp4_kv_views

    pool = torch.randint(256, (3, 4, 16, 72), dtype=torch.uint8)
    if order == "NHD":
        pool = pool.view(3, 16, 4, 72).transpose(1, 2)
    codes, scales, found = _nvfp4_kv_views(pool, 2, 128)
    assert found == order
    for theirs, ours in zip((*codes, *scales), ck.nvfp4_views(pool, interleaved_v_scales=False), strict=True):
        assert torch.equal(theirs.view(torch.uint8), ours.transpose(1, 2) if order == "HND" else ours)
