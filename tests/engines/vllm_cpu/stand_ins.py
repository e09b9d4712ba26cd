"""PyTorch in place of those of vLLM's GPU kernels that the tests reach. vLLM's code around them runs."""

import numpy
import torch
import triton.language as tl
from triton.runtime import interpreter
from vllm.forward_context import get_forward_context
from vllm.model_executor.kernels import linear
from vllm.model_executor.kernels.linear.fp8.cutlass import CutlassFp8BlockLinearKernel
from vllm.model_executor.kernels.linear.fp8.deep_gemm import DeepGemmFp8BlockLinearKernel
from vllm.model_executor.layers.quantization.utils import fp8_utils
from vllm.model_executor.models import deepseek_v2
from vllm.models.deepseek_v32.common import kernels as sparse_kernels
from vllm.platforms.interface import PlatformEnum
from vllm.utils import deep_gemm

from tests.engines.vllm_cpu.models import is_selected

BLOCK = 128


def install(fp8_kernel):
    linear._POSSIBLE_FP8_BLOCK_KERNELS[PlatformEnum.CPU] = [FP8_KERNELS[fp8_kernel]]
    fp8_utils.transform_sf_into_required_layout = pack_scales
    deepseek_v2.Indexer = Indexer
    interpreter._convert_float = convert_float
    # The indexer's cache then has the format that it has on a B200.
    sparse_kernels.mqa_logits_use_mx_scales = deep_gemm.mqa_logits_use_mx_scales = lambda: True


_NARROW_TYPES = {tl.bfloat16: (torch.bfloat16, torch.uint16), tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8)}


def convert_float(values, source, target, rounding, others=interpreter._convert_float):
    """To the nearest, as on a GPU. Triton's interpreter truncates to bf16, and drops a carry into e4m3's exponent."""
    if source != tl.float32 or target not in _NARROW_TYPES:
        return others(values, source, target, rounding)
    dtype, bits = _NARROW_TYPES[target]
    return torch.from_numpy(numpy.array(values).view(numpy.float32)).to(dtype).view(bits).numpy()


def pack_scales(sf, mn, k, **_):
    """DeepGEMM's layout on Blackwell, from fp32 [1, mn / 128, k / 128].

    Each row of the weight gets its block's exponents, four to an int32, and the rows are innermost.
    """
    exponents = (sf.view(torch.int32) >> 23).to(torch.uint8).repeat_interleave(BLOCK, -2)[:, :mn]
    padded = torch.nn.functional.pad(exponents, (0, -exponents.shape[-1] % 4))
    return padded.view(torch.int32).mT.contiguous().mT


def dequantised(weight, scale):
    if scale.dtype is torch.int32:
        by_row = scale.clone(memory_format=torch.contiguous_format).flatten().view(torch.float8_e8m0fnu)
        by_row = by_row.view(len(weight), -1).float()
    else:
        by_row = scale.repeat_interleave(BLOCK, 0)[: len(weight)]
    return weight.float() * by_row.repeat_interleave(BLOCK, 1)[:, : weight.shape[1]]


class _InPyTorch:
    apply_input_quant = False

    @classmethod
    def is_supported(cls, compute_capability=None):
        return True, None

    @classmethod
    def can_implement(cls, config):
        return True, None

    def input_quant_key(self):
        return None

    def apply_block_scaled_mm(self, A, B, As, Bs):
        return A.float() @ dequantised(B, Bs).T


class Cutlass(_InPyTorch, CutlassFp8BlockLinearKernel):
    """It keeps the checkpoint's scales."""


class DeepGemm(_InPyTorch, DeepGemmFp8BlockLinearKernel):
    """vLLM requantises its weights to scales that are powers of two, and packs those."""

    def __init__(self, config):
        super().__init__(config)
        self.is_deep_gemm_supported = True
        self.use_deep_gemm_e8m0 = True

    def process_weights_after_loading(self, layer):
        super().process_weights_after_loading(layer)
        layer.quant_method.use_deep_gemm = True


class Unknown(_InPyTorch, linear.Fp8BlockLinearKernel):
    """One whose layout the plugin has not been told."""


FP8_KERNELS = {"cutlass": Cutlass, "deep_gemm": DeepGemm, "unknown": Unknown}


class Indexer(torch.nn.Module):
    """Selects keys by their positions alone. It leaves -1 in the place of each that it does not select."""

    def __init__(self, vllm_config, config, hidden_size, q_lora_rank, quant_config, cache_config, buffer, *_, **__):
        super().__init__()
        self.topk_tokens = config.index_topk
        self.topk_indices_buffer = buffer

    def forward(self, hidden_states, low_rank_query, positions, rotary_emb):
        if get_forward_context().attn_metadata is not None:
            keys = torch.arange(self.topk_tokens)
            self.topk_indices_buffer[: len(positions)] = keys.where(is_selected(positions[:, None], keys), -1)
