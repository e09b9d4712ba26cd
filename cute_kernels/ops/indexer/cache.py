"""`IndexCache`: a checked view of the indexer's paged keys."""

from dataclasses import dataclass
from typing import Self

import torch

from cute_kernels.formats import INDEX_FORMATS
from cute_kernels.ops import checks
from cute_kernels.ops.checks import check_tensor
from cute_kernels.reference.index_cache import IndexViews
from cute_kernels.runtime.memory import padded_zeros
from cute_kernels.runtime.signature import INT32_MAX


@dataclass(frozen=True, eq=False)
class IndexCache(IndexViews):
    """The indexer's keys, in a pool that is never copied. docs/indexer.md has the formats."""

    # A model may build a cache inside `torch.compile`, so this and `wrap` must stay traceable.
    def __post_init__(self) -> None:
        checks.check_choice("format", self.format, INDEX_FORMATS)
        checks.check_instance("hadamard", self.hadamard, bool)
        pool = self.pool
        width = self.described.width
        check_tensor("pool", pool, (torch.uint8,), ("pages", "page", width))
        if self.page_size == 0:
            raise ValueError(f"pool has shape {list(pool.shape)}; a page must hold a key or more")
        if self.pages and not pool[0].is_contiguous():
            raise ValueError(
                f"pool has strides {list(pool.stride())}; each page must be contiguous, "
                "since its scales follow all its keys"
            )
        if self.pages * self.page_size > INT32_MAX:
            raise ValueError(
                f"pool has {self.pages * self.page_size} slots; an int32 can name {INT32_MAX}"
            )

    @classmethod
    def wrap(cls, pool: torch.Tensor, format: str, *, hadamard: bool = False) -> Self:
        """View an engine's uint8 pool [pages, page, 132 or 68]. A head dimension of 1 is accepted.

        With `hadamard`, its keys are turned by the Hadamard matrix, and so are their queries.
        """
        if isinstance(pool, torch.Tensor) and pool.ndim == 4:
            pool = pool.squeeze(2 if pool.shape[2] == 1 else 1)
        return cls(pool, format, hadamard)

    @classmethod
    def allocate(
        cls,
        pages: int,
        page_size: int,
        format: str,
        *,
        hadamard: bool = False,
        device: torch.device | str | None = None,
    ) -> Self:
        """Returns a zeroed cache."""
        checks.check_choice("format", format, INDEX_FORMATS)
        if pages < 0 or page_size < 1:
            raise ValueError(
                f"pages is {pages} and page_size is {page_size}; they must be at least 0 and 1"
            )
        shape = (pages, page_size, INDEX_FORMATS[format].width)
        return cls(padded_zeros(shape, torch.uint8, device), format, hadamard)

    @property
    def device(self) -> torch.device:
        return self.pool.device
