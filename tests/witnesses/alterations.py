"""Wrong rules for each form. A kernel is a witness of a form only if every one of them breaks it."""

import contextlib
import re
from collections import defaultdict
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np

from ptxcheck import Fault
from ptxcheck.instructions import mma, tma, warp_mma
from ptxcheck.instructions.decoding import Decoding, elements, operation
from ptxcheck.numerics import BF16, E4M3, E5M2, F16, F32, F64, U8
from ptxcheck.program import load_program
from ptxcheck.ptx.syntax import Group, Immediate, Register, Sink
from tests.witnesses.coverage import gated, normalise

_A, _B, _SUMS = 1, 2, 3  # among the operands of `mma.sync`

# An alteration takes the checker's decoder and one statement, and returns the step to run in the statement's place.


def does_nothing(decode, statement):
    return lambda warp: None


def read_as(pattern, replacement, operands=lambda operands: operands):
    """The instruction has the rule of another."""

    def has_another_rule(decode, statement):
        opcode = re.sub(pattern, replacement, statement.opcode)
        return decode(replace(statement, opcode=opcode, operands=operands(statement.operands)))

    return has_another_rule


def is_always_true(decode, statement):
    flag = elements(statement.operands[0])[-1]
    return decode(replace(statement, opcode="mov.pred", operands=[flag, Immediate(1)]))


def frees_the_columns(decode, statement):
    return lambda warp: setattr(warp.cta.tmem, "held", 0)


def _data(statement):
    """Which operand holds the registers that are loaded or stored."""
    if re.match(r"tcgen05\.ld|ldmatrix", statement.opcode):
        return 0
    return 1 if statement.opcode.startswith("st.async") else len(statement.operands) - 1


def _indices(operand):
    return {each.index for each in elements(operand) if isinstance(each, Register)}


def _exchange(warp, indices):
    for index in indices:
        warp.registers[index] = warp.registers[index][np.arange(32) ^ 1]


def exchanges_lanes(decode, statement):
    step, where = decode(statement), _data(statement)
    indices = _indices(statement.operands[where])

    def run(warp):
        if where:
            _exchange(warp, indices)
        outcome = step(warp)
        _exchange(warp, indices)
        return outcome

    return run


def reverses_registers(decode, statement):
    operands, where = list(statement.operands), _data(statement)
    operands[where] = Group(tuple(elements(operands[where]))[::-1])
    return decode(replace(statement, operands=operands))


def reverses_coordinates(decode, statement):
    """All but the innermost: the order of a box's dimensions, or of a gather's rows."""

    def reverse(operand):
        found = getattr(operand, "coordinates", ())
        return replace(operand, coordinates=(found[0], *found[:0:-1])) if found else operand

    return decode(replace(statement, operands=list(map(reverse, statement.operands))))


def _patched(step, owner, name, wrapper):
    original = getattr(owner, name)

    def run(warp):
        with patch.object(owner, name, lambda *arguments: wrapper(original, *arguments)):
            return step(warp)

    return run


def _misswizzle(granules):
    """Toggles whether address bit 7 flips bit 4."""
    return granules ^ granules >> 3 & 1


def misswizzles_tile(decode, statement):
    def place(original, *arguments):
        granules, pieces = original(*arguments)
        return _misswizzle(granules), pieces

    return _patched(decode(statement), tma, "tile_granules", place)


def misswizzles_operand(altered, decode, statement):
    def place(original, *arguments):
        operand = original(*arguments)
        return replace(operand, granules=_misswizzle(operand.granules))

    def fetch(original, issue, cta, descriptor, which):
        plain = lambda _: original(issue, cta, descriptor, which)  # noqa: E731
        return (_patched(plain, mma, "decode_operand", place) if which in altered else plain)(None)

    return _patched(decode(statement), mma._Issue, "from_shared", fetch)


