"""The parts of an online softmax that do not depend on whether a thread owns a key or a row.

Logits are base 2. A row's probabilities are taken against a *reference*, which is a lazy row max:
it is raised, and the output rescaled, only when a logit passes it by more than `SLACK`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Boolean, Float32, Int32, Vector, select_

from cute_kernels.kernels.common.optional import OptionalTensor
from cute_kernels.pipelines.integers import clamp
from cute_kernels.pipelines.memory import element_type, vector
from cute_kernels.pipelines.quantise import to_bytes
from cute_kernels.reference.attention import tamed_softcap

LOG2_E = math.log2(math.e)
SLACK = 8
# A row's first reference. It is finite, so that a masked logit minus it is -inf and not NaN.
NO_KEY_YET = -1e30

# A kernel that folds V's scales into P aims the largest product at this exponent. Such a product
# is below 2^(HEADROOM + 1) after a raise, may then grow by 2^SLACK, and must never leave fp16.
HEADROOM = 6
_FP16_MAX_EXPONENT = 15
assert HEADROOM + 1 + SLACK <= _FP16_MAX_EXPONENT

# Probabilities then carry the inverse of a scale. While its exponent is within these bounds, 2^23
# of them add up in fp32, and none that counts underflows.
_MIN_SCALE_EXPONENT = -90
_MAX_SCALE_EXPONENT = 100

_FP32_EXPONENT_MASK = 0x7F800000
_FP32_MANTISSA_BITS = 23
_FP32_BIAS = 127
_SERIES_LIMIT = 0.125  # below it, three terms give tanh to fp32's precision


def exp2(x: Float32) -> Float32:
    return cute.math.exp2(x, fastmath=True)


def log2(x: Float32) -> Float32:
    return cute.math.log2(x, fastmath=True)


def is_past(excess: Float32) -> Boolean:
    """Whether a logit that lies `excess` above its row's reference makes the reference rise."""
    return excess > SLACK


def next_reference(reference: Float32, tile_max: Float32) -> tuple[Float32, Float32]:
    """A row's next reference, which may be the same, and the factor that rescales its sums.

    This is for a 16-bit P, whose range has room for `SLACK`.
    """
    new = Float32(select_(is_past(tile_max - reference), tile_max, reference))
    return new, exp2(reference - new)


def masked(logit: Float32, index: Int32, count: Int32) -> Float32:
    """The logit if `index` is from 0 to `count` - 1, and otherwise -inf."""
    # A negative index is huge when unsigned, so one comparison tests both ends.
    is_seen = cutlass.Uint32(index) < cutlass.Uint32(count)
    return Float32(select_(is_seen, logit, -Float32.inf))


def scale_bias(scales: Sequence[Float32]) -> Float32:
    """What to add to a key's logits before comparing them with the rows' references.

    A reference then includes the exponent of V's scale, which keeps P times that scale in fp16.
    """
    exponent_fields = (scale.bitcast(Int32) & _FP32_EXPONENT_MASK for scale in scales)
    exponent = (reduce(cutlass.max, exponent_fields) >> _FP32_MANTISSA_BITS) - _FP32_BIAS
    return Float32(clamp(exponent, _MIN_SCALE_EXPONENT, _MAX_SCALE_EXPONENT) - HEADROOM)


def packed_probabilities(probs: Sequence[Float32], dtype: torch.dtype) -> Vector:
    """Round probabilities to P's type, and pack them into 32-bit words."""
    if dtype.itemsize == 1:
        return to_bytes(probs, dtype).bitcast(Int32)
    return vector(probs).to(element_type(dtype)).bitcast(Int32)


@dataclass(frozen=True)
class Logits:
    """A score times `scale` is its logit. With a softcap, that product goes through `capped`."""

    scale: Float32
    cap: Float32  # zero for none. None, for an operator that never has one, leaves the code out

    @classmethod
    def of(cls, softmax_scale: float, softcap: float | None = None) -> "Logits":
        if softcap is None:
            return cls(scale=softmax_scale * LOG2_E, cap=0.0)
        softcap = tamed_softcap(softcap)
        return cls(scale=softmax_scale / softcap, cap=softcap * LOG2_E)

    @property
    def has_cap(self) -> Boolean:
        return self.cap != 0

    def capped(self, x: Float32) -> Float32:
        """cap · tanh(x).

        `tanh.approx` has 11 bits, which a cap of 50 would turn into an error of 0.02 in the LSE.
        The quotient 1 - 2 / (1 + e^2x) cancels near zero, so the Taylor series takes over there.
        """
        square = x * x
        series = x + x * square * (square * (2 / 15) - 1 / 3)
        quotient = 1 - 2 * cute.arch.rcp_approx(1 + exp2(x * (2 * LOG2_E)))
        return self.cap * Float32(select_(square < _SERIES_LIMIT**2, series, quotient))


def minus_max(logit: Float32, maximum: Float32) -> Float32:
    """logit - maximum, but zero and not NaN if both are +inf, as a sink may be."""
    return Float32(select_(logit == maximum, 0.0, logit - maximum))


def sink_logit(sinks: OptionalTensor, head: Int32, wanted: bool | Boolean) -> Float32:
    """A head's sink, or -inf if there is none. Only one of a row's splits may want it."""
    logit = Float32(sinks.load_if(wanted, (head,))) * LOG2_E
    return Float32(select_((sinks.given != 0) & wanted, logit, -Float32.inf))


def normaliser_and_lse(
    reference: Float32, total: Float32, sink: Float32
) -> tuple[Float32, Float32]:
    """The factor that normalises a row's output, and its natural-log LSE, from its sum `total`.

    A row with no keys gives 0, and -inf or its sink. The sum is the last to be known, so the
    exponentials do not wait for it.
    """
    maximum = cute.arch.fmax(cute.arch.fmax(reference, sink), Float32(NO_KEY_YET))
    keys_factor = exp2(reference - maximum)
    all_weight = total * keys_factor + exp2(minus_max(sink, maximum))
    factor = Float32(select_(total == 0, 0.0, keys_factor * cute.arch.rcp_approx(all_weight)))
    return factor, (maximum + log2(all_weight)) * math.log(2)
