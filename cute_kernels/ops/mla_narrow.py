"""MLA attention on the narrow kernel, which suits few query rows a request."""

from collections.abc import Callable

from cute_kernels.ops.mla_call import MlaCall
from cute_kernels.runtime.executor import Executor


def prepare(executor: Executor, call: MlaCall) -> Callable[[], None]:
    from cute_kernels.kernels.narrow.config import BOX_ROWS
    from cute_kernels.kernels.narrow.format import Format
    from cute_kernels.kernels.narrow.launcher import Decode

    decode = Decode(
        "mla_decode",
        Format.mla(call.parts, call.token_scales, call.channel_scales),
        q=call.q,
        cache=call.parts,
        scales={} if call.token_scales is None else {"latent": call.token_scales},
        queries=call.queries(executor),
        keys=call.keys(executor, BOX_ROWS),
        mask=call.mask(),
        logits=call.logits(),
        max_tokens=call.max_seqlen_q,
        sinks=call.sinks,
        score_factor=call.score_factor(executor),
        out_factor=call.out_factor(executor),
        channel_scales=call.channel_scales,
        nz=call.cache.layout == "PA_NZ",
    )
    return decode.prepare(executor, call.out, call.lse)
