"""`cute_kernels.models` reads a config.json as transformers does."""

import copy
import dataclasses
import json

import pytest
import torch
import transformers
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4RotaryEmbedding

from cute_kernels.models import GqaKind, MlaKind, Model, V4Kind, defaults, read_json
from tests.helpers.deepseek import YARN

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
LLAMA = {"model_type": "llama", "hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}
DEEPSEEK = {"model_type": "deepseek_v3", "num_hidden_layers": 2}
V4 = {"model_type": "deepseek_v4", "num_hidden_layers": 3, "compress_ratios": [0, 4, 128, 0]}


def theirs(config):
    config = copy.deepcopy(config)  # transformers changes what it is given
    return transformers.AutoConfig.for_model(config.pop("model_type"), **config)


def v4_kind(attention):
    groups, compressor = attention.o_a_proj.n_groups, attention.compressor
    indexer = compressor and compressor.indexer
    return V4Kind(
        hidden=attention.q_a_proj.in_features,
        rank=attention.q_a_proj.out_features,
        heads=attention.num_heads,
        groups=groups,
        output_rank=attention.o_a_proj.out_features // groups,
        window=attention.sliding_window,
        ratio=compressor.compress_rate if compressor else 0,
        topk=indexer and indexer.index_topk,
        index_heads=indexer and indexer.num_heads,
    )


def kinds_by_layer(config):
    """From the modules that transformers builds."""
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config.get_text_config())
    kinds = []
    for layer in model.layers:
        attention = getattr(layer, "self_attn", None)
        if hasattr(attention, "kv_b_proj"):
            sizes = (attention.q_lora_rank, attention.num_heads, attention.qk_nope_head_dim, attention.v_head_dim)
            topk = attention.indexer.index_topk if hasattr(attention, "indexer") else None
            kinds.append(MlaKind(attention.o_proj.out_features, *sizes, topk))
        elif hasattr(attention, "o_a_proj"):
            kinds.append(v4_kind(attention))
        elif hasattr(attention, "num_key_value_groups"):
            kv_heads = attention.k_proj.out_features // attention.head_dim
            heads = kv_heads * attention.num_key_value_groups
            softcap = getattr(attention, "attn_logit_softcapping", None)
            sinks = getattr(attention, "sinks", None) is not None
            value_dim = attention.o_proj.in_features // heads
            kinds.append(GqaKind(heads, kv_heads, attention.head_dim, value_dim, softcap, sinks))
        else:
            kinds.append(None)
    return tuple(kinds)


GEMMA4 = {"model_type": "gemma4_text", "num_hidden_layers": 7, "num_global_key_value_heads": 2}


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "llava", "text_config": {"model_type": "llama", "num_hidden_layers": 2}},
        {"model_type": "gemma3", "text_config": {"hidden_size": 3840, "num_hidden_layers": 2}},
        {"model_type": "gemma2", "num_hidden_layers": 2},
        {"model_type": "gemma2", "num_hidden_layers": 2, "attn_logit_softcapping": None},
        {"model_type": "qwen3", "num_hidden_layers": 1, "hidden_size": 1024, "num_key_value_heads": None},
        {"model_type": "mistral", "num_hidden_layers": 1, "hidden_size": 2048, "head_dim": None},
        {"model_type": "gpt_oss", "num_hidden_layers": 2},
        {"model_type": "mimo_v2_flash", "num_hidden_layers": 7},
        {"model_type": "qwen3_next", "num_hidden_layers": 4, "full_attention_interval": 2},
        {"model_type": "laguna", "num_hidden_layers": 2, "num_attention_heads_per_layer": [48, 64]},
        GEMMA4,
        GEMMA4 | {"attention_k_eq_v": True, "global_head_dim": 128},
        GEMMA4 | {"num_hidden_layers": 3, "layer_types": [FULL, SLIDING, SLIDING]},
        DEEPSEEK | {"q_lora_rank": None},
        {"model_type": "deepseek_v2", "num_hidden_layers": 1, "first_k_dense_replace": 1},
        {"model_type": "deepseek_v32", "num_hidden_layers": 1},
        {"model_type": "glm_moe_dsa", "num_hidden_layers": 1, "index_topk": 64},
        V4 | {"index_topk": 1024, "num_attention_heads": 128, "o_groups": 16, "qk_rope_head_dim": 64},
        V4 | {"compress_rate_hca": 16, "sliding_window": 32},
        {"model_type": "deepseek_v4", "num_hidden_layers": 5},
        {"model_type": "kimi_k25", "text_config": DEEPSEEK | {"model_type": "kimi_k2", "num_attention_heads": 64}},
        {
            "model_type": "kimi_linear",
            "num_hidden_layers": 3,
            "linear_attn_config": {"full_attn_layers": [2], "kda_layers": [1, 3]},
        },
    ],
    ids=lambda config: config["model_type"],
)
def test_each_layer_is_the_one_that_transformers_builds(config):
    """Both from the few fields that are given, and from all that transformers saves."""
    built = theirs(config)
    saved = json.loads(built.to_json_string())
    assert Model.parse(config).layers == Model.parse(saved).layers == kinds_by_layer(built)


