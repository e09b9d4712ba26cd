"""The math warps' main loop and softmax. A thread has two keys and a quarter of the query rows.

A row's max or sum is a reduction across the warps, and the usual tile does neither:

- The row max is lazy. It is raised only when some logit passes it by more than `SLACK`
  (common/softmax.py), and one vote tells whether any has.
- Each thread sums over its own keys, and the threads' sums are seldom added up (reduce.py).

P is multiplied by V's scales before it is rounded, and that product must fit fp16. So a logit is
compared with the row max only after adding a *bias*, which follows the exponent of its key's scale.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, if_generate, select_

from cute_kernels.kernels.common.decode.blocks import TileReader
from cute_kernels.kernels.common.decode.config import WORD_BYTES
from cute_kernels.kernels.common.decode.factors import key_group_factors
from cute_kernels.kernels.common.softmax import (
    NO_KEY_YET,
    exp2,
    is_past,
    masked,
    next_reference,
    scale_bias,
)
from cute_kernels.kernels.common.split_kv import Item
from cute_kernels.kernels.warp_mma.decode import mma, mma_blocks
from cute_kernels.kernels.warp_mma.decode.config import TILE_KEYS
from cute_kernels.kernels.warp_mma.decode.cta import MATH_BARRIER, Cta
from cute_kernels.kernels.warp_mma.decode.epilogue import store_rows
from cute_kernels.kernels.warp_mma.decode.mma import Fragment, OutputAccumulator, multiply_rows
from cute_kernels.kernels.warp_mma.decode.query import load_query
from cute_kernels.kernels.warp_mma.decode.reduce import RowSums, row_maxima
from cute_kernels.pipelines import fragments
from cute_kernels.pipelines.loops import lane_after, plain_range
from cute_kernels.pipelines.memory import Registers, load_shared
from cute_kernels.pipelines.roles import warp_in_group


@dataclass(frozen=True)
class _KeyPair:
    """A thread's two keys. Their scales stay in the ring until needed, to spare registers."""

    cta: Cta
    stage: Int32  # of the scale ring

    @property
    def indices(self) -> list[Int32]:
        """Where they are in the tile."""
        upper = fragments.M * warp_in_group() + fragments.own_row()
        return [upper, upper + fragments.M // 2]

    @property
    def exist(self) -> list[Boolean]:
        return [load_shared(self.stage + key * WORD_BYTES, Int32) != 0 for key in self.indices]

    def key_scales(self, group: int) -> list[Float32]:
        return self._scales(self.cta.config.chunked.key_scale_indices, group)

    def value_scales(self, group: int) -> list[Float32]:
        return self._scales(self.cta.config.chunked.value_scale_indices, group)

    def _scales(self, scale_indices: range, group: int) -> list[Float32]:
        if group >= len(scale_indices):  # a cache without scales, or MLA's rope
            return [Float32(1), Float32(1)]
        row = self.stage + self.cta.config.scale_offset(scale_indices[group])
        return [load_shared(row + key * WORD_BYTES, Float32) for key in self.indices]


@dataclass(frozen=True)
class _RunningRows:
    """What a thread carries from tile to tile, for each of its query rows."""

    row_max: Registers  # the same in all the threads that have the row
    row_sums: RowSums
    output: OutputAccumulator


def attend(cta: Cta) -> None:
    """The math warps' role."""
    score_factor = cta.params.logits.scale * cta.params.score_factor.load()
    cta.for_each_item(partial(_attend_item, key_group_factors(cta, score_factor)))


def _attend_item(group_factors: list[Float32], cta: Cta, item: Item) -> None:
    load_query(cta, item)
    state = _start_rows(cta, item)
    for own, piece in cta.pieces(item):
        for tile_start in plain_range(piece.start, piece.end, TILE_KEYS):
            _attend_tile(own, piece, tile_start, group_factors, state)
            state.row_sums.end_tile(tile_start)
    store_rows(cta, item, state.output, state.row_max.get(), state.row_sums.totals(cta))


def _attend_tile(
    cta: Cta, item: Item, tile_start: Int32, group_factors: list[Float32], state: _RunningRows
) -> None:
    keys = _KeyPair(cta, cta.scales.peek().address)
    logits = _capped(cta, _logits(cta, keys, group_factors))
    logits = _masked(cta, item, tile_start, keys, logits)
    _softmax_tile(cta, keys, logits, state)
    MATH_BARRIER.sync()  # all of P is stored
    if cta.pool_row is None:
        cta.scales.release(fence=False)  # the barrier serves
        state.output.add_tile(item, tile_start)
    else:
        mma_blocks.add_tile(cta, TileReader(cta, keys.stage, has_read_keys=True), state.output)
        cta.scales.release(fence=False)  # that of the last slab serves


def _start_rows(cta: Cta, item: Item) -> _RunningRows:
    # `lane_after` keeps these values from being hoisted, to hold registers in the main loop.
    rows = [cta.params.schedule.row(item, row) for row in cta.rows_of(lane_after(item.tokens))]
    # Nothing passes infinity, so a row that the item lacks never wins the vote.
    first_max = [Float32(select_(exists, NO_KEY_YET, Float32.inf)) for _, exists in rows]
    return _RunningRows(
        row_max=Registers.holding(*first_max),
        row_sums=RowSums.of_zeros(cta),
        output=OutputAccumulator.of_zeros(cta),
    )


def _logits(cta: Cta, keys: _KeyPair, group_factors: list[Float32]) -> Fragment:
    def scales_of(group: int) -> list[Float32]:
        return [group_factors[group] * scale for scale in keys.key_scales(group)]

    if cta.pool_row is not None:
        return mma_blocks.scaled_scores(cta, TileReader(cta, keys.stage), scales_of(0))
    scores = mma.scaled_scores(cta, scales_of)
    if not cta.config.normalises_query:
        return scores
    # Take out each row's power of two. A thread's rows come in neighbouring pairs.
    inverses = []
    for row in cta.own_rows[::2]:
        inverses += load_shared(cta.row_factors + row * WORD_BYTES, Float32, 2).to_elements()
    return [multiply_rows(key_scores, inverses) for key_scores in scores]


def _capped(cta: Cta, logits: Fragment) -> Fragment:
    """Apply any softcap. MLA's kernels have no code for one, and the others test at run time."""
    rule = cta.params.logits
    if rule.cap is None:
        return logits
    by_key = [Registers.holding(*key_logits) for key_logits in logits]

    def cap() -> None:
        for key_logits in by_key:
            key_logits.set(*[rule.capped(logit) for logit in key_logits.get()])

    if_generate(rule.has_cap, cap)
    return [key_logits.get() for key_logits in by_key]


def _masked(cta: Cta, item: Item, tile_start: Int32, keys: _KeyPair, logits: Fragment) -> Fragment:
    """Put -inf in the rows that do not see a key."""
    by_key = []
    for key, exists, key_logits in zip(keys.indices, keys.exist, logits, strict=True):
        # Rows go token by token, so under any mask those that see a key are one range.
        first, end = cta.params.schedule.rows_seeing(item, tile_start + key)
        count = Int32(select_(exists, end - first, 0))
        # This lane's rows are lane 0's, which are constants, plus its first column.
        shift = fragments.own_column() - first
        pairs = zip(cta.rows_of(0), key_logits, strict=True)
        by_key.append([masked(logit, shift + row, count) for row, logit in pairs])
    return by_key


def _softmax_tile(cta: Cta, keys: _KeyPair, logits: Fragment, state: _RunningRows) -> None:
    """Update the rows, and store a copy of P for each of the value's groups, times its scales."""
    by_group = [keys.value_scales(group) for group in range(cta.config.chunked.value_groups)]
    upper_bias = scale_bias([upper for upper, _ in by_group])
    lower_bias = scale_bias([lower for _, lower in by_group])
    candidates = [
        cute.arch.fmax(upper + upper_bias, lower + lower_bias)
        for upper, lower in zip(logits[0], logits[1], strict=True)
    ]
    pairs = zip(candidates, state.row_max.get(), strict=True)
    largest_excess = reduce(cute.arch.fmax, (candidate - row_max for candidate, row_max in pairs))
    # The vote is a barrier. It also shows that every warp has read the last tile's P.
    must_raise = MATH_BARRIER.any(is_past(largest_excess))
    if_generate(must_raise, partial(_raise_row_max, cta, state, candidates))

    probs = [_probabilities(key_logits, state) for key_logits in logits]
    state.row_sums.add(probs)
    for group, (upper_scale, lower_scale) in enumerate(by_group):
        scaled_upper = [p * upper_scale for p in probs[0]]
        scaled_lower = [p * lower_scale for p in probs[1]]
        mma.store_probs(cta, group, (scaled_upper, scaled_lower))


def _probabilities(key_logits: Sequence[Float32], state: _RunningRows) -> list[Float32]:
    pairs = zip(key_logits, state.row_max.get(), strict=True)
    return [exp2(logit - row_max) for logit, row_max in pairs]


def _raise_row_max(cta: Cta, state: _RunningRows, candidates: list[Float32]) -> None:
    """Find the new max of each row, and rescale what the item's earlier tiles have added up."""
    tile_maxima = row_maxima(cta, candidates)
    new_maxima = []
    corrections = []
    for old_max, tile_max in zip(state.row_max.get(), tile_maxima, strict=True):
        new_max, correction = next_reference(old_max, tile_max)
        new_maxima.append(new_max)
        corrections.append(correction)
    state.row_max.set(*new_maxima)
    state.row_sums.rescale(corrections)
    state.output.rescale(corrections)
