"""The way of the keys from the cache to the products: one warp loads this CTA's channels, and four pass them on.

Those are the feeder, which has a thread for each key, or two. It says which keys exist, puts zeros over the values of
the rest, and converts an 8-bit cache for a 16-bit Q.
"""

from functools import partial
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from cute_kernels.kernels.converter import Converter, Rows
from cute_kernels.kernels.loader import Loader
from cute_kernels.kernels.split_kv import Item
from cute_kernels.kernels.wide.config import CHANNELS, PAIR, Part
from cute_kernels.kernels.wide.cta import Cta, Tiles
from cute_kernels.kernels.wide.query import load_query
from pipelines.integers import divide
from pipelines.memory import element_type, store_shared_if
from pipelines.roles import GROUP_THREADS, thread_in_group


def load(cta: Cta, item: Item, tiles: Tiles) -> None:
    config = cta.config
    for tile in Loader(config.way, cta.p.schedule.keys, config.keys).tiles(item.sequence, item.start, item.end):
        for name in config.loaded:
            with cta.to_load[name].acquire(config.parts[name][-1].end) as stage:
                for part in config.parts[name]:
                    for byte in range(0, part.row_bytes, part.width):
                        first, slab = cta.rank * part.row_bytes + byte, stage.address + part.offset + byte * part.keys
                        tile.load(cta.p.cache[part.source], Int32(0), first, part.width, slab, stage.barrier)


def feed(cta: Cta) -> None:
    cta.for_each_item(partial(_feed, negated=cta.logit_scale() < 0))
    cta.query.drain()  # the QK issuer's last commit must land before the CTA exits


@cute.jit
def _feed(cta: cutlass.Constexpr, item: cutlass.Constexpr, tiles: cutlass.Constexpr, negated: Boolean) -> None:
    """A scale is two dependent loads away, so the table is read two tiles ahead, and the scales one."""
    if tiles.first < tiles.end:
        keys, step = cta.p.schedule.keys, cta.config.keys
        key = item.start + _own(cta)[0]
        first_entry, entry = keys.entry(item.sequence, key), keys.entry(item.sequence, key + step)
        load_query(cta, item, negated)
        coming = _look_up(cta, item, key, first_entry)
        for tile in cutlass.range(tiles.first, tiles.end, unroll=1):
            exists, scale = coming
            key += step
            coming = _look_up(cta, item, key, entry)
            entry = keys.entry(item.sequence, key + step)
            _pass_on(cta, tile, exists, scale)


def _own(cta: Cta) -> tuple[Int32, Int32]:
    """This thread's key in a tile, and which of that key's threads it is."""
    share, key = divide(thread_in_group(), cta.config.keys)
    return key, share


def _look_up(cta: Cta, item: Item, key: Int32, entry: Any) -> tuple[Boolean, Float32]:
    place, scales = cta.p.schedule.keys.place(item.sequence, key, entry=entry), cta.p.token_scales
    index = (place.page, place.row, 0, cta.rank * PAIR + _own(cta)[1])
    return place.exists, Float32(1) if scales is None else scales.load_if(place.exists, index)


def _pass_on(cta: Cta, tile: Int32, exists: Boolean, scale: Float32) -> None:
    config, (key, share) = cta.config, _own(cta)
    bits = cute.arch.warp_redux_sync(Int32(exists) << cute.arch.lane_idx(), "add")
    publish = partial(store_shared_if, (share == 0) & (key & 31 == 0), cta.mask(tile) + (key >> 3), bits)
    if config.converts:
        raw = cta.to_feed["raw"].peek()
        pieces = [_read(cta, part, raw.address) for part in config.parts["raw"]]
        with cta.operands["keys"].acquire() as stage:
            publish()
            for stored, part, words in zip(config.parts["raw"], config.parts["keys"], pieces, strict=True):
                is_scaled = part.source == "latent" and cta.p.token_scales is not None
                first, scale_of = share * _channels(cta, part), (lambda _: scale) if is_scaled else None
                _converter(cta, stored).write(words, _rows(part, stage.address), key, scale_of, first)
            _clear_absent(cta, config.parts["keys"][0], stage.address, exists)
        cta.to_feed["raw"].release(fence=False)  # the stage's fence covers the reads too
        return
    for name, ring in cta.to_feed.items():
        with ring.wait() as stage:
            if name == "keys":
                publish()
            if name == "values" or not config.separate_values:
                _clear_absent(cta, config.parts[name][0], stage.address, exists)


def _rows(part: Part, stage: Int32) -> Rows:
    return Rows(stage + part.offset, part.width, part.slab_bytes)


def _channels(cta: Cta, part: Part) -> int:
    """That one thread has of its key."""
    return CHANNELS[part.source] * cta.config.keys // GROUP_THREADS


def _converter(cta: Cta, stored: Part) -> Converter:
    return Converter(stored.dtype, element_type(cta.config.dtype))


def _read(cta: Cta, part: Part, raw: Int32) -> cutlass.Vector:
    (key, share), channels = _own(cta), _channels(cta, part)
    return _converter(cta, part).read(_rows(part, raw), key, channels, share * channels)


def _clear_absent(cta: Cta, values: Part, stage: Int32, exists: Boolean) -> None:
    (key, share), size = _own(cta), _channels(cta, values) * values.dtype.itemsize
    if not cta.config.way.zeroes_absent:
        cutlass.if_generate(~exists, lambda: _rows(values, stage).clear(key, size, share * size))