def test_the_defaults_are_those_of_transformers():
    for model_type in (*defaults.GQA, *defaults.MLA, "falcon", "gpt_bigcode"):
        fields = {field.name: field.default for field in dataclasses.fields(transformers.CONFIG_MAPPING[model_type])}
        ours = defaults.of(model_type)
        assert ours and ours == {name: fields.get(name) for name in ours}, model_type


def test_every_fourth_layer_of_mistral_large_4_caches_no_rotary_part():
    widths = [kind.widths for kind in Model.parse({"model_type": "mistral_large4"}).layers[:5]]
    assert widths == [(512, 64)] * 3 + [(512, 0), (512, 64)]


def test_a_published_mimo_config_has_two_kinds_of_layer():
    """Its fields are those of the model's own code, which the engines read."""
    config = LLAMA | {"model_type": "mimo_v2", "head_dim": 192, "v_head_dim": 128, "hybrid_layer_pattern": [0, 1, 1]}
    config |= {"num_hidden_layers": 3, "swa_num_key_value_heads": 16, "add_swa_attention_sink_bias": True}
    sliding = GqaKind(32, 16, 192, 128, sinks=True)
    assert Model.parse(config).layers == (GqaKind(32, 8, 192, 128), sliding, sliding)


@pytest.mark.parametrize(
    ("outer", "inner", "dtype"),
    [
        ({"torch_dtype": "float16"}, {"torch_dtype": None}, torch.float16),
        ({}, {"dtype": "float16"}, torch.float16),
        ({"dtype": "bfloat16"}, {"dtype": "float16"}, torch.bfloat16),
        ({"dtype": "float32"}, {}, torch.bfloat16),
    ],
)
def test_the_outer_dtype_comes_first(outer, inner, dtype):
    assert Model.parse(outer | {"text_config": LLAMA | inner}).dtype == dtype


