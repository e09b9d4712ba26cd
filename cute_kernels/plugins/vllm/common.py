"""What the back ends share."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    MultipleOf,
)

from cute_kernels.formats import LATENT, PLAIN_FORMAT, ROPE
from cute_kernels.ops.mla.append import append_mla
from cute_kernels.ops.mla.cache import MlaCache
from cute_kernels.plugins.fused import Requests
from cute_kernels.plugins.start_up import compile_kernels
from cute_kernels.runtime.target import ARCHITECTURES

PLAIN_CACHES = ("auto", "float16", "bfloat16")
# By vLLM's `kv_cache_dtype`.
MLA_FORMATS = {
    **dict.fromkeys(PLAIN_CACHES, PLAIN_FORMAT),
    "fp8": "fp8",
    "fp8_e4m3": "fp8",
    "fp8_ds_mla": "fp8_ds_mla",
}

# vLLM's MLA layer gives the two parts, and some models' own layers join them.
Queries = torch.Tensor | tuple[torch.Tensor, ...]


def has_kernels(capability: DeviceCapability | None) -> bool:
    return capability is not None and (capability.major, capability.minor) in ARCHITECTURES


class Backend(AttentionBackend):
    @classmethod
    def supports_compute_capability(cls, capability: DeviceCapability) -> bool:
        return has_kernels(capability)

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: object = None) -> list[MultipleOf]:
        return [MultipleOf(16)]


@dataclass(frozen=True, eq=False)
class MadeUpBatch:
    """What an implementation's `rehearse` makes its calls with, so that their kernels compile."""

    requests: Requests
    slots: torch.Tensor
    dtype: torch.dtype

    def rows(self, *shape: int) -> torch.Tensor:
        """Returns activations [tokens, *shape]."""
        return self.slots.new_empty((len(self.slots), *shape), dtype=self.dtype)


class CompilingBuilder(AttentionMetadataBuilder):
    """A metadata builder that has its layers compile their kernels, the first time that it builds.

    vLLM first builds for a dummy batch while it starts. By then the layers have their pools, whose
    page size and strides choose among the kernels.
    """

    _has_compiled = False

    def compile_layers_once(self, names: list[str], batch: CommonAttentionMetadata) -> None:
        if self._has_compiled:
            return
        # One token is enough, and is cut from the batch for its tensors' types.
        requests = Requests(
            block_table=batch.block_table_tensor[:1],
            seq_lens=batch.seq_lens[:1],
            cu_seqlens_q=batch.query_start_loc[:2],
            max_seqlen_q=1,
        )
        made_up = MadeUpBatch(requests, batch.slot_mapping[:1], self.vllm_config.model_config.dtype)
        layers = self.vllm_config.compilation_config.static_forward_context

        def step() -> None:
            for name in names:
                layers[name].impl.rehearse(layers[name], made_up)

        compile_kernels(made_up.slots.device, step)
        self._has_compiled = True


class MlaPool:
    """A base of both MLA implementations, which views and writes their pool."""

    supports_pcp = False
    kv_cache_dtype: str
    why_unfused: str  # if the fused layer has not taken over

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Otherwise vLLM rounds the queries to e4m3 for an FP8 cache, and joins their two parts.
        self.supports_quant_query_input = False
        # Cutting views takes longer than a warm call does. vLLM replaces its pools after it has
        # profiled memory, and the views must not keep the old ones alive.
        self._caches = WeakIdKeyDictionary()

    def cache_of(self, pool: torch.Tensor, scale: torch.Tensor) -> MlaCache:
        known_scale, cache = self._caches.get(pool, (None, None))
        if known_scale is not scale:
            format = MLA_FORMATS[self.kv_cache_dtype]
            cache = MlaCache.wrap(pool.detach(), format, scale if format == "fp8" else None)
            self._caches[pool] = scale, cache
        return cache

    def do_kv_cache_update(
        self,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
        kv_cache_dtype: str,
        k_scale: torch.Tensor,
        skip_scale: bool = False,  # only says that k_scale is 1
    ) -> None:
        if kv_cache.numel() == 0:
            return
        slots = slot_mapping.flatten()
        tokens = len(slots)
        append_mla(kv_c_normed[:tokens], k_pe[:tokens], slots, self.cache_of(kv_cache, k_scale))

    def rehearse_append(self, layer: Any, batch: MadeUpBatch) -> None:
        cache = self.cache_of(layer.kv_cache, layer._k_scale)
        append_mla(batch.rows(LATENT), batch.rows(ROPE), batch.slots, cache)


def query_parts(q: Queries) -> tuple[torch.Tensor, ...]:
    """Returns q_nope and q_rope."""
    return q.split((LATENT, ROPE), -1) if isinstance(q, torch.Tensor) else q
