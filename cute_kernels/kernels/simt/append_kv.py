"""Quantises new keys and values and scatters them to their slots.

A thread takes 16 channels of K and 16 of V, or more where a scale group is wider than a warp's
loads. The threads of one group are neighbours in a warp, so a few shuffles give its amax.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, select_

from cute_kernels.formats import ELEMENTS, Element
from cute_kernels.kernels.calls import AppendKvCall, NewRows
from cute_kernels.kernels.common.cache_writer import (
    CacheRow,
    ChannelRun,
    LoadedScales,
    PartWriter,
    ScaleGroup,
    SlotPool,
)
from cute_kernels.kernels.simt import append_nvfp4
from cute_kernels.pipelines import pdl
from cute_kernels.pipelines.integers import divide
from cute_kernels.pipelines.memory import GlobalTensor
from cute_kernels.runtime.executor import Executor, Start
from cute_kernels.runtime.launch import Launch

THREADS = 128
LOAD_CHANNELS = 8  # 16 bytes
_THREAD_LOADS = 2  # which share the arithmetic of a row's address and scale
MAX_GROUP_WIDTH = 1024  # a warp holds a group in registers


@dataclass(frozen=True)
class HeadLayout:
    """How a head of K or of V is stored, and spread over threads. The kernel is compiled for it."""

    element: Element
    groups: int  # that have a scale each
    group_width: int

    @property
    def lanes(self) -> int:
        """The threads of a group: a power of two, for the shuffles."""
        threads = cute.ceil_div(self.group_width, _THREAD_LOADS * LOAD_CHANNELS)
        return min(1 << (threads - 1).bit_length(), cute.arch.WARP_SIZE)

    @property
    def thread_loads(self) -> int:
        return cute.ceil_div(self.group_width, self.lanes * LOAD_CHANNELS)


@dataclass(frozen=True)
class AppendKv:
    k: HeadLayout
    v: HeadLayout
    name: str = "append_kv"

    def threads_per_token(self, heads: int) -> int:
        k_threads = heads * self.k.groups * self.k.lanes
        v_threads = heads * self.v.groups * self.v.lanes
        # A multiple of the wider group keeps every group of the next token within one warp.
        return cute.round_up(max(k_threads, v_threads), max(self.k.lanes, self.v.lanes))

    def describe(self, arguments: Mapping[str, Any]) -> Launch:
        params = dict(arguments)
        blocks = params.pop("blocks")
        _, inner, heads, _ = params["k"].shape
        return Launch((blocks, 1, 1), THREADS, {**params, "inner": inner, "heads": heads})

    def run(self, params: Mapping[str, Any]) -> None:
        pdl.let_next_kernel_start()
        pdl.wait_for_inputs()
        _AppendKvThread(self.k, self.v, **params).run()


class _HeadValues(NamedTuple):
    head: Int32  # past the last, in a thread that only the other of K and V needs
    group: ScaleGroup


@dataclass(frozen=True)
class _AppendKvThread:
    k_layout: HeadLayout
    v_layout: HeadLayout
    k: GlobalTensor  # [outer, inner, heads, channels]
    v: GlobalTensor
    k_writer: PartWriter
    v_writer: PartWriter
    slots: GlobalTensor  # [outer, inner]
    pool: SlotPool
    threads: Int32  # that have a token
    threads_per_token: Int32
    inner: Int32
    heads: Int32

    def run(self) -> None:
        # A spare thread loads what the last one does, so that no load waits for a test and every
        # shuffle has its whole warp.
        thread = cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0]
        last_thread = self.threads - 1
        token, thread_in_token = divide(cutlass.min(thread, last_thread), self.threads_per_token)
        index = divide(token, self.inner)
        slot = self.slots.load(index)
        k = self._load(self.k, self.k_layout, index, thread_in_token)
        v = self._load(self.v, self.v_layout, index, thread_in_token)

        row = self.pool.row_of(slot)
        has_token = thread < self.threads
        k_row = row.of_head(k.head, exists=has_token & (k.head < self.heads))
        v_row = row.of_head(v.head, exists=has_token & (v.head < self.heads))
        k_scales = self._load_scales(self.k_writer, k, k_row)
        v_scales = self._load_scales(self.v_writer, v, v_row)
        self.k_writer.write([self.k_layout.element], k_row, k.group, k_scales)
        self.v_writer.write([self.v_layout.element], v_row, v.group, v_scales)

    def _load_scales(self, writer: PartWriter, own: _HeadValues, row: CacheRow) -> LoadedScales:
        """Scales that all rows share are loaded beside the slot, and not after it."""
        if writer.group_scales is None or writer.largest is not None:
            return writer.load_scales(own.group, row)
        page_stride, row_stride = writer.group_scales.values.strides[:2]
        are_shared = (page_stride == 0) & (row_stride == 0)
        any_row = CacheRow(are_shared & (own.head < self.heads), (Int32(0), Int32(0), own.head))
        shared = writer.load_scales(own.group, any_row)
        its_own = writer.load_scales(own.group, row._replace(is_kept=row.is_kept & ~are_shared))
        scale = Float32(select_(are_shared, shared[0][0], its_own[0][0]))
        return [[scale] * len(run) for run in its_own]

    def _load(
        self,
        new: GlobalTensor,
        layout: HeadLayout,
        index: tuple[Int32, Int32],
        thread_in_token: Int32,
    ) -> _HeadValues:
        group_in_token, lane = divide(thread_in_token, layout.lanes)
        head, number = divide(group_in_token, layout.groups)
        source = (*index, cutlass.min(head, self.heads - 1))
        first_channel = number * layout.group_width
        runs = []
        for i in range(layout.thread_loads):
            offset = (i * layout.lanes + lane) * LOAD_CHANNELS
            # A load past the group repeats its end, which leaves the amax as it is.
            channel = first_channel + cutlass.min(offset, layout.group_width - LOAD_CHANNELS)
            values = new.load((*source, channel), LOAD_CHANNELS)
            runs.append(ChannelRun(values, channel, exists=offset < layout.group_width))
        return _HeadValues(head, ScaleGroup(runs, number, layout.lanes, lane))


def prepare(executor: Executor, call: AppendKvCall) -> list[Start]:
    if call.slots.numel() == 0 or call.k.cache.numel() == 0:
        return []
    if call.k.block_scales is not None:
        return append_nvfp4.prepare(executor, call)
    kernel = AppendKv(_layout_of(call.k), _layout_of(call.v))
    threads_per_token = kernel.threads_per_token(heads=call.k.cache.shape[2])
    threads = call.slots.numel() * threads_per_token
    start = executor.prepare(
        kernel,
        k=call.k.new,
        v=call.v.new,
        k_writer=_writer_of(executor, call.k, kernel.k),
        v_writer=_writer_of(executor, call.v, kernel.v),
        slots=call.slots,
        pool=SlotPool.of(call.k.cache),
        threads=threads,
        threads_per_token=threads_per_token,
        blocks=cute.ceil_div(threads, THREADS),
    )
    return [start]


def _layout_of(rows: NewRows) -> HeadLayout:
    groups = 1 if rows.scale is None else rows.scale.shape[3]
    width = rows.new.shape[3] // groups
    if width % LOAD_CHANNELS or width > MAX_GROUP_WIDTH:
        raise ValueError(
            f"{rows.name} has {width} channels to a scale; the kernel needs a multiple of "
            f"{LOAD_CHANNELS}, up to {MAX_GROUP_WIDTH}"
        )
    return HeadLayout(ELEMENTS[rows.cache.dtype], groups, width)


def _writer_of(executor: Executor, rows: NewRows, layout: HeadLayout) -> PartWriter:
    writer = PartWriter.for_new_rows(executor, rows, [layout.element])
    # Leave out the code that this kernel cannot need.
    if not layout.element.is_quantised:
        return replace(writer, group_scales=None, largest=None)
    return writer if rows.computes_scale else replace(writer, largest=None)
