"""The MLA prolog as two launches, `Down` and `Up`.

The query's RMSNorm needs a whole row, which `Down` spreads over many CTAs. So the norm is split: `Down` multiplies by
gamma and leaves partial sums of squares, and `Up` applies 1/rms after its own product, which is linear.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Vector, select_

from cute_kernels.kernels.cache_writer import MlaCacheWriter
from cute_kernels.kernels.stream.config import CHAIN_DEPTH, Piece, Product
from cute_kernels.kernels.stream.kernel import Operator, StreamKernel, activation_map, weight_map
from cute_kernels.kernels.stream.schedule import Item, Schedule
from cute_kernels.reference.cache import LATENT, ROPE
from cute_kernels.runtime.launch import TensorMap
from pipelines import pdl
from pipelines.integers import ceil_divide, divide
from pipelines.memory import GlobalTensor
from pipelines.reduce import warp_sum
from pipelines.roles import GROUP_WARPS, thread_in_group, warp_in_group
from pipelines.tma import TmaMap

DOWN_ROWS = 64  # DeepSeek's 2112 rows then make 33 tiles, and a split of four fills the GPU
NOPE = CHAIN_DEPTH
MAX_RANK = 4096
_WARP_SPAN = 128  # features that a warp covers, at four a lane

Token = tuple[Int32, Int32]


@dataclass(frozen=True)
class Down(StreamKernel):
    """x · [w_dq | w_dkv_kr]."""

    def tensor_maps(self, arguments: Mapping[str, Any]) -> dict[str, TensorMap]:
        return {
            "weights": weight_map(arguments["weights"], DOWN_ROWS),
            "x": activation_map(arguments["x"], arguments["schedule"]),
        }

    def bind(self, params: Mapping[str, Any]) -> Operator:
        return _Down(**params)


@dataclass(frozen=True)
class _Down(Operator):
    schedule: Schedule
    weights: TmaMap  # [1, rank + 576, hidden]
    x: TmaMap  # [outer, inner, 1, hidden]
    column_scale: GlobalTensor  # [rank + 576]
    compressed: GlobalTensor  # [outer, inner, rank + 576]
    squares: GlobalTensor  # [outer, inner, tile]
    hidden: Int32
    rank: Int32

    def products(self, unit: Int32) -> list[Product]:
        return [
            Product(
                self.weights, self.x, self.hidden, DOWN_ROWS, partial(self._store, unit), first_row=unit * DOWN_ROWS
            )
        ]

    def prefetch(self, item: Item) -> None:
        feature = item.unit * DOWN_ROWS + (thread_in_group() & (DOWN_ROWS - 1))
        self.column_scale.prefetch((cutlass.min(feature, self.rank + LATENT + ROPE - 1),))

    @cute.jit
    def _store(self, tile: Int32, piece: cutlass.Constexpr) -> None:
        if piece.live & (piece.feature < self.rank + LATENT + ROPE):
            scale = self.column_scale.load((piece.feature,), 4)
            self.compressed.store((*piece.token, piece.feature), piece.values * scale)
        in_query = piece.live & (piece.feature < self.rank)
        squares = warp_sum(Float32(select_(in_query, _sum_of_squares(piece.values), 0.0)))
        if cute.arch.lane_idx() == 0:
            self.squares.store((*piece.token, tile), squares)


@dataclass(frozen=True)
class Up(StreamKernel):
    """One head an item: the query's two parts, then q_nope · w_uk. Its idle warps write `cq` and the cache."""

    def tensor_maps(self, arguments: Mapping[str, Any]) -> dict[str, TensorMap]:
        return {
            "w_nope": weight_map(arguments["w_nope"], NOPE),
            "w_rope": weight_map(arguments["w_rope"], ROPE),
            "w_uk": weight_map(arguments["w_uk"], 128),
            "query": activation_map(arguments["query"], arguments["schedule"]),
        }

    def bind(self, params: Mapping[str, Any]) -> Operator:
        return _Up(**params)


