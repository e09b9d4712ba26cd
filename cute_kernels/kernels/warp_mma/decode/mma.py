"""A tile's two products. A warp has 16 keys of the scores, and a quarter of V's channels.

Query rows are on N in both, so a thread has the same rows in both and can rescale its own output.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from cute_kernels.kernels.common.decode.blocks import LANE_CHANNELS
from cute_kernels.kernels.common.decode.chunks import Chunk
from cute_kernels.kernels.common.split_kv import Item
from cute_kernels.kernels.warp_mma.decode.config import OPERAND_BYTES, TILE_KEYS
from cute_kernels.kernels.warp_mma.decode.cta import Cta
from cute_kernels.kernels.warp_mma.decode.dequant import key_steps, value_steps
from cute_kernels.pipelines import fragments
from cute_kernels.pipelines.convert import pack
from cute_kernels.pipelines.fragments import M, N, Words
from cute_kernels.pipelines.memory import Registers, element_type
from cute_kernels.pipelines.roles import GROUP_WARPS, warp_in_group

# A thread's share of a [16, R] result, as [2][its query rows]. The two are MMA rows 8 apart, the
# upper and the lower: keys in the scores, and channels in the output.
Fragment = Sequence[Sequence[Float32]]

STEP_DEPTH = 16  # of one MMA: channels in the scores, and keys in the output
_PROBS_BLOCK_BYTES = STEP_DEPTH * N * OPERAND_BYTES  # one B operand
_MATRIX_ROW_BYTES = 16  # whose address one lane gives to `ldmatrix` or `stmatrix`


def zeros(cta: Cta) -> Fragment:
    row = [Float32(0)] * cta.config.rows_per_thread
    return row, row


def multiply(
    cta: Cta, chunk: Chunk, sums: Fragment, a: Words, b_blocks: Sequence[Words]
) -> Fragment:
    """Return `sums` plus one step, which takes an MMA for each block of 8 query rows."""
    dtype = cta.config.product_dtype(chunk)
    old_upper, old_lower = sums
    upper = []
    lower = []
    for block, b in enumerate(b_blocks):
        own = slice(2 * block, 2 * block + 2)
        result = fragments.multiply([*old_upper[own], *old_lower[own]], a, b, dtype)
        upper += result[:2]
        lower += result[2:]
    return upper, lower


# Sᵀ = K · Qᵀ


def scaled_scores(cta: Cta, scales_of: Callable[[int], Sequence[Float32]]) -> Fragment:
    """Return the next tile's scores, each group's multiplied by its own scales.

    `scales_of(group)` gives one for each of the thread's two keys.
    """
    chunked = cta.config.chunked
    total = zeros(cta)
    group_sums = zeros(cta)
    channel = 0
    for index, chunk in enumerate(chunked.key_chunks):
        with _key_stage(cta, index, chunk) as stage:
            for keys in key_steps(cta, chunk, stage):
                group_sums = multiply(cta, chunk, group_sums, keys, _load_query(cta, channel))
                if channel in chunked.hi_lo_channels:
                    low_terms = _load_query(cta, channel + chunked.low_term_offset)
                    group_sums = multiply(cta, chunk, group_sums, keys, low_terms)

                group = channel // chunked.key_group_channels
                channel += STEP_DEPTH
                if channel % chunked.key_group_channels == 0 or channel == chunked.key_channels:
                    total = _add_scaled(total, group_sums, scales_of(group))
                    group_sums = zeros(cta)
    return total


@contextmanager
def _key_stage(cta: Cta, index: int, chunk: Chunk) -> Iterator[Int32]:
    """Wait for a chunk of K, and give its address."""
    if chunk.is_value:
        # PV needs it again, and hands it back. Such chunks come first, so `index` counts stages.
        yield cta.raw_values.peek_ahead(index)
    else:
        with cta.raw_keys.wait() as stage:
            yield stage.address


def _load_query(cta: Cta, channel: int) -> list[Words]:
    """Return a B operand for each block of query rows. One `ldmatrix` brings two."""
    blocks = []
    for first_row in range(0, cta.config.rows, 2 * N):
        blocks += fragments.load_b(cta.query.at, first_row, OPERAND_BYTES * channel)
    return blocks


def _add_scaled(total: Fragment, sums: Fragment, scales: Sequence[Float32]) -> Fragment:
    return [
        [cute.math.fma(new, scale, old) for old, new in zip(key_total, key_sums, strict=True)]
        for key_total, key_sums, scale in zip(total, sums, scales, strict=True)
    ]


# P passes through shared memory, since each warp makes 16 keys of it and needs all 64.


def _probs_address(cta: Cta, group: int | Int32, step: int | Int32, block: int) -> Int32:
    """Return the address that this lane names for two blocks of P, from `block` on.

    P is [group][step of 16 keys][block of 8 query rows]. The lanes' rows simply follow each other,
    so there are no bank conflicts and no swizzle.
    """
    block_index = step * cta.config.row_blocks + block
    group_start = cta.probs + group * cta.config.probs_bytes
    block_start = group_start + block_index * _PROBS_BLOCK_BYTES
    return block_start + cute.arch.lane_idx() * _MATRIX_ROW_BYTES


def store_probs(cta: Cta, group: int, probs: Fragment) -> None:
    """Round and store this warp's 16 keys of one copy of P."""
    config = cta.config
    dtype = element_type(config.product_dtype(config.chunked.value_chunks[0]))
    # A word has the thread's two query rows of one block.
    upper = pack(probs[0], dtype, saturate=False).to_elements()
    lower = pack(probs[1], dtype, saturate=False).to_elements()
    for block in range(0, config.row_blocks, 2):
        words = [upper[block], lower[block], upper[block + 1], lower[block + 1]]
        fragments.store(_probs_address(cta, group, warp_in_group(), block), words)


