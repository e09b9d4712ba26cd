"""Tensor copies between global and shared memory (ISA §5.5, §9.7.9.25.5)."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ptxcheck.faults import Fault
from ptxcheck.instructions.decoding import Decoding, address_reader, constant, handles, reader
from ptxcheck.instructions.spaces import PARAM_WINDOW, shared_address_reader
from ptxcheck.machine.cta import OFFSET_MASK, POISON, RANK_SHIFT, Cta
from ptxcheck.machine.tensor_map import GRANULE, BoundMap, tile_granules
from ptxcheck.machine.trace import Await, Signal, TmaLoad, TmaStore, Traffic, sectors_of
from ptxcheck.machine.warp import Step, Wait, Warp
from ptxcheck.numerics import S32, U16, U64
from ptxcheck.ordering.clocks import FENCED_GLOBAL
from ptxcheck.ordering.shadow import Access, Footprint, footprint
from ptxcheck.ptx.syntax import Address

_POISON = np.full(16, POISON, np.uint8).view(GRANULE)


@dataclass(frozen=True)
class Transfer:
    """One box, or the four rows of a gather or scatter, and where it lies in a CTA's shared memory."""

    map: BoundMap
    parameter: int  # the map's offset among the parameters
    corners: list[list[int]]
    offset: int

    @property
    def size(self) -> int:
        return self.map.box_bytes * len(self.corners)

    @property
    def by_rows(self) -> bool:
        return len(self.corners) > 1

    def read(self) -> np.ndarray:
        return self.map.read_rows(self.corners) if self.by_rows else self.map.read(*self.corners)

    def touch_shared(self, cta: Cta, access: Access, view: np.ndarray, warp: Warp) -> np.ndarray:
        """Returns the granules of shared memory, in the box's order."""
        # Gathers fill a swizzled tile four rows at a time; a box must start where the pattern does.
        alignment = 128 if self.by_rows else max(128, 8 * self.map.swizzle)
        if self.offset % alignment:
            raise Fault("misaligned", f"a TMA tile at {self.offset:#x} must be aligned to {alignment} bytes")
        cta.check_range(self.offset, self.offset + self.size)
        granules, pieces = tile_granules(self.offset, self.size, self.map.swizzle)
        cta.touch(pieces, access, view, warp)
        return granules

    def touch_global(self, access: Access, warp: Warp) -> None:
        self.map.region.touch(self._footprint, access, warp.clock.async_view(warp.mask, FENCED_GLOBAL), warp)

    def traffic(self) -> Traffic:
        starts, size = self._rows()
        return Traffic(self.map.region, sectors_of(starts, size), size * len(starts))

    def load(self, receivers: list[int], last_lane: bool) -> TmaLoad:
        return TmaLoad(self.parameter, self.traffic(), self.size, receivers, self.by_rows, last_lane)

    def _footprint(self) -> Footprint:
        return footprint(*self._rows())

    def _rows(self) -> tuple[np.ndarray, int]:
        starts, size = self.map.starts_of_rows(self.corners) if self.by_rows else self.map.rows(*self.corners)
        return starts[: None if size else 0], size


def _transfer_reader(op: Decoding, operand: Address, by_rows: str) -> Callable[[Warp, int, int], Transfer]:
    rank = int(op.need("1d", "2d", "3d", "4d", "5d")[0])
    four_rows = op.choose(("tile", by_rows)) == by_rows
    read_map = address_reader(operand, U64)
    readers = [reader(coordinate, S32) for coordinate in operand.coordinates]
    if len(readers) != (5 if four_rows else rank):
        raise Fault("syntax", f"a {rank}d copy has {len(readers)} coordinates")

    def read(warp: Warp, lane: int, address: int) -> Transfer:
        parameter = read_map(warp).item(lane) - PARAM_WINDOW
        tensor_map = warp.cta.launch.maps.get(parameter)
        if tensor_map is None:
            raise Fault("tma", "the descriptor is not one of the launch's tensor maps")
        first, *rest = (read_coordinate(warp).item(lane) for read_coordinate in readers)
        corners = [[first, row] for row in rest] if four_rows else [[first, *rest]]
        tensor_map.check_corner(corners[0])
        if four_rows and tensor_map.box[1] != 1:
            raise Fault("tma", f"{by_rows} needs a box of one row, and has {tensor_map.box}")
        warp.cta.launch.modes.add((warp.pc, f"swizzle {tensor_map.swizzle}"))
        return Transfer(tensor_map, parameter, corners, address & OFFSET_MASK)

    return read


@handles("cp.async.bulk.tensor")
def copy_tensor(op: Decoding) -> Step:
    destination = op.need("global", "shared::cta", "shared::cluster")
    op.need("shared::cta" if destination == "global" else "global")
    hints = int(op.flag("L2::cache_hint"))
    return _store(op, hints) if destination == "global" else _load(op, destination, hints)


