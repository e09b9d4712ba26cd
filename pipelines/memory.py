"""Typed access to global memory, shared memory and registers.

The accesses that end in `_if` are inline PTX with no branch. The DSL's `if` would make one, which
keeps a load from overlapping with the next.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
import torch
from cutlass import (
    AddressSpace,
    Boolean,
    Int16,
    Int32,
    Int64,
    Numeric,
    Vector,
    dsl_user_op,
    select_,
)
from cutlass.experimental import primitives

from cute_kernels.pipelines.loops import plain_range

WORD_BYTES = 4
COPY_BYTES = 16  # of one thread's cp.async
SECTOR_BYTES = 32  # the least that moves between an SM and L2
_VECTOR_BYTES = 16  # the widest load or store that every GPU has
_PREFETCHES_A_ROUND = 4
_SWIZZLE_CHUNK_BYTES = 16  # what a swizzle moves as a whole
_SWIZZLE_PERIOD = 1024  # bytes of the widest swizzle's pattern: 8 rows of 128

_ELEMENT_TYPES = {
    torch.float16: cutlass.Float16,
    torch.bfloat16: cutlass.BFloat16,
    torch.float32: cutlass.Float32,
    torch.uint8: cutlass.Uint8,
    torch.uint16: cutlass.Uint16,
    torch.uint32: cutlass.Uint32,
    torch.int32: Int32,
    torch.int64: Int64,
}
_REGISTER_TYPES = {16: Int16, 32: Int32, 64: Int64}  # by bits. A byte travels in 16

# A field that a launcher fills with a torch.Tensor, and that device code sees as a GlobalTensor.
TensorArgument = Any


def element_type(dtype: torch.dtype) -> type[Numeric]:
    return _ELEMENT_TYPES[dtype]


def vector(elements: Sequence[Numeric]) -> Vector:
    return Vector.from_elements(tuple(elements), elements[0].dtype)


def choose(condition: Boolean, first: Vector, second: Vector) -> Vector:
    """Select one of two vectors of one type, a whole register at a time."""
    register = Int32 if _bits(first) % 32 == 0 else Int16
    if_true = first.bitcast(register).to_elements()
    if_false = second.bitcast(register).to_elements()
    chosen = [register(select_(condition, a, b)) for a, b in zip(if_true, if_false, strict=True)]
    return vector(chosen).bitcast(first.dtype)


def _bits(value: Any) -> int:
    """Return the size of a scalar or a vector."""
    count = value.numel() if isinstance(value, Vector) else 1
    return count * value.dtype.width


def _as_vector(value: Any) -> Vector:
    return value if isinstance(value, Vector) else vector([value])


def _predicated(instruction: str) -> str:
    """Return PTX that runs the instruction if the first operand that is read is not zero."""
    return "{ .reg .pred p; setp.ne.b32 p, {$r0}, 0; @p " + instruction + "; }"


def _load(pointer: Any, count: int | None, loc: Any) -> Any:
    size = (count or 1) * pointer.dtype.width // 8
    return pointer.load(min(size, _VECTOR_BYTES), count=count, loc=loc)


def _store(pointer: Any, value: Any, loc: Any) -> None:
    size = _bits(value) // 8
    pointer.store(value, alignment=min(size, _VECTOR_BYTES), loc=loc)


@dataclass(frozen=True)
class GlobalTensor:
    """A pointer with strides, and no shape. An access with a `count` is a vector.

    A vector runs along the last dimension, whose stride must be 1, and is aligned to its size.
    """

    dtype: type[Numeric]
    address: Int64
    strides: tuple[Int64, ...]  # in elements

    @staticmethod
    def select(tensors: Sequence["GlobalTensor"], index: Int32) -> "GlobalTensor":
        """Pick one of several tensors of one type and rank, or the first if `index` is too high."""
        chosen = tensors[0]
        for i, other in enumerate(tensors[1:], start=1):
            is_chosen = index == i
            address = Int64(select_(is_chosen, other.address, chosen.address))
            pairs = zip(other.strides, chosen.strides, strict=True)
            strides = tuple(Int64(select_(is_chosen, new, old)) for new, old in pairs)
            chosen = GlobalTensor(chosen.dtype, address, strides)
        return chosen

    def part(self, index: Sequence[Int32]) -> "GlobalTensor":
        """Return what is left when the leading dimensions are fixed at `index`."""
        offset = sum(Int64(i) * stride for i, stride in zip(index, self.strides, strict=False))
        address = self.address + offset * self._item_bytes
        return GlobalTensor(self.dtype, address, self.strides[len(index) :])

    def moved(self, size: Int32) -> "GlobalTensor":
        """Return the tensor with the same strides that starts `size` bytes further on."""
        return GlobalTensor(self.dtype, self.address + Int64(size), self.strides)

    @dsl_user_op
    def load(
        self, index: Sequence[Int32], count: int | None = None, *, loc: Any = None, ip: Any = None
    ) -> Any:
        return _load(self._pointer(index), count, loc)

    @dsl_user_op
    def load_if(
        self,
        wanted: Boolean,
        index: Sequence[Int32],
        count: int | None = None,
        *,
        otherwise: int = 0,
        loc: Any = None,
        ip: Any = None,
    ) -> Any:
        """Load, or give the bits `otherwise` where `wanted` is false, whatever `index` is there."""
        bits = self.dtype.width
        registers = [f"{{$w{i}}}" for i in range(count or 1)]
        is_vector = len(registers) > 1
        if is_vector:
            load = f"ld.global.v{count}.b{bits} {{ {', '.join(registers)} }}, [{{$r1}}]"
        else:
            load = f"ld.global.b{bits} {registers[0]}, [{{$r1}}]"
        clear = "".join(f"mov.b{bits} {register}, {otherwise}; " for register in registers)
        loaded = cute.arch.inline_ptx(
            clear + _predicated(load),
            write_only_types=[_REGISTER_TYPES[bits]] * len(registers),
            read_only_args=[Int32(wanted), self.part(index).address],
            loc=loc,
        )
        words = loaded if is_vector else [loaded]
        values = [word.bitcast(self.dtype) for word in words]
        return values[0] if count is None else vector(values)

    def prefetch(self, index: Sequence[Int32]) -> None:
        """Ask for an element's sector in L2. This may run before the PDL wait."""
        primitives.prefetch_l2(self._pointer(index))

    def prefetch_sectors(self, first: Int32, end: Int32, step: int | Int32) -> None:
        """Do the same for the bytes from `first` to `end` that lie `step` apart."""
        for start in plain_range(first, end, _PREFETCHES_A_ROUND * step):
            for i in range(_PREFETCHES_A_ROUND):
                self.moved(cutlass.min(start + i * step, end - 1)).prefetch((0,))

    @dsl_user_op
    def copy_if(
        self,
        wanted: Boolean,
        index: Sequence[Int32],
        shared: Int32,
        *,
        loc: Any = None,
        ip: Any = None,
    ) -> None:
        """Start a cp.async of 16 bytes to shared memory, or of zeros if they are not wanted.

        A ring's producer awaits it: see `Copies` and `AsyncCopies`.
        """
        source = self.part(index).address
        # cp.async reads only so many bytes, and fills the rest with zeros.
        source_bytes = Int32(select_(wanted, COPY_BYTES, 0))
        code = f"cp.async.cg.shared.global [{{$r0}}], [{{$r1}}], {COPY_BYTES}, {{$r2}};"
        cute.arch.inline_ptx(code, read_only_args=[shared, source, source_bytes], loc=loc)

    @dsl_user_op
    def store(self, index: Sequence[Int32], value: Any, *, loc: Any = None, ip: Any = None) -> None:
        """Round a scalar or a vector to this tensor's type and write it."""
        _store(self._pointer(index), value.to(self.dtype), loc)

    @dsl_user_op
    def store_bits_if(
        self,
        wanted: Boolean,
        index: Sequence[Int32],
        value: Any,
        *,
        loc: Any = None,
        ip: Any = None,
    ) -> None:
        """Write up to 8 bytes as they are. Where `wanted` is false, `index` may be anything."""
        bits = _bits(value)
        packed = _as_vector(value)
        register = Int16(packed[0]) if bits == 8 else packed.bitcast(_REGISTER_TYPES[bits])[0]
        code = _predicated(f"st.global.b{bits} [{{$r1}}], {{$r2}}")
        operands = [Int32(wanted), self.part(index).address, register]
        cute.arch.inline_ptx(code, read_only_args=operands, loc=loc)

    @dsl_user_op
    def store_spaced_if(
        self, wanted: Boolean, words: Sequence[Int32], step: int, *, loc: Any = None, ip: Any = None
    ) -> None:
        """Write words as they are, `step` bytes apart from the tensor's start on."""
        stores = (f"st.global.b32 [{{$r1}}+{i * step}], {{$r{2 + i}}}" for i in range(len(words)))
        operands = [Int32(wanted), self.address, *words]
        cute.arch.inline_ptx(_predicated("; @p ".join(stores)), read_only_args=operands, loc=loc)

    @dsl_user_op
    def store_column(
        self,
        index: Sequence[Int32],
        values: Sequence[Numeric],
        count: Int32,
        *,
        loc: Any = None,
        ip: Any = None,
    ) -> None:
        """Write the first `count` of some 8-bit or 16-bit values along the first dimension.

        They start at `index`. That dimension's stride must be below 4 GiB, so that each address is
        one `mad.wide`.
        """
        bits = self.dtype.width
        first = self.part(index).address
        stride_bytes = Int32(self.strides[0] * self._item_bytes)
        for i, value in enumerate(values):
            code = (
                "{ .reg .pred p; .reg .b64 at; "
                f"setp.gt.s32 p, {{$r0}}, {i}; "
                f"mad.wide.u32 at, {{$r1}}, {i}, {{$r2}}; "
                f"@p st.global.b{bits} [at], {{$r3}}; }}"
            )
            register = Int16(value) if bits == 8 else value.bitcast(Int16)
            operands = [count, stride_bytes, first, register]
            cute.arch.inline_ptx(code, read_only_args=operands, loc=loc)

    @dsl_user_op
    def store_sector(
        self, index: Sequence[Int32], words: Vector, *, loc: Any = None, ip: Any = None
    ) -> None:
        """Write eight words in one access, which must be aligned to 32 bytes."""
        pointer = cutlass.inttoptr(self.part(index).address, AddressSpace.gmem, Int32)
        pointer.store(words, alignment=SECTOR_BYTES, loc=loc)

    def store_sectors(self, index: Sequence[Int32], values: Vector) -> None:
        """Round values that fill whole sectors, and write each sector in one access."""
        words = values.to(self.dtype).bitcast(Int32).to_elements()
        sector_words = SECTOR_BYTES // WORD_BYTES
        for first in range(0, len(words), sector_words):
            sector = self.moved(first * WORD_BYTES)
            sector.store_sector(index, vector(words[first : first + sector_words]))

    @property
    def _item_bytes(self) -> int:
        return self.dtype.width // 8

    def _pointer(self, index: Sequence[Int32]) -> Any:
        offset = sum(Int64(i) * stride for i, stride in zip(index, self.strides, strict=True))
        return cutlass.inttoptr(self.address, AddressSpace.gmem, self.dtype) + offset


