"""`cute-kernels info`, `build` and `selftest`."""

import contextlib
import dataclasses
import random
import re
import sys
import threading

import pytest
import torch

import cute_kernels as ck
import ptxcheck
from cute_kernels.bench.calls import Batch
from cute_kernels.bench.cases import WrongResult
from cute_kernels.bench.inputs import Inputs
from cute_kernels.bench.layers import GqaLayer
from cute_kernels.bench.machine import SM_COUNTS
from cute_kernels.cli import build, selftest, trial
from cute_kernels.cli.checks import CHECKS, checks_for
from cute_kernels.cli.main import main
from cute_kernels.formats import FORMATS, INDEX_FORMATS
from cute_kernels.kernels.common.loader import LoadMethod
from cute_kernels.runtime import cache, compiler
from cute_kernels.runtime.executor import DEBUG_SWITCH
from cute_kernels.runtime.target import ARCHITECTURES, Target, find_gpu
from tests.scripts.test_workloads import kernel_classes

B200 = Target("sm_100a", 148)
CPU = torch.device("cpu")


def test_info_names_the_versions_the_cache_and_the_operators(capsys):
    assert main(["info"]) == 0
    text = capsys.readouterr().out
    assert all(part in text for part in (torch.__version__, compiler.toolchain(), str(cache.cache_folder())))
    assert re.findall(r"^(sm_\w+) .* (\w+) kernels", text, re.MULTILINE) == [
        (arch, "sm100" if arch.startswith("sm_10") else "warp_mma") for arch in ARCHITECTURES.values()
    ]
    assert "mla_decode, mla_decode_output, mla_layer, mla_output" in text


