"""Checkpoints beyond those that both engines load."""

import copy
import json
from pathlib import Path

import safetensors.torch
import torch
import transformers

from tests.engines.checkpoints import BLOCK, VOCABULARY, Checkpoint, tiny, tiny_deepseek


def is_selected(query, key):
    """What the stand-in for an indexer selects, by positions: a query's own key, and a third of the earlier ones."""
    return (key == query) | ((key < query) & ((key + query) % 3 == 0))


def sparse_deepseek(folder):
    """`index_topk` makes vLLM's layers sparse. The oracle gets the selection as its mask."""
    dense = tiny_deepseek(folder, index_topk=128)

    def add_mask(model, args, kwargs):
        positions = torch.arange(args[0].shape[1])
        mask = torch.where(is_selected(positions[:, None], positions), 0.0, -torch.inf)
        return args, kwargs | {"attention_mask": mask[None, None]}

    dense.oracle.register_forward_pre_hook(add_mask, with_kwargs=True)
    return dense


# vLLM takes these classes only on a GPU, unless it is told to.
CUDA_CLASSES = {
    "DeepseekV32ForCausalLM": "vllm.models.deepseek_v32.nvidia.model:DeepseekV32ForCausalLM",
    "GlmMoeDsaForCausalLM": "vllm.models.deepseek_v32.nvidia.model:DeepseekV32ForCausalLM",
    "DeepseekV32MTPModel": "vllm.models.deepseek_v32.nvidia.mtp:DeepseekV32MTP",
}


def with_indexer(folder, model_type, **changes):
    """DeepSeek-V3.2 or GLM-5, attending to 16 keys."""
    fields = {"index_topk": 16, "index_n_heads": 8}
    if model_type == "glm_moe_dsa":
        fields["indexer_rope_interleave"] = True  # vLLM reads this, and transformers assumes it
    return tiny_deepseek(folder, model_type=model_type, **fields | changes)


def deepseek_with_drafter(folder, make=tiny_deepseek):
    """The third layer becomes the one that drafts, as in DeepSeek's checkpoints."""
    checkpoint = make(folder, num_hidden_layers=3, first_k_dense_replace=3)
    file = Path(folder, "model.safetensors")
    tensors = {name: each.clone() for name, each in safetensors.torch.load_file(file).items()}
    hidden = checkpoint.oracle.config.hidden_size
    drafter = {
        "embed_tokens": tensors["model.embed_tokens.weight"],
        "enorm": torch.ones(hidden),
        "hnorm": torch.ones(hidden),
        "eh_proj": torch.eye(hidden).repeat(1, 2),
        "shared_head.norm": torch.ones(hidden),
        "shared_head.head": tensors["lm_head.weight"],
    }
    tensors |= {f"model.layers.2.{name}.weight": each.bfloat16().clone() for name, each in drafter.items()}
    safetensors.torch.save_file(tensors, file, metadata={"format": "pt"})

    config = Path(folder, "config.json")
    changes = {"num_hidden_layers": 2, "num_nextn_predict_layers": 1}
    fields = json.loads(config.read_text())
    changes |= {name: fields[name][:2] for name in ("layer_types", "mlp_layer_types") if name in fields}
    config.write_text(json.dumps(fields | changes))
    del checkpoint.oracle.model.layers[2]
    return checkpoint


def requantised(checkpoint):
    """The oracle of an FP8 checkpoint once vLLM has rounded its scales up to powers of two, as it does for DeepGEMM."""
    oracle = copy.deepcopy(checkpoint.oracle)
    for name, weight in oracle.named_parameters():
        if ".self_attn." in name and weight.ndim == 2:
            for rows in weight.data.split(BLOCK):
                for block in rows.split(BLOCK, 1):
                    scale = (block.abs().max() / torch.finfo(torch.float8_e4m3fn).max).log2().ceil().exp2()
                    block.copy_((block / scale).to(torch.float8_e4m3fn).float() * scale)
    return Checkpoint(checkpoint.path, oracle)


def rounding_activations(checkpoint):
    """An oracle that rounds the inputs of its FP8 products to e4m3, with a scale for each 128 channels."""

    def rounded(_, arguments):
        groups = arguments[0].unflatten(-1, (-1, BLOCK))
        scale = groups.abs().amax(-1, keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
        return ((groups / scale).to(torch.float8_e4m3fn).float() * scale).flatten(-2)

    oracle = copy.deepcopy(checkpoint.oracle)
    for name, module in oracle.named_modules():
        if name.endswith(("q_a_proj", "kv_a_proj_with_mqa", "q_b_proj", "wq_b", "o_proj")):
            module.register_forward_pre_hook(rounded)
    return Checkpoint(checkpoint.path, oracle)


def tiny_gemma(folder):
    """Grouped-query attention with a softcap, and a window in the first of two layers."""
    config = transformers.Gemma2Config(
        vocab_size=VOCABULARY,
        hidden_size=256,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        query_pre_attn_scalar=48,
        sliding_window=12,
        attn_logit_softcapping=3.0,
        final_logit_softcapping=None,
    )
    checkpoint = tiny(folder, config)
    # The embeddings are the last matrix too, so the model would repeat its input unless they are small.
    model = checkpoint.oracle.model
    model.embed_tokens.weight.data /= 16
    model.norm.weight.data = (16 * model.norm.weight.data + 15).bfloat16().float()
    checkpoint.oracle.save_pretrained(folder)
    return checkpoint


def changed(checkpoint, **fields):
    """An oracle with the same weights and another config."""
    oracle = transformers.AutoModelForCausalLM.from_pretrained(
        checkpoint.path, attn_implementation="eager", dtype=torch.float32, **fields
    )
    return Checkpoint(checkpoint.path, oracle)
