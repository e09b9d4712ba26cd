"""The one host function and the one kernel entry, which are traced for each kernel and signature.

The host function takes the arguments as one list of numbers (see signature.py). It evaluates the
kernel's `describe`, encodes the tensor maps and launches the entry, which is the kernel's `run`.
Compiling needs no GPU.
"""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Float32, Int32, Int64
from cutlass.experimental import cuda

from cute_kernels.pipelines import architectures
from cute_kernels.pipelines.memory import GlobalTensor, element_type
from cute_kernels.pipelines.tma import TmaMap
from cute_kernels.runtime.launch import Kernel, Operand, TensorMap, leaves, map_leaves
from cute_kernels.runtime.signature import TensorType, from_numbers

ENTRY = "launch"  # the host function's symbol in the object file

_SWIZZLES = {
    0: cuda.TensorMapSwizzle.none,
    32: cuda.TensorMapSwizzle.s32b,
    64: cuda.TensorMapSwizzle.s64b,
    128: cuda.TensorMapSwizzle.s128b,
}
# TMA only moves bits, and fills with zeros whatever the type, so a map needs only a width in bytes.
_UNSIGNED = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32}
_STRIDE_UNIT = 16  # bytes, in which the DSL takes a tensor map's strides


def toolchain() -> str:
    version = cutlass.CUDA_VERSION
    return f"DSL {cutlass.__version__}, CUDA {version.major}.{version.minor}"


def compile_into(folder: Path, kernel: Kernel, signature: Mapping[str, Any], arch: str) -> None:
    """Write kernel.ptx, kernel.cubin and kernel.o, which holds the cubin and the host function."""
    if cutlass.CUDA_VERSION.major < 13:
        raise RuntimeError(
            f"the kernels need CUDA 13 and found {toolchain()}: "
            "install nvidia-cutlass-dsl[cu13] and a CUDA 13 driver"
        )
    _entry.set_name_prefix(kernel.name, remove_cutlass_symbol=True, keep_mangled_name=False)
    options = (
        cute.GPUArch(arch),
        cute.EnableTVMFFI,
        # The same one of the DSL's two compilers, in every version and environment. The other,
        # which is 4.9's default, drops unused parameters and renumbers the rest, so that the entry
        # no longer has those of `Launch.flat_params`.
        cute.DisableCuteExtCompile,
        cute.GenerateLineInfo,
        cute.KeepPTX,
        cute.KeepCUBIN,
        cutlass.base_dsl.compiler.DumpDir(str(folder)),
    )
    numbers = tuple(number for kind in leaves(signature) for number in _placeholders(kind))
    anchor = cute.runtime.make_fake_tensor(cutlass.Uint8, (1,), (1,))
    stream = cute.runtime.make_fake_stream()
    with architectures.tracing_for(arch):
        compiled = cute.compile[options](
            _host, lambda: (kernel, signature), numbers, anchor, stream
        )
    compiled.export_to_c(str(folder / "kernel.o"), function_name=ENTRY)
    for suffix in ("ptx", "cubin"):
        (dumped,) = folder.glob(f"*.{suffix}")
        dumped.rename(folder / f"kernel.{suffix}")


def load(object_file: Path) -> Callable[..., None]:
    """Return the host function. It takes the numbers, a byte on the GPU to use, and a stream."""
    return getattr(cute.runtime.load_module(str(object_file), enable_tvm_ffi=True), ENTRY)


def _placeholders(kind: TensorType | str) -> list[Any]:
    """Return values that show the DSL the types of one argument's numbers."""
    if isinstance(kind, str):
        return [Float32(0) if kind == "float" else Int64(0)]
    return [Int64(0) for _ in range(1 + 2 * kind.rank)]  # an address, sizes and strides


@cute.jit
def _host(program: cutlass.Constexpr, numbers: tuple, anchor: cute.Tensor, stream: Any) -> None:
    kernel, signature = program()
    _launch(kernel, signature, numbers, stream)


def _launch(kernel: Kernel, signature: Mapping[str, Any], numbers: tuple, stream: Any) -> None:
    launch = kernel.describe(from_numbers(signature, numbers))
    maps = []
    values: list[Any] = []
    for param in launch.flat_params().values():
        if isinstance(param, TensorMap):
            maps.append(_encode(param))
        else:
            values += _values(param)

    def run(maps: tuple, values: tuple) -> None:
        """Put the entry's flat parameters back into the tree that the kernel described."""
        remaining_maps = iter(maps)
        remaining_values = iter(values)

        def on_device(param: Any) -> Any:
            if isinstance(param, TensorMap):
                return TmaMap(next(remaining_maps))
            if isinstance(param, Operand):
                address = next(remaining_values)
                strides = tuple(next(remaining_values) for _ in param.strides)
                return GlobalTensor(element_type(param.dtype), address, strides)
            return next(remaining_values)

        kernel.run(map_leaves(on_device, launch.params))

    has_no_cluster = isinstance(launch.cluster, int) and launch.cluster == 1
    _entry(run, tuple(maps), tuple(values)).launch(
        grid=[Int32(extent) for extent in launch.grid],
        block=[launch.threads, 1, 1],
        cluster=None if has_no_cluster else [launch.cluster, 1, 1],
        smem=launch.shared_bytes,
        use_pdl=launch.pdl,
        min_blocks_per_mp=launch.blocks_per_sm,  # or the assembler drops `setmaxnreg`
        # Without a carve-out the DSL would ask a GPU for its size while compiling. 4.8 never passes
        # it on to the driver, whose default also lets as many CTAs share an SM as fit in all of its
        # shared memory.
        preferred_smem_carveout=100,
        stream=stream,
    )


@cute.kernel
def _entry(run: cutlass.Constexpr, maps: cutlass.GridConstant[tuple], values: tuple) -> None:
    run(maps, values)


def _values(param: Any) -> tuple:
    """Return the entry's scalar parameters for an operand or a scalar."""
    if isinstance(param, Operand):
        return (Int64(param.memory), *(Int64(stride) for stride in param.strides))
    return (Float32(param) if isinstance(param, float | Float32) else Int32(param),)


def _encode(tensor_map: TensorMap) -> Any:
    unsigned = _UNSIGNED[tensor_map.tensor.dtype.itemsize]
    encoded = cuda.create_tensor_map_tiled(
        tensor_map.tensor.memory,
        element_type(unsigned),
        tensor_map.dims,
        [stride // _STRIDE_UNIT for stride in tensor_map.strides],
        tensor_map.box,
        swizzle=_SWIZZLES[tensor_map.swizzle],
        l2_promotion=cuda.TensorMapL2Promotion.l2_128b,
    )
    # The box may hold values of the host function, which must not enter the kernel.
    return dataclasses.replace(encoded, box_dims=())
