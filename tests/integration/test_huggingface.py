"""Through `AttentionInterface`, the reference gives what each model's own eager attention does."""

import collections
import copy
from random import Random as Chooser

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.cache_utils import LinearAttentionAndSlidingWindowAttentionLayer
from transformers.masking_utils import create_causal_mask, sliding_window_overlay

import ptxcheck
from cute_kernels.nn import huggingface, scaled_rows
from cute_kernels.nn.huggingface import mask as our_masks
from cute_kernels.nn.huggingface.cache import quantise_layer
from cute_kernels.nn.mask_pattern import Pattern
from cute_kernels.nn.padding import Padding
from tests.helpers.accuracy import BOUND, Random, assert_rows_within
from tests.helpers.tiny_models import CONFIGS, RoundingCache, generated, logits, padding_mask, randomised, tiny_model

OURS = huggingface.register()
CAUSAL = torch.ones(1, 1, 20, 20, dtype=torch.bool).tril()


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
        ({"attention_mask": torch.tensor([[1] * 3 + [0] * 2 + [1] * 15])}, "padding inside a window"),
        ({"position_ids": torch.arange(20)[None].add(5) % 10, "use_cache": False}, "may pack sequences"),
        ({"attention_mask": torch.ones(1, 1, 20, 21, dtype=torch.bool)}, "give the model a padding mask"),
        ({"attention_mask": CAUSAL ^ (torch.arange(20) == 7).diag()}, "more than padding"),
        ({"cu_seq_lens_q": torch.tensor([0, 5, 20])}, "cu_seq_lens_q is set"),
        *(({name: torch.zeros(1)}, f"{name} is set") for name in ("position_bias", "sinks", "indices", "unheard_of")),
        ({"attention_mask": torch.zeros(1, 1, 20, 20)}, "give the model a padding mask"),
        ({"output_attentions": True}, "output_attentions is set"),
    ],
)
def test_what_attention_cannot_express_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        tiny_model("gemma3", OURS)(torch.full((1, 20), 5), **arguments)


def model_that_selects_blocks(implementation):
    sizes = dict(vocab_size=8, hidden_size=64, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    config = transformers.AutoConfig.for_model(
        "minimax_m3_vl_text",
        **sizes,
        dense_intermediate_size=8,
        mlp_layer_types=["dense"],
        layer_types=["indexed_attention"],
        index_n_heads=1,
        index_block_size=4,
        index_topk_blocks=2,
    )
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=implementation).eval()


def test_a_selection_of_blocks_is_refused():
    model = model_that_selects_blocks(OURS)
    with pytest.raises(ValueError, match="block_indices is set"):
        model(torch.full((1, 20), 5))


@torch.no_grad()
def test_keywords_that_are_off_or_mean_nothing_to_attention_are_taken():
    model, tokens = tiny_model("qwen3", OURS), torch.arange(3, 9)[None]
    others = {"token_type_ids": tokens * 0, "output_hidden_states": True, "sinks": None, "output_attentions": False}
    assert torch.equal(model(tokens, **others).logits, model(tokens).logits)


@torch.no_grad()
def test_chunks_are_right_in_a_cache_that_keeps_every_key():
    mask, results = padding_mask(20, (0, 20), (3, 20)), []
    for way in (OURS, "eager"):
        model, cache = tiny_model("llama4", way), transformers.DynamicCache()
        for first, end in ((0, 9), (9, 19), (19, 20)):
            out = model((mask * torch.arange(3, 23))[:, first:end], attention_mask=mask[:, :end], cache=cache).logits
        results.append(out)
    assert_rows_within(*results, 2e-5)


@torch.no_grad()
def test_padding_inside_a_chunk_is_refused():
    with pytest.raises(ValueError, match="padding inside a window or a chunk"):
        tiny_model("llama4", OURS)(torch.full((1, 20), 5), attention_mask=torch.tensor([[1] * 3 + [0] * 2 + [1] * 15]))


