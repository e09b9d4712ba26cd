"""What Nsight needs: the command, the operators' ranges, and names and line info in the kernels."""

import inspect
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import cute_kernels as ck
import ptxcheck
from cute_kernels.cli import profile
from cute_kernels.cli.main import main
from cute_kernels.ops.nvtx import SWITCH, nvtx_range
from scripts.workloads import WORKLOADS
from tests.kernels.audit import sass_of
from tests.kernels.cases import as_cases

FOLDER = Path(__file__).parents[2] / "scripts"
SCRIPTS = [path for path in sorted(FOLDER.glob("*.py")) if '__name__ == "__main__"' in path.read_text()]


def python(*words, **environment):
    command = [sys.executable, *map(str, words)]
    return subprocess.run(command, cwd=FOLDER.parent, env=os.environ | environment, capture_output=True, text=True)


def test_no_script_hides_a_standard_module():
    """`python scripts/X.py` puts the folder first on the path."""
    assert not {path.stem for path in FOLDER.iterdir()} & sys.stdlib_module_names


@pytest.mark.full
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_a_script_starts_by_its_path_and_as_a_module(script):
    for start in ([script], ["-m", f"scripts.{script.stem}"]):
        finished = python(*start, "--help")
        assert finished.returncode == 0 and "usage:" in finished.stdout, finished.stderr


def test_an_option_for_the_profiler_replaces_ours(capsys):
    assert main(["profile", "output-tp8", "--print", "--", "--set", "basic", "-k", "linear"]) == 0
    printed = capsys.readouterr().out
    assert printed.startswith(f"{SWITCH}=1 ncu ") and "--profile-from-start=off" in printed
    assert printed.count("--set") == 1 and f"--set basic -k linear {sys.executable}" in printed


def test_a_contender_that_the_case_lacks_is_refused(capsys):
    assert main(["profile", "output-tp8", "--contender=flashmla"]) == 2
    assert "it has cute-kernels, pytorch" in capsys.readouterr().err


def test_without_a_gpu_the_profiled_program_says_so():
    words = profile.command("ncu", "output-tp8", "cute-kernels", Path("report"), [])
    finished = python(*words[words.index(sys.executable) + 1 :], CUDA_VISIBLE_DEVICES="")
    assert finished.returncode == 2 and "sees no GPU" in finished.stderr


@pytest.mark.parametrize("tool", profile.TOOLS)
def test_an_installed_profiler_takes_the_options(tool, tmp_path):
    if shutil.which(tool) is None:
        pytest.skip(f"{tool} is not on the PATH")
    words = profile.command(tool, "output-tp8", "cute-kernels", tmp_path / "report", [])
    finished = subprocess.run(words, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True)
    # With no driver ncu stops short of the program, but after it has parsed its options.
    assert re.search("sees no GPU|failed to connect to the CUDA driver", finished.stdout + finished.stderr)


def test_with_nvtx_off_an_operator_is_not_wrapped(monkeypatch):
    monkeypatch.delenv(SWITCH, raising=False)
    assert nvtx_range(python) is python


def test_with_nvtx_on_a_call_opens_a_range_with_its_name(monkeypatch):
    monkeypatch.setenv(SWITCH, "1")
    pushed, wrapped = [], nvtx_range(abs)

    def watch(frame, event, _):
        if event == "call" and frame.f_code is torch.cuda.nvtx.range_push.__code__:
            pushed.append(frame.f_locals["msg"])

    sys.setprofile(watch)
    try:
        for _ in range(2):
            if torch.version.cuda:
                assert wrapped(-1) == 1
            else:
                with pytest.raises(RuntimeError, match="NVTX"):  # a CPU build of torch has none
                    wrapped(-1)
    finally:
        sys.setprofile(None)
    assert pushed == ["ck.abs", "ck.abs"]


LAUNCH_NOTHING = ("supports", "nvfp4_views")


@pytest.mark.parametrize("name", [name for name in ck.__all__ if name.islower() and name not in LAUNCH_NOTHING])
def test_every_operator_has_a_range(name):
    assert inspect.getsource(getattr(ck, name)).startswith(("@nvtx_range\n", "@operator("))


@pytest.mark.parametrize("workload", as_cases(WORKLOADS), ids=lambda workload: workload.name)
def test_kernels_have_short_names_and_point_at_our_source(workload):
    with ptxcheck.checking(sms=workload.sms, execute=False) as report:
        workload.call()
    for launch in report.launches:
        (entry,) = re.findall(r"\.entry (\w+)", launch.binary.ptx.read_text())
        assert re.fullmatch(rf"{launch.kernel}(_\w{{1,10}})?", entry) and len(entry) <= 32
        listing = sass_of(launch.binary)
        ours = {
            (file, int(line))
            for file, line in re.findall(r'File "(.+?)", line (\d+)', listing)
            if "/cute_kernels/kernels/" in file
        }
        # The compiler numbers each further line of an inline asm block, such as a wait's loop, as one more source line.
        # The shortest kernel, a copy, has three lines that make instructions.
        assert len(ours) >= 3 and all(line <= len(Path(file).read_text().splitlines()) + 8 for file, line in ours)
