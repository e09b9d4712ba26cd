"""The kernels that quantise activations ahead of a product of more than 32 tokens."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Boolean, Float32, Int32, Vector, if_generate

from cute_kernels.formats import WORD_SCALES
from cute_kernels.kernels.common.gemm.codes import (
    LANES,
    LOAD_CHANNELS,
    ActivationScale,
    PowerOfTwoScale,
    scale_for,
    smoothed,
)
from cute_kernels.kernels.common.gemm.config import SLAB
from cute_kernels.kernels.common.gemm.norm import Norm
from cute_kernels.pipelines import pdl
from cute_kernels.pipelines.barriers import NamedBarrier
from cute_kernels.pipelines.integers import divide
from cute_kernels.pipelines.loops import nonempty_range
from cute_kernels.pipelines.memory import GlobalTensor, Registers, SharedLayout, TensorArgument
from cute_kernels.pipelines.quantise import larger, largest_magnitude
from cute_kernels.pipelines.reduce import GroupReducer
from cute_kernels.pipelines.roles import GROUP_THREADS, GROUP_WARPS, thread_in_group, warp_in_group
from cute_kernels.runtime.launch import Launch

_BATCH = 4  # loads that a thread has in flight
_BLOCK_LANES = 4  # that share a block. Fewer lanes repeat its scale's arithmetic less often
_WARP_CHANNELS = cute.arch.WARP_SIZE // _BLOCK_LANES * SLAB
_SHARED = SharedLayout({"scratch": GroupReducer.BYTES})


class RowSpan(NamedTuple):
    """Eight neighbouring channels of a row, ready to be divided by their scale."""

    channel: Int32  # the first. Past the row, the values repeat its last, which changes no peak
    values: list[Float32]
    unsmoothed: Vector  # in 16 bits


@dataclass(frozen=True)
class Unquantised:
    """16-bit rows in global memory, with what is done to them before they are quantised."""

    values: TensorArgument  # [outer, inner, depth]
    norm: Norm | None
    smooth: TensorArgument  # [depth], or None
    depth: Int32
    first: Int32 = None  # if only the channels from here on are wanted

    def batches(
        self, place: tuple[Int32, Int32], inverse_rms: Float32 | None, threads: int, batch: int
    ) -> Iterator[list[RowSpan]]:
        """A run-time loop in which a run of `threads` reads a row, `batch` spans each a round."""
        row = self.values.part(place)
        thread = thread_in_group() & (threads - 1)
        start = 0 if self.first is None else self.first
        for first in nonempty_range(start, self.depth, batch * threads * LOAD_CHANNELS):
            channels = [first + (i * threads + thread) * LOAD_CHANNELS for i in range(batch)]
            yield [self.load(row, channel, inverse_rms) for channel in channels]

    def peak(
        self, place: tuple[Int32, Int32], inverse_rms: Float32 | None, threads: int, batch: int
    ) -> Float32:
        """The largest magnitude among this thread's spans of the row."""
        peak = Registers.holding(Float32(0))
        for spans in self.batches(place, inverse_rms, threads, batch):
            values = [value for span in spans for value in span.values]
            peak.set(largest_magnitude(peak.get() + values, 1))
        return peak.get()[0]

    def prefetch_tables(self) -> None:
        """Ask L2 for gamma and the smoothing, before the next kernel's weights fill HBM's queue."""
        gamma = None if self.norm is None else self.norm.gamma
        tables = [table for table in (gamma, self.smooth) if table is not None]
        for first in nonempty_range(0, self.depth, GROUP_THREADS * LOAD_CHANNELS) if tables else ():
            for table in tables:
                channel = first + thread_in_group() * LOAD_CHANNELS
                table.prefetch((cutlass.min(channel, self.depth - 1),))

    def load(self, row: GlobalTensor, channel: Int32, inverse_rms: Float32 | None) -> RowSpan:
        source = cutlass.min(channel, self.depth - LOAD_CHANNELS)
        values = row.load((source,), LOAD_CHANNELS)
        if self.norm is not None:
            values = self.norm.apply(values, source, inverse_rms)
        smooth = None if self.smooth is None else self.smooth.load((source,), LOAD_CHANNELS)
        return RowSpan(channel, smoothed(values, smooth), values)


def _start(source: Unquantised) -> Unquantised:
    source.prefetch_tables()
    pdl.let_next_kernel_start()  # the product can stream its weights meanwhile
    pdl.wait_for_inputs()
    return source


