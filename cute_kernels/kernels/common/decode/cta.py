"""What the decode kernel's roles share on either back end: parameters and the loaders' rings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import cutlass.cute as cute
from cutlass import Int32, if_generate

from cute_kernels.kernels.common.converter import SwizzledTile
from cute_kernels.kernels.common.decode.chunks import Chunk
from cute_kernels.kernels.common.decode.config import WORD_BYTES, ZERO_BYTES, DecodeConfig
from cute_kernels.kernels.common.decode.pools import PoolTensors, TwoPools
from cute_kernels.kernels.common.decode.slabs import PoolRow, Slab
from cute_kernels.kernels.common.factor import Factor
from cute_kernels.kernels.common.items import Items
from cute_kernels.kernels.common.next_weights import Stretch
from cute_kernels.kernels.common.optional import OptionalTensor
from cute_kernels.kernels.common.softmax import Logits
from cute_kernels.kernels.common.split_cluster import OnlyItem
from cute_kernels.kernels.common.split_kv import Item, Schedule
from cute_kernels.pipelines import pdl
from cute_kernels.pipelines.barriers import BarrierPool
from cute_kernels.pipelines.memory import TensorArgument, store_shared, vector
from cute_kernels.pipelines.ring import Ring

_LOOP_FIELDS = 3  # an item's `tokens`, `start` and `end`, which bound the roles' loops


@dataclass(frozen=True)
class Params:
    """The kernel's arguments, which launcher.py fills. Mappings are by the name of a part."""

    queries: Mapping[str, TensorArgument]  # [batch, token, head, channel]; on sm100, tensor maps
    pool: PoolTensors
    extra_pool: PoolTensors | None
    channel_scales: Mapping[str, TensorArgument]  # [channel]
    score_factor: Factor  # the product of the scalars that multiply every score
    out_factor: Factor  # and of those that multiply the output
    sinks: OptionalTensor  # [head]
    logits: Logits
    schedule: Schedule
    out: TensorArgument  # [batch, token, head, channel]
    lse: TensorArgument  # [batch, token, head]
    # Whether the lengths and the table may be read before the PDL wait. See `AttentionCall`.
    # None for a kind of call that never follows the prolog.
    follows_prolog: Int32
    next_weights: Mapping[str, Stretch]

    def prefetch_maps(self) -> None:
        for pool in filter(None, (self.pool, self.extra_pool)):
            for source in pool.cache.values():
                source.prefetch_map()


def mapped_pools(config: DecodeConfig, arguments: Mapping[str, Any]) -> dict[str, PoolTensors]:
    """For `describe`: return the arguments that are pools, with their caches as tensor maps."""
    box_rows = arguments["schedule"].keys.box_rows
    return {
        name: pool.mapped(config.load_method, box_rows, config.chunked.box_bytes)
        for name, pool in arguments.items()
        if isinstance(pool, PoolTensors)
    }


@dataclass(frozen=True)
class DecodeCta:
    """Every role gets this. Each back end's `Cta` adds what its own MMAs need."""

    config: DecodeConfig
    params: Params
    items: Items | OnlyItem
    scales: Ring
    raw_keys: Any  # a Ring, or None if all of a row is its value too
    raw_values: Ring
    # Shared memory that is read in place of a row of V that is no key. Such a row may hold NaN,
    # which a probability of zero would not stop.
    zeros: Int32
    pool_row: PoolRow | None = field(default=None, kw_only=True)  # `pieces` sets it

    def pieces(self, item: Item) -> list[tuple[Self, Item]]:
        """Return an item's part in each pool, each with a CTA that knows of that pool alone."""
        params = self.params
        keys = params.schedule.keys
        rows = self.config.chunked.pools
        if not isinstance(keys, TwoPools):
            return [(replace(self, pool_row=rows[0] if rows else None), item)]
        assert params.extra_pool is not None
        pools = zip((params.pool, params.extra_pool), rows, keys.pieces(item), strict=True)
        pieces = []
        for tensors, row, (own_keys, piece) in pools:
            schedule = replace(params.schedule, keys=own_keys)
            own_params = replace(params, pool=tensors, extra_pool=None, schedule=schedule)
            pieces.append((replace(self, params=own_params, pool_row=row), piece))
        return pieces

    @property
    def raw_stages(self) -> Sequence[Chunk | Slab]:
        return self.config.chunked.raw_stages(self.pool_row)

    def raw_ring(self, chunk: Chunk | Slab) -> Ring:
        return self.raw_values if chunk.is_value else self.raw_keys

    def raw_rows(self, stage: Int32) -> SwizzledTile:
        """Return the layout of a raw stage: a swizzled [key, byte] tile for each box."""
        width = self.config.chunked.box_bytes
        return SwizzledTile(stage, width, next_tile_bytes=self.config.TILE_KEYS * width)

    def wait_for_inputs(self) -> None:
        """Make a role's PDL wait, unless the set-up has."""
        if isinstance(self.items, Items):
            pdl.wait_for_inputs()

    def for_each_item(self, work: Callable[[Self, Item], None]) -> None:
        self.items.for_each(partial(work, self))


def create_items(pool: BarrierPool, address: Int32, reader_warps: int) -> Items:
    return Items.create(pool, address, Item, readers=reader_warps, uniform=_LOOP_FIELDS)


def write_zeros(address: Int32) -> None:
    """Fill `DecodeCta.zeros`. The barrier that ends the set-up makes it visible."""

    def store() -> None:
        store_shared(address, vector([Int32(0)] * (ZERO_BYTES // WORD_BYTES)))

    if_generate(cute.arch.thread_idx()[0] == 0, store)
