"""The host's side of the decode kernel, for any operator and on either back end.

It reads shapes and never values, so a call does not wait for the device. The lengths are on the
device, and so each CTA works out its own share of the keys (see split_kv.py).
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import cutlass.cute as cute
import torch

from cute_kernels.kernels.calls import AttentionCall, Paged, Slots
from cute_kernels.kernels.common import arguments, next_weights
from cute_kernels.kernels.common.decode.chunks import HEAD_DIMS, VALUE_DIMS, WIDTH_STEP
from cute_kernels.kernels.common.decode.config import FEW_ROWS, DecodeConfig
from cute_kernels.kernels.common.decode.pools import PoolTensors, TwoPools
from cute_kernels.kernels.common.decode.slabs import PoolRow, as_words
from cute_kernels.kernels.common.loader import LoadMethod
from cute_kernels.kernels.common.optional import OptionalTensor
from cute_kernels.kernels.common.paging import Keys
from cute_kernels.kernels.common.split_cluster import ClusterSchedule
from cute_kernels.kernels.common.split_kv import Schedule
from cute_kernels.kernels.common.split_plan import Tiling, heads_in_tile
from cute_kernels.runtime.executor import Executor, Start
from cute_kernels.runtime.launch import Kernel

# Keys in a TMA box. Each box costs the loader an instruction, but a sequence's last is read whole.
_MAX_BOX_ROWS = 32
# Channels that share a scale. On sm100 a warp reads 32 channels of the output from the same TMEM
# columns, so they must have met the same copy of P.
_MIN_GROUP = 32
_SHORT_KEYS = 256  # that a row can see, up to which splitting them saves less than the merge costs
_HIDING_TILES = 16  # from which a request's epilogue is too small a part of it to count
_SCALES_RANK = 4  # [page, row, head, group]


def refusal(call: AttentionCall) -> str | None:
    """Return why the decode kernel cannot take a grouped-query call. It takes every MLA call."""
    for part, widths in zip(call.row.parts, (HEAD_DIMS, VALUE_DIMS), strict=True):
        name = part.name
        channels = part.channels
        if channels % WIDTH_STEP or channels > max(widths):
            taken = f"multiples of {WIDTH_STEP} up to {max(widths)}"
            return f"{name} has {channels} channels; it takes {taken}"
        if part.groups > 1 and channels not in widths:
            taken = ", ".join(str(width) for width in widths)
            return f"{name}_scale has groups of channels; it takes those on {taken}, not {channels}"
        if part.groups > 1 and channels // part.groups < _MIN_GROUP:
            taken = f"{_MIN_GROUP} or more"
            return f"{name}_scale has groups of {part.group} channels; it takes {taken}"
    return None if call.block_table is None else Keys.refusal("k", call.page_size)


def has_few_rows(call: AttentionCall) -> bool:
    """Return whether the smaller tile is enough.

    A call that may not split its keys never chooses it, so that it runs the same compiled kernel
    whatever its batch.
    """
    return call.query_rows <= FEW_ROWS and call.may_split_keys


def prepare(
    executor: Executor,
    call: AttentionCall,
    configure: Callable[[LoadMethod], DecodeConfig],
    kernel_class: Callable[..., Kernel],
    cluster: int | None = None,
) -> list[Start]:
    """Prepare a back end's kernel, and the merge after it if any request's keys could be split.

    With a `cluster` size, the kernel has split_cluster.py's schedule.
    """
    calls = call.pools
    pool_keys = [arguments.keys(executor, each, _MAX_BOX_ROWS) for each in calls]
    config = configure(_load_method(executor, calls, pool_keys))
    pools = [_pool_tensors(executor, each, config) for each in calls]
    keys: Any = pool_keys[0] if call.extra is None else TwoPools.of(pool_keys, config.TILE_KEYS)
    if config.chunked.has_twins:
        call = as_twins(call)
    tiling = _tiling(call, config, keys.max_length, executor.target.sms)
    if cluster is None:
        schedule = Schedule.plan(executor, call, tiling, keys)
    else:
        schedule = ClusterSchedule.of(executor, call, tiling, keys, cluster)
    overlaps = config.OVERLAPS and call.is_mla
    may_follow_prolog = overlaps and isinstance(call.source, Paged)
    ctas = schedule.teams * schedule.team_size
    prefetched = next_weights.fitting(call.next_weights, ctas) if overlaps else ()
    attend = executor.prepare(
        kernel_class("mla_decode" if call.is_mla else "attention_decode", config),
        # These are the fields of `Params`.
        queries={name: _fp8_as_bytes(q) for name, q in call.q.items()},
        pool=pools[0],
        extra_pool=None if call.extra is None else pools[1],
        channel_scales=call.channel_scales,
        score_factor=arguments.score_factor(executor, call),
        out_factor=arguments.out_factor(executor, call),
        sinks=arguments.sinks(executor, call),
        logits=arguments.logits(call),
        schedule=schedule,
        out=call.out,
        lse=call.lse,
        follows_prolog=int(call.follows_prolog) if may_follow_prolog else None,
        next_weights=next_weights.Stretch.all_of(executor, prefetched) if overlaps else {},
    )
    if prefetched and len(prefetched) == len(call.next_weights):
        attend = next_weights.Prefetching(attend)
    return schedule.with_merge(executor, attend, call)


def as_twins(call: AttentionCall) -> AttentionCall:
    """Return the call as the schedule and the scale loader see it: two KV heads count as one."""
    return replace(
        call,
        cache={name: part[:, :, ::2] for name, part in call.cache.items()},
        scales={name: each[..., 0].unflatten(2, (-1, 2)) for name, each in call.scales.items()},
    )


def tile_heads(call: AttentionCall, rows: int) -> int:
    """Return the heads in a tile, whose rows are those heads for each of as many tokens as fit."""
    # Most requests of a ragged batch have one token.
    tokens = call.max_seqlen_q if call.cu_seqlens_q is None else 1
    return heads_in_tile(call.group, tokens, rows)


def _tiling(call: AttentionCall, config: DecodeConfig, max_keys: int, sms: int) -> Tiling:
    heads = tile_heads(call, config.rows)
    is_short = min(max_keys, call.reach.most_keys) <= _SHORT_KEYS
    return Tiling(
        keys=config.TILE_KEYS,
        heads=heads,
        tokens=min(config.rows // heads, call.max_seqlen_q),
        hiding_tiles=_HIDING_TILES,
        least_ticks=config.LEAST_TILES,
        workers_per_sm=config.blocks_per_sm,
        # With block scales the SMs bind and not HBM, so none may be left out for the sake of L2.
        least_busy=1.0 if config.chunked.pools else Tiling.least_busy,
        unsplit=not call.may_split_keys or is_short or _fills_one_wave(call, config, max_keys, sms),
    )


def _fills_one_wave(call: AttentionCall, config: DecodeConfig, max_keys: int, sms: int) -> bool:
    """Return whether whole tokens keep so many SMs busy that a split would not repay its merge.

    Only a sparse call is known to use the room that it has for keys.
    """
    if not isinstance(call.source, Slots):
        return False
    items = call.requests * cute.ceil_div(call.group, config.rows)
    idle_share = 1 - items / (sms * config.blocks_per_sm)
    return 0 <= idle_share * max_keys <= _SHORT_KEYS


def _load_method(
    executor: Executor, calls: list[AttentionCall], pool_keys: list[Keys]
) -> LoadMethod:
    """Return the fastest method that serves every pool, since they share their rings."""
    methods = []
    for call, keys in zip(calls, pool_keys, strict=True):
        if call.row.has_blocks and not PoolRow.of(call).has_finite_values:
            # Its converters cannot clear the rows that a box would bring along.
            keys = replace(keys, box_rows=1)
        methods.append(arguments.load_method(executor, call, keys))
    return max(methods, key=lambda method: method.value)


def _pool_tensors(executor: Executor, call: AttentionCall, config: DecodeConfig) -> PoolTensors:
    given = as_twins(call).scales if config.chunked.has_twins else call.scales
    scales = {
        name: OptionalTensor.of(executor, given.get(name), _SCALES_RANK, torch.float32)
        for name in (each.part_name for each in config.chunked.scales)
    }
    return PoolTensors(
        cache=arguments.cache_sources(call, config.load_method),
        scales=scales,
        block_scales={name: as_words(each) for name, each in call.block_scales.items()},
    )


def _fp8_as_bytes(q: torch.Tensor) -> torch.Tensor:
    """A tensor map has no 8-bit float type."""
    return q.view(torch.uint8) if q.itemsize == 1 else q
