"""A layer of DeepSeek-V4 or V4.1: a window of recent rows, and compressed rows in a second pool."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

import cute_kernels as ck
from cute_kernels.bench.calls import Batch, Call, Recipe
from cute_kernels.bench.inputs import FP32, PAGE_SIZE, Inputs
from cute_kernels.bench.layers.indexer import Indexer
from cute_kernels.bench.layers.mla import MlaLayer
from cute_kernels.formats import DEFAULT_INDEX_FORMAT, LATENT

SOFTMAX_SCALE = LATENT**-0.5


@dataclass(frozen=True)
class TwoPoolLayer:
    """One rank's share. A method with an operator's name makes a call of it."""

    heads: int = 64
    window: int = 128
    topk: int = 512
    dtype: torch.dtype = torch.bfloat16
    cache: str = "fp8_ds_v4"  # of the window
    extra_cache: str | None = None  # of the compressed rows, if it is another
    page_size: int = PAGE_SIZE
    extra_page_size: int | None = None  # if it is not page_size
    index_heads: int | None = None  # if it selects with `select_keys`
    index_cache: str = DEFAULT_INDEX_FORMAT
    static_scales: bool = True  # whether an "fp8" cache is given any

    def recipes(self) -> list[Recipe]:
        # Some of a model's layers have only the window.
        attention = [self.sparse_mla, replace(self, topk=0).sparse_mla]
        recipes: list[Recipe] = [self._window.append_mla, self._compressed.append_mla, *attention]
        if self.index_heads:
            indexer = Indexer(
                heads=self.index_heads, topk=self.topk, dtype=self.dtype, cache=self.index_cache
            )
            recipes.append(indexer.select_keys)
        return recipes

    def sparse_mla(self, inputs: Inputs, batch: Batch) -> Call:
        """No two tokens share a row."""
        tokens = batch.requests * batch.tokens
        arguments = {
            "q_nope": inputs.normal(tokens, self.heads, LATENT, dtype=self.dtype),
            "q_rope": None,
            "softmax_scale": SOFTMAX_SCALE,
            "sinks": inputs.normal(self.heads, dtype=FP32),
            **_keys(inputs, self._window, tokens, self.window),
        }
        if self.topk:
            extra = _keys(inputs, self._compressed, tokens, self.topk)
            arguments |= {f"extra_{name}": value for name, value in extra.items()}
        return Call(ck.sparse_mla, arguments)

    @property
    def _window(self) -> MlaLayer:
        return MlaLayer(
            dtype=self.dtype,
            cache=self.cache,
            page_size=self.page_size,
            static_scales=self.static_scales,
            widths=(LATENT, 0),
        )

    @property
    def _compressed(self) -> MlaLayer:
        cache = self.extra_cache or self.cache
        return replace(self._window, cache=cache, page_size=self.extra_page_size or self.page_size)


def _keys(inputs: Inputs, pool: MlaLayer, tokens: int, each: int) -> dict[str, Any]:
    pages = math.ceil(tokens * each / pool.page_size)
    return {
        "cache": inputs.fill(pool.empty_cache(inputs, pages)),
        "indices": inputs.distinct(tokens, each, below=pages * pool.page_size),
        "counts": inputs.integers([each] * tokens),
    }
