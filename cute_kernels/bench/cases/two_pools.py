"""`sparse_mla` on a window and on compressed rows. No two tokens share a row."""

from dataclasses import dataclass
from typing import Any, Self

import torch

import cute_kernels as ck
from cute_kernels import reference
from cute_kernels.bench.calls import Batch
from cute_kernels.bench.cases.mla_decode import dequantised
from cute_kernels.bench.cases.problem import BenchProblem, Device, Outputs, check_rows, total_bytes
from cute_kernels.bench.cases.stock import gather_pages
from cute_kernels.bench.inputs import Inputs
from cute_kernels.bench.layers import TwoPoolLayer
from cute_kernels.reference.accuracy import BOUND


@dataclass(frozen=True, eq=False)
class TwoPools(BenchProblem):
    q_nope: torch.Tensor  # [tokens, heads, 512]
    q_rope: None
    softmax_scale: float
    sinks: torch.Tensor
    cache: ck.MlaCache
    indices: torch.Tensor
    counts: torch.Tensor
    extra_cache: ck.MlaCache
    extra_indices: torch.Tensor
    extra_counts: torch.Tensor

    @classmethod
    def random(cls, device: Device, *, tokens: int, **layer: Any) -> Self:
        """`layer` has the sizes of a `TwoPoolLayer`, whose formats are V4.1's."""
        v41 = TwoPoolLayer(cache="mxfp8_ds_v41", extra_cache="nvfp4_ds_v41", **layer)
        return cls(**v41.sparse_mla(Inputs(device), Batch(tokens)).arguments)

    @property
    def _pools(self) -> list[tuple[ck.MlaCache, torch.Tensor, torch.Tensor]]:
        """Each cache, with its pool and its indices."""
        assert self.cache.pool is not None
        assert self.extra_cache.pool is not None
        return [
            (self.cache, self.cache.pool, self.indices),
            (self.extra_cache, self.extra_cache.pool, self.extra_indices),
        ]

    def run(self) -> Outputs:
        return (ck.sparse_mla(**vars(self)),)  # type: ignore[return-value]

    def unfused(self) -> Outputs:
        """PyTorch's fused attention has no sinks."""
        parts = []
        for cache, pool, indices in self._pools:
            rows = ck.MlaCache.wrap(gather_pages(pool.flatten(0, 1), indices), cache.format)
            parts.append(dequantised(rows, self.q_nope.dtype))
        keys = torch.cat(parts, 1)
        scores = (self.q_nope @ keys.mT).float() * self.softmax_scale
        sinks = self.sinks[:, None].expand(len(scores), -1, 1)
        weights = torch.cat((scores, sinks), 2).softmax(2)
        return (weights[..., :-1].to(keys.dtype) @ keys,)

    def check(self, outputs: Outputs) -> float:
        expected, _ = reference.sparse_mla(**vars(self), precision=torch.float64)
        return check_rows("out", outputs[0], expected, BOUND[self.q_nope.dtype])

    @property
    def least_bytes(self) -> int:
        keys = sum(slots.nbytes + slots.numel() * pool.shape[2] for _, pool, slots in self._pools)
        others = total_bytes(self.sinks, self.counts, self.extra_counts)
        return keys + 2 * self.q_nope.nbytes + others

    @property
    def flops(self) -> dict[int, int]:
        keys = self.indices.shape[1] + self.extra_indices.shape[1]
        return {16: 4 * self.q_nope.numel() * keys}
