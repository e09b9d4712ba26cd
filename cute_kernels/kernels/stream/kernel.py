"""Projections of few tokens: weights stream through the tensor cores on M, and tokens sit on N.

    warps  role              takes from      gives to
    0-3    epilogue          accumulators    global memory, chain
    4      weight loader                     weights        starts before the previous kernel has finished
    5      activation loader                 activations
    6      MMA issuer        weights, activations or chain  accumulators

    ring          stages   one stage                  lives in
    weights       4 to 10  64 or 128 rows × 64 deep   shared memory
    activations   3 to 8   N tokens × 64 deep         shared memory
    chain         1        N tokens × 128 deep        shared memory
    accumulators  4        rows × N                   TMEM, 64 columns each

An operator subclasses `StreamKernel` and lists the `Product`s of one work item. With a split, each CTA of the cluster
takes a part of the depth, and the epilogues add their parts through distributed shared memory.
"""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32, const_expr, select_

from cute_kernels.kernels.stream import config as budget
from cute_kernels.kernels.stream.config import Piece, Product, StreamConfig
from cute_kernels.kernels.stream.schedule import Item, Schedule
from cute_kernels.runtime.launch import Launch, Operand, TensorMap
from pipelines import cluster, mma, pdl, tmem
from pipelines.barriers import BarrierPool, NamedBarrier
from pipelines.cluster import ClusterReducer
from pipelines.integers import ceil_divide, divide
from pipelines.loops import nonempty_range
from pipelines.memory import Registers, element_type, store_shared, swizzled
from pipelines.ring import Mma, Ring, Stage, Tma, Warps
from pipelines.roles import GROUP_THREADS, GROUP_WARPS, Warpgroup, dispatch
from pipelines.tma import TmaMap

_NO_STAGE: Any = nullcontext()


def weight_map(weights: Operand, rows: int) -> TensorMap:
    return TensorMap.of(weights, (1, rows, mma.DEPTH), mma.SWIZZLE, constant=True)


def activation_map(activations: Operand, schedule: Schedule) -> TensorMap:
    return TensorMap.of(activations, (schedule.box_outer, schedule.box_inner, 1, mma.DEPTH), mma.SWIZZLE)


class Operator(ABC):
    """The operator's side of a launch on the device: a frozen dataclass of the kernel's parameters."""

    schedule: Schedule

    @abstractmethod
    def products(self, unit: Int32) -> list[Product]: ...

    def prefetch(self, item: Item) -> None:  # noqa: B027
        """Ask for what the first item's epilogues will load, which would otherwise queue behind the weights."""

    def side_job(self) -> None:  # noqa: B027
        """Work for the epilogue warps while they wait for their first accumulator. It makes its own PDL wait."""


@dataclass(frozen=True)
class StreamKernel(ABC):
    name: str
    config: StreamConfig

    @abstractmethod
    def tensor_maps(self, arguments: Mapping[str, Any]) -> dict[str, TensorMap]:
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
            blocks_per_sm=budget.BLOCKS_PER_SM,
        )

    def run(self, params: Mapping[str, Any]) -> None:
        at = self.config.shared.addresses()
        for param in params.values():
            if isinstance(param, TmaMap):
                param.prefetch()
        with tmem.allocated(budget.TMEM_COLUMNS, at["mailbox"], self.config.split) as columns:
            cta = _Cta.set_up(self.config, self.bind(params), at, columns)
            groups = (
                Warpgroup(budget.EPILOGUE_REGISTERS, [cta.finish]),
                Warpgroup(budget.ISSUE_REGISTERS, [cta.load_weights, cta.load_activations, cta.multiply]),
            )
            dispatch(groups, budget.BLOCKS_PER_SM)


