"""Small calls that between them launch every kernel, wrap every ring and give each CTA several items.

`make mutate` and `make verify` work on these, and a test fails if a kernel is missing from them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import cute_kernels as ck
from cute_kernels.bench.calls import Batch
from cute_kernels.bench.inputs import Inputs
from cute_kernels.bench.layers import GqaLayer, Indexer, MlaLayer
from cute_kernels.bench.ring_copy import ring_copy
from cute_kernels.kernels.calls import CopyCall
from cute_kernels.kernels.common.gemm.norm import Norm
from cute_kernels.kernels.common.indexer.requests import Requests
from cute_kernels.kernels.common.indexer.scores import FAN, Scores, level_start
from cute_kernels.kernels.common.indexer.select import Selector
from cute_kernels.kernels.common.paging import Keys
from cute_kernels.kernels.common.projections.prolog_norm import QueryNorm
from cute_kernels.ops import backend
from cute_kernels.ops.backend import executor_for
from cute_kernels.pipelines.integers import Divisor


@dataclass(frozen=True)
class Workload:
    name: str
    sms: int
    call: Callable[[], object]
    arch: str = "sm_100a"
    full: bool = False  # whether its tests are left to `make test-full`


_SCALE = torch.tensor(0.1)  # as a tensor, so that the softmax has a load ahead of its first item
_SPIKE = 20  # times one key, so that a single warp sees the need to rescale


def _random(*shape: int, dtype: torch.dtype = torch.bfloat16, std: float = 1.0) -> torch.Tensor:
    return Inputs("cpu", dtype, seed=sum(shape)).normal(*shape, std=std)


def _ragged(tokens: int, *row: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    """A slice that cannot be flattened into one dimension of tokens."""
    return _random(2, tokens // 2 + 1, *row, dtype=dtype)[:, 1:]


def _output(
    tokens: int,
    heads: int,
    value: int,
    hidden: int,
    stored: torch.dtype | None = None,
    dtype: torch.dtype = torch.bfloat16,
) -> object:
    """int8 is smoothed and has a scale a column. e4m3 has blocks."""
    format = {None: "16-bit", torch.int8: "int8", torch.float8_e4m3fn: "fp8-blocks"}[stored]
    weights, scales = MlaLayer(hidden, heads=heads, value=value, dtype=dtype, weights=format).output_weights(
        Inputs("cpu")
    )
    scales["smooth_scales"] = _random(heads * value) if stored is torch.int8 else None
    w = ck.MlaOutputWeights.pack(*weights, **scales)
    return ck.mla_output(_ragged(tokens, heads, 512, dtype=dtype), w)


def _prolog(tokens: int, hidden: int, rank: int, heads: int, **layer: Any) -> object:
    """An even number of tokens is ragged."""
    weights, scales = MlaLayer(hidden, rank, heads, **layer).prolog_weights(Inputs("cpu"))
    w = ck.MlaPrologWeights.pack(*weights, **scales)
    x = (_random if tokens % 2 else _ragged)(tokens, hidden, dtype=w.dtype)
    slots, rotary = torch.arange(tokens).view(x.shape[:-1]) - 1, _random(x.shape[-2], 64)
    cache = ck.MlaCache.allocate(20, 16, "fp8_ds_mla")
    return ck.mla_prolog(x, w, rotary, rotary, slots, cache)


_SHORT, _LONG = [900, 0, 130, 1, 0, 0, 0], [4100, 300]  # more items than their ring holds; 17 parts and 2
_MIXED = [768, 650, 520, 0, 1, 300, *[0] * 7]  # on two SMs: one split, and more items than their ring holds


def _mla_cache(format: str, decades: tuple[float, float] = (0, 1.5), **options: Any) -> ck.MlaCache:
    cache = ck.MlaCache.allocate(12, 64, format, **options)
    growth = torch.logspace(*decades, 768)[:, None]  # later keys score higher, so that the softmax rescales
    growth[170] *= _SPIKE
    cache.write(torch.arange(768), _random(768, 512) * growth, _random(768, 64))
    return cache


def _decode(heads: int, lengths: list[int], dtype: torch.dtype, format: str = "fp8_ds_mla") -> object:
    table, seq_lens = torch.arange(80).int().expand(len(lengths), 80), torch.tensor(lengths).int()
    q_nope, q_rope = (_random(len(lengths), 1, heads, width, dtype=dtype) for width in (512, 64))
    return ck.mla_decode(q_nope, q_rope, _mla_cache(format), table, seq_lens, softmax_scale=_SCALE)


def _decode_in_two_row_sets() -> object:
    """In each request one set of rows has no query, so that the other raises its max alone."""
    q_nope, q_rope = (_random(2, 1, 40, width) for width in (512, 64))
    for q in (q_nope, q_rope):
        q[0, :, :32] = q[1, :, 32:] = 0
    table, seq_lens = torch.arange(12).int().expand(2, 12), torch.tensor([768, 768]).int()
    return ck.mla_decode(q_nope, q_rope, _mla_cache("fp8"), table, seq_lens, softmax_scale=_SCALE)


def _decode_and_project(lengths: list[int], tokens: int) -> object:
    """With more SMs than tiles of tokens, so that the last tile is short."""
    layer = MlaLayer(hidden=64, heads=2)
    call = layer.mla_decode_output(Inputs("cpu"), Batch(len(lengths), tokens, max(lengths)))
    return call.with_arguments(seq_lens=torch.tensor(lengths).int())()


def _layer(heads: int, **options: Any) -> object:
    """The first CTA starts in a long request, and the last in an empty one."""
    call = MlaLayer(hidden=64, rank=64, heads=heads, **options).mla_layer(Inputs("cpu"), Batch(3, keys=700))
    cache, pages = call.arguments["cache"], call.arguments["block_table"][0].long()
    cache.write(pages[2::2] * cache.page_size, _SPIKE * _random(len(pages[2::2]), 512), _random(len(pages[2::2]), 64))
    return call.with_arguments(seq_lens=torch.tensor([700, 130, 0]).int())()


def _e4m3_decode(lengths: list[int]) -> object:
    """Ragged queries, after 130 requests that have none. Scores rise and fall."""
    seq_lens = torch.tensor([0] * 130 + lengths).int()
    table = torch.arange(12).roll(4).int().expand(len(seq_lens), 12)
    starts = (torch.arange(len(table) + 1) - 130).clamp_min(0).int()
    q_nope, q_rope = (_random(len(lengths), 8, width, dtype=torch.float8_e4m3fn) for width in (512, 64))
    return ck.mla_decode(
        q_nope, q_rope, _mla_cache("fp8"), table, seq_lens, softmax_scale=_SCALE, cu_seqlens_q=starts, max_seqlen_q=1
    )


def _sparse(counts: list[int]) -> object:
    """On an int8 cache with a scale for each channel. Every seventh index is invalid, and scores rise and fall."""
    scale, rope_scale = (_random(width, dtype=torch.float32, std=0.2) for width in (512, 64))
    slots = torch.arange(768).roll(256).int().masked_fill(torch.arange(768) % 7 == 3, -1).expand(len(counts), 768)
    q_nope, q_rope = (_random(len(counts), 24, width) for width in (512, 64))
    cache = _mla_cache("int8", scale=scale, rope_scale=rope_scale)
    return ck.sparse_mla(q_nope, q_rope, cache, slots, softmax_scale=_SCALE, counts=torch.tensor(counts).int())


def _two_pools(formats: tuple[str, str], heads: int, counts: list[int], extra_counts: list[int]) -> object:
    """Every seventh index is invalid, and scores rise and fall."""
    caches = [ck.MlaCache.allocate(12, 64, format) for format in formats]
    growth = torch.logspace(0, 1.5, 768)[:, None]
    growth[700] *= _SPIKE
    for cache in caches:
        cache.write(torch.arange(768), _random(768, 512) * growth, None)
    slots = torch.arange(768).roll(256).int().masked_fill(torch.arange(768) % 7 == 3, -1).expand(len(counts), 768)
    extra: dict[str, Any] = {
        "extra_cache": caches[1],
        "extra_indices": slots,
        "extra_counts": torch.tensor(extra_counts).int(),
    }
    q = _random(len(counts), heads, 512)
    q[0, 32:] = q[-1, :32] = 0  # so that each set of 32 rows raises its max alone
    return ck.sparse_mla(q, None, caches[0], slots, softmax_scale=_SCALE, counts=torch.tensor(counts).int(), **extra)


def _sparse_in_clusters(counts: list[int]) -> object:
    """Few enough tokens for one wave. A CTA has one item, so only long ones take its rings round."""
    slots = (torch.arange(max(counts)) + 256).remainder(768).int().expand(len(counts), -1)
    q_nope, q_rope = (_random(len(counts), 7, width) for width in (512, 64))
    cache = _mla_cache("fp8")
    return ck.sparse_mla(q_nope, q_rope, cache, slots, softmax_scale=_SCALE, counts=torch.tensor(counts).int())


def _nvfp4(kernel: str | None, tokens: list[int], lengths: list[int], gap: int = 0, **options: Any) -> object:
    """With e4m3 queries, which a launch of its own widens."""
    views = ck.nvfp4_views(torch.zeros(48, 2, 16, 72, dtype=torch.uint8), interleaved_v_scales=True)
    for codes in (views.k, views.v):
        codes.copy_(_random(*codes.shape, dtype=torch.float8_e4m3fn).view(torch.uint8))
    for scales in (views.k_block_scale, views.v_block_scale):
        growth = torch.logspace(-1, 1, 48).view(48, *[1] * (scales.ndim - 1))  # so that the softmax rescales
        scales.copy_((_random(*scales.shape) * growth).to(torch.float8_e4m3fn).view(torch.uint8))
    return ck.attention(
        _random(sum(tokens), 2, 128, dtype=torch.float8_e4m3fn),
        **views._asdict(),
        block_table=(torch.arange(320, dtype=torch.int32) % 48).expand(len(lengths), 320),
        seq_lens=torch.tensor(lengths, dtype=torch.int32),
        cu_seqlens_q=torch.tensor([0, *tokens], dtype=torch.int32).cumsum(0, dtype=torch.int32),
        max_seqlen_q=max(tokens),
        kernel=kernel,
        out=torch.zeros(sum(tokens), 2, 128 + gap, dtype=torch.bfloat16)[..., :128],
        **options,
    )


def _wide_decode(
    format: str, dtype: torch.dtype, lengths: list[int], tokens: list[int], gap: int, uneven_pages: tuple[int, ...] = ()
) -> object:
    """28 heads, with `gap` channels between the output's rows. The scales of `uneven_pages` are no powers of two."""
    cache = _mla_cache(format, decades=(-1, 1))
    for page in uneven_pages:
        assert cache.token_scales is not None
        cache.token_scales[page] *= 0.9
    table = (torch.arange(20, dtype=torch.int32) % 12).expand(len(lengths), 20)
    return ck.mla_decode(
        _random(sum(tokens), 28, 512, dtype=dtype),
        _random(sum(tokens), 28, 64, dtype=dtype),
        cache,
        table,
        torch.tensor(lengths, dtype=torch.int32),
        softmax_scale=_SCALE,
        cu_seqlens_q=torch.tensor([0, *tokens]).cumsum(0).int(),
        max_seqlen_q=3,
        kernel="wide",
        out=torch.zeros(sum(tokens), 28, 512 + gap, dtype=torch.bfloat16)[..., :512],
    )


