"""Calls of the operators, checked and brought to one form by views alone.

`ops` builds these, and `prepare.py` turns them into launches. Nothing here needs the DSL.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch

from cute_kernels.formats import Row
from cute_kernels.kernels.index_calls import IndexPrologCall, ScoreCall, SelectCall
from cute_kernels.reference.cache import CacheViews
from cute_kernels.reference.glm import QkvParameters
from cute_kernels.reference.linear import SCALE_ROWS
from cute_kernels.reference.masks import Reach
from cute_kernels.runtime.memory import may_overlap
from cute_kernels.runtime.signature import MAX_LENGTH

Scalar = torch.Tensor | float  # a tensor is fp32 and has no dimensions

# What `kernel=` may name. A back end with fewer kernels runs the nearest that it has.
ATTENTION_KERNELS = ("decode", "prefill")
MLA_KERNELS = ("narrow", "wide")  # on a B200, the folders `decode` and `mla_pair`


@dataclass(frozen=True, eq=False)
class Paged:
    """A request's keys are the first `seq_lens` rows of its pages."""

    block_table: torch.Tensor | None  # [requests, pages]. Without one, request b has page b alone
    seq_lens: torch.Tensor | None  # [requests]. Without them, it has the whole page


@dataclass(frozen=True, eq=False)
class Ragged:
    """All requests' keys follow each other in a single page."""

    cu_seqlens: torch.Tensor  # [requests + 1]


@dataclass(frozen=True, eq=False)
class Slots:
    """A request is one token, and its keys are the slots that it names."""

    indices: torch.Tensor  # [requests, topk]
    counts: torch.Tensor | None  # [requests]: later indices are ignored


@dataclass(frozen=True, eq=False)
class Selected:
    """Request r is token j = r % tokens of sequence r // tokens.

    Its keys are the first `seq_len - tokens + 1 + j` rows of page r.
    """

    seq_lens: torch.Tensor  # [requests // tokens]
    tokens: int


KeySource = Paged | Ragged | Slots | Selected


