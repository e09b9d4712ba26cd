"""The parsed form of a kernel."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Register:
    index: int
    bits: int  # 1 for a predicate
    name: str


@dataclass(frozen=True)
class Immediate:
    value: int | float  # a hexadecimal float is kept as its bits, in `FloatBits`


@dataclass(frozen=True)
class FloatBits:
    value: int
    bits: int


@dataclass(frozen=True)
class Special:
    name: str


@dataclass(frozen=True)
class Variable:
    """A kernel parameter or a shared array, which stands for its address in its own state space."""

    space: str
    address: int
    size: int


@dataclass
class Label:
    name: str
    targets: list[int] = field(default_factory=list)  # one statement, or several for `.branchtargets`


@dataclass(frozen=True)
class Negated:
    operand: "Operand"


@dataclass(frozen=True)
class Group:
    """`{a, b}` or `a|b`."""

    operands: tuple["Operand", ...]


@dataclass(frozen=True)
class Address:
    base: "Operand"
    offset: int = 0
    coordinates: tuple["Operand", ...] = ()


class Sink:
    """`_`."""


Operand = Register | Immediate | FloatBits | Special | Variable | Label | Negated | Group | Address | Sink


@dataclass(eq=False)
class Statement:
    opcode: str  # with its modifiers
    operands: list[Operand]
    guard: Operand | None
    line: int
    source: str = ""  # file:line, from `.loc`

    def __str__(self) -> str:
        return f"PTX line {self.line} ({self.opcode})" + (f", {self.source}" if self.source else "")


@dataclass
class Entry:
    name: str = ""
    target: str = ""
    params: list[Variable] = field(default_factory=list)
    directives: dict[str, list[int]] = field(default_factory=dict)  # such as "reqntid"
    registers: list[Register] = field(default_factory=list)
    statements: list[Statement] = field(default_factory=list)
