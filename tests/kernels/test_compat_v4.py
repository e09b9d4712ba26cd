"""The drop-ins on DeepSeek-V4's caches and the other new rows, called as vLLM 0.36 and SGLang 1.0 call them.

Each pool is random bytes in its owner's layout. It is decoded and attended to in fp64, with none of our code.
"""

import contextlib
import math
from dataclasses import dataclass

import pytest
import torch

from cute_kernels.compat import flashinfer, flashmla, sglang, vllm
from tests.helpers.accuracy import BOUND, LSE_BOUND, Random, assert_rows_within, same_bits
from tests.kernels.attention_cases import E4M3
from tests.kernels.cases import BF16, DEVICE, also, indices, poisoned

HEADS, SCALE, PAGES = 4, 512**-0.5, 3
E2M1 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
SINKS = torch.tensor([2.0, -math.inf, 20.0, 0.0], device=DEVICE)
dsv4 = flashinfer.trtllm_batch_decode_sparse_mla_dsv4
trtllm = flashinfer.trtllm_batch_decode_with_kv_cache_mla


@pytest.fixture(params=["reference", also("kernels")])
def attending(request, launching):
    """The kernels must be launched once, and nothing read on the host."""
    return (lambda: launching("mla_decode")) if request.param == "kernels" else contextlib.nullcontext


def as_bytes(tensor):
    return tensor.contiguous().view(torch.uint8)


def random_rows(layout, count, seed):
    """Returns the bytes of each row, those of any scales that a page keeps apart, and the real values."""
    random, generator = Random(seed, torch.float32), torch.Generator().manual_seed(seed)
    values = random.normal(count, 576)
    codes, rope = values[:, :512].to(E4M3), values[:, 512:]
    exponents = torch.randint(126, 129, (count, 16), generator=generator, dtype=torch.uint8)
    powers = 2.0 ** (exponents.double() - 127)
    nibbles = torch.randint(16, (count, 512), generator=generator, dtype=torch.uint8)
    packed, small = nibbles[:, 0::2] | nibbles[:, 1::2] << 4, (values[:, :32].abs() / 4 + 0.1).to(E4M3)
    nvfp4 = torch.tensor(E2M1)[nibbles.long()] * small.double().repeat_interleave(16, 1)
    none = exponents[:, :0]
    if layout == "V4":
        real = codes[:, :448].double() * powers[:, :7].repeat_interleave(64, 1)
        return [codes[:, :448], rope.bfloat16()], exponents[:, :8], torch.cat((real, rope.bfloat16()), 1)
    if layout == "V41":
        return [codes, exponents], none, codes.double() * powers.repeat_interleave(32, 1)
    if layout == "V41_FP4":
        return [packed, small], none, nvfp4
    if layout in ("V41_SPLIT", "V41_FP4_SPLIT"):
        (codes, scales), _, real = random_rows(layout.removesuffix("_SPLIT"), count, seed)
        return [codes], as_bytes(scales), real
    if layout == "V32_NO_ROPE":
        scales = values[:, :4].abs() + 0.5
        return [codes, scales], none, codes.double() * scales.repeat_interleave(128, 1)
    if layout == "NVFP4":
        dealt = as_bytes(small).view(count, 8, 4).mT.flatten(1)
        return [packed, rope.to(E4M3), dealt], none, torch.cat((nvfp4, rope.to(E4M3).double()), 1)
    dtype, width = layout
    return [values[:, :width].to(dtype)], none, values[:, :width].to(dtype).double()


@dataclass
class Pool:
    tensor: torch.Tensor  # [pages, page, row]
    keys: torch.Tensor  # fp64, by slot

    @classmethod
    def of(cls, layout, page, seed=0, pitch=None):
        """`pitch` gives the bytes from page to page, from those of a page and of a row. Padding is NaN."""
        parts, apart, keys = random_rows(layout, PAGES * page, seed)
        rows = torch.cat([as_bytes(part) for part in parts], 1)
        pages = torch.cat((rows.view(PAGES, -1), apart.reshape(PAGES, page * apart.shape[1])), 1)
        size = pages.shape[1]
        memory = poisoned(PAGES, pitch(size, rows.shape[1]) if pitch else size)
        memory[:, :size] = pages
        tensor = memory[:, :size].unflatten(1, (page, -1))
        return cls(tensor.view(layout[0]) if isinstance(layout, tuple) else tensor, keys.to(DEVICE))

    def rows(self, slots):
        return self.keys[indices([slot for slot in slots if slot >= 0], torch.int64)]


