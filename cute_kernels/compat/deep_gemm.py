"""DeepGEMM's paged logits of the indexer, as vLLM 0.36 and SGLang 1.0.1 call them.

Each engine has its own copy of DeepGEMM, and these take the arguments of both.
"""

import math

import torch

from cute_kernels.compat.common import require
from cute_kernels.compat.query_tokens import of_each_token
from cute_kernels.formats import E4M3, INDEX_FORMATS
from cute_kernels.ops import checks
from cute_kernels.ops.checks import FLOATS, INDICES, check_tensor
from cute_kernels.ops.indexer.cache import IndexCache
from cute_kernels.ops.indexer.score import score_keys
from cute_kernels.ops.registry import replayed

_PACKED_E2M1 = (torch.int8, torch.uint8)
_ROW_BYTES = 1024  # the engines' top-k kernels count on rows that are whole multiples of this


def get_paged_mqa_logits_metadata(
    context_lens: torch.Tensor, block_kv: int, num_sms: int, indices: torch.Tensor | None = None
) -> torch.Tensor:
    """Returns zeros in the shape that engines copy. Our kernel schedules itself."""
    return torch.zeros((num_sms + 1, 2), dtype=torch.int32, device=context_lens.device)


def fp8_paged_mqa_logits(
    q: torch.Tensor,
    kv_cache: torch.Tensor,
    weights: torch.Tensor,
    context_lens: torch.Tensor,
    block_table: torch.Tensor,
    schedule_meta: torch.Tensor | None,
    max_context_len: int,
    clean_logits: bool = False,
    indices: torch.Tensor | None = None,
) -> torch.Tensor:
    """`fp8_fp4_paged_mqa_logits` for an e4m3 q with no scales, and fp32 logits."""
    return fp8_fp4_paged_mqa_logits(
        (q, None),
        kv_cache,
        weights,
        context_lens,
        block_table,
        schedule_meta,
        max_context_len,
        clean_logits,
        torch.float32,
        indices,
    )


def fp8_fp4_paged_mqa_logits(
    q: tuple[torch.Tensor, torch.Tensor | None],
    kv_cache: torch.Tensor,
    weights: torch.Tensor,
    context_lens: torch.Tensor,
    block_table: torch.Tensor,
    schedule_meta: torch.Tensor | None,
    max_context_len: int | None = None,
    clean_logits: bool = False,
    logits_dtype: torch.dtype | None = None,
    indices: torch.Tensor | None = None,
    *,
    max_model_len: int | None = None,
) -> torch.Tensor:
    """Returns [batch · tokens, max_context_len], which vLLM's wrapper calls `max_model_len`.

    q is its values [batch, tokens, heads, ·] and int32 scales [batch, tokens, heads], and tells
    the format of kv_cache [pages, page, 1, 132 or 68]:

        e4m3, no scales    fp8
        e4m3, scales       fp8_ue8m0
        e2m1, scales       mxfp4

    context_lens is each token's [batch, tokens], or the last token's [batch]. Past that length a
    row is not written, or with `clean_logits` is -inf. Logits are bf16 by default if weights are.
    """
    if not isinstance(q, (tuple, list)) or len(q) != 2:
        raise TypeError(
            f"q is a {type(q).__name__}; it must be the values and their scales or None"
        )
    values, scales = q
    checks.check_instance("q", values, torch.Tensor)
    checks.check_instance("weights", weights, torch.Tensor)
    checks.check_instance("context_lens", context_lens, torch.Tensor)
    checks.check_instance("clean_logits", clean_logits, bool)
    width = max_model_len if max_context_len is None else max_context_len
    if not isinstance(width, int) or width < 0:
        raise ValueError(f"max_context_len is {width!r}; it must be an int of 0 or more")
    if logits_dtype is None:
        logits_dtype = torch.bfloat16 if weights.dtype is torch.bfloat16 else torch.float32
    require(logits_dtype=(logits_dtype, torch.float32, torch.bfloat16))

    step = _ROW_BYTES // logits_dtype.itemsize
    rows = math.prod(values.shape[:2])
    padded = values.new_empty((rows, (width + step - 1) // step * step), dtype=logits_dtype)
    if clean_logits:
        padded.fill_(-math.inf)
    if context_lens.ndim == 1 and values.ndim == 4:
        context_lens = of_each_token(context_lens, tokens=values.shape[1])
    logits = padded[:, :width]
    _score(values, scales, kv_cache, weights, context_lens, block_table, indices, logits)
    return logits


@replayed("fp8_fp4_paged_mqa_logits", writes=("logits",))
def _score(
    q: torch.Tensor,
    scales: torch.Tensor | None,
    kv_cache: torch.Tensor,
    weights: torch.Tensor,
    context_lens: torch.Tensor,
    block_table: torch.Tensor,
    indices: torch.Tensor | None,
    logits: torch.Tensor,
) -> None:
    check_tensor("q", q, (E4M3.dtype, *_PACKED_E2M1), ("batch", "tokens", "heads", "channels"))
    batch, tokens, heads, _ = q.shape
    if q.dtype in _PACKED_E2M1:
        format = "mxfp4"
        q = q.view(torch.uint8)
    else:
        format = "fp8" if scales is None else "fp8_ue8m0"
    if scales is None and format == "mxfp4":
        raise ValueError("q's values are e2m1, and its scales are None; e2m1 needs them")
    if scales is not None:
        check_tensor("q's scales", scales, (torch.int32,), (batch, tokens, heads))
    row_bytes = INDEX_FORMATS[format].width
    check_tensor("kv_cache", kv_cache, (torch.uint8,), ("pages", "page", 1, row_bytes))
    check_tensor("weights", weights, FLOATS, (batch * tokens, heads))
    check_tensor("context_lens", context_lens, INDICES, (batch, tokens))
    if indices is not None:
        check_tensor("indices", indices, INDICES, (batch,))
    score_keys(
        q,
        weights.unflatten(0, (batch, tokens)),
        IndexCache.wrap(kv_cache, format),
        block_table,
        context_lens,
        logits.unflatten(0, (batch, tokens)),
        q_scales=None if scales is None else scales[..., None].view(torch.uint8),
        requests=indices,
    )
