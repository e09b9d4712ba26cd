"""Exchanges between the CTAs of a cluster, through distributed shared memory.

    ClusterReducer  sums an accumulator that split-K has spread over the CTAs (a reduce-scatter),
                    and can then give each of them the whole result
    Mailboxes       shows every CTA one value from each of the others (an all-gather)
    Senders         is the party of a `Milestone` whose warps send to the other CTA of two

Data travels by `st.async`, which counts its bytes on an mbarrier of the receiver as TMA does.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import cutlass.cute as cute
from cutlass import AddressSpace, Float32, Int32, Numeric, if_generate, select_

from cute_kernels.pipelines import barriers
from cute_kernels.pipelines.barriers import MBARRIER_BYTES, BarrierPool, mbarrier
from cute_kernels.pipelines.integers import clamp, divide
from cute_kernels.pipelines.memory import WORD_BYTES, Registers, load_shared, store_shared, vector
from cute_kernels.pipelines.parties import Warps
from cute_kernels.pipelines.roles import GROUP_THREADS, GROUP_WARPS, group_in_cta, thread_in_group

COLUMNS = 16  # that are usually exchanged at a time
_SENT_WORDS = 4  # the most that one `st.async` takes
_BOXES = 2  # of `Mailboxes`


@dataclass(frozen=True)
class ClusterReducer:
    """Sums an accumulator over one warpgroup in each of `size` CTAs.

    Each CTA owns an equal run of the columns, and adds them in rank order, so that the sums do not
    depend on timing. The inbox is a ring of one stage, which every CTA fills and its owner empties.

    In a cluster of CTA pairs, `sides` is 2. A CTA then adds with the same side of the other pairs,
    on each of two warpgroups, and ranks count pairs.
    """

    size: int
    sides: int
    inbox: Int32  # [source rank][vector][thread], so that a warp's accesses are contiguous
    full: Int32  # completes when all CTAs' columns are in this inbox
    empty: Int32  # completes when all CTAs have read their inboxes
    phase: Registers

    @staticmethod
    def inbox_bytes(columns: int) -> int:
        """Return the size of one warpgroup's inbox."""
        return columns * GROUP_THREADS * WORD_BYTES

    @classmethod
    def create(
        cls, pool: BarrierPool, size: int, inbox: Int32, columns: int, sides: int
    ) -> "ClusterReducer":
        group = group_in_cta() if sides > 1 else 0
        arrivals = size * GROUP_WARPS
        full = pool.take(sides, arrivals) + group * MBARRIER_BYTES
        empty = pool.take(sides, arrivals) + group * MBARRIER_BYTES
        return cls(
            size=size,
            sides=sides,
            inbox=inbox + group * cls.inbox_bytes(columns),
            full=full,
            empty=empty,
            phase=Registers.holding(Int32(0)),
        )

    @property
    def rank(self) -> Int32:
        rank, _ = divide(cute.arch.block_idx_in_cluster(), self.sides)
        return rank

    def reduce(
        self, values: Sequence[Numeric], wanted: Int32 | None = None, keep: bool = False
    ) -> list[Numeric]:
        """Take a thread's fp32 or int32 values, one a column, and return the owned ones' sums.

        The link between SMs is slow, so a warp may say how many of the first columns are `wanted`.
        The sums of the others are then arbitrary. A warp with something more urgent to do may
        `keep` the inbox, and then calls `release` itself.
        """
        owned = len(values) // self.size
        parts = [values[first : first + owned] for first in range(0, len(values), owned)]
        count = None if wanted is None else lambda owner: wanted - owner * owned
        first, *others = (vector(part) for part in self._exchange(parts, count))
        if not keep:
            self.release()
        return list(sum(others, start=first).to_elements())

    def gather(self, words: Sequence[Int32], wanted: Int32) -> list[Int32]:
        """Return every CTA's words, in rank order. Only its first `wanted` are sure to be sent."""
        parts = self._exchange([words] * self.size, lambda _: wanted)
        self.release()
        return [word for part in parts for word in part]

    def release(self) -> None:
        """Tell every CTA that this warp has read the inbox."""
        lane = cute.arch.lane_idx()
        # A few lanes release for the warp, so all lanes' loads must come first (§9.7.13.2).
        cute.arch.sync_warp()
        if_generate(lane < self.size, lambda: barriers.release_to(self._cta(lane), self.empty))

    def _exchange(
        self, parts: Sequence[Sequence[Numeric]], count: Callable[[int | Int32], Int32] | None
    ) -> list[list[Numeric]]:
        """Give part r, or its first `count(r)` values, to the CTA of rank r. Returns this one's."""
        length = len(parts[0])
        width = min(length, _SENT_WORDS)
        lane = cute.arch.lane_idx()
        (phase,) = self.phase.get()

        def slot(source: int | Int32, column: int) -> Int32:
            word = (source * length + column) * GROUP_THREADS + thread_in_group() * width
            return self.inbox + word * WORD_BYTES

        barriers.wait_in_cluster(self.empty, phase ^ 1)

        # Lane r tells the CTA of rank r how many bytes this warp is about to send it. A CTA's own
        # part is plain stores, which stay off the link between SMs and count no bytes.
        sent = length if count is None else clamp((count(lane) + width - 1) & -width, 0, length)
        size = Int32(select_(lane == self.rank, 0, sent * cute.arch.WARP_SIZE * WORD_BYTES))
        peer = self._cta(lane)

        def announce() -> None:
            cute.arch.mbarrier_arrive_and_expect_tx(mbarrier(self.full), size, peer)

        if_generate(lane < self.size, announce)

        def deliver(owner: int, words: list[Int32], is_own: bool) -> None:
            for column in range(0, length, width):
                at = slot(self.rank, column)
                piece = words[column : column + width]
                if is_own:
                    store_shared(at, vector(piece))
                else:
                    is_wanted = True if count is None else column < count(owner)
                    if_generate(is_wanted, partial(_send, at, piece, self.full, self._cta(owner)))

        for owner, part in enumerate(parts):
            words = [value.bitcast(Int32) for value in part]
            keep, send = (partial(deliver, owner, words, is_own) for is_own in (True, False))
            if_generate(self.rank == owner, keep, send)
        barriers.wait_in_cluster(self.full, phase)
        self.phase.set(phase ^ 1)

        received = []
        for source in range(self.size):
            addresses = [slot(source, column) for column in range(0, length, width)]
            loads = [load_shared(at, parts[0][0].dtype, width) for at in addresses]
            received.append([value for load in loads for value in load.to_elements()])
        return received

    def _cta(self, rank: int | Int32) -> Int32:
        """Return the index in the cluster of the CTA that has this rank, and this CTA's side."""
        return rank * self.sides + (cute.arch.block_idx_in_cluster() & (self.sides - 1))