def whole_rows(size, row):
    return -(-size // row) * row


def among_layers(size, row):
    return size + 5 * row


def table(rows, width):
    """Unused columns name slot 1, which only a length keeps out."""
    return indices([row + [1] * (width - len(row)) for row in rows])


def lengths(rows, plus=0):
    return indices([len(row) + plus for row in rows])


def query(*leading, width=512, dtype=BF16):
    return Random(7, BF16, DEVICE).normal(*leading, HEADS, width).to(dtype)


def check(q, keys, out, lse=None, *, sinks=None, gain=1.0, base=math.e, value=512):
    """`keys` has each token's rows. An LSE is [tokens, heads], without the sink, and +inf with no keys."""
    outs, lses = [], []
    for own, rows in zip(q.flatten(0, -3).double(), keys, strict=True):
        scores = SCALE * own @ rows.T
        total = scores.logsumexp(1) if sinks is None else torch.cat((scores, sinks[:, None]), 1).logsumexp(1)
        outs.append(gain * (scores - total[:, None]).exp() @ rows[:, :value])
        lses.append(scores.logsumexp(1) / math.log(base) if len(rows) else scores.new_full((HEADS,), math.inf))
    assert out.dtype == BF16 and out.shape == (*q.shape[:-1], value)
    assert_rows_within(out.flatten(0, -3), torch.stack(outs), BOUND[BF16])
    if lse is not None:
        torch.testing.assert_close(lse, torch.stack(lses).float(), atol=LSE_BOUND / math.log(base), rtol=0)


# Slots in pages of 16 and of 2. The third token has no compressed key yet, and the last is a graph's padding.
RECENT = [[40, 41, 42, 3, 4], [17, 18], [30], []]
COMPRESSED = [[5, 0, 2], [4], [], []]


def both(window, compressed, recent=RECENT, older=COMPRESSED):
    return [torch.cat((window.rows(a), compressed.rows(b))) for a, b in zip(recent, older, strict=True)]


def flash_mla_arguments(window, compressed):
    return {
        "q": query(4, 1),
        "k_cache": window.tensor.unsqueeze(-2),
        "block_table": None,
        "head_dim_v": 512,
        "tile_scheduler_metadata": flashmla.get_mla_metadata()[0],
        "cache_seqlens": None,
        "is_fp8_kvcache": True,
        "indices": table(RECENT, 128)[:, None],
        "topk_length": lengths(RECENT),
        "softmax_scale": SCALE,
        "attn_sink": SINKS,
        "extra_k_cache": compressed.tensor.unsqueeze(-2),
        "extra_indices_in_kvcache": table(COMPRESSED, 64)[:, None],
        "extra_topk_length": lengths(COMPRESSED),
    }


@pytest.mark.parametrize(
    ("module", "layouts", "options"),
    [
        (flashmla, ("V4", "V4"), {}),
        (flashmla, ("V41", "V41"), {}),
        (sglang, ("V4", "V4"), {"return_lse": False}),
        (sglang, ("V41", "V41_FP4"), {"use_legacy": False}),
        (sglang, ("V41_SPLIT", "V41_FP4_SPLIT"), {}),
    ],
)
def test_vllm_deepseek_v4_flashmla_and_sglang_deepseek_v4_backend(attending, module, layouts, options):
    window, compressed = Pool.of(layouts[0], 16, 0, whole_rows), Pool.of(layouts[1], 2, 1, whole_rows)
    arguments = flash_mla_arguments(window, compressed) | options
    if module is flashmla:
        arguments["out"] = poisoned(4, HEADS, 512, dtype=BF16).unsqueeze(1)
    with attending():
        out, lse = module.flash_mla_with_kvcache(**arguments)
    assert out is arguments.get("out", out) and (lse is None) == ("return_lse" in options)
    check(arguments["q"], both(window, compressed), out, None if lse is None else lse[..., 0], sinks=SINKS)


def test_a_layer_with_only_a_window_and_one_length_for_a_requests_tokens(attending):
    window, q, rows = Pool.of("V4", 16, pitch=whole_rows), query(2, 2), [[40, 41], [3, 4], [17], [30]]
    with attending():
        out, lse = flashmla.flash_mla_with_kvcache(
            q,
            window.tensor[:, :, None],
            None,
            None,
            512,
            None,
            indices=table(rows, 64).view(2, 2, 64),
            topk_length=indices([2, 1]),
        )
    check(q, map(window.rows, rows), out, lse.mT.flatten(0, 1))


@pytest.mark.parametrize(("module", "return_lse"), [(flashmla, True), (sglang, True), (sglang, False)])
def test_the_prefill_of_both_on_gathered_rows(attending, module, return_lse):
    pool, q = Pool.of((BF16, 512), 16), query(4)
    with attending():
        out, _, lse = module.flash_mla_sparse_fwd(
            q=q,
            kv=pool.tensor.view(-1, 1, 512),
            indices=table(RECENT, 128).unsqueeze(1),
            sm_scale=SCALE,
            attn_sink=SINKS,
            topk_length=lengths(RECENT),
            return_lse=return_lse,
        )
    check(q, map(pool.rows, RECENT), out, lse, sinks=SINKS, base=2 if module is sglang else math.e)


def one_table(recent=RECENT, older=COMPRESSED):
    return {
        "sparse_indices": torch.cat((table(recent, 128), table(older, 4)), 1),
        "sparse_topk_lens": lengths(older, plus=128),
    }


def dsv4_arguments(window, compressed, **changes):
    pools = {"swa_kv_cache": window.tensor, "compressed_kv_cache": compressed.tensor}
    return pools | {"workspace_buffer": poisoned(16), "bmm1_scale": SCALE, "sinks": SINKS} | changes


@pytest.mark.parametrize("dtype", [BF16, E4M3], ids=str)
def test_vllm_deepseek_v4_flashinfer_sparse_on_sm100(attending, dtype):
    """Its pools lie among other layers', and its indices count through those. The first request has two drafts."""
    window, compressed = Pool.of((dtype, 512), 16, 0, among_layers), Pool.of((dtype, 512), 2, 1, among_layers)
    recent, older = [[40, 41], [40, 41, 47], [40, 41, 47, 3], [30]], [[], [], [5, 0], []]

    def offsets(rows, page):
        return [[slot // page * (page + 5) + slot % page for slot in row] for row in rows]

    q, out = query(4, dtype=dtype), poisoned(4, HEADS, 512, dtype=BF16)
    arguments = dsv4_arguments(window, compressed, **one_table(offsets(recent, 16), offsets(older, 2)))
    arguments |= {"seq_lens": indices([4, 1, 0]), "cum_seq_lens_q": indices([0, 3, 4, 4]), "max_q_len": 3}
    with attending():
        result = dsv4(query=q, out=out, bmm2_scale=0.75, sparse_indices_are_storage_offsets=True, **arguments)
    assert result is out
    check(q, both(window, compressed, recent, older), out, sinks=SINKS, gain=0.75)


@pytest.mark.parametrize("attending", ["reference", "kernels"], indirect=True)  # even in the quick suite
def test_sglang_deepseek_v4_trtllm_backend(attending):
    window, compressed, q = Pool.of((E4M3, 512), 16), Pool.of((E4M3, 512), 2, 1), query(4, 1, dtype=E4M3)
    arguments = dsv4_arguments(window, compressed, **one_table(), seq_lens=lengths(RECENT))
    arguments |= {name: arguments[name].unsqueeze(1) for name in ("swa_kv_cache", "compressed_kv_cache")}
    with attending():
        out = dsv4(
            query=q, kv_layout="HND", backend="trtllm-gen", multi_ctas_kv_counter_buffer=poisoned(16), **arguments
        )
    check(q, both(window, compressed), out, sinks=SINKS)


@pytest.mark.parametrize(
    ("layouts", "options"),
    [
        (("V4", "V4"), {}),
        (("V41", "V41_FP4"), {"kv_cache_format": "fp8_dsv41_inline_fp4_ca"}),
        (("V41_SPLIT",) * 2, {"kv_cache_format": "fp8_dsv41"}),
        (("V41_SPLIT", "V41_FP4_SPLIT"), {"kv_cache_format": "fp8_dsv41_fp4_ca"}),
    ],
)
def test_vllm_deepseek_v4_flashinfer_sparse_on_sm120(attending, layouts, options):
    window, compressed = Pool.of(layouts[0], 16, 0, whole_rows), Pool.of(layouts[1], 2, 1, whole_rows)
    q, out = query(4), poisoned(4, HEADS, 512, dtype=BF16)
    with attending():
        dsv4(
            query=q,
            swa_kv_cache=window.tensor.unsqueeze(-2),
            workspace_buffer=poisoned(16),
            sparse_indices=table(RECENT, 128)[:, None],
            compressed_kv_cache=compressed.tensor.unsqueeze(-2),
            out=out,
            bmm1_scale=SCALE,
            sinks=SINKS,
            kv_layout="NHD",
            swa_topk_lens=lengths(RECENT),
            extra_sparse_indices=table(COMPRESSED, 64)[:, None],
            extra_sparse_topk_lens=lengths(COMPRESSED),
            **options,
        )
    check(q, both(window, compressed), out, sinks=SINKS)


HOLES = [row + [-1] * (128 - len(row)) for row in RECENT]
EACH = {"seq_lens": lengths(RECENT), "cum_seq_lens_q": indices([0, 1, 2, 3, 4]), "max_q_len": 1}
APART = {"sparse_indices": table(RECENT, 128), "extra_sparse_indices": table(COMPRESSED, 4), "backend": "cake"}
NONE = [[]] * 4


@pytest.mark.parametrize(
    ("leading", "options", "recent", "older"),
    [
        pytest.param((4,), one_table() | EACH, RECENT, COMPRESSED, id="one token each"),
        pytest.param((4,), one_table(HOLES), RECENT, COMPRESSED, id="no seq_lens"),
        pytest.param(
            (4,), one_table(older=NONE) | EACH | {"sparse_indices": table(RECENT, 128)}, RECENT, NONE, id="window only"
        ),
        pytest.param(
            (2, 2), one_table() | {"seq_lens": indices([2, 0])}, [[40], [17, 18], [], []], COMPRESSED, id="dense drafts"
        ),
        pytest.param((4,), one_table() | EACH | APART, RECENT, COMPRESSED, id="cake, total lengths"),
        pytest.param(
            (4,),
            EACH | APART | {"extra_sparse_topk_lens": lengths(COMPRESSED)},
            RECENT,
            COMPRESSED,
            id="cake, own lengths",
        ),
        pytest.param(
            (4,),
            one_table() | EACH | {"backend": "cake", "sparse_topk_lens_offset": -128},
            [[40, 41, 42], [17], [], []],
            NONE,
            id="cake, lengths within the window",
        ),
    ],
)
def test_each_way_of_giving_flashinfers_lengths(leading, options, recent, older):
    """The pools are padded apart, and the indices do not count that."""
    window, compressed = Pool.of((BF16, 512), 16, 0, among_layers), Pool.of((BF16, 512), 2, 1, among_layers)
    q = query(*leading)
    out = dsv4(q, sparse_indices_are_storage_offsets=False, **dsv4_arguments(window, compressed, **options))
    check(q, both(window, compressed, recent, older), out, sinks=SINKS)


@pytest.mark.parametrize("leading", [(6,), (6, 1)], ids=str)
def test_query_rows_past_the_table_are_not_written(leading):
    window, compressed, q = Pool.of((BF16, 512), 16), Pool.of((BF16, 512), 2, 1), query(*leading)
    arguments = dsv4_arguments(window, compressed, **one_table(), seq_lens=lengths(RECENT + [[9]] * 2))
    if len(leading) == 1:
        arguments |= {"cum_seq_lens_q": indices(range(7)), "max_q_len": 1}
    out = poisoned(*q.shape, dtype=BF16)
    assert dsv4(q, out=out, **arguments) is out and out[4:].isnan().all()
    check(q[:4], both(window, compressed), out[:4], sinks=SINKS)
    fresh = dsv4(q, **arguments)
    assert same_bits(fresh[:4], out[:4]) and not fresh[4:].any()


def trtllm_arguments(pool, latent, rope):
    sizes = {"qk_nope_head_dim": 128, "kv_lora_rank": latent, "qk_rope_head_dim": rope, "max_seq_len": 64}
    return sizes | {"kv_cache": pool.tensor.unsqueeze(1), "workspace_buffer": None, "bmm1_scale": SCALE}


@pytest.mark.parametrize("layout", [(BF16, 512), "V32_NO_ROPE"], ids=str)
def test_flashinfer_on_rows_without_rope(attending, layout):
    """GLM-5.3-Flash. Its 528 bytes end in fp32 scales, and are not V4.1's."""
    pool, q = Pool.of(layout, 16), query(4, 1)
    arguments = trtllm_arguments(pool, 512, 0) | {"block_tables": table(RECENT, 16)[:, None], "sparse_mla_top_k": 16}
    if layout == "V32_NO_ROPE":
        with pytest.raises(ValueError, match=r"^kv_scale_format "):
            trtllm(q, seq_lens=None, **arguments)
        arguments |= {"seq_lens": lengths(RECENT), "kv_scale_format": "arbitrary_fp32"}
    else:
        arguments |= {"seq_lens": indices([99] * 4), "sparse_mla_top_k_lens": lengths(RECENT)}
    with attending():
        out = trtllm(q, **arguments)
    check(q, map(pool.rows, RECENT), out)


@pytest.mark.parametrize("is_named", [True, False])
def test_sglang_dsa_backend_on_rows_without_rope(is_named):
    pool, q, counts = Pool.of("V32_NO_ROPE", 16), query(4, 1), lengths(RECENT)
    schedule = sglang.get_mla_metadata() if is_named else sglang.get_mla_metadata(counts, HEADS, 1)
    options = {
        "indices": table(RECENT, 64)[:, None],
        "topk_length": counts,
        "kv_format": "V32_NO_ROPE" if is_named else None,
    }
    out, lse = sglang.flash_mla_with_kvcache(
        q, pool.tensor[:, :, None], indices(NONE), counts, 512, *schedule, **options
    )
    check(q, map(pool.rows, RECENT), out, lse[..., 0])


def test_flashinfer_on_a_latent_of_256(attending):
    pool, q = Pool.of((BF16, 320), 16), query(2, 1, width=320)
    with attending():
        out = trtllm(
            q, block_tables=indices([[2, 0], [1, 0]]), seq_lens=indices([19, 2]), **trtllm_arguments(pool, 256, 64)
        )
    check(q, [pool.rows([*range(32, 48), 0, 1, 2]), pool.rows([16, 17])], out, value=256)


@pytest.mark.parametrize("caller", ["flashinfer", "flashmla"])
def test_the_nvfp4_row_of_352_bytes(attending, caller):
    pool, rows = Pool.of("NVFP4", 16), indices(HOLES)
    q = query(4, width=576, dtype=E4M3 if caller == "flashinfer" else BF16)
    with attending():
        if caller == "flashinfer":
            out = flashinfer.nvfp4_sparse_mla_decode(q, pool.tensor.view(-1, 352), rows, SCALE)
        else:
            (out,), _ = flashmla.flash_mla_with_kvcache(
                q[None], pool.tensor[:, :, None], None, None, 512, None, softmax_scale=SCALE, indices=rows[None]
            )
    check(q, map(pool.rows, RECENT), out)


@pytest.mark.parametrize(
    ("kv_cache_dtype", "latent", "rope", "width"),
    [("auto", 512, 0, 512), also("auto", 256, 64, 320), ("fp8_ds_mla", 512, 0, 656), ("nvfp4_ds_mla", 512, 64, 352)],
)
def test_vllm_writes_those_rows(launching, kv_cache_dtype, latent, rope, width):
    """Every format holds these values exactly, so a token that attends to one row gets it back."""
    rows = torch.tensor(E2M1, dtype=BF16, device=DEVICE).repeat(3, 36).roll(3, 1)[:, : latent + rope] * indices(
        [[1], [2], [4]]
    )
    pool, slots = (
        poisoned(2, 16, width, dtype=BF16 if kv_cache_dtype == "auto" else torch.uint8),
        indices([17, 3], torch.int64),
    )
    with launching("append_mla"):
        vllm.concat_and_cache_mla(
            *rows.split((latent, rope), 1), pool, slots, kv_cache_dtype, torch.ones((), device=DEVICE)
        )
    stored_rope = 64 if width == 656 else rope
    arguments = trtllm_arguments(Pool(pool, None), latent, stored_rope) | {"seq_lens": None, "sparse_mla_top_k": 1}
    q = query(2, 1, width=latent + stored_rope)
    out, lse = trtllm(q, block_tables=slots[:, None], return_lse=True, return_lse_base="basee", **arguments)
    assert torch.equal(out[:, 0, 0], rows[:2, :latent])
    scores = (q[:, 0, :, : latent + rope].double() * rows[:2, None]).sum(-1) * SCALE
    torch.testing.assert_close(lse, scores.float(), atol=LSE_BOUND, rtol=0)


TENSOR = torch.zeros(4, dtype=torch.int32, device=DEVICE)
V41_POOL = poisoned(2, 16, 1, 528)
REFUSED = {
    dsv4: [
        *({name: TENSOR} for name in ("hca_swa_indices", "hca_compressed_block_tables", "hca_seq_lens")),
        {"dsv4_inv_rope_cos_sin_cache": TENSOR},
        {"dsv4_output_scale": TENSOR},
        {"kv_cache_format": "nvfp4"},
        {"swa_kv_cache": V41_POOL[:, :, 0]},
        {"swa_kv_cache": poisoned(2, 16, 384)},
        {"swa_kv_cache": poisoned(2, 16, 1, 512, dtype=BF16)},
        {"sparse_indices_are_storage_offsets": None, "swa_kv_cache": poisoned(2, 2, 16, 512, dtype=BF16)[:, 0]},
        {"sparse_indices": table(RECENT, 64)},
        {"sparse_indices": table(RECENT * 2, 128)},
        {"sparse_topk_lens": TENSOR[:3]},
        {"sparse_topk_lens": TENSOR, "swa_topk_lens": TENSOR},
        {"seq_lens": TENSOR[:3]},
        {"backend": "other"},
    ],
    flashmla.flash_mla_with_kvcache: [
        {"extra_k_cache": poisoned(2, 2, 1, 656)},
        {"extra_k_cache": V41_POOL, "extra_indices_in_kvcache": None},
        {"extra_indices_in_kvcache": table(COMPRESSED, 64)},
        {"extra_indices_in_kvcache": table(COMPRESSED, 64)[:, None], "extra_k_cache": None},
        {"extra_topk_length": TENSOR[:3]},
    ],
    sglang.flash_mla_with_kvcache: [
        {"kv_format": "V32"},
    ],
}


@pytest.mark.parametrize(
    ("function", "changes"),
    [pytest.param(call, each, id=f"{call.__name__}-{next(iter(each))}") for call in REFUSED for each in REFUSED[call]],
)
def test_what_cannot_be_honoured_raises_by_name(launching, function, changes):
    out, pool = poisoned(4, 1, HEADS, 512, dtype=BF16), Pool.of((BF16, 512), 16)
    if function is dsv4:
        good = dsv4_arguments(pool, pool, **one_table(), query=query(4, 1), seq_lens=lengths(RECENT), out=out)
    else:
        good = flash_mla_arguments(pool, pool) | ({"out": out} if function is flashmla.flash_mla_with_kvcache else {})
    with launching(), pytest.raises(ValueError, match=f"^{next(iter(changes))} "):
        function(**good | changes)
    assert out.isnan().all()
