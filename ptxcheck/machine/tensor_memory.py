"""A CTA's tensor memory (ISA §9.7.16.1): 128 lanes × 512 columns of 32 bits."""

import functools
from typing import TYPE_CHECKING

import numpy as np

from ptxcheck.faults import Fault, Site
from ptxcheck.machine.warp import Warp
from ptxcheck.ordering.shadow import Access, Footprint, Piece, Shadow

if TYPE_CHECKING:
    from ptxcheck.machine.cta import Cta

LANES, COLUMNS = 128, 512
ALL_BANDS = tuple(range(LANES // 16))  # no instruction takes fewer than 16 lanes


@functools.cache
def _footprint(bands: tuple[int, ...], column: int, count: int) -> Footprint:
    quarters: dict[int, int] = {}
    for band in bands:
        quarters[band // 2] = quarters.get(band // 2, 0) | (1 << count) - 1 << column + band % 2 * COLUMNS
    return tuple(Piece(quarter, bits) for quarter, bits in quarters.items())


class TensorMemory:
    def __init__(self, cta: "Cta") -> None:
        self._cta, self._shadow = cta, Shadow()
        self.allocations: dict[int, tuple[int, Site]] = {}  # first column → (columns, where)
        self.held = 0  # a bit a column
        self.last_size, self.relinquished = COLUMNS, False

    @functools.cached_property
    def cells(self) -> np.ndarray:
        return np.full((LANES, COLUMNS), 0xFFFFFFFF, np.uint32)

    def free_places(self, count: int) -> list[int]:
        return [first for first in range(0, COLUMNS, count) if not self.held >> first & (1 << count) - 1]

    def allocate(self, first: int, count: int, site: Site) -> None:
        self.allocations[first], self.last_size = (count, site), count
        self.held |= (1 << count) - 1 << first
        self.cells[:, first : first + count] = 0xFFFFFFFF

    def free(self, first: int, count: int, warp: Warp) -> None:
        if self.allocations.get(first, (0,))[0] != count:
            raise Fault("tmem", f"{count} columns at {first:#x} are not an allocation")
        access = Access(*warp.clock.step(), True, warp.site())
        self.touch(ALL_BANDS, first, count, access, warp.clock.tensor_view(warp.mask), warp)
        del self.allocations[first]
        self.held &= ~((1 << count) - 1 << first)

    def touch(
        self, bands: tuple[int, ...], column: int, count: int, access: Access, view: np.ndarray, warp: Warp
    ) -> None:
        if ~self.held >> column & (1 << count) - 1:
            raise Fault("out of bounds", f"TMEM columns {column} to {column + count - 1} are not all allocated")
        if earlier := self._shadow.touch(_footprint(bands, column, count), access, view):
            self._cta.launch.report_race(f"TMEM of CTA {self._cta.block}", access, earlier, warp)

    def check_freed(self) -> None:
        for count, site in self.allocations.values():
            raise Fault("tmem", f"the CTA exits without freeing the {count} columns from {site}")
