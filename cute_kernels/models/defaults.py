"""What transformers takes for a field that a config leaves out.

A multimodal model's config often has only the fields of its language model that differ from these.
A type with no row must give its sizes, and has Llama's rules: a KV head for each head, and a head
size of hidden_size / heads. A test holds each row to the installed version.
"""

from typing import Any

from cute_kernels.formats import LATENT, ROPE

_SIZES = ("num_hidden_layers", "hidden_size", "num_attention_heads")

GQA_FIELDS = (*_SIZES, "num_key_value_heads", "head_dim")
GQA = {
    "afmoe": (32, 2048, 16, None, 128),
    "bamba": (32, 4096, 32, 8, None),
    "beam": (52, 5120, 48, 8, 128),
    "bitnet": (30, 2560, 20, 5, None),
    "chameleon": (32, 4096, 32, 32, None),
    "cohere2_moe": (40, 8192, 64, None, 128),
    "cosmos3_edge_text": (28, 2048, 16, 8, 128),
    "cwm": (64, 6144, 48, 8, 128),
    "deepseek_v4": (43, 4096, 64, 1, 512),
    "diffusion_gemma_text": (30, 2304, 8, 4, 256),
    "dory": (36, 2560, 16, 4, 256),
    "dots1": (62, 4608, 32, 32, None),
    "emu3_text_model": (32, 4096, 32, 8, None),
    "ergo": (64, 8192, 64, 8, None),
    "ernie4_5": (18, 1024, 16, 2, 128),
    "ernie4_5_moe": (28, 2560, 20, 4, None),
    "ernie4_5_vl_moe_text": (28, 2560, 20, 4, None),
    "evolla": (32, 4096, 32, 8, None),
    "exaone": (32, 4096, 32, 8, None),
    "exaone4": (32, 4096, 32, 32, None),
    "exaone_moe": (32, 4096, 32, 32, None),
    "falcon_h1": (32, 4096, 32, 8, None),
    "flint": (49, 2048, 32, 4, 128),
    "gemma": (28, 3072, 16, 16, 256),
    "gemma2": (26, 2304, 8, 4, 256),
    "gemma3_text": (26, 2304, 8, 4, 256),
    "gemma3n_text": (35, 2048, 8, 2, 256),
    "gemma4_text": (30, 2304, 8, 4, 256),
    "gemma4_unified_text": (30, 2304, 8, 4, 256),
    "glm": (40, 4096, 32, 2, 128),
    "glm4": (40, 4096, 32, 2, 128),
    "glm4_moe": (46, 4096, 96, 8, None),
    "glm4v_moe_text": (46, 4096, 96, 8, None),
    "glm4v_text": (40, 4096, 32, 2, None),
    "glm_ocr_text": (16, 1024, 16, 8, None),
    "gpt_oss": (36, 2880, 64, 8, 64),
    "granite_docling_text": (28, 1024, 16, 4, None),
    "granite_swa": (24, 2560, 20, 4, None),
    "helium": (24, 2560, 20, 20, 128),
    "hy_v3": (80, 4096, 64, 8, 128),
    "inkling2_loop_text": (24, 2304, 24, 8, 128),
    "inkling2_text": (48, 4608, 48, 8, 128),
    "inkling_text": (66, 6144, 64, 8, 128),
    "internlm3": (48, 4096, 32, 2, 128),
    "iquestcoder": (80, 5120, 40, 8, 128),
    "jamba": (32, 4096, 32, 8, None),
    "kolibri1": (50, 2560, 48, 4, 128),
    "kolibri1_1": (50, 2560, 48, 4, 128),
    "laguna": (40, 2048, 48, 8, 128),
    "lara_mini": (34, 1024, 16, 4, 128),
    "lfm2": (32, 2560, 32, 8, None),
    "lfm2_moe": (32, 2048, 32, 8, None),
    "lfm3": (24, 2048, 16, 4, 128),
    "llama": (32, 4096, 32, None, None),
    "llama4_text": (48, 5120, 40, 8, 128),
    "mellum": (28, 2304, 32, 4, 128),
    "mimo_v2_flash": (48, 4096, 64, 4, 192),
    "minicpm5_moe": (28, 2048, 32, 2, 128),
    "minimax": (32, 4096, 32, 8, None),
    "minimax_m2": (62, 3072, 48, 8, 128),
    "minimax_m3_vl_text": (60, 6144, 64, 4, 128),
    "ministral": (32, 4096, 32, 8, None),
    "ministral3": (34, 4096, 32, 8, 128),
    "mistral": (32, 4096, 32, 8, None),
    "mixtral": (32, 4096, 32, 8, None),
    "mllama_text_model": (40, 4096, 32, 8, None),
    "molmo2_text": (36, 4096, 32, 8, 128),
    "molmo3_text": (36, 2560, 32, 8, 128),
    "muse_glimmer_text": (52, 6656, 32, 2, 128),
    "muse_spark_text": (62, 8192, 128, 16, 64),
    "paddleocr_vl_text": (18, 1024, 16, 2, 128),
    "param2moe": (21, 2048, 32, 8, 64),
    "phi4_multimodal": (32, 3072, 32, 8, None),
    "phimoe": (32, 4096, 32, 8, None),
    "qwen2": (32, 4096, 32, 32, None),
    "qwen2_5_omni_text": (28, 3584, 28, 4, None),
    "qwen2_5_vl_text": (80, 8192, 64, 8, None),
    "qwen2_moe": (24, 2048, 16, 16, None),
    "qwen2_vl_text": (80, 8192, 64, 8, None),
    "qwen3": (32, 4096, 32, 32, 128),
    "qwen3_5_moe_text": (40, 2048, 16, 2, 256),
    "qwen3_5_text": (32, 4096, 16, 4, 256),
    "qwen3_moe": (24, 2048, 32, 4, None),
    "qwen3_next": (48, 2048, 16, 2, 256),
    "qwen3_omni_moe_text": (28, 2048, 28, 4, None),
    "qwen3_vl_moe_text": (24, 2048, 16, 16, None),
    "qwen3_vl_text": (32, 4096, 32, 32, 128),
    "qwen4_exp_text": (40, 2048, 16, 2, 256),
    "qwen4_moe_text": (40, 2048, 16, 2, 256),
    "qwen4_text": (40, 2048, 16, 2, 256),
    "sarvam_moe": (19, 4096, 64, 4, 64),
    "seed_oss": (64, 4096, 80, 8, 128),
    "smollm3": (36, 2048, 16, 4, None),
    "solar_open": (48, 4096, 64, 8, 128),
    "stablelm": (32, 2560, 32, 32, None),
    "starcoder2": (30, 3072, 24, 2, None),
    "step3p5": (45, 4096, 64, 8, 128),
    "t5gemma2_decoder": (26, 2304, 8, 4, 256),
    "unlimited_ocr_text": (12, 1280, 10, 10, None),
    "vaultgemma": (26, 2304, 8, 4, 256),
    "zaya": (40, 2048, 8, 2, 128),
}

