"""MLA prompts: `attention` on the keys and values that vLLM has expanded. Any MLA back end may
call it."""

import functools
from typing import Any, Self

import torch
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

from cute_kernels.ops.gqa.attention import attention
from cute_kernels.plugins.start_up import compile_kernels
from cute_kernels.plugins.vllm import MLA_PREFILL
from cute_kernels.plugins.vllm.common import has_kernels


class PrefillBackend(MLAPrefillBackend):
    @staticmethod
    def get_name() -> str:
        return MLA_PREFILL

    @classmethod
    def supports_compute_capability(cls, device_capability: DeviceCapability | None) -> bool:
        return has_kernels(device_capability)

    def supports_out(self) -> bool:
        return True

    def clone(self) -> Self:
        """A metadata builder makes its copy while vLLM starts, so this compiles the kernels."""
        rows = functools.partial(
            torch.empty,
            dtype=self.vllm_config.model_config.dtype,
            device=self.vllm_config.device_config.device,
        )
        q = rows(1, self.num_heads, self.qk_nope_head_dim + self.qk_rope_head_dim)
        v = rows(1, self.num_heads, self.v_head_dim)
        starts = rows(2, dtype=torch.int32)

        def step() -> None:
            for causal in (True, False):
                self._attend(q, q, v, starts, starts, max_seqlen_q=1, causal=causal, out=None)

        compile_kernels(q.device, step)
        return super().clone()

    def run_prefill_new_tokens(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        return_softmax_lse: bool,
        out: torch.Tensor | None = None,
        output_scale: torch.Tensor | None = None,
    ) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        """The step's own tokens, which see each other causally."""
        if output_scale is not None:
            raise ValueError("an output scale was given; this MLA prefill back end writes 16 bits")
        prompts = self._prefill_metadata
        starts = prompts.query_start_loc
        out, lse = self._attend(
            q, k, v, starts, starts, max_seqlen_q=prompts.max_query_len, causal=True, out=out
        )
        return (out, _by_head(lse)) if return_softmax_lse else out

    def run_prefill_context_chunk(
        self,
        chunk: Any,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        out: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Some earlier tokens of some of the prompts, which see all of theirs."""
        out, lse = self._attend(
            q,
            k,
            v,
            chunk.query_start_loc,
            chunk.cu_seq_lens,
            max_seqlen_q=chunk.max_query_len,
            causal=False,
            out=out,
        )
        return out, _by_head(lse)

    def _attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        cu_seqlens_q: torch.Tensor,
        cu_seqlens_k: torch.Tensor,
        **options: Any,
    ) -> Any:
        return attention(
            q,
            k,
            v,
            softmax_scale=self.scale,
            cu_seqlens_q=cu_seqlens_q,
            cu_seqlens_k=cu_seqlens_k,
            return_lse=True,
            **options,
        )


def _by_head(lse: torch.Tensor) -> torch.Tensor:
    """vLLM's merge reads a contiguous [heads, tokens]."""
    return lse.T.contiguous()
