"""8-bit layers of keys and values for transformers' `DynamicCache` and `StaticCache`.

Keys and values stay [batch, heads, tokens, ·] and carry their scales in their rows, so cropping,
beam search, offloading and layers that share keys all work as they are.
"""

from collections.abc import Mapping
from typing import Any

import torch
from transformers.cache_utils import (
    Cache,
    DummyLayer,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionAndSlidingWindowAttentionLayer,
    LinearAttentionAndStaticFullAttentionLayer,
    LinearAttentionAndStaticSlidingWindowAttentionLayer,
    StaticLayer,
    StaticSlidingWindowLayer,
)

from cute_kernels.nn import scaled_rows
from cute_kernels.nn.tracing import demand

Pair = tuple[torch.Tensor, torch.Tensor]

_LEAST_ROOM = 64  # tokens


def room_for(tokens: int) -> int:
    """Returns the tokens to allocate. Growing by a fraction keeps the copying linear."""
    return tokens + max(tokens // 4, _LEAST_ROOM)


def can_grow(rows: torch.Tensor, buffer: torch.Tensor, end: int) -> bool:
    """Whether the rows still view the buffer's start. Reordering the batch replaces them."""
    is_view = rows.data_ptr() == buffer.data_ptr() and len(rows) == len(buffer)
    return is_view and end <= buffer.shape[2]


def check_batch(new: int, cached: int) -> None:
    if new != cached:
        raise ValueError(f"the batch has {new} sequences; the cache holds {cached}")


class OurLayer:
    """Stands before one of transformers' layers among the bases, and takes an empty one's place."""

    keys: Any
    values: Any
    is_initialized: bool

    def __init__(self, plain: Any, stored: torch.dtype) -> None:
        # A hybrid layer's recurrent state may be there before its first keys.
        for name, value in vars(plain).items():
            setattr(self, name, value)
        self.stored = stored
        self.keys = None
        self.values = None
        self.is_initialized = False


class _ByteRows(OurLayer):
    """Quantises the new keys and values, and leaves their bytes to its other base to keep."""

    def update(self, k: torch.Tensor, v: torch.Tensor, *arguments: Any, **options: Any) -> Pair:
        plain: Any = super()
        rows = scaled_rows.quantised_bytes(k.detach(), v.detach(), self.stored)
        keys, values = plain.update(*rows, *arguments, **options)
        return keys.view(self.stored), values.view(self.stored)


class _DynamicRows(_ByteRows):
    """Between updates, the keys and values have their own type."""

    def update(self, k: torch.Tensor, v: torch.Tensor, *arguments: Any, **options: Any) -> Pair:
        if self.is_initialized:
            self._view_as(torch.uint8)
        rows = super().update(k, v, *arguments, **options)
        self._view_as(self.stored)
        return rows

    def _view_as(self, dtype: torch.dtype) -> None:
        self.keys = self.keys.view(dtype)
        self.values = self.values.view(dtype)


class _StaticRows(_ByteRows):
    """The keys and values stay uint8, and the same tensors, as a CUDA graph needs them to."""

    def __init__(self, plain: Any, stored: torch.dtype) -> None:
        super().__init__(plain, stored)
        if plain.is_initialized:  # early, so that no graph allocates it
            layer: Any = self
            no_keys = scaled_rows.empty(plain.keys, 0, torch.uint8)
            no_values = scaled_rows.empty(plain.values, 0, torch.uint8)
            layer.lazy_initialization(no_keys, no_values)


class QuantisedLayer(_DynamicRows, DynamicLayer):
    """Appends in place: the keys and values are views of buffers that have room after them."""

    def __init__(self, plain: DynamicLayer, stored: torch.dtype) -> None:
        super().__init__(plain, stored)
        self._buffers: list[torch.Tensor] = []

    def update(self, k: torch.Tensor, v: torch.Tensor, *arguments: Any, **options: Any) -> Pair:
        first = self.get_seq_length()
        if first:
            check_batch(len(k), len(self.keys))
        if torch.compiler.is_compiling():  # a graph cannot tell a view from a copy
            self._buffers = []
            return super().update(k, v, *arguments, **options)

        if not self.is_initialized:
            self.lazy_initialization(k, v)
        end = first + k.shape[2]
        if first == 0 or not self._has_room(end):
            self._buffers = [scaled_rows.empty(new, room_for(end), self.stored) for new in (k, v)]
            if first:
                for buffer, old in zip(self._buffers, (self.keys, self.values), strict=True):
                    buffer[:, :, :first] = old
        k_rows, v_rows = self._buffers
        scaled_rows.write(k, v, k_rows, v_rows, first)
        self.keys = k_rows[:, :, :end]
        self.values = v_rows[:, :, :end]
        return self.keys, self.values

    def offload(self) -> None:
        self._buffers = []
        super().offload()

    def reset(self) -> None:
        self._buffers = []
        super().reset()

    def _has_room(self, end: int) -> bool:
        return bool(self._buffers) and all(
            can_grow(rows, buffer, end)
            for rows, buffer in zip((self.keys, self.values), self._buffers, strict=True)
        )


class QuantisedWindowLayer(_DynamicRows, DynamicSlidingWindowLayer):
    pass


class QuantisedStaticLayer(_StaticRows, StaticLayer):
    pass


class QuantisedStaticWindowLayer(_StaticRows, StaticSlidingWindowLayer):
    pass


# In these four, the recurrent state beside the keys stays as it is.
class QuantisedHybridLayer(QuantisedLayer, LinearAttentionAndFullAttentionLayer):
    pass


class QuantisedHybridWindowLayer(_DynamicRows, LinearAttentionAndSlidingWindowAttentionLayer):
    pass


class QuantisedStaticHybridLayer(_StaticRows, LinearAttentionAndStaticFullAttentionLayer):
    pass


class QuantisedStaticHybridWindowLayer(
    _StaticRows, LinearAttentionAndStaticSlidingWindowAttentionLayer
):
    pass


_QUANTISED: dict[type, type] = {
    DynamicLayer: QuantisedLayer,
    DynamicSlidingWindowLayer: QuantisedWindowLayer,
    StaticLayer: QuantisedStaticLayer,
    StaticSlidingWindowLayer: QuantisedStaticWindowLayer,
    LinearAttentionAndFullAttentionLayer: QuantisedHybridLayer,
    LinearAttentionAndSlidingWindowAttentionLayer: QuantisedHybridWindowLayer,
    LinearAttentionAndStaticFullAttentionLayer: QuantisedStaticHybridLayer,
    LinearAttentionAndStaticSlidingWindowAttentionLayer: QuantisedStaticHybridWindowLayer,
}


def quantise_layer(
    cache: Cache, index: int, stored: torch.dtype, kinds: Mapping[type, type] = _QUANTISED
) -> None:
    """Put an 8-bit layer in the place of an empty one. `kinds` has ours for each of theirs."""
    while cache.layer_class_to_replicate is not None and len(cache.layers) <= index:
        cache.layers.append(cache.layer_class_to_replicate())
    if index >= len(cache.layers):  # it reads another layer's keys, as a dummy does
        return
    layer = cache.layers[index]
    if isinstance(layer, (OurLayer, DummyLayer)):
        return
    if type(layer) not in kinds:
        raise ValueError(
            f"the cache has a {type(layer).__name__}, which has no 8-bit form; "
            "use a DynamicCache or a StaticCache of plain layers, or cache_dtype=None"
        )
    if layer.is_initialized:
        demand(
            layer.get_seq_length() == 0,
            f"the cache already holds {layer.keys.dtype} keys; start from an empty one",
        )
    cache.layers[index] = kinds[type(layer)](layer, stored)
