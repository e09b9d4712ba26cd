"""Warp roles and their register budgets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cutlass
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
    copies: int = 1  # warpgroups in a row that run this one code
    role_warps: int = 1  # or 2, for two roles that take half of the group each


def thread_in_group() -> Int32:
    return cute.arch.thread_idx()[0] & (GROUP_THREADS - 1)


def warp_in_group() -> Int32:
    return cute.arch.warp_idx() & (GROUP_WARPS - 1)


def group_in_cta() -> Int32:
    return cute.arch.warp_idx() >> 2


def dispatch(groups: Sequence[Warpgroup], blocks_per_sm: int) -> None:
    """Run each role on its warps. The CTA has exactly these warpgroups, in this order."""
    budgets = [group.registers for group in groups for _ in range(group.copies)]
    at_launch = REGISTERS_PER_SM // (blocks_per_sm * len(budgets) * GROUP_THREADS) // 8 * 8
    # The compiler accepts budgets that overdraw the CTA's pool, and `setmaxnreg.inc` then blocks for ever.
    assert sum(budgets) <= at_launch * len(budgets), "register budgets exceed the pool"

    def enter(group: Warpgroup) -> Callable[[], None]:
        def run() -> None:
            if group.registers > at_launch:
                cute.arch.setmaxregister_increase(group.registers)
            elif group.registers < at_launch:
                cute.arch.setmaxregister_decrease(group.registers)
            if len(group.roles) == 1:
                group.roles[0]()
            else:
                _switch(warp_in_group() >> (group.role_warps - 1), group.roles, exhaustive=group.role_warps == 2)

        return run

    assert all(group.copies == 1 for group in groups[1:]), "only the first warpgroup may have copies"
    index = group_in_cta()
    if groups[0].copies > 1:
        index = cutlass.max(index - (groups[0].copies - 1), 0)
    _switch(index, [enter(group) for group in groups], exhaustive=True)


def _switch(index: Int32, cases: Sequence[Callable[[], None]], exhaustive: bool = False, first: int = 0) -> None:
    head, *rest = cases
    if exhaustive and not rest:
        head()
    else:
        if_generate(index == first, head, (lambda: _switch(index, rest, exhaustive, first + 1)) if rest else None)
