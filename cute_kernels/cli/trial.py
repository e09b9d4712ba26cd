"""Runs one check of the self-test in this process.

Each way of calling is compared with the reference and with the first call.
"""

import contextvars
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import torch

from cute_kernels.bench.calls import Call
from cute_kernels.bench.cases import WrongResult
from cute_kernels.bench.compiling import WithoutVariants
from cute_kernels.bench.inputs import E4M3, Inputs
from cute_kernels.cli.checks import Check
from cute_kernels.reference.accuracy import BOUND, nearest, row_errors
from cute_kernels.reference.linear import dequantised
from cute_kernels.runtime.executor import Executor, intercepting
from cute_kernels.runtime.launch import Kernel

Caller = Callable[[Call], Any]


class _Outcome(NamedTuple):
    """Of a call, in fp32 on the CPU."""

    results: list[torch.Tensor]
    written: list[torch.Tensor]

    @property
    def tensors(self) -> list[torch.Tensor]:
        return self.results + self.written


class _Logged(WithoutVariants):
    """Names each kernel as it starts, so that a hang shows which."""

    def prepare(self, kernel: Kernel, **arguments: Any) -> Callable[[], None]:
        launch = self._executor.prepare(kernel, **arguments)

        def start() -> None:
            print(f"starting {kernel}", flush=True)
            launch()

        return start


class _Widened(Inputs):
    """Gives 8-bit weights as the 16-bit values that they stand for.

    The definition quantises the activations that meet such weights, and the kernels need not.
    """

    def weight_in(
        self, format: str, depth: int, features: int, dtype: torch.dtype, any_scale: bool = False
    ) -> tuple[torch.Tensor, None]:
        weight, scale = super().weight_in(format, depth, features, dtype, any_scale)
        return weight if scale is None else dequantised(weight, scale).to(dtype), None


def run_check(check: Check, device: torch.device, executor: Executor) -> bool:
    """Returns whether the check passed, and prints what it finds."""
    references = [
        _outcome(check.recipe(inputs, check.batch), Call.__call__)
        for inputs in (Inputs("cpu"), _Widened("cpu"))
    ]
    results, written = references[0]
    bounds = [check.bound] * len(results) + [BOUND[E4M3]] * len(written)
    first: list[torch.Tensor] = []
    for name, caller in _callers(check, device):
        call = check.recipe(Inputs(device), check.batch)
        try:
            with intercepting(_Logged(executor), device):
                found = _outcome(call, caller).tensors
            if not first:
                first = found
                expected = nearest(first, (each.tensors for each in references))
            _compare(found, expected, bounds, first)
        except WrongResult as wrong:
            print(f"{name}: {wrong}")
            return False
    pairs = zip(first, expected, strict=True)
    largest = max(row_errors(result, wanted).max() for result, wanted in pairs)
    print(f"largest error {largest:.1e}")
    return True


def _callers(check: Check, device: torch.device) -> Iterator[tuple[str, Caller]]:
    yield "first call", Call.__call__
    yield "second call", Call.__call__  # a memoised one
    if check.second_thread:
        yield "second thread", _in_new_thread
    if device.type == "cuda" and check.replays:
        yield "graph", partial(_in_graph, replays=check.replays)


def _compare(
    found: Sequence[torch.Tensor],
    expected: Sequence[torch.Tensor],
    bounds: Sequence[float],
    first: Sequence[torch.Tensor],
) -> None:
    for index, (tensor, wanted, bound) in enumerate(zip(found, expected, bounds, strict=True)):
        errors = row_errors(tensor, wanted)
        if len(wrong := (~(errors <= bound)).nonzero()):
            rows = f"{len(wrong)} of {errors.numel()} rows, from {wrong[0].tolist()}"
            raise WrongResult(
                f"result {index} is off by up to {errors.max():.1e}, past {bound:.1e}, in {rows}"
            )
        if not torch.equal(tensor, first[index]):
            raise WrongResult(
                f"result {index} is within its bound, but differs from the first call's"
            )


def _outcome(call: Call, caller: Caller) -> _Outcome:
    if "return_lse" in inspect.signature(call.operator).parameters:
        call = call.with_arguments(return_lse=True)
    results = _tensors(caller(call))
    return _Outcome(
        results=[tensor.cpu().float() for tensor in results],
        written=[tensor.cpu().float() for tensor in call.written()],
    )


def _tensors(result: Any) -> tuple[torch.Tensor, ...]:
    if result is None:
        return ()
    return result if isinstance(result, tuple) else (result,)


def _in_new_thread(call: Call) -> Any:
    """Call from a thread with no device and no CUDA context yet, like a server's new worker."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(contextvars.copy_context().run, call).result()


def _in_graph(call: Call, replays: int) -> Any:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    repeat(graph.replay, _tensors(result), call.poison, replays)
    return result


def repeat(
    replay: Callable[[], object],
    results: Sequence[torch.Tensor],
    poison: Callable[[], object],
    times: int,
) -> None:
    """Raises `WrongResult` unless each replay writes the first one's bits.

    The host waits only after the last.
    """

    def afresh() -> Iterable[torch.Tensor]:
        poison()
        for result in results:
            result.fill_(torch.nan)
        replay()
        return (result.view(torch.uint8) for result in results)

    first = [bits.clone() for bits in afresh()]
    differing: Any = 0
    for _ in range(times - 1):
        pairs = zip(afresh(), first, strict=True)
        differing += torch.stack([(bits != wanted).any() for bits, wanted in pairs]).any()
    if differing:
        raise WrongResult(f"{int(differing)} of {times} replays differ from the first")