def load_probs(cta: Cta, group: int | Int32, step: int) -> list[Words]:
    """Return a B operand for each block of query rows. The keys go from M to the depth."""
    blocks = []
    for block in range(0, cta.config.row_blocks, 2):
        words = fragments.load(_probs_address(cta, group, step, block), transposed=True)
        blocks += [words[:2], words[2:]]
    return blocks


# Oᵀ += Vᵀ · Pᵀ


@dataclass(frozen=True)
class OutputBlock:
    """A thread's running output for 16 channels."""

    chunk: Chunk
    offset: int  # from the warp's first channel of the chunk
    upper: Registers
    lower: Registers

    @classmethod
    def of_zeros(cls, cta: Cta, chunk: Chunk, offset: int) -> "OutputBlock":
        upper, lower = zeros(cta)
        return cls(chunk, offset, upper=Registers.holding(*upper), lower=Registers.holding(*lower))

    def get(self) -> Fragment:
        return self.upper.get(), self.lower.get()

    def set(self, sums: Fragment) -> None:
        self.upper.set(*sums[0])
        self.lower.set(*sums[1])


@dataclass(frozen=True)
class OutputAccumulator:
    """A thread's running output. Its warp has a quarter of each chunk of V."""

    cta: Cta
    by_chunk: list[list[OutputBlock]]

    @classmethod
    def of_zeros(cls, cta: Cta) -> "OutputAccumulator":
        by_chunk = []
        for chunk in cta.config.chunked.value_chunks:
            offsets = range(0, chunk.channels // GROUP_WARPS, M)
            if cta.config.chunked.pools:  # a lane has four neighbouring channels, two in each block
                offsets = range(0, LANE_CHANNELS, 2)
            by_chunk.append([OutputBlock.of_zeros(cta, chunk, offset) for offset in offsets])
        return cls(cta, by_chunk)

    @property
    def warp_channel(self) -> Int32:
        """This warp's first channel within each chunk."""
        return warp_in_group() * (self.cta.config.chunked.value_chunks[0].channels // GROUP_WARPS)

    @property
    def blocks(self) -> list[OutputBlock]:
        return [block for blocks in self.by_chunk for block in blocks]

    def rescale(self, corrections: Sequence[Float32]) -> None:
        """Multiply each of the thread's query rows by its correction."""
        for block in self.blocks:
            block.set([multiply_rows(sums, corrections) for sums in block.get()])

    def add_tile(self, item: Item, tile_start: Int32) -> None:
        """Add Vᵀ · Pᵀ, and hand back the tile's raw stages. Every warp must have stored its P."""

        def is_key(key: Int32) -> Boolean:
            if self.cta.config.load_method.zeroes_non_keys:
                return Boolean(True)
            # A box at either end of the sequence also brings rows that are not its keys.
            return item.sequence.holds(tile_start + key)

        for blocks in self.by_chunk:
            self._add_chunk(blocks, is_key)

    def _add_chunk(self, blocks: list[OutputBlock], is_key: Callable[[Int32], Boolean]) -> None:
        cta = self.cta
        chunk = blocks[0].chunk
        # The scores have already waited for a chunk that is also a key.
        stage = cta.raw_values.oldest if chunk.is_key else cta.raw_values.peek().address
        # A group is a power of two, and at least 32 channels, so all of this warp's are in one.
        group_shift = cta.config.chunked.value_group_channels.bit_length() - 1
        group = (chunk.first + self.warp_channel) >> group_shift
        # These are lazy: `next` emits each load just before the MMAs that use it.
        values = [
            value_steps(cta, chunk, stage, self.warp_channel + block.offset, is_key)
            for block in blocks
        ]
        for step in range(TILE_KEYS // STEP_DEPTH):
            probs = load_probs(cta, group, step)
            for block, steps in zip(blocks, values, strict=True):
                block.set(multiply(cta, chunk, block.get(), next(steps), probs))
        cta.raw_values.release()


def multiply_rows(values: Sequence[Float32], factors: Sequence[Float32]) -> list[Float32]:
    """Return a value for each of the thread's query rows, times that row's factor."""
    return [value * factor for value, factor in zip(values, factors, strict=True)]
