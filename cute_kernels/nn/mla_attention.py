"""One MLA layer, from hidden state to hidden state."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
import torch.distributed as dist

from cute_kernels.formats import DEFAULT_FORMAT, DEFAULT_INDEX_FORMAT, INDEX_PAGE_STEP, LATENT, ROPE
from cute_kernels.models import IndexerKind, MlaKind, Model, Rotary
from cute_kernels.nn import checkpoint
from cute_kernels.nn.distributed import Group, merge_across, place_in
from cute_kernels.nn.expanded import ExpandedForm
from cute_kernels.nn.mla_weights import LayerTensors
from cute_kernels.nn.step import Step, StepPlanner
from cute_kernels.ops import checks
from cute_kernels.ops.checks import check_tensor
from cute_kernels.ops.indexer.cache import IndexCache
from cute_kernels.ops.indexer.indexed_prolog import indexed_prolog
from cute_kernels.ops.indexer.select import select_keys
from cute_kernels.ops.indexer.weights import IndexWeights
from cute_kernels.ops.mla.cache import MlaCache
from cute_kernels.ops.mla.decode import mla_decode
from cute_kernels.ops.mla.layer import mla_layer
from cute_kernels.ops.mla.output import mla_output
from cute_kernels.ops.mla.projected import mla_decode_output, sparse_mla_output
from cute_kernels.ops.mla.prolog import mla_prolog
from cute_kernels.ops.mla.prolog_weights import MlaPrologWeights
from cute_kernels.ops.mla.sparse import sparse_mla

Selection = torch.Tensor | Callable[[torch.Tensor], torch.Tensor]

# Other models use the same tensor names with more factors or no RoPE, so their names alone would
# load and be wrong.
MODEL_TYPES = (
    "deepseek_v2",
    "deepseek_v3",
    "deepseek_v32",
    "kimi_k2",
    "glm4_moe_lite",
    "glm_moe_dsa",
)


class MlaAttention(torch.nn.Module):
    """DeepSeek's attention on a paged cache, for inference. docs/integration.md shows its use.

    `config` is the contents of a config.json, and `tensors` has the names of a
    `DeepseekV3Attention`'s state dict. dtype and device default to those of
    `kv_a_layernorm.weight`. The ranks of `head_group` each keep a share of the heads, and those of
    `context_group` a share of each request's pages.
    """

    # These defaults also serve a layer that was saved without them.
    indexer: IndexWeights | None = None
    index_cache: IndexCache | None = None  # the layer runs its indexer only if it has this
    shares_selection = False  # whether it attends to what an earlier layer's indexer chose

    def __init__(
        self,
        config: Mapping[str, Any],
        tensors: Mapping[str, torch.Tensor],
        *,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        head_group: Group = None,
        context_group: Group = None,
        prefix: str = "",
    ) -> None:
        super().__init__()
        self.config, self.rotary, indexer = _read(config)
        self.softmax_scale = (self.config.nope + ROPE) ** -0.5 * self.rotary.score_gain
        self.head_group = head_group
        self.context_group = context_group
        _check_groups(head_group, context_group)
        rank, ranks = place_in(head_group)
        own_heads, rest = divmod(self.config.heads, ranks)
        if rest:
            raise ValueError(
                f"head_group has {ranks} ranks; that must divide the {self.config.heads} heads"
            )
        self.heads = range(rank * own_heads, (rank + 1) * own_heads)

        norm = tensors.get("kv_a_layernorm.weight", torch.empty(0))
        dtype = dtype or norm.dtype
        device = torch.device(norm.device if device is None else device)
        checks.check_activations(dtype)
        named = LayerTensors(tensors, prefix, dtype, device)
        self.prolog, self.output = named.pack(self.config, self.heads, self.rotary.interleaved)
        self.expanded = ExpandedForm.of(self.prolog, self.output)
        # An indexer ranks all of a request's keys, so the ranks cannot each have a share of them.
        if indexer is not None and context_group is None:
            self.indexer = named.pack_indexer(self.config, indexer)
            self.shares_selection = self.indexer is None and indexer.is_shared
        self.frequencies = torch.tensor(self.rotary.frequencies, dtype=torch.float32, device=device)
        self.cache: MlaCache | None = None

    @classmethod
    def from_huggingface(cls, attention: Any, **options: Any) -> Self:
        """From a transformers layer's `self_attn`, such as a `DeepseekV3Attention`."""
        if not hasattr(attention, "kv_a_proj_with_mqa"):
            raise TypeError(
                f"attention is a {type(attention).__name__}; it must be an MLA layer's self_attn"
            )
        config = attention.config.to_dict()
        config.pop("indexer_rope_interleave", None)  # in transformers, the class alone decides
        return cls(config, attention.state_dict(), **options)

    @classmethod
    def from_checkpoint(cls, path: str | os.PathLike, layer: int | str, **options: Any) -> Self:
        """From a folder of safetensors files, or one file. `layer` is a number, or a prefix."""
        config = checkpoint.read_config(path)
        prefix, tensors = checkpoint.read_layer(path, layer)
        return cls(config, tensors, prefix=prefix, **options)

    def allocate_cache(
        self,
        pages: int,
        page_size: int = 64,
        format: str = DEFAULT_FORMAT,
        *,
        index_format: str | None = DEFAULT_INDEX_FORMAT,
        **options: Any,
    ) -> Self:
        """Give the layer a cache, with `MlaCache.allocate`'s options, and one for any indexer.

        The indexer gets none if `index_format` is None, or if its kernels cannot take such pages.
        An engine assigns its own to `cache` and `index_cache` instead.
        """
        self.index_cache = None
        if self.indexer and index_format is not None and page_size % INDEX_PAGE_STEP == 0:
            device = self.prolog.device
            self.index_cache = IndexCache.allocate(pages, page_size, index_format, device=device)
        self.cache = MlaCache.allocate(
            pages, page_size, format, dtype=self.prolog.dtype, device=self.prolog.device, **options
        )
        return self

    def plan(
        self,
        block_table: torch.Tensor,
        seq_lens: torch.Tensor | None = None,
        *,
        tokens: int,
        cu_seqlens_q: torch.Tensor | None = None,
        max_seqlen_q: int | None = None,
        attention_mask: torch.Tensor | None = None,
        max_seqlen_k: int | None = None,
    ) -> Step:
        """Find the positions and slots of a step's new tokens.

        The result serves every layer with this page size and RoPE. x will be
        [batch, tokens, hidden], or [tokens, hidden] with cu_seqlens_q. seq_lens [batch] counts the
        new tokens too. For a padded batch, give transformers' attention_mask
        [batch, earlier + tokens] in its place. max_seqlen_k is a hint: the length of the request
        that has the most new tokens.
        """
        checks.check_optional_int("max_seqlen_k", max_seqlen_k, least=0)
        rank, ranks = place_in(self.context_group)
        planner = StepPlanner(
            page_size=self._cache.page_size,
            rank=rank,
            ranks=ranks,
            frequencies=self.frequencies,
            rope_gain=self.rotary.gain,
        )
        step = planner.of_batch(
            block_table, seq_lens, tokens, cu_seqlens_q, attention_mask, max_seqlen_q
        )
        if attention_mask is not None:  # which says more than the hint
            return step
        return dataclasses.replace(step, max_seqlen_k=max_seqlen_k)

    @torch.no_grad()
    def forward(
        self,
        x: torch.Tensor,
        step: Step,
        selected: Selection | None = None,
        *,
        cache: MlaCache | None = None,
        index_cache: IndexCache | None = None,
    ) -> torch.Tensor:
        """Add x's tokens to the cache, and return their output. A padding token's is zeros.

        A sparse model attends to what its indexer chooses. `selected` [..., topk] overrides that,
        and makes any model sparse: it holds the positions in its request that each token attends
        to, or is a function that gets them from the low-rank query [..., rank]. `cache` and
        `index_cache` stand in for the layer's own.
        """
        cache = self._cache if cache is None else cache
        keys = self.index_cache if index_cache is None else index_cache
        self._check_step(x, step, selected, cache, keys)
        is_dense = selected is None and not self._exceeds_topk(step)
        expands = is_dense and self.expanded.pays_off(step)
        if is_dense and not expands and self.context_group is None and keys is None:
            y = self._in_one_call(x, step, cache)
        else:
            y = self._in_stages(x, step, cache, keys, selected, expands)
        if self.head_group is not None:
            dist.all_reduce(y, group=self.head_group)
        return step.restored(y)

    def _in_one_call(self, x: torch.Tensor, step: Step, cache: MlaCache) -> torch.Tensor:
        return mla_layer(
            step.arranged(x),
            self.prolog,
            step.cos,
            step.sin,
            step.slots,
            cache,
            step.block_table,
            step.seq_lens,
            self.output,
            softmax_scale=self.softmax_scale,
            cu_seqlens_q=step.cu_seqlens_q,
            max_seqlen_q=step.max_seqlen_q,
        )

    def _in_stages(
        self,
        x: torch.Tensor,
        step: Step,
        cache: MlaCache,
        keys: IndexCache | None,
        selected: Selection | None,
        expands: bool,
    ) -> torch.Tensor:
        slots = step.selected_slots(selected) if isinstance(selected, torch.Tensor) else None
        counts = None
        chooses = selected is None and self._exceeds_topk(step)
        w = self.expanded.prolog if expands else self.prolog
        x = step.arranged(x)
        q_nope, q_rope, cq = self._project_and_choose(x, w, step, cache, keys, chooses)
        if chooses:
            slots, counts = step.chosen
        if callable(selected):
            slots = step.selected_slots(selected(step.restored(cq)))

        if expands:
            values = self.expanded.attend(q_nope, q_rope, cache, step, self.softmax_scale)
            return mla_output(values, self.expanded.output)
        return self._attend_and_project(q_nope, q_rope, cache, step, slots, counts)

    def _exceeds_topk(self, step: Step) -> bool:
        most_keys = step.most_keys or step.capacity
        return self.config.topk is not None and most_keys > self.config.topk

    def _project_and_choose(
        self,
        x: torch.Tensor,
        w: MlaPrologWeights,
        step: Step,
        cache: MlaCache,
        keys: IndexCache | None,
        chooses: bool,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """An indexer writes its new keys, which later steps need even if this one chooses none."""
        places = (step.cos, step.sin, step.slots, cache)
        if self.indexer is None or keys is None or self.config.topk is None:
            return mla_prolog(x, w, *places)
        q_nope, q_rope, cq, q, weights = indexed_prolog(x, w, self.indexer, *places, keys)
        if chooses:
            paging = (step.block_table, step.seq_lens)
            step.chosen[:] = select_keys(
                q, weights, keys, *paging, topk=self.config.topk, cu_seqlens_q=step.cu_seqlens_q
            )
        return q_nope, q_rope, cq

    def _attend_and_project(
        self,
        q_nope: torch.Tensor,
        q_rope: torch.Tensor,
        cache: MlaCache,
        step: Step,
        slots: torch.Tensor | None,
        counts: torch.Tensor | None,
    ) -> torch.Tensor:
        arguments: list[Any] = [q_nope, q_rope, cache]
        options: dict[str, Any] = {"softmax_scale": self.softmax_scale}
        if slots is None:
            arguments += [step.block_table, step.seq_lens]
            options |= {"cu_seqlens_q": step.cu_seqlens_q, "max_seqlen_q": step.max_seqlen_q}
        else:
            arguments.append(slots)
            options["counts"] = counts

        if self.context_group is None:
            in_one_call: Any = mla_decode_output if slots is None else sparse_mla_output
            return in_one_call(*arguments, self.output, **options)
        attend: Any = mla_decode if slots is None else sparse_mla
        out, lse = attend(*arguments, **options, return_lse=True)
        out, _ = merge_across(out, lse, self.context_group)
        return mla_output(out, self.output)

    def __getstate__(self) -> dict[str, Any]:
        """`expanded` follows from the weights, and is not saved."""
        return {name: value for name, value in super().__getstate__().items() if name != "expanded"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.expanded = ExpandedForm.of(self.prolog, self.output)

    def extra_repr(self) -> str:
        heads = f"heads {self.heads.start} to {self.heads.stop - 1} of {self.config.heads}"
        format = self.cache.format if self.cache else "no"
        return f"hidden {self.config.hidden}, {heads}, {format} cache"

    @property
    def _cache(self) -> MlaCache:
        if self.cache is None:
            raise ValueError(
                "the layer has no cache; call allocate_cache, or assign an MlaCache to its `cache`"
            )
        return self.cache

    def _check_step(
        self,
        x: torch.Tensor,
        step: Step,
        selected: Selection | None,
        cache: MlaCache,
        keys: IndexCache | None,
    ) -> None:
        checks.check_instance("cache", cache, MlaCache)
        checks.check_instance("step", step, Step)
        check_tensor("x", x, (self.prolog.dtype,), (*step.shape, self.config.hidden))
        if step.page_size != cache.page_size:
            raise ValueError(
                f"step is for pages of {step.page_size}; this layer's have {cache.page_size} rows"
            )
        if selected is not None and not callable(selected):
            checks.check_instance("selected", selected, torch.Tensor)
        if keys is not None:
            checks.check_instance("index_cache", keys, IndexCache)
            if (keys.pages, keys.page_size) != (cache.pages, cache.page_size):
                raise ValueError(
                    f"index_cache has {keys.pages} pages of {keys.page_size}, and cache "
                    f"{cache.pages} of {cache.page_size}; they share a block table, so must agree"
                )
        chooses = selected is None and self._exceeds_topk(step)
        if chooses and (lack := self._indexer_lacks(step, keys)):
            raise ValueError(
                f"block_table holds {step.capacity} tokens, and this model attends to the "
                f"{self.config.topk} that its indexer selects; pass them as `selected`, or {lack}"
            )

    def _indexer_lacks(self, step: Step, keys: IndexCache | None) -> str | None:
        if self.shares_selection:
            return None if step.chosen else "first run the layer that has the indexer on this step"
        if self.indexer is None:
            return "build the layer with its indexer's tensors and no context_group"
        if keys is None:
            return f"give the layer an index_cache, with pages of a multiple of {INDEX_PAGE_STEP}"
        return None

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """What `to`, `cuda` and `half` call.

        Packed weights are not parameters, since their fp32 parts must stay so.
        """
        target = fn(torch.empty(0, dtype=self.prolog.dtype, device=self.prolog.device))
        if target.dtype != self.prolog.dtype:
            raise TypeError(
                f"the weights are packed for {self.prolog.dtype}; "
                f"build the layer with dtype={target.dtype}"
            )
        if target.device != self.prolog.device:
            if self.cache is not None:
                raise ValueError(
                    f"the layer has a cache on {self.cache.device}; "
                    "set its `cache` to None to move it"
                )
            self.prolog = self.prolog.to(target.device)
            self.output = self.output.to(target.device)
            self.indexer = self.indexer and self.indexer.to(target.device)
            self.index_cache = None  # it is of no use without the cache
            self.expanded = ExpandedForm.of(self.prolog, self.output)
            self.frequencies = self.frequencies.to(target.device)
        return self


def _check_groups(head_group: Group, context_group: Group) -> None:
    if head_group is None or context_group is None:
        return
    head_ranks = set(dist.get_process_group_ranks(head_group))
    common = head_ranks.intersection(dist.get_process_group_ranks(context_group))
    if len(common) > 1:
        raise ValueError(
            f"ranks {sorted(common)} are in both groups; "
            "those that share a context need the same heads"
        )


def _read(config: Mapping[str, Any]) -> tuple[MlaKind, Rotary, IndexerKind | None]:
    model = Model.parse(config)
    checks.check_choice("the config's model_type", model.family, MODEL_TYPES)
    if not model.text.flag("is_causal", if_absent=True):
        raise ValueError("the config's is_causal is false; MlaAttention is causal")
    if model.text.get("per_layer_config"):
        raise ValueError(
            "the config has a per_layer_config; "
            "give MlaAttention a config with this layer's own fields"
        )
    kind, *others = model.kinds
    if others or not isinstance(kind, MlaKind):
        raise ValueError(f"the config's layers are {model.kinds}; they must all be one kind of MLA")
    for name, width in (("kv_lora_rank", LATENT), ("qk_rope_head_dim", ROPE)):
        if model.text.get(name) != width:  # attention takes some others, but the prolog does not
            raise model.text.wrong(name, str(width))
    return kind, model.rotary(), IndexerKind.of(model.text, model.family)
