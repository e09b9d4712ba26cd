"""The indexer's scorer on `mma.sync`: every head of a few tokens against 128 keys at a time.

It is the design of sm100/indexer/kernel.py, which explains the items and rings, and it has the same
loader. But `mma.sync` takes its operands from registers, so one warpgroup does all the rest.

    warps  role    in                      takes from        gives to
    0-3    math    mma.py                  raw_keys, scales  global memory
    4      loader  common/indexer/load.py  global memory     items, raw_keys, scales

The math warps start an item by bringing its queries and weights into shared memory, between two
barriers. Products have 16 bits on every GPU: fp16 for an 8-bit cache, and bf16 for a 4-bit one.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from cute_kernels.formats import E2M1, INDEX_FORMATS
from cute_kernels.kernels.common.indexer.config import BARRIER_BYTES, ScorerConfig
from cute_kernels.kernels.common.indexer.cta import Params, Readers, ScorerCta, describe
from cute_kernels.kernels.common.indexer.load import load_keys
from cute_kernels.kernels.common.items import each_item
from cute_kernels.kernels.warp_mma import budget
from cute_kernels.kernels.warp_mma.indexer.mma import score
from cute_kernels.pipelines import pdl
from cute_kernels.pipelines.barriers import BarrierPool
from cute_kernels.pipelines.parties import Warps
from cute_kernels.pipelines.roles import (
    GROUP_THREADS,
    GROUP_WARPS,
    SingleWarps,
    Warpgroup,
    dispatch,
)
from cute_kernels.runtime.launch import Launch
from cute_kernels.runtime.target import Target

_READERS = Readers(
    raw_keys=Warps(GROUP_WARPS, shared=True),
    scales=Warps(GROUP_WARPS, shared=True),
    item_warps=GROUP_WARPS,
)


@dataclass(frozen=True)
class WarpScorer:
    config: ScorerConfig
    blocks_per_sm: int
    name: str = "index_scores"

    @classmethod
    def of(cls, target: Target, format_name: str, heads: int, query_bits: int) -> "WarpScorer":
        is_4_bit = INDEX_FORMATS[format_name].element is E2M1
        key_stages = 6 if is_4_bit else 3  # 48 KB
        config = ScorerConfig(
            format_name=format_name,
            heads=heads,
            query_bits=query_bits,
            dtype=torch.bfloat16 if is_4_bit else torch.float16,
            columns=128,
            pass_columns=128,
            query_stages=1,
            key_stages=key_stages,
            scale_stages=key_stages,
        )
        assert config.shared.size <= budget.SHARED_BYTES
        return cls(config, budget.most_blocks_per_sm(target))

    def describe(self, arguments: Mapping[str, Any]) -> Launch:
        return describe(self.config, arguments, 2 * GROUP_THREADS, self.blocks_per_sm)

    def run(self, params: Mapping[str, Any]) -> None:
        params["requests"].prefetch_lengths()
        # The set-up reads no tensor, so it overlaps the end of the kernel before.
        pool = BarrierPool(self.config.shared.addresses()["barriers"], BARRIER_BYTES)
        cta = ScorerCta.create(self.config, Params(**params), pool, _READERS)
        pdl.wait_for_inputs()
        pdl.let_next_kernel_start()  # only now, since the selector reads the lengths at once
        dispatch(
            cta,
            Warpgroup(each_item(score), registers=192),
            SingleWarps(load_keys, registers=64),
            blocks_per_sm=self.blocks_per_sm,
        )
