"""The template's compile-time choices, and the budgets that follow on either back end."""

import enum
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch

from cute_kernels.pipelines.barriers import BarrierPool
from cute_kernels.pipelines.cluster import COLUMNS, ClusterReducer, Mailboxes
from cute_kernels.pipelines.memory import SharedLayout
from cute_kernels.pipelines.roles import GROUP_THREADS, GROUP_WARPS

# A slab is 128 bytes of depth: one row of the widest swizzle, and the depth of every ring's stage.
# Unlike a K tile it is counted in bytes, so it has 64 channels of 16 bits or 128 of 8.
SLAB = 128
CHAIN_SLAB = SLAB // 2  # its channels in a chained product, which always has 16 bits
ROWS = 128  # of weights in a tile, one for each epilogue thread. A product may load fewer
WEIGHT_STAGE_BYTES = ROWS * SLAB
MAX_STAGES = 6  # of a ring in shared memory

PAIR = 2
SHORT_TOKENS = 64  # a pair's item is short, and its MMAs have half the M, if neither tile has more
FEW_TOKENS = 32  # up to here, a kernel quantises its own activations
WIDEST_SPLIT = 8  # the largest portable cluster
COMPUTED_SLABS = 5  # the most that a CTA can take if its input is COMPUTED, since it keeps them all
MERGED_SLABS = 8  # and if it is MERGED: 512 channels of 16 bits

FACTOR_BYTES = 4  # factors and scales are fp32
TABLE_BYTES = SLAB * FACTOR_BYTES  # a factor for each channel of an 8-bit slab
TABLES_BYTES = 2 * TABLE_BYTES  # a raw stage opens with two: the norm's gamma, and the smoothing

# The rings of tokens get room for so many of the largest tile. Smaller tiles make more stages.
_RAW_STAGES = 3
_QUANTISED_STAGES = 2


class Input(enum.Enum):
    """How activations reach the MMA."""

    # By TMA, in the weights' type.
    LOADED = enum.auto()
    # By TMA in 16 bits, and then through the input warps, which round them to the weights' type.
    QUANTISED = enum.auto()
    # From the operator's own input stage, once for all of a CTA's items.
    COMPUTED = enum.auto()
    # From that too, for a CTA's one item. The ring holds a short tile's whole depth.
    MERGED = enum.auto()


@dataclass(frozen=True)
class Prefetching:
    """L2 prefetches of the weights keep memory busy through the hand-off between kernels.

    Too many would push each other out of L2, or what the earlier kernel has still to read.
    """

    ahead: int  # TMA boxes, by which they lead the loads
    batch: int  # boxes at a time: a power of two. The first batch follows as many loads


class GemmRegisters(NamedTuple):
    """The registers of a thread in each warpgroup."""

    epilogue: int  # on `mma.sync` these warps also multiply
    inputs: int
    single_warps: int


