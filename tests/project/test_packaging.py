"""The library as a user installs it: outside the checkout, from a wheel or a git URL."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.project.test_examples import NOT_IN_A_PLAIN_INSTALLATION, PRINTED

pytestmark = pytest.mark.full

ROOT = Path(__file__).parents[2]
CONFIG = {"hidden_size": 128, "num_attention_heads": 128, "q_lora_rank": 64, "kv_lora_rank": 512}
CONFIG |= {"qk_rope_head_dim": 64, "qk_nope_head_dim": 64, "v_head_dim": 64}
CONFIG |= {"model_type": "deepseek_v3", "rope_theta": 1e4}

# The development environment has the checkout on its path.
OUTSIDE = """
import os, sys
sys.path = [entry for entry in sys.path if not os.path.isdir(os.path.join(entry, "ptxcheck"))]
"""
DECODE_STEP = """
import torch, cute_kernels as ck
assert ck.__file__.startswith(os.environ["PYTHONPATH"])
shapes = ((64, 64), (64, 2 * 192), (2, 128, 512), (64, 576), (64,), (512,), (2, 512, 8), (16, 64), (1, 1, 64), (64,))
*weights, w_uv, w_o, x, rotary = (torch.rand(shape, dtype=torch.bfloat16) for shape in shapes)
cache, zero = ck.MlaCache.allocate(1, 64, "fp8_ds_mla"), torch.zeros(1, 1, dtype=torch.int64)
q_nope, q_rope, _ = ck.mla_prolog(x, ck.MlaPrologWeights.pack(*weights), rotary, rotary, zero, cache)
out = ck.mla_decode(q_nope, q_rope, cache, zero, zero[0] + 1, softmax_scale=0.1)
torch.testing.assert_close(out[0, 0], cache.read(zero[0])[0].bfloat16().expand(2, 512))  # the only key's value
assert ck.mla_output(out, ck.MlaOutputWeights.pack(w_uv, w_o)).gt(0).all()
assert not torch.cuda.is_initialized() and not {"cutlass", "tvm_ffi"} & set(sys.modules)
"""
SERVER = """
import json, logging, sys, torch, transformers, ptxcheck, cute_kernels
from cute_kernels.nn import MlaAttention
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Attention
logging.basicConfig(level=logging.INFO, stream=sys.stdout)
config = transformers.DeepseekV3Config(**json.load(open("config.json")), num_key_value_heads=128)
layer = MlaAttention.from_huggingface(DeepseekV3Attention(config, 0).bfloat16()).allocate_cache(4)
with ptxcheck.checking(execute=False) as report:
    for requests, tokens, pages in ((1, 1, 2000), (40, 1, 1), (7, 3, 9), (2, 900, 64)):
        table = torch.zeros(requests, pages, dtype=torch.int32)
        step = layer.plan(table, table[:, 0] + tokens, tokens=tokens)
        layer(torch.zeros(requests, tokens, 128, dtype=torch.bfloat16), step)
print(cute_kernels.__file__, len({launch.binary for launch in report.launches}))
"""


def run(*words, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def pip(*words):
    run(sys.executable, "-m", "pip", *words, "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir")


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """From a repository of the checkout's files as they are now."""
    base = tmp_path_factory.mktemp("packaging")
    shutil.copytree(
        ROOT, base / "clone", symlinks=True, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build")
    )
    for words in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=test@test", "commit", "-m", "."]):
        run("git", "-C", base / "clone", *words)
    pip("install", "--no-compile", "--target", base / "git", f"git+{(base / 'clone').as_uri()}")
    pip("wheel", "--wheel-dir", base, base / "clone")
    pip("install", "--no-compile", "--target", base / "wheel", *base.glob("*.whl"))
    (base / "pipelines.py").write_text("raise ImportError('the user has a module of this name')")
    (base / "config.json").write_text(json.dumps(CONFIG))
    return base


def python(base, way, code, *path):
    own = {"PYTHONPATH": os.pathsep.join(map(str, (base / way, *path))), "CUTE_KERNELS_CACHE": str(base / "cache")}
    return run(sys.executable, "-c", code, cwd=base, env=os.environ | own)


def command(base, way, *words):
    script = base / way / "bin/cute-kernels"
    code = f"import runpy, warnings; warnings.simplefilter('always'); sys.argv = {[script.name, *words]}\n"
    return python(base, way, f"{OUTSIDE}{code}runpy.run_path('{script}', run_name='__main__')")


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_it_has_one_top_level_name_and_runs_a_decode_step_without_cuda_or_the_dsl(installed, way):
    def is_ruffs(file):
        return file.name == "ruff.toml" or ".ruff_cache" in file.parts

    def files(root):
        walk = os.walk(root / "cute_kernels", followlinks=True)
        found = (Path(folder, name) for folder, _, names in walk for name in names)
        return {file.relative_to(root) for file in found if file.suffix != ".pyc" and not is_ruffs(file)}

    tops = {path.name.partition("-")[0] for path in (installed / way).iterdir()}
    assert tops == {"bin", "cute_kernels"}
    assert (
        files(installed / way) == files(ROOT) >= {Path("cute_kernels/py.typed"), Path("cute_kernels/pipelines/ring.py")}
    )
    python(installed, way, OUTSIDE + DECODE_STEP)


def test_a_wheel_has_bench_and_profile(installed):
    assert "output-fp8" in command(installed, "wheel", "bench", "--help").stdout
    assert "-m cute_kernels profile glm" in command(installed, "wheel", "profile", "glm", "--print").stdout


@pytest.mark.parametrize("name", PRINTED)
def test_an_example_runs_on_the_wheel_alone(installed, name):
    code = f"import runpy; sys.modules.update(dict.fromkeys({NOT_IN_A_PLAIN_INSTALLATION}))\n"
    code += f"runpy.run_path('{ROOT}/examples/{name}.py', run_name='__main__')"
    assert PRINTED[name] in python(installed, "wheel", OUTSIDE + code).stdout


def test_a_git_installation_compiles_a_kernel(installed):
    only_one = "from cute_kernels.bench.layers import GqaLayer; GqaLayer.recipes = lambda self: [self.append_kv]\n"
    only_one += "from cute_kernels.cli import build; build.engine_recipes = lambda layer: []\n"
    build = "from cute_kernels.cli.main import main; sys.exit(main(['build', 'llama-3-8b']))"
    assert "Compiled 1," in python(installed, "git", OUTSIDE + only_one + build).stdout


def test_after_a_wheel_has_built_a_model_without_warnings_a_server_compiles_nothing(installed):
    built = command(installed, "wheel", "build", ".", "--sms", "148")
    assert not built.stderr and "and found 0" in built.stdout
    file, kernels = python(installed, "wheel", SERVER, ROOT).stdout.split()  # a compilation would add a line
    assert file.startswith(str(installed / "wheel")) and int(kernels) >= 7
