"""Our indexer and sparse attention in the layer that vLLM builds for DeepSeek-V3.2 and GLM-5.

That layer is never compiled. Its graphs are captured whole, or break around the part of a step that
depends on the batch's requests. A step takes one of two ways, by its number of tokens:

                  before the break                in the break
    fused         indexed_prolog                  select_keys, sparse_mla_output
    otherwise     vLLM's products and writers     select_keys, sparse_mla, vLLM's product by W_UV

The selection stays in vLLM's `topk_indices_buffer`, where later layers, pipeline stages and draft
steps look for it. But it is slots and not positions, so all of a model's layers must be ours.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.nn.modules.module import register_module_module_registration_hook
from torch.utils.weak import WeakIdKeyDictionary
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.attention.kv_transfer_utils import maybe_transfer_kv_layer
from vllm.model_executor.models.utils import compute_skip_topk_layers
from vllm.models.deepseek_v32.attention import DeepseekV32Attention

from cute_kernels.formats import DEFAULT_INDEX_FORMAT, E4M3, INDEX_CHANNELS, LATENT, ROPE
from cute_kernels.ops.indexer.cache import IndexCache
from cute_kernels.ops.indexer.select import scratch_bytes, select_keys
from cute_kernels.ops.mla.cache import MlaCache
from cute_kernels.ops.mla.projected import sparse_mla_output
from cute_kernels.ops.mla.sparse import sparse_mla
from cute_kernels.ops.supports import supports
from cute_kernels.plugins.fused import FusedIndexer, FusedMla, Requests
from cute_kernels.plugins.vllm.common import MadeUpBatch, MlaPool
from cute_kernels.plugins.vllm.fused_layer import log
from cute_kernels.plugins.vllm.index_keys import IndexKeys
from cute_kernels.plugins.vllm.layer_weights import (
    LayerWeights,
    Unfit,
    check_projections,
    wrap_indexer,
)
from cute_kernels.plugins.vllm.options import SECTION, Options


class Queries(NamedTuple):
    q_nope: torch.Tensor
    q_rope: torch.Tensor
    index_q: torch.Tensor | None = None  # None where an earlier selection stands
    index_weights: torch.Tensor | None = None


@dataclass
class _Selection:
    """What the last indexer of a model's stage leaves for the layers that share its slots."""

    counts: torch.Tensor | None = None
    table_address: int | None = None  # of the block table that the slots come from


_selections = WeakIdKeyDictionary()  # by the buffer of slots that the layers were built with


@functools.cache
def watch_for_layers() -> None:
    """From now on, take over each such layer on our back end as it is put into its model.

    Registering model classes would have to be done before the back end is known, for every user.
    """
    register_module_module_registration_hook(_take_over)


def _take_over(parent: torch.nn.Module, name: str, layer: Any) -> None:
    if type(layer) is not DeepseekV32Attention or not isinstance(layer.impl, MlaPool):
        return
    config = layer._vllm_config
    if reason := _why_vllms_indexer(config, layer.topk_indices_buffer):
        layer.impl.why_unfused = reason
        return
    # The same objects, so that their parameters keep the names by which they are loaded.
    layer.__class__ = SparseLayer
    if layer.indexer is not None:
        layer.indexer.k_cache.__class__ = IndexKeys
    layer.set_up(config)


def _why_vllms_indexer(config: VllmConfig, slots: torch.Tensor) -> str | None:
    """Only the config may decide, since all layers must agree."""
    if Options.of(config).indexer != SECTION:
        return "the indexer is set to vLLM's"
    model = config.model_config.hf_text_config
    if config.parallel_config.use_ubatching and compute_skip_topk_layers(model):
        return "micro-batches take turns between the layers that share a selection"
    q = slots.new_empty((1, 1, model.index_n_heads, model.index_head_dim), dtype=E4M3.dtype)
    weights = slots.new_empty(q.shape[:-1], dtype=torch.float32)
    keys = IndexCache.allocate(1, 16, DEFAULT_INDEX_FORMAT, device=slots.device)
    table = slots.new_empty((1, 1))
    reason = supports(select_keys, q, weights, keys, table, table[0], topk=slots.shape[1])
    return reason and f"select_keys cannot be its indexer: {reason}"


