"""MLA attention in 16 bits on a CTA pair: S = Q·Kᵀ and O += P·V, for 128 rows by 64 keys at a time.

Each CTA has 64 of the rows, and half the channels of every key, which serve as K and as V. So each
byte of the cache enters shared memory once, and is converted once.

When a pair multiplies with M = 128, TMEM lanes 0 to 63 meet the leader's shared memory, and lanes
64 to 127 the other CTA's. For V that gives the two halves of a row's output. For K, Q's low
channels go in the first lanes and its high channels in the rest, and each score arrives as two
partial sums (FlashMLA's "dual gemm"). The row's two threads exchange and add those, so that each
has half of the keys.

A *short* item has at most 32 rows. Every softmax warp of both CTAs then has all of them, and PV is
transposed, so a tile takes 704 tensor cycles and not 1,088. The softmax's work is the same, so
this saves power and not clocks. The copies of a row get the same bits, so one's P goes with
another's sum and rescale.

    warps  role        in            takes                  gives
    0-7    softmax     softmax.py    scores, masks          P; the output (epilogue.py)
    8-11   converter   dequant.py    loaded stages          operands, masks; Q (query.py)
    12     planner     ../kernel.py                         items, which every other role takes
    13     loader      load.py       prefetched             loaded stages
    14     prefetcher  load.py                              prefetched
    15     issuer      mma.py        Q, operands; P         scores; the accumulator

The rings' stages depend on the cache:

    ring        one stage, in one CTA               16-bit  8-bit  16-bit with a separate V
    latent      64 keys × 256 channels              5       4      2
    rope        64 keys × 32 channels               5       2      2
    value       64 keys × 256 channels                             4
    raw         a converted part, as stored                 3
    residuals   it borrows the latent's next stage          1
    query       TMEM, 144 columns                   1       1      1
    items       an `Item`                           4       4      4
    prefetched  nothing                             2       2      2

A rotary part that has Q's type keeps its five stages beside a converted latent.

There are also single buffers, which tiles hold in turn between two milestones.

    buffer       is full at  is free at     lives in
    scores       qk_done     scores_read    TMEM, 64 columns
    exchange                 exchange_read  shared memory
    maxima       max_stored  max_stored     shared memory, one buffer for each softmax group
    P            p_stored    pv_done        shared memory
    accumulator  pv_done                    TMEM, 256 columns

The softmax warps also rescale and store the output, so the tensor cores stand idle during a rescale
and between items. Short sequences pay most for that.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cute_kernels.kernels.common.items import each_item
from cute_kernels.kernels.sm100.mla_pair.config import PAIR, SOFTMAX_GROUPS
from cute_kernels.kernels.sm100.mla_pair.cta import Params
from cute_kernels.kernels.sm100.mla_pair.kernel import describe_launch, plan
from cute_kernels.kernels.sm100.mla_pair.q16.config import REGISTERS, Q16Config
from cute_kernels.kernels.sm100.mla_pair.q16.cta import Cta
from cute_kernels.kernels.sm100.mla_pair.q16.dequant import convert
from cute_kernels.kernels.sm100.mla_pair.q16.load import load, prefetch
from cute_kernels.kernels.sm100.mla_pair.q16.mma import issue
from cute_kernels.kernels.sm100.mla_pair.q16.softmax import softmax
from cute_kernels.pipelines import pdl
from cute_kernels.pipelines.roles import SingleWarps, Warpgroup, dispatch
from cute_kernels.pipelines.sm100 import tmem
from cute_kernels.runtime.launch import Launch


@dataclass(frozen=True)
class MlaPair16:
    config: Q16Config
    name = "mla_wide"

    def describe(self, arguments: Mapping[str, Any]) -> Launch:
        return describe_launch(self.config, arguments)

    def run(self, params: Mapping[str, Any]) -> None:
        at = self.config.shared.addresses()
        with tmem.allocated(tmem.COLUMNS, at["tmem_base"], PAIR, pair=True) as base:
            cta = Cta.set_up(self.config, Params(**params), at, base)
            pdl.let_next_kernel_start_if(cta.params.schedule.overlaps_next != 0)
            pdl.wait_for_inputs()
            dispatch(
                cta,
                Warpgroup(softmax, registers=REGISTERS.softmax, copies=SOFTMAX_GROUPS),
                Warpgroup(convert, registers=REGISTERS.converter),
                SingleWarps(
                    plan,
                    each_item(load),
                    each_item(prefetch),
                    each_item(issue),
                    registers=REGISTERS.single_warps,
                ),
            )
