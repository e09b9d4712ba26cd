"""Chooses the compressed keys that each token attends to, by narrower keys of its own."""

from dataclasses import dataclass

import torch

from cute_kernels.formats import INDEX_CHANNELS
from cute_kernels.nn.v4.compressor import Compressor
from cute_kernels.nn.v4.rows import Rotation, Scatter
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

    def append(self, rows: torch.Tensor, step: V4Step, keys: IndexCache) -> None:
        """Store the completed groups' keys as `keys.write` would, with no read on the host."""
        ratio = self.compressor.ratio
        scatter = step.shared(
            ("index keys", ratio, keys.pages),
            lambda: Scatter.of(step.completed_groups(ratio).slots, keys.pages, keys.page_size),
        )
        codes, scales = encoded(rows, keys.described)
        scatter.put(codes, keys.codes)
        scatter.put(as_stored(scales, keys.described), keys.scales)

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
            step.compressed_counts(self.compressor.ratio),
            topk=self.topk,
        )
        return slots[:, 0], counts[:, 0]
