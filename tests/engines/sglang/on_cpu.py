"""What SGLang needs to run on a CPU without its compiled extensions. Import this before SGLang."""

import importlib.abc
import importlib.machinery
import os
import sys
from unittest.mock import MagicMock

import transformers.utils


class _NoImages(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """SGLang always imports torchvision, for its vision models, and PyPI's does not load beside a CPU's torch."""

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] == "torchvision" or name == "sglang.srt.multimodal.exact_gpu_image_preprocess":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return MagicMock(name=spec.name, __path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


transformers.utils.is_torchvision_available()  # transformers remembers the true answer
sys.meta_path.insert(0, _NoImages())
os.environ["SGLANG_ROPE_CACHE_FP32"] = "1"  # as it is on a GPU
os.environ["SGLANG_CPU_OMP_THREADS_BIND"] = "0|1"  # or else it wants a NUMA node for each rank


def use_portable_paths():
    """Where SGLang has no branch for a plain CPU, take one that runs on it."""
    from sglang.kernels.ops.speculative import cache_locs, spec_tree
    from sglang.srt.models.deepseek_common import deepseek_weight_loader

    spec_tree._is_xpu = cache_locs._is_xpu = True  # Triton's kernels for drafts, which its interpreter runs
    deepseek_weight_loader._is_cuda = True  # it widens an FP8 kv_b_proj to bf16, in plain PyTorch
