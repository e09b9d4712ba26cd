"""Compiled kernels on disk, keyed by source, configuration, signature, target and DSL version."""

import hashlib
import importlib.metadata
import logging
import os
import platform
import tempfile
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cute_kernels.runtime import sources
from cute_kernels.runtime.launch import Kernel

log = logging.getLogger("cute_kernels")

_compiling = threading.Lock()  # the DSL's tracer is one object for the whole process


@dataclass(frozen=True)
class Binary:
    folder: Path

    @property
    def ptx(self) -> Path:
        return self.folder / "kernel.ptx"

    @property
    def cubin(self) -> Path:
        return self.folder / "kernel.cubin"

    @property
    def object_file(self) -> Path:
        return self.folder / "kernel.o"


def cache_folder() -> Path:
    return Path(os.environ.get("CUTE_KERNELS_CACHE") or "~/.cache/cute-kernels").expanduser()


def build(kernel: Kernel, signature: Mapping[str, Any], arch: str) -> Binary:
    """Return the compiled kernel, compiling it first unless the cache has it."""
    from cute_kernels.runtime import compiler  # imports the DSL, which CPU-only programs never need

    # Line info names the source files by their full paths, so each installation has entries of its own.
    host = (Path(__file__), platform.machine(), importlib.metadata.version("apache-tvm-ffi"))
    key = repr((sources.digest(kernel, signature), kernel, signature, arch, compiler.toolchain(), host))
    entry = cache_folder() / f"{kernel.name}-{arch}-{hashlib.sha256(key.encode()).hexdigest()[:24]}"
    if entry.exists():
        return Binary(entry)

    log.info("compiling %s for %s", kernel.name, arch)
    entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with _compiling, tempfile.TemporaryDirectory(dir=entry.parent, prefix=".") as scratch:
        staged = Path(scratch, "entry")
        staged.mkdir()
        compiler.compile_into(staged, kernel, signature, arch)
        try:
            staged.rename(entry)  # atomic, so no reader sees half an entry
        except OSError:
            if not entry.exists():  # otherwise another process got there first, with the same code
                raise
    return Binary(entry)
