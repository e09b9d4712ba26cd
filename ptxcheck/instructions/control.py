"""Control flow (ISA §9.7.12), `setmaxnreg` (§9.7.19.5) and `griddepcontrol` (§9.7.13.13)."""

from ptxcheck.faults import Fault
from ptxcheck.instructions.decoding import Decoding, constant, handles, malformed, reader
from ptxcheck.machine.trace import AwaitEarlierKernels, LetNextKernelStart
from ptxcheck.machine.warp import Jump, Step, Wait, Warp, mask_of
from ptxcheck.numerics import PRED, U32
from ptxcheck.ptx.syntax import Label


def _targets(operand: object) -> list[int]:
    if not isinstance(operand, Label):
        raise malformed("a branch needs a label")
    return operand.targets


@handles("bra")
def branch(op: Decoding) -> Step:
    """Takes its own guard, to record which ways it has gone."""
    uniform, (target, *_) = op.flag("uni"), _targets(*op.operands(1))
    guard = op.take_guard()
    if guard is None:
        return lambda warp: Jump([(warp.mask, target)])
    read = reader(guard, PRED)

    def run(warp: Warp) -> Jump | None:
        taken = mask_of(read(warp)) & warp.mask
        ways = bool(taken) << 1 | (taken != warp.mask)
        warp.cta.launch.branches[warp.pc] |= ways
        if uniform and ways == 3:
            raise Fault("divergence", "the lanes of a .uni branch disagree")
        return Jump([(taken, target)]) if taken else None

    return run


@handles("brx.idx")
def indexed_branch(op: Decoding) -> Step:
    op.flag("uni")
    index, table = op.operands(2)
    read, targets = reader(index, U32), _targets(table)

    def run(warp: Warp) -> Jump:
        indices = read(warp)
        chosen = set(warp.active(indices).tolist())
        if max(chosen) >= len(targets):
            raise Fault("out of bounds", f"branch index {max(chosen)} is past its {len(targets)} targets")
        return Jump([(mask_of(indices == i) & warp.mask, targets[i]) for i in sorted(chosen)])

    return run


@handles("ret", "exit")
def leave(op: Decoding) -> Step:
    op.flag("uni")
    return lambda warp: Jump([(warp.mask, None)])


@handles("trap")
def trap(op: Decoding) -> Step:
    def run(warp: Warp) -> None:
        raise Fault("trap", "the kernel trapped")

    return run


@handles("nanosleep")
def sleep(op: Decoding) -> Step:
    op.need("u32")
    return lambda warp: None


@handles("setmaxnreg")
def set_register_budget(op: Decoding) -> Step:
    grows, budget = op.need("inc", "dec") == "inc", constant(*op.operands(1))
    op.need("sync"), op.need("aligned"), op.need("u32")
    op.collective()
    if not 24 <= budget <= 256 or budget % 8:
        raise Fault("registers", f"a budget of {budget} is not a multiple of 8 from 24 to 256")

    def move_registers(warp: Warp) -> None:
        warp.cta.free_registers -= 32 * (budget - warp.register_budget)
        warp.register_budget = budget
        warp.cta.cluster.events += 1

    def run(warp: Warp) -> Wait:
        cta, more = warp.cta, 32 * (budget - warp.register_budget)
        if more and (more > 0) != grows:
            raise Fault("registers", f"the warp has {warp.register_budget} registers, so this goes the wrong way")
        cta.register_changes.setdefault(warp.index // 4, [[], [], [], []])[warp.index % 4].append(budget)
        return Wait(
            lambda: cta.free_registers >= more,
            lambda: f"{more} registers from a pool that has {cta.free_registers}",
            move_registers,
        )

    return run


@handles("griddepcontrol")
def grid_dependency(op: Decoding) -> Step:
    def wait(warp: Warp) -> None:
        warp.note(AwaitEarlierKernels())
        with warp.waiting():
            warp.clock.learn(warp.cta.cluster.agents.earlier_kernels, 1)

    def trigger(warp: Warp) -> None:
        warp.note(LetNextKernelStart())
        warp.cta.launch.pdl.triggers(warp)

    return op.pick({"wait": wait, "launch_dependents": trigger})