@dataclass(frozen=True)
class _Cta:
    config: StreamConfig
    operator: Operator
    schedule: Schedule
    weights: Ring
    activations: Ring
    chain: Any  # a Ring, if the config is chained
    accumulators: Ring
    reducer: ClusterReducer

    @classmethod
    def set_up(cls, config: StreamConfig, operator: Operator, at: Mapping[str, Int32], columns: Int32) -> "_Cta":
        pool, schedule = BarrierPool(at["barriers"]), operator.schedule
        weights = Ring.create(pool, at["weights"], config.weight_stage_bytes, config.weight_stages, Tma(), Mma())
        activations = Ring.create(
            pool, at["activations"], schedule.n * mma.SWIZZLE, budget.MAX_ACTIVATION_STAGES, Tma(), Mma()
        )
        activations = dataclasses.replace(activations, stages=schedule.activation_stages)
        chain = Ring.create(pool, at["chain"], 0, 1, Warps(GROUP_WARPS, shared=True), Mma()) if config.chained else None
        accumulators = Ring.create(
            pool, columns, budget.MAX_TOKENS, budget.ACCUMULATOR_STAGES, Mma(), Warps(GROUP_WARPS, tmem=True)
        )
        reducer = ClusterReducer.create(pool, config.split, at["inbox"], NamedBarrier(1, GROUP_THREADS))
        pool.publish(config.split)
        return cls(config, operator, schedule, weights, activations, chain, accumulators, reducer)

    @property
    def first_item(self) -> Item:
        return self.schedule.item(self.schedule.first_item(self.config.split))

    def _for_each_product(self, step: Callable[[Item, Product], None]) -> None:
        """Every role walks the same products in the same order, which is what keeps the rings in step."""
        schedule = self.schedule
        for index in nonempty_range(schedule.first_item(self.config.split), schedule.items, schedule.clusters):
            item = schedule.item(index)
            for product in self.operator.products(item.unit):
                step(item, product)

    def _slabs(self, product: Product) -> tuple[Int32, Int32]:
        """This CTA's part of the depth, in slabs of 64. The launcher makes sure that no part is empty."""
        slabs, split = ceil_divide(product.depth, mma.DEPTH), self.config.split
        rank = cute.arch.block_idx_in_cluster() if split > 1 else 0
        return divide(slabs * rank, split)[0], divide(slabs * (rank + 1), split)[0]

    def load_weights(self) -> None:
        loaded = Registers.holding(Int32(0))
        self._for_each_product(partial(self._load_weights, loaded))
        # Any sooner, and the next kernel's weights would compete with these.
        pdl.let_next_kernel_start()

    @cute.jit
    def _load_weights(self, loaded: cutlass.Constexpr, item: cutlass.Constexpr, product: cutlass.Constexpr) -> None:
        first, end = self._slabs(product)
        for tile in cutlass.range(product.tiles, unroll=1):
            for slab in nonempty_range(first, end):
                with self.weights.acquire(product.rows * mma.SWIZZLE) as stage, cute.arch.elect_one():
                    product.weights.load(product.corner(tile, slab), stage.address, stage.barrier)
                count = loaded.get()[0] + 1
                loaded.set(count)
                past_ring = count - self.config.weight_stages
                if (past_ring >= 0) & (past_ring & (budget.PREFETCH_BATCH - 1) == 0):
                    self._prefetch(count)

    @cute.jit
    def _prefetch(self, loaded: Int32) -> None:
        """Keep the first item's boxes coming into L2, well ahead of the ring. A lane asks for one."""
        lane, ahead = cute.arch.lane_idx(), self.config.boxes_ahead
        is_new = (lane >= ahead - budget.PREFETCH_BATCH) | (loaded == self.config.weight_stages)
        box = Int32(select_(is_new & (lane < ahead), loaded + lane, -1))
        for product in self.operator.products(self.first_item.unit):
            first, end = self._slabs(product)
            if (box >= 0) & (box < product.tiles * (end - first)):
                tile, slab = divide(box, end - first) if const_expr(product.tiles > 1) else (0, box)
                product.weights.prefetch_box(product.corner(tile, first + slab))
            box -= product.tiles * (end - first)

    def load_activations(self) -> None:
        item = self.first_item
        product = self.operator.products(item.unit)[0]
        assert product.activations is not None
        first, end = self._slabs(product)
        slab = cutlass.min(first + cute.arch.lane_idx(), end - 1)
        product.activations.prefetch_box((*item.corner, product.activation_head, slab * mma.DEPTH))
        pdl.wait_for_inputs()
        self._for_each_product(self._load_activations)

    @cute.jit
    def _load_activations(self, item: cutlass.Constexpr, product: cutlass.Constexpr) -> None:
        if const_expr(product.activations is not None):
            first, end = self._slabs(product)
            size = self.schedule.box_outer * self.schedule.box_inner * mma.SWIZZLE
            for _ in cutlass.range(product.tiles, unroll=1):
                for slab in nonempty_range(first, end):
                    with self.activations.acquire(size) as stage, cute.arch.elect_one():
                        corner = (*item.corner, product.activation_head, slab * mma.DEPTH)
                        product.activations.load(corner, stage.address, stage.barrier)

    def multiply(self) -> None:
        self._for_each_product(self._multiply)

    @cute.jit
    def _multiply(self, item: cutlass.Constexpr, product: cutlass.Constexpr) -> None:
        first, end = self._slabs(product)
        chained = product.activations is None
        full_chain = self.chain.wait() if const_expr(chained) else _NO_STAGE
        with full_chain as chain:
            for _ in cutlass.range(product.tiles, unroll=1):
                with self.accumulators.acquire() as accumulator:
                    for slab in nonempty_range(first, end):
                        activations = _NO_STAGE if const_expr(chained) else self.activations.wait()
                        with self.weights.wait() as weights, activations as stage:
                            tokens = _chain_slab(chain, slab) if const_expr(chained) else stage.address
                            mma.multiply(
                                accumulator.address,
                                mma.KMajor(weights.address),
                                mma.KMajor(tokens),
                                element_type(self.config.dtype),
                                m=product.rows,
                                n=self.schedule.n,
                                accumulate=slab > first,
                            )

    def finish(self) -> None:
        # An accumulator fills only after the activation loader's PDL wait, so the epilogue needs none of its own.
        self.operator.prefetch(self.first_item)
        self.operator.side_job()
        self._for_each_product(self._finish)
        if self.chain:
            self.chain.drain()  # the MMA issuer's last commit must land before the CTA exits

    @cute.jit
    def _finish(self, item: cutlass.Constexpr, product: cutlass.Constexpr) -> None:
        free_chain = self.chain.acquire() if const_expr(product.feeds_chain) else _NO_STAGE
        with free_chain as chain:
            for tile in cutlass.range(product.tiles, unroll=1):
                with self.accumulators.wait() as accumulator:
                    for first in nonempty_range(0, item.tokens, cluster.COLUMNS):
                        (part,) = tmem.load([accumulator.address + first], cluster.COLUMNS)
                        for column, values in self.reducer.reduce(part, product.rows):
                            if first + column < item.tokens:
                                self._finish_token(item, product, tile, first + column, values, chain)

    def _finish_token(
        self, item: Item, product: Product, tile: Int32, column: Int32, values: cutlass.Vector, chain: Stage
    ) -> None:
        row = cute.arch.lane_idx() * cluster.ROWS_PER_LANE
        feature = product.first_row + tile * product.rows + row
        result = product.finish(Piece(self.schedule.token(item, column), feature, values, row < product.rows))
        if product.feeds_chain:
            assert product.rows * product.tiles == budget.CHAIN_DEPTH
            slab, depth = divide(row, mma.DEPTH)
            store_shared(swizzled(_chain_slab(chain, slab), column, depth * 2, mma.SWIZZLE), result)


def _chain_slab(chain: Stage, slab: Int32) -> Int32:
    return chain.address + slab * budget.CHAIN_SLAB_BYTES
