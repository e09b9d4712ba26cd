"""The scale loader. It also says which keys exist, so it works even for a cache without scales.

It uses plain loads, since scales may have any strides. Each lane takes a few neighbouring keys of
every tile. A *run* is as many of those as are sure to share a page, and so an entry of the table.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Numeric, if_generate

from cute_kernels.formats import SCALE_INTERLEAVE
from cute_kernels.kernels.common.decode.config import WORD_BYTES
from cute_kernels.kernels.common.decode.cta import DecodeCta
from cute_kernels.kernels.common.decode.scale_words import fetch_words, without_absent_keys
from cute_kernels.kernels.common.loader import LoadMethod
from cute_kernels.kernels.common.optional import OptionalTensor
from cute_kernels.kernels.common.split_kv import Item
from cute_kernels.pipelines.loops import plain_range
from cute_kernels.pipelines.memory import Registers, store_shared, vector

# The tiles of a short window. A whole batch's addresses would take issue slots from the softmax.
_SHORT_BATCH = 2


class _FetchedKey(NamedTuple):
    exists: Boolean
    scales: dict[str, list[Numeric]]  # by part. Their loads may still be in flight
    words: list[Int32]  # of block scales, likewise and as they are stored
    run_start: Int32


def look_up_first_batch(cta: DecodeCta, item: Item) -> list[Registers]:
    """Start reading the block table for `load_scales`. The warp may load Q meanwhile."""
    pieces = cta.pieces(item)
    return [Registers.holding(*_look_up_batch(own, piece, piece.start)) for own, piece in pieces]


def load_scales(cta: DecodeCta, item: Item, entries: list[Registers]) -> None:
    """Fill a stage of the scale ring for each of the item's tiles."""
    for (own, piece), own_entries in zip(cta.pieces(item), entries, strict=True):
        _load_piece(own, piece, own_entries)


def _load_piece(cta: DecodeCta, item: Item, entries: Registers) -> None:
    tile_keys = cta.config.TILE_KEYS
    batch = cta.config.scale_batch
    by_head = _fetch_head_scales(cta, item)
    for batch_start in plain_range(item.start, item.end, batch * tile_keys):
        load = partial(_load_batch, cta, item, batch_start, entries, by_head)
        if batch <= _SHORT_BATCH:
            load(batch)
        else:
            is_short = item.end - batch_start <= _SHORT_BATCH * tile_keys
            if_generate(is_short, partial(load, _SHORT_BATCH), partial(load, batch))


def _load_batch(
    cta: DecodeCta,
    item: Item,
    batch_start: Int32,
    entries: Registers,
    by_head: dict[str, list[Numeric]],
    count: int,
) -> None:
    """Fill `count` stages, or as many as the item has tiles left. A short batch is its last."""
    tile_keys = cta.config.TILE_KEYS
    # Start all of this batch's loads and the next one's lookups before waiting for any.
    tiles = _fetch_batch(cta, item, batch_start, entries.get(), count)
    if count == cta.config.scale_batch:
        entries.set(*_look_up_batch(cta, item, batch_start + count * tile_keys))

    # Only an item with more tiles left than a short batch gets a longer one.
    sure_tiles = _SHORT_BATCH + 1 if count > _SHORT_BATCH else 1
    for i, tile in enumerate(tiles):
        exists = i < sure_tiles or batch_start + i * tile_keys < item.end
        if_generate(exists, partial(_store_tile, cta, item, tile, by_head))


def _fetch_head_scales(cta: DecodeCta, item: Item) -> dict[str, list[Numeric]]:
    names = [scales.part_name for scales in cta.config.chunked.scales if scales.is_by_head]
    tensors = cta.params.pool.scales
    return {name: [tensors[name].load_if(True, (0, 0, item.kv_head, 0))] for name in names}


def _run_length(cta: DecodeCta) -> int:
    """A lane's keys lie within one TMA box, and a box never crosses a page."""
    return cta.config.keys_per_lane if cta.config.load_method is LoadMethod.BOXES else 1


def _looked_up(cta: DecodeCta, run_start: Int32) -> tuple[Int32, int]:
    """Return the first and the count of the keys that a run loads scales for."""
    length = _run_length(cta)
    if length < SCALE_INTERLEAVE and cta.pool_row is not None and cta.pool_row.is_interleaved:
        return run_start & -SCALE_INTERLEAVE, SCALE_INTERLEAVE
    return run_start, length


