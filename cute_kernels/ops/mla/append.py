"""New latent and rotary rows → their slots in an MLA cache, quantised."""

import torch

from cute_kernels.kernels.calls import AppendMlaCall
from cute_kernels.ops import backend, checks
from cute_kernels.ops.checks import FLOATS, INDICES, check_tensor
from cute_kernels.ops.mla.attention import check_has_rope
from cute_kernels.ops.mla.cache import MlaCache
from cute_kernels.ops.registry import operator
from cute_kernels.ops.token_grid import as_token_grid


@operator(writes=("cache",))
def append_mla(
    latent: torch.Tensor, rope: torch.Tensor | None, slots: torch.Tensor, cache: MlaCache
) -> None:
    """Write latent [..., 512] and rope [..., 64] to the cache's `slots` [...].

    They are already normalised and rotated. Either may have a head dimension of 1 before its last.
    Their widths are `cache.widths`: rope is None if the whole row is both key and value.
    A slot outside the pool is skipped.
    """
    checks.check_instance("cache", cache, MlaCache)
    check_tensor("slots", slots, INDICES, (...,))
    latent_width, rope_width = cache.widths
    latent = _checked_rows("latent", latent, FLOATS, (*slots.shape, latent_width))
    check_has_rope("rope", rope, cache.widths)
    if rope is not None:
        rope = _checked_rows("rope", rope, (latent.dtype,), (*slots.shape, rope_width))
    cache.check_writable(latent.dtype)
    device = checks.common_device(latent=latent, rope=rope, slots=slots, cache=cache.latent)

    executor = backend.executor_for(device)
    if executor is None:
        rope = None if rope is None else rope.reshape(-1, rope_width)
        cache.write(slots.flatten(), latent.reshape(-1, latent_width), rope)
        return

    checks.check_kernel_dtype("latent", latent.dtype)
    grid = as_token_grid(slots.shape, latent=latent, rope=rope, slots=slots)
    backend.launch(executor, AppendMlaCall(grid["latent"], grid.get("rope"), grid["slots"], cache))


def _checked_rows(
    name: str, rows: torch.Tensor, dtypes: tuple[torch.dtype, ...], shape: tuple[int, ...]
) -> torch.Tensor:
    """Returns the rows without their head dimension."""
    checks.check_instance(name, rows, torch.Tensor)
    if rows.ndim == len(shape) + 1:
        rows = rows.squeeze(-2)
    check_tensor(name, rows, dtypes, shape)
    checks.check_bulk(name, rows)
    return rows
