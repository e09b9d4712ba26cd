"""vLLM's MLA layer → a `FusedMla` on the same memory, or the reason why there can be none.

Modules are known by their exact classes, since a subclass may compute anything.
"""

from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.model_executor.kernels.linear.fp8 import b12x, cutlass, deep_gemm, flashinfer, triton
from vllm.model_executor.kernels.linear.fp8.block_base import FP8BlockParams
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.layers.layernorm import LayerNorm, RMSNorm

from cute_kernels.formats import DEFAULT_INDEX_FORMAT, PLAIN_FORMAT, ROPE
from cute_kernels.ops.indexer.cache import IndexCache
from cute_kernels.ops.indexer.prolog import index_prolog
from cute_kernels.ops.indexer.weights import IndexWeights
from cute_kernels.ops.mla.cache import MlaCache
from cute_kernels.ops.mla.output import mla_output
from cute_kernels.ops.mla.prolog import mla_prolog
from cute_kernels.ops.supports import supports
from cute_kernels.plugins.fused import FusedIndexer, FusedMla
from cute_kernels.plugins.vllm.options import Options
from cute_kernels.plugins.weights import Linear, Norm, wrap_mla

# These leave an e4m3 weight as [out, in], and its scales in a form that `Linear` takes. Others,
# such as Marlin's, reorder the weight.
_BLOCK_KERNELS = (
    b12x.B12xFp8BlockLinearKernel,
    cutlass.CutlassFp8BlockLinearKernel,
    deep_gemm.DeepGemmFp8BlockLinearKernel,
    flashinfer.FlashInferFp8DeepGemmDynamicBlockLinearKernel,
    flashinfer.FlashInferTrtllmFp8BlockLinearKernel,
    triton.TritonFp8BlockLinearKernel,
)
# By name, so that the first's model need not be imported.
_LINEARS = (
    "DeepSeekV2FusedQkvAProjLinear",
    "MergedColumnParallelLinear",
    "ColumnParallelLinear",
    "RowParallelLinear",
    "ReplicatedLinear",
)
# The second multiplies the same weight by other kernels.
_UNQUANTISED = ("UnquantizedLinearMethod", "GLM52LowLatencyLinearMethod")
# These look a position up in `cos_sin_cache`, and do nothing else.
_ROTARIES = (
    rotary_embedding.RotaryEmbedding,
    rotary_embedding.DeepseekScalingRotaryEmbedding,
    rotary_embedding.YaRNScalingRotaryEmbedding,
)


class Unfit(Exception):
    """The fused layer cannot stand for vLLM's. The message says why."""


def check_layer(layer: Any, config: VllmConfig) -> None:
    """Raises `Unfit` for what is known of vLLM's generic layer before the weights are loaded."""
    query_scaling = getattr(config.model_config.hf_text_config, "llama_4_scaling", None)
    raise_first(
        {
            "its attention is sparse": layer.is_sparse,
            "the model has no low-rank query": layer.q_lora_rank is None,
            "the model gates attention's output": layer.g_proj is not None,
            "the model scales its queries by their positions": query_scaling is not None,
        }
    )
    check_projections(layer, config)


def check_projections(layer: Any, config: VllmConfig) -> None:
    """The part of that which holds for DeepSeek-V3.2's own layer too."""
    offload = config.offload_config
    is_offloaded = offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size
    rotary = layer.rotary_emb
    raise_first(
        {
            "max_fused_tokens is 0": Options.of(config).max_fused_tokens == 0,
            "LoRA is enabled": config.lora_config is not None,
            "weights are offloaded": is_offloaded,
            f"its rotary embedding is a {type(rotary).__name__}": type(rotary) not in _ROTARIES,
        }
    )
    if rotary.is_neox_style or rotary.rotary_dim != ROPE:
        raise Unfit(f"its rotary embedding does not turn {ROPE} channels in adjacent pairs")


def raise_first(obstacles: dict[str, Any]) -> None:
    """Raises `Unfit` with the first reason whose value is true."""
    for reason, applies in obstacles.items():
        if applies:
            raise Unfit(reason)


