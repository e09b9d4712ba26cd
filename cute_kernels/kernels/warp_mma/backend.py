"""What `prepare.py` gets from this back end."""

from cute_kernels.kernels.common.gemm.plan import GemmBackend
from cute_kernels.kernels.common.indexer.launcher import ScorerFactory
from cute_kernels.kernels.warp_mma.decode.launcher import prepare_attention
from cute_kernels.kernels.warp_mma.gemm import launcher
from cute_kernels.kernels.warp_mma.indexer.kernel import WarpScorer

gemm: GemmBackend = launcher
index_scorer: ScorerFactory = WarpScorer.of

__all__ = ["gemm", "index_scorer", "prepare_attention"]