LEGACY_YARN = {"type": "yarn", "factor": 40}


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"rope_theta": 5e4, "rope_scaling": None, "factor": 8, "type": "yarn"},
        {"rope_theta": 5e4, "rope_parameters": {"rope_theta": 2e4}},
        {"rope_parameters": YARN},
        {"rope_scaling": LEGACY_YARN},
        {"rope_scaling": LEGACY_YARN, "rope_parameters": {"rope_theta": 2e4}, "max_position_embeddings": 8192},
        {"rope_parameters": YARN, "original_max_position_embeddings": 1024},
        {"rope_scaling": LEGACY_YARN | {"beta_fast": 0, "beta_slow": None, "truncate": None, "mscale_all_dim": 0.7}},
        {"rope_scaling": LEGACY_YARN | {"attention_factor": 1.5, "mscale": 0.5, "mscale_all_dim": 0}},
        {"rope_scaling": LEGACY_YARN | {"factor": None, "original_max_position_embeddings": 512}},
    ],
)
def test_the_rotary_embedding_is_that_of_transformers(fields):
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(theirs(DEEPSEEK | fields))
    expected = type(model.rotary_emb)(model.config)
    rotary = Model.parse(DEEPSEEK | fields).rotary()
    torch.testing.assert_close(torch.tensor(rotary.frequencies), expected.inv_freq, rtol=1e-6, atol=0)
    assert rotary.gain == pytest.approx(expected.attention_scaling)
    assert rotary.score_gain * 192**-0.5 == pytest.approx(model.layers[0].self_attn.scaling)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"rope_scaling": LEGACY_YARN | {"factor": 16, "original_max_position_embeddings": 65536}},
        {"rope_parameters": YARN, "rope_theta": 5e3, "compress_rope_theta": 4e4},
        {"rope_scaling": LEGACY_YARN | {"attention_factor": 1.5}},
    ],
)
def test_each_v4_layers_rotary_embedding_is_that_of_transformers(fields):
    built = theirs(V4 | fields)
    expected = DeepseekV4RotaryEmbedding(built)
    for config in (V4 | fields, json.loads(built.to_json_string())):
        for layer, label in enumerate(("main", "compress", "compress")):
            rotary = Model.parse(config).rotary(layer)
            frequencies = getattr(expected, f"{label}_inv_freq")
            torch.testing.assert_close(torch.tensor(rotary.frequencies), frequencies, rtol=1e-6, atol=0)
            assert (rotary.gain, rotary.score_gain) == (getattr(expected, f"{label}_attention_scaling"), 1)


FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
INT4 = {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}}
INT8 = {"targets": ["re:.*o_proj$"], "weights": {"num_bits": 8, "type": "int", "strategy": "channel"}}
BLOCKS = {"targets": ["Linear"], "weights": {"type": "float", "strategy": "block", "block_structure": [128, 128]}}


def compressed(*groups, ignore=()):
    return {"quant_method": "compressed-tensors", "config_groups": dict(enumerate(groups)), "ignore": list(ignore)}


