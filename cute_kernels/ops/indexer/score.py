"""The indexer's queries → each key's score, for a caller that selects by itself."""

import torch

from cute_kernels import reference
from cute_kernels.formats import E2M1, E4M3, INDEX_CHANNELS, INDEX_SCALE_BYTES
from cute_kernels.kernels.index_calls import ScoreCall
from cute_kernels.ops import backend, checks
from cute_kernels.ops.checks import FLOATS, INDICES, check_tensor
from cute_kernels.ops.indexer.cache import IndexCache
from cute_kernels.ops.registry import operator

_SCORE_TYPES = (torch.float32, torch.bfloat16)


@operator(writes=("scores",))
def score_keys(
    q: torch.Tensor,
    weights: torch.Tensor,
    keys: IndexCache,
    block_table: torch.Tensor,
    lengths: torch.Tensor,
    scores: torch.Tensor,
    *,
    q_scales: torch.Tensor | None = None,
    requests: torch.Tensor | None = None,
) -> None:
    """Write Σ weights[h] · relu(q[h] · key) to `scores` [batch, tokens, width], in fp32 or bf16.

    A token scores its first `lengths` [batch, tokens] keys, and the rest of its row is left as it
    is. weights is [batch, tokens, heads], and block_table [batch, pages].

    q is [batch, tokens, heads, 128] in floats or e4m3, or [·, 64] bytes of e2m1 as uint8.
    `q_scales` [batch, tokens, heads, 4] has the byte of a ue8m0 for each 32 of its channels.

    Neighbours in the batch with one number in `requests` [batch] load their keys once. Their rows
    of block_table must be equal.
    """
    checks.check_instance("keys", keys, IndexCache)
    _check_queries(q, q_scales)
    batch, tokens, heads, _ = q.shape
    check_tensor("weights", weights, FLOATS, (batch, tokens, heads))
    check_tensor("block_table", block_table, INDICES, (batch, "pages"))
    check_tensor("lengths", lengths, INDICES, (batch, tokens))
    check_tensor("scores", scores, _SCORE_TYPES, (batch, tokens, "width"))
    checks.check_writable("scores", scores)
    if requests is not None:
        check_tensor("requests", requests, INDICES, (batch,))
    device = checks.common_device(
        q=q,
        weights=weights,
        keys=keys.pool,
        block_table=block_table,
        lengths=lengths,
        scores=scores,
        q_scales=q_scales,
        requests=requests,
    )

    executor = backend.executor_for(device)
    if executor is None:
        reference.score_keys(q, weights, keys, block_table, lengths, scores, q_scales=q_scales)
        return

    if q.dtype in FLOATS:
        checks.check_kernel_dtype("q", q.dtype)
    checks.check_bulk("keys.pool", keys.pool.flatten(1))
    call = ScoreCall(
        q=q,
        q_scales=q_scales,
        weights=weights,
        keys=keys,
        block_table=block_table,
        lengths=lengths,
        requests=requests,
        scores=scores,
    )
    backend.launch(executor, call)


def _check_queries(q: torch.Tensor, scales: torch.Tensor | None) -> None:
    checks.check_instance("q", q, torch.Tensor)
    width = E2M1.bytes_for(INDEX_CHANNELS) if q.dtype is torch.uint8 else INDEX_CHANNELS
    check_tensor("q", q, (*FLOATS, E4M3.dtype, torch.uint8), ("batch", "tokens", "heads", width))
    checks.check_bulk("q", q)
    if q.shape[2] == 0:
        raise ValueError(f"q has shape {list(q.shape)}; it must have a head or more")
    if scales is not None:
        check_tensor("q_scales", scales, (torch.uint8,), (*q.shape[:3], INDEX_SCALE_BYTES))
    elif q.dtype is torch.uint8:
        raise ValueError("q has dtype torch.uint8, which stands for e2m1; it needs q_scales")
