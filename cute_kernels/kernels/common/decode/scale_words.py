"""The scale loader's part in block scales: it moves them four to a word, and converts none.

Word w of a key has its scales 4w to 4w + 3. Interleaved scales stay so: each four keys' words w are
a 4 × 4 matrix of bytes, transposed. Key 4n + i then has scale 4w + i of all four.
"""

from collections.abc import Sequence

from cutlass import Boolean, Int32, select_

from cute_kernels.formats import SCALE_INTERLEAVE, log2
from cute_kernels.kernels.common.decode.cta import DecodeCta
from cute_kernels.kernels.common.decode.slabs import ScaleWords
from cute_kernels.kernels.common.paging import KeyRange, Place
from cute_kernels.pipelines.memory import WORD_BYTES, GlobalTensor


def fetch_words(
    cta: DecodeCta, place: Place, head: Int32, exists: Sequence[Boolean]
) -> list[list[Int32]]:
    """Start loading the words of each key in a run, which is aligned to its length."""
    by_key: list[list[Int32]] = [[] for _ in exists]
    for scales in _scale_words(cta):
        tensor = cta.params.pool.block_scales[scales.part_name]
        if scales.is_interleaved:
            quad = tensor.part((place.page, place.row >> log2(SCALE_INTERLEAVE), head))
            own = _load_interleaved(quad, place, len(exists), scales)
        else:
            first = tensor.part((place.page, place.row, head))
            rows = [first.moved(key * tensor.strides[1] * WORD_BYTES) for key in range(len(exists))]
            pairs = zip(rows, exists, strict=True)
            own = [_load(row, wanted, scales.words, scales.vector_length) for row, wanted in pairs]
        for words, more in zip(by_key, own, strict=True):
            words += more
    return by_key


def without_absent_keys(
    cta: DecodeCta, words: Sequence[Int32], sequence: KeyRange, position: Int32
) -> list[Int32]:
    """Clear the interleaved scales of rows that are no keys. Others' were never loaded."""
    first = position & -SCALE_INTERLEAVE
    cleared: list[Int32] = []
    for scales in _scale_words(cta):
        own = words[len(cleared) : len(cleared) + scales.words]
        if scales.is_interleaved:
            masks = [Int32(select_(sequence.holds(first + i), _byte_mask(i), 0)) for i in range(4)]
            own = [word & (masks[0] | masks[1] | masks[2] | masks[3]) for word in own]
        cleared += own
    return cleared


def _byte_mask(byte: int) -> Int32:
    return Int32(0xFF) << 8 * byte


def _scale_words(cta: DecodeCta) -> Sequence[ScaleWords]:
    return () if cta.pool_row is None else cta.pool_row.scale_words


def _load_interleaved(
    quad: GlobalTensor, place: Place, keys: int, scales: ScaleWords
) -> list[list[Int32]]:
    """`quad` has the words of the four keys that this run of `keys` lies among."""
    first_in_quad = place.row & (SCALE_INTERLEAVE - keys)
    first = quad.moved(first_in_quad * WORD_BYTES)
    vector_length = min(scales.vector_length, keys)
    by_word = [
        _load(first.moved(word * SCALE_INTERLEAVE * WORD_BYTES), place.exists, keys, vector_length)
        for word in range(scales.words)
    ]
    return [list(words) for words in zip(*by_word, strict=True)]


def _load(start: GlobalTensor, exists: Boolean, count: int, vector_length: int) -> list[Int32]:
    words = []
    for first in range(0, count, vector_length):
        words += start.moved(first * WORD_BYTES).load_if(exists, (0,), vector_length).to_elements()
    return words
