"""Turns a padded batch into ragged form. No shape here depends on a tensor's values."""

from dataclasses import dataclass
from typing import Self

import torch


@dataclass(frozen=True, eq=False)
class RaggedBatch:
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    cu_seqlens_q: torch.Tensor
    cu_seqlens_k: torch.Tensor


@dataclass(frozen=True, eq=False)
class Padding:
    queries: torch.Tensor  # bool [batch, tokens]: those that are real
    keys: torch.Tensor  # bool [batch, keys]
    order: torch.Tensor  # [batch · tokens]: the real queries, and then the others
    cu_seqlens_q: torch.Tensor
    # [batch, 2]: where each sequence's keys start and end. None if padding may stand among them.
    spans: torch.Tensor | None

    @classmethod
    def of(cls, queries: torch.Tensor, keys: torch.Tensor, has_holes: bool) -> Self:
        return cls(
            queries=queries,
            keys=keys,
            order=real_first(queries),
            cu_seqlens_q=cu_seqlens_of(queries),
            spans=None if has_holes else _spans(keys),
        )

    def to(self, device: torch.device) -> "Padding":
        """For a model whose layers lie on several devices."""
        if self.keys.device == device:
            return self
        return Padding.from_tensors([tensor.to(device) for tensor in self.tensors()])

    def tensors(self) -> list[torch.Tensor]:
        """Returns the fields as an operator of torch can take them."""
        always = [self.queries, self.keys, self.order, self.cu_seqlens_q]
        return always if self.spans is None else [*always, self.spans]

    @classmethod
    def from_tensors(cls, tensors: list[torch.Tensor]) -> Self:
        queries, keys, order, cu_seqlens_q, *spans = tensors
        return cls(queries, keys, order, cu_seqlens_q, spans[0] if spans else None)

    def ragged(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> RaggedBatch:
        """From [batch, tokens, heads, ·]. K and V are copied only if padding stands among them."""
        q = _gathered(q, self.order)
        pitch = _pitch(k)
        if self.spans is None or pitch is None or pitch != _pitch(v):
            order = real_first(self.keys)
            return RaggedBatch(
                q=q,
                k=_gathered(k, order),
                v=_gathered(v, order),
                cu_seqlens_q=self.cu_seqlens_q,
                cu_seqlens_k=cu_seqlens_of(self.keys),
            )
        # The sequences are seen as one long one. What lies between two of them is a request that
        # has no queries.
        rows = (len(k) - 1) * pitch + k.shape[1]
        origins = torch.arange(len(k), dtype=torch.int32, device=k.device)[:, None] * pitch
        return RaggedBatch(
            q=q,
            k=k.as_strided((rows, *k.shape[2:]), k.stride()[1:]),
            v=v.as_strided((rows, *v.shape[2:]), v.stride()[1:]),
            cu_seqlens_q=self.cu_seqlens_q.repeat_interleave(2)[1:-1],
            cu_seqlens_k=(origins + self.spans).flatten(),
        )

    def restored(self, out: torch.Tensor) -> torch.Tensor:
        """Returns the ragged queries' results as [batch, tokens, ...]."""
        return (
            torch.empty_like(out).index_copy_(0, self.order, out).unflatten(0, self.queries.shape)
        )


def cu_seqlens_of(is_real: torch.Tensor) -> torch.Tensor:
    """Returns where each sequence's real tokens [batch, ·] start once the padding is gone."""
    return torch.nn.functional.pad(is_real.sum(1).cumsum(0, dtype=torch.int32), (1, 0))


def real_first(is_real: torch.Tensor) -> torch.Tensor:
    """Returns the flat places of the real tokens [batch, ·], and then those of the padding."""
    return (~is_real).flatten().to(torch.uint8).argsort(stable=True)


def has_holes(is_real: torch.Tensor) -> torch.Tensor:
    """Whether padding stands between two real tokens of some sequence [batch, ·]."""
    runs = is_real[:, 0] + (is_real[:, 1:] & ~is_real[:, :-1]).sum(1)
    return (runs > 1).any()


def _spans(is_real: torch.Tensor) -> torch.Tensor:
    first = is_real.int().argmax(1)
    return torch.stack((first, first + is_real.sum(1)), 1).int()


def _gathered(tensor: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    """Returns the tokens of [batch, tokens, ...] at some flat places."""
    tokens = tensor.shape[1]
    return tensor.flatten(0, 1)[order] if tokens == 1 else tensor[order // tokens, order % tokens]


def _pitch(keys: torch.Tensor) -> int | None:
    """Returns the tokens from one sequence's start to the next's, if they are a whole number."""
    pitch, rest = divmod(keys.stride(0), max(keys.stride(1), 1))
    return None if rest or pitch < keys.shape[1] else pitch
