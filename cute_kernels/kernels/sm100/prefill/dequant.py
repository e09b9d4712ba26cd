"""The converters: two warps widen this CTA's half of K to 16 bits, and two its half of V.

A thread converts one key of each block. If each key has its own scales, the thread also loads those
of two of a tile's 128 keys. scales.py and block_scales.py say what becomes of them.
"""

from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Numeric, const_expr, select_

from cute_kernels.kernels.common.converter import Converter, SwizzledTile
from cute_kernels.kernels.common.paging import Keys
from cute_kernels.kernels.sm100.prefill.block_scales import BlockScales
from cute_kernels.kernels.sm100.prefill.config import MIN_GROUP
from cute_kernels.kernels.sm100.prefill.cta import Cta
from cute_kernels.kernels.sm100.prefill.kv_pipeline import KvPipeline, KvTensors
from cute_kernels.kernels.sm100.prefill.scales import ThreadScales
from cute_kernels.kernels.sm100.prefill.schedule import Item
from cute_kernels.kernels.sm100.prefill.tiling import BLOCK_KEYS, KEYS, PartTiling
from cute_kernels.pipelines.integers import clamp, divide
from cute_kernels.pipelines.loops import after, nonempty_range
from cute_kernels.pipelines.memory import GlobalTensor
from cute_kernels.pipelines.roles import thread_in_group

# The scale of each MIN_GROUP channels that a thread converts, by (panel, block, channel in block).
# For NVFP4 it is a word of them, by (panel, block).
_RowScales = dict[Any, Numeric]


def convert_keys(cta: Cta) -> None:
    converter = _PanelConverter(cta, cta.keys, cta.params.keys, is_values=False)
    cta.items.for_each(converter.convert)


def convert_values(cta: Cta) -> None:
    converter = _PanelConverter(cta, cta.values, cta.params.values, is_values=True)
    cta.items.for_each(converter.convert)


