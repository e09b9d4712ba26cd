"""`MlaAttention` reads configurations and tensors as transformers does.

fp32 shows a misread that 16 bits would hide, so these run the reference. kernels/test_mla_module.py runs the kernels.
"""

import json

import pytest
import safetensors.torch
import torch

from cute_kernels.nn import MlaAttention
from tests.helpers.accuracy import BOUND, Random, assert_rows_within
from tests.helpers.deepseek import YARN
from tests.helpers.mla_models import HIDDEN, Model, prefill, save

X = Random(1, torch.float32).normal(20, HIDDEN)
E4M3 = torch.float8_e4m3fn
PLAIN_ROPE = {"rope_type": "default", "rope_theta": 5e4}


@pytest.fixture(scope="module")
def model():
    return Model()


def assert_matches(layer, model, bound=2e-5):
    assert_rows_within(prefill(layer, X, format="auto"), model(X), bound)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("deepseek_v3", {}),
        ("deepseek_v3", {"rope_interleave": False, "rope_parameters": PLAIN_ROPE}),
        ("deepseek_v3", {"rope_parameters": YARN | {"mscale_all_dim": 0.5, "beta_fast": 4.0, "truncate": False}}),
        ("deepseek_v3", {"rope_parameters": YARN | {"mscale": None, "mscale_all_dim": None}}),
        ("deepseek_v2", {"q_lora_rank": None, "first_k_dense_replace": 1}),
        ("deepseek_v32", {}),
        ("deepseek_v32", {"rope_interleave": False}),
        ("deepseek_v2", {"rope_interleave": False, "first_k_dense_replace": 1}),
        ("glm4_moe_lite", {"rope_interleave": False, "rope_parameters": PLAIN_ROPE}),
        ("glm_moe_dsa", {"rope_interleave": False, "rope_parameters": PLAIN_ROPE}),
        ("deepseek_v3", {"rope_interleave": None}),
        ("glm4_moe_lite", {"rope_parameters": PLAIN_ROPE}),
        ("glm_moe_dsa", {"rope_parameters": PLAIN_ROPE}),
    ],
)
def test_a_hugging_face_layer_gives_its_own_output(model_type, changes):
    model = Model(model_type, **changes)
    assert_matches(MlaAttention.from_huggingface(model.attention), model)


def test_a_checkpoint_that_transformers_saved(model, tmp_path):
    model.model.save_pretrained(tmp_path, max_shard_size="1MB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert_matches(MlaAttention.from_checkpoint(str(tmp_path), 0), model)


def published(config):
    """As DeepSeek's own config.json has its RoPE."""
    scaling = {"type": "yarn", **{name: value for name, value in YARN.items() if not name.startswith("rope_")}}
    rest = {name: value for name, value in config.items() if name not in ("rope_parameters", "rope_interleave")}
    return rest | {"rope_theta": 10000, "rope_scaling": scaling}


@pytest.mark.parametrize(
    ("configured", "options", "path", "layer"),
    [
        (published, {"shards": 3}, "", 3),
        (dict, {"shards": 3}, "model.safetensors.index.json", "model.layers.3.self_attn"),
        (dict, {}, "model-00000.safetensors", 3),
        (lambda config: {"text_config": config}, {"prefix": "language_model.model.layers.3.self_attn."}, "", 3),
    ],
)
def test_checkpoints_as_they_are_published(model, tmp_path, configured, options, path, layer):
    save(tmp_path, configured(model.config), model.attention.state_dict(), **options)
    (tmp_path / "._model-00000.safetensors").write_text("what macOS leaves in a copied folder")
    assert_matches(MlaAttention.from_checkpoint(tmp_path / path, layer), model)


@pytest.mark.parametrize(
    ("changes", "options", "stored"),
    [
        ({}, {}, E4M3),
        ({"rope_interleave": False}, {}, E4M3),
        ({"q_lora_rank": None}, {}, E4M3),
        ({"rope_interleave": False}, {"dtype": torch.int8, "blocks": False, "scale_name": "weight_scale"}, torch.int8),
        ({}, {"modules": ("q_a_proj", "kv_b_proj")}, torch.float32),
    ],
    ids=["blocks", "rotary halves", "no query rank", "int8 channels", "some matrices"],
)
def test_8_bit_checkpoints(tmp_path, changes, options, stored):
    model = Model(**changes)
    save(tmp_path, model.config, model.quantise(**options), shards=2)
    layer = MlaAttention.from_checkpoint(tmp_path, 3, dtype=torch.float32)
    assert layer.prolog.down.dtype == layer.prolog.up.dtype == layer.output.output.dtype == stored
    assert_matches(layer, model, 2 * BOUND.get(stored, 1e-5))  # a whole layer has twice an operator's bound


def test_a_sparse_model_is_sparse_by_default():
    model = Model("deepseek_v32")
    config = {name: value for name, value in model.config.items() if name not in ("index_topk", "layer_types")}
    layer = MlaAttention(config, model.attention.state_dict()).allocate_cache(1, index_format=None)
    step = layer.plan(torch.zeros(1, 33, dtype=torch.int32), torch.ones(1, dtype=torch.int32), tokens=1)
    with pytest.raises(ValueError, match="attends to the 2048 that its indexer selects"):
        layer(X[None, :1], step)


def test_scales_may_be_one_number_or_exponents(model):
    tensors = model.attention.state_dict() | {"o_proj.weight": (model.attention.o_proj.weight * 64).to(E4M3)}
    for scale in (torch.tensor(2**-6, dtype=torch.bfloat16), torch.full((2, 4), 2**-6).to(torch.float8_e8m0fnu)):
        layer = MlaAttention(model.config, tensors | {"o_proj.weight_scale_inv": scale})
        assert_matches(layer, model, BOUND[E4M3])


CODES = torch.zeros(HIDDEN, 512, dtype=E4M3)


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        (
            {},
            {"q_b_proj.weight": None},
            r"layers.3.self_attn.q_b_proj.weight is missing; by the config it is \[768, 128",
        ),
        ({}, {"kv_a_layernorm.weight": None}, "kv_a_layernorm.weight is missing"),
        (
            {},
            {"o_proj.weight": torch.zeros(512, 256)},
            r"o_proj.weight has shape \[512, 256\]; it must be \[256, 512\]",
        ),
        ({"num_attention_heads": 2}, {}, r"q_b_proj.weight has shape \[768, 128\]; it must be \[384, 128\]"),
        ({}, {"o_proj.weight": CODES}, "o_proj.weight is torch.float8_e4m3fn and has no scale"),
        ({}, {"o_proj.weight_scale_inv": torch.ones(2, 4)}, "it needs no scale"),
        ({}, {"o_proj.weight": CODES, "o_proj.weight_scale_inv": torch.ones(4, 8)}, r"must be \[2, 4\] for blocks"),
        ({}, {"o_proj.weight": CODES.view(torch.uint8)}, "o_proj.weight has dtype torch.uint8"),
        ({}, {"o_proj.weight": None, "o_proj.qweight": CODES.char()}, "o_proj has qweight"),
        ({}, {"q_a_proj.bias": torch.zeros(128)}, "q_a_proj has bias"),
        ({}, {"g_proj.weight": torch.zeros(512, 256)}, r"self_attn.g_proj.weight is no part of"),
        ({}, {"sinks": torch.zeros(4)}, r"self_attn.sinks is no part of"),
        ({"q_lora_rank": None}, {"q_proj.weight": torch.zeros(768, 256)}, "q_a_layernorm.weight is no part of"),
        ({"per_layer_config": {"0": {"rope_theta": 5}}}, {}, "has a per_layer_config"),
        ({"is_causal": False}, {}, "is_causal is false"),
        ({"partial_rotary_factor": 0.5}, {}, "partial_rotary_factor is 0.5"),
        ({}, {"kv_a_proj_with_mqa.weight": None}, "has no MLA layer 3"),
        ({"model_type": "longcat_flash"}, {}, "model_type is 'longcat_flash'"),
        ({"kv_lora_rank": 256}, {}, "kv_lora_rank is 256; it must be 512"),
        ({"v_head_dim": None}, {}, "the config has no v_head_dim"),
        ({"hidden_size": "256"}, {}, "hidden_size is '256'; it must be a positive number"),
        ({"rope_interleave": "false"}, {}, "rope_interleave is 'false'"),
        ({"rope_scaling": {"type": "dynamic"}}, {}, "rope_scaling.type is 'dynamic'"),
        ({"rope_scaling": {"factor": 40}}, {}, "rope_type is None"),
    ],
)
def test_a_faulty_checkpoint_is_refused_by_name(model, tmp_path, config, tensors, message):
    tensors = {name: tensor for name, tensor in (model.attention.state_dict() | tensors).items() if tensor is not None}
    save(tmp_path, model.config | config, tensors)
    with pytest.raises((ValueError, TypeError), match=message):
        MlaAttention.from_checkpoint(tmp_path, 3)


