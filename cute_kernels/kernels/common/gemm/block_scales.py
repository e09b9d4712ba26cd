"""The scales of e4m3 weights in blocks, read where and as their owner stores them.

type     shape            an element is
fp32     [row, slab]      the scale
uint8    [row, slab]      ue8m0: the scale's exponent, plus 127
int32    [row, slab / 4]  four such bytes, as DeepGEMM packs them
"""

from dataclasses import dataclass, replace

import cutlass
from cutlass import Float32, Int32, Int64, Uint8

from cute_kernels.pipelines.memory import GlobalTensor, TensorArgument

_EXPONENT_SHIFT = 23
_SMALLEST_UE8M0 = 1 << 22  # 2⁻¹²⁷, which in fp32 is subnormal


@dataclass(frozen=True)
class BlockScales:
    """A kernel argument."""

    stored: TensorArgument
    shift: Int32  # log2 of the rows of weights that share a row of scales

    def as_constant(self) -> "BlockScales":
        """For `describe`. Like the weights, they may be loaded while the previous kernel runs."""
        return replace(self, stored=replace(self.stored, constant=True))

    def row(self, block: Int32) -> "ScaleRow":
        return ScaleRow(self.stored.part((block,)))


@dataclass(frozen=True)
class ScaleRow:
    """Reading takes two steps, so that nothing waits for a load until its value is needed."""

    stored: GlobalTensor

    def fetch(self, slab: Int32) -> Int32:
        element = self._at(slab).load((0,))
        return element.bitcast(Int32) if self.stored.dtype is Float32 else Int32(element)

    def value(self, fetched: Int32) -> Float32:
        if self.stored.dtype is not Float32:
            fetched = cutlass.max(fetched << _EXPONENT_SHIFT, _SMALLEST_UE8M0)
        return fetched.bitcast(Float32)

    def exponent(self, fetched: Int32) -> Int32:
        """The ue8m0 byte of a scale that is known to have one."""
        if self.stored.dtype is Float32:
            return (fetched >> _EXPONENT_SHIFT) & 0xFF
        return fetched

    def prefetch(self, slab: Int32) -> None:
        self._at(slab).prefetch((0,))

    def _at(self, slab: Int32) -> GlobalTensor:
        if self.stored.dtype is Int32:
            element = replace(self.stored.part((slab >> 2,)).moved(slab & 3), dtype=Uint8)
        else:
            element = self.stored.part((slab,))
        return replace(element, strides=(Int64(1),))
