"""`tcgen05.mma` (ISA §9.7.16.10) and `tcgen05.commit` (§9.7.16.12).

An MMA is checked when it is issued, and reads its operands when it lands. One thread's MMAs and commits land in order.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ptxcheck.faults import Fault, unsupported
from ptxcheck.instructions.decoding import Decoding, address_reader, elements, handles, reader
from ptxcheck.instructions.descriptors import DEPTH_BYTES, KINDS, SCALED_KIND, Shape, decode_operand, decode_shape
from ptxcheck.instructions.spaces import shared_address_reader
from ptxcheck.instructions.tmem import cta_group
from ptxcheck.machine.cta import OFFSET_MASK, RANK_SHIFT, Cta
from ptxcheck.machine.tensor_memory import ALL_BANDS
from ptxcheck.machine.trace import Commit, Multiply
from ptxcheck.machine.warp import Accumulator, Step, Warp
from ptxcheck.numerics import F32, PRED, U16, U32, U64
from ptxcheck.ordering.clocks import Message, Semantics
from ptxcheck.ordering.shadow import Access
from ptxcheck.ptx.syntax import Address, Group

Fetch = Callable[[], np.ndarray]

_QUARTER = 32  # lanes of TMEM
_UE8M0 = np.append(np.exp2(np.arange(255.0) - 127), np.nan)  # by code, in fp64


@dataclass(frozen=True)
class _Issue:
    """One MMA at the moment of its issue."""

    warp: Warp
    shape: Shape
    group: int
    view: np.ndarray
    stamp: tuple[int, int]

    def access(self, writes: bool) -> Access:
        return Access(*self.stamp, writes, self.warp.site())

    def lanes(self, cta: Cta, address: int, columns: int, writes: bool) -> tuple[slice | np.ndarray, slice]:
        """Where A or D lies (§9.7.16.10.5): every lane, or 16 of each 32 when one CTA has M = 64."""
        lane, column = divmod(address, 1 << 16)
        halved = self.shape.m == 64
        if lane not in ((0, 16) if halved else (0,)):
            raise Fault("descriptor", f"an MMA with M = {self.shape.m} cannot start at TMEM lane {lane}")
        bands = ALL_BANDS[lane // 16 :: 2] if halved else ALL_BANDS
        cta.tmem.touch(bands, column, columns, self.access(writes), self.view, self.warp)
        return _half_lanes(lane) if halved else slice(None), slice(column, column + columns)

    def check_pipelined(self, address: int, columns: int) -> None:
        """Only MMAs of one shape and accumulator follow each other into it without a wait (§9.7.16.6.2)."""
        warp, (lane, column) = self.warp, divmod(address, 1 << 16)
        own, done = Accumulator(self.shape.m, lane, column, column + columns), warp.clock.tensor_view(warp.mask)
        warp.accumulators = {key: last for key, last in warp.accumulators.items() if last.epoch > done[last.agent]}
        for other, last in warp.accumulators.items():
            if other != own and other.overlaps(own):
                warp.cta.launch.report_race("an accumulator, in another shape", self.access(True), last, warp)
        warp.accumulators[own] = self.access(True)

    def from_shared(self, cta: Cta, descriptor: int, which: int) -> tuple[Fetch, str]:
        dtype, rows = self.shape.types[which], (self.shape.m, self.shape.n)[which] // self.group
        operand = decode_operand(descriptor, rows, dtype.itemsize, self.shape.transposed[which])
        cta.check_range(*operand.span)
        cta.touch(operand.pieces, self.access(False), self.view, self.warp)
        return lambda: operand.read(cta.shared, dtype), operand.mode

    def from_tmem(self, cta: Cta, address: int) -> tuple[Fetch, str]:
        if self.shape.transposed[0]:
            raise Fault("descriptor", "an A operand in TMEM cannot be transposed")
        where = self.lanes(cta, address, DEPTH_BYTES // 4, False)
        return lambda: np.ascontiguousarray(cta.tmem.cells[where]).view(self.shape.types[0]), "TMEM"

    def scales(self, cta: Cta, address: int, which: int) -> Fetch:
        """One for each row of this CTA's A, or of the whole B (§9.7.16.10.7).

        The ISA has the layout only as figures. It is that of CUTLASS's `tmem_sf_frg`, in mma_traits_sm100.hpp.
        """
        assert self.shape.scale_bytes is not None
        rows, byte = (self.shape.m // self.group, self.shape.n)[which], self.shape.scale_bytes[which]
        lane, column = divmod(address, 1 << 16)
        if lane:
            raise Fault("descriptor", f"an MMA's scales cannot start at TMEM lane {lane}")
        cta.tmem.touch(ALL_BANDS, column, -(-rows // _QUARTER), self.access(False), self.view, self.warp)
        (lanes, columns), site = scale_cells(rows), self.warp.site()

        def fetch() -> np.ndarray:
            quarters = cta.tmem.cells.reshape(-1, _QUARTER, cta.tmem.cells.shape[1])
            copies = quarters[:, lanes, column + columns] >> 8 * byte & 0xFF
            if (copies != copies[0]).any():
                raise Fault("tmem", f"the scales of the MMA at {site} are not the same in each quarter of the lanes")
            return _UE8M0[copies[0]]

        return fetch


def scale_cells(rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The lane, within a quarter, and the column of each row's scale."""
    return np.arange(rows) % _QUARTER, np.arange(rows) // _QUARTER