MLA_FIELDS = (
    *_SIZES,
    "q_lora_rank",
    "qk_nope_head_dim",
    "v_head_dim",
    "max_position_embeddings",
    "index_topk",
)
MLA = {
    "axk1": (61, 7168, 64, 1536, 128, 128, 32768, None),
    "bailing_hybrid": (42, 2560, 32, None, 128, 128, 262144, None),
    "deepseek_v2": (32, 4096, 32, 1536, 128, 128, 2048, None),
    "deepseek_v3": (61, 7168, 128, 1536, 128, 128, 4096, None),
    "deepseek_v32": (61, 7168, 128, 1536, 128, 128, 163840, 2048),
    "glm4_moe_lite": (47, 2048, 20, 768, 192, 256, 202752, None),
    "glm_moe_dsa": (78, 6144, 64, 2048, 192, 256, 202752, 2048),
    "hy_v4": (34, 2816, 32, 1536, 192, 256, 262144, 2048),
    "hy_v4_vl_text": (78, 6144, 64, 2048, 192, 256, 262144, 2048),
    "kimi_linear": (27, 2304, 32, None, 128, 128, 1048576, None),
    "mistral_large4_text": (72, 6144, 64, None, 64, 128, 1048576, 2048),
    "sarvam_mla": (32, 4096, 64, None, 128, 128, 4096, None),
    "youtu": (32, 2048, 16, 1536, 128, 128, 131072, None),
}

_OTHERS: dict[str, dict[str, Any]] = {
    "deepseek_v4": {
        "q_lora_rank": 1024,
        "o_groups": 8,
        "o_lora_rank": 1024,
        "sliding_window": 128,
        "index_n_heads": 64,
        "index_head_dim": 128,
        "index_topk": 512,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000.0,
        "compress_rope_theta": 160_000.0,
        "max_position_embeddings": 1048576,
    },
    "falcon": {"multi_query": True},
    "gemma2": {"attn_logit_softcapping": 50.0},
    "gpt_bigcode": {"multi_query": True},
    "mimo_v2_flash": {"v_head_dim": 128},
    "vaultgemma": {"attn_logit_softcapping": 50.0},
}
_RUN_AS = {"kimi_k2": "deepseek_v3", "kimi_k25": "deepseek_v3"}


def family_of(model_type: str) -> str:
    """A multimodal type stands for its language model's, where the config does not give that."""
    text_type = f"{model_type}_text"
    if text_type in GQA or text_type in MLA:
        return text_type
    return _RUN_AS.get(model_type, model_type)


def of(family: str) -> dict[str, Any]:
    if family in MLA:
        widths = {"kv_lora_rank": LATENT, "qk_rope_head_dim": ROPE}
        return dict(zip(MLA_FIELDS, MLA[family], strict=True)) | widths
    sizes = dict(zip(GQA_FIELDS, GQA[family], strict=True)) if family in GQA else {}
    return sizes | _OTHERS.get(family, {})
