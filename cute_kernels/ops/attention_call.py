"""One call of `attention`, checked and brought to one form by views alone. Both kernels' launchers take it."""

from dataclasses import dataclass
from typing import Literal

import torch


@dataclass(frozen=True, eq=False)
class Scale:
    values: torch.Tensor  # [pages, page, kv_heads, groups], with a stride of 0 where the caller's was broadcast
    kind: Literal["tensor", "head", "token", "group"]  # the finest thing that it varies with

    @property
    def groups(self) -> int:
        return self.values.shape[3]


@dataclass(frozen=True, eq=False)
class AttentionCall:
    """Ragged queries are a batch of one. Dense keys are one page a request, and ragged keys are a single page.

    Ragged rows before the first of cu_seqlens_q, and from its largest on, are padding and have no keys.
    """

    q: torch.Tensor  # [batch, tokens, heads, head_dim]
    out: torch.Tensor  # [batch, tokens, heads, value_dim]
    lse: torch.Tensor  # [batch, tokens, heads]
    cu_seqlens_q: torch.Tensor | None
    k: torch.Tensor  # [pages, page, kv_heads, head_dim], never uint8
    v: torch.Tensor  # [pages, page, kv_heads, value_dim]
    block_table: torch.Tensor | None
    seq_lens: torch.Tensor | None  # with a block table, and optional for dense keys
    cu_seqlens_k: torch.Tensor | None
    k_scale: Scale | None
    v_scale: Scale | None
    softmax_scale: float  # includes a K scale that was a Python number
    out_scale: float  # a V scale that was a Python number
    causal: bool
    window: int | None
    softcap: float | None
    sinks: torch.Tensor | None  # [heads]
    max_seqlen_q: int  # for ragged queries a hint, on which no result may depend
    kernel: str | None  # the caller's choice. With "prefill" no keys are split
    share: tuple[int, ...] = ()  # if both kernels start, the least and the most tokens of a request that this one takes

    @property
    def requests(self) -> int:
        return self.q.shape[0] if self.cu_seqlens_q is None else len(self.cu_seqlens_q) - 1

    @property
    def heads(self) -> int:
        return self.q.shape[2]

    @property
    def kv_heads(self) -> int:
        return self.k.shape[2]

    @property
    def group(self) -> int:
        """Query heads to a KV head."""
        return self.heads // self.kv_heads

    @property
    def head_dim(self) -> int:
        return self.k.shape[3]

    @property
    def value_dim(self) -> int:
        return self.v.shape[3]

    @property
    def page_size(self) -> int:
        return self.k.shape[1]

    @property
    def max_seqlen_k(self) -> int:
        """What lengths are clamped to."""
        return self.page_size * (1 if self.block_table is None else self.block_table.shape[1])
