"""The fused MLA layer on an engine's batch: tokens [tokens, hidden] of any mix of requests.

Nothing here reads a tensor on the host, so a step can be captured in a CUDA graph.
"""

from dataclasses import dataclass

import torch

from cute_kernels.ops.indexer.cache import IndexCache
from cute_kernels.ops.indexer.indexed_prolog import indexed_prolog
from cute_kernels.ops.indexer.weights import IndexWeights
from cute_kernels.ops.mla.cache import MlaCache
from cute_kernels.ops.mla.layer import mla_layer
from cute_kernels.ops.mla.output import MlaOutputWeights
from cute_kernels.ops.mla.prolog import mla_prolog
from cute_kernels.ops.mla.prolog_weights import MlaPrologWeights

# The most new tokens of a request for which attention should stay absorbed. For a query and a key,
# the absorbed form takes 1,536 FLOP a head more than the expanded one. Expanding a key and moving
# the result is worth about 490,000, which some 320 queries repay.
MAX_ABSORBED_TOKENS = 256
# The most tokens of a step for the fused layer. It saves a few launches, but by 2,048 tokens its
# FP8 projections are modelled at twice the tensor cores' time, which an engine's come close to.
MAX_FUSED_TOKENS = 1024
# Engines leave rotated pairs side by side, and their own layer shares the cache.
_ROPE_ORDER = "pairs"


@dataclass(frozen=True, eq=False)
class Requests:
    """Whose the tokens are. Rows past the last request are a graph's padding, and give zeros."""

    block_table: torch.Tensor  # [requests, pages]
    seq_lens: torch.Tensor  # [requests], counting the new tokens
    cu_seqlens_q: torch.Tensor  # [requests + 1]
    max_seqlen_q: int  # a hint


@dataclass(frozen=True, eq=False, kw_only=True)
class FusedMla:
    """One rank's heads of one layer. The caller sums the ranks' results."""

    prolog: MlaPrologWeights
    output: MlaOutputWeights
    cos_sin: torch.Tensor  # [positions, 64]: 32 cosines and then 32 sines, as engines keep them
    softmax_scale: float

    def __call__(
        self,
        x: torch.Tensor,
        positions: torch.Tensor,
        slots: torch.Tensor,
        cache: MlaCache,
        requests: Requests,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Add x's tokens to the cache, and return their output. A slot of -1 writes nothing."""
        cos, sin = self.cos_sin.chunk(2, -1)
        return mla_layer(
            x,
            self.prolog,
            cos,
            sin,
            slots,
            cache,
            requests.block_table,
            requests.seq_lens,
            self.output,
            softmax_scale=self.softmax_scale,
            positions=positions,
            rope_order=_ROPE_ORDER,
            cu_seqlens_q=requests.cu_seqlens_q,
            max_seqlen_q=requests.max_seqlen_q,
            out=out,
        )

    def queries(
        self, x: torch.Tensor, positions: torch.Tensor, slots: torch.Tensor, cache: MlaCache
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Add x's tokens to the cache, and return `mla_prolog`'s results, for sparse attention."""
        cos, sin = self.cos_sin.chunk(2, -1)
        return mla_prolog(
            x, self.prolog, cos, sin, slots, cache, positions=positions, rope_order=_ROPE_ORDER
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class FusedIndexer:
    """One layer's indexer, which every rank has whole."""

    w: IndexWeights
    cos_sin: torch.Tensor

    def queries(
        self,
        layer: FusedMla,
        x: torch.Tensor,
        positions: torch.Tensor,
        slots: torch.Tensor,
        cache: MlaCache,
        keys: IndexCache,
    ) -> tuple[torch.Tensor, ...]:
        """Add x's tokens to both caches, and return `indexed_prolog`'s results."""
        cos, sin = layer.cos_sin.chunk(2, -1)
        index_cos, index_sin = self.cos_sin.chunk(2, -1)
        return indexed_prolog(
            x,
            layer.prolog,
            self.w,
            cos,
            sin,
            slots,
            cache,
            keys,
            index_cos=index_cos,
            index_sin=index_sin,
            positions=positions,
            rope_order=_ROPE_ORDER,
        )
