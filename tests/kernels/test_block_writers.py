"""The writers of the caches with block scales, and of other widths, give the reference's bytes and touch no other."""

import pytest
import torch

import cute_kernels as ck
from cute_kernels import reference
from cute_kernels.formats import FORMATS
from tests.helpers.accuracy import Random
from tests.kernels.cases import BF16, DEVICE, FP16, Prolog, also, indices, poisoned

F32, E4M3 = torch.float32, torch.float8_e4m3fn
BLOCK_FORMATS = [name for name, format in FORMATS.items() if format.blocks]
SLOTS = [17, -1, 0, 5, 2**32 + 1, 11, 18, 6, 3]  # of 3 pages of 6
TIES = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -6, -0.25, -0.75, -1.25, -1.75, -2.5, -3.5, -5])


def rows(count, *shape, dtype=BF16):
    """Slices of wider rows, with blocks of many sizes. The first have zeros, huge values, tiny ones, and ties."""
    random = Random(0, F32, DEVICE)
    values = random.normal(count, *shape).view(count, -1, 16)
    values *= random.normal(*values.shape[:2], 1, std=2.0).exp()
    values[0] = 0
    values[2] = (values[2] * 3000).clamp(-6e4, 6e4)
    values[3] *= 1e-4
    # Under a scale that is no power of two, a division and an inverse break these differently.
    blocks = torch.arange(values.shape[1], device=DEVICE)[:, None]
    values[5] = TIES.to(DEVICE) * (8 + blocks % 8) * 2.0 ** (blocks // 8 % 4 - 5)
    wider = poisoned(count, *shape[:-1], shape[-1] + 16, dtype=dtype)
    return wider[..., 8:-8].copy_(values.view(count, *shape))


def padded_pool(format, pages=3, page=6):
    """Returns the storage and its cache. Pages are padded apart, as vLLM's are."""
    width = FORMATS[format].width
    storage = poisoned(pages, -(-page * width // 576) * 576 + 576)
    return storage, ck.MlaCache.wrap(storage[:, : page * width].unflatten(1, (page, width)), format)


def parts(both, cache):
    latent, rope = both.split(cache.widths, -1)
    return latent, rope if cache.widths[1] else None


@pytest.mark.also_on("sm_90a")
@pytest.mark.parametrize("dtype", [BF16, also(FP16)])
@pytest.mark.parametrize("format", BLOCK_FORMATS)
def test_append_mla_on_block_scales(kernels, format, dtype):
    (storage, cache), (expected, model) = padded_pool(format), padded_pool(format)
    new, slots = parts(rows(len(SLOTS), sum(cache.widths), dtype=dtype), cache), indices(SLOTS, torch.int64)
    with kernels():
        ck.append_mla(*new, slots, cache)
    model.write(slots, *new)
    assert torch.equal(storage, expected)


@pytest.mark.parametrize("format", BLOCK_FORMATS)
def test_a_nan_spoils_its_block_and_no_other(kernels, format):
    _, cache = padded_pool(format)
    both, slots = rows(6, sum(cache.widths)), indices(range(6), torch.int64)
    both[4, 130] = torch.nan
    with kernels():
        ck.append_mla(*parts(both, cache), slots, cache)
    spoiled = torch.cat(cache.read(slots), 1).isnan().nonzero().tolist()
    assert spoiled == [[4, 128 + channel] for channel in range(FORMATS[format].blocks.channels)]


@pytest.mark.parametrize(
    ("format", "widths", "options"),
    [
        ("auto", (512, 0), {}),
        ("fp8", (512, 0), {"scale": 0.03}),
        ("auto", (256, 64), {}),
        ("fp8", (256, 64), {"scale": 0.03}),
        ("int8", (256, 64), {"scale": 0.03, "layout": "PA_NZ"}),
    ],
)
def test_append_mla_on_other_widths(kernels, format, widths, options):
    cache, model = (ck.MlaCache.allocate(3, 6, format, device=DEVICE, widths=widths, **options) for _ in range(2))
    new, slots = parts(rows(len(SLOTS), sum(widths)), cache), indices(SLOTS, torch.int64)
    with kernels():
        ck.append_mla(*new, slots, cache)
    model.write(slots, *new)
    everything = indices(range(18))
    assert all(map(torch.equal, cache.read(everything), model.read(everything)))


def test_rows_with_no_rotary_part_get_their_own_fp32_scales(kernels):
    storage, expected = poisoned(3, 6, 528), poisoned(3, 6, 528)
    cache, model = (ck.MlaCache(pool[..., :512], None, pool[..., 512:].view(F32)) for pool in (storage, expected))
    latent, slots = rows(len(SLOTS), 512), indices(SLOTS, torch.int64)
    with kernels():
        ck.append_mla(latent, None, slots, cache)
    model.write(slots, latent)
    assert torch.equal(storage, expected)


@pytest.mark.parametrize("format", ["fp8_ds_v4", "nvfp4_ds_mla"])
def test_append_mla_past_4_gib(kernels, format):
    width = FORMATS[format].width
    memory = torch.empty(2**32 + 2**21, dtype=torch.uint8, device=DEVICE)  # untouched pages cost nothing
    cache = ck.MlaCache.wrap(memory.as_strided((3, 4, width), (2**31 + 2**16, width, 1)), format)
    model = ck.MlaCache.allocate(3, 4, format, device=DEVICE)
    new, slots = parts(rows(6, sum(cache.widths)), cache), indices([11, 0, 8, 5, 9, 3], torch.int64)
    with kernels():
        ck.append_mla(*new, slots, cache)
    model.write(slots, *new)
    assert all(map(torch.equal, cache.read(slots), model.read(slots)))


@pytest.mark.parametrize(("order", "tokens"), [("halves", 9), ("pairs", 9), also("halves", 150)])
def test_the_prolog_writes_its_16_bit_rows_as_nvfp4(kernels, order, tokens):
    case = Prolog.random((tokens,), hidden=64, rank=64, heads=1, format="auto")
    case = case.replace(options={"rope_order": order})
    (storage, cache), (expected, model) = (padded_pool("nvfp4_ds_mla", case.cache.pages, 16) for _ in range(2))
    slots = case.slots.clone()
    slots[1] = -1
    with kernels(sms=1):
        plain = case.run()
        found = case.replace(cache=cache, slots=slots).run()
    model.write(slots, *case.cache.read(case.slots))
    assert torch.equal(storage, expected)
    assert all(map(torch.equal, found, plain))


def append_to(append, views, k, v, slots, **options):
    block_scales = {"k_block_scale": views.k_block_scale, "v_block_scale": views.v_block_scale}
    append(k, v, views.k, views.v, slots, **block_scales, **options)


@pytest.mark.also_on("sm_90a")
@pytest.mark.parametrize(
    ("dtype", "dim", "page_order", "k_scale", "v_scale", "rule"),
    [
        (BF16, 128, "interleaved", None, 0.37, "amax"),
        (BF16, 128, "interleaved", "tensor", "head", "4over6"),
        (FP16, 64, "HND", "head", -0.01, "amax"),
        also(BF16, 256, "NHD", 0.0, "tensor", "amax"),
        also(FP16, 512, "interleaved", 3.0, None, "4over6"),
    ],
)
def test_append_kv_on_vllms_pages(kernels, dtype, dim, page_order, k_scale, v_scale, rule):
    by_head = Random(1, F32, DEVICE).normal(1, 1, 3, 1).exp() * 0.1
    tensors = {"head": by_head, "tensor": by_head[0, 0, 1, 0]}
    options = {"k_scale": tensors.get(k_scale, k_scale), "v_scale": tensors.get(v_scale, v_scale)}
    k, v = rows(len(SLOTS), 2, 3, dim, dtype=dtype).unflatten(0, (3, 3)).unbind(2)
    slots = indices([23, -1, 0, 5, 2**32 + 1, 11, 24, 6, 3], torch.int64).view(3, 3)

    def written(append):
        storage = poisoned(3, 6 * 8 * dim * 9 // 16 + 64)
        pages = storage[:, :-64]
        pool = pages.view(3, 8, 6, -1).transpose(1, 2) if page_order == "NHD" else pages.view(3, 6, 8, -1)
        views = ck.nvfp4_views(pool, interleaved_v_scales=page_order == "interleaved")
        append_to(append, views, k, v, slots, **options, block_scale_rule=rule)
        return storage

    with kernels():
        storage = written(ck.append_kv)
    assert torch.equal(storage, written(reference.append_kv))


def test_append_kv_on_typed_tensors_of_two_widths(kernels):
    new, slots = [rows(len(SLOTS), 2, dim) for dim in (256, 64)], indices(SLOTS, torch.int64).clamp(-1, 99).int()

    def written(append):
        k, v = (poisoned(3, 6, 2, dim // 2).view(torch.float4_e2m1fn_x2) for dim in (256, 64))
        k_scales, v_scales = (poisoned(3, 6, 2, dim // 16, dtype=E4M3) for dim in (256, 64))
        append(*new, k, v, slots, k_block_scale=k_scales, v_block_scale=v_scales)
        return [tensor.view(torch.uint8) for tensor in (k, v, k_scales, v_scales)]

    with kernels():
        found = written(ck.append_kv)
    assert all(map(torch.equal, found, written(reference.append_kv)))


def test_a_quotient_one_bit_from_a_tie_gets_the_nearer_code(kernels):
    """Each head's global scale is a few bits from 1, and its blocks' own scales are 1."""
    scale = (1 + torch.arange(-4, 5, device=DEVICE) * 2.0**-24).view(1, 1, 9, 1)
    k, slots = TIES.to(DEVICE, BF16).repeat(1, 9, 4), indices([0], torch.int64)
    pool, expected = poisoned(1, 18, 4, 36), poisoned(1, 18, 4, 36)
    with kernels():
        append_to(ck.append_kv, ck.nvfp4_views(pool, interleaved_v_scales=False), k, k, slots, k_scale=scale)
    append_to(reference.append_kv, ck.nvfp4_views(expected, interleaved_v_scales=False), k, k, slots, k_scale=scale)
    assert torch.equal(pool, expected)


def test_append_kv_past_4_gib_and_with_no_tokens(kernels):
    memory = torch.empty(2**32 + 2**21, dtype=torch.uint8, device=DEVICE)
    pool, expected = memory.as_strided((3, 2, 4, 72), (2**31 + 2**16, 288, 72, 1)).fill_(0xFF), poisoned(3, 2, 4, 72)
    k, slots = rows(6, 1, 128), indices([11, 0, 8, 5, 9, 3], torch.int64)
    with kernels():
        for count in (0, 6):
            views = ck.nvfp4_views(pool, interleaved_v_scales=True)
            append_to(ck.append_kv, views, k[:count], -k[:count], slots[:count])
    append_to(reference.append_kv, ck.nvfp4_views(expected, interleaved_v_scales=True), k, -k, slots)
    assert torch.equal(pool, expected)
