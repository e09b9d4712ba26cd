"""The math warps. Each widens 32 keys of a tile once, and multiplies them by every token."""

from collections.abc import Sequence
from functools import partial

import cutlass.cute as cute
from cutlass import Float16, Float32, Int32

from cute_kernels.formats import E4M3
from cute_kernels.kernels.common.indexer import codes
from cute_kernels.kernels.common.indexer.config import TILE_KEYS
from cute_kernels.kernels.common.indexer.cta import Item, ScorerCta
from cute_kernels.kernels.common.indexer.heads import QUAD, HeadSum, own_key
from cute_kernels.kernels.common.indexer.query import stage_queries
from cute_kernels.pipelines import fragments
from cute_kernels.pipelines.barriers import NamedBarrier
from cute_kernels.pipelines.convert import widen
from cute_kernels.pipelines.fragments import STEP_BYTES, M, N, Words
from cute_kernels.pipelines.loops import nonempty_range
from cute_kernels.pipelines.memory import swizzled, vector
from cute_kernels.pipelines.roles import GROUP_THREADS, warp_in_group

WARP_KEYS = cute.arch.WARP_SIZE
_STEP_WORDS = 4  # of e4m3 codes, in a step of 16 channels
_MATH_BARRIER = NamedBarrier(1, GROUP_THREADS)

KeyFragments = list[list[Words]]  # for each 16 keys, the a of each step


def score(cta: ScorerCta, item: Item) -> None:
    queries = cta.config.shared.addresses()["queries"]
    weights = queries + cta.config.query_bytes
    _MATH_BARRIER.sync()  # every warp has finished with the last item's queries
    stage_queries(cta, item, queries, from_e4m3=_widen_queries)
    _MATH_BARRIER.sync()

    key = own_key()
    for start in nonempty_range(item.start, item.end, TILE_KEYS):
        raw = _read_keys(cta)
        with cta.scales.wait() as stage:
            scales = cta.key_scales(stage.address, key)
        keys = _widen_keys(cta, raw, scales.word)
        for token in nonempty_range(0, item.tokens):
            total = _weighted_sum(cta, keys, queries, weights, token)
            cta.store_score(item, token, start + key, total, scales)


def _widen_queries(words: Words) -> Words:
    widened: list[Int32] = []
    for first in range(0, len(words), _STEP_WORDS):
        pairs = widen(vector(words[first : first + _STEP_WORDS]), E4M3.dtype, Float16)
        widened += fragments.in_widened_order(pairs.to_elements())
    return widened


def _read_keys(cta: ScorerCta) -> KeyFragments:
    """Take the warp's keys from the next stage, as they are stored."""
    width = cta.config.format.code_bytes
    with cta.raw_keys.wait() as stage:
        tile = partial(swizzled, stage.address, width=width)
        rows = [warp_in_group() * WARP_KEYS + first for first in range(0, WARP_KEYS, M)]
        steps = range(0, width, STEP_BYTES)
        return [[fragments.load_a(tile, row, byte) for byte in steps] for row in rows]


def _widen_keys(cta: ScorerCta, raw: KeyFragments, own_scales: Int32) -> KeyFragments:
    """`own_scales` are those of `own_key`."""
    if cta.config.is_4_bit:
        return [_from_4_bits(cta, loads, own_scales, i * M) for i, loads in enumerate(raw)]
    widened = partial(fragments.widened, stored=E4M3.dtype)
    return [[step for load in loads for step in widened(load)] for loads in raw]


def _from_4_bits(
    cta: ScorerCta, loads: Sequence[Words], own_scales: Int32, first_key: int
) -> list[Words]:
    """A load has a word of two groups for each of two rows. A group makes two steps."""
    upper_lane = QUAD * fragments.own_row() + first_key // (M // 2)
    row_scales = [cute.arch.shuffle_sync(own_scales, upper_lane + i) for i in range(2)]
    groups = [pair for load in loads for pair in (load[:2], load[2:])]
    steps: list[Words] = []
    for group, words in enumerate(groups):
        upper, lower = (
            codes.widened_e2m1(word, codes.stored_scale(scales, cta.config.format, group))
            for word, scales in zip(words, row_scales, strict=True)
        )
        steps += [[upper[i], lower[i], upper[i + 1], lower[i + 1]] for i in (0, 2)]
    return steps


def _weighted_sum(
    cta: ScorerCta, keys: KeyFragments, queries: Int32, weights: Int32, token: Int32
) -> Float32:
    heads = cta.config.heads
    tile = partial(cta.query_address, queries)
    total = HeadSum.of_none()
    for column in nonempty_range(token * heads, (token + 1) * heads, 2 * N):
        sums = [[[Float32(0)] * 4 for _ in keys] for _ in range(2)]
        for step in range(len(keys[0])):
            for block, b in zip(
                sums, fragments.load_b(tile, column, step * STEP_BYTES), strict=True
            ):
                for half, a in enumerate(keys):
                    block[half] = fragments.multiply(block[half], a[step], b, cta.config.dtype)
        for i, (upper, lower) in enumerate(sums):
            total.add([*upper, *lower], weights, column + i * N)
    return total.of_own_key()
