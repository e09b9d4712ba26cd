"""A cache's tensors as a kernel parameter, and one request's keys in two pools.

Those are laid end to end, so the schedule and the softmax see one range of positions. The second
pool's begin on a whole tile, so that each tile has one format:

    position  0 1 2 3 | 4 5 6 7 | 8 9 ...    with tiles of four keys, and counts of 6 and 3
    pool      0 0 0 0 | 0 0 . . | 1 1 1
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32

from cute_kernels.kernels.common.loader import CacheSource, LoadMethod
from cute_kernels.kernels.common.optional import OptionalTensor
from cute_kernels.kernels.common.paging import KeyRange, Keys
from cute_kernels.kernels.common.split_kv import Item
from cute_kernels.pipelines.memory import TensorArgument


@dataclass(frozen=True)
class PoolTensors:
    """The mappings are by the name of a part."""

    cache: Mapping[str, CacheSource]
    scales: Mapping[str, OptionalTensor]  # fp32 [page, row, head, group]
    block_scales: Mapping[str, TensorArgument]  # int32 [page, row, head, word]

    def mapped(self, load_method: LoadMethod, box_rows: Int32, width: int) -> Self:
        """Turn the cache into tensor maps. A kernel's `describe` calls this."""
        cache = {
            name: source.mapped(load_method, box_rows, width) for name, source in self.cache.items()
        }
        return replace(self, cache=cache)


@dataclass(frozen=True)
class TwoPools:
    """It stands in a schedule for its `Keys`. A range's `base` is the first pool's count."""

    first: Keys
    second: Keys
    tile_keys: Int32
    max_length: Int32

    @classmethod
    def of(cls, keys: Sequence[Keys], tile_keys: int) -> "TwoPools":
        first, second = keys
        max_length = cute.round_up(first.max_length, tile_keys) + second.max_length
        return cls(first, second, tile_keys, max_length)

    @property
    def box_rows(self) -> Int32:
        return self.first.box_rows

    def prefetch(self, request: Int32) -> None:
        self.first.prefetch(request)
        self.second.prefetch(request)

    def prefetch_slots(self, request: Int32) -> None:
        self.first.prefetch_slots(request)
        self.second.prefetch_slots(request)

    def prefetch_length(self, request: Int32) -> None:
        self.first.prefetch_length(request)
        self.second.prefetch_length(request)

    def sequence(self, request: Int32, exists: bool | Boolean = True) -> KeyRange:
        count = self.first.sequence(request, exists).end
        end = self._whole_tiles(count) + self.second.sequence(request, exists).end
        return KeyRange(request=request, base=count, begin=Int32(0), end=end)

    def pieces(self, item: Item) -> list[tuple[Keys, Item]]:
        """Return what an item has of each pool, in that pool's own positions. It may be nothing."""
        boundary = self._whole_tiles(item.base)
        first = replace(item, base=Int32(0), end=cutlass.min(item.end, item.base))
        start = cutlass.max(item.start - boundary, 0)
        second = replace(item, base=Int32(0), start=start, end=item.end - boundary)
        return [(self.first, first), (self.second, second)]

    def _whole_tiles(self, count: Int32) -> Int32:
        return (count + self.tile_keys - 1) & -self.tile_keys
