"""The scorer's loader warp. It finds the CTA's items, publishes them, and loads their keys.

A request's work is a rectangle: its tiles of rows by its tiles of keys. All requests' rectangles
are laid end to end, a row tile at a time, and each CTA takes an equal run. Scores need no merge, so
a run may start anywhere. Rows that see at most `topk` keys are left out.

In a prompt, early rows see fewer keys than the rectangle has. So row tiles are taken from the two
ends in turn, and any two neighbours in a run have about the same work.
"""

from dataclasses import dataclass
from functools import partial

import cutlass
import cutlass.cute as cute
from cutlass import Int32, if_generate, select_

from cute_kernels.formats import INDEX_SCALE_BYTES
from cute_kernels.kernels.common.indexer.config import BOX_MASK_OFFSET, TILE_KEYS
from cute_kernels.kernels.common.indexer.cta import Item, ScorerCta
from cute_kernels.kernels.common.indexer.requests import Requests, Span
from cute_kernels.kernels.common.items import of_lane
from cute_kernels.kernels.common.paging import KeyRange, Place
from cute_kernels.pipelines.integers import ceil_div, clamp, divide
from cute_kernels.pipelines.loops import nonempty_range, plain_range
from cute_kernels.pipelines.memory import Registers, store_shared_if
from cute_kernels.pipelines.reduce import lanes_where, running_sums

WARP_SIZE = cute.arch.WARP_SIZE
_EARLY_KEYS = 2 * TILE_KEYS  # about what HBM gives each SM while the loader finds its first item


@dataclass(frozen=True)
class _Rectangle:
    span: Span
    first: Int32  # of the request's rows that this launch scores
    end: Int32
    row_tiles: Int32
    key_tiles: Int32  # at least one

    @classmethod
    def of(cls, cta: ScorerCta, span: Span) -> "_Rectangle":
        params = cta.params
        requests = params.requests
        first = cutlass.max(requests.first_long_row(span, params.topk), params.first_row)
        end = cutlass.max(cutlass.min(span.end, params.end_row), first)
        return cls(
            span=span,
            first=first,
            end=end,
            row_tiles=ceil_div(end - first, cta.config.tokens),
            key_tiles=cutlass.max(ceil_div(requests.seen_by(span, end - 1), TILE_KEYS), 1),
        )

    @property
    def tiles(self) -> Int32:
        return self.row_tiles * self.key_tiles


def load_keys(cta: ScorerCta) -> None:
    params = cta.params
    lane = cute.arch.lane_idx()
    spans = partial(params.requests.spans, params.first_row, params.end_row)

    lane_total = Registers.holding(Int32(0))
    for span in spans():
        lane_total.set(lane_total.get()[0] + _Rectangle.of(cta, span).tiles)
    run_length = ceil_div(cute.arch.warp_redux_sync(lane_total.get()[0], "add"), params.ctas)

    # Counted from the first tile of the requests at hand.
    run_start = Registers.holding(cute.arch.block_idx()[0] * run_length)
    for span in spans():
        rectangle = _Rectangle.of(cta, span)
        (up_to_own,) = running_sums(rectangle.tiles)
        start = run_start.get()[0] - (up_to_own - rectangle.tiles)
        run_start.set(run_start.get()[0] - cute.arch.shuffle_sync(up_to_own, WARP_SIZE - 1))

        is_in_run = (start < rectangle.tiles) & (start + run_length > 0)
        first_lane = cute.arch.warp_redux_sync(Int32(select_(is_in_run, lane, WARP_SIZE)), "min")
        end_lane = cute.arch.warp_redux_sync(Int32(select_(is_in_run, lane + 1, 0)), "max")
        for owner in plain_range(first_lane, end_lane):
            own_start = cute.arch.shuffle_sync(start, owner)
            _load_run(cta, of_lane(rectangle, owner), own_start, own_start + run_length)
    cta.items.close()


