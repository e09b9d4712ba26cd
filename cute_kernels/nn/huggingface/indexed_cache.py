"""latent_cache.py's layers with the indexer's 8-bit keys beside their rows.

The keys are uint8 [batch, pages, page, 132], in the same pages as the rows. They stand among the
layer's `compressed_states`, which transformers reorders, repeats and resets with the batch.
"""

from typing import Any

import torch
from transformers.cache_utils import (
    Cache,
    DynamicCompressedLayer,
    DynamicLayer,
    StaticCompressedLayer,
    StaticLayer,
)

from cute_kernels.formats import DEFAULT_INDEX_FORMAT, INDEX_FORMATS
from cute_kernels.nn.huggingface.latent_cache import (
    PAGE_SIZE,
    LatentLayer,
    StaticLatentLayer,
    latent_layer,
)

_STREAM = "indexer"


def new_index_pool(batch: int, pages: int, device: torch.device) -> torch.Tensor:
    shape = (batch, pages, PAGE_SIZE, INDEX_FORMATS[DEFAULT_INDEX_FORMAT].width)
    return torch.zeros(shape, dtype=torch.uint8, device=device)


class IndexedLayer(LatentLayer, DynamicCompressedLayer):
    def index_pool(self, pages: int) -> torch.Tensor:
        """Returns the keys, in as many pages a sequence as `extend` gave the rows."""
        old = self.compressed_states.get(_STREAM)
        # A graph that compared the sizes would be compiled again whenever the answer changed.
        if old is not None and not torch.compiler.is_compiling() and old.shape[1] == pages:
            return old
        pool = new_index_pool(len(self.keys), pages, self.device)
        if old is not None:
            kept = min(old.shape[1], pages)
            pool[:, :kept] = old[:, :kept]
        self.compressed_states[_STREAM] = pool
        return pool

    def crop(self, tokens_to_remove: int) -> None:
        """A page's scales follow all its keys, so it stays whole. New keys overwrite the old."""
        DynamicLayer.crop(self, tokens_to_remove)
        if self.get_seq_length() == 0:  # the next batch may have another size
            self.compressed_states.clear()


class StaticIndexedLayer(StaticLatentLayer, StaticCompressedLayer):
    def __init__(self, plain: StaticCompressedLayer, stored: torch.dtype) -> None:
        super().__init__(plain, stored)
        self.compressed_states.clear()  # a layer that was reset still has its 16-bit keys

    def index_pool(self, pages: int) -> torch.Tensor:
        if _STREAM not in self.compressed_states:
            pool = new_index_pool(self.batch_size, pages, self.device)
            if not torch.compiler.is_compiling():
                torch._dynamo.mark_static_address(pool)
            self.compressed_states[_STREAM] = pool
        return self.compressed_states[_STREAM]


IndexedRows = IndexedLayer | StaticIndexedLayer
_INDEXED: dict[type, type] = {
    DynamicCompressedLayer: IndexedLayer,
    StaticCompressedLayer: StaticIndexedLayer,
}


def indexed_layer(cache: Cache, index: int) -> IndexedRows:
    """Returns the cache's layer, after putting one of ours in the place of an empty one."""
    kind = type(cache.layers[index]) if index < len(cache.layers) else DynamicLayer
    if kind in (DynamicLayer, StaticLayer, LatentLayer, StaticLatentLayer):
        raise ValueError(
            "the cache has no place for an indexer's keys; make it with the model's config"
        )
    layer: Any = latent_layer(cache, index, _INDEXED)
    return layer
