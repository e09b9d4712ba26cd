"""The warp that issues the MMAs."""

import cutlass
from cutlass import Int32

from cute_kernels.formats import INDEX_CHANNELS
from cute_kernels.kernels.common.indexer.config import SWIZZLE, TILE_KEYS
from cute_kernels.kernels.common.indexer.cta import Item
from cute_kernels.kernels.sm100.indexer.cta import Cta
from cute_kernels.pipelines.loops import nonempty_range
from cute_kernels.pipelines.sm100 import mma


def multiply(cta: Cta, item: Item) -> None:
    """Compute K · Qᵀ for each of the item's tiles."""
    config = cta.config
    dtype = mma.input_type(config.dtype)
    depth = range(INDEX_CHANNELS * config.dtype.itemsize // 2)  # counted in 16-bit values
    columns = item.tokens * config.heads

    def run_pass(k: mma.InTmem | mma.KMajor, queries: Int32, first: Int32) -> None:
        q = mma.KMajor(queries + first * SWIZZLE, next_tile_bytes=config.columns * SWIZZLE)
        n = cutlass.min(columns - first, config.pass_columns)
        with cta.products.acquire() as products:
            mma.multiply(products.address, k, q, dtype, TILE_KEYS, n, False, depth=depth)

    with cta.queries.wait() as queries:
        for _ in nonempty_range(item.start, item.end, TILE_KEYS):
            with (cta.keys or cta.raw_keys).wait() as keys:
                k = mma.InTmem(keys.address) if config.is_4_bit else mma.KMajor(keys.address)
                for first in nonempty_range(0, columns, config.pass_columns):
                    run_pass(k, queries.address, first)
