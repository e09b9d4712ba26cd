"""The scale loader's part in block scales: it moves them four to a word, and converts none."""

from collections.abc import Sequence

from cutlass import Boolean, Int32, select_

from cute_kernels.formats import log2
from cute_kernels.kernels.common.decode.cta import DecodeCta
from cute_kernels.kernels.common.decode.slabs import TOKENS_A_WORD, WORD_SCALES, ScaleWords
from cute_kernels.kernels.common.paging import Place
from cute_kernels.pipelines.fragments import permute
from cute_kernels.pipelines.memory import GlobalTensor


def fetch_words(
    cta: DecodeCta, place: Place, head: Int32, exists: Sequence[Boolean]
) -> list[list[Int32]]:
    """Start loading the stored words of a run of keys, and return those of each key."""
    by_key: list[list[Int32]] = [[] for _ in exists]
    for scales in _scale_words(cta):
        tensor = cta.params.pool.block_scales[scales.part_name]
        if scales.is_interleaved:
            # A run is aligned to its length, so it lies within one four.
            quad = tensor.part((place.page, place.row >> log2(TOKENS_A_WORD), head))
            shared = _load(quad, place.exists, TOKENS_A_WORD * scales.words, scales)
        for key, words in enumerate(by_key):
            if scales.is_interleaved:
                words += shared
            else:
                row = tensor.part((place.page, place.row + key, head))
                words += _load(row, exists[key], scales.words, scales)
    return by_key


def own_words(
    cta: DecodeCta, stored: Sequence[Int32], position: Int32, exists: Boolean
) -> list[Int32]:
    """Return one key's words from what `fetch_words` gave. They are zeros if it does not exist."""
    remaining = iter(stored)
    words = []
    for scales in _scale_words(cta):
        for _ in range(scales.words):
            if scales.is_interleaved:
                own = pick_bytes([next(remaining) for _ in range(WORD_SCALES)], position)
                words.append(Int32(select_(exists, own, 0)))
            else:
                words.append(next(remaining))
    return words


def pick_bytes(words: Sequence[Int32], position: Int32) -> Int32:
    """Return one key's byte of each of four words of interleaved scales."""
    selector = (position & (TOKENS_A_WORD - 1)) * 0x11 + 0x40
    return permute(permute(*words[:2], selector), permute(*words[2:], selector), 0x5410)


def _scale_words(cta: DecodeCta) -> Sequence[ScaleWords]:
    return () if cta.pool_row is None else cta.pool_row.scale_words


def _load(row: GlobalTensor, exists: Boolean, count: int, scales: ScaleWords) -> list[Int32]:
    words = []
    for first in range(0, count, scales.vector_length):
        words += row.load_if(exists, (first,), scales.vector_length).to_elements()
    return words
