"""Writes one token's row of an MLA cache from a warp's registers, quantising it if the cache has scales."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Float32, Int32, Int64, Numeric, Vector, const_expr, select_

from cute_kernels.reference.cache import GROUP, LARGEST, MIN_POW2_SCALE, ROPE
from pipelines.integers import divide
from pipelines.memory import TensorArgument
from pipelines.quantise import largest_magnitude, quantise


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
        scale = largest_magnitude(values.to_elements(), 32) / LARGEST[torch.float8_e4m3fn]
        bits = cute.arch.fmax(scale, MIN_POW2_SCALE).bitcast(Int32)
        pow2 = ((bits + 0x7FFFFF) & 0x7F800000).bitcast(Float32)  # any mantissa bit carries into the exponent
        scale = Float32(select_(self.pow2_scales != 0, pow2, scale))
        if cute.arch.lane_idx() == 0:
            self.scale.store((*row, group), scale)
        return quantise(values, scale, torch.float8_e4m3fn)
