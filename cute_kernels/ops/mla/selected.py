"""MLA attention of each query token over keys and values that were gathered for it."""

from dataclasses import replace

import torch

from cute_kernels import reference
from cute_kernels.formats import LATENT, PLAIN_FORMAT, ROPE, Part, Row
from cute_kernels.kernels.calls import AttentionCall, Selected
from cute_kernels.ops import backend, checks
from cute_kernels.ops.checks import FLOATS, INDICES, check_tensor
from cute_kernels.ops.mla import attention
from cute_kernels.ops.mla.attention import MlaOptions, QueryRows
from cute_kernels.ops.mla.cache import MlaCache
from cute_kernels.ops.registry import operator


@operator(results=2, fake=attention.fake_results, writes=("out",))
def selected_attention(
    q_nope: torch.Tensor,
    q_rope: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    seq_lens: torch.Tensor,
    *,
    softmax_scale: torch.Tensor | float,
    sinks: torch.Tensor | None = None,
    kernel: str | None = None,
    out: torch.Tensor | None = None,
    return_lse: bool = False,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """Attend with q_nope [batch, tokens, heads, 512] and q_rope [·, 64] to each token's own keys.

    k is [batch, tokens, topk, 576] and v is [·, 512]. seq_lens [batch] is the whole context, and
    may exceed topk: token j of n uses its first `seq_lens - n + 1 + j` keys. The other arguments
    and the results are those of `mla_decode`.
    """
    check_tensor("q_nope", q_nope, FLOATS, (...,))
    attention.check_queries(q_nope, q_rope, out, ("batch", "tokens"), widths=(LATENT, ROPE))
    batch, tokens, heads, _ = q_nope.shape
    options = MlaOptions(softmax_scale=softmax_scale, sinks=sinks, kernel=kernel).checked(heads)
    check_tensor("k", k, (q_nope.dtype,), (batch, tokens, "topk", LATENT + ROPE))
    check_tensor("v", v, (q_nope.dtype,), (*k.shape[:3], LATENT))
    check_tensor("seq_lens", seq_lens, INDICES, (batch,))
    checks.check_bulk("k", k)
    checks.check_bulk("v", v)
    device = checks.common_device(
        q_nope=q_nope,
        q_rope=q_rope,
        k=k,
        v=v,
        seq_lens=seq_lens,
        **options.scales_and_sinks,
        out=out,
    )

    executor = backend.executor_for(device)
    if executor is None:
        result, lse = reference.selected_attention(
            q_nope, q_rope, k, v, seq_lens, **options.scales_and_sinks
        )
        out = result if out is None else out.copy_(result)
        return (out, lse) if return_lse else out

    rows = QueryRows.allocate(executor, q_nope, q_rope, out)
    if all(_tokens_merge(tensor) for tensor in (k, v, q_nope, q_rope, rows.out, rows.lse)):
        runs = [slice(None)]
    else:
        runs = [slice(sequence, sequence + 1) for sequence in range(batch)]
    calls = [_call(run, rows, k, v, seq_lens, options) for run in runs]
    backend.launch(executor, *calls)
    return (rows.out, rows.lse) if return_lse else rows.out


def _tokens_merge(tensor: torch.Tensor) -> bool:
    """Whether the batch and token dimensions can be viewed as one."""
    batch, tokens = tensor.shape[:2]
    return batch == 1 or tokens == 1 or tensor.stride(0) == tokens * tensor.stride(1)


def _call(
    sequences: slice,
    rows: QueryRows,
    k: torch.Tensor,
    v: torch.Tensor,
    seq_lens: torch.Tensor,
    options: MlaOptions,
) -> AttentionCall:
    """Returns the call for some sequences. Each token is a request, and its keys are one page."""
    requests = rows.viewed(lambda tensor: tensor[sequences].flatten(0, 1).unsqueeze(1))
    keys = k[sequences].flatten(0, 1)
    values = v[sequences].flatten(0, 1)
    if keys.shape[1] == 0:
        # A cache cannot have pages of no rows, and one with no pages has no keys either.
        keys = keys.new_empty(0, 1, keys.shape[2])
    source = Selected(seq_lens[sequences], tokens=k.shape[1])
    call = attention.attention_call(requests, MlaCache.wrap(keys, PLAIN_FORMAT), source, options)
    # Unlike a cache's, these values are not the key's latent part.
    return replace(
        call,
        row=Row(call.row.keys, value=Part.of("value", values)),
        cache={**call.cache, "value": values.unsqueeze(2)},
    )
