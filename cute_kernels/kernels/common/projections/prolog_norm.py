"""Finishes the query's norm and writes `cq`.

The up projection's input warps do this after their last stage. With many fp16 tokens `cq` is that
product's input, and so it gets a launch of its own beforehand. A launch that quantises the query
writes it too.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from cute_kernels.kernels.common.gemm.codes import LANES
from cute_kernels.kernels.common.gemm.norm import Norm
from cute_kernels.pipelines import pdl
from cute_kernels.pipelines.loops import nonempty_range
from cute_kernels.pipelines.memory import GlobalTensor
from cute_kernels.pipelines.roles import GROUP_THREADS, thread_in_group
from cute_kernels.runtime.launch import Launch

_LOAD_CHANNELS = 4  # 8 bytes, the most that a predicated store takes


def write_cq(
    norm: Norm,
    compressed: GlobalTensor,
    cq: GlobalTensor,
    token: Int32,
    *,
    thread: Int32,
    threads: int,
    loads_in_flight: int,
) -> None:
    """Normalise one token's query, as one of the `threads` that share its row."""
    inverse_rms = norm.factor(token, LANES)
    for first in nonempty_range(0, norm.width, loads_in_flight * threads * _LOAD_CHANNELS):
        starts = [first + (i * threads + thread) * _LOAD_CHANNELS for i in range(loads_in_flight)]
        # A load past the row repeats its end, so that no branch keeps the loads from overlapping.
        channels = [cutlass.min(start, norm.width - _LOAD_CHANNELS) for start in starts]
        results = [
            norm.apply(compressed.load((token, channel), _LOAD_CHANNELS), channel, inverse_rms)
            for channel in channels
        ]
        for start, result in zip(starts, results, strict=True):
            cq.store_bits_if(start < norm.width, (token, start), result)


@dataclass(frozen=True)
class QueryNorm:
    """The separate launch. A CTA takes one token."""

    LOADS_IN_FLIGHT = 3  # one pass then covers DeepSeek's rank of 1536

    name: str = "mla_prolog_norm"

    def describe(self, arguments: Mapping[str, Any]) -> Launch:
        tokens = arguments["cq"].shape[0]
        return Launch((tokens, 1, 1), GROUP_THREADS, arguments)

    def run(self, params: Mapping[str, Any]) -> None:
        pdl.let_next_kernel_start()
        pdl.wait_for_inputs()
        write_cq(
            params["norm"],
            params["compressed"],
            params["cq"],
            token=cute.arch.block_idx()[0],
            thread=thread_in_group(),
            threads=GROUP_THREADS,
            loads_in_flight=self.LOADS_IN_FLIGHT,
        )
