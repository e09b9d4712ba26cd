"""MLA attention on the wide kernel, which suits more than 64 query rows a request."""

from collections.abc import Callable

import torch

from cute_kernels.ops.mla_call import MlaCall
from cute_kernels.runtime.executor import Executor

_SPARE_PAIRS = 0.2  # with separate values, HBM binds even without these


def prepare(executor: Executor, call: MlaCall) -> Callable[[], None]:
    from cute_kernels.kernels.loader import Source, Way, rows_of
    from cute_kernels.kernels.optional import OptionalTensor
    from cute_kernels.kernels.split_kv import Schedule, Tiling, heads_in_tile
    from cute_kernels.kernels.wide.config import BOX_ROWS, EPILOGUE_TILES, PAIR, ROWS, WideConfig
    from cute_kernels.kernels.wide.kernel import WideAttention

    queries, tokens = call.queries(executor), call.max_seqlen_q
    keys = call.keys(executor, BOX_ROWS)
    parts = {name: rows_of(part, call.cache.layout == "PA_NZ") for name, part in call.parts.items()}
    way = Way.choose(keys, *parts.values())
    config = WideConfig(call.q_nope.dtype, call.cache.latent.dtype, call.cache.rope.dtype, way, "value" in parts)
    spare = _SPARE_PAIRS if config.separate_values else 0.0
    heads = heads_in_tile(call.heads, tokens, PAIR * ROWS)
    tiling = Tiling(config.keys, heads, min(PAIR * ROWS // heads, tokens), PAIR, EPILOGUE_TILES, spare)
    schedule = Schedule.plan(executor, tiling, queries, keys, call.mask(), call.out, 1, tokens)
    attend = executor.prepare(
        WideAttention(config),
        query={"latent": _words(call.q_nope), "rope": _words(call.q_rope)},
        cache={name: Source.of(way, part) for name, part in parts.items()},
        token_scales=call.token_scales,
        channel_scales=call.channel_scales,
        logit_scale=call.logits().scale,
        score_factor=call.score_factor(executor),
        out_factor=call.out_factor(executor),
        sinks=OptionalTensor.of(executor, call.sinks, 1, torch.float32),
        schedule=schedule,
        out=call.out,
        lse=call.lse,
    )
    return schedule.with_merge(executor, attend, call.out, call.lse)


def _words(q: torch.Tensor) -> torch.Tensor:
    """A dimension of size 1 may have any stride, which `view` would refuse."""
    strides = [step * (size > 1) for size, step in zip(q.shape, q.stride(), strict=True)]
    return q.as_strided(q.shape, strides).view(torch.int32)
