"""Writes one token's row of an MLA cache from a warp's registers, quantising it if the cache has scales."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, Numeric, Vector, const_expr, select_

from cute_kernels.reference.cache import GROUP, MIN_POW2_SCALE, ROPE
from pipelines.convert import E4M3_MAX, narrow_to_e4m3
from pipelines.integers import divide
from pipelines.memory import TensorArgument
from pipelines.reduce import warp_max


@dataclass(frozen=True)
class MlaCacheWriter:
    latent: TensorArgument  # [pages, page, 512]: 16-bit, or the bytes of e4m3 values
    rope: TensorArgument  # [pages, page, 64]
    scale: TensorArgument  # [pages, page, 4], or None
    page_size: Int32
    slots: Int32  # in the pool
    pow2_scales: Int32

    @cute.jit
    def write(self, slot: Numeric, latent: cutlass.Constexpr, rope: cutlass.Constexpr) -> None:
        """Each lane brings four neighbouring values of every group, and rotary values `lane` and `32 + lane`."""
        lane = cute.arch.lane_idx()
        if (slot >= 0) & (Int64(slot) < Int64(self.slots)):
            row = divide(Int32(slot), self.page_size)
            for group in cutlass.range_constexpr(len(latent)):
                values = latent[group]
                if const_expr(self.scale is not None):
                    values = self._quantise(row, group, values.to(Float32))
                self.latent.store((*row, group * GROUP + lane * 4), values)
            for half in cutlass.range_constexpr(2):
                self.rope.store((*row, half * ROPE // 2 + lane), rope[half].to(Float32))

    @cute.jit
    def _quantise(self, row: cutlass.Constexpr, group: int, values: Vector) -> Vector:
        scale = warp_max(cute.math.absf(values).reduce("max")) / E4M3_MAX
        bits = cute.arch.fmax(scale, MIN_POW2_SCALE).bitcast(Int32)
        pow2 = ((bits + 0x7FFFFF) & 0x7F800000).bitcast(Float32)  # any mantissa bit carries into the exponent
        scale = Float32(select_(self.pow2_scales != 0, pow2, scale))
        if cute.arch.lane_idx() == 0:
            self.scale.store((*row, group), scale)
        return narrow_to_e4m3(values / Float32(select_(scale == 0, 1.0, scale)))
