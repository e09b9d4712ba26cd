"""The last launch of `index_prolog`: RoPE on the queries in place, the weights, and the key.

A warp has one head's 128 channels at a time, with four in each lane. A token has a warp for every
eight query heads, and one more for its key and its weights.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Float32, Int16, Int32, Int64, Uint8, Vector, if_generate, select_

from cute_kernels.formats import E2M1, FP32, INDEX_CHANNELS, INDEX_FORMATS, ROPE, IndexFormat
from cute_kernels.kernels.common.cache_writer import SlotPool
from cute_kernels.kernels.common.indexer import codes
from cute_kernels.kernels.common.optional import OptionalTensor
from cute_kernels.pipelines import pdl
from cute_kernels.pipelines.integers import Divisor, clamp, divide
from cute_kernels.pipelines.loops import plain_range
from cute_kernels.pipelines.memory import GlobalTensor, Registers, vector
from cute_kernels.pipelines.quantise import to_bytes
from cute_kernels.pipelines.reduce import inverse_rms, warp_sum
from cute_kernels.runtime.launch import Launch

WARP_SIZE = cute.arch.WARP_SIZE
WARP_HEADS = 8
_LANE_CHANNELS = INDEX_CHANNELS // WARP_SIZE
_HALF_LANES = ROPE // 2 // _LANE_CHANNELS  # from a channel's lane to that of the channel 32 on

Values = Sequence[Float32]  # a lane's


@dataclass(frozen=True)
class IndexFinish:
    WARPS = 4

    format_name: str
    name: str = "index_finish"

    def describe(self, arguments: Mapping[str, Any]) -> Launch:
        params = dict(arguments)
        return Launch((params.pop("blocks"), 1, 1), self.WARPS * WARP_SIZE, params)

    def run(self, params: Mapping[str, Any]) -> None:
        pdl.let_next_kernel_start()
        pdl.wait_for_inputs()
        _FinishWarp(INDEX_FORMATS[self.format_name], **params).run()


class _Angles(NamedTuple):
    """A lane's channel becomes cos times itself, plus sin times its partner."""

    cos: Values
    sin: Values


