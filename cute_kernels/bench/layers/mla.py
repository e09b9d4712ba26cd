"""A layer of multi-head latent attention."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

import cute_kernels as ck
from cute_kernels.bench.calls import Batch, Call, Recipe
from cute_kernels.bench.inputs import E4M3, FP32, PAGE_SIZE, POISON, Inputs
from cute_kernels.bench.layers.gqa import GqaLayer
from cute_kernels.bench.layers.indexer import Indexer
from cute_kernels.formats import (
    DEFAULT_FORMAT,
    DEFAULT_INDEX_FORMAT,
    FORMATS,
    INDEX_PAGE_STEP,
    LATENT,
    ROPE,
)

SOFTMAX_SCALE = 0.1352338  # DeepSeek-V3's

# The weights and the scales that `pack` and the reference take.
Unpacked = tuple[list[torch.Tensor], dict[str, Any]]
_INNER = ("w", "q_nope", "q_rope")  # arguments of a layer's parts that the whole does not have


@dataclass(frozen=True)
class MlaLayer:
    """One rank's share, by default all of DeepSeek-V3's.

    A method with an operator's name makes a call of it.
    """

    hidden: int = 7168
    rank: int = 1536
    heads: int = 128
    nope: int = 128
    value: int = 128
    topk: int | None = None
    index_heads: int | None = None  # if its indexer is ours too
    gate: bool = False  # of the output
    dtype: torch.dtype = torch.bfloat16
    weights: str | tuple[str, str, str] = "16-bit"  # or those of the down, up and output matrices
    any_scale: bool = False  # whether block scales may be other than powers of two
    cache: str = DEFAULT_FORMAT
    index_cache: str = DEFAULT_INDEX_FORMAT
    page_size: int = PAGE_SIZE
    layout: str = "PA_BSND"
    rope_dtype: torch.dtype = FP32
    fp8_query: bool = False
    static_scales: bool = True  # whether e4m3 queries and an "fp8" or "int8" cache are given any
    widths: tuple[int, int] = (LATENT, ROPE)  # with others, the projections are not ours

    def recipes(self) -> list[Recipe]:
        if self.widths != (LATENT, ROPE):
            return [self.append_mla, self.mla_decode, *([self.sparse_mla] if self.topk else [])]
        sparse = [self.sparse_mla, self.sparse_mla_output] if self.topk else []
        indexer = self._indexer_recipes()
        # For a context that ranks share.
        merge = GqaLayer(self.heads, 1, LATENT, dtype=self.dtype).merge_states
        dense = [self.mla_decode, self.mla_decode_output, self.mla_layer]
        return [self.mla_prolog, self.append_mla, *dense, *sparse, self.mla_output, merge, *indexer]

    def prolog_weights(self, inputs: Inputs) -> Unpacked:
        weights = inputs.prolog_weights(
            self.hidden, self.rank, self.heads, nope=self.nope, dtype=self.dtype
        )
        scales = {}
        down, up, _ = self._formats
        for index, name, format in ((0, "w_dq", down), (1, "w_uq_qr", up), (3, "w_dkv_kr", down)):
            if format != "16-bit":
                depth, features = weights[index].shape
                weights[index], scales[f"dequant_scale_{name}"] = inputs.weight_in(
                    format, depth, features, self.dtype, self.any_scale
                )
        return weights, scales

    def output_weights(self, inputs: Inputs) -> Unpacked:
        w_uv = inputs.weight(self.heads, LATENT, self.value, dtype=self.dtype)
        depth = self.heads * self.value
        *_, format = self._formats
        w_o, scale = inputs.weight_in(format, depth, self.hidden, self.dtype, self.any_scale)
        return [w_uv, w_o], {"dequant_scale_w_o": scale}

    def mla_prolog(self, inputs: Inputs, batch: Batch, unpacked: Unpacked | None = None) -> Call:
        weights, scales = unpacked or self.prolog_weights(inputs)
        tables = inputs.rotary(*batch.leading, ROPE // 2, dtype=self.rope_dtype)
        cos, sin = (torch.cat((table, table), -1) for table in tables)
        slots = batch.slots(inputs, self.page_size)
        x = inputs.normal(*batch.leading, self.hidden, dtype=self.dtype)
        w = ck.MlaPrologWeights.pack(*weights, **scales)
        arguments = {"x": x, "w": w, "cos": cos, "sin": sin} | self._q_scale(inputs)
        return _writing(ck.mla_prolog, arguments, slots, self._empty_cache(inputs, batch))

    def indexed_prolog(self, inputs: Inputs, batch: Batch) -> Call:
        prolog = self.mla_prolog(inputs, batch).arguments
        index = self._indexer.index_prolog(inputs, batch).arguments
        cache, keys, slots = prolog["cache"], index["keys"], prolog["slots"].flatten()
        arguments = prolog | {"index_w": index["w"], "keys": keys}
        return Call(ck.indexed_prolog, arguments, lambda: [*cache.read(slots), keys.read(slots)])

    def append_mla(self, inputs: Inputs, batch: Batch) -> Call:
        latent, rope = (
            inputs.normal(*batch.leading, width, dtype=self.dtype) if width else None
            for width in self.widths
        )
        slots = batch.slots(inputs, self.page_size)
        cache = self._empty_cache(inputs, batch)
        return _writing(ck.append_mla, {"latent": latent, "rope": rope}, slots, cache)

    def mla_decode(self, inputs: Inputs, batch: Batch) -> Call:
        arguments = self._queries(inputs, batch.leading) | batch.paging(inputs, self.page_size)
        cache = inputs.fill(self._empty_cache(inputs, batch))
        return Call(ck.mla_decode, arguments | {"cache": cache})

    def sparse_mla(self, inputs: Inputs, batch: Batch) -> Call:
        tokens = batch.requests * batch.tokens
        cache = inputs.fill(self._empty_cache(inputs, batch))
        topk = self.topk or batch.keys
        indices = inputs.distinct(tokens, topk, below=cache.pages * cache.page_size)
        queries = self._queries(inputs, (tokens,))
        return Call(ck.sparse_mla, queries | {"cache": cache, "indices": indices})

    def selected_attention(self, inputs: Inputs, batch: Batch) -> Call:
        leading = (batch.requests, batch.tokens)
        queries = self._queries(inputs, leading)
        topk = self.topk or batch.keys
        k = inputs.normal(*leading, topk, LATENT + ROPE, dtype=self.dtype)
        v = inputs.normal(*leading, topk, LATENT, dtype=self.dtype)
        seq_lens = inputs.integers(batch.lengths)
        return Call(ck.selected_attention, queries | {"k": k, "v": v, "seq_lens": seq_lens})

    def mla_output(self, inputs: Inputs, batch: Batch, unpacked: Unpacked | None = None) -> Call:
        w = self._packed_output(inputs, unpacked)
        out = inputs.normal(*batch.leading, self.heads, LATENT, dtype=self.dtype)
        return Call(ck.mla_output, {"out": out, "w": w} | self._gate(inputs, out))

    def mla_decode_output(self, inputs: Inputs, batch: Batch) -> Call:
        return self._with_output(ck.mla_decode_output, inputs, self.mla_decode(inputs, batch))

    def sparse_mla_output(self, inputs: Inputs, batch: Batch) -> Call:
        return self._with_output(ck.sparse_mla_output, inputs, self.sparse_mla(inputs, batch))

    def mla_layer(self, inputs: Inputs, batch: Batch) -> Call:
        prolog = self.mla_prolog(inputs, batch).arguments
        decode = self.mla_decode_output(inputs, batch).arguments
        shared = {name: value for name, value in (prolog | decode).items() if name not in _INNER}
        return Call(ck.mla_layer, shared | {"prolog": prolog["w"], "output": decode["w"]})

    def decode_step(self, inputs: Inputs, batch: Batch) -> Call:
        """The whole layer, on one new token of each request, which then attends to its own row."""
        layer = self.mla_layer(inputs, batch)
        cache = layer.arguments["cache"]
        positions = layer.arguments["seq_lens"].long()[:, None] - 1
        pages = layer.arguments["block_table"].gather(1, positions // self.page_size)
        slots = pages * self.page_size + positions % self.page_size

        def poison() -> None:
            cache.pool.view(torch.uint8).flatten(0, 1).index_fill_(0, slots.flatten(), POISON)

        return Call(
            layer.with_arguments(slots=slots), {}, lambda: cache.read(slots.flatten()), poison
        )

    def empty_cache(self, inputs: Inputs, pages: int) -> ck.MlaCache:
        format = FORMATS[self.cache]
        is_scaled = format.dtype is not None and not format.has_scales and self.static_scales
        return ck.MlaCache.allocate(
            pages,
            self.page_size,
            self.cache,
            dtype=self.dtype,
            device=inputs.device,
            scale=inputs.normal(std=0.002, mean=0.04, dtype=FP32) if is_scaled else None,
            layout=self.layout,
            widths=self.widths,
        )

    @property
    def _formats(self) -> tuple[str, str, str]:
        if isinstance(self.weights, str):
            return self.weights, self.weights, self.weights
        return self.weights

    def _indexer_recipes(self) -> list[Recipe]:
        if self.index_heads is None or self.topk is None or self.page_size % INDEX_PAGE_STEP:
            return []
        return [*self._indexer.recipes(), self.indexed_prolog]

    @property
    def _indexer(self) -> Indexer:
        assert self.index_heads is not None and self.topk is not None
        return Indexer(
            hidden=self.hidden,
            rank=self.rank,
            heads=self.index_heads,
            topk=self.topk,
            dtype=self.dtype,
            weights=self._formats[1],
            cache=self.index_cache,
            page_size=self.page_size,
            rope_dtype=self.rope_dtype,
        )

    def _packed_output(
        self, inputs: Inputs, unpacked: Unpacked | None = None
    ) -> ck.MlaOutputWeights:
        weights, scales = unpacked or self.output_weights(inputs)
        return ck.MlaOutputWeights.pack(*weights, **scales)

    def _with_output(self, operator: Callable[..., Any], inputs: Inputs, attention: Call) -> Call:
        arguments = attention.arguments | {"w": self._packed_output(inputs)}
        return Call(operator, arguments | self._gate(inputs, attention.arguments["q_nope"]))

    def _gate(self, inputs: Inputs, latents: torch.Tensor) -> dict[str, Any]:
        if not self.gate:
            return {}
        return {"gate": inputs.normal(*latents.shape[:-1], self.value, dtype=self.dtype)}

    def _q_scale(self, inputs: Inputs) -> dict[str, Any]:
        is_scaled = self.fp8_query and self.static_scales
        return {"q_scale": inputs.normal(std=0.06, mean=0.5, dtype=FP32)} if is_scaled else {}

    def _queries(self, inputs: Inputs, leading: tuple[int, ...]) -> dict[str, Any]:
        dtype = E4M3 if self.fp8_query else self.dtype
        q_nope, q_rope = (
            inputs.normal(*leading, self.heads, width, std=0.5, dtype=dtype) if width else None
            for width in self.widths
        )
        return {
            "q_nope": q_nope,
            "q_rope": q_rope,
            "softmax_scale": SOFTMAX_SCALE,
            **self._q_scale(inputs),
        }

    def _empty_cache(self, inputs: Inputs, batch: Batch) -> ck.MlaCache:
        return self.empty_cache(inputs, batch.pages(self.page_size))


def _writing(
    operator: Callable[..., Any], arguments: dict[str, Any], slots: torch.Tensor, cache: ck.MlaCache
) -> Call:
    def written() -> list[torch.Tensor]:
        return [part for part in cache.read(slots.flatten()) if part.shape[1]]

    return Call(operator, arguments | {"slots": slots, "cache": cache}, written)