def _run_starts(cta: DecodeCta, tile_start: Int32) -> list[Int32]:
    """Return the position of the first key of each of this lane's runs in a tile."""
    keys_per_lane = cta.config.keys_per_lane
    offsets = range(0, keys_per_lane, _run_length(cta))
    return [tile_start + cute.arch.lane_idx() * keys_per_lane + offset for offset in offsets]


def _look_up_batch(cta: DecodeCta, item: Item, batch_start: Int32) -> list[Numeric]:
    """Start reading the block table's entry for each of this lane's runs, tile by tile."""
    keys = cta.params.schedule.keys
    entries = []
    for i in range(cta.config.scale_batch):
        for run_start in _run_starts(cta, batch_start + i * cta.config.TILE_KEYS):
            entries.append(keys.entry(item.sequence, *_looked_up(cta, run_start)))
    return entries


def _fetch_batch(
    cta: DecodeCta, item: Item, batch_start: Int32, entries: list[Numeric], count: int
) -> list[list[_FetchedKey]]:
    """Start loading the scales of this lane's keys in each tile.

    Nothing here uses a scale, not even to convert it, so all the loads overlap.
    """
    remaining_entries = iter(entries)
    tiles = []
    for i in range(count):
        keys = []
        for run_start in _run_starts(cta, batch_start + i * cta.config.TILE_KEYS):
            keys += _fetch_run(cta, item, run_start, next(remaining_entries))
        tiles.append(keys)
    return tiles


def _fetch_run(cta: DecodeCta, item: Item, run_start: Int32, entry: Numeric) -> list[_FetchedKey]:
    length = _run_length(cta)
    first, count = _looked_up(cta, run_start)
    place = cta.params.schedule.keys.place(item.sequence, first, count, entry)
    if count > length:  # the lookup was for all four keys whose scales are interleaved
        place = replace(place, row=place.row + (run_start - first))
    # All the run's loads share this one 64-bit address calculation.
    origin = (place.page, place.row, item.kv_head, 0)
    tensors = {name: scales.moved(origin) for name, scales in cta.params.pool.scales.items()}
    exist = [place.exists & item.sequence.holds(run_start + key) for key in range(length)]
    words = fetch_words(cta, place, item.kv_head, exist)
    keys = []
    for key, exists in enumerate(exist):
        scales = _fetch_key(cta, tensors, key, exists)
        keys.append(_FetchedKey(exists, scales, words[key], run_start))
    return keys


def _fetch_key(
    cta: DecodeCta, tensors: dict[str, OptionalTensor], key: int, exists: Boolean
) -> dict[str, list[Numeric]]:
    by_part = {}
    for scales in cta.config.chunked.scales:
        if scales.is_by_head:
            continue
        tensor = tensors[scales.part_name]
        loaded = []
        for group in range(0, scales.groups, scales.vector_length):
            loaded += tensor.load_if(exists, (0, key, 0, group), scales.vector_length).to_elements()
        by_part[scales.part_name] = loaded
    return by_part


def _store_tile(
    cta: DecodeCta, item: Item, keys: list[_FetchedKey], by_head: dict[str, list[Numeric]]
) -> None:
    """Write this lane's columns of a stage. They are neighbours, so each row takes one store."""
    columns = [_column(cta, item, key, by_head) for key in keys]
    lane_bytes = len(keys) * WORD_BYTES
    with cta.scales.acquire() as stage:
        for i, words in enumerate(zip(*columns, strict=True)):
            row_start = stage.address + i * cta.config.scale_row_bytes
            store_shared(row_start + cute.arch.lane_idx() * lane_bytes, vector(words))


def _column(
    cta: DecodeCta, item: Item, key: _FetchedKey, by_head: dict[str, list[Numeric]]
) -> list[Numeric]:
    """Return whether a key exists, and then its scales, which are 1 if the call gave none."""
    column = [Int32(key.exists)]
    for name, scales in (key.scales | by_head).items():
        tensor = cta.params.pool.scales[name]
        column += [tensor.otherwise(Float32(scale), 1.0) for scale in scales]
    return column + without_absent_keys(cta, key.words, item.sequence, key.run_start)
