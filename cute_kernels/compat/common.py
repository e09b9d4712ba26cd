"""What the drop-ins share."""

import math
from typing import Any

import torch

from cute_kernels.formats import E4M3, LATENT, ROPE, UNNAMED_FORMATS
from cute_kernels.ops.checks import FLOATS, check_tensor
from cute_kernels.ops.mla.cache import MlaCache

OutAndLse = tuple[torch.Tensor, torch.Tensor]

LOG2_E = math.log2(math.e)


def require(**options: tuple[Any, ...]) -> None:
    """Refuse what we lack. Each option is its value, and then the values that can be honoured."""
    for name, option in options.items():
        if option[0] is option[1]:  # the usual case, on every warm call
            continue
        value, *allowed = option
        is_tensor = isinstance(value, torch.Tensor)
        if is_tensor or value not in allowed:
            shown = "a tensor" if is_tensor else repr(value)
            raise ValueError(
                f"{name} is {shown}; cute_kernels supports only {' or '.join(map(repr, allowed))}"
            )


def split_query(name: str, q: torch.Tensor, *leading: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns views of a joined query's latent and rotary channels."""
    check_tensor(name, q, (*FLOATS, torch.float8_e4m3fn), (*leading, "heads", LATENT + ROPE))
    return q[..., :LATENT], q[..., LATENT:]


def wrap_pool(name: str, pool: torch.Tensor, scale: torch.Tensor | None = None) -> MlaCache:
    """View a pool as a cache. These libraries tell the format by the size of a row."""
    # FlashMLA also takes its bytes as int8.
    check_tensor(name, pool, (*FLOATS, E4M3.dtype, torch.uint8, torch.int8), (...,))
    stored = E4M3.dtype if pool.itemsize == 1 else None
    by_width = {each.width: each for each in UNNAMED_FORMATS if each.dtype is stored}
    if pool.shape[-1] not in by_width:
        widths = " or ".join(map(str, by_width))
        raise ValueError(
            f"{name} has rows of {pool.shape[-1]} {pool.dtype}; they must be {widths} long"
        )
    format = by_width[pool.shape[-1]]
    # A row with scales in it has several types, so its pool's own says nothing.
    return MlaCache.wrap(pool.view(torch.uint8) if format.has_scales else pool, format.name, scale)
