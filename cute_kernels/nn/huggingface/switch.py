"""`enable` and `register`. Each change to a model is noted with its undoing."""

import functools
from contextlib import ExitStack
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, Cache

from cute_kernels.formats import E4M3, QUANTISED
from cute_kernels.nn.huggingface import trial
from cute_kernels.nn.huggingface.attention import NAME, attention_forward
from cute_kernels.nn.huggingface.cache import quantise_layer
from cute_kernels.nn.huggingface.mask import make_mask
from cute_kernels.nn.huggingface.mla import FusedForward, is_mla, is_sparse, own_forward_of
from cute_kernels.nn.huggingface.sparse_mla import SparseForward
from cute_kernels.ops.checks import either


def register() -> str:
    """Make ours a choice of `attn_implementation`, and return its name."""
    AttentionInterface.register(NAME, attention_forward)
    # Without a mask function, transformers drops the padding mask silently.
    AttentionMaskInterface.register(NAME, make_mask)
    return NAME


def enable(model: Any, cache_dtype: torch.dtype | None = torch.float8_e4m3fn) -> Any:
    """Switch a decoder to our kernels on a cache of `cache_dtype`, in place, and return it.

    MLA layers run whole on the MLA kernels, and others keep their projections and run
    `ck.attention`. With None, every layer does the latter, on the model's own cache. A model that
    cannot work is refused and left as it was: to find out, it is run once on two tokens.
    """
    if cache_dtype is not None and cache_dtype not in QUANTISED:
        raise TypeError(f"cache_dtype is {cache_dtype!r}; it must be {either(QUANTISED)}, or None")
    name = type(model).__name__
    layers = _attention_layers(model)
    if model.config.is_encoder_decoder or not layers:
        raise ValueError(
            f"{name} must be a decoder whose attention goes through transformers' "
            "AttentionInterface"
        )
    fused = _fused_forwards(model, layers, cache_dtype)

    with ExitStack() as undo:
        _set_attention(model, register(), undo)
        for layer_name, layer in layers.items():
            _switch_layer(layer, cache_dtype, fused.get(layer_name), undo)
        for part in model.modules():
            if hasattr(type(part), "_prepare_static_cache"):
                _assign(part, "_prepare_static_cache", functools.partial(_static_cache, part), undo)

        # A model that fails on eager attention too, say for want of a picture, has shown nothing.
        failure = trial.failure_of(model)
        if failure is not None and _runs_on_eager_attention(model):
            reason = trial.reason_for(failure)
            raise ValueError(f"{name} cannot run on our attention: {reason}") from failure
        undo.pop_all()
    return model


def _attention_layers(model: Any) -> dict[str, Any]:
    return {
        name: module
        for name, module in model.named_modules()
        if getattr(module, "is_causal", False) and hasattr(module, "layer_idx")
    }


def _fused_forwards(
    model: Any, layers: dict[str, Any], cache_dtype: torch.dtype | None
) -> dict[str, FusedForward]:
    mla_layers = {name: layer for name, layer in layers.items() if is_mla(layer)}
    if cache_dtype is not E4M3.dtype and any(map(is_sparse, mla_layers.values())):
        raise ValueError(
            f"cache_dtype is {cache_dtype}, but {type(model).__name__} attends to the keys that "
            f"its indexer selects, which only the MLA kernels do; it must be {E4M3.dtype}"
        )
    if cache_dtype is None:
        return {}
    if mla_layers and cache_dtype is not E4M3.dtype:
        raise ValueError(
            f"cache_dtype is {cache_dtype}, but {type(model).__name__} has MLA layers, and only "
            f"{E4M3.dtype} rows of theirs hold their own scales; it must be that, or None"
        )
    return {
        name: (SparseForward if is_sparse(layer) else FusedForward)(layer, name)
        for name, layer in mla_layers.items()
    }


def _runs_on_eager_attention(model: Any) -> bool:
    with ExitStack() as undo:
        _set_attention(model, "eager", undo)
        return trial.failure_of(model) is None


def _set_attention(model: Any, implementation: str, undo: ExitStack) -> None:
    # transformers also switches the parts of a config, and may stop halfway.
    parts: list[Any] = [getattr(module, "config", None) for module in model.modules()]
    config = model.config.get_text_config()
    for each in {id(part): part for part in (config, *parts)}.values():
        if hasattr(each, "_attn_implementation_internal"):
            before = each._attn_implementation_internal
            undo.callback(setattr, each, "_attn_implementation_internal", before)

    # A vision tower has head sizes and masks of its own, and keeps its attention.
    is_whole = config is model.config
    model.set_attn_implementation(implementation if is_whole else {"text_config": implementation})
    if config._attn_implementation != implementation:  # transformers only warns
        raise ValueError(
            f"{type(model).__name__} cannot switch its attention, "
            "which does not go through AttentionInterface"
        )


def _switch_layer(
    layer: Any, cache_dtype: torch.dtype | None, fused: FusedForward | None, undo: ExitStack
) -> None:
    if not hasattr(layer, "ck_cache_dtype"):
        if is_mla(layer):
            undo.enter_context(layer.register_load_state_dict_post_hook(_follow_weights))
        else:
            undo.enter_context(layer.register_forward_pre_hook(_quantise_cache, with_kwargs=True))
    _assign(layer, "ck_cache_dtype", cache_dtype, undo)
    if fused is not None or isinstance(layer.forward, FusedForward):
        _assign(layer, "forward", fused or own_forward_of(layer), undo)


def _assign(module: Any, name: str, value: Any, undo: ExitStack) -> None:
    if name in vars(module):
        undo.callback(setattr, module, name, vars(module)[name])
    else:
        undo.callback(delattr, module, name)
    setattr(module, name, value)


def _has_our_cache(layer: Any) -> bool:
    is_8_bit = getattr(layer, "ck_cache_dtype", None) is not None
    return is_8_bit and layer.config._attn_implementation == NAME


def _quantise_cache(layer: Any, arguments: tuple, options: dict[str, Any]) -> None:
    """Runs before each attention layer, so it meets generate's, forward's and a caller's cache."""
    if _has_our_cache(layer):
        for argument in (*arguments, *options.values()):
            if isinstance(argument, Cache):
                quantise_layer(argument, layer.layer_idx, layer.ck_cache_dtype)


def _follow_weights(layer: Any, _: object) -> None:
    """An eager call would see new weights by itself, but a compiled one cannot."""
    if isinstance(layer.forward, FusedForward):
        layer.forward.follow_weights()


def _static_cache(model: Any, *arguments: Any, **options: Any) -> Cache:
    """Returns generate's StaticCache, with our layers allocated if its first use is compiled.

    That is so for a prompt in chunks. What a CUDA graph allocates, its next replay overwrites.
    """
    cache = type(model)._prepare_static_cache(model, *arguments, **options)
    if options.get("prefill_chunk_size") is None:
        return cache
    for layer in filter(_has_our_cache, _attention_layers(model).values()):
        index = layer.layer_idx
        if is_mla(layer):
            layer.forward.allocate(cache, options["batch_size"])
        elif index < len(cache.layers) and cache.layers[index].is_initialized:
            quantise_layer(cache, index, layer.ck_cache_dtype)
    return cache
