"""Layers of 8-bit MLA rows for transformers' `DynamicCache` and `StaticCache`.

`keys` is uint8 [batch, 1, tokens, row], and a sequence's part of it is a run of the kernels' pages.
Those must start with its first token, so its real tokens are stored side by side, with no padding.
transformers still counts padded columns, and `values`, bool [batch, 1, tokens, 1], says which of
them were real. Cropping and beam search treat both as any keys and values.
"""

from collections.abc import Mapping
from typing import Any

import torch
from transformers.cache_utils import Cache, DynamicLayer, StaticLayer

from cute_kernels.formats import DEFAULT_FORMAT, E4M3, FORMATS
from cute_kernels.nn.huggingface.cache import (
    OurLayer,
    can_grow,
    check_batch,
    quantise_layer,
    room_for,
)
from cute_kernels.nn.tracing import demand

PAGE_SIZE = 64
_CHANGED_MASK = (
    "attention_mask differs from the one that the cached tokens came with, and an MLA cache keeps "
    "only the tokens that were real then; extend that mask, or start from an empty cache"
)


def new_pool(batch: int, tokens: int, device: torch.device) -> torch.Tensor:
    """Returns [batch, 1, tokens, row], with the tokens rounded up to whole pages."""
    pages = (tokens + PAGE_SIZE - 1) // PAGE_SIZE
    shape = (batch, 1, pages * PAGE_SIZE, FORMATS[DEFAULT_FORMAT].width)
    return torch.zeros(shape, dtype=torch.uint8, device=device)


class _LatentRows(OurLayer):
    def update(self, *_: Any, **__: Any) -> None:
        raise ValueError(
            "the cache holds 8-bit MLA rows, which only a model under huggingface.enable can use; "
            "start from an empty one"
        )


class LatentLayer(_LatentRows, DynamicLayer):
    """The keys are a view of a pool that has room after them."""

    def __init__(self, plain: DynamicLayer, stored: torch.dtype) -> None:
        super().__init__(plain, stored)
        self._pool: torch.Tensor | None = None

    def check_mask(self, is_real: torch.Tensor) -> None:
        """Check a step's mask [batch, keys] against the earlier ones."""
        if length := self.get_seq_length():
            check_batch(len(is_real), len(self.keys))
            demand((is_real[:, :length] == self.values[:, 0, :, 0]).all(), _CHANGED_MASK)

    def extend(self, is_real: torch.Tensor, tokens: int) -> torch.Tensor:
        """Count a step's columns, and return the pool in which its real tokens belong."""
        first = self.get_seq_length()
        end = first + tokens
        is_traced = torch.compiler.is_compiling()  # a graph cannot tell a view from a copy
        pool = None if is_traced or first == 0 else self._pool
        if pool is None or not can_grow(self.keys, pool, end):
            pool = new_pool(len(is_real), end if is_traced else room_for(end), is_real.device)
            if first:
                pool[:, :, :first] = self.keys
        self._pool = None if is_traced else pool
        self.keys = pool[:, :, :end]
        self.values = is_real[:, None, :, None]
        self.device = pool.device
        self.is_initialized = True
        return pool

    def columns_after(self, tokens: int) -> int:
        """Returns a bound on the columns that are in use once so many are added."""
        return self.get_seq_length() + tokens

    def reset(self) -> None:
        self._pool = None
        super().reset()


class StaticLatentLayer(_LatentRows, StaticLayer):
    cumulative_length: torch.Tensor

    def __init__(self, plain: StaticLayer, stored: torch.dtype) -> None:
        super().__init__(plain, stored)
        if plain.is_initialized:  # early, so that no graph allocates it
            self.allocate(plain.batch_size, plain.device)

    def allocate(self, batch: int, device: torch.device) -> None:
        self.device = device
        self.batch_size = batch
        self.keys = new_pool(batch, self.max_cache_len, device)
        self.values = torch.zeros(batch, 1, self.max_cache_len, 1, dtype=torch.bool, device=device)
        self.cumulative_length = self.cumulative_length.to(device)
        if not torch.compiler.is_compiling():  # or a CUDA graph would copy them at each step
            for tensor in (self.keys, self.values, self.cumulative_length):
                torch._dynamo.mark_static_address(tensor)
        self.is_initialized = True

    def check_mask(self, is_real: torch.Tensor) -> None:
        if self.is_initialized:
            check_batch(len(is_real), len(self.keys))
            is_new = torch.arange(self.max_cache_len, device=self.device) >= self.cumulative_length
            demand(((is_real == self.values[:, 0, :, 0]) | is_new).all(), _CHANGED_MASK)

    def extend(self, is_real: torch.Tensor, tokens: int) -> torch.Tensor:
        if not self.is_initialized:
            self.allocate(len(is_real), is_real.device)
        self.values.copy_(is_real[:, None, :, None])
        self.cumulative_length.add_(tokens)
        return self.keys

    def columns_after(self, tokens: int) -> int:
        return self.max_cache_len if self.is_initialized else tokens


LatentRows = LatentLayer | StaticLatentLayer
_LATENT: dict[type, type] = {DynamicLayer: LatentLayer, StaticLayer: StaticLatentLayer}


def latent_layer(cache: Cache, index: int, kinds: Mapping[type, type] = _LATENT) -> LatentRows:
    """Returns the cache's layer, after putting one of ours in the place of an empty one."""
    if cache.offloading:
        raise ValueError(
            "the cache is offloaded, but the MLA kernels write their rows in place; "
            "keep it on the GPU, or use cache_dtype=None"
        )
    quantise_layer(cache, index, E4M3.dtype, kinds)
    layer = cache.layers[index]
    if not isinstance(layer, (LatentLayer, StaticLatentLayer)):
        raise ValueError(f"the cache has a {type(layer).__name__}, which holds no MLA rows")
    return layer
