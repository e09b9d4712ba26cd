"""Activations that TMA loads, and the input stage that each kind of them needs.

    activations               the input warps
    16-bit                    do nothing
    lacking 1/rms             give the epilogue each token's 1/rms
    8-bit codes               give it each token's scale, or that of each token and slab
    16-bit, for `QUANTISED`   normalise and quantise them

That last stage is in quantise_stage.py.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Float32, Int32

from cute_kernels.kernels.common.gemm.config import (
    FACTOR_BYTES,
    SLAB,
    TABLE_BYTES,
    TABLES_BYTES,
    GemmConfig,
    Input,
)
from cute_kernels.kernels.common.gemm.input_warps import (
    lanes_per_token,
    store_for_token,
    token_columns,
)
from cute_kernels.kernels.common.gemm.norm import Norm
from cute_kernels.kernels.common.gemm.parts import InputContext
from cute_kernels.kernels.common.gemm.peaks import PeakSource
from cute_kernels.kernels.common.gemm.quantise import Unquantised
from cute_kernels.kernels.common.gemm.quantise_stage import ChannelTable, QuantiseStage
from cute_kernels.kernels.common.gemm.schedule import Schedule
from cute_kernels.pipelines.loops import nonempty_range
from cute_kernels.pipelines.memory import TensorArgument, store_shared_if
from cute_kernels.pipelines.parties import Stage
from cute_kernels.pipelines.roles import thread_in_group
from cute_kernels.runtime.launch import TensorMap

_NO_SWIZZLE = 0


@dataclass(frozen=True)
class Activations:
    """A kernel argument. It holds torch tensors on the host, and their device forms in a kernel."""

    values: TensorArgument  # [outer, inner, head, depth], and a tensor map on the device
    # If they have 8 bits: [outer, inner, 1 or slab]. For an MMA, ue8m0 words: [slab / 4, token].
    scales: TensorArgument = None
    norm: Norm | None = None  # still to be applied: after the product, or before quantising

    # The rest is for a QUANTISED input. These two are [1, depth], and tensor maps on the device.
    gamma: TensorArgument = None  # the norm's
    smooth: TensorArgument = None
    # These three make a `PeakSource`.
    peaks: TensorArgument = None
    peak_count: Any = None
    rows: Unquantised | None = None

    def mapped(self, config: GemmConfig, schedule: Schedule) -> "Activations":
        """The same with tensor maps, for `Projection.tensor_maps`."""
        channels = config.slab_channels // config.tiles_per_slab
        box = (schedule.box_outer, schedule.box_inner, 1, channels)
        # Only the MMA needs a swizzle. The input warps read along a token's row.
        swizzle = SLAB if config.input is Input.LOADED else _NO_SWIZZLE
        return dataclasses.replace(
            self,
            values=TensorMap.of(self.values, box, swizzle),
            gamma=_table_map(self.gamma, config),
            smooth=_table_map(self.smooth, config),
        )

    def product_fields(self, config: GemmConfig) -> dict[str, Any]:
        """The fields of a `Product` that takes these activations."""
        has_stage = self.norm is not None or config.has_token_factors
        # Ahead of 16-bit weights, such a stage applies the whole norm and has no scale to pass on.
        leaves_no_factor = config.input is Input.QUANTISED and not config.multiplies_codes
        return {
            "activations": self,
            "activation_scales": self.scales,
            "stage": self._run_stage if has_stage else None,
            "has_factors": has_stage and not leaves_no_factor,
        }

    def stage_bytes(self, config: GemmConfig, schedule: Schedule) -> Int32:
        is_loaded = config.input is Input.LOADED
        row_bytes = config.tiles_per_slab * SLAB if is_loaded else 2 * config.slab_channels
        table_bytes = sum(config.slab_channels * table.item_bytes for table in self._tables)
        return schedule.box_tokens * row_bytes + table_bytes

    def prefetch(self, config: GemmConfig, corner: tuple[Int32, ...]) -> None:
        for box in _boxes(config, corner):
            self.values.prefetch_box(box)
        channel = corner[-1]
        for table in self._tables:
            table.source.prefetch_box((0, channel))

    def load(
        self, config: GemmConfig, schedule: Schedule, corner: tuple[Int32, ...], stage: Stage
    ) -> None:
        first_tile = stage.address + (0 if config.input is Input.LOADED else TABLES_BYTES)
        for i, box in enumerate(_boxes(config, corner)):
            self.values.load(box, first_tile + i * schedule.n * SLAB, stage.barrier, config.pair)
        channel = corner[-1]
        for table in self._tables:
            table.source.load((0, channel), stage.address + table.offset, stage.barrier)

    @property
    def _gamma_table(self) -> ChannelTable | None:
        if self.norm is None or self.gamma is None:
            return None
        # Wrapped weights may have a 16-bit gamma, which fills half of its place.
        return ChannelTable(self.gamma, offset=0, dtype=self.norm.gamma.dtype)

    @property
    def _smooth_table(self) -> ChannelTable | None:
        if self.smooth is None:
            return None
        return ChannelTable(self.smooth, offset=TABLE_BYTES, dtype=Float32)

    @property
    def _tables(self) -> list[ChannelTable]:
        return [table for table in (self._gamma_table, self._smooth_table) if table is not None]

    def _run_stage(self, context: InputContext) -> None:
        if context.config.input is Input.QUANTISED:
            stage = QuantiseStage(
                context=context,
                norm=self.norm,
                gamma=self._gamma_table,
                smooth=self._smooth_table,
                peaks=PeakSource(self.peaks, self.peak_count, self.rows),
            )
            stage.run()
        elif context.config.scales_each_slab and not context.config.pair:
            self._pass_on_block_scales(context)
        else:
            self._pass_on_token_factors(context)

    def _pass_on_token_factors(self, context: InputContext) -> None:
        item = context.item
        with context.factors.acquire() as factors:
            for column, source in token_columns(context):
                if self.norm is not None:
                    factor = self.norm.factor(item.token + source, lanes_per_token(context.config))
                else:
                    outer, inner = item.place(source)
                    factor = self.scales.load((outer, inner, 0))
                store_for_token(context, factors.address, column, factor)

    def _pass_on_block_scales(self, context: InputContext) -> None:
        """Fill a stage of factors for each slab, with a thread for each token."""
        thread = thread_in_group()
        column = cutlass.min(thread, context.item.tokens - 1)
        scales = self.scales.part(context.item.place(column))
        for slab in nonempty_range(context.first, context.end):
            scale = scales.load((slab,))  # ahead of the wait for a stage, which then hides it
            with context.factors.acquire() as factors:
                store_shared_if(column == thread, factors.address + column * FACTOR_BYTES, scale)


def _boxes(config: GemmConfig, corner: tuple[Int32, ...]) -> list[tuple[Int32, ...]]:
    """The corner of each of a slab's tiles. A box is no wider than its swizzle."""
    *place, channel = corner
    step = config.slab_channels // config.tiles_per_slab
    return [(*place, channel + i * step) for i in range(config.tiles_per_slab)]


def _table_map(table: TensorArgument, config: GemmConfig) -> TensorMap | None:
    if table is None:
        return None
    return TensorMap.of(table, (1, config.slab_channels), _NO_SWIZZLE, constant=True)
