"""DeepSeek-V4.1's attention: one softmax over a window of recent rows in 8 bits, and chosen older rows in 4."""

import torch

import cute_kernels as ck

torch.manual_seed(0)
device = ck.find_gpu() or torch.device("cpu")  # CPU tensors run the PyTorch reference
heads, scale = 16, 512**-0.5

# A row is both key and value. A model has already normalised it, and rotated its last 64 channels.
recent, older = torch.randn(128 + 256, 512, dtype=torch.bfloat16, device=device).split((128, 256))
window = ck.MlaCache.allocate(2, 64, "mxfp8_ds_v41", device=device)
compressed = ck.MlaCache.allocate(8, 32, "nvfp4_ds_v41", device=device)
ck.append_mla(recent, None, torch.arange(128, device=device), window)
ck.append_mla(older, None, torch.arange(256, device=device), compressed)

q = torch.randn(1, heads, 512, dtype=torch.bfloat16, device=device)
sinks = torch.randn(heads, device=device)
in_window = torch.arange(128, device=device)[None]
chosen = torch.randperm(256, device=device)[None, :64]  # an indexer would choose these
out = ck.sparse_mla(
    q, None, window, in_window, softmax_scale=scale, sinks=sinks, extra_cache=compressed, extra_indices=chosen
)

rows = torch.cat((recent, older[chosen[0]])).float()
weights = torch.cat((q[0].float() @ rows.T * scale, sinks[:, None]), 1).softmax(1)
exact = weights[:, :-1] @ rows
print(f"128 + 64 rows give the unquantised result to {(out - exact).norm() / exact.norm():.0%}")  # type: ignore
