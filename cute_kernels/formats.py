"""What a cache holds, as data. Sizes are in bits, since a value may be narrower than a byte.

    Element  a type of value, such as e4m3
    Blocks   a part's scales of one byte, each for a short run of its channels
    Part     a run of channels of one element, such as K, or MLA's rotary channels
    Row      the parts that one token has in one KV head. It is all that a kernel knows of a cache
    Format   a named way to lay out an MLA row, with its scales, in an engine's pool

A stored value times its scale is the real one. The formats' bytes are version 1 and never change.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

LATENT = 512  # channels of an MLA row, which are both key and value
ROPE = 64  # its rotary channels, which are only key
# The latent and rotary channels that a row may have, unless its format has scales in it.
MLA_WIDTHS = ((LATENT, ROPE), (LATENT, 0), (256, ROPE))
SCALE_GROUP = 128  # latent channels that share a scale, where each token has its own
NZ_BYTES = 32  # the `PA_NZ` layout keeps so many bytes of each of a page's rows together


@dataclass(frozen=True)
class Element:
    name: str
    bits: int
    dtype: torch.dtype  # of a tensor that holds them
    largest: float | None = None  # the largest code, if values are stored divided by a scale

    @property
    def is_quantised(self) -> bool:
        return self.largest is not None

    def bytes_for(self, count: Any) -> Any:
        """The bytes of `count` values. It may be traced, and must not pay for a division."""
        if self.bits >= 8:
            return count * (self.bits // 8)
        values_a_byte = 8 // self.bits
        assert not isinstance(count, int) or count % values_a_byte == 0, "a part of a byte"
        return count >> (values_a_byte.bit_length() - 1)

    def count_in(self, size: int) -> int:
        """The values in `size` bytes."""
        return size * 8 // self.bits


FP32 = Element("fp32", 32, torch.float32)
FP16 = Element("fp16", 16, torch.float16)
BF16 = Element("bf16", 16, torch.bfloat16)
E4M3 = Element("e4m3", 8, torch.float8_e4m3fn, largest=448.0)
E5M2 = Element("e5m2", 8, torch.float8_e5m2, largest=57344.0)
INT8 = Element("int8", 8, torch.int8, largest=127.0)
E2M1 = Element("e2m1", 4, torch.uint8, largest=6.0)  # channel 2i is the low nibble of byte i
UE8M0 = Element("ue8m0", 8, torch.float8_e8m0fnu)  # the byte e means 2^(e - 127), and 255 is NaN

ELEMENTS = {each.dtype: each for each in (FP32, FP16, BF16, E4M3, E5M2, INT8)}
LARGEST = {dtype: each.largest for dtype, each in ELEMENTS.items() if each.largest is not None}
QUANTISED = tuple(LARGEST)


@dataclass(frozen=True)
class Blocks:
    """A code times such a scale is exact in bf16, so the kernels apply it as they widen."""

    channels: int  # that share a scale: 16, 32 or 64
    element: Element  # e4m3 or ue8m0
    # The scales are dealt out in turn to so many runs, which lie one after the other.
    runs: int = 1

    def byte_of(self, block: Any, blocks: int) -> Any:
        """Where a block's scale is among a token's `blocks`. It may be traced."""
        return (block & (self.runs - 1)) * (blocks // self.runs) + (block >> log2(self.runs))


NVFP4 = Blocks(16, E4M3)  # of e2m1 codes
NVFP4_WIDTHS = (64, 128, 256, 512)  # the channels of a head of K or V
WORD_SCALES = 4  # one-byte scales in 32 bits
SCALE_INTERLEAVE = 4  # tokens whose V scales alternate, in the form that engines keep on SM100
INTERLEAVED_PAGE_STEP = 16  # attention on that form needs pages of a multiple of this


def log2(power_of_two: int) -> int:
    return power_of_two.bit_length() - 1


@dataclass(frozen=True)
class Part:
    name: str
    channels: int
    element: Element
    group: int | None = None  # channels that share a scale, if each token has scales of its own
    by_channel: bool = False  # whether each channel has a scale, the same for all tokens
    blocks: Blocks | None = None

    @classmethod
    def of(
        cls, name: str, tensor: torch.Tensor, groups: int | None = None, by_channel: bool = False
    ) -> "Part":
        """The part that is a typed tensor's last dimension."""
        element = ELEMENTS[tensor.dtype]
        channels = element.count_in(tensor.shape[-1] * tensor.dtype.itemsize)
        group = None if groups is None else channels // groups
        return cls(name, channels, element, group, by_channel)

    @property
    def groups(self) -> int:
        return self.channels // self.group if self.group else 1


