"""The softmax, in which thread t has key t of the tile and all the query rows.

That is the transpose of FlashAttention's layout, so a row's max or sum is a reduction over 128
threads. The usual tile does neither:

- The row max is lazy. It is raised only when some logit passes it by more than `SLACK`
  (common/softmax.py), and one vote tells whether any has. It may thus lag the true max, which is
  harmless, since the sums and the output are both taken against it. An item's first tile sets it.
- Each thread sums over its own keys, and the threads' sums are added up once, at the item's end.

P is multiplied by V's scales before it is rounded, and that product must fit fp16. So a logit is
compared with the row max only after adding a *bias*, which follows the exponent of its key's scale.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, select_

from cute_kernels.kernels.common.decode.config import WORD_BYTES
from cute_kernels.kernels.common.softmax import (
    NO_KEY_YET,
    exp2,
    is_past,
    masked,
    next_reference,
    normaliser_and_lse,
    packed_probabilities,
    scale_bias,
    sink_logit,
)
from cute_kernels.kernels.common.split_kv import Item
from cute_kernels.kernels.sm100.decode.config import TILE_KEYS
from cute_kernels.kernels.sm100.decode.cta import SOFTMAX_BARRIER, Cta
from cute_kernels.kernels.sm100.decode.epilogue import await_output, output_column, store_rows
from cute_kernels.kernels.sm100.decode.factors import Factors
from cute_kernels.kernels.sm100.decode.twins import TwinRows
from cute_kernels.pipelines import floats
from cute_kernels.pipelines.loops import plain_range
from cute_kernels.pipelines.memory import Registers, load_shared, store_shared, swizzled, vector
from cute_kernels.pipelines.reduce import broadcast
from cute_kernels.pipelines.roles import thread_in_group
from cute_kernels.pipelines.sm100 import tmem

_MAX_UNROLLED_GROUPS = 5  # as in MLA with four scales a token. Any more are an even number
_STORE_BYTES = 16  # the widest store to shared memory, and the unit of a swizzle


@dataclass(frozen=True)
class _RowStats:
    """What a thread carries from tile to tile, for one of the config's `row_sets`."""

    rows: range
    # The max of row `lane % rows`. A reduction leaves row r's result in lane r, which could not
    # pick its row from a list: registers cannot be indexed at run time.
    lane_max: Registers
    # Those of all the rows again, in every thread, from the first tile on. Two sets have no
    # registers for them.
    kept_max: Registers | None
    row_sum: Registers  # of each row, over this thread's keys alone
    sink: Float32  # of the lane's row

    @classmethod
    def start(cls, cta: Cta, item: Item, rows: range) -> "_RowStats":
        lane_row = rows.start + (cute.arch.lane_idx() & (len(rows) - 1))
        (_, _, head), exists = cta.params.schedule.row(item, lane_row)
        # A row that the item lacks holds anything. Nothing passes infinity, so it wins no vote.
        first_max = Float32(select_(exists, NO_KEY_YET, Float32.inf))
        is_only_set = len(rows) == cta.config.rows
        zeros = [Float32(0)] * len(rows)
        return cls(
            rows=rows,
            # If the request's keys are split, only the item with the first of them counts it.
            sink=sink_logit(cta.params.sinks, head, exists & (item.is_first_split != 0)),
            lane_max=Registers.holding(first_max),
            kept_max=Registers.holding(*zeros) if is_only_set else None,
            row_sum=Registers.holding(*zeros),
        )

    @property
    def row_max(self) -> list[Float32]:
        if self.kept_max is None:
            return broadcast(self.lane_max.get()[0], len(self.rows))
        return self.kept_max.get()

    def set_max(self, lane_max: Float32) -> None:
        self.lane_max.set(lane_max)
        if self.kept_max is not None:
            self.kept_max.set(*broadcast(lane_max, len(self.rows)))


class _OwnKey(NamedTuple):
    exists: Boolean
    key_scales: list[Float32]  # for those of the key's groups that have one
    value_scales: list[Float32]  # for each of the value's groups


class _RowsSeeing(NamedTuple):
    """Rows go token by token, so under any mask those that see a key are one range."""

    first: Int32
    rows: Int32
    are_all: Boolean  # for each of the warp's keys, as in most tiles

    @classmethod
    def of(cls, cta: Cta, item: Item, position: Int32, key_exists: Boolean) -> "_RowsSeeing":
        schedule = cta.params.schedule
        first, end = schedule.rows_seeing(item, position)
        rows = Int32(select_(key_exists, end - first, 0))
        are_all = cute.arch.vote_all_sync(rows == schedule.box_tokens * schedule.box_heads)
        return cls(first, rows, are_all)


