"""Dense MLA attention of a few new tokens over a paged cache."""

import math
from dataclasses import replace

import torch

from cute_kernels import reference
from cute_kernels.kernels.calls import Paged
from cute_kernels.ops import backend, checks
from cute_kernels.ops.checks import INDICES, check_tensor
from cute_kernels.ops.mla import attention
from cute_kernels.ops.mla.attention import MlaOptions, QueryRows
from cute_kernels.ops.mla.cache import MlaCache
from cute_kernels.ops.registry import operator
from cute_kernels.reference.masks import Reach


@operator(results=2, fake=attention.fake_results, writes=("out",))
def mla_decode(
    q_nope: torch.Tensor,
    q_rope: torch.Tensor | None,
    cache: MlaCache,
    block_table: torch.Tensor | None,
    seq_lens: torch.Tensor,
    *,
    softmax_scale: torch.Tensor | float,
    q_scale: torch.Tensor | float | None = None,
    out_scale: torch.Tensor | float | None = None,
    sinks: torch.Tensor | None = None,
    causal: bool = True,
    cu_seqlens_q: torch.Tensor | None = None,
    max_seqlen_q: int | None = None,
    kernel: str | None = None,
    batch_invariant: bool = False,
    out: torch.Tensor | None = None,
    return_lse: bool = False,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """Attend with q_nope [batch, tokens, heads, 512] and q_rope [batch, tokens, heads, 64].

    Their widths are `cache.widths`: q_rope is None if the whole row is both key and value.
    With cu_seqlens_q they are [tokens, heads, ·], and max_seqlen_q is a hint. seq_lens [batch]
    counts the new tokens, which see each other causally. block_table is [batch, pages], or None
    when request b has page b alone.

    The queries are multiplied by q_scale and the output by out_scale; a scale is a number or an
    fp32 tensor of one element. e4m3 queries need an "fp8" cache, and give bf16. `kernel` overrides
    the choice of "narrow" or "wide". With `batch_invariant`, a row's bits do not depend on the
    call's other rows.

    Returns the output, shaped like q_nope, and with `return_lse` also the fp32 natural-log LSE.
    A row with no keys gives zeros and -inf, or its sink.
    """
    checks.check_instance("cache", cache, MlaCache)
    leading = ("batch", "tokens") if cu_seqlens_q is None else ("tokens",)
    attention.check_queries(q_nope, q_rope, out, leading, cache.widths)
    attention.check_cache(cache, q_nope.dtype)
    options = MlaOptions(
        softmax_scale=softmax_scale,
        q_scale=q_scale,
        out_scale=out_scale,
        sinks=sinks,
        kernel=kernel,
        batch_invariant=batch_invariant,
    ).checked(heads=q_nope.shape[-2])
    checks.check_instance("causal", causal, bool)
    checks.check_optional_int("max_seqlen_q", max_seqlen_q, least=0)
    requests = len(q_nope) if cu_seqlens_q is None else checks.ragged_requests(cu_seqlens_q)
    _check_paging(cache, block_table, seq_lens, requests)
    device = checks.common_device(
        q_nope=q_nope,
        q_rope=q_rope,
        cache=cache.latent,
        block_table=block_table,
        seq_lens=seq_lens,
        cu_seqlens_q=cu_seqlens_q,
        **options.scales_and_sinks,
        out=out,
    )

    executor = backend.executor_for(device)
    if executor is None:
        result, lse = reference.mla_decode(
            q_nope,
            q_rope,
            cache,
            block_table,
            seq_lens,
            causal=causal,
            cu_seqlens_q=cu_seqlens_q,
            **options.scales_and_sinks,
        )
        out = result if out is None else out.copy_(result)
        return (out, lse) if return_lse else out

    rows = QueryRows.allocate(executor, q_nope, q_rope, out)
    if cu_seqlens_q is None:
        batch = rows
        tokens = q_nope.shape[1]
    else:
        batch = rows.viewed(lambda tensor: tensor[None])  # ragged queries are a batch of one
        tokens = _planned_tokens(len(q_nope), requests, hint=max_seqlen_q)
    call = attention.attention_call(batch, cache, Paged(block_table, seq_lens), options)
    call = replace(call, cu_seqlens_q=cu_seqlens_q, max_seqlen_q=tokens, reach=Reach.of(causal))
    backend.launch(executor, call)
    return (rows.out, rows.lse) if return_lse else rows.out


def _check_paging(
    cache: MlaCache, block_table: torch.Tensor | None, seq_lens: torch.Tensor, requests: int
) -> None:
    check_tensor("seq_lens", seq_lens, INDICES, (requests,))
    if block_table is not None:
        check_tensor("block_table", block_table, INDICES, (requests, "pages"))
    elif cache.pages < requests:
        raise ValueError(
            f"block_table is None and cache has {cache.pages} pages; "
            f"it needs one for each of {requests}"
        )


def _planned_tokens(total: int, requests: int, hint: int | None) -> int:
    """Returns the tokens of a ragged request that the kernels plan for: the hint, or the mean."""
    mean = math.ceil(total / max(requests, 1))
    tokens = mean if hint is None else min(int(hint), total)
    return max(tokens, 1)