def _gqa_decode(heads: int, lengths: list[int], tokens: list[int], dim: int = 128, **options: Any) -> object:
    growth = torch.logspace(0, 1.5, 768).view(48, 16, 1, 1)
    k, v = (_random(48, 16, 2, dim, std=std).to(torch.float8_e4m3fn) for std in (1, 2))
    return ck.attention(
        _random(sum(tokens), heads, dim),
        k,
        v,
        k_scale=growth,
        v_scale=growth.flip(0),
        block_table=(torch.arange(320, dtype=torch.int32) % 48).expand(len(lengths), 320),
        seq_lens=torch.tensor(lengths, dtype=torch.int32),
        cu_seqlens_q=torch.tensor([0, *tokens], dtype=torch.int32).cumsum(0, dtype=torch.int32),
        max_seqlen_q=2,
        out_scale=_SCALE,
        causal=True,
        **options,
    )


def _append(stored: torch.dtype, width: int) -> object:
    """K's scales are computed and V's are read."""
    caches = [torch.zeros(2, 4, 3, width, dtype=stored) for _ in range(2)]
    k, slots, k_scale = _random(5, 3, width), torch.tensor([6, -1, 0, 8, 3]), torch.zeros(2, 4, 3, 1)
    ck.append_kv(k, -k, caches[0], caches[1], slots, k_scale_out=k_scale, v_scale=_random(1, 1, 3, 2))
    return caches, k_scale


