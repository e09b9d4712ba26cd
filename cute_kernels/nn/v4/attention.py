"""One DeepSeek-V4 layer, from hidden state to hidden state.

cq   = norm(x · w_dq);   q[h] = rope(norm(cq · w_uq)[h]);   row = rope(norm(x · w_kv))
keys = the window's rows, and the compressed keys that end by this token or the best of those
y[h] = rope⁻¹(softmax(q[h] · keysᵀ / √512, sink[h]) · keys)
out  = [y of each group's heads · w_groups[group]] · w_o
"""

import os
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
import torch.distributed as dist
from torch.nn.functional import linear, rms_norm

from cute_kernels.formats import DEFAULT_INDEX_FORMAT, DEFAULT_V4_FORMAT, LATENT
from cute_kernels.models import Model, V4Kind
from cute_kernels.nn import checkpoint
from cute_kernels.nn.distributed import Group, place_in
from cute_kernels.nn.step import StepPlanner
from cute_kernels.nn.v4 import window
from cute_kernels.nn.v4.cache import V4Cache
from cute_kernels.nn.v4.rows import Rotation, normalised
from cute_kernels.nn.v4.step import V4Step
from cute_kernels.nn.v4.weights import MARKS, V4Tensors, V4Weights
from cute_kernels.ops import checks
from cute_kernels.ops.checks import FLOATS, INDICES, check_tensor
from cute_kernels.ops.mla.append import append_mla
from cute_kernels.ops.mla.sparse import sparse_mla

SOFTMAX_SCALE = LATENT**-0.5