def softmax(cta: Cta) -> None:
    cta.wait_for_inputs()
    cta.for_each_item(partial(_softmax_item, Factors.load(cta)))


def _softmax_item(factors: Factors, cta: Cta, item: Item) -> None:
    row_sets = [_RowStats.start(cta, item, rows) for rows in cta.config.row_sets]
    twins = TwinRows.of(cta.params.schedule, item) if cta.config.chunked.has_twins else None
    for tile_start in plain_range(item.start, item.end, TILE_KEYS):
        # What needs no scores comes ahead of the wait for them.
        key = _read_own_key(cta)
        seeing = _RowsSeeing.of(cta, item, tile_start + thread_in_group(), key.exists)
        bias = scale_bias(key.value_scales)
        logits = Registers.holding(*_read_logits(cta, factors, key.key_scales, twins))
        _cap_and_mask(cta, seeing, logits)
        probs = []
        for stats in row_sets:
            own_logits = logits.get()[stats.rows.start : stats.rows.stop]
            probs += _exponentiate(cta, stats, own_logits, bias, tile_start == item.start)
        if twins is None or not key.key_scales:
            _write_probs(cta, probs, key.value_scales)
        else:
            scaled = twins.choose(*(floats.multiply(probs, scale) for scale in key.value_scales))
            _write_probs(cta, scaled, value_scales=[None])

    # All the sums come first, while the last products are still under way.
    lane_sums = [cta.reducer.reduce(stats.row_sum.get(), operator.add) for stats in row_sets]
    for stats, lane_sum in zip(row_sets, lane_sums, strict=True):
        row_factor, lse = normaliser_and_lse(stats.lane_max.get()[0], lane_sum, stats.sink)
        store_rows(cta, item, stats.rows, row_factor, lse, factors.output, twins)


def _exponentiate(
    cta: Cta, stats: _RowStats, logits: list[Float32], bias: Float32, is_first_tile: Boolean
) -> list[Float32]:
    """Return this key's probability in each row of a set."""
    excess = Registers.holding(*logits)

    def find_excess() -> None:
        excess.set(*floats.subtract(logits, stats.row_max))

    def start_max() -> None:
        tile_max = cta.reducer.largest(floats.add(logits, bias))
        stats.set_max(next_reference(stats.lane_max.get()[0], tile_max)[0])
        find_excess()

    def raise_max() -> None:
        _raise_row_max(cta, stats, _candidates(logits, excess.get(), bias))
        find_excess()

    def vote() -> None:
        find_excess()
        largest_excess = reduce(cute.arch.fmax, excess.get())
        cutlass.if_generate(SOFTMAX_BARRIER.any(is_past(largest_excess + bias)), raise_max)

    cutlass.if_generate(is_first_tile, start_max, vote)
    probs = [exp2(x) for x in excess.get()]
    stats.row_sum.set(*floats.add(stats.row_sum.get(), probs))
    return probs


def _read_own_key(cta: Cta) -> _OwnKey:
    """Read this thread's column of the next stage of scales."""
    config = cta.config
    chunked = config.chunked
    with cta.scales.wait() as stage:
        column = stage.address + thread_in_group() * WORD_BYTES
        exists = load_shared(column, Int32) != 0
        scales = [
            load_shared(column + config.scale_offset(i), Float32)
            for i in range(chunked.scale_count)
        ]
    if not scales:
        return _OwnKey(exists, key_scales=[], value_scales=[Float32(1)])
    return _OwnKey(
        exists,
        key_scales=[scales[i] for i in chunked.key_scale_indices],
        value_scales=[scales[i] for i in chunked.value_scale_indices],
    )


