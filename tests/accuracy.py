"""Checks against the accuracy bounds, and random inputs."""

import torch

from cute_kernels.reference.accuracy import BOUND, LSE_BOUND, QUANTISED_ROW_FACTOR, ROUNDED_SCALE_BOUND, row_errors

__all__ = [
    "BOUND",
    "LSE_BOUND",
    "QUANTISED_ROW_FACTOR",
    "ROUNDED_SCALE_BOUND",
    "Random",
    "assert_rows_within",
    "row_errors",
    "same_bits",
]


def assert_rows_within(result, expected, bound):
    errors = row_errors(result, expected)
    assert (errors <= bound).all(), f"the worst row is off by {errors.max():.2e}"  # NaN fails the comparison


def same_bits(a, b):
    return a.dtype == b.dtype and torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))


class Random:
    """Gives the same values on any device."""

    def __init__(self, seed=0, dtype=torch.bfloat16, device="cpu"):
        self.generator, self.dtype, self.device = torch.Generator().manual_seed(seed), dtype, device

    def normal(self, *shape, std=1.0, mean=0.0, dtype=None):
        return (torch.randn(shape, generator=self.generator) * std + mean).to(self.device, dtype or self.dtype)

    def permutation(self, count, dtype=torch.int32):
        return torch.randperm(count, generator=self.generator).to(self.device, dtype)

    def prolog_weights(self, hidden, rank, heads, std=0.05, nope=128):
        matrices = ((hidden, rank), (rank, heads * (nope + 64)), (heads, nope, 512), (hidden, 576))
        gammas = (self.normal(size, std=0.3, mean=1.0) for size in (rank, 512))
        return [*(self.normal(*shape, std=std) for shape in matrices), *gammas]
