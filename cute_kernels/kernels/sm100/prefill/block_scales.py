"""NVFP4's scales, which a converter thread loads for its own rows and multiplies into them.

A code times its scale is exact in 16 bits, so unlike those of scales.py these may go into K too.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import cutlass.cute as cute
from cutlass import Boolean, Int32, Numeric, select_

from cute_kernels.formats import SCALE_INTERLEAVE, WORD_SCALES, log2
from cute_kernels.kernels.common.converter import SwizzledTile
from cute_kernels.kernels.common.decode.blocks import KeyCodes
from cute_kernels.kernels.common.paging import Place
from cute_kernels.kernels.sm100.prefill.tiling import PartTiling
from cute_kernels.pipelines.convert import permute
from cute_kernels.pipelines.memory import GlobalTensor, vector

_STEP_CHANNELS = 32  # that one 16-byte read brings
_SCALE_CHANNELS = 16
_WORD_CHANNELS = WORD_SCALES * _SCALE_CHANNELS


@dataclass(frozen=True)
class BlockScales:
    """A thread's row of a block has at most 64 channels, whose scales are in one word."""

    tiling: PartTiling
    words: GlobalTensor  # int32 [page, row, head, word]
    is_interleaved: bool  # whether a row of that is four keys, with a word for each scale

    def fetch(self, places: Sequence[Place], head: Int32) -> list[list[Int32]]:
        """Start loading what is stored for each row. `places` has the tile's two halves."""
        fetched = []
        for panel, block in self._rows():
            place = self._own_place(places, block)
            word = self._first_channel(panel, block) >> log2(_WORD_CHANNELS)
            if self.is_interleaved:
                quad = place.row >> log2(SCALE_INTERLEAVE)
                index = (place.page, quad, head, word * WORD_SCALES)
                fetched.append(self.words.load_if(place.exists, index, WORD_SCALES).to_elements())
            else:
                index = (place.page, place.row, head, word)
                fetched.append([self.words.load_if(place.exists, index)])
        return [list(words) for words in fetched]

    def own(self, fetched: Sequence[Sequence[Int32]], key: Int32) -> dict[tuple[int, int], Int32]:
        """Return each row's word by (panel, block), with its first scale in the lowest byte."""
        own = {}
        for (panel, block), stored in zip(self._rows(), fetched, strict=True):
            word = _pick_bytes(stored, key) if self.is_interleaved else stored[0]
            if self.tiling.block_channels < _WORD_CHANNELS:
                in_word = self._first_channel(panel, block) & (_WORD_CHANNELS - 1)
                word >>= (in_word >> log2(_SCALE_CHANNELS)) * 8
            own[panel, block] = word
        return own

    def convert_row(
        self, raw: SwizzledTile, target: SwizzledTile, row: Int32, word: Int32, dtype: type[Numeric]
    ) -> None:
        part = self.tiling.part
        for first in range(0, self.tiling.block_channels, _STEP_CHANNELS):
            size, byte = (part.element.bytes_for(each) for each in (_STEP_CHANNELS, first))
            channels = range(first, first + _STEP_CHANNELS, _SCALE_CHANNELS)
            scales = [(word, channel // _SCALE_CHANNELS) for channel in channels]
            codes = KeyCodes(part, raw.load(row, size, byte).to_elements(), scales)
            target.store(row, vector(codes.widened(dtype)), self.tiling.operand_bytes * first)

    def _rows(self) -> Iterator[tuple[int, int]]:
        return product(range(self.tiling.panels), range(self.tiling.blocks))

    def _own_place(self, places: Sequence[Place], block: int) -> Place:
        """The blocks of V have a half of the keys each. In K the two CTAs do."""
        if self.tiling.to_next_block.keys:
            return places[block]
        is_leader = cute.arch.block_idx_in_cluster() == 0
        first, second = places
        return Place(
            page=Int32(select_(is_leader, first.page, second.page)),
            row=Int32(select_(is_leader, first.row, second.row)),
            exists=Boolean(select_(is_leader, first.exists, second.exists)),
        )

    def _first_channel(self, panel: int, block: int) -> Int32:
        tiling = self.tiling
        in_leader = panel * tiling.panel_channels + block * tiling.to_next_block.channels
        return in_leader + cute.arch.block_idx_in_cluster() * tiling.to_peer.channels


def _pick_bytes(words: Sequence[Int32], key: Int32) -> Int32:
    """Return one key's byte of each of four words of interleaved scales."""
    selector = (key & (SCALE_INTERLEAVE - 1)) * 0x11 + 0x40
    low = permute(words[0], words[1], selector)
    high = permute(words[2], words[3], selector)
    return permute(low, high, 0x5410)
