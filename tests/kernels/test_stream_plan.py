"""The choice of a projection's kernel and tiles. Nothing is compiled."""

import itertools

import pytest
import torch

from cute_kernels.kernels.common.gemm.plan import plan
from cute_kernels.kernels.prepare import BACKENDS
from cute_kernels.runtime.target import ARCHITECTURES, Target
from tests.kernels.cases import also

MODELS = {
    # hidden, rank, heads, nope, value
    "DeepSeek-V2": (5120, 1536, 128, 128, 128),
    "DeepSeek-V3": (7168, 1536, 128, 128, 128),
    "Kimi K2": (7168, 1536, 64, 128, 128),
    "GLM-5": (6144, 2048, 64, 192, 256),
    "the longest query": (1024, 1024, 8, 256, 64),
}
WEIGHTS = [
    # the type, its scales, whether those are powers of two, and the most kernels
    (torch.bfloat16, None, False, 4),
    (torch.int8, torch.ones(1), False, 4),
    (torch.float8_e4m3fn, torch.ones(1, 1), True, 4),
    (torch.float8_e4m3fn, torch.ones(1, 1), False, 5),
]


@pytest.mark.parametrize("hidden, rank, heads, nope, value", MODELS.values(), ids=MODELS)
@pytest.mark.parametrize("shards", [also(1), 8])
def test_every_product_has_few_kernels_which_a_rehearsal_finds(hidden, rank, heads, nope, value, shards):
    heads //= shards
    shapes = {(1, rank + 576, hidden): 0, (heads, nope + 64, rank): nope, (1, hidden, heads * value): 0}
    for (shape, chain), weights, arch in itertools.product(shapes.items(), WEIGHTS, ARCHITECTURES.values()):
        dtype, scales, ue8m0_scales, most = weights
        options = {"chain_depth": chain, "ue8m0_scales": ue8m0_scales}
        arguments = torch.bfloat16, torch.empty(shape, dtype=dtype, device="meta"), scales
        target = Target(arch, 148)
        gemm = BACKENDS[target.backend].gemm
        rehearsed, others = (
            {plan(gemm, target, (1, tokens), *arguments, **options).config for tokens in counts}
            for counts in (gemm.REHEARSED_TOKENS, (32, 33, 65, 129, 256, 512, 1024, 9999))
        )
        assert others == rehearsed and len(rehearsed) <= most


@pytest.mark.parametrize("heads, tokens, split", [(16, 65, 2), (16, 128, 2), (16, 129, 1), (8, 256, 2), (64, 65, 1)])
def test_few_heads_split_their_depth_while_that_leaves_one_wave(heads, tokens, split):
    weights = torch.empty(heads, 256, 2048, dtype=torch.bfloat16, device="meta")
    target = Target("sm_100a", 148, forces_warp_mma=False)
    chosen = plan(BACKENDS[target.backend].gemm, target, (1, tokens), torch.bfloat16, weights, chain_depth=192)
    assert (chosen.config.split, chosen.schedule.waves) == (split, 1)


@pytest.mark.parametrize("tokens", [257, 320, 513, 769])
def test_a_few_tokens_past_whole_tiles_make_short_items_that_the_pairs_share_evenly(tokens):
    weights = torch.empty(128, 192, 1536, dtype=torch.bfloat16, device="meta")
    target = Target("sm_100a", 148, forces_warp_mma=False)
    schedule = plan(
        BACKENDS[target.backend].gemm, target, (1, tokens), torch.bfloat16, weights, chain_depth=128
    ).schedule
    period = schedule.short_period(sides=2)
    assert period == -(-tokens // 256)
    turns = [range(first, schedule.items, schedule.clusters) for first in range(schedule.clusters)]
    assert max(sum((item + 1) % period > 0 for item in items) for items in turns) == period - 1
