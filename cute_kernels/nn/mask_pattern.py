"""Reads a transformers attention mask as padding and one of `ck.attention`'s masks, or refuses it.

Many models tell their window or their chunks only to the mask. So the pattern is guessed from the
mask itself, and a guess counts only if it gives back every entry of the real queries' rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

ROOM_AFTER_QUERIES = (
    "the keys have room after the last query, as a StaticCache's do, and nothing says how much; "
    "give the model a padding mask [batch, keys], or none"
)
NO_PATTERN = (
    "attention_mask is more than padding with a causal mask, a window or chunks: "
    "it may pack sequences, "
    'have padding inside a window or a chunk, or mask by images; use attn_implementation="sdpa"'
)


@dataclass(frozen=True)
class Pattern:
    """`ck.attention`'s arguments of these names."""

    causal: bool
    window: int | tuple[int, int] | None = None
    chunk: int | None = None

    @property
    def is_full(self) -> bool:
        return not self.causal and self.window is None


@dataclass(frozen=True, eq=False)
class Reading:
    pattern: Pattern
    queries: torch.Tensor  # bool [batch, tokens]: those that are not padding
    keys: torch.Tensor  # bool [batch, keys]: those that any query sees

    def differs_from(self, seen: torch.Tensor, rows: slice, own: torch.Tensor) -> torch.Tensor:
        """Whether a real query among `rows` would see other keys than `seen` [batch, rows, keys].

        `own` [batch, rows] is their positions among the real keys.
        """
        positions = self.keys.cumsum(1) - 1
        expected = self.keys[:, None] & _visible(self.pattern, own[:, :, None], positions[:, None])
        return ((seen != expected) & self.queries[:, rows, None]).any()


def read_mask(mask: torch.Tensor, shape: tuple[int, int, int], causal: bool) -> Reading:
    """`shape` is [batch, tokens, keys], and `causal` is what the layer says of itself.

    This waits for the device.
    """
    batch, tokens, key_count = shape
    shapes = [(rows, 1, queries, key_count) for rows in (1, batch) for queries in (1, tokens)]
    if mask.dtype is not torch.bool or mask.shape not in shapes:
        raise ValueError(
            f"attention_mask is {mask.dtype} {list(mask.shape)}; "
            "give the model a padding mask [batch, keys]"
        )
    seen = mask[:, 0].expand(shape)
    keys = seen.any(1)
    if not causal and not (seen != keys[:, None]).any():
        return Reading(Pattern(causal=False), torch.ones_like(seen[:, :, 0]), keys)
    if tokens > key_count:
        raise ValueError(NO_PATTERN)

    queries = seen[:, :, -tokens:].diagonal(dim1=1, dim2=2)  # a real token sees itself
    if causal and not queries.any() and keys.any():
        raise ValueError(ROOM_AFTER_QUERIES)
    # Positions once the unseen keys are gone. Those are padding, or lie before the first query's
    # window or chunk, so a chunk starts at position 0 however the batch is padded on the left and
    # however much the cache has dropped.
    positions = keys.cumsum(1) - 1
    if torch.equal(queries, keys[:, -tokens:]):  # or else the queries are not the last of the keys
        for pattern in _guesses(seen, queries, positions):
            reading = Reading(pattern, queries, keys)
            if not reading.differs_from(seen, slice(None), positions[:, -tokens:]):
                return reading
    raise ValueError(NO_PATTERN)


def _guesses(
    seen: torch.Tensor, queries: torch.Tensor, positions: torch.Tensor
) -> Iterator[Pattern]:
    """Yields the patterns that fit how far the real queries see to either side."""
    yield Pattern(causal=True)

    # argmax gives the first of equal values.
    first = seen.view(torch.uint8).argmax(2)
    last = seen.shape[2] - 1 - seen.flip(2).view(torch.uint8).argmax(2)
    own = positions[:, -seen.shape[1] :]
    left = int(((own - positions.gather(1, first)) * queries).max())
    right = int(((positions.gather(1, last) - own) * queries).max())
    if right:
        yield Pattern(causal=False, window=(left, right))
    else:
        yield Pattern(causal=True, window=left + 1)
        yield Pattern(causal=True, chunk=left + 1)  # the last query of a chunk sees all of it


def _visible(pattern: Pattern, own: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    if isinstance(pattern.window, tuple):
        left, right = pattern.window
        return (other >= own - left) & (other <= own + right)
    if pattern.window is not None:
        return (other > own - pattern.window) & (other <= own)
    if pattern.chunk is not None:
        return (other >= own - own % pattern.chunk) & (other <= own)
    return other <= own if pattern.causal else torch.ones_like(other, dtype=torch.bool)
