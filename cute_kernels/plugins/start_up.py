"""Compiling a layer's kernels while the engine starts, so that no request waits for one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from cute_kernels.ops import backend
from cute_kernels.runtime.executor import Executor, Start, intercepting
from cute_kernels.runtime.launch import Kernel


def compile_kernels(device: torch.device, step: Callable[[], object]) -> None:
    """Compile and load what `step`'s operators would launch at any batch size, and launch nothing.

    So `step` may be given the engine's real weights and cache, with a made-up batch of any contents
    and the dtypes of a real one. Its operators' results are arbitrary, and their refusals are
    raised. On the CPU, where operators run the reference, `step` is not called.
    """
    executor = backend.find_executor(device)
    if executor is None:
        return

    def run(rehearsal: Executor) -> None:
        with intercepting(_OnDevice(rehearsal, device), device):
            step()

    executor.rehearse(run)


class _OnDevice:
    """A rehearsal whose results are on the device, since the next operator checks them."""

    def __init__(self, rehearsal: Executor, device: torch.device) -> None:
        self.target = rehearsal.target
        self._rehearsal = rehearsal
        self._device = device

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self._device)

    def prepare(self, kernel: Kernel, **arguments: Any) -> Start:
        return self._rehearsal.prepare(kernel, **arguments)

    def rehearse(self, variants: Callable[[Executor], object]) -> None:
        self._rehearsal.rehearse(variants)
