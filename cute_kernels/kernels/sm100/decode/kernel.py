"""The decode kernel on tcgen05: attention of 16 to 64 query rows against 128 keys at a time.

Decoding has few query rows, and an MMA's M is at least 64 while its N may be small. So both
products are transposed, with R = 16, 32 or 64 query rows on N:

    Sᵀ[128 keys, R]      = K · Qᵀ
    Oᵀ[128 channels, R] += Vᵀ · Pᵀ

K and V are then the A operands, which an MMA can read from TMEM. They are converted on their way
there, and shared memory is left for the raw bytes in flight, which are what keeps HBM busy.

The kernel is persistent, with at most one CTA an SM. A CTA works through *items*: R query rows of
one KV head against a range of one request's keys (common/split_kv.py). An item goes by *tiles* of
128 keys, and a tile by *chunks* of up to 128 channels. A *group* is the channels that share a scale
(common/decode/chunks.py). Two KV heads of 64 channels share a chunk (twins.py).

Each role is a loop of its own, and they meet only in rings of stages (pipelines/ring.py):

    warps  role             in                     takes from            gives to
    0-3    softmax          softmax.py             scales, scores        probs
           and epilogue     epilogue.py            output                global memory
    4-7    key converter    dequant.py, query.py   raw_keys, raw_values  keys; at times query
    8-11   value converter  dequant.py             raw_values            values
    12     cache loader     common/decode/load.py  global memory         items, raw_keys, raw_values
    13     QK warp          mma.py                 query, keys           scores
    14     PV warp          mma.py                 probs, values         output
    15     scale loader     load.py                global memory         query, scales

    ring        one stage                                       lives in
    items       what to work on next; every role reads it       shared memory
    query       R rows × all the key's channels                 shared memory
    scales      128 keys: which exist, and their scales         shared memory
    raw_keys    128 keys × a chunk, as the cache stores it      shared memory
    raw_values  the same for V. MLA's latent is K as well       shared memory
    keys        128 keys × a chunk, converted                   TMEM
    values      a chunk × 128 keys, converted and transposed    TMEM
    scores      128 keys × R in fp32, for one group of K        TMEM
    probs       128 keys × R in 16 bits, for every group of V   shared memory
    (output)    a chunk × R in fp32, for every chunk of V       TMEM; one accumulator, not a ring

The cache loader finds an item and publishes it, and the scale loader fetches its Q. (For a few
caches the key converter then rewrites Q in place.) Each tile takes these steps, while the roles
before and after work on other tiles:

1. The cache loader looks up the tile's pages and starts loading each chunk into a raw ring.
   Meanwhile the scale loader notes which of the 128 keys exist, and fetches their scales.
2. Thread t of the key converter reads key t of a chunk, widens it to Q's type and stores it in
   TMEM lane t. No scale is applied, so this is exact.
3. The QK warp multiplies each chunk by the same channels of Q. Each group gets its own scores.
4. Softmax thread t reads key t's scores, multiplies each group's by the key's scale for that group,
   adds them up and masks them. It now has one logit for each of the R rows.
5. The softmax threads vote on whether any logit is far above its row's running max. Only then do
   they find the new max, and rescale the row sums and the output.
6. Each thread takes exp2 and stores its row of Pᵀ: a copy for each group of V, multiplied by the
   key's scale for that group.
7. Meanwhile the value converter has widened each chunk of V and transposed it into TMEM.
8. The PV warp multiplies each chunk by its copy of P, and adds that to the output.

After the last tile the softmax warps run the epilogue. Thread t divides channel t of each chunk by
the row sums and stores it. If the item had only some of the request's keys, it stores a partial
result for `merge_splits` (common/merge.py), which is launched next.

Each role that touches global memory makes its own PDL wait. After our own prolog, the cache loader
finds its first item ahead of that (`AttentionCall.follows_prolog`).

So scales never touch K or V. The thread that owns a key applies them in fp32, which takes fewer
multiplies and is right for a scale of any size. Those that all keys share are in factors.py.
Only one-byte scales by block, whose products are exact, go into K and V (dequant_blocks.py).
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cutlass import if_generate

from cute_kernels.kernels.common import next_weights
from cute_kernels.kernels.common.decode.cta import Params, mapped_pools
from cute_kernels.kernels.common.decode.load import load_cache, prefetch_during_search
from cute_kernels.kernels.common.items import each_item
from cute_kernels.kernels.sm100.decode import dequant, dequant_blocks
from cute_kernels.kernels.sm100.decode.config import THREADS, WARPS, Sm100DecodeConfig
from cute_kernels.kernels.sm100.decode.cta import Cta
from cute_kernels.kernels.sm100.decode.load import load_query_and_scales
from cute_kernels.kernels.sm100.decode.mma import multiply_keys, multiply_values
from cute_kernels.kernels.sm100.decode.softmax import softmax
from cute_kernels.pipelines import pdl
from cute_kernels.pipelines.roles import SingleWarps, Warpgroup, dispatch
from cute_kernels.pipelines.sm100 import tmem
from cute_kernels.pipelines.sm100.mma import SWIZZLE
from cute_kernels.runtime.launch import Launch, TensorMap


@dataclass(frozen=True)
class Sm100Decode:
    name: str
    config: Sm100DecodeConfig

    def describe(self, arguments: Mapping[str, Any]) -> Launch:
        """Lay out the launch on the host, and turn Q and the cache into tensor maps."""
        config = self.config
        schedule = arguments["schedule"]
        # A box of [batch, token, head, channel] lands as the tile's rows, token by token.
        query_box = (1, schedule.box_tokens, schedule.box_heads, config.query_box_channels)
        queries = {
            name: TensorMap.of(q, query_box, SWIZZLE) for name, q in arguments["queries"].items()
        }
        pools = mapped_pools(config, arguments)
        if arguments["follows_prolog"] is not None:
            schedule = schedule.with_constant_tables(arguments["follows_prolog"])
        return Launch(
            grid=(schedule.teams * schedule.team_size, 1, 1),
            threads=THREADS,
            params={**arguments, **pools, "queries": queries, "schedule": schedule},
            shared_bytes=config.shared.size,
            cluster=schedule.cluster_ctas,
        )

    def run(self, params: Mapping[str, Any]) -> None:
        """The device code, which every thread enters."""
        shared = self.config.shared.addresses()
        budget = self.config.registers
        converters = dequant_blocks if self.config.chunked.pools else dequant
        params["schedule"].prefetch_tables()
        with tmem.allocated(tmem.COLUMNS, shared["tmem_base"]) as tmem_base:
            # The set-up reads no tensor, so it overlaps the end of the kernel before.
            cta = Cta.set_up(self.config, Params(**params), shared, tmem_base)
            dispatch(
                cta,
                Warpgroup(softmax, registers=budget.softmax),
                Warpgroup(each_item(converters.convert_keys), registers=budget.key_converter),
                Warpgroup(each_item(converters.convert_values), registers=budget.value_converter),
                SingleWarps(
                    _load_cache_and_start_next,
                    each_item(multiply_keys),
                    _prefetch_and_multiply_values,
                    load_query_and_scales,
                    registers=budget.single_warps,
                ),
            )
        params["schedule"].merge_in_cluster(params["out"], params["lse"], WARPS)


def _prefetch_and_multiply_values(cta: Cta) -> None:
    prefetch_during_search(cta)
    cta.for_each_item(multiply_values)


def _load_cache_and_start_next(cta: Cta) -> None:
    follows_prolog = cta.params.follows_prolog
    if_generate(follows_prolog is None or follows_prolog == 0, cta.wait_for_inputs)
    load_cache(cta)
    # Any sooner, and on idle SMs the next kernels' weights would get ahead of the keys in HBM. But
    # even now their CTAs would crowd onto the first SMs to be free. So if this kernel fetches all
    # their weights, they wait for its end.
    needs_weights = ~next_weights.are_all_asked_for(cta.params.next_weights)
    pdl.let_next_kernel_start_if(needs_weights & (cta.params.schedule.overlaps_next != 0))
