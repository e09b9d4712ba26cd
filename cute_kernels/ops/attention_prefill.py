"""Launches the CTA-pair kernel, which suits requests with many query rows."""

import torch

from cute_kernels.ops.attention_call import AttentionCall, Scale
from cute_kernels.runtime.executor import Executor


def refusal(call: AttentionCall) -> str | None:
    from cute_kernels.kernels.paging import Keys
    from cute_kernels.kernels.prefill.config import STAGES
    from cute_kernels.kernels.prefill.feed import SCALE_CHANNELS

    if (call.head_dim, call.value_dim) not in STAGES:
        sizes = ", ".join(f"{keys} and {values}" for keys, values in STAGES)
        return f"k and v have {call.head_dim} and {call.value_dim} channels; the kernel needs one of {sizes}"
    for name, scale, channels in (("k_scale", call.k_scale, call.head_dim), ("v_scale", call.v_scale, call.value_dim)):
        if scale is not None and channels // scale.groups % SCALE_CHANNELS:
            size = channels // scale.groups
            return f"{name} has groups of {size} channels; the kernel needs a multiple of {SCALE_CHANNELS}"
    return None if call.block_table is None else Keys.refusal("k", call.page_size)


def run(executor: Executor, call: AttentionCall) -> None:
    from cute_kernels.kernels.paging import Keys, OptionalTensor, Queries
    from cute_kernels.kernels.prefill.config import BLOCK_KEYS, PrefillConfig
    from cute_kernels.kernels.prefill.feed import ElementScales, Source
    from cute_kernels.kernels.prefill.kernel import PrefillAttention
    from cute_kernels.kernels.prefill.results import Results
    from cute_kernels.kernels.prefill.schedule import Schedule
    from cute_kernels.kernels.softmax import Logits, Mask

    def source(cache: torch.Tensor, scale: Scale | None) -> Source:
        bits = cache.view(torch.uint8) if cache.itemsize == 1 else cache
        if scale is None or _folded(scale) is not None:
            return Source(bits, None)
        return Source(bits, ElementScales(scale.values, cache.shape[3] // scale.groups))

    config = PrefillConfig(call.q.dtype, call.k.dtype, call.head_dim, call.value_dim)
    queries = Queries.of(executor, call.q, call.cu_seqlens_q, call.takes)
    keys = Keys.of(executor, call.k, call.block_table, call.seq_lens, call.cu_seqlens_k, BLOCK_KEYS)
    mask = Mask.of(call.causal, call.window)
    executor.prepare(
        PrefillAttention(config),
        query=call.q,
        keys=source(call.k, call.k_scale),
        values=source(call.v, call.v_scale),
        key_scales=_folded(call.k_scale),
        value_scales=_folded(call.v_scale),
        out_scale=call.out_scale,
        logits=Logits.of(call.softmax_scale, call.softcap),
        sinks=OptionalTensor.of(executor, call.sinks, 1, torch.float32),
        schedule=Schedule.plan(config, queries, keys, mask, call.heads, call.group, executor.target.sms),
        results=Results(call.out, call.lse),
    )()


def _folded(scale: Scale | None) -> torch.Tensor | None:
    """One value for each KV head, if that is all there is: it then costs nothing in the logits or the output."""
    return scale.values[0, 0, :, 0] if scale is not None and scale.kind in ("tensor", "head") else None
