"""FlashInfer's queries, dense or ragged, and what their requests' tensors mean for each token."""

from typing import Any

import torch

from cute_kernels.formats import E4M3
from cute_kernels.ops.checks import FLOATS, INDICES, check_tensor


def _ends(starts: torch.Tensor) -> torch.Tensor:
    return starts[1:].cummax(0).values  # unused requests may be padded with 0 or -1


def shaped(name: str, tensor: torch.Tensor, leading: torch.Size, *row: int | str) -> torch.Tensor:
    """Returns a tensor of indices with its tokens shaped as `leading`. They may also come flat."""
    check_tensor(name, tensor, INDICES, (..., *row))
    token_dims = tensor.ndim - len(row)
    if tensor.shape[:token_dims].numel() != leading.numel():
        raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be {[*leading, *row]}")
    return tensor.reshape(*leading, *tensor.shape[token_dims:])


def of_each_token(last_lengths: torch.Tensor, tokens: int) -> torch.Tensor:
    """Returns [request, token]: the keys that each sees, when the last sees `last_lengths`."""
    if tokens == 1:
        return last_lengths[:, None]
    offsets = torch.arange(1 - tokens, 1, dtype=last_lengths.dtype, device=last_lengths.device)
    return last_lengths[:, None] + offsets


class QueryTokens:
    """Gives each query token what its request has.

    With one token a request, as in decoding, that launches nothing.
    """

    def __init__(self, query: torch.Tensor, starts: torch.Tensor | None) -> None:
        self.names = ("batch", "tokens") if starts is None else ("tokens",)
        if not isinstance(query, torch.Tensor) or query.ndim != len(self.names) + 2:
            check_tensor("query", query, (*FLOATS, E4M3.dtype), (*self.names, "heads", "channels"))
        is_index = type(starts) is torch.Tensor and starts.dtype in INDICES and starts.ndim == 1
        if starts is not None and not is_index:
            check_tensor("cum_seq_lens_q", starts, INDICES, ("requests + 1",))
        self.shape = query.shape[:-2]
        self.starts = starts
        self.device = query.device
        self.count = self.shape.numel()
        self.requests = self.shape[0] if starts is None else starts.shape[0] - 1

    def shaped(self, name: str, tensor: torch.Tensor, *row: int) -> torch.Tensor:
        return shaped(name, tensor, self.shape, *row)

    def own_counts(self, lengths: torch.Tensor) -> torch.Tensor | None:
        """Returns the lengths if each is one token's. FlashInfer drops those of longer requests."""
        check_tensor("seq_lens", lengths, INDICES, (...,))
        if lengths.shape == (self.requests,) and self.requests != self.count:
            return None
        return self.shaped("seq_lens", lengths)

    def spread(self, name: str, tensor: Any, *row: str) -> torch.Tensor:
        """Repeat each request's entry, of the shape `row`, for each of its tokens."""
        self.check_per_request(name, tensor, *row)
        if self.starts is None:
            return tensor if self.shape[1] == 1 else tensor.repeat_interleave(self.shape[1], 0)
        return tensor[self._requests_of(self._rows(), _ends(self.starts))]

    def visible(self, name: str, lengths: Any) -> torch.Tensor:
        """Returns how many keys each token sees, when the last of a request sees `lengths`."""
        self.check_per_request(name, lengths)
        if self.starts is not None:
            ends = _ends(self.starts)
            rows = self._rows()
            requests = self._requests_of(rows, ends)
            later_tokens = ends[requests] - 1 - rows
            return (lengths[requests] - later_tokens).where(later_tokens >= 0, 0)
        if self.shape[1] == 1:
            return lengths
        return of_each_token(lengths, self.shape[1]).flatten()

    def check_per_request(self, name: str, tensor: Any, *row: str) -> None:
        """`check_tensor`, but with a quicker yes. Each call with DCP asks three times."""
        is_index = type(tensor) is torch.Tensor and tensor.dtype in INDICES
        if not (is_index and tensor.ndim == 1 + len(row) and tensor.shape[0] == self.requests):
            check_tensor(name, tensor, INDICES, (self.requests, *row))

    def _requests_of(self, rows: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        return torch.searchsorted(ends, rows, right=True).clamp(max=self.requests - 1)

    def _rows(self) -> torch.Tensor:
        return torch.arange(self.count, dtype=torch.int32, device=self.device)
