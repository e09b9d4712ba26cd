"""Chooses the decode kernel's tile on a B200. The rest is in common/decode/launcher.py."""

from fractions import Fraction
from functools import partial

import cutlass.cute as cute

from cute_kernels.kernels.calls import AttentionCall, Slots
from cute_kernels.kernels.common.decode import launcher
from cute_kernels.kernels.common.decode.chunks import ChunkedRow
from cute_kernels.kernels.common.decode.config import FEW_ROWS, MANY_ROWS
from cute_kernels.kernels.common.split_cluster import cluster_size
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

# A CTA is through so many key tiles with the fewest rows sooner than through one with more.
_MOST_SMALL_TILES = 2


def prepare(executor: Executor, call: AttentionCall) -> list[Start]:
    """It takes any number of query rows, but each tile of them converts the keys again."""
    chunked, seen = _arranged(call)
    rows = FEW_ROWS if launcher.has_few_rows(seen) else max_rows(chunked)
    if call.query_rows > MANY_ROWS and call.may_split_keys and fits_most_rows(chunked, call.dtype):
        rows = MOST_ROWS

    if isinstance(call.source, Slots) and call.may_split_keys:
        return _prepare_sparse(executor, call, chunked, rows)
    return _prepare(executor, call, chunked, rows)


def _prepare(
    executor: Executor,
    call: AttentionCall,
    chunked: ChunkedRow,
    rows: int,
    cluster: int | None = None,
) -> list[Start]:
    configure = partial(Sm100DecodeConfig, call.dtype, rows, chunked)
    return launcher.prepare(executor, call, configure, Sm100Decode, cluster)


def _prepare_sparse(
    executor: Executor, call: AttentionCall, chunked: ChunkedRow, rows: int
) -> list[Start]:
    """Its shapes tell how many keys it has, so a call that fits one wave needs no balancing."""
    variants = dict.fromkeys([(FEW_ROWS, 1), (rows, 1), (rows, None)])
    executor.rehearse(lambda dry: [_prepare(dry, call, chunked, *each) for each in variants])
    key_tiles = sum(cute.ceil_div(each.max_keys, TILE_KEYS) for each in call.pools)

    def cluster_for(rows: int) -> int | None:
        row_tiles = call.requests * cute.ceil_div(call.heads, rows)
        return cluster_size(executor.target, row_tiles, key_tiles)

    cluster = cluster_for(FEW_ROWS)
    if cluster and key_tiles <= _MOST_SMALL_TILES * cluster:
        return _prepare(executor, call, chunked, FEW_ROWS, cluster)
    return _prepare(executor, call, chunked, rows, cluster_for(rows))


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
