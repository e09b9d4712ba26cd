"""Kernel tests are written once: `with kernels():` uses a Blackwell GPU if there is one, and ptxcheck otherwise."""

import contextlib

import pytest

import ptxcheck
from tests.kernels.audit import audit
from tests.kernels.cases import GPU


@pytest.fixture
def arch(request):
    return request.config.getoption("--arch")


@pytest.fixture
def kernels(arch):
    """`seed` and `sms` shape the run in ptxcheck, and mean nothing to a GPU."""

    @contextlib.contextmanager
    def run(seed=0, sms=148):
        if GPU:
            yield
            return
        with ptxcheck.checking(seed, sms=sms, arch=arch) as report:
            yield
        for launch in report.launches:
            audit(launch)

    return run


@pytest.fixture(params=[0, 1, 2], ids=lambda seed: f"schedule{seed}")
def seed(request):
    return request.param
