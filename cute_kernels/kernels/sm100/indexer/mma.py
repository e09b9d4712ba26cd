"""The warp that issues the MMAs."""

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
    with cta.queries.wait() as queries:
        q = mma.KMajor(queries.address, next_tile_bytes=config.columns * SWIZZLE)
        for _ in nonempty_range(item.start, item.end, TILE_KEYS):
            with (cta.keys or cta.raw_keys).wait() as keys, cta.products.acquire() as products:
                k = mma.InTmem(keys.address) if config.is_4_bit else mma.KMajor(keys.address)
                mma.multiply(products.address, k, q, dtype, TILE_KEYS, columns, False, depth=depth)
