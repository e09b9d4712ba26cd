"""A tile's two products again, for rows whose scales are applied as they are widened.

common/decode/slabs.py says which rows those are. They have one group of scores, and one P.
"""

from collections.abc import Sequence

import cutlass.cute as cute
from cutlass import Float32

from cute_kernels.kernels.common.decode.blocks import TileReader, ValueRun
from cute_kernels.kernels.common.decode.slabs import HALF_CHANNELS
from cute_kernels.kernels.warp_mma.decode import mma
from cute_kernels.kernels.warp_mma.decode.config import OPERAND_BYTES, TILE_KEYS
from cute_kernels.kernels.warp_mma.decode.cta import Cta
from cute_kernels.kernels.warp_mma.decode.mma import STEP_DEPTH, Fragment, OutputAccumulator
from cute_kernels.pipelines import fragments
from cute_kernels.pipelines.memory import element_type
from cute_kernels.pipelines.roles import warp_in_group

_LANE_CHANNELS = 16  # of a half, which never span two blocks
_READ_KEYS = 32  # of V at a time
_STEP_WORDS = 4  # of an A operand


def scaled_scores(cta: Cta, reader: TileReader, scales: Sequence[Float32]) -> Fragment:
    """Return the next tile's scores, times a scale for each of the thread's two keys.

    A sum may take its channels in any order. So lane 4g + t takes channels 16t to 16t + 15 of each
    half, in K and in Q alike, and gives four of them to each step.
    """
    dtype = element_type(cta.config.dtype)
    chunk = cta.config.chunked.key_chunks[0]
    value_slabs = [slab for slab in reader.pool.slabs if slab.is_value]
    halves = reader.pool.key_halves
    first = (cute.arch.lane_idx() & 3) * _LANE_CHANNELS
    upper_key = fragments.M * warp_in_group() + fragments.own_row()
    sums = mma.zeros(cta)
    for index, half in enumerate(halves):
        if all(earlier.slab != half.slab for earlier in halves[:index]):
            # PV needs a slab of the value again, and hands it back.
            held_before = value_slabs.index(half.slab) if half.slab.is_value else 0
            stage = cta.raw_ring(half.slab).peek_ahead(held_before)
        upper, lower = (
            reader.read_key(half, stage, key, first, _LANE_CHANNELS).widened(dtype)
            for key in (upper_key, upper_key + fragments.M // 2)
        )
        if not half.slab.is_value and all(later.slab != half.slab for later in halves[index + 1 :]):
            cta.raw_keys.release()

        byte = OPERAND_BYTES * (index * HALF_CHANNELS + first)
        queries = [
            cta.query.load(row + fragments.own_row(), OPERAND_BYTES * _LANE_CHANNELS, byte)
            for row in range(0, cta.config.rows, fragments.N)
        ]
        for i in range(0, len(upper), 2):
            keys = [upper[i], lower[i], upper[i + 1], lower[i + 1]]
            sums = mma.multiply(cta, chunk, sums, keys, [(q[i], q[i + 1]) for q in queries])
    return [[score * scale for score in scores] for scores, scale in zip(sums, scales, strict=True)]


def add_tile(cta: Cta, reader: TileReader, output: OutputAccumulator) -> None:
    """Add Vᵀ · Pᵀ, and hand back the tile's slabs. Every warp must have stored its P."""
    dtype = element_type(cta.config.dtype)

    def add_chunk(run: ValueRun) -> None:
        blocks = output.by_chunk[run.chunk_index]
        for first_key in range(0, TILE_KEYS, _READ_KEYS):
            keys = range(first_key, first_key + _READ_KEYS)
            operands = run.widened(run.read(keys), run.factors(keys, dtype), dtype)
            for step, key in enumerate(keys[::STEP_DEPTH]):
                probs = mma.load_probs(cta, 0, key // STEP_DEPTH)
                own = slice(step * _STEP_WORDS, (step + 1) * _STEP_WORDS)
                for block, values in zip(blocks, operands, strict=True):
                    block.set(mma.multiply(cta, block.chunk, block.get(), values[own], probs))
        run.release()

    reader.for_each_value_chunk(add_chunk, range)
