"""Projections: weights stream through the tensor cores on M, and tokens sit on N.

    warps  role               takes from                    gives to
    0-3    epilogue ¹         accumulators, factors         global memory, chain
    4-7    input stage        raw                           activations, factors
    8      weight loader                                    weights      starts before the previous kernel ends
    9      activation loader                                activations, or raw
    10     MMA issuer         weights, activations, chain   accumulators
    11     the operator's errand
    ¹ In a pair there are eight, and the other roles move up.

    ring          one stage                         lives in
    weights       128 rows × 128 bytes: a slab      shared memory
    activations   N tokens × a slab                 shared memory
    raw           N tokens × 128 16-bit values      shared memory
    factors       N fp32 values                     shared memory
    chain         N tokens × a product's rows       shared memory
    accumulators  128 rows × N                      TMEM

An operator subclasses `StreamKernel` and lists the `Product`s of one work item. With a split, each CTA of the cluster
takes a part of the depth, and the epilogues add their parts through distributed shared memory. Where the GPU has no
int8 MMA, the epilogue warps stand between the first two rings and the MMA issuer, and fill a ring of widened operands.

Many tokens run on CTA pairs, whose item is two units of weights by two tiles of tokens. Each CTA loads one of each, and
the leader's MMAs read both CTAs' shared memory. The tokens then sit on M, so a CTA gets its own tile against both
units. A chained product needs just that: it has the weights on M again, and takes half of N from each CTA.
"""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, if_generate

from cute_kernels.kernels.stream.config import BOXES_AHEAD, PREFETCH_BATCH, ROWS, SLAB, Input, StreamConfig
from cute_kernels.kernels.stream.cta import Cta, Share, Tile
from cute_kernels.kernels.stream.epilogue import finish
from cute_kernels.kernels.stream.parts import Feed, Operator
from cute_kernels.runtime.launch import Launch, Operand, Size, TensorMap
from pipelines import mma, pdl, tmem
from pipelines.barriers import NamedBarrier
from pipelines.integers import divide
from pipelines.memory import Registers
from pipelines.ring import Stage
from pipelines.roles import GROUP_THREADS, Warpgroup, dispatch
from pipelines.tma import TmaMap


def weight_map(weights: Operand, rows: Size, transposed: bool = False) -> TensorMap:
    depth = SLAB // weights.dtype.itemsize
    return TensorMap.of(weights, (1, depth, rows) if transposed else (1, rows, depth), mma.SWIZZLE, constant=True)


