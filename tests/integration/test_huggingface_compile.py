"""An enabled model is one graph, which gives what eager calls do and copies no static cache."""

import pytest
import torch
import transformers
from torch._dynamo.testing import CompileCounterWithBackend

from cute_kernels import reference
from cute_kernels.nn import huggingface
from tests.helpers.accuracy import assert_rows_within
from tests.helpers.tiny_models import generated, logits, padding_mask, tiny_model

PADDED = padding_mask(9, (0, 9), (5, 9))
ONE_STEP = 5e-3  # a compiled projection may round a value to the other side of an 8-bit edge
full = pytest.mark.full


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch._dynamo.reset()


def enabled(name, **changes):
    return huggingface.enable(tiny_model(name, "eager", **changes))


def compiled(model, backend="aot_eager"):
    model.forward = torch.compile(model.forward, fullgraph=True, backend=backend)
    return model


@pytest.mark.parametrize(
    ("name", "backend", "options"),
    [
        ("qwen3", "eager", {}),
        ("deepseek_v3", "eager", {}),
        ("deepseek_v32", "eager", {}),
        pytest.param("deepseek_v32", "inductor", {}, marks=full),
        pytest.param("deepseek_v32", "aot_eager", {"prefill_chunk_size": 3}, marks=full),
        pytest.param("qwen3", "inductor", {}, marks=full),
        pytest.param("deepseek_v3", "inductor", {}, marks=full),
        pytest.param("qwen3", "aot_eager", {"prefill_chunk_size": 3}, marks=full),
        pytest.param("deepseek_v3", "aot_eager", {"prefill_chunk_size": 3}, marks=full),
    ],
)
def test_generate_decodes_in_one_graph_on_the_static_cache_itself(monkeypatch, name, backend, options):
    model = enabled(name, num_hidden_layers=1)
    expected = generated(model, PADDED, max_new_tokens=4)

    read = []  # where the cache was that each call of attention read
    if name == "qwen3":
        attend = reference.attention
        monkeypatch.setattr(reference, "attention", lambda q, k, *a, **o: read.append(k) or attend(q, k, *a, **o))
    elif name == "deepseek_v32":
        select = reference.select_keys
        monkeypatch.setattr(reference, "select_keys", lambda *a, **o: read.append(a[2].pool) or select(*a, **o))
    else:
        attend = reference.mla_decode
        monkeypatch.setattr(reference, "mla_decode", lambda *a, **o: read.append(a[2].latent) or attend(*a, **o))
    counter = CompileCounterWithBackend(backend)
    config = transformers.CompileConfig(
        fullgraph=True, backend=lambda *graph: counter(*graph), mode=None
    )  # it is copied
    config._compile_all_devices = True
    result = generated(model, PADDED, max_new_tokens=4, cache_implementation="static", compile_config=config, **options)

    assert_rows_within(torch.stack(result.logits), torch.stack(expected.logits), ONE_STEP)
    assert counter.frame_count == (2 if options else 1)
    if backend != "aot_eager":  # which copies whatever a graph writes
        (layer,) = result.cache.layers
        held = layer.compressed_states["indexer"] if name == "deepseek_v32" else layer.keys
        assert [keys.data_ptr() for keys in read] == [held.data_ptr()] * 4


@pytest.mark.parametrize(
    ("name", "is_static", "backend"),
    [
        *(
            pytest.param(name, is_static, "aot_eager", marks=full)
            for name in ("gemma3", "llama4", "deepseek_v3", "deepseek_v2_lite", "glm_moe_dsa")
            for is_static in (True, False)
        ),
        pytest.param("gemma3", False, "inductor", marks=full),
        pytest.param("deepseek_v3", False, "inductor", marks=full),
        pytest.param("glm_moe_dsa", False, "inductor", marks=full),
    ],
)
def test_a_graph_may_make_its_own_masks_and_fill_its_own_cache(name, is_static, backend):
    mask, steps = padding_mask(16, (0, 16), (5, 16)), [15, 1]
    model = enabled(name)
    expected = logits(model, mask, steps)
    cache = transformers.StaticCache(model.config, 20) if is_static else None
    assert_rows_within(logits(compiled(model, backend), mask, steps, cache), expected, ONE_STEP)


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        ({"attention_mask": PADDED}, {"attention_mask": PADDED ^ (torch.arange(9) == 7)}, "between real tokens"),
        pytest.param(
            {"position_ids": torch.arange(9)[None]}, {"position_ids": torch.arange(9)[None] % 5}, "may pack", marks=full
        ),
    ],
)
@torch.no_grad()
def test_a_graph_asserts_what_it_cannot_read(good, bad, message):
    model = enabled("qwen3", num_hidden_layers=1)
    expected = model(PADDED * 5, use_cache=False, **good).logits
    assert torch.equal(compiled(model, "eager")(PADDED * 5, use_cache=False, **good).logits, expected)
    with pytest.raises(RuntimeError, match=message):
        model(PADDED * 5, use_cache=False, **bad)


@full
@pytest.mark.parametrize("name", ["qwen3", "deepseek_v3"])
def test_a_graph_that_tracks_gradients_runs_forwards_and_refuses_to_run_backwards(name):
    model = enabled(name)
    expected = model(PADDED * 5, use_cache=False).logits
    result = compiled(model)(PADDED * 5, use_cache=False).logits
    assert_rows_within(result.detach(), expected.detach(), ONE_STEP)
    with pytest.raises(RuntimeError, match="no gradient"):
        result.sum().backward()


@full
def test_a_graph_sees_weights_that_are_loaded_later():
    model, other = compiled(enabled("deepseek_v3"), "eager"), enabled("deepseek_v3")
    logits(model, PADDED, [9])
    with torch.no_grad():
        other.model.layers[0].self_attn.o_proj.weight.neg_()
    model.load_state_dict(other.state_dict())
    assert_rows_within(logits(model, PADDED, [9]), logits(other, PADDED, [9]), ONE_STEP)
