"""`mla_decode` on sequences of one length, in shuffled pages."""

from dataclasses import dataclass
from typing import Self

import torch
from torch.nn.functional import scaled_dot_product_attention

import cute_kernels as ck
from cute_kernels import reference
from cute_kernels.bench.calls import Batch
from cute_kernels.bench.cases.problem import BenchProblem, Device, Outputs, check_rows, total_bytes
from cute_kernels.bench.cases.stock import gather_pages
from cute_kernels.bench.inputs import PAGE_SIZE, Inputs
from cute_kernels.bench.layers.mla import SOFTMAX_SCALE, MlaLayer
from cute_kernels.formats import LATENT, ROPE, SCALE_GROUP
from cute_kernels.reference.accuracy import BOUND
from cute_kernels.reference.blocks import decoded

FLOPS_PER_SCORE = 2 * (2 * LATENT + ROPE)  # in both products


def dequantised(cache: ck.MlaCache, dtype: torch.dtype) -> torch.Tensor:
    """[pages, page, channels] in stock operators, of a cache with no static scale."""
    blocks = cache.row.value.blocks
    if blocks is not None and cache.block_scales is not None:
        latent = decoded(cache.latent, cache.block_scales, blocks, dtype)
    else:
        latent = cache.latent.to(dtype)
    if cache.token_scales is not None:
        latent.unflatten(2, (-1, SCALE_GROUP)).mul_(cache.token_scales[..., None])
    return latent if cache.rope is None else torch.cat((latent, cache.rope.to(dtype)), 2)


@dataclass(frozen=True, eq=False)
class MlaDecode(BenchProblem):
    q_nope: torch.Tensor
    q_rope: torch.Tensor
    pool: torch.Tensor
    cache: ck.MlaCache
    block_table: torch.Tensor
    seq_lens: torch.Tensor
    keys: int

    @classmethod
    def random(
        cls,
        device: Device,
        *,
        batch: int,
        heads: int,
        keys: int,
        tokens: int = 1,
        format: str = "fp8_ds_mla",
        dtype: torch.dtype = torch.bfloat16,
        page_size: int = PAGE_SIZE,
    ) -> Self:
        """`dtype` is Q's, and an "auto" cache's. An "fp8" cache has a scale of 1."""
        layer = MlaLayer(
            heads=heads,
            dtype=dtype if dtype.itemsize == 2 else torch.bfloat16,
            cache=format,
            page_size=page_size,
            fp8_query=dtype.itemsize == 1,
            static_scales=False,
        )
        call = layer.mla_decode(Inputs(device), Batch(batch, tokens, keys, shorter_by=0))
        arguments = call.arguments
        del arguments["softmax_scale"]
        return cls(**arguments, pool=arguments["cache"].pool, keys=keys)

    def in_format(self, format: str, dtype: torch.dtype) -> Self:
        """The same sizes and values, for a kernel that cannot read this cache."""
        batch, tokens, heads, _ = self.q_nope.shape
        sizes = {
            "batch": batch,
            "heads": heads,
            "keys": self.keys,
            "tokens": tokens,
            "page_size": self.cache.page_size,
        }
        return self.random(self.pool.device, format=format, dtype=dtype, **sizes)

    def run(self) -> Outputs:
        arguments = (self.q_nope, self.q_rope, self.cache, self.block_table, self.seq_lens)
        return (ck.mla_decode(*arguments, softmax_scale=SOFTMAX_SCALE),)  # type: ignore[return-value]

    def unfused(self) -> Outputs:
        batch, tokens, heads, _ = self.q_nope.shape
        dtype = self.out_dtype
        pages = gather_pages(self.pool, self.block_table).flatten(0, 1)
        keys = dequantised(ck.MlaCache.wrap(pages, self.cache.format), dtype)
        keys = keys.view(batch, 1, -1, keys.shape[-1])[:, :, : self.keys]
        # All heads share the keys, so they are the rows of one head.
        q = torch.cat((self.q_nope.to(dtype), self.q_rope.to(dtype)), 3).flatten(1, 2)[:, None]
        mask = None
        if tokens > 1:
            causal = q.new_ones(tokens, self.keys, dtype=torch.bool).tril(self.keys - tokens)
            mask = causal.repeat_interleave(heads, 0)
        out = scaled_dot_product_attention(q, keys, keys[..., :LATENT], mask, scale=SOFTMAX_SCALE)
        return (out[:, 0].unflatten(1, (tokens, heads)),)

    def check(self, outputs: Outputs) -> float:
        (out,) = outputs
        queries = (self.q_nope.to(self.out_dtype), self.q_rope.to(self.out_dtype))
        expected, _ = reference.mla_decode(
            *queries,
            self.cache,
            self.block_table,
            self.seq_lens,
            softmax_scale=SOFTMAX_SCALE,
            precision=torch.float64,
        )
        return check_rows("out", out, expected, BOUND[self.q_nope.dtype])

    @property
    def out_dtype(self) -> torch.dtype:
        return self.q_nope.dtype if self.q_nope.itemsize == 2 else torch.bfloat16

    @property
    def least_bytes(self) -> int:
        cached = len(self.q_nope) * self.keys * self.pool[0, 0].nbytes
        written = self.q_nope.numel() * self.out_dtype.itemsize
        read = total_bytes(self.q_nope, self.q_rope, self.block_table, self.seq_lens)
        return read + cached + written

    @property
    def flops(self) -> dict[int, int]:
        batch, tokens, heads, _ = self.q_nope.shape
        seen = sum(range(self.keys - tokens + 1, self.keys + 1))
        return {8 * self.q_nope.itemsize: batch * heads * seen * FLOPS_PER_SCORE}
