"""What differs between the GPUs that kernels are compiled for. This needs no DSL.

A launcher asks `target.has(feature)`, and device code asks `has(feature)` while it is traced.
"""

import contextlib
import enum
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace

_KB = 1024
_RESERVED_BYTES_PER_CTA = _KB  # of shared memory, which the driver keeps


class Feature(enum.Flag):
    """Instructions that only some GPUs have. One that the assembler emulates counts as missing."""

    TCGEN05 = enum.auto()  # with TMEM and CTA pairs
    INT8_TCGEN05 = enum.auto()
    FP32_EXTRAS = enum.auto()  # f32x2 arithmetic, `max` of three, and `redux` on floats
    TMA_GATHER = enum.auto()  # `tile::gather4`
    FP8_WARP_MMA = enum.auto()  # `mma.sync` on e4m3
    NARROW_CONVERSIONS = enum.auto()  # `cvt` from e2m1, and from 8 bits to bf16


@dataclass(frozen=True)
class Architecture:
    name: str
    capability: tuple[int, int]
    gpus: str
    shared_bytes: int  # of an SM
    features: Feature
    memory_rate: float  # an SM's share of the GPU's memory, in bytes a clock, for heuristics

    def shared_bytes_for(self, blocks_per_sm: int) -> int:
        """Return the shared memory that each of so many CTAs on one SM may ask for."""
        return self.shared_bytes // blocks_per_sm - _RESERVED_BYTES_PER_CTA


_BLACKWELL = Feature.TMA_GATHER | Feature.NARROW_CONVERSIONS
_DATA_CENTRE = _BLACKWELL | Feature.TCGEN05 | Feature.FP32_EXTRAS
_DESKTOP = _BLACKWELL | Feature.FP8_WARP_MMA

SM_90A = Architecture(
    name="sm_90a",
    capability=(9, 0),
    gpus="H100, H200",
    shared_bytes=228 * _KB,
    features=Feature(0),
    memory_rate=12,
)
SM_100A = Architecture(
    name="sm_100a",
    capability=(10, 0),
    gpus="B200",
    shared_bytes=228 * _KB,
    features=_DATA_CENTRE | Feature.INT8_TCGEN05,
    memory_rate=25,
)
SM_103A = replace(SM_100A, name="sm_103a", capability=(10, 3), gpus="B300", features=_DATA_CENTRE)
SM_120A = Architecture(
    name="sm_120a",
    capability=(12, 0),
    gpus="RTX PRO 6000, RTX 5090",
    shared_bytes=100 * _KB,
    features=_DESKTOP,
    memory_rate=3.5,
)
SM_121A = replace(SM_120A, name="sm_121a", capability=(12, 1), gpus="DGX Spark", memory_rate=2.5)

BY_NAME = {each.name: each for each in (SM_90A, SM_100A, SM_103A, SM_120A, SM_121A)}
# The kernels on tcgen05 are all laid out for a B200's shared memory.
assert all(
    each.shared_bytes >= SM_100A.shared_bytes
    for each in BY_NAME.values()
    if Feature.TCGEN05 in each.features
)

_traced: ContextVar[Architecture] = ContextVar("traced")


@contextlib.contextmanager
def tracing_for(name: str) -> Iterator[None]:
    token = _traced.set(BY_NAME[name])
    try:
        yield
    finally:
        _traced.reset(token)


def has(feature: Feature) -> bool:
    """Whether the GPU for which a kernel is being traced has the feature."""
    return feature in _traced.get().features
