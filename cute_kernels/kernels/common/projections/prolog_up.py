"""The MLA prolog's up projection. A unit of work is one head, and has three products:

    nope    = cq · w_nope    stays in shared memory, as the third product's activations
    q_rope  = RoPE(cq · w_rope)
    q_nope  = nope · w_uk

Warps that have no other work write the cache and `cq`, a warp to a token.
prolog_down.py says how the launches share the query's norm.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Vector, if_generate, select_

from cute_kernels.formats import E4M3, LATENT, ROPE
from cute_kernels.kernels.common.block_rows import BlockParts
from cute_kernels.kernels.common.cache_writer import ChannelRun
from cute_kernels.kernels.common.gemm.block_scales import BlockScales
from cute_kernels.kernels.common.gemm.config import ROWS, GemmConfig
from cute_kernels.kernels.common.gemm.inputs import Activations
from cute_kernels.kernels.common.gemm.kernel import Projection, transposed_chain_map, weight_map
from cute_kernels.kernels.common.gemm.norm import Norm
from cute_kernels.kernels.common.gemm.parts import FeatureRow, Operator, Product, TokenRow
from cute_kernels.kernels.common.gemm.schedule import Item, Schedule
from cute_kernels.kernels.common.mla_rows import LANE_CHANNELS, MlaParts, latent_channels
from cute_kernels.kernels.common.next_keys import NextKeys
from cute_kernels.kernels.common.optional import OptionalTensor
from cute_kernels.kernels.common.projections.prolog_down import PAIR_FACTORS
from cute_kernels.kernels.common.projections.prolog_norm import write_cq
from cute_kernels.pipelines import pdl
from cute_kernels.pipelines.cluster import COLUMNS
from cute_kernels.pipelines.integers import divide
from cute_kernels.pipelines.loops import lane_after
from cute_kernels.pipelines.memory import GlobalTensor, choose, vector
from cute_kernels.pipelines.quantise import quantise
from cute_kernels.pipelines.reduce import inverse_rms, sum_of_squares, warp_sum
from cute_kernels.pipelines.roles import GROUP_THREADS, GROUP_WARPS, thread_in_group, warp_in_group
from cute_kernels.pipelines.tma import TmaMap

# A lane's loads in flight, of values and of gamma. Twelve of values cover DeepSeek's rank of 1536.
_CQ_LOADS = 12
_STRIP = 2 * COLUMNS  # rotary channels that a pair's thread finishes at a time


@dataclass(frozen=True)
class PrologUp(Projection):
    def tensor_maps(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        w_uk = arguments["w_uk"]
        is_transposed = self.config.transposed_chain
        return {
            "w_nope": weight_map(arguments["w_nope"], _nope_tile_rows(self.config)),
            "w_rope": weight_map(arguments["w_rope"], ROPE),
            "w_uk": transposed_chain_map(w_uk) if is_transposed else weight_map(w_uk, ROWS),
            "query": arguments["query"].mapped(self.config, arguments["schedule"]),
        }

    def bind(self, params: Mapping[str, Any]) -> Operator:
        return _UpOperator(self.config, **params)


def _nope_tile_rows(config: GemmConfig) -> int:
    """Cut a head's non-rotary rows into the fewest equal tiles."""
    tiles = cute.ceil_div(config.chain_depth, ROWS)
    return config.chain_depth // tiles


