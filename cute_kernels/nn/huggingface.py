"""`ck.attention` as an attention implementation for Hugging Face transformers.

model = enable(AutoModelForCausalLM.from_pretrained(name))  # our attention, on an e4m3 cache
"""

from typing import Any, cast

import torch

from cute_kernels.nn import scaled_rows
from cute_kernels.nn.padding import STATIC_CACHE, Padding
from cute_kernels.ops.attention import attention
from cute_kernels.ops.kv import BYTES

NAME = "cute_kernels"


class _NoGradient(torch.autograd.Function):
    """Without this, the residual stream would carry a gradient that silently leaves attention out."""

    @staticmethod
    def forward(context: Any, out: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        return out.detach()

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> None:
        raise RuntimeError('ck.attention has no gradient; use attn_implementation="sdpa"')


def enable(model: Any, cache_dtype: torch.dtype | None = torch.float8_e4m3fn) -> Any:
    """Switch a decoder to `ck.attention` on a cache of `cache_dtype`, in place, and return it.

    An 8-bit cache has a scale for each token and head. None keeps the model's own cache.
    """
    if cache_dtype is not None and cache_dtype not in BYTES:
        raise TypeError(f"cache_dtype is {cache_dtype!r}; it must be {' or '.join(map(str, BYTES))}, or None")
    name, config = type(model).__name__, model.config.get_text_config()
    if cache_dtype is not None and getattr(config, "kv_lora_rank", None):
        raise ValueError(f"{name} caches MLA latents and not keys; use MlaAttention, or cache_dtype=None")
    layers = [each for each in model.modules() if getattr(each, "is_causal", False) and hasattr(each, "layer_idx")]
    if model.config.is_encoder_decoder or not layers:
        raise ValueError(f"{name} must be a decoder whose attention goes through transformers' AttentionInterface")

    # A vision tower has head sizes and masks of its own, and keeps its attention.
    model.set_attn_implementation(register() if config is model.config else {"text_config": register()})
    if config._attn_implementation != NAME:  # transformers only warns
        raise ValueError(f"{name} cannot switch its attention, which does not go through AttentionInterface")
    for layer in layers:
        if not hasattr(layer, "ck_cache_dtype"):
            layer.register_forward_pre_hook(_quantise_cache, with_kwargs=True)
        layer.ck_cache_dtype = cache_dtype
    return model


def register() -> str:
    """Make ours a choice of `attn_implementation`, and return its name."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, attention_forward)
    AttentionMaskInterface.register(NAME, _make_mask)  # without one, transformers drops the padding mask silently
    return NAME


def attention_forward(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """Takes [batch, heads, tokens, ·] and returns [batch, tokens, heads, ·]. A padding token's output is zeros."""
    for name in ("dropout", "output_attentions", "position_bias"):
        if isinstance(others.get(name), torch.Tensor) or others.get(name):
            raise ValueError(f'{name} is set, and ck.attention has no such thing; use attn_implementation="eager"')
    if module.training and query.requires_grad:
        raise ValueError("the model is in training mode, and ck.attention has no gradient; call model.eval()")
    causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    window = sliding_window if causal else None
    q, k, v = (tensor.transpose(1, 2) for tensor in (query, key, value))
    options: dict[str, Any] = dict(softmax_scale=scaling, causal=causal, window=window, softcap=softcap, sinks=s_aux)

    if attention_mask is None and causal and 1 < q.shape[1] < k.shape[1]:
        raise ValueError(STATIC_CACHE)
    padding = None if attention_mask is None else _padding(attention_mask, len(q), causal, window)
    if padding is None:
        out = _attend(q, k, v, **options)
    else:
        real = _attend(**vars(padding.ragged(q, k, v)), max_seqlen_q=q.shape[1], **options)
        out = real.new_zeros((*q.shape[:3], real.shape[2])).index_put_(padding.queries, real)
    return _NoGradient.apply(out, q, k, v), None


def _attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any) -> torch.Tensor:
    (k, k_scale), (v, v_scale) = scaled_rows.split(k), scaled_rows.split(v)
    return cast(torch.Tensor, attention(q, k, v, k_scale=k_scale, v_scale=v_scale, **options))


def _make_mask(*arguments: Any, **options: Any) -> torch.Tensor | None:
    from transformers.masking_utils import sdpa_mask

    mask = sdpa_mask(*arguments, **options)
    if mask is not None:
        mask.paddings = {}  # it lasts one forward pass and never changes, so only the first layer need read it
    return mask


def _padding(mask: torch.Tensor, *options: Any) -> Padding | None:
    known = getattr(mask, "paddings", {})
    if options not in known:
        known[options] = Padding.of(mask, *options)
    return known[options]


def _quantise_cache(module: Any, arguments: tuple, options: dict[str, Any]) -> None:
    """Runs before each attention layer, so it meets every cache: generate's, forward's and the caller's."""
    from cute_kernels.nn.huggingface_cache import Cache, quantise_layer

    if module.ck_cache_dtype is not None and module.config._attn_implementation == NAME:
        for argument in (*arguments, *options.values()):
            if isinstance(argument, Cache):
                quantise_layer(argument, module.layer_idx, module.ck_cache_dtype)
