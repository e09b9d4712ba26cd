"""`enable` on MLA models: the reference gives what their own eager attention does on the same rounded rows."""

import copy

import pytest
import torch
import transformers
from transformers.integrations.finegrained_fp8 import FP8Linear

import cute_kernels as ck
from cute_kernels.nn import huggingface
from cute_kernels.nn.expanded import ExpandedForm
from cute_kernels.nn.step import StepPlanner
from tests.helpers.accuracy import assert_rows_within
from tests.helpers.tiny_models import (
    MLA_CONFIGS,
    RoundingCache,
    generated,
    logits,
    padding_mask,
    randomised,
    tiny_model,
)

E4M3 = torch.float8_e4m3fn
PADDED = padding_mask(15, (0, 15), (11, 15))
STATIC = {"cache_implementation": "static"}
ONE_STEP = 5e-3  # a value on a rounding edge may fall to either side; rounding them all moves logits ten times as far


def pair(name="deepseek_v3", **changes):
    plain = tiny_model(name, "eager", **changes)
    return huggingface.enable(copy.deepcopy(plain)), plain


def assert_generates_alike(model, plain, mask=PADDED, **options):
    result = generated(model, mask, **options)
    expected = generated(plain, mask, cache=RoundingCache(plain), **options | {"cache_implementation": None})
    assert torch.equal(result.sequences, expected.sequences)
    assert_rows_within(torch.stack(result.logits), torch.stack(expected.logits), ONE_STEP)
    assert {(layer.keys.dtype, layer.keys.shape[3]) for layer in result.cache.layers} == {(torch.uint8, 656)}


@pytest.mark.parametrize(
    ("name", "mask", "options"),
    [
        *(pytest.param(name, PADDED, {}, id=name) for name in MLA_CONFIGS),
        pytest.param("deepseek_v3", PADDED[:1], {}, id="no padding"),
        pytest.param("deepseek_v3", PADDED, {"num_beams": 3}, id="beams"),
        pytest.param("deepseek_v3", PADDED, {"prefill_chunk_size": 4}, id="chunks"),
        pytest.param("deepseek_v3", PADDED[1:], {"prompt_lookup_num_tokens": 3, "max_new_tokens": 20}, id="drafts"),
        pytest.param("deepseek_v3", PADDED, STATIC, id="static"),
        pytest.param("deepseek_v3", PADDED, STATIC | {"num_beams": 3}, id="static beams"),
        pytest.param("deepseek_v3", PADDED, STATIC | {"prefill_chunk_size": 4}, id="static chunks"),
    ],
)
def test_generate_gives_eager_attention_on_rounded_rows(name, mask, options):
    assert_generates_alike(*pair(name), mask, **options)


def test_an_assistant_changes_no_token():
    model, _ = pair()
    assistant, _ = pair("rope_in_halves")
    assisted = generated(model, PADDED[:1], assistant_model=assistant, max_new_tokens=6)
    assert torch.equal(assisted.sequences, generated(model, PADDED[:1], max_new_tokens=6).sequences)


@pytest.mark.parametrize("expands", [False, True], ids=["absorbed", "expanded"])
@pytest.mark.parametrize("is_static", [False, True], ids=["dynamic", "static"])
def test_padding_may_stand_anywhere_as_the_cache_grows_past_its_pages(monkeypatch, expands, is_static):
    model, plain = pair(num_hidden_layers=1)  # over so many rows, a second layer would round some the other way
    monkeypatch.setattr(ExpandedForm, "pays_off", lambda *_: expands)
    mask, steps = padding_mask(140, (0, 140), (9, 100)), [5, 1, 60, 1, 72, 1]
    mask[0, 30:66] = 0
    cache = transformers.StaticCache(model.config, max_cache_len=150) if is_static else None
    expected = logits(plain, mask, steps, RoundingCache(plain))
    assert_rows_within(logits(model, mask, steps, cache), expected, ONE_STEP)


@torch.no_grad()
def test_the_callers_positions_count_and_no_cache_is_needed():
    model, plain = pair()
    given = {"input_ids": torch.arange(3, 9)[None], "position_ids": torch.tensor([[0, 1, 50, 51, 900, 7]])}
    given["attention_mask"] = torch.ones(1, 6)
    expected = plain(**given, cache=RoundingCache(plain)).logits
    assert_rows_within(model(**given, use_cache=False).logits, expected, ONE_STEP)


@pytest.mark.parametrize("fault", ["rope order", "scale", "slot"])
def test_these_models_show_a_fault_by_a_wide_margin(monkeypatch, fault):
    model, plain = pair()
    attention = model.model.layers[0].self_attn
    if fault == "rope order":
        model.config.rope_interleave = False
        huggingface.enable(model)
    elif fault == "scale":
        attention.forward.layer.softmax_scale = 192**-0.5  # without YaRN's factor
    else:
        dense = StepPlanner.dense
        monkeypatch.setattr(StepPlanner, "dense", lambda self, table, lengths, n: dense(self, table, lengths - 1, n))
    expected = logits(plain, PADDED, [14, 1], RoundingCache(plain))
    with pytest.raises(AssertionError):
        assert_rows_within(logits(model, PADDED, [14, 1]), expected, 20 * ONE_STEP)


def test_kimi_k2_runs_alone_and_under_k25s_vision_tower():
    text = MLA_CONFIGS["deepseek_v3"]().to_dict() | {"model_type": "kimi_k2"}
    alone = transformers.DeepseekV3ForCausalLM(transformers.DeepseekV3Config.from_dict(dict(text)))
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Kimi_K25Config(text_config=text, vision_config=vision, projection_hidden_size=16)
    for plain in (alone, transformers.Kimi_K25ForConditionalGeneration(config)):
        randomised(plain).set_attn_implementation("eager")
        assert_generates_alike(huggingface.enable(copy.deepcopy(plain)), plain)


