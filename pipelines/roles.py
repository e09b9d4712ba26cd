"""Warp roles and their register budgets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Int32, if_generate

GROUP_WARPS = 4
GROUP_THREADS = 128
REGISTERS_PER_SM = 65536


@dataclass(frozen=True)
class Warpgroup:
    """Four warps with one register budget. A single role takes all four; several roles take one warp each."""

    registers: int
    roles: Sequence[Callable[[], None]]


def thread_in_group() -> Int32:
    return cute.arch.thread_idx()[0] & (GROUP_THREADS - 1)


def warp_in_group() -> Int32:
    return cute.arch.warp_idx() & (GROUP_WARPS - 1)


def dispatch(groups: Sequence[Warpgroup], blocks_per_sm: int) -> None:
    """Run each role on its warps. The CTA has exactly these warpgroups, in this order."""
    at_launch = REGISTERS_PER_SM // (blocks_per_sm * len(groups) * GROUP_THREADS) // 8 * 8
    # The compiler accepts budgets that overdraw the CTA's pool, and `setmaxnreg.inc` then blocks for ever.
    assert sum(group.registers for group in groups) <= at_launch * len(groups), "register budgets exceed the pool"

    def enter(group: Warpgroup) -> Callable[[], None]:
        def run() -> None:
            if group.registers > at_launch:
                cute.arch.setmaxregister_increase(group.registers)
            elif group.registers < at_launch:
                cute.arch.setmaxregister_decrease(group.registers)
            if len(group.roles) == 1:
                group.roles[0]()
            else:
                _switch(warp_in_group(), group.roles)

        return run

    _switch(cute.arch.warp_idx() >> 2, [enter(group) for group in groups], exhaustive=True)


def _switch(index: Int32, cases: Sequence[Callable[[], None]], exhaustive: bool = False, first: int = 0) -> None:
    head, *rest = cases
    if exhaustive and not rest:
        head()
    else:
        if_generate(index == first, head, (lambda: _switch(index, rest, exhaustive, first + 1)) if rest else None)
