"""The rings that take K, or V, from the loader through the converters to the MMA."""

from dataclasses import dataclass, replace
from typing import Self

from cutlass import Int32

from cute_kernels.kernels.common.loader import CacheSource, LoadMethod
from cute_kernels.kernels.sm100.prefill.config import CONVERTER_WARPS, KvStages
from cute_kernels.kernels.sm100.prefill.tiling import PartTiling
from cute_kernels.pipelines.barriers import BarrierPool
from cute_kernels.pipelines.memory import TensorArgument
from cute_kernels.pipelines.parties import Tma, Warps
from cute_kernels.pipelines.ring import Relay, Ring
from cute_kernels.pipelines.sm100.parties import Mma


@dataclass(frozen=True)
class KvTensors:
    """K or V in global memory."""

    cache: CacheSource
    # It has at most one of these.
    scales: TensorArgument = None  # fp32 [page, row, head, group], if each key has its own
    block_scales: TensorArgument = None  # see block_scales.py
    interleaved_scales: TensorArgument = None

    def mapped(self, tiling: PartTiling, box_rows: Int32) -> "KvTensors":
        """Describe the cache to TMA, in boxes as wide as a block."""
        cache = self.cache.mapped(LoadMethod.BOXES, box_rows, tiling.raw_row_bytes)
        return replace(self, cache=cache)


@dataclass(frozen=True)
class KvPipeline:
    """A stage of each ring is one panel."""

    tiling: PartTiling
    to_load: Ring  # the loader acquires this one,
    to_convert: Ring  # the converters wait for this,
    to_multiply: Ring  # and the issuer for this

    @classmethod
    def create(
        cls, pool: BarrierPool, tiling: PartTiling, stages: KvStages, raw: Int32, converted: Int32
    ) -> Self:
        """`raw` and `converted` are the addresses of the two buffers."""
        converters = Warps(CONVERTER_WARPS, shared=True, pair=True)
        issuer = Mma(pair=True)
        size = tiling.panel_bytes
        if not stages.raw:
            # The panel stays where TMA wrote it. The converters put zeros over V's rows that are
            # not keys, and tell the leader that this CTA's half is ready.
            relay = Relay.create(pool, converted, size, stages.converted, Tma(), converters, issuer)
            return cls(tiling, relay.to_fill, relay.to_pass, relay.to_use)

        readers = Warps(CONVERTER_WARPS, shared=True)
        raw_ring = Ring.create(pool, raw, tiling.raw_panel_bytes, stages.raw, Tma(), readers)
        panels = Ring.create(pool, converted, size, stages.converted, converters, issuer)
        return cls(tiling, to_load=raw_ring, to_convert=raw_ring, to_multiply=panels)