def prefetch_during_search(cta: ScorerCta) -> None:
    """Keep HBM busy while the loader looks for its first item. A spare warp calls this.

    It takes the batch to be even, and to have one tile of rows a request. A wrong guess costs only
    time in which HBM would have been idle.
    """
    params = cta.params
    assert isinstance(params.requests, Requests)
    keys = params.requests.keys
    count = params.requests.count
    block = cute.arch.block_idx()[0]
    request, share = divide(block * count, params.ctas)
    turn, _ = divide(share, cutlass.max(count, 1))  # among the CTAs that start in this request
    lane_offset = cute.arch.lane_idx() * keys.box_rows

    # The request's first keys can be looked up beside its length, and not only after it.
    early = turn * _EARLY_KEYS + lane_offset
    room = Int32(select_(count > 0, keys.max_length, 0))
    entry = keys.entry(KeyRange(request, base=Int32(0), begin=Int32(0), end=room), early)
    sequence = keys.sequence(request, exists=count > 0)

    # The loader's first entries go ahead of the keys, which would hold them up.
    tiles = ceil_div(sequence.end, TILE_KEYS)
    own_tile = block * ceil_div(count * tiles, params.ctas) - request * tiles
    own = clamp(own_tile * TILE_KEYS + lane_offset, 0, keys.max_length - 1)
    keys.block_table.prefetch((request, divide(own, keys.entry_rows)[0]))

    place = keys.place(sequence, early, entry=entry)
    is_wanted = place.exists & (sequence.end > params.topk) & (lane_offset < _EARLY_KEYS)
    if_generate(is_wanted, partial(params.codes.prefetch_box, (place.page, place.row, Int32(0))))


def _load_run(cta: ScorerCta, rectangle: _Rectangle, start: Int32, end: Int32) -> None:
    """Make items of a rectangle's tiles from `start` to `end`, which may lie beyond it."""
    key_tiles = rectangle.key_tiles
    seen_by = partial(cta.params.requests.seen_by, rectangle.span)
    first_turn, _ = divide(cutlass.max(start, 0), key_tiles)
    end_turn = ceil_div(cutlass.min(end, rectangle.tiles), key_tiles)
    for turn in plain_range(first_turn, end_turn):
        from_end = rectangle.row_tiles - 1 - (turn >> 1)
        row_tile = Int32(select_((turn & 1) == 0, turn >> 1, from_end))
        row = rectangle.first + row_tile * cta.config.tokens
        tokens = cutlass.min(rectangle.end - row, cta.config.tokens)
        first_tile = cutlass.max(start - turn * key_tiles, 0)
        end_tile = cutlass.min(end - turn * key_tiles, key_tiles)
        item = Item(
            tokens=tokens,
            start=first_tile * TILE_KEYS,
            end=cutlass.min(end_tile * TILE_KEYS, seen_by(row + tokens - 1)),
            row=row,
            seen=seen_by(row),
        )
        if_generate(item.start < item.end, partial(_load_item, cta, rectangle.span.request, item))


def _load_item(cta: ScorerCta, request: Int32, item: Item) -> None:
    """Each lane looks up one box of a batch of tiles, a batch ahead of the loads."""
    keys = cta.params.requests.keys
    sequence = KeyRange(request, base=Int32(0), begin=item.start, end=item.end)
    lane_offset = cute.arch.lane_idx() * keys.box_rows
    batch_keys = WARP_SIZE * keys.box_rows
    next_entry = Registers.holding(keys.entry(sequence, item.start + lane_offset))
    cta.items.publish(item)

    for batch in nonempty_range(item.start, item.end, batch_keys):
        (entry,) = next_entry.get()
        next_entry.set(keys.entry(sequence, batch + batch_keys + lane_offset))
        place = keys.place(sequence, batch + lane_offset, entry=entry)
        existing = lanes_where(place.exists)
        for offset in nonempty_range(0, cutlass.min(item.end - batch, batch_keys), TILE_KEYS):
            boxes = existing >> (offset >> cta.params.box_bits)
            _load_tile(cta, item, place, lane_offset - offset, boxes)


def _load_tile(cta: ScorerCta, item: Item, place: Place, key: Int32, boxes: Int32) -> None:
    """`key` is where the lane's box starts, counted from the tile's first key."""
    config = cta.config
    params = cta.params
    has_box = (key >= 0) & (key < TILE_KEYS)

    with cta.raw_keys.acquire(config.key_bytes) as stage:
        at = stage.address + key * config.format.code_bytes
        corner = (place.page, place.row, Int32(0))
        if_generate(has_box, partial(params.codes.load, corner, at, stage.barrier))

    # Each pass has a reader of its own, and so its own copy of the scales.
    for _ in nonempty_range(0, config.passes(item.tokens)):
        with cta.scales.acquire(TILE_KEYS * INDEX_SCALE_BYTES) as stage:
            at = cta.scale_box_address(stage.address, key >> params.box_bits)
            if_generate(has_box, partial(params.scales.load, corner[:2], at, stage.barrier))
            store_shared_if(key == 0, stage.address + BOX_MASK_OFFSET, boxes)
