"""The indexer of a sparse MLA layer."""

from dataclasses import dataclass, replace
from typing import Any

import torch

import cute_kernels as ck
from cute_kernels.bench.calls import Batch, Call, Recipe
from cute_kernels.bench.inputs import FP32, PAGE_SIZE, Inputs
from cute_kernels.formats import DEFAULT_INDEX_FORMAT, E4M3, INDEX_CHANNELS, ROPE


@dataclass(frozen=True)
class Indexer:
    """By default DeepSeek-V3.2's. A method with an operator's name makes a call of it."""

    hidden: int = 7168
    rank: int = 1536
    heads: int = 64
    topk: int = 2048
    dtype: torch.dtype = torch.bfloat16
    weights: str = "16-bit"  # those of the queries
    cache: str = DEFAULT_INDEX_FORMAT
    page_size: int = PAGE_SIZE
    rope_dtype: torch.dtype = FP32

    def recipes(self) -> list[Recipe]:
        return [self.index_prolog, self.select_keys, self.score_keys]

    def index_weights(self, inputs: Inputs) -> dict[str, Any]:
        """Returns the keywords that `IndexWeights.pack` and the reference take."""
        w_q, scale = inputs.weight_in(
            self.weights, self.rank, self.heads * INDEX_CHANNELS, self.dtype
        )
        return {
            "w_q": w_q,
            "w_k": inputs.weight(self.hidden, INDEX_CHANNELS, dtype=self.dtype),
            "w_w": inputs.weight(self.hidden, self.heads, dtype=self.dtype),
            "gamma": inputs.normal(INDEX_CHANNELS, std=0.3, mean=1.0, dtype=FP32),
            "beta": inputs.normal(INDEX_CHANNELS, std=0.3, dtype=FP32),
            "dequant_scale_w_q": scale,
        }

    def index_prolog(self, inputs: Inputs, batch: Batch) -> Call:
        tables = inputs.rotary(*batch.leading, ROPE // 2, dtype=self.rope_dtype)
        cos, sin = (torch.cat((table, table), -1) for table in tables)
        slots = batch.slots(inputs, self.page_size)
        pages = batch.pages(self.page_size)
        keys = ck.IndexCache.allocate(pages, self.page_size, self.cache, device=inputs.device)
        arguments = {
            "x": inputs.normal(*batch.leading, self.hidden, dtype=self.dtype),
            "cq": inputs.normal(*batch.leading, self.rank, dtype=self.dtype),
            "w": ck.IndexWeights.pack(**self.index_weights(inputs)),
            "cos": cos,
            "sin": sin,
            "slots": slots,
            "keys": keys,
        }
        return Call(ck.index_prolog, arguments, lambda: [keys.read(slots.flatten())])

    def select_keys(self, inputs: Inputs, batch: Batch) -> Call:
        paging = batch.paging(inputs, self.page_size)
        paging.pop("max_seqlen_q", None)
        arguments = {
            "q": inputs.normal(*batch.leading, self.heads, INDEX_CHANNELS, dtype=self.dtype),
            "weights": inputs.normal(*batch.leading, self.heads, std=0.01, dtype=FP32),
            "keys": inputs.index_keys(batch.pages(self.page_size), self.page_size, self.cache),
            "topk": self.topk,
        }
        return Call(ck.select_keys, arguments | paging)

    def score_keys(self, inputs: Inputs, batch: Batch) -> Call:
        """With e4m3 queries, as DeepGEMM's callers have them."""
        given = self.select_keys(inputs, replace(batch, ragged=False)).arguments
        later_tokens = inputs.integers(range(batch.tokens)).flip(0)
        scores = torch.zeros(batch.requests, batch.tokens, batch.keys, device=inputs.device)
        arguments = {
            "q": given["q"].to(E4M3.dtype),
            "weights": given["weights"],
            "keys": given["keys"],
            "block_table": given["block_table"],
            "lengths": given["seq_lens"][:, None] - later_tokens,
            "scores": scores,
        }
        return Call(ck.score_keys, arguments, lambda: [scores])
