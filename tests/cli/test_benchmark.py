"""What the benchmark does around the GPU: statistics, the order of check and timing, isolation, the report."""

import json
import os
import subprocess
import sys
import time
from functools import partial
from xml.etree import ElementTree

import pytest
import torch

import ptxcheck
from cute_kernels.bench import benchmark, machine, measure, rates
from cute_kernels.bench.cases import CASES, Case
from cute_kernels.bench.cases.attention import Attention
from cute_kernels.bench.cases.mla_decode import MlaDecode
from cute_kernels.bench.cases.mla_output import MlaOutput
from cute_kernels.bench.cases.mla_prolog import MlaProlog
from cute_kernels.bench.compiling import compile_case, compile_cases
from cute_kernels.bench.inputs import Inputs
from cute_kernels.bench.timing import Activity, summarise
from cute_kernels.bench.workers import Workers
from cute_kernels.cli.main import main
from cute_kernels.runtime import cache
from cute_kernels.runtime.signature import signature_of
from cute_kernels.runtime.target import ARCHITECTURES, Target, find_gpu

RATES = {rates.COPY: 2e9, rates.PRODUCTS[16]: 1e12, rates.PRODUCTS[8]: 2e12}  # made up
GQA = Case("gqa", "tiny", 1, None, partial(Attention.random, tokens=2, keys=70, heads=2, kv_heads=1))
DECODE = Case("decode", "tiny", 1, 2, partial(MlaDecode.random, batch=2, heads=8, keys=70))
PROLOG = Case("prolog", "tiny", 1, 2, partial(MlaProlog.random, tokens=3, heads=1, hidden=64, rank=64))


def trace(times_us):
    """For each time an eviction, then two kernels that overlap as they do under PDL."""
    records = []
    for index, time_us in enumerate(times_us):
        start = 1000 * index + 50
        records += [Activity(start - 50, start - 5, "evict"), Activity(start, start + 6, "down")]
        records.append(Activity(start + 4, start + time_us, "up"))
    return records


def test_a_time_runs_from_the_first_start_to_the_last_end_and_an_outlier_leaves_the_median():
    times = [12, 10, 11, 13, 900, 14, 15, 16, 17, 18, 19]
    timing = summarise(reversed(trace(times)), len(times))
    assert timing.samples_us == times
    assert (timing.p10_us, timing.median_us, timing.p90_us) == (11, 15, 19)
    assert timing.kernels == ["down", "up"]


def test_a_first_kernel_that_ends_last_ends_the_time():
    assert summarise(trace([5, 5]), 2).median_us == 6


@pytest.mark.parametrize("lost", [*({index} for index in range(9)), {1, 2, 4, 5, 7, 8}, set(range(9))])
def test_a_trace_with_lost_records_gives_no_time(lost):
    with pytest.raises(RuntimeError, match="not 3 equal calls"):
        summarise([record for index, record in enumerate(trace([10, 10, 10])) if index not in lost], 3)


def on_cpu(case, contender):
    """The benchmark's own preparation and check, on CPU tensors and with a made-up trace."""
    if contender not in (measure.OURS, measure.CHAIN):
        return {"status": "failed", "reason": "needs a GPU"}
    call, problem, note = measure.prepare(case.build("cpu"), contender)
    return {"note": note} | measure.check_then_time(problem, call, lambda _: summarise(trace([10, 12]), 2))


def test_a_wrong_result_is_never_timed():
    problem = DECODE.build("cpu")
    result = measure.check_then_time(problem, lambda: (problem.run()[0] * 1.05,), time=None)
    assert result["status"] == "wrong" and "median_us" not in result


def test_what_a_warm_up_wrote_to_the_cache_does_not_count():
    problem = PROLOG.build("cpu")
    outputs = problem.run()
    assert measure.check_then_time(problem, lambda: outputs, time=None)["status"] == "wrong"


def report_of(path, cases, run=on_cpu, arch="sm_100a", only=(), measured=RATES):
    """Whether it passed, the report, and each case's results by contender."""
    passed = benchmark.run_cases(cases, only, run, {"name": "<none>", "arch": arch}, measured, path)
    report = json.loads(path.read_text())
    return passed, report, [{result["contender"]: result for result in case["results"]} for case in report["cases"]]