@pytest.mark.parametrize(
    ("quantisation", "format"),
    [
        (None, "16-bit"),
        (FP8, "fp8-blocks"),
        (FP8 | {"weight_block_size": None}, "fp8"),
        (FP8 | {"weight_block_size": [64, 64]}, "fp8 in blocks of [64, 64]"),
        ({"quant_method": "fp8"}, "fp8 with no weight_block_size"),
        *(
            (FP8 | {"modules_to_not_convert": [entry]}, "16-bit")
            for entry in ("self_attn", "o_proj", "model.layers.1", "model.layers.1.", "model.layers.*.self_attn")
        ),
        *(
            (FP8 | {"modules_to_not_convert": [entry]}, "fp8-blocks")
            for entry in ("model.layers.10", "model.layers.0.self_attn", "model.layers.1.self_attn.q_a_layernorm", "o")
        ),
        (FP8 | {"ignored_layers": ["model.layers.1.self_attn.o_proj"]}, "16-bit"),
        (FP8 | {"quant_method": "blockwise_int8"}, "16-bit"),
        ({"quant_method": "awq", "bits": 4}, "awq"),
        (compressed(INT4), "4-bit int by group"),
        (compressed(INT4, ignore=["re:.*self_attn.*"]), "16-bit"),
        (compressed(INT4, INT8), "int8"),
        (compressed(INT8 | {"targets": ["re:.*experts.*"]}), "16-bit"),
        (compressed(BLOCKS), "fp8-blocks"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "NVFP4"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["*.self_attn*"]}, "16-bit"),
        ({"quant_method": "modelopt", "quant_algo": "FP8", "exclude_modules": ["model.layers.0*"]}, "fp8"),
    ],
)
def test_a_weights_format_follows_the_ignore_lists(quantisation, format):
    flat = DEEPSEEK | {"quantization_config": quantisation}
    for config in (flat, {"text_config": flat}, {"text_config": DEEPSEEK, "quantization_config": quantisation}):
        assert Model.parse(config).weight_format(1, "o_proj") == format


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"text_config": "x"}, "text_config is 'x'; it must be an object"),
        ({"model_type": ["llama"]}, "model_type is ['llama']; it must be a string"),
        ({"hidden_size": 64}, "has no num_attention_heads"),
        (LLAMA | {"num_attention_heads": True}, "num_attention_heads is True; it must be a positive number"),
        (LLAMA | {"head_dim": 64.5}, "head_dim is 64.5; it must be a whole number"),
        (LLAMA | {"num_key_value_heads": 5}, "5 KV heads; that must divide its 32 heads"),
        (LLAMA | {"num_hidden_layers": 2**40}, "it must have at most"),
        (LLAMA | {"num_hidden_layers": 3, "layer_types": [FULL]}, "lists the types of only 1"),
        (LLAMA | {"layer_types": FULL}, "it must be a list of strings"),
        (LLAMA | {"layer_types": [LINEAR]}, "no layer of softmax attention"),
        (LLAMA | {"layer_types": [FULL, "indexed_attention"]}, "layer 1 (indexed_attention): no kernel computes"),
        (LLAMA | {"per_layer_config": {"first": {}}}, "keyed by the numbers of layers"),
        (LLAMA | {"alibi": True}, "adds a bias to its scores"),
        (V4 | {"compress_ratios": [0, 2, 1]}, "compress_ratios is [0, 2, 1]; it must be one of [0, 4, 128]"),
        (V4 | {"compress_ratios": [0, 4]}, "for each of 3 layers"),
        (V4 | {"layer_types": [FULL] * 3}, "layer 0 (full_attention): DeepSeek-V4's types of layer are"),
        (V4 | {"head_dim": 256}, "head_dim is 256; it must be 512"),
        (V4 | {"qk_rope_head_dim": 32}, "qk_rope_head_dim is 32; it must be 64"),
        (V4 | {"o_groups": 7}, "o_groups is 7; it must be a divisor of the 64 heads"),
        (V4 | {"index_head_dim": 64}, "layer 1 (compressed_sparse_attention): the config's index_head_dim is 64"),
        ({"model_type": "deepseek_v41", "text_config": {"hidden_size": 5120}}, "DeepSeek-V4.1's"),
        (V4 | {"kv_source_layer_ids": [2]}, "DeepSeek-V4.1's"),
        (
            DEEPSEEK | {"per_layer_config": {"01": {"kv_lora_rank": 1024}}},
            "layer 1 (full_attention): the config's kv_l",
        ),
        (DEEPSEEK | {"kv_lora_rank": 256, "qk_rope_head_dim": 0}, "qk_rope_head_dim is 0; it must be 64"),
        (DEEPSEEK | {"index_topk": -1}, "index_topk is -1"),
        (DEEPSEEK | {"rope_scaling": "yarn"}, "rope_scaling is 'yarn'; it must be an object"),
        (DEEPSEEK | {"rope_theta": 1}, "rope_theta is 1; it must be more than 1"),
        (DEEPSEEK | {"quantization_config": FP8 | {"ignore": ["re:("]}}, "ignore has 're:(', which is no pattern"),
    ],
)
def test_a_faulty_config_is_refused_by_its_field_or_layer(config, message):
    with pytest.raises(ValueError) as refusal:
        model = Model.parse(config)
        model.rotary()
        model.weight_format(0, "o_proj")
    assert message in str(refusal.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_may_be_saved_by_windows(tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA, indent=2), encoding, newline="\r\n")
    assert read_json(tmp_path / "config.json") == LLAMA
