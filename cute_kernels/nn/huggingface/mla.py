"""Runs one of transformers' MLA layers as an `MlaAttention`, on the caller's cache and RoPE."""

import dataclasses
from typing import Any, ClassVar

import torch
from transformers import Cache

from cute_kernels.formats import DEFAULT_FORMAT, ROPE
from cute_kernels.nn.huggingface.attention import NAME, check_call
from cute_kernels.nn.huggingface.latent_cache import (
    PAGE_SIZE,
    LatentRows,
    StaticLatentLayer,
    latent_layer,
    new_pool,
)
from cute_kernels.nn.huggingface.mask import Mask, as_mask
from cute_kernels.nn.mla_attention import MlaAttention
from cute_kernels.nn.step import Step, StepPlanner
from cute_kernels.nn.tracing import without_gradient
from cute_kernels.ops.mla.cache import MlaCache

Rotation = tuple[torch.Tensor, torch.Tensor] | torch.Tensor  # a model's `position_embeddings`


def is_mla(module: torch.nn.Module) -> bool:
    return hasattr(module, "kv_a_proj_with_mqa")


def is_sparse(module: torch.nn.Module) -> bool:
    """A layer that shares an earlier one's selection has None for an indexer."""
    return is_mla(module) and hasattr(module, "indexer")


