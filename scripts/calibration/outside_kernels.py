"""Compiles another project's CuTe-DSL kernels, and packs the arguments that the DSL's launcher would."""

import functools
import hashlib
import importlib.metadata
import inspect
import re
import struct
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from cute_kernels.runtime.cache import cache_folder
from cute_kernels.runtime.launch import Operand, TensorMap
from ptxcheck import Geometry, cubin
from ptxcheck.machine.launch import Argument


class Compiled(NamedTuple):
    ptx: str
    registers: int


class OutsideLaunch(NamedTuple):
    """The leading arguments of `Session.run`."""

    ptx: str
    geometry: Geometry
    arguments: dict[str, Argument]
    registers: int


@functools.cache
def compiled(describe: Callable[..., Sequence[Any]], *options: object) -> list[Compiled]:
    """The kernels in the order of their launch. `describe(*options)` gives `cute.compile` its arguments."""
    versions = [importlib.metadata.version(name) for name in ("flashinfer-python", "nvidia-cutlass-dsl")]
    key = repr((inspect.getsource(describe), inspect.getsource(_compile), options, versions))
    entry = cache_folder() / f"outside-{hashlib.sha256(key.encode()).hexdigest()[:24]}"
    if not entry.exists():
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=entry.parent, prefix=".") as scratch:
            staged = Path(scratch, "entry")
            staged.mkdir()
            with warnings.catch_warnings(action="ignore"):
                _compile(describe(*options), staged)
            try:
                staged.rename(entry)
            except OSError:
                if not entry.exists():  # otherwise another process got there first
                    raise
    (ptx,), (binary,) = entry.glob("*.ptx"), entry.glob("*.cubin")
    # ptxcheck reads a module of one kernel.
    header, *kernels = re.split(r"^(?=\.visible \.entry )", ptx.read_text(), flags=re.MULTILINE)
    names = [text.split("(", 1)[0].split()[-1] for text in kernels]
    return [
        Compiled(header + text, cubin.resources(binary, name).registers)
        for name, text in zip(names, kernels, strict=True)
    ]


def _compile(arguments: Sequence[Any], folder: Path) -> None:
    from cutlass import cute

    options = f"--enable-tvm-ffi --opt-level 2 --gpu-arch sm_100a --keep-ptx --keep-cubin --dump-dir {folder}"
    cute.compile(*arguments, cute.runtime.make_fake_stream(), options=options)


def tiles(tensor: torch.Tensor, rows: int, columns: int) -> TensorMap:
    """Boxes in the last two dimensions of a tensor of bytes, swizzled over their whole width."""
    box = (*[1] * (tensor.dim() - 2), rows, columns)
    return TensorMap.of(Operand(tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor), box, columns)


def layout(sizes: Sequence[int], strides: Sequence[int] = ()) -> bytes:
    """The run-time part of a CuTe layout: 32-bit sizes, then 64-bit strides."""
    return struct.pack("i" * len(sizes) + "q" * len(strides), *sizes, *strides)


def divisor(value: int) -> bytes:
    """The divisor, multiplier and two shifts with which the PTX divides (Granlund and Montgomery's method)."""
    bits = (value - 1).bit_length()
    return struct.pack("IIBBxx", value, ((1 << bits) - value << 32) // value + 1, min(bits, 1), max(bits - 1, 0))
