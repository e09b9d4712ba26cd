"""The input warps' role, and how those warps share out a tile's tokens."""

from collections.abc import Iterator
from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32

from cute_kernels.kernels.common.gemm.codes import LANES
from cute_kernels.kernels.common.gemm.config import FACTOR_BYTES, GemmConfig, Input
from cute_kernels.kernels.common.gemm.cta import CtaWork, GemmCta
from cute_kernels.kernels.common.gemm.parts import InputContext
from cute_kernels.pipelines import pdl
from cute_kernels.pipelines.barriers import NamedBarrier
from cute_kernels.pipelines.integers import divide
from cute_kernels.pipelines.loops import nonempty_range
from cute_kernels.pipelines.memory import store_shared_if
from cute_kernels.pipelines.roles import GROUP_THREADS, thread_in_group

_INPUT_WARPS = NamedBarrier(2, GROUP_THREADS)  # the epilogue warps have barrier 1


def run_input_stages(cta: GemmCta) -> None:
    has_stage = any(work.product.stage is not None for work in cta.first_item_work(cta.side))
    if has_stage and cta.config.input is not Input.MERGED:
        pdl.wait_for_inputs()
    for work in cta.all_work(cta.side):
        if work.product.stage is not None:
            for _ in work.passes():
                work.product.stage(stage_context(cta, work))
    cta.operator.after_input_stages()


def stage_context(cta: GemmCta, work: CtaWork) -> InputContext:
    return InputContext(
        config=cta.config,
        item=work.item,
        first=work.first_slab,
        end=work.end_slab,
        raw=cta.raw,
        activations=cta.activations,
        factors=cta.factors,
        row_stats=cta.smem["row_stats"],
        scratch=cta.smem["scratch"],
        barrier=_INPUT_WARPS,
        mailboxes=cta.mailboxes,
    )


class TokenColumn(NamedTuple):
    """The token of a run of lanes. Runs past the tile repeat its last, so no lane branches."""

    column: Int32  # that the run writes
    source: Int32  # the column that it reads


def lanes_per_token(config: GemmConfig) -> int:
    """How many lanes work out one token's factor together."""
    # Many tokens want few rounds, but a lone lane's loads would not coalesce.
    # Ahead of dequantised weights the epilogue warps do this, and have results waiting.
    return LANES if config.tokens <= 64 and not config.dequantised else 4


def token_columns(context: InputContext) -> Iterator[TokenColumn]:
    """A run-time loop over the tile, which gives each run of lanes one token a round."""
    lanes = lanes_per_token(context.config)
    for first in nonempty_range(0, context.item.tokens, GROUP_THREADS // lanes):
        run, _ = divide(thread_in_group(), lanes)
        column = first + run
        yield TokenColumn(column, cutlass.min(column, context.item.tokens - 1))


def store_for_token(context: InputContext, table: Int32, column: Int32, value: Float32) -> None:
    """The first lane of a token's run writes table[column] in shared memory."""
    lane_in_run = thread_in_group() & (lanes_per_token(context.config) - 1)
    store_shared_if(lane_in_run == 0, table + column * FACTOR_BYTES, value)