def _append_mla() -> object:
    caches = [ck.MlaCache.allocate(2, 4, format) for format in ("auto", "fp8", "fp8_ds_mla", "int8")]
    for cache in caches:
        ck.append_mla(_random(5, 512), _random(5, 64), torch.tensor([6, -1, 0, 8, 3]), cache)
    return caches


def _append_whole_rows() -> object:
    formats = ("auto", "fp8_ds_v4", "mxfp8_ds_v41", "nvfp4_ds_v41")
    caches = [ck.MlaCache.allocate(2, 4, format, widths=(512, 0)) for format in formats]
    for cache in caches:
        ck.append_mla(_random(5, 512), None, torch.tensor([6, -1, 0, 8, 3]), cache)
    return caches


def _append_nvfp4() -> object:
    """To both kinds of NVFP4 cache. K has a global scale for each head, and V a number."""
    slots = torch.tensor([6, -1, 0, 8, 3])
    cache = ck.MlaCache.allocate(2, 4, "nvfp4_ds_mla")
    ck.append_mla(_random(5, 512), _random(5, 64), slots, cache)

    pools = torch.zeros(2, 2, 6, 4, 36, dtype=torch.uint8)
    k = _random(5, 3, 64)
    for pool, rule in zip(pools, ("amax", "4over6"), strict=True):
        views = ck.nvfp4_views(pool, interleaved_v_scales=rule == "amax")
        scales: dict[str, Any] = {"k_block_scale": views.k_block_scale, "v_block_scale": views.v_block_scale}
        scales |= {"k_scale": _random(1, 1, 3, 1), "v_scale": 0.3}
        ck.append_kv(k, -k, views.k, views.v, slots, **scales, block_scale_rule=rule)
    return cache, pools