@functools.cache
def _half_lanes(first: int) -> np.ndarray:
    return first + np.arange(64) // 16 * 32 + np.arange(64) % 16


@functools.cache
def _values_by_bits(dtype: np.dtype) -> np.ndarray:
    return np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype).astype(F32)


def _widen(values: np.ndarray) -> np.ndarray:
    if values.dtype == F32:
        return (values.view(U32) & 0xFFFFE000).view(F32)  # tf32 ignores the low bits
    return _values_by_bits(values.dtype).take(values.view(f"u{values.itemsize}"))


def _product(a: np.ndarray, b: np.ndarray, shape: Shape, folded: bool) -> np.ndarray:
    """This CTA's part of A·Bᵀ. Sums of 32 products of 8-bit integers are exact in fp32."""
    a, b = _widen(a), _widen(b)
    if folded:  # a pair with M = 128: lanes 0 to 63 have the first half of N, and lanes 64 to 127 the second
        first, second = np.split(b, 2)
        result = np.concatenate((a[:64] @ first.T, a[-64:] @ second.T))
    else:
        result = a @ b.T
    return (-result if shape.negated else result).astype(shape.accumulator, copy=False)


def _scaled(product: np.ndarray, of_a: np.ndarray, of_b: np.ndarray) -> np.ndarray:
    """An instruction has one scale for each row of either operand, so they can follow its sums."""
    with np.errstate(over="ignore", invalid="ignore"):
        return (product * np.outer(of_a, of_b)).astype(F32)


