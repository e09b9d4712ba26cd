"""Launches the CTA-pair kernel, which suits requests with many query rows."""

import torch

from cute_kernels.ops.attention_call import AttentionCall, Scale
from cute_kernels.runtime.executor import Executor


def refusal(call: AttentionCall) -> str | None:
    from cute_kernels.kernels.paging import Keys
    from cute_kernels.kernels.prefill.config import MIN_GROUP, STAGES

    if (call.head_dim, call.value_dim) not in STAGES:
        sizes = ", ".join(f"{keys} and {values}" for keys, values in STAGES)
        return f"k and v have {call.head_dim} and {call.value_dim} channels; the kernel needs one of {sizes}"
    for name, scale, channels in (("k_scale", call.k_scale, call.head_dim), ("v_scale", call.v_scale, call.value_dim)):
        if scale is not None and channels // scale.groups % MIN_GROUP:
            size = channels // scale.groups
            return f"{name} has groups of {size} channels; the kernel needs a multiple of {MIN_GROUP}"
    return None if call.block_table is None else Keys.refusal("k", call.page_size)


def run(executor: Executor, call: AttentionCall) -> None:
    from cute_kernels.kernels.paging import Keys, OptionalTensor, Queries
    from cute_kernels.kernels.prefill.config import BLOCK_KEYS, PrefillConfig
    from cute_kernels.kernels.prefill.feed import Source
    from cute_kernels.kernels.prefill.kernel import PrefillAttention
    from cute_kernels.kernels.prefill.results import Results
    from cute_kernels.kernels.prefill.schedule import Schedule
    from cute_kernels.kernels.softmax import Logits, Mask

    keys, key_group, key_scales = _split(call.k, call.k_scale)
    values, value_group, value_scales = _split(call.v, call.v_scale)
    config = PrefillConfig(call.q.dtype, call.k.dtype, call.head_dim, call.value_dim, key_group, value_group)
    queries = Queries.of(executor, call.q, call.cu_seqlens_q, call.takes)
    paging = Keys.of(executor, call.k, call.block_table, call.seq_lens, call.cu_seqlens_k, BLOCK_KEYS)
    mask = Mask.of(call.causal, call.window)
    executor.prepare(
        PrefillAttention(config),
        query=call.q,
        keys=Source(*keys),
        values=Source(*values),
        key_scales=key_scales,
        value_scales=value_scales,
        out_scale=call.out_scale,
        logits=Logits.of(call.softmax_scale, call.softcap),
        sinks=OptionalTensor.of(executor, call.sinks, 1, torch.float32),
        schedule=Schedule.plan(config, queries, paging, mask, call.heads, call.group, executor.target.sms),
        results=Results(call.out, call.lse),
    )()


def _split(cache: torch.Tensor, scale: Scale | None) -> tuple[tuple, int | None, torch.Tensor | None]:
    """The cache with the scales that are multiplied into it, the channels in their group, and the folded scales.

    One scale for each KV head is folded into the logits or the output, where it costs nothing.
    """
    bits = cache.view(torch.uint8) if cache.itemsize == 1 else cache
    if scale is None or scale.kind in ("tensor", "head"):
        return (bits, None), None, scale and scale.values[0, 0, :, 0]
    return (bits, scale.values), cache.shape[3] // scale.groups, None
