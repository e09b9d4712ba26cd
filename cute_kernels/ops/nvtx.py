"""NVTX ranges that name the operators in Nsight."""

import os
from collections.abc import Callable
from typing import TypeVar

import torch

SWITCH = "CUTE_KERNELS_NVTX"

Operator = TypeVar("Operator", bound=Callable)


def nvtx_range(operator: Operator, name: str | None = None) -> Operator:
    """The switch is read once, at import. When it is off there is no wrapper, so a call pays nothing."""
    if os.environ.get(SWITCH) != "1":
        return operator
    return torch.cuda.nvtx.range(f"ck.{name or operator.__name__}")(operator)
