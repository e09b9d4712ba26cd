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

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Boolean, Float32, Int32, Int64, Numeric, select_
from cutlass.cute.arch import WARP_SIZE

from cute_kernels.formats import log2
from cute_kernels.kernels.common.many_splits import Spaced, SplitRow
from cute_kernels.kernels.common.states import Merging, State
from cute_kernels.pipelines import pdl
from cute_kernels.pipelines.integers import divide, divide_unless
from cute_kernels.pipelines.loops import plain_range
from cute_kernels.pipelines.memory import WORD_BYTES, GlobalTensor, TensorArgument, vector
from cute_kernels.runtime.executor import Executor, Start
from cute_kernels.runtime.launch import Launch

_THREADS = 256
_WARPS = _THREADS // WARP_SIZE
_BLOCKS_PER_SM = 4
_LOAD_BYTES = 16
_VECTOR_CHANNELS = 8  # a thread merges a row by vectors, each one load of 16-bit values
_FEW_SPLITS = 6  # up to which each thread works out their weights for itself
_WORDS_IN_FLIGHT = 32  # in a thread, where there are more splits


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

    @property
    def channel_shift(self) -> int:
        """On the host: log2 of the scratch's channels."""
        return log2(self.values.shape[3])

    def announce(self, worker: Int32, record: SplitRecord | None) -> None:
        """Write a worker's record. One thread does so in every launch."""
        words = [Int32(0)] * _RECORD_WORDS if record is None else list(vars(record).values())
        self.records.store((worker, 0), vector(words))

    def record(self, worker: Int32) -> SplitRecord:
        return SplitRecord(*self.records.load((worker, 0), _RECORD_WORDS).to_elements())

    def row(
        self, opening_row: Int32, splits: Int32, channel: Int32, channel_shift: int | Int32
    ) -> SplitRow:
        """A split row from `channel` on. `opening_row` counts [worker, row] to its first split."""
        opened_stride, worker_stride = (Int32(stride) for stride in self.lse.strides[:2])

        def spaced(tensor: GlobalTensor, row_bytes: int | Int32, byte: int | Int32) -> Spaced:
            later = tensor.moved(opening_row * row_bytes + byte)
            first = later.moved(opened_stride * row_bytes).address
            return Spaced(first, later, step=self.team_size * worker_stride * row_bytes)

        value_bytes = self.values.dtype.width // 8
        values = spaced(self.values, value_bytes << channel_shift, channel * value_bytes)
        return SplitRow(splits, spaced(self.lse, WORD_BYTES, 0), values)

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
            channel_shift=self.channel_shift,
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
        warp = cute.arch.block_idx()[1] * _WARPS + cute.arch.warp_idx()
        pdl.wait_for_inputs()
        record = params["splits"].record(cute.arch.block_idx()[0])
        tensors = {name: param for name, param in params.items() if name != "blocks"}
        TileMerge(record, warp=warp, warps=params["blocks"] * _WARPS, **tensors).run()


