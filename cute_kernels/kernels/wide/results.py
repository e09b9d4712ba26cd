"""The wide kernel's epilogue: the accumulator goes to the caller's tensor, or to a partial result of the same type.

A store takes a cycle of the shared-memory port for each line that it touches, and that port is what the kernel is short
of. So a warp takes 16 of its rows at a time, and two threads write neighbouring sectors of each.
"""

from functools import partial

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, Vector, select_

from cute_kernels.kernels.row_softmax import times
from cute_kernels.kernels.split_kv import Item
from cute_kernels.kernels.wide.config import OUTPUT_COLUMNS, SOFTMAX_GROUPS
from cute_kernels.kernels.wide.cta import Cta, Tiles
from pipelines import tmem
from pipelines.loops import lane_after, nonempty_range
from pipelines.memory import SECTOR_BYTES, GlobalTensor, vector
from pipelines.roles import thread_in_group

_SHARE = OUTPUT_COLUMNS // SOFTMAX_GROUPS
_SECTOR = SECTOR_BYTES // 2  # channels
_STEPS = range(0, _SHARE, 2 * _SECTOR)


def store_rows(cta: Cta, item: Item, tiles: Tiles, group: Int32, factor: Float32, lse: Float32) -> None:
    """Each of a row's four threads brings its factor and LSE, and its warp has a quarter of the channels."""
    p, row, lane = cta.p, cta.row(thread_in_group()), cute.arch.lane_idx()
    exists, out_row, own_lse = p.schedule.destination(item, row, p.out, p.lse)
    column, channel = cta.columns["output"] + group * _SHARE, (thread_in_group() >> 6) * OUTPUT_COLUMNS + group * _SHARE
    cutlass.if_generate(exists & (channel == 0), partial(own_lse.store, (0,), lse))
    cutlass.if_generate(tiles.first == tiles.end, partial(_clear, column))

    address = Int64(select_(exists, out_row.address, Int64(0)))
    for first in nonempty_range(0, 32, 16):
        target, scale = (cute.arch.shuffle_sync(x, first + (lane & 15)) for x in (address, factor))
        own = channel + (lane_after(first) & _SECTOR)
        sectors = tmem.load_by_halves(first, [column + step for step in _STEPS], _SECTOR)
        rounded = [_rounded(cta, values, own + step, scale) for step, values in zip(_STEPS, sectors, strict=True)]
        out = GlobalTensor(p.out.dtype, target + Int64(2 * own), (Int64(1),))
        cutlass.if_generate(target != 0, partial(_store, out, rounded))


def _clear(column: Int32) -> None:
    """An item without keys never wrote its accumulator, so a product with zero would not do."""
    for first in nonempty_range(0, _SHARE, _SECTOR):
        tmem.store(column + first, vector([Int32(0)] * _SECTOR))


def _rounded(cta: Cta, values: Vector, channel: Int32, factor: Float32) -> Vector:
    if (scales := cta.p.channel_scales.get("latent")) is not None:
        values = values * vector([scales.load((channel + i,)) for i in range(_SECTOR)])
    return times(values, factor).to(cta.p.out.dtype)


@cute.jit
def _store(out: cutlass.Constexpr, sectors: cutlass.Constexpr) -> None:
    if out.address & (SECTOR_BYTES - 1) == 0:
        for step, values in zip(_STEPS, sectors, strict=True):
            out.store_sector((step,), values.bitcast(Int32))
    else:
        for step, values in zip(_STEPS, sectors, strict=True):
            out.store((step,), values)
