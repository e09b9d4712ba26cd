"""The caches that have a scale for each block of channels: their bytes, and attention on them in PyTorch."""

import pytest
import torch

import cute_kernels as ck

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
WIDTHS = {"nvfp4_ds_mla": 352, "fp8_ds_v4": 584, "mxfp8_ds_v41": 528, "nvfp4_ds_v41": 288}
WIDTHS |= {"mxfp8_ds_v41_split": 528, "nvfp4_ds_v41_split": 288}
# Sixteen values whose amax is 6, with every tie of e2m1, and their codes in bytes.
BLOCK = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -6, -0.5, -1, -1.5, -2, -3, -4, 0])
BLOCK_BYTES = [0x07, 0x22, 0x44, 0x66, 0x9F, 0xBA, 0xDC, 0x0E]


def unused(*shape):
    return torch.full(shape, 0xFF, dtype=torch.uint8)


def e4m3_bytes(values):
    return values.to(E4M3).view(torch.uint8).tolist()


def written_page(format, latent, rope=None):
    """The bytes of a page of four rows, of which the third is written. Pages are padded apart."""
    storage = unused(2, 4 * 592)
    pool = storage[:, : 4 * WIDTHS[format]].unflatten(1, (4, -1))
    rope = None if rope is None else rope[None].to(BF16)
    ck.append_mla(latent[None].to(BF16), rope, torch.tensor([6]), ck.MlaCache.wrap(pool, format))
    assert (storage[0] == 0xFF).all() and (storage[1, 4 * WIDTHS[format] :] == 0xFF).all()
    return pool[1].flatten().tolist()


def only_row(row):
    return [0xFF] * 2 * len(row) + row + [0xFF] * len(row)


def test_the_bytes_of_nvfp4_ds_mla():
    scales = 2.0 ** (torch.arange(32) % 11 - 5)
    rope = torch.arange(64.0) % 16 - 8
    dealt = scales.view(8, 4).T.flatten()
    row = BLOCK_BYTES * 32 + e4m3_bytes(rope) + e4m3_bytes(dealt)
    assert written_page("nvfp4_ds_mla", (scales[:, None] * BLOCK).flatten(), rope) == only_row(row)


def test_the_bytes_of_nvfp4_ds_v41():
    scales = 2.0 ** (torch.arange(32) % 11 - 5)
    latent, parts = (scales[:, None] * BLOCK).flatten(), (BLOCK_BYTES * 32, e4m3_bytes(scales))
    assert written_page("nvfp4_ds_v41", latent) == only_row(parts[0] + parts[1])
    assert written_page("nvfp4_ds_v41_split", latent) == only_row(parts[0]) + only_row(parts[1])


def test_the_bytes_of_mxfp8_ds_v41():
    codes = BLOCK.repeat(2) * 64  # up to 384, which is more than half of 448
    latent = 2.0 ** (torch.arange(16.0)[:, None] - 9) * codes
    parts = (e4m3_bytes(codes) * 16, list(range(118, 134)))
    assert written_page("mxfp8_ds_v41", latent.flatten()) == only_row(parts[0] + parts[1])
    assert written_page("mxfp8_ds_v41_split", latent.flatten()) == only_row(parts[0]) + only_row(parts[1])


def test_the_bytes_of_fp8_ds_v4():
    codes = BLOCK.repeat(4) * 64
    rope = torch.arange(64.0) - 20
    latent = 2.0 ** (torch.arange(7.0)[:, None] - 9) * codes
    row = e4m3_bytes(codes) * 7 + rope.to(BF16).view(torch.uint8).tolist()
    scales = [*range(118, 125), 0]
    assert written_page("fp8_ds_v4", torch.cat((latent.flatten(), rope))) == only_row(row) + only_row(scales)


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_bytes_of_an_nvfp4_page(interleaved):
    heads, page, blocks, token = 2, 8, 4, 6
    pool = unused(2, 2 * heads, page, 36)
    views = ck.nvfp4_views(pool, interleaved_v_scales=interleaved)
    scales = 2.0 ** torch.arange(-4.0, 4).view(heads, blocks)
    rows = (scales[..., None] * BLOCK).view(1, heads, 64).to(BF16)
    block_scales = {"k_block_scale": views.k_block_scale, "v_block_scale": views.v_block_scale}
    ck.append_kv(rows, -rows, views.k, views.v, torch.tensor([page + token]), v_scale=0.5, **block_scales)

    codes = unused(2, heads, page, 32)
    codes[0, :, token] = torch.tensor(BLOCK_BYTES * blocks)
    codes[1, :, token] = codes[0, :, token] ^ 0x88
    stored = unused(2, heads, page * blocks)
    for block in range(blocks):
        in_order = token * blocks + block
        mixed = token // 4 * 4 * blocks + 4 * block + token % 4
        stored[0, :, in_order] = scales[:, block].to(E4M3).view(torch.uint8)
        stored[1, :, mixed if interleaved else in_order] = (2 * scales[:, block]).to(E4M3).view(torch.uint8)
    assert torch.equal(pool[1].flatten(), torch.cat((codes.flatten(1), stored.flatten(1)), 1).flatten())
    assert (pool[0] == 0xFF).all()


def test_4over6_takes_the_scale_with_the_smaller_error():
    """With 6 as the largest code, 3 of 4 falls between two codes. With 4 as the largest, 1 of 6 does."""
    rows = torch.tensor([[4.0, 3] * 8, [6, 1] * 8]).repeat(2, 1).view(1, 1, 64)

    def scales(rule):
        views = ck.nvfp4_views(unused(1, 2, 4, 36), interleaved_v_scales=False)
        block_scales = {"k_block_scale": views.k_block_scale, "v_block_scale": views.v_block_scale}
        ck.append_kv(rows, rows, views.k, views.v, torch.tensor([0]), **block_scales, block_scale_rule=rule)
        return views.v_block_scale[0, 0, 0].view(E4M3).tolist()

    assert scales("amax") == [0.6875, 1] * 2
    assert scales("4over6") == [1, 1] * 2


