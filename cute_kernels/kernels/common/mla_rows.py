"""How a warp holds one token's MLA row for the cache writer, in `append_mla` and in the prolog.

A lane has four neighbouring channels of each of the latent's scale groups, and one rotary pair.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import cutlass.cute as cute
import torch
from cutlass import Int32, Int64, Vector

from cute_kernels.formats import (
    BF16,
    ELEMENTS,
    FORMATS,
    FP16,
    LATENT,
    NZ_BYTES,
    SCALE_GROUP,
    Element,
)
from cute_kernels.kernels.common.cache_writer import ChannelRun, PartWriter, ScaleGroup, SlotPool
from cute_kernels.kernels.common.optional import OptionalTensor
from cute_kernels.reference.cache import CacheViews
from cute_kernels.runtime.executor import Executor

LANE_CHANNELS = SCALE_GROUP // cute.arch.WARP_SIZE


def _storable_elements() -> tuple[Element, ...]:
    """Return the activations' types, and every element of a part in a format without blocks."""
    elements = [FP16, BF16]
    for format in FORMATS.values():
        for part in ("latent", "rope"):
            element = format.element_of(part)
            if element is not None and not format.blocks and element not in elements:
                elements.append(element)
    return tuple(elements)


_ELEMENTS = _storable_elements()


def latent_channels(lane: Int32, width: int = LATENT) -> list[Int32]:
    """Return a lane's first channel in each scale group."""
    return [first + lane * LANE_CHANNELS for first in range(0, width, SCALE_GROUP)]


@dataclass(frozen=True)
class MlaParts:
    """A kernel argument, which is of one type for every MLA cache that has no block scales."""

    latent: PartWriter
    rope: PartWriter | None
    pool: SlotPool

    @classmethod
    def of(cls, executor: Executor, cache: CacheViews) -> Self:
        has_token_scales = cache.token_scales is not None
        static_scale = None if has_token_scales else cache.scale
        latent = replace(
            _part_writer(executor, cache, "latent", static_scale),
            group_scales=OptionalTensor.of(executor, cache.token_scales, 3, torch.float32),
            largest=ELEMENTS[cache.latent.dtype].largest if has_token_scales else 0.0,
            rounds_to_pow2=int(cache.scale_rule == "pow2"),
        )
        rope = None
        if cache.rope is not None:
            rope = _part_writer(executor, cache, "rope", cache.rope_scale)
        return cls(latent, rope, SlotPool.of(cache.latent))

    def write(
        self, slot: Int32 | Int64, lane: Int32, latent: Sequence[Vector], rope: ChannelRun | None
    ) -> None:
        """Write a row to its slot. `latent` has the values from each of `latent_channels`."""
        groups = [
            ScaleGroup([ChannelRun(latent[number], first)], number, cute.arch.WARP_SIZE, lane)
            for number, first in enumerate(latent_channels(lane, len(latent) * SCALE_GROUP))
        ]
        rope_group = ScaleGroup([] if rope is None else [rope])
        # These loads overlap each other and the slot's, since nothing has used the slot yet.
        latent_scales = [self.latent.load_scales(group) for group in groups]
        rope_scales = [] if self.rope is None else self.rope.load_scales(rope_group)

        row = self.pool.row_of(slot)
        for group, scales in zip(groups, latent_scales, strict=True):
            self.latent.write(_ELEMENTS, row, group, scales)
        if self.rope is not None:
            self.rope.write(_ELEMENTS, row, rope_group, rope_scales)


def _part_writer(
    executor: Executor, cache: CacheViews, name: str, static_scale: torch.Tensor | None
) -> PartWriter:
    part = getattr(cache, name)
    element = ELEMENTS[part.dtype]
    if element not in _ELEMENTS:
        raise TypeError(
            f"cache.{name} has dtype {part.dtype}; the kernels need a 16-bit or an 8-bit cache"
        )
    # Every layout is cut into blocks of `PA_NZ`'s size, so that only the strides differ.
    blocks = cache.blocks(part).view(torch.uint8).unflatten(3, (-1, NZ_BYTES)).flatten(2, 3)
    # A stride of 0 makes a scalar into scales by channel.
    scales = None if static_scale is None else static_scale.expand(part.shape[2])
    return PartWriter(
        cache=blocks,
        element=_ELEMENTS.index(element),
        bits=element.bits,
        channel_scales=OptionalTensor.of(executor, scales, 1, torch.float32),
    )
