"""The sliding window: each token sees its own row and those of the tokens just before it."""

from typing import NamedTuple

import torch

from cute_kernels.nn.v4.step import V4Step
from cute_kernels.ops.mla.append import append_mla
from cute_kernels.ops.mla.cache import MlaCache


class Window(NamedTuple):
    """The arguments of `sparse_mla` that name a step's keys."""

    cache: MlaCache
    slots: torch.Tensor  # [tokens, size]
    counts: torch.Tensor


def append(rows: torch.Tensor, step: V4Step, rings: MlaCache, size: int) -> Window:
    """Add the new tokens' rows to their rings, and return where each token's window lies.

    A step of many tokens would overwrite rows that its first ones see. It attends to a copy of its
    requests' rings, with all its own rows after them.
    """
    ring_size = rings.page_size
    fits = size + step.most_new - 1 <= ring_size
    cache = rings if fits else _copy_with_rows(rings, step, rows)
    append_mla(rows, None, step.kept_slots(ring_size), rings)
    key = ("window", size, ring_size)
    return Window(cache, *step.shared(key, lambda: _slots(step, size, ring_size, fits)))


def _copy_with_rows(rings: MlaCache, step: V4Step, rows: torch.Tensor) -> MlaCache:
    assert rings.pool is not None
    batch = len(step.rings)
    pages = batch + -(-step.tokens // rings.page_size)
    # With the same strides, it takes the same kernels.
    pool = rings.pool.new_empty_strided((pages, *rings.pool.shape[1:]), rings.pool.stride())
    pool.view(torch.uint8)[:batch] = rings.pool.view(torch.uint8)[step.rings]
    copy = MlaCache.wrap(pool, rings.format, rings.scale)
    slots = torch.arange(step.tokens, device=rows.device) + batch * rings.page_size
    append_mla(rows, None, slots, copy)
    return copy


def _slots(
    step: V4Step, size: int, ring_size: int, fits: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    counts = (step.positions + 1).clamp(max=size)
    oldest = step.positions + 1 - counts
    positions = oldest[:, None] + torch.arange(size, device=oldest.device)
    requests = step.requests[:, None]
    if fits:
        slots = step.rings[requests] * ring_size + positions % ring_size
    else:
        old_slots = requests * ring_size + positions % ring_size
        new_slots = len(step.rings) * ring_size + step.offsets[requests] + positions
        slots = old_slots.where(positions < step.earlier[requests], new_slots)
    return slots.int(), counts.int()