def filled(format, page, **options):
    """A cache of 24 slots, and the rows that it was given."""
    cache = ck.MlaCache.allocate(24 // page, page, format, **options)
    rows = torch.randn(24, sum(cache.widths)).to(BF16)
    latent, rope = rows.split(cache.widths, 1)
    ck.append_mla(latent, rope if cache.widths[1] else None, torch.arange(24), cache)
    return cache, rows


@pytest.mark.parametrize(
    ("format", "options", "error"),
    [
        ("nvfp4_ds_mla", {}, 0.1),
        ("nvfp4_ds_v41", {}, 0.1),
        ("fp8_ds_v4", {}, 0.03),
        ("mxfp8_ds_v41", {}, 0.03),
        ("fp8", {"widths": (256, 64), "scale": 0.02}, 0.03),
        ("fp8", {"widths": (512, 0), "scale": 0.02}, 0.03),
        ("auto", {"widths": (512, 0)}, 0),
    ],
)
def test_a_cache_gives_back_its_rows(format, options, error):
    cache, rows = filled(format, 3, **options)
    read = torch.cat(cache.read(torch.arange(24)), 1)
    assert (read - rows).norm() <= error * rows.float().norm()


@pytest.mark.parametrize("formats", [("fp8_ds_v4", "fp8_ds_v4"), ("mxfp8_ds_v41", "nvfp4_ds_v41")])
@pytest.mark.parametrize("compiled", [False, True])
def test_two_pools_share_one_softmax(formats, compiled):
    (window, _), (extra, _) = filled(formats[0], 4), filled(formats[1], 2)
    q, sinks = torch.randn(1, 3, 512), torch.randn(3)

    def attend(window_pool, extra_pool):
        return ck.sparse_mla(
            q,
            None,
            ck.MlaCache.wrap(window_pool, formats[0]),
            torch.tensor([[3, -1, 20, 7]]),
            softmax_scale=0.05,
            counts=torch.tensor([3]),
            sinks=sinks,
            extra_cache=ck.MlaCache.wrap(extra_pool, formats[1]),
            extra_indices=torch.tensor([[24, 3, 9]]),
            extra_counts=torch.tensor([2]),
        )

    out = (torch.compile(attend, fullgraph=True, backend="aot_eager") if compiled else attend)(window.pool, extra.pool)
    keys = torch.cat((window.read(torch.tensor([3, 20]))[0], extra.read(torch.tensor([3]))[0]))
    weights = torch.cat((q[0] @ keys.T * 0.05, sinks[:, None]), 1).softmax(1)
    torch.testing.assert_close(out[0], weights[:, :-1] @ keys)


@pytest.mark.parametrize("format", WIDTHS)
def test_a_compiled_graph_writes_and_reads_a_pool(format):
    expected, rows = filled(format, 4)

    def append(pool):
        cache = ck.MlaCache.wrap(pool, format)
        latent, rope = rows.split(cache.widths, 1)
        ck.append_mla(latent, rope if cache.widths[1] else None, torch.arange(24), cache)
        return cache.read(torch.arange(24))[0]

    pool = torch.zeros_like(expected.pool)
    read = torch.compile(append, fullgraph=True, backend="aot_eager")(pool)
    assert torch.equal(pool, expected.pool)
    assert torch.equal(read, expected.read(torch.arange(24))[0])


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
def test_attention_on_nvfp4_is_attention_on_its_values(interleaved, compiled):
    # Rows that the format holds exactly.
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
    blocks = values[torch.rand(2, 20, 2, 4, 16).argsort(-1)] * torch.randint(1, 8, (2, 20, 2, 4, 1))
    k_scale = torch.tensor([0.125, 0.25]).view(1, 1, 2, 1)
    k, v = blocks.flatten(-2) * torch.stack((k_scale[0], torch.full((1, 2, 1), 0.5)))
    q = torch.randn(1, 2, 4, 64) / 8

    def append_and_attend(pool):
        views = ck.nvfp4_views(pool, interleaved_v_scales=interleaved)
        scales = {"k_block_scale": views.k_block_scale, "v_block_scale": views.v_block_scale}
        scales |= {"k_scale": k_scale, "v_scale": 0.5}
        ck.append_kv(k, v, views.k, views.v, torch.arange(16, 36), **scales)
        pages = {"block_table": torch.tensor([[1, 2]]), "seq_lens": torch.tensor([20])}
        return ck.attention(q, views.k, views.v, **scales, **pages)

    run = torch.compile(append_and_attend, fullgraph=True, backend="aot_eager") if compiled else append_and_attend
    torch.testing.assert_close(run(unused(3, 4, 16, 36)), ck.attention(q, k[None], v[None]))


@pytest.mark.full
def test_inductor_keeps_the_offsets_of_a_pools_views_with_dynamic_shapes():
    k, slots = torch.randn(5, 2, 64), torch.arange(14, 19)

    def append(pool):
        views = ck.nvfp4_views(pool, interleaved_v_scales=True)
        block_scales = {"k_block_scale": views.k_block_scale, "v_block_scale": views.v_block_scale}
        ck.append_kv(k, -k, views.k, views.v, slots, **block_scales)

    pool, expected = unused(3, 4, 16, 36), unused(3, 4, 16, 36)
    torch.compile(append, fullgraph=True, dynamic=True)(pool)
    append(expected)
    assert torch.equal(pool, expected)
