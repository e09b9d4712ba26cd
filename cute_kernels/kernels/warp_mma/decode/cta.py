"""Sets up the decode kernel's rings, and the buffers that its math warps keep to themselves."""

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Int32

from cute_kernels.kernels.common.converter import SwizzledTile
from cute_kernels.kernels.common.decode.config import RingSize
from cute_kernels.kernels.common.decode.cta import DecodeCta, Params, create_items, write_zeros
from cute_kernels.kernels.common.loader import LoadMethod
from cute_kernels.kernels.warp_mma.decode.config import WarpDecodeConfig
from cute_kernels.pipelines import fragments
from cute_kernels.pipelines.barriers import BarrierPool, NamedBarrier
from cute_kernels.pipelines.parties import AsyncCopies, Party, Tma, Warps
from cute_kernels.pipelines.ring import Ring
from cute_kernels.pipelines.roles import GROUP_THREADS, GROUP_WARPS

MATH_BARRIER = NamedBarrier(1, GROUP_THREADS)
# Q is swizzled over all 32 banks, so that the eight rows of an `ldmatrix` have no bank conflict.
_QUERY_ROW_BYTES = 128


@dataclass(frozen=True)
class Cta(DecodeCta):
    config: WarpDecodeConfig
    # Only the math warps use these, so MATH_BARRIER orders them and they need no ring.
    query: SwizzledTile
    probs: Int32  # P, once for each of the value's groups
    warp_results: Int32  # fp32 [row][warp], for reductions over the keys
    row_factors: Int32  # fp32 [row]: what undoes the normalising of Q

    @classmethod
    def set_up(cls, config: WarpDecodeConfig, params: Params) -> "Cta":
        """Every thread calls this. It ends with a barrier, after which the rings may be used."""
        shared = config.shared.addresses()
        pool = BarrierPool(shared["barriers"], config.barrier_bytes)

        def ring(name: str, size: RingSize, producer: Party, consumer: Party) -> Ring:
            return Ring.create(pool, shared[name], size.stride, size.stages, producer, consumer)

        # Only ordinary warps read a raw stage. So copies need no proxy fence, and the loader can
        # keep several stages of them in flight. The readers need one if TMA refills the stage.
        uses_tma = config.load_method is not LoadMethod.COPY
        loader = Tma() if uses_tma else AsyncCopies()
        readers = Warps(GROUP_WARPS, shared=uses_tma)
        raw_keys = None
        if config.raw_rings.keys.total:
            raw_keys = ring("raw_keys", config.raw_rings.keys, loader, readers)
        raw_values = ring("raw_values", config.raw_rings.values, loader, readers)
        # The math warps and the scale loader read the items.
        items = create_items(pool, shared["items"], reader_warps=GROUP_WARPS + 1)
        scales = ring("scales", config.scale_ring, Warps(1), Warps(GROUP_WARPS))

        write_zeros(shared["zeros"])
        params.prefetch_maps()
        pool.publish(cluster=1)
        return cls(
            config=config,
            params=params,
            items=items,
            scales=scales,
            raw_keys=raw_keys,
            raw_values=raw_values,
            zeros=shared["zeros"],
            query=SwizzledTile(
                shared["query"], _QUERY_ROW_BYTES, next_tile_bytes=config.rows * _QUERY_ROW_BYTES
            ),
            probs=shared["probs"],
            warp_results=shared["warp_results"],
            row_factors=shared["row_factors"],
        )

    def rows_of(self, lane: int | Int32) -> list[Int32]:
        """Return a lane's query rows. Lane 4g + t has columns 2t and 2t + 1 of each MMA."""
        return [
            first_row + 2 * (lane & 3) + i
            for first_row in range(0, self.config.rows, fragments.N)
            for i in range(2)
        ]

    @property
    def own_rows(self) -> list[Int32]:
        return self.rows_of(cute.arch.lane_idx())
