"""A tensor that a call may leave out without causing another compilation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from cutlass import Boolean, Int32, if_generate, select_

from cute_kernels.pipelines.memory import TensorArgument
from cute_kernels.runtime.executor import Executor


@dataclass(frozen=True)
class OptionalTensor:
    values: TensorArgument
    given: Int32  # 0 or 1. None if no call of this kind gives it, which leaves out the code

    @classmethod
    def of(
        cls, executor: Executor, tensor: torch.Tensor | None, rank: int, dtype: torch.dtype
    ) -> "OptionalTensor":
        if tensor is None:
            # A kernel is compiled for each tensor's rank and type, so a placeholder has the same.
            return cls(executor.empty((1,) * rank, dtype), given=0)
        return cls(tensor, given=1)

    def never_given(self) -> "OptionalTensor":
        assert not self.given
        return replace(self, given=None)

    @property
    def is_given(self) -> Boolean:
        return Boolean(False) if self.given is None else self.given != 0

    def load_if(
        self, wanted: bool | Boolean, index: Sequence[Int32], count: int | None = None
    ) -> Any:
        """Start a load, which gives zero if it is not wanted or the tensor was left out."""
        return self.values.load_if(self.is_given & wanted, index, count)

    def prefetch(self, index: Sequence[Int32]) -> None:
        if self.given is not None:
            if_generate(self.is_given, partial(self.values.prefetch, index))

    def moved(self, origin: Sequence[Int32]) -> "OptionalTensor":
        """The same strides from another origin, so that loads near it share an address."""
        values = replace(self.values, address=self.values.part(origin).address)
        return OptionalTensor(values, self.given)

    def otherwise(self, loaded: Any, default: Any) -> Any:
        """`loaded` if the tensor was given, and `default` if not.

        This waits for the load. It is apart from `load_if` so that several can be started first.
        """
        kind = type(loaded)
        return kind(select_(self.is_given, loaded, kind(default)))
