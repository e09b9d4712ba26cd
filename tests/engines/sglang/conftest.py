"""Small grouped-query models, each with something that the others lack."""

import pytest
import transformers

from tests.engines import checkpoints

SIZES = {
    "vocab_size": checkpoints.VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 1024,
}
WINDOW = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
GROUPED = {
    "llama": {},
    "granite_swa": WINDOW | {"attention_multiplier": 0.125},  # windows and sinks
    "gpt_oss": WINDOW | {"num_local_experts": 2, "num_experts_per_tok": 2},  # the same, and SGLang lists its back ends
    "gemma2": WINDOW
    | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": None, "query_pre_attn_scalar": 64}
    | {"hidden_act": "gelu_pytorch_tanh"},
    "llama4_text": {"num_hidden_layers": 4, "attention_chunk_size": 16}
    | {"moe_layers": [], "interleave_moe_layer_step": 5, "intermediate_size_mlp": 256},
}
DEEPSEEKS = {
    "deepseek": {},
    "deepseek_fp8": {"fp8_blocks": True},
    "deepseek_ue8m0": {"fp8_blocks": True, "ue8m0": True},
    "deepseek_retrained": {"seed": 1},
    "deepseek_fp8_retrained": {"fp8_blocks": True, "seed": 1},
    "deepseek_lite": {"q_lora_rank": None},
    "deepseek_halves": {"rope_interleave": False},
    "deepseek_narrow": {"kv_lora_rank": 256},
}


class Models(dict):
    def __init__(self, folders):
        self.folders = folders

    def __missing__(self, name):
        folder = self.folders.mktemp(name)
        if name in DEEPSEEKS:
            self[name] = checkpoints.tiny_deepseek(folder, **DEEPSEEKS[name])
        else:
            self[name] = checkpoints.tiny(folder, transformers.AutoConfig.for_model(name, **SIZES | GROUPED[name]))
        return self[name]


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Checkpoints by name, each made when it is first asked for."""
    return Models(tmp_path_factory)


@pytest.fixture(scope="session", autouse=True)
def _own_cache_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SGLANG_CACHE_DIR", str(tmp_path_factory.mktemp("sglang")))
        yield