@dataclass(frozen=True)
class _FinishWarp:
    format: IndexFormat

    projected: GlobalTensor  # [token, 128 + heads]: the key before its norm, and the weights
    q: GlobalTensor  # [token, head, 128]
    weights: GlobalTensor  # [token, head]
    gamma: GlobalTensor
    beta: GlobalTensor
    cos: GlobalTensor  # [outer, inner, pair], or with positions [1, row, pair]
    sin: GlobalTensor
    positions: OptionalTensor  # [outer, inner]
    slots: GlobalTensor  # [outer, inner]
    codes: GlobalTensor  # [page, row, byte]
    scales: GlobalTensor  # [page, row, byte]
    pool: SlotPool
    inner: Divisor
    token_warps: Divisor
    tokens: Int32
    heads: Int32
    last_position: Int32
    interleaved: Int32
    hadamard: Int32
    eps: Float32
    weight_factor: Float32

    def run(self) -> None:
        warp = cute.arch.block_idx()[0] * IndexFinish.WARPS + cute.arch.warp_idx()
        token, part = divide(warp, self.token_warps)
        queries = partial(self._finish_queries, token, (part - 1) * WARP_HEADS)
        key = partial(self._finish_key, token)
        if_generate(token < self.tokens, lambda: if_generate(part == 0, key, queries))

    def _finish_queries(self, token: Int32, first_head: Int32) -> None:
        channel = cute.arch.lane_idx() * _LANE_CHANNELS
        heads = [first_head + i for i in range(WARP_HEADS)]
        loads = [self.q.load_if(head < self.heads, (token, head, channel), 4) for head in heads]
        rows = [load.to(Float32).to_elements() for load in loads]
        for head, values in zip(heads, self._turned(token, rows), strict=True):
            self.q.store_bits_if(head < self.heads, (token, head, channel), values)

    def _finish_key(self, token: Int32) -> None:
        lane = cute.arch.lane_idx()
        channels = [lane * _LANE_CHANNELS + i for i in range(_LANE_CHANNELS)]
        slot = self.slots.load(divide(token, self.inner))
        values, gamma, beta = (
            [tensor.load((channel,)).to(Float32) for channel in channels]
            for tensor in (self.projected.part((token,)), self.gamma, self.beta)
        )

        mean = warp_sum(sum(values)) * (1 / INDEX_CHANNELS)
        centred = [value - mean for value in values]
        squares = warp_sum(sum(value * value for value in centred))
        factor = inverse_rms(squares, INDEX_CHANNELS, self.eps)
        normalised = [x * factor * g + b for x, g, b in zip(centred, gamma, beta, strict=True)]
        (key,) = self._turned(token, [normalised])
        self._write_key(slot, key.to(Float32).to_elements())

        for head in plain_range(lane, self.heads, WARP_SIZE):
            weight = self.projected.load((token, INDEX_CHANNELS + head)).to(Float32)
            self.weights.store((token, head), weight * self.weight_factor)

    def _turned(self, token: Int32, rows: Sequence[Values]) -> list[Vector]:
        """Apply RoPE and any Hadamard matrix to some heads, and round them."""
        angles = self._angles(token)
        held = [Registers.holding(*self._rotated(row, angles)) for row in rows]

        def transform() -> None:
            for each in held:
                each.set(*_hadamard(each.get()))

        if_generate(self.hadamard != 0, transform)
        return [vector(each.get()).to(self.q.dtype) for each in held]

    def _angles(self, token: Int32) -> _Angles:
        lane = cute.arch.lane_idx()
        outer, inner = divide(token, self.inner)
        position = clamp(self.positions.load_if(True, (outer, inner)), 0, self.last_position)
        row = (self.positions.otherwise(Int32(0), outer), self.positions.otherwise(position, inner))
        is_interleaved = self.interleaved != 0
        cos = []
        sin = []
        for i in range(_LANE_CHANNELS):
            channel = (lane * _LANE_CHANNELS + i) & (ROPE - 1)
            pair = Int32(select_(is_interleaved, channel >> 1, channel & (ROPE // 2 - 1)))
            is_second = Int32(select_(is_interleaved, i & 1, channel & (ROPE // 2))) != 0
            own_sin = self.sin.load((*row, pair)).to(Float32)
            cos.append(self.cos.load((*row, pair)).to(Float32))
            sin.append(Float32(select_(is_second, own_sin, -own_sin)))
        return _Angles(cos, sin)

    def _rotated(self, values: Values, angles: _Angles) -> Values:
        is_rotary = cute.arch.lane_idx() < 2 * _HALF_LANES
        rotated = []
        for i, value in enumerate(values):
            in_other_half = cute.arch.shuffle_sync_bfly(value, _HALF_LANES)
            partner = Float32(select_(self.interleaved != 0, values[i ^ 1], in_other_half))
            turned = value * angles.cos[i] + partner * angles.sin[i]
            rotated.append(Float32(select_(is_rotary, turned, value)))
        return rotated

    def _write_key(self, slot: Int32 | Int64, values: Values) -> None:
        format = self.format
        lane = cute.arch.lane_idx()
        is_kept, place = self.pool.row_of(slot)
        exponent = codes.scale_exponent(values, format.group // _LANE_CHANNELS, format)
        scaled = codes.unscaled(values, exponent)
        if format.element is E2M1:
            packed = Int16(sum(codes.to_e2m1(value) << (4 * i) for i, value in enumerate(scaled)))
        else:
            packed = to_bytes(scaled, format.element.dtype)
        byte = lane * format.element.bytes_for(_LANE_CHANNELS)
        self.codes.store_bits_if(is_kept, (*place, byte), packed)

        if format.scale is FP32:
            self.scales.store_bits_if(
                is_kept & (lane == 0), (*place, 0), codes.from_ue8m0(exponent)
            )
        else:  # each 32 channels have a byte, whether or not they have a scale of their own
            quarter, lane_in_quarter = divide(lane, WARP_SIZE // 4)
            is_writer = is_kept & (lane_in_quarter == 0)
            self.scales.store_bits_if(is_writer, (*place, quarter), Uint8(exponent))


def _hadamard(values: Values) -> Values:
    """A butterfly for each bit of the channel: two within the lane, and five between lanes."""
    for bit in (1, 2):
        values = [
            values[i ^ bit] - value if i & bit else value + values[i ^ bit]
            for i, value in enumerate(values)
        ]
    for bit in (1, 2, 4, 8, 16):
        sign = Float32(select_((cute.arch.lane_idx() & bit) != 0, -1.0, 1.0))
        values = [value * sign + cute.arch.shuffle_sync_bfly(value, bit) for value in values]
    return [value * INDEX_CHANNELS**-0.5 for value in values]
