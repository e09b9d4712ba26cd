"""Non-bulk asynchronous copies from global to shared memory (ISA §9.7.9.25.3).

A copy writes its thread's shared memory at any time until that thread waits for its group. So it counts as two stores
by that thread: poison when it starts, and the data, read as late as possible, at the wait.
"""

import functools

import numpy as np

from ptxcheck.faults import Fault, unsupported
from ptxcheck.instructions.decoding import Decoding, address_reader, constant, handles, malformed, reader
from ptxcheck.instructions.memory import Places, gather, locate_global, locate_shared, scatter, touch_shared
from ptxcheck.instructions.spaces import SHARED_SPACES, shared_address_reader
from ptxcheck.machine.cta import POISON
from ptxcheck.machine.trace import Drain
from ptxcheck.machine.warp import Step, Warp
from ptxcheck.numerics import U8, U32, U64


@handles("cp.async")
def copy(op: Decoding) -> Step:
    level, space = op.need("ca", "cg"), op.need(*SHARED_SPACES[:2])
    op.need("global")
    destination, source, copied, wanted = op.operands(3, 4)
    size = constant(copied)
    if size not in ((4, 8, 16) if level == "ca" else (16,)):
        raise malformed(f"cp.async.{level} cannot copy {size} bytes")
    read_destination, read_source = shared_address_reader(destination, space), address_reader(source, U64)
    read_wanted = reader(wanted or copied, U32)

    def land(lanes: int, addresses: np.ndarray, sources: Places, reads: np.ndarray, warp: Warp) -> None:
        if lanes & ~warp.mask:
            raise unsupported("a wait for copies that other lanes started")
        data = np.zeros(len(addresses), f"V{size}")
        if sources:
            data[reads] = gather(sources, size, len(addresses))
        scatter(touch_shared(warp, addresses, size, True, lanes), data.view(U8).reshape(-1, size))

    def run(warp: Warp) -> None:
        addresses, sizes = warp.active(read_destination(warp)), warp.active(read_wanted(warp))
        reads = sizes == size  # the others get zeros
        if (sizes[~reads] > size).any():
            raise Fault("out of bounds", f"a copy of {size} bytes reads {sizes.max()}")
        if sizes[~reads].any():
            raise unsupported("cp.async of a part of its size")
        sources = locate_global(warp, warp.active(read_source(warp))[reads], size, False) if reads.any() else []
        scatter(locate_shared(warp, addresses, size, True), np.full((len(addresses), size), POISON, U8))
        warp.copy_groups[-1].append(functools.partial(land, warp.mask, addresses, sources, reads))

    return run


@handles("cp.async.commit_group")
def commit_group(op: Decoding) -> Step:
    return lambda warp: warp.copy_groups.append([])


@handles("cp.async.wait_group")
def wait_group(op: Decoding) -> Step:
    newest = constant(*op.operands(1))

    def run(warp: Warp) -> None:
        warp.note(Drain("global loads"))
        while len(warp.copy_groups) > newest + 1:
            for land in warp.copy_groups.pop(0):
                land(warp)

    return run
