"""Checkpoints for the engines to load, each with the same model in transformers, in fp32, as its oracle.

The tiny ones have sharp attention, random norms and a residual stream that is mostly attention's output. A wrong RoPE
order, scale or slot therefore moves their log-probabilities many times further than rounding does.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
import safetensors.torch
import torch
import transformers

VOCABULARY = 512
BLOCK = 128
YARN = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 256,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
# A matrix keeps the size of its input, times this. The first gives the scores a standard deviation of about 2.
GAINS = {"q_b_proj": 1.5, "q_proj": 1.5, "down_proj": 0.5, "o_proj": 2.0}


@dataclass(frozen=True)
class Checkpoint:
    path: str
    oracle: torch.nn.Module

    @torch.no_grad()
    def logprobs(self, prompt, generated):
        """[len(generated), vocabulary]: the distribution from which each generated token was drawn."""
        logits = self.oracle(torch.tensor([[*prompt, *generated]])).logits[0]
        return logits[len(prompt) - 1 : -1].log_softmax(-1)


def random_prompt(tokens, seed=0):
    return torch.randint(3, VOCABULARY, (tokens,), generator=torch.Generator().manual_seed(seed)).tolist()


def tiny_deepseek(folder, *, model_type="deepseek_v3", fp8_blocks=False, ue8m0=False, seed=0, **changes):
    """Two layers of DeepSeek-V3 with its real head sizes.

    With `fp8_blocks` attention's matrices are in FP8, and with `ue8m0` too their scales are powers of two.
    """
    fields = {
        "vocab_size": VOCABULARY,
        "hidden_size": 256,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "first_k_dense_replace": 2,  # the engines' experts need their C++ extensions
        "moe_layer_freq": 1,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "q_lora_rank": 128,
        "max_position_embeddings": 1024,
        "rope_parameters": dict(YARN),
    }
    config = transformers.AutoConfig.for_model(model_type, **fields | changes)
    return tiny(folder, config, fp8_blocks=fp8_blocks, ue8m0=ue8m0, seed=seed)


def tiny(folder, config, *, fp8_blocks=False, ue8m0=False, seed=0):
    """Any model of transformers, with random weights that bf16 holds exactly."""
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.bfloat16)
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        weight.data = _random_weight(name, weight, generator).bfloat16()
    if config.tie_word_embeddings:  # they are the last matrix too
        model.get_input_embeddings().weight.data *= config.hidden_size**-0.5
    model.save_pretrained(folder)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32)
    if fp8_blocks:
        _quantise_attention(Path(folder), oracle, ue8m0)
    return Checkpoint(str(folder), oracle)


def smollm():
    files = ["*.json", "model.safetensors", "merges.txt"]
    path = huggingface_hub.snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files, ignore_patterns=["*/*"]
    )
    return Checkpoint(path, transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32))


def _random_weight(name, weight, generator):
    noise = torch.randn(weight.shape, generator=generator)
    if "norm" in name:
        return weight.detach() + noise / 3
    if weight.ndim == 1 or "embed_tokens" in name:
        return noise
    # Blocks differ in size by up to four times, so that one block's scale does not fit another.
    blocks = [-(-size // BLOCK) for size in weight.shape]
    sizes = _spread(4 ** torch.rand(blocks, generator=generator), weight.shape)
    noise *= sizes / sizes.square().mean().sqrt()
    return noise * GAINS.get(name.split(".")[-2], 1.0) * weight.shape[-1] ** -0.5


def _spread(of_blocks, shape):
    """A value for each element, from one for each block."""
    return of_blocks.repeat_interleave(BLOCK, -2).repeat_interleave(BLOCK, -1)[..., : shape[-2], : shape[-1]]


def _quantise_attention(folder, oracle, ue8m0):
    """Rewrites the checkpoint as DeepSeek publishes theirs, and gives the oracle the rounded weights."""
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    unquantised = ["lm_head"]
    for name, weight in oracle.named_parameters():
        if ".mlp." in name or ".weights_proj." in name:
            unquantised.append(name.removesuffix(".weight"))
        elif ".self_attn." in name and weight.ndim == 2:
            largest = torch.nn.functional.max_pool2d(weight.detach().abs()[None], BLOCK, ceil_mode=True)[0]
            scales = largest / torch.finfo(torch.float8_e4m3fn).max
            scales = scales.log2().ceil().exp2() if ue8m0 else scales
            tensors[name] = (weight.detach() / _spread(scales, weight.shape)).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = scales
            weight.data = tensors[name].float() * _spread(scales, weight.shape)
    safetensors.torch.save_file(tensors, folder / "quantised", metadata={"format": "pt"})
    (folder / "quantised").replace(folder / "model.safetensors")

    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK, BLOCK],
        "modules_to_not_convert": unquantised,
    }
    (folder / "config.json").write_text(json.dumps(config))