@dataclass(frozen=True)
class TileMerge:
    """One CTA's work on a row tile. A task is some channels of one row, in all the splits."""

    record: SplitRecord
    warp: Int32  # among those of the worker's CTAs
    warps: Int32  # of each worker
    splits: Splits
    out: TensorArgument
    lse: TensorArgument
    channels: Int32  # of the output. The scratch's padding beyond them is never written
    channel_shift: Int32  # log2 of the scratch's channels

    @cute.jit
    def run(self) -> None:
        """With more splits, a thread takes fewer channels."""
        count = self.record.split_count
        if count > _FEW_SPLITS:
            if count <= _WORDS_IN_FLIGHT // 2:
                self._by_warps(thread_channels=4)
            else:
                self._by_warps(thread_channels=2)
        elif count > 2:
            self.by_threads(vectors=1, loads=_FEW_SPLITS)
        elif count == 2:
            self._of_two_splits.by_threads(vectors=2, loads=4)

    @property
    def _of_two_splits(self) -> "TileMerge":
        """In a large batch most split tiles have two. As a constant, that folds much code away."""
        record = replace(self.record, earlier_splits=Int32(1), split_count=Int32(2))
        return replace(self, record=record)

    def by_threads(self, vectors: int, loads: int) -> None:
        """A task is a thread's: one vector, or two that lie half a row apart."""
        log2_row_tasks = self.channel_shift - log2(vectors * _VECTOR_CHANNELS)
        for first in self._turns(self.record.rows << log2_row_tasks, at_a_time=WARP_SIZE):
            task = first + cute.arch.lane_idx()
            row = task >> log2_row_tasks
            channel = (task - (row << log2_row_tasks)) * _VECTOR_CHANNELS
            channels = [channel + (i * _VECTOR_CHANNELS << log2_row_tasks) for i in range(vectors)]
            state = self._add_splits(row, channels, loads)
            self._store(*divide(row, self.record.box_heads), channels, state)

    def _by_warps(self, thread_channels: int) -> None:
        """A task is a warp's. In a row that is too short for it, the spare lanes repeat others."""
        box_heads = self.record.box_heads
        warp_channels = WARP_SIZE * thread_channels
        log2_row_tasks = cutlass.max(self.channel_shift - log2(warp_channels), 0)
        for task in self._turns(self.record.rows << log2_row_tasks, at_a_time=1):
            row = task >> log2_row_tasks
            channel = (task * WARP_SIZE + cute.arch.lane_idx()) * thread_channels
            channel_in_row = channel & ((1 << self.channel_shift) - 1)
            is_repeat = cute.arch.lane_idx() * thread_channels >> self.channel_shift != 0
            opening_row = self._opening_worker * Int32(self.splits.lse.strides[1]) + row
            split_row = self.splits.row(
                opening_row, self.record.split_count, channel_in_row, self.channel_shift
            )
            state = split_row.merged(thread_channels, _WORDS_IN_FLIGHT)
            token, head = divide_unless(row < box_heads, (0, row), row, box_heads)
            stored_channel = Int32(select_(is_repeat, self.channels, channel_in_row))
            self._store(token, head, [stored_channel], state)

    def _turns(self, tasks: Int32, at_a_time: int) -> Iterator[Int32]:
        """A run-time loop over the first task of each of this warp's turns."""
        merging_workers = self.record.split_count - 1  # all but the one that opened the tile
        warp_in_tile = self.warp * merging_workers + self.record.earlier_splits - 1
        tile_warps = self.warps * merging_workers
        return plain_range(warp_in_tile * at_a_time, tasks, tile_warps * at_a_time)

    @property
    def _opening_worker(self) -> Int32:
        return cute.arch.block_idx()[0] - self.record.earlier_splits * self.splits.team_size

    def _add_splits(self, row: Int32, channels: list[Int32], loads: int) -> State:
        """Merge a thread's vectors, with so many `loads` in flight."""
        vector_bytes = _VECTOR_CHANNELS * self.splits.values.dtype.width // 8
        batch = loads * _LOAD_BYTES // (len(channels) * vector_bytes)

        def load_batch(first: int | Int32) -> list[State]:
            return [self._load(Int32(first + i), row, channels) for i in range(batch)]

        sums = Merging.of(load_batch(0))
        for first in plain_range(batch, self.record.split_count, batch):
            sums.add(load_batch(first))
        return sums.state()

    def _load(self, split: Int32, row: Int32, channels: list[Int32]) -> State:
        """One split's state for a task, or an empty state if there is no such split."""
        splits = self.splits
        exists = (split < self.record.split_count) & (row < self.record.rows)
        worker = self._opening_worker + split * splits.team_size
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

    def _store(self, token: Int32, head: Int32, channels: list[Int32], state: State) -> None:
        """The state's values are an equal run from each of `channels` on."""
        record = self.record
        lse = state[0]
        values = state[1].to_elements()
        run = len(values) // len(channels)
        index = (record.batch, record.token + token, record.head + head)

        def store() -> None:
            for i, channel in enumerate(channels):
                own = vector(values[i * run : (i + 1) * run])
                # Rounding up to a power of two never pads the first half of a row.
                is_in_first_half = i + 1 < len(channels)
                exists = True if is_in_first_half else channel < self.channels
                cutlass.if_generate(exists, partial(self.out.store, (*index, channel), own))
            cutlass.if_generate(channels[0] == 0, lambda: self.lse.store(index, lse))

        cutlass.if_generate((token < record.tokens) & (head < record.heads), store)
