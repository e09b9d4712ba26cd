"""Small calls that between them launch every kernel, wrap every ring and give each CTA several items.

`make mutate` and `make verify` work on these, and a test fails if a kernel is missing from them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from scripts.workloads import attention, indexer, projections, simt


@dataclass(frozen=True)
class Workload:
    name: str
    sms: int
    call: Callable[[], object]
    arch: str = "sm_100a"
    full: bool = False  # whether its tests are left to `make test-full`
    calls_operators: bool = True  # or else it launches a kernel by itself


_SHORT, _LONG = [900, 0, 130, 1, 0, 0, 0], [4100, 300]  # more items than their ring holds; 17 parts and 2
_MIXED = [768, 650, 520, 0, 1, 300, *[0] * 7]  # on two SMs: one split, and more items than their ring holds


_PREFILLS: dict[str, tuple[int, dict[str, Any]]] = {
    "on one pair": (2, {"tokens": [260, 2, 1, 1], "lengths": [520, 30, 0, 0], "causal": True, "window": 200}),
    "of 129 requests": (4, {"tokens": [1, 1, *[0] * 126, 2], "lengths": [500, *[9] * 128], "softcap": 30.0}),
    "with a negative scale": (4, {"tokens": [2, *[0] * 32], "lengths": [9] * 33, "softmax_scale": -0.1, "gap": 8}),
}

_E4M3 = torch.float8_e4m3fn
_BLOCKS = partial(projections.prolog, weights="fp8-blocks")
_ON_ONE_CLUSTER = partial(projections.prolog, run=projections.on_one_cluster)
_FP16_PROMPT = partial(_BLOCKS, tokens=257, hidden=528, rank=320, heads=3, dtype=torch.float16)
_FP16_BLOCKS = partial(projections.output, value=128, hidden=392, stored=_E4M3, dtype=torch.float16)
_FP16_INT8 = partial(projections.output, stored=torch.int8, dtype=torch.float16)  # bf16 would dequantise them
_INT8 = partial(projections.output, value=128, stored=torch.int8)

# Tokens and lengths for more items, tiles and passes than their rings hold, and a row that is not scored.
_INDEXED = ([7, 1, 1, 2, *[1] * 7], [1300, 9, 2200, 130, *[41] * 7])

_V4, _V41 = ("fp8_ds_v4", "fp8_ds_v4"), ("mxfp8_ds_v41", "nvfp4_ds_v41")
_POOL_COUNTS = ([520, 0, 3, 128, 300, 0, 760, 200], [650, 300, 0, 1, 130, 0, 520, 380])
_NVFP4_BATCH = ([2, 1, 3, 0, 4, 4, 1, 1, 1], [2100, 0, 130, 5, 300, 400, 600, 700, 1])  # tokens and lengths

# These cost `make test` too long, and its other tests launch most of their kernels.
_FULL_WORKLOADS: tuple[tuple[str, int, Callable[[], object]], ...] = (
    ("fp16 output in blocks", 1, partial(_FP16_BLOCKS, 18, heads=5)),
    ("fp16 output in blocks, two tokens", 1, partial(_FP16_BLOCKS, 2, heads=4)),
    ("output in blocks on a pair", 2, partial(projections.output, 98, heads=9, value=128, hidden=1160, stored=_E4M3)),
    ("prolog in blocks", 1, partial(_BLOCKS, tokens=18, hidden=2192, rank=448, heads=3)),
    ("long query in blocks", 1, partial(_BLOCKS, tokens=2, hidden=128, rank=2304, heads=3)),
    ("prolog in blocks on a cluster", 4, partial(_BLOCKS, tokens=18, hidden=128, rank=3584, heads=5)),
    ("prolog in blocks on a pair", 2, partial(_FP16_PROMPT, any_scale=True)),
    ("prolog with block-scaled MMAs", 2, partial(_FP16_PROMPT, hidden=1168)),
    ("output with block-scaled MMAs", 2, partial(_FP16_BLOCKS, 258, heads=9, hidden=528)),
    ("dequantised int8 output", 1, partial(_INT8, 40, heads=5, hidden=392)),
    ("dequantised int8 output of two tokens", 1, partial(_INT8, 2, heads=1, hidden=392)),
    ("dequantised int8 prolog of a long tile", 1, partial(projections.prolog, 130, 656, 448, 3, weights="int8")),
    ("prolog of heads split over two whole SMs", 24, partial(_ON_ONE_CLUSTER, 100, hidden=328, rank=2112, heads=3)),
    ("decode and output", 27, partial(projections.decode_and_project, [7000, 3, 300], 1)),
    ("decode and output of one token", 2, partial(projections.decode_and_project, [300], 1)),
    ("decode and output of long tiles", 2, partial(projections.decode_and_project, [*[2] * 15, 900, *[2] * 15], 2)),
    ("layer", 12, projections.layer),
    ("decode in a layer", 5, partial(attention.decode_in_a_layer, 8, torch.bfloat16, "fp8_ds_mla")),
    ("32-row decode in a layer", 5, partial(attention.decode_in_a_layer, 24, torch.float16, "fp8_ds_mla")),
    ("64-row decode in a layer", 5, partial(attention.decode_in_a_layer, 40, torch.bfloat16, "fp8")),
    ("e4m3 decode in a layer", 5, partial(attention.decode_in_a_layer, 8, _E4M3, "fp8")),
    ("32-row decode with idle CTAs", 16, partial(attention.decode_in_a_layer, 24, torch.float16, "fp8_ds_mla")),
    ("64-row decode with idle CTAs", 16, partial(attention.decode_in_a_layer, 40, torch.bfloat16, "fp8")),
    ("e4m3 decode with idle CTAs", 16, partial(attention.decode_in_a_layer, 8, _E4M3, "fp8")),
    ("select on one SM", 1, partial(indexer.select, "fp8", *_INDEXED)),
    ("select on three SMs", 3, partial(indexer.select, "fp8", [1, *[0] * 33, 17], [3200, *[0] * 33, 135])),
    ("select a tile on each SM", 5, partial(indexer.select, "fp8", [9, 1], [129, 9])),
    ("select in 4 bits", 1, partial(indexer.select, "mxfp4", *_INDEXED)),
    ("select in 4 bits on seven SMs", 7, partial(indexer.select, "mxfp4", [1, *[0] * 33, 5], [200, *[0] * 33, 129])),
    ("select among ties", 1, indexer.select_among_ties),
    ("select with no scorer", 1, indexer.select_short_rows),
    ("sparse decode of one wave", 2, partial(attention.sparse_in_clusters, [1900, 0])),
    ("sparse decode in clusters of two", 4, partial(attention.sparse_in_clusters, [250, 100])),
    ("sparse decode in a cluster of five", 8, partial(attention.sparse_in_clusters, [600])),
    ("prolog that quantises early", 2, partial(_BLOCKS, tokens=290, hidden=528, rank=320, heads=5)),
    ("score on one SM", 1, partial(indexer.score, *_INDEXED)),
    ("score on three SMs", 3, partial(indexer.score, [1, 33], [3200, 135])),
    ("prolog beside the indexer's", 1, partial(projections.indexed_prolog, 40, hidden=1352, rank=1288, heads=5)),
    ("output with the weights on M", 4, partial(projections.output, 290, heads=7, value=128, hidden=1024)),
    ("index prolog", 1, projections.index_prolog),
    (
        "twins on one SM",
        1,
        partial(attention.gqa_decode, 6, [5100, *_SHORT[1:]], [2, 1, 3, 0, 4, 4, 0], dim=64, softcap=30.0),
    ),
    ("twins in splits", 4, partial(attention.gqa_decode, 6, [900, 300], [1, 1], dim=64)),
    ("64-row decode on one SM", 1, partial(attention.decode, 40, [1200, *_SHORT[1:]], torch.bfloat16, "fp8")),
    ("64-row decode, a set at a time", 1, attention.decode_in_two_row_sets),
    ("64-row decode in splits", 5, partial(attention.decode, 40, [900, 300], torch.bfloat16, "fp8")),
    *(
        (f"e4m3 prefill {name}", sms, partial(attention.prefill, 64, _E4M3, dtype=_E4M3, **options))
        for name, (sms, options) in _PREFILLS.items()
    ),
    ("two pools on one SM", 1, partial(attention.two_pools, _V4, 8, *_POOL_COUNTS)),
    ("two pools in splits", 7, partial(attention.two_pools, _V4, 8, [*[0] * 33, 300], [*[0] * 33, 700])),
    ("64 rows on two pools", 2, partial(attention.two_pools, _V41, 40, *_POOL_COUNTS)),
    ("64 rows on two pools, in splits", 7, partial(attention.two_pools, _V41, 40, [*[0] * 33, 300], [*[0] * 33, 700])),
    ("NVFP4 decode on one SM", 1, partial(attention.nvfp4, "decode", *_NVFP4_BATCH, causal=True, softcap=30.0)),
    ("NVFP4 decode in splits", 8, partial(attention.nvfp4, "decode", [0] * 130 + [1, 1], [0] * 130 + [900, 300])),
    *(
        (f"NVFP4 prefill {name}", sms, partial(attention.nvfp4, "prefill", **each))
        for name, (sms, each) in _PREFILLS.items()
    ),
    ("NVFP4 prefill in splits", 8, partial(attention.nvfp4, None, [140], [1930])),
    ("e4m3 prefill in splits", 8, partial(attention.prefill, 64, _E4M3, [140], [1930], dtype=_E4M3, kernel=None)),
)

WORKLOADS = (
    Workload("merge two states", 1, simt.merge_states),
    Workload("copy through a ring", 1, simt.copy_and_merge),
    Workload("normalise and stage", 1, projections.normalise_stage_and_merge),
    Workload("append to an e4m3 cache", 1, partial(simt.append, torch.float8_e4m3fn, 128)),
    Workload("append to MLA caches", 1, simt.append_mla),
    Workload("append rows with no rotary part", 1, simt.append_whole_rows, full=True),
    Workload("append to NVFP4 caches", 1, simt.append_nvfp4),
    Workload("append to an int8 cache", 1, partial(simt.append, torch.int8, 192)),
    Workload("output on one SM", 1, partial(projections.output, tokens=18, heads=3, value=128, hidden=520)),
    Workload("int8 output on one SM", 1, partial(_FP16_INT8, 18, heads=3, value=256, hidden=768)),
    Workload("int8 output of two tokens", 1, partial(_FP16_INT8, 2, heads=129, value=16, hidden=256)),
    Workload("int8 output of many tokens", 1, partial(_FP16_INT8, 34, heads=33, value=128, hidden=264)),
    Workload("int8 output in many tiles", 1, partial(_FP16_INT8, 34, heads=1, value=128, hidden=1032)),
    Workload("int8 output of one slab", 1, partial(_FP16_INT8, 10, heads=1, value=128, hidden=392)),
    Workload("one slab and two tokens", 1, partial(_FP16_INT8, 2, heads=1, value=128, hidden=392)),
    Workload(
        "output in blocks",
        1,
        partial(projections.output, 18, heads=3, value=128, hidden=392, stored=torch.float8_e4m3fn),
    ),
    Workload(
        "output in blocks, two tokens",
        1,
        partial(projections.output, 2, 4, 128, hidden=392, stored=torch.float8_e4m3fn),
    ),
    Workload("prolog on one SM", 1, partial(projections.prolog, tokens=18, hidden=328, rank=168, heads=5)),
    Workload("prolog of a long query", 1, partial(projections.prolog, tokens=2, hidden=64, rank=3600, heads=1)),
    Workload("prolog on a cluster", 4, partial(projections.prolog, tokens=18, hidden=64, rank=5000, heads=5)),
    Workload("long query on a cluster", 4, partial(projections.prolog, tokens=2, hidden=64, rank=3600, heads=1)),
    Workload("prolog on a pair", 2, partial(projections.prolog, tokens=257, hidden=320, rank=272, heads=3)),
    Workload("GLM in one launch", 8, partial(projections.glm, 10, 4224, False, cached=True, heads=6)),
    Workload("GLM in one launch, with one slab a CTA", 8, partial(projections.glm, 1, 1024, False)),
    Workload("GLM in one launch, with two or three slabs", 8, partial(projections.glm, 1, 2560, False, heads=6)),
    Workload("GLM in one launch, with mailboxes used twice", 8, partial(projections.glm, 18, 1024, False)),
    Workload("GLM in one launch and one wave", 32, partial(projections.glm, 1, 4224, False)),
    Workload("GLM in two launches and one wave", 3, partial(projections.glm, 1, 896, True)),
    Workload("GLM in two launches", 1, partial(projections.glm, 18, 896, True, cached=True, heads=6)),
    Workload("decode on one SM", 1, partial(attention.decode, 8, _SHORT, torch.bfloat16)),
    Workload("decode in splits", 19, partial(attention.decode, 8, _LONG, torch.bfloat16)),
    Workload("e4m3 decode", 2, partial(attention.e4m3_decode, _MIXED)),
    Workload("sparse int8 decode", 2, partial(attention.sparse, _MIXED)),
    Workload("32-row decode on one SM", 1, partial(attention.decode, 24, _SHORT, torch.float16)),
    Workload("32-row decode in splits", 19, partial(attention.decode, 24, _LONG, torch.float16)),
    Workload(
        "GQA decode on one SM",
        1,
        partial(attention.gqa_decode, 6, [5100, *_SHORT[1:]], [2, 1, 3, 0, 4, 4, 0], softcap=30.0),
    ),
    *(
        Workload(
            f"wide {format} decode {name}", sms, partial(attention.wide_decode, format, dtype, lengths, tokens, gap)
        )
        for format, dtype, keys in (("fp8_ds_mla", torch.bfloat16, 64), ("fp8", torch.float8_e4m3fn, 128))
        for name, sms, lengths, tokens, gap in (
            ("on one pair", 2, [9 * keys + 1, 0, 1, 7 * keys + 5, 0], [3, 2, 4, 1, 1], 8),
            ("in splits", 10, [0] * 130 + [600], [0] * 130 + [3], 0),
        )
    ),
    Workload(
        "wide decode with split tiles",
        2,
        partial(
            attention.wide_decode,
            "fp8_ds_mla",
            torch.bfloat16,
            [705, 70],
            [3, 1],
            0,
            uneven_pages=(0, 1, 4, 5, 6, 9, 11),
        ),
    ),
    Workload("GQA decode in splits", 8, partial(attention.gqa_decode, 16, [0] * 130 + [900, 300], [0] * 130 + [1, 1])),
    *(
        Workload(f"{kind} prefill {name}", sms, partial(attention.prefill, dim, stored, dtype=dtype, **options))
        for kind, dim, stored, dtype, split_sms, tokens in (  # tokens for one item, and too many for the decode kernel
            ("16-bit", 64, torch.bfloat16, torch.bfloat16, 8, 140),
            ("fp16", 64, torch.int8, torch.float16, 8, 140),
            ("int8", 256, torch.int8, torch.bfloat16, 4, 52),
            ("folded", 512, torch.int8, torch.bfloat16, 4, 40),
        )
        for name, (sms, options) in (
            *_PREFILLS.items(),
            ("in splits", (split_sms, {"tokens": [tokens], "lengths": [1930], "kernel": None})),
        )
    ),
    *(Workload(*each, full=True) for each in _FULL_WORKLOADS),
    *(
        Workload(name, 16, partial(indexer.select_on_clusters, lengths, levels), full=True, calls_operators=False)
        for name, lengths, levels in (
            ("select on clusters", [900, 30_000, 5], 2**20),
            ("select among ties on a cluster", [1500, 197_000], 8),
        )
    ),
)

_FEW_KEYS = [450, 0, 70, 1, *[0] * 11]  # on two CTAs: one split, and more items than their ring holds
_GQA = partial(attention.gqa_decode, 24, [1100, 9, 130, 520, 200, 300, *[0] * 8], [2, 1, 3, *[1] * 11], softcap=30.0)
_ONE_OF_EACH = ("decode", "int8 output", "prolog", "GLM in one launch")  # of its kernels, for `make test`

# The back end on `mma.sync`. Only Hopper copies sparse rows, widens e4m3 and runs two CTAs an SM.
WARP_MMA_WORKLOADS = tuple(
    Workload(f"{name} on {arch}", sms, call, arch, full=name not in _ONE_OF_EACH)
    for arch, name, sms, call in (
        ("sm_90a", "decode", 1, partial(attention.decode, 8, _FEW_KEYS, torch.bfloat16)),
        ("sm_90a", "sparse int8 decode", 1, partial(attention.sparse, _FEW_KEYS)),
        ("sm_120a", "sparse int8 decode", 2, partial(attention.sparse, _FEW_KEYS)),
        ("sm_90a", "two pools", 1, partial(attention.two_pools, ("fp8_ds_v4", "nvfp4_ds_v41"), 8, *_POOL_COUNTS)),
        ("sm_120a", "NVFP4 decode", 2, partial(attention.nvfp4, "decode", *_NVFP4_BATCH, causal=True)),
        ("sm_120a", "32-row GQA decode", 2, _GQA),
        (
            "sm_90a",
            "16-bit prompt",
            1,
            partial(attention.prefill, 256, torch.bfloat16, [40, 2, *[1] * 9], [200, 70, *[9] * 9]),
        ),
        (
            "sm_90a",
            "int8 output",
            1,
            partial(projections.output, 18, heads=3, value=256, hidden=768, stored=torch.int8),
        ),
        (
            "sm_90a",
            "int8 output of two tokens",
            1,
            partial(projections.output, 2, 18, value=128, hidden=256, stored=torch.int8),
        ),
        (
            "sm_90a",
            "int8 output of one slab",
            1,
            partial(projections.output, 10, 1, value=128, hidden=904, stored=torch.int8),
        ),
        (
            "sm_90a",
            "one slab and two tokens",
            1,
            partial(projections.output, 2, 1, value=128, hidden=904, stored=torch.int8),
        ),
        (
            "sm_90a",
            "output in blocks",
            1,
            partial(projections.output, 18, heads=4, value=128, hidden=392, stored=_E4M3),
        ),
        (
            "sm_90a",
            "two tokens in blocks",
            1,
            partial(projections.output, 2, heads=4, value=128, hidden=392, stored=_E4M3),
        ),
        (
            "sm_120a",
            "output of many tokens",
            1,
            partial(projections.output, 66, heads=3, value=128, hidden=264, stored=_E4M3),
        ),
        ("sm_90a", "select", 1, partial(indexer.select, "fp8", *_INDEXED)),
        ("sm_90a", "select among ties", 1, indexer.select_among_ties),
        ("sm_90a", "select with no scorer", 1, indexer.select_short_rows),
        ("sm_90a", "select in 4 bits", 1, partial(indexer.select, "mxfp4", *_INDEXED)),
        ("sm_90a", "decode and output", 2, partial(projections.decode_and_project, [300], 1)),
        ("sm_90a", "decode and output of a long tile", 2, partial(projections.decode_and_project, [3, 900, 3], 3)),
        ("sm_120a", "prolog", 1, partial(projections.prolog, tokens=18, hidden=328, rank=168, heads=5)),
        ("sm_90a", "one head on a cluster", 2, partial(projections.prolog, tokens=2, hidden=64, rank=1024, heads=1)),
        ("sm_90a", "prolog on a cluster", 2, partial(projections.prolog, tokens=18, hidden=64, rank=3600, heads=3)),
        ("sm_90a", "GLM of one token", 8, partial(projections.glm, 1, 2560, False, heads=9)),
        ("sm_90a", "GLM with mailboxes used twice", 8, partial(projections.glm, 18, 1024, False)),
        ("sm_90a", "GLM in one launch", 8, partial(projections.glm, 10, 4224, False, cached=True, heads=6)),
        ("sm_120a", "GLM in two launches", 1, partial(projections.glm, 18, 896, True, cached=True, heads=6)),
    )
)
ALL_WORKLOADS = (*WORKLOADS, *WARP_MMA_WORKLOADS)
