"""The epilogue warpgroups. Each takes some of a tile's tokens, and its thread t has key t."""

from cutlass import Float32, Int32

from cute_kernels.kernels.common.indexer.config import HEAD_STEP, TILE_KEYS
from cute_kernels.kernels.common.indexer.cta import Item
from cute_kernels.kernels.common.indexer.scores import relu
from cute_kernels.kernels.sm100.indexer.cta import EPILOGUE_GROUPS, Cta
from cute_kernels.pipelines import floats
from cute_kernels.pipelines.integers import divide
from cute_kernels.pipelines.loops import nonempty_range, plain_range
from cute_kernels.pipelines.memory import WORD_BYTES, load_shared
from cute_kernels.pipelines.roles import group_in_cta, thread_in_group
from cute_kernels.pipelines.sm100 import tmem

_CHAINS = 4  # sums that run side by side: the weights of one load


def sum_heads(cta: Cta, item: Item) -> None:
    key = thread_in_group()
    with cta.weights.wait() as weights:
        for start in nonempty_range(item.start, item.end, TILE_KEYS):
            with cta.scales.wait() as stage:
                scales = cta.key_scales(stage.address, key)
            # The tokens are dealt out across tiles, so that few tokens too reach every warpgroup.
            tile, _ = divide(start, TILE_KEYS)
            first_token = (group_in_cta() - tile * item.tokens) & (EPILOGUE_GROUPS - 1)
            with cta.products.wait() as products:
                for token in plain_range(first_token, item.tokens, EPILOGUE_GROUPS):
                    total = _weighted_sum(cta, products.address, weights.address, token)
                    cta.store_score(item, token, start + key, total, scales)


def _weighted_sum(cta: Cta, products: Int32, weights: Int32, token: Int32) -> Float32:
    sums = [Float32(0)] * _CHAINS
    for first_head in range(0, cta.config.heads, HEAD_STEP):
        column = token * cta.config.heads + first_head
        (loaded,) = tmem.load([products + column], HEAD_STEP)
        values = [relu(value) for value in loaded.to_elements()]
        for i in range(0, HEAD_STEP, _CHAINS):
            factors = load_shared(weights + (column + i) * WORD_BYTES, Float32, _CHAINS)
            sums = floats.multiply_add(values[i : i + _CHAINS], factors.to_elements(), sums)
    even, odd = floats.add(sums[:2], sums[2:])
    return even + odd
