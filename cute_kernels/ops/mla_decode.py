"""Dense MLA attention of a few new tokens over a paged cache."""

import math
import numbers

import torch

from cute_kernels import reference
from cute_kernels.ops import checks
from cute_kernels.ops.cache import MlaCache, check_kernel_cache
from cute_kernels.ops.checks import FLOATS, INDICES, check_tensor
from cute_kernels.ops.nvtx import nvtx_range
from cute_kernels.reference.cache import LATENT, ROPE
from cute_kernels.runtime.executor import Executor, executor_for


@nvtx_range
@torch.no_grad()
def mla_decode(
    q_nope: torch.Tensor,
    q_rope: torch.Tensor,
    cache: MlaCache,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    *,
    softmax_scale: float,
    out: torch.Tensor | None = None,
    return_lse: bool = False,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """Attend with q_nope [batch, tokens, heads, 512] and q_rope [batch, tokens, heads, 64].

    seq_lens [batch] counts the new tokens, which see each other causally. block_table is [batch, pages].
    Returns the output, shaped like q_nope, and with `return_lse` also the fp32 natural-log LSE [batch, tokens, heads].
    A row with no keys gives zeros and -inf.
    """
    checks.check_instance("cache", cache, MlaCache)
    checks.check_instance("softmax_scale", softmax_scale, numbers.Real)
    check_tensor("q_nope", q_nope, FLOATS, ("batch", "tokens", "heads", LATENT))
    check_tensor("q_rope", q_rope, (q_nope.dtype,), (*q_nope.shape[:3], ROPE))
    check_tensor("block_table", block_table, INDICES, (q_nope.shape[0], "pages"))
    check_tensor("seq_lens", seq_lens, INDICES, q_nope.shape[:1])
    checks.check_bulk("q_nope", q_nope)
    checks.check_bulk("q_rope", q_rope)
    if out is not None:
        check_tensor("out", out, (q_nope.dtype,), q_nope.shape)
        checks.check_bulk("out", out)
        checks.check_writable("out", out)
    device = checks.common_device(
        q_nope=q_nope, q_rope=q_rope, cache=cache.latent, block_table=block_table, seq_lens=seq_lens, out=out
    )

    executor = executor_for(device)
    if executor is None:
        result, lse = reference.mla_decode(q_nope, q_rope, cache, block_table, seq_lens, softmax_scale=softmax_scale)
        out = result if out is None else out.copy_(result)
    else:
        out = executor.empty(q_nope.shape, q_nope.dtype) if out is None else out
        lse = _run_kernels(executor, q_nope, q_rope, cache, block_table, seq_lens, float(softmax_scale), out)
    return (out, lse) if return_lse else out


def _run_kernels(
    executor: Executor,
    q_nope: torch.Tensor,
    q_rope: torch.Tensor,
    cache: MlaCache,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    softmax_scale: float,
    out: torch.Tensor,
) -> torch.Tensor:
    from cute_kernels.kernels.narrow.config import BOX_ROWS, FP8_DS_MLA
    from cute_kernels.kernels.narrow.launcher import Decode
    from cute_kernels.kernels.paging import Keys, Queries
    from cute_kernels.kernels.softmax import Logits, Mask

    checks.check_kernel_dtype("q_nope", q_nope.dtype)
    check_kernel_cache(cache, "mla_decode", ("fp8_ds_mla",))
    if refusal := Keys.refusal("cache", cache.page_size):
        raise ValueError(refusal)

    lse = executor.empty(out.shape[:-1], torch.float32)
    if out.numel() == 0 or block_table.numel() == 0 or cache.pages == 0:  # a tensor map cannot describe an empty tensor
        out.zero_()
        return lse.fill_(-math.inf)

    assert cache.scale is not None
    decode = Decode(
        "mla_decode",
        FP8_DS_MLA,
        q={"q_nope": q_nope, "q_rope": q_rope},
        cache={"latent": cache.latent.unsqueeze(2), "rope": cache.rope.unsqueeze(2)},  # one KV head
        scales={"latent": cache.scale.unsqueeze(2)},
        queries=Queries.of(executor, q_nope),
        keys=Keys.of(executor, cache.latent, block_table, seq_lens, None, BOX_ROWS),
        mask=Mask.of(causal=True),
        logits=Logits(Logits.of(softmax_scale).scale, cap=None),
        max_tokens=q_nope.shape[1],
    )
    decode.prepare(executor, out, lse)()
    return lse
