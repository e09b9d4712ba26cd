"""What an operator plugs into the template: products, each with an input stage and an epilogue.

    hook                          runs on                                       gets
    Operator.prefetch             the epilogue warps, before the PDL wait       the first `Item`
    Product.stage                 the four input warps, once a tile             an `InputContext`
    Product.prepare               each epilogue thread, ahead of the result     its feature
    Product.prepare_tokens        the same, ahead of each run of tokens         those too
    Product.finish                each epilogue thread                          a `FeatureRow`
    Product.finish_row            the same, in a CTA pair                       a `TokenRow`
    Operator.after_activations    their loader, after its last load
    Operator.after_input_stages   the input warps, after their last stage
    Operator.spare_warp_role      one spare warp

A product without `finish` leaves its result in shared memory, in 16 bits. That is the *chained
tile*, which the item's last product takes as its activations.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Numeric, Vector, if_generate, select_

from cute_kernels.kernels.common.gemm.block_scales import BlockScales, ScaleRow
from cute_kernels.kernels.common.gemm.config import GemmConfig
from cute_kernels.kernels.common.gemm.schedule import Item, Schedule
from cute_kernels.pipelines.barriers import NamedBarrier
from cute_kernels.pipelines.cluster import Mailboxes
from cute_kernels.pipelines.memory import SECTOR_BYTES, GlobalTensor
from cute_kernels.pipelines.parties import Stage
from cute_kernels.pipelines.reduce import Combine, scatter_over_lanes
from cute_kernels.pipelines.ring import Ring
from cute_kernels.pipelines.roles import GROUP_WARPS, warp_in_group
from cute_kernels.pipelines.tma import TmaMap


class ActivationSource(Protocol):
    """What the activation loader needs of a product's input. inputs.py has `Activations`.

    A `corner` is the [outer, inner, head, depth] at which one slab of a tile of tokens starts.
    """

    def stage_bytes(self, config: GemmConfig, schedule: Schedule) -> Int32:
        """The bytes that one `load` brings."""

    def prefetch(self, config: GemmConfig, corner: tuple[Int32, ...]) -> None: ...

    def load(
        self, config: GemmConfig, schedule: Schedule, corner: tuple[Int32, ...], stage: Stage
    ) -> None: ...


@dataclass(frozen=True, kw_only=True)
class InputContext:
    """What an input stage gets for one tile. The four input warps run it, after the PDL wait."""

    config: GemmConfig
    item: Item
    first: Int32  # this CTA's first slab
    end: Int32  # and the one after its last
    # To take from, if the input is QUANTISED: a slab's tables, then each token's 16-bit values.
    raw: Ring
    # To fill for each slab, unless the input is LOADED: one swizzled row of 128 bytes a token.
    activations: Ring
    # To fill if the product has factors, once or for each block: one fp32 a token.
    factors: Ring
    row_stats: Int32  # shared memory for two fp32 values a token, if the input is QUANTISED
    scratch: Int32  # the operator's own shared memory
    barrier: NamedBarrier  # of the input warps
    mailboxes: Mailboxes  # to the other CTAs of a split, unless the input is LOADED


@dataclass(frozen=True, kw_only=True)
class FeatureRow:
    """What one epilogue thread holds: one feature of some neighbouring tokens.

    All 128 threads finish the same tokens together.
    """

    feature: Int32
    live: Boolean  # whether the feature exists
    token: Int32  # the first
    # How many of the values belong to a token. It may be negative, or more than there are.
    count: Int32
    # In fp32, with the scales applied. An int8 product without scales leaves its int32 sums.
    values: list[Numeric]
    prepared: Any  # what the product's `prepare` returned
    for_tokens: Any  # and its `prepare_tokens`
    scratch: Int32  # the operator's own shared memory
    barrier: NamedBarrier  # of the epilogue warps

    def store(self, out: GlobalTensor, index: Sequence[Int32], values: Sequence[Numeric]) -> None:
        """Write out[token, *index] for each token. The values have its type already."""
        count = Int32(select_(self.live, self.count, 0))
        out.store_column((self.token, *index), values, count)

    def store_partials(
        self, out: GlobalTensor, unit: Int32, values: Sequence[Float32], combine: Combine
    ) -> None:
        """Combine each token's values over a warp's features, into out[token, 4 · unit + warp]."""
        lane = cute.arch.lane_idx()
        total = scatter_over_lanes(values, combine)  # lane i gets that of token i
        token = self.token + lane
        column = unit * GROUP_WARPS + warp_in_group()
        has_token = (lane < self.count) & (lane < len(values))
        out.store_bits_if(has_token, (token, column), total)


@dataclass(frozen=True)
class Strip:
    """Some neighbouring features of one token."""

    feature: Int32  # the first. It may be past the last, but then so are the others
    # Returns them in fp32, summed and scaled. Call it once, after starting loads that it can hide.
    values: Callable[[], Vector]


@dataclass(frozen=True, kw_only=True)
class TokenRow:
    """What one epilogue thread holds in a pair: one token, against a tile of weights."""

    token: Int32
    live: Boolean  # whether the result is wanted. The token exists either way
    part: int | Int32  # this CTA's rank in a split, where each finishes its own features
    # A run-time loop over the tile. It takes the features of a step, which a split shares out.
    strips: Callable[[int], Iterator[Strip]]
    prepared: Any = None  # from `Product.prepare_row`, if that was called

    def store(
        self,
        out: GlobalTensor,
        index: Sequence[Int32],
        values: Vector,
        wanted: bool | Boolean = True,
    ) -> None:
        """Write out[token, *index] and on: up to 32 bytes of its type, aligned to their size."""
        at = (self.token, *index)
        is_wanted = self.live & wanted
        if values.numel() * values.dtype.width == 8 * SECTOR_BYTES:
            if_generate(is_wanted, partial(out.store_sector, at, values.bitcast(Int32)))
        else:
            if_generate(is_wanted, partial(out.store, at, values))


@dataclass(frozen=True)
class Product:
    """`tiles` tiles of `rows` rows of weights[head], from `first_row` on, times activationsᵀ."""

    weights: TmaMap  # [head, feature, depth]
    activations: ActivationSource | None  # None if TMA does not load them
    depth: int | Int32
    rows: int | Int32
    # The epilogue. Without one, the result becomes the chained tile.
    finish: Callable[[FeatureRow], None] | None

    head: int | Int32 = 0
    activation_head: int | Int32 = 0
    first_row: int | Int32 = 0
    tiles: int = 1
    features: int | Int32 = 2**31 - 1  # of a head, if the last tile may overhang them

    stage: Callable[[InputContext], None] | None = None  # the input stage
    has_factors: bool = False  # whether that stage gives each token a factor for its result

    scales: GlobalTensor | BlockScales | None = None  # of 8-bit weights. A tensor has one a row
    first_scale: int | Int32 = 0  # the row that belongs to the head's feature 0

    activation_scales: GlobalTensor | None = None  # of 8-bit activations, as `Activations` has them

    # Takes a feature and whether it exists, and loads what `finish` will need for it.
    prepare: Callable[[Int32, Boolean], Any] | None = None
    # The same for a feature, a first token and a count. A cluster's exchange hides these loads.
    prepare_tokens: Callable[[Int32, Int32, int], Any] | None = None
    # Stands in for `finish` in a pair, unless the product is chained.
    finish_row: Callable[[TokenRow], None] | None = None
    # Takes a token, and starts loads for `finish_row`. It is called only where the epilogue has the
    # slabs to add up first, and the strips are then unrolled.
    prepare_row: Callable[[Int32], Any] | None = None
    # Whether it may share the previous product's input stage and pass. Both must have one tile.
    joins: bool = False
    # Whether its activations are the chained tile. It comes last, and its weights have 16 bits.
    chained: bool = False

    def block_of(self, feature: Int32) -> Int32:
        """The row of block scales that a feature has. One past the last gets the last one's."""
        assert isinstance(self.scales, BlockScales)
        return (self.first_scale + cutlass.min(feature, self.features - 1)) >> self.scales.shift

    def scales_of(self, feature: Int32) -> ScaleRow:
        assert isinstance(self.scales, BlockScales)
        return self.scales.row(self.block_of(feature))


class Operator(ABC):
    """An operator on the device: a frozen dataclass of the kernel's parameters."""

    schedule: Schedule

    @abstractmethod
    def products(self, unit: Int32) -> list[Product]:
        """The products of one item, in order. Every role calls this, so it must load nothing."""

    def prefetch(self, item: Item) -> None:  # noqa: B027
        """Ask L2 for what will be loaded later, and would then queue behind the weights."""

    def after_activations(self) -> None:  # noqa: B027
        """More work for the warp that has loaded them. It must make its own PDL wait."""

    def after_input_stages(self) -> None:  # noqa: B027
        """More work for the input warps. If no product has a stage, they have made no PDL wait."""

    def spare_warp_role(self) -> None:  # noqa: B027
        """Light work for one spare warp, which must make its own PDL wait."""
