import pytest

import ptxcheck
from cute_kernels.runtime.target import ARCHITECTURES


def pytest_addoption(parser):
    parser.addoption("--arch", default="sm_100a", choices=ARCHITECTURES.values(), help="the target that ptxcheck runs")


@pytest.fixture
def launches(monkeypatch):
    """Each kernel that is started in ptxcheck, with its arguments. Nothing is compiled or run."""
    seen = []
    monkeypatch.setattr(ptxcheck.Session, "prepare", lambda _, kernel, **given: lambda: seen.append((kernel, given)))
    return seen