@dataclass(frozen=True)
class Row:
    keys: tuple[Part, ...]  # side by side, they are the key
    value: Part  # in MLA it is the first of those
    # Whether the value goes on through the key's other parts. Q then has one part, as wide as all.
    is_all_value: bool = False

    @property
    def parts(self) -> tuple[Part, ...]:
        """The key's parts and the value, each once."""
        return (*self.keys, self.value) if self.has_separate_value else self.keys

    @property
    def has_separate_value(self) -> bool:
        return self.value.name not in [part.name for part in self.keys]

    @property
    def key_channels(self) -> int:
        return sum(part.channels for part in self.keys)

    @property
    def value_channels(self) -> int:
        return self.key_channels if self.is_all_value else self.value.channels

    @property
    def has_blocks(self) -> bool:
        return any(part.blocks for part in self.parts)

    @property
    def has_one_scale(self) -> bool:
        """Whether the whole row is of one quantised type, under one scalar scale or none."""
        is_uniform = all(part.element.name == self.value.element.name for part in self.parts)
        has_own_scales = any(part.group or part.by_channel or part.blocks for part in self.parts)
        return is_uniform and self.value.element.is_quantised and not has_own_scales


class Field(NamedTuple):
    name: str  # "latent", "rope", or "scale" for the latent's scales
    length: int
    element: Element | None  # None for the activations' own type


@dataclass(frozen=True)
class Format:
    name: str
    fields: tuple[Field, ...]  # in a row's order, with no gaps
    blocks: Blocks | None = None  # of the latent, if the scales are of that kind
    # Whether a page holds all its rows without their scales, the last field, and then all those.
    keeps_scales_apart: bool = False
    is_all_value: bool = False  # as in `Row`
    # Whether a code is rounded from value · (1 / scale). That breaks some ties another way.
    multiplies_by_inverse: bool = False

    def element_of(self, name: str) -> Element | None:
        return {field.name: field.element for field in self.fields}.get(name)

    def length_of(self, name: str) -> int:
        return {field.name: field.length for field in self.fields}.get(name, 0)

    @property
    def widths(self) -> tuple[int, int]:
        """The channels of a query's latent part and of its rotary part."""
        latent = self.length_of("latent")
        rope = self.length_of("rope")
        return (latent + rope, 0) if self.is_all_value else (latent, rope)

    @property
    def variants(self) -> tuple["Format", ...]:
        """The format at each of the widths that it may have, its usual one first."""
        if self.has_scales:
            return (self,)
        variants = []
        for latent, rope in MLA_WIDTHS:
            lengths = {"latent": latent, "rope": rope}
            fields = [Field(each.name, lengths[each.name], each.element) for each in self.fields]
            variants.append(replace(self, fields=tuple(each for each in fields if each.length)))
        return tuple(variants)

    @property
    def has_scales(self) -> bool:
        """Whether each row holds its own scales."""
        return self.element_of("scale") is not None

    @property
    def dtype(self) -> torch.dtype | None:
        """The type of a pool, which may also be uint8. None for the activations' own type."""
        if self.blocks is not None:
            return torch.uint8
        element = self.element_of("latent")
        return None if element is None else element.dtype

    @property
    def width(self) -> int:
        """A pool's last dimension: bytes, or values of the activations' type."""
        return sum(_width(field) for field in self.fields)

    def columns(self) -> Iterator[tuple[Field, slice]]:
        """Where each field lies in that dimension."""
        start = 0
        for field in self.fields:
            yield field, slice(start, start + _width(field))
            start += _width(field)


def _width(field: Field) -> int:
    return field.length if field.element is None else field.element.bytes_for(field.length)


