"""`attention` with grouped queries, on sequences of one length, with or without a mask."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch.nn.functional import scaled_dot_product_attention

import cute_kernels as ck
from cute_kernels import reference
from cute_kernels.bench.calls import Batch
from cute_kernels.bench.cases.problem import BenchProblem, Device, Outputs, check_rows, total_bytes
from cute_kernels.bench.cases.stock import gather_pages
from cute_kernels.bench.inputs import PAGE_SIZE, Inputs
from cute_kernels.bench.layers import KV_CACHES, GqaLayer
from cute_kernels.formats import NVFP4
from cute_kernels.reference.accuracy import BOUND
from cute_kernels.reference.attention import channels_of
from cute_kernels.reference.blocks import decoded

_OPTIONS = ("k_scale", "v_scale", "k_block_scale", "v_block_scale", "block_table", "seq_lens")


@dataclass(frozen=True, eq=False)
class Attention(BenchProblem):
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    k_scale: torch.Tensor | None
    v_scale: torch.Tensor | None
    k_block_scale: torch.Tensor | None
    v_block_scale: torch.Tensor | None
    block_table: torch.Tensor | None
    seq_lens: torch.Tensor | None
    sizes: dict[str, Any]
    window: int | None = None  # the keys that a request's one token sees
    causal: bool = False  # for a whole prompt

    @classmethod
    def random(
        cls,
        device: Device,
        *,
        batch: int = 1,
        tokens: int = 1,
        keys: int = 8192,
        heads: int = 32,
        kv_heads: int = 8,
        dim: int = 128,
        dtype: torch.dtype = torch.bfloat16,
        kv_dtype: torch.dtype = torch.float8_e4m3fn,
        group: int | None = None,
        page_size: int | None = PAGE_SIZE,
        window: int | None = None,
        value_dim: int | None = None,
        causal: bool = False,
        interleaved_scales: bool = False,
    ) -> Self:
        """`group` channels of a token share a bf16 scale; None means one for the tensor.

        Without pages, K is dense.
        """
        assert window is None or tokens == 1
        assert not causal or tokens == keys
        layer = GqaLayer(
            heads,
            kv_heads,
            dim,
            causal=False,
            dtype=dtype if dtype.itemsize == 2 else torch.bfloat16,
            fp8_query=dtype.itemsize == 1,
            value_dim=value_dim,
            cache=next((name for name, stored in KV_CACHES.items() if stored is kv_dtype), "auto"),
            kv_scales=group or "tensor",
            page_size=page_size or keys,
            paged=page_size is not None,
            interleaved_scales=interleaved_scales,
        )
        call = layer.attention(Inputs(device), Batch(batch, tokens, keys, shorter_by=0))
        arguments = call.arguments
        tensors: Any = {name: arguments.get(name) for name in ("q", "k", "v", *_OPTIONS)}
        sizes = {
            "batch": batch,
            "tokens": tokens,
            "keys": keys,
            "heads": heads,
            "kv_heads": kv_heads,
            "dim": dim,
        }
        return cls(**tensors, sizes=sizes, window=window, causal=causal)

    def in_format(self, dtype: torch.dtype, kv_dtype: torch.dtype, page_size: int | None) -> Self:
        """The same sizes with one scale a tensor, for a kernel that cannot read this cache."""
        return self.random(
            self.q.device, dtype=dtype, kv_dtype=kv_dtype, page_size=page_size, **self.sizes
        )

    @property
    def options(self) -> dict[str, Any]:
        mask = {"causal": self.causal or self.window is not None, "window": self.window}
        return {name: getattr(self, name) for name in _OPTIONS} | mask

    @property
    def _seen_keys(self) -> int:
        return min(self.window or self.sizes["keys"], self.sizes["keys"])

    @property
    def _value_dim(self) -> int:
        return channels_of(self.v, self.v_block_scale)

    def run(self) -> Outputs:
        return (ck.attention(self.q, self.k, self.v, **self.options),)  # type: ignore[return-value]

    def unfused(self) -> Outputs:
        q = self.q.to(torch.bfloat16).transpose(1, 2)
        k = self._dequantised(self.k, self.k_scale, self.k_block_scale).transpose(1, 2)
        v = self._dequantised(self.v, self.v_scale, self.v_block_scale).transpose(1, 2)
        out = scaled_dot_product_attention(q, k, v, is_causal=self.causal, enable_gqa=True)
        return (out.transpose(1, 2),)

    def _dequantised(
        self, cache: torch.Tensor, scale: torch.Tensor | None, block_scale: torch.Tensor | None
    ) -> torch.Tensor:
        end = self.sizes["keys"]
        if self.block_table is not None:
            unseen_pages = (end - self._seen_keys) // cache.shape[1]
            end -= unseen_pages * cache.shape[1]
            pages = self.block_table[:, unseen_pages:]
            cache = gather_pages(cache, pages).flatten(1, 2)
            if scale is not None and scale.ndim:
                scale = scale[pages].flatten(1, 2)
            if block_scale is not None:
                block_scale = block_scale[pages].flatten(1, -3)
        if block_scale is None:
            values = cache.to(torch.bfloat16)
        else:
            values = decoded(cache, block_scale, NVFP4, torch.bfloat16)
        if scale is not None:
            values.unflatten(-1, (scale.shape[-1] if scale.ndim else 1, -1)).mul_(scale[..., None])
        return values[:, end - self._seen_keys : end]

    def check(self, outputs: Outputs) -> float:
        (out,) = outputs
        expected, _ = reference.attention(
            self.q.to(torch.bfloat16), self.k, self.v, **self.options, precision=torch.float64
        )
        bound = BOUND[self.q.dtype if self.q.itemsize == 1 else torch.bfloat16]
        return check_rows("out", out, expected, bound)

    @property
    def least_bytes(self) -> int:
        """A last page counts whole; the cases' lengths fill theirs."""
        scales = total_bytes(self.k_scale, self.v_scale, self.k_block_scale, self.v_block_scale)
        cached = total_bytes(self.k, self.v, self.block_table) + scales
        read = total_bytes(self.q, self.seq_lens) + cached * self._seen_keys // self.sizes["keys"]
        written = self.q[..., 0].numel() * self._value_dim * torch.bfloat16.itemsize
        return read + written

    @property
    def flops(self) -> dict[int, int]:
        pairs = self.q[..., 0].numel() * (self._seen_keys + self.causal) // (1 + self.causal)
        return {8 * self.q.itemsize: 2 * pairs * (self.q.shape[-1] + self._value_dim)}
