"""The epilogue warpgroups, which take the CTA's passes in turn and sum each token's heads."""

from dataclasses import replace
from functools import partial

import cutlass
from cutlass import Float32, Int32

from cute_kernels.kernels.common.indexer.config import HEAD_STEP, TILE_KEYS
from cute_kernels.kernels.common.indexer.cta import Item
from cute_kernels.kernels.common.indexer.heads import BLOCK_HEADS, HeadSum, own_key
from cute_kernels.kernels.sm100.indexer.cta import EPILOGUE_GROUPS, Cta
from cute_kernels.pipelines.integers import ceil_div
from cute_kernels.pipelines.loops import nonempty_range, plain_range
from cute_kernels.pipelines.memory import Registers
from cute_kernels.pipelines.roles import group_in_cta
from cute_kernels.pipelines.sm100 import tmem

_BLOCK_VALUES = 4  # that a lane has of a block of heads, in each half of its warp's keys


def sum_heads(cta: Cta) -> None:
    own = replace(
        cta,
        scales=cta.scales.taking_turns(group_in_cta(), EPILOGUE_GROUPS),
        products=cta.products.taking_turns(group_in_cta(), EPILOGUE_GROUPS),
    )
    own.for_each_item(partial(_take_turns, Registers.holding(group_in_cta())))


def _take_turns(next_pass: Registers, cta: Cta, item: Item) -> None:
    """`next_pass` is this warpgroup's, counted from the item's first."""
    last_half = cta.config.passes(item.tokens) - 1  # 0 or 1
    passes = ceil_div(item.end - item.start, TILE_KEYS) << last_half
    (first,) = next_pass.get()
    next_pass.set((first - passes) & (EPILOGUE_GROUPS - 1))
    # The warpgroups are an even number, so each stays with one half of the tokens.
    first_token = (first & last_half) * cta.config.pass_tokens
    end_token = cutlass.min(first_token + cta.config.pass_tokens, item.tokens)
    key = own_key()

    with cta.weights.wait() as weights:
        for number in plain_range(first, passes, EPILOGUE_GROUPS):
            position = item.start + (number >> last_half) * TILE_KEYS + key
            with cta.scales.wait() as stage:
                scales = cta.key_scales(stage.address, key)
            with cta.products.wait() as products:
                origin = products.address - first_token * cta.config.heads
                for token in nonempty_range(first_token, end_token):
                    total = _weighted_sum(cta, origin, weights.address, token)
                    cta.store_score(item, token, position, total, scales)


def _weighted_sum(cta: Cta, products: Int32, weights: Int32, token: Int32) -> Float32:
    total = HeadSum.of_none()
    for first_head in range(0, cta.config.heads, HEAD_STEP):
        column = token * cta.config.heads + first_head
        halves = [half.to_elements() for half in tmem.load_fragments(products + column, HEAD_STEP)]
        for block in range(HEAD_STEP // BLOCK_HEADS):
            own = slice(block * _BLOCK_VALUES, (block + 1) * _BLOCK_VALUES)
            total.add([*halves[0][own], *halves[1][own]], weights, column + block * BLOCK_HEADS)
    return total.of_own_key()
