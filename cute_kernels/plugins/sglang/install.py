"""What selecting the back end does to a model runner: check, compile, and put the fused layer in.

This runs once the weights and the cache exist, and before SGLang captures its graphs.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.models.deepseek_common.attention_backend_handler import AttentionBackendRegistry
from sglang.srt.models.deepseek_v2 import DeepseekV2AttentionMLA
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from cute_kernels.formats import LATENT, ROPE
from cute_kernels.plugins.sglang import NAME
from cute_kernels.plugins.sglang.backend import Backend, DraftBackends
from cute_kernels.plugins.sglang.layer import choose_form, fuse
from cute_kernels.plugins.start_up import compile_kernels

# Sinks reach attention as an argument. These are what the modules that pass them call them.
_SINK_NAMES = ("sinks", "attention_sink_bias", "softmax_offset")


def install(runner: Any) -> Backend:
    _extend_sglang()
    backend = Backend(runner)
    device = runner.req_to_token_pool.req_to_token.device
    for owner, layer in _attention_layers(runner.model):
        try:
            _check(owner, layer, backend, runner.use_mla_backend)
            rehearsal = functools.partial(backend.rehearse, layer, _sinks_of(owner), runner.dtype)
            compile_kernels(device, rehearsal)
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"The {NAME} attention back end cannot serve layer {layer.layer_id}: {error}"
            ) from error
    for module in runner.model.modules():
        if isinstance(module, DeepseekV2AttentionMLA):
            fuse(module, backend, runner.dtype)
    return backend


@functools.cache
def _extend_sglang() -> None:
    AttentionBackendRegistry.register(NAME, choose_form)
    target = "sglang.srt.speculative.draft_utils.DraftBackendFactory._create_backend"
    HookRegistry.register(target, _add_draft_backend, HookType.BEFORE)
    HookRegistry.apply_hooks()


def _add_draft_backend(
    factory: Any, field: str, makers: dict[str, Any], error: str, stamps_children: bool = False
) -> None:
    """The factory has no registry, only the table that it passes here."""
    runner = factory.draft_model_runner
    if stamps_children:  # it asks for the decoding steps
        makers[NAME] = lambda: (NAME, DraftBackends(runner, factory.speculative_num_steps))
    else:
        makers[NAME] = lambda: (NAME, Backend(runner))


def _attention_layers(model: torch.nn.Module) -> Iterator[tuple[Any, Any]]:
    """Each RadixAttention, after the module that calls it."""
    for owner in model.modules():
        yield from ((owner, each) for each in owner.children() if isinstance(each, RadixAttention))


def _sinks_of(owner: Any) -> torch.Tensor | None:
    found = (getattr(owner, name, None) for name in _SINK_NAMES)
    return next((each for each in found if isinstance(each, torch.Tensor)), None)


def _check(owner: Any, layer: Any, backend: Backend, is_mla: bool) -> None:
    """What the operators cannot see for themselves."""
    if layer.is_cross_attention or layer.attn_type != AttentionType.DECODER:
        raise ValueError("it is not causal self-attention")
    if layer.pos_encoding_mode != "NONE" or layer.xai_temperature_len > 0:
        raise ValueError("it changes the scores by position")
    if layer.logit_cap and layer.logit_capping_method != "tanh":
        raise ValueError(f"it caps the scores by {layer.logit_capping_method}, not by tanh")
    if layer.window_anchor_at_start:
        raise ValueError("its window is anchored at the start of a block")
    if layer.out_dtype is not None:
        raise ValueError(f"it wants its output in {layer.out_dtype}")

    # The subclasses keep rows in other formats, or on other ranks.
    pool = backend.kv_layers.layer(layer.layer_id).view
    if type(pool) is not (MLATokenToKVPool if is_mla else MHATokenToKVPool):
        raise ValueError(f"its cache is a {type(pool).__name__}")
    if not is_mla:
        return
    widths = (pool.kv_lora_rank, pool.qk_rope_head_dim)
    if widths != (LATENT, ROPE):
        raise ValueError(f"its latent and rotary widths are {widths}, not {(LATENT, ROPE)}")
    has_sinks = getattr(owner, "learnable_sink_param", _sinks_of(owner)) is not None
    if layer.sliding_window_size > 0 or layer.logit_cap or has_sinks:
        raise ValueError("it is MLA with a window, a cap or sinks")
