"""Rings: how one warp role hands buffers to another. A ring is what CUTLASS calls a Pipeline.

A ring has a few *stages*, buffers in shared memory or TMEM that are used in turn. Each stage has a
*full* mbarrier, which the producer signals and the consumer waits for, and an *empty* one that
works the other way round.

    tiles = Ring.create(pool, base, TILE_BYTES, 3, producer=Tma(), consumer=Warps(4, shared=True))

    # The loader's warp
    for row in plain_range(0, rows, TILE_ROWS):
        with tiles.acquire(TILE_BYTES) as stage, cute.arch.elect_one():
            source.load((row, Int32(0)), stage.address, stage.barrier)

    # The consumer's four warps
    for row in plain_range(0, rows, TILE_ROWS):
        with tiles.wait() as stage:
            words = load_shared(stage.address + offset, Int32, 4)

kernels/simt/ring_copy.py is that example as a whole kernel. In CUTLASS's words:

    with ring.acquire():    producer_acquire, the block, producer_commit, and ++state
    with ring.wait():       consumer_wait, the block, consumer_release, and ++state
    ring.peek()             consumer_wait alone
    ring.release()          consumer_release, and ++state
    ring.drain()            producer_tail, but for the last stage only
    a cursor                PipelineState: a stage's index, and a phase

An mbarrier completes one *phase* on each lap round the ring, and a wait names the parity of the
phase that it waits for. So a cursor's phase bit flips whenever its index wraps. Each thread keeps
its own cursors in registers, and whole warps call every method.

CUTLASS has a class for each pairing of sides, such as PipelineTmaAsync or PipelineUmmaAsync. Here
each side is a `Party`, which knows how many arrivals it makes, how it signals, and which fences the
ISA asks of it: see parties.py.
"""

import contextlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

from cutlass import Int32, dsl_user_op, select_

from cute_kernels.pipelines import barriers
from cute_kernels.pipelines.barriers import MBARRIER_BYTES, BarrierPool
from cute_kernels.pipelines.integers import divide
from cute_kernels.pipelines.memory import Registers
from cute_kernels.pipelines.parties import AsyncCopies, Copies, Party, Stage, Tma


def _new_cursor(phase: int) -> Registers:
    return Registers.holding(Int32(0), Int32(phase))