@torch.no_grad()
@pytest.mark.parametrize("length", [3, 30])
def test_an_encoders_window_has_two_sides(length):
    sizes = dict(hidden_size=128, intermediate_size=8, num_hidden_layers=2, num_attention_heads=2, local_attention=8)
    config = transformers.ModernBertConfig(**sizes, initializer_range=0.1)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    mask = padding_mask(length, (0, length), (0, length * 2 // 3 if length > 3 else length))
    tokens = mask * torch.arange(3, length + 3)
    expected = model(tokens, attention_mask=mask).last_hidden_state[mask.bool()]
    model.set_attn_implementation(OURS)
    assert_rows_within(model(tokens, attention_mask=mask).last_hidden_state[mask.bool()], expected, 2e-5)


def test_any_mask_gives_the_right_rows_or_is_refused():
    """Windows and chunks over random padding, some of them with one entry flipped."""
    random, outcomes = Random(0, torch.float32), collections.Counter()
    choose = Chooser(0).choice
    for _ in range(300):
        tokens, size = choose([1, 4, 12]), choose([1, 3, 5, 20])
        own, other = torch.arange(12 - tokens, 12)[:, None], torch.arange(12)
        is_causal, pattern = choose(
            [
                (True, (other <= own) & (other > own - size)),
                (True, (other <= own) & (other // size == own // size)),
                (False, (other >= own - size) & (other <= own + 2)),
            ]
        )
        real = torch.ones(2, 12, dtype=torch.bool)
        start = choose([0, 0, 4, 9])
        real[1, start : start + choose([0, 1, 3])] = False
        mask = (pattern & real[:, None])[:, None].clone()
        mask[0, 0, choose(range(tokens)), choose(range(11))] ^= choose([False, False, True])
        q, k, v = (random.normal(2, 1, count, 64) for count in (tokens, 12, 12))
        try:
            out, _ = huggingface.attention_forward(torch.nn.Identity(), q, k, v, mask, is_causal=is_causal)
        except ValueError:
            outcomes["refused"] += 1
            continue
        outcomes["taken"] += 1
        expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2)
        is_query = mask[:, 0, :, -tokens:].diagonal(dim1=1, dim2=2)
        assert_rows_within(out[is_query], expected[is_query], 2e-5)
    assert min(outcomes["refused"], outcomes["taken"]) > 50


def test_a_window_that_may_have_either_meaning_is_refused():
    q = torch.zeros(1, 1, 9, 64)
    with pytest.raises(ValueError, match="sliding_window is 4 with no mask"):
        huggingface.attention_forward(torch.nn.Identity(), q, q, q, None, is_causal=False, sliding_window=4)


@pytest.mark.parametrize("name", ["gemma3", "llama4", "qwen2_moe", "falcon_h1"])
@pytest.mark.parametrize("spans", [[(0, 30)], [(0, 30), (11, 30), (25, 30)]], ids=["whole", "padded"])
def test_a_static_cache_gives_what_a_dynamic_one_does(name, spans):
    """The steps end before a window or a chunk is full, across its end, and after it."""
    model, mask, steps = tiny_model(name, OURS), padding_mask(30, *spans), [3, 1, 10, 1, 14, 1]
    results = logits(model, mask, steps, transformers.StaticCache(model.config, max_cache_len=33))
    # transformers lets a lone padding token into a recurrent state, and its value differs between any two attentions.
    oracle = model if name == "falcon_h1" else tiny_model(name, "eager")
    assert_rows_within(results, logits(oracle, mask, steps), 2e-5)


@pytest.mark.parametrize(
    ("mask", "room", "message"),
    [
        (torch.ones(1, 6), 5, "no room for the new tokens"),
        (torch.ones(1, 5), 9, "attention_mask is too short"),
        (torch.ones(1, 1, 6, 9, dtype=torch.bool).tril(), 9, "room after the last query"),
    ],
)
def test_what_does_not_fit_a_static_cache_is_refused(mask, room, message):
    model = tiny_model("qwen3", OURS)
    with pytest.raises(ValueError, match=message):
        model(torch.full((1, 6), 5), attention_mask=mask, cache=transformers.StaticCache(model.config, room))


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("name", ["qwen3", "gemma3", "llama4"])
def test_padding_needs_no_matrix_of_queries_and_keys(name, monkeypatch):
    monkeypatch.setattr(our_masks, "_BLOCK_ENTRIES", 2**15)
    config, mask = tiny_model(name, OURS).config, padding_mask(512, (0, 512), (100, 512))
    with LargestTensor() as largest:
        masks = transformers.masking_utils.create_masks_for_generate(config, torch.empty(2, 512, 0), mask, None)
    assert all(torch.equal(each.padding.keys, mask.bool()) for each in masks.values())
    assert largest.elements <= (2**11 if name == "qwen3" else 2**15)


def test_a_function_laid_over_the_mask_is_read_in_every_block_of_rows(monkeypatch):
    monkeypatch.setattr(our_masks, "_BLOCK_ENTRIES", 64)
    config = tiny_model("qwen3", OURS).config

    def made(overlay):
        cache = transformers.StaticCache(config, 24)
        return create_causal_mask(config, torch.empty(1, 20, 0), None, cache, and_mask_function=overlay)

    assert made(sliding_window_overlay(19)).pattern == Pattern(causal=True, window=19)
    with pytest.raises(ValueError, match="more than padding"):
        made(lambda batch, head, query, key: (query != 19) | (key != 7))


def test_training_is_refused():
    with pytest.raises(ValueError, match="no gradient"):
        tiny_model("gemma3", OURS).train()(torch.full((1, 4), 5))


@pytest.mark.parametrize("padding", [0, 2])
def test_a_gradient_is_refused_in_evaluation_mode_too(padding):
    mask = padding_mask(4, (padding, 4))
    loss = tiny_model("gemma3", OURS)(mask * 5, attention_mask=mask).logits.sum()
    with pytest.raises(RuntimeError, match="no gradient"):
        loss.backward()


PADDED = padding_mask(15, (0, 15), (11, 15))
E4M3 = torch.float8_e4m3fn
STATIC = {"cache_implementation": "static"}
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
        pytest.param("falcon_h1", E4M3, PADDED, {"num_beams": 3}, id="beams with a recurrent state"),
        pytest.param("gemma3", torch.int8, PADDED, {"prefill_chunk_size": 4}, id="chunks"),
        *((name, E4M3, PADDED, STATIC) for name in ("gemma3", "llama4", "falcon_h1", "qwen3_next")),
        pytest.param("gemma3", torch.int8, PADDED, STATIC | {"prefill_chunk_size": 4}, id="static chunks"),
        pytest.param("gemma3", E4M3, PADDED, STATIC | {"num_beams": 3}, id="static beams"),
        pytest.param("gemma3", E4M3, PADDED[:1], {"prompt_lookup_num_tokens": 3, "max_new_tokens": 20}, id="drafts"),
    ],
)
def test_an_8_bit_cache_gives_eager_attention_on_rounded_keys(name, stored, mask, options):
    plain = tiny_model(name, "eager")
    result = generated(huggingface.enable(copy.deepcopy(plain), stored), mask, **options)
    expected = generated(plain, mask, cache=RoundingCache(plain, stored), **options | {"cache_implementation": None})
    assert torch.equal(result.sequences, expected.sequences)
    assert_rows_within(torch.stack(result.logits), torch.stack(expected.logits), ONE_STEP)
    held = {layer.keys.dtype for layer in result.cache.layers if hasattr(layer, "keys")}
    assert held == {torch.uint8 if "cache_implementation" in options else stored}


@torch.no_grad()
def test_a_conversation_goes_on_in_its_cache_with_padding_between_the_turns():
    plain, mask = tiny_model("qwen3", "eager"), torch.cat((PADDED, PADDED.flip(0)), 1)
    results = []
    for model, cache in ((huggingface.enable(copy.deepcopy(plain)), None), (plain, RoundingCache(plain, E4M3))):
        cache = model(PADDED * torch.arange(3, 18), attention_mask=PADDED, cache=cache).cache
        results.append(torch.stack(generated(model, mask, cache=copy.deepcopy(cache)).logits))
    assert_rows_within(*results, ONE_STEP)


def test_a_hybrid_layer_with_a_window_keeps_its_state_and_its_last_keys():
    cache = transformers.DynamicCache()
    cache.layers.append(LinearAttentionAndSlidingWindowAttentionLayer(sliding_window=4))
    state = cache.layers[0].recurrent_states
    quantise_layer(cache, 0, E4M3)
    new = Random(0, torch.float32).normal(1, 1, 7, 64)
    cache.update(new[:, :, :6], new[:, :, :6], 0)
    codes, scales = scaled_rows.split(cache.update(new[:, :, 6:], new[:, :, 6:], 0)[0])
    assert_rows_within(codes.float() * scales, new[:, :, 3:], BOUND[E4M3])
    assert cache.layers[0].recurrent_states is state


def test_a_decode_step_copies_no_keys_and_reads_its_mask_once(monkeypatch):
    model, cache = huggingface.enable(tiny_model("qwen3", "eager")), transformers.DynamicCache()
    model(PADDED[:, :-1] * 5, attention_mask=PADDED[:, :-1], cache=cache)
    addresses, seen, ragged = [layer.keys.data_ptr() for layer in cache.layers], [], Padding.ragged
    monkeypatch.setattr(Padding, "ragged", lambda *call: seen.append((call[0], ragged(*call))) or seen[-1][1])
    model(PADDED[:, -1:] * 5, attention_mask=PADDED, cache=cache)
    assert [keys.k.data_ptr() for _, keys in seen] == addresses and seen[0][0].spans is seen[1][0].spans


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
    with pytest.raises(ValueError, match="Fp8QuantizedLayer, which has no 8-bit form"):
        model(PADDED, cache=transformers.QuantizedCache("fp8", model.config))
    with pytest.raises(TypeError, match="cache_dtype is 'fp8'"):
        huggingface.enable(model, "fp8")
    with pytest.raises(ValueError, match="AttentionInterface"):
        huggingface.enable(transformers.BloomModel(transformers.BloomConfig(vocab_size=8)))


def state_of(model):
    parts = [(set(vars(each)), len(each._forward_pre_hooks), each.training) for each in model.modules()]
    return parts, model.config._attn_implementation


@pytest.mark.parametrize(
    ("make", "cache_dtype", "message"),
    [
        (lambda: model_that_selects_blocks("sdpa"), None, "block_indices is set"),
        (lambda: model_that_selects_blocks("sdpa"), E4M3, "DynamicCompressedLayer, which has no 8-bit form"),
        (lambda: tiny_model("qwen3", "sdpa").train(), E4M3, "torch.float32"),
        (lambda: tiny_model("qwen3", "sdpa", head_dim=40).bfloat16(), None, "multiple of 16"),
    ],
)
def test_enable_itself_refuses_what_a_gpu_cannot_run_and_leaves_the_model_as_it_was(make, cache_dtype, message):
    model = make().bfloat16() if "float32" not in message else make()
    before = state_of(model)
    with ptxcheck.checking() as report, pytest.raises(ValueError, match=message):
        huggingface.enable(model, cache_dtype)
    assert state_of(model) == before and not report.launches


def test_a_model_that_edits_its_mask_is_told_so():
    def edit(_, arguments, options):
        return arguments, options | {"attention_mask": options["attention_mask"] + 0}

    model = tiny_model("gemma3", "sdpa")
    model.model.layers[0].self_attn.register_forward_pre_hook(edit, with_kwargs=True)
    with pytest.raises(ValueError, match="edits its attention mask as a matrix"):
        huggingface.enable(model)


@pytest.mark.parametrize("options", [{}, STATIC], ids=["dynamic", "static"])
def test_a_model_with_a_vision_tower_takes_text_and_refuses_a_picture_that_sees_itself(options):
    vision = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1, image_size=28)
    config = transformers.Gemma3Config(text_config=CONFIGS["gemma3"](), vision_config=vision, mm_tokens_per_image=4)
    plain = randomised(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"))
    model, text = huggingface.enable(copy.deepcopy(plain), None), {"token_type_ids": PADDED * 0, **options}
    assert model.config.vision_config._attn_implementation == "eager"
    assert_rows_within(*(torch.stack(generated(each, PADDED, **text).logits) for each in (model, plain)), 2e-5)
    with pytest.raises(ValueError, match="mask by images"):
        model(PADDED, token_type_ids=padding_mask(15, (2, 6), (0, 0)))


def test_a_model_that_cannot_run_on_text_alone_is_taken_on_trust():
    model = tiny_model("qwen3", "sdpa")
    with model.register_forward_pre_hook(lambda *_: 1 / 0):
        huggingface.enable(model)
    assert generated(model, PADDED).cache.layers[0].keys.dtype == E4M3