@dataclass(frozen=True)
class _Up(Operator):
    schedule: Schedule
    w_nope: TmaMap  # [head, 128, rank]
    w_rope: TmaMap  # [head, 64, rank]
    w_uk: TmaMap  # [head, 512, 128]
    query: TmaMap  # [outer, inner, 1, rank]: the front of `compressed`
    compressed: GlobalTensor
    squares: GlobalTensor
    gamma_ckv: GlobalTensor
    cos: GlobalTensor  # [outer, inner, 64]
    sin: GlobalTensor
    slots: GlobalTensor  # [outer, inner]
    cache: MlaCacheWriter
    q_nope: GlobalTensor  # [outer, inner, head, 512]
    q_rope: GlobalTensor
    cq: GlobalTensor
    rank: Int32
    gain: Float32  # what `column_scale` left out of gamma_cq
    eps_cq: Float32
    eps_ckv: Float32

    def products(self, unit: Int32) -> list[Product]:
        # The rotary product runs while the epilogue turns the first result into the third one's operand.
        return [
            Product(self.w_nope, self.query, self.rank, NOPE, self._normalised, unit, feeds_chain=True),
            Product(self.w_rope, self.query, self.rank, ROPE, partial(self._store_rope, unit), unit),
            Product(self.w_uk, None, NOPE, 128, partial(self._store_nope, unit), unit, tiles=LATENT // 128),
        ]

    def prefetch(self, item: Item) -> None:
        column, channel = divide(thread_in_group(), 8)
        for table in (self.cos, self.sin):
            table.prefetch((*self.schedule.token(item, cutlass.min(column, item.tokens - 1)), channel * 8))

    def _normalised(self, piece: Piece) -> Vector:
        return (piece.values * self._query_factor(piece.token)).to(self.q_nope.dtype)

    @cute.jit
    def _store_rope(self, head: Int32, piece: cutlass.Constexpr) -> None:
        values = self._normalised(piece).to(Float32)
        if piece.live:
            for i in cutlass.range_constexpr(2):
                pair = (piece.feature >> 1) + i
                low, high = self._rotate(piece.token, pair, values[2 * i], values[2 * i + 1])
                self.q_rope.store((*piece.token, head, pair), low)
                self.q_rope.store((*piece.token, head, ROPE // 2 + pair), high)

    def _store_nope(self, head: Int32, piece: Piece) -> None:
        self.q_nope.store((*piece.token, head, piece.feature), piece.values)

    @cute.jit
    def side_job(self) -> None:
        """Finish both norms, one warp a token."""
        pdl.wait_for_inputs()
        first = warp_in_group() * self.schedule.clusters + cute.arch.block_idx()[0]
        tokens = self.schedule.outer * self.schedule.inner
        for index in cutlass.range(first, tokens, GROUP_WARPS * self.schedule.clusters, unroll=1):
            token = divide(index, self.schedule.inner)
            self._write_cache(token)
            factor = self._query_factor(token)
            for feature in cutlass.range(cute.arch.lane_idx() * 4, self.rank, _WARP_SPAN, unroll=1):
                self.cq.store((*token, feature), self.compressed.load((*token, feature), 4).to(Float32) * factor)

    def _write_cache(self, token: Token) -> None:
        lane, dtype = cute.arch.lane_idx(), self.compressed.dtype
        channels = [first + lane * 4 for first in range(0, LATENT, _WARP_SPAN)]
        groups = [self.compressed.load((*token, self.rank + channel), 4).to(Float32) for channel in channels]
        factor = _inverse_rms(sum(map(_sum_of_squares, groups)), LATENT, self.eps_ckv)
        latent = [
            (group * factor * self.gamma_ckv.load((channel,), 4)).to(dtype)
            for group, channel in zip(groups, channels, strict=True)
        ]
        even, odd = self.compressed.load((*token, self.rank + LATENT + 2 * lane), 2).to(Float32).to_elements()
        rope = [value.to(dtype) for value in self._rotate(token, lane, even, odd)]
        self.cache.write(self.slots.load(token), latent, rope)

    def _query_factor(self, token: Token) -> Float32:
        # A lane with no tile of its own reads the first one past the query, whose sum is zero.
        past, squares = ceil_divide(self.rank, DOWN_ROWS), 0
        for first in range(0, MAX_RANK // DOWN_ROWS, 32):
            squares += self.squares.load((*token, cutlass.min(first + cute.arch.lane_idx(), past)))
        return _inverse_rms(squares, self.rank, self.eps_cq) * self.gain

    def _rotate(self, token: Token, pair: Int32, even: Float32, odd: Float32) -> tuple[Float32, Float32]:
        """RoPE from an interleaved pair to columns `pair` and `32 + pair`."""
        columns = (pair, ROPE // 2 + pair)
        cos, sin = ([table.load((*token, i)).to(Float32) for i in columns] for table in (self.cos, self.sin))
        return even * cos[0] - odd * sin[0], odd * cos[1] + even * sin[1]


def _sum_of_squares(values: Vector) -> Float32:
    return sum(value * value for value in values.to_elements())


def _inverse_rms(lane_squares: Float32, count: int | Int32, eps: Float32) -> Float32:
    return cute.math.rsqrt(warp_sum(lane_squares) / Float32(count) + eps, fastmath=True)
