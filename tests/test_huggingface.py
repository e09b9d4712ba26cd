"""Through `AttentionInterface`, the reference gives what each model's own eager attention does."""

import pytest
import torch
import transformers

from cute_kernels.nn import huggingface
from tests.accuracy import assert_rows_within
from tests.tiny_models import CONFIGS, logits, padding_mask, tiny_model

OURS = huggingface.register()


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize(
    ("spans", "steps"),
    [
        pytest.param([(0, 30), (0, 30)], [9, 19, 1, 1], id="whole"),
        pytest.param([(0, 30), (11, 30), (25, 30)], [9, 19, 1, 1], id="padded on the left"),
        pytest.param([(0, 30), (0, 17), (4, 9)], [30], id="padded on the right"),
    ],
)
def test_models_match_their_eager_attention(name, spans, steps):
    results, expected = (logits(tiny_model(name, way), padding_mask(30, *spans), steps) for way in (OURS, "eager"))
    assert_rows_within(results, expected, 2e-5)


def test_generate_gives_the_same_tokens():
    mask = padding_mask(8, (0, 8), (5, 8))
    results, expected = (
        tiny_model("gemma3", way).generate(mask * torch.arange(3, 11), attention_mask=mask, max_new_tokens=8)
        for way in (OURS, "eager")
    )
    assert torch.equal(results, expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"attention_mask": torch.tensor([[1] * 8 + [0] * 4 + [1] * 8])}, "padding inside a window"),
        ({"position_ids": torch.arange(20)[None] % 10, "use_cache": False}, "may pack sequences"),
        ({"attention_mask": torch.zeros(1, 1, 20, 20)}, "give the model a padding mask"),
        ({"output_attentions": True}, "output_attentions is set"),
    ],
)
def test_what_attention_cannot_express_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        tiny_model("gemma3", OURS)(torch.full((1, 20), 5), **arguments)


@pytest.mark.parametrize(("tokens", "padding"), [(1, 0), (6, 0), (6, 2)])
def test_a_static_cache_is_refused(tokens, padding):
    model, mask = tiny_model("gemma3", OURS), padding_mask(tokens, (padding, tokens))
    with pytest.raises(ValueError, match="use a DynamicCache"):
        model(mask * 5, attention_mask=mask, cache=transformers.StaticCache(model.config, max_cache_len=32))


def test_training_is_refused():
    with pytest.raises(ValueError, match="no gradient"):
        tiny_model("gemma3", OURS).train()(torch.full((1, 4), 5))


@pytest.mark.parametrize("padding", [0, 2])
def test_a_gradient_is_refused_in_evaluation_mode_too(padding):
    mask = padding_mask(4, (padding, 4))
    loss = tiny_model("gemma3", OURS)(mask * 5, attention_mask=mask).logits.sum()
    with pytest.raises(RuntimeError, match="no gradient"):
        loss.backward()
