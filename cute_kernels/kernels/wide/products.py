"""The two warps of the leader that issue the pair's products. Neither waits while the other has work."""

from collections.abc import Mapping
from dataclasses import replace

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from cute_kernels.kernels.split_kv import Item
from cute_kernels.kernels.wide.config import BLOCK_KEYS, OUTPUT_COLUMNS, PAIR, ROWS, Part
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
    config = cta.config
    rings = {part: cta.streams[part.name].operands for part in config.key_parts}
    if not config.separate_values:
        rings[config.value_part] = replace(rings[config.value_part], consumer=Party())  # the PV issuer hands it back
    with cta.query.wait():
        for tile in nonempty_range(tiles.first, tiles.end):
            stages = {part: ring.peek().address for part, ring in rings.items()}
            for block in range(config.blocks):
                cta.scores_read[block].wait(tile - 1)
                _score_block(cta, stages, block * BLOCK_KEYS)
                cta.scored[block].reach(tile)
            for ring in rings.values():
                ring.release()


def _score_block(cta: Cta, stages: Mapping[Part, Int32], key: int) -> None:
    scores, shape = cta.columns["scores"] + key, (mma.input_type(cta.config.dtype), PAIR * ROWS, PAIR * BLOCK_KEYS)
    for i, (part, stage) in enumerate(stages.items()):
        q, slabs = mma.InTmem(cta.columns[part.name]), part.operand
        k = mma.KMajor(stage + key * slabs.width, slabs.slab_bytes, slabs.width)
        mma.multiply(scores, q, k, *shape, i > 0, depth=range(slabs.row_bytes // 2), pair=True)


def multiply_values(cta: Cta, item: Item, tiles: Tiles) -> None:
    config, part = cta.config, cta.config.value_part
    ring, slabs = cta.streams[part.name].operands, _PV_COLUMNS * config.dtype.itemsize // mma.SWIZZLE
    p, shape = mma.KMajor(cta.at["weights"]), (mma.input_type(config.dtype), PAIR * ROWS, PAIR * _PV_COLUMNS)
    for tile in plain_range(tiles.first, Int32(cutlass.select_(cta.rank == 0, tiles.end, 0))):
        stage = ring.peek().address if config.separate_values else ring.oldest  # the QK has waited for it
        cta.weighted.wait(tile)
        for i, column in enumerate(range(0, OUTPUT_COLUMNS, _PV_COLUMNS)):
            v = mma.NMajor(stage + i * slabs * part.operand.slab_bytes, mma.DEPTH, slabs)
            mma.multiply(cta.columns["output"] + column, p, v, *shape, tile > tiles.first, pair=True)
        ring.release()
        cta.accumulated.reach(tile)  # both CTAs wait for this commit, so no earlier one lands after they exit
