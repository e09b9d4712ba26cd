"""The indexer's calls. calls.py has the other operators'."""

from dataclasses import dataclass

import torch

from cute_kernels.formats import INDEX_CHANNELS
from cute_kernels.reference.index_cache import IndexViews
from cute_kernels.reference.linear import SCALE_ROWS

# Of `select_keys`. It holds a decode step of 512 tokens with room for 200,000 keys each. One row
# may need more.
SCRATCH_BYTES = 512 << 20


@dataclass(frozen=True, eq=False)
class IndexParameters:
    """The indexer's weights as the kernels stream them, with the input channels innermost."""

    key: torch.Tensor  # [128 + heads, hidden]: w_k, then w_w
    query: torch.Tensor  # [heads · 128, rank]
    query_scale: torch.Tensor | None  # of an 8-bit matrix: [out], or [out / scale_rows, in / 128]
    gamma: torch.Tensor  # [128]: the key's LayerNorm
    beta: torch.Tensor
    eps: float
    interleaved: bool  # whether RoPE pairs channels 2i and 2i + 1, and not i and i + 32
    scale_rows: int = SCALE_ROWS

    @property
    def dtype(self) -> torch.dtype:
        return self.key.dtype

    @property
    def hidden(self) -> int:
        return self.key.shape[1]

    @property
    def rank(self) -> int:
        return self.query.shape[1]

    @property
    def heads(self) -> int:
        return self.key.shape[0] - INDEX_CHANNELS


@dataclass(frozen=True, eq=False, kw_only=True)
class IndexPrologCall:
    """`index_prolog`. The inputs' tokens are an [outer, inner] grid, and the results' are flat."""

    x: torch.Tensor
    cq: torch.Tensor
    w: IndexParameters
    cos: torch.Tensor  # [..., pair], or with positions [1, rows, pair]
    sin: torch.Tensor
    positions: torch.Tensor | None
    slots: torch.Tensor
    keys: IndexViews
    q: torch.Tensor  # [tokens, heads, 128]
    weights: torch.Tensor  # [tokens, heads]


@dataclass(frozen=True, eq=False, kw_only=True)
class SelectCall:
    """`select_keys`. Ragged queries are a batch of one, and the results' tokens are flat."""

    q: torch.Tensor  # [batch, tokens, heads, 128]
    weights: torch.Tensor  # [batch, tokens, heads]
    keys: IndexViews
    block_table: torch.Tensor
    seq_lens: torch.Tensor
    cu_seqlens_q: torch.Tensor | None
    slots: torch.Tensor  # [tokens, topk]
    counts: torch.Tensor  # [tokens]


@dataclass(frozen=True, eq=False, kw_only=True)
class ScoreCall:
    """`score_keys`."""

    q: torch.Tensor  # [batch, tokens, heads, 128], or 64 bytes of e2m1
    q_scales: torch.Tensor | None  # [batch, tokens, heads, 4]: the bytes of ue8m0
    weights: torch.Tensor  # [batch, tokens, heads]
    keys: IndexViews
    block_table: torch.Tensor
    lengths: torch.Tensor  # [batch, tokens]
    requests: torch.Tensor | None  # [batch]
    scores: torch.Tensor  # [batch, tokens, width]
