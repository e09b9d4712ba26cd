"""`huggingface.enable`: a model on our attention and an 8-bit cache, through transformers' own `generate`."""

import copy

import pytest
import torch
import transformers

from cute_kernels.nn import huggingface, mla_attention, scaled_rows
from tests.helpers.accuracy import BOUND, assert_rows_within
from tests.helpers.indexers import breaking_near_ties, scoring_in_e4m3
from tests.helpers.tiny_models import LeaningCache, RoundingCache, generated, logits, padding_mask, tiny_model
from tests.kernels.attention_cases import E4M3
from tests.kernels.cases import BF16, DEVICE, also

LAYER = ("append_kv", "attention_decode")
STATIC = {"cache_implementation": "static", "disable_compile": True}


@pytest.mark.parametrize(
    "mask",
    [
        padding_mask(6, (0, 6), (4, 6)),
        also(torch.tensor([[1, 1, 0, 0, 1, 1], [0, 1, 1, 1, 1, 1]])),
    ],
    ids=["padded on the left", "and within"],
)
def test_generate_on_a_padded_batch(launching, mask):
    """Every layer's attention is held to transformers' eager one, on the cache that the kernels wrote."""
    model, checked = huggingface.enable(tiny_model("qwen3", "eager", DEVICE).to(BF16)), []
    eager = transformers.models.qwen3.modeling_qwen3.eager_attention_forward

    def check(module, q, k, v, ours, **options):
        out, _ = huggingface.attention_forward(module, q, k, v, ours, **options)
        is_key = torch.nn.functional.pad(mask, (0, k.shape[2] - mask.shape[1]), value=1).bool().to(DEVICE)
        seen = is_key[:, None, None] & is_key.new_ones(k.shape[2], k.shape[2]).tril()[-q.shape[2] :]
        assert k.dtype == v.dtype == E4M3
        k, v = (codes.float() * scale for codes, scale in map(scaled_rows.split, (k, v)))
        expected, _ = eager(module, q.float(), k, v, torch.where(seen, 0, -1e30), options["scaling"])
        is_real = seen[:, 0, :, -q.shape[2] :].diagonal(dim1=1, dim2=2)
        assert_rows_within(out[is_real], expected[is_real], BOUND[BF16])
        checked.append(module.layer_idx)
        return out, None

    transformers.AttentionInterface.register(huggingface.NAME, check)
    try:
        with launching(*LAYER * 4, sms=4, reads_on_host=True):
            first = generated(model, mask, max_new_tokens=2).logits[0]
    finally:
        huggingface.register()
    assert checked == [0, 1] * 2
    plain = tiny_model("qwen3", "eager", DEVICE)
    assert_rows_within(first, generated(plain, mask).logits[0], BOUND[E4M3])


@pytest.mark.parametrize("options", [{}, also(STATIC)], ids=["dynamic", "static"])
def test_an_mla_model_generates_on_the_fused_layer(launching, options):
    """The oracle has the same bf16 weights."""
    sizes = dict(num_hidden_layers=1, hidden_size=256, num_attention_heads=4, num_key_value_heads=4)
    plain, mask = tiny_model("deepseek_v3", "eager", DEVICE, **sizes), padding_mask(5, (0, 5), (3, 5))
    model = huggingface.enable(copy.deepcopy(plain).to(BF16))
    layer = ("mla_prolog_down", "mla_prolog_up", "mla_decode", "linear", "linear")
    options = options | {"max_new_tokens": 2}
    with launching(*layer * 2, sms=4, reads_on_host=True):
        result = generated(model, mask, **options)
    plain.load_state_dict(model.state_dict())
    expected = generated(plain, mask, cache=RoundingCache(plain), max_new_tokens=2)
    assert torch.equal(result.sequences, expected.sequences)
    assert_rows_within(torch.stack(result.logits), torch.stack(expected.logits), BOUND[E4M3])


@pytest.mark.parametrize(("name", "layers", "is_static"), [("glm_moe_dsa", 2, False), also("deepseek_v32", 1, True)])
def test_a_sparse_model_selects_and_attends_past_topk(launching, monkeypatch, name, layers, is_static):
    """A padded prompt and two decode steps. GLM-5's second layer shares the first's selection."""
    plain = tiny_model(name, "eager", DEVICE, num_hidden_layers=layers, hidden_size=256)
    model = huggingface.enable(copy.deepcopy(plain).to(BF16))
    plain.load_state_dict(model.state_dict())
    scoring_in_e4m3(plain)
    mask, steps = padding_mask(16, (0, 16), (7, 16)), [14, 1, 1]

    chosen, select = [], mla_attention.select_keys
    monkeypatch.setattr(mla_attention, "select_keys", lambda *a, **o: chosen.append(select(*a, **o)) or chosen[-1])
    written, project = [], mla_attention.MlaAttention._project_and_choose

    def keeping_latents(layer, x, w, step, cache, *rest):
        queries = project(layer, x, w, step, cache, *rest)
        written.append(cache.read(step.slots.flatten().clamp_min(0))[0])
        return queries

    monkeypatch.setattr(mla_attention.MlaAttention, "_project_and_choose", keeping_latents)
    prolog, attention = ("mla_prolog_down", "mla_prolog_up"), ("mla_decode", "linear", "linear")
    shared = [f"{name}_beside_linear" for name in prolog]
    step = (*shared, "index_finish", "index_scores", "select_keys", *attention, *(prolog + attention) * (layers - 1))
    with launching(*step * len(steps), sms=2, reads_on_host=True):
        result = logits(model, mask, steps, transformers.StaticCache(model.config, 20) if is_static else None)

    positions = [(slots % 64).where(slots >= 0, -1) for slots, _ in chosen]  # a sequence's start on a page
    is_real = mask[:, : steps[0]].bool().to(DEVICE)
    prompt = positions[0].new_full((*is_real.shape, 8), -1)
    prompt[is_real] = positions[0][: is_real.sum()]
    for layer, rows in enumerate(written[:layers]):
        written[layer] = rows.new_zeros(*is_real.shape, 512).index_put((is_real,), rows[: is_real.sum()])
    with breaking_near_ties(plain, [prompt, *positions[1:]], margin=4 * BOUND[BF16]):
        expected = logits(plain, mask, steps, LeaningCache(plain, written, margin=BOUND[BF16]))
    assert_rows_within(result, expected, BOUND[E4M3])

    # The same margin does not excuse a wrong selection, here that of the lowest scores.
    plain.model.layers[0].self_attn.indexer.weights_proj.weight.data.neg_()
    with breaking_near_ties(plain, [prompt, *positions[1:]], margin=4 * BOUND[BF16]), pytest.raises(AssertionError):
        assert_rows_within(result, logits(plain, mask, steps, RoundingCache(plain)), 5 * BOUND[E4M3])


@pytest.mark.full
def test_a_static_cache_with_windows_gives_what_a_dynamic_one_does(launching):
    model, mask = huggingface.enable(tiny_model("gemma2", "eager", DEVICE).to(BF16)), padding_mask(12, (0, 12), (7, 12))
    results = []
    for options in ({}, STATIC):
        with launching(*LAYER * 4, sms=4, reads_on_host=True):
            results.append(torch.stack(generated(model, mask, max_new_tokens=2, **options).logits))
    assert_rows_within(*results, BOUND[BF16])
