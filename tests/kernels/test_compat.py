"""The drop-ins on the kernels, called as vLLM 0.35 and SGLang 1.0 call them. Each test names the engine's file.

The expected values follow the owners' definitions, in fp64 and with none of our code.
"""

import ast
import importlib.util
import inspect
import math
from pathlib import Path

import pytest
import torch

from cute_kernels.compat import flashinfer, flashmla, sglang, vllm
from tests.helpers.accuracy import BOUND, LSE_BOUND, Random, assert_rows_within, same_bits
from tests.kernels.attention_cases import E4M3
from tests.kernels.cases import BF16, DEVICE, also, indices, poisoned

HEADS, PAGE, SCALE = 4, 64, 0.1352338
LENGTHS, TABLE = (70, 5, 0), [[2, 1], [3, 0], [0, 0]]  # the last request is a graph's padding
trtllm = flashinfer.trtllm_batch_decode_with_kv_cache_mla


def scalar(value):
    return torch.tensor(value, dtype=torch.float32, device=DEVICE)


def slots_of(request, count=None):
    positions = range(LENGTHS[request] if count is None else max(count, 0))
    return [TABLE[request][position // PAGE] * PAGE + position % PAGE for position in positions]


class Mla:
    """A pool that vLLM's backend.py has filled, with NaN in every other row."""

    def __init__(self, launching, kv_cache_dtype, k_scale=1.0):
        self.random = Random(0, BF16, DEVICE)
        width, dtype = {"auto": (576, BF16), "fp8": (576, torch.uint8), "fp8_ds_mla": (656, torch.uint8)}[
            kv_cache_dtype
        ]
        self.pool = poisoned(4, 2, PAGE, width, dtype=dtype)[:, 1]  # one layer of two
        slots = indices([*slots_of(0), -1, *slots_of(1)], torch.int64)
        kv_c, k_pe = self.random.normal(len(slots) + 3, 576).split((512, 64), -1)
        skip_scale = kv_cache_dtype == "fp8" and k_scale == 1
        with launching("append_mla"):
            vllm.concat_and_cache_mla(
                kv_c,
                k_pe,
                self.pool,
                slots,
                kv_cache_dtype=kv_cache_dtype,
                scale=scalar(k_scale),
                skip_scale=skip_scale,
            )
        rows = self.pool.flatten(0, 1)
        if kv_cache_dtype == "fp8_ds_mla":
            latent = rows[:, :512].view(E4M3).double() * rows[:, 512:528].view(torch.float32).repeat_interleave(128, 1)
            self.keys = torch.cat((latent, rows[:, 528:].view(BF16)), 1)
        else:
            self.keys = rows.view(E4M3).double() * k_scale if kv_cache_dtype == "fp8" else rows.double()
        written = torch.cat((kv_c, k_pe), 1)[: len(slots)][slots >= 0]
        assert_rows_within(self.keys[slots[slots >= 0]], written, 0 if kv_cache_dtype == "auto" else BOUND[E4M3])
        assert (~self.keys.isnan().any(1)).sum() == sum(LENGTHS)

    def query(self, *leading, dtype=BF16):
        return self.random.normal(*leading, HEADS, 576, std=0.4).to(dtype)

    def check(self, q, seen, out, lse=None, *, q_scale=1.0, base=math.e, empty=-math.inf, sink=None):
        """`seen` lists each token's slots, and lse is [tokens, heads]."""
        outs, lses = [], []
        for query, slots in zip(q.flatten(0, -3).double() * q_scale, seen, strict=True):
            keys = self.keys[indices(slots, torch.int64)]
            scores = SCALE * query @ keys.T
            total = scores.logsumexp(1) if sink is None else torch.cat((scores, sink[:, None]), 1).logsumexp(1)
            outs.append((scores - total[:, None]).exp() @ keys[:, :512])
            lses.append(scores.logsumexp(1) / math.log(base) if slots else scores.new_full((HEADS,), empty))
        assert out.dtype == BF16 and out.shape == (*q.shape[:-1], 512)
        assert_rows_within(out.flatten(0, -3), torch.stack(outs), BOUND[q.dtype])
        if lse is not None:
            torch.testing.assert_close(lse, torch.stack(lses).float(), atol=LSE_BOUND / math.log(base), rtol=0)


def causal(tokens):
    return [slots_of(b, LENGTHS[b] - count + 1 + j) for b, count in enumerate(tokens) for j in range(count)]


def trtllm_arguments(mla, **changes):
    return {
        "kv_cache": mla.pool.view(E4M3 if mla.pool.itemsize == 1 else BF16).unsqueeze(1),
        "workspace_buffer": poisoned(16),
        "qk_nope_head_dim": 128,
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "block_tables": indices(TABLE),
        "seq_lens": indices(LENGTHS),
        "max_seq_len": 163840,
        "bmm1_scale": SCALE * 1.3 * 0.75,
        "bmm2_scale": 0.75,
    } | changes


@pytest.fixture
def fp8(launching):
    return Mla(launching, "fp8", 0.75)


def test_vllm_flashinfer_mla(launching, fp8):
    q = fp8.query(3, 1, dtype=E4M3)
    with launching("mla_decode"):
        out = trtllm(query=q, return_lse=False, multi_ctas_kv_counter_buffer=poisoned(16), **trtllm_arguments(fp8))
    fp8.check(q, causal([1, 1, 1]), out.view(out.shape), q_scale=1.3)


def test_vllm_flashinfer_mla_with_drafts_of_different_lengths(launching, fp8):
    q = fp8.query(4, dtype=E4M3)
    with launching("mla_decode"):
        out = trtllm(query=q, cum_seq_lens_q=indices([0, 3, 4, 4]), max_q_len=3, **trtllm_arguments(fp8))
    fp8.check(q, causal([3, 1, 0]), out, q_scale=1.3)


@pytest.mark.parametrize("tokens", [also([1, 1, 1]), [2, 2, 2], [3, 1, 0]], ids=str)
def test_vllm_flashinfer_mla_and_sglang_cutedsl_mla_backend_with_dcp(launching, fp8, tokens):
    """The pool is rank 1's of 2, so its key i stands at position 2i + 1."""
    whole, is_ragged = (140, 11, 0), len(set(tokens)) > 1
    q = fp8.query(*((sum(tokens),) if is_ragged else (3, tokens[0])), dtype=E4M3)
    options = {"enable_dcp": True, "cp_world": 2, "cp_rank": 1, "causal_seqlens_kv_global": indices(whole)}
    options |= {"cum_seq_lens_q": indices([0, 3, 4, -1]), "max_q_len": 3} if is_ragged else {}
    with launching("mla_decode"):
        out, lse = trtllm(query=q, return_lse=True, backend="cute-dsl", **options, **trtllm_arguments(fp8))
    seen = [slots_of(b, len(range(1, whole[b] - n + 1 + j, 2))) for b, n in enumerate(tokens) for j in range(n)]
    fp8.check(q, seen, out, lse, q_scale=1.3)


@pytest.mark.parametrize(
    ("options", "base"),
    [({}, 2), ({"return_lse_base": "basee"}, math.e), also({"backend": "cute-dsl", "return_lse_base": "base2"}, 2)],
)
def test_sglang_trtllm_mla_backend(launching, options, base):
    mla = Mla(launching, "auto")
    q, arguments = mla.query(3, 2), trtllm_arguments(mla, bmm1_scale=SCALE, enable_pdl=True, **options)
    del arguments["bmm2_scale"]
    with launching("mla_decode"):
        out, lse = trtllm(query=q, return_lse=True, skip_softmax_threshold_scale_factor=None, **arguments)
    mla.check(q, causal([2, 2, 2]), out, lse, base=base)


def test_flashinfer_scales_on_the_device_and_sinks(launching, fp8):
    q, sink = fp8.query(3, 1, dtype=E4M3), scalar([5.0, 0.0, -3.0, 2.0])
    arguments = trtllm_arguments(fp8, bmm1_scale=scalar([SCALE * 0.75]), bmm2_scale=scalar([0.75]), sinks=[sink])
    with launching("mla_decode"):
        out = trtllm(q, *list(arguments.values())[:8], 0, None, *list(arguments.values())[8:])
    fp8.check(q, causal([1, 1, 1]), out, sink=sink)


SELECTED = [slots_of(0)[::-3][:16], [*slots_of(1)[:2], -1, *slots_of(1)[2:], *[0] * 10], [0] * 16]  # slot 0 is NaN
COUNTS = [16, 6, 0]
VALID = [[slot for slot in row[:count] if slot >= 0] for row, count in zip(SELECTED, COUNTS, strict=True)]


def test_vllm_flashinfer_mla_sparse_and_sglang_dsa_dcp(launching, fp8):
    q, out, lse = fp8.query(3, dtype=E4M3), poisoned(3, HEADS, 512, dtype=BF16), poisoned(3, HEADS, dtype=torch.float32)
    arguments = trtllm_arguments(fp8, block_tables=indices(SELECTED)[:, None], seq_lens=indices(COUNTS), max_seq_len=16)
    with launching("mla_decode"):
        results = trtllm(query=q[:, None], out=out[:, None], sparse_mla_top_k=16, return_lse=True, lse=lse, **arguments)
    assert results[0].data_ptr() == out.data_ptr() and results[1] is lse
    fp8.check(q, VALID, out, lse, q_scale=1.3, base=2)


@pytest.mark.full
def test_flashinfer_bounds_a_sparse_list_by_its_tokens_place(launching, fp8):
    q, table = fp8.query(1, 2, dtype=E4M3), indices([[SELECTED[0]] * 2])
    arguments = trtllm_arguments(fp8, block_tables=table, seq_lens=indices([7]), sparse_mla_top_k=16)
    with launching("mla_decode", "mla_decode"):
        by_place, by_count = trtllm(q, **arguments), trtllm(q, **arguments, sparse_mla_top_k_lens=indices([2, 16]))
    fp8.check(q, [SELECTED[0][:6], SELECTED[0][:7]], by_place, q_scale=1.3)
    fp8.check(q, [SELECTED[0][:2], SELECTED[0]], by_count, q_scale=1.3)


@pytest.mark.parametrize("is_causal", [True, False])
def test_vllm_flashmla(launching, is_causal):
    mla = Mla(launching, "auto")
    q, (metadata, _) = mla.query(3, 2), flashmla.get_mla_metadata(indices(LENGTHS), 2 * HEADS, 1, is_fp8_kvcache=False)
    with launching("mla_decode"):
        out, lse = flashmla.flash_mla_with_kvcache(
            q=q,
            k_cache=mla.pool.unsqueeze(-2),
            block_table=indices(TABLE),
            cache_seqlens=indices(LENGTHS),
            head_dim_v=512,
            tile_scheduler_metadata=metadata,
            softmax_scale=SCALE,
            causal=is_causal,
            is_fp8_kvcache=False,
        )
    assert lse.shape == (3, HEADS, 2) and lse.is_contiguous()
    seen = causal([2, 2, 2]) if is_causal else [slots_of(token // 2) for token in range(6)]
    mla.check(q, seen, out, lse.mT.flatten(0, 1), empty=math.inf)


def test_sglang_flashmla_backend_in_fp8(launching, fp8):
    q, lengths, descale = fp8.query(3, 1, dtype=E4M3), indices(LENGTHS), scalar([0.75])
    schedule, splits = sglang.get_mla_metadata(lengths, HEADS, 1, is_fp8_kvcache=True)
    schedule = poisoned(148, 8, dtype=torch.int32)[: len(schedule)].copy_(schedule)  # into a graph's buffers
    splits = poisoned(9, dtype=torch.int32)[:4].copy_(splits)
    pool = fp8.pool.view(E4M3)[:, :, None]
    with launching("mla_decode"):
        out, lse = sglang.flash_mla_with_kvcache(
            q, pool, indices(TABLE), lengths, 512, schedule, splits, SCALE, True, descale, descale
        )
    fp8.check(q, causal([1, 1, 1]), out, lse.view(-1, HEADS), q_scale=0.75, empty=math.inf)


def test_vllm_flashmla_sparse_and_sglang_dsa_backend(launching):
    """vLLM makes all tokens one request, and SGLang makes each its own."""
    mla = Mla(launching, "fp8_ds_mla")
    q, rows = mla.query(3), indices([row + [-1] * (16 - len(row)) for row in VALID])
    shared = {"k_cache": mla.pool.unsqueeze(-2), "head_dim_v": 512, "is_fp8_kvcache": True, "softmax_scale": SCALE}
    with launching("mla_decode", "mla_decode"):
        out, lse = flashmla.flash_mla_with_kvcache(
            q=q[None],
            block_table=indices([[0]]),
            cache_seqlens=indices([163840]),
            tile_scheduler_metadata=flashmla.get_mla_metadata()[0],
            indices=rows[None],
            topk_length=None,
            **shared,
        )
        sglang_out, sglang_lse = sglang.flash_mla_with_kvcache(
            q=q[:, None],
            cache_seqlens=indices(COUNTS),
            tile_scheduler_metadata=sglang.get_mla_metadata()[0],
            num_splits=None,
            topk_length=indices(COUNTS),
            indices=indices(SELECTED)[:, None],
            block_table=indices([[]] * 3),
            kv_format="V32",
            **shared,
        )
    mla.check(q[None], VALID, out, lse[0].T, empty=math.inf)
    mla.check(q[:, None], VALID, sglang_out, sglang_lse.view(-1, HEADS), empty=math.inf)


def test_sparse_prefill_in_vllm_and_sglang(launching):
    mla = Mla(launching, "auto")
    q, kv, rows = mla.query(3), mla.pool.reshape(-1, 1, 576), indices(SELECTED)[:, None]
    given, sink = poisoned(3, HEADS, 512, dtype=BF16), scalar([20.0, 1.0, -math.inf, math.inf])
    with launching("mla_decode", "mla_decode"):
        out, _, lse = flashmla.flash_mla_sparse_fwd(q, kv, rows, SCALE, topk_length=indices(COUNTS), out=given)
        sunk, _, lse2 = sglang.flash_mla_sparse_fwd(
            q=q, kv=kv, indices=rows, sm_scale=SCALE, d_v=512, attn_sink=sink, topk_length=indices(COUNTS)
        )
    assert out is given
    mla.check(q, VALID, out, lse, empty=math.inf)
    mla.check(q, VALID, sunk, lse2, empty=math.inf, base=2, sink=sink)


@pytest.mark.parametrize(
    ("kv_cache_dtype", "q_dtype", "window", "softcap"),
    [("fp8", E4M3, (-1, -1), 0), also("fp8", BF16, (19, 0), 2.0), also("auto", BF16, (-1, -1), 0)],
)
def test_vllm_flash_attn(launching, kv_cache_dtype, q_dtype, window, softcap):
    """A prompt, a decoding request and padding. K and V share the pool's rows, and Q, K and V the projection's."""
    random, is_fp8 = Random(0, BF16, DEVICE), kv_cache_dtype == "fp8"
    slots = indices([*slots_of(0), *slots_of(1)], torch.int64)
    q, k, v = random.normal(len(slots) + 2, HEADS + 4, 128).split((HEADS, 2, 2), 1)
    pool = poisoned(4, 2, PAGE, 256, dtype=torch.uint8 if is_fp8 else BF16)
    k_cache, v_cache = pool.transpose(1, 2).split(128, dim=-1)
    q_scale, k_scale, v_scale = scalar(1.3), scalar([0.75, 0.2]), scalar(0.3)
    q, out, sinks = q[:57].to(q_dtype), poisoned(57, HEADS, 128, dtype=BF16), random.normal(HEADS, dtype=torch.float32)
    with launching("append_kv", "attention_decode", "attention_prefill", sms=2):
        vllm.reshape_and_cache_flash(k, v, k_cache, v_cache, slots, kv_cache_dtype, k_scale, v_scale)
        k_cache, v_cache = (cache.view(E4M3 if is_fp8 else BF16) for cache in (k_cache, v_cache))
        result, lse = vllm.flash_attn_varlen_func(
            q=q,
            k=k_cache,
            v=v_cache,
            out=out,
            cu_seqlens_q=indices([0, 56, 57, 57]),
            max_seqlen_q=56,
            seqused_k=indices(LENGTHS),
            max_seqlen_k=70,
            softmax_scale=0.05,
            causal=True,
            alibi_slopes=None,
            window_size=list(window),
            block_table=indices(TABLE),
            softcap=softcap,
            scheduler_metadata=None,
            fa_version=4,
            q_descale=q_scale.expand(3, 2),
            k_descale=k_scale.expand(3, 2),
            v_descale=v_scale.expand(3, 2),
            dynamic_causal=None,
            num_splits=0,
            s_aux=sinks,
            mask_mod=None,
            aux_tensors=None,
            return_softmax_lse=True,
        )
    assert result is out and lse.is_contiguous()

    keys, values = (cache.flatten(0, 1).double() for cache in (k_cache, v_cache))
    keys, values = (keys * k_scale[:, None], values * v_scale) if is_fp8 else (keys, values)
    for stored, new in ((keys, k), (values, v)):
        assert_rows_within(stored[slots], new[: len(slots)], BOUND[E4M3] if is_fp8 else 0)
    for token, seen in enumerate(causal([56, 1, 0])):
        seen = seen[-window[0] - 1 :] if window[0] >= 0 else seen
        own_keys, own_values = (part[seen].repeat_interleave(2, 1) for part in (keys, values))
        scores = torch.einsum("hd,khd->hk", q[token].double(), own_keys) * 0.05 * (1.3 if q_dtype is E4M3 else 1)
        scores = torch.cat((softcap * (scores / softcap).tanh() if softcap else scores, sinks[:, None]), 1)
        bound = BOUND[q_dtype if token < 56 else BF16]  # a prompt's probabilities have its queries' type
        assert_rows_within(out[token], torch.einsum("hk,khd->hd", scores.softmax(1)[:, :-1], own_values), bound)
        torch.testing.assert_close(lse[:, token], scores.logsumexp(1).float(), atol=LSE_BOUND, rtol=0)


def calls():
    """A good call of each drop-in, and the tensor that it would write."""
    zeros, out = torch.zeros(2, PAGE, 1, 576, dtype=BF16, device=DEVICE), poisoned(1, 1, 1, 512, dtype=BF16)
    q, table, one, heads = zeros[:1, :1], indices([[0]]), indices([1]), zeros[..., :512]
    sizes = dict(workspace_buffer=None, qk_nope_head_dim=128, kv_lora_rank=512, qk_rope_head_dim=64, max_seq_len=1)
    decode = dict(
        q=q, k_cache=zeros, block_table=table, cache_seqlens=one, head_dim_v=512, tile_scheduler_metadata=None
    )
    paged = dict(k=heads, v=heads, block_table=table, seqused_k=one, cu_seqlens_q=indices([0, 1]), max_seqlen_k=1)
    written = dict(slot_mapping=indices([0]), kv_cache_dtype="auto")
    return out, {
        trtllm: dict(query=q, kv_cache=zeros[:, :, 0], block_tables=table, seq_lens=one, out=out, **sizes),
        flashmla.flash_mla_with_kvcache: decode | {"out": out},
        sglang.flash_mla_with_kvcache: decode,
        flashmla.flash_mla_sparse_fwd: dict(q=q[0], kv=zeros[0], indices=table[None], sm_scale=1.0, out=out[0]),
        vllm.flash_attn_varlen_func: dict(q=heads[0, :1], max_seqlen_q=1, out=out[0], **paged),
        vllm.concat_and_cache_mla: dict(kv_c=heads[0], k_pe=q[0, ..., :64], kv_cache=zeros, scale=None, **written),
        vllm.reshape_and_cache_flash: dict(
            key=heads[0], value=heads[0], key_cache=out, value_cache=out, k_scale=None, v_scale=None, **written
        ),
    }


TENSOR = torch.zeros(1, device=DEVICE)
CODES = torch.zeros(2, PAGE, 1, 512, device=DEVICE).to(E4M3)
REFUSED = {
    trtllm: [
        {"qk_rope_head_dim": 32},
        {"qk_rope_head_dim": 0, "kv_lora_rank": 256},
        {"kv_lora_rank": 1024},
        {"skip_softmax_threshold_scale_factor": 0.1},
        {"uses_shared_paged_kv_idx": False},
        {"use_fp16_softmax": True},
        {"return_lse_base": None, "batch_invariant": True, "return_lse": True},
        {"kv_scale_format": "ue8m0_g32"},
        {"sparse_mla_top_k_lens": indices([1])},
        {"cp_rank": 1},
        {"return_lse_base": "10"},
        {"cp_world": 2},
        {"cp_rank": 1, "enable_dcp": True},
        {"sinks": [TENSOR], "return_lse": True},
        {"lse": TENSOR, "return_lse": True},
        {"block_tables": indices([[0], [0]]), "sparse_mla_top_k": 1},
    ],
    flashmla.flash_mla_with_kvcache: [
        {"head_dim_v": 448},
        {"extra_k_cache": TENSOR},
        {"k_cache": poisoned(2, 1, 2, 576, dtype=BF16)},
        {"causal": True, "indices": indices([[[0]]])},
        {"topk_length": indices([1])},
        {"attn_sink": TENSOR.expand(2)},
        {"k_cache": poisoned(2, PAGE, 1, 584)},
    ],
    sglang.flash_mla_with_kvcache: [{"kv_format": "V32_NO_ROPE"}, {"heads_per_group": 16}],
    flashmla.flash_mla_sparse_fwd: [{"d_v": 448}],
    vllm.flash_attn_varlen_func: [
        *({name: TENSOR} for name in ("q_v", "alibi_slopes", "output_scale", "dynamic_causal", "gather_kv_indices")),
        {"dropout_p": 0.1},
        {"mask_mod": print},
        {"cp_world_size": 2},
        {"cp_rank": 1},
        {"cp_tot_seqused_k": indices([1])},
        {"window_size": [3]},
        {"k_descale": TENSOR.repeat(2, 1), "k": CODES, "v": CODES},
    ],
    vllm.concat_and_cache_mla: [{"kv_cache_dtype": "fp8_ds_v4"}],
    vllm.reshape_and_cache_flash: [{"kv_cache_dtype": "fp8_per_token_head"}],
}


@pytest.mark.parametrize(
    ("function", "changes"),
    [pytest.param(call, each, id=f"{call.__name__}-{next(iter(each))}") for call in REFUSED for each in REFUSED[call]],
)
def test_an_option_that_cannot_be_honoured_raises_by_name(launching, function, changes):
    out, good = calls()
    with launching(), pytest.raises(ValueError, match=f"^{next(iter(changes))} "):
        function(**good[function] | changes)
    assert same_bits(out, poisoned(*out.shape, dtype=BF16))


@pytest.mark.parametrize("name", flashinfer.__all__)
def test_the_signature_is_that_of_the_installed_flashinfer(name):
    """Read from its source, since importing it needs packages that nothing else here does."""
    source = Path(importlib.util.find_spec("flashinfer").origin).parent / "mla" / "_core.py"
    (theirs,) = (node.args for node in ast.parse(source.read_text()).body if getattr(node, "name", "") == name)
    ours = getattr(flashinfer, name)
    assert [argument.arg for argument in theirs.args + theirs.kwonlyargs] == list(inspect.signature(ours).parameters)
    assert tuple(map(ast.literal_eval, theirs.defaults)) == ours.__defaults__
    assert list(map(ast.literal_eval, theirs.kw_defaults)) == list((ours.__kwdefaults__ or {}).values())