class LayerWeights:
    """Wraps a layer's weights after each load. Addresses stay the same, for captured graphs."""

    def __init__(self, layer: Any, attention: Any) -> None:
        """`layer` has the projections, and `attention` is its `MLAAttention`. They may be one."""
        self._layer = layer
        self._attention = attention
        self._relaid: dict[str, torch.Tensor] = {}

    @torch.no_grad()
    def wrap(self) -> FusedMla:
        """Raises `Unfit` if the kernels cannot read the weights where they are."""
        layer = self._layer
        parts: dict[str, Any] = {
            "down": _linear("fused_qkv_a_proj", layer.fused_qkv_a_proj),
            "q_up": _linear("q_b_proj", layer.q_b_proj),
            "out": _linear("o_proj", layer.o_proj),
            "q_norm": _norm("q_a_layernorm", layer.q_a_layernorm),
            "kv_norm": _norm("kv_a_layernorm", layer.kv_a_layernorm),
        }
        try:
            prolog, output = wrap_mla(
                **parts, w_uk=self._by_head("W_UK_T"), w_uv=self._by_head("W_UV")
            )
        except (TypeError, ValueError) as error:
            raise Unfit(str(error)) from error
        fused = FusedMla(
            prolog=prolog,
            output=output,
            cos_sin=layer.rotary_emb.cos_sin_cache,
            softmax_scale=self._attention.impl.scale,
        )
        _check_sizes(fused)
        return fused

    def _by_head(self, name: str) -> torch.Tensor:
        """Returns one of vLLM's halves of kv_b_proj [heads, in, out].

        For a 16-bit kv_b_proj both are views of it, which the kernels read as they lie. Otherwise
        they are views of a dequantised matrix. vLLM's own products take any strides, so it is given
        copies with their inputs innermost, and that matrix is freed.
        """
        parameter = getattr(self._attention, name)
        source = self._layer.kv_b_proj.weight
        is_view = parameter.untyped_storage().data_ptr() == source.untyped_storage().data_ptr()
        # Beside an 8-bit q_b_proj, the kernels take W_UK_T only with its inputs innermost.
        if is_view and (parameter.stride(-2) == 1 or self._layer.q_b_proj.weight.itemsize == 2):
            return parameter.detach()
        relaid = parameter.mT.clone(memory_format=torch.contiguous_format).mT
        if name in self._relaid:
            relaid = self._relaid[name].copy_(relaid)
        self._relaid[name] = relaid
        parameter.data = relaid
        return relaid


@torch.no_grad()
def wrap_indexer(indexer: Any, rotary: Any) -> FusedIndexer:
    """Raises `Unfit` if the kernels cannot read a `DeepseekV32Indexer`'s weights where they are."""
    query = _linear("indexer.wq_b", indexer.wq_b)
    key = _linear("indexer.wk_weights_proj", indexer.wk_weights_proj)
    norm = indexer.k_norm
    if type(norm) is not LayerNorm:
        raise Unfit("indexer.k_norm is not a plain LayerNorm")
    try:
        w = IndexWeights.wrap(
            query.weight.T,
            key.weight.T,
            norm.weight,
            norm.bias,
            eps=norm.eps,
            interleaved=not rotary.is_neox_style,
            dequant_scale_w_q=query.transposed_scale,
        )
    except (TypeError, ValueError) as error:
        raise Unfit(f"the indexer's {error}") from error

    x = w.key.new_empty((1, w.hidden))
    cq = w.key.new_empty((1, w.rank))
    index = x.new_empty(1, dtype=torch.int64)
    keys = IndexCache.allocate(1, 16, DEFAULT_INDEX_FORMAT, device=x.device)
    cos, sin = rotary.cos_sin_cache.chunk(2, -1)
    if reason := supports(index_prolog, x, cq, w, cos, sin, index, keys, positions=index):
        raise Unfit(f"the indexer's {reason}")
    return FusedIndexer(w=w, cos_sin=rotary.cos_sin_cache)


def _linear(name: str, module: Any) -> Linear:
    if type(module).__name__ not in _LINEARS:
        raise Unfit(f"{name} is a {type(module).__name__}")
    if module.bias is not None:
        raise Unfit(f"{name} has a bias")
    method = module.quant_method
    if type(method).__name__ in _UNQUANTISED:
        return Linear(module.weight)

    method = getattr(module, "scheme", method)  # compressed-tensors keeps its kernel there
    kernel = getattr(method, "fp8_linear", method)
    if not isinstance(kernel, _BLOCK_KERNELS):
        raise Unfit(f"{name} is quantised for {type(kernel).__name__}")
    if list(module.weight_block_size) != [128, 128]:
        raise Unfit(f"{name} has a scale for each block of {module.weight_block_size}")
    return Linear(module.weight, FP8BlockParams.from_layer(module).block_scale)


def _norm(name: str, module: Any) -> Norm:
    is_plain = type(module) is RMSNorm and module.has_weight and not module.variance_size_override
    if not is_plain:
        raise Unfit(f"{name} is not a plain RMSNorm")
    return Norm(module.weight, module.variance_epsilon)


def _check_sizes(fused: FusedMla) -> None:
    """The reference takes sizes that the kernels do not, so `wrap` leaves this to the operators."""
    w = fused.prolog
    x = w.absorb.new_empty((1, w.hidden))
    index = x.new_empty(1, dtype=torch.int64)
    cache = MlaCache.allocate(1, 16, PLAIN_FORMAT, dtype=w.dtype, device=w.device)
    cos, sin = fused.cos_sin.chunk(2, -1)
    reason = supports(mla_prolog, x, w, cos, sin, index, cache, positions=index)
    reason = reason or supports(mla_output, x.new_empty((1, w.heads, w.latent)), fused.output)
    if reason is not None:
        raise Unfit(reason)
