"""Loads cache rows into swizzled shared memory, by TMA boxes, TMA gathers or cp.async.

One warp loads a tile a *slab* at a time: 32, 64 or 128 bytes of each of the tile's keys.

    for tile in loader.tiles(sequence, start, end):
        with ring.acquire(size) as stage:
            tile.load(source, head, byte, width, stage.address, stage.barrier)

Each lane has its own keys. Together the lanes look up a *batch* of keys, which for TMA may be
several tiles. They do so a batch ahead, so that the warp seldom waits for the block table.
"""

import enum
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import cutlass
import torch
from cutlass import Boolean, Int32
from cutlass.cute.arch import WARP_SIZE, lane_idx

from cute_kernels.formats import NZ_BYTES
from cute_kernels.kernels.common.paging import MIN_PAGE_SIZE, KeyRange, Keys, Place
from cute_kernels.pipelines.loops import nonempty_range, plain_range
from cute_kernels.pipelines.memory import COPY_BYTES, Registers, TensorArgument, swizzled
from cute_kernels.pipelines.parties import Copies, Party, Tma
from cute_kernels.pipelines.tma import GATHERED_ROWS
from cute_kernels.runtime.launch import TensorMap
from cute_kernels.runtime.signature import INT32_MAX

# The fewest lanes that may copy one key, so that each instruction reads whole sectors.
SECTOR_LANES = NZ_BYTES // COPY_BYTES
_LOG2_NZ_BYTES = NZ_BYTES.bit_length() - 1
_HALF_TILE = 64


