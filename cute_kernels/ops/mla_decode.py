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

MIN_PAGE_SIZE = 16
MAX_LENGTH = 2**30  # keeps positions, with a tile's padding, in 32 bits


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
    from cute_kernels.kernels.merge import MergeSplits
    from cute_kernels.kernels.narrow.config import FP8_DS_MLA, KEYS, NarrowConfig
    from cute_kernels.kernels.narrow.kernel import NarrowAttention
    from cute_kernels.kernels.narrow.results import Results
    from cute_kernels.kernels.narrow.schedule import Schedule
    from cute_kernels.kernels.narrow.sliding import PagedKeys

    checks.check_kernel_dtype("q_nope", q_nope.dtype)
    check_kernel_cache(cache, "mla_decode", ("fp8_ds_mla",))
    page_size, (batch, tokens, heads, _) = cache.page_size, q_nope.shape
    if page_size < MIN_PAGE_SIZE or page_size.bit_count() != 1:
        raise ValueError(
            f"cache has pages of {page_size} rows; the kernel needs a power of two, {MIN_PAGE_SIZE} or more"
        )

    lse = executor.empty((batch, tokens, heads), torch.float32)
    max_length = min(block_table.shape[1] * page_size, MAX_LENGTH)
    if out.numel() == 0 or max_length == 0 or cache.pages == 0:  # a tensor map cannot describe an empty tensor
        out.zero_()
        return lse.fill_(-math.inf)

    schedule = Schedule.plan(batch, tokens, heads, max_length, executor.target.sms)
    is_split = schedule.splits > 1
    partial = executor.empty((schedule.splits, *out.shape) if is_split else (1,) * 5, torch.float32)
    partial_lse = executor.empty((schedule.splits, *lse.shape), torch.float32) if is_split else lse[None]
    attend = executor.prepare(
        NarrowAttention("mla_decode", NarrowConfig(out.dtype, Schedule.rows_for(tokens, heads), FP8_DS_MLA)),
        queries={"q_nope": q_nope, "q_rope": q_rope},
        cache={"latent": cache.latent.view(torch.uint8), "rope": cache.rope},
        scales=cache.scale,
        keys=PagedKeys(
            block_table, seq_lens, cache.pages, page_size.bit_length() - 1, min(page_size, KEYS), max_length
        ),
        schedule=schedule,
        results=Results(out, partial, partial_lse),
        logit_scale=softmax_scale * math.log2(math.e),
    )
    # Prepared even when this call has no use for it, so that a warm-up at one batch size covers them all.
    merge = executor.prepare(MergeSplits(LATENT), partial=partial, partial_lse=partial_lse, out=out, lse=lse)
    attend()
    if is_split:
        merge()
    return lse