def _keep(
    normalised: GlobalTensor | None, place: tuple[Int32, Int32], span: RowSpan, is_wanted: Boolean
) -> None:
    """Store a span as it was after its norm, if the launch was given a tensor for that."""
    if normalised is not None:
        if_generate(is_wanted, partial(normalised.store, (*place, span.channel), span.unsmoothed))


@dataclass(frozen=True)
class Quantise:
    """Finds one scale for each token. A CTA takes a token, and reads its row twice."""

    stored: torch.dtype
    name: str = "quantise"

    def describe(self, arguments: Mapping[str, Any]) -> Launch:
        outer, inner, _ = arguments["out"].shape
        return Launch(
            grid=(outer * inner, 1, 1),
            threads=GROUP_THREADS,
            params={**arguments, "inner": inner},
            shared_bytes=_SHARED.size,
        )

    def run(self, params: Mapping[str, Any]) -> None:
        source = _start(params["source"])
        token = cute.arch.block_idx()[0]
        place = divide(token, params["inner"])
        inverse_rms = None if source.norm is None else source.norm.factor(token, LANES)

        reducer = GroupReducer(_SHARED.addresses()["scratch"], NamedBarrier(1, GROUP_THREADS))
        own_peak = source.peak(place, inverse_rms, GROUP_THREADS, _BATCH)
        scale = ActivationScale.of(scale_for(reducer.reduce([own_peak], larger), self.stored))
        params["scales"].store_bits_if(thread_in_group() == 0, (*place, 0), scale.value)

        out = params["out"].part(place)
        for spans in source.batches(place, inverse_rms, GROUP_THREADS, _BATCH):
            for span in spans:
                is_wanted = span.channel < source.depth
                out.store_bits_if(is_wanted, (span.channel,), scale.codes(span.values, self.stored))
            for span in spans:
                _keep(params["normalised"], place, span, span.channel < source.depth)


@dataclass(frozen=True)
class QuantiseBlocks:
    """Finds a scale for each token and 128 channels. A warp takes a piece of one token's row.

    Blocks are independent, so the grid is cut to the rows' length, and no lane works on padding
    that a short row would leave in a whole CTA.
    """

    stored: torch.dtype
    in_ue8m0: bool = False  # whether the scales are powers of two, as bytes [block / 4, token, 4]
    name: str = "quantise"

    def describe(self, arguments: Mapping[str, Any]) -> Launch:
        outer, inner, depth = arguments["out"].shape
        tokens = outer * inner
        grid = (cute.ceil_div(tokens, GROUP_WARPS), cute.ceil_div(depth, _WARP_CHANNELS), 1)
        return Launch(grid, GROUP_THREADS, {**arguments, "inner": inner, "tokens": tokens})

    def run(self, params: Mapping[str, Any]) -> None:
        source = _start(params["source"])
        token_group, piece, _ = cute.arch.block_idx()
        wanted_token = token_group * GROUP_WARPS + warp_in_group()
        token = cutlass.min(wanted_token, params["tokens"] - 1)
        place = divide(token, params["inner"])
        row = source.values.part(place)
        out = params["out"].part(place)
        inverse_rms = None if source.norm is None else source.norm.factor(token, LANES)

        block_in_piece, lane = divide(cute.arch.lane_idx(), _BLOCK_LANES)
        block = piece * (_WARP_CHANNELS // SLAB) + block_in_piece
        offsets = range(0, SLAB, _BLOCK_LANES * LOAD_CHANNELS)
        channels = [block * SLAB + offset + lane * LOAD_CHANNELS for offset in offsets]
        spans = [source.load(row, channel, inverse_rms) for channel in channels]
        exists = [(wanted_token == token) & (channel < source.depth) for channel in channels]
        for span, is_wanted in zip(spans, exists, strict=True):
            _keep(params["normalised"], place, span, is_wanted)

        peak = largest_magnitude([value for span in spans for value in span.values], _BLOCK_LANES)
        scale: ActivationScale | PowerOfTwoScale
        if self.in_ue8m0:
            scale = PowerOfTwoScale.of(scale_for(peak, self.stored))
            word, byte = divide(block, WORD_SCALES)
            scale_at = (word, token, byte)
        else:
            scale = ActivationScale.of(scale_for(peak, self.stored))
            scale_at = (*place, block)

        params["scales"].store_bits_if(exists[0] & (lane == 0), scale_at, scale.value)
        for span, is_wanted in zip(spans, exists, strict=True):
            out.store_bits_if(is_wanted, (span.channel,), scale.codes(span.values, self.stored))
