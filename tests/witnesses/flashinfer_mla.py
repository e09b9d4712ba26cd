"""FlashInfer's FP8 MLA decode in CuTe DSL, compiled from the installed package as it stands.

The launch is written from `BlackwellMultiHeadLatentAttentionForwardFP8.__call__`, for 128 heads, one query token and
one split. CTA pairs share each MMA, and 16 warps take six roles.
"""

import math
import struct
import tempfile
import warnings
from pathlib import Path

import torch

import ptxcheck
from cute_kernels.runtime.launch import Operand, TensorMap
from ptxcheck import cubin
from tests.witnesses.trial import Answer, Trial

HEADS, LATENT, ROPE, PAGE = 128, 512, 64, 64
# SplitKVKernelSharedStorage: barriers, 2 stages of P, 3 of K, Q, 2 of V, the softmax's exchanges, and two words.
SHARED_BYTES = 1024 + 2 * 64 * 128 + (3 + 1) * 64 * (LATENT + ROPE) + 2 * 128 * 256 + 2048


def _compile():
    """The PTX and its register count, for the signature and options of FlashInfer's own launcher."""
    import cutlass
    from cutlass import Float32, Int32, cute
    from flashinfer.cute_dsl.attention.monolithic.mla_decode_fp8 import BlackwellMultiHeadLatentAttentionForwardFP8

    def sizes(count):
        return tuple(cute.sym_int() for _ in range(count))

    def strided(rank):
        shape, strides = (*sizes(rank - 1), cute.sym_int(divisibility=16)), (*sizes(rank - 1), 1)
        return cute.runtime.make_fake_tensor(cutlass.Float8E4M3FN, shape, stride=strides, assumed_align=16)

    def compact(dtype, *shape):
        order = tuple(reversed(range(len(shape))))
        return cute.runtime.make_fake_compact_tensor(dtype, shape, stride_order=order, assumed_align=16)

    kernel = BlackwellMultiHeadLatentAttentionForwardFP8(
        acc_dtype=Float32,
        lse_dtype=Float32,
        mma_qk_tiler_mn=(128, 128),
        mma_pv_tiler_mn=(128, 256),
        max_active_clusters=74,
        page_size=PAGE,
        skip_correction_threshold=0.0,
        is_persistent=False,
        is_var_seq=True,
        is_var_split_kv=False,
        enable_pdl=True,
        num_heads=HEADS,
    )
    arguments = {
        "q_latent": strided(4),
        "q_rope": strided(4),
        "c_latent": strided(3),
        "c_rope": strided(3),
        "page_table": compact(Int32, *sizes(2)),
        "o": compact(cutlass.BFloat16, *sizes(3), cute.sym_int(divisibility=16)),
        "lse": compact(Float32, *sizes(3)),
        "workspace": None,
        "split_kv": Int32(1),
        "cache_seqs": compact(Int32, *sizes(1)),
        "cum_seq_lens_q": None,
        "causal_seqlens_kv_global": None,
        "cp_rank": Int32(0),
        "block_split_kvs": None,
        "softmax_scale": Float32(1),
        "output_scale": Float32(1),
        "lse_scale": Float32(1),
        "stream": cute.runtime.make_fake_stream(),
    }
    with tempfile.TemporaryDirectory() as folder:
        options = f"--enable-tvm-ffi --opt-level 2 --gpu-arch sm_100a --keep-ptx --keep-cubin --dump-dir {folder}"
        cute.compile(kernel, *arguments.values(), options=options)
        (ptx,), (binary,) = Path(folder).glob("*.ptx"), Path(folder).glob("*.cubin")
        return ptx.read_text(), cubin.resources(binary).registers


def _map(tensor, rows, columns):
    return TensorMap.of(
        Operand(tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor), (1, rows, columns), columns
    )


def _layout(sizes, strides=()):
    """The run-time part of a CuTe tensor, after its pointer."""
    return struct.pack("i" * len(sizes) + "q" * len(strides), *sizes, *strides)


def _reference(q, pool, table, lengths, scale):
    outputs, lses = [], []
    for query, pages, length in zip(q.double(), table, lengths, strict=True):
        keys = pool.double()[pages].flatten(0, 1)[:length]
        scores = query @ keys.T * scale
        outputs.append(scores.softmax(-1) @ keys[:, :LATENT])
        lses.append(scores.logsumexp(-1))
    return torch.stack(outputs), torch.stack(lses)


def decode(lengths=(460, 70)):
    """Four tiles of keys wrap the rings of K and V. Both sequences end inside a page."""
    with warnings.catch_warnings(action="ignore"):
        ptx, registers = _compile()
    generator, batch, width, scale = torch.Generator().manual_seed(0), len(lengths), 8, 0.08
    pages = batch * width
    q = torch.randn(batch, HEADS, LATENT + ROPE, generator=generator).to(torch.float8_e4m3fn)
    pool = torch.randn(pages, PAGE, LATENT + ROPE, generator=generator).to(torch.float8_e4m3fn)
    table = torch.randperm(pages, generator=generator).view(batch, width).int()
    out, lse = torch.empty(batch, HEADS, LATENT, dtype=torch.bfloat16), torch.empty(batch, HEADS)

    by_one = struct.pack("3i", 1, 0, 0)  # a FastDivmod divisor of 1 needs no multiplier and no shifts
    arguments = {
        "tiled_mma_qk": bytes(64),  # every field is off: accumulate, negate, disabled lanes
        "tiled_mma_pv": bytes(64),
        "tma_atom_q_latent": _map(q[..., :LATENT], 64, 128),
        "mQL": _layout((LATENT, batch)),
        "tma_atom_q_rope": _map(q[..., LATENT:], 64, ROPE),
        "mQR": _layout((ROPE, batch)),
        "tma_atom_c_latent": _map(pool[..., :LATENT], PAGE, 128),
        "mCL": _layout((PAGE, LATENT, pages)),
        "tma_atom_c_rope": _map(pool[..., LATENT:], PAGE, ROPE),
        "mKR": _layout((PAGE, ROPE, pages)),
        "tma_atom_c_latent_transpose": _map(pool[..., :LATENT], PAGE, 128),
        "mCLT": _layout((LATENT, PAGE, pages)),
        "mPT": (table, _layout((width, batch), (width,))),
        "mO": (out, _layout((LATENT, 1, batch), (LATENT, 128 * LATENT, HEADS * LATENT))),
        "mLSE": (lse, _layout((1, batch), (HEADS,))),
        "split_kv": 1,
        "cache_seqs": (torch.tensor(lengths, dtype=torch.int32), _layout((batch, 0))),  # the 0 is padding
        "cp_rank": 0,
        "softmax_scale_log2": scale * math.log2(math.e),
        "output_scale": 1.0,
        "lse_scale": math.log(2),
        "problem_shape_b": batch,
        "problem_shape_s": 1,
        "scheduler.split_kv": 1,
        "problem_shape_b_fdd": b"\xff" * 12,  # only the persistent scheduler divides by the batch
        "problem_shape_s_fdd": by_one,
        "split_kv_fdd": by_one,
    }
    geometry = ptxcheck.Geometry((2, batch, 1), (512, 1, 1), SHARED_BYTES, (2, 1, 1), pdl=True)
    expected_out, expected_lse = _reference(q, pool, table, lengths, scale)
    # The kernel rounds each probability to e4m3 for the second product, and sums them unrounded for the LSE.
    answers = [Answer(out, expected_out, 0.05), Answer(lse, expected_lse, 1e-5)]
    return Trial(ptx, geometry, arguments, registers, answers)


WITNESSES = {"flashinfer-mla-fp8": decode}