def mirrors_tmem(of_result, decode, statement):
    """The rows of D, or the columns of A."""

    def place(original, issue, cta, address, count, writes):
        lanes, columns = original(issue, cta, address, count, writes)
        if writes != of_result:
            return lanes, columns
        if writes:
            return np.arange(128)[lanes][::-1], columns
        return lanes, slice(columns.stop - 1, columns.start - 1 if columns.start else None, -1)

    return _patched(decode(statement), mma._Issue, "lanes", place)


def misplaces_scales(altered, place, decode, statement):
    """`place` takes the lanes and columns of the rows' scales, and returns others."""

    def fetch(original, issue, cta, address, which):
        plain = lambda _: original(issue, cta, address, which)  # noqa: E731
        wrong = _patched(plain, mma, "scale_cells", lambda cells, rows: place(*cells(rows)))
        return (wrong if which == altered else plain)(None)

    return _patched(decode(statement), mma._Issue, "scales", fetch)


def takes_another_scale_byte(altered, decode, statement):
    def shape(original, *arguments):
        found = original(*arguments)
        return replace(found, scale_bytes=tuple(byte ^ (i == altered) for i, byte in enumerate(found.scale_bytes)))

    return _patched(decode(statement), mma, "decode_shape", shape)


def takes_the_leaders_scales(decode, statement):
    def fetch(original, issue, cta, address, which):
        return original(issue, issue.warp.cta, address, which)

    return _patched(decode(statement), mma._Issue, "scales", fetch)


def exchanges_lanes_of_operand(where, decode, statement):
    """Of an `mma.sync`. Its sums are often read and written in the same registers, so those are changed together."""
    step = decode(statement)
    before = _indices(statement.operands[where])
    after = before | _indices(statement.operands[0]) if where == _SUMS else before

    def run(warp):
        _exchange(warp, before)
        outcome = step(warp)
        _exchange(warp, after)
        return outcome

    return run


def reorders_operand(where, order):
    def reorder(operands):
        found = elements(operands[where])
        return [Group(tuple(found[i] for i in order)) if i == where else each for i, each in enumerate(operands)]

    return read_as("", "", reorder)


def misreads_input_type(decode, statement):
    """As the other type of the same width."""
    others = {F16: BF16, BF16: F16, E4M3: E5M2, np.dtype(np.int8): U8}
    values = warp_mma._values
    with patch.object(warp_mma, "_values", lambda dtype: values(others[dtype])):
        return decode(statement)


def computes(function):
    """The fp32 instruction gives `function` of its sources."""

    def has_another_result(decode, statement):
        op = Decoding(statement, statement.opcode)
        return op.finish(operation(op, function, F32, *[F32] * (len(statement.operands) - 1)))

    return has_another_result


def truncates(exact):
    """Rounding is towards zero."""

    def rounded(*sources):
        result = exact(*(source.astype(F64) for source in sources))
        nearest = result.astype(F32)
        return np.where(np.abs(nearest) > np.abs(result), np.nextafter(nearest, np.float32(0)), nearest)

    return computes(rounded)


def misswizzles_everything(decode, statement):
    is_mma = statement.opcode.startswith("tcgen05.mma")
    return misswizzles_operand((0, 1), decode, statement) if is_mma else misswizzles_tile(decode, statement)


_FRAGMENT = r"tcgen05\.(ld|st)\.|(ld|st)matrix|st\.async"
_SCALED = r"tcgen05\.mma.*block_scale"
_SWIZZLED = r"cp\.async\.bulk\.tensor|tcgen05\.mma"