@dataclass(frozen=True)
class GemmConfig(ABC):
    dtype: torch.dtype  # fp16 or bf16
    weights: torch.dtype  # that, int8 or e4m3
    tokens: int  # the most in one tile
    split: int = 1  # split-K: the CTAs or pairs of a cluster, which each take a part of the depth
    input: Input = Input.LOADED
    block_scales: bool = False  # whether the weights' scales change with every slab
    scales_in_mma: bool = False  # whether those are powers of two, and the tensor cores apply them
    # Whether 8-bit weights become `dtype`, block scales and all. Or activations take their type.
    dequantised: bool = False
    transposed: bool = False  # whether the 8-bit weights are [head, depth, feature]
    constant_weights: bool = True  # whether they may be loaded while the previous kernel runs
    factors: bool = True  # whether 8-bit activations have a scale for each token
    finishes_norm: bool = False  # whether they lack a 1/rms, as those ahead of a chained tile do
    chain_depth: int = 0  # the rows of a result that is the next product's activations
    # Whether that product's weights have their features innermost. A stage is then two square
    # tiles of [depth, feature]. Only beside 16-bit weights, since no converter transposes.
    transposed_chain: bool = False
    scratch_bytes: int = 0  # of shared memory, for the operator's own use
    pair: bool = False  # whether two CTAs share each MMA, so that each loads half of both operands
    # Whether a pair keeps plain 16-bit weights on M, since N can be cut closer to the tokens.
    weights_on_m: bool = False

    def __post_init__(self) -> None:
        assert self.tokens in (32, 64, 128)
        assert self.cluster in (1, 2, 4, 8)
        assert self.input is not Input.QUANTISED or self.tokens == FEW_TOKENS
        assert not self.dequantised or (self.weights.itemsize == 1 and self.input is Input.LOADED)
        assert not self.scales_in_mma or (self.block_scales and self.tokens_on_m)
        assert not self.weights_on_m or (self.weights is self.dtype and not self.chain_depth)
        assert self.chain_depth % CHAIN_SLAB == 0
        assert not self.transposed_chain or self.weights is self.dtype
        assert self.scratch_bytes % 16 == 0
        assert self.weight_stages >= 2

    @property
    @abstractmethod
    def blocks_per_sm(self) -> int:
        """2 if a CTA takes half of an SM, so that the next launch can stream weights beside it."""

    @property
    @abstractmethod
    def registers(self) -> GemmRegisters: ...

    @property
    @abstractmethod
    def shared_limit(self) -> int:
        """The bytes of shared memory that a CTA may have."""

    @property
    @abstractmethod
    def loaded_stages(self) -> int:
        """How many of the largest tiles the ring of activations holds, if they are LOADED."""

    @property
    @abstractmethod
    def prefetching(self) -> Prefetching: ...

    @property
    def parks_weights(self) -> bool:
        """Whether a merged input meets weights that wait for it in TMEM, as one deep stage."""
        return False

    @property
    def merged_tokens(self) -> int:
        """The most in a tile of a merged input. Parked weights leave it their shared memory."""
        return FEW_TOKENS if self.parks_weights else FEW_TOKENS // 2

    @property
    def holds_next_kernel(self) -> bool:
        """Whether the next kernel starts only after this one's PDL wait.

        The prolog's last launch, which is the chained one, promises so to the attention after it.
        """
        return self.chain_depth > 0

    @property
    def can_join_products(self) -> bool:
        """Whether products may share a pass over their activations, as `Product.joins` offers."""
        return False

    @property
    def sides(self) -> int:
        """The CTAs that share an MMA.

        An item has as many units and tiles of tokens, and a CTA as many epilogue warpgroups.
        """
        return PAIR if self.pair else 1

    @property
    def tokens_on_m(self) -> bool:
        """Whether the MMA's sides are swapped, as in most pairs. A chained product's never are."""
        return self.pair and not self.dequantised and not self.weights_on_m

    @property
    def has_short_items(self) -> bool:
        """Whether a pair's MMAs have half the M when they can. Block-scaled ones cannot."""
        return self.tokens_on_m and not self.scales_in_mma

    @property
    def column_groups(self) -> int:
        """The epilogue warpgroups of a lone CTA, which take turns at a result's columns."""
        return 1

    @property
    def epilogue_groups(self) -> int:
        return self.sides * self.column_groups

    @property
    def cluster(self) -> int:
        return self.split * self.sides

    @property
    def threads(self) -> int:
        """The epilogue warpgroups, one of input warps, and one of single warps."""
        return (self.epilogue_groups + 2) * GROUP_THREADS

    @property
    def finished_columns(self) -> int:
        """The columns of a result that an epilogue takes, and a cluster adds, at a time."""
        if self.split == WIDEST_SPLIT:
            # A whole tile of few tokens, which leaves each CTA a token for each epilogue warp.
            return self.split * GROUP_WARPS
        return COLUMNS

    @property
    def trading_lanes(self) -> int:
        """The input threads that stand for one token when a cluster trades a value for each."""
        if self.input is Input.QUANTISED:
            return GROUP_THREADS // FEW_TOKENS  # one trade serves the whole tile
        return 16  # a COMPUTED input gives half a warp to a token

    @property
    def tile_bytes(self) -> int:
        """The size of 128 bytes of each token of the largest tile."""
        return self.tokens * SLAB

    @property
    def slab_channels(self) -> int:
        return SLAB // self.weights.itemsize

    @property
    def tiles_per_slab(self) -> int:
        """The swizzled tiles of tokens that meet one slab of weights."""
        return self.dtype.itemsize if self.dequantised else 1

    @property
    def multiplies_codes(self) -> bool:
        """Whether both operands reach the MMA's side of the rings in 8 bits."""
        return self.weights is not self.dtype and not self.dequantised

    @property
    def scales_each_slab(self) -> bool:
        """Whether threads must scale each slab's sums before they are added up."""
        return self.block_scales and not self.dequantised and not self.scales_in_mma

    @property
    def has_token_factors(self) -> bool:
        """Whether the input warps pass the activations' scales on to the epilogue."""
        # With the tokens on M, block scales go straight to the thread or the MMA that applies them.
        return self.multiplies_codes and not (self.block_scales and self.tokens_on_m)

    @property
    def finds_peaks(self) -> bool:
        """Whether the input warps need each token's largest magnitude, to make its one scale."""
        return self.input is Input.QUANTISED and self.multiplies_codes and not self.block_scales

    @property
    def chains(self) -> int:
        """The number of chained tiles: one for each unit of an item, if a product is chained."""
        return self.sides if self.chain_depth else 0

    @property
    def chain_bytes(self) -> int:
        return self.chain_depth // CHAIN_SLAB * self.tile_bytes

    @property
    def factor_stages(self) -> int:
        has_token_scales = self.factors and self.has_token_factors
        # In 16 bits, the only factors are a norm's 1/rms.
        if not (has_token_scales or self.finishes_norm or self.chain_depth):
            return 0
        if self.dequantised:
            return 1  # the epilogue warps fill it for themselves
        # A stage lasts for a whole pass, but with block scales only for one slab.
        return 2 if self.tokens == ROWS and not self.scales_each_slab else 4

    @property
    def weight_stages(self) -> int:
        """The weights get the shared memory that is left."""
        taken = sum(self.token_buffers.values()) + sum(self._unswizzled_buffers.values())
        return min(MAX_STAGES, (self.shared_limit - taken) // WEIGHT_STAGE_BYTES)

    @property
    def shared(self) -> SharedLayout:
        # Swizzled buffers come first, to stay on the swizzle's period.
        weights = {"weights": self.weight_stages * WEIGHT_STAGE_BYTES}
        return SharedLayout(weights | self.token_buffers | self._unswizzled_buffers)

    @property
    def token_buffers(self) -> dict[str, int]:
        """The bytes of each swizzled buffer of tokens."""
        stages = {
            Input.LOADED: self.loaded_stages,
            Input.QUANTISED: _QUANTISED_STAGES,
            Input.COMPUTED: COMPUTED_SLABS,
            Input.MERGED: MERGED_SLABS * self.merged_tokens // self.tokens,
        }
        return {
            "activations": stages[self.input] * self.tiles_per_slab * self.tile_bytes,
            "chain": self.chains * self.chain_bytes,
        }

    @property
    def _unswizzled_buffers(self) -> dict[str, int]:
        is_quantised = self.input is Input.QUANTISED
        is_split = self.split > 1
        trades = is_split and self.input is not Input.LOADED

        raw_stage = TABLES_BYTES + 2 * self.tile_bytes  # 16-bit values for an 8-bit slab
        inboxes = self.sides * ClusterReducer.inbox_bytes(self.finished_columns)
        token_factors = self.tokens * FACTOR_BYTES
        return {
            "raw": _RAW_STAGES * raw_stage if is_quantised else 0,
            "inbox": inboxes if is_split else 0,
            "mailboxes": Mailboxes.bytes(self.split, self.trading_lanes) if trades else 0,
            "factors": self.factor_stages * token_factors,
            "row_stats": 2 * token_factors if is_quantised else 0,  # scales, and then 1/rms
            "scratch": self.scratch_bytes,
            "barriers": BarrierPool.BYTES,
            "tmem_base": 16,  # where `tcgen05.alloc` leaves it
        }
