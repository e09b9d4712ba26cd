"""Projections: weights stream through the tensor cores on M, and tokens sit on N.

    warps  role               takes from                    gives to
    0-3    epilogue           accumulators, factors         global memory, chain
    4-7    input stage        raw                           activations, factors
    8      weight loader                                    weights      starts before the previous kernel ends
    9      activation loader                                activations, or raw
    10     MMA issuer         weights, activations, chain   accumulators
    11     the operator's errand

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
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, if_generate

from cute_kernels.kernels.stream import config as budget
from cute_kernels.kernels.stream.config import BOXES_AHEAD, PREFETCH_BATCH, ROWS, SLAB, Input, StreamConfig
from cute_kernels.kernels.stream.cta import Cta, Share
from cute_kernels.kernels.stream.epilogue import finish
from cute_kernels.kernels.stream.parts import Feed, Operator
from cute_kernels.runtime.launch import Launch, Operand, Size, TensorMap
from pipelines import mma, pdl, tmem
from pipelines.barriers import NamedBarrier
from pipelines.integers import divide
from pipelines.memory import Registers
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
            grid=(arguments["schedule"].clusters * self.config.split, 1, 1),
            threads=budget.THREADS,
            params={**arguments, **self.tensor_maps(arguments)},
            shared_bytes=self.config.shared.size,
            cluster=self.config.split,
            blocks_per_sm=self.config.blocks_per_sm,
        )

    def run(self, params: Mapping[str, Any]) -> None:
        config, at = self.config, self.config.shared.addresses()
        for tensor_map in _maps(params):
            tensor_map.prefetch()
        with tmem.allocated(config.tmem_columns, at["mailbox"], config.split) as columns:
            cta = Cta.set_up(config, self.bind(params), at, columns)
            roles = ([finish], [_stage_inputs], [_load_weights, _load_activations, _multiply, _run_errand])
            groups = [
                Warpgroup(registers, [partial(role, cta) for role in group])
                for registers, group in zip(config.registers, roles, strict=True)
            ]
            dispatch(groups, config.blocks_per_sm)


def _maps(params: Mapping[str, Any]) -> list[TmaMap]:
    groups = (vars(param).values() for param in params.values() if hasattr(param, "__dataclass_fields__"))
    return [each for group in (params.values(), *groups) for each in group if isinstance(each, TmaMap)]


def _corner(cta: Cta, share: Share, row: Int32, slab: Int32) -> tuple[Int32, Int32, Int32]:
    head, depth = share.product.head, slab * (SLAB // share.stored.itemsize)
    return (head, depth, row) if cta.config.transposed else (head, row, depth)


def _load_weights(cta: Cta) -> None:
    if not cta.config.constant_weights:
        share, *_ = cta.shares_of(cta.first_item)
        slab = share.first + cute.arch.lane_idx()
        prefetch = partial(share.product.weights.prefetch_box, _corner(cta, share, share.first_row, slab))
        if_generate(slab < cutlass.min(share.end, share.first + BOXES_AHEAD), prefetch)
        pdl.wait_for_inputs()
    loaded = Registers.holding(Int32(0))
    for share in cta.shares():
        for row in share.tile_rows():
            for slab in share.slabs():
                with cta.weights.acquire(share.product.rows * SLAB) as stage, cute.arch.elect_one():
                    share.product.weights.load(_corner(cta, share, row, slab), stage.address, stage.barrier)
                count = loaded.get()[0] + 1
                loaded.set(count)
                past_ring = count - cta.config.weight_stages
                if_generate((past_ring >= 0) & (past_ring & (PREFETCH_BATCH - 1) == 0), partial(_prefetch, cta, count))
    pdl.let_next_kernel_start()


def _prefetch(cta: Cta, loaded: Int32) -> None:
    """Keep the first item's boxes coming into L2, well ahead of the ring. A lane asks for one."""
    lane, schedule, before = cute.arch.lane_idx(), cta.operator.schedule, 0
    is_new = (lane < BOXES_AHEAD) & ((lane >= BOXES_AHEAD - PREFETCH_BATCH) | (loaded == cta.config.weight_stages))
    for share in cta.shares_of(cta.first_item):
        box, slabs = loaded + lane - before, share.end - share.first
        tile, slab = divide(box, slabs) if share.tiles > 1 else (0, box)
        corner = _corner(cta, share, share.first_row + tile * share.product.rows, share.first + slab)
        wanted = is_new & (box >= 0) & (box < share.tiles * slabs)
        if_generate(wanted, partial(share.product.weights.prefetch_box, corner))
        before += share.tiles * slabs
    # Any sooner, and the next kernel's weights would compete with these.
    if_generate((loaded + BOXES_AHEAD >= before) & (schedule.items == schedule.clusters), pdl.let_next_kernel_start)


