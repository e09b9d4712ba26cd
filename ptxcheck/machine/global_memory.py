"""The tensors of one launch at made-up device addresses. Loads and stores go to the tensors' own memory."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch

from ptxcheck.faults import Fault
from ptxcheck.machine.trace import SECTOR
from ptxcheck.machine.warp import Warp
from ptxcheck.ordering.shadow import RETIRED, Access, Footprint, Shadow

if TYPE_CHECKING:
    from ptxcheck.machine.launch import RunningLaunch

REGION_SHIFT = 40


def byte_span(tensor: torch.Tensor) -> tuple[int, int]:
    """From the first byte of a tensor to past its last, within its storage."""
    start = int(tensor.storage_offset()) * tensor.element_size()
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.element_size() if tensor.numel() else start


class Region:
    """One storage. Only the stretches that the launch's tensors span may be touched."""

    def __init__(self, launch: "RunningLaunch", storage: torch.UntypedStorage, name: str) -> None:
        self.launch, self.storage, self.name = launch, storage, name
        self.bytes = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
        self.skew = storage.data_ptr() % 16  # device addresses are as aligned as the real ones
        self.spans: list[tuple[int, int]] = []
        self.constant = False  # the launch says that no earlier kernel writes it
        self.shadow: Shadow | None = None  # made at the first write, since most bytes are only ever read
        self._reads: list[tuple[Callable[[], Footprint], Access]] = []
        self._retired_reads = 0

    @property
    def sectors(self) -> int:
        return len(self.bytes) // SECTOR + 1

    @property
    def size(self) -> int:
        """The bytes from the first of the launch's tensors to the end of the last."""
        return max(end for _, end in self.spans) - min(start for start, _ in self.spans)

    def check_range(self, low: int, high: int) -> None:
        if not any(start <= low and high <= end for start, end in self.spans):
            spans = ", ".join(f"{start} to {end}" for start, end in sorted(set(self.spans)))
            raise Fault("out of bounds", f"bytes {low} to {high} are outside {self.name}, which spans {spans}")

    def touch(self, pieces: Callable[[], Footprint], access: Access, view: np.ndarray, warp: Warp) -> None:
        self.launch.pdl.check_access(self, access, warp)
        if self.shadow is None:
            if not access.writes:
                self._reads.append((pieces, access))
                return
            self.shadow = Shadow()
            for read_pieces, read in self._reads:
                self.shadow.touch(read_pieces(), read, None)
            self._reads.clear()
        if earlier := self.shadow.touch(pieces(), access, view):
            self.launch.report_race(f"global tensor {self.name}", access, earlier, warp)

    def retire(self) -> None:
        for _, access in self._reads[self._retired_reads :]:
            access.agent = RETIRED
        self._retired_reads = len(self._reads)
        if self.shadow:
            self.shadow.retire()


class GlobalMemory:
    def __init__(self, launch: "RunningLaunch") -> None:
        self._launch = launch
        self.regions: list[Region] = []

    def place(self, tensor: torch.Tensor, name: str, constant: bool = False) -> int:
        """Returns the tensor's device address."""
        storage = tensor.untyped_storage()
        known = [region.storage.data_ptr() for region in self.regions]
        if storage.data_ptr() not in known:
            self.regions.append(Region(self._launch, storage, name))
            self.regions[-1].constant = constant
            known.append(storage.data_ptr())
        number = known.index(storage.data_ptr())
        region = self.regions[number]
        region.spans.append(byte_span(tensor))
        region.constant &= constant
        return (number + 1 << REGION_SHIFT) + region.skew + region.spans[-1][0]

    def locate(self, address: int) -> tuple[Region, int]:
        """The region that holds `address`, and the address of that region's first byte."""
        number = (address + (1 << REGION_SHIFT - 1) >> REGION_SHIFT) - 1  # the nearest, to name it in an underrun
        if not 0 <= number < len(self.regions):
            raise Fault("out of bounds", f"global address {address:#x} is in none of the launch's tensors")
        return self.regions[number], (number + 1 << REGION_SHIFT) + self.regions[number].skew
