"""Activations that TMA loads, and their input stage: it quantises them if need be, and gives each token's factor."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int16, Int32, Vector, if_generate

from cute_kernels.kernels.stream.config import FEW_TOKENS, SLAB, SMOOTH_BYTES, Input, StreamConfig
from cute_kernels.kernels.stream.parts import Feed
from cute_kernels.kernels.stream.quantise import LANES, SPAN, Scale, scale_for
from cute_kernels.kernels.stream.schedule import Schedule
from cute_kernels.runtime.launch import TensorMap
from pipelines import mma
from pipelines.integers import divide
from pipelines.loops import nonempty_range
from pipelines.memory import (
    GlobalTensor,
    Registers,
    TensorArgument,
    element_type,
    load_shared,
    store_shared_if,
    swizzled,
)
from pipelines.quantise import largest_magnitude
from pipelines.ring import Stage
from pipelines.roles import GROUP_THREADS, thread_in_group

Norm = Callable[[Int32], Float32]  # a further factor for a token, which its lanes work out together
_AT_ONCE = GROUP_THREADS // LANES  # tokens


@dataclass(frozen=True)
class Activations:
    values: TensorArgument  # [outer, inner, head, depth], and a tensor map on the device
    scales: TensorArgument = None  # if they have 8 bits: [outer, inner, 1 or slab]
    smooth: TensorArgument = None  # if the stage quantises them: [1, depth], and a tensor map
    peaks: TensorArgument = (
        None  # if it does so by token: [outer, inner, count], whose largest magnitude is the token's
    )
    peak_count: Any = None

    def mapped(self, config: StreamConfig, schedule: Schedule) -> "Activations":
        box = (schedule.box_outer, schedule.box_inner, 1, SLAB // config.weights.itemsize)
        values = TensorMap.of(self.values, box, mma.SWIZZLE if config.input is Input.LOADED else 0)
        smooth = self.smooth and TensorMap.of(self.smooth, (1, SLAB), 0, constant=True)
        return dataclasses.replace(self, values=values, smooth=smooth)

    def stage_bytes(self, config: StreamConfig, schedule: Schedule) -> Int32:
        row = SLAB if config.input is Input.LOADED else 2 * SLAB
        return schedule.box_tokens * row + (SMOOTH_BYTES if self.smooth else 0)

    def prefetch(self, corner: tuple[Int32, ...]) -> None:
        self.values.prefetch_box(corner)
        if self.smooth:
            self.smooth.prefetch_box((0, corner[-1]))

    def load(self, config: StreamConfig, corner: tuple[Int32, ...], stage: Stage) -> None:
        self.values.load(corner, stage.address + (0 if config.input is Input.LOADED else SMOOTH_BYTES), stage.barrier)
        if self.smooth:
            self.smooth.load((0, corner[-1]), stage.address, stage.barrier)

    def plug(self, config: StreamConfig, norm: Norm | None = None) -> dict[str, Any]:
        """The fields of a `Product` that takes these activations."""
        staged = norm is not None or config.weights is not config.dtype
        return {"activations": self, "stage": partial(self._stage, norm) if staged else None, "has_factors": staged}

    def _stage(self, norm: Norm | None, feed: Feed) -> None:
        if feed.config.blocks:
            for column, source in _columns(feed):
                _note(feed, feed.notes, column, norm(feed.item.token + source) if norm else Float32(1))
        else:
            with feed.factors.acquire() as factors:
                for column, source in _columns(feed):
                    scale = self._token_scale(feed, column, feed.item.place(source))
                    _note(feed, factors.address, column, scale * norm(feed.item.token + source) if norm else scale)
        if feed.config.input is Input.QUANTISED:
            feed.barrier.sync()
            few, many = (partial(self._quantise, feed, turns) for turns in (1, FEW_TOKENS // _AT_ONCE))
            if_generate(feed.item.tokens <= _AT_ONCE, few, many)
        elif feed.config.blocks:
            feed.barrier.sync()
            self._pass_block_scales(feed)

    def _token_scale(self, feed: Feed, column: Int32, place: tuple[Int32, Int32]) -> Float32:
        if self.peaks is None:
            return Float32(1) if self.scales is None else self.scales.load((*place, 0))
        scale = scale_for(_peak(self.peaks.part(place), self.peak_count), feed.config.weights)
        _note(feed, feed.notes, column, scale)
        return scale

    def _pass_block_scales(self, feed: Feed) -> None:
        column = cutlass.min(thread_in_group(), feed.item.tokens - 1)
        norm, scales = load_shared(feed.notes + column * 4, Float32), self.scales.part(feed.item.place(column))
        feed.barrier.sync()  # the notes may be written again
        for slab in nonempty_range(feed.first, feed.end):
            factor = scales.load((slab,)) * norm
            with feed.factors.acquire() as factors:
                store_shared_if(column == thread_in_group(), factors.address + column * 4, factor)

    def _quantise(self, feed: Feed, turns: int) -> None:
        """Half a warp takes `turns` tokens. Those past the tile repeat its last."""
        config, channel = feed.config, (thread_in_group() & (LANES - 1)) * SPAN
        columns = [(thread_in_group() >> 4) + turn * _AT_ONCE for turn in range(turns)]
        sources = [cutlass.min(column, feed.item.tokens - 1) for column in columns]
        notes = [load_shared(feed.notes + source * 4, Float32) for source in sources]
        feed.barrier.sync()  # the notes may be written again
        scales = [] if config.blocks else list(map(Scale.of, notes))
        for _ in nonempty_range(feed.first, feed.end):
            with feed.raw.wait() as raw:
                at, dtype = raw.address + SMOOTH_BYTES + channel * 2, element_type(config.dtype)
                parts = [load_shared(at + source * 2 * SLAB, dtype, SPAN) for source in sources]
                smooth = self.smooth and load_shared(raw.address + channel * 4, Float32, SPAN)
            rows = [(p.to(Float32) * smooth if self.smooth else p.to(Float32)).to_elements() for p in parts]
            if config.blocks:
                scales = [Scale.of(scale_for(largest_magnitude(row, LANES), config.weights)) for row in rows]
                with feed.factors.acquire() as factors:
                    for column, scale, norm in zip(columns, scales, notes, strict=True):
                        _note(feed, factors.address, column, scale.value * norm)
            words = [scale.codes(row, config.weights) for row, scale in zip(rows, scales, strict=True)]
            with feed.activations.acquire() as stage:
                for column, word in zip(columns, words, strict=True):
                    store_shared_if(column < feed.item.tokens, swizzled(stage.address, column, channel, SLAB), word)


def lanes_for(config: StreamConfig) -> int:
    """How many work out one token's factor. Few tokens want a short wait, and many want all their loads in flight."""
    return LANES if config.tokens <= 64 else 1