def _load_activations(cta: Cta) -> None:
    if cta.config.input is Input.COMPUTED:
        return
    share, *_ = cta.shares_of(cta.first_item)
    slab = cutlass.min(share.first + cute.arch.lane_idx(), share.end - 1)
    assert share.product.activations is not None
    share.product.activations.prefetch(_token_corner(share, slab))
    pdl.wait_for_inputs()
    ring = cta.activations if cta.config.input is Input.LOADED else cta.raw
    for share in cta.shares():
        if (activations := share.product.activations) is not None:
            size = activations.stage_bytes(cta.config, cta.operator.schedule)
            for _ in share.tile_rows():
                for slab in share.slabs():
                    with ring.acquire(size) as stage, cute.arch.elect_one():
                        activations.load(cta.config, _token_corner(share, slab), stage)


def _token_corner(share: Share, slab: Int32) -> tuple[Int32, ...]:
    return *share.item.corner, share.product.activation_head, slab * (SLAB // share.stored.itemsize)


def _stage_inputs(cta: Cta) -> None:
    pdl.wait_for_inputs()
    rings, barrier = (cta.raw, cta.activations, cta.factors), NamedBarrier(2, GROUP_THREADS)
    for share in cta.shares():
        if share.product.stage is not None:
            for _ in share.tile_rows():
                slabs, buffers = (share.first, share.end), (cta.at["notes"], cta.at["scratch"])
                share.product.stage(Feed(cta.config, share.item, *slabs, *rings, *buffers, barrier))
    cta.operator.side_job()


def _run_errand(cta: Cta) -> None:
    pdl.wait_for_inputs()
    cta.operator.errand()


def _multiply(cta: Cta) -> None:
    for share in cta.shares():
        with cta.chain.wait() if share.product.chained else nullcontext() as chain:
            for _ in share.tile_rows():
                if cta.config.blocks and not share.product.chained:
                    for slab in share.slabs():
                        with cta.accumulators.acquire() as accumulator:
                            _multiply_slab(cta, share, slab, chain, accumulator.address, False)
                else:
                    with cta.accumulators.acquire() as accumulator:
                        for slab in share.slabs():
                            _multiply_slab(cta, share, slab, chain, accumulator.address, slab > share.first)


def _multiply_slab(
    cta: Cta, share: Share, slab: Int32, chain: Any, accumulator: Int32, accumulate: bool | Boolean
) -> None:
    config, chained, n = cta.config, share.product.chained, cta.operator.schedule.n
    if config.widened:
        with cta.widened.wait() as stage:
            for half in range(1 if chained else 2):
                a = mma.InTmem(stage.address + half * mma.TMEM_COLUMNS)
                b = mma.KMajor(cta.chain_slab(chain, slab) if chained else cta.widened_tokens(stage, half))
                mma.multiply(accumulator, a, b, mma.input_type(config.dtype), ROWS, n, half > 0 or accumulate)
        return
    with cta.weights.wait() as weights, nullcontext() if chained else cta.activations.wait() as stage:
        tile = mma.NMajor(weights.address, SLAB // 2) if config.transposed else mma.KMajor(weights.address)
        b = mma.KMajor(cta.chain_slab(chain, slab) if stage is None else stage.address)
        mma.multiply(accumulator, tile, b, mma.input_type(share.stored), ROWS, n, accumulate)
