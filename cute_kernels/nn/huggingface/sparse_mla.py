"""mla.py for DeepSeek-V3.2 and GLM-5, whose layers attend to the keys that an indexer selects."""

from typing import Any, ClassVar

import torch
from torch.utils.weak import WeakIdKeyDictionary
from transformers import Cache

from cute_kernels.formats import DEFAULT_INDEX_FORMAT, INDEX_CHANNELS
from cute_kernels.nn.huggingface.attention import check_call
from cute_kernels.nn.huggingface.indexed_cache import (
    IndexedRows,
    StaticIndexedLayer,
    indexed_layer,
    new_index_pool,
)
from cute_kernels.nn.huggingface.latent_cache import PAGE_SIZE
from cute_kernels.nn.huggingface.mask import Mask, from_counts
from cute_kernels.nn.huggingface.mla import FusedForward, Rotation, mask_sizes
from cute_kernels.ops.indexer.cache import IndexCache
from cute_kernels.ops.indexer.select import select_keys
from cute_kernels.ops.supports import supports

# What each forward pass's counts were read as, so that its layers share a mask and so a step.
_masks = WeakIdKeyDictionary()


class SparseForward(FusedForward):
    CLASSES: ClassVar[tuple[str, ...]] = (
        "transformers.models.deepseek_v32.modeling_deepseek_v32.DeepseekV32Attention",
        "transformers.models.glm_moe_dsa.modeling_glm_moe_dsa.GlmMoeDsaAttention",
    )
    FOR_OTHER_CLASSES: ClassVar[str] = "its indexer may select in another way"

    def __init__(self, module: Any, name: str) -> None:
        super().__init__(module, name)
        if module.indexer is not None:
            self._check_indexer()
        elif module.layer_idx == 0:
            raise ValueError(f"{name} shares the selection of an earlier layer, and is the first")

    def allocate(self, cache: Cache, batch: int) -> None:
        super().allocate(cache, batch)
        rows = self._rows(cache)
        if isinstance(rows, StaticIndexedLayer) and self.layer.indexer is not None:
            rows.index_pool(rows.keys.shape[2] // PAGE_SIZE)

    def _rows(self, cache: Cache) -> IndexedRows:
        return indexed_layer(cache, self.module.layer_idx)

    def _attend(
        self,
        hidden_states: torch.Tensor,
        *,
        position_embeddings: Rotation,
        attention_mask: Any,
        cache: Cache | None = None,
        prev_topk_indices: list[torch.Tensor] | None = None,
        **others: Any,
    ) -> tuple[Any, ...]:
        """GLM-5 hands a third result to its next layer. Ours is the slots and counts, if any."""
        check_call(self.module, hidden_states, others)
        device = hidden_states.device
        rows = None if cache is None else self._rows(cache)
        mask = self._mask(attention_mask, hidden_states, rows)
        step, pool = self._make_room(rows, mask, position_embeddings, device)

        keys = None
        if self.layer.indexer is None:  # every layer's pool has the same pages
            step.chosen.extend(each.to(device) for each in prev_topk_indices or ())
        else:
            batch, pages = step.block_table.shape
            held = new_index_pool(batch, pages, device) if rows is None else rows.index_pool(pages)
            keys = IndexCache.wrap(held.flatten(0, 1), DEFAULT_INDEX_FORMAT)
        out = self._run(hidden_states, step, cache=pool, index_cache=keys)
        return (out, None, step.chosen) if hasattr(self.module, "skip_topk") else (out, None)

    def _mask(self, counts: torch.Tensor, x: torch.Tensor, rows: IndexedRows | None) -> Mask:
        is_shared = not torch.compiler.is_compiling()
        # The first layer always reads them, since a caller may refill one tensor for every step.
        if is_shared and self.module.layer_idx > 0 and counts in _masks:
            return _masks[counts]
        first = 0 if rows is None else rows.get_seq_length()
        mask = from_counts(counts.to(x.device), mask_sizes(x, rows), first)
        if is_shared:
            _masks[counts] = mask
        return mask

    def _check_indexer(self) -> None:
        """`enable`'s trial is too short to select anything."""
        w = self.layer.indexer
        if w is None:
            raise ValueError(
                f"{self.name}.indexer has heads of {self.module.indexer.head_dim} channels; "
                f"the kernels take {INDEX_CHANNELS}"
            )
        q = w.key.new_empty((1, 1, w.heads, INDEX_CHANNELS))
        keys = IndexCache.allocate(1, PAGE_SIZE, DEFAULT_INDEX_FORMAT, device=q.device)
        table = q.new_zeros((1, 1), dtype=torch.int32)
        weights = q.new_empty(q.shape[:-1], dtype=torch.float32)
        reason = supports(
            select_keys, q, weights, keys, table, table[0], topk=self.layer.config.topk
        )
        if reason is not None:
            raise ValueError(f"{self.name}.indexer cannot run as select_keys: {reason}")