def test_the_report_lists_every_contender_whatever_became_of_it(tmp_path, capsys):
    passed, report, (prolog, decode) = report_of(tmp_path / "report.json", [PROLOG, DECODE])
    printed = capsys.readouterr().out
    assert passed and report["rates"] == RATES
    assert report["versions"]["torch"] == machine.version("torch") is not None
    assert [(name, result["median_us"]) for name, result in prolog.items()] == [("cute-kernels", 11), ("pytorch", 11)]
    assert decode["flashinfer-cute-8bit"]["status"] == "failed"
    for name, distribution in (("tokenspeed-8bit", "tokenspeed-mla"), ("flashmla", "flash-mla")):
        assert decode[name]["status"] == ("failed" if report["versions"][distribution] else "absent")
    assert all(name in printed for name in decode) and "failed: needs a GPU" in printed


@pytest.mark.parametrize(
    ("arch", "case", "peers"),
    [
        ("sm_90a", DECODE, {"flashmla"}),
        ("sm_120a", DECODE, set()),  # XQA takes only 128 heads
        ("sm_121a", CASES["decode-656"], {"flashinfer-xqa-8bit", "flashinfer-xqa-16bit"}),
        ("sm_90a", CASES["gqa-decode"], {"flashinfer-xqa-8bit", "flashinfer-xqa-16bit", "fa4-16bit", "sdpa-16bit"}),
        ("sm_120a", GQA, {"fa4-16bit", "sdpa-16bit"}),
    ],
)
def test_a_peer_is_tried_only_where_it_has_a_kernel(tmp_path, arch, case, peers):
    _, _, (results,) = report_of(tmp_path / "report.json", [case], lambda *_: {"status": "wrong", "reason": ""}, arch)
    assert {name for name, result in results.items() if result["status"] != "skipped"} == {
        *peers,
        "cute-kernels",
        "pytorch",
    }


@pytest.mark.parametrize(
    ("only", "status", "passes"),
    [("cute", "wrong", False), ("cute", "failed", False), ("cute", "skipped", True), ("pytorch", "wrong", True)],
)
def test_it_goes_on_after_a_failure_and_only_our_own_counts(tmp_path, only, status, passes):
    def run(case, contender):
        return {"status": status, "reason": "off"} if case is PROLOG else on_cpu(case, contender)

    passed, _, results = report_of(tmp_path / "report.json", [PROLOG, DECODE], run, only=[only])
    assert passed == passes
    assert [result["status"] for case in results for result in case.values()] == [status, "ok"]


@pytest.mark.parametrize("measured", [RATES, {}])
def test_the_chart_has_a_bar_for_each_time_in_proportion_to_its_speed(tmp_path, measured):
    def run(case, contender):
        result = on_cpu(case, contender)
        return result | {"median_us": 44} if contender == measure.CHAIN else result

    report_of(tmp_path / "report.json", [DECODE], run, measured=measured)
    chart = ElementTree.parse(tmp_path / "report.svg")
    ours, chain = (float(bar.get("width")) for bar in chart.iterfind("{*}g/{*}rect"))
    assert ours == pytest.approx(4 * chain, rel=0.01)
    assert len(chart.findall("{*}g/{*}path")) == (2 if measured else 0)
    text = "".join(chart.getroot().itertext())
    assert "Measured on <none>" in text and "44.0 µs" in text and "failed" in text


def test_a_floor_follows_the_slower_of_the_copy_and_the_products():
    problem = MlaOutput.random("meta", tokens=4, heads=2, hidden=256, int8=True)
    assert rates.floor_us(problem, RATES) == pytest.approx(problem.least_bytes / 2e3)
    arithmetic_us = 2 * 4 * (2 * 512 * 128 / 1e6 + 256 * 256 / 2e6)
    assert rates.floor_us(problem, RATES | {rates.COPY: 1e15}) == pytest.approx(arithmetic_us)


def test_a_rate_that_fails_costs_only_the_floors_that_need_it(capsys):
    def run(name):
        return {"status": "failed", "reason": "no FP8"} if "fp8" in name else {"status": "ok", "rate": RATES[name]}

    measured = benchmark.measure_rates(run)
    assert "failed: no FP8" in capsys.readouterr().out
    assert rates.floor_us(CASES["output-bf16"].build("meta"), measured) > 0
    assert rates.floor_us(CASES["output-fp8"].build("meta"), measured) is None


@pytest.mark.parametrize("name", rates.PROBES)
def test_a_probe_does_the_work_that_it_counts(name):
    call, work = rates.PROBES[name](Inputs("cpu"), 64)
    result = call()
    assert work == (2 * result.nbytes if name == rates.COPY else 2 * 64 * result.numel())
    assert result.float().std() > 0.5  # zeros would draw less power, and run faster


