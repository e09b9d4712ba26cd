"""Tensor memory (TMEM): 512 columns of 128 lanes, with a 32-bit word in each cell.

Warp w of a warpgroup reaches only lanes 32w to 32w + 31 (§9.7.16.8). Loads and stores take the
address of a column in lane 0, and add the warp's own lanes.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32, Vector, dsl_user_op, if_generate
from cutlass.experimental import primitives

from cute_kernels.pipelines.barriers import sync_all
from cute_kernels.pipelines.memory import load_shared, shared_pointer, vector
from cute_kernels.pipelines.roles import warp_in_group

COLUMNS = 512
LANE = 1 << 16  # an address is lane · LANE + column
_WARP_LANES = 32
_HALF_LANES = 16


@contextlib.contextmanager
def allocated(
    columns: int, mailbox: Int32, cluster: int = 1, pair: bool = False
) -> Iterator[Int32]:
    """Hold `columns` for the block, which every thread enters and leaves, and give their address.

    `mailbox` is 4 bytes of shared memory. A `pair`, whose MMAs span both CTAs, gets the same
    columns in each. A warp's last access must be followed by `fence_before_sync`, as it is when the
    warp releases a ring's stage.
    """
    is_first_warp = cute.arch.warp_idx() == 0
    group = "cta_2" if pair else "cta_1"

    def allocate() -> None:
        primitives.tcgen05_alloc(shared_pointer(mailbox, Int32), columns, group=group)
        primitives.tcgen05_relinquish_alloc_permit(group=group)  # this CTA will allocate no more

    def free() -> None:
        primitives.tcgen05_dealloc(pointer(base), columns, group=group)

    if pair:
        sync_all(cluster)  # the peer must be running before the two allocate together (§9.7.16.5)
    if_generate(is_first_warp, allocate)
    sync_all()  # the address is in the mailbox
    base = load_shared(mailbox, Int32)

    yield base

    # All warps have finished with the columns, and no CTA exits while a peer may still write to it.
    sync_all(cluster)
    fence_after_sync()
    if_generate(is_first_warp, free)


@dsl_user_op
def fence_before_sync(*, loc: Any = None, ip: Any = None) -> None:
    """Order this thread's earlier tcgen05 instructions before its next signal (§9.7.16.6.3)."""
    primitives.tcgen05_fence(primitives.Tcgen05Fence.BEFORE_THREAD_SYNC, loc=loc)


@dsl_user_op
def fence_after_sync(*, loc: Any = None, ip: Any = None) -> None:
    """Order this thread's later tcgen05 instructions after its last wait (§9.7.16.6.3)."""
    primitives.tcgen05_fence(primitives.Tcgen05Fence.AFTER_THREAD_SYNC, loc=loc)


def pointer(address: Int32) -> Any:
    return primitives.make_tmem_ptr(address, Int32)


@dsl_user_op
def load(columns: list[Int32], count: int, *, loc: Any = None, ip: Any = None) -> list[Vector]:
    """Read `count` fp32 values from each of `columns` on. The warpgroup's thread t reads lane t."""
    addresses = [_in_own_lanes(column) for column in columns]
    return _load("32x32b", addresses, count, half_offset=None, loc=loc)


def own_address(column: Int32) -> Int32:
    """Return a column's address in this warp's lanes, for `load_at`.

    It keeps a register. The compiler would otherwise work it out again in front of each load.
    """
    address = _in_own_lanes(column)
    return cute.arch.inline_ptx(
        "mov.b32 {$w0}, {$r0};", write_only_types=[Int32], read_only_args=[address]
    )


@dsl_user_op
def load_at(addresses: list[Int32], count: int, *, loc: Any = None, ip: Any = None) -> list[Vector]:
    """Do as `load` does, some columns on from an `own_address`."""
    return _load("32x32b", addresses, count, half_offset=None, loc=loc)


