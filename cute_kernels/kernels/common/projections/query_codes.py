"""The query's e4m3 codes, made by the down projection where a tile of its weights is one block.

That saves the launch which would quantise the query. The codes are those of the query times gamma.
Its 1/rms would only multiply each scale, so the up projection applies that after its product.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cutlass import Boolean, Float32, Int32, select_

from cute_kernels.formats import E4M3
from cute_kernels.kernels.common.gemm.codes import ActivationScale, scale_for
from cute_kernels.kernels.common.gemm.config import PAIR
from cute_kernels.kernels.common.gemm.parts import FeatureRow
from cute_kernels.pipelines import floats
from cute_kernels.pipelines.barriers import NamedBarrier
from cute_kernels.pipelines.memory import TensorArgument
from cute_kernels.pipelines.quantise import larger, magnitude, to_bytes
from cute_kernels.pipelines.reduce import GroupReducer, broadcast
from cute_kernels.pipelines.roles import GROUP_THREADS, group_in_cta, thread_in_group

SCRATCH_BYTES = PAIR * GroupReducer.BYTES  # a pair has two warpgroups in each epilogue
_FIRST_BARRIER = 3  # after the template's own


@dataclass(frozen=True)
class QueryCodes:
    """A kernel argument."""

    codes: TensorArgument  # [token, rank]
    scales: TensorArgument  # [token, block]

    def store(
        self, piece: FeatureRow, block: Int32, in_query: Boolean, values: Sequence[Float32]
    ) -> None:
        """Every thread of the warpgroup calls this. Lane i works out token i's scale."""
        group = group_in_cta()
        barrier = NamedBarrier(_FIRST_BARRIER + group, GROUP_THREADS)
        reducer = GroupReducer(piece.scratch + group * GroupReducer.BYTES, barrier)
        peak = reducer.reduce(
            [magnitude(Float32(select_(in_query, v, 0.0))) for v in values], larger
        )
        scale = ActivationScale.of(scale_for(peak, E4M3.dtype))

        scaled = floats.multiply(values, broadcast(scale.inverse, len(values)))
        codes = to_bytes(scaled, E4M3.dtype).to_elements()
        replace(piece, live=in_query).store(self.codes, (piece.feature,), codes)

        thread = thread_in_group()
        has_scale = (thread < piece.count) & (thread < len(values))
        self.scales.store_bits_if(has_scale, (piece.token + thread, block), scale.value)
