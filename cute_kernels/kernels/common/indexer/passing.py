"""Stores a number for each value of a vector that reaches a threshold, side by side.

It is inline PTX, so that each value takes one predicate and no branch.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from cute_kernels.pipelines.memory import WORD_BYTES, GlobalTensor

VECTOR = 4  # values
NO_SLOTS = -VECTOR  # as `Passing.first`, it gives every value the slot -1


@dataclass(frozen=True)
class Passing:
    values: Sequence[Float32]
    threshold: Float32
    first: Int32  # the first value's number, from which the others count on
    place: Int32  # how many of the team's values pass before these

    def store_shared(self, address: Int32) -> None:
        store = f"@p st.shared.b32 [at], number; @p add.s32 at, at, {WORD_BYTES};"
        self._store(address + self.place * WORD_BYTES, store)

    def store_in_cluster(self, address: Int32, cta_places: int) -> None:
        """The first so many places are in the first CTA, and so on."""
        reciprocal = cute.ceil_div(1 << 32, cta_places)
        store = (
            f"mul.hi.u32 cta, at, {reciprocal}; mad.lo.s32 to, at, {WORD_BYTES}, {{$r7}}; "
            "@p mapa.shared::cluster.u32 to, to, cta; @p st.shared::cluster.b32 [to], number; "
            "@p add.s32 at, at, 1;"
        )
        self._store(self.place, store, address)

    def store_slots(self, row: GlobalTensor) -> None:
        """`row` is contiguous."""
        store = (
            "max.s32 number, number, -1; @p st.global.b32 [at], number; "
            f"@p add.s64 at, at, {WORD_BYTES};"
        )
        self._store(row.moved(self.place * WORD_BYTES).address, store)

    def _store(self, at: Int32 | Int64, store: str, *operands: Int32) -> None:
        """`store` writes `number` under the predicate `p`, and moves `at` on."""
        bits = type(at).width
        code = (
            f".reg .pred p; .reg .b32 number, cta, to; .reg .b{bits} at; mov.b{bits} at, {{$r0}}; "
        )
        for i in range(VECTOR):
            code += f"setp.ge.f32 p, {{$r{3 + i}}}, {{$r1}}; add.s32 number, {{$r2}}, {i}; {store} "
        values = [value.bitcast(Int32) for value in self.values]  # a float would cost a move
        arguments = [at, self.threshold, self.first, *values, *operands]
        cute.arch.inline_ptx(f"{{ {code} }}", read_only_args=arguments)
