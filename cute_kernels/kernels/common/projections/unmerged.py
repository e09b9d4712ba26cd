"""Attention's output before its split keys are merged, as the input of the product with w_uv.

The input warps do the merge for a CTA's few tokens of one head, and write the rows straight into
the MMA's tile. That saves the launch of `merge_splits`, and the hand-off before it.

    1. The workers' records (common/merge.py) tell which tokens were split, and where to.
    2. All tokens' parts are numbered in one list, so that many loads are in flight however they are
       shared out. A token that was not split has one part: its row of the attention's output.
    3. A lane works out each part's weight, while the parts are on their way.
    4. Each thread takes four channels of every part, and adds up one token after the other.

A tile of one or two tokens needs no list, and merges each by itself (common/many_splits.py).
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, Vector, if_generate, select_
from cutlass.cute.arch import WARP_SIZE

from cute_kernels.formats import LATENT
from cute_kernels.kernels.common.gemm.config import CHAIN_SLAB, FEW_TOKENS, SLAB
from cute_kernels.kernels.common.gemm.parts import InputContext
from cute_kernels.kernels.common.merge import SplitRecord, Splits
from cute_kernels.kernels.common.softmax import NO_KEY_YET
from cute_kernels.kernels.common.states import normaliser, weight_of
from cute_kernels.pipelines import floats, pdl
from cute_kernels.pipelines.integers import divide
from cute_kernels.pipelines.loops import nonempty_range, plain_range
from cute_kernels.pipelines.memory import (
    GlobalTensor,
    Registers,
    TensorArgument,
    load_shared,
    store_shared,
    store_shared_if,
    swizzled,
    vector,
)
from cute_kernels.pipelines.reduce import Combine, running_sums
from cute_kernels.pipelines.roles import GROUP_THREADS, thread_in_group

_ENTRY_BYTES = 8  # of the table in shared memory: a token's parts, and its row of the scratch
SCRATCH_BYTES = FEW_TOKENS * _ENTRY_BYTES

_CHANNELS = LATENT // GROUP_THREADS  # of a thread
_RECORDS_IN_FLIGHT = 3  # in a thread, which covers any GPU's workers in one round
_BASE_REGISTERS = 40  # of a thread. The rest hold parts in flight, at two each
_PARTS_PER_TEST = 8  # of whether the list has ended
_FEWEST_TOKENS = 2  # up to which a round of loads for each is quicker than making a list
_NO_TOKEN = -1


@dataclass(frozen=True)
class UnmergedRows:
    """A kernel argument."""

    whole: TensorArgument  # [token, head, 512]. The rows of split tokens are not written
    splits: Splits  # whose values have the same type
    workers: Int32
    batch_tokens: Int32  # the tokens for each step of a record's `batch`

    def merge(self, head: Int32, context: InputContext) -> None:
        """The input stage. It makes its own PDL wait, once all that can come first is done."""
        self._find_split_tokens(head, context)
        one_by_one = partial(self._merge_one_by_one, head, context)
        as_a_list = partial(self._merge_as_a_list, head, context)
        if_generate(context.item.tokens <= _FEWEST_TOKENS, one_by_one, as_a_list)
        for stage in range(context.activations.stages):  # this is the ring's only lap
            context.activations.hand_over(wait=False, fence=stage == 0)

    def _merge_one_by_one(self, head: Int32, context: InputContext) -> None:
        channel = thread_in_group() * _CHANNELS
        words_in_flight = _parts_in_flight(context) * _CHANNELS // 2
        for token in nonempty_range(0, context.item.tokens):
            entry = context.scratch + token * _ENTRY_BYTES
            count, opening_row = load_shared(entry, Int32, 2).to_elements()
            row = self.splits.row(opening_row, count, channel, LATENT.bit_length() - 1)
            whole = self.whole.part((context.item.token + token, head, channel)).address
            first = Int64(select_(count > 1, row.values.first, whole))
            row = replace(row, values=replace(row.values, first=first))
            _, values = row.merged(_CHANNELS, words_in_flight)
            store_shared(_place_in_tile(context, token), values.to(self.whole.dtype))

    def _merge_as_a_list(self, head: Int32, context: InputContext) -> None:
        lane = cute.arch.lane_idx()
        most_tokens = context.config.merged_tokens
        entry = context.scratch + lane * _ENTRY_BYTES
        count, scratch_row = load_shared(entry, Int32, 2).to_elements()
        count = Int32(select_(lane < context.item.tokens, count, 0))
        (end,) = running_sums(count)
        parts = cute.arch.shuffle_sync(end, WARP_SIZE - 1)

        batch = _parts_in_flight(context)
        sums = Registers.holding(*[Float32(0)] * _CHANNELS)  # of the token that is under way
        carried_lse = Registers.holding(Float32(0))
        for first in nonempty_range(0, parts, batch):
            # Lane i looks up the batch's part i. Any past the batch repeat its last.
            in_batch = cutlass.min(parts - first, batch)
            index = first + cutlass.min(lane, in_batch - 1)
            token = sum(Int32(index >= cute.arch.shuffle_sync(end, i)) for i in range(most_tokens))
            of_token = partial(cute.arch.shuffle_sync, offset=token)
            split = index - of_token(end - count)
            splits = of_token(count)
            address, lse = self._look_up(head, context, token, split, splits, of_token(scratch_row))
            loads = self._start_loads(address, in_batch, batch)

            later = cutlass.min(splits - 1 - split, in_batch - 1 - lane)
            weight, kept, token_lse = _weigh(lse, split, later, carried_lse.get()[0])
            carried_lse.set(cute.arch.shuffle_sync(token_lse, in_batch - 1))
            sums.set(*floats.multiply(sums.get(), cute.arch.shuffle_sync(kept, 0)))
            exists = lane < in_batch
            weight = Float32(select_(exists, weight, 0.0))
            finished_token = Int32(select_(exists & (split + 1 == splits), token, _NO_TOKEN))
            _add_parts(context, sums, loads, weight, finished_token, in_batch)

    def _find_split_tokens(self, head: Int32, context: InputContext) -> None:
        """Fill the table. A split row tile is told of by the worker that has its second split."""
        thread = thread_in_group()
        entry = context.scratch + thread * _ENTRY_BYTES
        store_shared_if(thread < FEW_TOKENS, entry, vector([Int32(1), Int32(0)]))
        context.barrier.sync()  # no thread will mark a token as whole after this
        for first in nonempty_range(0, self.workers, _RECORDS_IN_FLIGHT * GROUP_THREADS):
            workers = [first + i * GROUP_THREADS + thread for i in range(_RECORDS_IN_FLIGHT)]
            pdl.wait_for_inputs()
            records = [self.splits.record(cutlass.min(each, self.workers - 1)) for each in workers]
            for worker, record in zip(workers, records, strict=True):
                has_head = (head >= record.head) & (head < record.head + record.heads)
                is_second = (worker < self.workers) & (record.earlier_splits == 1)
                if_generate(
                    is_second & has_head, partial(self._enter, head, context, worker, record)
                )
        context.barrier.sync()  # the table is full

    def _enter(
        self, head: Int32, context: InputContext, worker: Int32, record: SplitRecord
    ) -> None:
        first_token = record.batch * self.batch_tokens + record.token - context.item.token
        opening_worker = worker - self.splits.team_size
        first_row = opening_worker * Int32(self.splits.lse.strides[1]) + head - record.head
        end = cutlass.min(first_token + record.tokens, context.item.tokens)
        for token in plain_range(cutlass.max(first_token, 0), end):
            row = first_row + (token - first_token) * record.box_heads
            store_shared(context.scratch + token * _ENTRY_BYTES, vector([record.split_count, row]))

    def _look_up(
        self,
        head: Int32,
        context: InputContext,
        token: Int32,
        split: Int32,
        count: Int32,
        opening_row: Int32,
    ) -> tuple[Int64, Float32]:
        """Return a part's address and its LSE."""
        splits = self.splits
        opened_stride, worker_stride = (Int32(stride) for stride in splits.lse.strides[:2])
        later = split * splits.team_size * worker_stride
        row = opening_row + Int32(select_(split == 0, opened_stride, later))
        in_scratch = splits.values.moved(row * (2 * LATENT)).address
        in_output = self.whole.part((context.item.token + token, head)).address
        address = Int64(select_(count > 1, in_scratch, in_output))
        return address, splits.lse.moved(4 * row).load_if(count > 1, ())

    def _start_loads(self, address: Int64, count: Int32, batch: int) -> list[Vector]:
        """Load this thread's channels of the first `count` lanes' parts. The others are zeros."""
        words = _CHANNELS // 2
        loads = []
        for i in range(batch):
            row = GlobalTensor(Int32, cute.arch.shuffle_sync(address, i), (Int64(1),))
            loaded = row.load_if(i < count, (thread_in_group() * words,), words)
            loads.append(loaded.bitcast(self.whole.dtype))
        return loads