class FusedForward:
    """Takes the place of a layer's `forward`, which runs again if the model is switched back.

    The kernels read a packed copy of the weights, and the module keeps its own.
    """

    # Their `forward` computes just what MlaAttention does. Kimi K2 runs on DeepSeek-V3's.
    CLASSES: ClassVar[tuple[str, ...]] = (
        "transformers.models.deepseek_v2.modeling_deepseek_v2.DeepseekV2Attention",
        "transformers.models.deepseek_v3.modeling_deepseek_v3.DeepseekV3Attention",
        "transformers.models.glm4_moe_lite.modeling_glm4_moe_lite.Glm4MoeLiteAttention",
    )
    FOR_OTHER_CLASSES: ClassVar[str] = "cache_dtype=None runs ck.attention on its expanded keys"

    def __init__(self, module: Any, name: str) -> None:
        """`name` is the module's in its model. This changes nothing."""
        kind = type(module)
        if f"{kind.__module__}.{kind.__name__}" not in self.CLASSES:
            known = ", ".join(each.rpartition(".")[2] for each in self.CLASSES)
            raise ValueError(
                f"{name} is a {kind.__name__}, and the MLA kernels are known to compute only "
                f"transformers' own {known}; {self.FOR_OTHER_CLASSES}"
            )
        self.module = module
        self.name = name
        self.own_forward = own_forward_of(module)
        self._pack()

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if self.module.config._attn_implementation != NAME:
            return self.own_forward(*arguments, **options)
        if not torch.compiler.is_compiling():
            self.follow_weights()
        return self._attend(*arguments, **options)

    def follow_weights(self) -> None:
        """Pack the weights again if they were moved, cast, replaced or written."""
        if self._packed_from != _versions(self.module):
            self._pack()

    def allocate(self, cache: Cache, batch: int) -> None:
        """Give a static cache its memory for this layer now, so that no graph does."""
        rows = self._rows(cache)
        if isinstance(rows, StaticLatentLayer) and not rows.is_initialized:
            rows.allocate(batch, self.module.o_proj.weight.device)

    def _rows(self, cache: Cache) -> LatentRows:
        return latent_layer(cache, self.module.layer_idx)

    def _pack(self) -> None:
        self.layer = MlaAttention.from_huggingface(self.module, prefix=f"{self.name}.")
        self.layer.softmax_scale = self.module.scaling
        self._packed_from = _versions(self.module)

    def _attend(
        self,
        hidden_states: torch.Tensor,
        *,
        position_embeddings: Rotation,
        attention_mask: Mask | torch.Tensor | None,
        cache: Cache | None = None,
        **others: Any,
    ) -> tuple[Any, ...]:
        """Returns what the module's own `forward` does, with None for attention's weights."""
        check_call(self.module, hidden_states, others)
        rows = None if cache is None else self._rows(cache)
        mask = _causal_mask(attention_mask, mask_sizes(hidden_states, rows))
        step, pool = self._make_room(rows, mask, position_embeddings, hidden_states.device)
        return self._run(hidden_states, step, cache=pool), None

    def _make_room(
        self, rows: LatentRows | None, mask: Mask, rotation: Rotation, device: torch.device
    ) -> tuple[Step, MlaCache]:
        """Count the new tokens in the cache, and return where the kernels will put them."""
        batch, tokens, keys = mask.sizes
        if mask.padding is None:
            is_real = torch.ones((), dtype=torch.bool, device=device).expand(batch, keys)
        else:
            is_real = mask.padding.keys.to(device)

        if rows is None:
            columns = tokens
            pool = new_pool(batch, tokens, device)
        else:
            if self.module.layer_idx == 0:  # every layer has seen the same masks
                rows.check_mask(is_real)
            columns = rows.columns_after(tokens)
            pool = rows.extend(is_real, tokens)

        step = self._step(mask, columns, pool.shape[2] // PAGE_SIZE, device)
        cos, sin = (
            step.arranged(table.to(device).expand(batch, tokens, -1))
            for table in _cos_and_sin(rotation)
        )
        pages = pool.view(-1, PAGE_SIZE, pool.shape[3])
        return dataclasses.replace(step, cos=cos, sin=sin), MlaCache.wrap(pages, DEFAULT_FORMAT)

    def _run(self, hidden_states: torch.Tensor, step: Step, **caches: Any) -> torch.Tensor:
        out = self.layer(hidden_states, step, **caches)
        if not torch.is_grad_enabled():
            return out
        return without_gradient(out, hidden_states, *self.module.parameters())

    def _step(self, mask: Mask, columns: int, pages: int, device: torch.device) -> Step:
        """Returns the step for sequences of so many pages each, one after the other in the pool."""
        is_shared = not torch.compiler.is_compiling()  # a graph would have to return it
        if is_shared and (device, pages) in mask.steps:
            return mask.steps[device, pages]

        batch, tokens, keys = mask.sizes
        planner = StepPlanner(
            page_size=PAGE_SIZE, rank=0, ranks=1, frequencies=self.layer.frequencies, rope_gain=1.0
        )
        table = torch.arange(batch * pages, dtype=torch.int32, device=device).view(batch, pages)
        if mask.padding is None:
            step = planner.dense(table, table.new_full((batch,), keys), tokens)
            step = dataclasses.replace(step, most_keys=keys, max_seqlen_k=keys)
        else:
            padding = mask.padding.to(device)
            seq_lens = padding.keys.sum(1, dtype=torch.int32)
            step = planner.without_padding(table, seq_lens, padding.queries, columns)
        if is_shared:
            mask.steps[device, pages] = step
        return step


def own_forward_of(module: Any) -> Any:
    """Returns what the module ran before any `FusedForward` took its place."""
    forward = module.forward
    return forward.own_forward if isinstance(forward, FusedForward) else forward


def mask_sizes(hidden_states: torch.Tensor, rows: LatentRows | None) -> tuple[int, int, int]:
    """Returns the batch, the new tokens and the keys."""
    batch, tokens, _ = hidden_states.shape
    return batch, tokens, tokens if rows is None else rows.get_mask_sizes(tokens)[0]


def _causal_mask(given: Mask | torch.Tensor | None, sizes: tuple[int, int, int]) -> Mask:
    if given is None:
        raise ValueError("attention_mask is None; an MLA layer needs the one that its model makes")
    mask = as_mask(given, sizes, causal=True)
    pattern = mask.pattern
    if not pattern.causal or pattern.window is not None or pattern.chunk is not None:
        raise ValueError(f"attention_mask has {pattern}; the MLA kernels take only a causal mask")
    return mask


def _cos_and_sin(embeddings: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the model's tables [batch or 1, tokens, 32], with a column for each rotary pair."""
    if isinstance(embeddings, torch.Tensor):  # DeepSeek-V2's is complex
        parts = torch.view_as_real(embeddings)
        return parts[..., 0], parts[..., 1]
    cos, sin = embeddings  # each column twice
    return cos[..., : ROPE // 2], sin[..., : ROPE // 2]


def _versions(module: torch.nn.Module) -> list[tuple[int, torch.dtype, int]]:
    """Returns each weight's address, type and count of writes, which inference tensors lack."""
    return [
        (weight.data_ptr(), weight.dtype, 0 if weight.is_inference() else weight._version)
        for weight in module.parameters()
    ]
