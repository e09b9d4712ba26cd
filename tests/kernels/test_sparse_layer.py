"""`MlaAttention` runs DeepSeek-V3.2 and GLM-5 with their own indexer, and matches transformers past topk.

transformers scores unquantised keys, so near a tie it may choose another key than the FP8 cache does. The choice and
the attention are therefore held to it apart: the first by its scores, and the second on the layer's own choice.
"""

import contextlib
import sys

import pytest
import torch

from cute_kernels.nn import MlaAttention
from tests.helpers.accuracy import BOUND, Random, assert_rows_within
from tests.helpers.mla_models import HIDDEN, Model
from tests.kernels.audit import NoHostReads
from tests.kernels.cases import BF16, DEVICE, also, indices

TOPK, PROMPT, STEPS = 12, 20, 2
TABLE = [[3, 1], [0, 2]]


def model_of(family, **changes):
    return Model(family, heads=2, index_topk=TOPK, index_n_heads=8, **changes)


def serve(layer, x):
    """Two requests of x's tokens, the second without its first five: a ragged prompt, and then decode steps.

    Returns each one's outputs, and the positions that its tokens attended to.
    """
    table, requests = indices(TABLE), (x, x[5:])
    prompts = [len(request) - STEPS for request in requests]
    starts = indices([0, prompts[0], sum(prompts)])
    steps = [layer.plan(table, indices(prompts), tokens=sum(prompts), cu_seqlens_q=starts)]
    inputs = [torch.cat([request[:-STEPS] for request in requests])]
    for i in range(STEPS):
        steps.append(layer.plan(table, indices(prompts) + i + 1, tokens=1))
        inputs.append(x[None, None, PROMPT + i].expand(2, 1, -1).contiguous())
    outputs = [layer(tokens, step) for tokens, step in zip(inputs, steps, strict=True)]

    def by_request(parts):
        prompt, *decoded = parts
        return [torch.cat((own, *(each[i] for each in decoded))) for i, own in enumerate(prompt.split(prompts))]

    slots = by_request([step.chosen[0] for step in steps])
    positions = [
        ((each // 16 == row[1]) * 16 + each % 16).where(each >= 0, -1) for each, row in zip(slots, TABLE, strict=True)
    ]
    return zip(requests, by_request(outputs), positions, strict=True)


def with_choice(model, x, positions):
    """transformers' output if its indexer had chosen these."""
    with model.attention.indexer.register_forward_hook(lambda *_: positions[None].cpu().int()):
        return model(x)


@pytest.mark.parametrize("on_kernels", [False, also(True)], ids=["reference", "kernels"])
@pytest.mark.parametrize(
    ("family", "blocks"), [("deepseek_v32", False), ("glm_moe_dsa", False), ("deepseek_v32", True)]
)
def test_a_prompt_and_decode_steps_past_topk(kernels, family, blocks, on_kernels, monkeypatch):
    model = model_of(family)
    tensors = model.attention.state_dict()
    if blocks:
        indexer = model.attention.indexer
        vars(model.attention).update({"indexer.wq_b": indexer.wq_b, "indexer.wk": indexer.wk})
        tensors = model.quantise(modules=("indexer.wq_b", "indexer.wk"))
    layer = MlaAttention(model.config, tensors, dtype=BF16, device=DEVICE).allocate_cache(4, 16, "auto")
    layer.index_cache.pool.fill_(0xFF)
    x = Random(1, BF16, DEVICE).normal(PROMPT + STEPS, HIDDEN)
    with contextlib.ExitStack() as stack:
        if on_kernels:
            stack.enter_context(kernels(sms=2))
            stack.enter_context(NoHostReads())
        served = list(serve(layer, x))

    module, scored = sys.modules[type(model.attention).__module__], []
    select = module.select_indexer_tokens
    monkeypatch.setattr(module, "select_indexer_tokens", lambda *a, **k: scored.append(a[0].clone()) or select(*a, **k))
    for tokens, y, positions in served:
        assert_rows_within(y, with_choice(model, tokens, positions), BOUND[BF16])
        for token, (scores, chosen) in enumerate(zip(scored[-1][0], positions.cpu(), strict=True)):
            seen = scores[: token + 1]
            is_chosen = torch.isin(torch.arange(token + 1), chosen)
            assert is_chosen.sum() == (chosen >= 0).sum() == min(token + 1, TOPK)
            assert (seen[~is_chosen] - seen[is_chosen].min() <= BOUND[torch.float8_e4m3fn] * seen.abs().max()).all()


def test_a_shared_layer_attends_to_what_the_last_indexer_chose():
    model = model_of("glm_moe_dsa", num_hidden_layers=2, indexer_types=["full", "shared"])
    tensors = model.attention.state_dict()
    without = {name: tensor for name, tensor in tensors.items() if not name.startswith("indexer.")}
    full, shared = (MlaAttention(model.config, each).allocate_cache(2, 16) for each in (tensors, without))
    x = Random(1, torch.float32).normal(1, PROMPT, HIDDEN)
    step = full.plan(torch.tensor([[1, 0]]), torch.tensor([PROMPT]), tokens=PROMPT)
    with pytest.raises(ValueError, match="first run the layer that has the indexer"):
        shared(x, step)
    assert torch.equal(full(x, step), shared(x, step)) and shared.index_cache is None


def test_keys_are_written_while_the_table_is_short_and_in_a_padded_batch():
    model = Model("deepseek_v32", heads=2, index_topk=16, index_n_heads=8)
    whole, stepped = (MlaAttention.from_huggingface(model.attention).allocate_cache(2, 16) for _ in range(2))
    x, table = Random(1, torch.float32).normal(1, 24, HIDDEN), torch.tensor([[1, 0]])
    expected = whole(x, whole.plan(table, torch.tensor([24]), tokens=24))
    stepped(x[:, :16], stepped.plan(table[:, :1], torch.tensor([16]), tokens=16))
    mask = torch.tensor([[1] * 16 + [0] + [1] * 8])
    y = stepped(x[:, 15:], stepped.plan(table, attention_mask=mask, tokens=9))
    assert_rows_within(y[:, 1:], expected[:, 16:], 1e-4)


def test_an_index_cache_of_other_pages_is_refused():
    layer = MlaAttention.from_huggingface(model_of("deepseek_v32").attention).allocate_cache(2, 16)
    layer.index_cache = type(layer.index_cache).allocate(1, 32, "fp8")
    with pytest.raises(ValueError, match="they share a block table"):
        layer(torch.zeros(1, 1, HIDDEN), layer.plan(torch.tensor([[1, 0]]), torch.tensor([1]), tokens=1))
