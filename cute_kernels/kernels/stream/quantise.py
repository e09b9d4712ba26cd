"""Dynamic quantisation of activations: the arithmetic, and a kernel that does it ahead of a product of many tokens."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Float32, Int32, Vector, select_

from cute_kernels.kernels.stream.config import SLAB
from cute_kernels.kernels.stream.norm import Norm
from cute_kernels.reference.cache import LARGEST
from cute_kernels.runtime.launch import Launch
from pipelines import pdl
from pipelines.barriers import NamedBarrier
from pipelines.integers import divide
from pipelines.loops import nonempty_range
from pipelines.memory import GlobalTensor, Registers, SharedLayout, TensorArgument, vector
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
        pairs = list(map(self._divide, zip(values[::2], values[1::2], strict=True)))
        if stored is not torch.int8:
            return to_bytes([value for pair in pairs for value in pair], stored).bitcast(Int32)
        return rounded_to_int8(pairs)

    def _divide(self, pair: tuple[Float32, Float32]) -> tuple[Float32, Float32]:
        """16-bit values often land on a tie, so the product with the inverse gets one step of Newton's method."""
        estimate = cute.arch.mul_packed_f32x2(pair, (self.inverse,) * 2)
        remainder = cute.arch.fma_packed_f32x2(estimate, (-self.value,) * 2, pair)
        return cute.arch.fma_packed_f32x2(remainder, (self.inverse,) * 2, estimate)


def rounded_to_int8(pairs: Sequence[tuple[Float32, Float32]]) -> Vector:
    """The words of values that are already within its range."""
    bits = [value.bitcast(Int32) for pair in pairs for value in cute.arch.add_packed_f32x2(pair, (_ROUNDER,) * 2)]
    words = (bits[i : i + 4] for i in range(0, len(bits), 4))
    return vector([cute.arch.inline_ptx(_LOW_BYTES, write_only_types=[Int32], read_only_args=each) for each in words])


def scale_for(peak: Float32, stored: torch.dtype) -> Float32:
    return peak / LARGEST[stored]


def smoothed(values: Vector, smooth: Vector | None) -> list[Float32]:
    floats = values.to(Float32).to_elements()
    if smooth is None:
        return list(floats)
    factors = smooth.to_elements()
    pairs = ((tuple(floats[i : i + 2]), tuple(factors[i : i + 2])) for i in range(0, len(floats), 2))
    return [product for pair in pairs for product in cute.arch.mul_packed_f32x2(*pair)]


@dataclass(frozen=True)
class Unquantised:
    """16-bit rows in global memory, with what is done to them before they are quantised."""

    values: TensorArgument  # [outer, inner, depth]
    norm: Norm | None
    smooth: TensorArgument  # [depth], or None
    depth: Int32

    def batches(
        self, place: tuple[Int32, Int32], factor: Any, threads: int, batch: int
    ) -> Iterator[list[tuple[Int32, list[Float32]]]]:
        """A run of `threads` takes a row. Those past it repeat its last values, which changes no peak."""
        row, thread = self.values.part(place), thread_in_group() & (threads - 1)
        for first in nonempty_range(0, self.depth, batch * threads * SPAN):
            channels = [first + (i * threads + thread) * SPAN for i in range(batch)]
            yield [(channel, self._load(row, cutlass.min(channel, self.depth - SPAN), factor)) for channel in channels]

    def peak(self, place: tuple[Int32, Int32], factor: Any, threads: int, batch: int) -> Float32:
        """Of this thread's part of the row."""
        top = Registers.holding(Float32(0))
        for parts in self.batches(place, factor, threads, batch):
            top.set(largest_magnitude([*top.get(), *(value for _, part in parts for value in part)], 1))
        return top.get()[0]

    def _load(self, row: GlobalTensor, channel: Int32, factor: Any) -> list[Float32]:
        values = row.load((channel,), SPAN)
        values = self.norm.apply(values, channel, factor) if self.norm else values
        return smoothed(values, self.smooth and self.smooth.load((channel,), SPAN))


@dataclass(frozen=True)
class Quantise:
    """One CTA a token. It finds one scale for the token, or one for each block of 128 channels."""

    stored: torch.dtype
    blocks: bool
    name: str = "quantise"

    def describe(self, arguments: Mapping[str, Any]) -> Launch:
        outer, inner, _ = arguments["out"].shape
        return Launch((outer * inner, 1, 1), GROUP_THREADS, {**arguments, "inner": inner}, _SHARED.size)

    def run(self, params: Mapping[str, Any]) -> None:
        pdl.let_next_kernel_start()
        pdl.wait_for_inputs()
        source, token = params["source"], cute.arch.block_idx()[0]
        place = divide(token, params["inner"])
        out, scales = (params[name].part(place) for name in ("out", "scales"))
        row = place, source.norm and source.norm.factor(token, LANES), GROUP_THREADS, _BATCH
        if not self.blocks:
            reducer = GroupReducer(_SHARED.addresses()["scratch"], NamedBarrier(1, GROUP_THREADS))
            scale = Scale.of(scale_for(reducer.reduce([source.peak(*row)], larger), self.stored))
            scales.store_bits_if(thread_in_group() == 0, (0,), scale.value)
        for parts in source.batches(*row):
            for channel, part in parts:
                if self.blocks:
                    scale = Scale.of(scale_for(largest_magnitude(part, LANES), self.stored))
                    block, offset = divide(channel, SLAB)
                    scales.store_bits_if((offset == 0) & (channel < source.depth), (block,), scale.value)
                out.store_bits_if(channel < source.depth, (channel,), scale.codes(part, self.stored))
