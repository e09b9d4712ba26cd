"""The partial results of split-KV attention, and `merge_splits`, the kernel that combines them.

Their states (states.py) are merged in a fixed order, without atomics, so the same call always gives
the same bits.

A worker may open one split row tile and continue another, so the scratch has two tiles for each.
Here row tile A has three splits and B has two, with teams of one worker:

    worker           0    1    2    3
    opens            A0   -    B0   -
    continues        -    A1   A2   B1
    earlier_splits   0    1    2    1
    split_count      0    3    3    2
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Boolean, Float32, Int32, Int64, Numeric, select_
from cutlass.cute.arch import WARP_SIZE

from cute_kernels.kernels.common.states import Merging, State
from cute_kernels.pipelines import pdl
from cute_kernels.pipelines.integers import divide
from cute_kernels.pipelines.loops import plain_range
from cute_kernels.pipelines.memory import GlobalTensor, TensorArgument, vector
from cute_kernels.runtime.executor import Executor, Start
from cute_kernels.runtime.launch import Launch

_THREADS = 256
_WARPS = _THREADS // WARP_SIZE
_LOG2_WARP_SIZE = 5
_BLOCKS_PER_SM = 4
_LOAD_BYTES = 16
_VECTOR_CHANNELS = 8  # a thread merges a row by vectors, each one load of 16-bit values
# How many lanes may divide one vector's splits. With 32, a warp would read half sectors.
_SPLIT_LANES = (2, 4, 8, 16)


@dataclass(frozen=True)
class SplitRecord:
    """The split row tile that a worker continues. It is all zeros if there is none."""

    earlier_splits: Int32  # splits before the worker's own
    split_count: Int32  # all its splits
    tokens: Int32
    box_heads: Int32  # rows for each token
    heads: Int32  # of those, how many exist
    # The first row's index in the output.
    batch: Int32
    token: Int32
    head: Int32

    @property
    def rows(self) -> Int32:
        return self.tokens * self.box_heads


_RECORD_WORDS = len(fields(SplitRecord))


@dataclass(frozen=True)
class Destination:
    """Where one row's channels go: to the caller's tensor, or to scratch, which may be fp32."""

    address: Int64
    is_whole: Boolean  # the same for a whole warp
    whole_type: type[Numeric]
    partial_type: type[Numeric]

    def write(self, store: Callable[[GlobalTensor], None]) -> None:
        """Run `store` on the row, as a tensor of the type that it has."""
        as_whole = GlobalTensor(self.whole_type, self.address, (Int64(1),))
        as_partial = replace(as_whole, dtype=self.partial_type)
        if self.whole_type is self.partial_type:
            store(as_whole)
        else:
            cutlass.if_generate(self.is_whole, lambda: store(as_whole), lambda: store(as_partial))

    def from_channel(self, channel: Int32) -> "Destination":
        whole_bytes = self.whole_type.width // 8
        partial_bytes = self.partial_type.width // 8
        channel_bytes = Int32(select_(self.is_whole, whole_bytes, partial_bytes))
        return replace(self, address=self.address + Int64(channel * channel_bytes))


@dataclass(frozen=True)
class Splits:
    """The scratch between an attention kernel and the merge."""

    # [2, worker, row, channel]. Index 1 is the tile that the worker opens. Channels are rounded up
    # to a power of two, so that the merge finds a row by a shift.
    values: TensorArgument
    lse: TensorArgument  # [2, worker, row]
    records: TensorArgument  # [worker, the words of a SplitRecord]
    team_size: Int32  # a row tile's splits lie this many workers apart

    @classmethod
    def allocate(
        cls,
        executor: Executor,
        teams: int,
        team_size: int,
        rows: int,
        out: torch.Tensor,
        has_scaled_values: bool,
    ) -> "Splits":
        # Scales can take one split past fp16's range while the whole result stays within it.
        may_overflow = out.dtype is torch.float16 and has_scaled_values
        dtype = torch.float32 if may_overflow else out.dtype
        workers = teams * team_size
        padded_channels = 1 << (out.shape[3] - 1).bit_length()
        return cls(
            values=executor.empty((2, workers, rows, padded_channels), dtype),
            lse=executor.empty((2, workers, rows), torch.float32),
            records=executor.empty((workers, _RECORD_WORDS), torch.int32),
            team_size=team_size,
        )

    def announce(self, worker: Int32, record: SplitRecord | None) -> None:
        """Write a worker's record. One thread does so in every launch."""
        words = [Int32(0)] * _RECORD_WORDS if record is None else list(vars(record).values())
        self.records.store((worker, 0), vector(words))

    def record(self, worker: Int32) -> SplitRecord:
        return SplitRecord(*self.records.load((worker, 0), _RECORD_WORDS).to_elements())

    def destination(
        self,
        is_whole: Boolean,
        out: GlobalTensor,
        lse: GlobalTensor,
        index: tuple[Int32, ...],
        part: tuple[Int32, ...],
    ) -> tuple[Destination, GlobalTensor]:
        """Where a row's channels and LSE go: to `index` in the output, or `part` in the scratch."""

        def address(whole: GlobalTensor, scratch: GlobalTensor) -> Int64:
            return Int64(select_(is_whole, whole.part(index).address, scratch.part(part).address))

        channels = Destination(
            address=address(out, self.values),
            is_whole=is_whole,
            whole_type=out.dtype,
            partial_type=self.values.dtype,
        )
        return channels, GlobalTensor(lse.dtype, address(lse, self.lse), (Int64(1),))

    def with_merge(
        self,
        executor: Executor,
        attend: Start,
        out: torch.Tensor,
        lse: torch.Tensor,
        may_split: bool,
    ) -> list[Start]:
        """A prepared attention kernel, and then the merge if keys may be split."""
        # Prepared even if it is not needed, so that a warm-up at one batch size covers them all.
        start_merge = self.prepare_merge(executor, out, lse)
        return [attend, MergeStart(self, start_merge)] if may_split else [attend]

    def prepare_merge(self, executor: Executor, out: torch.Tensor, lse: torch.Tensor) -> Start:
        _, workers, rows, padded_channels = self.values.shape
        blocks_for_a_tile = cute.ceil_div(rows * padded_channels, 2 * _VECTOR_CHANNELS * _THREADS)
        # At most one wave of CTAs, since a second would wait out every latency again.
        blocks_in_a_wave = _BLOCKS_PER_SM * executor.target.sms // workers
        return executor.prepare(
            MergeSplits(),
            splits=self,
            out=out,
            lse=lse,
            blocks=min(blocks_for_a_tile, blocks_in_a_wave),
            channels=out.shape[3],
            channel_shift=padded_channels.bit_length() - 1,
        )


