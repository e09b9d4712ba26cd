"""Calls of the projections, alone and behind attention."""

import inspect
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

import torch

import cute_kernels as ck
from cute_kernels.bench.calls import Batch
from cute_kernels.bench.inputs import Inputs
from cute_kernels.bench.layers import GqaLayer, Indexer, MlaLayer
from cute_kernels.kernels.calls import AttentionCall, CopyCall, PrologCall
from cute_kernels.kernels.common.gemm.norm import Norm
from cute_kernels.kernels.common.gemm.schedule import Schedule
from cute_kernels.kernels.common.projections.prolog_norm import QueryNorm
from cute_kernels.ops import backend, small_views
from cute_kernels.ops.backend import executor_for
from cute_kernels.runtime.executor import Executor, Start
from cute_kernels.runtime.launch import Kernel
from scripts.workloads.tensors import ragged, random


def output(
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
    scales["smooth_scales"] = random(heads * value) if stored is torch.int8 else None
    w = ck.MlaOutputWeights.pack(*weights, **scales)
    return ck.mla_output(ragged(tokens, heads, 512, dtype=dtype), w)


def prolog(
    tokens: int, hidden: int, rank: int, heads: int, run: Callable[..., object] = operator.call, **layer: Any
) -> object:
    """An even number of tokens is ragged."""
    weights, scales = MlaLayer(hidden, rank, heads, **layer).prolog_weights(Inputs("cpu"))
    w = ck.MlaPrologWeights.pack(*weights, **scales)
    x = (random if tokens % 2 else ragged)(tokens, hidden, dtype=w.dtype)
    slots, rotary = torch.arange(tokens).view(x.shape[:-1]) - 1, random(x.shape[-2], 64)
    cache = ck.MlaCache.allocate(20, 16, "fp8_ds_mla")
    return run(ck.mla_prolog, x, w, rotary, rotary, slots, cache)


def before_attention(project: Callable[..., object], *arguments: Any) -> object:
    """Call the prolog as a layer does, so that it prefetches keys, but launch no attention."""
    attend = MlaLayer(heads=2).mla_decode(Inputs("cpu"), Batch(3, keys=700))
    with backend.collecting() as calls:
        result = inspect.unwrap(project)(*arguments)
        inspect.unwrap(ck.mla_decode)(**attend.with_arguments(seq_lens=torch.tensor([700, 130, 0]).int()).arguments)
    if executor := executor_for(torch.device("cpu")):
        own, attention = cast(tuple[PrologCall, AttentionCall], calls)
        backend.launch(executor, replace(own, next_attention=attention))
    return result


@dataclass
class _OneCluster:
    """An executor that gives all of a product's items to one cluster."""

    executor: Executor

    def __getattr__(self, name: str) -> Any:
        return getattr(self.executor, name)

    def prepare(self, kernel: Kernel, schedule: Schedule, **arguments: Any) -> Start:
        return self.executor.prepare(kernel, schedule=replace(schedule, clusters=1), **arguments)


def on_one_cluster(project: Callable[..., object], *arguments: Any) -> object:
    """Some kernels are chosen only while each item has SMs of its own. This takes their rings round."""
    with backend.collecting() as calls:
        result = inspect.unwrap(project)(*arguments)
    with small_views.staging(torch.device("cpu")):
        if executor := executor_for(torch.device("cpu")):
            backend.launch(cast(Executor, _OneCluster(executor)), *calls)
    return result


def glm(tokens: int, hidden: int, depth_innermost: bool, cached: bool = False, heads: int = 3) -> object:
    """`heads` counts the key's and the value's too."""
    arguments = GqaLayer(heads - 2, 1, hidden=hidden, rope_dtype=torch.bfloat16).glm_inputs(
        Inputs("cpu"), tokens, depth_innermost
    )
    k_cache, v_cache = torch.zeros(2, 4, 4, 1, 128, dtype=torch.int8)
    cache: dict[str, Any] = {"k_cache": k_cache, "v_cache": v_cache, "slots": torch.arange(tokens)} if cached else {}
    return ck.glm_qkv(**arguments, **cache), cache


def index_prolog(rope_dtype: torch.dtype = torch.float32) -> object:
    """With more heads than lanes and the Hadamard matrix, and with neither. The last CTA has a spare warp."""
    many, few = (
        Indexer(136, 128, heads, page_size=16, rope_dtype=rope_dtype).index_prolog(Inputs("cpu"), Batch(1, 5, keys=16))
        for heads in (33, 2)
    )
    return many.with_arguments(keys=ck.IndexCache.allocate(1, 16, "fp8", hadamard=True))(), few()


def indexed_prolog(tokens: int, hidden: int, rank: int, heads: int) -> object:
    layer = MlaLayer(hidden, rank, heads, topk=64, index_heads=5, rope_dtype=torch.bfloat16)
    return layer.indexed_prolog(Inputs("cpu"), Batch(1, tokens, keys=64))()


def decode_and_project(lengths: list[int], tokens: int) -> object:
    """With more SMs than tiles of tokens, so that the last tile is short."""
    layer = MlaLayer(hidden=64, heads=2)
    call = layer.mla_decode_output(Inputs("cpu"), Batch(len(lengths), tokens, max(lengths)))
    return call.with_arguments(seq_lens=torch.tensor(lengths).int())()


def layer() -> object:
    """The first CTA starts in a long request, and the last in an empty one."""
    call = MlaLayer(hidden=64, rank=64, heads=2, rope_dtype=torch.bfloat16).mla_layer(Inputs("cpu"), Batch(3, keys=700))
    return call.with_arguments(seq_lens=torch.tensor([700, 130, 0]).int())()


def normalise_stage_and_merge() -> object:
    """Two kernels that small calls do not launch: the norm of many fp16 queries, and a GPU's copy of a small view."""
    rank = 1608  # the norm goes twice round each of its loops, and the copy's last CTA is short
    compressed = random(3, rank, dtype=torch.float16)
    lse = random(3, 1, dtype=torch.float32)
    copy = compressed
    if executor := executor_for(compressed.device):
        cq, copy = (executor.empty(compressed.shape, torch.float16) for _ in range(2))
        squares = random(3, 132, dtype=torch.float32).square()
        norm = Norm(squares, 132, rank, 1e-5, random(rank, dtype=torch.float32))
        executor.prepare(QueryNorm(), norm=norm, compressed=compressed, cq=cq)()
        backend.launch(executor, CopyCall(*(each.view(-1).view(torch.uint8) for each in (cq, copy))))
    return ck.merge_states(copy[:, None], lse, compressed[:, None], -lse)