def round_as_fp8_linear_does(_, arguments):
    groups = arguments[0].unflatten(-1, (-1, 128))
    scale = groups.abs().amax(-1, keepdim=True) / 448
    return ((groups / scale).to(E4M3).float() * scale).nan_to_num().flatten(-2)


def test_an_fp8_checkpoints_weights_stay_in_8_bits():
    """transformers runs an FP8Linear only on a GPU, so the oracle multiplies the same values in fp32."""
    plain = tiny_model("deepseek_v3", "eager", num_hidden_layers=1, hidden_size=256)
    model, theirs = copy.deepcopy(plain), plain.model.layers[0].self_attn
    ours = model.model.layers[0].self_attn
    for name in ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"):
        weight = getattr(theirs, name).weight
        codes, scale = (part.T.contiguous() for part in ck.quantise_weight(weight.detach().T, E4M3, blocks=True))
        weight.data = codes.float() * scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(codes)]
        setattr(ours, name, FP8Linear(weight.shape[1], len(weight), block_size=(128, 128)))
        getattr(ours, name).load_state_dict({"weight": codes, "weight_scale_inv": scale})
        if name != "kv_b_proj":  # which we widen
            getattr(theirs, name).register_forward_pre_hook(round_as_fp8_linear_does)
    huggingface.enable(model)
    assert ours.forward.layer.prolog.up.dtype == ours.forward.layer.prolog.down.dtype == E4M3
    expected = logits(plain, PADDED, [14, 1], RoundingCache(plain))
    assert_rows_within(logits(model, PADDED, [14, 1]), expected, ONE_STEP)


def test_weights_are_followed_and_the_model_switches_back():
    model, plain = pair()
    assert model.state_dict().keys() == plain.state_dict().keys()
    with torch.no_grad():
        for each in (model, plain):
            each.model.layers[1].self_attn.o_proj.weight.neg_()
    assert_generates_alike(copy.deepcopy(model), plain)
    assert_generates_alike(model, plain)

    expected = logits(plain, PADDED, [14, 1])
    assert_rows_within(logits(huggingface.enable(model, None), PADDED, [14, 1]), expected, 1e-4)
    huggingface.enable(model).set_attn_implementation("eager")
    assert torch.equal(logits(model, PADDED, [14, 1]), expected)
    assert logits(huggingface.enable(model).bfloat16(), PADDED, [15]).dtype == torch.bfloat16


@pytest.mark.parametrize("is_static", [False, True], ids=["dynamic", "static"])
def test_a_mask_that_changes_its_mind_about_cached_tokens_is_refused(is_static):
    model, _ = pair()
    cache = transformers.StaticCache(model.config, 16) if is_static else transformers.DynamicCache()
    logits(model, PADDED, [15], cache)
    with pytest.raises(ValueError, match="differs from the one that the cached tokens came with"):
        model(PADDED[:, -1:], cache=cache)


def test_what_a_call_cannot_do_is_refused():
    model, plain = pair()
    offloaded = transformers.DynamicCache()
    offloaded.offloading = True  # its constructor needs a GPU
    for options, message in [
        ({"output_attentions": True}, "output_attentions is set"),
        ({"cache": plain(PADDED).cache}, r"already holds torch\.float32 keys"),
        ({"cache": offloaded}, "the cache is offloaded"),
        ({"attention_mask": torch.ones(1, 1, 15, 15, dtype=torch.bool).tril().triu(-3)}, "only a causal mask"),
        ({"position_ids": torch.arange(5, 20)[None] % 8, "use_cache": False}, "may pack sequences"),
    ]:
        with pytest.raises(ValueError, match=message):
            model(PADDED, **options)
    with pytest.raises(ValueError, match="holds 8-bit MLA rows"):
        plain(PADDED, cache=model(PADDED).cache)
    with pytest.raises(RuntimeError, match="no gradient"):
        model(PADDED).logits.sum().backward()


def of_type(model_type, **changes):
    sizes = dict(vocab_size=8, hidden_size=64, intermediate_size=8, num_hidden_layers=1, q_lora_rank=64, pad_token_id=0)
    config = transformers.AutoConfig.for_model(
        model_type, **sizes, num_attention_heads=2, num_key_value_heads=2, **changes
    )
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")


@pytest.mark.parametrize(
    ("model_type", "changes", "cache_dtype", "message"),
    [
        ("deepseek_v3", {}, torch.int8, "only torch.float8_e4m3fn rows"),
        ("deepseek_v3", {"attention_bias": True}, E4M3, r"layers\.0\.self_attn\.kv_a_proj_with_mqa has bias"),
        ("deepseek_v3", {"kv_lora_rank": 256}, E4M3, "kv_lora_rank"),
        ("deepseek_v32", {"index_n_heads": 1}, None, "its indexer selects, which only the MLA kernels do"),
        ("deepseek_v32", {"index_n_heads": 1, "index_head_dim": 64}, E4M3, "indexer has heads of 64 channels"),
        ("glm_moe_dsa", {"indexer_types": ["shared"]}, E4M3, "shares the selection of an earlier layer"),
        ("minicpm3", {}, E4M3, "is a MiniCPM3Attention"),
    ],
)
def test_enable_refuses_other_mla_and_changes_nothing(model_type, changes, cache_dtype, message):
    model = of_type(model_type, **changes)
    with pytest.raises(ValueError, match=message):
        huggingface.enable(model, cache_dtype)
    assert model.config._attn_implementation == "eager" and "forward" not in vars(model.model.layers[0].self_attn)
