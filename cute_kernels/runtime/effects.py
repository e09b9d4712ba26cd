"""Sees whether a launcher runs a torch operator that a replay would leave out."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode

Result = TypeVar("Result")


class EffectWatch(TorchDispatchMode):
    """Lets every operator run, and notes those that are not views."""

    def __init__(self) -> None:
        super().__init__()
        self.effects: list[object] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else the first call would spend seconds on importing Dynamo

    def __torch_dispatch__(
        self, function: Any, types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        if not function.is_view:
            self.effects.append(function)
        return function(*args, **(kwargs or {}))

    # The base class also sets flags for the whole process, which two threads could leave set. The
    # stack belongs to one thread.
    def __enter__(self) -> "EffectWatch":
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *_: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)

    def aside(self, function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
        """Call a function unwatched."""
        self.__exit__()
        try:
            return function(*args, **kwargs)
        finally:
            self.__enter__()


def is_watched() -> bool:
    """Whether the innermost dispatch mode is a recorder's, and so no tracer."""
    depth = torch._C._len_torch_dispatch_stack()
    return depth > 0 and isinstance(torch._C._get_dispatch_stack_at(depth - 1), EffectWatch)
