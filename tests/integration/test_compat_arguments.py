"""Each argument of a drop-in is honoured, refused, or known to change no result. These run the reference."""

import ast
import inspect
import math

import pytest
import torch

from cute_kernels.compat import flashinfer, flashmla, sglang, vllm
from tests.helpers.accuracy import Random, assert_rows_within

trtllm = flashinfer.trtllm_batch_decode_with_kv_cache_mla
SCHEDULES = {"num_splits", "is_fp8_kvcache"}  # the second only repeats the cache's type
UNUSED = {
    trtllm: {
        *("workspace_buffer", "multi_ctas_kv_counter_buffer"),
        *("qk_nope_head_dim", "max_seq_len", "enable_pdl", "is_var_seq", "cute_dsl_impl"),  # these choose its kernel
    },
    flashinfer.trtllm_batch_decode_sparse_mla_dsv4: {
        *("workspace_buffer", "multi_ctas_kv_counter_buffer", "remapped_sparse_indices_buffer"),
        *("enable_pdl", "hca_use_persistent"),
    },
    flashinfer.nvfp4_sparse_mla_decode: {"num_ctas_per_token"},
    flashmla.flash_mla_with_kvcache: SCHEDULES,
    flashmla.flash_mla_sparse_fwd: set(),
    sglang.flash_mla_with_kvcache: SCHEDULES,
    sglang.flash_mla_sparse_fwd: set(),
    vllm.concat_and_cache_mla: set(),
    vllm.reshape_and_cache_flash: set(),
    vllm.flash_attn_varlen_func: {
        *("max_seqlen_k", "scheduler_metadata", "fa_version"),
        "deterministic",  # of the gradient
        "aux_tensor_leading_dims",  # of aux_tensors, which are refused
    },
}


@pytest.mark.parametrize("function", UNUSED, ids=lambda function: f"{function.__module__}.{function.__name__}")
def test_only_hints_and_workspaces_go_unread(function):
    read = {node.id for node in ast.walk(ast.parse(inspect.getsource(function))) if isinstance(node, ast.Name)}
    assert set(inspect.signature(function).parameters) - read == UNUSED[function]


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize(
    ("causal", "window_size", "left", "right"),
    [
        (False, [3, 2], 3, 2),
        (False, (3, -1), 3, math.inf),
        (False, (-2, 1), math.inf, 1),
        (False, (-1, 0), math.inf, 0),
        (False, (-1, -1), math.inf, math.inf),
        (True, (3, 2), 3, 0),
        (True, (0, -1), 0, 0),
        (True, None, math.inf, 0),
    ],
)
def test_a_window_has_flash_attentions_meaning(causal, window_size, left, right):
    q, k, v = (Random(seed, torch.float32).normal(tokens, 1, 64) for seed, tokens in enumerate((6, 15, 15)))
    out = vllm.flash_attn_varlen_func(
        q, k, v, 6, ints([0, 6]), 15, ints([0, 15]), causal=causal, window_size=window_size
    )
    ahead = torch.arange(15) - torch.arange(9, 15)[:, None]
    scores = (q[:, 0] @ k[:, 0].T / 8).masked_fill((ahead < -left) | (ahead > right), -math.inf)
    assert_rows_within(out[:, 0], scores.softmax(1) @ v[:, 0], 1e-5)


E4M3 = torch.float8_e4m3fn


@pytest.mark.parametrize(
    ("stored", "q_descale", "q_dtype"),
    [
        (E4M3, torch.tensor(0.5).expand(1, 2), E4M3),
        (E4M3, torch.tensor([[0.5, 1.5]]), E4M3),
        (E4M3, torch.tensor(0.5).bfloat16().expand(1, 2), E4M3),
        (torch.float8_e5m2, torch.tensor(0.5).expand(1, 2), torch.bfloat16),
    ],
)
def test_e4m3_queries_stay_so_on_an_e4m3_cache(monkeypatch, stored, q_descale, q_dtype):
    seen, attention = [], vllm.attention
    monkeypatch.setattr(vllm, "attention", lambda q, *rest, **given: seen.append(q) or attention(q, *rest, **given))
    q, k, v = (
        Random(seed, torch.float32).normal(9, 2, 64).to(dtype) for seed, dtype in enumerate((E4M3, stored, stored))
    )
    k_descale = torch.tensor([[2.0, 0.75]])
    out = vllm.flash_attn_varlen_func(
        q, k, v, 9, ints([0, 9]), 9, ints([0, 9]), q_descale=q_descale, k_descale=k_descale
    )
    scores = torch.einsum("qhd,khd->hqk", q.float(), k.float()) * (q_descale * k_descale).view(2, 1, 1) / 8
    assert_rows_within(out, torch.einsum("hqk,khd->qhd", scores.softmax(2), v.float()), 1e-2)
    assert [each.dtype for each in seen] == [q_dtype]


