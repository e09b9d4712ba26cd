"""Chooses between MLA's decode kernel and its pair kernels. Callers say "narrow" and "wide"."""

from dataclasses import replace

import torch

from cute_kernels.formats import LATENT, ROPE
from cute_kernels.kernels.calls import AttentionCall, Paged
from cute_kernels.kernels.common.decode.config import MANY_ROWS
from cute_kernels.kernels.sm100.decode import launcher as decode
from cute_kernels.kernels.sm100.mla_pair import launcher as pair
from cute_kernels.runtime.executor import Executor, Start

# A request's tokens times heads, up to which the decode kernel is the faster. By the bytes of Q.
_DECODE_ROWS = {2: 64, 1: 32}
_TAIL_ROWS = MANY_ROWS  # one tile of the decode kernel
_TAIL_KEYS = 768  # for each SM, from which a launch of their own pays for those rows
_LIKELY_KEYS = 4096  # of a request, at most: an engine's table has room for the whole context


def prepare(executor: Executor, call: AttentionCall) -> list[Start]:
    if call.batch_invariant:  # the pair kernels lay a tile out by the rows that it has
        return decode.prepare(executor, call)
    if not isinstance(call.source, Paged):  # a request has one token, in this call and any other
        return _choose(executor, call, may_split_heads=False)

    def rehearse(dry: Executor) -> None:
        most_for_decode = max(_DECODE_ROWS[call.dtype.itemsize] // call.heads, 1)
        past_a_pair_tile = pair.ROWS // call.heads + 1
        for tokens in (1, max(MANY_ROWS // call.heads, 1), most_for_decode, past_a_pair_tile):
            _choose(dry, replace(call, max_seqlen_q=tokens), may_split_heads=True)

    executor.rehearse(rehearse)
    likely_keys = call.requests * min(call.max_keys, _LIKELY_KEYS)
    is_long = likely_keys >= _TAIL_KEYS * executor.target.sms
    return _choose(executor, call, may_split_heads=is_long and call.cu_seqlens_q is None)


def _choose(executor: Executor, call: AttentionCall, may_split_heads: bool) -> list[Start]:
    if _needs_decode_kernel(call) or call.kernel == "narrow":
        return decode.prepare(executor, call)
    if call.kernel == "wide":
        return pair.prepare(executor, call)

    # A few rows past a pair's tile would cost a second one, which converts every key again.
    fitting_heads = pair.ROWS // call.max_seqlen_q
    rows_left = (call.heads - fitting_heads) * call.max_seqlen_q
    converts = call.row.value.element.dtype is not call.dtype
    if may_split_heads and converts and 0 < rows_left <= _TAIL_ROWS:
        most = pair.prepare(executor, call.of_heads(slice(fitting_heads)))
        rest = decode.prepare(executor, call.of_heads(slice(fitting_heads, None)))
        return most + rest

    if call.query_rows <= _DECODE_ROWS[call.dtype.itemsize]:
        return decode.prepare(executor, call)
    return pair.prepare(executor, call)


def _needs_decode_kernel(call: AttentionCall) -> bool:
    """A pair has no TMEM for a low half of Q, and scales K itself, which may overflow fp16.

    It is also laid out for one pool, with rows of 512 + 64 channels and no block scales.
    """
    widths = [part.channels for part in call.row.keys]
    if widths != [LATENT, ROPE] or call.row.has_blocks:
        return True
    return bool(call.hi_lo_parts) or (bool(call.scales) and call.dtype is torch.float16)
