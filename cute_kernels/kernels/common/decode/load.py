"""The two loader warps, which are the only ones that read global memory in the main loop.

Every address depends on the block table, which is in global memory too. Both warps look up several
tiles at a time, a batch ahead of their use, so that no role waits for two loads in a row.
"""

from functools import partial
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Numeric

from cute_kernels.kernels.common.decode.chunks import Chunk
from cute_kernels.kernels.common.decode.config import WORD_BYTES
from cute_kernels.kernels.common.decode.cta import DecodeCta
from cute_kernels.kernels.common.loader import KeyTile, Loader, LoadMethod
from cute_kernels.kernels.common.optional import OptionalTensor
from cute_kernels.kernels.common.split_kv import Item
from cute_kernels.pipelines import pdl
from cute_kernels.pipelines.memory import Registers, store_shared, vector

_EARLY_TILES = 2  # about what the raw rings hold


def load_cache(cta: DecodeCta) -> None:
    """Find the CTA's items, publish each to the other roles, and load its tiles of K and V."""
    follows_prolog = cta.params.follows_prolog
    is_early = None if follows_prolog is None else Registers.holding(follows_prolog)
    cta.params.schedule.for_each_item(partial(_load_item, cta, is_early))
    cta.items.close()


def _load_item(cta: DecodeCta, is_early: Registers | None, item: Item) -> None:
    config = cta.config
    keys = cta.params.schedule.keys
    loader = Loader(config.load_method, keys, config.TILE_KEYS, copy_lanes=config.COPY_LANES)
    # This starts the first lookup, which is then in flight while the item is published.
    tiles = loader.tiles(item.sequence, item.start, item.end)
    cta.items.publish(item)
    if is_early is not None:
        cutlass.if_generate(
            is_early.get()[0] != 0, partial(_prefetch_first_tiles, cta, loader, item)
        )
        is_early.set(Int32(0))
        pdl.wait_for_inputs()
    for tile in tiles:
        if config.prefetches:
            _prefetch(cta, item, tile.ahead())
        for chunk in config.chunked.chunks:
            _load_chunk(cta, item, tile, chunk)


def _prefetch_first_tiles(cta: DecodeCta, loader: Loader, item: Item) -> None:
    """The prolog may still be writing a row of any tile, so until it ends L2 must hold them."""
    if cta.config.load_method is LoadMethod.BOXES:
        end = cutlass.min(item.start + _EARLY_TILES * cta.config.TILE_KEYS, item.end)
        for tile in loader.tiles(item.sequence, item.start, end):
            _prefetch(cta, item, tile)


def _prefetch(cta: DecodeCta, item: Item, tile: KeyTile) -> None:
    for chunk in cta.config.chunked.chunks:
        for box in range(chunk.boxes):
            tile.prefetch(cta.params.cache[chunk.part.name], *chunk.box_start(box, item.kv_head))


def _load_chunk(cta: DecodeCta, item: Item, tile: KeyTile, chunk: Chunk) -> None:
    tile_keys = cta.config.TILE_KEYS
    source = cta.params.cache[chunk.part.name]
    with cta.raw_ring(chunk).acquire(chunk.raw_bytes(tile_keys)) as stage:
        for box in range(chunk.boxes):
            head, first_byte = chunk.box_start(box, item.kv_head)
            address = stage.address + box * tile_keys * chunk.box_bytes
            tile.load(source, head, first_byte, chunk.box_bytes, address, stage.barrier)


# The scale loader also says which keys exist, so it works even for a cache without scales. It uses
# plain loads, since scales may have any strides. Each lane takes a few neighbouring keys of every
# tile. A *run* is as many of those as are sure to share a page, and so an entry of the block table.


class _FetchedKey(NamedTuple):
    exists: Boolean
    scales: dict[str, list[Numeric]]  # by part. Their loads may still be in flight


def look_up_first_batch(cta: DecodeCta, item: Item) -> Registers:
    """Start reading the block table for `load_scales`. The warp may load Q meanwhile."""
    return Registers.holding(*_look_up_batch(cta, item, item.start))


