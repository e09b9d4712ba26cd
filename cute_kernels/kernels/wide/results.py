"""The wide kernel's epilogue: the accumulator goes to the caller's tensor, or to a partial result of the same type."""

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, select_

from cute_kernels.kernels.row_softmax import times
from cute_kernels.kernels.split_kv import Item
from cute_kernels.kernels.wide.config import OUTPUT_COLUMNS, SOFTMAX_GROUPS
from pipelines import tmem
from pipelines.memory import SECTOR_BYTES, GlobalTensor, vector
from pipelines.roles import thread_in_group

_SHARE = OUTPUT_COLUMNS // SOFTMAX_GROUPS
_COLUMNS = 64


@cute.jit
def store_row(cta: cutlass.Constexpr, item: cutlass.Constexpr, group: Int32, factor: Float32, lse: Float32) -> None:
    """Each of a row's four threads has a quarter of its channels."""
    p, row = cta.p, cta.row(thread_in_group())
    (index, exists), part, splits = p.schedule.row(item, row), p.schedule.part(item, row), p.schedule.splits
    channel = (thread_in_group() >> 6) * OUTPUT_COLUMNS + group * _SHARE
    own_lse = _either(item, p.lse.part(index), splits.lse.part(part))
    out = _either(item, p.out.part(index), splits.values.part(part)).moved(2 * channel)
    if exists & (channel == 0):
        own_lse.store((0,), lse)
    for first in cutlass.range(0, _SHARE, _COLUMNS, unroll=1):
        (values,) = tmem.load([cta.columns["output"] + group * _SHARE + first], _COLUMNS)
        if cutlass.const_expr("latent" in p.channel_scales):
            values = values * vector([p.channel_scales["latent"].load((channel + first + i,)) for i in range(_COLUMNS)])
        if exists:
            rounded = times(values, factor).to(out.dtype).bitcast(Int32)
            # An item without keys never wrote its accumulator, so a product with zero would not do.
            words = [Int32(select_(factor == 0, 0, word)) for word in rounded.to_elements()]
            if out.address & (SECTOR_BYTES - 1) == 0:
                for i in cutlass.range_constexpr(0, len(words), 8):
                    out.store_sector((first + 2 * i,), vector(words[i : i + 8]))
            else:
                for i in cutlass.range_constexpr(0, len(words), 4):
                    out.store((first + 2 * i,), vector(words[i : i + 4]).bitcast(out.dtype))


def _either(item: Item, whole: GlobalTensor, partial: GlobalTensor) -> GlobalTensor:
    return GlobalTensor(whole.dtype, Int64(select_(item.is_whole, whole.address, partial.address)), (Int64(1),))
