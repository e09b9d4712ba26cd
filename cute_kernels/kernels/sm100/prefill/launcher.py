"""`attention` for many query rows a request, on the prefill kernel."""

import torch

from cute_kernels.formats import SCALE_INTERLEAVE, Part
from cute_kernels.kernels.calls import AttentionCall
from cute_kernels.kernels.common import arguments
from cute_kernels.kernels.common.decode.chunks import WIDTH_STEP
from cute_kernels.kernels.common.decode.slabs import ScaleWords, as_words, is_interleaved
from cute_kernels.kernels.common.loader import CacheSource, LoadMethod
from cute_kernels.kernels.common.paging import Keys
from cute_kernels.kernels.sm100.prefill.config import (
    HEAD_DIMS,
    MIN_GROUP,
    PrefillConfig,
    padded_dims,
)
from cute_kernels.kernels.sm100.prefill.cta import OutputTensors
from cute_kernels.kernels.sm100.prefill.kernel import PrefillAttention
from cute_kernels.kernels.sm100.prefill.kv_pipeline import KvTensors
from cute_kernels.kernels.sm100.prefill.schedule import Schedule, heads_in_box
from cute_kernels.kernels.sm100.prefill.tiling import BLOCK_KEYS
from cute_kernels.runtime.executor import Executor, Start

_MAX_CHANNELS = min(max(HEAD_DIMS))  # that K and V may both have


def refusal(call: AttentionCall) -> str | None:
    """Return why the kernel cannot take this call, or None if it can."""
    for part in call.row.parts:
        if part.channels % WIDTH_STEP or part.channels > _MAX_CHANNELS:
            return (
                f"{part.name} has {part.channels} channels; "
                f"the kernel needs a multiple of {WIDTH_STEP} up to {_MAX_CHANNELS}"
            )
    for part, padded_channels in zip(call.row.parts, padded_dims(call.row), strict=True):
        if part.blocks and part.channels != padded_channels:
            return "with block scales, it needs k and v to be equally wide"
        if part.groups == 1:
            continue
        if part.group is not None and part.group % MIN_GROUP:
            return (
                f"{part.name}_scale has groups of {part.group} channels; "
                f"the kernel needs a multiple of {MIN_GROUP}"
            )
        if part.channels != padded_channels:
            sizes = ", ".join(f"{dims.key} and {dims.value}" for dims in HEAD_DIMS)
            return (
                f"{part.name}_scale has groups of channels; "
                f"the kernel then needs k and v to have one of {sizes}"
            )
    for name, scales in call.block_scales.items():
        # A converter loads four keys' words at once.
        if is_interleaved(scales) and ScaleWords.of(name, scales).vector_length < SCALE_INTERLEAVE:
            return f"{name}_block_scale is interleaved; its pages and heads must start on 16 bytes"
    if call.dtype.itemsize == 1:
        # Their P has no digits to spare for V's scales, and folded rows would share a reference.
        if any(part.group for part in call.row.parts):
            return "with e4m3 queries, it takes scales only for a whole tensor or head"
        if PrefillConfig(call.dtype, call.row).is_folded:
            return "with e4m3 queries, it takes heads of up to 256 channels"
    return None if call.block_table is None else Keys.refusal("k", call.page_size)


def head_tiles(call: AttentionCall) -> int:
    """Return how many items the heads are divided among, which is all that a short request has."""
    return call.heads // heads_in_box(PrefillConfig(call.dtype, call.row), call.group)


def prepare(executor: Executor, call: AttentionCall) -> list[Start]:
    config = PrefillConfig(call.dtype, call.row)
    keys = arguments.keys(executor, call, BLOCK_KEYS)
    queries = arguments.queries(executor, call)
    schedule = Schedule.plan(executor, config, queries, keys, call)
    load_method, cache = arguments.cache(executor, call, keys)
    assert load_method is LoadMethod.BOXES  # `refusal` has turned away pages that are too small
    k, v = call.row.parts
    is_e4m3 = call.dtype.itemsize == 1
    has_query_scale = is_e4m3 or call.q_scale is not None
    attend = executor.prepare(
        PrefillAttention(config),
        query=call.q[k.name].view(torch.uint8) if is_e4m3 else call.q[k.name],
        query_scale=arguments.score_factor(executor, call) if has_query_scale else None,
        keys=_kv_tensors(call, k, cache[k.name]),
        values=_kv_tensors(call, v, cache[v.name]),
        key_head_scales=_scales_by_head(call, k),
        value_head_scales=_scales_by_head(call, v),
        out_scale=arguments.out_factor(executor, call).number,
        logits=arguments.logits(call),
        sinks=arguments.sinks(executor, call),
        schedule=schedule,
        outputs=OutputTensors.of(call.out, call.lse),
    )
    may_split = bool(schedule.splits_keys)
    return schedule.splits.with_merge(executor, attend, call.out, call.lse, may_split)


def _scales_by_head(call: AttentionCall, part: Part) -> torch.Tensor | None:
    """Return a part's scales if it has just one for each KV head, which costs nothing per key."""
    if part.group or part.name not in call.scales:
        return None
    return call.scales[part.name][0, 0, :, 0]


def _kv_tensors(call: AttentionCall, part: Part, cache: CacheSource) -> KvTensors:
    """The converters load any other scales along with the keys."""
    if part.blocks is None:
        return KvTensors(cache, scales=call.scales[part.name] if part.group else None)
    scales = call.block_scales[part.name]
    if is_interleaved(scales):
        return KvTensors(cache, interleaved_scales=as_words(scales))
    return KvTensors(cache, block_scales=as_words(scales))
