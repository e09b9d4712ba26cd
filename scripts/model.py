"""Counts and models the benchmark cases for a B200, an H100 or an RTX PRO 6000, with no GPU.

No time here is measured. docs/internals/cost-model.md has the method.
"""

import argparse
import json
import math
import multiprocessing
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

import ptxcheck
from cute_kernels.bench.cases import CASES, BenchProblem, Case
from ptxcheck import cubin
from ptxcheck.cost.gpus import B200, GPUS, H100, RTX_PRO_6000
from ptxcheck.cost.hardware import Gpu, Hardware
from ptxcheck.cost.model import POWER
from scripts.speed.calibration import Workload
from scripts.speed.calibration.flash_attention import FlashAttentionPrefill
from scripts.speed.calibration.flashinfer_monolithic import MonolithicDecode
from scripts.speed.calibration.tokenspeed_mla import TokenSpeedDecode

Result = dict[str, Any]
# Others' kernels that run in ptxcheck.
PEERS: dict[str, dict[str, Workload]] = {
    # FlashInfer has no dense decode on 656-byte rows, so it gets an easier problem.
    "decode-656": {"FlashInfer with e4m3 Q": MonolithicDecode(32, keys=4096)},
    "decode-fp8": {"FlashInfer": MonolithicDecode(128), "TokenSpeed": TokenSpeedDecode(128)},
    "decode-fp8-mtp": {"FlashInfer": MonolithicDecode(128, tokens=4), "TokenSpeed": TokenSpeedDecode(128, tokens=4)},
    "decode-fp8-b1": {"FlashInfer": MonolithicDecode(1)},
    "prefill-128": {"FlashAttention-4 on dense bf16": FlashAttentionPrefill()},
}
# Floors and targets in µs. A floor is the larger of the least bytes at the memory's rate and the FLOPs at the sustained
# rate, and a target is our estimate. The B200's are in the cases.
GOALS: dict[str, dict[Gpu, tuple[float, float]]] = {
    "prolog-bf16": {H100: (41, 47), RTX_PRO_6000: (79, 87)},
    "prolog-fp8": {H100: (24, 30), RTX_PRO_6000: (45, 52)},
    "output-fp8": {H100: (46, 53), RTX_PRO_6000: (89, 97)},
    "glm": {H100: (3.2, 7.5), RTX_PRO_6000: (6.1, 10.5)},
    "decode-656-tp8": {H100: (115, 128), RTX_PRO_6000: (220, 240)},
    "gqa-decode": {H100: (364, 385), RTX_PRO_6000: (695, 725)},
    "sparse-656-tp8": {H100: (59, 75), RTX_PRO_6000: (112, 130)},
    "sparse-656": {H100: (91, 300), RTX_PRO_6000: (178, 270)},
    "decode-fp16": {H100: (53, 160), RTX_PRO_6000: (102, 260)},
    "prefill-128": {H100: (1375, 3100), RTX_PRO_6000: (2680, 3400)},
}
_LONG_US = 300  # a case with a higher floor on a B200 gets half the sample, to be done in minutes
_LEAST_SHARE = 0.03  # that is worth printing
_runs: list[ptxcheck.Model] = []  # in a worker: the one that it was forked with


def model(
    case: Case, sample_sms: int | None = None, timeline: Path | None = None, ends: bool = True, gpu: Gpu = B200
) -> Result:
    problem = (case.build_part or case.build)("cpu")
    with ptxcheck.checking(arch=gpu.chip.arch, sms=gpu.chip.sms, execute=False) as plan:
        problem.run()
    sample_sms = sample_sms or _usual_sample(case, gpu)
    sample_sms = max(sample_sms, *(math.prod(launch.geometry.cluster) for launch in plan.launches))
    with tqdm(desc=case.name, unit=" clusters", leave=False, disable=None) as bar:
        with ptxcheck.modelling(gpu=gpu, sample_sms=sample_sms, progress=lambda *_: bar.update()) as run:
            _complete_scratch(run, problem)
            problem.run()
        expected, others = _replay(run, timeline, ends)
    counts = sum((launch.counts for launch in run.launches), Counter[str]())
    floor_us, target_us = _goal(case, problem, gpu)
    return {
        "case": case.name,
        "gpu": gpu.name,
        "calibrated": gpu.calibrated,
        "shape": case.shape,
        "modelled_us": case.parts * expected.microseconds,
        "parts": case.parts,  # the launches below are those of one part
        "modelled_range_us": [case.parts * pick([expected.microseconds, *others]) for pick in (min, max)],
        "modelled_ends_us": [case.parts * time for time in others],  # hopeful, then wary
        "floor_us": floor_us,
        "target_us": target_us,
        "peer_modelled_us": _peers(case, sample_sms, ends) if gpu == B200 else {},  # they all need tcgen05
        "binds": expected.binds,
        "modelled_unthrottled_us": case.parts * expected.unthrottled_microseconds,
        "modelled_ghz": expected.ghz,
        "modelled_hbm_bytes_over_minimum": expected.hbm_bytes / problem.least_bytes,
        "counted_over_minimum": {
            "distinct global bytes": counts["distinct global bytes"] / problem.least_bytes,
            "global bytes": (counts["global bytes loaded"] + counts["global bytes stored"]) / problem.least_bytes,
            "tensor cycles": counts["tensor cycles"] / _least_tensor_cycles(problem, run),
        },
        "modelled_critical_path": expected.critical_path,
        "modelled_utilisation": expected.utilisation,
        "launches": [_launch(*each) for each in zip(run.launches, expected.ends_us, expected.stalls, strict=True)],
    }


