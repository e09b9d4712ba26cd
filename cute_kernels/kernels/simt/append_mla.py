"""Scatters new rows to their slots of an MLA cache. A warp takes one token."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int64, select_

from cute_kernels.kernels.calls import AppendMlaCall
from cute_kernels.kernels.common.block_rows import writer_of
from cute_kernels.kernels.common.cache_writer import ChannelRun
from cute_kernels.kernels.common.mla_rows import LANE_CHANNELS, latent_channels
from cute_kernels.pipelines import pdl
from cute_kernels.pipelines.integers import divide
from cute_kernels.runtime.executor import Executor, Start
from cute_kernels.runtime.launch import Launch

WARPS = 4


@dataclass(frozen=True)
class AppendMla:
    latent_width: int
    name: str = "append_mla"

    def describe(self, arguments: Mapping[str, Any]) -> Launch:
        params = dict(arguments)
        blocks = params.pop("blocks")
        params["inner"] = params["slots"].shape[1]
        return Launch((blocks, 1, 1), WARPS * cute.arch.WARP_SIZE, params)

    def run(self, params: Mapping[str, Any]) -> None:
        pdl.let_next_kernel_start()
        pdl.wait_for_inputs()
        token = cute.arch.block_idx()[0] * WARPS + cute.arch.warp_idx()
        lane = cute.arch.lane_idx()

        # A spare warp loads the last token, so that no load waits for a test. Its slot is -1.
        index = divide(cutlass.min(token, params["tokens"] - 1), params["inner"])
        loaded_slot = Int64(params["slots"].load(index))
        slot = Int64(select_(token < params["tokens"], loaded_slot, Int64(-1)))
        latent = [
            params["latent"].load((*index, first), LANE_CHANNELS)
            for first in latent_channels(lane, self.latent_width)
        ]
        rope = None
        if params["rope"] is not None:
            rope = ChannelRun(params["rope"].load((*index, 2 * lane), 2), first=2 * lane)
        params["cache"].write(slot, lane, latent, rope)


def prepare(executor: Executor, call: AppendMlaCall) -> list[Start]:
    cache = writer_of(executor, call.cache)  # first, so that an empty call is checked too
    tokens = call.slots.numel()
    if tokens == 0 or call.cache.pages == 0:
        return []
    start = executor.prepare(
        AppendMla(latent_width=call.latent.shape[2]),
        latent=call.latent,
        rope=call.rope,
        slots=call.slots,
        cache=cache,
        tokens=tokens,
        blocks=cute.ceil_div(tokens, WARPS),
    )
    return [start]
