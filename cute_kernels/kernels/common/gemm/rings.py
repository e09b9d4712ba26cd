"""Sets up the rings and the cluster's exchanges that a `GemmCta` has on either back end."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

import cutlass
from cutlass import Int32

from cute_kernels.kernels.common.gemm.config import (
    FACTOR_BYTES,
    MAX_STAGES,
    MERGED_SLABS,
    TABLES_BYTES,
    WEIGHT_STAGE_BYTES,
    GemmConfig,
    Input,
)
from cute_kernels.kernels.common.gemm.schedule import Schedule
from cute_kernels.pipelines.barriers import BarrierPool
from cute_kernels.pipelines.cluster import ClusterReducer, Mailboxes
from cute_kernels.pipelines.integers import divide
from cute_kernels.pipelines.parties import Party, Tma, Warps
from cute_kernels.pipelines.ring import Ring
from cute_kernels.pipelines.roles import GROUP_WARPS

# Four warps that face TMA or tcgen05 across a ring, and so make a proxy fence before they signal.
FENCED_WARPGROUP = Warps(GROUP_WARPS, shared=True)


@dataclass(frozen=True, kw_only=True)
class GemmRingBuilder:
    """Each method takes its barriers from the pool, or returns None if the config has no need."""

    config: GemmConfig
    schedule: Schedule
    smem: Mapping[str, Int32]
    pool: BarrierPool
    loader: Tma
    reader: Party  # of weights and activations
    token_stride: Int32  # bytes in a stage of activations

    def weights(self, by_warps: bool = False) -> Ring:
        """`by_warps` says that they are read by a warpgroup, though the activations are not."""
        sides = (Tma(), FENCED_WARPGROUP) if by_warps else (self.loader, self.reader)
        stages = self.config.weight_stages
        return Ring.create(self.pool, self.smem["weights"], WEIGHT_STAGE_BYTES, stages, *sides)

    def activations(self) -> Ring:
        producer: Party = FENCED_WARPGROUP
        consumer = self.reader
        if self.config.input is Input.LOADED:
            producer = self.loader
        elif isinstance(self.reader, Warps):
            # Neither side works in the async proxy, so neither needs its fence.
            producer = Warps(GROUP_WARPS)
            consumer = Warps(self.reader.count)
        if self.config.input is Input.MERGED:
            base = self.smem["activations"]
            stages = 1 if self.config.parks_weights else MERGED_SLABS
            return Ring.create(self.pool, base, self.token_stride, stages, producer, consumer)
        return self._ring_of_tokens("activations", self.token_stride, producer, consumer)

    def raw(self) -> Ring | None:
        if self.config.input is not Input.QUANTISED:
            return None
        stride = TABLES_BYTES + self.schedule.box_tokens * 2 * self.config.slab_channels
        return self._ring_of_tokens("raw", stride, Tma(), FENCED_WARPGROUP)

    def factors(self) -> Ring | None:
        stages = self.config.factor_stages
        if stages == 0:
            return None
        stride = self.config.tokens * FACTOR_BYTES
        input_warps = Warps(GROUP_WARPS)
        epilogue = Warps(GROUP_WARPS * self.config.epilogue_groups)
        return Ring.create(self.pool, self.smem["factors"], stride, stages, input_warps, epilogue)

    def reducer(self) -> ClusterReducer | None:
        config = self.config
        if config.split == 1:
            return None
        return ClusterReducer.create(
            self.pool, config.split, self.smem["inbox"], config.finished_columns, config.sides
        )

    def mailboxes(self) -> Mailboxes | None:
        config = self.config
        if config.shared.buffers["mailboxes"] == 0:
            return None
        address = self.smem["mailboxes"]
        return Mailboxes.create(self.pool, config.split, config.trading_lanes, address)

    def _ring_of_tokens(self, name: str, stride: Int32, producer: Party, consumer: Party) -> Ring:
        """A ring whose stages are counted at run time: fewer tokens make more of them."""
        fitting, _ = divide(self.config.shared.buffers[name], stride)
        stages = cutlass.min(fitting, MAX_STAGES)
        ring = Ring.create(self.pool, self.smem[name], stride, MAX_STAGES, producer, consumer)
        return dataclasses.replace(ring, stages=stages)
