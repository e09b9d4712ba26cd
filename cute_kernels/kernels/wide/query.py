"""Brings an item's Q from global memory into TMEM, through the feeder's registers.

Four neighbouring threads read a 32-byte sector of a row, which is how `tmem.store_fragments` wants it. Nothing passes
through shared memory, and the loads are under way while the item before still uses the old Q.
"""

from collections.abc import Iterator

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64, Vector, select_

from cute_kernels.kernels.split_kv import Item
from cute_kernels.kernels.wide.config import Part
from cute_kernels.kernels.wide.cta import Cta
from pipelines import tmem
from pipelines.convert import pack
from pipelines.loops import lane_after
from pipelines.memory import GlobalTensor, element_type, vector
from pipelines.roles import warp_in_group

_BLOCK = 8  # words of a row that four threads have
_BLOCKS_A_STORE = 8
_SIGNS = {1: 0x80808080, 2: 0x80008000}
Loaded = dict[Part, Iterator[list[Vector]]]  # two words for each block and row


def load_query(cta: Cta, item: Item) -> Loaded:
    rows = [_row(cta, item, 32 * warp_in_group() + (cute.arch.lane_idx() >> 2) + i) for i in range(0, 32, 8)]
    loads = {part: _load(cta, part, rows) for part in cta.config.key_parts}
    if cta.p.channel_scales:  # which leave too few registers for all of Q, so each block is loaded as it is stored
        return loads
    return {part: iter(list(blocks)) for part, blocks in loads.items()}


def store_query(cta: Cta, item: Item, loaded: Loaded, negated: Boolean) -> None:
    """The softmax needs a positive scale, so a negative one's sign goes into Q. So do scales for each channel."""
    signs = Int32(select_(negated, _SIGNS[cta.config.dtype.itemsize] - 2**32, 0))
    with cta.query.acquire():
        for part, blocks in loaded.items():
            own, count = _first_word(part, lane_after(item.tokens)), part.operand.row_bytes // 4 // _BLOCK
            for first in range(0, count, _BLOCKS_A_STORE):
                halves: list[list[Int32]] = [[], []]
                for block in range(first, min(first + _BLOCKS_A_STORE, count)):
                    for i, row in enumerate(_scaled(cta, part, own + block * _BLOCK, next(blocks))):
                        halves[i // 2] += (word ^ signs for word in row.to_elements())
                is_last = part == cta.config.key_parts[-1] and first + _BLOCKS_A_STORE >= count
                tmem.store_fragments(cta.columns[part.name] + first * _BLOCK, list(map(vector, halves)), wait=is_last)


def _row(cta: Cta, item: Item, lane: Int32) -> list[Int32]:
    """A row that the item does not have repeats its first."""
    (index, exists), first = cta.p.schedule.row(item, cta.row(lane)), (item.batch, item.token, item.head)
    return [Int32(select_(exists, *choices)) for choices in zip(index, first, strict=True)]


def _first_word(part: Part, lane: Int32) -> Int32:
    return (warp_in_group() >> 1) * (part.operand.row_bytes // 4) + (lane & 3) * 2


def _load(cta: Cta, part: Part, rows: list[list[Int32]]) -> Iterator[list[Vector]]:
    query, first = cta.p.query[part.name], _first_word(part, cute.arch.lane_idx())
    own = [GlobalTensor(Int32, query.part(row).moved(4 * first).address, (Int64(1),)) for row in rows]
    return ([row.load((word,), 2) for row in own] for word in range(0, part.operand.row_bytes // 4, _BLOCK))


def _scaled(cta: Cta, part: Part, word: Int32, rows: list[Vector]) -> list[Vector]:
    if (scales := cta.p.channel_scales.get(part.name)) is None:
        return rows
    dtype = element_type(cta.config.dtype)
    factors = vector([scales.load((2 * word + i,)) for i in range(4)])
    return [pack((row.bitcast(dtype).to(Float32) * factors).to_elements(), dtype) for row in rows]
