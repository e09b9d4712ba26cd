"""Hugging Face models with their real head sizes and random weights, and a way to run a prompt and further steps."""

import torch
import transformers

from cute_kernels.formats import LARGEST
from cute_kernels.reference.cache import quantise
from tests.helpers.deepseek import YARN

_SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
_WINDOW = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}

CONFIGS = {
    "gemma3": lambda: transformers.Gemma3TextConfig(**_SIZES, **_HEADS, **_WINDOW, head_dim=256),
    "gemma4": lambda: transformers.Gemma4TextConfig(
        **_SIZES, **_HEADS, **_WINDOW, global_head_dim=512, vocab_size_per_layer_input=64, hidden_size_per_layer_input=8
    ),
    "qwen3_next": lambda: transformers.Qwen3NextConfig(
        **_SIZES,
        num_attention_heads=8,
        num_key_value_heads=1,
        head_dim=256,
        layer_types=["linear_attention", "full_attention"],
        mlp_only_layers=[0, 1],
        linear_num_key_heads=1,
        linear_num_value_heads=2,
        linear_key_head_dim=16,
        linear_value_head_dim=16,
    ),
    "llama4": lambda: transformers.Llama4TextConfig(
        **_SIZES,
        **_HEADS,
        head_dim=64,
        attention_chunk_size=7,
        no_rope_layers=[1, 0],
        moe_layers=[],
        intermediate_size_mlp=64,
    ),
    "qwen2_moe": lambda: transformers.Qwen2MoeConfig(  # its window is only in its mask
        **_SIZES, **_HEADS, **_WINDOW, head_dim=64, use_sliding_window=True, mlp_only_layers=[0, 1]
    ),
    "falcon_h1": lambda: transformers.FalconH1Config(  # each layer has keys and a recurrent state
        **_SIZES, **_HEADS, head_dim=64, mamba_d_ssm=64, mamba_n_heads=4, mamba_d_state=8, mamba_chunk_size=8
    ),
    "qwen3": lambda: transformers.Qwen3Config(**_SIZES, **_HEADS, head_dim=128),
    "gemma2": lambda: transformers.Gemma2Config(**_SIZES, **_HEADS, **_WINDOW, head_dim=64, attn_logit_softcapping=0.5),
    "gpt_oss": lambda: transformers.GptOssConfig(
        **_SIZES, **_HEADS, **_WINDOW, head_dim=64, num_local_experts=2, num_experts_per_tok=2
    ),
}

