"""Online softmax for two warpgroups that take alternate tiles. Four threads share a row: two in each.

Threads t and t + 64 of a group trade halves of scores, so that each has half of the keys, whole.
All four must use one reference, so each follows every tile's largest logit, the other group's too.
"""

import operator
from functools import partial, reduce

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Vector, select_

from cute_kernels.kernels.converter import Rows
from cute_kernels.kernels.row_softmax import WORD, RowSoftmax, bits_between, times
from cute_kernels.kernels.softmax import sink_logit
from cute_kernels.kernels.split_kv import Item
from cute_kernels.kernels.wide.config import OUTPUT_COLUMNS, ROWS, SOFTMAX_GROUPS
from cute_kernels.kernels.wide.cta import Cta, Tiles
from cute_kernels.kernels.wide.results import store_rows
from pipelines import mma, tmem
from pipelines.barriers import NamedBarrier
from pipelines.loops import nonempty_range, plain_range
from pipelines.memory import load_shared, store_shared, vector
from pipelines.roles import GROUP_THREADS, thread_in_group, warp_in_group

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
    """A thread ends up with half of the tile's keys. Returns the bits that say which of them exist."""
    count, trade = softmax.scores.count, cta.trades["scores"]
    if cta.config.is_8_bit:
        trade.send(tile, *_read_block(cta, 0, tile, [count], count))
        (kept,) = _read_block(cta, 1, tile, [0], count)
    else:
        kept, sent = _read_block(cta, 0, tile, [_half() * count, (1 - _half()) * count], count)
        trade.send(tile, sent)
    words = [load_shared(cta.mask(tile) + (_half() * count + key) // 8, Int32) for key in range(0, count, WORD)]
    sums = map(cute.arch.add_packed_f32x2, _pairs(kept.to_elements()), _pairs(trade.receive(tile, Float32, count)))
    softmax.scores.set(*(x for pair in sums for x in pair))
    return words


def _read_block(cta: Cta, block: int, tile: Int32, columns: list[int | Int32], count: int) -> list[Vector]:
    cta.scored[block].wait(tile)
    tmem.fence_after_sync()
    scores = tmem.load([cta.columns["scores"] + column for column in columns], count)
    cta.scores_read[block].reach(tile)
    return scores


def _pairs(values: list[Float32]) -> list[tuple[Float32, Float32]]:
    return list(zip(values[::2], values[1::2], strict=True))


def _mask(softmax: RowSoftmax, words: list[Int32], seen: Int32) -> None:
    """The row sees the tile's first `seen` keys."""
    limits = [seen - _half() * softmax.scores.count - i * WORD for i in range(len(words))]
    is_whole = cute.arch.vote_all_sync((reduce(operator.and_, words) == -1) & (limits[-1] >= WORD))
    masks = (word & bits_between(Int32(0), limit) for word, limit in zip(words, limits, strict=True))
    cutlass.if_generate(~is_whole, lambda: softmax.mask(list(masks)))


def _follow(cta: Cta, softmax: RowSoftmax, tile: Int32, continues: Boolean) -> Float32:
    """Take the reference past the other group's tile and then this one. Returns the factor for the output so far."""
    cta.compared.wait(tile - 1)
    earlier = _top(cta, tile - 1)
    store_shared(_tops(cta, tile) + thread_in_group() * 4, softmax.top())
    cta.compared.reach(tile)
    softmax.follow(Float32(select_(continues, earlier, -Float32.inf)))
    cta.compared.wait(tile)
    return Float32(select_(continues, softmax.follow(_top(cta, tile)), 1.0))


def _tops(cta: Cta, tile: Int32) -> Int32:
    return cta.at["tops"] + (tile & 1) * (GROUP_THREADS * 4)


def _top(cta: Cta, tile: Int32) -> Float32:
    """This row's largest logit in a tile that has been compared."""
    own = _tops(cta, tile) + (thread_in_group() & (ROWS - 1)) * 4
    return cute.arch.fmax(load_shared(own, Float32), load_shared(own + ROWS * 4, Float32))


def _write_weights(cta: Cta, softmax: RowSoftmax, tile: Int32, factor: Float32) -> None:
    own = vector([word for _, words in softmax.weights() for word in words.to_elements()])
    if cta.config.is_8_bit:  # in the order of the stage that these lanes meet
        cta.trades["weights"].send(tile, own)
        own = vector([*own.to_elements(), *cta.trades["weights"].receive(tile, Int32, own.numel())])
    cta.accumulated.wait(tile - 1)
    tmem.fence_after_sync()
    if cta.config.is_8_bit:
        tmem.store(cta.columns["weights"], own, wait=False)
    else:
        Rows(cta.at["weights"], mma.SWIZZLE).store(thread_in_group() & (ROWS - 1), own, _half() * (mma.SWIZZLE // 2))

    cutlass.if_generate(~cute.arch.vote_all_sync(factor == 1), partial(_rescale, cta, factor))
    tmem.wait_for_stores()
    cta.weighted.reach(tile)


def _rescale(cta: Cta, factor: Float32) -> None:
    """The tensor cores wait for this, and it is mostly for one row. So a warp leaves out 16 lanes that have none."""

    def rescale_half(first: Int32, factor: Float32) -> None:
        for column in nonempty_range(0, OUTPUT_COLUMNS, 4 * WORD):
            columns = [cta.columns["output"] + column + i for i in (0, 2 * WORD)]
            for own, values in zip(columns, tmem.load_by_halves(first, columns, WORD), strict=True):
                tmem.store_by_halves(first, own, times(values, factor))

    for first in nonempty_range(0, 32, 16):
        own = cute.arch.shuffle_sync(factor, first + (cute.arch.lane_idx() & 15))
        cutlass.if_generate(~cute.arch.vote_all_sync(own == 1), partial(rescale_half, first, own))


def _total(cta: Cta, softmax: RowSoftmax, tiles: Tiles) -> Float32:
    """The sum over the row's four threads. The group that did not have the last tile has yet to follow it."""
    cta.compared.wait(tiles.end - 1)
    softmax.follow(Float32(select_(tiles.first < tiles.end, _top(cta, tiles.end - 1), -Float32.inf)))
    store_shared(cta.at["sums"] + cute.arch.thread_idx()[0] * 4, softmax.total)
    _BOTH_GROUPS.sync()
    own = cta.at["sums"] + (thread_in_group() & (ROWS - 1)) * 4
    return reduce(operator.add, (load_shared(own + i * ROWS * 4, Float32) for i in range(2 * SOFTMAX_GROUPS)))
