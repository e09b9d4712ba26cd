"""The examples run with nothing but the package. tests/kernels/test_examples.py runs them on the kernels."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from cute_kernels import find_gpu
from examples import deepseek_decode as demo

ROOT = Path(__file__).parents[2]
NOT_IN_A_PLAIN_INSTALLATION = ("ptxcheck", "tqdm", "transformers", "safetensors", "scripts", "tests")

PRINTED = {
    "attention": "out is [102, 8, 128]; its worst row is off the fp64 reference by",
    "deepseek_decode": "Times are measured" if find_gpu() else "step 2: the hidden state is [4, 1, 7168]",
    "mla_prolog": "the cached latent rows have an RMS of 1.00",
    "mla_output": "y is [3, 1024], and differs from the 16-bit result by 1%",
    "output_gate": "y is [3, 1024], and differs from the fp32 result by 0.2%",
    "append_mla": "fp8_ds_mla: the latent is off by 3%\nint8: the latent is off by 1%",
    "sparse_mla": "64 of 1024 keys give the dense result to 0.9%",
    "two_pools": "128 + 64 rows give the unquantised result to",
    "nvfp4": "288 bytes a token, in place of 1024, give the result to",
    "indexer": "32 of 512 keys were chosen, which are 97% of the unquantised choice",
    "deepseek_v4": "ratio 4, fp8_ds_v4 cache): decoding differs from the prompt by 0.",
    "attention_pre_quant": "q has an RMS of 1.00, and the residual now 1.4",
    "glm_qkv": "q is [8, 12, 128], and the cached keys are off k by 3%",
}


def run_example(name, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name])
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")


@pytest.mark.parametrize("name", PRINTED)
def test_example(name, capsys, monkeypatch):
    for module in NOT_IN_A_PLAIN_INSTALLATION:
        monkeypatch.setitem(sys.modules, module, None)  # so that importing it fails
    run_example(name, monkeypatch)
    assert PRINTED[name] in capsys.readouterr().out


def test_the_other_examples_say_what_they_need():
    others = {path.stem: path.read_text() for path in ROOT.glob("examples/[a-z]*.py") if path.stem not in PRINTED}
    assert others.keys() == {"generate", "sharded_mla"}
    assert "the `hf` extra" in others["generate"] and "torchrun" in others["sharded_mla"]


@pytest.mark.parametrize("arch", ["sm_100a", pytest.param("sm_120a", marks=pytest.mark.full)])
def test_the_demos_progress_bars_end_at_their_totals(arch, capsys, monkeypatch):
    """On a small layer. Its context is still split, and the merge has a grid of two dimensions."""
    for name, value in {"HIDDEN": 128, "RANK": 128, "HEADS": 8, "CONTEXTS": (520,), "STEPS": 2}.items():
        monkeypatch.setattr(demo, name, value)
    monkeypatch.setattr(demo, "SM_COUNTS", {arch: (4,)})
    demo.run_in_ptxcheck(arch)
    printed = capsys.readouterr()
    assert f"compiling for {arch}" in printed.out and "merge_splits" in printed.out
    for title in ("compiling", "decoding"):
        last = [line for line in printed.err.splitlines() if line.startswith(title)][-1]
        assert re.search(r"100%.* (\d+)/\1 ", last), last


@pytest.mark.parametrize(("words", "ending"), [([], ".py"), (["ARCH=sm_120a"], ".py --arch sm_120a")])
def test_make_demo_passes_on_the_target(words, ending):
    command = ["make", "--just-print", "--assume-old=.venv/installed", "--no-print-directory", "demo", *words]
    assert subprocess.check_output(command, cwd=ROOT, text=True).strip().endswith(ending)
