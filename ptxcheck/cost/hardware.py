"""The B200 as the cost model sees it. Times are SM clocks and rates are bytes a clock for one SM, unless they say.

Sources:
    SA   github.com/SemiAnalysisAI/microbench-blackwell, on a B200
    QR   github.com/ademeure/QuickRunCUDA, branch f2fp-deep-dive, on a B300
    QK   github.com/Dao-AILab/quack, AI/gpu_pipe_microbench_notes.md, on an H100 and a B300
    FI   FlashInfer's pull requests, by number
    fit  chosen to match the rows of the calibration that it names
    E    our estimate: nothing published was found
"""

from dataclasses import dataclass, replace

SMS = 148
SCHEDULERS = 4


@dataclass(frozen=True)
class Hardware:
    ghz: float = 1.965  # SA
    sms_for_large_clusters: int = 128  # E: GPCs are uneven, so clusters of more than two cannot cover every SM
    # Power holds real data to about 1.5 PFLOP/s in 16 bits (E, from published GEMMs). This is the clock at that rate.
    sustained_tensor_ghz: float = 1.5e6 / (8192 * SMS)
    burst_us: float = 0.0  # E: a run shorter than this escapes the power limit

    # Global memory
    hbm_tb_per_s: float = 7.2  # SA
    hbm_ns: float = 440.0  # fit: the TMA row with one stage of 0.5 KB
    hbm_crowding: float = 45.0  # fit, the other TMA rows: a clock more for every so many bytes in flight on each SM
    l2_rate: float = 46.0  # QR: 13 TB/s over the chip
    l2_latency: float = 450.0  # E: 300 clocks near, and 300 more from the other die
    l2_bytes: float = 60e6  # E: half of 126 MB, since each die keeps its own copy
    l2_starts_dirty: bool = False  # as it is after a benchmark has emptied it by writing
    l1_latency: float = 35.0  # QR
    sm_link_rate: float = 64.0  # E: on a busy chip, each way. An SM alone gets 122 (SA)

    # TMA
    tma_issue: float = 48.0  # QR: for the issuing thread
    gather_issue: float = 230.0  # a comment in TensorRT-LLM's sparse decode
    tma_interval: float = 13.0  # between an SM's copies: the best rate that FlashMLA's figures imply for gather4
    tensor_map_fetch: float = 800.0  # SA: a first load takes 1400 to 2000 clocks, and later ones 900

    # Inside the SM
    shared_latency: float = 28.0  # QR
    mma_shares_port: bool = True  # E: operand reads and ld.shared have the same cap, so assume that they compete
    narrow_mma: float = 16.0  # E: the least that an MMA with N below 64 takes. QR reports 44
    mma_to_wake: float = 76.0  # fit, the 1-CTA MMA latency rows: from an MMA's end, through its commit, to the waiter
    mma_pair: float = 34.0  # fit, the 2-CTA MMA latency rows: more for a pair
    tmem_load_rate: float = 53.0  # QR: for each quarter of the lanes
    tmem_store_rate: float = 100.0  # QR
    tmem_latency: float = 30.0  # E
    remote_rate: float = 20.0  # QR: another CTA's shared memory
    remote_latency: float = 210.0  # QR
    loop_branch: float = 10.0  # E: to fetch after a jump back

    # From an arrival to the waiter
    mbarrier: float = 45.0  # QR: half a round trip of 54 to 110
    remote_mbarrier: float = 115.0  # QR
    cta_barrier: float = 25.0  # QR
    cluster_barrier: float = 340.0  # QR: 175 ns

    # Launches
    launch_us: float = 1.75  # FI 4370: what an empty kernel reads
    pdl_handoff_us: float = 1.75  # QR and E: 1.5 to 2, from a kernel's last store to its dependent's first load
    plain_handoff_us: float = 2.0  # QR: back to back, without PDL
    cta_start: float = 500.0  # E: from an SM having room, or a PDL trigger, to the CTA's first instruction

    def clocks(self, microseconds: float) -> float:
        return microseconds * 1000 * self.ghz


# Both ends of what nobody has published.
EXPECTED = Hardware()
HOPEFUL = replace(
    EXPECTED, mma_shares_port=False, tma_interval=8.0, tmem_load_rate=128.0, pdl_handoff_us=1.5, burst_us=100.0
)
WARY = replace(EXPECTED, narrow_mma=44.0, pdl_handoff_us=2.0)