def _complete_scratch(run: ptxcheck.Model, problem: BenchProblem) -> None:
    allocate = run.empty

    def empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        problem.complete_scratch(tensor := allocate(shape, dtype))
        return tensor

    run.empty = empty  # type: ignore[method-assign]


def _usual_sample(case: Case, gpu: Gpu) -> int:
    if case.sample_sms == B200.chip.sms:
        return gpu.chip.sms
    if case.sample_sms and gpu == B200:  # the other sizes are for the pairs of its wide kernel
        return case.sample_sms
    return 2 if case.floor_us > _LONG_US else 4


def _goal(case: Case, problem: BenchProblem, gpu: Gpu) -> tuple[float, float | None]:
    """The floor, and the target if there is one."""
    if gpu == B200:
        return case.floor_us, case.target_us
    if case.name in GOALS:
        return GOALS[case.name][gpu]
    streaming = problem.least_bytes / (gpu.expected.hbm_tb_per_s * 1e6)
    multiplying = _flops_in_16_bits(problem) / (gpu.expected.sustained_pflops * 1e9)
    return round(case.parts * max(streaming, multiplying), 1), None


def _flops_in_16_bits(problem: BenchProblem) -> float:
    return sum(bits / 16 * count for bits, count in problem.flops.items())


def _least_tensor_cycles(problem: BenchProblem, run: ptxcheck.Model) -> float:
    """At the peak rate of the instruction that the back end multiplies with."""
    if run.target.backend == "sm100":
        return problem.least_tensor_cycles
    return _flops_in_16_bits(problem) / run.gpu.expected.pipes.mma_flops_per_clock


def _replay(run: ptxcheck.Model, timeline: Path | None, ends: bool) -> tuple[ptxcheck.Estimate, list[float]]:
    """The expected estimate, and the times at the hopeful and the wary end."""
    if not ends:
        return run.estimate(timeline=timeline), []
    # Forked workers inherit the traces, which would take longer to pickle than to replay.
    with multiprocessing.get_context("fork").Pool(2, _runs.append, (run,)) as pool:
        pending = pool.map_async(_time, (run.gpu.hopeful, run.gpu.wary))
        return run.estimate(timeline=timeline), pending.get()


def _time(hardware: Hardware) -> float:
    return _runs[0].estimate(hardware).microseconds


def _peers(case: Case, sample_sms: int, ends: bool) -> dict[str, list[float]]:
    """Each peer's expected time, and then those at the two ends. Its clusters are all alike, so few are needed."""
    if sample_sms != B200.chip.sms:
        sample_sms = min(sample_sms, 4)
    times = {}
    for name, workload in PEERS.get(case.name, {}).items():
        with ptxcheck.modelling(sample_sms=sample_sms) as run:
            workload(run)
        expected, others = _replay(run, None, ends)
        times[name] = [expected.microseconds, *others]
    return times


def _launch(launch: ptxcheck.LaunchRecord, end_us: float, stalls: dict[str, dict[str, float]]) -> Result:
    assert launch.binary is not None
    return {
        "kernel": launch.kernel,
        "ctas": launch.geometry.ctas,
        "registers": launch.registers,
        "spilled_bytes": cubin.resources(launch.binary.cubin).stack_bytes,
        "counted": dict(launch.counts),
        "modelled_end_us": end_us,
        "roles": {role: {"counted": dict(counts), "modelled": stalls[role]} for role, counts in launch.roles.items()},
    }


