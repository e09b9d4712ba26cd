"""The fused layer, in place of vLLM's whole MLA layer.

vLLM compiles one graph for all batch sizes, and captures its pieces around attention. So the layer
is one opaque operator there, which chooses for each step between our kernels and vLLM's own layer.
The sum over the ranks stays in the graph, where vLLM may fuse it with the next norm.
"""

import functools
from typing import Any

import torch
from torch.nn.modules.module import register_module_module_registration_hook
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import VllmConfig
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.logger import init_logger
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.attention.kv_transfer_utils import maybe_transfer_kv_layer
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper as VllmLayer
from vllm.utils.torch_utils import (
    LayerNameType,
    _encode_layer_name,
    _resolve_layer_name,
    direct_register_custom_op,
)

from cute_kernels.plugins.fused import FusedMla, Requests
from cute_kernels.plugins.vllm.common import MadeUpBatch, MlaPool
from cute_kernels.plugins.vllm.layer_weights import LayerWeights, Unfit, check_layer
from cute_kernels.plugins.vllm.options import Options

log = init_logger("vllm.cute_kernels")  # vLLM shows only the loggers under its own

OPERATOR = "cute_kernels_mla_layer"
_VLLM_ATTENTION = "vllm::unified_mla_attention_with_output"


@functools.cache
def watch_for_layers() -> None:
    """From now on, take over each MLA layer on our back end as it is put into its model.

    vLLM's own way to replace a layer, `register_oot`, must be used before the back end is known.
    It would change every user's layers, and clash with any other plugin that uses it.
    """
    register_module_module_registration_hook(_take_over)


def _take_over(parent: torch.nn.Module, name: str, layer: Any) -> None:
    if not isinstance(layer, VllmLayer) or isinstance(layer, FusedLayer):
        return
    if not isinstance(layer.mla_attn.impl, MlaPool):
        return
    config = layer.mla_attn._vllm_config
    try:
        if type(layer) is not VllmLayer:
            raise Unfit(f"the model has a layer of its own, {type(layer).__name__}")
        check_layer(layer, config)
    except Unfit as reason:
        layer.mla_attn.impl.why_unfused = str(reason)
        return
    # The same object, so that its parameters keep the names by which they are loaded.
    layer.__class__ = FusedLayer
    layer.set_up(config)


class FusedLayer(VllmLayer):
    fused: FusedMla | None

    def set_up(self, config: VllmConfig) -> None:
        self.fused = None
        self.options = Options.of(config)
        self.layer_weights = LayerWeights(self, self.mla_attn)
        self.mla_attn.impl.fused_layer = self
        # Like attention, the operator must run outside a piecewise graph, and see each batch.
        splitting_ops = config.compilation_config.splitting_ops or []
        if _VLLM_ATTENTION in splitting_ops and f"vllm::{OPERATOR}" not in splitting_ops:
            splitting_ops.append(f"vllm::{OPERATOR}")

    def process_weights_after_loading(self) -> None:
        """vLLM calls this after every load and reload, once it has repacked the submodules."""
        try:
            self.fused = self.layer_weights.wrap()
        except Unfit as reason:
            self.fused = None
            say_unfit(str(reason))
        else:
            log.info_once("cute-kernels runs the whole MLA layer.")

    def forward(
        self,
        positions: torch.Tensor,
        hidden_states: torch.Tensor,
        llama_4_scaling: torch.Tensor | None = None,
        skip_o_proj: bool = False,
    ) -> torch.Tensor:
        if self.fused is None or llama_4_scaling is not None or skip_o_proj:
            return super().forward(positions, hidden_states, llama_4_scaling, skip_o_proj)

        # A piecewise graph needs the result at the same address in every step.
        output = hidden_states.new_empty((hidden_states.shape[0], self.o_proj.output_size))
        name = _encode_layer_name(self.mla_attn.layer_name)
        torch.ops.vllm.cute_kernels_mla_layer(positions, hidden_states, output, name)
        if self.o_proj.reduce_results and self.o_proj.tp_size > 1:
            return tensor_model_parallel_all_reduce(output)
        return output

    def fuses(self, metadata: Any, slots: torch.Tensor | None, tokens: int) -> bool:
        """Whether our kernels take this step. Only numbers on the host decide."""
        # Without metadata vLLM is profiling, and must see the memory that its own layer takes.
        if self.fused is None or metadata is None:
            return False
        if slots is None or len(slots) != tokens:  # its own layer may write only some tokens
            return False
        if metadata.num_prefills > 0 or tokens > self.options.max_fused_tokens:
            log.info_once(
                "cute-kernels leaves long prompts to vLLM's own MLA layer, which is faster there: "
                "steps with over %d tokens, or with over %d of one request.",
                self.options.max_fused_tokens,
                self.options.max_absorbed_tokens,
            )
            return False
        return True

    def run_fused(
        self,
        positions: torch.Tensor,
        x: torch.Tensor,
        slots: torch.Tensor,
        requests: Requests,
        output: torch.Tensor,
    ) -> None:
        assert self.fused is not None
        attention = self.mla_attn
        cache = attention.impl.cache_of(attention.kv_cache, attention._k_scale)
        self.fused(x, positions, slots, cache, requests, output)

    def run_unfused(self, positions: torch.Tensor, x: torch.Tensor, output: torch.Tensor) -> None:
        """vLLM's layer, up to its sum over the ranks."""
        values = super().forward(positions, x, skip_o_proj=True)
        output.copy_(self.o_proj.quant_method.apply(self.o_proj, values, bias=None))

    def rehearse(self, batch: MadeUpBatch) -> None:
        if self.fused is None:
            return
        x = batch.rows(self.fused.prolog.hidden)
        positions = x.new_empty(len(x), dtype=torch.int64)
        output = batch.rows(self.o_proj.output_size)
        self.run_fused(positions, x, batch.slots, batch.requests, output)


def say_unfit(reason: str) -> None:
    log.warning_once(
        "cute-kernels runs only the attention inside vLLM's own MLA layer, because %s.", reason
    )


@eager_break_during_capture
def _mla_layer(
    positions: torch.Tensor, x: torch.Tensor, output: torch.Tensor, layer_name: LayerNameType
) -> None:
    metadata, attention, _, slots = get_attention_context(_resolve_layer_name(layer_name))
    layer = attention.impl.fused_layer
    if layer.fuses(metadata, slots, len(x)):
        _fused_step(positions, x, output, layer_name)
    else:
        layer.run_unfused(positions, x, output)


@maybe_transfer_kv_layer  # a KV connector's hooks, which vLLM's own layer calls for itself
def _fused_step(
    positions: torch.Tensor, x: torch.Tensor, output: torch.Tensor, layer_name: LayerNameType
) -> None:
    metadata, attention, _, slots = get_attention_context(_resolve_layer_name(layer_name))
    attention.impl.fused_layer.run_fused(positions, x, slots, metadata.decode.requests, output)


direct_register_custom_op(OPERATOR, _mla_layer, mutates_args=["output"])
