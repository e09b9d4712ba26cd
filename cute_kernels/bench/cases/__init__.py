"""The benchmark cases, which the cost model, the benchmark and the profiler share.

A case joins the table once a kernel runs it. An operator joins with one file that holds its
`BenchProblem`.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from cute_kernels.bench.cases.attention import Attention
from cute_kernels.bench.cases.glm import GlmQkvProblem
from cute_kernels.bench.cases.indexer import SelectKeys
from cute_kernels.bench.cases.mla_decode import MlaDecode
from cute_kernels.bench.cases.mla_layer import MlaDecodeStep
from cute_kernels.bench.cases.mla_output import MlaOutput
from cute_kernels.bench.cases.mla_prolog import MlaProlog
from cute_kernels.bench.cases.problem import BenchProblem, Case, WrongResult
from cute_kernels.bench.cases.sparse_mla import SelectedAttention, SparseMla
from cute_kernels.bench.cases.two_pools import TwoPools

__all__ = ["CASES", "BenchProblem", "Case", "WrongResult"]

CASES: dict[str, Case] = {}


def _add(
    name: str,
    shape: str,
    floor_us: float,
    target_us: float | None,
    build: Callable[..., BenchProblem],
    **sizes: Any,
) -> None:
    CASES[name] = Case(name, shape, floor_us, target_us, partial(build, **sizes))


def _model_a_part(name: str, parts: int, **sizes: Any) -> None:
    CASES[name] = replace(CASES[name], parts=parts, build_part=partial(CASES[name].build, **sizes))


_layer = partial(MlaDecodeStep.random, heads=16, keys=4096)
_add("layer-tp8", "batch 32, 16 heads, 4096 keys", 17.8, 33, _layer, batch=32)
_add("layer-b1", "batch 1, 16 heads, 4096 keys", 5.8, 21, _layer, batch=1)
_add("layer-dp", "batch 64, 128 heads, 4096 keys", 79.6, 105, _layer, batch=64, heads=128)

_prolog = partial(MlaProlog.random, tokens=8, heads=128)
_add("prolog-bf16", "8 tokens, 128 heads", 17.2, 22, _prolog)
_add("prolog-w8a8", "int8, 8 tokens, 128 heads", 9.9, 15, _prolog, int8=True)
_add("prolog-fp8", "e4m3 blocks, 8 tokens, 128 heads", 9.9, None, _prolog, blocks=True)
_add("prolog-tp8", "8 tokens, 16 heads", 5.8, 11.5, _prolog, heads=16)
_add("prolog-256", "256 tokens, 128 heads", 22.8, 33, _prolog, tokens=256)
_add("prolog-4096", "4096 tokens, 128 heads", 335, 450, _prolog, tokens=4096)

_blocks = partial(_prolog, blocks=True, tokens=128)
_any = partial(_blocks, any_scale=True)
_add("prolog-blocks", "e4m3 blocks, 32 tokens, 128 heads", 10.4, 16, _blocks, tokens=32)
_add("prolog-blocks-128", "e4m3 blocks, 128 tokens, 128 heads", 12.6, 22, _blocks)
_add("prolog-any-scale", "the same, with any scales", 12.6, 28, _any)
_blocks = partial(_blocks, heads=16)
_add("prolog-blocks-tp8", "e4m3 blocks, 32 tokens, 16 heads", 3.2, 12, _blocks, tokens=32)
_add("prolog-blocks-2048", "e4m3 blocks, 2048 tokens, 16 heads", 30, 55, _blocks, tokens=2048)

_output = partial(MlaOutput.random, tokens=32, heads=128)
_add("output-bf16", "32 tokens, 128 heads", 35.6, 42, _output)
_add("output-int8", "int8, 32 tokens, 128 heads", 19.3, 25, _output, int8=True)
_add("output-fp8", "e4m3 blocks, 32 tokens, 128 heads", 19.3, 25, _output, blocks=True)
_add("output-tp8", "32 tokens, 16 heads", 4.5, 9.5, _output, heads=16)

_w_o = partial(_output, blocks=True, tokens=128)
_add("output-blocks", "e4m3 blocks, 32 tokens, 128 heads", 19.3, 25, _w_o, tokens=32)
_add("output-blocks-128", "e4m3 blocks, 128 tokens, 128 heads", 21, 30, _w_o)
_add("output-any-scale", "the same, with any scales", 21, 34, _w_o, any_scale=True)

_add("glm", "8 tokens, 5120 → 1792", 1.33, 5, GlmQkvProblem.random, tokens=8)

_decode = partial(MlaDecode.random, batch=32, heads=128, keys=4096)
_fp16 = partial(_decode, format="auto", dtype=torch.float16)
_add("decode-fp16", "fp16, batch 32, 128 heads, 4096 keys", 24.3, 31, _fp16)
_add("decode-656", "batch 32, 128 heads, 4096 keys", 24.3, 32, _decode)
_tp8 = partial(_decode, batch=64, heads=16, keys=8192)
_add("decode-656-tp8", "batch 64, 16 heads, 8192 keys", 48, 55, _tp8)

_plain = partial(_decode, format="fp8", heads=16)
_mtp_tp8 = partial(_plain, batch=16, tokens=4, keys=32768)
_MTP_SHAPE = "`fp8` cache, batch 16, 4 tokens, 16 heads"
_add("decode-mtp-tp8", f"{_MTP_SHAPE}, 32,768 keys", 48.7, 60, _mtp_tp8)
_long = partial(_mtp_tp8, keys=81920, dtype=torch.float8_e4m3fn)
_add("decode-mtp-long", f"e4m3 Q, {_MTP_SHAPE}, 81,920 keys", 105, 114, _long)
_add("decode-small", "`fp8` cache, batch 8, 16 heads, 4096 keys", 2.7, 9.5, _plain, batch=8)

_fp8 = partial(_decode, batch=128, keys=8192, format="fp8", dtype=torch.float8_e4m3fn, page_size=32)
_mtp = partial(_fp8, tokens=4)
_add("decode-fp8", "e4m3 Q, batch 128, 128 heads, 8192 keys", 97, 112, _fp8)
_add("decode-fp8-mtp", "e4m3 Q, batch 128, 4 tokens, 128 heads, 8192 keys", 389, 440, _mtp)
_add("decode-fp8-b1", "e4m3 Q, batch 1, 128 heads, 8192 keys", 0.76, 11, _fp8, batch=1)

_sparse = partial(SparseMla.random, tokens=128, heads=128, topk=2048)
_add("sparse-656", "128 tokens, 128 heads, topk 2048", 48.7, 56, _sparse)
_add("sparse-656-tp8", "128 tokens, 16 heads, topk 2048", 24.6, None, _sparse, heads=16)
_nvfp4 = partial(_sparse, tokens=15, heads=16, format="nvfp4_ds_mla")
_add("sparse-352", "`nvfp4_ds_mla` cache, 15 tokens, 16 heads, topk 2048", 1.6, 10, _nvfp4)
_V41_SHAPE = "64 heads, 128 rows of 528 bytes and 512 of 288"
_add("v41", f"128 tokens, {_V41_SHAPE}", 7.2, 15, TwoPools.random, tokens=128)
_add("v41-b1", f"1 token, {_V41_SHAPE}", 0.056, 8.5, TwoPools.random, tokens=1)
_selected = partial(SelectedAttention.random, batch=32, tokens=4, heads=128, topk=2048)
_add("selected", "fp16, 128 tokens, 128 heads, topk 2048", 84, 92, _selected)

# The first pair has no part to merge and the fewest items, so a small sample would flatter these.
for _name in ("decode-fp16", "decode-656", "decode-fp8", "sparse-656", "layer-tp8"):
    CASES[_name] = replace(CASES[_name], sample_sms=12)
# Few of their CTAs are busy, and which those are decides the time.
for _name in ("decode-fp8-b1", "layer-b1", "decode-small", "v41-b1", "sparse-352"):
    CASES[_name] = replace(CASES[_name], sample_sms=148)

_index = partial(SelectKeys.random, batch=32, heads=32, keys=131072)
_add("index", "batch 32, 64 heads, 65,536 keys, top 2048", 38.5, 50, _index, heads=64, keys=65536)
_add("index-mtp", "batch 32, 4 tokens, 32 heads, 131,072 keys", 77.1, 110, _index, tokens=4)
_add("index-b1", "batch 1, 32 heads, 131,072 keys, top 2048", 2.4, 12, _index, batch=1)

_gqa = partial(Attention.random, batch=64, heads=64, group=128)  # a scale for each token and head
_add("gqa-decode", "e4m3, batch 64, 8192 keys, 64 heads on 8, D 128", 151, 160, _gqa)
# V's scales are interleaved, as the engines keep them on a B200.
_gqa4 = partial(_gqa, kv_dtype=torch.float4_e2m1fn_x2, group=None, interleaved_scales=True)
_add("gqa-nvfp4", "NVFP4, batch 64, 8192 keys, 64 heads on 8, D 128", 84.2, 98, _gqa4)
_window = partial(_gqa, batch=128, keys=1024, dim=64, group=None, page_size=16, window=128)
_add("gqa-window", "e4m3, batch 128, a window of 128, 64 heads on 8, D 64", 2.6, 8, _window)

_prefill = partial(Attention.random, tokens=8192)
_int8 = partial(_prefill, kv_dtype=torch.int8, group=128)
_add("prefill-128", "e4m3, 8192², 32 heads on 8, D 128", 733, 820, _prefill)
_INT8_SHAPE = "int8 in groups of 128, 8192², 32 heads on 8"
_add("prefill-256", f"{_INT8_SHAPE}, D 256", 1466, 1650, _int8, dim=256)
_add("prefill-512", f"{_INT8_SHAPE}, D 512", 2932, 3700, _int8, dim=512)
# Heads are independent, and each part makes 7 of the whole case's 14 and 28 waves.
_model_a_part("prefill-256", 2, heads=16, kv_heads=4)
_model_a_part("prefill-512", 4, heads=8, kv_heads=2)

_add(
    "prefill-fp8",
    "e4m3 Q, 8192², 32 heads on 8, D 128",
    367,
    560,
    _prefill,
    dtype=torch.float8_e4m3fn,
)
_expanded = partial(
    _prefill, dim=192, value_dim=128, kv_dtype=torch.bfloat16, page_size=None, causal=True
)
_add(
    "mla-prefill",
    "bf16, 8192² causal, 128 heads of 192 and 128",
    1833,
    2000,
    _expanded,
    heads=128,
    kv_heads=128,
)
_model_a_part("mla-prefill", 4, heads=32, kv_heads=32)