def _columns(feed: Feed) -> Iterator[tuple[Int32, Int32]]:
    """A column for each run of lanes, and the one that it reads: columns past the tile repeat its last."""
    lanes = lanes_for(feed.config)
    for first in nonempty_range(0, feed.item.tokens, GROUP_THREADS // lanes):
        column = first + divide(thread_in_group(), lanes)[0]
        yield column, cutlass.min(column, feed.item.tokens - 1)


def _note(feed: Feed, table: Int32, column: Int32, value: Float32) -> None:
    store_shared_if(thread_in_group() & (lanes_for(feed.config) - 1) == 0, table + column * 4, value)


def row_loads(row: GlobalTensor, count: Int32, lanes: int, batch: int) -> Iterator[list[tuple[Boolean, Vector]]]:
    """A row in batches of 16 bytes a lane, each with whether it is new. Lanes past the row repeat its end."""
    width = 128 // row.dtype.width
    for first in nonempty_range(0, count, batch * lanes * width):
        starts = (first + (i * lanes + (cute.arch.lane_idx() & (lanes - 1))) * width for i in range(batch))
        yield [(start < count, row.load((cutlass.min(start, count - width),), width)) for start in starts]


def _peak(row: GlobalTensor, count: Int32) -> Float32:
    """Magnitudes compare as integers, so 16-bit values need no conversion until the end."""
    top = Registers.holding(Int32(0))
    for loads in row_loads(row, count, LANES, 8):
        words = [word for _, load in loads for word in load.bitcast(Int32).to_elements()]
        (largest,) = top.get()
        for word in words + ([word << 16 for word in words] if row.dtype.width == 16 else []):
            largest = cutlass.max(largest, word & 0x7FFFFFFF)
        top.set(largest)
    (largest,) = top.get()
    bits = Int16(largest >> 16) if row.dtype.width == 16 else largest
    return largest_magnitude([bits.bitcast(row.dtype).to(Float32)], LANES)