@dataclass(frozen=True)
class Mailboxes:
    """Each run of `lanes` threads in one warpgroup trades a value with the same run of every CTA.

    Trades alternate between two boxes, so that they need no empty barrier. A CTA that has heard
    from everyone may send for its next trade while a peer still reads this one's, but cannot get
    further ahead without that peer.
    """

    size: int  # CTAs
    lanes: int
    words: int  # the most of one trade
    mail: Int32  # [box][run][source rank][word]
    arrived: Int32  # a barrier for each box
    turn: Registers  # the trades so far

    @classmethod
    def bytes(cls, size: int, lanes: int, words: int = 1) -> int:
        runs = GROUP_THREADS // lanes
        return _BOXES * runs * size * words * WORD_BYTES

    @classmethod
    def create(
        cls, pool: BarrierPool, size: int, lanes: int, mail: Int32, words: int = 1
    ) -> "Mailboxes":
        assert size <= lanes, "each lane sends to one CTA"
        runs = GROUP_THREADS // lanes
        arrived = pool.take(_BOXES, arrivals=runs * size)
        turn = Registers.holding(Int32(0))
        return cls(size=size, lanes=lanes, words=words, mail=mail, arrived=arrived, turn=turn)

    def trade(self, value: Float32) -> list[Float32]:
        """Return every CTA's value, in rank order.

        This also orders the warpgroup's earlier accesses to shared memory.
        """
        assert self.words == 1
        _, own_row = self._post([value.bitcast(Int32)])
        return list(load_shared(own_row, Float32, self.size).to_elements())

    def trade_words(self, words: Sequence[Int32], read_run: Int32, read_rank: Int32) -> list[Int32]:
        """Return the words of one run of one CTA, which each thread may choose."""
        box, _ = self._post(words)
        at = box + (read_run * self.size + read_rank) * self.words * WORD_BYTES
        return list(load_shared(at, Int32, len(words)).to_elements())

    def _post(self, words: Sequence[Int32]) -> tuple[Int32, Int32]:
        """Send the run's words, and wait for all. Returns the box, and the run's row in it."""
        (trades,) = self.turn.get()
        run, peer = divide(thread_in_group(), self.lanes)
        runs = GROUP_THREADS // self.lanes
        box = trades & 1
        letter_bytes = self.words * WORD_BYTES
        row = self.mail + (box * runs + run) * self.size * letter_bytes
        arrived = self.arrived + box * MBARRIER_BYTES

        def send() -> None:
            # `st.async` releases only its own data. The arrival also tells the peer that the last
            # trade's mail has been read.
            barriers.release_to(peer, arrived, size=len(words) * WORD_BYTES)
            _send(row + cute.arch.block_idx_in_cluster() * letter_bytes, words, arrived, peer)

        cute.arch.sync_warp()  # the lanes that send release the other lanes' accesses too
        if_generate(peer < self.size, send)
        barriers.wait_in_cluster(arrived, phase=(trades >> 1) & 1)
        self.turn.set(trades + 1)
        return self.mail + box * runs * self.size * letter_bytes, row


