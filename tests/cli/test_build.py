"""After `cute-kernels build`, serving compiles nothing. These compare sets of kernels, and compile none."""

import functools
import json

import pytest
import torch
import transformers

import cute_kernels as ck
from cute_kernels.bench.calls import Batch
from cute_kernels.bench.layers import GqaLayer, MlaLayer, engine_recipes
from cute_kernels.bench.machine import SM_COUNTS
from cute_kernels.cli import build
from cute_kernels.cli.main import main
from cute_kernels.cli.models import PRESETS, layers_of
from cute_kernels.compat import flashinfer, flashmla, vllm
from cute_kernels.nn import MlaAttention, huggingface, scaled_rows
from cute_kernels.runtime.target import ARCHITECTURES, Target
from tests.helpers.mla_models import Model

BF16, E4M3, FP32 = torch.bfloat16, torch.float8_e4m3fn, torch.float32
TRAFFIC = [
    *(Batch(requests, 1, keys) for requests, keys in ((1, 1), (1, 163840), (17, 900), (33, 64), (65, 9), (512, 8192))),
    *(Batch(requests, tokens, 4096) for requests, tokens in ((1, 2), (64, 4), (1, 129), (2, 4096))),
    *(Batch(requests, tokens, 9000, True) for requests, tokens in ((1, 1), (256, 1), (30, 3), (1, 700), (3, 5000))),
]
STEPS = [(1, 1), (200, 1), (40, 3), (2, 3000)]  # requests, and the new tokens of each
BACK_ENDS = ["sm_100a", "sm_90a", pytest.param("sm_120a", marks=pytest.mark.full)]
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def write_config(tmp_path, config):
    (tmp_path / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
    return str(tmp_path)


def shares(model, ranks, **options):
    return list(layers_of(model, ranks, **options).values())


@pytest.mark.parametrize(
    ("kind", "preset", "more"),
    [
        ("DeepseekV3Config", "deepseek-v3", {"quantization_config": {"weight_block_size": [128, 128]}}),
        ("DeepseekV32Config", "deepseek-v3.2", {"quantization_config": FP8}),
        ("GlmMoeDsaConfig", "glm-5", {}),
        ("GptOssConfig", "gpt-oss", {}),
        (
            "Glm4MoeConfig",
            "glm-4.5",
            {"hidden_size": 5120, "head_dim": 128, "quantization_config": {"quant_method": "w8a8_int8"}},
        ),
    ],
)
def test_a_hugging_face_config_gives_its_presets_layer(tmp_path, kind, preset, more):
    assert shares(write_config(tmp_path, getattr(transformers, kind)().to_dict() | more), 8) == shares(preset, 8)


def test_ranks_share_the_heads_and_repeat_the_kv_heads(tmp_path):
    config = {
        "dtype": "float16",
        "text_config": {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 4},
    }
    layers = [shares(write_config(tmp_path, config), ranks, cache="int8") for ranks in (2, 8)]
    assert layers == [[GqaLayer(heads, kv, dtype=torch.float16, cache="int8")] for heads, kv in ((16, 2), (4, 1))]
    assert shares("deepseek-v3", 8, weights="int8") == [MlaLayer(7168, 1536, 16, weights="int8")]


def test_layers_that_are_quantised_differently_are_each_built(tmp_path):
    ignored = ["model.layers.0.self_attn", "model.layers.1.self_attn.o_proj", "model.layers.2.self_attn.q_a_proj"]
    config = {"model_type": "deepseek_v3", "quantization_config": FP8 | {"modules_to_not_convert": ignored}}
    assert {name: layer.weights for name, layer in layers_of(write_config(tmp_path, config)).items()} == {
        "layer 0": "16-bit",
        "layer 1": ("fp8-blocks", "fp8-blocks", "16-bit"),
        "layer 2": ("16-bit", "fp8-blocks", "fp8-blocks"),
        "layer 3 and 57 like it": "fp8-blocks",
    }


@pytest.mark.parametrize(
    ("words", "config", "message"),
    [
        (["deepseek-ai/DeepSeek-V3"], None, "is not a local config.json or its folder, nor one of deepseek-v3"),
        (["deepseek-v3", "--tp", "3"], None, "--tp is 3; it must divide the model's 128 heads"),
        (["glm-4.5", "--tp", "3"], None, "must divide the 8 KV heads"),
        (["llama-3-8b", "--cache", "fp8_ds_mla"], None, "--cache is 'fp8_ds_mla'"),
        (["llama-3-8b", "--fp8-query", "--cache", "int8"], None, "e4m3"),
        (["llama-3-8b", "--cache", "nvfp4", "--kv-scales", "token"], None, "takes tensor, number or head"),
        (["kimi-k2", "--cache", "fp8_ds_v4"], None, "for 'fp8_ds_v4' it must be (512, 0)"),
        (["kimi-k2", "--extra-cache", "fp8"], None, "--extra-cache is not for an MLA model"),
        (["kimi-k2", "--fp8-query"], None, "needs an 'fp8' cache"),
        ([], "{", "is not valid JSON"),
        ([], {"hidden_size": 64}, "has no num_attention_heads"),
        ([], {"hidden_size": 2048, "num_attention_heads": 2}, "1024 channels"),
        ([], {"model_type": "deepseek_v3", "kv_lora_rank": 1024}, "kv_lora_rank is 1024; it must be 512 or 256"),
        ([], {"model_type": "gemma4_text", "global_head_dim": 1024}, "layer 5 and 4 like it cannot be built"),
        (
            [],
            {"model_type": "deepseek_v3", "quantization_config": {"quant_method": "awq", "ignore": ["layers.0"]}},
            "layer 1: the quantization_config makes kv_a_proj_with_mqa awq",
        ),
    ],
)
def test_build_refuses_with_the_reason(tmp_path, capsys, words, config, message):
    assert main(["build", *(words or [write_config(tmp_path, config)])]) == 2
    assert message in capsys.readouterr().err


def left_out(layers, arch, recipes, batches):
    targets = [Target(arch, SM_COUNTS[arch][0])]
    built = build.jobs_of_model(layers, targets)
    needed = build.jobs_of(recipes, targets, batches)
    assert needed
    return [job for name, job in needed.items() if name not in built]


def left_out_of_serving(layers, arch, *servers):
    """A server is a function of the requests in a step, and of the new tokens in each."""
    recipes = [lambda _, step, serve=serve: functools.partial(serve, *step) for serve in servers]
    return left_out(layers, arch, recipes, STEPS)


def served(model, ranks, arch="sm_100a", full=True, **options):
    name = "-".join(map(str, (model, ranks, arch, *options.values())))
    return pytest.param(layers_of(model, ranks, **options), arch, id=name, marks=[pytest.mark.full] * full)


@pytest.mark.parametrize(
    ("layers", "arch"),
    [
        *(served(model, 8, full=False) for model in ("deepseek-v3.2", "glm-4.5")),
        served("deepseek-v3.2", 8, "sm_90a", full=False),
        served("gpt-oss", 8, page_size=544, full=False),
        served("glm-4.5", 8, "sm_120a", full=False),
        *(served(model, ranks, arch) for model in PRESETS for ranks in (1, 4) for arch in ARCHITECTURES.values()),
        served("deepseek-v3", 8, cache="fp8", fp8_query=True, weights="int8"),
        served("deepseek-v3.2", 8, gate=True),
        served("deepseek-v3", 16, cache="auto", weights="16-bit", page_size=1),
        served("deepseek-v3.2", 8, cache="nvfp4_ds_mla"),
        served("llama-3-8b", 1, cache="nvfp4", full=False),
        served("glm-4.5", 8, "sm_90a", cache="nvfp4_4over6", kv_scales="head"),
        served("llama-3-70b", 2, cache="int8", kv_scales="token"),
    ],
)
def test_no_traffic_needs_a_kernel_that_build_leaves_out(layers, arch):
    """It also shows that an operator's first call on a GPU compiles for all later ones."""
    recipes = [recipe for layer in layers.values() for recipe in (*layer.recipes(), *engine_recipes(layer))]
    assert not left_out(layers, arch, recipes, TRAFFIC)


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def index(*shape, dtype=torch.int32):
    return empty(*shape, dtype=dtype)


def vllm_flash_attn(kind, cache, requests, tokens):
    heads, kv_heads, key_dim, value_dim, sink_dtype = kind
    count = requests * tokens
    stored = E4M3 if cache == "fp8" else BF16
    k_cache, v_cache = empty(99, kv_heads, 16, key_dim + value_dim, dtype=stored).transpose(1, 2).split(key_dim, -1)[:2]
    scale = empty(dtype=FP32)
    k, v = (empty(count, kv_heads, width) for width in (key_dim, value_dim))
    vllm.reshape_and_cache_flash(k, v, k_cache, v_cache, index(count, dtype=torch.int64), cache, scale, scale)
    descale = scale.expand(requests, kv_heads)
    for q_dtype, options in (
        (stored, {"causal": True, "q_descale": descale, "k_descale": descale, "v_descale": descale}),
        (BF16, {"causal": True, "k_descale": descale, "v_descale": descale, "window_size": (127, 0)}),
        (BF16, {"k_descale": descale, "v_descale": descale, "window_size": (127, 127)}),
        (BF16, {"causal": True, "k_descale": descale, "v_descale": descale, "num_splits": 1}),
        (BF16, {"num_splits": 1}),
        (BF16, {}),
    ):
        vllm.flash_attn_varlen_func(
            empty(count, heads, key_dim, dtype=q_dtype),
            k_cache,
            v_cache,
            tokens,
            index(requests + 1),
            8192,
            seqused_k=index(requests),
            block_table=index(requests, 512),
            s_aux=sink_dtype and empty(heads, dtype=sink_dtype),
            **options,
        )


@pytest.mark.parametrize("arch", BACK_ENDS)
@pytest.mark.parametrize(
    ("config", "cache", "kinds"),
    [
        (
            {"model_type": "gemma4_text", "attention_k_eq_v": True, "num_global_key_value_heads": 2},
            "fp8",
            [(4, 2, 256, 256, None), (4, 1, 512, 512, None)],
        ),
        (
            {"model_type": "mimo_v2_flash"},
            "fp8",
            [(32, 2, 192, 128, None), (32, 4, 192, 128, BF16), (32, 4, 192, 128, FP32)],
        ),
        ({"model_type": "gpt_oss"}, "auto", [(32, 4, 64, 64, BF16), (32, 4, 64, 64, FP32)]),
    ],
    ids=["gemma4", "mimo", "gpt-oss"],
)
def test_vllm_serves_each_kind_of_layer_with_what_was_built(tmp_path, config, cache, kinds, arch):
    layers = layers_of(write_config(tmp_path, config), 2, cache=cache)
    servers = [functools.partial(vllm_flash_attn, kind, cache) for kind in kinds]
    assert not left_out_of_serving(layers, arch, *servers)


def mla_engines(cache, heads, requests, tokens):
    """The calls of vLLM's and SGLang's back ends, on one rank's heads, or on padded or gathered ones."""
    count = requests * tokens
    pool = empty(99, 64, 656 if cache == "fp8_ds_mla" else 576, dtype=BF16 if cache == "auto" else torch.uint8)
    scale = empty(1, dtype=FP32)
    vllm.concat_and_cache_mla(empty(count, 512), empty(count, 64), pool, index(count, dtype=torch.int64), cache, scale)

    q = empty(requests, tokens, heads, 576, dtype=E4M3 if cache == "fp8" else BF16)
    table, lengths, selected = index(requests, 128), index(requests), index(requests, tokens, 2048)
    trtllm = functools.partial(flashinfer.trtllm_batch_decode_with_kv_cache_mla, max_seq_len=8192, bmm1_scale=0.1)
    sizes = (pool[:, None], None, 128, 512, 64)
    trtllm(q, *sizes, table, lengths)
    trtllm(q.flatten(0, 1), *sizes, table, lengths, cum_seq_lens_q=index(requests + 1), max_q_len=tokens)
    trtllm(q, *sizes, table, lengths, enable_dcp=True, cp_world=2, causal_seqlens_kv_global=lengths, return_lse=True)
    trtllm(q, *sizes, selected, lengths, sparse_mla_top_k=2048)

    scales = {"descale_q": scale, "descale_k": scale} if cache == "fp8" else {}
    decode = functools.partial(
        flashmla.flash_mla_with_kvcache, q, pool[:, :, None], table, lengths, 512, None, **scales
    )
    decode(causal=True)
    decode(causal=True, enable_batch_invariant=True)
    decode(indices=selected)
    decode(indices=selected, enable_batch_invariant=True)
    decode(indices=selected, topk_length=lengths)
    flashmla.flash_mla_sparse_fwd(empty(count, heads, 576), empty(9000, 1, 576), index(count, 1, 2048), 0.1)


def mla_prompt(heads, requests, tokens):
    count, starts = requests * tokens, index(requests + 1)
    q, k, v = empty(count, heads, 192), empty(count, heads, 192), empty(count, heads, 256)[..., 128:]
    for options in ({"causal": True}, {"return_softmax_lse": True}, {"causal": True, "num_splits": 1}):
        vllm.flash_attn_varlen_func(q, k, v, tokens, starts, tokens, starts, **options)
        vllm.flash_attn_varlen_func(q, k, empty(count, heads, 192), tokens, starts, tokens, starts, **options)


@pytest.mark.parametrize("arch", BACK_ENDS)
@pytest.mark.parametrize("cache", ["fp8_ds_mla", "fp8", "auto"])
def test_the_engines_serve_mla_with_what_was_built(cache, arch):
    servers = [functools.partial(mla_engines, cache, heads) for heads in (16, 32, 64, 128)]
    layers = layers_of("deepseek-v3.2", 8, cache=cache)
    assert not left_out_of_serving(layers, arch, *servers, functools.partial(mla_prompt, 16))


@pytest.mark.parametrize(
    ("changes", "converted", "quantisation"),
    [
        ({}, (), None),
        ({"model_type": "glm_moe_dsa", "index_n_heads": 8}, (), None),
        ({"q_lora_rank": None}, ("q_proj", "kv_a_proj_with_mqa", "o_proj"), FP8),
        ({}, ("q_a_proj", "q_b_proj"), FP8 | {"modules_to_not_convert": ["kv_a_proj_with_mqa", "o_proj"]}),
    ],
    ids=["plain", "its own indexer", "no query rank", "some matrices"],
)
def test_the_mla_module_serves_with_what_was_built(tmp_path, changes, converted, quantisation):
    model = Model(**changes)
    config = model.config | {"quantization_config": quantisation}
    layer = MlaAttention(config, model.quantise(modules=converted)).to("meta").allocate_cache(99)

    def serve(requests, tokens):
        table, lengths = index(requests, 128), index(requests)
        layer(empty(requests, tokens, 256), layer.plan(table, lengths, tokens=tokens))
        ragged = layer.plan(table, lengths, tokens=requests * tokens, cu_seqlens_q=index(requests + 1))
        layer(empty(requests * tokens, 256), ragged)

    assert not left_out_of_serving(layers_of(write_config(tmp_path, config)), "sm_100a", serve)


@pytest.mark.parametrize("arch", BACK_ENDS)
def test_transformers_serves_with_what_was_built_for_a_scale_a_token(arch):
    def serve(requests, tokens):
        q, new = empty(requests, 32, tokens, 128), empty(requests, 8, tokens, 128)
        keys, values = (scaled_rows.empty(new, 4096 if tokens == 1 else tokens, E4M3) for _ in range(2))
        scaled_rows.write(new, new, keys, values, 0)
        huggingface.attention_forward(torch.nn.Identity(), q, keys, values, None)
        (k, k_scale), (v, v_scale) = (scaled_rows.split(rows.transpose(1, 2)) for rows in (keys, values))
        ck.attention(q.transpose(1, 2), k, v, k_scale=k_scale, v_scale=v_scale, causal=True, chunk=512)

    assert not left_out_of_serving(layers_of("llama-3-8b", kv_scales="token"), arch, serve)


@pytest.mark.parametrize("arch", BACK_ENDS)
def test_a_gate_is_built_for_the_config_that_has_one(tmp_path, arch):
    config = {"model_type": "deepseek_v3", "num_hidden_layers": 1}
    plain = layers_of(write_config(tmp_path, config), 8)
    assert layers_of(write_config(tmp_path, config | {"mla_use_output_gate": True}), 8) == (
        gated := layers_of(write_config(tmp_path, config), 8, gate=True)
    )
    (layer,) = plain.values()

    def output(inputs, batch):
        gate = inputs.normal(*batch.leading, 2 * layer.heads * layer.value, dtype=BF16).chunk(2, -1)[1]
        return layer.mla_output(inputs, batch).with_arguments(gate=gate)

    assert left_out(plain, arch, [output], TRAFFIC) and not left_out(gated, arch, [output], TRAFFIC)


def test_a_kernel_that_was_not_built_is_noticed():
    def serve(requests, tokens):
        ck.attention(empty(requests, tokens, 8, 64), empty(requests, 99, 8, 64), empty(requests, 99, 8, 64))

    assert left_out_of_serving(layers_of("llama-3-8b"), "sm_100a", serve)