def _glm(tokens: int, hidden: int, depth_innermost: bool, cached: bool = False, heads: int = 3) -> object:
    """`heads` counts the key's and the value's too."""
    arguments = GqaLayer(heads - 2, 1, hidden=hidden, rope_dtype=torch.bfloat16).glm_inputs(
        Inputs("cpu"), tokens, depth_innermost
    )
    k_cache, v_cache = torch.zeros(2, 4, 4, 1, 128, dtype=torch.int8)
    cache: dict[str, Any] = {"k_cache": k_cache, "v_cache": v_cache, "slots": torch.arange(tokens)} if cached else {}
    return ck.glm_qkv(**arguments, **cache), cache


def _index_prolog() -> object:
    """With more heads than lanes and the Hadamard matrix, and with neither. The last CTA has a spare warp."""
    many, few = (
        Indexer(136, 128, heads, page_size=16).index_prolog(Inputs("cpu"), Batch(1, 5, keys=16)) for heads in (33, 2)
    )
    return many.with_arguments(keys=ck.IndexCache.allocate(1, 16, "fp8", hadamard=True))(), few()


def _select(format: str, tokens: list[int], lengths: list[int]) -> object:
    call = Indexer(heads=32, topk=40, cache=format).select_keys(
        Inputs("cpu"), Batch(len(tokens), keys=max(lengths), shorter_by=0)
    )
    ragged = {"q": _random(sum(tokens), 32, 128), "weights": _random(sum(tokens), 32, dtype=torch.float32)}
    starts = torch.tensor([0, *tokens]).cumsum(0).int()
    return call.with_arguments(**ragged, seq_lens=torch.tensor(lengths).int(), cu_seqlens_q=starts)()


def _select_among_ties() -> object:
    """Each row repeats one page after its first. One is so long that the selector makes a level of maxima."""
    call = Indexer(heads=32, topk=40).select_keys(Inputs("cpu"), Batch(3, keys=64))
    table = torch.tensor([[0] + [1] * 519, [1] + [0] * 519, [2] + [0] * 519]).int()
    return call.with_arguments(block_table=table, seq_lens=torch.tensor([33_000, 900, 900]).int())()


