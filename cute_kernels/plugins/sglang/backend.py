"""SGLang's attention back end, for grouped-query and MLA models.

It keeps no buffers for CUDA graphs. A step's tables are made inside the graph, from the graph's
own inputs, so a replay needs nothing from the host. A padded request writes nothing, and reads one
key from slot 0, which SGLang sets aside for that.
"""

from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.attention.verify_mask import maybe_create_verify_mask
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.runtime_context import get_spec
from sglang.srt.speculative.eagle_utils import draft_step_writes

from cute_kernels.ops.mla.cache import MlaCache
from cute_kernels.plugins.sglang import NAME, latent
from cute_kernels.plugins.sglang.grouped import GroupedCache
from cute_kernels.plugins.sglang.step import Step, made_up_requests


class Backend(AttentionBackend):
    needs_cpu_seq_lens = False
    forward_metadata: Step

    def __init__(self, runner: Any, drafted_tokens: int = 0) -> None:
        super().__init__()
        # SGLang reads these four from a back end.
        self.token_to_kv_pool = runner.token_to_kv_pool
        self.req_to_token_pool = runner.req_to_token_pool
        self.runner_ids = runner.runner_ids
        self.kv_cache_dtype = runner.kv_cache_dtype

        self._page_size = runner.page_size
        self._is_mla = runner.use_mla_backend
        self._is_draft = runner.is_draft_worker
        self._chunk = runner.model_config.attention_chunk_size
        self._drafted_tokens = drafted_tokens
        self._verify_mask = None
        # SGLang's expanded form leaves out this scaling of the queries.
        self.may_expand = not getattr(runner.model_config.hf_text_config, "llama_4_scaling", None)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        """An eager step comes here too."""
        self.forward_metadata = Step.of(
            forward_batch,
            self.req_to_token_pool.req_to_token,
            self._page_size,
            self.runner_ids.space(IdSpaceKind.SLIDING_WINDOW),
            self._drafted_tokens,
        )

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        # Told that nobody reads the drafts' mask, SGLang does not fill one as wide as the context.
        self._verify_mask = maybe_create_verify_mask(
            is_draft_runner=self._is_draft,
            skip_prefill=False,
            max_bs=max_bs,
            max_kv_len=self.req_to_token_pool.row_width,
            num_draft_tokens=get_spec().speculative_num_draft_tokens,
            device=self.req_to_token_pool.req_to_token.device,
            is_read=False,
        )

    @property
    def verify_mask(self) -> Any:
        return self._verify_mask

    def update_verify_buffers_to_fill_after_draft(self, spec_info: Any, cuda_graph_bs: Any) -> None:
        """A chain of drafts is causal, so no table depends on what was drafted."""

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def forward_extend(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        sinks: torch.Tensor | None = None,
        **others: Any,
    ) -> Any:
        """k and v are None in a layer that shares another's cache."""
        if unknown := [name for name, value in others.items() if value is not None]:
            raise ValueError(f"the model gives attention {unknown}, which {NAME} cannot honour")
        q = q.reshape(len(q), layer.tp_q_head_num, layer.qk_head_dim)
        if self._is_mla and not latent.is_absorbed(layer):
            assert k is not None and v is not None
            return self._forward_expanded(q, k, v, layer, forward_batch)

        step = self.forward_metadata
        if self._is_mla:
            cache = self.latent_cache(layer.layer_id)
            if save_kv_cache and k is not None:
                latent.append(k, step.slots_of(len(k)), cache)
            return latent.attend_absorbed(q, cache, step.requests, layer.scaling).flatten(1)

        if step.in_window_pool and self.kv_layers.plays(layer.layer_id, IdSpaceKind.SLIDING_WINDOW):
            step = step.in_window_pool
        pools = self._grouped_cache(layer)
        if save_kv_cache and k is not None and v is not None:
            pools.append(k, v, step.slots_of(len(k)))
        return pools.attend(q, step.requests, sinks, self._chunk).flatten(1)

    forward_decode = forward_extend

    def latent_cache(self, layer_id: int) -> MlaCache:
        # `read` waits for a layer that is still on its way from the host's cache.
        return latent.cache_of(self.kv_layers.read(layer_id), self._page_size)

    def rehearse(self, layer: Any, sinks: torch.Tensor | None, dtype: torch.dtype) -> None:
        """Make each call that `forward_extend` may make for this layer, on a made-up batch."""
        device = self.req_to_token_pool.req_to_token.device
        requests = made_up_requests(device)
        slots = torch.zeros(2, dtype=torch.int64, device=device)
        q = torch.empty(2, layer.tp_q_head_num, layer.qk_head_dim, dtype=dtype, device=device)
        k = q.new_empty(2, layer.tp_k_head_num, layer.qk_head_dim)
        v = q.new_empty(2, layer.tp_v_head_num, layer.v_head_dim)
        if not self._is_mla:
            pools = self._grouped_cache(layer)
            pools.append(k, v, slots)
            pools.attend(q, requests, sinks, self._chunk)
        elif latent.is_absorbed(layer):
            cache = self.latent_cache(layer.layer_id)
            latent.append(k, slots, cache)
            latent.attend_absorbed(q, cache, requests, layer.scaling)
        else:
            for chunk_starts in (None, requests.cu_seqlens_q):
                latent.attend_expanded(q, k, v, requests, layer.scaling, chunk_starts)

    def _grouped_cache(self, layer: Any) -> GroupedCache:
        return GroupedCache(layer, self.kv_layers.read(layer.layer_id), self._page_size)

    def _forward_expanded(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, layer: Any, batch: Any
    ) -> Any:
        if batch.attn_attend_prefix_cache is None and any(batch.extend_prefix_lens_cpu):
            raise ValueError(f"{NAME} needs a cached prefix in chunks, and the model gives none")
        chunk_starts = None
        if batch.attn_attend_prefix_cache:
            chunk_starts = batch.prefix_chunk_cu_seq_lens[batch.prefix_chunk_idx]
        requests = self.forward_metadata.requests
        out, lse = latent.attend_expanded(q, k, v, requests, layer.scaling, chunk_starts)
        return (out, lse) if batch.mha_return_lse else out


class DraftBackends(AttentionBackend):
    """A back end for each of a draft model's decoding steps, which SGLang plans all at once."""

    needs_cpu_seq_lens = False

    def __init__(self, runner: Any, steps: int) -> None:
        super().__init__()
        self._steps = steps
        # The first of the `steps` tokens comes from extending the draft model, not from a step.
        self.attn_backends = [Backend(runner, drafted) for drafted in range(1, steps)]

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        for index, backend in enumerate(self.attn_backends):
            # The batch has every step's slots. Inside this block it has only this one's.
            with draft_step_writes(
                forward_batch, index, topk=1, num_steps=self._steps, enabled=True
            ):
                backend.init_forward_metadata_in_graph(forward_batch)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """The steps keep no buffers."""

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1
