"""What the roles of one CTA share: the rings, and the walk over its products."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Int32

from cute_kernels.kernels.stream import config as budget
from cute_kernels.kernels.stream.config import SLAB, Input, StreamConfig
from cute_kernels.kernels.stream.parts import Operator, Product
from cute_kernels.kernels.stream.schedule import Item
from pipelines.barriers import BarrierPool
from pipelines.cluster import ClusterReducer
from pipelines.integers import ceil_divide, divide
from pipelines.loops import nonempty_range
from pipelines.ring import Mma, Party, Ring, Stage, Tma, Warps
from pipelines.roles import GROUP_WARPS

Tile = tuple[Product, Int32]  # with its first row


@dataclass(frozen=True)
class Share:
    """A CTA's part of one product, or of several side by side.

    A cluster splits the depth, or the tiles of a product that is chained.
    """

    item: Item
    products: list[Product]
    stored: torch.dtype  # the weights' type
    first_tile: int | Int32
    tiles: int
    first: Int32  # slabs. The launcher makes sure that there is one
    end: Int32

    @property
    def product(self) -> Product:
        """The one whose activations and input stage they all use."""
        return self.products[0]

    def tiles_at(self, index: int | Int32) -> list[Tile]:
        return [(each, Int32(each.first_row + (self.first_tile + index) * each.rows)) for each in self.products]

    def passes(self) -> Iterator[list[Tile]]:
        """Each goes over the slabs once."""
        return map(self.tiles_at, nonempty_range(0, self.tiles) if self.tiles > 1 else [0])

    def slabs(self) -> Iterator[Int32]:
        return nonempty_range(self.first, self.end)


@dataclass(frozen=True)
class Cta:
    config: StreamConfig
    operator: Operator
    at: Mapping[str, Int32]
    spare_columns: Int32  # the TMEM that follows the accumulators
    weights: Ring
    activations: Ring
    accumulators: Ring
    raw: Any  # these five are None where the config has no use for them
    factors: Any
    chain: Any
    widened: Any
    reducer: Any

    @classmethod
    def set_up(cls, config: StreamConfig, operator: Operator, at: Mapping[str, Int32], columns: Int32) -> "Cta":
        pool, schedule, sizes = BarrierPool(at["barriers"]), operator.schedule, config.shared.buffers
        spare = columns + config.accumulator_stages * config.tokens
        shared_warps, epilogue = Warps(GROUP_WARPS, shared=True), partial(Warps, GROUP_WARPS * config.epilogue_groups)
        reader = shared_warps if config.widened else Mma()

        def ring(base: Int32, stride: int, stages: int, producer: Party, consumer: Party) -> Any:
            return Ring.create(pool, base, stride, stages, producer, consumer) if stages else None

        def token_ring(name: str, stride: Int32, producer: Party, consumer: Party) -> Any:
            """Fewer tokens make more stages."""
            if not sizes[name]:
                return None
            stages = cutlass.min(divide(sizes[name], stride)[0], budget.MAX_STAGES)
            return dataclasses.replace(ring(at[name], stride, budget.MAX_STAGES, producer, consumer), stages=stages)

        cta = cls(
            config,
            operator,
            at,
            spare,
            ring(at["weights"], budget.WEIGHT_STAGE_BYTES, config.weight_stages, Tma(), reader),
            token_ring(
                "activations", schedule.n * SLAB, Tma() if config.input is Input.LOADED else shared_warps, reader
            ),
            ring(columns, config.tokens, config.accumulator_stages, Mma(), epilogue(tmem=True)),
            token_ring("raw", budget.SMOOTH_BYTES + schedule.box_tokens * 2 * SLAB, Tma(), shared_warps),
            ring(at["factors"], config.tokens * 4, config.factor_stages, Warps(GROUP_WARPS), epilogue()),
            ring(at["chain"], 0, int(config.chain_depth > 0), epilogue(shared=True), Mma()),
            ring(
                spare,
                budget.WIDENED_COLUMNS,
                budget.WIDENED_STAGES * config.widened,
                epilogue(shared=True, tmem=True),
                Mma(),
            ),
            ClusterReducer.create(pool, config.split, at["inbox"]) if config.split > 1 else None,
        )
        pool.publish(config.split)
        return cta

    @property
    def first_item(self) -> Item:
        schedule = self.operator.schedule
        return schedule.item(schedule.first_item(self.config.split))

    def shares(self) -> Iterator[Share]:
        """Every role walks the same products in the same order, which is what keeps the rings in step."""
        schedule = self.operator.schedule
        for index in nonempty_range(schedule.first_item(self.config.split), schedule.items, schedule.clusters):
            yield from self.shares_of(schedule.item(index))

    def shares_of(self, item: Item) -> Iterator[Share]:
        split = self.config.split
        rank = cute.arch.block_idx_in_cluster() if split > 1 else 0
        groups: list[list[Product]] = []
        for product in self.operator.products(item.unit):
            if product.joins and self.config.runs_side_by_side:
                groups[-1].append(product)
            else:
                groups.append([product])
        for products in groups:
            product = products[0]
            stored = self.config.dtype if product.chained else self.config.weights
            slabs = ceil_divide(product.depth, SLAB // stored.itemsize)
            if product.chained:
                assert product.tiles % split == 0
                tiles = product.tiles // split
                yield Share(item, products, stored, rank * tiles, tiles, Int32(0), slabs)
            else:
                first, end = (divide(slabs * (rank + i), split)[0] for i in range(2))
                yield Share(item, products, stored, 0, product.tiles, first, end)

    def chain_slab(self, chain: Stage, slab: Int32) -> Int32:
        return chain.address + slab * self.config.tile_bytes

    def widened_tokens(self, stage: Stage, half: int | Int32) -> Int32:
        """The activations that go with a stage of widened weights, as two tiles of 64 channels."""
        index = divide(stage.address - self.spare_columns, budget.WIDENED_COLUMNS)[0]
        return self.at["widened"] + (2 * index + half) * self.config.tile_bytes
