"""A small DeepSeek-V4 layer with an indexer: a prompt in one step, and the same prompt with its last token decoded."""

import torch

import cute_kernels as ck
from cute_kernels.nn import V4Attention

torch.manual_seed(0)
device = ck.find_gpu() or torch.device("cpu")  # CPU tensors run the PyTorch reference
hidden, rank, heads, groups, index_heads, tokens = 128, 128, 4, 2, 4, 24
config = {
    "model_type": "deepseek_v4",
    "num_hidden_layers": 1,
    "compress_ratios": [4],
    "hidden_size": hidden,
    "q_lora_rank": rank,
    "num_attention_heads": heads,
    "o_groups": groups,
    "o_lora_rank": rank,
    "sliding_window": 8,
    "index_n_heads": index_heads,
    "index_topk": 4,
}

# Made-up weights under a checkpoint's names. `V4Attention.from_checkpoint(folder, layer)` reads real ones.
matrices = {
    "wq_a": (rank, hidden),
    "wq_b": (heads * 512, rank),
    "wkv": (512, hidden),
    "wo_a": (groups * rank, heads // groups * 512),
    "wo_b": (hidden, groups * rank),
    "indexer.wq_b": (index_heads * 128, rank),
    "indexer.weights_proj": (index_heads, hidden),
}
tensors = {"q_norm.weight": torch.ones(rank), "kv_norm.weight": torch.ones(512), "attn_sink": torch.randn(heads)}
for compressor, width in (("compressor", 512), ("indexer.compressor", 128)):
    matrices |= {f"{compressor}.wkv": (2 * width, hidden), f"{compressor}.wgate": (2 * width, hidden)}
    tensors |= {f"{compressor}.ape": torch.randn(4, 2 * width), f"{compressor}.norm.weight": torch.ones(width)}
tensors |= {f"{name}.weight": torch.randn(shape) / shape[1] ** 0.5 for name, shape in matrices.items()}

layer = V4Attention(config, tensors, layer=0, device=device).allocate_cache(pages=2, requests=2)
x = torch.randn(tokens, hidden).to(device, torch.bfloat16)


def integers(*values: int) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32, device=device)


# Two requests in one ragged step. The second has all of x but its last token.
block_table = integers(1, 0)[:, None]
starts = integers(0, tokens, 2 * tokens - 1)
step = layer.plan(block_table, starts.diff(), tokens=2 * tokens - 1, cu_seqlens_q=starts)
whole = layer(torch.cat((x, x[:-1])), step)[tokens - 1].float()

# The second goes on alone, so it must say which rings are its own.
step = layer.plan(block_table[1:], integers(tokens), tokens=1, rings=integers(1))
decoded = layer(x[None, -1:], step)[0, 0].float()
print(f"{layer}: decoding differs from the prompt by {(decoded - whole).norm() / whole.norm():.1%}")