def table(results: list[Result]) -> str:
    lines = [
        "| Case | Shape | Modelled µs (range) | Floor | Target | Peer, modelled | Binds | Counted over the minimum: "
        "distinct bytes, all bytes, tensor cycles |",
        "|---" * 8 + "|",
    ]
    for result in results:
        cells = (
            result["case"],
            shape_of(result),
            with_range([result["modelled_us"], *result["modelled_ends_us"]]),
            f"{result['floor_us']:g}",
            "none" if result["target_us"] is None else f"{result['target_us']:g}",
            ", ".join(f"{name} {with_range(times)}" for name, times in result["peer_modelled_us"].items())
            or "none runs",
            result["binds"] + f" ({result['modelled_unthrottled_us']:.0f} without)" * (result["binds"] == POWER),
            ", ".join(f"{ratio:.2f}" for ratio in result["counted_over_minimum"].values()),
        )
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def shape_of(result: Result) -> str:
    if result["parts"] == 1:
        return result["shape"]
    return f"{result['shape']}; scaled from 1/{result['parts']} of the heads"


def with_range(times: list[float]) -> str:
    return f"{times[0]:.1f} ({min(times):.1f} to {max(times):.1f})"


def details(result: Result) -> str:
    lines = [
        f"Critical path, modelled at {result['modelled_ghz']:.2f} GHz:",
        *_shares(result["modelled_critical_path"]),
    ]
    lines += ["Units in use, modelled:", *_shares(result["modelled_utilisation"])]
    lines.append(f"HBM moves {result['modelled_hbm_bytes_over_minimum']:.2f} times the least bytes, modelled.")
    for launch in result["launches"]:
        lines += [
            "",
            "{kernel}: {ctas} CTAs, {registers} registers, {spilled_bytes} bytes spilled; "
            "ends at {modelled_end_us:.1f} µs, modelled".format(**launch),
            *(f"  {count:>15,}  {name}, counted" for name, count in sorted(launch["counted"].items())),
        ]
        for role, figures in launch["roles"].items():
            slots, mufu = (figures["counted"].get(name, 0) for name in ("issue slots", "MUFU cycles"))
            lines.append(f"  {role}: {slots:,} issue slots and {mufu:,} MUFU cycles, counted. Its time, modelled:")
            lines += _shares(figures["modelled"])
    return "\n".join(lines)


def _shares(shares: dict[str, float]) -> list[str]:
    return [f"    {share:4.0%}  {name}" for name, share in shares.items() if share >= _LEAST_SHARE]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="case", help=f"default: those with a target, of {', '.join(CASES)}")
    parser.add_argument("--gpu", choices=GPUS, default="b200", help="default: b200. The others are uncalibrated")
    parser.add_argument("--json", action="store_true", help="print every figure, as a list of objects")
    parser.add_argument("--chart", type=Path, metavar="SVG", help="draw the times beside their floors and targets")
    parser.add_argument("--timeline", type=Path, metavar="JSON", help="write one case's timeline, for ui.perfetto.dev")
    parser.add_argument("--sms", type=int, help="how many SMs to simulate (default: 4, or 2 if it is long)")
    parser.add_argument("--quick", action="store_true", help="leave out the two ends of the range")
    options = parser.parse_args()
    gpu = GPUS[options.gpu]
    if unknown := [name for name in options.cases if name not in CASES]:
        parser.error(f"there is no case {unknown[0]}; choose from {', '.join(CASES)}")
    if options.timeline and len(options.cases) != 1:
        parser.error("--timeline needs exactly one case")
    if options.sms is not None and options.sms not in range(4, gpu.chip.sms + 1, 4):
        parser.error(f"--sms must be a multiple of 4, up to {gpu.chip.sms}, so that whole clusters fit")

    names = options.cases or list(CASES if gpu == B200 else GOALS)
    if options.chart and gpu != B200 and (aimless := [name for name in names if name not in GOALS]):
        parser.error(f"--chart draws times over their targets, and {aimless[0]} has none on the {gpu.name}")

    results = [model(CASES[name], options.sms, options.timeline, not options.quick, gpu) for name in names]
    if not gpu.calibrated and not options.json:
        print(f"Modelled for the {gpu.name}. Its table is uncalibrated: no time measured on one has checked it.\n")
    print(json.dumps(results, indent=1) if options.json else table(results))
    if len(results) == 1 and not options.json:
        print("\n" + details(results[0]))
    if options.chart:
        from scripts.speed.chart import draw

        draw([result for result in results if result["target_us"]], options.chart, gpu.label)


if __name__ == "__main__":
    main()