SHARD = "model-00000.safetensors"
MTP = {"mtp.layers.3.self_attn.kv_a_proj_with_mqa.weight": X}


@pytest.mark.parametrize(
    ("shards", "damage", "message"),
    [
        (1, lambda at: (at / SHARD).write_bytes((at / SHARD).read_bytes()[:-9]), f"{SHARD} cannot be read"),
        (1, lambda at: (at / SHARD).write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS"),
        (1, lambda at: (at / SHARD).rename(at / "pytorch_model.bin"), "pickled checkpoints are not read"),
        (1, lambda at: (at / "copy.safetensors").symlink_to(at / SHARD), "is in both"),
        (1, lambda at: safetensors.torch.save_file(MTP, at / "mtp.safetensors"), "several MLA layers numbered 3"),
        (1, lambda at: (at / "config.json").unlink(), "config.json"),
        (1, lambda at: (at / "config.json").write_text("{,}"), "config.json is not valid JSON"),
        (2, lambda at: (at / SHARD).unlink(), SHARD),
        (2, lambda at: safetensors.torch.save_file(MTP, at / SHARD), "does not contain tensor"),
        (2, lambda at: (at / "model.safetensors.index.json").write_text(json.dumps({})), "has no weight_map"),
    ],
)
def test_damaged_files_are_refused_by_name(model, tmp_path, shards, damage, message):
    damage(save(tmp_path, model.config, model.attention.state_dict(), shards=shards))
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        MlaAttention.from_checkpoint(tmp_path, 3)


def test_a_name_on_a_hub_is_refused():
    with pytest.raises(FileNotFoundError, match="must be a local folder"):
        MlaAttention.from_checkpoint("deepseek-ai/DeepSeek-V3", 0)


def test_a_layer_moves_between_devices_but_keeps_its_type(model):
    layer = MlaAttention.from_huggingface(model.attention, dtype=torch.bfloat16)
    with pytest.raises(TypeError, match=r"build the layer with dtype=torch\.float16"):
        layer.half()
    with pytest.raises(ValueError, match="has a cache on cpu"):
        layer.allocate_cache(1).to("meta")
    layer.cache = None
    torch.nn.Sequential(layer).to("meta")
    assert layer.prolog.up.is_meta and layer.output.output.is_meta and layer.frequencies.is_meta
