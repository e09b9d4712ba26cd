"""Runs a model on a short prompt, to learn what it asks of its attention. No kernel is launched."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from cute_kernels.ops import backend
from cute_kernels.runtime.executor import Executor, Rehearsal, intercepting
from cute_kernels.runtime.target import Target

_TOKENS = 2


def failure_of(model: Any) -> Exception | None:
    """Returns what a forward pass raises, if anything."""
    devices = {weight.device for weight in model.parameters() if not weight.is_meta}
    with contextlib.ExitStack() as stack, torch.no_grad():
        for device in devices:
            if executor := backend.find_executor(device):
                stack.enter_context(intercepting(_Idle(executor.target, device), device))
        for module in model.modules():
            if module.training:
                module.training = False
                stack.callback(setattr, module, "training", True)
        try:
            # A model whose first weights are offloaded moves its input by itself.
            device = "cpu" if model.device.type == "meta" else model.device
            prompt = torch.ones((1, _TOKENS), dtype=torch.long, device=device)
            model(input_ids=prompt, attention_mask=torch.ones_like(prompt), use_cache=True)
        except Exception as failure:
            return failure
    return None


def reason_for(failure: Exception) -> str:
    if isinstance(failure, AttributeError | TypeError) and "Mask" in str(failure):
        return "it edits its attention mask as a matrix, and the kernels take only a pattern"
    return str(failure)


class _Idle(Rehearsal):
    """Makes every check of a GPU, but compiles and launches nothing. Results are zeros."""

    def __init__(self, target: Target, device: torch.device) -> None:
        super().__init__(target, compile=lambda kernel, signature: None)
        self._device = device

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype, device=self._device)

    def rehearse(self, variants: Callable[[Executor], object]) -> None:
        """Other sizes are other calls."""
