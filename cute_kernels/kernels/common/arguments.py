"""From an `AttentionCall` to the arguments that the attention kernels have in common.

MLA has no softcap or window, and grouped-query attention few scalar scales on the device. A value
of None, or a factor with no tensors, leaves that code out of a kernel.
"""

from dataclasses import replace

import torch

from cute_kernels.kernels.calls import AttentionCall, Paged, Ragged, Selected, Slots
from cute_kernels.kernels.common.factor import Factor
from cute_kernels.kernels.common.loader import CacheSource, LoadMethod, byte_view
from cute_kernels.kernels.common.mask import Mask
from cute_kernels.kernels.common.optional import OptionalTensor
from cute_kernels.kernels.common.paging import Keys
from cute_kernels.kernels.common.queries import Queries, TokenRange
from cute_kernels.kernels.common.softmax import LOG2_E, Logits
from cute_kernels.pipelines.architectures import Feature
from cute_kernels.runtime.executor import Executor


def queries(executor: Executor, call: AttentionCall) -> Queries:
    least, most = call.token_range
    # Only grouped-query attention divides a batch's requests between two kernels.
    token_range = None if call.is_mla else TokenRange(least, most)
    found = Queries.of(executor, call.out, call.cu_seqlens_q, token_range)
    if isinstance(call.source, Slots):  # whose requests are one token each
        return replace(found, starts=found.starts.never_given())
    return found


def keys(executor: Executor, call: AttentionCall, max_box_rows: int) -> Keys:
    """`max_box_rows` bounds a TMA box. The boxes at a sequence's ends are read whole."""
    match call.source:
        case Paged(block_table, seq_lens):
            return Keys.of(executor, call.pool, block_table, seq_lens, None, max_box_rows)
        case Ragged(cu_seqlens):
            return Keys.of(executor, call.pool, None, None, cu_seqlens, max_box_rows)
        case Slots(indices, counts):
            return Keys.of_slots(executor, call.pool, indices, counts)
        case Selected(seq_lens, tokens):
            return Keys.selected(executor, call.pool, seq_lens, tokens, max_box_rows)


def cache(
    executor: Executor, call: AttentionCall, keys: Keys
) -> tuple[LoadMethod, dict[str, CacheSource]]:
    """The fastest load method for this cache and GPU, and each part in the form that it needs."""
    method = load_method(executor, call, keys)
    return method, cache_sources(call, method)


def load_method(executor: Executor, call: AttentionCall, keys: Keys) -> LoadMethod:
    method = LoadMethod.choose(keys, *(byte_view(part, call.is_nz) for part in call.cache.values()))
    lacks_gather = method is LoadMethod.GATHER and not executor.target.has(Feature.TMA_GATHER)
    return LoadMethod.COPY if lacks_gather else method


def cache_sources(call: AttentionCall, method: LoadMethod) -> dict[str, CacheSource]:
    parts = call.cache.items()
    return {name: CacheSource.of(method, byte_view(part, call.is_nz)) for name, part in parts}


def mask(call: AttentionCall) -> Mask:
    if call.is_mla:
        return Mask.causal_if(call.reach.right == 0)
    return Mask.of(call.reach)


def logits(call: AttentionCall) -> Logits:
    """A score times this scale times `score_factor` is its base-2 logit."""
    if call.is_mla:
        # MLA's softmax scale may be a tensor, so it is a term of `score_factor`.
        return Logits(scale=LOG2_E, cap=None)
    assert isinstance(call.softmax_scale, float)
    return Logits.of(call.softmax_scale, call.softcap)


def score_factor(executor: Executor, call: AttentionCall) -> Factor:
    """What every score is multiplied by, beside the scale in `logits`."""
    if not call.is_mla:
        has_scale = call.dtype.itemsize == 1 or call.q_scale is not None
        return Factor.of(executor, query=call.q_scale) if has_scale else Factor(1.0, tensors={})
    return Factor.of(
        executor, softmax=call.softmax_scale, query=call.q_scale, cache=call.cache_scale
    )


def out_factor(executor: Executor, call: AttentionCall) -> Factor:
    """What the normalised output is multiplied by."""
    if not call.is_mla:
        return Factor(1.0 if call.out_scale is None else call.out_scale, tensors={})
    return Factor.of(executor, out=call.out_scale, cache=call.cache_scale)


def sinks(executor: Executor, call: AttentionCall) -> OptionalTensor:
    return OptionalTensor.of(executor, call.sinks, rank=1, dtype=torch.float32)
