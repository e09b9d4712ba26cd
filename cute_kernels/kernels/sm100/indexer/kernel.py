"""The indexer's scorer on tcgen05: every head of a few tokens against 128 keys at a time.

Keys are on M, and the tokens' heads on N:

    products[128 keys, tokens · heads] = K · Qᵀ

The kernel is persistent. An *item* is up to 256 heads' worth of one request's tokens, against a
range of its keys. A *pass* multiplies one tile by up to half of those heads, and the epilogue's
four warpgroups take the passes in turn. common/indexer has the loader, the queries, and the
selector that follows this launch.

    warps  role       in                       takes from                 gives to
    0-15   epilogue   epilogue.py              products, weights, scales  global memory
    16-19  converter  dequant.py               global memory, raw_keys    queries, weights, keys
    20     loader     common/indexer/load.py   global memory              items, raw_keys, scales
    21     MMA warp   mma.py                   queries, raw_keys or keys  products
    22     prefetcher common/indexer/load.py   global memory              L2

    ring      one stage                                             lives in
    items     what to work on next; every role reads it             shared memory
    queries   an item's heads, rounded as the keys are              shared memory
    weights   an fp32 for each of those, in that stage              shared memory
    raw_keys  128 keys, as the cache stores them                    shared memory
    scales    for a pass: their scales, and which exist             shared memory
    keys      128 keys of a 4-bit cache, scaled and in bf16         TMEM
    products  128 keys × a pass's heads, in fp32                    TMEM

An 8-bit tile goes from TMA straight to the MMA. A 4-bit one is widened first, and its items have
half the heads, since its queries have 16 bits.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from cute_kernels.formats import E2M1, INDEX_FORMATS
from cute_kernels.kernels.common.indexer.config import TILE_KEYS, ScorerConfig
from cute_kernels.kernels.common.indexer.cta import Params, describe
from cute_kernels.kernels.common.indexer.load import load_keys, prefetch_during_search
from cute_kernels.kernels.common.indexer.requests import Requests
from cute_kernels.kernels.common.items import each_item
from cute_kernels.kernels.sm100.indexer.cta import EPILOGUE_GROUPS, Cta
from cute_kernels.kernels.sm100.indexer.dequant import convert
from cute_kernels.kernels.sm100.indexer.epilogue import sum_heads
from cute_kernels.kernels.sm100.indexer.mma import multiply
from cute_kernels.pipelines import pdl
from cute_kernels.pipelines.roles import GROUP_THREADS, SingleWarps, Warpgroup, dispatch
from cute_kernels.pipelines.sm100 import tmem
from cute_kernels.runtime.launch import Launch
from cute_kernels.runtime.target import Target

_THREADS = (EPILOGUE_GROUPS + 2) * GROUP_THREADS
_KEY_BYTES_IN_FLIGHT = 128 << 10  # twice what keeps HBM busy
_SCALE_STAGES = 5 * EPILOGUE_GROUPS  # of 8-bit keys: two passes for each, and those in the epilogue


@dataclass(frozen=True)
class Sm100Scorer:
    config: ScorerConfig
    name: str = "index_scores"
    blocks_per_sm: int = 1

    @classmethod
    def of(cls, target: Target, format_name: str, heads: int, query_bits: int) -> "Sm100Scorer":
        format = INDEX_FORMATS[format_name]
        is_widened = format.element is E2M1
        columns = 128 if is_widened else 256
        key_stages = _KEY_BYTES_IN_FLIGHT // (TILE_KEYS * format.code_bytes)
        config = ScorerConfig(
            format_name=format_name,
            heads=heads,
            query_bits=query_bits,
            dtype=torch.bfloat16 if is_widened else format.element.dtype,
            columns=columns,
            pass_columns=columns // 2,
            query_stages=2,
            key_stages=key_stages,
            scale_stages=_SCALE_STAGES,
        )
        return cls(config)

    def describe(self, arguments: Mapping[str, Any]) -> Launch:
        return describe(self.config, arguments, _THREADS)

    def run(self, params: Mapping[str, Any]) -> None:
        params["requests"].prefetch_lengths()
        single_warps = [load_keys, each_item(multiply)]
        if isinstance(params["requests"], Requests):
            single_warps.append(prefetch_during_search)
        mailbox = self.config.shared.addresses()["tmem_base"]
        with tmem.allocated(tmem.COLUMNS, mailbox) as tmem_base:
            # The set-up reads no tensor, so it overlaps the end of the kernel before.
            cta = Cta.set_up(self.config, Params(**params), tmem_base)
            pdl.wait_for_inputs()
            pdl.let_next_kernel_start()  # only now, since the selector reads the lengths at once
            dispatch(
                cta,
                Warpgroup(sum_heads, registers=80, copies=EPILOGUE_GROUPS),
                Warpgroup(convert, registers=96),
                SingleWarps(*single_warps, registers=64),
            )