@dataclass(frozen=True)
class _UpOperator(Operator):
    config: GemmConfig
    schedule: Schedule
    w_nope: TmaMap  # [head, nope, rank]
    w_rope: TmaMap  # [head, 64, rank]
    w_uk: TmaMap  # [head, 512, nope], or as `transposed_chain_map` takes it
    scales: GlobalTensor | BlockScales | None  # of an 8-bit w_uq_qr: nope + 64 rows a head
    query: Activations  # the front of `compressed`, its codes or smoothed copy, or `cq`
    compressed: GlobalTensor  # [token, rank + 576], from the down projection
    norm: Norm | None  # None if an earlier launch has written `cq`
    rope_factors: GlobalTensor  # [token, pair, PAIR_FACTORS], from the down projection
    gamma_ckv: GlobalTensor
    slots: GlobalTensor  # [outer, inner]
    cache: MlaParts | BlockParts
    q_nope: GlobalTensor  # [token, head, 512]: 16-bit, or the bytes of e4m3 values
    q_rope: GlobalTensor
    cq: GlobalTensor
    q_scale: OptionalTensor  # [1]
    q_scale_number: Float32  # if that is not given
    # Whether a rotated pair stays where it was. Otherwise pair i goes to channels i and 32 + i.
    keeps_pairs: Int32
    rank: Int32
    eps_ckv: Float32
    next_keys: NextKeys | None  # None on a whole SM, whose own weights keep HBM busy

    def products(self, unit: Int32) -> list[Product]:
        head = unit
        nope_dim = self.config.chain_depth
        nope_rows = _nope_tile_rows(self.config)
        nope_tiles = nope_dim // nope_rows
        first_scale = head * (nope_dim + ROPE)
        prepare = self._prepare_feature if self._is_query_quantised else None
        query_product = partial(
            Product,
            depth=self.rank,
            head=head,
            scales=self.scales,
            **self.query.product_fields(self.config),
        )
        nope = query_product(
            weights=self.w_nope,
            rows=nope_rows,
            tiles=nope_tiles,
            features=nope_dim,
            first_scale=first_scale,
            finish=None,
        )
        rope = query_product(
            weights=self.w_rope,
            rows=ROPE,
            features=ROPE,
            first_scale=first_scale + nope_dim,
            joins=nope_tiles == 1,  # so that the query is loaded once for both
            prepare=prepare,
            prepare_tokens=self._load_rope_factors,
            finish=partial(self._store_rope_feature, head),
            finish_row=partial(self._store_rope_token, head),
            prepare_row=partial(self._load_strip_factors, feature=0),
        )
        absorb = Product(
            weights=self.w_uk,
            activations=None,
            chained=True,
            depth=nope_dim,
            rows=ROWS,
            tiles=LATENT // ROWS,
            head=head,
            prepare=prepare,
            finish=partial(self._store_nope_feature, head),
        )
        return [nope, rope, absorb]

    def prefetch(self, item: Item) -> None:
        self.gamma_ckv.prefetch((thread_in_group() * (LATENT // GROUP_THREADS),))
        # Each lane takes one of the tokens that a warp will write.
        own_token = self._first_token_of_warp + cute.arch.lane_idx() * self._all_writing_warps
        token = cutlass.min(own_token, self._tokens - 1)
        self.slots.prefetch(divide(token, self.schedule.inner))
        self.q_scale.values.prefetch((0,))

    @property
    def _tokens(self) -> Int32:
        return self.schedule.outer * self.schedule.inner

    @property
    def _is_query_quantised(self) -> bool:
        return self.q_nope.dtype.width == E4M3.bits

    def _load_q_scale(self) -> Float32 | None:
        if not self._is_query_quantised:
            return None
        return self.q_scale.otherwise(self.q_scale.load_if(True, (0,)), self.q_scale_number)

    def _prepare_feature(self, feature: Int32, live: Boolean) -> Float32 | None:
        return self._load_q_scale()

    def _encode_query(self, values: Vector, q_scale: Float32 | None) -> Vector:
        """An e4m3 query is defined as the 16-bit one, quantised. So it is rounded twice."""
        rounded = values.to(self.cq.dtype)
        if q_scale is None:
            return rounded
        return quantise(rounded.to(Float32), q_scale, E4M3.dtype)

    def _store_nope_feature(self, head: Int32, piece: FeatureRow) -> None:
        encoded = self._encode_query(vector(piece.values), piece.prepared)
        piece.store(self.q_nope, (head, piece.feature), encoded.to_elements())

    def _load_rope_factors(self, feature: Int32, token: Int32, count: int) -> list[Vector]:
        """Threads past the 64 rows, and values past the last token, still load within bounds."""
        pair, parity = divide(feature & (ROPE - 1), 2)
        tokens = [cutlass.min(token + i, self._tokens - 1) for i in range(count)]
        return [self.rope_factors.load((each, pair, 2 * parity), 2) for each in tokens]

    def _store_rope_feature(self, head: Int32, piece: FeatureRow) -> None:
        """A thread has one channel of some tokens, and a neighbouring lane has its partner."""
        channel = piece.feature & (ROPE - 1)
        pair, parity = divide(channel, 2)
        rotated = [
            value * factor[0] + cute.arch.shuffle_sync_bfly(value, 1) * factor[1]
            for value, factor in zip(piece.values, piece.for_tokens, strict=True)
        ]
        column = Int32(select_(self.keeps_pairs != 0, channel, parity * (ROPE // 2) + pair))
        encoded = self._encode_query(vector(rotated), piece.prepared)
        piece.store(self.q_rope, (head, column), encoded.to_elements())

    def _load_strip_factors(self, token: Int32, feature: int | Int32) -> list[Vector]:
        pairs = [(feature >> 1) + i for i in range(_STRIP // 2)]
        return [self.rope_factors.load((token, pair, 0), PAIR_FACTORS) for pair in pairs]

    def _store_rope_token(self, head: Int32, row: TokenRow) -> None:
        """A thread has a whole token. It rotates 16 pairs at a time, which make two stores."""
        keeps_pairs = self.keeps_pairs != 0
        q_scale = self._load_q_scale()
        ahead = row.prepared
        for index, strip in enumerate(row.strips(_STRIP)):
            factors = ahead or self._load_strip_factors(row.token, strip.feature)
            values = strip.values().to_elements()
            rotated: list[Float32] = []
            for i in range(COLUMNS):
                rotated += _rotate(values[2 * i], values[2 * i + 1], factors[i])
            if ahead and (index + 1) * _STRIP < ROPE:  # into the registers that are free now
                ahead = self._load_strip_factors(row.token, strip.feature + _STRIP)

            for half in range(2):
                first = half * COLUMNS
                column_in_pairs = strip.feature + first
                column_in_halves = (strip.feature + half * ROPE) >> 1
                column = Int32(select_(keeps_pairs, column_in_pairs, column_in_halves))
                neighbours = vector(rotated[first : first + COLUMNS])
                evens_or_odds = vector(rotated[half::2])
                encoded = self._encode_query(
                    choose(keeps_pairs, neighbours, evens_or_odds), q_scale
                )
                row.store(self.q_rope, (head, column), encoded)

    @property
    def _writing_warps(self) -> int:
        """The input warps, or the spare one where they dequantise weights to the very end."""
        return 1 if self.config.dequantised else GROUP_WARPS

    @property
    def _all_writing_warps(self) -> Int32:
        return self._writing_warps * self.schedule.clusters * self.config.cluster

    @property
    def _first_token_of_warp(self) -> Int32:
        """Neighbouring tokens go to different CTAs, so that a small batch spreads over the SMs."""
        warp = warp_in_group() & (self._writing_warps - 1)
        return warp * self.schedule.clusters * self.config.cluster + cute.arch.block_idx()[0]

    def after_activations(self) -> None:
        if self.next_keys is not None:
            pdl.wait_for_inputs()  # only one lane has waited so far
            if_generate(self.next_keys.pages_a_cta > 0, self.next_keys.prefetch)

    def after_input_stages(self) -> None:
        if self.query.product_fields(self.config)["stage"] is None:
            pdl.wait_for_inputs()  # no input stage has done it
        self._finish_norms()

    def spare_warp_role(self) -> None:
        if self.config.dequantised:
            pdl.wait_for_inputs()
            self._finish_norms()

    @cute.jit
    def _finish_norms(self) -> None:
        """Write the cache and `cq`."""
        tokens = self._tokens
        warps = self._all_writing_warps
        for token in cutlass.range(self._first_token_of_warp, tokens, warps, unroll=1):
            self._write_cache(token)
        # A second loop, since in one the two would spill registers.
        if cutlass.const_expr(self.norm is not None):
            for token in cutlass.range(self._first_token_of_warp, tokens, warps, unroll=1):
                self._write_cq(token)

    def _write_cq(self, token: Int32) -> None:
        assert self.norm is not None
        write_cq(
            self.norm,
            self.compressed,
            self.cq,
            token,
            thread=lane_after(token),
            threads=cute.arch.WARP_SIZE,
            loads_in_flight=_CQ_LOADS if self.norm.gamma is None else _CQ_LOADS // 2,
        )

    def _write_cache(self, token: Int32) -> None:
        """Normalise the token's latent, rotate its key, and store both in its slot."""
        lane = lane_after(token)  # or the addresses would be hoisted out of the loop, and spill
        dtype = self.compressed.dtype
        channels = latent_channels(lane)
        groups = [
            self.compressed.load((token, self.rank + channel), LANE_CHANNELS).to(Float32)
            for channel in channels
        ]
        squares = warp_sum(sum(sum_of_squares(group) for group in groups))
        factor = inverse_rms(squares, LATENT, self.eps_ckv)
        latent = [
            (group * factor * self.gamma_ckv.load((channel,), LANE_CHANNELS).to(Float32)).to(dtype)
            for group, channel in zip(groups, channels, strict=True)
        ]

        pair = self.compressed.load((token, self.rank + LATENT + 2 * lane), 2)
        even, odd = pair.to(Float32).to_elements()
        rotated = _rotate(even, odd, self.rope_factors.load((token, lane, 0), PAIR_FACTORS))
        keeps_pairs = self.keeps_pairs != 0
        rope = ChannelRun(
            vector(rotated).to(dtype),
            first=Int32(select_(keeps_pairs, 2 * lane, lane)),
            stride=Int32(select_(keeps_pairs, 1, ROPE // 2)),
        )

        slot = self.slots.load(divide(token, self.schedule.inner))
        self.cache.write(slot, lane, latent, rope)


def _rotate(even: Float32, odd: Float32, factors: Vector) -> tuple[Float32, Float32]:
    return even * factors[0] + odd * factors[1], odd * factors[2] + even * factors[3]
