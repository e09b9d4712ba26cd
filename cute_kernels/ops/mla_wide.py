"""MLA attention on the wide kernels, which suit many query rows a request. e4m3 Q has one of its own."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from cute_kernels.ops.mla_call import MlaCall
from cute_kernels.runtime.executor import Executor
from cute_kernels.runtime.launch import Kernel

if TYPE_CHECKING:
    from cute_kernels.kernels.loader import Way
    from cute_kernels.kernels.split_kv import Tiling

ROWS = 128  # of a tile
_BOX_ROWS = 64  # at most. A sequence's last box is read whole
_SPARE_PAIRS = 0.2  # with separate values, HBM binds even without these

_Choice = tuple[Kernel, "Tiling", dict[str, Any]]  # with the arguments that only this kernel has


def prepare(executor: Executor, call: MlaCall) -> Callable[[], None]:
    from cute_kernels.kernels.loader import Source, Way, rows_of
    from cute_kernels.kernels.optional import OptionalTensor
    from cute_kernels.kernels.split_kv import Schedule

    keys, tokens = call.keys(executor, _BOX_ROWS), call.max_seqlen_q
    parts = {name: rows_of(part, call.cache.layout == "PA_NZ") for name, part in call.parts.items()}
    way = Way.choose(keys, *parts.values())
    kernel, tiling, arguments = (_in_8_bits if call.q_nope.itemsize == 1 else _in_16_bits)(call, way)
    schedule = Schedule.plan(executor, tiling, call.queries(executor), keys, call.mask(), call.out, 1, tokens)
    attend = executor.prepare(
        kernel,
        **arguments,
        cache={name: Source.of(way, part) for name, part in parts.items()},
        logit_scale=call.logits().scale,
        score_factor=call.score_factor(executor),
        out_factor=call.out_factor(executor),
        sinks=OptionalTensor.of(executor, call.sinks, 1, torch.float32),
        schedule=schedule,
        out=call.out,
        lse=call.lse,
    )
    return schedule.with_merge(executor, attend, call.out, call.lse)


def _in_16_bits(call: MlaCall, way: "Way") -> _Choice:
    from cute_kernels.kernels.split_kv import Tiling
    from cute_kernels.kernels.wide.config import EPILOGUE_TILES, KEYS, PAIR, SHORT_ROWS, WideConfig
    from cute_kernels.kernels.wide.kernel import WideAttention

    config = WideConfig(call.q_nope.dtype, call.cache.latent.dtype, call.cache.rope.dtype, way, call.values is not None)
    tiling = Tiling(KEYS, *_tile(call, SHORT_ROWS), PAIR, EPILOGUE_TILES, _SPARE_PAIRS * config.separate_values)
    query = _query(call, torch.int32)
    scales = {"token_scales": call.token_scales, "channel_scales": call.channel_scales}
    return WideAttention(config), tiling, {"query": query, **scales}


def _in_8_bits(call: MlaCall, way: "Way") -> _Choice:
    from cute_kernels.kernels.split_kv import Tiling
    from cute_kernels.kernels.wide8.config import EPILOGUE_TILES, PAIR, SHORT_ROWS, TILE_KEYS
    from cute_kernels.kernels.wide8.kernel import Wide8Attention

    tiling = Tiling(TILE_KEYS, *_tile(call, SHORT_ROWS), PAIR, EPILOGUE_TILES)
    return Wide8Attention(way), tiling, {"query": _query(call, torch.uint8)}


def _tile(call: MlaCall, short_rows: int) -> tuple[int, int]:
    """A tile's heads and tokens. A ragged batch keeps even cuts: others could cost its shorter requests a tile more."""
    from cute_kernels.kernels.split_kv import heads_in_tile

    heads = heads_in_tile(call.heads, call.max_seqlen_q, ROWS, short_rows if call.cu_seqlens_q is None else 0)
    return heads, min(ROWS // heads, call.max_seqlen_q)


def _query(call: MlaCall, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """By the part of the key that it meets. A dimension of size 1 may have any stride, which `view` would refuse."""

    def viewed(q: torch.Tensor) -> torch.Tensor:
        strides = [step * (size > 1) for size, step in zip(q.shape, q.stride(), strict=True)]
        return q.as_strided(q.shape, strides).view(dtype)

    return {"latent": viewed(call.q_nope), "rope": viewed(call.q_rope)}
