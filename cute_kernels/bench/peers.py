"""Other libraries' kernels, given our problems.

docs/command-line.md names the versions that these were read against.

An adapter only prepares arguments, outside the timed call, so it runs without the library and
without a GPU. Where a kernel cannot read the case's cache, it gets the same sizes in a format that
it can, and is checked on those inputs.
"""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.nn.functional import pad

from cute_kernels.bench.cases.attention import Attention
from cute_kernels.bench.cases.mla_decode import MlaDecode
from cute_kernels.bench.cases.problem import BenchProblem, Outputs
from cute_kernels.bench.cases.sparse_mla import SparseMla
from cute_kernels.bench.inputs import E4M3
from cute_kernels.bench.layers.mla import SOFTMAX_SCALE
from cute_kernels.formats import LATENT, ROPE
from cute_kernels.runtime.target import ARCHITECTURES

BF16 = torch.bfloat16
WORKSPACE_BYTES = 128 << 20

_HOPPER = ("sm_90a",)
_DATA_CENTRE = ("sm_100a", "sm_103a")
_DESKTOP = ("sm_120a", "sm_121a")
_ALL = tuple(ARCHITECTURES.values())


@dataclass(frozen=True)
class PeerCall:
    problem: BenchProblem  # what the kernel is really given
    function: str  # "module:name"
    arguments: dict[str, Any]
    note: str = ""  # how the problem differs from the case
    # Picks the output from the result, by a view, so that it launches nothing.
    output: Callable[[Any], torch.Tensor] = lambda result: result
    # Makes the arguments that only the library can.
    state: Callable[[Any], dict[str, Any]] = lambda module: {}

    def bind(self) -> Callable[[], Outputs]:
        module_name, name = self.function.split(":")
        module = importlib.import_module(module_name)
        function = partial(getattr(module, name), **self.arguments, **self.state(module))
        return lambda: (self.output(function()),)


@dataclass(frozen=True)
class Peer:
    name: str
    distribution: str
    operator: type[BenchProblem]
    archs: tuple[str, ...]
    prepare: Callable[..., PeerCall]
    takes: Callable[[Any], bool] = lambda problem: True


def _workspace(device: torch.device) -> torch.Tensor:
    """FlashInfer's semaphores must start at zero. TokenSpeed asserts int8, and documents uint8."""
    return torch.zeros(WORKSPACE_BYTES, dtype=torch.int8, device=device)


def _uniform_mla(case: MlaDecode, bits: int) -> tuple[MlaDecode, str]:
    """The problem with Q and the cache in one type, as the dense MLA kernels need."""
    format, dtype = ("fp8", E4M3) if bits == 8 else ("auto", case.out_dtype)
    if (case.cache.format, case.q_nope.dtype) == (format, dtype):
        return case, ""
    note = f"other format: {bits}-bit Q and {(LATENT + ROPE) * bits // 8}-byte cache rows"
    return case.in_format(format, dtype), note


def _joined_mla_arguments(problem: MlaDecode) -> dict[str, Any]:
    return {
        "query": torch.cat((problem.q_nope, problem.q_rope), -1),
        "kv_cache": problem.pool,
        "workspace_buffer": _workspace(problem.pool.device),
        "kv_lora_rank": LATENT,
        "qk_rope_head_dim": ROPE,
        "block_tables": problem.block_table,
        "seq_lens": problem.seq_lens,
        "max_seq_len": problem.keys,
        "enable_pdl": True,
    }


def flashinfer_mla(case: MlaDecode, bits: int, backend: str) -> PeerCall:
    problem, note = _uniform_mla(case, bits)
    arguments = _joined_mla_arguments(problem) | {
        "qk_nope_head_dim": 128,
        "bmm1_scale": SOFTMAX_SCALE,
        "backend": backend,
    }
    return PeerCall(
        problem, "flashinfer.mla:trtllm_batch_decode_with_kv_cache_mla", arguments, note
    )


def flashinfer_sparse(case: SparseMla, bits: int) -> PeerCall:
    """Only trtllm-gen has it. The slots stand in for the block table, their count for length."""
    call = flashinfer_mla(case.dense, bits, "trtllm-gen")
    assert isinstance(call.problem, MlaDecode)
    problem = case if call.problem is case.dense else SparseMla(call.problem, case.indices)
    sparse = {"block_tables": case.indices, "sparse_mla_top_k": case.indices.shape[2]}
    return replace(call, problem=problem, arguments=call.arguments | sparse)


def tokenspeed_mla(case: MlaDecode, bits: int) -> PeerCall:
    problem, note = _uniform_mla(case, bits)
    arguments = _joined_mla_arguments(problem) | {"softmax_scale": SOFTMAX_SCALE}
    return PeerCall(problem, "tokenspeed_mla:tokenspeed_mla_decode", arguments, note)


