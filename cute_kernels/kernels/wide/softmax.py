"""Online softmax for two warpgroups that take alternate tiles. Four threads share a row: two in each.

Threads t and t + 64 of a group each get half of every score. They trade, so that each has half of the keys, whole.
All four must use one reference, so each follows every tile's largest logit, the other group's too.
"""

import operator
from functools import partial, reduce

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Vector, select_

from cute_kernels.kernels.converter import Rows
from cute_kernels.kernels.row_softmax import WORD, RowSoftmax, bits_between, rescale
from cute_kernels.kernels.softmax import sink_logit
from cute_kernels.kernels.split_kv import Item
from cute_kernels.kernels.wide.config import BLOCK_KEYS, OUTPUT_COLUMNS, ROWS, SOFTMAX_GROUPS
from cute_kernels.kernels.wide.cta import Cta, Tiles
from cute_kernels.kernels.wide.results import store_rows
from pipelines import mma, tmem
from pipelines.barriers import NamedBarrier
from pipelines.loops import plain_range
from pipelines.memory import load_shared, store_shared, vector
from pipelines.roles import GROUP_THREADS, thread_in_group, warp_in_group

_Pair = tuple[Float32, Float32]
_BOTH_GROUPS = NamedBarrier(1, SOFTMAX_GROUPS * GROUP_THREADS)
_TINY_SCALE = 1e-30  # in place of zero, which would turn a masked score into NaN


def softmax(cta: Cta) -> None:
    scale = cute.math.absf(cta.logit_scale())
    scale = Float32(select_(scale == 0, _TINY_SCALE, scale))
    cta.for_each_item(partial(_attend, scale=scale, out_scale=cta.p.out_factor.load()))


def _group() -> Int32:
    return cute.arch.warp_idx() >> 2


def _half() -> Int32:
    return warp_in_group() >> 1