@dataclass(frozen=True, eq=False, kw_only=True)
class AttentionCall:
    """One of `attention`, `mla_decode`, `sparse_mla` and `selected_attention`.

    MLA is attention with one KV head, whose key has two parts and whose value is the first of them.
    The mappings go by the names of `row`'s parts.
    """

    is_mla: bool  # it has no softcap, window or chunks, and its kernels have no code for them

    q: Mapping[str, torch.Tensor]  # [batch, tokens, heads, channels], for each part of the key
    out: torch.Tensor  # [batch, tokens, heads, channels]
    lse: torch.Tensor  # [batch, tokens, heads]
    # Ragged queries are a batch of one. Rows before the first entry, and from the last before any
    # fall on, are padding and have no keys.
    cu_seqlens_q: torch.Tensor | None = None
    max_seqlen_q: int = 1  # for ragged queries a hint, on which no result may depend

    row: Row
    cache: Mapping[str, torch.Tensor]  # [pages, page, kv_heads, channels]. Only e2m1 is uint8
    is_nz: bool = False  # whether a page's bytes are reordered, as `PA_NZ` has them
    source: KeySource
    # [pages, page, kv_heads, groups]. A part with no `group` has at most one for each head, which
    # strides of 0 repeat.
    scales: Mapping[str, torch.Tensor] = field(default_factory=dict)
    channel_scales: Mapping[str, torch.Tensor] = field(default_factory=dict)  # [channels]
    # Of the parts that have `blocks`: uint8 [pages, page, kv_heads, bytes], in whole aligned words.
    # Or [pages, page / 4, 4, kv_heads, bytes], where a word has one scale of each of four tokens.
    block_scales: Mapping[str, torch.Tensor] = field(default_factory=dict)
    # The same call on a second pool, with its own row, cache, slots and `cache_scale`. One softmax
    # runs over both. Their rows are equally wide, and have blocks, one scale or none.
    extra: "AttentionCall | None" = None

    # Grouped-query attention's are numbers, but for the scale of e4m3 queries.
    softmax_scale: Scalar
    q_scale: Scalar | None = None
    cache_scale: torch.Tensor | None = None  # of whole rows
    out_scale: Scalar | None = None

    reach: Reach = field(default_factory=Reach)
    softcap: float | None = None
    sinks: torch.Tensor | None = None  # [heads]

    kernel: str | None = None  # the caller's choice
    batch_invariant: bool = False
    # Where two kernels share a batch: the least and the most tokens of this one's requests.
    token_range: tuple[int, int] = (0, MAX_LENGTH)
    # Whether our own prolog is launched just before. It lets this start only once all earlier
    # kernels are done, and writes no length or table. So those may be read before the PDL wait.
    follows_prolog: bool = False
    # Of the launches that follow, for a kernel to prefetch once it has asked for all its keys.
    next_weights: Sequence[torch.Tensor] = ()

    @property
    def dtype(self) -> torch.dtype:
        """The queries' type: 16 bits, or e4m3 if the cache is. An MLA row then has one scale."""
        return self.q[self.row.keys[0].name].dtype

    @property
    def requests(self) -> int:
        return len(self.out) if self.cu_seqlens_q is None else len(self.cu_seqlens_q) - 1

    @property
    def heads(self) -> int:
        return self.out.shape[2]

    @property
    def pool(self) -> torch.Tensor:
        """Any part of the cache, for the three sizes that they share."""
        return self.cache[self.row.keys[0].name]

    @property
    def pools(self) -> list["AttentionCall"]:
        """The call on each of its pools."""
        return [self] if self.extra is None else [self, self.extra]

    @property
    def page_size(self) -> int:
        return self.pool.shape[1]

    @property
    def kv_heads(self) -> int:
        return self.pool.shape[2]

    @property
    def group(self) -> int:
        """Query heads to a KV head."""
        return self.heads // self.kv_heads

    @property
    def query_rows(self) -> int:
        """The rows of Q that share one request's keys in one KV head."""
        return self.max_seqlen_q * self.group

    @property
    def block_table(self) -> torch.Tensor | None:
        return self.source.block_table if isinstance(self.source, Paged) else None

    @property
    def max_keys(self) -> int:
        """The keys that one request has room for. Lengths are clamped to it."""
        if isinstance(self.source, Slots):
            return self.source.indices.shape[1]
        return self.page_size * (1 if self.block_table is None else self.block_table.shape[1])

    @property
    def is_empty(self) -> bool:
        """Whether there are no rows, or no keys. A tensor map cannot describe an empty tensor."""
        return 0 in (self.out.numel(), self.requests, self.pool.numel(), self.max_keys)

    @property
    def may_split_keys(self) -> bool:
        return self.kernel != "prefill" and not self.batch_invariant

    @property
    def has_scaled_values(self) -> bool:
        """Whether a partial result could leave the output's range where the whole does not."""
        is_scaled = self.row.value.element.is_quantised or self.out_scale is not None
        return is_scaled or (self.extra is not None and self.extra.has_scaled_values)

    @property
    def hi_lo_parts(self) -> tuple[str, ...]:
        """The key's parts that meet Q as a high and a low half, since one 16-bit Q would round.

        They have scales by channel, or are bf16 beside fp16 queries: fp16 may not hold them, nor
        bf16 the queries.
        """
        is_fp16 = self.dtype is torch.float16
        return tuple(
            part.name
            for part in self.row.keys
            if part.by_channel or (is_fp16 and part.element.dtype is torch.bfloat16)
        )

    def of_heads(self, heads: slice) -> Self:
        """Returns the call for some of the query heads. It must have one KV head."""
        return replace(
            self,
            q={name: q[:, :, heads] for name, q in self.q.items()},
            out=self.out[:, :, heads],
            lse=self.lse[:, :, heads],
            sinks=None if self.sinks is None else self.sinks[heads],
        )

    def planned_for(self, max_seqlen_q: int) -> Self:
        """Returns a call to rehearse. It keeps one token, which is not too much for any kernel."""
        return replace(
            self,
            q={name: q[:1, :1] for name, q in self.q.items()},
            out=self.out[:1, :1],
            lse=self.lse[:1, :1],
            cu_seqlens_q=None if self.cu_seqlens_q is None else self.cu_seqlens_q[:2],
            max_seqlen_q=max_seqlen_q,
        )


@dataclass(frozen=True, eq=False)
class PrologWeights:
    """The prolog's weights as the kernels stream them, with the input channels innermost."""

    absorb: torch.Tensor  # [heads, 512, nope], in the activations' type
    down: torch.Tensor  # [rank + 576, hidden]: w_dq, then w_dkv_kr
    up: torch.Tensor  # [heads, nope + 64, rank]
    down_scale: torch.Tensor | None  # of an 8-bit matrix: [out], or [out / scale_rows, in / 128]
    up_scale: torch.Tensor | None
    smooth: torch.Tensor | None  # [rank]
    gamma_cq: torch.Tensor
    gamma_ckv: torch.Tensor
    eps_cq: float
    eps_ckv: float
    scale_rows: int = SCALE_ROWS
    has_ue8m0_scales: bool = False  # whether `down` has block scales that are all powers of two

    @property
    def dtype(self) -> torch.dtype:
        return self.absorb.dtype

    @property
    def hidden(self) -> int:
        return self.down.shape[1]

    @property
    def rank(self) -> int:
        return self.up.shape[2]

    @property
    def heads(self) -> int:
        return self.up.shape[0]

    @property
    def latent(self) -> int:
        return self.absorb.shape[1]

    @property
    def nope(self) -> int:
        """The channels of a query head that are not rotated, before they are absorbed."""
        return self.absorb.shape[2]

    @property
    def rope(self) -> int:
        return self.up.shape[1] - self.nope


