"""What a test may do to SGLang or to the plugin. Those that take a server come after start-up, the others before."""

import dataclasses
import os

import torch

from cute_kernels.plugins import fused


def _modules_with(server, attribute):
    return [module for module in server.runner.model.modules() if hasattr(module, attribute)]


def expand_short_prompts():
    """With prefixes in chunks of 16 keys, for two requests."""
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch

    from cute_kernels.plugins.sglang import latent

    latent.MAX_ABSORBED_TOKENS = 2
    ForwardBatch.get_max_chunk_capacity = lambda _: 32


def fuse_few_tokens():
    from cute_kernels.plugins.sglang import layer

    layer.MAX_FUSED_TOKENS = 8


def pack_scales_as_deepgemm():
    """What SGLang does on a B200: four exponents to an int32, for each row, with the rows innermost."""
    from sglang.srt.layers.quantization.fp8 import Fp8LinearMethod

    def process(_, linear):
        rows = len(linear.weight)
        exponents = (linear.weight_scale_inv.view(torch.int32) >> 23).byte().repeat_interleave(128, 0)[:rows]
        padded = torch.nn.functional.pad(exponents, (0, -exponents.shape[1] % 4))
        linear.weight_scale_inv.requires_grad_(False).data = padded.view(torch.int32).T.contiguous().T

    Fp8LinearMethod.process_weights_after_loading = process


def give_cache_scales(server):
    """As a checkpoint's. They differ, and neither is near 1."""
    for layer in _modules_with(server, "k_scale_float"):
        layer.k_scale, layer.v_scale = torch.tensor(0.05), torch.tensor(0.3)


def rotate_as_llama4(server):
    """SGLang's Llama 4 needs RoPE to work in place, as on a GPU. Its text-only class also leaves the pairs apart."""
    (rope,) = _modules_with(server, "cos_sin_cache")
    rope.is_neox_style = False

    def in_place(positions, q, k):
        new_q, new_k = rope.forward_native(positions, q, k)
        return q.copy_(new_q), k.copy_(new_k)

    rope.forward = in_place


def reload(server, path, moving):
    """With `moving`, each weight gets new memory, as it does when SGLang requantises it."""
    if moving:
        for weight in server.runner.model.parameters():
            weight.data = weight.data.clone()
    succeeded, message = server.runner.weight_updater.update_weights_from_disk(path, "auto")
    assert succeeded, message


def pin_no_memory():
    """SGLang's LoRA layers ask for pinned memory, which needs a GPU."""
    tensor = torch.tensor
    torch.tensor = lambda *args, pin_memory=False, **kwargs: tensor(*args, **kwargs)


def keep_heads_outermost():
    os.environ["SGLANG_USE_HND_KVCACHE"] = "1"


def compile_decoding(server):
    """As --enable-torch-compile does, but whole, so that a break in the graph is an error."""
    eager = server.runner.model.forward
    layers = [each.self_attn for each in _modules_with(server, "self_attn")]
    plain = [layer.forward for layer in layers]
    compiled = [torch.compile(each, backend="aot_eager", fullgraph=True, dynamic=False) for each in plain]

    def forward(input_ids, positions, batch, **kwargs):
        for layer, chosen in zip(layers, compiled if batch.forward_mode.is_decode() else plain, strict=True):
            layer.forward = chosen
        return eager(input_ids, positions, batch, **kwargs)

    server.runner.model.forward = forward


# Faults, for the negative controls.


def frequencies_reversed():
    layer = fused.mla_layer

    def swapped(x, weights, cos, sin, *args, **kwargs):
        return layer(x, weights, cos.flip(-1), sin.flip(-1), *args, **kwargs)

    fused.mla_layer = swapped


def halves_in_the_cache():
    """Right by itself, but not beside rows that SGLang's own layer has written."""
    expand_short_prompts()
    layer = fused.mla_layer
    fused.mla_layer = lambda *args, **kwargs: layer(*args, **kwargs | {"rope_order": "halves"})


def scale_without_yarn(server):
    for layer in _modules_with(server, "attn_mqa"):
        ours = layer.forward_prepare.__self__
        ours._fused = dataclasses.replace(ours._fused, softmax_scale=layer.qk_head_dim**-0.5)


def slots_one_late():
    call = fused.FusedMla.__call__
    fused.FusedMla.__call__ = lambda self, x, positions, slots, *rest: call(self, x, positions, slots + 1, *rest)


def scales_of_other_blocks(server):
    for layer in _modules_with(server, "attn_mqa"):
        scales = layer.q_b_proj.weight_scale_inv.data
        scales.copy_(scales.roll(1, 0))


def window_one_short(server):
    for layer in _modules_with(server, "k_scale_float"):
        layer.sliding_window_size -= layer.sliding_window_size > 0


def without(option):
    """Drops one keyword of grouped-query attention."""
    from cute_kernels.plugins.sglang import grouped

    attention = grouped.attention
    grouped.attention = lambda *args, **kwargs: attention(*args, **kwargs | {option: None})


def tables_outside_the_graph(server):
    """They are then made anew for each replay, where the graph does not look."""
    backend = server.runner.attn_backend
    make = backend.init_forward_metadata_in_graph
    backend.init_forward_metadata_out_graph = lambda batch, in_capture=False: make(batch)
    backend.init_forward_metadata_in_graph = lambda batch: None
