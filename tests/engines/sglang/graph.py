"""A CUDA graph's rules on a CPU: work is recorded once, and replayed on the same memory with none of its Python."""

import copy

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

REQUESTS = 4  # every batch is padded to this many


class Graph(TorchDispatchMode):
    """Records each operator with its arguments. Under a dispatch mode, ours go through `torch.ops` too."""

    def __init__(self):
        super().__init__()
        self._work = []

    def replay(self):
        for work in self._work:
            work()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator is not torch.ops.aten._local_scalar_dense.default, "a tensor is read on the host"
        kwargs = kwargs or {}
        result = operator(*args, **kwargs)

        def again():
            for old, new in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

        self._work.append(again)
        return result


def replay_decoding(runner):
    """Sends the runner's decoding through one graph, by the protocol of SGLang's DecodeCudaGraphRunner."""
    backend, eager = runner.attn_backend, runner.model.forward
    graph = Graph()
    static = output = None

    @torch.no_grad()
    def forward(input_ids, positions, batch, **kwargs):
        nonlocal static, output
        if not batch.forward_mode.is_decode():
            return eager(input_ids, positions, batch, **kwargs)
        padding = {"req_pool_indices": 0, "seq_lens": backend.get_cuda_graph_seq_len_fill_value()}
        padding |= {"input_ids": 0, "positions": 0, "out_cache_loc": 0}
        if static is None:
            backend.init_cuda_graph_state(REQUESTS, REQUESTS)
            static = copy.copy(batch)
            static.batch_size = REQUESTS
            static.seq_lens_cpu = static.seq_lens_sum = None
            static.return_logprob = False
            for name, value in padding.items():
                setattr(static, name, getattr(batch, name).new_full((REQUESTS,), value))
            backend.init_forward_metadata_out_graph(static, in_capture=True)
            with graph:
                backend.init_forward_metadata_in_graph(static)
                output = eager(static.input_ids, static.positions, static)

        for name, value in padding.items():
            real = getattr(batch, name)
            getattr(static, name).fill_(value)[: len(real)] = real
        backend.init_forward_metadata_out_graph(static)
        graph.replay()
        result = copy.copy(output)
        result.next_token_logits = output.next_token_logits[: len(input_ids)].clone()
        return result

    runner.model.forward = forward