# (the forms, what is misread, how)
_MISREADINGS = [
    (r"bar|fence|griddep|setmaxnreg\.dec|mbarrier\.(arrive|expect|inval)", "effect", does_nothing),
    (r"cp\.async\.bulk\.(commit|wait)|tcgen05\.(alloc|dealloc|commit|wait|fence)", "effect", does_nothing),
    (r"cp\.async\.(commit|wait|c[ag]|mbarrier)", "effect", does_nothing),
    (r"cp\.async\.mbarrier\.arrive\.noinc", "count", read_as(r"\.noinc", "")),
    (r"cp\.async\.mbarrier\.arrive(?!\.noinc)", "count", read_as("arrive", "arrive.noinc")),
    (
        r"cp\.async\.mbarrier\.arrive\.noinc",
        "wait for the copies",
        read_as(r"cp\.async\.|\.noinc", "", lambda operands: [Sink(), *operands]),
    ),
    (r"cp\.async\.c[ag]", "zero fill", read_as("", "", lambda operands: operands[:3])),
    (r"barrier\.cluster\.arrive(?!\.relaxed)", "release", read_as(r"arrive(\.release)?", "arrive.relaxed")),
    (r"elect|mbarrier\.(try|test)_wait", "result", is_always_true),
    (r"mbarrier\.(try|test)_wait(?!.*relaxed)", "acquire", read_as(r"parity(\.acquire)?", "parity.relaxed")),
    (r"mbarrier\..*\.cluster\.", "scope", read_as(r"\.cluster\.", ".cta.")),
    (r"setmaxnreg\.inc", "budget", read_as("", "", lambda operands: [Immediate(256)])),
    (r"mbarrier\.init", "count", read_as("", "", lambda operands: [operands[0], Immediate(1000)])),
    (r"mbarrier\.arrive\.expect_tx", "bytes", read_as(r"\.expect_tx", "", lambda operands: operands[:2])),
    (r"shfl\.sync\.(idx|up|down)", "source lane", read_as("idx|up|down", "bfly")),
    (r"shfl\.sync\.bfly", "source lane", read_as("bfly", "down")),
    (r"redux\.sync\.max", "operator", read_as("max", "min")),
    (r"redux\.sync\.(min|add)", "operator", read_as("min|add", "max")),
    (r"vote\.sync\.all", "operator", read_as("all", "any")),
    (r"tcgen05\.relinquish", "effect", frees_the_columns),
    (
        r"tcgen05\.commit(?!.*multicast)",
        "wait for the MMAs",
        read_as(r".+", "mbarrier.arrive.shared::cluster.b64", lambda operands: [Sink(), *operands]),
    ),
    (r"tcgen05\.commit.*multicast", "receivers", read_as(r"\.multicast::cluster", "", lambda operands: operands[:1])),
    (_FRAGMENT, "order of lanes", exchanges_lanes),
    (rf"(?={_FRAGMENT}).*(\.[xv](?!1\.)\d|16x128b|16x256b|m16n16)", "order of registers", reverses_registers),
    (r"(ld|st)matrix.*m8n8.*trans", "transposition", read_as(r"\.trans", "")),
    (r"cp\.async\.bulk\.tensor", "swizzle", misswizzles_tile),
    (r"cp\.async\.bulk\.tensor\.([345]d|.*tile::)", "order of coordinates", reverses_coordinates),
    (r"cp.*multicast", "receivers", read_as(r"\.multicast::cluster", "", lambda ops: [*ops[:3], *ops[4:]])),
    (r"cp.*cta_group::2", "mbarrier's CTA", read_as(r"\.cta_group::2", "")),
    (r"tcgen05\.mma.*A \w+ TMEM", "layout of A", partial(mirrors_tmem, False)),
    (r"tcgen05\.mma.*A \w+ \w+-major", "layout of A", partial(misswizzles_operand, (0,))),
    (r"tcgen05\.mma", "layout of B", partial(misswizzles_operand, (1,))),
    (r"tcgen05\.mma", "layout of D", partial(mirrors_tmem, True)),
    *(
        (_SCALED, f"{what} of {name}'s scales", how)
        for which, name in enumerate("AB")
        for what, how in [
            ("order of lanes", partial(misplaces_scales, which, lambda lanes, columns: (lanes ^ 1, columns))),
            ("order of columns", partial(misplaces_scales, which, lambda lanes, columns: (lanes, columns[::-1]))),
            ("byte", partial(takes_another_scale_byte, which)),
        ]
    ),
    (r"tcgen05\.mma\.cta_group::2.*block_scale", "CTA of the scales", takes_the_leaders_scales),
    (r"mma", "order of A's lanes", partial(exchanges_lanes_of_operand, _A)),
    (r"mma", "order of B's lanes", partial(exchanges_lanes_of_operand, _B)),
    (r"mma", "order of the sums' lanes", partial(exchanges_lanes_of_operand, _SUMS)),
    (r"mma", "order of A's registers", reorders_operand(_A, (0, 2, 1, 3))),
    (r"mma", "order of B's registers", reorders_operand(_B, (1, 0))),
    (r"mma", "order of C's registers", reorders_operand(_SUMS, (0, 2, 1, 3))),
    (r"mma", "order of D's registers", reorders_operand(0, (0, 2, 1, 3))),
    (r"mma", "type", misreads_input_type),
    (r"add", "rounding", truncates(np.add)),
    (r"sub", "rounding", truncates(np.subtract)),
    (r"mul", "rounding", truncates(np.multiply)),
    (r"fma", "rounding", truncates(lambda a, b, c: a * b + c)),
    (r"add|mul", "operator", computes(np.subtract)),
    (r"sub", "order of operands", computes(lambda a, b: b - a)),
    (r"fma", "rounding of the product", computes(lambda a, b, c: a * b + c)),
    (r"max", "operator", read_as("max", "min")),
    (r"max\.NaN", "rule for NaN", read_as(r"\.NaN", "")),
]


