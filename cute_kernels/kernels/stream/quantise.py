"""Dynamic quantisation of activations: the arithmetic, and a kernel that does it ahead of a product of many tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Float32, Int32, Vector, select_

from cute_kernels.kernels.stream.config import SLAB
from cute_kernels.reference.cache import LARGEST
from cute_kernels.runtime.launch import Launch
from pipelines import pdl
from pipelines.barriers import NamedBarrier
from pipelines.integers import divide
from pipelines.loops import nonempty_range
from pipelines.memory import GlobalTensor, Registers, SharedLayout, vector
from pipelines.quantise import largest_magnitude, to_bytes
from pipelines.reduce import GroupReducer
from pipelines.roles import GROUP_THREADS, thread_in_group

LANES, SPAN = 16, 8  # half a warp takes a slab of one token, at eight channels a thread
_TINY = 1e-37  # a smaller scale may have no finite inverse, and gives codes of zero
_BATCH = 4  # loads in flight
_SHARED = SharedLayout({"scratch": GroupReducer.BYTES})

_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low byte, far sooner than a conversion would
_LOW_BYTES = """{ .reg .b32 low, high; prmt.b32 low, {$r0}, {$r1}, 0x40; prmt.b32 high, {$r2}, {$r3}, 0x40;
prmt.b32 {$w0}, low, high, 0x5410; }"""
_FMA = "fma.rn.f32 {$w0}, {$r0}, {$r1}, {$r2};"


def larger(a: Float32, b: Float32) -> Float32:
    """Of two magnitudes. A NaN wins, so that it reaches the result through the scale."""
    return cutlass.max(a.bitcast(Int32), b.bitcast(Int32)).bitcast(Float32)


def magnitude(value: Float32) -> Float32:
    return (value.bitcast(Int32) & 0x7FFFFFFF).bitcast(Float32)


@dataclass(frozen=True)
class Scale:
    value: Float32
    inverse: Float32

    @classmethod
    def of(cls, value: Float32) -> "Scale":
        return cls(value, Float32(select_(value > _TINY, 1 / value, 0.0)))

    def codes(self, values: Sequence[Float32], stored: torch.dtype) -> Vector:
        """The words of values / scale, which is within the type's range because no value passes the peak."""
        scaled = list(map(self._divide, values))
        if stored is not torch.int8:
            return to_bytes(scaled, stored).bitcast(Int32)
        bits = [(value + _ROUNDER).bitcast(Int32) for value in scaled]
        return vector([_ptx(_LOW_BYTES, Int32, *bits[i : i + 4]) for i in range(0, len(bits), 4)])

    def _divide(self, value: Float32) -> Float32:
        """16-bit values often land on a tie, so the product with the inverse gets one step of Newton's method."""
        estimate = value * self.inverse
        return _ptx(_FMA, Float32, _ptx(_FMA, Float32, estimate, -self.value, value), self.inverse, estimate)


def scale_for(peak: Float32, stored: torch.dtype) -> Float32:
    return peak / LARGEST[stored]


def _ptx(code: str, result: type, *sources: Any) -> Any:
    return cute.arch.inline_ptx(code, write_only_types=[result], read_only_args=list(sources))


@dataclass(frozen=True)
class Quantise:
    """One CTA a token. It finds one scale for the token, or one for each block of 128 channels."""

    stored: torch.dtype
    blocks: bool
    name: str = "quantise"

    def describe(self, arguments: Mapping[str, Any]) -> Launch:
        outer, inner, _ = arguments["values"].shape
        return Launch((outer * inner, 1, 1), GROUP_THREADS, arguments, _SHARED.size)

    def run(self, params: Mapping[str, Any]) -> None:
        pdl.let_next_kernel_start()
        pdl.wait_for_inputs()
        place = divide(cute.arch.block_idx()[0], params["inner"])
        values, out, scales = (params[name].part(place) for name in ("values", "out", "scales"))
        row = _Row(values, params["smooth"], params["depth"])
        if not self.blocks:
            scale = Scale.of(scale_for(row.peak(), self.stored))
            scales.store_bits_if(thread_in_group() == 0, (0,), scale.value)
        for first in row.batches():
            for channel, part in row.load(first):
                if self.blocks:
                    scale = Scale.of(scale_for(largest_magnitude(part, LANES), self.stored))
                    block, offset = divide(channel, SLAB)
                    scales.store_bits_if((offset == 0) & (channel < row.depth), (block,), scale.value)
                words = scale.codes(part, self.stored)
                out.store_bits_if(channel < row.depth, (channel,), words)


@dataclass(frozen=True)
class _Row:
    values: GlobalTensor
    smooth: GlobalTensor | None
    depth: Int32

    def batches(self) -> Any:
        return nonempty_range(0, self.depth, _BATCH * GROUP_THREADS * SPAN)

    def load(self, first: Int32) -> list[tuple[Int32, list[Float32]]]:
        """Threads past the row repeat its last values, which changes no peak."""
        parts = []
        for i in range(_BATCH):
            channel = first + (i * GROUP_THREADS + thread_in_group()) * SPAN
            index = cutlass.min(channel, self.depth - SPAN)
            values = self.values.load((index,), SPAN).to(Float32)
            smoothed = values if self.smooth is None else values * self.smooth.load((index,), SPAN)
            parts.append((channel, list(smoothed.to_elements())))
        return parts

    def peak(self) -> Float32:
        top = Registers.holding(Float32(0))
        for first in self.batches():
            top.set(largest_magnitude([*top.get(), *(v for _, part in self.load(first) for v in part)], 1))
        return GroupReducer(_SHARED.addresses()["scratch"], NamedBarrier(1, GROUP_THREADS)).reduce(top.get(), larger)