_V41_FP8 = Format(
    "mxfp8_ds_v41",
    (Field("latent", LATENT, E4M3), Field("scale", 16, UE8M0)),
    blocks=Blocks(32, UE8M0),
)
_V41_FP4 = Format(
    "nvfp4_ds_v41",
    (Field("latent", LATENT, E2M1), Field("scale", 32, E4M3)),
    blocks=NVFP4,
)
_TABLE = (
    Format("auto", (Field("latent", LATENT, None), Field("rope", ROPE, None))),
    Format("fp8", (Field("latent", LATENT, E4M3), Field("rope", ROPE, E4M3))),
    Format(
        "fp8_ds_mla",
        (
            Field("latent", LATENT, E4M3),
            Field("scale", 4, FP32),
            Field("rope", ROPE, BF16),
        ),
    ),
    Format("int8", (Field("latent", LATENT, INT8), Field("rope", ROPE, INT8))),
    Format(
        "nvfp4_ds_mla",
        (Field("latent", LATENT, E2M1), Field("rope", ROPE, E4M3), Field("scale", 32, E4M3)),
        blocks=Blocks(16, E4M3, runs=4),
        multiplies_by_inverse=True,
    ),
    Format(
        "fp8_ds_v4",
        # The eighth scale is padding, and is written as zero.
        (Field("latent", LATENT - ROPE, E4M3), Field("rope", ROPE, BF16), Field("scale", 8, UE8M0)),
        blocks=Blocks(64, UE8M0),
        keeps_scales_apart=True,
        is_all_value=True,
    ),
    _V41_FP8,
    _V41_FP4,
    # As FlashMLA first had them, and as SGLang keeps them unless it is told otherwise.
    replace(_V41_FP8, name="mxfp8_ds_v41_split", keeps_scales_apart=True),
    replace(_V41_FP4, name="nvfp4_ds_v41_split", keeps_scales_apart=True),
)
FORMATS = {format.name: format for format in _TABLE}
PLAIN_FORMAT = "auto"
# FlashMLA and FlashInfer name no format, and tell most of these apart by a row's type and size.
UNNAMED_FORMATS = tuple(format for format in _TABLE if format.name != "int8")
DEFAULT_FORMAT = "fp8_ds_mla"  # of a whole layer, where the caller names none
DEFAULT_V4_FORMAT = "fp8_ds_v4"


def row_with_blocks(format: Format) -> Row:
    """Returns the row of a format that has block scales, which leaves its user no choice."""
    parts = []
    for name, length, element in format.fields:
        assert element is not None
        if name != "scale":
            blocks = format.blocks if name == "latent" else None
            parts.append(Part(name, length, element, blocks=blocks))
    return Row(keys=tuple(parts), value=parts[0], is_all_value=format.is_all_value)


def nearest_format(row: Row) -> str:
    """Returns the format that has an MLA row's types, or else one that has its latent's type."""
    latent = row.keys[0]
    rope = row.keys[-1]  # or the latent again, if there is none
    alike = [each for each in FORMATS.values() if each.dtype is latent.element.dtype]
    for format in alike:
        if format.element_of("rope") is rope.element and format.has_scales == bool(latent.group):
            return format.name
    return alike[0].name if alike else PLAIN_FORMAT


INDEX_CHANNELS = 128  # of an indexer's key, and of each of its query heads
INDEX_SCALE_BYTES = 4  # of one key, in every format
INDEX_PAGE_STEP = 16  # the kernels load such keys in boxes, and need pages of a multiple of this


@dataclass(frozen=True)
class IndexFormat:
    """The indexer's keys. A page holds all its keys' codes, and then all their scales.

    A scale is written as the least power of two that brings its group's amax within the codes.
    Queries are rounded by the same rule. Scales that leave bytes over are repeated.
    """

    name: str
    element: Element
    group: int  # channels that share a scale
    scale: Element
    least_amax: float  # a smaller amax counts as this

    @property
    def groups(self) -> int:
        return INDEX_CHANNELS // self.group

    @property
    def code_bytes(self) -> int:
        return self.element.bytes_for(INDEX_CHANNELS)

    @property
    def width(self) -> int:
        """A pool's last dimension."""
        return self.code_bytes + INDEX_SCALE_BYTES


_INDEX_TABLE = (
    IndexFormat("fp8", E4M3, group=INDEX_CHANNELS, scale=FP32, least_amax=1e-4),
    IndexFormat("fp8_ue8m0", E4M3, group=INDEX_CHANNELS, scale=UE8M0, least_amax=1e-4),
    IndexFormat("mxfp4", E2M1, group=32, scale=UE8M0, least_amax=6 * 2.0**-126),
)
INDEX_FORMATS = {format.name: format for format in _INDEX_TABLE}
DEFAULT_INDEX_FORMAT = "fp8"
