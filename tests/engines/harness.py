"""Runs an engine in a process of its own, on loopback and with its usage statistics off."""

import os
import pickle
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]

SETTINGS = {
    # Unless it is told its address, an engine finds it by aiming a socket at a public one.
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_DO_NOT_TRACK": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # vLLM stays in the process that `ptxcheck.checking` covers.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # The engines' own Triton kernels run on the CPU, even beside a GPU.
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def in_new_process(function, *args, environment=None, **kwargs):
    """`function(*args, **kwargs)` in a new interpreter: an engine keeps global state, and patches torch.

    `function` is at the top level of its module, or is named as "module:function", so that this process need not
    import the engine. Its arguments and result are pickled. Its output goes to pytest's capture.
    """
    name = function if isinstance(function, str) else f"{function.__module__}:{function.__name__}"
    with tempfile.TemporaryDirectory() as folder:
        call, result = Path(folder, "call"), Path(folder, "result")
        call.write_bytes(pickle.dumps((args, kwargs)))
        caches = {"VLLM_CACHE_ROOT": f"{folder}/vllm", "SGLANG_CACHE_DIR": f"{folder}/sglang"}
        subprocess.run(
            [sys.executable, "-m", "tests.engines.child", name, call, result],
            cwd=ROOT,
            env=os.environ | caches | (environment or {}) | SETTINGS,
            check=True,
        )
        return pickle.loads(result.read_bytes())