@dataclass(frozen=True)
class MergeStart:
    """Starts the merge. A next kernel that can read `splits` for itself takes its place."""

    splits: Splits
    start: Start

    def __call__(self) -> None:
        self.start()


@dataclass(frozen=True)
class MergeSplits:
    """Each worker gets a few CTAs, and all that continue a row tile divide its merge among them.

    So one worker's CTAs read about two splits' worth at most, however many splits the tile has.
    """

    name: str = "merge_splits"

    def describe(self, arguments: Mapping[str, Any]) -> Launch:
        workers = arguments["splits"].records.shape[0]
        grid = (workers, arguments["blocks"], 1)
        return Launch(grid, _THREADS, arguments, blocks_per_sm=_BLOCKS_PER_SM)

    def run(self, params: Mapping[str, Any]) -> None:
        pdl.let_next_kernel_start()
        pdl.wait_for_inputs()
        record = params["splits"].record(cute.arch.block_idx()[0])
        # In a large batch most split tiles have two splits. With that count a constant, the same
        # code folds to far fewer instructions, and a thread has room for a second vector.
        two_splits = replace(record, earlier_splits=Int32(1), split_count=Int32(2))
        cutlass.if_generate(
            record.split_count == 2, _TileMerge(two_splits, **params, vectors=2, loads=4).run
        )
        cutlass.if_generate(
            record.split_count > 2, _TileMerge(record, **params, vectors=1, loads=6).run
        )


