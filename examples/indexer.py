"""The indexer: it caches a prompt's keys, and chooses the 32 that the last token attends to."""

import torch

import cute_kernels as ck
from cute_kernels import reference

torch.manual_seed(0)
device = ck.find_gpu() or torch.device("cpu")  # CPU tensors run the PyTorch reference
hidden, rank, heads, tokens, page, topk = 128, 128, 4, 512, 64, 32


def normal(*shape: int, std: float = 1.0) -> torch.Tensor:
    return (torch.randn(shape) * std).to(device, torch.bfloat16)


matrices = normal(rank, heads * 128, std=0.1), normal(hidden, 128, std=0.1), normal(hidden, heads, std=0.1)
gamma, beta = 1 + normal(128, std=0.1), normal(128, std=0.1)
w = ck.IndexWeights.pack(*matrices, gamma, beta)

# The indexer's cache and the attention's share a block table.
block_table = torch.randperm(tokens // page).to(device, torch.int32)[None]
keys = ck.IndexCache.allocate(tokens // page, page, "fp8", device=device)
cache = ck.MlaCache.allocate(tokens // page, page, "fp8_ds_mla", device=device)
positions = torch.arange(tokens, device=device)
slots = block_table[:, positions // page] * page + positions % page
angles = positions[:, None] * 10000 ** -(torch.arange(32, device=device) / 32)
cos, sin = angles.cos(), angles.sin()

x, cq = normal(1, tokens, hidden), normal(1, tokens, rank)  # in a model, `mla_prolog` makes cq and fills `cache`
q, weights = ck.index_prolog(x, cq, w, cos, sin, slots, keys)
seq_lens = torch.tensor([tokens], dtype=torch.int32, device=device)
chosen, counts = ck.select_keys(q[:, -1:], weights[:, -1:], keys, block_table, seq_lens, topk=topk)
out = ck.sparse_mla(normal(1, 1, 16, 512), normal(1, 1, 16, 64), cache, chosen, counts=counts, softmax_scale=0.1)

exact_q, exact_weights, k = reference.index_prolog(x, cq, *matrices, gamma, beta, cos, sin)
scores = exact_weights[0, -1] @ (exact_q[0, -1].float() @ k[0].float().T).relu()
share = torch.isin(chosen, slots[0, scores.topk(topk).indices]).float().mean()
print(f"{counts.item()} of {tokens} keys were chosen, which are {share:.0%} of the unquantised choice")

# For a program that selects by itself, these are the scores that `select_keys` compared.
own_scores = torch.empty(1, 1, tokens, device=device)
ck.score_keys(q[:, -1:], weights[:, -1:], keys, block_table, seq_lens[:, None], own_scores)
agreed = torch.isin(chosen, slots[0, own_scores.topk(topk).indices]).sum()
print(f"torch.topk on score_keys finds {agreed} of them")

# A whole layer joins the indexer's prolog to the attention's, which saves launches.
mla = normal(hidden, rank, std=0.1), normal(rank, 2 * 192, std=0.1), normal(2, 128, 512, std=0.1), normal(hidden, 576)
prolog = ck.MlaPrologWeights.pack(*mla, 1 + normal(rank, std=0.1), 1 + normal(512, std=0.1))
last = x[:, -1:], prolog, w, cos[-1:], sin[-1:], slots[:, -1:]
q_nope, q_rope, cq, q, weights = ck.indexed_prolog(*last, cache, keys)
print(f"indexed_prolog gives queries {list(q_nope.shape)} for attention, and {list(q.shape)} for the indexer")
