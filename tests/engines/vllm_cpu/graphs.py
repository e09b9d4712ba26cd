"""Replays in Python, which keep the rules of a CUDA graph.

A replay gets the tensors and host values of its capture, never those of the current batch. So a step is right only if
all that it reads of a batch lies in buffers that vLLM refills. vLLM's own code pads the batch and picks the graph.
"""

import functools
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context, is_forward_context_available, override_forward_context


def capture(manager, create_forward_fn, *args, **kwargs):
    """In place of `CudaGraphManager.capture`."""
    for mode in (CUDAGraphMode.PIECEWISE, CUDAGraphMode.FULL):
        for batch in manager._capture_descs.get(mode, ()):
            forward = functools.partial(create_forward_fn(batch), mode)
            forward()
            if mode is CUDAGraphMode.FULL:
                manager.graphs[batch] = SimpleNamespace(replay=forward)
    manager._graphs_captured = True


class Piece:
    """In place of `CUDAGraphWrapper`, around a piece of the compiled model between two attentions."""

    def __init__(self, runnable, vllm_config, runtime_mode, cudagraph_options=None):
        self.runnable = runnable
        self.mode = runtime_mode
        self.captured = {}

    def __call__(self, *args):
        if not is_forward_context_available() or get_forward_context().cudagraph_runtime_mode is not self.mode:
            return self.runnable(*args)
        batch = get_forward_context().batch_descriptor
        with override_forward_context(None):  # an operator that needs the batch's metadata cannot be in a piece
            if batch not in self.captured:
                self.captured[batch] = args, self.runnable(*args)
                return self.captured[batch][1]
            captured_args, results = self.captured[batch]
            for kept, new in zip(tree_leaves(results), tree_leaves(self.runnable(*captured_args)), strict=True):
                if isinstance(kept, torch.Tensor):
                    kept.copy_(new)
        return results
