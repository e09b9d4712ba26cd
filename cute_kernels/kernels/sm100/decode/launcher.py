"""Chooses the decode kernel's tile on a B200. The rest is in common/decode/launcher.py."""

from fractions import Fraction
from functools import partial

import cutlass.cute as cute

from cute_kernels.kernels.calls import AttentionCall, Slots
from cute_kernels.kernels.common.decode import launcher
from cute_kernels.kernels.common.decode.chunks import ChunkedRow
from cute_kernels.kernels.common.decode.config import FEW_ROWS, MANY_ROWS
from cute_kernels.kernels.sm100.decode import twins
from cute_kernels.kernels.sm100.decode.config import (
    MOST_ROWS,
    TILE_KEYS,
    Sm100DecodeConfig,
    fits_most_rows,
    max_rows,
)
from cute_kernels.kernels.sm100.decode.kernel import Sm100Decode
from cute_kernels.runtime.executor import Executor, Start


def prepare(executor: Executor, call: AttentionCall) -> list[Start]:
    """It takes any number of query rows, but each tile of them converts the keys again."""
    chunked, seen = _arranged(call)
    rows = FEW_ROWS if launcher.has_few_rows(seen) else max_rows(chunked)
    if call.query_rows > MANY_ROWS and call.may_split_keys and fits_most_rows(chunked, call.dtype):
        rows = MOST_ROWS

    def with_rows(executor: Executor, rows: int) -> list[Start]:
        configure = partial(Sm100DecodeConfig, call.dtype, rows, chunked)
        return launcher.prepare(executor, call, configure, Sm100Decode)

    if rows == FEW_ROWS or not isinstance(call.source, Slots) or not call.may_split_keys:
        return with_rows(executor, rows)
    # A small tile is through sooner. So a few tokens take it, if each SM then has one tile at most.
    executor.rehearse(lambda dry: [with_rows(dry, each) for each in (FEW_ROWS, rows)])
    key_tiles = sum(cute.ceil_div(each.max_keys, TILE_KEYS) for each in call.pools)
    tiles = call.requests * cute.ceil_div(call.group, FEW_ROWS) * key_tiles
    return with_rows(executor, FEW_ROWS if tiles <= executor.target.sms else rows)


def tokens_per_tile(call: AttentionCall) -> Fraction:
    """Return how many tokens, with all their heads, one tile of query rows gets through."""
    chunked, call = _arranged(call)
    rows = max_rows(chunked)
    heads = launcher.tile_heads(call, rows)
    tokens = rows // heads
    tiles_for_all_heads = call.kv_heads * cute.ceil_div(call.group, heads)
    return Fraction(tokens, tiles_for_all_heads)


def _arranged(call: AttentionCall) -> tuple[ChunkedRow, AttentionCall]:
    """Return the kernel's row, and the call with the KV heads that such rows make."""
    if twins.serve(call):
        return ChunkedRow.of(call, has_twins=True), launcher.as_twins(call)
    return ChunkedRow.of(call), call
