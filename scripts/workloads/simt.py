"""Calls of the kernels that have no roles: the writers, the merge of states and the copy."""

from typing import Any

import torch

import cute_kernels as ck
from cute_kernels.bench.ring_copy import ring_copy
from scripts.workloads.tensors import random


def append(stored: torch.dtype, width: int) -> object:
    """K's scales are computed and V's are read. Some are zero, which takes the slow way to divide."""
    caches = [torch.zeros(2, 4, 3, width, dtype=stored) for _ in range(2)]
    k, slots, k_scale = random(5, 3, width), torch.tensor([6, -1, 0, 8, 3]), torch.zeros(2, 4, 3, 1)
    v_scale = random(1, 1, 3, 2)
    k[3] = v_scale[..., 1, 0] = 0
    ck.append_kv(k, -k, caches[0], caches[1], slots, k_scale_out=k_scale, v_scale=v_scale)
    return caches, k_scale


def append_mla() -> object:
    caches = [ck.MlaCache.allocate(2, 4, format) for format in ("auto", "fp8", "fp8_ds_mla", "int8")]
    for cache in caches:
        ck.append_mla(random(5, 512), random(5, 64), torch.tensor([6, -1, 0, 8, 3]), cache)
    return caches


def append_whole_rows(odd_value: float = 0) -> object:
    formats = ("auto", "fp8_ds_v4", "mxfp8_ds_v41", "nvfp4_ds_v41")
    caches = [ck.MlaCache.allocate(2, 4, format, widths=(512, 0)) for format in formats]
    rows = random(5, 512)
    rows[4] = odd_value
    for cache in caches:
        ck.append_mla(rows, None, torch.tensor([6, -1, 0, 8, 3]), cache)
    return caches


def append_nvfp4() -> object:
    """To both kinds of NVFP4 cache. K has a global scale for each head, and V a number."""
    slots = torch.tensor([6, -1, 0, 8, 3])
    cache = ck.MlaCache.allocate(2, 4, "nvfp4_ds_mla")
    ck.append_mla(random(5, 512), random(5, 64), slots, cache)

    pools = torch.zeros(2, 2, 6, 4, 36, dtype=torch.uint8)
    k = random(5, 3, 64)
    for pool, rule in zip(pools, ("amax", "4over6"), strict=True):
        views = ck.nvfp4_views(pool, interleaved_v_scales=rule == "amax")
        scales: dict[str, Any] = {"k_block_scale": views.k_block_scale, "v_block_scale": views.v_block_scale}
        scales |= {"k_scale": random(1, 1, 3, 1), "v_scale": 0.3}
        ck.append_kv(k, -k, views.k, views.v, slots, **scales, block_scale_rule=rule)
    return cache, pools


def merge_states() -> object:
    lse = random(2, 5, 3, dtype=torch.float32)
    lse[0, 0] = lse[1, :, 0] = -torch.inf
    return ck.merge_states(random(5, 3, 72), lse[0], -random(5, 3, 72), lse[1])


def copy_and_merge() -> object:
    """Each CTA has more tiles than stages, and the last tile is short. The merge reads the copy under PDL."""
    out = random(50, 3, 64)
    lse = random(50, 3, dtype=torch.float32)
    return ck.merge_states(ring_copy(out), lse, out, -lse)
