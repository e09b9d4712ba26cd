"""mbarriers in shared memory, and the CTA's named barriers.

Every wait for an mbarrier goes through `wait` or `wait_in_cluster`, so that the debug switch can
bound it (see stalls.py).

Arrivals and waits have CTA scope by default, even when the barrier is in another CTA. Ordinary
loads and stores are ordered between CTAs only by a release and an acquire that both have cluster
scope (§8.8, §8.9.4), which `release_to` and `wait_in_cluster` are.
"""

from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import AddressSpace, Boolean, Int32, Int64, dsl_user_op, if_generate
from cutlass.experimental import primitives

from cute_kernels.pipelines import stalls
from cute_kernels.pipelines.memory import shared_pointer

MBARRIER_BYTES = 8


def mbarrier(address: Int32) -> Any:
    """Return the pointer that the functions of `cute.arch` take for an mbarrier."""
    return cute.make_ptr(Int64, address, AddressSpace.smem, assumed_align=MBARRIER_BYTES)


@dsl_user_op
def wait(barrier: Int32, phase: int | Int32, *, loc: Any = None, ip: Any = None) -> None:
    """Wait for the end of the phase with this parity, and acquire at CTA scope."""
    if stalls.is_bounded():
        stalls.wait(barrier, phase, "cta", loc)
    else:
        cute.arch.mbarrier_wait(mbarrier(barrier), phase, loc=loc)


def wait_in_cluster(barrier: Int32, phase: Int32) -> None:
    """Wait, and acquire at cluster scope, which is that of `st.async` and of `release_to`."""
    if stalls.is_bounded():
        stalls.wait(barrier, phase, "cluster", None)
    else:
        _poll_in_cluster(barrier, phase)


@cute.jit
def _poll_in_cluster(barrier: Int32, phase: Int32) -> None:
    while not primitives.mbarrier_try_wait_parity(
        shared_pointer(barrier), phase, scope="cluster", order="acquire"
    ):
        pass


@dsl_user_op
def release_to(
    cta: Int32, barrier: Int32, size: int | Int32 = 0, *, loc: Any = None, ip: Any = None
) -> None:
    """Arrive in any CTA, after the accesses to this CTA's shared memory that the thread has seen.

    A plain arrival can reach a peer while this warp's loads are in flight, and the peer may then
    overwrite what they read. The barrier is told to expect `size` bytes. Whoever waits for it must
    use `wait_in_cluster`.
    """
    # A fence and then a relaxed arrival are a release (§8.8). An arrival with `.release.cluster`
    # would wait for global memory too; this fence covers only shared memory (§9.7.13.4).
    primitives.fence_sync_restrict(primitives.MemOrder.RELEASE, loc=loc)
    remote = primitives.mapa(shared_pointer(barrier), cta, loc=loc)
    primitives.mbarrier_arrive_expect_tx(
        remote, size, scope=primitives.MemScope.CLUSTER, relaxed=True, loc=loc
    )


class BarrierPool:
    """Hands out initialised mbarriers during a kernel's set-up, which `publish` ends."""

    BYTES = 512

    def __init__(self, address: Int32, size: int = BYTES) -> None:
        self._address = address
        self._size = size
        self._used = 0

    def take(self, count: int, arrivals: int) -> Int32:
        """Return the first of `count` adjacent barriers. Thread i initialises barrier i."""
        first = self._address + self._used
        self._used += count * MBARRIER_BYTES
        assert self._used <= self._size, "the kernel's rings need a larger barrier pool"
        thread = cute.arch.thread_idx()[0]

        def initialise() -> None:
            cute.arch.mbarrier_init(mbarrier(first + thread * MBARRIER_BYTES), arrivals)

        if_generate(thread < count, initialise)
        return first

    def publish(self, cluster: int) -> None:
        """Make the barriers visible to TMA and to every thread that may signal them."""
        # The cluster's barrier is relaxed, so this fence is what releases the inits (§9.7.13.4).
        cute.arch.mbarrier_init_fence()
        sync_all(cluster)


def sync_all(cluster: int = 1) -> None:
    """Wait for every thread of the cluster.

    Between CTAs this orders only what a fence has released, and so no plain store (§9.7.13.3).
    """
    if cluster > 1:
        cute.arch.cluster_arrive_relaxed()
        cute.arch.cluster_wait()
    else:
        primitives.barrier_cta_sync(0)


def sync_cluster_memory() -> None:
    """Wait for every thread of the cluster, and see all that they have stored, in any memory."""
    cute.arch.cluster_arrive(aligned=True)
    cute.arch.cluster_wait()


@dataclass(frozen=True)
class NamedBarrier:
    """A barrier for some of the CTA's warps. Number 0 belongs to `sync_all`."""

    number: int | Int32
    threads: int

    @dsl_user_op
    def sync(self, *, loc: Any = None, ip: Any = None) -> None:
        primitives.barrier_cta_sync(self.number, thread_count=self.threads, loc=loc)

    @dsl_user_op
    def any(self, vote: Boolean, *, loc: Any = None, ip: Any = None) -> Boolean:
        """Synchronise, and tell every thread whether any voted true."""
        return primitives.barrier_cta_red(
            vote, self.number, "or", thread_count=self.threads, loc=loc
        )
