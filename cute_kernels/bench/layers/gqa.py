"""A layer of grouped-query attention."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

import cute_kernels as ck
from cute_kernels.bench.calls import Batch, Call, Recipe
from cute_kernels.bench.inputs import E4M3, FP32, Inputs
from cute_kernels.formats import NVFP4
from cute_kernels.reference.blocks import decoded
from cute_kernels.reference.cache import OptionalScale
from cute_kernels.reference.glm import HEAD_DIM

E2M1_PAIRS = torch.float4_e2m1fn_x2
KV_CACHES = {
    "auto": None,
    "fp8": E4M3,
    "fp8_e5m2": torch.float8_e5m2,
    "int8": torch.int8,
    "nvfp4": E2M1_PAIRS,
    "nvfp4_4over6": E2M1_PAIRS,
}
ROTARY_PAIRS = 32  # GLM-4.5 turns half of each head


@dataclass(frozen=True)
class GqaLayer:
    """One rank's share. A method with an operator's name makes a call of it."""

    heads: int
    kv_heads: int
    head_dim: int = 128
    hidden: int | None = None  # of a GLM-4.5 layer, whose projection is ours if it is int8
    softcap: float | None = None
    sinks: bool = False
    causal: bool = True
    dtype: torch.dtype = torch.bfloat16
    weights: str = "16-bit"
    cache: str = "fp8"
    kv_scales: str | int = "tensor"  # as `Inputs.kv_cache` takes them
    page_size: int = 16
    paged: bool = True  # or else attention gets one row of K and V for each request
    rope_dtype: torch.dtype = FP32
    value_dim: int | None = None  # if it is not head_dim
    fp8_query: bool = False
    sink_dtype: torch.dtype | None = None  # if it is not dtype
    interleaved_scales: bool = False  # of an NVFP4 cache's V

    def recipes(self) -> list[Recipe]:
        has_projection = self.hidden and self.weights == "int8"
        glm = [self.glm_qkv, self.attention_pre_quant] if has_projection else []
        return [*glm, self.append_kv, self.attention, self.merge_states]

    @property
    def widths(self) -> tuple[int, int]:
        """Of a key and of a value."""
        return self.head_dim, self.value_dim or self.head_dim

    @property
    def is_nvfp4(self) -> bool:
        return KV_CACHES[self.cache] is E2M1_PAIRS

    def attention(self, inputs: Inputs, batch: Batch) -> Call:
        q_dtype = E4M3 if self.fp8_query else self.dtype
        q = inputs.normal(*batch.leading, self.heads, self.head_dim, dtype=q_dtype)
        paging = batch.paging(inputs, self.page_size) if self.paged or batch.ragged else {}
        if not self.paged:
            paging.pop("block_table", None)
        if self.is_nvfp4:
            cache = self._nvfp4_cache(inputs, batch)
        else:
            k, k_scale = self._cache(inputs, batch, self.widths[0])
            v, v_scale = self._cache(inputs, batch, self.widths[1])
            cache = {"k": k, "v": v, "k_scale": k_scale, "v_scale": v_scale}
        sinks = None
        if self.sinks:
            sinks = inputs.normal(self.heads, dtype=self.sink_dtype or self.dtype)
        tensors = {"q": q, **cache, "sinks": sinks}
        options = {"causal": self.causal, "softcap": self.softcap}
        return Call(ck.attention, {**tensors, **options, **paging})

    def append_kv(self, inputs: Inputs, batch: Batch) -> Call:
        k = inputs.normal(*batch.leading, self.kv_heads, self.widths[0], dtype=self.dtype)
        v = inputs.normal(*batch.leading, self.kv_heads, self.widths[1], dtype=self.dtype)
        if self.is_nvfp4:
            return self._append_nvfp4(k, v, inputs, batch)
        return self._writing(ck.append_kv, {"k": k, "v": v}, inputs, batch)

    def merge_states(self, inputs: Inputs, batch: Batch) -> Call:
        rows = (*batch.leading, self.heads)
        arguments = {
            "out_a": inputs.normal(*rows, self.widths[1], dtype=self.dtype),
            "out_b": inputs.normal(*rows, self.widths[1], dtype=self.dtype),
            "lse_a": inputs.normal(*rows, dtype=FP32),
            "lse_b": inputs.normal(*rows, dtype=FP32),
        }
        return Call(ck.merge_states, arguments)

    def glm_qkv(self, inputs: Inputs, batch: Batch) -> Call:
        """With the weight as `linear.weight.T`."""
        flat = replace(batch, ragged=True)
        arguments = self.glm_inputs(inputs, flat.leading[0])
        if self.is_nvfp4:  # which only append_kv writes
            return Call(ck.glm_qkv, arguments)
        return self._writing(ck.glm_qkv, arguments, inputs, flat)

    def attention_pre_quant(self, inputs: Inputs, batch: Batch) -> Call:
        """With the weight contiguous, as PyPTO has it."""
        tokens = batch.requests * batch.tokens
        x, residual, w, cos, sin = self.glm_inputs(inputs, tokens, depth_innermost=False).values()
        widths = (*(heads * HEAD_DIM for heads in w.heads), x.shape[1])
        outputs = [inputs.normal(tokens, width, dtype=self.dtype) for width in widths]
        parameters = [each for each in vars(w).values() if isinstance(each, torch.Tensor)]
        values = (x, residual, *parameters, cos, sin, *outputs)
        names = inspect.signature(ck.attention_pre_quant).parameters
        return Call(ck.attention_pre_quant, dict(zip(names, values, strict=True)), lambda: outputs)

    def glm_inputs(
        self, inputs: Inputs, tokens: int, depth_innermost: bool = True
    ) -> dict[str, Any]:
        """The arguments of `glm_qkv`, without a cache."""
        assert self.hidden is not None
        w = inputs.glm_weights(self.hidden, self.heads, self.kv_heads, depth_innermost, self.dtype)
        cos, sin = inputs.rotary(tokens, 1, ROTARY_PAIRS, dtype=self.rope_dtype)
        x = inputs.normal(tokens, self.hidden, dtype=self.dtype)
        residual = inputs.normal(tokens, self.hidden, dtype=self.dtype)
        return {"hidden_states": x, "residual": residual, "w": w, "cos": cos, "sin": sin}

    def _cache(
        self, inputs: Inputs, batch: Batch, width: int
    ) -> tuple[torch.Tensor, OptionalScale]:
        pages, page_size = self._pool_size(batch)
        dtype = KV_CACHES[self.cache] or self.dtype
        return inputs.kv_cache(pages, page_size, self.kv_heads, width, dtype, self.kv_scales)

    def _pool_size(self, batch: Batch) -> tuple[int, int]:
        """The pages, and the tokens of each."""
        if self.paged:
            return batch.pages(self.page_size), self.page_size
        return batch.requests, batch.keys

    def _nvfp4_cache(self, inputs: Inputs, batch: Batch) -> dict[str, Any]:
        """The cache's arguments of `attention`."""
        if self.kv_scales not in ("tensor", "number", "head"):
            raise ValueError(
                f"kv_scales is {self.kv_scales!r}; an NVFP4 cache takes tensor, number or head"
            )
        pages, page_size = self._pool_size(batch)
        arguments: dict[str, Any] = {}
        for name, width in zip("kv", self.widths, strict=True):
            interleaved = self.interleaved_scales and name == "v"
            cache = inputs.nvfp4_cache(
                pages, page_size, self.kv_heads, width, self.kv_scales, interleaved
            )
            names = (name, f"{name}_block_scale", f"{name}_scale")
            arguments |= dict(zip(names, cache, strict=True))
        return arguments

    def _append_nvfp4(self, k: torch.Tensor, v: torch.Tensor, inputs: Inputs, batch: Batch) -> Call:
        cache = self._nvfp4_cache(inputs, batch)

        def written() -> list[torch.Tensor]:
            scales = [cache[f"{name}_block_scale"].flatten(1, -3) for name in "kv"]
            pairs = zip((cache["k"], cache["v"]), scales, strict=True)
            return [decoded(codes, by, NVFP4, FP32) for codes, by in pairs]

        arguments = cache | {"k": k, "v": v, "k_cache": cache["k"], "v_cache": cache["v"]}
        arguments["slots"] = batch.slots(inputs, self.page_size)
        arguments["block_scale_rule"] = "4over6" if self.cache == "nvfp4_4over6" else "amax"
        return Call(ck.append_kv, arguments, written)

    def _writing(
        self, operator: Callable[..., Any], arguments: dict[str, Any], inputs: Inputs, batch: Batch
    ) -> Call:
        k, k_scale = self._cache(inputs, batch, self.widths[0])
        v, v_scale = self._cache(inputs, batch, self.widths[1])
        scale = "scale_out" if self.kv_scales == "token" else "scale"
        caches = {"k_cache": k, "v_cache": v, f"k_{scale}": k_scale, f"v_{scale}": v_scale}

        def written() -> list[torch.Tensor]:
            return [
                cache.float() * (1 if by is None else by)
                for cache, by in ((k, k_scale), (v, v_scale))
            ]

        slots = batch.slots(inputs, self.page_size)
        return Call(operator, {**arguments, **caches, "slots": slots}, written)
