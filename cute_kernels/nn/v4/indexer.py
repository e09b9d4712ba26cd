"""Chooses the compressed keys that each token attends to, by narrower keys of its own."""

from dataclasses import dataclass

import torch

from cute_kernels.formats import INDEX_CHANNELS
from cute_kernels.nn.v4.compressor import Compressor
from cute_kernels.nn.v4.rows import Rotation, put_rows
from cute_kernels.nn.v4.step import V4Step
from cute_kernels.ops.indexer.cache import IndexCache
from cute_kernels.ops.indexer.select import select_keys
from cute_kernels.reference.index_cache import as_stored, encoded
from cute_kernels.reference.indexer import weight_factor


@dataclass(frozen=True, eq=False)
class Indexer:
    compressor: Compressor
    w_q: torch.Tensor  # [heads · 128, rank]
    w_w: torch.Tensor  # [heads, hidden]
    topk: int

    def select(
        self, x: torch.Tensor, cq: torch.Tensor, rotation: Rotation, step: V4Step, keys: IndexCache
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns each token's slots [tokens, topk], and their counts."""
        heads = len(self.w_w)
        q = torch.nn.functional.linear(cq, self.w_q).unflatten(1, (heads, INDEX_CHANNELS))
        weights = torch.nn.functional.linear(x, self.w_w).float() * weight_factor(heads)
        # To `select_keys`, each of a request's tokens sees one more key than the one before. Here
        # that is every few tokens, so each token is a request of its own.
        slots, counts = select_keys(
            rotation.apply_(q)[:, None],
            weights[:, None],
            keys,
            step.table_by_token(),
            step.compressed_counts(len(self.compressor.bias)),
            topk=self.topk,
        )
        return slots[:, 0], counts[:, 0]


def append_keys(rows: torch.Tensor, slots: torch.Tensor, keys: IndexCache) -> None:
    """Store what `keys.write` would, with no read on the host."""
    codes, scales = encoded(rows, keys.described)
    put_rows(keys.codes, slots, codes)
    put_rows(keys.scales, slots, as_stored(scales, keys.described))
