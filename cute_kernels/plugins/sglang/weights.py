"""The weights of SGLang's MLA layer, read where SGLang keeps them."""

from typing import Any

import torch
from sglang.srt.layers.linear import ColumnParallelLinear, ReplicatedLinear, RowParallelLinear
from sglang.srt.layers.quantization.fp8 import Fp8LinearMethod
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from sglang.srt.layers.rotary_embedding.base import RotaryEmbedding
from sglang.srt.layers.rotary_embedding.rope_variant import DeepseekScalingRotaryEmbedding

from cute_kernels.plugins.fused import FusedMla
from cute_kernels.plugins.weights import Linear, Norm, wrap_mla

_PLAIN_LINEARS = (ReplicatedLinear, ColumnParallelLinear, RowParallelLinear)
_TABLE_ROPES = (RotaryEmbedding, DeepseekScalingRotaryEmbedding)
_PROJECTIONS = ("fused_qkv_a_proj_with_mqa", "q_b_proj", "o_proj")


def fused_of(layer: Any) -> FusedMla:
    """Copies nothing. A ValueError or TypeError says what the kernels cannot read."""
    if layer.q_lora_rank is None:
        raise ValueError("the model has no low-rank query")
    if type(layer.rotary_emb) not in _TABLE_ROPES or layer.rotary_emb.is_neox_style:
        raise ValueError("the model's RoPE is not plain or YaRN on interleaved pairs")
    down, q_up, out = (_linear(name, getattr(layer, name)) for name in _PROJECTIONS)
    if layer.w_kc is None or layer.w_kc.itemsize != 2:
        raise ValueError("SGLang does not keep the halves of kv_b_proj in 16 bits")
    prolog, output = wrap_mla(
        down=down,
        q_norm=Norm(layer.q_a_layernorm.weight.data, layer.q_a_layernorm.variance_epsilon),
        kv_norm=Norm(layer.kv_a_layernorm.weight.data, layer.kv_a_layernorm.variance_epsilon),
        q_up=q_up,
        w_uk=layer.w_kc,
        w_uv=layer.w_vc,
        out=out,
    )
    return FusedMla(
        prolog=prolog,
        output=output,
        cos_sin=layer.rotary_emb.cos_sin_cache,
        softmax_scale=layer.attn_mqa.scaling,
    )


def addresses_of(layer: Any) -> list[int]:
    """Of the weights that `fused_of` reads. A reload moves those that it requantises."""
    tensors: list[torch.Tensor] = [layer.w_kc, layer.w_vc]
    for name in (*_PROJECTIONS, "q_a_layernorm", "kv_a_layernorm"):
        tensors += getattr(layer, name).parameters(recurse=False)
    return [tensor.data_ptr() for tensor in tensors]


def _linear(name: str, linear: Any) -> Linear:
    if type(linear) not in _PLAIN_LINEARS:
        raise ValueError(f"{name} is a {type(linear).__name__}")
    if linear.bias is not None:
        raise ValueError(f"{name} has a bias")
    method = linear.quant_method
    if type(method) is UnquantizedLinearMethod:
        return Linear(linear.weight.data)
    # Marlin shuffles the weight. DeepGEMM only repacks the scales, in a way that `Linear` takes.
    if type(method) is Fp8LinearMethod and method.weight_block_size == [128, 128]:
        if method.use_marlin:
            raise ValueError(f"{name} is in Marlin's layout")
        return Linear(linear.weight.data, linear.weight_scale_inv.data)
    raise ValueError(f"{name} is neither 16-bit nor FP8 in 128×128 blocks")
