"""Sets up the rings that join the decode kernel's roles. kernel.py has the table of them."""

from collections.abc import Mapping
from dataclasses import dataclass

from cutlass import Int32

from cute_kernels.kernels.common.decode.config import RingSize
from cute_kernels.kernels.common.decode.cta import DecodeCta, Params, create_items, write_zeros
from cute_kernels.kernels.common.items import Items
from cute_kernels.kernels.common.split_cluster import ClusterSchedule, OnlyItem
from cute_kernels.kernels.common.split_kv import Schedule
from cute_kernels.kernels.sm100.decode.config import BARRIER_BYTES, WARPS, Sm100DecodeConfig
from cute_kernels.pipelines.barriers import BarrierPool, NamedBarrier
from cute_kernels.pipelines.parties import Party, Tma, Warps
from cute_kernels.pipelines.reduce import GroupReducer
from cute_kernels.pipelines.ring import Relay, Ring
from cute_kernels.pipelines.roles import GROUP_THREADS, GROUP_WARPS
from cute_kernels.pipelines.sm100.parties import Mma, TmemWarps

SOFTMAX_BARRIER = NamedBarrier(1, GROUP_THREADS)

# The sides of the rings. Each knows how many arrivals it makes and which fences it needs.
_MMA_WARP = Mma()
_TMEM_WARPGROUP = TmemWarps(GROUP_WARPS)
# TMA and the MMAs reach shared memory through the async proxy, so warps that share a stage with
# either need a proxy fence. The scales, which are stored and loaded plainly, need none.
_FENCED_WARPGROUP = Warps(GROUP_WARPS, shared=True)
_PLAIN_WARPGROUP = Warps(GROUP_WARPS)
_SCALE_LOADER = Warps(1)


@dataclass(frozen=True)
class Cta(DecodeCta):
    config: Sm100DecodeConfig
    query: Relay  # query.py is its middle party, if Q needs a low term
    keys: Ring
    values: Ring
    scores: Ring
    # It guards the output too. Once the softmax has drained it, every PV product so far is done,
    # and none starts before the next P.
    probs: Ring
    output: Int32  # in TMEM
    reducer: GroupReducer  # over the softmax's threads, and so over a tile's keys

    @classmethod
    def set_up(
        cls,
        config: Sm100DecodeConfig,
        params: Params,
        shared: Mapping[str, Int32],
        tmem_base: Int32,
    ) -> "Cta":
        """Every thread calls this. It ends with a barrier, after which the rings may be used."""
        pool = BarrierPool(shared["barriers"], BARRIER_BYTES)

        def ring(address: Int32, size: RingSize, producer: Party, consumer: Party) -> Ring:
            return Ring.create(pool, address, size.stride, size.stages, producer, consumer)

        columns = config.tmem_columns
        keys_at = tmem_base + columns.keys
        scores_at = tmem_base + columns.scores
        output_at = tmem_base + columns.output
        values_at = tmem_base + columns.values

        raw = config.raw_rings
        loader = config.load_method.party
        # Both converters read MLA's latent, so its stage is free only when both have let it go.
        converters = 2 if config.chunked.key_and_value_chunks else 1
        value_readers = Warps(converters * GROUP_WARPS, shared=True)
        # Both converters read any block scales, beside the softmax.
        scale_readers = Warps(3 * GROUP_WARPS) if config.chunked.scale_words else _PLAIN_WARPGROUP

        scales = ring(shared["scales"], config.scale_ring, _SCALE_LOADER, scale_readers)
        raw_keys = None
        if raw.keys.total:
            raw_keys = ring(shared["raw_keys"], raw.keys, loader, _FENCED_WARPGROUP)
        raw_values = ring(shared["raw_values"], raw.values, loader, value_readers)
        keys = ring(keys_at, config.key_ring, _TMEM_WARPGROUP, _MMA_WARP)
        values = ring(values_at, config.value_ring, _TMEM_WARPGROUP, _MMA_WARP)
        scores = ring(scores_at, config.score_ring, _MMA_WARP, _TMEM_WARPGROUP)
        probs = ring(shared["probs"], config.probs_ring, _FENCED_WARPGROUP, _MMA_WARP)
        query = _query_relay(config, pool, shared["query"])

        write_zeros(shared["zeros"])
        for tensor_map in params.queries.values():
            tensor_map.prefetch()
        params.prefetch_maps()
        items = _publish_with_items(pool, params.schedule, shared["items"])
        return cls(
            config=config,
            params=params,
            items=items,
            scales=scales,
            raw_keys=raw_keys,
            raw_values=raw_values,
            zeros=shared["zeros"],
            query=query,
            keys=keys,
            values=values,
            scores=scores,
            probs=probs,
            output=output_at,
            reducer=GroupReducer(shared["reducer"], SOFTMAX_BARRIER),
        )


def _publish_with_items(pool: BarrierPool, schedule: Schedule, address: Int32) -> Items | OnlyItem:
    if isinstance(schedule, ClusterSchedule):
        pool.publish(cluster=1)  # no CTA signals another's barriers
        return schedule.only_item()
    # Every warp reads the items but the cache loader, which writes them.
    items = create_items(pool, address, reader_warps=WARPS - 1)
    pool.publish(cluster=1)
    return items


def _query_relay(config: Sm100DecodeConfig, pool: BarrierPool, address: Int32) -> Relay:
    stride, stages = config.query_ring
    if config.chunked.hi_lo_parts:
        return Relay.create(pool, address, stride, stages, Tma(), _FENCED_WARPGROUP, _MMA_WARP)
    # Q goes straight from TMA to the MMA, so one ring is all three sides.
    ring = Ring.create(pool, address, stride, stages, Tma(), _MMA_WARP)
    return Relay(to_fill=ring, to_pass=ring, to_use=ring)
