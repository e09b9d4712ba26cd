"""From a device to its executor, and from a checked call to its launches."""

import contextlib
import functools
import importlib
from collections.abc import Iterator
from contextvars import ContextVar
from types import ModuleType

import torch

from cute_kernels.kernels.calls import OperatorCall
from cute_kernels.runtime.executor import Executor, Start, interceptor_of

# While `only_checking` has set this, a call is checked and planned, and then stops with `Accepted`.
only_asking = ContextVar("only_asking", default=False)
_collected: ContextVar[list[OperatorCall] | None] = ContextVar("collected", default=None)


class Accepted(Exception):
    """The call would run."""


def with_dsl(module: str) -> ModuleType:
    """The library's one lazy import. The DSL takes seconds, and CPU programs do without it."""
    return importlib.import_module(f"cute_kernels.{module}")


@functools.cache
def _gpu(device: torch.device) -> Executor:
    return with_dsl("runtime.gpu").open_gpu(device)


def find_executor(device: torch.device) -> Executor | None:
    """Returns the tool that intercepts the device's launches, or else its GPU, or else None."""
    if interceptor := interceptor_of(device):
        return interceptor
    return _gpu(device) if device.type == "cuda" else None


def executor_for(device: torch.device) -> Executor | None:
    """Returns the executor of an operator's kernels, or None if it should run its reference.

    An operator must ask only after the last check that the reference needs. `supports` stops a
    call on CPU tensors here, and takes its coming so far as a yes.
    """
    executor = find_executor(device)
    if executor is not None:
        return executor
    if device.type != "cpu":
        raise ValueError(
            f"the tensors are on {device}; they must be on a CUDA device or on the CPU"
        )
    if only_asking.get():
        raise Accepted
    return None


def prepare(executor: Executor, call: OperatorCall) -> list[Start]:
    """Check and compile a call's launches, and start none."""
    return with_dsl("kernels.prepare").prepare(executor, call)


@contextlib.contextmanager
def only_checking() -> Iterator[None]:
    """End the block at the first operator that would run. One that would not still raises."""
    token = only_asking.set(True)
    try:
        with contextlib.suppress(Accepted):
            yield
    finally:
        only_asking.reset(token)


@contextlib.contextmanager
def collecting() -> Iterator[list[OperatorCall]]:
    """Keep the calls that the block would launch, for an operator that is made of others."""
    calls: list[OperatorCall] = []
    token = _collected.set(calls)
    try:
        yield calls
    finally:
        _collected.reset(token)


def launch(executor: Executor, *calls: OperatorCall) -> None:
    """Prepare all the calls and only then start them, so that an error leaves nothing written."""
    if (collected := _collected.get()) is not None:
        collected.extend(calls)
        return
    starts = [start for call in calls for start in prepare(executor, call)]
    if only_asking.get():
        raise Accepted
    for start in starts:
        start()
