"""Shows whether an edit changed what is launched, which is quicker than testing it again.

    python -m scripts.checks.same_code save before.json
    python -m scripts.checks.same_code compare before.json [--kernel PATTERN]

It compares the PTX of every workload and benchmark case, without line info. It also compares the grids, boxes and
scalars of about a thousand calls between those, for which nothing is compiled.
"""

import argparse
import hashlib
import itertools
import json
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from cute_kernels.bench.calls import Batch
from cute_kernels.bench.cases import CASES
from cute_kernels.bench.inputs import Inputs
from cute_kernels.bench.layers import GqaLayer, Layer, MlaLayer
from cute_kernels.runtime.cache import build
from cute_kernels.runtime.executor import intercepting
from cute_kernels.runtime.launch import Kernel, Launch, Operand, TensorMap, describe
from cute_kernels.runtime.signature import signature_of
from cute_kernels.runtime.target import Target
from scripts.workloads import ALL_WORKLOADS

Record = dict[str, Any]  # of one launch

_B200 = Target("sm_100a", 148, has_driver=False)
_H100 = Target("sm_90a", 132, has_driver=False)
_LAYERS: tuple[Layer, ...] = (
    MlaLayer(topk=2048),
    MlaLayer(heads=16, weights="fp8-blocks", cache="fp8"),
    MlaLayer(heads=96, weights="int8", cache="fp8", fp8_query=True),
    MlaLayer(heads=40, dtype=torch.float16, cache="auto", page_size=1),
    GqaLayer(96, 8, hidden=5120, weights="int8", kv_scales="token"),
    GqaLayer(28, 4, head_dim=256, cache="auto", paged=False),
    GqaLayer(6, 6, head_dim=80, cache="int8", softcap=30.0),
)
_BATCHES = [
    Batch(requests, tokens, keys, ragged)
    for requests, tokens in ((1, 1), (3, 2), (8, 4), (33, 1), (130, 1), (2, 45), (1, 300), (2, 1100))
    for keys, ragged in ((1200, False), (9000, True))
]


@dataclass
class _Notes:
    """An executor that starts nothing, and describes the launches whose kernels match a pattern."""

    target: Target
    device: str
    pattern: str
    compiles: bool
    records: list[Record] = field(default_factory=list)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def rehearse(self, variants: object) -> None: ...

    def prepare(self, kernel: Kernel, **arguments: Any) -> Callable[[], None]:
        if not re.search(self.pattern, kernel.name):
            return lambda: None
        record = {"kernel": kernel.name, "launch": _numbers(describe(kernel, arguments))}
        if self.compiles:
            record |= _code(build(kernel, signature_of(arguments), self.target.arch).ptx)
        return partial(self.records.append, record)


def _numbers(launch: Launch) -> list[str]:
    """Sorted, so that parameters may be renamed or put in another order."""
    shape = f"{launch.grid} of {launch.threads}, in clusters of {launch.cluster}, with {launch.shared_bytes} bytes"
    params = []
    for param in launch.flat_params().values():
        if isinstance(param, TensorMap):
            params.append(f"box {param.box} of {param.dims}")
        else:
            params.append(f"strides {param.strides}" if isinstance(param, Operand) else str(param))
    return [shape, *sorted(params)]


def without_line_info(ptx: str) -> str:
    text = re.sub(r"//.*", "", ptx.partition(".section")[0])
    lines = [line.strip() for line in text.splitlines()]
    kept = [line for line in lines if line and not line.startswith((".loc\t", ".loc ", ".file", "$L__tmp", "$L__func"))]
    return "\n".join(kept)


def _code(ptx: Path) -> Record:
    code = without_line_info(ptx.read_text())
    opcodes = Counter(re.findall(r"^(?:@\S+\s+)?([a-z][\w.:]*)", code, re.MULTILINE))
    return {"digest": hashlib.sha256(code.encode()).hexdigest(), "opcodes": opcodes, "file": str(ptx)}


def _calls() -> Iterator[tuple[str, Callable[[], object], Target, str, bool]]:
    """Each call's name, the call, its target, its device, and whether to compile it."""
    for each in ALL_WORKLOADS:
        yield each.name, each.call, replace(_B200, arch=each.arch, sms=each.sms), "cpu", True
    for case, target in itertools.product(CASES.values(), (_B200, _H100)):
        yield f"{case.name} on {target.arch}", case.build("meta").run, target, "meta", True
    for (number, layer), batch in itertools.product(enumerate(_LAYERS), _BATCHES):
        for recipe in layer.recipes():
            call = recipe(Inputs("meta"), batch)
            for target in (_B200, _H100):
                yield f"{recipe.__name__} of layer {number}, {batch} on {target.arch}", call, target, "meta", False


def record(pattern: str, compiles: bool) -> dict[str, list[Record]]:
    found = {}
    for name, call, target, device, is_compiled in tqdm(_calls(), unit=" calls", disable=None):
        notes = _Notes(target, device, pattern, compiles and is_compiled)
        with intercepting(notes, device):
            call()
        found[name] = notes.records
    return found


def differences(before: list[Record], after: list[Record]) -> Iterator[str]:
    kernels = [[each["kernel"] for each in records] for records in (before, after)]
    if kernels[0] != kernels[1]:
        yield f"launched {kernels[0]}, and now {kernels[1]}"
        return
    for old, new in zip(before, after, strict=True):
        if old["launch"] != new["launch"]:
            yield f"{new['kernel']}'s launch: {_change(Counter(old['launch']), Counter(new['launch']))}"
        if "digest" in new and old["digest"] != new["digest"]:
            change = _change(Counter(old["opcodes"]), new["opcodes"]) or "the same opcodes, in another order"
            yield f"{new['kernel']}'s PTX: {change}\n    {old['file']} {new['file']}"


def _change(old: Counter[str], new: Counter[str]) -> str:
    return ", ".join(f"{new[key] - old[key]:+} {key}" for key in sorted(old | new) if new[key] != old[key])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=("save", "compare"))
    parser.add_argument("file", type=Path)
    parser.add_argument("--kernel", default="", help="only kernels whose name matches this pattern")
    parser.add_argument("--launches", action="store_true", help="leave out the PTX, and compile nothing")
    options = parser.parse_args()
    now = record(options.kernel, compiles=not options.launches)
    if options.action == "save":
        options.file.write_text(json.dumps(now))
        return 0

    saved = json.loads(options.file.read_text())
    first_call_with: dict[str, str] = {}  # many calls launch one kernel, and its change is printed once
    for name, records in now.items():
        wanted = [each for each in saved.get(name, []) if re.search(options.kernel, each["kernel"])]
        for difference in differences(wanted, records):
            first_call_with.setdefault(difference, name)
    for difference, name in first_call_with.items():
        print(f"{name}: {difference}")
    print(f"{len(first_call_with)} differences in {sum(map(len, now.values()))} launches")
    return int(bool(first_call_with))


if __name__ == "__main__":
    sys.exit(main())
