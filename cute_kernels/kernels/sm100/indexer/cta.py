"""Sets up the rings that join the scorer's roles. kernel.py has the table of them."""

from dataclasses import dataclass, replace

from cutlass import Int32

from cute_kernels.formats import BF16, INDEX_CHANNELS
from cute_kernels.kernels.common.indexer.config import BARRIER_BYTES, ScorerConfig
from cute_kernels.kernels.common.indexer.cta import Params, Readers, ScorerCta
from cute_kernels.pipelines.barriers import BarrierPool
from cute_kernels.pipelines.memory import WORD_BYTES
from cute_kernels.pipelines.parties import Warps
from cute_kernels.pipelines.ring import Ring
from cute_kernels.pipelines.roles import GROUP_WARPS
from cute_kernels.pipelines.sm100 import tmem
from cute_kernels.pipelines.sm100.parties import Mma, TmemWarps

# One token's score is a long chain of latencies, from TMEM to the shuffles for its maxima. Four
# warps on each scheduler hide them. Each warpgroup has one stage of the products.
EPILOGUE_GROUPS = 4
KEY_COLUMNS = BF16.bytes_for(INDEX_CHANNELS) // WORD_BYTES  # of a widened tile
_EPILOGUE_WARPS = EPILOGUE_GROUPS * GROUP_WARPS


@dataclass(frozen=True)
class Cta(ScorerCta):
    queries: Ring
    weights: Ring  # the same ring, as the epilogue reads it
    products: Ring
    keys: Ring | None = None  # of a 4-bit cache

    @classmethod
    def set_up(cls, config: ScorerConfig, params: Params, tmem_base: Int32) -> "Cta":
        pool = BarrierPool(config.shared.addresses()["barriers"], BARRIER_BYTES)
        group = TmemWarps(GROUP_WARPS)
        products = Ring.create(pool, tmem_base, config.pass_columns, EPILOGUE_GROUPS, Mma(), group)
        queries = Ring.create(
            pool,
            config.shared.addresses()["queries"],
            config.query_stage_bytes,
            config.query_stages,
            producer=Warps(GROUP_WARPS, shared=True),
            consumer=Warps(_EPILOGUE_WARPS + 1),  # one of these arrivals is the MMA warp's commit
        )
        rings = {
            "queries": replace(queries, consumer=Mma()),
            "weights": replace(queries, base=queries.base + config.query_bytes),
            "products": products,
        }
        readers = Readers(
            raw_keys=Mma(),
            scales=Warps(GROUP_WARPS, shared=True),
            item_warps=_EPILOGUE_WARPS + GROUP_WARPS + 1,
        )
        if config.is_4_bit:
            used = EPILOGUE_GROUPS * config.pass_columns
            stages = (tmem.COLUMNS - used) // KEY_COLUMNS
            rings["keys"] = Ring.create(pool, tmem_base + used, KEY_COLUMNS, stages, group, Mma())
            readers = readers._replace(
                raw_keys=Warps(GROUP_WARPS, shared=True),
                scales=Warps(2 * GROUP_WARPS, shared=True),
            )
        return cls.create(config, params, pool, readers, **rings)
