"""Runs a sample of each launch, and replays the samples as one stream of kernels."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from random import Random

import torch

from cute_kernels.runtime.executor import intercepting
from cute_kernels.runtime.target import Target
from ptxcheck.cost.counts import Tally
from ptxcheck.cost.events import critical_path
from ptxcheck.cost.gpu import TimedGpu
from ptxcheck.cost.gpus import B200
from ptxcheck.cost.hardware import Gpu, Hardware
from ptxcheck.cost.sample import Reads, Sample, first_touches, loaded_regions, run_strata
from ptxcheck.cost.timeline import RecordedTimeline, Timeline
from ptxcheck.machine.launch import RunningLaunch
from ptxcheck.session import Progress, Session

POWER = "tensor cores, at the power limit"
_SATURATED = 0.8
_HELD_BACK = 1.25  # power is what binds once it makes a run this much longer
_CLOCK_TRIES = 4


@dataclass(frozen=True)
class Estimate:
    """Every figure here is modelled. Those in the tables are shares of the whole time."""

    gpu: str
    calibrated: bool  # or else the GPU's table has never been held against a measured time
    microseconds: float
    unthrottled_microseconds: float  # at the nominal clock
    ghz: float  # below the nominal clock if power has lowered it
    binds: str
    hbm_bytes: float  # read and written. Data that L2 drops before it is used counts twice
    critical_path: dict[str, float]  # by cause, largest first
    utilisation: dict[str, float]  # by unit, on the busiest SM
    stalls: list[dict[str, dict[str, float]]]  # by launch, role and reason: an average warp's share of its own time
    ends_us: list[float]  # of each launch


@dataclass
class Model(Session):
    gpu: Gpu = B200
    sample_sms: int = 4
    samples: list[Sample] = field(default_factory=list)
    _in_l2: dict[int, int] = field(default_factory=dict)  # by storage: the bytes that a launch left there

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Most clusters do not run, so the next launch reads much that nothing wrote."""
        return torch.zeros(shape, dtype=dtype)

    def _execute(self, name: str, launch: RunningLaunch, tally: Tally) -> None:
        launch.impatience = 0
        progress = functools.partial(self.progress or (lambda *_: None), name)
        strata = run_strata(launch, self.gpu.chip, self.sample_sms, progress)
        for stratum in strata:
            tally.add(stratum.trace, stratum.weight)

        # Clusters that between them read more than a tensor holds must share it, and all but one find it in L2.
        reads, writes, touches = first_touches(strata)
        loaded = loaded_regions(strata)
        first_reads = {
            region: Reads(
                size=size,
                from_hbm=max(0, min(size, region.size) - self._in_l2.get(region.storage.data_ptr(), 0)) / size,
                only_prefetches=region not in loaded,
            )
            for region, size in (+reads).items()
        }
        self._in_l2 = {region.storage.data_ptr(): min(size, region.size) for region, size in writes.items()}
        if sum(self._in_l2.values()) > self.gpu.expected.l2_bytes:
            self._in_l2.clear()
        if any(stratum.weight > 1 for stratum in strata):
            tally.scaled_distinct_bytes = sum(min(size, region.size) for region, size in touches.items())
        self.samples.append(
            Sample(name, launch.program, launch.geometry, launch.residency, strata, tally.roles(), first_reads)
        )

    def estimate(self, hardware: Hardware | None = None, timeline: Path | None = None) -> Estimate:
        """The time from the first launch to the end of the last, with a cold L2. By default, as expected."""
        if not self.samples:
            raise ValueError("nothing has been launched, so there is nothing to model")
        hardware = hardware or self.gpu.expected
        if hardware.chip != self.gpu.chip:
            raise ValueError(f"the launches were sampled for the {self.gpu.name}, and this table is another chip's")
        ghz, times = hardware.ghz, []
        for _ in range(_CLOCK_TRIES):  # a lower clock does not slow HBM, so it changes the tensor cores' use
            recorder = RecordedTimeline() if timeline else Timeline()
            gpu = TimedGpu(self.samples, self.sample_sms, replace(hardware, ghz=ghz), recorder)
            end = gpu.run()
            times.append(end[0] / gpu.hardware.clocks(1))
            ghz = hardware.ghz_at(gpu.full_rate_cycles / hardware.chip.sms / end[0])
            if times[0] < hardware.burst_us or ghz > 0.985 * gpu.hardware.ghz:
                break
        throttled, hardware = times[-1] > _HELD_BACK * times[0], gpu.hardware
        if timeline and isinstance(recorder, RecordedTimeline):
            recorder.write(timeline, hardware.ghz, self.gpu.label)

        busy = Counter({unit.name: unit.busy for unit in (gpu.memory.hbm, gpu.memory.l2)})
        for sm in gpu.sms:
            busy |= Counter(sm.busy())
        path, utilisation = _shares(critical_path(end), end[0]), _shares(busy, end[0])
        busiest = next(iter(utilisation))
        return Estimate(
            gpu=self.gpu.name,
            calibrated=self.gpu.calibrated,
            microseconds=times[-1],
            unthrottled_microseconds=times[0],
            ghz=hardware.ghz,
            binds=POWER if throttled else busiest if utilisation[busiest] >= _SATURATED else next(iter(path)),
            hbm_bytes=gpu.memory.hbm_bytes,
            critical_path=path,
            utilisation=utilisation,
            stalls=[{role: _shares(c, sum(c.values())) for role, c in each.stalls.items()} for each in gpu.launches],
            ends_us=[launch.finished.moment[0] / hardware.clocks(1) for launch in gpu.launches],
        )


def _shares(clocks: Mapping[str, float], whole: float) -> dict[str, float]:
    return {name: part / whole for name, part in sorted(clocks.items(), key=lambda item: -item[1]) if part}


@contextlib.contextmanager
def modelling(*, gpu: Gpu = B200, sample_sms: int = 4, progress: Progress | None = None) -> Iterator[Model]:
    """Inside the block, operators on CPU tensors are planned for `gpu`, and only a sample of each launch runs.

    Their results are therefore incomplete. If `sample_sms` is all the GPU's SMs, every cluster runs.
    """
    model = Model(Target(gpu.chip.arch, gpu.chip.sms), Random(0), progress, gpu=gpu, sample_sms=sample_sms)
    with intercepting(model):
        yield model
