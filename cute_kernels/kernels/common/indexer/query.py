"""One warpgroup rounds an item's queries to the keys' format, and stores them with their weights.

A step takes 32 heads of one token, with four threads to a head. A thread's 32 channels are thus one
group of a 4-bit format. An 8-bit format has one scale for the head, which goes into its weight.
"""

from collections.abc import Callable, Sequence

import cutlass
from cutlass import BFloat16, Float32, Int32, select_

from cute_kernels.formats import INDEX_CHANNELS
from cute_kernels.kernels.common.indexer import codes
from cute_kernels.kernels.common.indexer.codes import WORD_CODES
from cute_kernels.kernels.common.indexer.config import HEAD_STEP
from cute_kernels.kernels.common.indexer.cta import Item, ScorerCta
from cute_kernels.pipelines.convert import pack
from cute_kernels.pipelines.integers import divide
from cute_kernels.pipelines.loops import nonempty_range
from cute_kernels.pipelines.memory import WORD_BYTES, store_shared, store_shared_if, vector
from cute_kernels.pipelines.quantise import to_bytes
from cute_kernels.pipelines.roles import GROUP_THREADS, thread_in_group

_HEAD_THREADS = GROUP_THREADS // HEAD_STEP
_THREAD_CHANNELS = INDEX_CHANNELS // _HEAD_THREADS
_LOAD_CHANNELS = 8  # 16 bytes
_STORE_WORDS = 4

Words = Sequence[Int32]


def stage_queries(
    cta: ScorerCta, item: Item, stage: Int32, from_e4m3: Callable[[Words], Words] = list
) -> None:
    """Fill a stage. `from_e4m3` turns words of codes into what the back end's MMAs take."""
    params = cta.params
    head_in_step, part = divide(thread_in_group(), _HEAD_THREADS)
    channel = part * _THREAD_CHANNELS

    for column in nonempty_range(head_in_step, item.tokens * cta.config.heads, HEAD_STEP):
        token, padded_head = divide(column, cta.config.heads)
        # A head of padding repeats the last, with a weight of zero.
        head = cutlass.min(padded_head, params.heads - 1)
        index = (*divide(item.row + token, params.requests.inner), head)
        loads = [
            params.q.load((*index, channel + first), _LOAD_CHANNELS)
            for first in range(0, _THREAD_CHANNELS, _LOAD_CHANNELS)
        ]
        weight = params.weights.load(index).to(Float32)
        values = [value for load in loads for value in load.to(Float32).to_elements()]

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

        for first in range(0, len(words), _STORE_WORDS):
            byte = (part * len(words) + first) * WORD_BYTES
            at = cta.query_address(stage, column, byte)
            store_shared(at, vector(words[first : first + _STORE_WORDS]))
        weight = Float32(select_(head == padded_head, weight, 0.0))
        store_shared_if(part == 0, stage + cta.config.query_bytes + column * WORD_BYTES, weight)


def _as_widened_keys(values: Sequence[Float32]) -> Words:
    """Pack a group as bf16: its word 4i + j is word i of `widened_e2m1` for a key's word j."""
    half = WORD_CODES // 2
    firsts = [word + i for i in range(half) for word in range(0, len(values), WORD_CODES)]
    ordered = [values[channel] for first in firsts for channel in (first, first + half)]
    return pack(ordered, BFloat16, saturate=False).to_elements()
