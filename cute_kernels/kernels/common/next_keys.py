"""Keeps HBM busy while the prolog ends, with pages that the attention after it will read.

Attention's CTAs each start somewhere else in the requests, and the prolog does not know where. So
it spreads its pages evenly over every request. They are only hints, whatever the table holds.
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Int32, select_
from cutlass.cute.arch import WARP_SIZE

from cute_kernels.kernels.calls import AttentionCall, Paged
from cute_kernels.pipelines.integers import ceil_div, clamp, divide
from cute_kernels.pipelines.loops import plain_range
from cute_kernels.pipelines.memory import SECTOR_BYTES, TensorArgument
from cute_kernels.runtime import memory
from cute_kernels.runtime.executor import Executor

# About what HBM delivers from the up projection's first load to attention's, on each of 128 SMs.
_BYTES_A_CTA = 160 << 10
_NO_PAGE = -1


@dataclass(frozen=True)
class NextKeys:
    """A kernel parameter. With no `pages_a_cta` it does nothing, so one compiled kernel serves."""

    pool: TensorArgument  # [page, byte]
    block_table: TensorArgument  # [request, column]
    lengths: TensorArgument  # [request]
    pages_a_cta: Int32 = 0
    pages: Int32 = 1
    page_size: Int32 = 1
    page_bytes: Int32 = 0  # that are asked for
    requests: Int32 = 1
    columns: Int32 = 1

    @classmethod
    def of(cls, executor: Executor, call: AttentionCall | None) -> "NextKeys":
        source = None if call is None or call.is_empty else call.source
        if not isinstance(source, Paged) or source.block_table is None or source.seq_lens is None:
            return cls(
                pool=executor.empty((1, 1), torch.uint8),
                block_table=executor.empty((1, 1), torch.int32),
                lengths=executor.empty((1,), torch.int32),
            )
        assert call is not None
        pool = call.pool
        page_bytes = min(memory.extent(pool[0]), _BYTES_A_CTA)
        page_stride = pool.stride(0) * pool.itemsize
        requests, columns = source.block_table.shape
        return cls(
            pool=memory.as_bytes(pool).as_strided((len(pool), page_bytes), (page_stride, 1)),
            block_table=_low_words(source.block_table),
            lengths=_low_words(source.seq_lens),
            pages_a_cta=min(_BYTES_A_CTA // page_bytes, WARP_SIZE),
            pages=len(pool),
            page_size=call.page_size,
            page_bytes=page_bytes,
            requests=requests,
            columns=columns,
        )

    def prefetch(self) -> None:
        """Ask L2 for this CTA's share. One warp of each calls this, after its PDL wait."""
        lane_page = self._look_up()
        first_byte = cute.arch.lane_idx() * SECTOR_BYTES
        for lane in plain_range(0, self.pages_a_cta):
            page = cute.arch.shuffle_sync(lane_page, lane)
            end = Int32(select_((page >= 0) & (page < self.pages), self.page_bytes, 0))
            self.pool.part((page,)).prefetch_sectors(first_byte, end, WARP_SIZE * SECTOR_BYTES)

    def _look_up(self) -> Int32:
        """Each lane finds a page. The requests take turns, and each gets as many."""
        lane = cute.arch.lane_idx()
        ctas = cute.arch.grid_dim()[0]
        wanted = lane < self.pages_a_cta
        nth, request = divide(lane * ctas + cute.arch.block_idx()[0], self.requests)
        length = cutlass.max(self.lengths.load_if(wanted, (request,)), 1)
        last_column, _ = divide(length - 1, self.page_size)
        used = clamp(last_column, 0, self.columns - 1) + 1
        each_gets = cutlass.max(ceil_div(ctas * self.pages_a_cta, self.requests), 1)
        column = nth * cutlass.max(divide(used, each_gets)[0], 1)
        wanted &= column < used
        return Int32(select_(wanted, self.block_table.load_if(wanted, (request, column)), _NO_PAGE))


def _low_words(indices: torch.Tensor) -> torch.Tensor:
    """View int32 or int64 values as int32, so that their type compiles nothing."""
    strides = [stride * indices.itemsize // 4 for stride in indices.stride()]
    return memory.as_bytes(indices).view(torch.int32).as_strided(indices.shape, strides)
