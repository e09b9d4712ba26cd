"""Our function of transformers' `AttentionMaskInterface`, which holds no [tokens, keys] matrix.

transformers describes a mask by a padding mask [batch, keys] and a function of a query's and a
key's places. Its arguments announce the pattern, but a model may have laid anything over that. So
unless the function is the plain causal or full one, it is held to the pattern a few rows at a time.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from transformers.masking_utils import (
    bidirectional_mask_function,
    causal_mask_function,
    prepare_padding_mask,
    sdpa_mask,
)

from cute_kernels.nn.mask_pattern import NO_PATTERN, Pattern, Reading, read_mask
from cute_kernels.nn.padding import Padding, has_holes
from cute_kernels.nn.step import Step
from cute_kernels.nn.tracing import demand

_BLOCK_ENTRIES = 2**23  # of a mask that exist at a time while it is checked
_HOLES_IN_GRAPH = (
    "attention_mask has padding between real tokens, and a graph cannot know that it must copy the "
    "keys; make the mask outside it with create_masks_for_generate, as generate does"
)


@dataclass(frozen=True, eq=False)
class Mask:
    """What a model's layers get as their `attention_mask`, for one forward pass."""

    ndim: ClassVar[int] = 4  # by which transformers tells a finished mask from a padding mask

    sizes: tuple[int, int, int]  # batch, tokens, keys
    pattern: Pattern
    padding: Padding | None
    # The first MLA layer leaves its step here for the others, by device and by pages a sequence.
    steps: dict[tuple[torch.device, int], Step] = field(default_factory=dict)


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable = causal_mask_function,
    attention_mask: Mask | torch.Tensor | None = None,
    *,
    config: Any = None,
    device: torch.device | str = "cpu",
    local_size: int | None = None,
    use_vmap: bool = False,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool | None = None,  # only masks that are not causal give it
    **_: Any,
) -> Mask | None:
    """Takes the arguments of transformers' `sdpa_mask`. Outside a graph it waits for the device."""
    if isinstance(attention_mask, Mask):  # for a StaticCache, generate has made it already
        return attention_mask
    source = _Source(
        sizes=(batch_size, q_length, kv_length),
        q_offset=q_offset,
        kv_offset=kv_offset,
        function=mask_function,
        padding_mask=attention_mask,
        use_vmap=use_vmap,
        device=device,
    )
    is_causal = allow_is_bidirectional_skip is None
    is_causal = is_causal and mask_function is not bidirectional_mask_function
    pattern = _announced(is_causal, local_size, config)
    plain_function = causal_mask_function if is_causal else bidirectional_mask_function
    is_plain = mask_function is plain_function and local_size is None
    # This is off while a StaticCache decodes, whose graph should serve every step.
    may_skip = allow_is_causal_skip or bool(allow_is_bidirectional_skip)
    is_mla = getattr(config, "kv_lora_rank", None) is not None

    if is_plain and attention_mask is None and (pattern.is_full or source.has_no_room):
        mask = Mask(source.sizes, pattern, padding=None)
    else:
        reading = source.reading(pattern)
        if not is_plain:
            reading = source.confirmed(reading)
        mask = _from_reading(reading, may_skip, holes_are_free=is_mla)

    # As for sdpa, None stands for the simplest masks. MLA layers share their step through theirs.
    is_implied = is_plain and (pattern.is_full or q_length in (1, kv_length))
    return None if is_implied and may_skip and mask.padding is None and not is_mla else mask


def as_mask(given: Mask | torch.Tensor, sizes: tuple[int, int, int], causal: bool) -> Mask:
    """Returns what a layer was given as a `Mask`. `causal` is what the layer says of itself."""
    if isinstance(given, Mask):
        if given.sizes != sizes:
            raise ValueError(
                f"attention_mask was made for {list(given.sizes)} sequences, tokens and keys; "
                f"this layer has {list(sizes)}"
            )
        return given
    if torch.compiler.is_compiling():
        raise ValueError(
            "attention_mask has four dimensions, and a graph cannot read its pattern; "
            "give the model a padding mask [batch, keys]"
        )
    return _from_reading(read_mask(given, sizes, causal), may_skip=True, holes_are_free=False)


def from_counts(
    counts: torch.Tensor, sizes: tuple[int, int, int], first: int | torch.Tensor
) -> Mask:
    """Returns the causal mask of a model with an indexer, which never calls `make_mask`.

    Such a model gives its layers `create_compression_mask`'s [batch, keys + 1]: how many real
    tokens precede each column, aligned to the right. `first` columns are cached already.
    """
    batch, tokens, key_count = sizes
    if counts.shape != (batch, key_count + 1):
        raise ValueError(
            f"attention_mask gave counts of shape {list(counts.shape)} for {batch} sequences of "
            f"{key_count} keys; give the model a padding mask [batch, keys]"
        )
    room = key_count - tokens - first
    demand(room >= 0, "the cache has no room for the new tokens")
    increments = counts.diff(dim=1)
    demand((increments <= 1).all(), NO_PATTERN)
    columns = torch.arange(key_count, device=counts.device) + room
    keys = (increments[:, columns.clamp(max=key_count - 1)] > 0) & (columns < key_count)
    reading = Reading(Pattern(causal=True), queries=increments[:, -tokens:] > 0, keys=keys)
    return _from_reading(reading, may_skip=True, holes_are_free=True)


def _announced(is_causal: bool, local_size: int | None, config: Any) -> Pattern:
    if local_size is None:
        return Pattern(is_causal)
    if not is_causal:
        return Pattern(causal=False, window=(local_size, local_size))
    if local_size == getattr(config, "attention_chunk_size", None):
        return Pattern(causal=True, chunk=local_size)
    return Pattern(causal=True, window=local_size)