class V4Attention(torch.nn.Module):
    """DeepSeek-V4's attention, for inference. docs/deepseek-v4.md shows its use.

    `config` is the contents of a config.json, in which this is layer number `layer`. `tensors` has
    the names of DeepSeek's checkpoints, or of a `DeepseekV4Attention`'s state dict. dtype defaults
    to the config's, and device to the tensors'. The ranks of `head_group` each keep a share of the
    groups of heads.
    """

    def __init__(
        self,
        config: Mapping[str, Any],
        tensors: Mapping[str, torch.Tensor],
        layer: int,
        *,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        head_group: Group = None,
        prefix: str = "",
    ) -> None:
        super().__init__()
        model = Model.parse(config)
        self.config = _kind_of(model, layer)
        self.rotary = model.rotary(layer)
        self.head_group = head_group
        rank, ranks = place_in(head_group)
        if self.config.groups % ranks:
            raise ValueError(
                f"head_group has {ranks} ranks; "
                f"that must divide the {self.config.groups} groups of heads"
            )
        dtype = dtype or model.dtype
        checks.check_activations(dtype)
        if device is None:
            device = next(iter(tensors.values()), torch.empty(0)).device
        named = V4Tensors.of(tensors, prefix, dtype, torch.device(device))
        eps = model.text.number("rms_norm_eps")
        self.weights = V4Weights.of(named, self.config, eps, rank, ranks)
        self.frequencies = torch.tensor(self.rotary.frequencies, dtype=torch.float32, device=device)
        self.cache: V4Cache | None = None

    @classmethod
    def from_huggingface(cls, attention: Any, **options: Any) -> Self:
        """From a transformers layer's `self_attn`. dtype defaults to that of its matrices."""
        if not hasattr(attention, "o_a_proj"):
            raise TypeError(
                f"attention is a {type(attention).__name__}; it must be a DeepseekV4Attention"
            )
        if (dtype := attention.q_a_proj.weight.dtype) in FLOATS:
            options = {"dtype": dtype, **options}
        config = attention.config.to_dict()
        return cls(config, attention.state_dict(), attention.layer_idx, **options)

    @classmethod
    def from_checkpoint(cls, path: str | os.PathLike, layer: int, **options: Any) -> Self:
        """From a folder of safetensors files, or one file."""
        config = checkpoint.read_config(path)
        _kind_of(Model.parse(config), layer)  # before any tensor is read
        prefix, tensors = checkpoint.read_layer(path, layer, MARKS)
        return cls(config, tensors, layer, prefix=prefix, **options)

    def allocate_cache(
        self,
        pages: int,
        page_size: int = 256,
        format: str = DEFAULT_V4_FORMAT,
        *,
        requests: int,
        compressed_format: str | None = None,
        index_format: str = DEFAULT_INDEX_FORMAT,
        drafts: int = 0,
    ) -> Self:
        """Give the layer `pages` for `page_size` tokens each, and rings for so many `requests`.

        `format` is the window's, and by default the compressed keys' too. A request may later go on
        from up to `drafts` tokens before the longest that it has been.
        """
        self.cache = V4Cache.allocate(
            self.config,
            pages,
            page_size,
            requests=requests,
            drafts=drafts,
            format=format,
            compressed_format=compressed_format or format,
            index_format=index_format,
            dtype=self.weights.dtype,
            device=self.weights.device,
        )
        return self

    def plan(
        self,
        block_table: torch.Tensor,
        seq_lens: torch.Tensor | None = None,
        *,
        tokens: int,
        cu_seqlens_q: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        rings: torch.Tensor | None = None,
    ) -> V4Step:
        """Find where a step's new tokens stand. The result serves layers of every kind.

        The batch is described as for `MlaAttention.plan`. `rings` [batch] gives each request's
        place among the cache's `requests`, which it keeps from step to step. By default that is its
        place in the batch. A request whose place does not exist, such as -1, is padding.
        """
        cache = self._cache
        # The kinds of layer differ in their RoPE, so the step has none of its own.
        planner = StepPlanner(cache.page_size, 0, 1, frequencies=self.frequencies[:0], rope_gain=1)
        batch = planner.of_batch(block_table, seq_lens, tokens, cu_seqlens_q, attention_mask)

        if rings is None:
            if len(block_table) > cache.requests:
                raise ValueError(
                    f"block_table has {len(block_table)} requests, "
                    f"and the cache has rings for {cache.requests}"
                )
            rings = torch.arange(len(block_table), device=block_table.device)
        check_tensor("rings", rings, INDICES, (len(block_table),))
        checks.common_device(block_table=block_table, rings=rings)
        return V4Step.of(batch, rings, cache.requests)

    @torch.no_grad()
    def forward(self, x: torch.Tensor, step: V4Step) -> torch.Tensor:
        """Add x's tokens to the cache, and return their output. A padding token's is zeros."""
        cache = self._cache
        self._check_step(x, step, cache)
        if step.tokens == 0:
            return torch.empty_like(x)
        w = self.weights
        x = step.batch.arranged(x).flatten(0, -2)
        rotation = self._rotation(step, "tokens", step.positions)

        cq = normalised(linear(x, w.w_dq), w.gamma_cq, w.eps).to(x.dtype)
        q = rms_norm(linear(cq, w.w_uq).unflatten(1, (-1, LATENT)), (LATENT,), eps=w.eps)
        rows = rotation.apply_(normalised(linear(x, w.w_kv), w.gamma_kv, w.eps)).to(x.dtype)
        recent = window.append(rows, step, cache.window, self.config.window)
        self._compress(x, step, cache)
        y = sparse_mla(
            rotation.apply_(q),
            None,
            recent.cache,
            recent.slots,
            counts=recent.counts,
            softmax_scale=SOFTMAX_SCALE,
            sinks=w.sinks,
            **self._compressed_keys(x, cq, rotation, step, cache),
        )
        assert isinstance(y, torch.Tensor)

        by_group = rotation.inverse().apply_(y).view(step.tokens, len(w.w_groups), -1)
        out = linear(torch.einsum("tgc,grc->tgr", by_group, w.w_groups).flatten(1), w.w_o)
        if self.head_group is not None:
            dist.all_reduce(out, group=self.head_group)
        return step.batch.restored(out.unflatten(0, step.batch.positions.shape))

    def _compress(self, x: torch.Tensor, step: V4Step, cache: V4Cache) -> None:
        """Write the keys of the groups that this step completes."""
        w = self.weights
        if w.compressor is None:
            return
        groups = step.completed_groups(self.config.ratio)
        rotation = self._rotation(step, f"groups of {self.config.ratio}", groups.starts)
        assert cache.projected is not None and cache.compressed is not None
        rows = rotation.apply_(w.compressor(x, step, cache.projected))
        append_mla(rows.to(x.dtype), None, groups.slots, cache.compressed)
        if w.indexer is not None:
            assert cache.index_projected is not None and cache.index_keys is not None
            rows = rotation.apply_(w.indexer.compressor(x, step, cache.index_projected))
            w.indexer.append(rows, step, cache.index_keys)

    def _compressed_keys(
        self, x: torch.Tensor, cq: torch.Tensor, rotation: Rotation, step: V4Step, cache: V4Cache
    ) -> dict[str, Any]:
        """Returns the arguments of `sparse_mla` for its second pool."""
        ratio = self.config.ratio
        if not ratio:
            return {}
        indexer = self.weights.indexer
        if indexer is not None and step.batch.capacity // ratio > indexer.topk:
            assert cache.index_keys is not None
            slots, counts = indexer.select(x, cq, rotation, step, cache.index_keys)
        else:
            slots = step.compressed_slots(ratio)
            counts = step.compressed_counts(ratio)
        return {"extra_cache": cache.compressed, "extra_indices": slots, "extra_counts": counts}

    def _rotation(self, step: V4Step, name: str, positions: torch.Tensor) -> Rotation:
        gain = self.rotary.gain
        key = (name, self.rotary.frequencies, gain)
        return step.shared(key, lambda: Rotation.of(positions[:, None] * self.frequencies, gain))

    @property
    def _cache(self) -> V4Cache:
        if self.cache is None:
            raise ValueError("the layer has no cache; call allocate_cache")
        checks.check_instance("cache", self.cache, V4Cache)
        return self.cache

    def _check_step(self, x: torch.Tensor, step: V4Step, cache: V4Cache) -> None:
        checks.check_instance("step", step, V4Step)
        check_tensor("x", x, (self.weights.dtype,), (*step.batch.shape, self.config.hidden))
        cache.check(self.config, self.weights.dtype)
        checks.common_device(
            **{"the layer": self.frequencies}, x=x, step=step.positions, cache=cache.window.latent
        )
        if (step.batch.page_size, step.ring_count) != (cache.page_size, cache.requests):
            raise ValueError(
                f"step is for pages of {step.batch.page_size} tokens and {step.ring_count} "
                f"requests; this layer's cache has {cache.page_size} and {cache.requests}"
            )

    def extra_repr(self) -> str:
        heads = f"{len(self.weights.sinks)} of {self.config.heads} heads"
        format = self.cache.window.format if self.cache else "no"
        return f"hidden {self.config.hidden}, {heads}, ratio {self.config.ratio}, {format} cache"

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """What `to`, `cuda` and `half` call. The weights' fp32 parts must stay so."""
        w = self.weights
        target = fn(torch.empty(0, dtype=w.dtype, device=w.device))
        if target.dtype != w.dtype:
            raise TypeError(
                f"the weights are in {w.dtype}; build the layer with dtype={target.dtype}"
            )
        if target.device != w.device:
            if self.cache is not None:
                raise ValueError(
                    f"the layer has a cache on {self.cache.device}; "
                    "set its `cache` to None to move it"
                )
            self.weights = w.to(target.device)
            self.frequencies = self.frequencies.to(target.device)
        return self


def _kind_of(model: Model, layer: int) -> V4Kind:
    checks.check_instance("layer", layer, int)
    if not 0 <= layer < len(model.layers):
        raise ValueError(f"layer is {layer}; the config has {len(model.layers)} layers")
    kind = model.layers[layer]
    if not isinstance(kind, V4Kind):
        raise ValueError(f"the config's model_type is {model.family!r}; it must be 'deepseek_v4'")
    return kind