@cute.jit
def load_scales(
    cta: Constexpr[DecodeCta], item: Constexpr[Item], entries: Constexpr[Registers]
) -> None:
    """Fill a stage of the scale ring for each of the item's tiles."""
    tile_keys = cta.config.TILE_KEYS
    batch_keys = cta.config.scale_batch * tile_keys
    for batch_start in cutlass.range(item.start, item.end, batch_keys, unroll=1):
        # Start all of this batch's loads and the next one's lookups before waiting for any.
        tiles = _fetch_batch(cta, item, batch_start, entries.get())
        entries.set(*_look_up_batch(cta, item, batch_start + batch_keys))

        # The item may end within the batch, but not before its first tile.
        _store_tile(cta, tiles[0])
        for i in cutlass.range_constexpr(1, len(tiles)):
            if batch_start + i * tile_keys < item.end:
                _store_tile(cta, tiles[i])


def _run_length(cta: DecodeCta) -> int:
    """A lane's keys lie within one TMA box, and a box never crosses a page."""
    return cta.config.keys_per_lane if cta.config.load_method is LoadMethod.BOXES else 1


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
            entries.append(keys.entry(item.sequence, run_start, _run_length(cta)))
    return entries


def _fetch_batch(
    cta: DecodeCta, item: Item, batch_start: Int32, entries: list[Numeric]
) -> list[list[_FetchedKey]]:
    """Start loading the scales of this lane's keys in each tile.

    Nothing here uses a scale, not even to convert it, so all the loads overlap.
    """
    remaining_entries = iter(entries)
    tiles = []
    for i in range(cta.config.scale_batch):
        keys = []
        for run_start in _run_starts(cta, batch_start + i * cta.config.TILE_KEYS):
            keys += _fetch_run(cta, item, run_start, next(remaining_entries))
        tiles.append(keys)
    return tiles


def _fetch_run(cta: DecodeCta, item: Item, run_start: Int32, entry: Numeric) -> list[_FetchedKey]:
    length = _run_length(cta)
    place = cta.params.schedule.keys.place(item.sequence, run_start, length, entry)
    # All the run's loads share this one 64-bit address calculation.
    origin = (place.page, place.row, item.kv_head, 0)
    tensors = {name: scales.moved(origin) for name, scales in cta.params.scales.items()}
    keys = []
    for key in range(length):
        exists = place.exists & item.sequence.holds(run_start + key)
        keys.append(_fetch_key(cta, tensors, key, exists))
    return keys


def _fetch_key(
    cta: DecodeCta, tensors: dict[str, OptionalTensor], key: int, exists: Boolean
) -> _FetchedKey:
    by_part = {}
    for scales in cta.config.chunked.scales:
        tensor = tensors[scales.part_name]
        loaded = []
        for group in range(0, scales.groups, scales.vector_length):
            loaded += tensor.load_if(exists, (0, key, 0, group), scales.vector_length).to_elements()
        by_part[scales.part_name] = loaded
    return _FetchedKey(exists, by_part)


def _store_tile(cta: DecodeCta, keys: list[_FetchedKey]) -> None:
    """Write this lane's columns of a stage. They are neighbours, so each row takes one store."""
    columns = [_column(cta, key) for key in keys]
    lane_bytes = len(keys) * WORD_BYTES
    with cta.scales.acquire() as stage:
        for i, words in enumerate(zip(*columns, strict=True)):
            row_start = stage.address + i * cta.config.scale_row_bytes
            store_shared(row_start + cute.arch.lane_idx() * lane_bytes, vector(words))


def _column(cta: DecodeCta, key: _FetchedKey) -> list[Numeric]:
    """Return whether a key exists, and then its scales, which are 1 if the call gave none."""
    column = [Int32(key.exists)]
    for name, scales in key.scales.items():
        column += [cta.params.scales[name].otherwise(Float32(scale), 1.0) for scale in scales]
    return column
