"""Rewrites Q as a high and a low term in bf16, for the few caches that need it.

common/decode/factors.py says which and why. The key converter does this once an item, between the
load of Q and its first product.
"""

from cutlass import BFloat16, Float32, Int32, Vector
from cutlass.cute.arch import WARP_SIZE

from cute_kernels.kernels.common.converter import SwizzledTile
from cute_kernels.kernels.common.factor import largest_scale
from cute_kernels.kernels.common.split_kv import Item
from cute_kernels.kernels.sm100.decode.cta import Cta
from cute_kernels.pipelines import pdl
from cute_kernels.pipelines.convert import pack_in_two
from cute_kernels.pipelines.integers import divide
from cute_kernels.pipelines.loops import after
from cute_kernels.pipelines.memory import element_type, load_shared, store_shared, vector
from cute_kernels.pipelines.quantise import divided
from cute_kernels.pipelines.roles import GROUP_THREADS, thread_in_group
from cute_kernels.pipelines.sm100 import mma

# A thread has the same channels in every row, so it needs only so many ratios. The warpgroup then
# covers 512 channels, which is the widest part.
_THREAD_CHANNELS = 4


def rewrite_query(cta: Cta, item: Item) -> None:
    """Multiply Q by its channels' ratios. The high term replaces it, and the low term follows."""
    if cta.params.follows_prolog is not None:
        pdl.wait_for_inputs()  # the item may have come ahead of it
    # Or the addresses that follow from it would hold registers through all the items.
    thread = after(item.head, thread_in_group())
    # These loads overlap the wait for Q.
    ratios = {name: _own_ratios(cta, thread, name) for name in cta.config.chunked.hi_lo_parts}
    with cta.query.to_pass.wait() as stage:
        query = SwizzledTile(stage.address, mma.SWIZZLE, next_tile_bytes=cta.config.query_box_bytes)
        for part_name, own_ratios in ratios.items():
            _rewrite_part(cta, thread, query, part_name, own_ratios)


def _own_ratios(cta: Cta, thread: Int32, part_name: str) -> Vector:
    """Return the scale of each of this thread's channels, over the part's largest."""
    scales = cta.params.channel_scales.get(part_name)
    if scales is None:
        return vector([Float32(1)] * _THREAD_CHANNELS)
    channels = cta.config.chunked.channels_of(part_name)  # a power of two
    first = (thread * _THREAD_CHANNELS) & (channels - 1)
    largest = largest_scale(scales, channels, lane=thread & (WARP_SIZE - 1))
    return vector([divided(scales.load((first + i,)), largest) for i in range(_THREAD_CHANNELS)])


def _rewrite_part(
    cta: Cta, thread: Int32, query: SwizzledTile, part_name: str, ratios: Vector
) -> None:
    config = cta.config
    part_start = config.chunked.start_of(part_name)
    channels = config.chunked.channels_of(part_name)
    rows_per_pass = GROUP_THREADS * _THREAD_CHANNELS // channels
    own_row, own_channel = divide(thread * _THREAD_CHANNELS, channels)
    for first_row in range(0, config.rows, rows_per_pass):
        address = query.at(own_row + first_row, config.dtype.itemsize * (part_start + own_channel))
        q = load_shared(address, element_type(config.dtype), _THREAD_CHANNELS).to(Float32)
        # bf16 has fp32's range, so no ratio is too small for it.
        high, low = pack_in_two((q * ratios).to_elements(), BFloat16)
        store_shared(address, high)
        store_shared(address + config.low_term_bytes, low)