@dataclass(frozen=True)
class _PanelConverter:
    cta: Cta
    pipeline: KvPipeline
    tensors: KvTensors
    is_values: bool

    @property
    def scales(self) -> GlobalTensor | None:
        return self.tensors.scales

    @property
    def block_scales(self) -> BlockScales | None:
        if self.tiling.part.blocks is None:
            return None
        is_interleaved = self.tensors.interleaved_scales is not None
        words = self.tensors.interleaved_scales if is_interleaved else self.tensors.block_scales
        return BlockScales(self.tiling, words, is_interleaved)

    @property
    def tiling(self) -> PartTiling:
        return self.pipeline.tiling

    @property
    def keys(self) -> Keys:
        return self.cta.params.schedule.keys

    @property
    def _is_short_of_registers(self) -> bool:
        """Whether converters have the small budget, in a kernel where K or V has scales by key."""
        config = self.cta.config
        return config.query_tiles > 1 and any(
            part.group or part.blocks for part in config.row.parts
        )

    def _unhoisted(self, tile: Int32, value: Int32) -> Int32:
        """If registers are short, make each tile recompute what follows from a value."""
        return after(tile, value) if self._is_short_of_registers else value

    @cute.jit
    def convert(self, item: cutlass.Constexpr) -> None:
        pipeline = self.pipeline
        first = item.first_tile
        # A scale is two dependent loads away, so the block table is read two tiles ahead, and the
        # scales one tile ahead.
        entries = self._table_entries(item, first + 1)
        prefetched = self._look_up(item, first, self._table_entries(item, first))
        for tile in cutlass.range(first, item.end_tile, unroll=1):
            exist, stored_scales = prefetched
            scales = self._route_scales(stored_scales)
            prefetched = self._look_up(item, tile + 1, entries)
            entries = self._table_entries(item, tile + 2)
            own_key = self._unhoisted(tile, _own_key())
            for panel in cutlass.range_constexpr(self.tiling.panels):
                if const_expr(self.tiling.is_widened):
                    raw = pipeline.to_convert.peek()
                    with pipeline.to_multiply.acquire() as stage:
                        self._widen(raw.address, stage.address, own_key, panel, scales)
                        self._clear_absent(stage.address, own_key, exist)
                    # The proxy fence that handed the panel over covers the raw stage's reads too.
                    pipeline.to_convert.release(fence=False)
                elif const_expr(self.is_values):
                    with pipeline.to_convert.wait() as stage:
                        self._clear_absent(stage.address, own_key, exist)
                else:
                    pipeline.to_convert.skip()

    def _positions(self, tile: Int32) -> list[Int32]:
        """Return the positions of this thread's two keys of a tile."""
        return [
            tile * KEYS + first + self._unhoisted(tile, _own_key())
            for first in range(0, KEYS, BLOCK_KEYS)
        ]

    def _table_entries(self, item: Item, tile: Int32) -> list[Numeric]:
        """Start reading the block table for this thread's keys."""
        sequence = replace(item.keys, request=self._unhoisted(tile, item.keys.request))
        entries = [self.keys.entry(sequence, position) for position in self._positions(tile)]
        if entries[0].width == 32:
            return entries
        # To hold 64 bits each would spill. Narrowing waits for the load, so only these pay for it.
        return [clamp(entry, -1, self.keys.pages) for entry in entries]

    def _look_up(
        self, item: Item, tile: Int32, entries: list[Numeric]
    ) -> tuple[list[Boolean], list[list[Numeric]]]:
        """Return whether each of this thread's keys exists, and its scales as they are stored."""
        places = [
            self.keys.place(item.keys, position, entry=entry)
            for position, entry in zip(self._positions(tile), entries, strict=True)
        ]
        head = self._unhoisted(tile, item.kv_head)
        if self.block_scales is not None:
            return [place.exists for place in places], self.block_scales.fetch(places, head)
        scales = []
        for place in places:
            of_key = []
            if self.scales is not None:
                for group in range(self.tiling.part.groups):
                    index = (place.page, place.row, head, group)
                    of_key.append(self.scales.load_if(place.exists, index))
            scales.append(of_key)
        return [place.exists for place in places], scales

    def _route_scales(self, stored: list[list[Numeric]]) -> _RowScales:
        """Send the softmax what it applies, and return what is left to multiply into the panels."""
        if self.block_scales is not None:
            return self.block_scales.own(stored, _own_key())
        if self.scales is None:
            return {}
        scales: ThreadScales = [[Float32(scale) for scale in of_key] for of_key in stored]
        if not self.is_values:
            assert self.cta.key_scales is not None
            self.cta.key_scales.publish(_own_key(), scales)
            return {}
        if self.cta.value_gains is not None:
            scales = self.cta.value_gains.publish(_own_key(), scales)
        return self._of_own_channels(scales)

    def _of_own_channels(self, scales: ThreadScales) -> _RowScales:
        """Pick the scales of this CTA's channels of V. Registers cannot be indexed by its rank."""
        tiling = self.tiling
        group = tiling.part.group
        assert group is not None
        is_leader = cute.arch.block_idx_in_cluster() == 0
        offsets = range(0, tiling.block_channels, MIN_GROUP)
        own = {}
        for block, panel, offset in product(range(tiling.blocks), range(tiling.panels), offsets):
            leader_channel = panel * tiling.panel_channels + offset
            peer_channel = leader_channel + tiling.to_peer.channels
            leader_scale = scales[block][leader_channel // group]
            peer_scale = scales[block][peer_channel // group]
            own[panel, block, offset] = Float32(select_(is_leader, leader_scale, peer_scale))
        return own

    def _widen(
        self, raw: Int32, converted: Int32, own_key: Int32, panel: int, scales: _RowScales
    ) -> None:
        """Convert this thread's row of each block of a panel."""
        tiling = self.tiling
        converter = Converter(tiling.part.element, self.cta.dtype)
        source = SwizzledTile(raw, tiling.raw_row_bytes)
        target = SwizzledTile(converted, tiling.row_bytes)

        if self.block_scales is not None:
            for block in range(tiling.blocks):
                row = block * BLOCK_KEYS + own_key
                word = scales[panel, block]
                self.block_scales.convert_row(source, target, row, word, self.cta.dtype)
            return

        if self._is_short_of_registers and not scales:
            # A loop over a few channels at a time, since the unrolled rows would spill.
            for offset in nonempty_range(0, tiling.blocks * tiling.block_channels, MIN_GROUP):
                block, channel = divide(offset, tiling.block_channels)
                row = block * BLOCK_KEYS + own_key
                words = converter.read(source, row, MIN_GROUP, channel)
                converter.write(words, target, row, first=channel)
            return

        def scale_of(block: int, channel: int) -> Float32:
            return scales[panel, block, channel // MIN_GROUP * MIN_GROUP]

        for block in range(tiling.blocks):
            row = block * BLOCK_KEYS + own_key
            words = converter.read(source, row, tiling.block_channels)
            converter.write(words, target, row, partial(scale_of, block) if scales else None)

    @cute.jit
    def _clear_absent(self, converted: Int32, own_key: Int32, exist: cutlass.Constexpr) -> None:
        """Zero V's rows that are not keys. They may be NaN, which a P of 0 would not stop.

        K needs none of this, since the mask replaces its scores.
        """
        row_bytes = self.tiling.row_bytes
        if const_expr(self.is_values):
            for block in cutlass.range_constexpr(self.tiling.blocks):
                if ~exist[block]:
                    SwizzledTile(converted, row_bytes).clear(
                        block * BLOCK_KEYS + own_key, row_bytes
                    )


def _own_key() -> Int32:
    """Return this thread's key in each block."""
    return thread_in_group() & (BLOCK_KEYS - 1)