Q = Random(0).normal(2, 2, 4, 576, dtype=torch.bfloat16)
POOL = Random(1).normal(2, 16, 576, dtype=torch.bfloat16)
TABLE, LENGTHS = ints([[0], [1]]), ints([3, 2])
SELECTED = ints([[[5, 1, 9, 30]] * 2] * 2)


def flash_attn(**options):
    return vllm.flash_attn_varlen_func(*[Q[0, ..., :64]] * 3, 2, ints([0, 2]), 2, ints([0, 2]), **options)


def flash_mla(metadata=None, module=flashmla, **options):
    return module.flash_mla_with_kvcache(Q, POOL[:, :, None], TABLE, LENGTHS, 512, metadata, **options)


def flashinfer_mla(table=TABLE, lengths=LENGTHS, pool=POOL, **options):
    return trtllm(Q, pool, None, 128, 512, 64, table, lengths, 16, bmm1_scale=0.05, **options)


def schedule(parts):
    return flashmla.FlashMLASchedMeta(tile_scheduler_metadata=torch.zeros(parts, 8, dtype=torch.int32))


DCP = {"enable_dcp": True, "cp_world": 2, "causal_seqlens_kv_global": LENGTHS}


@pytest.mark.parametrize(
    ("call", "options", "is_invariant"),
    [
        (flash_attn, {"num_splits": 1}, True),
        (flash_attn, {"num_splits": 32}, False),
        (flash_attn, {}, False),
        (flash_mla, {"enable_batch_invariant": True}, True),
        (flash_mla, {"enable_batch_invariant": True, "indices": SELECTED}, True),
        (flash_mla, {"metadata": schedule(1)}, True),
        (flash_mla, {"metadata": schedule(132)}, False),
        (flash_mla, {"metadata": flashmla.get_mla_metadata()[0]}, False),
        (flash_mla, {"metadata": sglang.get_mla_metadata(LENGTHS)[0], "module": sglang}, False),
        (flashinfer_mla, {"batch_invariant": True}, True),
        (flashinfer_mla, {"batch_invariant": True, **DCP}, True),
        (flashinfer_mla, {"batch_invariant": True, "table": SELECTED, "sparse_mla_top_k": 4}, True),
        (flashinfer_mla, {}, False),
    ],
)
def test_each_engines_way_of_asking_for_invariance_reaches_the_operator(monkeypatch, call, options, is_invariant):
    asked = []

    def recording(operator):
        return lambda *arguments, **given: asked.append(given["batch_invariant"]) or operator(*arguments, **given)

    for module in (vllm, flashmla, flashinfer):
        for name in {"attention", "mla_decode", "sparse_mla"} & set(vars(module)):
            monkeypatch.setattr(module, name, recording(getattr(module, name)))
    call(**options)
    assert asked == [is_invariant]


@pytest.mark.parametrize(
    ("lengths", "options", "counts"),
    [
        (LENGTHS, {}, [2, 3, 1, 2]),
        (LENGTHS, {"batch_invariant": True}, [4] * 4),
        (LENGTHS, {"backend": "sparse"}, [4] * 4),
        (ints([[1, 4], [3, 2]]), {"backend": "sparse"}, [1, 4, 3, 2]),
        (ints([1, 4, 3, 2]), {"backend": "sparse"}, [1, 4, 3, 2]),
    ],
)
def test_flashinfers_sparse_kernels_each_read_seq_lens_their_own_way(lengths, options, counts):
    out = flashinfer_mla(SELECTED, lengths, sparse_mla_top_k=4, **options)
    for token, count in enumerate(counts):
        rows = POOL.flatten(0, 1)[SELECTED[0, 0, :count]].float()
        expected = (Q.flatten(0, 1)[token].float() @ rows.T * 0.05).softmax(1) @ rows[:, :512]
        assert_rows_within(out.flatten(0, 1)[token], expected, 1e-2)
