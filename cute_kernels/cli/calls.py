"""A made-up call of an operator: its random tensors, and the batch that gives them their sizes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch


class Tensors:
    """Gives the same random values on any device, and no values on the meta device."""

    def __init__(self, device: torch.device | str) -> None:
        self.device, self._generator = torch.device(device), torch.Generator().manual_seed(0)

    def normal(self, shape: Sequence[int], dtype: torch.dtype, std: float = 1.0, mean: float = 0.0) -> torch.Tensor:
        if self.device.type == "meta":
            return torch.empty(shape, dtype=dtype, device=self.device)
        values = torch.randn(shape, generator=self._generator, device="cpu") * std + mean
        return (values.clamp(-127, 127) if dtype.itemsize == 1 else values).to(dtype).to(self.device)

    def scales(self, shape: Sequence[int], about: float) -> torch.Tensor:
        return self.normal(shape, torch.float32, about / 8, about)

    def distinct(self, shape: Sequence[int], below: int, dtype: torch.dtype) -> torch.Tensor:
        """Indices, which repeat only if there are more than `below`."""
        if self.device.type == "meta":
            return self.normal(shape, dtype)
        order = torch.randperm(max(math.prod(shape), below), generator=self._generator, device="cpu") % below
        return order[: math.prod(shape)].reshape(shape).to(self.device, dtype, copy=True)

    def int32(self, values: Sequence[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)


@dataclass(frozen=True)
class Batch:
    requests: int
    tokens: int = 1  # new ones, in each request
    keys: int = 256  # in the longest request
    ragged: bool = False  # whether attention is given cu_seqlens_q

    @property
    def leading(self) -> tuple[int, ...]:
        return (self.requests * self.tokens,) if self.ragged else (self.requests, self.tokens)

    def pages(self, page_size: int) -> int:
        return self.requests * -(-max(self.keys, self.tokens) // page_size)

    def lengths(self, make: Tensors) -> torch.Tensor:
        return make.int32([max(self.keys - 37 * request, self.tokens) for request in range(self.requests)])

    def paging(self, make: Tensors, page_size: int) -> dict[str, Any]:
        pages = self.pages(page_size)
        table = make.distinct((self.requests, pages // self.requests), pages, torch.int32)
        starts = make.int32(range(0, self.requests * self.tokens + 1, self.tokens))
        ragged = {"cu_seqlens_q": starts, "max_seqlen_q": self.tokens} if self.ragged else {}
        return {"block_table": table, "seq_lens": self.lengths(make), **ragged}

    def slots(self, make: Tensors, page_size: int) -> torch.Tensor:
        return make.distinct(self.leading, self.pages(page_size) * page_size, torch.int64)


@dataclass(frozen=True, eq=False)
class Call:
    operator: Callable[..., Any]
    arguments: dict[str, Any]
    written: Callable[[], Sequence[torch.Tensor]] = field(default=tuple)  # reads back what it writes in place

    def __call__(self) -> Any:
        return self.operator(**self.arguments)


Recipe = Callable[[Tensors, Batch], Call]
