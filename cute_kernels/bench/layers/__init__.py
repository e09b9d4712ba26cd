"""The calls that an attention layer makes, on made-up tensors of the types that engines pass."""

from cute_kernels.bench.layers.engines import engine_recipes
from cute_kernels.bench.layers.gqa import KV_CACHES, GqaLayer
from cute_kernels.bench.layers.indexer import Indexer
from cute_kernels.bench.layers.mla import MlaLayer
from cute_kernels.bench.layers.two_pools import TwoPoolLayer

__all__ = [
    "KV_CACHES",
    "GqaLayer",
    "Indexer",
    "Layer",
    "MlaLayer",
    "TwoPoolLayer",
    "engine_recipes",
]

Layer = MlaLayer | GqaLayer | TwoPoolLayer
