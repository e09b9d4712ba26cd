"""The indexer of DeepSeek-V3.2 and GLM-5, which chooses the keys that a token attends to."""

import math
from collections.abc import Iterable, Iterator

import torch

from cute_kernels.formats import INDEX_CHANNELS, ROPE, UE8M0
from cute_kernels.reference.blocks import from_e2m1
from cute_kernels.reference.index_cache import IndexViews, decoded, encoded
from cute_kernels.reference.linear import linear
from cute_kernels.reference.masks import query_spans

FP32_MAX = torch.finfo(torch.float32).max
# Of `selection_errors`. Products of codes are exact, so only the order of fp32 sums differs.
SELECTION_BOUND = 1e-5


def index_prolog(
    x: torch.Tensor,
    cq: torch.Tensor,
    w_q: torch.Tensor,
    w_k: torch.Tensor,
    w_w: torch.Tensor,
    gamma: torch.Tensor,
    beta: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    *,
    eps: float = 1e-6,
    interleaved: bool = False,
    hadamard: bool = False,
    dequant_scale_w_q: torch.Tensor | None = None,
    positions: torch.Tensor | None = None,
    precision: torch.dtype = torch.float32,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns q [..., heads, 128], the heads' fp32 weights, and the key that belongs in the cache.

    The first 32 columns of cos and sin are those of the pairs.
    """
    dtype = x.dtype
    heads = w_w.shape[1]
    if positions is not None:
        cos = cos[positions.long().clamp(0, len(cos) - 1)]
        sin = sin[positions.long().clamp(0, len(sin) - 1)]
    cos = cos[..., None, : ROPE // 2].to(precision)
    sin = sin[..., None, : ROPE // 2].to(precision)

    def projected(
        values: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor | None = None
    ) -> torch.Tensor:
        return linear(values, weight, scale, precision=precision).to(dtype).to(precision)

    def turned(values: torch.Tensor) -> torch.Tensor:
        values = _rotate_first_channels(values, cos, sin, interleaved)
        return (_hadamard(values) if hadamard else values).to(dtype)

    q = projected(cq, w_q, dequant_scale_w_q).unflatten(-1, (heads, INDEX_CHANNELS))
    k = torch.nn.functional.layer_norm(
        projected(x, w_k), (INDEX_CHANNELS,), gamma.to(precision), beta.to(precision), eps
    )
    weights = projected(x, w_w) * weight_factor(heads)
    return turned(q), weights.float(), turned(k.unsqueeze(-2)).squeeze(-2)


def weight_factor(heads: int) -> float:
    return (INDEX_CHANNELS * heads) ** -0.5


def _rotate_first_channels(
    values: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool
) -> torch.Tensor:
    """Apply RoPE in place to channels 2i and 2i + 1, or else to i and i + 32."""
    dim = -1 if interleaved else -2
    pairs = values[..., :ROPE].unflatten(-1, (-1, 2) if interleaved else (2, -1))
    first, second = pairs.unbind(dim)
    rotated = torch.stack((first * cos - second * sin, second * cos + first * sin), dim)
    return torch.cat((rotated.flatten(-2), values[..., ROPE:]), -1)


def _hadamard(values: torch.Tensor) -> torch.Tensor:
    """Multiply by Sylvester's matrix, scaled so that it is orthogonal."""
    matrix = values.new_ones((1, 1))
    while len(matrix) < INDEX_CHANNELS:
        matrix = torch.kron(values.new_tensor([[1, 1], [1, -1]]), matrix)
    return values @ matrix * INDEX_CHANNELS**-0.5


def index_scores(
    q: torch.Tensor,
    weights: torch.Tensor,
    keys: IndexViews,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    *,
    cu_seqlens_q: torch.Tensor | None = None,
    precision: torch.dtype = torch.float32,
) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
    """Yields each token of a request: its flat number, and the scores and slots of what it sees.

    q is rounded as the keys were. Scores saturate at fp32's range. The lowest also stands for a
    NaN, and for a key whose page is outside the pool. Such a key's slot is -1.
    """
    q = q.flatten(0, -3)
    weights = weights.flatten(0, -2).to(precision)
    if cu_seqlens_q is None:
        count = len(q) // max(len(seq_lens), 1)
        spans = [range(request * count, (request + 1) * count) for request in range(len(seq_lens))]
    else:
        spans = query_spans(cu_seqlens_q, len(q))
    lengths = seq_lens.long().clamp(0, block_table.shape[1] * keys.page_size).tolist()

    for span, length, entries in zip(spans, lengths, block_table.long(), strict=True):
        k, slots = _keys_of(keys, entries, length, precision)
        for token in span:
            seen = max(length - (span.stop - 1 - token), 0)
            yield token, _scores(q[token], weights[token], k[:seen], keys), slots[:seen]


def score_keys(
    q: torch.Tensor,
    weights: torch.Tensor,
    keys: IndexViews,
    block_table: torch.Tensor,
    lengths: torch.Tensor,
    scores: torch.Tensor,
    *,
    q_scales: torch.Tensor | None = None,
    precision: torch.dtype = torch.float32,
) -> None:
    """Write `index_scores`' values for each token's first `lengths` keys, and nothing after them.

    A q of bytes holds e2m1. `q_scales` has the byte of a ue8m0 for each 32 channels.
    """
    q = from_e2m1(q) if q.dtype is torch.uint8 else q.float()
    if q_scales is not None:
        factors = q_scales.view(UE8M0.dtype).float()
        q = q * factors.repeat_interleave(INDEX_CHANNELS // q_scales.shape[-1], -1)
    room = min(block_table.shape[1] * keys.page_size, scores.shape[-1])
    for entry, own_lengths in enumerate(lengths.long().clamp(0, room).tolist()):
        k, _ = _keys_of(keys, block_table[entry].long(), max(own_lengths, default=0), precision)
        for token, seen in enumerate(own_lengths):
            row = (entry, token)
            scores[row][:seen] = _scores(q[row], weights[row].to(precision), k[:seen], keys)


def _keys_of(
    keys: IndexViews, entries: torch.Tensor, length: int, precision: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns a request's keys and their slots. Outside the pool they are NaN and -1."""
    positions = torch.arange(length, device=entries.device)
    pages = entries[positions // keys.page_size]
    present = (pages >= 0) & (pages < keys.pages)
    slots = torch.where(present, pages * keys.page_size + positions % keys.page_size, -1)
    k = torch.full((length, INDEX_CHANNELS), math.nan, dtype=precision, device=entries.device)
    k[present] = keys.read(slots[present], precision)
    return k, slots


def _scores(
    q: torch.Tensor, weights: torch.Tensor, k: torch.Tensor, keys: IndexViews
) -> torch.Tensor:
    rounded = decoded(*encoded(q, keys.described), keys.described, k.dtype)
    scores = (k @ rounded.T).relu() @ weights
    return scores.nan_to_num(-FP32_MAX).clamp(-FP32_MAX, FP32_MAX)


def selection_errors(
    chosen: torch.Tensor,
    counts: torch.Tensor,
    rows: Iterable[tuple[int, torch.Tensor, torch.Tensor]],
) -> torch.Tensor:
    """Returns by how much each token's best key left out beats its worst chosen one.

    `rows` are those of `index_scores`, with no slot twice. The error is relative to the token's
    largest score. It is infinite unless the results have the form that `select_keys` promises.
    """
    chosen = chosen.flatten(0, -2)
    counts = counts.flatten()
    is_empty = (chosen == -1).all(1) & (counts == 0)
    errors = torch.where(is_empty, 0.0, math.inf)
    for token, scores, slots in rows:
        count = min(len(slots), chosen.shape[1])
        is_chosen = torch.isin(slots, chosen[token, :count])
        is_listed = torch.equal(slots[is_chosen], chosen[token, :count].long())
        if not is_listed or counts[token] != count or (chosen[token, count:] != -1).any():
            errors[token] = math.inf
        elif count == len(slots):
            errors[token] = 0
        else:
            excess = (scores[~is_chosen].max() - scores[is_chosen].min()).clamp_min(0)
            size = torch.where(scores > -FP32_MAX, scores.abs(), 0).max()
            errors[token] = excess / size if excess else 0
    return errors


def select_keys(
    q: torch.Tensor,
    weights: torch.Tensor,
    keys: IndexViews,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    *,
    topk: int,
    cu_seqlens_q: torch.Tensor | None = None,
    precision: torch.dtype = torch.float32,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the slots of each token's best keys by rising position, then -1, and their count.

    Of equal scores, the lower position wins.
    """
    leading = q.shape[:-2]
    chosen = q.new_full((math.prod(leading), topk), -1, dtype=torch.int32)
    counts = chosen.new_zeros(len(chosen))
    rows = index_scores(
        q, weights, keys, block_table, seq_lens, cu_seqlens_q=cu_seqlens_q, precision=precision
    )
    for token, scores, slots in rows:
        best = scores.sort(descending=True, stable=True).indices[:topk]
        chosen[token, : len(best)] = slots[best.sort().values].int()
        counts[token] = len(best)
    return chosen.view(*leading, topk), counts.view(leading)
