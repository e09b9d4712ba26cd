"""Where launches go: to the tensors' GPU, or to a test tool that has asked for the launches on CPU tensors."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

import torch

from cute_kernels.runtime.cache import build
from cute_kernels.runtime.launch import Kernel, leaves
from cute_kernels.runtime.signature import signature_of
from cute_kernels.runtime.target import Target, target_of


class Executor(Protocol):
    target: Target

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Memory for an output or for scratch, with arbitrary contents."""

    def prepare(self, kernel: Kernel, **arguments: Any) -> Callable[[], None]:
        """Check and compile a launch, and return the call that starts it.

        An operator prepares all its launches before it starts any, so that an error leaves nothing written.
        """

    def rehearse(self, variants: Callable[["Executor"], object]) -> None:
        """Compile the kernels that calls of other sizes would choose, so that a warm-up at one size covers them all.

        `variants` prepares their launches on the executor that it is given, which allocates nothing and starts nothing.
        It may rerun the launcher that it comes from: that rehearsal is then skipped. Test tools may skip it altogether.
        """


class Rehearsal:
    """Hands each kernel to `compile`. Its tensors have no memory, and its launches do nothing."""

    def __init__(self, target: Target, compile: Callable[[Kernel, dict[str, Any]], object]) -> None:
        self.target, self._compile = target, compile
        self._running: set[object] = set()

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    def prepare(self, kernel: Kernel, **arguments: Any) -> Callable[[], None]:
        self._compile(kernel, signature_of(arguments))
        return lambda: None

    def rehearse(self, variants: Callable[[Executor], object]) -> None:
        if variants.__code__ not in self._running:
            self._running.add(variants.__code__)
            variants(self)
            self._running.remove(variants.__code__)


class Gpu:
    """Launches on one device's current stream, through the DSL's runtime and tvm-ffi."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.target = target_of(device)
        self._loaded: dict[tuple, Callable[..., None]] = {}

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def prepare(self, kernel: Kernel, **arguments: Any) -> Callable[[], None]:
        return functools.partial(self._start, self._load(kernel, signature_of(arguments)), host_arguments(arguments))

    def rehearse(self, variants: Callable[[Executor], object]) -> None:
        Rehearsal(self.target, self._load).rehearse(variants)

    def _load(self, kernel: Kernel, signature: dict[str, Any]) -> Callable[..., None]:
        key = (kernel, *leaves(signature))
        if key not in self._loaded:
            from cute_kernels.runtime import compiler

            self._loaded[key] = compiler.load(build(kernel, signature, self.target.arch).object_file)
        return self._loaded[key]

    def _start(self, host_function: Callable[..., None], arguments: tuple) -> None:
        with torch.cuda.device(self.device):
            host_function(arguments, torch.cuda.current_stream().cuda_stream)


def host_arguments(arguments: Any) -> tuple:
    """The compiled host function's first argument. DLPack refuses a tensor that requires a gradient."""
    return tuple(leaf.detach() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves(arguments))


_gpu = functools.cache(Gpu)
_cpu_executor: ContextVar[Executor | None] = ContextVar("cpu_executor", default=None)


def executor_for(device: torch.device) -> Executor | None:
    """None means that the operator should run its PyTorch reference."""
    if device.type == "cuda":
        return _gpu(device)
    if device.type == "cpu":
        return _cpu_executor.get()
    raise ValueError(f"the tensors are on {device}; they must be on a CUDA device or on the CPU")


@contextlib.contextmanager
def intercepting(executor: Executor) -> Iterator[None]:
    """Send calls on CPU tensors down the kernel path, and their launches to `executor`."""
    token = _cpu_executor.set(executor)
    try:
        yield
    finally:
        _cpu_executor.reset(token)
