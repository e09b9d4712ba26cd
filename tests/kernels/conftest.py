"""Kernel tests are written once: `with kernels():` uses a Blackwell GPU if there is one, and ptxcheck otherwise."""

import contextlib
import math

import pytest

import ptxcheck
from cute_kernels.runtime.executor import executor_for
from cute_kernels.runtime.target import Target, target_of
from tests.kernels.audit import NoHostReads, audit
from tests.kernels.cases import GPU, poisoned


@pytest.fixture
def arch(request):
    return request.config.getoption("--arch")


@pytest.fixture
def kernels(arch, monkeypatch):
    """`seed` picks ptxcheck's schedule, and `sms` how many SMs the launchers plan for."""

    @contextlib.contextmanager
    def run(seed=0, sms=148):
        if GPU:
            gpu, real = executor_for(GPU), target_of(GPU)
            monkeypatch.setattr(gpu, "target", Target(real.arch, min(sms, real.sms)))
            monkeypatch.setattr(gpu, "plans", {}, raising=False)
            monkeypatch.setattr(gpu, "empty", lambda shape, dtype: poisoned(math.prod(shape), dtype=dtype).view(shape))
            yield
            return
        with ptxcheck.checking(seed, sms=sms, arch=arch) as report:
            yield report
        for launch in report.launches:
            audit(launch)

    return run


@pytest.fixture
def launching(kernels):
    """`kernels`, for code that would pass on the reference too: it must launch just these, merges aside."""

    @contextlib.contextmanager
    def run(*names, sms=1, reads_on_host=False):
        with kernels(sms=sms) as report, contextlib.nullcontext() if reads_on_host else NoHostReads():
            yield
        if report:  # CUDA tensors have no reference to fall back on
            assert [launch.kernel for launch in report.launches if launch.kernel != "merge_splits"] == list(names)

    return run