def misreadings(form):
    """(what is misread, how, a pattern for the forms that get the wrong rule).

    Where several instructions share a layout, it is also changed in all of them at once. That disqualifies a kernel
    in which two errors would cancel.
    """
    found = [(what, how, re.escape(form) + "$") for forms, what, how in _MISREADINGS if re.match(forms, form)]
    if shape := re.match(r"(?:tcgen05\.(?:ld|st)|(?:ld|st)matrix)\.sync\.aligned\.(\w+)", form):
        found.append(("shape", exchanges_lanes, rf".*\.{shape[1]}\."))
    if re.match(_SWIZZLED, form):
        found.append(("common swizzle", misswizzles_everything, _SWIZZLED))
    return found


@contextlib.contextmanager
def _replacing(program, steps):
    """The session gets this very object from `load_program`'s cache."""
    with patch.object(program, "steps", [steps.get(pc, step) for pc, step in enumerate(program.steps)]):
        yield


def _suspects(findings):
    """Which two accesses a finding names depends on the schedule, so findings are compared by their lines."""
    return {(fault.kind, line) for fault in findings for line in re.findall(r"PTX line (\d+)", str(fault))}


class Examination:
    """One trial, run first under the checker's own rules."""

    def __init__(self, trial):
        self.trial, program, launches = trial, load_program(trial.ptx), []
        first = program.steps[0]
        with _replacing(program, {0: lambda warp: launches.append(warp.cta.launch) or first(warp)}):
            self.record = trial.run()
        self.is_right, self.forms = trial.is_right(), gated(self.record.forms)
        self._places = defaultdict(list)
        for pc, statement in enumerate(program.statements):
            self._places[normalise(statement.opcode)].append(pc)
        for pc, mode in launches[0].modes:
            self._places[normalise(f"{program.statements[pc].opcode} [{mode}]")].append(pc)

    def breaks(self, alteration, forms):
        program = load_program(self.trial.ptx)
        places = [pc for form in self.forms if re.match(forms, form) for pc in self._places[form]]
        with _replacing(program, {pc: alteration(program.decode, program.statements[pc]) for pc in places}):
            try:
                findings = self.trial.run().findings
            except Fault as fault:
                return fault.kind not in ("unsupported", "syntax")
        return not self.trial.is_right() or bool(_suspects(findings) - _suspects(self.record.findings))

    def objection(self, form):
        """Why the trial is no witness of `form`, or None if it is one."""
        if form not in self.forms:
            return "it does not run the form"
        if not (found := misreadings(form)):
            return "no wrong rule is written for the form"
        return next((f"a wrong {what} goes unnoticed" for what, *change in found if not self.breaks(*change)), None)
