"""One warpgroup rounds an item's queries to the keys' format, and stores them with their weights.

A step takes 32 heads of one token, with four threads to a head. A thread's 32 channels are thus one
group of a 4-bit format. An 8-bit format has one scale for the head, which goes into its weight.

Queries that come quantised take the same way. Scales are powers of two, so it leaves their values
as they are if they have the keys' format.
"""

from collections.abc import Callable, Sequence

import cutlass
from cutlass import BFloat16, Float16, Float32, Int32, select_

from cute_kernels.formats import E2M1, E4M3, INDEX_CHANNELS
from cute_kernels.kernels.common.indexer import codes
from cute_kernels.kernels.common.indexer.codes import WORD_CODES
from cute_kernels.kernels.common.indexer.config import HEAD_STEP
from cute_kernels.kernels.common.indexer.cta import Item, ScorerCta
from cute_kernels.pipelines.convert import pack, widen, widen_e2m1
from cute_kernels.pipelines.integers import divide
from cute_kernels.pipelines.loops import nonempty_range
from cute_kernels.pipelines.memory import (
    WORD_BYTES,
    GlobalTensor,
    store_shared,
    store_shared_if,
    vector,
)
from cute_kernels.pipelines.quantise import to_bytes
from cute_kernels.pipelines.roles import GROUP_THREADS, thread_in_group

_HEAD_THREADS = GROUP_THREADS // HEAD_STEP
_THREAD_CHANNELS = INDEX_CHANNELS // _HEAD_THREADS
_VECTOR_WORDS = 4

Words = Sequence[Int32]


def stage_queries(
    cta: ScorerCta, item: Item, stage: Int32, from_e4m3: Callable[[Words], Words] = list
) -> None:
    """Fill a stage. `from_e4m3` turns words of codes into what the back end's MMAs take."""
    params = cta.params
    head_in_step, part = divide(thread_in_group(), _HEAD_THREADS)

    for column in nonempty_range(head_in_step, item.tokens * cta.config.heads, HEAD_STEP):
        token, padded_head = divide(column, cta.config.heads)
        # A head of padding repeats the last, with a weight of zero.
        head = cutlass.min(padded_head, params.heads - 1)
        index = (*divide(item.row + token, params.requests.inner), head)
        weight, values = _load_head(cta, index, part)

        format = cta.config.format
        exponent = codes.scale_exponent(values, format.group // _THREAD_CHANNELS, format)
        scaled = codes.unscaled(values, exponent)
        scale = codes.from_ue8m0(exponent)
        if cta.config.is_4_bit:
            words = _as_widened_keys([codes.rounded_to_e2m1(each) * scale for each in scaled])
        else:
            rounded = to_bytes(scaled, format.element.dtype)
            words = from_e4m3(rounded.bitcast(Int32).to_elements())
            weight = weight * scale

        for first in range(0, len(words), _VECTOR_WORDS):
            byte = (part * len(words) + first) * WORD_BYTES
            at = cta.query_address(stage, column, byte)
            store_shared(at, vector(words[first : first + _VECTOR_WORDS]))
        weight = Float32(select_(head == padded_head, weight, 0.0))
        store_shared_if(part == 0, stage + cta.config.query_bytes + column * WORD_BYTES, weight)


def _load_head(
    cta: ScorerCta, index: Sequence[Int32], part: Int32
) -> tuple[Float32, list[Float32]]:
    """Return a head's weight and the thread's channels. All loads start before any is used."""
    params = cta.params
    bits = cta.config.query_bits
    thread_words = _THREAD_CHANNELS * bits // Int32.width
    head = GlobalTensor(Int32, params.q.part(index).address, strides=(1,))
    loads = [
        head.load((part * thread_words + first,), _VECTOR_WORDS)
        for first in range(0, thread_words, _VECTOR_WORDS)
    ]
    exponent = None if params.q_scales is None else params.q_scales.load((*index, part))
    weight = params.weights.load(index).to(Float32)

    if bits == E2M1.bits:
        pairs = [vector(widen_e2m1(word, Float16)) for word in loads[0].to_elements()]
        halves = [words.bitcast(Float16) for words in pairs]
    elif bits == E4M3.bits:
        halves = [widen(words, E4M3.dtype, Float16).bitcast(Float16) for words in loads]
    else:
        halves = [words.bitcast(params.q.dtype) for words in loads]
    values = [value for each in halves for value in each.to(Float32).to_elements()]
    if exponent is not None:
        scale = codes.from_ue8m0(Int32(exponent))
        values = [value * scale for value in values]
    return weight, values


def _as_widened_keys(values: Sequence[Float32]) -> Words:
    """Pack a group as bf16: its word 4i + j is word i of `widened_e2m1` for a key's word j."""
    half = WORD_CODES // 2
    firsts = [word + i for i in range(half) for word in range(0, len(values), WORD_CODES)]
    ordered = [values[channel] for first in firsts for channel in (first, first + half)]
    return pack(ordered, BFloat16, saturate=False).to_elements()