def test_build_compiles_with_progress_and_says_if_it_cannot_keep_the_result(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv(cache.SWITCH, str(tmp_path / "cache"))
    monkeypatch.setattr(GqaLayer, "recipes", lambda layer: [layer.merge_states])
    monkeypatch.setattr(build, "engine_recipes", lambda layer: [])
    for state, total in ((r"[\d.]+ s", "Compiled 1, and found 0"), ("cached", "Compiled 0, and found 1")):
        assert main(["build", "llama-3-8b", "--arch", "sm_103a"]) == 0
        assert re.search(rf"\[1/1\] merge_states-sm_103a-\w+ {state}\n{total}", capsys.readouterr().out)
    (tmp_path / "cache").chmod(0o777)
    assert main(["build", "llama-3-8b"]) == 2 and "another user can write it" in capsys.readouterr().err


@pytest.mark.parametrize("arch", ARCHITECTURES.values())
def test_build_has_sm_counts_for_each_target_unless_it_is_given_one(arch):
    assert build.targets_for(arch, None) == [Target(arch, sms) for sms in SM_COUNTS[arch]] != []
    assert build.targets_for(arch, 77) == [Target(arch, 77)]


def start(name, arch):
    with ptxcheck.checking(arch=arch, sms=SM_COUNTS[arch][0], has_driver=True):
        CHECKS[name].recipe(Inputs("cpu"), CHECKS[name].batch)()


def test_the_self_test_reaches_every_kernel(launches):
    for arch in ("sm_100a", "sm_90a"):
        for name in checks_for(Target(arch, 1)):
            start(name, arch)
    kernels = [kernel for kernel, _ in launches]
    projections = [kernel.projection for kernel in kernels if hasattr(kernel, "projection")]
    assert set(map(type, kernels + projections)) == kernel_classes()


def test_the_self_test_takes_every_format_of_mla_rows_and_index_keys():
    given = [each for check in CHECKS.values() for each in check.recipe(Inputs("cpu"), check.batch).arguments.values()]
    for kind, formats in ((ck.MlaCache, FORMATS), (ck.IndexCache, INDEX_FORMATS)):
        assert {each.format for each in given if isinstance(each, kind)} == set(formats)


@pytest.mark.parametrize(
    ("name", "arch", "load_method"),
    [
        ("mla_decode-cp.async", "sm_100a", LoadMethod.COPY),
        ("mla_decode-cp.async", "sm_120a", LoadMethod.COPY),
        ("sparse_mla-narrow", "sm_90a", LoadMethod.COPY),
        ("sparse_mla-narrow", "sm_120a", LoadMethod.GATHER),
    ],
)
def test_the_self_test_takes_each_way_of_loading(name, arch, load_method, launches):
    start(name, arch)
    assert launches[0][0].config.load_method is load_method


def test_the_switch_gives_a_b200_the_other_back_ends_checks():
    own = checks_for(B200)
    switched = checks_for(Target("sm_100a", 148, forces_warp_mma=True))
    assert switched == checks_for(Target("sm_90a", 132))
    assert "attention-prefill" in set(own) - set(switched)
    assert own[:4] == switched[:4] == ["merge_states", "append_kv", "append_mla", "ring_copy"]


def on_target(name, arch):
    is_default = name == "ring_copy" or (name, arch) == ("append_mla", "sm_100a")
    return pytest.param(name, arch, marks=[pytest.mark.full] * (not is_default))


@pytest.mark.parametrize(
    ("name", "arch"),
    [
        *(on_target(name, arch) for arch in ("sm_100a", "sm_90a", "sm_120a") for name in checks_for(Target(arch, 8))),
        *(on_target(name, arch) for arch in ("sm_103a", "sm_121a") for name in list(CHECKS)[:4]),
    ],
)
def test_each_check_passes_in_ptxcheck(name, arch, capsys):
    session = ptxcheck.Session(Target(arch, 8), random.Random(0), plans={})
    assert trial.run_check(CHECKS[name], CPU, session), capsys.readouterr().out
    calls = 3 if CHECKS[name].second_thread else 2
    assert len(session.launches) == calls * capsys.readouterr().out.count("starting ") > 0


def test_a_second_thread_launches_the_kernel_itself():
    threads = []
    check = dataclasses.replace(CHECKS["ring_copy"], second_thread=True)
    session = ptxcheck.Session(B200, random.Random(0), lambda *_: threads.append(threading.current_thread()), plans={})
    assert trial.run_check(check, CPU, session)
    assert threads[0] is threading.current_thread() is not threads[-1]


def test_the_layer_attends_to_the_rows_that_it_has_just_written():
    call = CHECKS["layer"].recipe(Inputs("cpu"), Batch(2, keys=40))
    expected = call()
    call.poison()
    assert all(part.isnan().all() for part in call.written())
    assert torch.equal(call(), expected) and expected.isfinite().all()


@pytest.mark.parametrize("fault", ["none", "a bit flips", "nothing is written"])
def test_one_odd_replay_in_a_thousand_is_found(fault):
    result = torch.empty(3, 8, dtype=torch.bfloat16)
    events = []

    def replay():
        events.append("replay")
        is_odd = len(events) == 2 * 700
        if not (is_odd and fault == "nothing is written"):
            result.fill_(1).view(torch.int16)[2, 5] ^= is_odd and fault == "a bit flips"

    with contextlib.nullcontext() if fault == "none" else pytest.raises(WrongResult, match="1 of 1000 replays"):
        trial.repeat(replay, [result], lambda: events.append("poison"), CHECKS["layer"].replays)
    assert events == ["poison", "replay"] * 1000


@pytest.mark.parametrize("name", ["merge_states", "append_mla"])
def test_a_check_fails_if_its_kernel_does_nothing(name, capsys):
    session = ptxcheck.Session(B200, random.Random(0), execute=False)
    assert not trial.run_check(CHECKS[name], CPU, session)
    assert re.search(r"first call: result 0 is off by .* rows, from \[0", capsys.readouterr().out)


CHILD = f"""
import os, sys, time
print("starting", sys.argv[1], flush=True)
if sys.argv[1] == "hangs" and os.environ.get("{DEBUG_SWITCH}"):
    sys.exit("gave up waiting")
{{"fine": lambda: 0, "wrong": lambda: 1 / 0, "dies": os.abort, "hangs": lambda: time.sleep(600)}}[sys.argv[1]]()
"""


def test_the_report_survives_a_check_that_fails_dies_or_hangs(capsys):
    assert not selftest.selftest(
        ["wrong", "dies", "hangs", "fine"], [sys.executable, "-S", "-c", CHILD], timeout=3, jobs=2
    )
    report = capsys.readouterr().out
    verdicts = re.findall(r"^(\w+) +(\w+(?: out)?) +\d+ s", report, re.MULTILINE)
    assert dict(verdicts) == {"wrong": "failed", "dies": "SIGABRT", "hangs": "timed out", "fine": "ok"}
    assert report.index("\nfine ") < report.index("--- hangs again"), "a hang must not hold back the other results"
    assert "--- hangs: timed out\nstarting hangs\n" in report and "ZeroDivisionError" in report
    assert f"--- hangs again, with {DEBUG_SWITCH}=1: failed\nstarting hangs\ngave up waiting" in report
    assert report.endswith("1 of 4 checks passed\nFailed, simplest first: wrong, dies, hangs\n")


def test_the_self_test_runs_on_a_supported_gpu_and_nowhere_else(capsys):
    assert main(["selftest", "merge"]) == (0 if find_gpu() else 2)
    printed = capsys.readouterr()
    assert torch.__version__ in printed.out and (find_gpu() or "Nothing was run" in printed.err)
    assert (
        main(["selftest", "merge", "sparce"]) == 2 and "no check's name starts with 'sparce'" in capsys.readouterr().err
    )
