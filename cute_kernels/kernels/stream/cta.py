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
from pipelines import mma
from pipelines.barriers import BarrierPool
from pipelines.cluster import ClusterReducer, Mailboxes
from pipelines.integers import ceil_divide, divide
from pipelines.loops import nonempty_range
from pipelines.ring import Mma, Party, Ring, Stage, Tma, Warps
from pipelines.roles import GROUP_WARPS, group_in_cta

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
    chain: int = 0  # which of a pair's two chained tiles it takes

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
    chains: list[Ring]  # one for each unit of an item, if a product is chained
    raw: Any  # these five are None where the config has no use for them
    factors: Any
    widened: Any
    reducer: Any
    mailboxes: Any

    @classmethod
    def set_up(cls, config: StreamConfig, operator: Operator, at: Mapping[str, Int32], columns: Int32) -> "Cta":
        pool, schedule, sizes = BarrierPool(at["barriers"]), operator.schedule, config.shared.buffers
        spare = columns + config.accumulator_stages * config.accumulator_columns
        pair: dict[str, Any] = {"pair": config.pair, "leader": _place(config)[0] * config.sides}
        loader, issuer, shared_warps = Tma(**pair), Mma(**pair), Warps(GROUP_WARPS, shared=True)
        epilogue = partial(Warps, GROUP_WARPS * config.sides)
        reader = shared_warps if config.widened else issuer

        def ring(base: Int32, stride: int, stages: int, producer: Party, consumer: Party) -> Any:
            return Ring.create(pool, base, stride, stages, producer, consumer) if stages else None

        def token_ring(name: str, stride: Int32, producer: Party, consumer: Party) -> Any:
            """Fewer tokens make more stages."""
            if not sizes[name]:
                return None
            stages = cutlass.min(divide(sizes[name], stride)[0], budget.MAX_STAGES)
            return dataclasses.replace(ring(at[name], stride, budget.MAX_STAGES, producer, consumer), stages=stages)

        # A pair's MMA reads 128 rows of activations, however few there are.
        tile_bytes = config.tile_bytes if config.pair else schedule.n * SLAB
        chains = [at["chain"] + i * config.chain_bytes for i in range(config.sides) if config.chain_depth]
        reducer = partial(ClusterReducer.create, pool, config.split, at["inbox"], config.exchanged, config.sides)
        cta = cls(
            config,
            operator,
            at,
            spare,
            ring(at["weights"], budget.WEIGHT_STAGE_BYTES, config.weight_stages, loader, reader),
            token_ring("activations", tile_bytes, loader if config.input is Input.LOADED else shared_warps, reader),
            ring(columns, config.accumulator_columns, config.accumulator_stages, issuer, epilogue(tmem=True, **pair)),
            [ring(chain, 0, 1, Warps(GROUP_WARPS, shared=True, **pair), issuer) for chain in chains],
            token_ring("raw", budget.TABLES_BYTES + schedule.box_tokens * 2 * SLAB, Tma(), shared_warps),
            ring(at["factors"], config.tokens * 4, config.factor_stages, Warps(GROUP_WARPS), epilogue()),
            ring(
                spare,
                budget.WIDENED_COLUMNS,
                budget.WIDENED_STAGES * config.widened,
                epilogue(shared=True, tmem=True),
                issuer,
            ),
            reducer() if config.split > 1 else None,
            Mailboxes.create(pool, config.split, config.trading_lanes, at["mail"]) if sizes["mail"] else None,
        )
        pool.publish(config.cluster)
        if config.input is Input.COMPUTED:  # a stage for each slab, so that the input stays in place from item to item
            (share,) = cta.first_shares(0)
            activations = dataclasses.replace(cta.activations, stages=share.end - share.first)
            return dataclasses.replace(cta, activations=activations)
        return cta

    @property
    def side(self) -> int | Int32:
        """Which CTA of a pair this is. It loads that unit of an item, and that tile of tokens."""
        return _place(self.config)[1]

    @property
    def group(self) -> int | Int32:
        """Which epilogue group this is. It finishes that side's half of an accumulator's columns."""
        return group_in_cta() if self.config.pair else 0

    def shares(self, side: int | Int32) -> Iterator[Share]:
        """Every role walks the same products in the same order, which is what keeps the rings in step.

        In a pair, `side` picks the half of the MMA's N: a unit, or for a chained product a tile of tokens.
        """
        schedule = self.operator.schedule
        for index in nonempty_range(schedule.first_item(self.config.cluster), schedule.items, schedule.clusters):
            yield from self.shares_of(index, side)

    def first_shares(self, side: int | Int32) -> list[Share]:
        return list(self.shares_of(self.operator.schedule.first_item(self.config.cluster), side))

    def shares_of(self, index: Int32, side: int | Int32) -> Iterator[Share]:
        config, schedule, (part, own_side) = self.config, self.operator.schedule, _place(self.config)
        item = schedule.quarter(index, side, own_side) if config.pair else schedule.item(index)
        groups: list[list[Product]] = []
        for product in self.operator.products(item.unit):
            if product.joins and config.runs_side_by_side:
                groups[-1].append(product)
            elif not product.chained:
                groups.append([product])
        for products in groups:
            slabs = ceil_divide(products[0].depth, SLAB // config.weights.itemsize)
            first, end = (divide(slabs * (part + i), config.split)[0] for i in range(2))
            yield Share(item, products, config.weights, 0, products[0].tiles, first, end)
        for chain in range(len(self.chains)):
            item = schedule.quarter(index, chain, side) if config.pair else item
            *_, product = self.operator.products(item.unit)
            assert product.chained and product.tiles % config.cluster == 0
            tiles, slabs = product.tiles // config.cluster, ceil_divide(product.depth, mma.DEPTH)
            first_tile = (part * config.sides + own_side) * tiles
            yield Share(item, [product], config.dtype, first_tile, tiles, Int32(0), slabs, chain)

    def chain_slab(self, chain: Stage, slab: Int32) -> Int32:
        return chain.address + slab * self.config.tile_bytes

    def widened_tokens(self, stage: Stage, half: int | Int32) -> Int32:
        """The activations that go with a stage of widened weights, as two tiles of 64 channels."""
        index = divide(stage.address - self.spare_columns, budget.WIDENED_COLUMNS)[0]
        return self.at["widened"] + (2 * index + half) * self.config.tile_bytes


def _place(config: StreamConfig) -> tuple[int | Int32, int | Int32]:
    """This CTA's part of the depth, and its side of a pair."""
    part, side = divide(cute.arch.block_idx_in_cluster(), config.sides)
    return part if config.split > 1 else 0, side if config.pair else 0