def _load(op: Decoding, space: str, hints: int) -> Step:
    op.need("mbarrier::complete_tx::bytes")
    multicast, pair = op.flag("multicast::cluster"), op.choose(("cta_group::1", "cta_group::2")) == "cta_group::2"
    destination, source, signal, *rest = op.operands(3 + multicast + hints)
    read_destination, read_barrier = shared_address_reader(destination, space), shared_address_reader(signal, space)
    read_transfer = _transfer_reader(op, source, "tile::gather4")
    read_mask = reader(rest[0], U16) if multicast else None

    def start(
        warp: Warp, transfer: Transfer, rank: int, barrier_address: int, view: np.ndarray, event: TmaLoad
    ) -> Access:
        cta, barrier, site = warp.cta.peer(rank, warp), warp.cta.mbarrier(barrier_address, warp), warp.site()
        if (barrier.cta.rank ^ rank) > pair:
            raise Fault("tma", f"a copy into CTA {cta.block} signals {barrier}")
        stamp = barrier.start_copy(warp)
        granules = transfer.touch_shared(cta, Access(*stamp, True, site), view, warp)
        memory = cta.shared.view(GRANULE)
        memory[granules] = _POISON  # the copy may write at any time from now on
        cta.expect_bytes(transfer.size)

        def land() -> None:
            memory[granules] = transfer.read()
            cta.bytes_in_flight -= transfer.size
            barrier.finish_copy(transfer.size, site, event)

        cta.cluster.defer(land, site)
        return Access(*stamp, False, site)

    def run(warp: Warp) -> None:
        view = warp.clock.async_view(warp.mask)
        for lane in warp.active_lanes():
            address, signal = read_destination(warp).item(lane), read_barrier(warp).item(lane)
            transfer, targets = read_transfer(warp, lane, address), [(address >> RANK_SHIFT, signal)]
            if read_mask:
                # Each receiver gets the same offsets. In a pair, the signal goes to the side that the address names.
                side, mask = signal >> RANK_SHIFT & 1, read_mask(warp).item(lane)
                ranks = [rank for rank in range(16) if mask >> rank & 1]
                targets = [(r, (r & ~1 | side if pair else r) << RANK_SHIFT | signal & OFFSET_MASK) for r in ranks]
            event = warp.note(transfer.load([rank for rank, _ in targets], warp.mask >> lane == 1))
            reads = [start(warp, transfer, rank, barrier_address, view, event) for rank, barrier_address in targets]
            if reads:
                transfer.touch_global(reads[0], warp)

    return run


@handles("cp.async.bulk.prefetch.tensor")
def prefetch_tensor(op: Decoding) -> Step:
    """A hint that changes no value, so nothing has to be ordered against it."""
    op.need("L2"), op.need("global")
    source, *_ = op.operands(1 + op.flag("L2::cache_hint"))
    read_transfer = _transfer_reader(op, source, "tile::gather4")

    def run(warp: Warp) -> None:
        for lane in warp.active_lanes():
            warp.note(read_transfer(warp, lane, 0).load([], warp.mask >> lane == 1))

    return run


def _store(op: Decoding, hints: int) -> Step:
    op.need("bulk_group")
    destination, source, *_ = op.operands(2 + hints)
    read_transfer = _transfer_reader(op, destination, "tile::scatter4")
    read_source = shared_address_reader(source, "shared::cta")

    def land(transfer: Transfer, cta: Cta, granules: np.ndarray, group: list[Transfer]) -> None:
        boxes = cta.shared.view(GRANULE)[granules].reshape(len(transfer.corners), -1)
        for corner, box in zip(transfer.corners, boxes, strict=True):
            transfer.map.write(corner, box)
        group.remove(transfer)

    def run(warp: Warp) -> None:
        view, site, group = warp.clock.async_view(warp.mask), warp.site(), warp.bulk_groups[-1]
        clock, epoch = warp.clock, len(warp.bulk_groups)
        # Lanes that name the same store make one: FlashAttention-4's whole-warp store assembles to a single UTMASTG.
        named = [read_transfer(warp, lane, read_source(warp).item(lane)) for lane in warp.active_lanes()]
        transfers = [transfer for i, transfer in enumerate(named) if transfer not in named[:i]]
        for transfer in transfers:
            if min(map(min, transfer.corners)) < 0:
                raise Fault("tma", "a store cannot start at a negative coordinate")
            granules = transfer.touch_shared(warp.cta, Access(clock.bulk_reads, epoch, False, site), view, warp)
            transfer.touch_global(Access(clock.bulk_writes, epoch, True, site), warp)
            group.append(transfer)
            event = warp.note(TmaStore(transfer.parameter, transfer.traffic(), transfer is transfers[-1]))
            for signal in warp.bulk_signals[-1]:
                event.sends(signal)
            warp.cta.cluster.defer(functools.partial(land, transfer, warp.cta, granules, group), site)

    return run


@handles("cp.async.bulk.commit_group")
def commit_group(op: Decoding) -> Step:
    def run(warp: Warp) -> None:
        warp.bulk_groups.append([])
        warp.bulk_signals.append((Signal(), Signal()))

    return run


@handles("cp.async.bulk.wait_group")
def wait_group(op: Decoding) -> Step:
    reads_only, newest = op.flag("read"), constant(*op.operands(1))

    def run(warp: Warp) -> Wait:
        groups = warp.bulk_groups[: max(len(warp.bulk_groups) - 1 - newest, 0)]

        def finish(warp: Warp) -> None:
            clock = warp.clock
            if groups:  # they finish in order
                warp.note(Await(warp.bulk_signals[len(groups) - 1][not reads_only]))
            with warp.waiting():
                for agent in (clock.bulk_reads,) if reads_only else (clock.bulk_reads, clock.bulk_writes):
                    clock.learn(agent, max(len(groups), clock.generic.item(agent)))

        return Wait(lambda: not any(groups), lambda: "its bulk stores", finish)

    return run