def _attend(cta: Cta, item: Item, tiles: Tiles, scale: Float32, out_scale: Float32) -> None:
    schedule, keys = cta.p.schedule, cta.config.keys
    softmax = RowSoftmax.start(keys // 2, cta.config.dtype, scale)
    index, exists = schedule.row(item, cta.row(thread_in_group()))
    seen = schedule.mask.end_key(item.position + index[1] - item.token, item.end) - item.start
    for tile in plain_range(tiles.first + ((tiles.first ^ _group()) & 1), tiles.end, SOFTMAX_GROUPS):
        _mask(softmax, _read_scores(cta, softmax, tile), seen - (tile - tiles.first) * keys)
        _write_weights(cta, softmax, tile, _follow(cta, softmax, tile, tile > tiles.first))

    sink = sink_logit(cta.p.sinks, index[2], exists & (item.opens != 0))
    factor, lse = softmax.finish(sink, _total(cta, softmax, tiles))
    cta.accumulated.wait(tiles.end - 1)
    tmem.fence_after_sync()
    store_rows(cta, item, tiles, _group(), factor * out_scale, lse)
    tmem.fence_before_sync()
    _BOTH_GROUPS.sync()  # either group's next P lets the whole accumulator be overwritten


def _read_scores(cta: Cta, softmax: RowSoftmax, tile: Int32) -> list[Int32]:
    """A thread ends up with one word of each block's keys. Returns the bits that say which of them exist."""
    words, halves = [], list[tuple[_Pair, _Pair]]()
    for block in range(cta.config.blocks):
        cta.scored[block].wait(tile)
        tmem.fence_after_sync()
        first = cta.columns["scores"] + block * BLOCK_KEYS
        kept, sent = tmem.load([first + half * WORD for half in (_half(), 1 - _half())], WORD)
        words.append(load_shared(cta.mask(tile) + (2 * block + _half()) * 4, Int32))
        cta.scores_read[block].reach(tile)
        if block == 0:
            cta.traded.wait(tile - 1)
        halves += zip(_pairs(kept), _pairs(_trade(cta, block, sent)), strict=True)
    softmax.scores.set(*(x for own, other in halves for x in cute.arch.add_packed_f32x2(own, other)))
    return words


def _pairs(values: Vector) -> list[_Pair]:
    elements = values.to_elements()
    return list(zip(elements[::2], elements[1::2], strict=True))


def _trade(cta: Cta, block: int, sent: Vector) -> Vector:
    boxes = cta.at["exchange"] + block * WORD * 4 * GROUP_THREADS
    elements, inbox = sent.to_elements(), boxes + thread_in_group() * 16
    outbox, quads = boxes + (thread_in_group() ^ ROWS) * 16, range(0, len(elements), 4)
    for i in quads:
        store_shared(outbox + i * 4 * GROUP_THREADS, vector(elements[i : i + 4]))
    NamedBarrier(2 + (warp_in_group() & 1), 64).sync()  # the groups never trade at once, so they share these
    return vector([x for i in quads for x in load_shared(inbox + i * 4 * GROUP_THREADS, Float32, 4).to_elements()])


def _mask(softmax: RowSoftmax, words: list[Int32], seen: Int32) -> None:
    """The row sees the tile's first `seen` keys."""
    limits = [seen - block * BLOCK_KEYS - _half() * WORD for block in range(len(words))]
    is_whole = cute.arch.vote_all_sync((reduce(operator.and_, words) == -1) & (limits[-1] >= WORD))
    masks = (word & bits_between(Int32(0), limit) for word, limit in zip(words, limits, strict=True))
    cutlass.if_generate(~is_whole, lambda: softmax.mask(list(masks)))


def _follow(cta: Cta, softmax: RowSoftmax, tile: Int32, continues: Boolean) -> Float32:
    """Take the reference past the other group's tile and then this one. Returns the factor for the output so far."""
    earlier = _top(cta, tile - 1)
    store_shared(_tops(cta, tile) + thread_in_group() * 4, softmax.top())
    cta.traded.reach(tile)
    softmax.follow(Float32(select_(continues, earlier, -Float32.inf)))
    cta.traded.wait(tile)
    return Float32(select_(continues, softmax.follow(_top(cta, tile)), 1.0))


def _tops(cta: Cta, tile: Int32) -> Int32:
    return cta.at["tops"] + (tile & 1) * (GROUP_THREADS * 4)


def _top(cta: Cta, tile: Int32) -> Float32:
    """This row's largest logit in a tile that has been traded."""
    own = _tops(cta, tile) + (thread_in_group() & (ROWS - 1)) * 4
    return cute.arch.fmax(load_shared(own, Float32), load_shared(own + ROWS * 4, Float32))


def _write_weights(cta: Cta, softmax: RowSoftmax, tile: Int32, factor: Float32) -> None:
    pieces = [words for _, words in softmax.weights()]
    cta.accumulated.wait(tile - 1)
    for block, words in enumerate(pieces):
        first = (block * BLOCK_KEYS + _half() * WORD) * cta.config.dtype.itemsize
        Rows(cta.at["weights"], mma.SWIZZLE).store(thread_in_group() & (ROWS - 1), words, first)

    def catch_up() -> None:
        tmem.fence_after_sync()
        rescale(cta.columns["output"], OUTPUT_COLUMNS, factor)

    cutlass.if_generate(~cute.arch.vote_all_sync(factor == 1), catch_up)
    cta.weighted.reach(tile)


def _total(cta: Cta, softmax: RowSoftmax, tiles: Tiles) -> Float32:
    """The sum over the row's four threads. The group that did not have the last tile has yet to follow it."""
    cta.traded.wait(tiles.end - 1)
    softmax.follow(Float32(select_(tiles.first < tiles.end, _top(cta, tiles.end - 1), -Float32.inf)))
    store_shared(cta.at["sums"] + cute.arch.thread_idx()[0] * 4, softmax.total)
    _BOTH_GROUPS.sync()
    own = cta.at["sums"] + (thread_in_group() & (ROWS - 1)) * 4
    return reduce(operator.add, (load_shared(own + i * ROWS * 4, Float32) for i in range(2 * SOFTMAX_GROUPS)))
