"""Finds a request's keys in a paged pool.

Keys are loaded in boxes that never cross a page. A box that the sequence ends in is slid back until it ends with the
sequence, so what it brings along is earlier keys or TMA's zero fill. No row past the length ever enters the SM, and
nothing has to be cleaned: a masked P of zero would not stop a NaN in V. The order of keys within a tile is immaterial.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Int32, Int64, select_

from pipelines.memory import TensorArgument


@dataclass(frozen=True)
class Box:
    page: Int32  # -1, which TMA fills with zeros, if the box holds no key
    row: Int32  # in the page, and negative when the box has slid off its front
    padding: Int32  # leading rows that are not this box's keys


@dataclass(frozen=True)
class Key:
    position: Int32  # in the sequence
    row: tuple[Int32, Int32]  # (page, row), which is (0, 0) if there is no such key
    exists: Boolean


@dataclass(frozen=True)
class PagedKeys:
    block_table: TensorArgument
    seq_lens: TensorArgument
    pages: Int32
    page_shift: Int32  # log2 of the page size
    box_rows: Int32  # a power of two that divides the page and the tile
    max_length: Int32  # what the block table holds

    def length(self, request: Int32) -> Int32:
        length = Int64(self.seq_lens.load((request,)))
        return Int32(cutlass.min(cutlass.max(length, Int64(0)), Int64(self.max_length)))

    def box(self, request: Int32, length: Int32, first: Int32) -> Box:
        """The box for the keys from position `first` on, in a sequence that is not empty."""
        entry = Int64(self.block_table.load((request, cutlass.min(first, length - 1) >> self.page_shift)))
        exists = (first < length) & (entry >= 0) & (entry < Int64(self.pages))
        padding = Int32(select_(exists, cutlass.max(first + self.box_rows - length, 0), self.box_rows))
        row = (first & ((Int32(1) << self.page_shift) - 1)) - padding
        return Box(Int32(select_(exists, Int32(entry), -1)), row, padding)

    def key(self, request: Int32, length: Int32, place: Int32) -> Key:
        """The key that the boxes put where position `place` would be without any sliding."""
        offset = place & (self.box_rows - 1)
        box = self.box(request, length, place - offset)
        exists = offset >= box.padding
        row = Int32(select_(exists, box.page, 0)), Int32(select_(exists, box.row + offset, 0))
        return Key(place - box.padding, row, exists)
