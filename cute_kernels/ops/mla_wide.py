"""MLA attention on the wide kernel, which suits more than 64 query rows a request."""

from collections.abc import Callable

import torch

from cute_kernels.ops.mla_call import MlaCall
from cute_kernels.runtime.executor import Executor

_SPARE_PAIRS = 0.2  # with separate values, HBM binds even without these


def prepare(executor: Executor, call: MlaCall) -> Callable[[], None]:
    from cute_kernels.kernels.loader import Source, Way, rows_of
    from cute_kernels.kernels.optional import OptionalTensor
    from cute_kernels.kernels.split_kv import Schedule, Tiling
    from cute_kernels.kernels.wide.config import EPILOGUE_TILES, PAIR, ROWS, WideConfig
    from cute_kernels.kernels.wide.kernel import WideAttention

    queries, tokens = call.queries(executor), call.max_seqlen_q
    keys = call.keys(executor, WideConfig.box_rows(call.q_nope.dtype))
    parts = {name: rows_of(part, call.cache.layout == "PA_NZ") for name, part in call.parts.items()}
    way = Way.choose(keys, *parts.values())
    config = WideConfig(call.q_nope.dtype, call.cache.latent.dtype, call.cache.rope.dtype, way, "value" in parts)
    spare = _SPARE_PAIRS if config.separate_values else 0.0
    tiling = Tiling(config.keys, *_packing(call.heads, tokens, PAIR * ROWS), PAIR, EPILOGUE_TILES, spare)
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


def _packing(heads: int, tokens: int, rows: int) -> tuple[int, int]:
    """The heads and tokens of a tile that cover a request in the fewest tiles: 32 by 4 for 96 heads of 4 tokens."""
    shapes = ((n, min(rows // n, tokens)) for n in range(min(heads, rows), 0, -1))
    return min(shapes, key=lambda shape: -(-heads // shape[0]) * -(-tokens // shape[1]))
