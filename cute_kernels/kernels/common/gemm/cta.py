"""What the roles of one CTA share: the rings, and the walk over its products."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Int32

from cute_kernels.kernels.common.gemm.config import CHAIN_SLAB, SLAB, GemmConfig, Input
from cute_kernels.kernels.common.gemm.parts import Operator, Product
from cute_kernels.kernels.common.gemm.schedule import Item
from cute_kernels.pipelines.barriers import BarrierPool
from cute_kernels.pipelines.integers import ceil_div, divide
from cute_kernels.pipelines.loops import nonempty_range
from cute_kernels.pipelines.ring import Ring
from cute_kernels.pipelines.roles import group_in_cta


class WeightTile(NamedTuple):
    product: Product
    first_row: Int32


class ClusterPlace(NamedTuple):
    """Where this CTA is in its cluster. Each is a plain 0 where there is only one."""

    split_rank: int | Int32
    side: int | Int32  # of a pair

    @classmethod
    def of(cls, config: GemmConfig) -> "ClusterPlace":
        split_rank, side = divide(cute.arch.block_idx_in_cluster(), config.sides)
        return cls(split_rank if config.split > 1 else 0, side if config.pair else 0)


@dataclass(frozen=True, kw_only=True)
class CtaWork:
    """The tiles and slabs that one CTA takes of a product, or of several that are joined.

    A cluster splits the depth. But every CTA has the whole of a chained tile, so for the product
    that takes it, the cluster shares out the tiles of weights.
    """

    item: Item
    products: list[Product]
    weight_type: torch.dtype
    first_tile: int | Int32
    tiles: int
    first_slab: Int32
    end_slab: Int32  # the launcher makes sure that every CTA has a slab
    chain: int = 0  # which of a pair's two chained tiles it takes

    @property
    def product(self) -> Product:
        """The one whose activations and input stage they all use."""
        return self.products[0]

    @property
    def slab_channels(self) -> int:
        return SLAB // self.weight_type.itemsize

    def tiles_of_pass(self, index: int | Int32) -> list[WeightTile]:
        """One tile of each product."""
        return [
            WeightTile(each, Int32(each.first_row + (self.first_tile + index) * each.rows))
            for each in self.products
        ]

    def passes(self) -> Iterator[list[WeightTile]]:
        """A run-time loop over the tiles. A pass is one mainloop: it goes over the slabs once."""
        indices = nonempty_range(0, self.tiles) if self.tiles > 1 else [0]
        for index in indices:
            yield self.tiles_of_pass(index)

    def slabs(self) -> Iterator[Int32]:
        return nonempty_range(self.first_slab, self.end_slab)

    def slab_after(self, slab: Int32) -> Int32:
        """The next slab, for a load that runs ahead. After the last, it is the last again."""
        return cutlass.min(slab + 1, self.end_slab - 1)


@dataclass(frozen=True, kw_only=True)
class GemmCta:
    config: GemmConfig
    operator: Operator
    smem: Mapping[str, Int32]  # the address of each buffer of `config.shared`
    weights: Ring
    activations: Ring
    # These are None where the config has no use for them.
    raw: Any  # a Ring
    factors: Any  # a Ring
    reducer: Any  # a ClusterReducer
    mailboxes: Any  # Mailboxes

    def publish(self, pool: BarrierPool) -> Self:
        """End the set-up, and return the CTA that the roles get."""
        pool.publish(self.config.cluster)
        if self.config.input is not Input.COMPUTED:
            return self
        # With exactly a stage for each slab, the input stays in place from item to item.
        (work,) = self.first_item_work(side=0)
        slabs = work.end_slab - work.first_slab
        activations = dataclasses.replace(self.activations, stages=slabs)
        return dataclasses.replace(self, activations=activations)

    @property
    def side(self) -> int | Int32:
        """Which CTA of a pair this is. It loads that unit of an item, and that tile of tokens."""
        return ClusterPlace.of(self.config).side

    @property
    def epilogue_group(self) -> int | Int32:
        """Which epilogue warpgroup of a pair this is. It finishes that side's half of a result."""
        return group_in_cta() if self.config.pair else 0

    @property
    def column_group(self) -> int | Int32:
        """Which epilogue warpgroup of a lone CTA this is."""
        return group_in_cta() if self.config.column_groups > 1 else 0

    def all_work(self, side: int | Int32) -> Iterator[CtaWork]:
        """A run-time loop over the CTA's items, unrolled over the products of each.

        Every role makes this same walk, which is what keeps the rings in step. In a pair, `side`
        picks a half of the MMA's N: a unit if the tokens are on M, and otherwise a tile of them.
        """
        schedule = self.operator.schedule
        first = schedule.first_item(self.config.cluster)
        has_one_item = self.config.input is Input.MERGED
        for index in (
            [first] if has_one_item else nonempty_range(first, schedule.items, schedule.clusters)
        ):
            yield from self.item_work(index, side)

    def first_item_work(self, side: int | Int32) -> list[CtaWork]:
        first = self.operator.schedule.first_item(self.config.cluster)
        return list(self.item_work(first, side))

    def item_work(self, index: Int32, side: int | Int32) -> Iterator[CtaWork]:
        schedule = self.operator.schedule
        place = ClusterPlace.of(self.config)
        if self.config.tokens_on_m:
            item = schedule.quarter(index, unit_side=side, tile_side=place.side)
        elif self.config.pair:
            item = schedule.quarter(index, unit_side=place.side, tile_side=side)
        else:
            item = schedule.item(index)
        for products in self._joined_products(item):
            yield self._part_of_depth(item, products, place)

        # In a pair, a CTA's chained tiles are its own tokens, for each of the item's two units.
        for chain in range(self.config.chains):
            if self.config.pair:
                item = schedule.quarter(index, unit_side=chain, tile_side=side)
            yield self._part_of_chained_tiles(item, chain, place)

    def chain_slab(self, chained_tile: Int32, slab: Int32) -> Int32:
        """The address of a slab of a chained tile."""
        return chained_tile + slab * self.config.tile_bytes

    def _joined_products(self, item: Item) -> list[list[Product]]:
        """The products that are not chained, in groups that share a pass."""
        groups: list[list[Product]] = []
        for product in self.operator.products(item.unit):
            if product.joins and self.config.can_join_products:
                groups[-1].append(product)
            elif not product.chained:
                groups.append([product])
        return groups

    def _part_of_depth(self, item: Item, products: list[Product], place: ClusterPlace) -> CtaWork:
        config = self.config
        slabs = ceil_div(products[0].depth, config.slab_channels)
        first_slab, _ = divide(slabs * place.split_rank, config.split)
        end_slab, _ = divide(slabs * (place.split_rank + 1), config.split)
        return CtaWork(
            item=item,
            products=products,
            weight_type=config.weights,
            first_tile=0,
            tiles=products[0].tiles,
            first_slab=first_slab,
            end_slab=end_slab,
        )

    def _part_of_chained_tiles(self, item: Item, chain: int, place: ClusterPlace) -> CtaWork:
        config = self.config
        product = self.operator.products(item.unit)[-1]
        assert product.chained and product.tiles % config.cluster == 0
        tiles = product.tiles // config.cluster
        slabs = ceil_div(product.depth, CHAIN_SLAB)
        rank = place.split_rank * config.sides + place.side
        return CtaWork(
            item=item,
            products=[product],
            weight_type=config.dtype,
            first_tile=rank * tiles,
            tiles=tiles,
            first_slab=Int32(0),
            end_slab=slabs,
            chain=chain,
        )
