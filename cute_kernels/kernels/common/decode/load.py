"""The cache loader. It and the scale loader alone read global memory in the main loop.

Every address depends on the block table, which is in global memory too. Both warps look up several
tiles at a time, a batch ahead of their use, so that no role waits for two loads in a row.
"""

from collections.abc import Iterator
from functools import partial

import cutlass
from cutlass import Int32, Int64

from cute_kernels.kernels.common.decode.chunks import Chunk
from cute_kernels.kernels.common.decode.cta import DecodeCta
from cute_kernels.kernels.common.decode.slabs import Slab
from cute_kernels.kernels.common.loader import KeyTile, Loader, LoadMethod
from cute_kernels.kernels.common.split_cluster import OnlyItem
from cute_kernels.kernels.common.split_kv import Item
from cute_kernels.pipelines import pdl
from cute_kernels.pipelines.memory import Registers

_EARLY_TILES = 2  # about what the raw rings hold


def load_cache(cta: DecodeCta) -> None:
    """Find the CTA's items, publish each to the other roles, and load its tiles of K and V."""
    if isinstance(cta.items, OnlyItem):
        cta.items.for_each(partial(_load_item, cta, None))
        return
    follows_prolog = cta.params.follows_prolog
    is_early = None if follows_prolog is None else Registers.holding(follows_prolog)
    cta.params.schedule.for_each_item(partial(_load_item, cta, is_early), is_early is not None)
    cta.items.close()


def _load_item(cta: DecodeCta, is_early: Registers | None, item: Item) -> None:
    pieces = cta.pieces(item)
    # This starts the first lookups, which are then in flight while the item is published.
    early_pieces = pieces[:1] if _has_bulky_lookups(pieces[-1][0]) else pieces
    started = [_tiles(own, piece) for own, piece in early_pieces]
    cta.items.publish(item)
    if is_early is not None:
        cutlass.if_generate(is_early.get()[0] != 0, partial(_prefetch_first_tiles, *pieces[0]))
        is_early.set(Int32(0))
        pdl.wait_for_inputs()
    for index, (own, piece) in enumerate(pieces):
        for tile in started[index] if index < len(started) else _tiles(own, piece):
            if cta.config.prefetches:
                _prefetch(own, piece, tile.ahead())
            for chunk in own.raw_stages:
                _load_chunk(own, piece, tile, chunk)


def _tiles(cta: DecodeCta, piece: Item) -> Iterator[KeyTile]:
    return _loader(cta).tiles(piece.sequence, piece.start, piece.end)


def _has_bulky_lookups(cta: DecodeCta) -> bool:
    """A copying lane has up to eight slots. In int64 they spill if held through another pool."""
    is_wide = cta.params.schedule.keys.block_table.values.dtype is Int64
    return is_wide and cta.config.load_method is LoadMethod.COPY


def prefetch_during_search(cta: DecodeCta) -> None:
    """Give HBM a chunk to fetch while the cache loader looks for its first item.

    A warp with nothing to do yet calls this. Whichever CTA wants the chunk then finds it in L2, and
    if L2 has dropped it by then, only idle time is lost.
    """
    if cta.config.load_method is not LoadMethod.BOXES or cta.config.chunked.pools:
        return
    params = cta.params
    chunk = cta.raw_stages[0]

    def prefetch() -> None:
        pdl.wait_for_inputs()
        sequence, position, kv_head = params.schedule.any_keys()
        start = position & -cta.config.TILE_KEYS
        for tile in _loader(cta).tiles(sequence, start, start + 1):
            tile.prefetch(params.pool.cache[chunk.part.name], *chunk.box_start(0, kv_head))

    # Short calls are bound by latency, and one that follows the prolog has searched already.
    searches_now = params.follows_prolog is None or params.follows_prolog == 0
    cutlass.if_generate((params.schedule.may_split != 0) & searches_now, prefetch)


def _loader(cta: DecodeCta) -> Loader:
    config = cta.config
    keys = cta.params.schedule.keys
    return Loader(config.load_method, keys, config.TILE_KEYS, copy_lanes=config.COPY_LANES)


def _prefetch_first_tiles(cta: DecodeCta, item: Item) -> None:
    """The prolog may still be writing a row of any tile, so until it ends L2 must hold them."""
    if cta.config.load_method is LoadMethod.BOXES:
        end = cutlass.min(item.start + _EARLY_TILES * cta.config.TILE_KEYS, item.end)
        for tile in _loader(cta).tiles(item.sequence, item.start, end):
            _prefetch(cta, item, tile)


def _prefetch(cta: DecodeCta, item: Item, tile: KeyTile) -> None:
    for chunk in cta.raw_stages:
        source = cta.params.pool.cache[chunk.part.name]
        for box in range(chunk.boxes):
            tile.prefetch(source, *chunk.box_start(box, item.kv_head))


def _load_chunk(cta: DecodeCta, item: Item, tile: KeyTile, chunk: Chunk | Slab) -> None:
    tile_keys = cta.config.TILE_KEYS
    source = cta.params.pool.cache[chunk.part.name]
    with cta.raw_ring(chunk).acquire(chunk.raw_bytes(tile_keys)) as stage:
        for box in range(chunk.boxes):
            head, first_byte = chunk.box_start(box, item.kv_head)
            address = stage.address + box * tile_keys * chunk.box_bytes
            tile.load(source, head, first_byte, chunk.box_bytes, address, stage.barrier)
