"""`attention` for a few query tokens a request, on the narrow kernel."""

from collections.abc import Callable
from fractions import Fraction
from typing import TYPE_CHECKING

import torch

from cute_kernels.ops.attention_call import AttentionCall
from cute_kernels.runtime.executor import Executor

if TYPE_CHECKING:
    from cute_kernels.kernels.narrow.format import Format

VALUE_DIMS = (64, 128, 256, 512)
HEAD_DIMS = (64, 128, 192, 256, 512)
MIN_GROUP = 32  # channels


def refusal(call: AttentionCall) -> str | None:
    from cute_kernels.kernels.paging import Keys

    sides = (("k", call.head_dim, HEAD_DIMS, call.k_scale), ("v", call.value_dim, VALUE_DIMS, call.v_scale))
    for name, dim, dims, scale in sides:
        if dim not in dims:
            return f"{name} has {dim} channels; it takes {', '.join(map(str, dims))}"
        if scale is not None and dim // scale.groups < MIN_GROUP:
            return f"{name}_scale has groups of {dim // scale.groups} channels; it takes {MIN_GROUP} or more"
    return None if call.block_table is None else Keys.refusal("k", call.page_size)


def format_of(call: AttentionCall) -> "Format":
    from cute_kernels.kernels.narrow.format import Format, Scales

    k_scales, v_scales = (Scales.of(name, values) for name, values in _scales(call).items())
    return Format.separate(call.k, call.v, (k_scales, v_scales))


def tokens_a_tile(call: AttentionCall) -> Fraction:
    """How many tokens, with all their heads, there are to a row tile."""
    from cute_kernels.kernels.split_kv import heads_in_tile

    rows = format_of(call).max_rows
    heads = heads_in_tile(call.group, call.max_seqlen_q if call.cu_seqlens_q is None else 1, rows)
    return Fraction(rows // heads, call.kv_heads * -(-call.group // heads))


def prepare(executor: Executor, call: AttentionCall) -> Callable[[], None]:
    from cute_kernels.kernels.factor import Factor
    from cute_kernels.kernels.narrow.config import BOX_ROWS
    from cute_kernels.kernels.narrow.launcher import Decode
    from cute_kernels.kernels.paging import Keys
    from cute_kernels.kernels.queries import Queries, Share
    from cute_kernels.kernels.softmax import Logits, Mask

    format = format_of(call)
    decode = Decode(
        "attention_decode",
        format,
        q={"q": call.q},
        cache={"k": call.k, "v": call.v},
        scales=_scales(call) if format.scales else {},
        queries=Queries.of(executor, call.q, call.cu_seqlens_q, Share(*call.share)),
        keys=Keys.of(executor, call.k, call.block_table, call.seq_lens, call.cu_seqlens_k, BOX_ROWS),
        mask=Mask.of(call.causal, call.window),
        logits=Logits.of(call.softmax_scale, call.softcap),
        max_tokens=call.max_seqlen_q,
        sinks=call.sinks,
        score_factor=Factor(1.0, {}),
        out_factor=Factor(call.out_scale, {}),
    )
    return decode.prepare(executor, call.out, call.lse)


def _scales(call: AttentionCall) -> dict[str, torch.Tensor | None]:
    scales = {"k": call.k_scale, "v": call.v_scale}
    return {name: None if scale is None else scale.values for name, scale in scales.items()}