@dataclass(frozen=True)
class Senders(Warps):
    """Warps in each of two CTAs, of which each thread has sent `size` bytes to the other CTA.

    A signal to `both` CTAs also releases the warps' accesses to their own shared memory, so that
    the peer may overwrite what they have read. A signal to the peer alone only announces the bytes,
    and saves that fence.
    """

    size: int = 0
    both: bool = True

    @property
    def arrivals(self) -> int:
        return 2 * self.count if self.both else self.count

    def signal(self, barrier: Int32, loc: Any = None) -> None:
        # Lane 0 signals the peer, with the warp's bytes, and lane 1 this CTA.
        lane = cute.arch.lane_idx()
        size = Int32(select_(lane == 0, cute.arch.WARP_SIZE * self.size, 0))
        cta = _peer() ^ lane

        def announce() -> None:
            cute.arch.mbarrier_arrive_and_expect_tx(mbarrier(barrier), size, cta, loc=loc)

        if self.both:
            if_generate(lane < 2, lambda: barriers.release_to(cta, barrier, size, loc=loc))
        else:
            if_generate(lane == 0, announce)

    def await_signal(self, barrier: Int32, phase: Int32, loc: Any) -> None:
        barriers.wait_in_cluster(barrier, phase)


def send_to_peer(at: Int32, words: Sequence[Int32], barrier: Int32) -> None:
    """Send up to four words to the other of two CTAs. `Senders` tell its barrier to expect them."""
    _send(at, words, barrier, _peer())


def store_in_both(at: Int32, values: Sequence[Float32], barrier: Int32) -> None:
    """Write the values to the same address in this CTA and, by `send_to_peer`, in the other."""
    send_to_peer(at, [value.bitcast(Int32) for value in values], barrier)
    store_shared(at, vector(values))


def _peer() -> Int32:
    return cute.arch.block_idx_in_cluster() ^ 1


def _send(at: Int32, words: Sequence[Int32], barrier: Int32, cta: Int32) -> None:
    pointer = cute.make_ptr(Int32, at, AddressSpace.smem, assumed_align=WORD_BYTES * len(words))
    value = tuple(words) if len(words) > 1 else words[0]
    cute.arch.store_async_dsmem(pointer, value, mbarrier(barrier), cta)
