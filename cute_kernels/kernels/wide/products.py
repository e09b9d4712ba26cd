"""The two warps of the leader that issue the pair's products. Neither waits while the other has work."""

from dataclasses import replace

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from cute_kernels.kernels.split_kv import Item
from cute_kernels.kernels.wide.config import OUTPUT_COLUMNS, PAIR, ROWS
from cute_kernels.kernels.wide.cta import Cta, Tiles
from pipelines import mma
from pipelines.loops import nonempty_range, plain_range
from pipelines.ring import Party

_PV_COLUMNS = 128  # of one product, whose N of 256 is the most that there is


@cute.jit
def multiply_keys(cta: cutlass.Constexpr, item: cutlass.Constexpr, tiles: cutlass.Constexpr) -> None:
    if (cta.rank == 0) & (tiles.first < tiles.end):
        _score(cta, tiles)


def _score(cta: Cta, tiles: Tiles) -> None:
    config, keys = cta.config, cta.operands["keys"]
    if not config.separate_values:
        keys = replace(keys, consumer=Party())  # the PV issuer hands them back
    with cta.query.wait():
        for tile in nonempty_range(tiles.first, tiles.end):
            with keys.wait() as stage:
                cta.scores_read.wait(tile - 1)
                for i, part in enumerate(config.parts["keys"]):
                    q = mma.InTmem(cta.columns[part.source])
                    k = mma.KMajor(stage.address + part.offset, part.slab_bytes, part.width)
                    shape = (mma.input_type(config.dtype), PAIR * ROWS, PAIR * config.keys)
                    mma.multiply(
                        cta.columns["scores"], q, k, *shape, i > 0, depth=range(part.row_bytes // 2), pair=True
                    )
            cta.scored.reach(tile)


def multiply_values(cta: Cta, item: Item, tiles: Tiles) -> None:
    config, name = cta.config, "values" if cta.config.separate_values else "keys"
    slabs = _PV_COLUMNS * config.dtype.itemsize // mma.SWIZZLE
    for tile in plain_range(tiles.first, Int32(cutlass.select_(cta.rank == 0, tiles.end, 0))):
        with cta.operands[name].wait() as stage:
            cta.weighted.wait(tile)
            for i, column in enumerate(range(0, OUTPUT_COLUMNS, _PV_COLUMNS)):
                p = mma.KMajor(cta.at["weights"])
                v = mma.NMajor(stage.address + i * slabs * config.parts[name][0].slab_bytes, mma.DEPTH, slabs)
                shape = (mma.input_type(config.dtype), PAIR * ROWS, PAIR * _PV_COLUMNS)
                mma.multiply(cta.columns["output"] + column, p, v, *shape, tile > tiles.first, pair=True)
        cta.accumulated.reach(tile)  # both CTAs wait for this commit, so no earlier one lands after they exit