class SparseLayer(DeepseekV32Attention):
    fused: FusedMla | None
    fused_indexer: FusedIndexer | None

    def set_up(self, config: VllmConfig) -> None:
        self.fused = None
        self.fused_indexer = None
        self.max_fused_tokens = Options.of(config).max_fused_tokens
        self.layer_weights = LayerWeights(self, self)
        # A layer before its stage's first indexer gets its slots from the stage before, alone.
        if self.indexer is not None:
            _selections.setdefault(self.topk_indices_buffer, _Selection())
        self.selection = _selections.get(self.topk_indices_buffer, _Selection())

    def process_weights_after_loading(self) -> None:
        """vLLM calls this after every load and reload, once it has repacked the submodules."""
        super().process_weights_after_loading()
        self.fused = None
        try:
            if self.sequence_parallel_moe:
                raise Unfit("its tokens are shared among the ranks")
            check_projections(self, self._vllm_config)
            if self.indexer is not None:
                self.fused_indexer = wrap_indexer(self.indexer, self.indexer_rope_emb)
            self.fused = self.layer_weights.wrap()
        except Unfit as reason:
            log.warning_once(
                "cute-kernels selects keys and attends between vLLM's own projections, because %s.",
                str(reason),
            )
        else:
            log.info_once("cute-kernels runs the whole sparse MLA layer, with its indexer.")

    def forward(self, positions: torch.Tensor, hidden_states: torch.Tensor) -> torch.Tensor:
        """Returns this rank's part of the result, which the model sums."""
        metadata, _, _, slots = get_attention_context(self.layer_name)
        tokens = len(hidden_states)
        # Without metadata vLLM is profiling, and must see the memory that its own products take.
        is_real = metadata is not None and slots is not None
        # A rank may have been given only its share of the tokens.
        is_whole = is_real and tokens == len(positions) == len(slots)
        if self.fused is None or not is_whole or tokens > self.max_fused_tokens:
            return super().forward(positions, hidden_states)

        queries = self._fused_queries(positions, hidden_states, slots, not self.skip_topk)
        output = hidden_states.new_empty((tokens, self.o_proj.output_size))
        self._in_break(*queries, output, True, self.layer_name)
        return output

    def rehearse(self, batch: MadeUpBatch) -> None:
        heads = self.num_local_heads
        queries = Queries(batch.rows(heads, LATENT), batch.rows(heads, ROPE))
        if self.indexer is not None:  # as vLLM's `fused_q` gives them
            index_q = batch.rows(self.indexer.n_head, INDEX_CHANNELS).to(E4M3.dtype)
            index_weights = batch.rows(self.indexer.n_head).float()
            queries = queries._replace(index_q=index_q, index_weights=index_weights)
        values = batch.rows(heads * self.v_head_dim)
        self._attend(queries, *self._rehearsed_selection(queries, batch), values, is_fused=False)
        if self.fused is None:
            return
        x = batch.rows(self.fused.prolog.hidden)
        positions = x.new_zeros(len(x), dtype=torch.int64)
        self._fused_queries(positions, x, batch.slots, selects=False)  # as in a later draft step
        queries = self._fused_queries(positions, x, batch.slots, selects=True)
        output = batch.rows(self.o_proj.output_size)
        self._attend(queries, *self._rehearsed_selection(queries, batch), output, is_fused=True)

    def _rehearsed_selection(
        self, queries: Queries, batch: MadeUpBatch
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        counts = None if queries.index_q is None else self._select(queries, batch.requests)
        return self.topk_indices_buffer[: len(queries.q_nope)], counts

    def _fused_queries(
        self, positions: torch.Tensor, x: torch.Tensor, slots: torch.Tensor, selects: bool
    ) -> Queries:
        assert self.fused is not None
        if self.fused_indexer is None or not selects:
            return Queries(*self.fused.queries(x, positions, slots, self._cache)[:2])
        q_nope, q_rope, _, q, weights = self.fused_indexer.queries(
            self.fused, x, positions, slots, self._cache, self.indexer.k_cache.keys
        )
        return Queries(q_nope, q_rope, q, weights)

    def _sparse_indexer_and_attn(
        self,
        positions: torch.Tensor,
        q_c: torch.Tensor,
        q_nope: torch.Tensor,
        q_pe: torch.Tensor,
        index_q_fp8: torch.Tensor,
        index_k: torch.Tensor | None,
        index_weights_out: torch.Tensor,
        kv_c: torch.Tensor | None,
        k_pe: torch.Tensor | None,
        ql_nope: torch.Tensor,
        mqa_q: torch.Tensor,
        output: torch.Tensor,
        layer_name: str,
    ) -> None:
        """vLLM's `forward` calls this once it has made the queries and written both caches."""
        queries = Queries(ql_nope, mqa_q)
        if self.indexer is not None and not self.skip_topk:  # or else they are placeholders
            queries = queries._replace(index_q=index_q_fp8, index_weights=index_weights_out)
        self._in_break(*queries, output, False, layer_name)

    # The break keeps weak references to the tensors that it is given, but would not look inside a
    # tuple. A KV connector's hooks need `layer_name` by position.
    @eager_break_during_capture
    @maybe_transfer_kv_layer
    def _in_break(
        self,
        q_nope: torch.Tensor,
        q_rope: torch.Tensor,
        index_q: torch.Tensor | None,
        index_weights: torch.Tensor | None,
        output: torch.Tensor,
        is_fused: bool,
        layer_name: str,
    ) -> None:
        metadata = get_attention_context(layer_name)[0]
        if metadata is None:
            self._show_scratch(output)
            output.zero_()
            return

        queries = Queries(q_nope, q_rope, index_q, index_weights)
        selection = self.selection
        if index_q is not None:
            requests = get_attention_context(self.indexer.k_cache.prefix)[0]
            selection.counts = self._select(queries, requests)
            selection.table_address = requests.block_table.data_ptr()
        elif self.indexer is not None:  # a later draft step, for which vLLM has moved the rows
            selection = _Selection()
        if selection.table_address not in (None, metadata.block_table.data_ptr()):
            raise ValueError(
                f"vLLM has given {layer_name} and its indexer different block tables, and ours "
                f"selects slots; set --additional-config.{SECTION}.indexer vllm"
            )
        slots = self.topk_indices_buffer[: len(output)]
        self._attend(queries, slots, selection.counts, output, is_fused)

    def _select(self, queries: Queries, requests: Requests) -> torch.Tensor:
        """Write the slots to vLLM's buffer, and return their counts."""
        assert queries.index_q is not None and queries.index_weights is not None
        slots = self.topk_indices_buffer[: len(queries.q_nope)]
        _, counts = select_keys(
            queries.index_q,
            queries.index_weights,
            self.indexer.k_cache.keys,
            requests.block_table,
            requests.seq_lens,
            topk=slots.shape[1],
            cu_seqlens_q=requests.cu_seqlens_q,
            out=slots,
        )
        return counts

    def _attend(
        self,
        queries: Queries,
        slots: torch.Tensor,
        counts: torch.Tensor | None,
        output: torch.Tensor,
        is_fused: bool,
    ) -> None:
        """`output` is the layer's if `is_fused`, and otherwise o_proj's input."""
        given = (queries.q_nope, queries.q_rope, self._cache, slots)
        options: dict[str, Any] = {"counts": counts, "softmax_scale": self.impl.scale}
        if is_fused:
            assert self.fused is not None
            sparse_mla_output(*given, self.fused.output, **options, out=output)
            return
        attended: Any = sparse_mla(*given, **options)
        by_head = output.view(len(output), self.num_local_heads, self.v_head_dim).transpose(0, 1)
        torch.bmm(attended.transpose(0, 1), self.W_UV, out=by_head)

    def _show_scratch(self, output: torch.Tensor) -> None:
        """Allocate what a real step of so many tokens would, for vLLM to measure."""
        tokens = len(output)
        scores = scratch_bytes(tokens, self._vllm_config.model_config.max_model_len)
        attended = tokens * self.num_local_heads * LATENT * output.itemsize
        output.new_empty(scores + attended, dtype=torch.uint8)

    @property
    def _cache(self) -> MlaCache:
        return self.impl.cache_of(self.kv_cache, self._k_scale)
