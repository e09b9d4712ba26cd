"""The two warps that read global memory. Each has several tiles' lookups in flight, so no other role waits for one."""

from functools import partial

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Numeric

from cute_kernels.kernels.loader import Loader, Way
from cute_kernels.kernels.narrow.config import SCALE_ROW_BYTES
from cute_kernels.kernels.narrow.cta import Cta
from cute_kernels.kernels.narrow.format import BOX_BYTES, KEYS
from cute_kernels.kernels.split_kv import Item
from pipelines import mma
from pipelines.memory import Registers, store_shared, vector

_KEYS_A_LANE = KEYS // 32


def load_keys(cta: Cta) -> None:
    """This warp also finds the CTA's items, and tells the other roles."""
    cta.p.schedule.for_each_item(partial(_start_item, cta))
    cta.items.close()


def _start_item(cta: Cta, item: Item) -> None:
    tiles = Loader(cta.config.way, cta.p.schedule.keys, KEYS).tiles(item.sequence, item.start, item.end)
    cta.items.publish(item)
    for tile in tiles:
        for chunk in cta.config.format.chunks:
            with cta.raw(chunk).acquire(chunk.raw_bytes) as stage:
                source, first = cta.p.cache[chunk.source], chunk.first * chunk.stored.itemsize
                for byte in range(0, chunk.boxes * BOX_BYTES, BOX_BYTES):
                    tile.load(source, item.kv_head, first + byte, BOX_BYTES, stage.address + byte * KEYS, stage.barrier)


def load_queries_and_scales(cta: Cta) -> None:
    cta.for_each_item(_load_query_and_scales)
    cta.query.to_fill.drain()  # the QK issuer's last commit must land before the CTA exits


@cute.jit
def _load_query_and_scales(cta: cutlass.Constexpr, item: cutlass.Constexpr) -> None:
    config, schedule = cta.config, cta.p.schedule
    entries = Registers.holding(*_entries(cta, item, item.start))
    size = len(config.query_slabs) * schedule.box_tokens * schedule.box_heads * mma.SWIZZLE
    with cta.query.to_fill.acquire(size) as stage, cute.arch.elect_one():
        for i, (name, channel) in enumerate(config.query_slabs):
            slab = stage.address + i * config.rows * mma.SWIZZLE
            cta.p.queries[name].load((item.batch, item.token, item.head, channel), slab, stage.barrier)

    batch = config.scale_batch * KEYS
    for first in cutlass.range(item.start, item.end, batch, unroll=1):
        fetched = [_fetch_tile(cta, item, first + i * KEYS, found) for i, found in enumerate(_by_tile(cta, entries))]
        entries.set(*_entries(cta, item, first + batch))
        for i, keys in enumerate(fetched):
            if cutlass.const_expr(i == 0):  # noqa: SIM114
                _stage_scales(cta, keys)
            elif first + i * KEYS < item.end:
                _stage_scales(cta, keys)


def _run(cta: Cta) -> int:
    """How many of a lane's keys are sure to share a page."""
    return _KEYS_A_LANE if cta.config.way is Way.BOXES else 1


def _own_runs(cta: Cta, tile: Int32) -> list[Int32]:
    return [tile + cute.arch.lane_idx() * _KEYS_A_LANE + key for key in range(0, _KEYS_A_LANE, _run(cta))]


def _entries(cta: Cta, item: Item, first: Int32) -> list[Numeric]:
    tiles = (first + i * KEYS for i in range(cta.config.scale_batch))
    return [cta.p.schedule.keys.entry(item.sequence, key, _run(cta)) for tile in tiles for key in _own_runs(cta, tile)]


def _by_tile(cta: Cta, entries: Registers) -> list[list[Numeric]]:
    found, count = entries.get(), _KEYS_A_LANE // _run(cta)
    return [found[i : i + count] for i in range(0, len(found), count)]


_Fetched = tuple[Boolean, list[tuple[str, Numeric]]]  # whether a key exists, and each scale with its tensor's name


def _fetch_tile(cta: Cta, item: Item, tile: Int32, entries: list[Numeric]) -> list[_Fetched]:
    """For this lane's four keys. Nothing here uses a scale, so all the loads overlap."""
    runs = zip(_own_runs(cta, tile), entries, strict=True)
    return [key for first, entry in runs for key in _fetch_run(cta, item, first, entry)]


def _fetch_run(cta: Cta, item: Item, first: Int32, entry: Numeric) -> list[_Fetched]:
    format, place = cta.config.format, cta.p.schedule.keys.place(item.sequence, first, _run(cta), entry)
    tensors = {name: scale.moved((place.page, place.row, item.kv_head, 0)) for name, scale in cta.p.scales.items()}

    def fetch(key: int) -> _Fetched:
        exists, fetched = place.exists & item.sequence.holds(first + key), []
        for scales in format.scales:
            for group in range(0, scales.groups, scales.at_once):
                loaded = tensors[scales.source].load_if(exists, (0, key, 0, group), scales.at_once)
                fetched += [(scales.source, scale) for scale in loaded.to_elements()]
        return exists, fetched

    return [fetch(key) for key in range(_run(cta))]


def _stage_scales(cta: Cta, keys: list[_Fetched]) -> None:
    """A stage has one row that says which keys exist, and then one for each scale."""
    columns = [
        [Int32(exists), *(cta.p.scales[name].otherwise(Float32(scale), 1.0) for name, scale in scales)]
        for exists, scales in keys
    ]
    with cta.scales.acquire() as stage:
        for i, row in enumerate(zip(*columns, strict=True)):
            store_shared(stage.address + i * SCALE_ROW_BYTES + cute.arch.lane_idx() * 16, vector(row))
