"""`supports`: whether a call would run."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from cute_kernels.ops import arguments, backend, registry
from cute_kernels.runtime.executor import Executor, Rehearsal, intercepting, interceptor_of
from cute_kernels.runtime.memory import has_own_dispatch
from cute_kernels.runtime.target import B200, Target, find_gpu, target_of


def supports(operator: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str | None:
    """None if `operator(*args, **kwargs)` would run, or else the reason why it would not.

    It compiles, launches and writes nothing. The answer is for the tensors' device: their GPU, or
    on the CPU the reference. Meta tensors stand for this machine's GPU, or without one for a B200.
    """
    if operator not in registry.OPERATORS:
        names = ", ".join(sorted(each.__name__ for each in registry.OPERATORS))
        raise TypeError(f"operator is {operator!r}; it must be one of the functions {names}")
    given = {str(place): value for place, value in enumerate((*args, *kwargs.values()))}
    tensors = [each.tensor for each in arguments.tensors_of(given, writes=())]
    for tensor in tensors:
        if has_own_dispatch(type(tensor)):  # it would decide for itself what an operator gets
            raise TypeError(
                f"supports was given a {type(tensor).__name__}; it needs plain tensors, "
                "such as meta tensors of the same shapes and strides"
            )
    device = tensors[0].device if tensors else torch.device("cpu")
    try:
        with backend.only_checking(), torch.no_grad(), _disable_current_modes():
            _try(registry.OPERATORS[operator], args, kwargs, device)
    except (TypeError, ValueError) as refusal:
        return str(refusal)
    return None


def _try(
    operator: Callable[..., Any], args: tuple, kwargs: dict[str, Any], device: torch.device
) -> None:
    target = _target_for(device)
    if target is None:
        operator(*args, **kwargs)
        return
    with intercepting(_DryRun(target, device), device):
        operator(*args, **kwargs)


def _target_for(device: torch.device) -> Target | None:
    """Returns the GPU to answer for, or None for the reference."""
    if executor := interceptor_of(device):
        return executor.target
    if device.type == "meta":
        gpu = find_gpu()
        return B200 if gpu is None else target_of(gpu)
    return target_of(device) if device.type == "cuda" else None


class _DryRun(Rehearsal):
    """Its results are on the tensors' own device, since an operator may check them too."""

    def __init__(self, target: Target, device: torch.device) -> None:
        super().__init__(target, compile=lambda kernel, signature: None)
        self._device = device

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self._device)

    def rehearse(self, variants: Callable[[Executor], object]) -> None:
        """Other sizes are other calls."""
