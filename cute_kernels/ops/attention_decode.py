"""`attention` for a few query tokens a request, on the narrow kernel."""

from collections.abc import Callable

from cute_kernels.ops.attention_call import AttentionCall
from cute_kernels.runtime.executor import Executor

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


def prepare(executor: Executor, call: AttentionCall) -> Callable[[], None]:
    from cute_kernels.kernels.factor import Factor
    from cute_kernels.kernels.narrow.config import BOX_ROWS
    from cute_kernels.kernels.narrow.format import Format, Scales
    from cute_kernels.kernels.narrow.launcher import Decode
    from cute_kernels.kernels.paging import Keys
    from cute_kernels.kernels.queries import Queries, Share
    from cute_kernels.kernels.softmax import Logits, Mask

    k_scale, v_scale = (None if scale is None else scale.values for scale in (call.k_scale, call.v_scale))
    format = Format.separate(call.k, call.v, (Scales.of("k", k_scale), Scales.of("v", v_scale)))
    decode = Decode(
        "attention_decode",
        format,
        q={"q": call.q},
        cache={"k": call.k, "v": call.v},
        scales={"k": k_scale, "v": v_scale} if format.scales else {},
        queries=Queries.of(executor, call.q, call.cu_seqlens_q, Share.of(True, call.share)),
        keys=Keys.of(executor, call.k, call.block_table, call.seq_lens, call.cu_seqlens_k, BOX_ROWS),
        mask=Mask.of(call.causal, call.window),
        logits=Logits.of(call.softmax_scale, call.softcap),
        max_tokens=call.max_seqlen_q,
        sinks=call.sinks,
        score_factor=Factor(1.0, {}),
        out_factor=Factor(call.out_scale, {}),
    )
    return decode.prepare(executor, call.out, call.lse)