def test_a_case_that_does_not_fit_is_skipped_with_the_reason():
    def exhausted():
        raise torch.OutOfMemoryError

    case = CASES["gqa-decode"]
    assert measure.if_it_fits(case, 2**30, pytest.fail)["reason"] == (
        "it needs at least 3.1 GiB, and 1.0 GiB of GPU memory are free"
    )
    assert measure.if_it_fits(case, 2**32, exhausted)["status"] == "skipped"
    assert measure.if_it_fits(case, 2**32, lambda: {"status": "ok"}) == {"status": "ok"}


@pytest.mark.parametrize("arch", ARCHITECTURES.values())
@pytest.mark.parametrize("name", ["glm", "output-tp8", "decode-fp8-b1"])
def test_compiling_a_case_ahead_gives_just_the_kernels_that_it_launches(name, arch, launches, monkeypatch):
    built = []
    monkeypatch.setattr(cache, "build", lambda kernel, signature, arch: built.append((kernel, signature)))
    compile_case(CASES[name], Target(arch, 132))
    with ptxcheck.checking(arch=arch, sms=132):
        CASES[name].build("cpu").run()
    assert built == [(kernel, signature_of(arguments)) for kernel, arguments in launches] != []


@pytest.mark.parametrize("arch", ARCHITECTURES.values())
def test_every_case_has_kernels_on_every_target(arch, monkeypatch):
    built = []
    monkeypatch.setattr(cache, "build", lambda kernel, signature, arch: built.append(kernel))
    for case in CASES.values():
        built.clear()
        compile_case(case, Target(arch, machine.SM_COUNTS[arch][0]))
        assert built, case.name


@pytest.mark.full
def test_cases_compile_in_other_processes_and_one_that_cannot_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.SWITCH, str(tmp_path))
    odd = Case("odd", "", 1, None, partial(Attention.random, dim=1024))
    errors = compile_cases([odd, CASES["output-tp8"]], Target("sm_90a", 132), jobs=1)
    assert list(errors) == ["odd"] and "1024 channels" in str(errors["odd"])
    assert list(tmp_path.glob("linear-sm_90a-*/kernel.cubin"))


def test_a_worker_that_raises_dies_or_hangs_is_reported_and_replaced():
    own_id = partial(eval, "{'status': 'ok', 'id': __import__('os').getpid()}")
    with Workers(timeout_s=300) as workers:
        first = workers.run("one", own_id)
        assert workers.run("one", own_id) == first != {"status": "ok", "id": os.getpid()}
        assert "ValueError: invalid literal" in workers.run("one", partial(int, "x"))["reason"]
        assert workers.run("one", own_id)["id"] != first["id"]
        assert "ended with status 7" in workers.run("one", partial(os._exit, 7))["reason"]
        workers.timeout_s = 0.2
        assert "no answer in 0.2 s" in workers.run("one", partial(time.sleep, 600))["reason"]


def test_a_case_reaches_another_process_and_its_result_comes_back():
    with Workers(timeout_s=300) as workers:
        assert workers.run("one", partial(on_cpu, DECODE, measure.CHAIN))["status"] == "ok"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("nonesuch", "no case is named 'nonesuch'"),
        ("--only nonesuch", "no contender's name starts with 'nonesuch'"),
        ("--repeats 1", "--repeats is 1"),
        ("--timeout 0", "--timeout is 0"),
        ("--json a.svg", "--json is a.svg"),
    ],
)
def test_a_bad_argument_is_named(capsys, words, message):
    assert main(["bench", *words.split()]) == 2
    assert message in capsys.readouterr().err


def run_command(path, *words, **environment):
    command = [sys.executable, "-m", "cute_kernels", "bench", *words, f"--json={path}"]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_without_a_gpu_it_says_so_and_writes_nothing(tmp_path):
    finished = run_command(tmp_path / "report.json", CUDA_VISIBLE_DEVICES="")
    assert finished.returncode == 2 and "sees no GPU. Nothing was run" in finished.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(find_gpu() is None, reason="needs a supported GPU")
def test_on_a_gpu_a_case_is_checked_and_timed_and_the_rates_are_measured(tmp_path):
    assert run_command(tmp_path / "report.json", "output-bf16", "--only=cute").returncode == 0
    report = json.loads((tmp_path / "report.json").read_text())
    ((result,),) = (case["results"] for case in report["cases"])
    assert report["gpu"]["name"] == torch.cuda.get_device_name(find_gpu())
    assert report["rates"].keys() == rates.PROBES.keys()
    assert result["status"] == "ok" and len(result["kernels"]) == 2