def _from_reading(reading: Reading, may_skip: bool, holes_are_free: bool) -> Mask:
    queries = reading.queries
    keys = reading.keys
    sizes = (queries.shape[0], queries.shape[1], keys.shape[1])
    if not torch.compiler.is_compiling():
        if may_skip and queries.all() and keys.all():
            return Mask(sizes, reading.pattern, padding=None)
        copies = bool(has_holes(keys))
    elif holes_are_free:  # an MLA cache has none, and expanded keys are a copy anyway
        copies = True
    else:
        demand(~has_holes(keys), _HOLES_IN_GRAPH)
        copies = False
    return Mask(sizes, reading.pattern, Padding.of(queries, keys, has_holes=copies))


@dataclass(frozen=True, eq=False, kw_only=True)
class _Source:
    """A mask as transformers describes it. Offsets are places in the whole padded sequence."""

    sizes: tuple[int, int, int]
    # Of the first query. A StaticCache gives its own counter, which its first layer then advances.
    q_offset: int | torch.Tensor
    kv_offset: int  # of the first key that the cache still has
    function: Callable
    padding_mask: torch.Tensor | None
    use_vmap: bool
    device: torch.device | str

    @property
    def has_no_room(self) -> bool:
        """Whether the host knows that the last query's key is the last of all."""
        _, tokens, keys = self.sizes
        if isinstance(self.q_offset, torch.Tensor):
            return False
        return self.q_offset + tokens == self.kv_offset + keys

    def reading(self, pattern: Pattern) -> Reading:
        """Returns the real queries and the keys that they see, if the mask has this pattern."""
        batch, tokens, key_count = self.sizes
        places = torch.arange(key_count, device=self.device) + self.kv_offset
        if self.padding_mask is None:
            keys = torch.ones((batch, key_count), dtype=torch.bool, device=self.device)
        else:
            whole = prepare_padding_mask(self.padding_mask, key_count, self.kv_offset)
            keys = whole[:, places].bool().expand(batch, -1)
        if pattern.is_full:
            return Reading(pattern, keys.new_ones((batch, tokens)), keys)

        end = self.q_offset + tokens
        demand(end <= self.kv_offset + key_count, "the cache has no room for the new tokens")
        if self.padding_mask is not None:
            demand(
                end <= self.padding_mask.shape[1],
                "attention_mask is too short; it must cover the cached tokens and the new ones",
            )
        keys = keys & (places >= self._first_seen(pattern)) & (places < end)
        return Reading(pattern, keys[:, self._query_columns()], keys)

    def confirmed(self, reading: Reading) -> Reading:
        """Returns the reading if the function agrees with it, or else one of the whole matrix."""
        batch, tokens, keys = self.sizes
        positions = reading.keys.cumsum(1) - 1
        own = positions[:, self._query_columns().clamp(0, keys - 1)]
        if torch.compiler.is_compiling():  # the compiler makes it one reduction, with no matrix
            demand(~reading.differs_from(self._rows(0, tokens), slice(None), own), NO_PATTERN)
            return reading

        block = max(_BLOCK_ENTRIES // max(batch * keys, 1), 1)
        differs = torch.zeros((), dtype=torch.bool, device=self.device)
        for first in range(0, tokens, block):
            rows = slice(first, min(first + block, tokens))
            differs |= reading.differs_from(self._rows(rows.start, rows.stop), rows, own[:, rows])
        return self._read_whole(reading.pattern.causal) if differs else reading

    def _read_whole(self, causal: bool) -> Reading:
        batch, tokens, keys = self.sizes
        seen = self._rows(0, tokens)
        used = min(int(self.q_offset) - self.kv_offset + tokens, keys)
        if seen[:, :, used:].any():
            used = keys
        reading = read_mask(seen[:, None, :, :used], (batch, tokens, used), causal)
        with_room = torch.nn.functional.pad(reading.keys, (0, keys - used))
        return Reading(reading.pattern, reading.queries, with_room)

    def _rows(self, first: int, end: int) -> torch.Tensor:
        """Returns some queries' rows of the matrix: bool [batch, end - first, keys]."""
        batch, _, keys = self.sizes
        return sdpa_mask(
            batch_size=batch,
            q_length=end - first,
            kv_length=keys,
            q_offset=self.q_offset + first,
            kv_offset=self.kv_offset,
            mask_function=self.function,
            attention_mask=self.padding_mask,
            allow_is_causal_skip=False,
            use_vmap=self.use_vmap,
            device=self.device,
        )[:, 0]

    def _query_columns(self) -> torch.Tensor:
        """Returns where each query's own key is among the keys."""
        return torch.arange(self.sizes[1], device=self.device) + (self.q_offset - self.kv_offset)

    def _first_seen(self, pattern: Pattern) -> int | torch.Tensor:
        """Returns the place where the first query's window or chunk starts.

        The kernels count chunks from a request's first key, so no earlier one may be given to them.
        """
        if isinstance(pattern.window, tuple):
            return self.q_offset - pattern.window[0]
        if pattern.window is not None:
            return self.q_offset - pattern.window + 1
        if pattern.chunk is None:
            return 0
        if self.padding_mask is None:
            return self.q_offset // pattern.chunk * pattern.chunk
        left_padding = (self.padding_mask.cumsum(1) == 0).sum(1, keepdim=True)
        real_before = (self.q_offset - left_padding).clamp(min=0)
        return left_padding + real_before // pattern.chunk * pattern.chunk
