"""Reductions across a warp or a warpgroup. Their order is fixed, so they repeat bit for bit."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Vector, select_

from cute_kernels.pipelines.architectures import Feature, has
from cute_kernels.pipelines.barriers import NamedBarrier
from cute_kernels.pipelines.memory import WORD_BYTES, load_shared, store_shared, vector
from cute_kernels.pipelines.roles import GROUP_THREADS, GROUP_WARPS, warp_in_group

Combine = Callable[[Float32, Float32], Float32]

_LANE_BITS = (1, 2, 4, 8, 16)


def warp_sum(value: Float32) -> Float32:
    return cute.arch.warp_reduction_sum(value)


def warp_max(value: Float32) -> Float32:
    if has(Feature.FP32_EXTRAS):
        return cute.arch.warp_redux_sync(value, "fmax")
    return cute.arch.warp_reduction_max(value)


def sum_of_squares(values: Vector) -> Float32:
    return sum(value * value for value in values.to_elements())


def inverse_rms(squares: Float32, count: int | Int32, eps: float | Float32) -> Float32:
    """Return RMSNorm's factor, from the sum of `count` squares."""
    mean = squares * (1 / count) if isinstance(count, int) else squares / Float32(count)
    return cute.math.rsqrt(mean + eps, fastmath=True)


def running_sums(*values: Int32) -> list[Int32]:
    """Return inclusive prefix sums over the warp, whose lanes each have some adjacent values."""
    in_lane = list(itertools.accumulate(values))
    lane_total = in_lane[-1]
    up_to_lane = lane_total
    for distance in _LANE_BITS:
        earlier = cute.arch.shuffle_sync_up(up_to_lane, distance, mask_and_clamp=0)
        up_to_lane += Int32(select_(cute.arch.lane_idx() >= distance, earlier, 0))
    before_lane = up_to_lane - lane_total
    return [before_lane + value for value in in_lane]


def lanes_where(condition: Boolean) -> Int32:
    """Return a bit for each lane. It is a sum, since no witness in ptxcheck has a ballot."""
    return cute.arch.warp_redux_sync(Int32(condition) << cute.arch.lane_idx(), "add")


def broadcast(value: Float32, lanes: int) -> list[Float32]:
    """Give every thread the values of lanes 0 to `lanes` - 1."""
    return [cute.arch.shuffle_sync(value, lane) for lane in range(lanes)]


def scatter_over_lanes(values: Sequence[Float32], combine: Combine) -> Float32:
    """Reduce each of the values over the warp. Lane i gets the result for value i % len(values).

    At each step a lane keeps half of its values, and trades the others with a partner. So 32 values
    take 31 shuffles, where a butterfly for each would take 160. The length is a power of two.
    """
    lane = cute.arch.lane_idx()
    for bit in _LANE_BITS:
        if len(values) == 1:
            values = [combine(values[0], cute.arch.shuffle_sync_bfly(values[0], bit))]
            continue
        keeps_odd = (lane & bit) != 0
        halved = []
        for even, odd in zip(values[::2], values[1::2], strict=True):
            kept = Float32(select_(keeps_odd, odd, even))
            sent = Float32(select_(keeps_odd, even, odd))
            halved.append(combine(kept, cute.arch.shuffle_sync_bfly(sent, bit)))
        values = halved
    return values[0]


@dataclass(frozen=True)
class GroupReducer:
    """Reduces up to 32 values a thread over the 128 threads of a warpgroup."""

    BYTES = GROUP_THREADS * WORD_BYTES

    scratch: Int32  # [warp][lane]
    barrier: NamedBarrier

    def reduce(self, values: Sequence[Float32], combine: Combine) -> Float32:
        """Give lane i of every warp the result for value i % len(values), a power of two."""
        lane = cute.arch.lane_idx()
        store_shared(self._slot(warp_in_group(), lane), scatter_over_lanes(values, combine))
        return self._over_warps(lane, combine)

    def largest(self, values: Sequence[Float32]) -> Float32:
        """Do the same for the maxima. A fast `redux` for each beats five rounds of shuffles."""
        maxima = vector([warp_max(value) for value in values])
        with cute.arch.elect_one():
            store_shared(self._slot(warp_in_group(), 0), maxima)
        return self._over_warps(cute.arch.lane_idx() & (len(values) - 1), cute.arch.fmax)

    def _slot(self, warp: int | Int32, index: int | Int32) -> Int32:
        return self.scratch + (warp * cute.arch.WARP_SIZE + index) * WORD_BYTES

    def _over_warps(self, index: Int32, combine: Combine) -> Float32:
        self.barrier.sync()  # all warps' results are in the scratch
        by_warp = [load_shared(self._slot(warp, index), Float32) for warp in range(GROUP_WARPS)]
        self.barrier.sync()  # the scratch may be written again

        total = by_warp[0]
        for other in by_warp[1:]:
            total = combine(total, other)
        return total
