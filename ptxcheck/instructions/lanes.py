"""Exchanges between the lanes of a warp: `shfl` (ISA §9.7.9.6), `vote`, `redux` and `elect` (§9.7.13)."""

from typing import Any

import numpy as np

from ptxcheck.instructions.decoding import Decoding, elements, handles, reader, writer
from ptxcheck.machine.trace import Shuffle
from ptxcheck.machine.warp import LANE_IDS, Step, Warp, mask_of
from ptxcheck.numerics import F32, PRED, S32, U32

_LANES = LANE_IDS.astype(S32)
_POISON = np.uint32(0xFFFFFFFF)


@handles("shfl.sync")
def shuffle(op: Decoding) -> Step:
    mode, _ = op.need("up", "down", "bfly", "idx"), op.need("b32")
    destinations, a, b, c, members = op.operands(5)
    op.collective(members)
    value, *in_range = elements(destinations)
    write, write_flags = writer(value, U32), [writer(flag, PRED) for flag in in_range]
    read, read_b, read_c = reader(a, U32), reader(b, S32), reader(c, S32)
    routes: dict[bytes, tuple[np.ndarray, np.ndarray]] = {}

    def route(b: np.ndarray, c: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        b, segment = b & 31, c >> 8 & 31
        first = _LANES & segment
        edge = first | c & 31 & ~segment
        source = {"up": _LANES - b, "down": _LANES + b, "bfly": _LANES ^ b, "idx": first | b & ~segment}[mode]
        valid = source >= edge if mode == "up" else source <= edge
        return np.where(valid, source, _LANES).astype(np.intp), valid

    def run(warp: Warp) -> None:
        b, c = read_b(warp), read_c(warp)
        if (key := b.tobytes() + c.tobytes()) not in routes:
            routes[key] = route(b, c)
        source, valid = routes[key]
        values = read(warp)
        warp.note(Shuffle())
        write(warp, (values if warp.lanes is None else np.where(warp.lanes, values, _POISON))[source])
        for write_flag in write_flags:
            write_flag(warp, valid)

    return run


@handles("vote.sync")
def vote(op: Decoding) -> Step:
    mode = op.need("all", "any", "uni", "ballot")
    dtype = op.pick({"b32": U32} if mode == "ballot" else {"pred": PRED})
    destination, source, members = op.operands(3)
    op.collective(members)
    write, read = writer(destination, dtype), reader(source, PRED)

    def run(warp: Warp) -> None:
        votes = mask_of(read(warp)) & warp.mask
        result = {"all": votes == warp.mask, "any": votes != 0, "uni": votes in (0, warp.mask), "ballot": votes}[mode]
        write(warp, np.full(32, result, dtype))

    return run


@handles("redux.sync")
def reduce(op: Decoding) -> Step:
    dtype = op.pick({"u32": U32, "b32": U32, "s32": S32, "f32": F32})
    functions: dict[str, Any] = {"min": np.minimum, "max": np.maximum}
    if dtype != F32:
        functions |= {"add": np.add, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
    elif not op.flag("NaN"):
        functions = {"min": np.fmin, "max": np.fmax}
    function, prepare = op.pick(functions), np.abs if dtype == F32 and op.flag("abs") else np.asarray
    destination, source, members = op.operands(3)
    op.collective(members)
    write, read = writer(destination, dtype), reader(source, dtype)
    return lambda warp: write(warp, np.full(32, function.reduce(prepare(warp.active(read(warp))), dtype=dtype)))


@handles("elect.sync")
def elect(op: Decoding) -> Step:
    """The ISA promises only that a mask always elects the same lane. Outside code gets the first, ours the last."""
    destinations, members = op.operands(2)
    op.collective(members)
    lane, chosen = elements(destinations, 2)
    write_lane, write_chosen = writer(lane, U32), writer(chosen, PRED)
    results = [(np.full(32, leader, U32), np.equal(LANE_IDS, leader)) for leader in range(32)]

    def run(warp: Warp) -> None:
        leader, is_leader = results[warp.first if warp.cta.launch.outside else warp.mask.bit_length() - 1]
        write_lane(warp, leader)
        write_chosen(warp, is_leader)

    return run


@handles("bar.warp.sync")
def sync_warp(op: Decoding) -> Step:
    op.collective(*op.operands(1))
    return lambda warp: warp.clock.sync(warp.mask)