@handles("tcgen05.mma")
def multiply(op: Decoding) -> Step:
    group, kind = cta_group(op), op.need(*KINDS, SCALED_KIND)
    op.flag("collector::a::discard")  # the default
    read_scales = []
    if kind == SCALED_KIND:
        op.need("block_scale"), op.choose(("scale_vec::1X", "block32"))  # two names for this kind's only size
        d, a, b, descriptor, a_scales, b_scales, *rest = op.operands(7)
        read_scales = [address_reader(a_scales), address_reader(b_scales)]
    else:
        d, a, b, descriptor, *rest = (operand for operand in op.operands(5, 6) if operand is not None)
    if len(rest) == 2 and not isinstance(rest[0], Group):
        raise unsupported("scale-input-d")
    disabled = [reader(word, U32) for word in elements(rest[0], 4 * group)] if len(rest) == 2 else []
    a_in_tmem = isinstance(a, Address)
    read_a = address_reader(a) if a_in_tmem else reader(a, U64)
    readers = (address_reader(d), read_a, reader(b, U64), reader(descriptor, U32), reader(rest[-1], PRED), *disabled)

    def issue(
        warp: Warp, scales_at: list[int], d: int, a: int, b: int, descriptor: int, accumulate: bool, *disabled: int
    ) -> None:
        if any(disabled):
            raise unsupported("disable-output-lane")
        shape, launch = decode_shape(descriptor, kind, group), warp.cta.launch
        ctas = [warp.cta] if group == 1 else [warp.cta.peer(warp.cta.rank & ~1 | side, warp) for side in (0, 1)]
        folded = group == 2 and shape.m == 128
        this = _Issue(warp, shape, group, warp.clock.mma_view(warp.mask), warp.clock.mmas.stamp())
        a_parts = [this.from_tmem(cta, a) if a_in_tmem else this.from_shared(cta, a, 0) for cta in ctas]
        b_parts = [this.from_shared(cta, b, 1) for cta in ctas]
        scales = [[this.scales(cta, address, which) for which, address in enumerate(scales_at)] for cta in ctas]
        columns = shape.n // 2 if folded else shape.n
        results = [this.lanes(cta, d, columns, True) for cta in ctas]
        this.check_pipelined(d, columns)
        launch.modes.add((warp.pc, _mode(shape, a_parts[0][1], b_parts[0][1])))
        warp.note(Multiply(shape.m, shape.n, DEPTH_BYTES // shape.types[0].itemsize, group, a_in_tmem))

        def land() -> bool:
            b_tile = b_parts[0][0]() if group == 1 else np.concatenate([fetch() for fetch, _ in b_parts])
            for cta, (fetch_a, _), where, fetch_scales in zip(ctas, a_parts, results, scales, strict=True):
                cells, product = cta.tmem.cells.view(shape.accumulator), _product(fetch_a(), b_tile, shape, folded)
                if fetch_scales:
                    product = _scaled(product, *(fetch() for fetch in fetch_scales))
                cells[where] = cells[where] + product if accumulate else product
            return True

        warp.cta.cluster.defer(land, warp.site(), queue=warp)

    def run(warp: Warp) -> None:
        for lane in warp.active_lanes():
            _check_one_issuer(warp, lane)
            scales_at = [read(warp).item(lane) for read in read_scales]
            issue(warp, scales_at, *[read(warp).item(lane) for read in readers])

    return run


@functools.cache
def _mode(shape: Shape, a: str, b: str) -> str:
    return f"M {shape.m}, A {shape.types[0].name} {a}, B {shape.types[1].name} {b}"


def _check_one_issuer(warp: Warp, lane: int) -> None:
    """A commit covers only its own thread's MMAs, and the clocks have one stream of them for each warp."""
    if warp.mma_lane not in (None, lane):
        raise unsupported("issuing MMAs or commits from several lanes of one warp")
    warp.mma_lane = lane


@handles("tcgen05.commit")
def commit(op: Decoding) -> Step:
    cta_group(op), op.need("mbarrier::arrive::one"), op.need("b64")
    space, multicast = op.choose(("shared::cluster", "shared")), op.flag("multicast::cluster")
    address, *mask = op.operands(1 + multicast)
    read_address, read_mask = shared_address_reader(address, space), [reader(each, U16) for each in mask]

    def run(warp: Warp) -> None:
        for lane in warp.active_lanes():
            _check_one_issuer(warp, lane)
        addresses, site = [read_address(warp).item(warp.first)], warp.site()
        if multicast:
            ranks = [rank for rank in range(16) if read_mask[0](warp).item(warp.first) >> rank & 1]
            addresses = [rank << RANK_SHIFT | addresses[0] & OFFSET_MASK for rank in ranks]
        barriers = [warp.cta.mbarrier(address, warp) for address in addresses]
        agent, epoch = warp.clock.mmas.stamp()
        warp.clock.release(warp.mask)
        event = warp.note(Commit())
        messages = []
        for barrier in barriers:
            barrier.cta.signals[agent] = (epoch, site)
            # It tracks MMAs, and does not wait for the thread's other accesses as a release at cluster scope would.
            knowledge = warp.clock.message(warp.mask, Semantics(), remote=barrier.cta is not warp.cta).to_all.copy()
            knowledge[:, agent] = epoch
            messages.append(Message(knowledge))

        def land() -> None:
            for barrier, message in zip(barriers, messages, strict=True):
                barrier.arrive(1, message, site, event)

        warp.cta.cluster.defer(land, site, queue=warp)

    return run