def byte_view(part: torch.Tensor, is_nz: bool) -> torch.Tensor:
    """View a cache tensor [page, row, head, channel] as [page, row, head, sector, byte].

    `PA_NZ` keeps the same 32-byte sector of all a page's rows together, so in this view it differs
    from other layouts only in its strides. A row that is no multiple of 32 bytes counts as one
    long sector, and can be loaded only in boxes.
    """
    part = part.view(torch.uint8)
    pages, page_size, heads, row_bytes = part.shape
    if row_bytes % NZ_BYTES:
        return part.unsqueeze(3)
    row_stride = NZ_BYTES if is_nz else part.stride(1)
    sector_stride = page_size * NZ_BYTES if is_nz else NZ_BYTES
    return part.as_strided(
        (pages, page_size, heads, row_bytes // NZ_BYTES, NZ_BYTES),
        (part.stride(0), row_stride, part.stride(2), sector_stride, 1),
    )


def _rows_between_pages(rows: torch.Tensor) -> int | None:
    """The stride of a page in rows, if the pool can be seen as the 2-D tensor that a gather needs.

    For that it has one head, its pages are a whole number of rows apart, and 32 bits number them.
    """
    pages, page_size, heads = rows.shape[:3]
    if heads != 1:
        return None
    if pages == 1 or page_size == 1:
        return page_size
    page_rows, remainder = divmod(rows.stride(0), max(rows.stride(1), 1))
    if remainder == 0 and page_size <= page_rows <= INT32_MAX // pages:
        return page_rows
    return None


class LoadMethod(enum.Enum):
    """From the fastest to the most general. Each is a compilation of its own."""

    BOXES = enum.auto()  # TMA boxes of neighbouring rows: one page, or pages of a multiple of 16
    GATHER = enum.auto()  # TMA gathers of any four rows: sparse keys, and other page sizes
    COPY = enum.auto()  # cp.async, for what TMA cannot describe: `PA_NZ`, and unevenly padded pools

    @classmethod
    def choose(cls, keys: Keys, *parts: torch.Tensor) -> "LoadMethod":
        """The fastest method that can load all the parts, which are from `byte_view`."""
        has_contiguous_rows = all(rows.stride(3) == rows.shape[4] for rows in parts)
        if not has_contiguous_rows:
            return cls.COPY
        if keys.box_rows >= MIN_PAGE_SIZE:
            return cls.BOXES
        can_gather = all(_rows_between_pages(rows) is not None for rows in parts)
        return cls.GATHER if can_gather else cls.COPY

    @property
    def party(self) -> Party:
        """The producer of a ring that tcgen05 may read. Copies have one stage in flight at most."""
        return Copies() if self is LoadMethod.COPY else Tma()

    @property
    def zeroes_non_keys(self) -> bool:
        """Whether every row that is no key arrives as zeros. A box may bring other rows along."""
        return self is not LoadMethod.BOXES


@dataclass(frozen=True)
class CacheSource:
    """One tensor of the cache, in the form that its load method needs."""

    rows: TensorArgument  # a TmaMap on the device, unless it is copied
    page_rows: Int32 = None  # for gathers: the stride of a page, in rows
    row_bytes: Int32 = None  # for copies, which have no tensor map to bound a row

    @classmethod
    def of(cls, load_method: LoadMethod, rows: torch.Tensor) -> "CacheSource":
        """`rows` is from `byte_view`."""
        pages, page_size, _, sectors, _ = rows.shape
        row_bytes = sectors * NZ_BYTES
        if load_method is LoadMethod.COPY:
            return cls(rows, row_bytes=row_bytes)
        if load_method is LoadMethod.BOXES:
            return cls(rows.flatten(3))
        page_rows = _rows_between_pages(rows)
        assert page_rows is not None
        pool_rows = (pages - 1) * page_rows + page_size
        row_stride = rows.stride(0) if page_size == 1 else rows.stride(1)
        return cls(rows.as_strided((pool_rows, row_bytes), (row_stride, 1)), page_rows=page_rows)

    def mapped(self, load_method: LoadMethod, box_rows: Int32, width: int) -> "CacheSource":
        """Give it a tensor map for slabs of `width` bytes. A kernel's `describe` calls this."""
        if load_method is LoadMethod.COPY:
            return self
        box = (1, box_rows, 1, width) if load_method is LoadMethod.BOXES else (1, width)
        swizzle = width if width > COPY_BYTES else 0  # one unit has nothing to swap with
        return CacheSource(TensorMap.of(self.rows, box, swizzle), self.page_rows)

    def prefetch_map(self) -> None:
        has_map = self.row_bytes is None
        if has_map:
            self.rows.prefetch()


@dataclass(frozen=True)
class KeyTile:
    """One lane's view of a tile of keys: one box, the four rows of a gather, or its copies."""

    load_method: LoadMethod
    first: Int32  # the tile's position in the sequence
    rows: list[Int32]  # where the lane's keys go in a slab
    places: list[Place]  # where they are in the cache
    is_active: Boolean  # whether they are in this tile, and not in another of the batch
    copy_lanes: int
    is_ahead: bool | Boolean = False

    def ahead(self) -> "KeyTile":
        """The next tile, to prefetch. A batch's first tile gives itself too, and its last none."""
        return replace(self, is_active=self.is_ahead)

    def half(self, which: int) -> "KeyTile":
        """64 keys of 128, as a tile of their own."""
        rows = [row & (_HALF_TILE - 1) for row in self.rows]
        if self.load_method is LoadMethod.COPY:
            # A copying lane has keys in both halves, where a box or a gather lies in one.
            count = len(rows) // 2
            own = slice(which * count, (which + 1) * count)
            return replace(self, rows=rows[own], places=self.places[own])
        is_in_half = (self.rows[0] & _HALF_TILE) == which * _HALF_TILE
        return replace(self, rows=rows, is_active=self.is_active & is_in_half)

    def load(
        self,
        source: CacheSource,
        head: Int32,
        byte: int | Int32,
        width: int,
        slab: Int32,
        barrier: Int32,
        multicast: bool = False,
    ) -> None:
        """Start loading `width` bytes of each key, from `byte` on, to the shared address `slab`.

        What lies past a row's end arrives as zeros. A `multicast` lands in both CTAs of a cluster,
        except with `LoadMethod.COPY`, which ignores it.
        """
        address = slab + self.rows[0] * width
        if self.load_method is LoadMethod.BOXES:
            corner = (self.places[0].page, self.places[0].row, head, byte)
            cutlass.if_generate(
                self.is_active,
                lambda: source.rows.load(corner, address, barrier, multicast=multicast),
            )
        elif self.load_method is LoadMethod.GATHER:
            # Page -1 gives a negative row, which TMA fills with zeros.
            rows = [place.page * source.page_rows + place.row for place in self.places]
            cutlass.if_generate(
                self.is_active, lambda: source.rows.gather(rows, byte, address, barrier, multicast)
            )
        else:
            self._copy(source, head, byte, width, slab)

    def prefetch(self, source: CacheSource, head: Int32, byte: int | Int32) -> None:
        """Ask for a slab's boxes in L2. This is only for `LoadMethod.BOXES`."""
        place = self.places[0]
        corner = (place.page, place.row, head, byte)
        cutlass.if_generate(self.is_active & place.exists, lambda: source.rows.prefetch_box(corner))

    def _copy(
        self, source: CacheSource, head: Int32, byte: int | Int32, width: int, slab: Int32
    ) -> None:
        lane_byte = (lane_idx() & (self.copy_lanes - 1)) * COPY_BYTES
        for row, place in zip(self.rows, self.places, strict=True):
            key = source.rows.part((place.page, place.row, head))  # [sector, byte]
            # The lane's offset goes into the address once, so that each copy only names a sector.
            lane_sector = key.part((lane_byte >> _LOG2_NZ_BYTES,))
            key = replace(key, address=lane_sector.address).moved(lane_byte & (NZ_BYTES - 1))
            for offset in range(0, width, self.copy_lanes * COPY_BYTES):
                exists = place.exists & (byte + offset < source.row_bytes)
                sector = (byte + offset) // NZ_BYTES
                key.copy_if(exists, (sector,), swizzled(slab, row, offset + lane_byte, width))


class _Batch(NamedTuple):
    """The keys that a warp looks up at once. A run is the neighbouring keys that share a lookup."""

    lane_runs: list[Int32]  # where this lane's runs start
    run_keys: int | Int32
    keys: int | Int32


@dataclass(frozen=True)
class Loader:
    load_method: LoadMethod
    keys: Keys
    tile_keys: int  # 64 or 128
    # With 2, it loads every other tile, and leaves the rest to the pair's other CTA.
    stride: int = 1
    # Zero, or half a tile's keys to put each tile's second half first.
    swap: int | Int32 = 0
    # The lanes that copy one key. With 4, a copy touches half as many lines as with 2, but each
    # lane has twice the keys to look up.
    copy_lanes: int = SECTOR_LANES

    def tiles(self, sequence: KeyRange, start: Int32, end: Int32) -> Iterator[KeyTile]:
        """A run-time loop over the tiles from position `start` on that begin before `end`.

        The first lookup starts with this call, so the caller may do other work before it loops.
        """
        batch = self._batch()
        tile_step = self.tile_keys * self.stride
        batch_step = batch.keys * self.stride
        offsets = [self._offset(key) for key in batch.lane_runs]
        rows = [key & (self.tile_keys - 1) for key in batch.lane_runs]

        def look_up(first: Int32) -> list[Int32]:
            return [self.keys.entry(sequence, first + offset, batch.run_keys) for offset in offsets]

        def loop() -> Iterator[KeyTile]:
            for first in plain_range(start, end, batch_step):
                places = [
                    self.keys.place(sequence, first + offset, batch.run_keys, entry)
                    for offset, entry in zip(offsets, entries.get(), strict=True)
                ]
                entries.set(*look_up(first + batch_step))
                first_tile = KeyTile(
                    load_method=self.load_method,
                    first=first,
                    rows=rows,
                    places=places,
                    is_active=True,
                    copy_lanes=self.copy_lanes,
                )
                if self.load_method is LoadMethod.COPY:  # its batch is one tile
                    yield first_tile
                    continue
                for offset in nonempty_range(0, cutlass.min(end - first, batch_step), tile_step):
                    position = first + offset
                    own = offsets[0] & -tile_step
                    is_ahead = (own == offset + tile_step) | ((own | offset) == 0)
                    yield replace(
                        first_tile, first=position, is_active=own == offset, is_ahead=is_ahead
                    )

        entries = Registers.holding(*look_up(start))
        return loop()

    def _offset(self, key: Int32) -> Int32:
        """How far a batch's nth key lies from the batch's first position."""
        swapped = key ^ self.swap
        skipped = (key & -self.tile_keys) * (self.stride - 1)
        return swapped + skipped

    def _batch(self) -> _Batch:
        lane = lane_idx()
        if self.load_method is LoadMethod.BOXES:
            box_rows = self.keys.box_rows
            return _Batch([lane * box_rows], run_keys=box_rows, keys=WARP_SIZE * box_rows)
        if self.load_method is LoadMethod.GATHER:
            runs = [lane * GATHERED_ROWS + i for i in range(GATHERED_ROWS)]
            return _Batch(runs, run_keys=1, keys=WARP_SIZE * GATHERED_ROWS)
        # Eight lanes store together. With four lanes to a key, their two keys must lie four apart
        # to miss each other's banks.
        first = lane >> 1 if self.copy_lanes == SECTOR_LANES else (lane >> 3) + (lane & 4)
        keys_per_copy = WARP_SIZE // self.copy_lanes
        runs = [first + i for i in range(0, self.tile_keys, keys_per_copy)]
        return _Batch(runs, run_keys=1, keys=self.tile_keys)
