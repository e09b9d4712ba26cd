"""The process that holds vLLM, one engine at a time. `Engine` calls these functions."""

import sys

import torch
from vllm import LLM, EngineArgs, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.model_executor.custom_op import op_registry_oot
from vllm.plugins import load_general_plugins
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.attention.backends.registry import AttentionBackendEnum

TOP_TOKENS = 5
DEFAULTS = {
    "skip_tokenizer_init": True,
    "dtype": "bfloat16",
    "max_model_len": 128,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 32,
    "block_size": 16,
    "kv_cache_memory_bytes": 2 << 20,
    "enable_prefix_caching": True,
    "enable_chunked_prefill": True,
    "kernel_config": {"enable_jit_warmup": False},  # of vLLM's own kernels
}

llm = None


def effects_of_loading_plugins():
    """In a new process: the back ends that they add, the layers that they replace, and the modules that they import."""
    ours = ("cute_kernels.plugins.", "cute_kernels.kernels.sm100")
    known = set(AttentionBackendEnum.__members__)
    load_general_plugins()
    return {
        "back ends": set(AttentionBackendEnum.__members__) - known,
        "replaced": [*op_registry_oot, *torch.nn.modules.module._global_module_registration_hooks],
        "imported": [name for name in sys.modules if name.startswith(ours)],
    }


def parse(arguments):
    """Returns the back ends and the plugin's settings that a command line gives."""
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    config = EngineArgs.from_cli_args(parser.parse_args(arguments)).create_engine_config()
    attention = config.attention_config
    return attention.backend.name, attention.mla_prefill_backend.name, config.additional_config


def start(model, graphs=None, compiler="eager", **options):
    """`graphs` is a `cudagraph_mode`. Without pieces, the model is not compiled.

    With any `compiler`, vLLM traces and splits the model. "inductor" then takes half a minute more than "eager".
    """
    global llm
    stop()
    if "attention_config" in options:  # `LLM` parses that before it loads plugins
        load_general_plugins()
    compilation = {"custom_ops": ["none"]}
    if graphs is not None:
        compilation |= {
            "mode": "VLLM_COMPILE" if "PIECEWISE" in graphs else "NONE",
            "backend": compiler,
            "cudagraph_mode": graphs,
            "pass_config": {"fuse_norm_quant": False, "fuse_act_quant": False},  # which exist only on GPUs
            "prefill_cudagraph_capture_token_sizes": [16, 32],
            "decode_cudagraph_capture_request_sizes": [4],
        }
    llm = LLM(model, enforce_eager=graphs is None, compilation_config=compilation, **DEFAULTS | options)


def stop():
    global llm
    if llm is not None:
        llm.llm_engine.engine_core.shutdown()
    llm = None
    cleanup_dist_env_and_memory()
    torch.compiler.reset()


def ask_ranks(method, *args, **kwargs):
    return llm.collective_rpc(method, args=args, kwargs=kwargs)


def generate(rounds, tokens, executor, fault=None, temperature=0.0):
    """Each round is some prompts, which are served together, and may share a prefix with an earlier round's."""
    sampling = SamplingParams(
        temperature=temperature, seed=0, max_tokens=tokens, logprobs=TOP_TOKENS, detokenize=False, ignore_eos=True
    )
    llm.reset_prefix_cache()
    ask_ranks("watch", executor, fault)
    try:
        outputs = []
        for prompts in rounds:
            outputs += llm.generate([{"prompt_token_ids": each} for each in prompts], sampling, use_tqdm=False)
    finally:
        ranks = ask_ranks("report")
    return [_plain(each) for each in outputs], ranks


def _plain(output):
    (completion,) = output.outputs
    return {
        "prompt": output.prompt_token_ids,
        "cached": output.num_cached_tokens,
        "tokens": list(completion.token_ids),
        "logprobs": [{token: each.logprob for token, each in top.items()} for top in completion.logprobs],
    }
