"""Two products that need nothing of each other, in one launch. Each CTA runs one of the kernels.

That saves the second its launch and its hand-off. Both must take half of an SM, so that all their
CTAs are there at once.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import cutlass.cute as cute
from cutlass import if_generate

from cute_kernels.kernels.common.gemm.config import GemmConfig
from cute_kernels.kernels.common.gemm.kernel import GemmKernel
from cute_kernels.runtime.launch import Launch


def can_share_a_launch(first: GemmConfig, second: GemmConfig) -> bool:
    """The second may also have no clusters of its own, and ignore the launch's."""
    take_half_sms = first.blocks_per_sm == second.blocks_per_sm == 2
    return (
        take_half_sms and first.threads == second.threads and second.cluster in (1, first.cluster)
    )


@dataclass(frozen=True)
class SideBySide:
    """Its arguments are `first` and `second`. The second's CTAs are a whole number of clusters."""

    first: GemmKernel
    second: GemmKernel

    @property
    def name(self) -> str:
        return f"{self.first.name}_beside_{self.second.name}"

    def describe(self, arguments: Mapping[str, Any]) -> Launch:
        first = self.first.describe(arguments["first"])
        second = self.second.describe(arguments["second"])
        first_ctas = first.grid[0]
        return replace(
            first,
            grid=(first_ctas + second.grid[0], 1, 1),
            params={"first": first.params, "second": second.params, "first_ctas": first_ctas},
            shared_bytes=max(first.shared_bytes, second.shared_bytes),
        )

    def run(self, params: Mapping[str, Any]) -> None:
        first_ctas = params["first_ctas"]
        schedule = replace(params["second"]["schedule"], earlier_ctas=first_ctas)
        first = partial(self.first.run, params["first"])
        second = partial(self.second.run, {**params["second"], "schedule": schedule})
        if_generate(cute.arch.block_idx()[0] < first_ctas, first, second)
