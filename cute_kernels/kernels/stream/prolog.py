"""The MLA prolog as two launches, `Down` and `Up`.

The query's RMSNorm needs a whole row, which `Down` spreads over many CTAs. So the norm is split: `Down` multiplies by
gamma and leaves partial sums of squares, and `Up` applies 1/rms after its own product, which is linear. Dynamic
quantisation does not stand in the way, since its codes do not depend on a token's factor.
"""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Boolean, Float32, Int32, Vector, select_

from cute_kernels.kernels.cache_writer import MlaCacheWriter
from cute_kernels.kernels.paging import OptionalTensor
from cute_kernels.kernels.stream.config import ROWS, StreamConfig
from cute_kernels.kernels.stream.inputs import Activations, lanes_for, row_loads
from cute_kernels.kernels.stream.kernel import StreamKernel, weight_map
from cute_kernels.kernels.stream.linear import Peaks
from cute_kernels.kernels.stream.parts import Operator, Piece, Product
from cute_kernels.kernels.stream.quantise import LANES
from cute_kernels.kernels.stream.schedule import Item, Schedule
from cute_kernels.reference.cache import GROUP, LATENT, ROPE
from pipelines import pdl
from pipelines.integers import clamp, divide
from pipelines.loops import lane_after, nonempty_range
from pipelines.memory import GlobalTensor, Registers, vector
from pipelines.quantise import quantise
from pipelines.reduce import warp_sum
from pipelines.roles import GROUP_WARPS, thread_in_group, warp_in_group
from pipelines.tma import TmaMap

_CQ_BATCH = 12  # loads in flight, of four values a lane


@dataclass(frozen=True)
class Down(StreamKernel):
    """x · [w_dq | w_dkv_kr]. Its spare warp gathers each token's RoPE factors."""

    def tensor_maps(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "weights": weight_map(arguments["weights"], arguments["rows"]),
            "x": arguments["x"].mapped(self.config, arguments["schedule"]),
        }

    def bind(self, params: Mapping[str, Any]) -> Operator:
        return _Down(self.config, **params)


@dataclass(frozen=True)
class _Down(Operator):
    config: StreamConfig
    schedule: Schedule
    weights: TmaMap  # [1, rank + 576, hidden]
    scales: GlobalTensor | None
    x: Activations
    column_scale: GlobalTensor  # [rank + 576]
    cos: GlobalTensor  # [outer, inner, half, pair], or [1, position, half, pair]
    sin: GlobalTensor
    positions: OptionalTensor  # [outer, inner]
    compressed: GlobalTensor  # [token, rank + 576]
    squares: GlobalTensor  # [token, 4 · unit]
    peaks: Peaks | None
    turns: GlobalTensor  # [token, 64 · 2]: what multiplies a rotary channel, and what its partner
    last_position: Int32
    rows: Int32
    hidden: Int32
    rank: Int32

    def products(self, unit: Int32) -> list[Product]:
        return [
            Product(
                weights=self.weights,
                depth=self.hidden,
                rows=self.rows,
                finish=partial(self._store, unit),
                first_row=unit * self.rows,
                features=self.rank + LATENT + ROPE,
                scales=self.scales,
                prepare=self._column_factors,
                **self.x.plug(self.config),
            )
        ]

    def prefetch(self, item: Item) -> None:
        feature = item.unit * self.rows + thread_in_group()
        self.column_scale.prefetch((cutlass.min(feature, self.rank + LATENT + ROPE - 1),))
        if self.peaks:
            self.peaks.prefetch(cutlass.min(feature, self.rank - 1))

    def _column_factors(self, feature: Int32, live: Boolean) -> tuple[Float32, Any]:
        smooth = self.peaks.factor(feature, live & (feature < self.rank)) if self.peaks else None
        return self.column_scale.load_if(live, (feature,)), smooth

    def _store(self, unit: Int32, piece: Piece) -> None:
        (gamma, smooth), in_query = piece.prepared, piece.live & (piece.feature < self.rank)
        rounded = [(value * gamma).to(self.compressed.dtype) for value in piece.values]
        piece.store(self.compressed, (piece.feature,), rounded)
        squares = [Float32(select_(in_query, value * value, 0.0)) for value in piece.values]
        piece.store_partials(self.squares, unit, squares, operator.add)
        if self.peaks:
            self.peaks.store(piece, unit, in_query, rounded, smooth)

    @cute.jit
    def errand(self) -> None:
        """A read of the tables misses L2, and in `Up` it would queue behind the weights."""
        pdl.wait_for_inputs()
        tokens, ctas = self.schedule.outer * self.schedule.inner, self.schedule.clusters * self.config.split
        for token in cutlass.range(cute.arch.block_idx()[0], tokens, ctas, unroll=1):
            self._gather_turns(token)

    def _gather_turns(self, token: Int32) -> None:
        place, pair = divide(token, self.schedule.inner), cute.arch.lane_idx()
        position = clamp(self.positions.load_if(True, place), 0, self.last_position)
        row = self.positions.otherwise(Int32(0), place[0]), self.positions.otherwise(position, place[1])
        cos, sin = ([t.load((*row, half, pair)).to(Float32) for half in range(2)] for t in (self.cos, self.sin))
        self.turns.store((token, 4 * pair), vector([cos[0], -sin[0], cos[1], sin[1]]))


