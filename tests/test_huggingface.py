"""Through `AttentionInterface`, the reference gives what each model's own eager attention does."""

import copy

import pytest
import torch
import transformers

from cute_kernels.nn import huggingface
from cute_kernels.nn.padding import Padding
from cute_kernels.reference.cache import LARGEST, quantise
from tests.accuracy import assert_rows_within
from tests.mla_models import Model
from tests.tiny_models import CONFIGS, generated, logits, padding_mask, tiny_model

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


class RoundingCache(transformers.DynamicCache):
    """Holds, in fp32, the values that an 8-bit cache stands for."""

    def __init__(self, model, stored):
        super().__init__(config=model.config)
        self.stored = stored

    def update(self, k, v, *arguments, **options):
        scales = [new.abs().amax(-1, keepdim=True) / LARGEST[self.stored] for new in (k, v)]
        k, v = (quantise(new, scale, self.stored).float() * scale for new, scale in zip((k, v), scales, strict=True))
        return super().update(k, v, *arguments, **options)


PADDED = padding_mask(15, (0, 15), (11, 15))
E4M3 = torch.float8_e4m3fn
ONE_STEP = 2e-3  # a value on a rounding edge may fall to either side; rounding them all moves logits ten times as far


@pytest.mark.parametrize(
    ("name", "stored", "mask", "options"),
    [
        *((name, E4M3, PADDED, {}) for name in CONFIGS),
        pytest.param(
            "qwen3",
            torch.float8_e5m2,
            PADDED,
            {"max_new_tokens": 70},
            marks=pytest.mark.full,
            id="outgrowing its buffers",
        ),
        pytest.param("gemma3", E4M3, PADDED, {"num_beams": 3}, id="beams"),
        pytest.param("gemma3", torch.int8, PADDED, {"prefill_chunk_size": 4}, id="chunks"),
        pytest.param("gemma3", E4M3, PADDED[:1], {"prompt_lookup_num_tokens": 3, "max_new_tokens": 20}, id="drafts"),
    ],
)
def test_an_8_bit_cache_gives_eager_attention_on_rounded_keys(name, stored, mask, options):
    plain = tiny_model(name, "eager")
    result = generated(huggingface.enable(copy.deepcopy(plain), stored), mask, **options)
    expected = generated(plain, mask, cache=RoundingCache(plain, stored), **options)
    assert torch.equal(result.sequences, expected.sequences)
    assert_rows_within(torch.stack(result.logits), torch.stack(expected.logits), ONE_STEP)
    assert {layer.keys.dtype for layer in result.cache.layers if hasattr(layer, "keys")} == {stored}


@torch.no_grad()
def test_a_conversation_goes_on_in_its_cache_with_padding_between_the_turns():
    plain, mask = tiny_model("qwen3", "eager"), torch.cat((PADDED, PADDED.flip(0)), 1)
    results = []
    for model, cache in ((huggingface.enable(copy.deepcopy(plain)), None), (plain, RoundingCache(plain, E4M3))):
        cache = model(PADDED * torch.arange(3, 18), attention_mask=PADDED, cache=cache).cache
        results.append(torch.stack(generated(model, mask, cache=copy.deepcopy(cache)).logits))
    assert_rows_within(*results, ONE_STEP)


def test_a_decode_step_copies_no_keys_and_reads_its_mask_once(monkeypatch):
    model, cache = huggingface.enable(tiny_model("qwen3", "eager")), transformers.DynamicCache()
    model(PADDED[:, :-1] * 5, attention_mask=PADDED[:, :-1], cache=cache)
    addresses, seen, ragged = [layer.keys.data_ptr() for layer in cache.layers], [], Padding.ragged
    monkeypatch.setattr(Padding, "ragged", lambda *call: seen.append((call[0], ragged(*call))) or seen[-1][1])
    model(PADDED[:, -1:] * 5, attention_mask=PADDED, cache=cache)
    assert [keys.k.data_ptr() for _, keys in seen] == addresses and seen[0][0] is seen[1][0]


def test_the_cache_is_the_models_own_again_after_a_switch_back():
    model = huggingface.enable(huggingface.enable(tiny_model("qwen3", "eager")), None)
    assert generated(model, PADDED).cache.layers[0].keys.dtype == torch.float32
    huggingface.enable(model).set_attn_implementation("sdpa")
    assert generated(model, PADDED).cache.layers[0].keys.dtype == torch.float32


def test_what_has_no_8_bit_cache_is_refused():
    model = tiny_model("qwen3", "eager")
    filled = model(PADDED).cache
    with pytest.raises(ValueError, match=r"already holds torch\.float32 keys"):
        huggingface.enable(model)(PADDED, cache=filled)
    with pytest.raises(ValueError, match="StaticLayer, which has no 8-bit form"):
        generated(model, PADDED, cache_implementation="static")
    with pytest.raises(TypeError, match="cache_dtype is 'fp8'"):
        huggingface.enable(model, "fp8")
    with pytest.raises(ValueError, match="use MlaAttention"):
        huggingface.enable(Model().model)
    with pytest.raises(ValueError, match="AttentionInterface"):
        huggingface.enable(transformers.BloomModel(transformers.BloomConfig(vocab_size=8)))