def shared_pointer(address: Int32, dtype: type[Numeric] = Int64) -> Any:
    return cutlass.inttoptr(address, AddressSpace.smem, dtype)


@dsl_user_op
def load_shared(
    address: Int32,
    dtype: type[Numeric],
    count: int | None = None,
    *,
    loc: Any = None,
    ip: Any = None,
) -> Any:
    return _load(shared_pointer(address, dtype), count, loc)


@dsl_user_op
def store_shared(address: Int32, value: Any, *, loc: Any = None, ip: Any = None) -> None:
    _store(shared_pointer(address, value.dtype), value, loc)


@dsl_user_op
def store_shared_if(
    wanted: Boolean, address: Int32, value: Any, *, loc: Any = None, ip: Any = None
) -> None:
    """Write 4 or 8 bytes where `wanted` is true."""
    bits = _bits(value)
    packed = _as_vector(value)
    code = _predicated(f"st.shared.b{bits} [{{$r1}}], {{$r2}}")
    operands = [Int32(wanted), address, packed.bitcast(_REGISTER_TYPES[bits])[0]]
    cute.arch.inline_ptx(code, read_only_args=operands, loc=loc)


@dsl_user_op
def load_shared_transposed(
    row: Int32, itemsize: int = 1, *, loc: Any = None, ip: Any = None
) -> Vector:
    """Transpose two 16×16 byte matrices, whose 32 rows the lanes name, into four words a lane.

    Words 2m and 2m + 1 hold columns `lane // 4` and `lane // 4 + 8` of matrix m, for four rows from
    `4 · (lane % 4)`. With 16-bit items they are four 8×8 matrices, and word m holds column
    `lane // 4` of matrix m, for two rows from `2 · (lane % 4)`.
    """
    pointer = shared_pointer(row)
    transposed = primitives.MMALayout.COL
    if itemsize == 2:
        return primitives.ldmatrix(pointer, 4, transposed, loc=loc)
    return primitives.ldmatrix(pointer, 4, transposed, shape="m16n16", src_format="b8", loc=loc)