@dataclass(frozen=True)
class Ring:
    base: Int32  # the first stage's address
    stride: int | Int32  # from one stage's address to the next
    stages: int | Int32
    producer: Party
    consumer: Party
    full: Int32  # the first stage's barrier, which the others' follow
    empty: Int32
    producer_cursor: Registers  # this thread's (index, phase)
    consumer_cursor: Registers
    step: int = 1  # stages by which a cursor moves

    @classmethod
    def create(
        cls,
        pool: BarrierPool,
        base: Int32,
        stride: int | Int32,
        stages: int,
        producer: Party,
        consumer: Party,
    ) -> "Ring":
        full = pool.take(stages, producer.arrivals)
        empty = pool.take(stages, consumer.arrivals)
        # A fresh barrier counts as having finished a phase of parity 1, so the producer finds every
        # stage empty on its first lap.
        producer_cursor = _new_cursor(phase=1)
        consumer_cursor = _new_cursor(phase=0)
        return cls(
            base=base,
            stride=stride,
            stages=stages,
            producer=producer,
            consumer=consumer,
            full=full,
            empty=empty,
            producer_cursor=producer_cursor,
            consumer_cursor=consumer_cursor,
        )

    @staticmethod
    def select(rings: Sequence["Ring"], index: Int32) -> "Ring":
        """Pick one of several evenly spaced rings at run time, for warps that share their code.

        The result has the first ring's cursors, so a thread must always pick the same one.
        """
        first = rings[0]
        second = rings[1] if len(rings) > 1 else first
        base_step = second.base - first.base
        full_step = second.full - first.full
        empty_step = second.empty - first.empty
        return replace(
            first,
            base=first.base + index * base_step,
            full=first.full + index * full_step,
            empty=first.empty + index * empty_step,
        )

    def taking_turns(self, turn: Int32, consumers: int) -> "Ring":
        """Return the ring for one of several consumers, which take its stages in turn."""
        assert isinstance(self.stages, int) and self.stages % consumers == 0
        return replace(self, consumer_cursor=Registers.holding(turn, Int32(0)), step=consumers)

    # The producer's side

    @dsl_user_op
    def acquire(
        self, size: Int32 | None = None, *, loc: Any = None, ip: Any = None
    ) -> AbstractContextManager[Stage]:
        """Wait for an empty stage, and hand it over at the end of the block.

        A loader gives the bytes that it will copy as `size`.
        """
        assert (size is not None) == isinstance(self.producer, Tma | Copies | AsyncCopies)
        return self._produce(self.producer_cursor, size, loc)

    @dsl_user_op
    def acquire_several(
        self, count: int, *, loc: Any = None, ip: Any = None
    ) -> AbstractContextManager[list[Stage]]:
        """Acquire `count` stages at once, and hand them all over at the end of the block."""
        return self._produce_several(count, loc)

    @dsl_user_op
    def peek_free(self, *, loc: Any = None, ip: Any = None) -> Int32:
        """Wait for the stage that `acquire` will give next, and return its address."""
        index, phase = self.producer_cursor.get()
        barriers.wait(self._empty_barrier(index), phase, loc=loc)
        return self._address(index)

    @dsl_user_op
    def hand_over(
        self, wait: bool = True, fence: bool = True, *, loc: Any = None, ip: Any = None
    ) -> None:
        """Give the consumer a stage that has been filled already.

        The wait may be left out if the stage is known to be empty, as it is on the first lap, and
        the fence if the warp has just made it.
        """
        index, phase = self.producer_cursor.get()
        if wait:
            barriers.wait(self._empty_barrier(index), phase, loc=loc)
        if fence:
            self.producer.leave(Stage(self._address(index), self._full_barrier(index)), loc)
        else:
            self.producer.signal(self._full_barrier(index), loc)
        self.producer_cursor.set(*self._next(index, phase))

    @dsl_user_op
    def drain(self, *, loc: Any = None, ip: Any = None) -> None:
        """Wait until the consumer has released the stage that was filled last."""
        index, phase = self.producer_cursor.get()
        has_wrapped = index == 0
        last = Int32(select_(has_wrapped, self.stages, index)) - 1
        # This is the wait of that stage's next `acquire`, which is on the lap after the cursor's
        # unless the cursor has just wrapped.
        barriers.wait(self._empty_barrier(last), phase ^ Int32(index != 0), loc=loc)

    # The consumer's side

    @dsl_user_op
    def wait(self, *, loc: Any = None, ip: Any = None) -> AbstractContextManager[Stage]:
        """Wait for a full stage, and release it at the end of the block."""
        return self._consume(loc)

    @dsl_user_op
    def peek(self, *, loc: Any = None, ip: Any = None) -> Stage:
        """Wait for the oldest stage that is not released, and keep it until `release`."""
        index, phase = self.consumer_cursor.get()
        barriers.wait(self._full_barrier(index), phase, loc=loc)
        self.consumer.enter(loc)
        return Stage(self._address(index), self._empty_barrier(index))

    @dsl_user_op
    def release(self, fence: bool = True, *, loc: Any = None, ip: Any = None) -> None:
        """Release the oldest stage. The fence may be left out if the warp has just made it."""
        index, phase = self.consumer_cursor.get()
        if fence:
            self.consumer.fence(loc)
        self.consumer.signal(self._empty_barrier(index), loc)
        self.consumer_cursor.set(*self._next(index, phase))

    @dsl_user_op
    def skip(self, *, loc: Any = None, ip: Any = None) -> None:
        """Wait for a stage and release it untouched, which takes no fences."""
        index, phase = self.consumer_cursor.get()
        barriers.wait(self._full_barrier(index), phase, loc=loc)
        self.release(fence=False, loc=loc)

    @property
    def oldest(self) -> Int32:
        """The address that `peek` would give, for a consumer that knows the stage to be full."""
        return self.address_ahead(0)

    @dsl_user_op
    def peek_ahead(self, count: int, *, loc: Any = None, ip: Any = None) -> Int32:
        """Wait for the stage that comes `count` after the oldest, and return its address."""
        index, phase = self._ahead(count)
        barriers.wait(self._full_barrier(index), phase, loc=loc)
        return self._address(index)

    def address_ahead(self, count: int) -> Int32:
        """Return the address that `peek_ahead` would, without the wait."""
        index, _ = self._ahead(count)
        return self._address(index)

    @dsl_user_op
    def peek_at(self, number: Int32, *, loc: Any = None, ip: Any = None) -> Int32:
        """Wait for the stage that is filled `number`th, without a cursor, and return its address.

        A parity tells only two laps apart, so that stage's previous lap must be known to be over.
        """
        lap, index = divide(number, self.stages)
        barriers.wait(self._full_barrier(index), lap & 1, loc=loc)
        return self.address_at(number)

    def address_at(self, number: Int32) -> Int32:
        """Return the address that `peek_at` would, without the wait."""
        _, index = divide(number, self.stages)
        return self._address(index)

    # Internals

    @contextlib.contextmanager
    def _produce(self, cursor: Registers, size: Int32 | None, loc: Any) -> Iterator[Stage]:
        index, phase = cursor.get()
        stage = Stage(self._address(index), self._full_barrier(index))
        barriers.wait(self._empty_barrier(index), phase, loc=loc)
        self.producer.enter(loc)
        if isinstance(self.producer, Tma):
            self.producer.expect(stage.barrier, size, loc)
        yield stage
        self.producer.leave(stage, loc)
        cursor.set(*self._next(index, phase))

    @contextlib.contextmanager
    def _produce_several(self, count: int, loc: Any) -> Iterator[list[Stage]]:
        index, phase = self.producer_cursor.get()
        with contextlib.ExitStack() as held:
            stages = []
            for _ in range(count):
                # A cursor moves only when its stage is handed over, so each stage gets its own.
                cursor = Registers.holding(index, phase)
                stages.append(held.enter_context(self._produce(cursor, None, loc)))
                index, phase = self._next(index, phase)
            yield stages
        self.producer_cursor.set(index, phase)

    @contextlib.contextmanager
    def _consume(self, loc: Any) -> Iterator[Stage]:
        index, phase = self.consumer_cursor.get()
        stage = Stage(self._address(index), self._empty_barrier(index))
        barriers.wait(self._full_barrier(index), phase, loc=loc)
        self.consumer.enter(loc)
        yield stage
        self.consumer.leave(stage, loc)
        self.consumer_cursor.set(*self._next(index, phase))

    def _address(self, index: Int32) -> Int32:
        return self.base + index * self.stride

    def _full_barrier(self, index: Int32) -> Int32:
        return self.full + index * MBARRIER_BYTES

    def _empty_barrier(self, index: Int32) -> Int32:
        return self.empty + index * MBARRIER_BYTES

    def _ahead(self, count: int) -> tuple[Int32, Int32]:
        index, phase = self.consumer_cursor.get()
        for _ in range(count):
            index, phase = self._next(index, phase)
        return index, phase

    def _next(self, index: Int32, phase: Int32) -> tuple[Int32, Int32]:
        if isinstance(self.stages, int) and self.stages == self.step:
            return index, phase ^ 1  # the index stays a constant, and so does every address
        if self.step > 1:
            is_last = index + self.step >= self.stages
            return index + self.step - Int32(select_(is_last, self.stages, 0)), phase ^ Int32(
                is_last
            )
        wraps = index + 1 == self.stages
        return Int32(select_(wraps, 0, index + 1)), phase ^ Int32(wraps)


@dataclass(frozen=True)
class Relay:
    """A ring of three parties: a stage goes from the producer to a middle one, then the consumer.

    A stage has a third barrier for that, and each party sees a `Ring` with the two that it uses.
    """

    to_fill: Ring  # the producer calls `acquire` on this
    to_pass: Ring  # the middle party calls `wait`, and its release passes the stage on
    to_use: Ring  # the consumer calls `wait`

    @classmethod
    def create(
        cls,
        pool: BarrierPool,
        base: Int32,
        stride: int,
        stages: int,
        producer: Party,
        middle: Party,
        consumer: Party,
    ) -> "Relay":
        ring = Ring.create(pool, base, stride, stages, producer, consumer)
        passed = pool.take(stages, middle.arrivals)
        middle_cursor = _new_cursor(phase=0)
        return cls(
            to_fill=ring,
            to_pass=replace(ring, consumer=middle, empty=passed, consumer_cursor=middle_cursor),
            to_use=replace(ring, full=passed),
        )
