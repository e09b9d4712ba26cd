"""MLA attention in e4m3 on two CTAs: S = Q·Kᵀ and O += P·V, for 128 rows by 128 keys at a time.

Each CTA has all the rows, and issues its own MMAs. It scores 64 of a tile's keys, and accumulates
half of the output's channels. So it needs its own keys whole, and its own channels of the peer's
keys. A multicast brings the bytes that both need, so each byte is loaded once. Q lies in TMEM with
all its channels, so a thread gets whole scores, and only P crosses to the peer, in 8 bits.

A *short* item, of at most 64 rows, is multiplied with M = 64. That takes the same clocks and half
the multiplications, which counts at the power limit.

    warps  role        in            takes                   gives
    0-7    softmax     softmax.py    Q's stages; scores      Q in TMEM (query.py); P, sums
    8-11   epilogue    epilogue.py   sums, the accumulator   the output
    12     planner     ../kernel.py                          items, which every other role takes
    13     loader      load.py       prefetched              common, own, rope
    14     prefetcher  load.py                               prefetched
    15     issuer      mma.py        common, own, rope; P    scores; the accumulator

    ring        stages  one stage
    common      4       the same in both CTAs: each one's 64 keys × the other's 256 channels,
                        or half of Q's latent part
    own         4       own 64 keys × own 256 channels, or Q's rotary part
    rope        2       own 64 keys × 64 channels
    items       4       an `Item`
    prefetched  2       nothing

Other buffers are held between two milestones.

    buffer       is full at   is free at   lives in
    Q            q_stored     max_stored   TMEM, 144 columns
    scores       qk_done      scores_read  TMEM, 64 columns
    maxima       max_stored   max_stored   shared memory of both CTAs, for four tiles
    own P        p_stored     pv_done      TMEM, 16 columns for each of two tiles
    peer's P     p_sent       pv_done      shared memory, for two tiles
    sums         sums_stored  sums_read    shared memory of both CTAs
    accumulator  pv_done      output_read  TMEM, 256 columns

Q takes two stages of the keys' ring, so the tensor cores stand idle for a moment between items. A
request without keys costs as much as one of 128. `reference.py` keeps P within e4m3's range.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cute_kernels.kernels.common.items import each_item
from cute_kernels.kernels.sm100.mla_pair.config import PAIR, SOFTMAX_GROUPS
from cute_kernels.kernels.sm100.mla_pair.cta import Params
from cute_kernels.kernels.sm100.mla_pair.kernel import describe_launch, plan
from cute_kernels.kernels.sm100.mla_pair.q8.config import REGISTERS, Q8Config
from cute_kernels.kernels.sm100.mla_pair.q8.cta import Cta
from cute_kernels.kernels.sm100.mla_pair.q8.epilogue import epilogue
from cute_kernels.kernels.sm100.mla_pair.q8.load import load, prefetch
from cute_kernels.kernels.sm100.mla_pair.q8.mma import issue
from cute_kernels.kernels.sm100.mla_pair.q8.softmax import softmax
from cute_kernels.pipelines import pdl
from cute_kernels.pipelines.roles import SingleWarps, Warpgroup, dispatch
from cute_kernels.pipelines.sm100 import tmem
from cute_kernels.runtime.launch import Launch, TensorMap


@dataclass(frozen=True)
class MlaPair8:
    config: Q8Config
    name = "mla_wide8"

    def describe(self, arguments: Mapping[str, Any]) -> Launch:
        schedule = arguments["schedule"]
        query = {}
        for name, width in self.config.slab_widths.items():
            box = (1, schedule.box_tokens, schedule.box_heads, width)
            query[name] = TensorMap.of(arguments["query"][name], box, swizzle=width)
        return describe_launch(self.config, {**arguments, "query": query})

    def run(self, params: Mapping[str, Any]) -> None:
        at = self.config.shared.addresses()
        with tmem.allocated(tmem.COLUMNS, at["tmem_base"], PAIR) as base:
            cta = Cta.set_up(self.config, Params(**params), at, base)
            pdl.let_next_kernel_start_if(cta.params.schedule.overlaps_next != 0)
            pdl.wait_for_inputs()
            dispatch(
                cta,
                Warpgroup(softmax, registers=REGISTERS.softmax, copies=SOFTMAX_GROUPS),
                Warpgroup(epilogue, registers=REGISTERS.epilogue),
                SingleWarps(
                    plan,
                    each_item(load),
                    each_item(prefetch),
                    each_item(issue),
                    registers=REGISTERS.single_warps,
                ),
            )
