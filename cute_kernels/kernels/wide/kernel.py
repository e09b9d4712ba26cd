"""MLA attention on a CTA pair: S = Q·Kᵀ and O += P·V, for 128 query rows and 64 keys at a time, or 128 in 8 bits.

Each CTA has 64 of the rows, and half the channels of every key, which serve as K and as V. So no cache byte is loaded
or converted twice. In TMEM, lanes 0 to 63 meet the leader's channels and lanes 64 to 127 the other CTA's. For V that
is the two halves of a row's output. For K it is two halves of each score, which the softmax adds.

    warps  role       in           takes from           gives to
    0-7    softmax    softmax.py   scores, masks        weights; the output. The two warpgroups take alternate tiles
    8-11   feeder     feed.py      what the loader has  query, masks, rope, latent, value
    12     planner    split_kv.py                       items, which every other role takes
    13     loader     feed.py                           rope, latent, value, or their raw rings
    14     QK issuer  products.py  query, rope, latent  scores
    15     PV issuer  products.py  weights, latent      the accumulator. It takes value for latent, if there is one

    ring       stages             one stage, in one CTA     lives in
    items      4                  an `Item`                 shared memory
    rope       5, 2 if converted  keys × 32 channels        shared memory
    latent     5, 4 if converted  keys × 256 channels       shared memory
    value      4, and 2 of those  the same, if V is apart   shared memory
    raw rings  3                  the same, as stored       shared memory
    query      1                  128 lanes × 288 channels  TMEM, 144 columns from 256, or 72 in 8 bits

The rest are single buffers, which tiles hold in turn between two milestones.

    buffer       holds                     is full at   is free at   lives in
    scores       128 lanes × keys          scored       scores_read  TMEM, after the query
    exchange     half of those                          traded       shared memory
    weights      P: 64 rows × keys         weighted     accumulated  shared memory
    accumulator  128 lanes × 256 channels  accumulated               TMEM, columns 0 to 255
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from cute_kernels.kernels.wide import feed, products
from cute_kernels.kernels.wide.config import PAIR, SOFTMAX_GROUPS, WARPS, WideConfig
from cute_kernels.kernels.wide.cta import Cta, Params
from cute_kernels.kernels.wide.softmax import softmax
from cute_kernels.runtime.launch import Launch
from pipelines import pdl, tmem
from pipelines.roles import Warpgroup, dispatch


@dataclass(frozen=True)
class WideAttention:
    config: WideConfig
    name = "mla_wide"

    def describe(self, arguments: Mapping[str, Any]) -> Launch:
        config, schedule = self.config, arguments["schedule"]
        cache = {
            name: source.mapped(config.way, schedule.keys.box_rows, config.parts[name].loaded.width)
            for name, source in arguments["cache"].items()
        }
        grid = (PAIR * schedule.teams * schedule.team_size, 1, 1)
        return Launch(grid, 32 * WARPS, {**arguments, "cache": cache}, config.shared.size, cluster=PAIR)

    def run(self, params: Mapping[str, Any]) -> None:
        at = self.config.shared.addresses()
        with tmem.allocated(tmem.COLUMNS, at["mailbox"], PAIR, pair=True) as base:
            cta = Cta.set_up(self.config, Params(**params), at, base)
            pdl.let_next_kernel_start()
            pdl.wait_for_inputs()
            single_warps = [feed.load, products.multiply_keys, products.multiply_values]
            roles = (
                [partial(softmax, cta)],
                [partial(feed.feed, cta)],
                [partial(_plan, cta), *(partial(cta.for_each_item, role) for role in single_warps)],
            )
            groups = map(Warpgroup, self.config.registers, roles, (SOFTMAX_GROUPS, 1, 1))
            dispatch(list(groups), blocks_per_sm=1)


def _plan(cta: Cta) -> None:
    cta.p.schedule.for_each_item(cta.items.publish)
    cta.items.close()
