"""Programmatic dependent launch (ISA §9.7.13.13): a kernel may run beside earlier ones until `griddepcontrol.wait`.

Launches are run one after the other, so what overlap could do is found by rule. The earlier kernel may be anyone's, so
before the wait a kernel may write nothing, and read only the tensors that its launch declares constant.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from torch.multiprocessing.reductions import StorageWeakRef

from ptxcheck import limits
from ptxcheck.faults import Site
from ptxcheck.machine.tensor_memory import COLUMNS
from ptxcheck.machine.warp import Warp
from ptxcheck.ordering.shadow import Access

if TYPE_CHECKING:
    from ptxcheck.machine.global_memory import Region
    from ptxcheck.machine.launch import RunningLaunch


@dataclass
class Predecessors:
    """What the kernels that may still be running have done."""

    writes: dict[StorageWeakRef, Site] = field(default_factory=dict)
    late_allocations: list[tuple[int, limits.Residency, Site]] = field(default_factory=list)


class DependentLaunch:
    def __init__(self, launch: "RunningLaunch", earlier: Predecessors) -> None:
        self._launch = launch
        self._earlier = earlier if launch.geometry.pdl else Predecessors()
        self.outcome = Predecessors(dict(self._earlier.writes))
        self._written: set[Region] = set()
        self._allocations: dict[object, list[tuple[tuple[int, int], int, Site]]] = {}  # by CTA
        self._triggered: set[object] = set()
        self.triggers_before_its_wait = False  # so that the next kernel may run beside still earlier ones

    def _may_overlap(self, warp: Warp) -> bool:
        return self._launch.geometry.pdl and not warp.clock.knows(warp.cta.cluster.agents.earlier_kernels, 1)

    def check_access(self, region: "Region", access: Access, warp: Warp) -> None:
        if access.writes and region not in self._written:
            self._written.add(region)
            self.outcome.writes[StorageWeakRef(region.storage)] = access.site
        if self._may_overlap(warp):
            writer = self._earlier.writes.get(StorageWeakRef(region.storage))
            if writer or access.writes or not region.constant:
                verb = "written" if access.writes else "read"
                message = f"{region.name} is {verb} before griddepcontrol.wait, while an earlier kernel may use it"
                self._launch.report("pdl", message, access.site, writer)

    def allocates(self, warp: Warp, columns: int) -> None:
        """Columns taken before the wait can be the ones that an earlier kernel has yet to ask for."""
        site, residency = warp.site(), self._launch.residency
        self._allocations.setdefault(warp.cta.block, []).append((warp.clock.step(), columns, site))
        if warp.cta.block in self._triggered:
            self._note_late(columns, site)
        if self._may_overlap(warp):
            for wanted, other, other_site in self._earlier.late_allocations:
                if wanted + columns > COLUMNS and residency.fits_beside(other):
                    message = (
                        f"this kernel can take {columns} TMEM columns and then wait for the previous one, "
                        f"which lets it start before holding its own {wanted}"
                    )
                    self._launch.report("deadlock", message, site, other_site)

    def triggers(self, warp: Warp) -> None:
        self._triggered.add(warp.cta.block)
        self.triggers_before_its_wait |= self._may_overlap(warp)
        for stamp, columns, site in self._allocations.get(warp.cta.block, ()):
            if not warp.clock.knows(*stamp):
                self._note_late(columns, site)

    def _note_late(self, columns: int, site: Site) -> None:
        if all(columns > known for known, _, _ in self.outcome.late_allocations):
            self.outcome.late_allocations.append((columns, self._launch.residency, site))
