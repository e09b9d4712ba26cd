"""A few SMs that stand for the whole GPU. They take each launch's sampled clusters as room comes free."""

from collections import defaultdict, deque
from collections.abc import Sequence

from ptxcheck.cost.blocks import assemble
from ptxcheck.cost.events import START, Countdown, Loop, Moment, after, latest
from ptxcheck.cost.hardware import Hardware
from ptxcheck.cost.memory import Client, Memory
from ptxcheck.cost.sample import Sample, Stratum
from ptxcheck.cost.sm import Sm
from ptxcheck.cost.timeline import Timeline
from ptxcheck.cost.warp import TimedWarp
from ptxcheck.faults import Fault
from ptxcheck.machine.trace import CtaTrace, Signal


class TimedGpu:
    def __init__(self, samples: Sequence[Sample], sms: int, hardware: Hardware, timeline: Timeline) -> None:
        self.hardware, self.timeline = hardware, timeline
        self.loop, self.memory, self.sms = Loop(), Memory(hardware), [Sm(number) for number in range(sms)]
        self.full_rate_cycles = 0.0  # of every tensor core on the chip
        self.launches: list[TimedLaunch] = []
        for sample in samples:
            self.launches.append(TimedLaunch(self, sample, self.launches[-1] if self.launches else None))
        self._ready: deque[tuple[TimedLaunch, Stratum]] = deque()

    def run(self) -> Moment:
        self.loop.run()
        if stuck := [launch.sample.name for launch in self.launches if launch.finished.count]:
            raise Fault("deadlock", f"{' and '.join(stuck)} cannot finish when launches overlap")
        return self.launches[-1].finished.moment

    def submit(self, launch: "TimedLaunch", moment: Moment) -> None:
        self._ready += ((launch, stratum) for stratum in launch.sample.strata)
        self.dispatch(moment)

    def dispatch(self, moment: Moment) -> None:
        """Clusters start in order, each on the emptiest SMs that have room."""
        chip = self.hardware.chip
        while self._ready:
            launch, stratum = self._ready[0]
            residency, size = launch.sample.residency, len(stratum.trace)
            groups = (self.sms[i * size : (i + 1) * size] for i in range(chip.cluster_places(len(self.sms), size)))
            roomy = [group for group in groups if all(residency.fits_beside(*sm.residents) for sm in group)]
            if not roomy:
                return
            self._ready.popleft()
            TimedCluster(launch, stratum, min(roomy, key=lambda group: sum(len(sm.residents) for sm in group)), moment)


class TimedLaunch:
    def __init__(self, gpu: TimedGpu, sample: Sample, previous: "TimedLaunch | None") -> None:
        self.gpu = gpu
        self.sample = sample
        self.assembly = assemble(sample.program, gpu.hardware.pipes)
        self.stalls: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))  # by role, then reason
        self.last_store = START
        ctas = sum(len(stratum.trace) for stratum in sample.strata)
        self.triggered, self.exited, self.finished = Countdown(ctas), Countdown(ctas), Countdown(1 + bool(previous))
        self.exited.then(lambda moment: self.finished.reach(latest(moment, self.last_store)))
        self.inputs_ready = Countdown(bool(previous) and sample.geometry.pdl)

        hardware = gpu.hardware
        if previous is None:
            self._start(START, hardware.clocks(hardware.launch_us), "launch")
            return
        previous.finished.then(self.finished.reach)
        if sample.geometry.pdl:
            handoff = hardware.clocks(hardware.pdl_handoff_us)
            previous.triggered.then(lambda moment: self._start(moment, hardware.cta_start, "launch"))
            previous.finished.then(lambda moment: self.inputs_ready.reach(after(moment, handoff, "PDL hand-off")))
        else:
            previous.finished.then(
                lambda moment: self._start(moment, hardware.clocks(hardware.plain_handoff_us), "launch")
            )

    def _start(self, moment: Moment, delay: float, cause: str) -> None:
        self.gpu.loop.at(after(moment, delay, cause), lambda moment: self.gpu.submit(self, moment))


class TimedCluster:
    def __init__(self, launch: TimedLaunch, stratum: Stratum, sms: list[Sm], start: Moment) -> None:
        self.client = Client(stratum.weight, launch.sample.reads)
        self._countdowns: dict[Signal, Countdown] = {}
        self.ctas = [TimedCta(launch, self, rank, sms[rank], cta, start) for rank, cta in enumerate(stratum.trace)]

    def countdown(self, signal: Signal) -> Countdown:
        if (found := self._countdowns.get(signal)) is None:
            found = self._countdowns[signal] = Countdown(signal.senders)
        return found


class TimedCta:
    def __init__(
        self, launch: TimedLaunch, cluster: TimedCluster, rank: int, sm: Sm, trace: CtaTrace, start: Moment
    ) -> None:
        self.launch, self.cluster, self.rank, self.sm = launch, cluster, rank, sm
        self.l1: dict[object, Moment] = {}  # when each sector that its own loads asked for arrived
        self._start, self._has_triggered = start, False
        self.finished = Countdown(len(trace.warps))
        self.finished.then(self._exit)
        sm.residents.append(launch.sample.residency)
        self.warps = [TimedWarp(self, index, stretches, start) for index, stretches in enumerate(trace.warps)]

    def trigger(self, moment: Moment) -> None:
        if not self._has_triggered:
            self._has_triggered = True
            self.launch.triggered.reach(moment)

    def _exit(self, moment: Moment) -> None:
        gpu = self.launch.gpu
        gpu.timeline.cta(self, self._start[0])
        self.trigger(moment)
        self.launch.exited.reach(moment)
        gpu.loop.at(after(moment, gpu.hardware.cta_start, "launch"), self._leave)

    def _leave(self, moment: Moment) -> None:
        self.sm.residents.remove(self.launch.sample.residency)
        self.launch.gpu.dispatch(moment)
