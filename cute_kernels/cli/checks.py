"""The self-test's checks: small calls that together take every kernel, format and loader."""

from dataclasses import dataclass, replace

import torch

from cute_kernels.bench.calls import Batch, Call, Recipe
from cute_kernels.bench.inputs import E4M3, Inputs
from cute_kernels.bench.layers import GqaLayer, Indexer, MlaLayer, TwoPoolLayer
from cute_kernels.bench.ring_copy import ring_copy
from cute_kernels.reference.accuracy import BOUND
from cute_kernels.reference.indexer import SELECTION_BOUND
from cute_kernels.runtime.target import Target

FP16 = torch.float16


@dataclass(frozen=True)
class Check:
    recipe: Recipe
    batch: Batch
    # Of the results. What it writes to an 8-bit cache has e4m3's.
    bound: float = BOUND[torch.bfloat16]
    backend: str | None = None  # the only one that it is for
    second_thread: bool = False
    replays: int = 1  # of its CUDA graph


def _ring_copy(inputs: Inputs, batch: Batch) -> Call:
    return Call(ring_copy, {"source": inputs.normal(batch.keys, 64)})


def _on_prefill_kernel(recipe: Recipe) -> Recipe:
    """A small request would go to the decode kernel."""
    return lambda inputs, batch: recipe(inputs, batch).with_arguments(kernel="prefill")


def _strided(recipe: Recipe, *names: str) -> Recipe:
    """Make the named queries slices of wider buffers of NaN, as a fused projection leaves them."""

    def make(inputs: Inputs, batch: Batch) -> Call:
        call = recipe(inputs, batch)
        for name in names:
            q = call.arguments[name]
            *leading, heads, width = q.shape
            buffer = inputs.poisoned(*leading, heads + 3, width + 64, dtype=q.dtype)
            call = call.with_arguments(**{name: buffer[..., 1:-2, 32:-32].copy_(q)})
        return call

    return make


def _in_whole_numbers(recipe: Recipe) -> Recipe:
    """Scores are then exact in any order of summing, so only one selection is right."""

    def make(inputs: Inputs, batch: Batch) -> Call:
        call = recipe(inputs, batch)
        q, weights, keys = (call.arguments[name] for name in ("q", "weights", "keys"))
        slots = torch.arange(keys.pages * keys.page_size, device=inputs.device)
        keys.write(slots, keys.read(slots).round())
        return call.with_arguments(q=q.round(), weights=(weights * 100).round())

    return make


_MLA = MlaLayer(512, 256, 16)
_MLA_FP16 = replace(_MLA, dtype=FP16, cache="auto")
_MLA_FP8 = replace(_MLA, cache="fp8", fp8_query=True)
_BLOCKS = replace(_MLA, weights="fp8-blocks")
_WIDE = replace(_MLA, heads=128)
_INDEXER = Indexer(512, 256, heads=32, topk=64)
_GQA = GqaLayer(8, 2, hidden=1024, weights="int8")
_GQA_INT8 = replace(_GQA, cache="int8", kv_scales="token")
_GQA_NVFP4 = replace(_GQA, cache="nvfp4", interleaved_scales=True)
_MLA_NVFP4 = replace(_MLA, cache="nvfp4_ds_mla")
_NO_ROPE = replace(_MLA, widths=(512, 0))
_V4 = TwoPoolLayer(heads=16, topk=100)
_V41 = replace(_V4, cache="mxfp8_ds_v41", extra_cache="nvfp4_ds_v41")
_V41_SPLIT = replace(_V4, cache="mxfp8_ds_v41_split", extra_cache="nvfp4_ds_v41_split")

_FEW = Batch(4)
_MANY = Batch(2, 150, ragged=True)
_LONG = Batch(2, keys=700)
_PROMPT = Batch(1, 100, keys=400)