def swizzled(tile: Int32, row: Int32, byte: Int32, width: int) -> Int32:
    """Return a byte's address in a tile of `width`-byte rows, swizzled as TMA and the MMA expect.

    A swizzle XORs an offset's bits from 7 on into its bits from 4 on, which number the 16-byte
    chunks of a row (§5.5.7). So the same chunk of eight rows falls in different banks.
    """
    row_offset = row * width
    chunk_mask = width - _SWIZZLE_CHUNK_BYTES
    flip = (row_offset >> 3) & chunk_mask
    return tile + row_offset + (byte ^ flip)


@dataclass(frozen=True)
class Registers:
    """Per-thread variables that survive a loop or a branch, which Python variables do not."""

    cells: Any  # a local array that is indexed only by constants, so it stays in registers
    count: int

    @classmethod
    def holding(cls, *values: Numeric) -> "Registers":
        cells = cutlass.Array(values[0].dtype, len(values), space=AddressSpace.rmem)
        registers = cls(cells, len(values))
        registers.set(*values)
        return registers

    def get(self) -> list[Numeric]:
        return [self.cells[i] for i in range(self.count)]

    def set(self, *values: Numeric) -> None:
        for i, value in enumerate(values):
            self.cells[i] = value


@dataclass(frozen=True)
class SharedLayout:
    """A kernel's dynamic shared memory as named buffers, back to back.

    The block is aligned for the widest swizzle, and nothing is padded, so put swizzled tiles first.
    """

    buffers: Mapping[str, int]  # sizes in bytes

    @property
    def size(self) -> int:
        return sum(self.buffers.values())

    def addresses(self) -> dict[str, Int32]:
        address = Int32(cute.arch.get_dyn_smem(cutlass.Uint8, _SWIZZLE_PERIOD).toint())
        addresses = {}
        for name, size in self.buffers.items():
            addresses[name] = address
            address = address + size
        return addresses