@dsl_user_op
def load_by_halves(
    first: Int32, columns: list[Int32], count: int, *, loc: Any = None, ip: Any = None
) -> list[Vector]:
    """Read 16 of the warp's lanes, from its lane `first` on, with two threads to a lane.

    Thread t reads `count` values from each of `columns` on, and thread t + 16 the next `count`.
    """
    addresses = [_in_own_lanes(column) + first * LANE for column in columns]
    return _load("16x32bx2", addresses, count, half_offset=count, loc=loc)


@dsl_user_op
def load_fragments(column: Int32, count: int, *, loc: Any = None, ip: Any = None) -> list[Vector]:
    """Read `count` columns of the warp's two 16-lane halves, as `store_fragments` has them."""
    addresses = [_in_own_lanes(column) + half * _HALF_LANES * LANE for half in range(2)]
    return _load("16x256b", addresses, count // 2, half_offset=None, loc=loc)


@dsl_user_op
def store(
    column: Int32, words: Vector, wait: bool = True, *, loc: Any = None, ip: Any = None
) -> None:
    """Write 32-bit values from `column` on. The warpgroup's thread t writes lane t.

    A store that waits also waits for all earlier ones, so only the last of a series needs to.
    """
    primitives.tcgen05_st("32x32b", pointer(_in_own_lanes(column)), words, loc=loc)
    if wait:
        wait_for_stores(loc=loc)


@dsl_user_op
def store_by_halves(
    first: Int32, column: Int32, words: Vector, *, loc: Any = None, ip: Any = None
) -> None:
    """Write the cells that `load_by_halves` would read, and do not wait."""
    address = _in_own_lanes(column) + first * LANE
    primitives.tcgen05_st("16x32bx2", pointer(address), words, offset=words.numel(), loc=loc)


@dsl_user_op
def store_fragments(
    column: Int32,
    halves: list[Vector],
    columns: int = 2,
    wait: bool = True,
    *,
    loc: Any = None,
    ip: Any = None,
) -> None:
    """Write the two 16-lane halves of this warp's lanes, from registers laid out as `mma.sync`'s.

    Each half is a row of blocks, with 8 columns and four words a thread. A thread's words go to
    column `2 · (lane % 4)` and the next: two in row `lane // 4`, and two 8 rows on. With `columns`
    1, a block has 4 columns and two words a thread, which go to column `lane % 4`.
    """
    shape = {1: "16x128b", 2: "16x256b"}[columns]
    for half, words in enumerate(halves):
        address = _in_own_lanes(column) + half * _HALF_LANES * LANE
        primitives.tcgen05_st(shape, pointer(address), words, loc=loc)
    if wait:
        wait_for_stores(loc=loc)


@dsl_user_op
def wait_for_stores(*, loc: Any = None, ip: Any = None) -> None:
    """Wait for this thread's stores, which are asynchronous. This is `tcgen05.wait::st`."""
    cute.arch.fence_view_async_tmem_store(loc=loc)


def _in_own_lanes(column: Int32) -> Int32:
    return column + warp_in_group() * (_WARP_LANES * LANE)


def _load(
    shape: str, addresses: list[Int32], count: int, half_offset: int | None, loc: Any
) -> list[Vector]:
    # The loads and their wait are one asm block, or the compiler would be free to move a use of the
    # values above the wait.
    repeats = count // 4 if shape == "16x256b" else count
    opcode = f"tcgen05.ld.sync.aligned.{shape}.x{repeats}.b32"
    last_operand = "" if half_offset is None else f", {half_offset}"
    lines = []
    for i in range(len(addresses)):
        registers = ", ".join(f"{{$w{i * count + j}}}" for j in range(count))
        lines.append(f"{opcode} {{ {registers} }}, [{{$r{i}}}]{last_operand};")
    lines.append("tcgen05.wait::ld.sync.aligned;")

    total = len(addresses) * count
    values = cute.arch.inline_ptx(
        "\n".join(lines), write_only_types=[Float32] * total, read_only_args=addresses, loc=loc
    )
    return [vector(values[first : first + count]) for first in range(0, total, count)]
