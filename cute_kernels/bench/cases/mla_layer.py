"""A whole decode step of one layer: weights in e4m3 blocks, and an `fp8_ds_mla` cache."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch

import cute_kernels as ck
from cute_kernels import reference
from cute_kernels.bench.cases.mla_decode import MlaDecode
from cute_kernels.bench.cases.mla_output import MlaOutput
from cute_kernels.bench.cases.mla_prolog import MlaProlog
from cute_kernels.bench.cases.problem import BenchProblem, Device, Outputs
from cute_kernels.bench.inputs import PAGE_SIZE, POISON
from cute_kernels.bench.layers.mla import SOFTMAX_SCALE

# The queries, the cache, the block table and the lengths.
_Arguments = tuple[torch.Tensor, torch.Tensor, ck.MlaCache, torch.Tensor, torch.Tensor]


@dataclass(frozen=True, eq=False)
class MlaDecodeStep(BenchProblem):
    """Its last output is the hidden state. The stock operators give the prolog's before it."""

    prolog: MlaProlog
    decode: MlaDecode
    output: MlaOutput

    @classmethod
    def random(
        cls,
        device: Device,
        *,
        batch: int,
        heads: int,
        keys: int,
        hidden: int = 7168,
        rank: int = 1536,
    ) -> Self:
        sizes: dict[str, Any] = {"tokens": batch, "heads": heads, "hidden": hidden, "blocks": True}
        decode = MlaDecode.random(device, batch=batch, heads=heads, keys=keys)
        last_page, last_row = divmod(keys - 1, PAGE_SIZE)
        prolog = replace(
            MlaProlog.random(device, rank=rank, **sizes),
            slots=decode.block_table[:, last_page].long() * PAGE_SIZE + last_row,
            pool=decode.pool.view(torch.uint8),
            cache=decode.cache,
        )
        return cls(prolog, decode, MlaOutput.random(device, **sizes))

    @property
    def stages(self) -> tuple[BenchProblem, ...]:
        return self.prolog, self.decode, self.output

    @property
    def unfused_note(self) -> str:
        return self.prolog.unfused_note

    def run(self) -> Outputs:
        prolog = self.prolog
        x, cos, sin, slots = (
            each[:, None] for each in (prolog.x, prolog.cos, prolog.sin, prolog.slots)
        )
        keys = self.decode.cache, self.decode.block_table, self.decode.seq_lens
        hidden = ck.mla_layer(
            x,
            prolog.packed,
            cos,
            sin,
            slots,
            *keys,
            self.output.packed,
            softmax_scale=SOFTMAX_SCALE,
        )
        return (hidden[:, 0],)

    def unfused(self) -> Outputs:
        results = self.prolog.unfused()
        q_nope, q_rope, *_ = self._attention_arguments(results)
        (attention,) = replace(self.decode, q_nope=q_nope, q_rope=q_rope).unfused()
        return (*results, self.output.unfused_on(attention[:, 0]))

    def check(self, outputs: Outputs) -> float:
        """Each stage's reference starts from what the stage before it gave."""
        hidden = outputs[-1]
        results = outputs[:-1] or self.prolog.run()  # on the kernels that the layer began with
        error = self.prolog.check(results)
        attention, _ = reference.mla_decode(
            *self._attention_arguments(results),
            softmax_scale=SOFTMAX_SCALE,
            precision=torch.float64,
        )
        return max(error, replace(self.output, attention=attention[:, 0]).check((hidden,)))

    def poison(self) -> None:
        self.prolog.pool.flatten(0, 1).index_fill_(0, self.prolog.slots, POISON)

    @property
    def least_bytes(self) -> int:
        return sum(stage.least_bytes for stage in self.stages)

    @property
    def flops(self) -> dict[int, int]:
        return {bits: sum(stage.flops.get(bits, 0) for stage in self.stages) for bits in (8, 16)}

    def _attention_arguments(self, prolog_results: Outputs) -> _Arguments:
        q_nope, q_rope = (q[:, None] for q in prolog_results[:2])
        return q_nope, q_rope, self.decode.cache, self.decode.block_table, self.decode.seq_lens
