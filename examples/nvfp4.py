"""Grouped-query decoding on an NVFP4 cache, in a pool that is laid out as vLLM's."""

import torch

import cute_kernels as ck

torch.manual_seed(0)
device = ck.find_gpu() or torch.device("cpu")  # CPU tensors run the PyTorch reference
pages, page, heads, kv_heads, dim, keys = 16, 16, 8, 2, 128, 200

pool = torch.empty(pages, 2 * kv_heads, page, 9 * dim // 16, dtype=torch.uint8, device=device)
k_cache, v_cache, k_blocks, v_blocks = ck.nvfp4_views(pool, interleaved_v_scales=True)

block_table = torch.randperm(pages, device=device)[None]
positions = torch.arange(keys, device=device)
slots = block_table[0, positions // page] * page + positions % page
k, v = torch.randn(2, keys, kv_heads, dim, dtype=torch.bfloat16, device=device)
ck.append_kv(k, v, k_cache, v_cache, slots, k_block_scale=k_blocks, v_block_scale=v_blocks, block_scale_rule="4over6")

q = torch.randn(1, 1, heads, dim, dtype=torch.bfloat16, device=device)
lengths = torch.tensor([keys], device=device)
out = ck.attention(
    q, k_cache, v_cache, k_block_scale=k_blocks, v_block_scale=v_blocks, block_table=block_table, seq_lens=lengths
)

exact = ck.attention(q, k[None], v[None])
error = (out - exact).norm() / exact.norm()  # type: ignore
print(f"{pool[0].nbytes // page} bytes a token, in place of {2 * k[0].nbytes}, give the result to {error:.0%}")