CHECKS = {
    # The simplest come first. Three try the launch path alone, and the fourth adds TMA and a ring.
    "merge_states": Check(_GQA.merge_states, _FEW),
    "append_kv": Check(replace(_GQA, kv_scales="token").append_kv, _FEW),
    "append_mla": Check(_MLA.append_mla, _FEW),
    "ring_copy": Check(_ring_copy, Batch(1, keys=300), bound=0.0),
    "append_kv-nvfp4": Check(replace(_GQA_NVFP4, cache="nvfp4_4over6").append_kv, _FEW),
    "append_mla-nvfp4": Check(_MLA_NVFP4.append_mla, _FEW),
    "append_mla-v4": Check(replace(_NO_ROPE, cache="fp8_ds_v4").append_mla, _FEW),
    "append_mla-v41": Check(replace(_NO_ROPE, cache="mxfp8_ds_v41").append_mla, _FEW),
    "append_mla-v41-nvfp4": Check(replace(_NO_ROPE, cache="nvfp4_ds_v41").append_mla, _FEW),
    "second-thread": Check(_MLA.mla_decode, _FEW, second_thread=True),
    "mla_output": Check(_MLA.mla_output, _FEW),
    "mla_output-fp16": Check(_MLA_FP16.mla_output, _FEW, BOUND[FP16]),
    "mla_output-many": Check(_MLA.mla_output, _MANY),
    "mla_output-gate": Check(replace(_MLA, gate=True).mla_output, _FEW),
    "mla_output-gate-many": Check(replace(_MLA, gate=True).mla_output, _MANY),
    "mla_output-int8": Check(replace(_MLA, weights="int8").mla_output, _FEW, BOUND[torch.int8]),
    # In fp16 the tokens are always quantised, so these two try the 8-bit MMAs.
    "mla_output-int8-many": Check(
        replace(_MLA_FP16, weights="int8").mla_output, _MANY, BOUND[torch.int8]
    ),
    "mla_output-block-scaled": Check(
        replace(_MLA_FP16, weights="fp8-blocks").mla_output, _MANY, BOUND[E4M3], backend="sm100"
    ),
    "mla_prolog": Check(_MLA.mla_prolog, _FEW),
    "mla_prolog-fp16": Check(_MLA_FP16.mla_prolog, _FEW, BOUND[FP16]),
    "mla_prolog-fp16-many": Check(_MLA_FP16.mla_prolog, _MANY, BOUND[FP16]),
    "mla_prolog-blocks": Check(_BLOCKS.mla_prolog, _FEW, BOUND[E4M3]),
    "mla_prolog-blocks-many": Check(_BLOCKS.mla_prolog, _MANY, BOUND[E4M3]),
    "mla_prolog-nvfp4": Check(_MLA_NVFP4.mla_prolog, _FEW),
    "glm_qkv": Check(_GQA.glm_qkv, _FEW, BOUND[torch.int8]),
    "attention_pre_quant-many": Check(_GQA.attention_pre_quant, _MANY, BOUND[torch.int8]),
    "mla_decode-narrow": Check(_MLA.mla_decode, _LONG),
    "mla_decode-narrow-fp8": Check(_MLA_FP8.mla_decode, _LONG, BOUND[E4M3]),
    "mla_decode-fp16": Check(_MLA_FP16.mla_decode, _LONG, BOUND[FP16]),
    "mla_decode-int8": Check(replace(_MLA, cache="int8").mla_decode, _LONG),
    "mla_decode-cp.async": Check(replace(_MLA, cache="int8", layout="PA_NZ").mla_decode, _LONG),
    "mla_decode-strided": Check(_strided(_MLA.mla_decode, "q_nope", "q_rope"), _FEW),
    "mla_decode-wide": Check(_WIDE.mla_decode, _LONG, backend="sm100"),
    "mla_decode-wide-16-bit": Check(
        replace(_WIDE, cache="auto").mla_decode, _LONG, backend="sm100"
    ),
    "mla_decode-wide-fp8": Check(
        replace(_MLA_FP8, heads=128).mla_decode, _LONG, BOUND[E4M3], backend="sm100"
    ),
    "mla_decode-latent-256": Check(replace(_MLA, cache="fp8", widths=(256, 64)).mla_decode, _FEW),
    "mla_decode-128-heads": Check(_WIDE.mla_decode, Batch(2), backend="warp_mma"),
    "sparse_mla": Check(_WIDE.sparse_mla, _FEW),
    # Hopper has no TMA gather, so there this loads by cp.async.
    "sparse_mla-narrow": Check(_MLA.sparse_mla, _FEW),
    "sparse_mla-many": Check(replace(_MLA, topk=300).sparse_mla, Batch(1, 160, keys=400)),
    "sparse_mla-nvfp4": Check(_MLA_NVFP4.sparse_mla, _FEW),
    "sparse_mla-v4": Check(_V4.sparse_mla, Batch(2)),
    "sparse_mla-v41": Check(_V41.sparse_mla, Batch(2)),
    "sparse_mla-v41-split": Check(_V41_SPLIT.sparse_mla, Batch(2)),
    "selected_attention": Check(_MLA.selected_attention, _FEW),
    "index_prolog": Check(_INDEXER.index_prolog, _FEW),
    "index_prolog-ue8m0": Check(replace(_INDEXER, cache="fp8_ue8m0").index_prolog, _FEW),
    "index_prolog-mxfp4": Check(replace(_INDEXER, cache="mxfp4").index_prolog, _FEW),
    "indexed_prolog": Check(replace(_MLA, topk=64, index_heads=32).indexed_prolog, _FEW),
    "score_keys": Check(_INDEXER.score_keys, _LONG, SELECTION_BOUND),
    "select_keys": Check(_in_whole_numbers(_INDEXER.select_keys), _LONG, bound=0.0),
    "select_keys-mxfp4": Check(
        _in_whole_numbers(replace(_INDEXER, cache="mxfp4").select_keys), _LONG, bound=0.0
    ),
    "select_keys-2048": Check(
        _in_whole_numbers(replace(_INDEXER, heads=64, topk=2048).select_keys),
        Batch(1, 3, keys=25_000),
        bound=0.0,
    ),
    "select_keys-2048-many": Check(
        _in_whole_numbers(replace(_INDEXER, topk=2048).select_keys),
        Batch(1, 40, keys=2200),
        bound=0.0,
    ),
    "attention-decode": Check(_GQA.attention, _LONG),
    "attention-decode-fp16-int8": Check(
        replace(_GQA_INT8, dtype=FP16).attention, _LONG, BOUND[FP16]
    ),
    "attention-decode-strided": Check(_strided(_GQA.attention, "q"), _FEW),
    "attention-decode-nvfp4": Check(_GQA_NVFP4.attention, _FEW),
    "attention-decode-nvfp4-fp8": Check(replace(_GQA_NVFP4, fp8_query=True).attention, _FEW),
    "attention-prefill": Check(_on_prefill_kernel(_GQA.attention), _PROMPT, backend="sm100"),
    "attention-prefill-fp8": Check(
        _on_prefill_kernel(replace(_GQA, fp8_query=True).attention),
        _PROMPT,
        BOUND[E4M3],
        backend="sm100",
    ),
    "attention-prefill-nvfp4": Check(
        _on_prefill_kernel(_GQA_NVFP4.attention), _PROMPT, backend="sm100"
    ),
    "attention-prompt": Check(_GQA.attention, _PROMPT, backend="warp_mma"),
    "mla_decode_output": Check(_MLA.mla_decode_output, _LONG),
    "layer": Check(_BLOCKS.decode_step, _LONG, BOUND[E4M3], replays=1000),
}


def checks_for(target: Target) -> list[str]:
    return [name for name, check in CHECKS.items() if check.backend in (None, target.backend)]
