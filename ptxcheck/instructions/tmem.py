"""Tensor memory: allocation (ISA §9.7.16.7), loads and stores (§9.7.16.8), and fences (§9.7.16.11)."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ptxcheck.faults import Fault
from ptxcheck.instructions.decoding import (
    Decoding,
    Unready,
    address_reader,
    constant,
    elements,
    handles,
    reader,
    writer,
)
from ptxcheck.instructions.memory import locate_shared, scatter
from ptxcheck.instructions.spaces import shared_address_reader
from ptxcheck.machine.tensor_memory import COLUMNS
from ptxcheck.machine.trace import Drain, TmemAccess, TmemColumns
from ptxcheck.machine.warp import Step, Wait, Warp
from ptxcheck.numerics import U32
from ptxcheck.ordering.shadow import Access
from ptxcheck.ptx.syntax import Operand, Register

# Thread t, register r → (lane, column), and the registers in one repeat. The ISA has these only as figures; they are
# read off the destination layouts in CUTLASS's copy_traits_sm100.hpp.
SHAPES: dict[str, tuple[Callable[[Any, Any], tuple[Any, Any]], int]] = {
    "32x32b": (lambda t, r: (t, r), 1),
    "16x32bx2": (lambda t, r: (t % 16, r), 1),  # threads 16 to 31 add the instruction's offset
    "16x64b": (lambda t, r: (t // 4 + 8 * (t % 2), 2 * r + t // 2 % 2), 1),
    "16x128b": (lambda t, r: (t // 4 + 8 * (r % 2), 4 * (r // 2) + t % 4), 2),
    "16x256b": (lambda t, r: (t // 4 + 8 * (r // 2 % 2), 8 * (r // 4) + 2 * (t % 4) + r % 2), 4),
}
_REPEATS = {f"x{1 << i}": 1 << i for i in range(8)}


def cta_group(op: Decoding) -> int:
    return op.pick({"cta_group::1": 1, "cta_group::2": 2})


def _warp_wide(op: Decoding) -> None:
    op.need("sync"), op.need("aligned")
    op.collective()


def _column_count(warp: Warp, counts: np.ndarray) -> int:
    count = warp.uniform(counts, "the column count")
    if not 32 <= count <= COLUMNS or count.bit_count() != 1:
        raise Fault("tmem", f"{count} columns is not a power of two from 32 to {COLUMNS}")
    return count


def _with_peer(warp: Warp, group: int, action: str, decide: Callable[[], int], finish: Callable[[int], None]) -> Wait:
    """With cta_group::2, one warp of each CTA in the pair takes part, and both get the first one's decision."""
    requests, key = warp.cta.cluster.pair_requests, (warp.cta.rank // 2, action)
    if group == 2 and len(warp.cta.cluster.ctas) % 2:
        raise Fault("tmem", "cta_group::2 needs a cluster with an even number of CTAs")
    request = requests.pop(key, None) or {"decision": decide(), "ranks": set()}
    request["ranks"].add(warp.cta.rank)
    if len(request["ranks"]) < group:
        requests[key] = request
    warp.cta.cluster.events += 1
    return Wait(
        lambda: len(request["ranks"]) == group,
        lambda: f"the peer CTA's {action}",
        lambda _: finish(request["decision"]),
    )


@handles("tcgen05.alloc")
def allocate(op: Decoding) -> Step:
    _warp_wide(op)
    group, space, _ = cta_group(op), op.choose(("shared::cta",)), op.need("b32")
    mailbox, columns = op.operands(2)
    read_mailbox, read_count = shared_address_reader(mailbox, space), reader(columns, U32)

    def run(warp: Warp) -> Wait:
        tmem, count = warp.cta.tmem, _column_count(warp, read_count(warp))
        if tmem.relinquished or count > tmem.last_size:
            raise Fault("tmem", "an allocation follows relinquish_alloc_permit, or a smaller allocation")
        if not (places := tmem.free_places(count)):
            raise Fault("deadlock", f"the CTA asks for {count} more columns than it has left")

        def finish(first: int) -> None:
            tmem.allocate(first, count, warp.site())
            warp.note(TmemColumns(count))
            scatter(locate_shared(warp, read_mailbox(warp)[:1], 4, True, 1), np.array([[first]], U32))
            warp.clock.sync(warp.mask)
            warp.cta.launch.pdl.allocates(warp, count)

        # Another CTA on the SM may hold the first columns, so a kernel must not count on getting them.
        return _with_peer(
            warp, group, "allocation", lambda: warp.cta.launch.random.choice(places[1:] or places), finish
        )

    return run


@handles("tcgen05.dealloc")
def deallocate(op: Decoding) -> Step:
    _warp_wide(op)
    group, _ = cta_group(op), op.need("b32")
    read_address, read_count = (reader(operand, U32) for operand in op.operands(2))

    def run(warp: Warp) -> Wait:
        first, count = warp.uniform(read_address(warp), "the TMEM address"), _column_count(warp, read_count(warp))
        warp.note(TmemColumns(-count))
        return _with_peer(warp, group, "deallocation", lambda: 0, lambda _: warp.cta.tmem.free(first, count, warp))

    return run


@handles("tcgen05.relinquish_alloc_permit")
def relinquish(op: Decoding) -> Step:
    _warp_wide(op)
    cta_group(op)
    return lambda warp: setattr(warp.cta.tmem, "relinquished", True)


def _fragment(op: Decoding, writes: bool) -> tuple[list[Operand], Callable[[Warp], tuple[np.ndarray, np.ndarray]]]:
    """The registers, and a function that checks an access and gives the CTA's cells and each register's indices."""
    _warp_wide(op)
    shape, repeats, _ = op.need(*SHAPES), op.pick(_REPEATS), op.need("b32")
    operands = op.operands(3 if shape == "16x32bx2" else 2)
    address, *split, registers = operands if writes else (*operands[1:], operands[0])
    place, per_repeat = SHAPES[shape]
    threads, count = np.arange(32)[None], repeats * per_repeat
    lanes, columns = np.broadcast_arrays(*place(threads, np.arange(count)[:, None]))
    width, height, starts = int(columns.max()) + 1, int(lanes.max()) + 1, {0, *map(constant, split)}
    cells, read_address = lanes * COLUMNS + columns + threads // 16 * max(starts), address_reader(address)

    def locate(warp: Warp) -> tuple[np.ndarray, np.ndarray]:
        lane, column = divmod(warp.uniform(read_address(warp), "the TMEM address"), 1 << 16)
        own = 32 * (warp.index % 4)
        if lane % 16 or not own <= lane <= own + 32 - height:
            message = f"the warp reaches lanes {own} to {own + 31}, and asks for {height} from {lane}"
            if lane % height:
                raise Fault("tmem", message)
            # The ISA forbids this (§9.7.16.8.1). FlashInfer and DeepGEMM count on getting the warp's own quarter.
            warp.cta.launch.report("tmem", message, warp.site())
            lane = own + lane % 32
        warp.note(TmemAccess(32 * 4 * count, writes))
        stream = warp.clock.tmem_stores if writes else warp.clock.tmem_loads
        access = Access(*stream.stamp(), writes, warp.site())
        bands, view = tuple(range(lane // 16, (lane + height) // 16)), warp.clock.tensor_view(warp.mask)
        for start in starts:
            warp.cta.tmem.touch(bands, column + start, width, access, view, warp)
        return warp.cta.tmem.cells.reshape(-1), cells + (lane * COLUMNS + column)

    return list(elements(registers, count)), locate


@handles("tcgen05.ld")
def load(op: Decoding) -> Step:
    registers, locate = _fragment(op, writes=False)
    writers = [writer(register, U32) for register in registers]
    indices = [register.index for register in registers if isinstance(register, Register)]

    def deliver(values: np.ndarray, warp: Warp) -> None:
        for write, value in zip(writers, values, strict=True):
            write(warp, value)

    def run(warp: Warp) -> None:
        cells, where = locate(warp)
        if warp.cta.launch.outside:  # the hardware does follow register dependencies (ISA §9.7.16.6.4.5)
            return deliver(cells[where], warp)
        unready = Unready(warp.site())
        for index in indices:
            warp.registers[index] = unready
        warp.tmem_loads.append(functools.partial(deliver, cells[where]))

    return run


@handles("tcgen05.st")
def store(op: Decoding) -> Step:
    registers, locate = _fragment(op, writes=True)
    readers = [reader(register, U32) for register in registers]

    def run(warp: Warp) -> None:
        cells, where = locate(warp)
        cells[where] = [read(warp) for read in readers]

    return run


@handles("tcgen05.wait::ld")
def wait_for_loads(op: Decoding) -> Step:
    _warp_wide(op)

    def run(warp: Warp) -> None:
        for deliver in warp.tmem_loads:
            deliver(warp)
        warp.tmem_loads.clear()
        warp.note(Drain("tmem loads"))
        warp.clock.complete(warp.clock.tmem_loads)

    return run


@handles("tcgen05.wait::st")
def wait_for_stores(op: Decoding) -> Step:
    _warp_wide(op)

    def run(warp: Warp) -> None:
        warp.note(Drain("tmem stores"))
        warp.clock.complete(warp.clock.tmem_stores)

    return run


@handles("tcgen05.fence::before_thread_sync")
def fence_before(op: Decoding) -> Step:
    return lambda warp: warp.clock.fence_before_sync(warp.mask)


@handles("tcgen05.fence::after_thread_sync")
def fence_after(op: Decoding) -> Step:
    return lambda warp: warp.clock.fence_after_sync(warp.mask)
