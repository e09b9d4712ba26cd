"""State spaces and their windows in generic addresses (ISA §5.1, §6.4.1); `cvta` and `mapa` (§9.7.9.20, §9.7.9.23)."""

import numpy as np

from ptxcheck.faults import Fault
from ptxcheck.instructions.decoding import Decoding, Reader, address_reader, handles, operation
from ptxcheck.machine.cta import OFFSET_MASK, RANK_SHIFT
from ptxcheck.machine.warp import Step, Warp
from ptxcheck.numerics import U32, U64
from ptxcheck.ptx.syntax import Operand

SHARED_SPACES = ("shared", "shared::cta", "shared::cluster")
WINDOW_SHIFT = 32
SHARED_WINDOW, PARAM_WINDOW = 1 << WINDOW_SHIFT, 2 << WINDOW_SHIFT  # global addresses are far above both


def shared_address_reader(operand: Operand, space: str | None) -> Reader:
    """shared::cluster addresses, from an operand in `space`. None is a generic address."""
    read = address_reader(operand, U32 if space else U64)

    def from_generic(warp: Warp) -> np.ndarray:
        addresses = read(warp)
        if addresses.item(warp.first) >> WINDOW_SHIFT != SHARED_WINDOW >> WINDOW_SHIFT:
            raise Fault("out of bounds", f"generic address {addresses.item(warp.first):#x} is not in shared memory")
        return addresses.astype(U32)

    def from_own_cta(warp: Warp) -> np.ndarray:
        addresses = read(warp)
        if addresses.item(warp.first) >> RANK_SHIFT != warp.cta.rank:
            raise Fault("out of bounds", f"shared::cta address {addresses.item(warp.first):#x} is not in this CTA")
        return addresses

    return from_generic if space is None else read if space == "shared::cluster" else from_own_cta


@handles("cvta")
def convert_address(op: Decoding) -> Step:
    inward, _ = op.flag("to"), op.need("u64")
    window = np.uint64(op.pick({"global": 0, "param": PARAM_WINDOW, **dict.fromkeys(SHARED_SPACES, SHARED_WINDOW)}))
    return operation(op, lambda address: address - window if inward else address + window, U64, U64)


@handles("mapa")
def map_address(op: Decoding) -> Step:
    op.flag("shared::cluster")
    dtype = op.pick({"u32": U32, "u64": U64})
    keep = ~np.full(32, 0xFFFFFFFF ^ OFFSET_MASK, dtype)
    return operation(op, lambda address, rank: address & keep | rank.astype(dtype) << RANK_SHIFT, dtype, dtype, U32)
