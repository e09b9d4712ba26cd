"""Raw cache bytes in shared memory → 16-bit A operands in TMEM. Scales are not applied here, so this is exact.

Each function is called by a whole warpgroup, and converts one slab: 128 lanes × 64 deep.
"""

import torch
from cutlass import Int32, Numeric, Vector
from cutlass.cute.arch import lane_idx

from cute_kernels.kernels.narrow.config import CHUNK_BYTES
from pipelines import mma
from pipelines.convert import widen
from pipelines.memory import load_shared, load_shared_transposed, swizzled, vector
from pipelines.roles import thread_in_group, warp_in_group


def key_slab(raw: Int32, slab: int, stored: torch.dtype, dtype: type[Numeric]) -> Vector:
    """64 channels of this thread's key, for `tmem.store`."""
    size = mma.DEPTH * stored.itemsize
    addresses = (
        swizzled(raw, thread_in_group(), byte, CHUNK_BYTES) for byte in range(slab * size, (slab + 1) * size, 16)
    )
    words = vector([word for address in addresses for word in load_shared(address, Int32, 4).to_elements()])
    return widen(words, stored, dtype)


def value_slab(raw: Int32, slab: int, dtype: type[Numeric]) -> list[Vector]:
    """64 keys of this warp's 32 e4m3 channels, transposed for `tmem.store_fragments`."""
    halves = []
    for half in range(2):
        channel = warp_in_group() * 32 + half * 16
        keys = (slab * mma.DEPTH + first + lane_idx() for first in range(0, mma.DEPTH, 32))
        blocks = (load_shared_transposed(swizzled(raw, key, channel, CHUNK_BYTES)) for key in keys)
        # A word holds four keys of one channel, so it widens into the two columns that the store gives this thread.
        words = vector([word for block in blocks for word in block.to_elements()])
        halves.append(widen(words, torch.float8_e4m3fn, dtype))
    return halves
