"""What the drop-ins share."""

import math
from typing import Any

import torch

from cute_kernels.ops import checks
from cute_kernels.ops.cache import DS_ROW, MlaCache
from cute_kernels.ops.checks import FLOATS, check_tensor
from cute_kernels.reference.cache import LATENT, ROPE

State = tuple[torch.Tensor, torch.Tensor]  # an output and its LSE

LOG2_E = math.log2(math.e)


def require(**options: tuple[Any, ...]) -> None:
    """Each option is its value, and then the values that can be honoured."""
    for name, (value, *allowed) in options.items():
        is_tensor = isinstance(value, torch.Tensor)
        if is_tensor or value not in allowed:
            shown = "a tensor" if is_tensor else repr(value)
            raise ValueError(f"{name} is {shown}; cute_kernels supports only {' or '.join(map(repr, allowed))}")


def split_query(name: str, q: torch.Tensor, *leading: str) -> tuple[torch.Tensor, torch.Tensor]:
    check_tensor(name, q, (*FLOATS, torch.float8_e4m3fn), (*leading, "heads", LATENT + ROPE))
    return q[..., :LATENT], q[..., LATENT:]


def wrap_pool(name: str, pool: torch.Tensor, scale: torch.Tensor | None = None) -> MlaCache:
    """These libraries tell the format by the size of a row."""
    checks.check_instance(name, pool, torch.Tensor)
    widths = (LATENT + ROPE,) if pool.itemsize > 1 else (LATENT + ROPE, DS_ROW)
    if pool.shape[-1] not in widths:
        raise ValueError(
            f"{name} has rows of {pool.shape[-1]} {pool.dtype}; they must be {' or '.join(map(str, widths))} long"
        )
    if pool.itemsize > 1:
        return MlaCache.wrap(pool, "auto", scale)
    if pool.shape[-1] == LATENT + ROPE:
        return MlaCache.wrap(pool, "fp8", scale)
    return MlaCache.wrap(pool.view(torch.uint8), "fp8_ds_mla", scale)