@dataclass(frozen=True, eq=False, kw_only=True)
class PrologCall:
    """`mla_prolog`. The inputs' tokens are an [outer, inner] grid, and the results' are flat."""

    x: torch.Tensor
    x_scale: torch.Tensor | None  # [..., 1] or [..., hidden / 128]
    w: PrologWeights
    cos: torch.Tensor  # [..., half, pair], or with positions [1, rows, half, pair]
    sin: torch.Tensor
    positions: torch.Tensor | None
    keeps_pairs: bool  # whether a rotated pair stays where it was
    slots: torch.Tensor
    cache: CacheViews
    q_scale: Scalar | None
    q_nope: torch.Tensor  # [tokens, heads, 512]
    q_rope: torch.Tensor  # [tokens, heads, 64]
    cq: torch.Tensor  # [tokens, rank]
    next_attention: AttentionCall | None = None  # whose keys it may prefetch


@dataclass(frozen=True, eq=False)
class OutputWeights:
    """The output's weights as the kernels stream them, with the input channels innermost."""

    values: torch.Tensor  # [heads, value, 512]
    output: torch.Tensor  # [hidden, heads · value]
    output_scale: torch.Tensor | None  # of an 8-bit matrix: [out], or [out / scale_rows, in / 128]
    smooth: torch.Tensor | None  # [heads · value]
    scale_rows: int = SCALE_ROWS
    has_ue8m0_scales: bool = False  # whether it has block scales that are all powers of two

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype


@dataclass(frozen=True, eq=False)
class OutputCall:
    """`mla_output`."""

    attended: torch.Tensor  # [outer, inner, heads, 512]
    w: OutputWeights
    result: torch.Tensor  # [..., hidden], contiguous
    # [outer, inner, heads, value], before its sigmoid. The same tokens may make another grid here.
    gate: torch.Tensor | None = None


@dataclass(frozen=True, eq=False)
class ProjectedCall:
    """`mla_decode_output` or `sparse_mla_output`. Nothing else reads the attention's results."""

    attention: Sequence[AttentionCall]  # which between them write `output.attended`
    output: OutputCall


@dataclass(frozen=True, eq=False)
class LayerCall:
    """`mla_layer`."""

    prolog: PrologCall
    rest: ProjectedCall


@dataclass(frozen=True, eq=False)
class IndexedPrologCall:
    """`indexed_prolog`. The indexer's `cq` is the prolog's."""

    prolog: PrologCall
    index: IndexPrologCall


@dataclass(frozen=True, eq=False)
class NewRows:
    """New rows of K or of V, and the cache that they are appended to."""

    name: str
    new: torch.Tensor  # [..., heads, channels]
    cache: torch.Tensor  # [pages, page, heads, channels]. Only e2m1 is uint8
    scale: torch.Tensor | None  # of the cache's rank
    constant_scale: float  # where there is no tensor
    computes_scale: bool
    block_scales: torch.Tensor | None = None  # of an NVFP4 cache, as in `AttentionCall`


@dataclass(frozen=True, eq=False)
class AppendKvCall:
    """`append_kv`. Its tokens are an [outer, inner] grid."""

    k: NewRows
    v: NewRows
    slots: torch.Tensor
    block_scale_rule: str = "amax"


@dataclass(frozen=True, eq=False)
class AppendMlaCall:
    """`append_mla`. Its tokens are an [outer, inner] grid."""

    latent: torch.Tensor
    rope: torch.Tensor | None
    slots: torch.Tensor
    cache: CacheViews


@dataclass(frozen=True, eq=False)
class GlmCall:
    """`glm_qkv` or `attention_pre_quant`."""

    x: torch.Tensor
    residual: torch.Tensor | None
    w: QkvParameters
    cos: torch.Tensor  # [tokens, 1, rotary / 2]
    sin: torch.Tensor
    outputs: Sequence[torch.Tensor]  # q, k and v [tokens, heads, 128], and the new residual
    caches: tuple[NewRows, NewRows] | None = None
    slots: torch.Tensor | None = None

    @property
    def in_place(self) -> bool:
        """Whether the new residual may overwrite an input."""
        inputs = [self.x] if self.residual is None else [self.x, self.residual]
        return any(may_overlap(self.outputs[3], each) for each in inputs)


@dataclass(frozen=True, eq=False)
class AttentionState:
    """Attention over some keys. These are torch tensors, and on the device `GlobalTensor`s."""

    out: Any  # [outer, inner, heads, channels]
    lse: Any  # [outer, inner, heads]


@dataclass(frozen=True, eq=False)
class MergeCall:
    """`merge_states`."""

    a: AttentionState
    b: AttentionState
    merged: AttentionState


@dataclass(frozen=True, eq=False)
class CopyCall:
    """A copy of flat bytes, in multiples of 16, for `ops/small_views.py`."""

    source: torch.Tensor
    copy: torch.Tensor


@dataclass(frozen=True)
class FenceCall:
    """No later kernel starts until the writes of all earlier ones are visible."""


OperatorCall = (
    AttentionCall
    | PrologCall
    | OutputCall
    | ProjectedCall
    | LayerCall
    | GlmCall
    | AppendKvCall
    | AppendMlaCall
    | IndexPrologCall
    | IndexedPrologCall
    | SelectCall
    | ScoreCall
    | MergeCall
    | CopyCall
    | FenceCall
)
