"""An output gate, as Kimi K3 has: its sigmoid multiplies each head's value ahead of `w_o`, in the same launches."""

import torch

import cute_kernels as ck

HIDDEN, HEADS, VALUE, TOKENS = 1024, 4, 128, 3

torch.manual_seed(0)
with ck.find_gpu() or torch.device("cpu"):  # CPU tensors run the PyTorch reference
    x = torch.randn(TOKENS, HIDDEN, dtype=torch.bfloat16)
    attention = torch.randn(TOKENS, HEADS, 512, dtype=torch.bfloat16)
    w_gate = torch.randn(HIDDEN, HEADS * VALUE, dtype=torch.bfloat16) * 0.03
    w_uv = torch.randn(HEADS, 512, VALUE, dtype=torch.bfloat16) * 0.03
    w_o = torch.randn(HEADS * VALUE, HIDDEN, dtype=torch.bfloat16) * 0.03

gate = x @ w_gate
y = ck.mla_output(attention, ck.MlaOutputWeights.pack(w_uv, w_o), gate=gate)

values = torch.einsum("thl,hlv->thv", attention.float(), w_uv.float()).flatten(1)
exact = (values * gate.float().sigmoid()) @ w_o.float()
print(f"y is {list(y.shape)}, and differs from the fp32 result by {(y - exact).norm() / exact.norm():.1%}")
