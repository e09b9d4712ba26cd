"""Tests that start vLLM and SGLang. `make test-engines` runs them, in an environment that has both."""

import os

import pytest

from tests.engines import checkpoints
from tests.engines.harness import SETTINGS

os.environ.update(SETTINGS)


@pytest.fixture(scope="session")
def deepseek(tmp_path_factory):
    return checkpoints.tiny_deepseek(tmp_path_factory.mktemp("deepseek"))


@pytest.fixture(scope="session")
def deepseek_fp8(tmp_path_factory):
    return checkpoints.tiny_deepseek(tmp_path_factory.mktemp("deepseek_fp8"), fp8_blocks=True)


@pytest.fixture(scope="session")
def smollm():
    return checkpoints.smollm()
