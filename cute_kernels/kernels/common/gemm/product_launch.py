"""A product's launch before it is prepared, while it can still be joined to another."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cute_kernels.kernels.common.gemm.kernel import GemmKernel
from cute_kernels.runtime.executor import Executor, Start


@dataclass(frozen=True)
class ProductLaunch:
    kernel: GemmKernel
    arguments: dict[str, Any]
    ahead: Sequence[Start] = ()  # the launches that quantise or normalise its input

    def prepare(self, executor: Executor) -> list[Start]:
        return [*self.ahead, executor.prepare(self.kernel, **self.arguments)]