def fa4_mla(case: MlaDecode, bits: int) -> PeerCall:
    """FlashAttention computes softmax(q · kᵀ + qv · vᵀ) · v, so q and k are the rotary parts."""
    problem, note = _uniform_mla(case, bits)
    assert problem.cache.rope is not None
    arguments = {
        "q": problem.q_rope,
        "k": problem.cache.rope[:, :, None],
        "v": problem.cache.latent[:, :, None],
        "qv": problem.q_nope,
        "page_table": problem.block_table,
        "seqused_k": problem.seq_lens,
        "max_seqlen_k": problem.keys,
        "softmax_scale": SOFTMAX_SCALE,
        "causal": problem.q_nope.shape[1] > 1,
        "num_splits": 0,  # its own heuristic; the default never splits
    }
    function = "flash_attn.cute:flash_attn_varlen_func"
    return PeerCall(problem, function, arguments, note, output=lambda result: result[0])


def flash_mla(case: MlaDecode) -> PeerCall:
    """FlashMLA's dense decode is for Hopper only.

    Its sparse decode reads 656-byte rows, so that is given every key.
    """
    tokens = case.q_nope.shape[1]
    page = case.cache.page_size
    positions = torch.arange(case.keys).to(case.pool.device)
    slots = case.block_table[:, positions // page] * page + positions % page
    seen = positions <= positions[-tokens:, None]
    call = flash_mla_sparse(SparseMla(case, torch.where(seen, slots[:, None], -1)))
    assert isinstance(call.problem, SparseMla)
    note = "; ".join(filter(None, ("sparse kernel, with every key selected", call.note)))
    return replace(call, problem=call.problem.dense, note=note)


def flash_mla_sparse(case: SparseMla) -> PeerCall:
    problem = case
    notes = []
    if (case.dense.cache.format, case.dense.q_nope.dtype) != ("fp8_ds_mla", BF16):
        problem = case.in_format("fp8_ds_mla", BF16)
        notes.append("other format: bf16 Q and 656-byte cache rows")
    heads = case.dense.q_nope.shape[2]
    padding_heads = -heads % 64
    if padding_heads:
        notes.append(f"{heads} heads padded to {heads + padding_heads}")
    q = torch.cat((problem.dense.q_nope, problem.dense.q_rope), -1)
    arguments = {
        "q": pad(q, (0, 0, 0, padding_heads)),
        "k_cache": problem.dense.pool[:, :, None],
        "block_table": None,
        "cache_seqlens": None,
        "head_dim_v": LATENT,
        "softmax_scale": SOFTMAX_SCALE,
        "is_fp8_kvcache": True,
        "indices": pad(case.indices, (0, -case.indices.shape[2] % 64), value=-1).int(),
    }
    return PeerCall(
        problem,
        "flash_mla:flash_mla_with_kvcache",
        arguments,
        "; ".join(notes),
        output=lambda result: result[0][:, :, :heads],
        state=lambda module: {"tile_scheduler_metadata": module.get_mla_metadata()[0]},
    )


def _describe(problem: Attention) -> str:
    q = "e4m3" if problem.q.dtype is E4M3 else "bf16"
    kv = "e4m3" if problem.k.dtype is E4M3 else "bf16"
    layout = "unpaged" if problem.block_table is None else "paged"
    scales = "" if problem.k_scale is None else " with one scale a tensor"
    return f"{q} Q, {layout} {kv} KV{scales}"


def _scale(scale: torch.Tensor | None) -> float:
    return 1.0 if scale is None else scale.item()


def flashinfer_gqa(case: Attention, bits: int, backend: str) -> PeerCall:
    """Its decode takes bf16 Q on an e4m3 cache; its prefill gets Q in the cache's type."""
    batch, tokens, _, dim = case.q.shape
    kv_dtype = E4M3 if bits == 8 else BF16
    keys = case.sizes["keys"]
    problem = case.in_format(BF16 if tokens == 1 else kv_dtype, kv_dtype, page_size=64)
    heads_first = torch.stack((problem.k, problem.v), 1).transpose(2, 3)  # "HND", its default
    arguments = {
        "query": problem.q.flatten(0, 1),
        "kv_cache": heads_first.contiguous(),
        "workspace_buffer": _workspace(case.q.device),
        "block_tables": problem.block_table,
        "seq_lens": problem.seq_lens,
        "bmm1_scale": dim**-0.5 * _scale(problem.k_scale),
        "bmm2_scale": _scale(problem.v_scale),
        "out_dtype": BF16,
        "backend": backend,
    }
    if tokens == 1:
        function = "flashinfer.decode:trtllm_batch_decode_with_kv_cache"
        arguments["max_seq_len"] = keys
    else:
        function = "flashinfer.prefill:trtllm_batch_context_with_kv_cache"
        requests = torch.arange(batch + 1, dtype=torch.int32, device=case.q.device)
        arguments |= {"cum_seq_lens_q": requests * tokens, "cum_seq_lens_kv": requests * keys}
        arguments |= {"max_q_len": tokens, "max_kv_len": keys, "batch_size": batch, "causal": False}
    return PeerCall(
        problem,
        function,
        arguments,
        _describe(problem),
        lambda out: out.unflatten(0, (batch, tokens)),
    )


def fa4_gqa(case: Attention, bits: int) -> PeerCall:
    """Q, K and V share one type.

    So that TMA loads them, prefill is unpaged and decode's pages are whole tiles.
    """
    dtype = E4M3 if bits == 8 else BF16
    batch, tokens = case.q.shape[:2]
    problem = case.in_format(dtype, dtype, page_size=128 if tokens == 1 else None)
    function = "flash_attn.cute:flash_attn_func"
    arguments = {"q": problem.q, "k": problem.k, "v": problem.v, "num_splits": 0}
    if problem.block_table is not None:
        function = "flash_attn.cute:flash_attn_varlen_func"
        arguments |= {"page_table": problem.block_table, "seqused_k": problem.seq_lens}

    def scales(module: Any) -> dict[str, Any]:
        if problem.k_scale is None or problem.v_scale is None:
            return {}
        kv_heads = problem.k.shape[2]
        k = problem.k_scale.repeat(batch, kv_heads)
        v = problem.v_scale.repeat(batch, kv_heads)
        return {"scales": module.TensorwiseScales(k=k, v=v)}

    return PeerCall(
        problem, function, arguments, _describe(problem), lambda result: result[0], scales
    )


def sdpa(case: Attention) -> PeerCall:
    """Whichever fused kernel PyTorch picks, with no time counted for gathering or dequantising."""
    problem = case.in_format(BF16, BF16, page_size=None)
    arguments = {
        "query": problem.q.transpose(1, 2).contiguous(),
        "key": problem.k.transpose(1, 2).contiguous(),
        "value": problem.v.transpose(1, 2).contiguous(),
        "enable_gqa": True,
    }
    function = "torch.nn.functional:scaled_dot_product_attention"
    return PeerCall(
        problem, function, arguments, _describe(problem), lambda out: out.transpose(1, 2)
    )


def _is_gqa_decode(problem: Attention) -> bool:
    return problem.sizes["tokens"] == 1


def _fits_fa4(problem: Attention) -> bool:
    return problem.sizes["dim"] <= 256


def _fits_xqa(problem: MlaDecode) -> bool:
    return problem.q_nope.shape[1:3] == (1, 128)


def _both_widths(peer: Peer) -> list[Peer]:
    return [
        replace(peer, name=f"{peer.name}-{bits}bit", prepare=partial(peer.prepare, bits=bits))
        for bits in (8, 16)
    ]


_FLASHINFER = "flashinfer-python"
_TRTLLM = "flashinfer-trtllm"
_XQA = "flashinfer-xqa"

_IN_BOTH_WIDTHS = (
    Peer(
        _TRTLLM, _FLASHINFER, MlaDecode, _DATA_CENTRE, partial(flashinfer_mla, backend="trtllm-gen")
    ),
    Peer(
        "flashinfer-cute",
        _FLASHINFER,
        MlaDecode,
        _DATA_CENTRE,
        partial(flashinfer_mla, backend="cute-dsl"),
    ),
    Peer(_XQA, _FLASHINFER, MlaDecode, _DESKTOP, partial(flashinfer_mla, backend="xqa"), _fits_xqa),
    Peer("tokenspeed", "tokenspeed-mla", MlaDecode, _DATA_CENTRE, tokenspeed_mla),
    Peer("fa4", "flash-attn-4", MlaDecode, _DATA_CENTRE, fa4_mla),
    Peer(_TRTLLM, _FLASHINFER, SparseMla, _DATA_CENTRE, flashinfer_sparse),
    Peer(
        _TRTLLM, _FLASHINFER, Attention, _DATA_CENTRE, partial(flashinfer_gqa, backend="trtllm-gen")
    ),
    Peer(
        _XQA,
        _FLASHINFER,
        Attention,
        _HOPPER + _DESKTOP,
        partial(flashinfer_gqa, backend="xqa"),
        _is_gqa_decode,
    ),
)
PEERS = (
    *(each for peer in _IN_BOTH_WIDTHS for each in _both_widths(peer)),
    Peer("flashmla", "flash-mla", MlaDecode, _HOPPER + _DATA_CENTRE, flash_mla),
    Peer("flashmla", "flash-mla", SparseMla, _HOPPER + _DATA_CENTRE, flash_mla_sparse),
    Peer("fa4-8bit", "flash-attn-4", Attention, _DATA_CENTRE, partial(fa4_gqa, bits=8), _fits_fa4),
    Peer("fa4-16bit", "flash-attn-4", Attention, _ALL, partial(fa4_gqa, bits=16), _fits_fa4),
    Peer("sdpa-16bit", "torch", Attention, _ALL, sdpa),
)


def peers_of(problem: BenchProblem) -> dict[str, Peer]:
    if isinstance(problem, Attention) and problem.options["causal"]:
        return {}  # none is set up with a mask
    return {peer.name: peer for peer in PEERS if isinstance(problem, peer.operator)}
