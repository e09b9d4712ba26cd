"""A tiled tensor map, built from its documented fields and held to the limits of `cuTensorMapEncodeTiled`."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from cute_kernels.runtime.launch import TensorMap
from ptxcheck.faults import Fault, unsupported
from ptxcheck.limits import require
from ptxcheck.machine.global_memory import GlobalMemory
from ptxcheck.ordering.shadow import Footprint, footprint

GRANULE = np.dtype("V16")  # what a swizzle moves as one


def swizzle(addresses: np.ndarray, width: int) -> np.ndarray:
    """ISA §5.5.7: address bits 7 and up flip bits 4 and up, as many of them as index a granule in `width` bytes."""
    return addresses ^ (addresses >> 3 & max(width - 16, 0))


@functools.lru_cache(maxsize=4096)
def tile_granules(start: int, size: int, width: int) -> tuple[np.ndarray, Footprint]:
    """Where the granules of a dense box go in shared memory, and the bytes that they cover."""
    addresses = swizzle(np.arange(start, start + size, 16), width)
    return addresses >> 4, footprint(addresses, 16)


class BoundMap:
    def __init__(self, fields: TensorMap, memory: GlobalMemory, name: str) -> None:
        tensor = fields.tensor.memory
        self.element, self.dims, self.box, self.swizzle = tensor.element_size(), fields.dims, fields.box, fields.swizzle
        address = memory.place(tensor, name, fields.constant)
        _check_fields(fields, address, self.element, name)
        self.region, base = memory.locate(address)
        self.start, self.strides = address - base, (self.element, *fields.strides)
        extent = sum((dim - 1) * stride for dim, stride in zip(self.dims, self.strides, strict=True))
        self.region.check_range(self.start, self.start + extent + self.element)
        dtype = np.dtype(f"u{self.element}")
        self._elements = np.ndarray(self.dims[::-1], dtype, self.region.bytes, self.start, self.strides[::-1])
        self.box_bytes = math.prod(self.box) * self.element

    def check_corner(self, corner: Sequence[int]) -> None:
        if len(corner) != len(self.dims):
            raise Fault("tma", f"{len(corner)} coordinates address a map of rank {len(self.dims)}")
        if corner[0] * self.element % 16:
            raise Fault("misaligned", f"a box starts {corner[0] * self.element} bytes into a row, off 16")

    def _clip(self, corner: Sequence[int]) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
        """The part of the box that is inside the tensor, as slices of the tensor and of the box."""
        inside, of_box = [], []
        for first, size, dim in zip(corner[::-1], self.box[::-1], self.dims[::-1], strict=True):
            low, high = first, first + size
            if low < 0 or high > dim:
                low = max(low, 0)
                high = max(min(high, dim), low)
            inside.append(slice(low, high))
            of_box.append(slice(low - first, high - first))
        return tuple(inside), tuple(of_box)

    def read_rows(self, corners: Sequence[Sequence[int]]) -> np.ndarray:
        """The one-row boxes of a matrix, which share their columns."""
        (_, inside), (_, of_box) = self._clip(corners[0])
        boxes = np.zeros((len(corners), self.box[0]), self._elements.dtype)
        for box, (_, row) in zip(boxes, corners, strict=True):
            if 0 <= row < self.dims[1]:
                box[of_box] = self._elements[row, inside]
        return boxes.reshape(-1).view(GRANULE)

    def starts_of_rows(self, corners: Sequence[Sequence[int]]) -> tuple[np.ndarray, int]:
        """As `rows`, for those boxes."""
        columns = self._clip(corners[0])[0][1]
        first, rows = self.start + columns.start * self.element, (row for _, row in corners if 0 <= row < self.dims[1])
        starts = np.array([first + row * self.strides[1] for row in rows], np.int64)
        return starts, (columns.stop - columns.start) * self.element

    def read(self, corner: Sequence[int]) -> np.ndarray:
        inside, of_box = self._clip(corner)
        box = np.zeros(self.box[::-1], self._elements.dtype)
        box[of_box] = self._elements[inside]
        return box.reshape(-1).view(GRANULE)

    def write(self, corner: Sequence[int], granules: np.ndarray) -> None:
        inside, of_box = self._clip(corner)
        self._elements[inside] = granules.view(self._elements.dtype).reshape(self.box[::-1])[of_box]

    def rows(self, corner: Sequence[int]) -> tuple[np.ndarray, int]:
        """Where each row of the box starts in the region, and its bytes, as far as they are inside the tensor."""
        *outer, row = self._clip(corner)[0]
        starts = np.array(self.start + row.start * self.element)
        for part, stride in zip(outer, self.strides[:0:-1], strict=True):
            starts = np.add.outer(starts, np.arange(part.start, part.stop) * stride)
        return starts.ravel(), (row.stop - row.start) * self.element


def _check_fields(fields: TensorMap, address: int, element: int, name: str) -> None:
    dims, strides, box, row = fields.dims, fields.strides, fields.box, fields.box[0] * element
    for condition, problem in (
        (1 <= len(dims) == len(box) == len(strides) + 1 <= 5, f"dims {dims} and box {box} need one rank, 1 to 5"),
        (address % 16 == 0, "its address must be aligned to 16 bytes"),
        (all(1 <= dim <= 2**32 for dim in dims), f"dims {dims} must be 1 to 2^32"),
        # The launcher passes strides in whole 16-byte units, which loses nothing in a dimension of size 1.
        (
            all(
                0 <= step < 2**40 and (step % 16 == 0 or dim == 1) for step, dim in zip(strides, dims[1:], strict=False)
            ),
            f"strides {strides} must be multiples of 16 below 2^40",
        ),
        (all(1 <= size <= 256 for size in box), f"box {box} must be 1 to 256 in each dimension"),
        (row % 16 == 0, f"the box's rows of {row} bytes must be a multiple of 16"),
        (fields.swizzle in (0, 32, 64, 128), f"a swizzle of {fields.swizzle} bytes does not exist"),
        (row <= (fields.swizzle or row), f"the box's rows of {row} bytes exceed its {fields.swizzle}-byte swizzle"),
    ):
        require(condition, f"tensor map {name}: {problem}")
    if row < fields.swizzle:
        raise unsupported(f"tensor map {name}: a box narrower than its swizzle")
