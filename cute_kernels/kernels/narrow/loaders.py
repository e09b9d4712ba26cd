"""The two warps that read global memory. Each has several tiles' lookups in flight, so no other role waits for one."""

from functools import partial

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Numeric

from cute_kernels.kernels.narrow.config import BOX_BYTES, KEYS, SCALE_ROW_BYTES
from cute_kernels.kernels.narrow.cta import Cta
from cute_kernels.kernels.narrow.schedule import Item
from cute_kernels.kernels.paging import Place
from pipelines import mma
from pipelines.loops import nonempty_range
from pipelines.memory import Registers, store_shared, vector

_KEYS_A_LANE = KEYS // 32


def load_keys(cta: Cta) -> None:
    """This warp also finds the CTA's items, and tells the other roles."""
    cta.p.results.announce_no_split(cta.config)
    cta.p.schedule.for_each_item(partial(_start_item, cta))
    cta.items.close()


@cute.jit
def _start_item(cta: cutlass.Constexpr, item: cutlass.Constexpr) -> None:
    """A lane has one box, so the warp looks up several tiles at a time, and one batch ahead."""
    keys = cta.p.schedule.keys
    own, batch = cute.arch.lane_idx() * keys.box_rows, 32 * keys.box_rows
    entry = Registers.holding(keys.entry(item.sequence, item.start + own, keys.box_rows))
    cta.items.publish(item)
    cta.p.results.announce_split(cta.config, cta.p.schedule, item)
    for first in cutlass.range(item.start, item.end, batch, unroll=1):
        box = keys.place(item.sequence, first + own, keys.box_rows, *entry.get())
        entry.set(keys.entry(item.sequence, first + own + batch, keys.box_rows))
        _load_tiles(cta, item, box, own, cutlass.min(item.end - first, batch))


def _load_tiles(cta: Cta, item: Item, box: Place, own: Int32, count: Int32) -> None:
    for tile in nonempty_range(0, count, KEYS):
        for chunk in cta.config.format.chunks:
            with cta.raw(chunk).acquire(chunk.raw_bytes) as stage:
                for i in range(chunk.boxes):
                    corner = (box.page, box.row, item.kv_head, chunk.first + i * BOX_BYTES // chunk.stored.itemsize)
                    rows = stage.address + (i * KEYS + own - tile) * BOX_BYTES
                    load = partial(cta.p.cache[chunk.source].load, corner, rows, stage.barrier)
                    cutlass.if_generate((own & -KEYS) == tile, load)


def load_queries_and_scales(cta: Cta) -> None:
    cta.for_each_item(_load_query_and_scales)
    cta.query.drain()  # the QK issuer's last commit must land before the CTA exits


@cute.jit
def _load_query_and_scales(cta: cutlass.Constexpr, item: cutlass.Constexpr) -> None:
    config, schedule = cta.config, cta.p.schedule
    entries = Registers.holding(*_entries(cta, item, item.start))
    size = len(config.query_slabs) * schedule.box_tokens * schedule.box_heads * mma.SWIZZLE
    with cta.query.acquire(size) as stage, cute.arch.elect_one():
        for i, (name, channel) in enumerate(config.query_slabs):
            slab = stage.address + i * config.rows * mma.SWIZZLE
            cta.p.queries[name].load((item.batch, item.token, item.head, channel), slab, stage.barrier)

    batch = config.scale_batch * KEYS
    for first in cutlass.range(item.start, item.end, batch, unroll=1):
        fetched = [_fetch_scales(cta, item, first + i * KEYS, entry) for i, entry in enumerate(entries.get())]
        entries.set(*_entries(cta, item, first + batch))
        for i, keys in enumerate(fetched):
            if cutlass.const_expr(i == 0):  # noqa: SIM114
                _stage_scales(cta, keys)
            elif first + i * KEYS < item.end:
                _stage_scales(cta, keys)


def _own_keys(tile: Int32) -> Int32:
    return tile + cute.arch.lane_idx() * _KEYS_A_LANE


def _entries(cta: Cta, item: Item, first: Int32) -> list[Numeric]:
    tiles = (first + i * KEYS for i in range(cta.config.scale_batch))
    return [cta.p.schedule.keys.entry(item.sequence, _own_keys(tile), _KEYS_A_LANE) for tile in tiles]


_Fetched = tuple[Boolean, list[tuple[str, Numeric]]]  # whether a key exists, and each scale with its tensor's name


def _fetch_scales(cta: Cta, item: Item, tile: Int32, entry: Numeric) -> list[_Fetched]:
    """For this lane's four keys. Nothing here uses a scale, so all the loads overlap."""
    format, first = cta.config.format, _own_keys(tile)
    place = cta.p.schedule.keys.place(item.sequence, first, _KEYS_A_LANE, entry)
    tensors = {name: scale.moved((place.page, place.row, item.kv_head, 0)) for name, scale in cta.p.scales.items()}

    def fetch(key: int) -> _Fetched:
        exists, fetched = place.exists & item.sequence.holds(first + key), []
        for scales in format.scales:
            for group in range(0, scales.groups, scales.at_once):
                loaded = tensors[scales.source].load_if(exists, (0, key, 0, group), scales.at_once)
                fetched += [(scales.source, scale) for scale in loaded.to_elements()]
        return exists, fetched

    return [fetch(key) for key in range(_KEYS_A_LANE)]


def _stage_scales(cta: Cta, keys: list[_Fetched]) -> None:
    """A stage has one row that says which keys exist, and then one for each scale."""
    columns = [
        [Int32(exists), *(cta.p.scales[name].otherwise(Float32(scale), 1.0) for name, scale in scales)]
        for exists, scales in keys
    ]
    with cta.scales.acquire() as stage:
        for i, row in enumerate(zip(*columns, strict=True)):
            store_shared(stage.address + i * SCALE_ROW_BYTES + cute.arch.lane_idx() * 16, vector(row))
