"""Larger calls, for the branches that the workloads leave one-sided. Mutation has no need of them."""

from functools import partial
from typing import Any

import torch

from scripts.workloads import Workload, attention, indexer, projections, simt

_BLOCKS = {"weights": "fp8-blocks"}
_FP16 = {"dtype": torch.float16}
_LONG_RANK = 8448  # twice round the loops over a token's partial sums, and over its `cq`
_MANY_TOKENS = [*[0] * 130, 300, 0, 700]  # counts for two rounds of the search
_V4, _V41 = ("fp8_ds_v4", "fp8_ds_v4"), ("mxfp8_ds_v41", "nvfp4_ds_v41")
_IN_A_LAYER: dict[str, Any] = {"run": attention.before_weights}

_BEFORE_ATTENTION = {"run": projections.before_attention}
# Split requests among the first, the second and the third 128 of the workers.
_FAR_APART = [5800, *[0] * 100, 300, *[0] * 130, 300, *[0] * 10]

_output = partial(projections.output, value=128, hidden=136)
_prolog = partial(projections.prolog, hidden=64)
_two_pools = partial(attention.two_pools, counts=_MANY_TOKENS, extra_counts=_MANY_TOKENS[::-1], **_IN_A_LAYER)

RARE_PATHS = (
    # More slabs than the weight loader's lead.
    Workload("deep int8 output", 1, partial(_output, 2, heads=24, stored=torch.int8, **_FP16)),
    Workload("deep output in blocks", 1, partial(_output, 2, heads=23, stored=torch.float8_e4m3fn)),
    Workload("deep fp16 output in blocks", 1, partial(_output, 2, heads=24, stored=torch.float8_e4m3fn, **_FP16)),
    # Long queries, and more warps than tokens.
    Workload("long query on a pair", 2, partial(_prolog, 257, rank=_LONG_RANK, heads=2)),
    Workload("idle warps on pairs", 72, partial(_prolog, 257, rank=64, heads=70)),
    Workload("long query in blocks", 1, partial(_prolog, 33, rank=_LONG_RANK, heads=1, **_BLOCKS)),
    Workload("idle warps in blocks", 2, partial(_prolog, 1, rank=192, heads=2, **_BLOCKS, **_BEFORE_ATTENTION)),
    Workload("idle warps on a cluster", 4, partial(_prolog, 1, rank=3584, heads=5, **_BLOCKS, **_BEFORE_ATTENTION)),
    Workload("many tokens in blocks on a cluster", 4, partial(_prolog, 31, rank=3584, heads=5, **_BLOCKS)),
    Workload("long fp16 query in blocks", 2, partial(_prolog, 257, rank=_LONG_RANK, heads=2, **_BLOCKS, **_FP16)),
    Workload("long int8 query", 1, partial(_prolog, 130, rank=_LONG_RANK, heads=1, weights="int8")),
    Workload("long query, quantised early", 2, partial(_prolog, 290, rank=3264, heads=4, **_BLOCKS)),
    Workload("short query, quantised early", 2, partial(_prolog, 261, hidden=2704, rank=192, heads=4, **_BLOCKS)),
    Workload("long query over two whole SMs", 8, partial(_prolog, 127, rank=_LONG_RANK, heads=1)),
    Workload("many heads over two whole SMs", 40, partial(_prolog, 35, rank=2048, heads=5)),
    Workload("long query beside the indexer's", 1, partial(projections.indexed_prolog, 40, 64, _LONG_RANK, heads=1)),
    Workload("idle warps beside the indexer's", 2, partial(projections.indexed_prolog, 1, 64, 128, heads=2)),
    Workload("index prolog with bf16 tables", 1, partial(projections.index_prolog, torch.bfloat16)),
    # Each CTA of a cluster has a token, or just one has two.
    Workload("GLM with a token a CTA", 8, partial(projections.glm, 8, 1024, False, cached=True)),
    Workload("GLM with nine tokens", 8, partial(projections.glm, 9, 1024, False, cached=True)),
    Workload("GLM with a whole tile", 8, partial(projections.glm, 32, 2560, False)),
    Workload("sparse decode in a layer", 3, partial(attention.sparse, _MANY_TOKENS, heads=32, **_IN_A_LAYER)),
    Workload("two pools in a layer", 3, partial(_two_pools, _V4, 16)),
    Workload("64 rows on two pools in a layer", 3, partial(_two_pools, _V41, 72)),
    Workload("a cluster in a layer", 8, partial(attention.sparse_in_clusters, [250], heads=19, **_IN_A_LAYER)),
    Workload("large clusters", 14, partial(attention.sparse_in_clusters, [760], heads=19)),
    Workload("a cluster without counts", 4, attention.sparse_without_counts),
    # Batches that are not ragged, and leave CTAs without work.
    Workload("dense e4m3 decode", 9, partial(attention.decode, 8, [600, 3], torch.float8_e4m3fn, "fp8")),
    Workload("dense 32-row decode", 12, partial(attention.decode, 24, [600, 3], torch.float16)),
    Workload("dense 64-row decode", 12, partial(attention.decode, 33, [600, 3], torch.bfloat16, "fp8")),
    Workload("dense GQA decode", 20, partial(attention.gqa_decode, 6, [600, 3], 2)),
    Workload("dense twins", 20, partial(attention.gqa_decode, 6, [600, 3], 2, dim=64)),
    Workload("dense NVFP4 decode", 20, partial(attention.nvfp4, "decode", 2, [600, 3])),
    Workload("dense NVFP4 prefill", 4, partial(attention.nvfp4, "prefill", 2, [600, 3])),
    Workload("unsplit NVFP4 decode", 2, partial(attention.nvfp4, "decode", [5, 1], [600, 3], batch_invariant=True)),
    Workload("twins of many requests", 2, partial(attention.gqa_decode, 6, [*[0] * 130, 420], [*[0] * 130, 1], dim=64)),
    Workload("splits far apart", 400, partial(projections.decode_and_project, _FAR_APART, 2)),
    Workload("many splits of two tokens", 80, partial(projections.decode_and_project, [5800, *[0] * 24], 2)),
    Workload(
        "select from half a million",
        16,
        partial(indexer.select_on_clusters, [530_000], levels=2**20),
        calls_operators=False,
    ),
    Workload("append NaN", 1, partial(simt.append_whole_rows, torch.nan)),
)
