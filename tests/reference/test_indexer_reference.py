"""The indexer's reference against transformers, and the bytes of its cache."""

import math

import pytest
import torch

import cute_kernels as ck
from cute_kernels import reference
from cute_kernels.formats import INDEX_FORMATS
from cute_kernels.nn import MlaAttention
from cute_kernels.reference.indexer import index_scores, selection_errors
from tests.helpers.accuracy import Random
from tests.helpers.mla_models import HIDDEN, Model

TOKENS, TOPK = 80, 16


@pytest.mark.parametrize("hadamard", [False, True])
@pytest.mark.parametrize("family", ["deepseek_v32", "glm_moe_dsa"])
def test_unquantised_scores_choose_what_transformers_does(family, hadamard):
    model = Model(family, heads=2, index_topk=TOPK, index_n_heads=24)
    x, attention, indexer = Random(1, torch.float32).normal(TOKENS, HIDDEN), model.attention, model.attention.indexer
    model(x)
    layer = MlaAttention.from_huggingface(attention).allocate_cache(2)
    step = layer.plan(torch.tensor([[0, 1]]), torch.tensor([TOKENS]), tokens=TOKENS)
    q, weights, k = reference.index_prolog(
        x,
        attention.q_a_layernorm(attention.q_a_proj(x)),
        *(module.weight.T for module in (indexer.wq_b, indexer.wk, indexer.weights_proj)),
        indexer.k_norm.weight,
        indexer.k_norm.bias,
        step.cos[0],
        step.sin[0],
        interleaved=family == "glm_moe_dsa",
        hadamard=hadamard,
    )
    scores = torch.einsum("th,thk->tk", weights, (q @ k.T).relu())
    assert (weights < 0).any()
    for token, chosen in enumerate(model.selected):
        best = scores[token, : token + 1].topk(min(token + 1, TOPK)).indices
        assert set(best.tolist()) == set(chosen.tolist()) - {-1}


def test_the_hadamard_matrix_is_sylvesters():
    x, zeros = torch.ones(1, 8), torch.zeros(8, 128)
    beta = torch.eye(128)[77]
    arguments = (x, x, zeros, zeros, zeros[:, :1], zeros[0], beta, torch.ones(1, 32), torch.zeros(1, 32))
    _, _, k = reference.index_prolog(*arguments, hadamard=True)
    signs = torch.tensor([(-1.0) ** (channel & 77).bit_count() for channel in range(128)])
    torch.testing.assert_close(k[0], signs / math.sqrt(128))


# The key is 3, -1.5, then zeros up to a last channel of 0.25.
@pytest.mark.parametrize(
    ("format", "first", "last", "scales"),
    [
        ("fp8", [0x7C, 0xF4], 0x60, [0, 0, 0, 0x3C]),
        ("fp8_ue8m0", [0x7C, 0xF4], 0x60, [120] * 4),
        ("mxfp4", [0xD7], 0x60, [126, 1, 1, 123]),
    ],
)
def test_a_page_holds_its_codes_and_then_its_scales(format, first, last, scales):
    size = INDEX_FORMATS[format].code_bytes
    pool = torch.full((2, 4, 1, size + 4), 0xFF, dtype=torch.uint8)
    keys, key = ck.IndexCache.wrap(pool, format), torch.tensor([[3, -1.5, *[0] * 125, 0.25]])
    keys.write(torch.tensor([6, 8, -1]), key.expand(3, 128))
    expected = torch.full((2, 4 * (size + 4)), 0xFF, dtype=torch.uint8)
    expected[1, 2 * size : 3 * size] = torch.tensor([*first, *[0] * (size - len(first) - 1), last])
    expected[1, 4 * size + 8 : 4 * size + 12] = torch.tensor(scales)
    assert torch.equal(pool.flatten(1), expected) and torch.equal(keys.read(torch.tensor([6])), key)


def rising():
    """Two tokens, of whose five and six keys each later one scores higher. Position 0 is slot 4."""
    keys = ck.IndexCache.allocate(2, 4, "fp8")
    keys.write(torch.tensor([4, 5, 6, 7, 0, 1]), torch.arange(1.0, 7)[:, None].expand(6, 128))
    return torch.ones(1, 2, 1, 128), torch.ones(1, 2, 1), keys, torch.tensor([[1, 0]]), torch.tensor([6])


@pytest.mark.parametrize(
    ("weight", "topk", "slots"),
    [
        (1, 2, [[7, 0], [0, 1]]),
        (-1, 2, [[4, 5], [4, 5]]),
        (0, 1, [[4], [4]]),
        (1, 6, [[4, 5, 6, 7, 0, -1], [4, 5, 6, 7, 0, 1]]),
    ],
)
def test_slots_follow_their_positions(weight, topk, slots):
    q, weights, *cache = rising()
    chosen, counts = ck.select_keys(q, weights * weight, *cache, topk=topk)
    assert chosen.tolist() == [slots] and counts.tolist() == [[min(5, topk), min(6, topk)]]


@pytest.mark.parametrize(
    ("second", "count", "error"),
    [([0, 1], 2, 0), ([7, 1], 2, 1 / 6), ([1, 0], 2, math.inf), ([1, 1], 2, math.inf), ([0, 1], 1, math.inf)],
)
def test_the_measure_of_a_selection_finds_wrong_keys_orders_and_counts(second, count, error):
    errors = selection_errors(torch.tensor([[7, 0], second]), torch.tensor([2, count]), index_scores(*rising()))
    assert errors.tolist() == pytest.approx([0, error])
