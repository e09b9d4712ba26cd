"""Updates the docs' modelled times and their chart, from what `scripts/model.py --json` printed.

The rows of other cases stay as they are.
"""

import argparse
import json
import re
from collections import defaultdict
from pathlib import Path

from ptxcheck.cost.gpus import B200, H100, RTX_PRO_6000
from scripts import model
from scripts.docs_tables import ROOT, published_rows, update
from scripts.model import Result
from scripts.speed.chart import draw

HEADLINES = {
    "layer-tp8": "MLA layer, FP8 blocks",
    "layer-dp": "MLA layer, FP8 blocks",
    "prolog-bf16": "MLA prolog, bf16",
    "decode-fp8": "MLA decode",
    "decode-656-tp8": "MLA decode on 656-byte rows",
    "gqa-decode": "GQA decode",
    "prefill-128": "Prefill",
    "prefill-fp8": "Prefill",
}
# The best time that anyone has published for a case, closed kernels included: in µs, whose it is, and its source.
PUBLISHED: dict[str, list[tuple[float, str, str]]] = {
    "decode-fp8": [
        (133.6, "FlashInfer", "pull request 2743"),
        (145.0, "trtllm-gen, closed", "FlashInfer's 2805"),
        (201.4, "TokenSpeed", "vLLM's 41778: twice the keys, on a GPU that we do not know"),
    ],
    "decode-fp8-mtp": [(453.3, "FlashInfer", "2743"), (478.8, "trtllm-gen", "2805")],
    "decode-fp8-b1": [(15.7, "trtllm-gen", "2805"), (15.9, "FlashInfer", "2805")],
    "prefill-128": [(685, "FlashAttention-4", "these FLOPs at its best rate on any shape, 1,605 TFLOP/s")],
    "prefill-fp8": [(450, "FlashAttention-4 on a B300", "about; its pull request 2701")],
    "mla-prefill": [(1880, "FlashMLA", "these FLOPs at its best rate, 1,460 TFLOP/s")],
    "decode-mtp-long": [(146.3, "TokenSpeed", "its own chart, on a GPU that we do not know")],
}


def update_headlines(by_case: dict[str, Result]) -> None:
    titles = {case: f"{title}: {model.CASES[case].shape}" for case, title in HEADLINES.items()}
    rows = []
    for case in HEADLINES.keys() & by_case.keys():
        result = by_case[case]
        peer = result["peer_modelled_us"].get("FlashInfer")
        published = "{:g}, {}".format(*PUBLISHED[case][0][:2]) if case in PUBLISHED else ""
        times = (f"{result['modelled_us']:.1f}", f"{result['floor_us']:g}", f"{peer[0]:.1f}" if peer else "")
        rows.append((titles[case], *times, published))
    header = ("Case", "Modelled µs", "Floor", "FlashInfer, modelled", "Best published")
    update("headlines", header, rows, order=titles.values())


def update_cases(by_case: dict[str, Result]) -> None:
    rows = [
        (
            case,
            model.shape_of(result),
            model.with_range([result["modelled_us"], *result["modelled_ends_us"]]),
            f"{result['floor_us']:g}",
            f"{result['target_us']:g}" if result["target_us"] else "",
            result["binds"],
        )
        for case, result in by_case.items()
    ]
    update("b200", ("Case", "Shape", "Modelled µs (range)", "Floor", "Target", "Binds"), rows, order=model.CASES)


def update_peers(by_case: dict[str, Result]) -> None:
    rows = []
    for case, result in by_case.items():
        ours = [result["modelled_us"], *result["modelled_ends_us"]]
        modelled = []
        for name, times in result["peer_modelled_us"].items():
            ratios = [theirs / own for theirs, own in zip(times, ours, strict=True)]
            modelled.append(f"{name} {times[0]:.1f} ({min(ratios):.2f} to {max(ratios):.2f})")
        published = [f"{who} {time:g} ({source})" for time, who, source in PUBLISHED.get(case, [])]
        if modelled or published:
            rows.append((case, "; ".join(modelled) or "None runs", "; ".join(published) or "We found none"))
    update("peers", ("Case", "Modelled µs (its time over ours)", "Best published µs"), rows, order=model.CASES)


def update_other_gpus(by_gpu: dict[str, dict[str, Result]]) -> None:
    """A row has two cells for each GPU, and may get new ones for only one of them."""
    rows = published_rows("other-gpus")
    for column, gpu in ((1, H100), (3, RTX_PRO_6000)):
        for case in model.GOALS.keys() & by_gpu[gpu.name].keys():
            result = by_gpu[gpu.name][case]
            cells = f"{result['modelled_us']:.1f}", f"{result['floor_us']:g}, {result['target_us']:g}"
            rows.setdefault(case, [case, *[""] * 4])[column : column + 2] = cells
    header = ("Case", "H100, modelled µs", "Floor, target", "RTX PRO 6000, modelled µs", "Floor, target")
    update("other-gpus", header, rows.values(), order=model.GOALS)


def charted() -> list[Result]:
    """What the chart needs of each case that has a target, as the tables now have it."""
    peers = published_rows("peers")
    results = []
    for case, _, times, floor, target, _ in published_rows("b200").values():
        time, low, high = map(float, re.findall(r"[\d.]+", times))
        peer_times = re.findall(r"(\w[^;]*?) ([\d.]+) \(", peers[case][1]) if case in peers else []
        result = {
            "case": case,
            "modelled_us": time,
            "modelled_range_us": [low, high],
            "floor_us": float(floor),
            "target_us": float(target or 0),
            "peer_modelled_us": {name: [float(peer_time)] for name, peer_time in peer_times},
        }
        results.append(result)
    return [result for result in results if result["target_us"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="with any cases, on any of the three GPUs")
    by_gpu: dict[str, dict[str, Result]] = defaultdict(dict)
    for file in parser.parse_args().files:
        for result in json.loads(file.read_text()):
            by_gpu[result["gpu"]][result["case"]] = result
    update_headlines(by_gpu[B200.name])
    update_cases(by_gpu[B200.name])
    update_peers(by_gpu[B200.name])
    update_other_gpus(by_gpu)
    draw(charted(), ROOT / "docs" / "modelled.svg", B200.label)


if __name__ == "__main__":
    main()