def _read_logits(
    cta: Cta, factors: Factors, key_scales: list[Float32], twins: TwinRows | None
) -> list[Float32]:
    """Return the key's logit for each row: the sum of each group's scores times its scale."""
    rows = cta.config.rows
    multipliers = list(factors.scores)
    for group, scale in enumerate(key_scales):
        multipliers[group] *= scale
    if twins is not None:
        return twins.choose(*map(floats.multiply, _read_twins_scores(cta), multipliers))

    # Many groups go in a loop, two at a time. Unrolled, ptxas would load ahead until it spilled.
    groups = len(multipliers)
    groups_per_pass = 2 if groups > _MAX_UNROLLED_GROUPS else groups

    # Registers cannot be indexed at run time, so each pass rotates its multipliers to the back.
    queue = Registers.holding(*multipliers)
    logits = Registers.holding(*[Float32(0)] * rows)
    for _ in plain_range(0, groups, groups_per_pass):
        queued = queue.get()
        for multiplier in queued[:groups_per_pass]:
            # These are scalar FMAs, since the packed ones of `floats` make ptxas spill here.
            pairs = zip(_read_scores(cta), logits.get(), strict=True)
            logits.set(*[cute.math.fma(score, multiplier, logit) for score, logit in pairs])
        queue.set(*queued[groups_per_pass:], *queued[:groups_per_pass])
    return logits.get()


def _read_scores(cta: Cta) -> list[Float32]:
    """Return the key's scores in the next stage, which has one group's."""
    row_sets = cta.config.row_sets
    with cta.scores.wait() as stage:
        by_set = tmem.load([stage.address + each.start for each in row_sets], len(row_sets[0]))
    return [score for each in by_set for score in each.to_elements()]


def _read_twins_scores(cta: Cta) -> list[list[Float32]]:
    """Return those in the next two stages. One wait for TMEM serves both."""
    columns = [cta.scores.peek_ahead(twin) for twin in range(2)]
    tmem.fence_after_sync()
    by_twin = tmem.load(columns, cta.config.rows)
    cta.scores.release()
    cta.scores.release(fence=False)
    return [list(each.to_elements()) for each in by_twin]


@cute.jit
def _cap_and_mask(
    cta: Constexpr[Cta], seeing: Constexpr[_RowsSeeing], logits: Constexpr[Registers]
) -> None:
    """Apply any softcap, and put -inf in the rows that do not see this thread's key."""
    # The outer test is made at compile time, and leaves the code out for MLA.
    if cutlass.const_expr(cta.params.logits.cap is not None):  # noqa: SIM102
        if cta.params.logits.has_cap:
            logits.set(*[cta.params.logits.capped(logit) for logit in logits.get()])

    first, count, are_all = seeing
    if not are_all:
        logits.set(*[masked(logit, row - first, count) for row, logit in enumerate(logits.get())])


def _candidates(logits: list[Float32], excess: list[Float32], bias: Float32) -> list[Float32]:
    """Return this key's bid for each row's new max, or -inf if it would not have won the vote.

    Were the others to bid too, a rounding could make one row's max depend on another row.
    """
    return [
        Float32(select_(is_past(over + bias), logit + bias, -Float32.inf))
        for logit, over in zip(logits, excess, strict=True)
    ]


def _raise_row_max(cta: Cta, stats: _RowStats, candidates: list[Float32]) -> None:
    """Find the new max of each row, and rescale what the item's earlier tiles have added up."""
    rows = len(stats.rows)
    (old_max,) = stats.lane_max.get()
    new_max, correction = next_reference(old_max, cta.reducer.largest(candidates))
    corrections = vector(broadcast(correction, rows))
    stats.row_sum.set(*(vector(stats.row_sum.get()) * corrections).to_elements())
    await_output(cta)
    for chunk_index in plain_range(0, len(cta.config.chunked.value_chunks)):
        column = output_column(cta, chunk_index) + stats.rows.start
        (output,) = tmem.load([column], rows)
        tmem.store(column, output * corrections)
    # This tile's P hands the output back to the PV warp, and that ring has no TMEM fence.
    tmem.fence_before_sync()
    stats.set_max(new_max)


def _write_probs(cta: Cta, probs: list[Float32], value_scales: Sequence[Float32 | None]) -> None:
    """Store this key's row of Pᵀ once for each of the value's groups, times that group's scale."""
    config = cta.config
    dtype = config.pv_dtype
    key_bytes = config.pv_columns * dtype.itemsize
    rows_per_store = _STORE_BYTES // dtype.itemsize
    with cta.probs.acquire() as stage:
        for group, scale in enumerate(value_scales):
            probs_tile, copy = divmod(group, config.chunked.groups_per_value_chunk)
            for row in range(0, config.rows, rows_per_store):
                tile_address = stage.address + probs_tile * config.probs_tile_bytes
                byte = (copy * config.rows + row) * dtype.itemsize
                address = swizzled(tile_address, thread_in_group(), byte, key_bytes)
                some = probs[row : row + rows_per_store]
                scaled = some if scale is None else floats.multiply(some, scale)
                store_shared(address, packed_probabilities(scaled, dtype))
