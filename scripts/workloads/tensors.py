"""Seeded inputs, and the constants that several kinds of workload share."""

import torch

from cute_kernels.bench.inputs import Inputs

SCALE = torch.tensor(0.1)  # as a tensor, so that the softmax has a load ahead of its first item
SPIKE = 20  # times one key, so that a single warp sees the need to rescale


def random(*shape: int, dtype: torch.dtype = torch.bfloat16, std: float = 1.0) -> torch.Tensor:
    return Inputs("cpu", dtype, seed=sum(shape)).normal(*shape, std=std)


def ragged(tokens: int, *row: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    """A slice that cannot be flattened into one dimension of tokens."""
    return random(2, tokens // 2 + 1, *row, dtype=dtype)[:, 1:]