@dataclass(frozen=True)
class StreamKernel(ABC):
    name: str
    config: StreamConfig

    @abstractmethod
    def tensor_maps(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments that TMA reads. The rest reach the device as they are."""

    @abstractmethod
    def bind(self, params: Mapping[str, Any]) -> Operator: ...

    def describe(self, arguments: Mapping[str, Any]) -> Launch:
        return Launch(
            grid=(arguments["schedule"].clusters * self.config.cluster, 1, 1),
            threads=self.config.threads,
            params={**arguments, **self.tensor_maps(arguments)},
            shared_bytes=self.config.shared.size,
            cluster=self.config.cluster,
            blocks_per_sm=self.config.blocks_per_sm,
        )

    def run(self, params: Mapping[str, Any]) -> None:
        config, at = self.config, self.config.shared.addresses()
        if config.input is not Input.LOADED:  # one tile has all the tokens, which spares each role two divisions
            params = {**params, "schedule": dataclasses.replace(params["schedule"], tiles=1, tiles_per_row=1)}
        for tensor_map in _maps(params):
            tensor_map.prefetch()
        with tmem.allocated(config.tmem_columns, at["mailbox"], config.cluster, config.pair) as columns:
            cta = Cta.set_up(config, self.bind(params), at, columns)
            (epilogue, inputs, issue), issuers = config.registers, (_load_weights, _load_activations, _issue)
            groups = (
                Warpgroup(epilogue, [partial(finish, cta)], copies=config.sides),
                Warpgroup(inputs, [partial(_stage_inputs, cta)]),
                Warpgroup(issue, [*(partial(role, cta) for role in issuers), cta.operator.errand]),
            )
            dispatch(groups, config.blocks_per_sm)


def _maps(params: Mapping[str, Any]) -> list[TmaMap]:
    groups = (vars(param).values() for param in params.values() if hasattr(param, "__dataclass_fields__"))
    return [each for group in (params.values(), *groups) for each in group if isinstance(each, TmaMap)]


def _corner(cta: Cta, share: Share, tile: Tile, slab: Int32) -> tuple[Int32, Int32, Int32]:
    (product, row), depth = tile, slab * (SLAB // share.stored.itemsize)
    head = product.head
    return (head, depth, row) if cta.config.transposed else (head, row, depth)


def _load_weights(cta: Cta) -> None:
    if not cta.config.constant_weights:
        share, *_ = cta.first_shares(cta.side)
        slab = share.first + cute.arch.lane_idx()
        prefetch = partial(share.product.weights.prefetch_box, _corner(cta, share, share.tiles_at(0)[0], slab))
        if_generate(slab < cutlass.min(share.end, share.first + BOXES_AHEAD), prefetch)
        pdl.wait_for_inputs()
    loaded, firsts = Registers.holding(Int32(0)), cta.first_shares(cta.side)
    for index, share in enumerate(cta.shares(cta.side)):
        for tiles in share.passes():
            for slab in share.slabs():
                for tile in tiles:
                    with cta.weights.acquire(tile[0].rows * SLAB) as stage, cute.arch.elect_one():
                        corner = _corner(cta, share, tile, slab)
                        tile[0].weights.load(corner, stage.address, stage.barrier, cta.config.pair)
                count = loaded.get()[0] + len(tiles)
                loaded.set(count)
                if not share.product.chained:
                    is_due = (count >= PREFETCH_BATCH) & (count & (PREFETCH_BATCH - 1) < len(tiles))
                    if_generate(is_due, partial(_keep_ahead, cta, firsts, index, count & -PREFETCH_BATCH))
    pdl.let_next_kernel_start()


def _keep_ahead(cta: Cta, shares: list[Share], current: int, loaded: Int32) -> None:
    """Keep the first item's boxes coming into L2, well ahead of the ring."""
    lane, schedule = cute.arch.lane_idx(), cta.operator.schedule
    is_new = (lane >= BOXES_AHEAD - PREFETCH_BATCH) | (loaded == PREFETCH_BATCH)
    boxes = _prefetch(cta, shares, loaded, is_new, current)
    # Any sooner, and the next kernel's weights would compete with these.
    pdl.let_next_kernel_start_if((loaded + BOXES_AHEAD >= boxes) & (schedule.items == schedule.clusters))


def _prefetch(cta: Cta, shares: list[Share], first: int | Int32, wanted: bool | Boolean, current: int = 0) -> Int32:
    """Ask for BOXES_AHEAD of an item's boxes, a lane for each, if they are of `current` or a later share.

    Returns how many the item has.
    """
    lane, before = cute.arch.lane_idx(), 0
    for index, share in enumerate(shares):
        slabs, count = share.end - share.first, len(share.products)
        box, boxes = first + lane - before, share.tiles * slabs * count
        before += boxes
        if index >= current:
            step, side = divide(box, count)
            turn, slab = divide(step, slabs) if share.tiles > 1 else (0, step)
            for i, tile in enumerate(share.tiles_at(turn)):
                ask = partial(tile[0].weights.prefetch_box, _corner(cta, share, tile, share.first + slab))
                if_generate((lane < BOXES_AHEAD) & wanted & (box >= 0) & (box < boxes) & (side == i), ask)
    return before


def _load_activations(cta: Cta) -> None:
    if cta.config.input is Input.COMPUTED:
        return
    share, *_ = cta.first_shares(cta.side)
    slab = cutlass.min(share.first + cute.arch.lane_idx(), share.end - 1)
    assert share.product.activations is not None
    share.product.activations.prefetch(_token_corner(share, slab))
    pdl.wait_for_inputs()
    if cta.config.input is Input.QUANTISED:
        # The ring cannot move until the tokens' scales are known, and the earlier kernel has no more use for L2.
        _prefetch(cta, cta.first_shares(0), PREFETCH_BATCH + BOXES_AHEAD, True)
    ring = cta.activations if cta.config.input is Input.LOADED else cta.raw
    for share in cta.shares(cta.side):
        if (activations := share.product.activations) is not None:
            size = activations.stage_bytes(cta.config, cta.operator.schedule)
            for _ in share.passes():
                for slab in share.slabs():
                    with ring.acquire(size) as stage, cute.arch.elect_one():
                        activations.load(cta.config, _token_corner(share, slab), stage)


def _token_corner(share: Share, slab: Int32) -> tuple[Int32, ...]:
    return *share.item.corner, share.product.activation_head, slab * (SLAB // share.stored.itemsize)


def _stage_inputs(cta: Cta) -> None:
    if any(share.product.stage for share in cta.first_shares(cta.side)):
        pdl.wait_for_inputs()
    rings, barrier = (cta.raw, cta.activations, cta.factors), NamedBarrier(2, GROUP_THREADS)
    for share in cta.shares(cta.side):
        if share.product.stage is not None:
            for _ in share.passes():
                slabs, buffers = (share.first, share.end), (cta.at["notes"], cta.at["scratch"])
                share.product.stage(Feed(cta.config, share.item, *slabs, *rings, *buffers, barrier, cta.mailboxes))
    cta.operator.side_job()


def _issue(cta: Cta) -> None:
    if_generate(cta.side == 0, partial(_multiply, cta))


def _multiply(cta: Cta) -> None:
    for share in cta.shares(0):
        with cta.chains[share.chain].wait() if share.product.chained else nullcontext() as chain:
            for tiles in share.passes():
                if cta.config.blocks and not share.product.chained:
                    for slab in share.slabs():
                        with cta.accumulators.acquire() as accumulator:
                            _multiply_slab(cta, share, slab, chain, [accumulator], False)
                else:
                    with cta.accumulators.acquire_several(len(tiles)) as accumulators:
                        for slab in share.slabs():
                            _multiply_slab(cta, share, slab, chain, accumulators, slab > share.first)


def _multiply_slab(
    cta: Cta, share: Share, slab: Int32, chain: Any, accumulators: list[Stage], accumulate: bool | Boolean
) -> None:
    config, chained, n = cta.config, share.product.chained, cta.operator.schedule.n
    if config.widened:
        dtype = mma.input_type(config.dtype)
        with cta.widened.wait() as stage:
            for half in range(1 if chained else 2):
                a = mma.InTmem(stage.address + half * mma.TMEM_COLUMNS)
                b = mma.KMajor(cta.chain_slab(chain, slab) if chained else cta.widened_tokens(stage, half))
                mma.multiply(accumulators[0].address, a, b, dtype, ROWS, n, half > 0 or accumulate)
        return
    multiply = partial(mma.multiply, dtype=mma.input_type(share.stored), m=ROWS * config.sides, accumulate=accumulate)
    with nullcontext() if chained else cta.activations.wait() as stage:
        tokens = mma.KMajor(cta.chain_slab(chain, slab) if stage is None else stage.address)
        for accumulator, product in zip(accumulators, share.products, strict=True):
            with cta.weights.wait() as weights:
                tile = mma.NMajor(weights.address, SLAB // 2) if config.transposed else mma.KMajor(weights.address)
                if config.pair and not chained:
                    multiply(accumulator.address, tokens, tile, n=config.sides * product.rows)
                else:
                    multiply(accumulator.address, tile, tokens, n=config.sides * n)