@dataclass(frozen=True)
class _TileMerge:
    """One CTA's work on a row tile. A task is a thread's vectors of one row, in all the splits."""

    record: SplitRecord
    splits: Splits
    out: TensorArgument
    lse: TensorArgument
    blocks: Int32  # for each worker
    channels: Int32  # of the output. The scratch's padding beyond them is never written
    channel_shift: Int32  # log2 of the scratch's channels
    vectors: int  # of a task: 1, or 2 that lie half a row apart
    loads: int  # in flight in one thread

    @cute.jit
    def run(self) -> None:
        record = self.record
        lane = cute.arch.lane_idx()
        # With many splits a warp takes fewer tasks at a time. Lanes that lie `warp_tasks` apart
        # then have the same task, and divide its splits.
        log2_split_lanes = sum(
            Int32(record.split_count > self.loads * (lanes // 2)) for lanes in _SPLIT_LANES
        )
        warp_tasks = Int32(WARP_SIZE) >> log2_split_lanes
        merging_workers = record.split_count - 1  # all but the one that opened the tile
        warp_in_worker = cute.arch.block_idx()[1] * _WARPS + cute.arch.warp_idx()
        warp = warp_in_worker * merging_workers + record.earlier_splits - 1
        log2_row_tasks = self.channel_shift - ((self.vectors * _VECTOR_CHANNELS).bit_length() - 1)
        step = self.blocks * _WARPS * merging_workers * warp_tasks
        first_task = warp * warp_tasks
        for first in cutlass.range(first_task, record.rows << log2_row_tasks, step, unroll=1):
            row, channels = self._locate(first + (lane & (warp_tasks - 1)), log2_row_tasks)
            first_split = lane >> (_LOG2_WARP_SIZE - log2_split_lanes)
            sums = self._add_own_splits(row, channels, first_split, Int32(1) << log2_split_lanes)
            sums.add_lanes(warp_tasks)
            self._store(row, channels, lane < warp_tasks, sums.state())

    def _locate(self, task: Int32, log2_row_tasks: Int32) -> tuple[Int32, list[Int32]]:
        """A task's row, and the first channel of each of its vectors."""
        row = task >> log2_row_tasks
        channel = (task - (row << log2_row_tasks)) * _VECTOR_CHANNELS
        return row, [
            channel + (i * _VECTOR_CHANNELS << log2_row_tasks) for i in range(self.vectors)
        ]

    def _add_own_splits(
        self, row: Int32, channels: list[Int32], first_split: Int32, split_lanes: Int32
    ) -> Merging:
        """Add up the splits that lie `split_lanes` apart, from `first_split` on."""
        vector_bytes = _VECTOR_CHANNELS * self.splits.values.dtype.width // 8
        batch = self.loads * _LOAD_BYTES // (self.vectors * vector_bytes)

        def load_batch(first: int | Int32) -> list[State]:
            return [
                self._load(first + i * split_lanes + first_split, row, channels)
                for i in range(batch)
            ]

        sums = Merging.of(load_batch(0))
        step = batch * split_lanes
        for first in plain_range(step, self.record.split_count, step):
            sums.add(load_batch(first))
        return sums

    def _load(self, split: Int32, row: Int32, channels: list[Int32]) -> State:
        """One split's state for a task, or an empty state if there is no such split."""
        splits = self.splits
        exists = (split < self.record.split_count) & (row < self.record.rows)
        worker = cute.arch.block_idx()[0] + (split - self.record.earlier_splits) * splits.team_size
        # The scratch is small and contiguous, and a 32-bit offset takes far fewer instructions
        # than 64-bit strides.
        opened_stride = Int32(splits.lse.strides[0])
        worker_stride = Int32(splits.lse.strides[1])
        scratch_row = Int32(select_(split == 0, opened_stride, 0)) + worker * worker_stride + row
        lse = splits.lse.moved(4 * scratch_row).load_if(exists, ())

        dtype = splits.values.dtype
        value_bytes = dtype.width // 8
        as_words = replace(splits.values, dtype=Int32)
        words = []
        for channel in channels:
            start = value_bytes * ((scratch_row << self.channel_shift) + channel)
            for byte in range(0, _VECTOR_CHANNELS * value_bytes, _LOAD_BYTES):
                loaded = as_words.moved(start + byte).load_if(exists, (), _LOAD_BYTES // 4)
                words += loaded.to_elements()
        lse = Float32(select_(exists, lse, -Float32.inf))
        return lse, vector(words).bitcast(dtype).to(Float32)

    def _store(self, row: Int32, channels: list[Int32], wanted: Boolean, state: State) -> None:
        record = self.record
        lse = state[0]
        values = state[1].to_elements()
        token, head = divide(row, record.box_heads)
        index = (record.batch, record.token + token, record.head + head)

        def store() -> None:
            for i, channel in enumerate(channels):
                own = vector(values[i * _VECTOR_CHANNELS : (i + 1) * _VECTOR_CHANNELS])
                # Rounding up to a power of two never pads the first half of a row.
                is_in_first_half = i + 1 < self.vectors
                exists = True if is_in_first_half else channel < self.channels
                cutlass.if_generate(exists, partial(self.out.store, (*index, channel), own))
            cutlass.if_generate(channels[0] == 0, lambda: self.lse.store(index, lse))

        cutlass.if_generate(wanted & (row < record.rows) & (head < record.heads), store)