@dataclass(frozen=True)
class Up(StreamKernel):
    """One head an item: the query's two parts, then q_nope · w_uk. Its input warps then write `cq` and the cache."""

    def tensor_maps(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "w_nope": weight_map(arguments["w_nope"], _nope_rows(self.config)),
            "w_rope": weight_map(arguments["w_rope"], ROPE),
            "w_uk": weight_map(arguments["w_uk"], ROWS),
            "query": arguments["query"].mapped(self.config, arguments["schedule"]),
        }

    def bind(self, params: Mapping[str, Any]) -> Operator:
        return _Up(self.config, **params)


def _nope_rows(config: StreamConfig) -> int:
    return config.chain_depth // -(-config.chain_depth // ROWS)


@dataclass(frozen=True)
class _Up(Operator):
    config: StreamConfig
    schedule: Schedule
    w_nope: TmaMap  # [head, nope, rank]
    w_rope: TmaMap  # [head, 64, rank]
    w_uk: TmaMap  # [head, 512, nope]
    scales: GlobalTensor | None
    query: Activations  # the front of `compressed`, or its codes
    compressed: GlobalTensor
    squares: GlobalTensor
    turns: GlobalTensor
    gamma_ckv: GlobalTensor
    slots: GlobalTensor  # [outer, inner]
    cache: MlaCacheWriter
    q_nope: GlobalTensor  # [token, head, 512]: 16-bit, or the bytes of e4m3 values
    q_rope: GlobalTensor
    cq: GlobalTensor
    q_scale: OptionalTensor  # [1]
    q_scale_number: Float32  # if that is not given
    in_place: Int32  # whether a rotated pair stays where it was
    partials: Int32  # in a row of `squares`
    rank: Int32
    gain: Float32  # what `column_scale` left out of gamma_cq
    eps_cq: Float32
    eps_ckv: Float32

    def products(self, unit: Int32) -> list[Product]:
        nope, rows = self.config.chain_depth, _nope_rows(self.config)
        query = self.query.plug(self.config, partial(self._query_factor, lanes_for(self.config)))
        of_query = partial(Product, depth=self.rank, head=unit, scales=self.scales, **query)
        first_scale, q_scale = unit * (nope + ROPE), self._q_scale if self.q_nope.dtype.width == 8 else None
        rope = partial(of_query, weights=self.w_rope, rows=ROPE, features=ROPE, first_scale=first_scale + nope)
        plain = partial(of_query, weights=self.w_nope, rows=rows, features=nope, first_scale=first_scale)
        absorb = partial(Product, self.w_uk, None, nope, ROWS, head=unit, tiles=LATENT // ROWS, chained=True)
        return [
            rope(finish=partial(self._store_rope, unit), prepare=q_scale),
            plain(finish=None, tiles=nope // rows, joins=nope == rows),
            absorb(finish=partial(self._store_nope, unit), prepare=q_scale),
        ]

    def prefetch(self, item: Item) -> None:
        self.gamma_ckv.prefetch((thread_in_group() * 4,))
        last = self.schedule.outer * self.schedule.inner - 1
        self.slots.prefetch(divide(cutlass.min(self._first_side_token, last), self.schedule.inner))
        self.q_scale.values.prefetch((0,))

    def _q_scale(self, feature: Int32, live: Boolean) -> Float32:
        return self.q_scale.otherwise(self.q_scale.load_if(True, (0,)), self.q_scale_number)

    def _as_query(self, values: Sequence[Float32], scale: Float32 | None) -> Sequence[Any]:
        rounded = [value.to(self.cq.dtype) for value in values]
        if scale is None:
            return rounded
        return quantise(vector(rounded).to(Float32), scale, torch.float8_e4m3fn).to_elements()

    def _store_rope(self, head: Int32, piece: Piece) -> None:
        channel, last = piece.feature & (ROPE - 1), self.schedule.outer * self.schedule.inner - 1
        turns = [
            self.turns.load((cutlass.min(piece.token + i, last), 2 * channel), 2) for i in range(len(piece.values))
        ]
        pairs = zip(piece.values, turns, strict=True)
        rotated = [value * turn[0] + cute.arch.shuffle_sync_bfly(value, 1) * turn[1] for value, turn in pairs]
        column = Int32(select_(self.in_place != 0, channel, (channel & 1) * (ROPE // 2) + (channel >> 1)))
        piece.store(self.q_rope, (head, column), self._as_query(rotated, piece.prepared))

    def _store_nope(self, head: Int32, piece: Piece) -> None:
        piece.store(self.q_nope, (head, piece.feature), self._as_query(piece.values, piece.prepared))

    def _query_factor(self, lanes: int, token: Int32) -> Float32:
        total = Registers.holding(Float32(0))
        for loads in row_loads(self.squares.part((token,)), self.partials, lanes, 16 if lanes == 1 else 2):
            sums = (Float32(select_(is_new, sum(load.to_elements()), 0.0)) for is_new, load in loads)
            total.set(sum(sums, total.get()[0]))
        squares = cute.arch.warp_reduction(total.get()[0], operator.add, threads_in_group=lanes)
        return _inverse_rms(squares, self.rank, self.eps_cq) * self.gain

    @property
    def _first_side_token(self) -> Int32:
        return warp_in_group() * self.schedule.clusters * self.config.split + cute.arch.block_idx()[0]

    @cute.jit
    def side_job(self) -> None:
        """Finish both norms, one warp a token."""
        tokens = self.schedule.outer * self.schedule.inner
        warps = GROUP_WARPS * self.schedule.clusters * self.config.split
        for token in cutlass.range(self._first_side_token, tokens, warps, unroll=1):
            self._write_cache(token)
            self._write_cq(token)

    def _write_cq(self, token: Int32) -> None:
        lane, factor = lane_after(token), self._query_factor(LANES, token)
        for first in nonempty_range(0, self.rank, _CQ_BATCH * 32 * 4):
            starts = [first + (i * 32 + lane) * 4 for i in range(_CQ_BATCH)]
            loads = [self.compressed.load((token, cutlass.min(start, self.rank - 4)), 4) for start in starts]
            for start, load in zip(starts, loads, strict=True):
                self.cq.store_bits_if(start < self.rank, (token, start), (load.to(Float32) * factor).to(self.cq.dtype))

    def _write_cache(self, token: Int32) -> None:
        lane, dtype = lane_after(token), self.compressed.dtype
        channels = [first + lane * 4 for first in range(0, LATENT, GROUP)]
        groups = [self.compressed.load((token, self.rank + channel), 4).to(Float32) for channel in channels]
        factor = _inverse_rms(warp_sum(sum(map(_sum_of_squares, groups))), LATENT, self.eps_ckv)
        latent = [
            (group * factor * self.gamma_ckv.load((channel,), 4)).to(dtype)
            for group, channel in zip(groups, channels, strict=True)
        ]
        even, odd = self.compressed.load((token, self.rank + LATENT + 2 * lane), 2).to(Float32).to_elements()
        turn = self.turns.load((token, 4 * lane), 4)
        rope = [(even * turn[0] + odd * turn[1]).to(dtype), (odd * turn[2] + even * turn[3]).to(dtype)]
        self.cache.write(self.slots.load(divide(token, self.schedule.inner)), latent, rope, self.in_place != 0, lane)


def _sum_of_squares(values: Vector) -> Float32:
    return sum(value * value for value in values.to_elements())


def _inverse_rms(squares: Float32, count: int | Int32, eps: Float32) -> Float32:
    return cute.math.rsqrt(squares / Float32(count) + eps, fastmath=True)
