"""The one source of made-up tensors: values, block tables, caches and weights of each format.

A seed gives the same values on any device, but for the last bits of cosines and sines, and none on
the meta device.
"""

import math
from collections.abc import Sequence

import torch

import cute_kernels as ck
from cute_kernels.formats import INDEX_CHANNELS, LARGEST, LATENT, ROPE, SCALE_INTERLEAVE, UE8M0
from cute_kernels.reference.blocks import encoded_nvfp4
from cute_kernels.reference.cache import OptionalScale, quantise, scale_for
from cute_kernels.reference.glm import HEAD_DIM
from cute_kernels.reference.index_cache import as_stored, encoded
from cute_kernels.reference.linear import BLOCK

Device = torch.device | str

E4M3 = torch.float8_e4m3fn
FP32 = torch.float32
PAGE_SIZE = 64
POISON = 0xFF  # NaN in every float type
WEIGHTS = ("16-bit", "fp8-blocks", "fp8", "int8")
KV_SCALES = ("tensor", "number", "head", "token")

_CODE_STD = 32.0  # of 8-bit weights, so that int8 ends at four deviations
_ROWS_AT_ONCE = 2**16
_ROW_PERIOD = 8209


class Inputs:
    # A large tensor repeats one block, so hundreds of megabytes take a fraction of a second.
    # The periods are prime, so the repeats line up with no row, page or tile.
    value_period = 1_048_573

    def __init__(self, device: Device, dtype: torch.dtype = torch.bfloat16, seed: int = 0) -> None:
        self.device = torch.device(device)
        self.dtype = dtype
        self._generator = torch.Generator().manual_seed(seed)

    @property
    def _has_values(self) -> bool:
        return self.device.type != "meta"

    def _drawn(self, *shape: int) -> torch.Tensor:
        if not self._has_values:
            return torch.empty(shape, device="meta")
        return torch.randn(shape, generator=self._generator, device="cpu")

    def normal(
        self, *shape: int, std: float = 1.0, mean: float = 0.0, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        count = math.prod(shape)
        block = self._drawn(min(count, self.value_period)) * std + mean
        return _tiled(block.to(dtype or self.dtype).to(self.device), count).view(shape)

    def poisoned(self, *shape: int, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
        *leading, width = shape
        in_bytes = (*leading, width * dtype.itemsize)
        return torch.full(in_bytes, POISON, dtype=torch.uint8, device=self.device).view(dtype)

    def integers(self, values: Sequence[int], dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return torch.tensor(values, dtype=dtype, device=self.device)

    def permutation(self, count: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        if not self._has_values:
            return torch.empty(count, dtype=dtype, device="meta")
        return torch.randperm(count, generator=self._generator, device="cpu").to(self.device, dtype)

    def distinct(self, *shape: int, below: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        """Indices, which repeat only if there are more than `below`."""
        count = math.prod(shape)
        return (self.permutation(max(count, below), dtype)[:count] % below).view(shape)

    def block_table(
        self, lengths: Sequence[int], page_size: int, pages: range, dtype: torch.dtype = torch.int32
    ) -> torch.Tensor:
        """Gives the sequences these pages, shuffled. Entries past a sequence's end are -1."""
        needed = [math.ceil(length / page_size) for length in lengths]
        table = torch.full((len(lengths), max(*needed, 1)), -1, dtype=dtype, device=self.device)
        if self._has_values:
            columns = torch.arange(table.shape[1], device=self.device)
            is_used = columns < self.integers(needed)[:, None]
            table[is_used] = self.permutation(len(pages), dtype)[: sum(needed)] + pages.start
        return table

    def rotary(self, *shape: int, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        angles = self.normal(*shape, std=10.0, dtype=dtype)
        return angles.cos(), angles.sin()

    def weight(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Returns [..., in, out], stored as in `nn.Linear`, and scaled to preserve variance."""
        *leading, depth, features = shape
        return self.normal(*leading, features, depth, std=depth**-0.5, dtype=dtype).mT

    def weight_in(
        self, format: str, depth: int, features: int, dtype: torch.dtype, any_scale: bool = False
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Such a weight in one of the WEIGHTS, and its scales if it has any."""
        if format == "16-bit":
            return self.weight(depth, features, dtype=dtype), None
        if format == "int8":
            block = (self._drawn(Inputs.value_period) * _CODE_STD).round().clamp(-127, 127)
            codes = _tiled(block.to(self.device, torch.int8), features * depth)
            codes = codes.view(features, depth).T
        else:
            codes = self.normal(features, depth, std=_CODE_STD, dtype=E4M3).T
        if format != "fp8-blocks":
            spread = self.normal(features, std=0.1, mean=1.0, dtype=FP32)
            return codes, spread * depth**-0.5 / _CODE_STD
        blocks = (math.ceil(depth / BLOCK), math.ceil(features / BLOCK))
        mean_exponent = math.log2(depth**-0.5 / _CODE_STD)
        exponents = self.normal(*blocks, std=0.5, mean=mean_exponent, dtype=FP32)
        # DeepSeek-V3.2 has powers of two. R1, Kimi K2 and GLM do not.
        scale = (exponents if any_scale else exponents.round()).exp2()
        if not any_scale and not self._has_values:
            scale = scale.to(UE8M0.dtype)  # so that `pack` can tell
        return codes, scale

    def prolog_weights(
        self,
        hidden: int,
        rank: int,
        heads: int,
        std: float | None = None,
        nope: int = 128,
        dtype: torch.dtype | None = None,
    ) -> list[torch.Tensor]:
        """Returns what `MlaPrologWeights.pack` takes. With `std` the matrices are contiguous."""
        shapes = (
            (hidden, rank),
            (rank, heads * (nope + ROPE)),
            (heads, nope, LATENT),
            (hidden, LATENT + ROPE),
        )
        if std is None:
            matrices = [self.weight(*shape, dtype=dtype) for shape in shapes]
        else:
            matrices = [self.normal(*shape, std=std, dtype=dtype) for shape in shapes]
        gammas = [self.normal(size, std=0.3, mean=1.0, dtype=dtype) for size in (rank, LATENT)]
        return matrices + gammas

    def glm_weights(
        self,
        hidden: int,
        heads: int,
        kv_heads: int,
        depth_innermost: bool = True,
        dtype: torch.dtype | None = None,
    ) -> ck.GlmQkvWeights:
        columns = (heads + 2 * kv_heads) * HEAD_DIM
        input_norm = [
            self.normal(hidden, std=0.1, mean=mean, dtype=dtype) for mean in (1.0, 0.0, 30.0, 0.0)
        ]
        weight = self.normal(columns, hidden, std=25.0, dtype=torch.int8).T
        product = [
            weight if depth_innermost else weight.contiguous(),
            self.normal(columns, std=1000.0, dtype=torch.int32),
            self.normal(columns, std=2e-6, mean=2e-5, dtype=FP32),
        ]
        head_norms = [
            self.normal(HEAD_DIM, std=0.1, mean=mean, dtype=dtype) for mean in (1.0, 0.0, 1.0, 0.0)
        ]
        tensors = [*input_norm, *product, *head_norms]
        return ck.GlmQkvWeights(*tensors, kv_heads=kv_heads)

    def fill(self, cache: ck.MlaCache) -> ck.MlaCache:
        """Write standard normal rows to every slot."""
        if not self._has_values:
            return cache
        slots = cache.pages * cache.page_size
        rows = self._rows(slots, sum(cache.widths))
        if cache.pool is None:  # a PA_NZ row is not in one piece, so it cannot be repeated as bytes
            rows = _tiled(rows, slots)
        latent, rope = rows.split(cache.widths, 1)
        cache.write(torch.arange(len(rows), device=self.device), latent, rope)
        if cache.pool is not None:
            # Each part for itself, since a pool's own rows may have no meaning.
            for name in cache.written_parts:
                _repeat_in_pages(getattr(cache, name), len(rows))
        return cache

    def index_keys(self, pages: int, page_size: int, format: str) -> ck.IndexCache:
        """Returns a full cache. Its keys do not repeat, since equal keys would tie."""
        keys = ck.IndexCache.allocate(pages, page_size, format, device=self.device)
        if not self._has_values:
            return keys
        codes, scales = encoded(self._rows(pages * page_size, INDEX_CHANNELS), keys.described)
        block = codes.flatten()[:-1]  # so that each repeat shifts the channels
        keys.codes.copy_(_tiled(block, keys.codes.numel()).view(keys.codes.shape))
        scale_bytes = as_stored(scales, keys.described)
        keys.scales.copy_(_tiled(scale_bytes, pages * page_size).unflatten(0, (pages, page_size)))
        return keys

    def kv_cache(
        self,
        pages: int,
        page_size: int,
        heads: int,
        dim: int,
        dtype: torch.dtype,
        scales: str | int,
    ) -> tuple[torch.Tensor, OptionalScale]:
        """Returns standard normal rows and their scales.

        `scales` is one of KV_SCALES, in fp32, or the channels that share a bf16 scale.
        """
        rows = self._rows(pages * page_size, heads, dim)

        def pool(block: torch.Tensor) -> torch.Tensor:
            return _tiled(block, pages * page_size).unflatten(0, (pages, page_size))

        if dtype.itemsize == 2:
            return pool(rows.to(dtype)), None
        if scales == "token" or isinstance(scales, int):
            groups = rows.unflatten(-1, (-1, scales if isinstance(scales, int) else dim))
            scale_dtype = FP32 if scales == "token" else torch.bfloat16
            scale = scale_for(groups.abs().amax(-1), dtype).to(scale_dtype)
            return pool(quantise(groups, scale[..., None], dtype).flatten(-2)), pool(scale)
        if scales == "number":
            number = 5 / LARGEST[dtype]  # few normal values are past five deviations
            return pool(quantise(rows, rows.new_full((), number), dtype)), number
        amax = rows.abs().amax((0, 2), keepdim=True) if scales == "head" else rows.abs().max()
        scale = scale_for(amax, dtype)
        return pool(quantise(rows, scale, dtype)), scale[None] if scales == "head" else scale

    def nvfp4_cache(
        self, pages: int, page_size: int, heads: int, dim: int, scales: str, interleaved: bool
    ) -> tuple[torch.Tensor, torch.Tensor, OptionalScale]:
        """Returns standard normal rows as codes, block scales and a global scale.

        `scales` is "tensor", "number" or "head". A head's tokens follow each other in its page.
        """
        number = 0.01
        shape = (1, 1, heads, 1) if scales == "head" else ()
        spread = 0.0 if scales == "number" else 0.001
        scale = self.normal(*shape, std=spread, mean=number, dtype=FP32)
        rows = self._rows(pages * page_size, heads, dim)
        codes, block_scales = (
            _tiled(part, pages * page_size).unflatten(0, (pages, page_size)).transpose(1, 2)
            for part in encoded_nvfp4(rows, scale.view(-1, 1), tries_four=False)
        )
        if interleaved:
            in_fours = block_scales.unflatten(2, (-1, SCALE_INTERLEAVE)).mT.contiguous().mT
            block_scales = in_fours.movedim(1, 3)
        else:
            block_scales = block_scales.contiguous().transpose(1, 2)
        codes = codes.contiguous().transpose(1, 2)
        return codes, block_scales, number if scales == "number" else scale

    def _rows(self, count: int, *row: int) -> torch.Tensor:
        """As many distinct fp32 rows as a pool of `count` needs."""
        return self._drawn(min(count, _ROW_PERIOD), *row).to(self.device)


def _tiled(block: torch.Tensor, count: int) -> torch.Tensor:
    """`count` rows that cycle through the block's."""
    if count == len(block):
        return block
    result = block.new_empty(count, *block.shape[1:])
    if not result.is_meta:
        result[: len(block)] = block[:count]
        _repeat(result, len(block))
    return result


def _repeat_in_pages(part: torch.Tensor, period: int) -> None:
    """`_repeat` for the rows of [pages, page, ·], whose pages may be padded apart."""
    part = part.view(torch.uint8)
    pages, page_size = part.shape[:2]
    first = part[: math.ceil(period / page_size)].flatten(0, 1)[:period].clone()
    step = math.ceil(_ROWS_AT_ONCE / page_size)
    for page in range(0, pages, step):
        some = part[page : page + step]
        slots = page * page_size + torch.arange(len(some) * page_size, device=part.device)
        some.copy_(first[slots % period].view(some.shape))


def _repeat(rows: torch.Tensor, period: int) -> None:
    first, *others = rows.split(period)
    for part in others:
        part.copy_(first[: len(part)])
