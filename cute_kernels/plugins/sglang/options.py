"""SGLang's server arguments: the name to select, the defaults it brings, and what it refuses.

The hooks run in the launching process, before any weight is loaded.
"""

import logging
from collections.abc import Callable, Iterator
from typing import Any

from sglang.srt.arg_groups import choices
from sglang.srt.arg_groups.model_override_base import (
    attention_backends_of,
    model_config_of,
    resolved_view,
)
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
from sglang.srt.configs.model_config import AttentionArch, is_deepseek_dsa
from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.model_executor.cuda_graph_config import Backend, Phase, with_phase

from cute_kernels.plugins.sglang import NAME

log = logging.getLogger(__name__)

ResolutionStep = Callable[[Any], None]

_PAGE_SIZE = 64
_PAGE_MULTIPLE = 16
_CACHE_TYPES = ("auto", "bf16", "bfloat16", "fp8_e4m3", "fp8_e5m2")
# Those whose drafts are a causal chain, and whose draft model takes its back ends from the factory.
_DRAFT_ALGORITHMS = ("EAGLE", "EAGLE3", "STANDALONE")
_BACKEND_FIELDS = ("attention_backend", "prefill_attention_backend", "decode_attention_backend")
# SGLang lets these run only on back ends that it knows to have sinks, windows or chunks.
_MODELS_WITH_A_LIST = (
    "GptOssForCausalLM",
    "Llama4ForCausalLM",
    "Llama4ForConditionalGeneration",
    "Exaone4ForCausalLM",
)
_REFUSED_FLAGS = {
    "enable_deterministic_inference": "the plugin does not ask for batch-invariant kernels",
    "enable_unified_memory": "the plugin does not translate virtual slots",
    "enable_prefill_cp": "the plugin has no context parallelism",
    "enable_cp_decode_attn_tp": "the plugin has no context parallelism",
    "enable_multi_layer_eagle": "the plugin drafts with one layer",
    "speculative_draft_window_size": "the plugin's drafts see all their keys",
    "dllm_algorithm": "the plugin's attention is causal",
}


def offer(create_backend: Callable[[Any], Any]) -> None:
    """Make NAME a back end. Each hook leaves the arguments alone unless it is selected."""
    register_attention_backend(NAME)(create_backend)
    choices.add_attention_backend_choices([NAME])
    choices.add_chunked_prefix_cache_attention_backend(NAME)
    register_resolution_hook("handle_model_specific_adjustments")(_admit_listed_models)
    register_resolution_hook("handle_attention_backend_compatibility")(_choose_defaults)
    register_resolution_hook("handle_other_validations")(_refuse)


def _is_selected(server_args: Any) -> bool:
    return NAME in attention_backends_of(resolved_view(server_args))


def _admit_listed_models(server_args: Any, previous: ResolutionStep) -> None:
    """Those lists take no additions, so this one step sees Triton's name, which is on them all."""
    view = resolved_view(server_args)
    ours = [field for field in _BACKEND_FIELDS if getattr(view, field) == NAME]
    if not ours or _architecture(server_args) not in _MODELS_WITH_A_LIST:
        previous(server_args)
        return
    declare_resolution(server_args, NAME, **dict.fromkeys(ours, "triton"))
    previous(server_args)
    declare_resolution(server_args, NAME, **dict.fromkeys(ours, NAME))


def _choose_defaults(server_args: Any, previous: ResolutionStep) -> None:
    previous(server_args)
    if not _is_selected(server_args):
        return
    view = resolved_view(server_args)
    if view.page_size is None:
        declare_resolution(server_args, NAME, page_size=_PAGE_SIZE)

    graphs = view.cuda_graph_config
    if (
        _is_mla(server_args)
        and attention_backends_of(view)[0] == NAME
        and graphs.prefill.backend != Backend.DISABLED
        and (Phase.PREFILL, "backend") not in server_args._cuda_graph_config_locked
    ):
        log.info("Prefill graphs are off: in one, even a long prompt takes absorbed attention")
        graphs = with_phase(graphs, Phase.PREFILL, backend=Backend.DISABLED)
        declare_resolution(server_args, NAME, cuda_graph_config=graphs)


def _refuse(server_args: Any, previous: ResolutionStep) -> None:
    previous(server_args)
    if _is_selected(server_args) and (reasons := list(_objections(server_args))):
        raise ValueError(f"The {NAME} attention back end cannot serve this: {'; '.join(reasons)}")


def _objections(server_args: Any) -> Iterator[str]:
    view = resolved_view(server_args)
    model = model_config_of(server_args)
    for field, reason in _REFUSED_FLAGS.items():
        if getattr(view, field):
            yield f"--{field.replace('_', '-')} is set, and {reason}"
    if view.dcp_size > 1 or view.attn_cp_size > 1:
        yield "--dcp-size or --attn-cp-size is over 1, and the plugin has no context parallelism"
    if view.page_size % _PAGE_MULTIPLE:
        yield f"--page-size is {view.page_size}, and must be a multiple of {_PAGE_MULTIPLE}"
    if view.kv_cache_dtype not in _CACHE_TYPES:
        yield f"--kv-cache-dtype is {view.kv_cache_dtype}, and must be one of {_CACHE_TYPES}"
    if view.kv_cache_dtype == "fp8_e5m2" and _is_mla(server_args):
        yield "--kv-cache-dtype is fp8_e5m2, and MLA's 8-bit cache is fp8_e4m3"

    if view.speculative_algorithm not in (None, *_DRAFT_ALGORITHMS):
        yield (
            f"--speculative-algorithm is {view.speculative_algorithm}, "
            f"and must be one of {_DRAFT_ALGORITHMS}"
        )
    elif view.speculative_algorithm and view.speculative_eagle_topk > 1:
        yield "a tree of drafts needs a custom mask, so pass --speculative-eagle-topk 1"

    prefills = attention_backends_of(view)[0] == NAME
    if prefills and view.cuda_graph_config.prefill.backend == Backend.FULL:
        yield "--cuda-graph-backend-prefill is full, and must be breakable or disabled"
    if is_deepseek_dsa(model.hf_config):
        yield "the model's attention is sparse, and its indexer works only with SGLang's dsa"
    if _architecture(server_args) == "Gemma3ForConditionalGeneration" and model.is_multimodal:
        yield "Gemma 3's images need a custom mask, so leave --enable-multimodal out"


def _architecture(server_args: Any) -> str:
    return model_config_of(server_args).hf_config.architectures[0]


def _is_mla(server_args: Any) -> bool:
    return model_config_of(server_args).attention_arch == AttentionArch.MLA
