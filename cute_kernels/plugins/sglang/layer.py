"""The fused layer, in place of the two halves of SGLang's DeepseekV2AttentionMLA.

Both write the same rows to the same cache, so each batch can go to either.
"""

import functools
import logging
from typing import Any, NamedTuple

import torch
from sglang.srt.layers.layer_boundary import get_attn_tp_context
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.model_executor.runner_utils.prefill_graph import is_in_prefill_graph_scope
from sglang.srt.models.deepseek_common.attention_forward_methods import AttnForwardMethod
from sglang.srt.models.deepseek_v2 import DeepseekV2AttentionMLA
from sglang.srt.runtime_context import get_forward, get_lora, get_parallel

from cute_kernels.ops.mla.cache import MlaCache
from cute_kernels.plugins.fused import MAX_FUSED_TOKENS, FusedMla, Requests
from cute_kernels.plugins.sglang import latent, weights
from cute_kernels.plugins.sglang.backend import Backend
from cute_kernels.plugins.sglang.step import made_up_requests
from cute_kernels.plugins.start_up import compile_kernels

log = logging.getLogger(__name__)


def choose_form(layer: Any, batch: Any) -> Any:
    """SGLang's handler: whether a batch takes absorbed or expanded attention."""
    backend = get_attn_backend().resolve(batch.forward_mode)
    # A prefill graph has one form for all its batches.
    if is_in_prefill_graph_scope() or not backend.may_expand or not latent.expanding_pays(batch):
        return AttnForwardMethod.MLA
    if layer.disable_chunked_prefix_cache and any(batch.extend_prefix_lens_cpu):
        return AttnForwardMethod.MLA
    return AttnForwardMethod.MHA_CHUNKED_KV


def fuse(layer: Any, backend: Backend, dtype: torch.dtype) -> None:
    """Put the fused layer in, with its kernels compiled, or else log why not."""
    if "forward_prepare" in vars(layer):  # two-batch overlap makes three back ends for one model
        return
    try:
        _check_layer(layer)
        fused = FusedLayer(layer)
        fused.compile(backend.latent_cache(layer.layer_id), dtype)
    except (ValueError, TypeError) as reason:
        _log_fallback(str(reason))
        return
    # These two, and not `forward`, since two-batch overlap calls them directly.
    layer.forward_prepare = fused.prepare
    layer.forward_core = fused.core


class _Arguments(NamedTuple):
    """Of a `FusedMla`. It runs whole in the second half, where attention overlaps the prolog."""

    x: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor
    cache: MlaCache
    requests: Requests


class FusedLayer:
    def __init__(self, layer: Any) -> None:
        self._layer = layer
        self._own_prepare = layer.forward_prepare
        self._own_core = layer.forward_core
        self._fused = weights.fused_of(layer)
        self._addresses = weights.addresses_of(layer)

    def compile(self, cache: MlaCache, dtype: torch.dtype) -> None:
        hidden = self._layer.fused_qkv_a_proj_with_mqa.input_size
        x = torch.empty(2, hidden, dtype=dtype, device=cache.device)
        zeros = torch.zeros(2, dtype=torch.int64, device=cache.device)
        requests = made_up_requests(cache.device)
        compile_kernels(cache.device, lambda: self._fused(x, zeros, zeros, cache, requests))

    def prepare(
        self, positions: torch.Tensor, hidden_states: Any, forward_batch: Any, *args: Any, **kw: Any
    ) -> Any:
        if not self._takes(hidden_states, forward_batch, *args, **kw):
            return self._own_prepare(positions, hidden_states, forward_batch, *args, **kw)
        backend = get_attn_backend().resolve(forward_batch.forward_mode)
        cache = backend.latent_cache(self._layer.layer_id)
        step = backend.forward_metadata
        slots = step.slots_of(len(hidden_states))
        return _Arguments(hidden_states, positions.long(), slots, cache, step.requests)

    def core(self, state: Any) -> Any:
        """Returns this rank's part of the output. SGLang's decoder layer sums the parts."""
        if isinstance(state, _Arguments):
            return self._current()(*state)
        return self._own_core(state)

    def _current(self) -> FusedMla:
        """Follows a reload that has moved a weight."""
        if not torch.compiler.is_compiling():
            addresses = weights.addresses_of(self._layer)
            if addresses != self._addresses:
                self._fused = weights.fused_of(self._layer)
                self._addresses = addresses
        return self._fused

    def _takes(
        self,
        x: Any,
        batch: Any,
        zero_allocator: Any = None,
        input_on_attn_tp_slices: bool = False,
        llama_4_scaling: torch.Tensor | None = None,
        prev_topk_indices: torch.Tensor | None = None,
    ) -> bool:
        """The arguments are those of SGLang's `forward_prepare`."""
        mode = batch.forward_mode
        if mode.is_idle() or not isinstance(get_attn_backend().resolve(mode), Backend):
            return False
        if not isinstance(x, torch.Tensor):
            reason = "its input is already quantised"
        elif len(x) == 0:
            return False
        elif llama_4_scaling is not None:
            reason = "the model scales queries by position"
        elif input_on_attn_tp_slices or get_attn_tp_context().input_scattered:
            reason = "its input is scattered over the ranks"
        elif get_forward().sp_active:
            reason = "its output is scattered over the ranks"
        elif is_in_prefill_graph_scope():
            reason = "a prefill graph would capture one batch's block table (prompts only)"
        elif choose_form(self._layer, batch) != AttnForwardMethod.MLA:
            reason = "expanded attention is quicker (long prompts only)"
        elif len(x) > MAX_FUSED_TOKENS:
            reason = f"its products are quicker (steps of over {MAX_FUSED_TOKENS} tokens only)"
        else:
            return True
        if not torch.compiler.is_compiling():
            _log_fallback(reason)
        return False


def _check_layer(layer: Any) -> None:
    if type(layer) is not DeepseekV2AttentionMLA:
        raise ValueError(f"{type(layer).__name__} changes DeepSeek's layer")
    if get_lora().enable_lora:
        raise ValueError("LoRA is enabled")
    if layer.o_proj.reduce_results and get_parallel().attn_tp_size > 1:
        raise ValueError("the model sums the ranks' outputs inside o_proj")


@functools.cache
def _log_fallback(reason: str) -> None:
    log.warning("Keeping SGLang's own MLA layer, with our attention inside: %s", reason)
