"""The B200 as the cost model sees it. Times are SM clocks and rates are bytes a clock for one SM, unless they say.

Sources:
    SA   github.com/SemiAnalysisAI/microbench-blackwell at 9a068d8, on a B200
    QR   github.com/ademeure/QuickRunCUDA: B300_PIPE_CATALOG.md at 3a9f5f2 and its audit at 2055693, on a B300
    fit  chosen to match the rows of the calibration that it names
    E    our estimate
"""

from dataclasses import dataclass, replace

SMS = 148
SCHEDULERS = 4
SMS_FOR_LARGE_CLUSTERS = 128  # E: GPCs are uneven, so clusters of more than two cannot cover every SM
_FLOPS_PER_CLOCK = 8192  # SA: of one SM, in 16 bits


@dataclass(frozen=True)
class Hardware:
    ghz: float = 1.965  # SA
    sustained_pflops: float = 1.5  # E: what power allows in 16 bits on real data. Published kernels reach 1.36 to 1.77
    power_knee: float = 0.4  # fit, FlashInfer at B 128 and q 4: the tensor cores' use at which the clock starts to fall
    burst_us: float = 0.0  # E: a run shorter than this escapes that limit

    # Global memory
    hbm_tb_per_s: float = 7.2  # SA
    hbm_ns: float = 440.0  # fit: the TMA row with one box of 0.5 KB
    hbm_crowding: float = 45.0  # fit, the other TMA rows: a clock more for every so many bytes in flight on each SM
    l2_rate: float = 46.0  # QR: 13 TB/s over the chip. Its audit finds 20.5
    l2_latency: float = 450.0  # E: 300 clocks near, and 300 more from the other die
    l2_bytes: float = 60e6  # E: half of 126 MB, since each die keeps its own copy
    l2_starts_dirty: bool = False  # as it is after a benchmark has emptied it by writing
    l1_latency: float = 38.0  # QR
    sm_link_rate: float = 64.0  # E: on a busy chip, each way. An SM alone gets 122 (SA)

    # TMA
    tma_issue: float = 48.0  # QR: for the issuing thread
    gather_issue: float = 230.0  # a comment in TensorRT-LLM's CSA2 sparse decode
    tma_interval: float = 13.0  # E: between an SM's copies, from FlashMLA's rate of gathers
    tensor_map_fetch: float = 800.0  # E: SA's first load takes 1400 to 2100 clocks, and later ones 900

    # Inside the SM
    shared_latency: float = 28.0  # QR
    mma_shares_port: bool = True  # E: operand reads and ld.shared have the same cap, so assume that they compete
    narrow_mma: float = 16.0  # E: the least that an MMA with N below 64 takes. QR reports 44
    mma_to_wake: float = 76.0  # fit, the 1-CTA MMA latencies: from an MMA's end, through its commit, to the waiter
    mma_pair: float = 34.0  # fit, the 2-CTA MMA latencies: more for a pair
    tmem_load_rate: float = 53.0  # QR: for each quarter of the lanes
    tmem_store_rate: float = 100.0  # QR
    tmem_latency: float = 30.0  # E
    remote_rate: float = 18.0  # QR: to another CTA's shared memory. Its audit finds 9 on a busy chip
    remote_latency: float = 210.0  # QR
    loop_branch: float = 10.0  # E: to fetch after a jump back

    # From an arrival to the waiter
    mbarrier: float = 50.0  # QR: half a round trip of 123, less the instructions
    remote_mbarrier: float = 115.0  # E
    cta_barrier: float = 22.0  # QR
    cta_barrier_per_warp: float = 2.0  # QR
    cluster_barrier: float = 340.0  # QR: 175 ns
    relaxed_cluster_barrier: float = 100.0  # QR: 50 ns

    # Launches
    launch_us: float = 1.75  # E: all that an empty kernel takes. QR has 2.15 for a graph of one node
    pdl_handoff_us: float = 1.75  # E: from a kernel's last store to its dependent's first load
    plain_handoff_us: float = 2.0  # QR: launches back to back. It has 0.8 between the empty nodes of a graph
    cta_start: float = 500.0  # E: from an SM having room, or a PDL trigger, to the CTA's first instruction

    def clocks(self, microseconds: float) -> float:
        return microseconds * 1000 * self.ghz

    def ghz_at(self, tensor_use: float) -> float:
        """A clock's energy grows in step with the tensor cores' use, and at full use they get the sustained rate."""
        slowest = self.sustained_pflops * 1e6 / (_FLOPS_PER_CLOCK * SMS)
        past_knee = max(0, tensor_use - self.power_knee) / (1 - self.power_knee)
        return self.ghz / (1 + past_knee * (self.ghz / slowest - 1))


# Both ends of what is unpublished or disputed.
EXPECTED = Hardware()
HOPEFUL = replace(
    EXPECTED,
    sustained_pflops=1.77,
    burst_us=100.0,
    l2_rate=70.0,
    tma_interval=8.0,
    mma_shares_port=False,
    tmem_load_rate=128.0,
    pdl_handoff_us=0.8,
    plain_handoff_us=0.8,
)
WARY = replace(EXPECTED, sustained_pflops=1.36, narrow_mma=44.0, remote_rate=9.0, pdl_handoff_us=2.0)


def cluster_places(sms: int, size: int) -> int:
    """How many clusters of `size` find SMs of their own among that many."""
    return sms // size if size <= 2 else max(1, round(sms * SMS_FOR_LARGE_CLUSTERS / SMS / size))