def _parts_in_flight(context: InputContext) -> int:
    return min((context.config.registers.inputs - _BASE_REGISTERS) // 16 * 8, WARP_SIZE)


def _place_in_tile(context: InputContext, token: Int32) -> Int32:
    """The address of this thread's channels of a token."""
    slab, channel = divide(thread_in_group() * _CHANNELS, CHAIN_SLAB)
    tile = context.activations.base + slab * context.activations.stride
    return swizzled(tile, token, 2 * channel, SLAB)


def _weigh(
    lse: Float32, earlier: Int32, later: Int32, carried_lse: Float32
) -> tuple[Float32, Float32, Float32]:
    """Each lane brings a part's LSE, and how many of its token's parts come before and after it.

    A token that began in an earlier batch has one more part: the merge so far. Returns the lane's
    weight, that of the merge so far, and the token's LSE.
    """
    lane = cute.arch.lane_idx()
    carried_lse = Float32(select_(earlier > lane, carried_lse, -Float32.inf))

    def over_token(value: Float32, combine: Combine) -> Float32:
        for distance in (1, 2, 4, 8, 16):
            other = cute.arch.shuffle_sync_up(value, distance, mask_and_clamp=0)
            is_same_token = cutlass.min(earlier, lane) >= distance
            value = Float32(select_(is_same_token, combine(value, other), value))
        return cute.arch.shuffle_sync(value, lane + later)

    floor = cute.arch.fmax(carried_lse, NO_KEY_YET)
    largest = cute.arch.fmax(over_token(lse, cute.arch.fmax), floor)
    own, carried = (weight_of(each, largest) for each in (lse, carried_lse))
    inverse, token_lse = normaliser(over_token(own, operator.add) + carried, largest)
    return own * inverse, carried * inverse, token_lse


def _add_parts(
    context: InputContext,
    sums: Registers,
    loads: Sequence[Vector],
    weight: Float32,
    finished_token: Int32,
    count: Int32,
) -> None:
    """Add up the batch in order. Lane i brings part i's weight, and its token if it is the last."""

    def add(lane: int) -> None:
        values = loads[lane].to(Float32).to_elements()
        added = floats.multiply_add(values, cute.arch.shuffle_sync(weight, lane), sums.get())
        token = cute.arch.shuffle_sync(finished_token, lane)
        at = _place_in_tile(context, token)
        store_shared_if(token != _NO_TOKEN, at, vector(added).to(loads[lane].dtype))
        # A select and not a factor of zero, so that one token's NaN does not reach the next.
        sums.set(*[Float32(select_(token != _NO_TOKEN, 0.0, each)) for each in added])

    def add_some(first: int) -> None:
        for lane in range(first, first + _PARTS_PER_TEST):
            add(lane)

    add_some(0)
    for first in range(_PARTS_PER_TEST, len(loads), _PARTS_PER_TEST):
        if_generate(first < count, partial(add_some, first))