def _select_on_clusters(lengths: list[int], levels: int) -> object:
    """The selector alone, since scoring so many keys would take long. Scores take `levels` values."""
    slots, counts = torch.zeros(len(lengths), 600, dtype=torch.int32), torch.zeros(len(lengths), dtype=torch.int32)
    width = -(-max(lengths) // 128) * 128
    scratch = torch.zeros(len(lengths), Scores.row_length(width))
    scores = (_random(len(lengths), width, dtype=torch.float32) * levels / 8).round()
    scores[torch.arange(width) >= torch.tensor(lengths)[:, None]] = -torch.inf
    for number, level in enumerate((scores, scores.unflatten(1, (-1, FAN)).amax(2))):
        scratch[:, level_start(width, number) :][:, : level.shape[1]] = level

    if executor := executor_for(slots.device):
        table = torch.zeros(len(lengths), width // 64, dtype=torch.int32)
        keys = Keys.of(executor, torch.empty(1, 64), table, torch.tensor(lengths).int(), None, max_box_rows=64)
        requests = Requests(keys, keys.starts, count=len(lengths), rows=len(lengths), inner=Divisor.of(1))
        arguments = {"scores": Scores(scratch, width), "requests": requests, "slots": slots, "counts": counts}
        sizes = {"first_row": 0, "rows": len(lengths), "topk": 600, "page_size": 64}
        executor.prepare(Selector.on_a_cluster(), **arguments, **sizes, follows_scorer=int(levels > 8))()
    return slots, counts


def _select_short_rows() -> object:
    return Indexer(heads=32, topk=64).select_keys(Inputs("cpu"), Batch(2, keys=64))()


def _score(tokens: list[int], lengths: list[int]) -> object:
    """As vLLM has it on a B200: each token is an entry of the batch, and `requests` joins them."""
    call = Indexer(heads=32).score_keys(Inputs("cpu"), Batch(len(tokens), keys=max(lengths), shorter_by=0))
    requests = torch.arange(len(tokens)).repeat_interleave(torch.tensor(tokens))
    rows = {name: call.arguments[name][requests] for name in ("q", "weights", "block_table", "scores")}
    own_lengths = torch.tensor(lengths).int()[requests, None]
    return call.with_arguments(**rows, lengths=own_lengths, requests=requests.int())()


def _merge_states() -> object:
    lse = _random(2, 5, 3, dtype=torch.float32)
    lse[0, 0] = lse[1, :, 0] = -torch.inf
    return ck.merge_states(_random(5, 3, 72), lse[0], -_random(5, 3, 72), lse[1])


def _copy_and_merge() -> object:
    """Each CTA has more tiles than stages, and the last tile is short. The merge reads the copy under PDL."""
    out = _random(50, 3, 64)
    lse = _random(50, 3, dtype=torch.float32)
    return ck.merge_states(ring_copy(out), lse, out, -lse)


def _normalise_stage_and_merge() -> object:
    """Two kernels that small calls do not launch: the norm of many fp16 queries, and a GPU's copy of a small view."""
    rank = 1608  # the norm goes twice round each of its loops, and the copy's last CTA is short
    compressed = _random(3, rank, dtype=torch.float16)
    lse = _random(3, 1, dtype=torch.float32)
    copy = compressed
    if executor := executor_for(compressed.device):
        cq, copy = (executor.empty(compressed.shape, torch.float16) for _ in range(2))
        squares = _random(3, 132, dtype=torch.float32).square()
        norm = Norm(squares, 132, rank, 1e-5, _random(rank, dtype=torch.float32))
        executor.prepare(QueryNorm(), norm=norm, compressed=compressed, cq=cq)()
        backend.launch(executor, CopyCall(*(each.view(-1).view(torch.uint8) for each in (cq, copy))))
    return ck.merge_states(copy[:, None], lse, compressed[:, None], -lse)


def _prefill(
    dim: int,
    stored: torch.dtype,
    tokens: list[int],
    lengths: list[int],
    gap: int = 0,
    dtype: torch.dtype = torch.bfloat16,
    **options: Any,
) -> object:
    """On pages of 16, with `gap` channels between the output's rows. Several requests are ragged."""
    pages = max(-(-max(lengths) // 16), 40)
    growth = torch.logspace(0, 1.5, 40)[:, None, None, None]  # later keys score higher, so that the softmax rescales
    k, v = (_random(40, 16, 1, dim) * growth).to(stored), _random(40, 16, 1, dim, std=9.0).to(stored)
    if stored is torch.int8:
        options |= {"k_scale": _random(40, 16, 1, 2), "v_scale": _random(40, 16, 1, 2)}
    if dtype is torch.float16:  # one scale a key, and some values beyond fp16
        options |= {"k_scale": _random(40, 16, 1, 1), "v_scale": _random(40, 16, 1, 1) * growth**2}
    rows = (sum(tokens), 2) if len(tokens) > 1 else (1, *tokens, 2)
    out = torch.zeros(*rows, dim + gap, dtype=dtype if dtype.itemsize == 2 else torch.bfloat16)[..., :dim]
    return ck.attention(
        _random(*rows, dim, dtype=dtype),
        k,
        v,
        block_table=(torch.arange(pages, dtype=torch.int32) % 40).expand(len(tokens), pages),
        seq_lens=torch.tensor(lengths, dtype=torch.int32),
        cu_seqlens_q=torch.tensor([0, *tokens]).cumsum(0).int() if len(tokens) > 1 else None,
        out=out,
        **{"kernel": "prefill", **options},
    )


_PREFILLS: dict[str, tuple[int, dict[str, Any]]] = {
    "on one pair": (2, {"tokens": [260, 2, 1, 1], "lengths": [520, 30, 0, 0], "causal": True, "window": 200}),
    "of 129 requests": (4, {"tokens": [1, 1, *[0] * 126, 2], "lengths": [500, *[9] * 128], "softcap": 30.0}),
    "with a negative scale": (4, {"tokens": [2, *[0] * 32], "lengths": [9] * 33, "softmax_scale": -0.1, "gap": 8}),
}

_E4M3 = torch.float8_e4m3fn
_BLOCKS = partial(_prolog, weights="fp8-blocks")
_FP16_PROMPT = partial(_BLOCKS, tokens=257, hidden=528, rank=320, heads=3, dtype=torch.float16)
_FP16_BLOCKS = partial(_output, value=128, hidden=392, stored=_E4M3, dtype=torch.float16)
_FP16_INT8 = partial(_output, stored=torch.int8, dtype=torch.float16)  # in bf16, the weights would be dequantised
_INT8 = partial(_output, value=128, stored=torch.int8)

# Tokens and lengths for more items, tiles and passes than their rings hold, and a row that is not scored.
_INDEXED = ([7, 1, 1, 2, *[1] * 7], [1300, 9, 2200, 130, *[41] * 7])

_V4, _V41 = ("fp8_ds_v4", "fp8_ds_v4"), ("mxfp8_ds_v41", "nvfp4_ds_v41")
_POOL_COUNTS = ([520, 0, 3, 128, 300, 0, 0, 200], [650, 300, 0, 1, 130, 0, 0, 380])
_NVFP4_BATCH = ([2, 1, 3, 0, 4, 4, 1, 1, 1], [2100, 0, 130, 5, 300, 400, 600, 700, 1])  # tokens and lengths

# These cost `make test` too long, and its other tests launch most of their kernels.
_FULL_WORKLOADS: tuple[tuple[str, int, Callable[[], object]], ...] = (
    ("fp16 output in blocks", 1, partial(_FP16_BLOCKS, 18, heads=5)),
    ("fp16 output in blocks, two tokens", 1, partial(_FP16_BLOCKS, 2, heads=4)),
    ("output in blocks on a pair", 2, partial(_output, 98, heads=9, value=128, hidden=1160, stored=_E4M3)),
    ("prolog in blocks", 1, partial(_BLOCKS, tokens=18, hidden=2192, rank=448, heads=3)),
    ("long query in blocks", 1, partial(_BLOCKS, tokens=2, hidden=128, rank=2304, heads=3)),
    ("prolog in blocks on a cluster", 4, partial(_BLOCKS, tokens=18, hidden=128, rank=3584, heads=5)),
    ("prolog in blocks on a pair", 2, partial(_FP16_PROMPT, any_scale=True)),
    ("prolog with block-scaled MMAs", 2, partial(_FP16_PROMPT, hidden=1168)),
    ("output with block-scaled MMAs", 2, partial(_FP16_BLOCKS, 258, heads=9, hidden=528)),
    ("dequantised int8 output", 1, partial(_INT8, 40, heads=5, hidden=392)),
    ("dequantised int8 output of two tokens", 1, partial(_INT8, 2, heads=1, hidden=392)),
    ("dequantised int8 prolog of a long tile", 1, partial(_prolog, 130, 656, 448, 3, weights="int8")),
    ("prolog of a head split over two whole SMs", 8, partial(_prolog, tokens=100, hidden=1288, rank=2048, heads=1)),
    ("decode and output", 27, partial(_decode_and_project, [7000, 3, 300], 1)),
    ("decode and output of one token", 2, partial(_decode_and_project, [300], 1)),
    ("decode and output of long tiles", 2, partial(_decode_and_project, [*[2] * 15, 900, *[2] * 15], 2)),
    ("layer", 12, partial(_layer, 2)),
    ("32-row layer", 12, partial(_layer, 24, dtype=torch.float16)),
    ("64-row layer", 12, partial(_layer, 40, cache="fp8")),
    ("e4m3 layer", 12, partial(_layer, 2, cache="fp8", fp8_query=True)),
    ("select on one SM", 1, partial(_select, "fp8", *_INDEXED)),
    ("select on three SMs", 3, partial(_select, "fp8", [1, *[0] * 33, 17], [3200, *[0] * 33, 135])),
    ("select a tile on each SM", 5, partial(_select, "fp8", [9, 1], [129, 9])),
    ("select in 4 bits", 1, partial(_select, "mxfp4", *_INDEXED)),
    ("select in 4 bits on seven SMs", 7, partial(_select, "mxfp4", [1, *[0] * 33, 5], [200, *[0] * 33, 129])),
    ("select among ties", 1, _select_among_ties),
    ("select with no scorer", 1, _select_short_rows),
    ("select on clusters", 16, partial(_select_on_clusters, [900, 30_000, 5], levels=2**20)),
    ("select among ties on a cluster", 16, partial(_select_on_clusters, [1500, 197_000], levels=8)),
    ("sparse decode of one wave", 2, partial(_sparse_in_clusters, [1900, 0])),
    ("sparse decode in clusters of two", 4, partial(_sparse_in_clusters, [250, 100])),
    ("sparse decode in a cluster of five", 8, partial(_sparse_in_clusters, [600])),
    ("prolog that quantises early", 2, partial(_BLOCKS, tokens=290, hidden=528, rank=320, heads=5)),
    ("score on one SM", 1, partial(_score, *_INDEXED)),
    ("score on three SMs", 3, partial(_score, [1, 33], [3200, 135])),
    ("index prolog", 1, _index_prolog),
    ("twins on one SM", 1, partial(_gqa_decode, 6, [5100, *_SHORT[1:]], [2, 1, 3, 0, 4, 4, 0], dim=64, softcap=30.0)),
    ("twins in splits", 4, partial(_gqa_decode, 6, [900, 300], [1, 1], dim=64)),
    ("64-row decode on one SM", 1, partial(_decode, 40, [1200, *_SHORT[1:]], torch.bfloat16, "fp8")),
    ("64-row decode, a set at a time", 1, _decode_in_two_row_sets),
    ("64-row decode in splits", 5, partial(_decode, 40, [900, 300], torch.bfloat16, "fp8")),
    *(
        (f"e4m3 prefill {name}", sms, partial(_prefill, 64, _E4M3, dtype=_E4M3, **options))
        for name, (sms, options) in _PREFILLS.items()
    ),
    ("two pools on one SM", 1, partial(_two_pools, _V4, 8, *_POOL_COUNTS)),
    ("two pools in splits", 7, partial(_two_pools, _V4, 8, [*[0] * 33, 300], [*[0] * 33, 700])),
    ("64 rows on two pools", 2, partial(_two_pools, _V41, 40, *_POOL_COUNTS)),
    ("64 rows on two pools, in splits", 7, partial(_two_pools, _V41, 40, [*[0] * 33, 300], [*[0] * 33, 700])),
    ("NVFP4 decode on one SM", 1, partial(_nvfp4, "decode", *_NVFP4_BATCH, causal=True, softcap=30.0)),
    ("NVFP4 decode in splits", 8, partial(_nvfp4, "decode", [0] * 130 + [1, 1], [0] * 130 + [900, 300])),
    *((f"NVFP4 prefill {name}", sms, partial(_nvfp4, "prefill", **each)) for name, (sms, each) in _PREFILLS.items()),
    ("NVFP4 prefill in splits", 8, partial(_nvfp4, None, [140], [1930])),
    ("e4m3 prefill in splits", 8, partial(_prefill, 64, _E4M3, [140], [1930], dtype=_E4M3, kernel=None)),
)

WORKLOADS = (
    Workload("merge two states", 1, _merge_states),
    Workload("copy through a ring", 1, _copy_and_merge),
    Workload("normalise and stage", 1, _normalise_stage_and_merge),
    Workload("append to an e4m3 cache", 1, partial(_append, torch.float8_e4m3fn, 128)),
    Workload("append to MLA caches", 1, _append_mla),
    Workload("append rows with no rotary part", 1, _append_whole_rows, full=True),
    Workload("append to NVFP4 caches", 1, _append_nvfp4),
    Workload("append to an int8 cache", 1, partial(_append, torch.int8, 192)),
    Workload("output on one SM", 1, partial(_output, tokens=18, heads=3, value=128, hidden=520)),
    Workload("int8 output on one SM", 1, partial(_FP16_INT8, 18, heads=3, value=256, hidden=768)),
    Workload("int8 output of two tokens", 1, partial(_FP16_INT8, 2, heads=129, value=16, hidden=256)),
    Workload("int8 output of many tokens", 1, partial(_FP16_INT8, 34, heads=33, value=128, hidden=264)),
    Workload("int8 output in many tiles", 1, partial(_FP16_INT8, 34, heads=1, value=128, hidden=1032)),
    Workload("int8 output of one slab", 1, partial(_FP16_INT8, 10, heads=1, value=128, hidden=392)),
    Workload("one slab and two tokens", 1, partial(_FP16_INT8, 2, heads=1, value=128, hidden=392)),
    Workload("output in blocks", 1, partial(_output, 18, heads=3, value=128, hidden=392, stored=torch.float8_e4m3fn)),
    Workload("output in blocks, two tokens", 1, partial(_output, 2, 4, 128, hidden=392, stored=torch.float8_e4m3fn)),
    Workload("prolog on one SM", 1, partial(_prolog, tokens=18, hidden=328, rank=168, heads=5)),
    Workload("prolog of a long query", 1, partial(_prolog, tokens=2, hidden=64, rank=3600, heads=1)),
    Workload("prolog on a cluster", 4, partial(_prolog, tokens=18, hidden=64, rank=5000, heads=5)),
    Workload("long query on a cluster", 4, partial(_prolog, tokens=2, hidden=64, rank=3600, heads=1)),
    Workload("prolog on a pair", 2, partial(_prolog, tokens=257, hidden=320, rank=272, heads=3)),
    Workload("GLM in one launch", 8, partial(_glm, 10, 4224, False, cached=True, heads=6)),
    Workload("GLM in one launch, with one slab a CTA", 8, partial(_glm, 1, 1024, False)),
    Workload("GLM in one launch, with two or three slabs", 8, partial(_glm, 1, 2560, False, heads=6)),
    Workload("GLM in one launch, with mailboxes used twice", 8, partial(_glm, 18, 1024, False)),
    Workload("GLM in one launch and one wave", 32, partial(_glm, 1, 4224, False)),
    Workload("GLM in two launches and one wave", 3, partial(_glm, 1, 896, True)),
    Workload("GLM in two launches", 1, partial(_glm, 18, 896, True, cached=True, heads=6)),
    Workload("decode on one SM", 1, partial(_decode, 8, _SHORT, torch.bfloat16)),
    Workload("decode in splits", 19, partial(_decode, 8, _LONG, torch.bfloat16)),
    Workload("e4m3 decode", 2, partial(_e4m3_decode, _MIXED)),
    Workload("sparse int8 decode", 2, partial(_sparse, _MIXED)),
    Workload("32-row decode on one SM", 1, partial(_decode, 24, _SHORT, torch.float16)),
    Workload("32-row decode in splits", 19, partial(_decode, 24, _LONG, torch.float16)),
    Workload(
        "GQA decode on one SM", 1, partial(_gqa_decode, 6, [5100, *_SHORT[1:]], [2, 1, 3, 0, 4, 4, 0], softcap=30.0)
    ),
    *(
        Workload(f"wide {format} decode {name}", sms, partial(_wide_decode, format, dtype, lengths, tokens, gap))
        for format, dtype, keys in (("fp8_ds_mla", torch.bfloat16, 64), ("fp8", torch.float8_e4m3fn, 128))
        for name, sms, lengths, tokens, gap in (
            ("on one pair", 2, [9 * keys + 1, 0, 1, 7 * keys + 5, 0], [3, 2, 4, 1, 1], 8),
            ("in splits", 10, [0] * 130 + [600], [0] * 130 + [3], 0),
        )
    ),
    Workload(
        "wide decode with split tiles",
        2,
        partial(_wide_decode, "fp8_ds_mla", torch.bfloat16, [705, 70], [3, 1], 0, uneven_pages=(0, 1, 4, 5, 6, 9, 11)),
    ),
    Workload("GQA decode in splits", 8, partial(_gqa_decode, 16, [0] * 130 + [900, 300], [0] * 130 + [1, 1])),
    *(
        Workload(f"{kind} prefill {name}", sms, partial(_prefill, dim, stored, dtype=dtype, **options))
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
)

_FEW_KEYS = [450, 0, 70, 1, *[0] * 11]  # on two CTAs: one split, and more items than their ring holds
_GQA = partial(_gqa_decode, 24, [1100, 9, 130, *[0] * 11], [2, 1, 3, *[1] * 11], softcap=30.0)
_ONE_OF_EACH = ("decode", "int8 output", "prolog", "GLM in one launch")  # of its kernels, for `make test`

# The back end on `mma.sync`. Only Hopper copies sparse rows, widens e4m3 and runs two CTAs an SM.
WARP_MMA_WORKLOADS = tuple(
    Workload(f"{name} on {arch}", sms, call, arch, full=name not in _ONE_OF_EACH)
    for arch, name, sms, call in (
        ("sm_90a", "decode", 1, partial(_decode, 8, _FEW_KEYS, torch.bfloat16)),
        ("sm_90a", "sparse int8 decode", 1, partial(_sparse, _FEW_KEYS)),
        ("sm_120a", "sparse int8 decode", 2, partial(_sparse, _FEW_KEYS)),
        ("sm_90a", "two pools", 1, partial(_two_pools, ("fp8_ds_v4", "nvfp4_ds_v41"), 8, *_POOL_COUNTS)),
        ("sm_120a", "NVFP4 decode", 2, partial(_nvfp4, "decode", *_NVFP4_BATCH, causal=True)),
        ("sm_120a", "32-row GQA decode", 2, _GQA),
        ("sm_90a", "16-bit prompt", 1, partial(_prefill, 256, torch.bfloat16, [40, 2, *[1] * 9], [200, 70, *[9] * 9])),
        ("sm_90a", "int8 output", 1, partial(_output, 18, heads=3, value=256, hidden=768, stored=torch.int8)),
        ("sm_90a", "int8 output of two tokens", 1, partial(_output, 2, 18, value=128, hidden=256, stored=torch.int8)),
        ("sm_90a", "int8 output of one slab", 1, partial(_output, 10, 1, value=128, hidden=904, stored=torch.int8)),
        ("sm_90a", "one slab and two tokens", 1, partial(_output, 2, 1, value=128, hidden=904, stored=torch.int8)),
        ("sm_90a", "output in blocks", 1, partial(_output, 18, heads=4, value=128, hidden=392, stored=_E4M3)),
        ("sm_90a", "two tokens in blocks", 1, partial(_output, 2, heads=4, value=128, hidden=392, stored=_E4M3)),
        ("sm_120a", "output of many tokens", 1, partial(_output, 66, heads=3, value=128, hidden=264, stored=_E4M3)),
        ("sm_90a", "select", 1, partial(_select, "fp8", *_INDEXED)),
        ("sm_90a", "select among ties", 1, _select_among_ties),
        ("sm_90a", "select with no scorer", 1, _select_short_rows),
        ("sm_90a", "select in 4 bits", 1, partial(_select, "mxfp4", *_INDEXED)),
        ("sm_90a", "decode and output", 2, partial(_decode_and_project, [300], 1)),
        ("sm_90a", "decode and output of a long tile", 2, partial(_decode_and_project, [3, 900, 3], 3)),
        ("sm_120a", "prolog", 1, partial(_prolog, tokens=18, hidden=328, rank=168, heads=5)),
        ("sm_90a", "one head on a cluster", 2, partial(_prolog, tokens=2, hidden=64, rank=1024, heads=1)),
        ("sm_90a", "prolog on a cluster", 2, partial(_prolog, tokens=18, hidden=64, rank=3600, heads=3)),
        ("sm_90a", "GLM of one token", 8, partial(_glm, 1, 2560, False, heads=9)),
        ("sm_90a", "GLM with mailboxes used twice", 8, partial(_glm, 18, 1024, False)),
        ("sm_90a", "GLM in one launch", 8, partial(_glm, 10, 4224, False, cached=True, heads=6)),
        ("sm_120a", "GLM in two launches", 1, partial(_glm, 18, 896, True, cached=True, heads=6)),
    )
)
ALL_WORKLOADS = (*WORKLOADS, *WARP_MMA_WORKLOADS)
