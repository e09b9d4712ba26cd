"""What `prepare.py` gets from this back end."""

from cute_kernels.kernels.calls import AttentionCall
from cute_kernels.kernels.common.gemm.plan import GemmBackend
from cute_kernels.kernels.common.indexer.launcher import ScorerFactory
from cute_kernels.kernels.sm100 import choose_gqa, choose_mla
from cute_kernels.kernels.sm100.gemm import launcher
from cute_kernels.kernels.sm100.indexer.kernel import Sm100Scorer
from cute_kernels.runtime.executor import Executor, Start

gemm: GemmBackend = launcher
index_scorer: ScorerFactory = Sm100Scorer.of


def prepare_attention(executor: Executor, call: AttentionCall) -> list[Start]:
    chooser = choose_mla if call.is_mla else choose_gqa
    return chooser.prepare(executor, call)
