"""Launches the kernels of a checked `glm_qkv` or `attention_pre_quant` call."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from cute_kernels.ops import checks
from cute_kernels.ops.append_kv import Part, kernel_scales
from cute_kernels.reference.glm import HEAD_DIM
from cute_kernels.runtime.executor import Executor
from cute_kernels.runtime.target import LARGE_CLUSTER_SHARE, Target

if TYPE_CHECKING:
    from cute_kernels.kernels.stream.config import StreamConfig
    from cute_kernels.kernels.stream.schedule import Schedule
    from cute_kernels.ops.glm import GlmCall

_CLUSTER_WAVES = 2  # beyond which a head is done sooner by one CTA than by a cluster


def run(executor: Executor, call: "GlmCall") -> None:
    from cute_kernels.kernels.stream.config import FEW_TOKENS

    _check_sizes(call)
    parts = _heads(executor, call), _input_norm(executor, call)
    if len(call.x) > 0:
        executor.rehearse(lambda dry: [_prepare(dry, call, n, *parts) for n in (1, FEW_TOKENS + 1, 2**20)])
        for launch in _prepare(executor, call, len(call.x), *parts):
            launch()


def _prepare(executor: Executor, call: "GlmCall", tokens: int, heads: Any, source: Any) -> list[Callable[[], None]]:
    from cute_kernels.kernels.stream.config import Input
    from cute_kernels.kernels.stream.glm import GlmQkv
    from cute_kernels.kernels.stream.glm_norm import Normalise
    from cute_kernels.kernels.stream.inputs import Activations

    (config, schedule), hidden, launches = _plan(executor.target, call, tokens), call.x.shape[1], []
    if config.input is Input.LOADED:
        codes = executor.empty((tokens, hidden), torch.uint8)
        launches.append(executor.prepare(Normalise(), norm=source, codes=codes))
        source = Activations(codes[None, :, None])
    weights = (call.w.weight if config.transposed else call.w.weight.T).view(torch.uint8)[None]
    arguments = {"schedule": schedule, "weights": weights, "source": source, "heads": heads, "hidden": hidden}
    return [*launches, executor.prepare(GlmQkv("glm_qkv", config), **arguments)]


def _plan(target: Target, call: "GlmCall", tokens: int) -> tuple["StreamConfig", "Schedule"]:
    from cute_kernels.kernels.stream.config import COMPUTED_SLABS, FEW_TOKENS, ROWS, SLAB, Input
    from cute_kernels.kernels.stream.glm import glm_config
    from cute_kernels.kernels.stream.glm_norm import SPLIT
    from cute_kernels.kernels.stream.schedule import Schedule
    from pipelines.cluster import COLUMNS

    config = partial(glm_config, widened=target.arch == "sm_103a", transposed=call.w.weight.stride(0) != 1)
    units, slabs = sum(call.w.heads), -(-call.x.shape[1] // SLAB)
    clusters = max(2 * round(target.sms * LARGE_CLUSTER_SHARE) // SPLIT, 1)  # an SM holds two CTAs
    on_clusters = Schedule.plan(1, tokens, units, clusters, FEW_TOKENS)
    # Every cluster reads the residual, so one launch cannot also write it in place.
    in_place = any(each is not None and checks.may_overlap(call.outputs[3], each) for each in (call.x, call.residual))
    if tokens <= FEW_TOKENS and not in_place and SPLIT <= slabs <= SPLIT * COMPUTED_SLABS:
        return config(FEW_TOKENS, SPLIT, Input.COMPUTED), on_clusters
    if slabs >= SPLIT and on_clusters.items <= _CLUSTER_WAVES * clusters:
        return config(FEW_TOKENS, SPLIT, Input.LOADED), on_clusters
    # The shortest tiles that make no more waves than the longest.
    waves = -(-Schedule.plan(1, tokens, units, target.sms, ROWS).items // target.sms)
    tile = max(-(-tokens // (waves * target.sms // units * COLUMNS)) * COLUMNS, FEW_TOKENS)
    return config(ROWS, 1, Input.LOADED), Schedule.plan(1, tokens, units, target.sms, tile)


def _check_sizes(call: "GlmCall") -> None:
    from cute_kernels.kernels.stream.glm_norm import Normalise

    checks.check_tensor("hidden_states", call.x, (torch.bfloat16,), (...,))
    if call.x.shape[1] % 16 or call.x.shape[1] > Normalise.MAX_HIDDEN:
        raise ValueError(
            f"hidden_states has shape {list(call.x.shape)}; the kernels need a hidden size that is a multiple of 16, "
            f"up to {Normalise.MAX_HIDDEN}"
        )
    if call.cos.shape[2] % 4:
        raise ValueError(f"cos has {call.cos.shape[2]} columns; the kernels need a multiple of 4")


def _input_norm(executor: Executor, call: "GlmCall") -> Any:
    from cute_kernels.kernels.optional import OptionalTensor
    from cute_kernels.kernels.stream.glm_norm import InputNorm

    w, residual = call.w, OptionalTensor.of(executor, call.residual, 2, call.x.dtype)
    vectors = (w.norm_weight, w.norm_bias, w.input_scale_reciprocal, w.input_offset)
    return InputNorm(call.x, residual, call.outputs[3], *vectors, call.x.shape[1])


def _heads(executor: Executor, call: "GlmCall") -> Any:
    from cute_kernels.kernels.optional import OptionalTensor
    from cute_kernels.kernels.stream.glm import Heads

    w, (q, k, v, _) = call.w, call.outputs
    pages, page_size = call.caches[0].cache.shape[:2] if call.caches else (0, 1)
    k_cache, v_cache = (_head_cache(executor, part) for part in call.caches or (None, None))
    return Heads(
        *(w.quant_bias, w.deq_scale, w.q_norm_weight, w.q_norm_bias, w.k_norm_weight, w.k_norm_bias),
        *(call.cos[:, 0], call.sin[:, 0], q, k, v),
        k_cache=k_cache,
        v_cache=v_cache,
        slots=OptionalTensor.of(executor, call.slots, 1, torch.int64),
        pool_slots=pages * page_size,
        page_size=page_size,
        q_heads=w.heads[0],
        kv_heads=w.kv_heads,
        pairs=call.cos.shape[2],
    )


def _head_cache(executor: Executor, part: Part | None) -> Any:
    from cute_kernels.kernels.stream.glm import LANE_CHANNELS, STORED, HeadCache

    scales = kernel_scales(executor, part)
    if part is None:
        return HeadCache(executor.empty((1, 1, 1, 1), torch.uint8), 0, scales, 1)
    groups = 1 if part.scale is None else part.scale.shape[3]
    if HEAD_DIM // groups < LANE_CHANNELS:
        raise ValueError(f"{part.name} has {HEAD_DIM // groups} channels to a scale; the kernel needs {LANE_CHANNELS}")
    return HeadCache(part.cache.view(torch.uint8), STORED.index(part.cache.dtype), scales, 32 // groups)
