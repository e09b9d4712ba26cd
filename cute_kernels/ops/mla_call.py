"""One call of `mla_decode`, `sparse_mla` or `selected_attention`, checked and brought to one form by views alone.

The kernels' launchers take it, and get from it the same `Queries`, `Keys`, `Mask`, `Logits` and `Factor`s.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch

from cute_kernels.ops.cache import MlaCache
from cute_kernels.reference.cache import LATENT, ROPE
from cute_kernels.runtime.executor import Executor

if TYPE_CHECKING:  # importing the kernels imports the DSL, which CPU users do without
    from cute_kernels.kernels.factor import Factor
    from cute_kernels.kernels.paging import Keys
    from cute_kernels.kernels.queries import Queries
    from cute_kernels.kernels.softmax import Logits, Mask

Scalar = torch.Tensor | float  # a tensor is fp32 and has no dimensions


@dataclass(frozen=True, eq=False)
class Paged:
    """A request's keys are the first `seq_lens` rows of its pages. Without a table, request b has page b alone."""

    block_table: torch.Tensor | None  # [requests, pages]
    seq_lens: torch.Tensor  # [requests]


@dataclass(frozen=True, eq=False)
class Slots:
    """A request is one token, and its keys are the slots that it names."""

    indices: torch.Tensor  # [requests, topk]
    counts: torch.Tensor | None  # [requests]: later indices are ignored


@dataclass(frozen=True, eq=False)
class Selected:
    """Request r is token j = r % tokens of sequence r // tokens: page r's first `seq_len - tokens + 1 + j` rows."""

    seq_lens: torch.Tensor  # [requests // tokens]
    tokens: int


@dataclass(frozen=True, eq=False)
class MlaCall:
    """Ragged queries are a batch of one, whose rows outside cu_seqlens_q's range are padding and have no keys."""

    name: str  # of the operator
    q_nope: torch.Tensor  # [batch, tokens, heads, 512]: 16-bit, or e4m3 if the cache is "fp8" with one scale
    q_rope: torch.Tensor  # [batch, tokens, heads, 64]
    out: torch.Tensor  # [batch, tokens, heads, 512], 16-bit
    lse: torch.Tensor  # [batch, tokens, heads]
    cache: MlaCache
    source: Paged | Slots | Selected
    softmax_scale: Scalar
    q_scale: Scalar | None
    out_scale: Scalar | None
    sinks: torch.Tensor | None  # [heads]
    values: torch.Tensor | None = None  # [pages, page, 512], if they are not the latent: with `Selected`, 16-bit
    cu_seqlens_q: torch.Tensor | None = None
    max_seqlen_q: int = 1  # for ragged queries a hint, on which no result may depend
    causal: bool = False

    @property
    def requests(self) -> int:
        return len(self.q_nope) if self.cu_seqlens_q is None else len(self.cu_seqlens_q) - 1

    @property
    def heads(self) -> int:
        return self.q_nope.shape[2]

    @property
    def rows(self) -> int:
        """Query rows that share one request's keys."""
        return self.max_seqlen_q * self.heads

    @property
    def max_keys(self) -> int:
        """Of one request."""
        if isinstance(self.source, Slots):
            return self.source.indices.shape[1]
        table = self.source.block_table if isinstance(self.source, Paged) else None
        return self.cache.page_size * (1 if table is None else table.shape[1])

    @property
    def q(self) -> dict[str, torch.Tensor]:
        return {"q_nope": self.q_nope, "q_rope": self.q_rope}

    @property
    def parts(self) -> dict[str, torch.Tensor]:
        """The tensors that hold a key's row, each [pages, page, 1, channels]. A `PA_NZ` page's bytes are reordered."""
        parts = {"latent": self.cache.latent, "rope": self.cache.rope, "value": self.values}
        return {name: part.unsqueeze(2) for name, part in parts.items() if part is not None}

    @property
    def token_scales(self) -> torch.Tensor | None:
        """[pages, page, 1, 4], for the latent."""
        return None if self.cache.token_scales is None else self.cache.token_scales.unsqueeze(2)

    @property
    def channel_scales(self) -> dict[str, torch.Tensor]:
        """The static scales that the factors do not hold: "latent" [512] and "rope" [64], perhaps with a stride of 0.

        A part that is left out has none. The latent's also belong to the values.
        """
        if self.cache.has_one_scale:
            return {}
        scales = {"latent": (self.cache.scale, LATENT), "rope": (self.cache.rope_scale, ROPE)}
        return {name: x.expand(size) for name, (x, size) in scales.items() if x is not None and x.ndim < 3}

    def of_heads(self, heads: slice) -> "MlaCall":
        q_nope, q_rope, out, lse = (x[:, :, heads] for x in (self.q_nope, self.q_rope, self.out, self.lse))
        sinks = None if self.sinks is None else self.sinks[heads]
        return replace(self, q_nope=q_nope, q_rope=q_rope, out=out, lse=lse, sinks=sinks)

    def refusal(self) -> str | None:
        """Why the kernels cannot take this call. They take the same calls."""
        from cute_kernels.kernels.paging import Keys

        if self.cache.rope.dtype is torch.float32:
            return "cache.rope is torch.float32; the kernels need a rotary part of 8 or 16 bits"
        if self.cache.rope.dtype is torch.float16 and self.q_rope.dtype is torch.bfloat16:
            return "cache.rope is torch.float16, which bf16 products would round; q_rope must be torch.float16 too"
        table = self.source.block_table if isinstance(self.source, Paged) else None
        return None if table is None else Keys.refusal("cache", self.cache.page_size, table.shape[1])

    def keys(self, executor: Executor, max_box_rows: int) -> "Keys":
        from cute_kernels.kernels.paging import Keys

        pool, source = self.cache.latent, self.source
        if isinstance(source, Slots):
            return Keys.of_slots(executor, pool, source.indices, source.counts)
        if isinstance(source, Selected):
            return Keys.selected(executor, pool, source.seq_lens, source.tokens, max_box_rows)
        return Keys.of(executor, pool, source.block_table, source.seq_lens, None, max_box_rows)

    def queries(self, executor: Executor) -> "Queries":
        from cute_kernels.kernels.queries import Queries

        return Queries.of(executor, self.q_nope, self.cu_seqlens_q)

    def mask(self) -> "Mask":
        from cute_kernels.kernels.softmax import Mask

        return Mask.of(self.causal)

    def logits(self) -> "Logits":
        """A score times `logits().scale` times `score_factor().load()` is its base-2 logit."""
        from cute_kernels.kernels.softmax import Logits

        return Logits(Logits.of(1.0).scale, cap=None)

    def score_factor(self, executor: Executor) -> "Factor":
        from cute_kernels.kernels.factor import Factor

        return Factor.of(executor, softmax=self.softmax_scale, query=self.q_scale, cache=self._one_scale)

    def out_factor(self, executor: Executor) -> "Factor":
        """What the normalised output is multiplied by."""
        from cute_kernels.kernels.factor import Factor

        return Factor.of(executor, out=self.out_scale, cache=self._one_scale)

    @property
    def _one_scale(self) -> torch.Tensor | None:
        return self.cache.scale if self.cache.has_one_scale else None