_MLA = {**_SIZES, "hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 128}
_DENSE = {"first_k_dense_replace": 2, "max_position_embeddings": 163840}
_EXPERTS = {"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "n_group": 1, "topk_group": 1}

MLA_CONFIGS = {
    "deepseek_v2_lite": lambda: transformers.DeepseekV2Config(
        **_MLA | {"q_lora_rank": None}, **_DENSE, rope_parameters=dict(YARN)
    ),
    "deepseek_v3": lambda: transformers.DeepseekV3Config(**_MLA, **_DENSE, rope_parameters=dict(YARN)),
    "rope_in_halves": lambda: transformers.DeepseekV3Config(**_MLA, **_DENSE, rope_interleave=False),
    "glm4_moe_lite": lambda: transformers.Glm4MoeLiteConfig(**_MLA, **_EXPERTS),
}

_INDEXER = {"index_topk": 8, "index_n_heads": 16, "max_position_embeddings": 163840}

SPARSE_CONFIGS = {
    "deepseek_v32": lambda: transformers.DeepseekV32Config(**_MLA, **_INDEXER, rope_parameters=dict(YARN)),
    "glm_moe_dsa": lambda: transformers.GlmMoeDsaConfig(
        **_MLA | {"num_hidden_layers": 3}, **_INDEXER, indexer_types=["full", "shared", "full"]
    ),
}


def tiny_model(name, implementation, device="cpu", **changes):
    config = (CONFIGS | MLA_CONFIGS | SPARSE_CONFIGS)[name]()
    config.update(changes)
    if "num_hidden_layers" in changes and hasattr(config, "layer_types"):
        for field in {"layer_types", "mlp_layer_types", "indexer_types"} & vars(config).keys():
            setattr(config, field, getattr(config, field)[: config.num_hidden_layers])
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=implementation)
    return randomised(model).to(device)


def randomised(model):
    """The same weights each time, norms and sinks included. An MLA layer's scores have a deviation of 3 or more."""
    is_gemma4 = model.config.model_type == "gemma4_text"
    generator = torch.Generator().manual_seed(0)
    for key, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if "norm" in key:
            noise = weight.detach() + noise / 8
            noise = (
                noise / 4 if is_gemma4 and key.endswith(("q_norm.weight", "k_norm.weight")) else noise
            )  # its scale is 1
        elif weight.ndim > 1:
            noise = noise * weight.shape[-1] ** -0.5
        is_mla_query = hasattr(model.config.get_text_config(), "kv_lora_rank") and key.endswith(
            ("q_b_proj.weight", "q_proj.weight")
        )
        weight.data = noise * 3 if is_mla_query else noise
    return model.eval()


class RoundingCache(transformers.DynamicCache):
    """Holds, in fp32, the values that an 8-bit cache stands for."""

    def __init__(self, model, stored=torch.float8_e4m3fn):
        super().__init__(config=model.config)
        self.stored, self.is_mla = stored, hasattr(model.config.get_text_config(), "kv_lora_rank")

    def update(self, k, v, *arguments, **options):
        if self.is_mla:  # k is the latent, with a power of two for each 128 channels, and v the rotary key
            groups = k.unflatten(-1, (4, 128))
            scale = (groups.abs().amax(-1, keepdim=True) / 448).log2().ceil().exp2()
            k = ((groups / scale).to(self.stored).float() * scale).flatten(-2)
            return super().update(k, v.bfloat16().float(), *arguments, **options)
        scales = [new.abs().amax(-1, keepdim=True) / LARGEST[self.stored] for new in (k, v)]
        k, v = (quantise(new, scale, self.stored).float() * scale for new, scale in zip((k, v), scales, strict=True))
        return super().update(k, v, *arguments, **options)


class LeaningCache(RoundingCache):
    """Rounds a latent's near ties as the given ones were: `latents` has [batch, tokens, 512] for each update.

    A value first moves towards the given one, by at most `margin` times its row's root mean square.
    """

    def __init__(self, model, latents, margin):
        super().__init__(model)
        self.latents, self.margin = iter(latents), margin

    def update(self, k, v, *arguments, **options):
        reach = self.margin * k.square().mean(-1, keepdim=True).sqrt()
        return super().update(k + (next(self.latents).view(k.shape) - k).clamp(-reach, reach), v, *arguments, **options)


@torch.no_grad()
def logits(model, mask, steps, cache=None):
    """The logits of the tokens that `mask` [batch, tokens] keeps, fed in pieces of `steps` tokens."""
    mask = mask.to(model.device)
    tokens = torch.randint(3, 64, mask.shape, generator=torch.Generator().manual_seed(1)).to(model.device)
    pieces, end = [], 0
    for step in tokens.split(steps, 1):
        end += step.shape[1]
        result = model(step, attention_mask=mask[:, :end], cache=cache, use_cache=True)
        cache = result.past_key_values
        pieces.append(result.logits)
    return torch.cat(pieces, 1)[mask.bool()]


def generated(model, mask, **options):
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True, **options}
    mask = mask.to(model.device)
    return model.generate(mask * (torch.arange(mask.shape[1], device=model.device) + 3), attention_mask=mask, **options)


def padding_mask(tokens, *spans):
    return torch.tensor([[int(start <= token < end) for token in range(tokens)] for start, end in spans])
