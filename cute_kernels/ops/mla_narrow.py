"""MLA attention on the narrow kernel, which suits up to 64 query rows a request."""

from collections.abc import Callable

import torch

from cute_kernels.ops.mla_call import MlaCall
from cute_kernels.runtime.executor import Executor


def refusal(call: MlaCall) -> str | None:
    if call.cache.format != "fp8_ds_mla":
        return f"cache has format {call.cache.format!r}; it takes 'fp8_ds_mla' rows"
    if any(isinstance(scale, torch.Tensor) for scale in (call.softmax_scale, call.q_scale, call.out_scale)):
        return "a scale is a tensor; it takes numbers"
    return None


def prepare(executor: Executor, call: MlaCall) -> Callable[[], None]:
    from cute_kernels.kernels.narrow.config import BOX_ROWS, FP8_DS_MLA
    from cute_kernels.kernels.narrow.launcher import Decode
    from cute_kernels.kernels.softmax import Logits

    decode = Decode(
        "mla_decode",
        FP8_DS_MLA,
        q=call.q,
        cache=call.parts,
        scales={"latent": call.token_scales},
        queries=call.queries(executor),
        keys=call.keys(executor, BOX_ROWS),
        mask=call.mask(),
        logits=Logits(call.logits().scale * call.score_factor(executor).number, cap=None),
        max_tokens=call.max_seqlen_q,
        sinks=call.sinks,
        out_scale=call.out_factor(executor).number,
        nz=call.cache.layout == "PA_NZ",
    )
    return decode.prepare(executor, call.out, call.lse)
