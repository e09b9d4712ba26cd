"""The calls that a model's attention layer makes, on made-up tensors of the types that serving engines pass."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

import cute_kernels as ck
from cute_kernels.cli.calls import Batch, Call, Recipe, Tensors
from cute_kernels.reference.cache import LATENT, ROPE
from cute_kernels.reference.glm import HEAD_DIM
from cute_kernels.reference.linear import BLOCK

E4M3, FP32 = torch.float8_e4m3fn, torch.float32
WEIGHTS = {"16-bit": None, "fp8-blocks": E4M3, "fp8": E4M3, "int8": torch.int8}
KV_CACHES = {"auto": None, "fp8": E4M3, "fp8_e5m2": torch.float8_e5m2, "int8": torch.int8}
KV_SCALES = ("tensor", "number", "head", "token")


@dataclass(frozen=True)
class MlaLayer:
    """One rank's share. Each method makes a call of the operator with its name."""

    hidden: int
    rank: int
    heads: int
    nope: int = 128
    value: int = 128
    topk: int | None = None
    dtype: torch.dtype = torch.bfloat16
    weights: str = "16-bit"
    cache: str = "fp8_ds_mla"
    page_size: int = 64
    rope_dtype: torch.dtype = FP32
    fp8_query: bool = False

    def recipes(self) -> list[Recipe]:
        sparse = [self.sparse_mla] if self.topk else []
        merge = GqaLayer(self.heads, 1, LATENT, dtype=self.dtype).merge_states  # for a context that ranks share
        return [self.mla_prolog, self.append_mla, self.mla_decode, *sparse, self.mla_output, merge]

    def mla_prolog(self, make: Tensors, batch: Batch) -> Call:
        sizes = ((self.hidden, self.rank), (self.rank, self.heads * (self.nope + ROPE)), (self.hidden, LATENT + ROPE))
        (w_dq, dq), (w_uq_qr, uq), (w_dkv_kr, dkv) = (self._matrix(make, *size) for size in sizes)
        w_uk = make.normal((self.heads, self.nope, LATENT), self.dtype, self.nope**-0.5)
        gammas = (make.normal((size,), self.dtype, 0.1, 1) for size in (self.rank, LATENT))
        scales: Any = {"dequant_scale_w_dq": dq, "dequant_scale_w_uq_qr": uq, "dequant_scale_w_dkv_kr": dkv}
        w = ck.MlaPrologWeights.pack(w_dq, w_uq_qr, w_uk, w_dkv_kr, *gammas, **scales)
        cos, sin = (make.normal((*batch.leading, ROPE // 2), self.rope_dtype, 0.7) for _ in range(2))
        x = make.normal((*batch.leading, self.hidden), self.dtype)
        arguments = {"x": x, "w": w, "cos": cos, "sin": sin, **self._q_scale(make)}
        return self._writing(ck.mla_prolog, arguments, make, batch)

    def append_mla(self, make: Tensors, batch: Batch) -> Call:
        latent, rope = (make.normal((*batch.leading, width), self.dtype) for width in (LATENT, ROPE))
        return self._writing(ck.append_mla, {"latent": latent, "rope": rope}, make, batch)

    def mla_decode(self, make: Tensors, batch: Batch) -> Call:
        keys = {"cache": self._cache(make, batch), **batch.paging(make, self.page_size)}
        return Call(ck.mla_decode, self._queries(make, batch.leading) | keys)

    def sparse_mla(self, make: Tensors, batch: Batch) -> Call:
        cache, tokens = self._cache(make, batch), batch.requests * batch.tokens
        indices = make.distinct((tokens, self.topk or batch.keys), cache.pages * cache.page_size, torch.int32)
        return Call(ck.sparse_mla, self._queries(make, (tokens,)) | {"cache": cache, "indices": indices})

    def selected_attention(self, make: Tensors, batch: Batch) -> Call:
        leading = (batch.requests, batch.tokens)
        k, v = (make.normal((*leading, batch.keys, width), self.dtype) for width in (LATENT + ROPE, LATENT))
        keys = {"k": k, "v": v, "seq_lens": batch.lengths(make)}
        return Call(ck.selected_attention, self._queries(make, leading) | keys)

    def mla_output(self, make: Tensors, batch: Batch) -> Call:
        w_uv = make.normal((self.heads, LATENT, self.value), self.dtype, LATENT**-0.5)
        w_o, scale = self._matrix(make, self.heads * self.value, self.hidden)
        w = ck.MlaOutputWeights.pack(w_uv, w_o, dequant_scale_w_o=scale)
        return Call(ck.mla_output, {"out": make.normal((*batch.leading, self.heads, LATENT), self.dtype), "w": w})

    def _matrix(self, make: Tensors, inputs: int, outputs: int) -> tuple[torch.Tensor, torch.Tensor | None]:
        if (stored := WEIGHTS[self.weights]) is None:
            return make.normal((outputs, inputs), self.dtype, inputs**-0.5).T, None
        shape = (-(-inputs // BLOCK), -(-outputs // BLOCK)) if self.weights == "fp8-blocks" else (outputs,)
        return make.normal((outputs, inputs), stored, 32).T, make.scales(shape, inputs**-0.5 / 32)

    def _q_scale(self, make: Tensors) -> dict[str, Any]:
        return {"q_scale": make.scales((), 0.5)} if self.fp8_query else {}

    def _queries(self, make: Tensors, leading: tuple[int, ...]) -> dict[str, Any]:
        dtype = E4M3 if self.fp8_query else self.dtype
        q_nope, q_rope = (make.normal((*leading, self.heads, width), dtype) for width in (LATENT, ROPE))
        return {"q_nope": q_nope, "q_rope": q_rope, "softmax_scale": 0.05, **self._q_scale(make)}

    def _cache(self, make: Tensors, batch: Batch) -> ck.MlaCache:
        scale = make.scales((), 0.04) if self.cache in ("fp8", "int8") else None
        shape = (batch.pages(self.page_size), self.page_size)
        cache = ck.MlaCache.allocate(*shape, self.cache, dtype=self.dtype, device=make.device, scale=scale)
        if make.device.type != "meta":
            latent, rope = (make.normal((math.prod(shape), width), FP32) for width in (LATENT, ROPE))
            cache.write(torch.arange(len(latent), device=make.device), latent, rope)
        return cache

    def _writing(self, operator: Callable[..., Any], arguments: dict[str, Any], make: Tensors, batch: Batch) -> Call:
        cache, slots = self._cache(make, batch), batch.slots(make, self.page_size)
        return Call(operator, arguments | {"slots": slots, "cache": cache}, lambda: cache.read(slots.flatten()))


@dataclass(frozen=True)
class GqaLayer:
    """One rank's share. Each method makes a call of the operator with its name."""

    heads: int
    kv_heads: int
    head_dim: int = 128
    hidden: int | None = None  # of a GLM-4.5 layer, whose projection is ours if its weights are int8
    softcap: float | None = None
    sinks: bool = False
    dtype: torch.dtype = torch.bfloat16
    weights: str = "16-bit"
    cache: str = "fp8"
    kv_scales: str = "tensor"
    page_size: int = 16
    rope_dtype: torch.dtype = FP32

    def recipes(self) -> list[Recipe]:
        glm = [self.glm_qkv, self.attention_pre_quant] if self.hidden and self.weights == "int8" else []
        # vLLM passes no scales for a cache that was not calibrated, and that is the same kernel as for numbers.
        unscaled = [replace(self, kv_scales="number").attention] if self.kv_scales == "tensor" else []
        return [*glm, self.append_kv, self.attention, *unscaled, self.merge_states]

    def attention(self, make: Tensors, batch: Batch) -> Call:
        q = make.normal((*batch.leading, self.heads, self.head_dim), self.dtype)
        (k, k_scale), (v, v_scale) = self._cache(make, batch), self._cache(make, batch)
        sinks = make.normal((self.heads,), self.dtype) if self.sinks else None
        options = {"k_scale": k_scale, "v_scale": v_scale, "causal": True, "softcap": self.softcap, "sinks": sinks}
        return Call(ck.attention, {"q": q, "k": k, "v": v, **options, **batch.paging(make, self.page_size)})

    def append_kv(self, make: Tensors, batch: Batch) -> Call:
        k, v = (make.normal((*batch.leading, self.kv_heads, self.head_dim), self.dtype) for _ in range(2))
        return self._writing(ck.append_kv, {"k": k, "v": v}, make, batch)

    def merge_states(self, make: Tensors, batch: Batch) -> Call:
        rows = (*batch.leading, self.heads)
        outs = {f"out_{side}": make.normal((*rows, self.head_dim), self.dtype) for side in "ab"}
        return Call(ck.merge_states, outs | {f"lse_{side}": make.normal(rows, FP32) for side in "ab"})

    def glm_qkv(self, make: Tensors, batch: Batch) -> Call:
        """With the weight as `linear.weight.T`."""
        flat = Batch(batch.requests, batch.tokens, batch.keys, ragged=True)
        return self._writing(ck.glm_qkv, self._glm_inputs(make, flat.leading[0], transposed=True), make, flat)

    def attention_pre_quant(self, make: Tensors, batch: Batch) -> Call:
        """With the weight contiguous, as PyPTO has it."""
        tokens = batch.requests * batch.tokens
        x, residual, w, cos, sin = self._glm_inputs(make, tokens, transposed=False).values()
        widths = (*(heads * HEAD_DIM for heads in w.heads), x.shape[1])
        outputs = [make.normal((tokens, width), self.dtype) for width in widths]
        values = (x, residual, *(each for each in vars(w).values() if isinstance(each, torch.Tensor)), cos, sin)
        names = inspect.signature(ck.attention_pre_quant).parameters
        return Call(ck.attention_pre_quant, dict(zip(names, (*values, *outputs), strict=True)), lambda: outputs)

    def _glm_inputs(self, make: Tensors, tokens: int, transposed: bool) -> dict[str, Any]:
        hidden, columns = self.hidden or 0, (self.heads + 2 * self.kv_heads) * HEAD_DIM
        weight = make.normal((columns, hidden), torch.int8, 32).T
        tensors = (
            *(make.normal((hidden,), self.dtype, 0.1, mean) for mean in (1, 0, 30, 0)),
            weight if transposed else weight.contiguous(),
            make.normal((columns,), torch.int32, 100),
            make.scales((columns,), hidden**-0.5 / 1000),
            *(make.normal((HEAD_DIM,), self.dtype, 0.1, mean) for mean in (1, 0, 1, 0)),
        )
        x, residual = (make.normal((tokens, hidden), self.dtype) for _ in range(2))
        cos, sin = (make.normal((tokens, HEAD_DIM // 4), self.rope_dtype, 0.7) for _ in range(2))
        w = ck.GlmQkvWeights(*tensors, kv_heads=self.kv_heads)
        return {"hidden_states": x, "residual": residual, "w": w, "cos": cos, "sin": sin}

    def _cache(self, make: Tensors, batch: Batch) -> tuple[torch.Tensor, torch.Tensor | float | None]:
        rows = (batch.pages(self.page_size), self.page_size, self.kv_heads)
        if (stored := KV_CACHES[self.cache]) is None:
            return make.normal((*rows, self.head_dim), self.dtype), None
        shape = {"tensor": (), "head": (1, 1, self.kv_heads, 1), "token": (*rows, 1)}.get(self.kv_scales)
        return make.normal((*rows, self.head_dim), stored, 25), 0.04 if shape is None else make.scales(shape, 0.04)

    def _writing(self, operator: Callable[..., Any], arguments: dict[str, Any], make: Tensors, batch: Batch) -> Call:
        (k, k_scale), (v, v_scale) = self._cache(make, batch), self._cache(make, batch)
        scale = "scale_out" if self.kv_scales == "token" else "scale"
        caches = {"k_cache": k, "v_cache": v, f"k_{scale}": k_scale, f"v_{scale}": v_scale}

        def written() -> list[torch.Tensor]:
            return [cache.float() * (1 if by is None else by) for cache, by in ((k, k_scale), (v, v_scale))]

        return Call(operator, {**arguments, **caches, "slots": batch.slots(make, self.page_size)}, written)


Layer = MlaLayer | GqaLayer
