"""Writes an MLA row that has a scale for each block of channels, for `append_mla` and the prolog.

A warp holds the row as mla_rows.py says, so a block lies in 4, 8 or 16 neighbouring lanes. Unlike
that file's writer, this one is compiled for its format, and so costs the other formats nothing.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from cutlass import Float32, Int16, Int32, Int64, Uint8, Vector, select_

from cute_kernels.formats import E4M3, FORMATS, SCALE_GROUP, UE8M0, Format
from cute_kernels.kernels.common.cache_writer import CacheRow, ChannelRun, SlotPool
from cute_kernels.kernels.common.indexer import codes
from cute_kernels.kernels.common.mla_rows import LANE_CHANNELS, MlaParts, latent_channels
from cute_kernels.pipelines import floats
from cute_kernels.pipelines.integers import divide
from cute_kernels.pipelines.memory import TensorArgument, element_type, vector
from cute_kernels.pipelines.quantise import (
    all_divided,
    larger,
    largest_magnitude,
    rounded_to_e4m3,
    to_bytes,
)
from cute_kernels.reference.blocks import LEAST_AMAX, LEAST_E4M3
from cute_kernels.reference.cache import CacheViews
from cute_kernels.runtime.executor import Executor


class _Encoded(NamedTuple):
    codes: Vector  # of one lane's channels
    scale: Uint8  # of its block


@dataclass(frozen=True)
class BlockParts:
    """A kernel argument. Its tensors are bytes [pages, page, ·]."""

    latent: Mapping[str, TensorArgument]  # under its format's name, which a kernel is compiled for
    rope: TensorArgument | None
    scales: TensorArgument
    pool: SlotPool

    @classmethod
    def of(cls, cache: CacheViews) -> Self:
        return cls(
            latent={cache.format: cache.latent.view(torch.uint8)},
            rope=None if cache.rope is None else cache.rope.view(torch.uint8),
            scales=cache.block_scales,
            pool=SlotPool.of(cache.latent),
        )

    @property
    def _format(self) -> Format:
        (name,) = self.latent
        return FORMATS[name]

    def write(
        self, slot: Int32 | Int64, lane: Int32, latent: Sequence[Vector], rope: ChannelRun | None
    ) -> None:
        """Write a row to its slot, as `MlaParts.write` does."""
        row = self.pool.row_of(slot)
        channels = self._format.length_of("latent")
        for number, first in enumerate(latent_channels(lane)):
            values = latent[number].to(Float32)
            has_tail = (number + 1) * SCALE_GROUP > channels
            self._write_codes(row, first, values, has_tail)
            if has_tail:
                self._write_tail(row, first - channels, values)
        if rope is not None:
            self._write_rope(row, rope)

    def _write_codes(self, row: CacheRow, first: Int32, values: Vector, has_tail: bool) -> None:
        """With `has_tail`, some lanes' channels are past the latent. Their scale is padding."""
        format = self._format
        element = format.element_of("latent")
        assert format.blocks is not None
        assert element is not None
        encode = _under_ue8m0 if format.blocks.element is UE8M0 else _under_e4m3
        encoded, scale = encode(values.to_elements(), format)

        is_latent = row.is_kept
        if has_tail:
            is_latent = row.is_kept & (first < format.length_of("latent"))
            scale = Uint8(select_(is_latent, scale, Uint8(0)))
        place = (*row.place, element.bytes_for(first))
        self.latent[format.name].store_bits_if(is_latent, place, encoded)

        block, in_block = divide(first, format.blocks.channels)
        byte = format.blocks.byte_of(block, format.length_of("scale"))
        self.scales.store_bits_if(row.is_kept & (in_block == 0), (*row.place, byte), scale)

    def _write_tail(self, row: CacheRow, first: Int32, values: Vector) -> None:
        """Store the channels that follow the latent, in 16 bits. `first` counts from its end."""
        element = self._format.element_of("rope")
        assert element is not None
        assert self.rope is not None
        stored = values.to(element_type(element.dtype))
        place = (*row.place, element.bytes_for(first))
        self.rope.store_bits_if(row.is_kept & (first >= 0), place, stored)

    def _write_rope(self, row: CacheRow, rope: ChannelRun) -> None:
        """Store a separate rotary part, which is e4m3 with no scale."""
        assert self._format.element_of("rope") is E4M3
        assert self.rope is not None
        encoded = to_bytes(rope.values.to(Float32).to_elements(), E4M3.dtype)
        for i, byte in enumerate(encoded.to_elements()):
            self.rope.store_bits_if(row.is_kept, (*row.place, rope.first + i * rope.stride), byte)


def writer_of(executor: Executor, cache: CacheViews) -> MlaParts | BlockParts:
    """Return the kernel argument that writes this cache."""
    return MlaParts.of(executor, cache) if cache.block_scales is None else BlockParts.of(cache)


def _block_amax(values: Sequence[Float32], format: Format) -> Float32:
    assert format.blocks is not None
    return largest_magnitude(values, lanes=format.blocks.channels // LANE_CHANNELS)


def _under_ue8m0(values: Sequence[Float32], format: Format) -> _Encoded:
    """Encode e4m3 codes, whose scale is a power of two."""
    exponent = codes.exponent_for(_block_amax(values, format), E4M3, LEAST_AMAX)
    return _Encoded(to_bytes(codes.unscaled(values, exponent), E4M3.dtype), Uint8(exponent))


def _under_e4m3(values: Sequence[Float32], format: Format) -> _Encoded:
    """Encode e2m1 codes, whose scale is e4m3."""
    unrounded = larger(_block_amax(values, format) * (1 / 6), Float32(LEAST_E4M3))
    byte, scale = rounded_to_e4m3(unrounded)
    if format.multiplies_by_inverse:
        quotients = floats.multiply(values, 1 / scale)
    else:
        quotients = all_divided(values, scale)
    return _Encoded(vector([Int16(codes.packed_e2m1(quotients))]), byte)
