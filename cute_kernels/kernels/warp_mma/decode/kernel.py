"""The decode kernel on `mma.sync`: attention of 16 or 32 query rows against 64 keys at a time.

It is the design of sm100/decode/kernel.py, which explains items, tiles, chunks and groups, and it
has the same loaders. Both products are transposed, with R = 16 or 32 query rows on N:

    Sᵀ[64 keys, R]   = K · Qᵀ
    Oᵀ[channels, R] += Vᵀ · Pᵀ

But `mma.sync` takes its operands from registers, so the warps that convert K and V must also
multiply them. The converters, the MMA warps and the softmax are thus one warpgroup here.

    warps  role          in          takes from                    gives to
    0-3    math          softmax.py  raw_keys, raw_values, scales  global memory
    4      cache loader  load.py     global memory                 items, raw_keys, raw_values
    5      scale loader  load.py     global memory                 scales

    ring        one stage, in shared memory
    items       what to work on next; every role reads it
    scales      64 keys: which exist, and their scales
    raw_keys    64 keys × a chunk, as the cache stores it
    raw_values  the same for V. MLA's latent is K as well

The math warps start an item by bringing its Q into shared memory (query.py). Then, for each tile:

1. Each warp converts 16 of the keys (dequant.py) and multiplies them by Q (mma.py).
2. The warps vote on whether any logit is far above its row's running max, which is one barrier.
   Only then do they find the new max and rescale (softmax.py).
3. Each warp stores P for its 16 keys in shared memory. Waiting for all of P is the second barrier.
4. Each warp converts a quarter of V's channels for all 64 keys, and adds their product with P to
   the output in its registers (mma.py).

After the last tile they normalise the output and store it (epilogue.py).

Scales never touch K or V. Each group of channels has its own scores and its own copy of P, and the
threads that have a key apply its scales to both in fp32. Only one-byte scales by block, whose
products are exact, go into K and V (mma_blocks.py).
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cute_kernels.kernels.common.decode.cta import Params, mapped_pools
from cute_kernels.kernels.common.items import each_item
from cute_kernels.kernels.warp_mma.decode.config import THREADS, WarpDecodeConfig
from cute_kernels.kernels.warp_mma.decode.cta import Cta
from cute_kernels.kernels.warp_mma.decode.load import load_cache_and_wait, load_item_scales
from cute_kernels.kernels.warp_mma.decode.softmax import attend
from cute_kernels.pipelines import pdl
from cute_kernels.pipelines.roles import SingleWarps, Warpgroup, dispatch
from cute_kernels.runtime.launch import Launch


@dataclass(frozen=True)
class WarpDecode:
    name: str
    config: WarpDecodeConfig

    def describe(self, arguments: Mapping[str, Any]) -> Launch:
        """Lay out the launch on the host, and turn the cache into tensor maps."""
        config = self.config
        schedule = arguments["schedule"]
        return Launch(
            grid=(schedule.teams * schedule.team_size, 1, 1),
            threads=THREADS,
            params={**arguments, **mapped_pools(config, arguments)},
            shared_bytes=config.shared.size,
            blocks_per_sm=config.blocks_per_sm,
        )

    def run(self, params: Mapping[str, Any]) -> None:
        """The device code, which every thread enters."""
        budget = self.config.registers
        # The set-up reads no tensor, so it overlaps the end of the kernel before.
        cta = Cta.set_up(self.config, Params(**params))
        pdl.let_next_kernel_start()
        pdl.wait_for_inputs()
        dispatch(
            cta,
            Warpgroup(attend, registers=budget.math),
            SingleWarps(load_cache_and_wait, each_item(load_item_scales), registers=budget.loaders),
            blocks_per_sm=self.config.blocks_per_sm,
        )
