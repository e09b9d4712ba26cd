"""The arithmetic of quantising activations: from a token's values to its 8-bit codes.

A NaN or an infinity reaches its token's scale, so that token's result is not finite, and no other.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Float32, Int32, Uint8, Vector, select_

from cute_kernels.formats import LARGEST
from cute_kernels.pipelines import floats
from cute_kernels.pipelines.memory import vector
from cute_kernels.pipelines.quantise import largest_magnitude, magnitude, refined, to_bytes

LANES = 16  # half a warp takes a slab of one token
LOAD_CHANNELS = 8  # channels of it to a lane, which are one 16-byte load

_SMALLEST_SCALE = 1e-37  # a smaller one may have no finite inverse, and gives codes of zero

_MANTISSA_BITS = 23
_BIAS = 127
_INFINITY = 0xFF << _MANTISSA_BITS

# Adding this leaves the nearest integer in the low byte, far sooner than a conversion would.
_ROUNDER = 1.5 * 2**23
_PACK_LOW_BYTES = (
    "{ .reg .b32 low, high; "
    "prmt.b32 low, {$r0}, {$r1}, 0x40; "
    "prmt.b32 high, {$r2}, {$r3}, 0x40;\n"
    "prmt.b32 {$w0}, low, high, 0x5410; }"
)


@dataclass(frozen=True)
class ActivationScale:
    """The scale of a token, or of a block of it, with the inverse that stands in for a division."""

    value: Float32
    inverse: Float32

    @classmethod
    def of(cls, value: Float32) -> "ActivationScale":
        return cls(value, Float32(select_(value > _SMALLEST_SCALE, 1 / value, 0.0)))

    @classmethod
    def of_block(cls, values: Sequence[Float32], stored: torch.dtype) -> "ActivationScale":
        """The scale of the 128 channels that half a warp holds."""
        return cls.of(scale_for(largest_magnitude(values, LANES), stored))

    def codes(self, values: Sequence[Float32], stored: torch.dtype) -> Vector:
        """The packed words of values / scale. No value passes the peak, so none needs a clamp."""
        pairs = [self._divide(pair) for pair in zip(values[::2], values[1::2], strict=True)]
        if stored is torch.int8:
            return rounded_to_int8(pairs)
        return to_bytes([value for pair in pairs for value in pair], stored).bitcast(Int32)

    def _divide(self, pair: Sequence[Float32]) -> list[Float32]:
        return refined(floats.multiply(pair, self.inverse), pair, self.value, self.inverse)


@dataclass(frozen=True)
class PowerOfTwoScale:
    """A block's scale, rounded up to what a block-scaled MMA takes. Its inverse is exact."""

    exponent: Int32  # as a ue8m0 byte, in which 255 is NaN

    @classmethod
    def of(cls, value: Float32) -> "PowerOfTwoScale":
        bits = cutlass.min(magnitude(value).bitcast(Int32), _INFINITY)
        return cls((bits + (1 << _MANTISSA_BITS) - 1) >> _MANTISSA_BITS)

    @property
    def value(self) -> Uint8:
        return Uint8(self.exponent)

    def codes(self, values: Sequence[Float32], stored: torch.dtype) -> Vector:
        inverse = ((2 * _BIAS - self.exponent) << _MANTISSA_BITS).bitcast(Float32)
        return to_bytes(floats.multiply(values, inverse), stored).bitcast(Int32)


def rounded_to_int8(pairs: Sequence[Sequence[Float32]]) -> Vector:
    """Round values that are already within int8's range, and pack them four to a word."""
    bits = [value.bitcast(Int32) for pair in pairs for value in floats.add(pair, _ROUNDER)]
    return vector([_pack_low_bytes(bits[i : i + 4]) for i in range(0, len(bits), 4)])


def _pack_low_bytes(words: list[Int32]) -> Int32:
    return cute.arch.inline_ptx(_PACK_LOW_BYTES, write_only_types=[Int32], read_only_args=words)


def scale_for(peak: Float32, stored: torch.dtype) -> Float32:
    return peak / LARGEST[stored]


def smoothed(values: Vector, smooth: Vector | None) -> list[Float32]:
    """The values in fp32, each times its channel's smoothing factor if there are any."""
    wide = values.to(Float32).to_elements()
    if smooth is None:
        return list(wide)
    return floats.multiply(wide, smooth.to_elements())
