"""What each `.target` has: the size of its SM, and the instructions that not all of them share.

These are kept apart from the library's own table on purpose, so that a mistake there is found here.
An SM's sizes are those of libcu++'s `cuda/__device/arch_traits.h`, and the instructions follow the PTX ISA's "Target
ISA Notes". tests/checker/test_targets.py holds each instruction against `ptxas`, for all five targets.
"""

import re
from dataclasses import dataclass

from ptxcheck.faults import Fault
from ptxcheck.ptx.syntax import Statement


@dataclass(frozen=True)
class SmLimits:
    shared_bytes: int  # with the kilobyte that the system keeps of each CTA
    threads: int
    ctas: int
    registers: int = 65536
    cluster_ctas: int = 8  # the portable size. More needs an attribute that no launch here sets


_DATA_CENTRE_SM = SmLimits(shared_bytes=228 * 1024, threads=2048, ctas=32)
_DESKTOP_SM = SmLimits(shared_bytes=100 * 1024, threads=1536, ctas=24)

_HOPPER = ("sm_90a",)
_SM100 = ("sm_100a", "sm_103a")
_SM120 = ("sm_120a", "sm_121a")
_BLACKWELL = _SM100 + _SM120

SM_LIMITS = dict.fromkeys(_HOPPER + _SM100, _DATA_CENTRE_SM) | dict.fromkeys(_SM120, _DESKTOP_SM)


@dataclass(frozen=True)
class Restriction:
    what: str
    pattern: str  # for the start of an opcode
    targets: tuple[str, ...]  # that have it
    operands: int | None = None  # where only their number tells the form
    verdict: str = "does not exist on"

    def covers(self, statement: Statement) -> bool:
        return self.operands in (None, len(statement.operands)) and bool(re.match(self.pattern, statement.opcode))


_TMA = r"cp\.async\.bulk\.tensor"
_CALL = "becomes a library call on"

# From the "Target ISA Notes" of each instruction. The first that a statement breaks is reported.
RESTRICTIONS = [
    Restriction("tcgen05", r"tcgen05", _SM100),
    Restriction("kind::i8", r"tcgen05.*\.kind::i8", ("sm_100a",)),
    Restriction("f32x2 arithmetic", r"(add|sub|mul|fma).*\.f32x2", _BLACKWELL),
    Restriction("mixed-precision arithmetic", r"(add|sub|fma).*\.f32\.b?f16", _BLACKWELL),
    Restriction("min or max of three", r"(min|max)\.", _BLACKWELL, operands=4),
    Restriction("redux on floats", r"redux.*\.f32", _SM100),
    Restriction("cvt between 8-bit floats and bf16", r"cvt(?=.*\.bf16x2)(?=.*\.e(4m3|5m2)x2)", _BLACKWELL),
    Restriction("cvt of e2m1", r"cvt.*\.e2m1x2", _BLACKWELL),
    Restriction("cvt of s2f6", r"cvt.*\.s2f6x2", _BLACKWELL),
    Restriction("ldmatrix of bytes", r"ldmatrix.*\.b8", _BLACKWELL),
    Restriction("a 256-bit access", r"(ld|st)\..*(v8\..*[bsuf]32|v4\..*[bsuf]64)", _BLACKWELL),
    Restriction("TMA for a CTA pair", _TMA + r".*\.cta_group", _SM100),
    Restriction("scatter4", _TMA + r".*\.tile::scatter4", _SM100),
    Restriction("gather4", _TMA + r".*\.tile::gather4", _BLACKWELL),
    Restriction("gather4 to shared::cluster", _TMA + r"(?=.*\.tile::gather4).*\.shared::cluster", _SM100),
    Restriction("a prefetch by gather4", r"cp\.async\.bulk\.prefetch.*\.tile::gather4", _SM100),
    # The ISA allows these two, but sm_120 has no such hardware: the assembler calls a routine in their place.
    Restriction("TMA multicast", _TMA + r".*\.multicast", _HOPPER + _SM100, verdict=_CALL),
    Restriction("TMA to shared::cluster", _TMA + r".*\.shared::cluster", _HOPPER + _SM100, verdict=_CALL),
]
_MISSING = {target: [each for each in RESTRICTIONS if target not in each.targets] for target in SM_LIMITS}


def check_instruction(statement: Statement, target: str) -> None:
    for restriction in _MISSING[target]:
        if restriction.covers(statement):
            raise Fault("target", f"{restriction.what} {restriction.verdict} {target}")
