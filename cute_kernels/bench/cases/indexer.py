"""`select_keys`, on Gaussian keys that no two requests share."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch

import cute_kernels as ck
from cute_kernels.bench.calls import Batch
from cute_kernels.bench.cases.problem import BenchProblem, Device, Outputs, WrongResult, total_bytes
from cute_kernels.bench.cases.stock import gather_pages
from cute_kernels.bench.inputs import Inputs
from cute_kernels.bench.layers.indexer import Indexer
from cute_kernels.formats import INDEX_CHANNELS
from cute_kernels.ops.backend import with_dsl
from cute_kernels.reference.index_cache import decoded, encoded
from cute_kernels.reference.indexer import SELECTION_BOUND, index_scores, selection_errors


@dataclass(frozen=True, eq=False)
class SelectKeys(BenchProblem):
    q: torch.Tensor  # [batch, tokens, heads, 128]
    weights: torch.Tensor
    keys: ck.IndexCache
    block_table: torch.Tensor
    seq_lens: torch.Tensor  # every request fills its pages
    topk: int

    @classmethod
    def random(
        cls, device: Device, *, batch: int, heads: int, keys: int, tokens: int = 1, topk: int = 2048
    ) -> Self:
        indexer = Indexer(heads=heads, topk=topk)
        call = indexer.select_keys(Inputs(device), Batch(batch, tokens, keys, shorter_by=0))
        return cls(**call.arguments)

    def run(self) -> Outputs:
        return ck.select_keys(**vars(self))

    def unfused(self) -> Outputs:
        format = self.keys.described
        pages = gather_pages(self.keys.pool.flatten(1), self.block_table.flatten())
        gathered = ck.IndexCache.wrap(pages.unflatten(1, (-1, format.width)), format.name)
        k = decoded(gathered.codes, gathered.scales.view(torch.float32), format, torch.float32)
        q = decoded(*encoded(self.q, format), format, torch.float32)
        products = q @ k.view(len(q), 1, -1, INDEX_CHANNELS).mT
        scores = (self.weights.unsqueeze(2) @ products.relu()).squeeze(2)

        tokens, length = scores.shape[1:]
        ahead = torch.arange(length, device=q.device) - (length - tokens)
        is_unseen = ahead > torch.arange(tokens, device=q.device)[:, None]
        best = scores.masked_fill(is_unseen, -math.inf).topk(self.topk).indices.sort().values
        page = self.keys.page_size
        entries = self.block_table[:, None].expand(-1, tokens, -1).gather(2, best // page)
        slots = (entries * page + best % page).int()
        return slots, slots.new_full(slots.shape[:2], self.topk)

    def check(self, outputs: Outputs) -> float:
        slots, counts = outputs
        errors = selection_errors(slots, counts, self._scores(torch.float64))
        wrong = errors > SELECTION_BOUND
        if wrong.any():
            raise WrongResult(
                f"{int(wrong.sum())} rows of slots are past their bound; "
                f"the worst is {errors.max():.2e}"
            )
        return errors.max().item()

    def complete_scratch(self, scratch: torch.Tensor) -> None:
        """Zeros would all tie, and the selector would finish sooner than on real scores."""
        layout = with_dsl("kernels.common.indexer.scores")
        width = self.block_table.shape[1] * self.keys.page_size
        shape = (self.weights[..., 0].numel(), layout.Scores.row_length(width))
        if scratch.dtype is not torch.float32 or scratch.shape != shape:
            return
        for token, scores, _ in self._scores(torch.float32):
            level = torch.nn.functional.pad(scores, (0, width - len(scores)), value=layout.PADDING)
            for number, values in enumerate((level, level.view(-1, layout.FAN).amax(1))):
                start = layout.level_start(width, number)
                scratch[token, start : start + len(values)] = values

    @property
    def least_bytes(self) -> int:
        results = self.weights[..., 0].numel() * (self.topk + 1) * torch.int32.itemsize
        inputs = (self.q, self.weights, self.keys.pool, self.block_table, self.seq_lens)
        return total_bytes(*inputs) + results

    @property
    def flops(self) -> dict[int, int]:
        return {8: 2 * self.q.numel() * self.block_table.shape[1] * self.keys.page_size}

    @property
    def unfused_note(self) -> str:
        return "keys widened to fp32 in each call"

    def _scores(self, precision: torch.dtype) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
        return index_scores(
            self.q, self.weights, self.keys, self.block_table, self.seq_lens, precision=precision
        )
