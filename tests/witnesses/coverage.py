"""The coverage gate: which instruction forms have neither a witness nor a listed source."""

import functools
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path

TABLE = Path(__file__).with_name("witnessed.toml")
EXCEPTIONS = Path(__file__).with_name("unwitnessed.toml")

_GATED = re.compile(
    r"(cp|st\.async|tcgen05|mma|ldmatrix|stmatrix)\b"
    r"|(mbarrier|bar|barrier|fence|griddepcontrol|setmaxnreg|elect|shfl|redux|vote)\b"
    r"|((add|sub|mul|fma)\.rn|max\.NaN)\.f32$"  # what stands in for the instructions that Hopper lacks
)
_PREFETCH = "cp.async.bulk.prefetch.tensor"
# Spellings that the ISA defines as one instruction.
_SYNONYMS = [
    (r"\.shared(?=\.|$)", ".shared::cta"),
    (r"^(bar|barrier)\.cta\.", r"\1."),
    (r"^bar\.(sync|arrive)$", r"barrier.\1.aligned"),
    (r"^bar\.(red\.\w+)", r"barrier.\1.aligned"),
]
# Modifiers that the ISA gives as defaults, by the instruction that they belong to.
_DEFAULTS = {
    "barrier.cluster.arrive": {"release"},
    "barrier.cluster.wait": {"acquire"},
    "cp.async.bulk.tensor": {"tile", "cta_group::1"},
    "mbarrier.arrive": {"release", "cta"},
    "mbarrier.expect_tx": {"relaxed", "cta"},
    "mbarrier.test_wait": {"acquire", "cta"},
    "mbarrier.try_wait": {"acquire", "cta"},
    "st.async": {"weak"},
    "tcgen05.mma": {"collector::a::discard", "scale_vec::1X", "block32"},
}


@functools.cache
def normalise(form: str) -> str:
    opcode, space, mode = form.partition(" ")
    if opcode.startswith(_PREFETCH):  # it moves no data that a rank or a swizzle could misplace
        return _PREFETCH
    for pattern, replacement in _SYNONYMS:
        opcode = re.sub(pattern, replacement, opcode)
    defaults = next((words for name, words in _DEFAULTS.items() if opcode.startswith(name)), ())
    return ".".join(word for word in opcode.split(".") if word not in defaults) + space + mode


def gated(forms: Iterable[str]) -> set[str]:
    """Those of the forms that need a witness, each in its one spelling."""
    return {normalise(form) for form in forms if _GATED.match(form)}


@functools.cache
def witnessed() -> dict[str, str]:
    """Each form's witness, by name."""
    return {form: name for name, forms in tomllib.loads(TABLE.read_text()).items() for form in forms}


@functools.cache
def excepted() -> dict[str, str]:
    """The forms without a witness, each with the public code that relies on it."""
    return {form: entry["relied_on_by"] for form, entry in tomllib.loads(EXCEPTIONS.read_text()).items()}


def uncovered(forms: Iterable[str]) -> set[str]:
    return {form for form in gated(forms) if form not in witnessed() and form not in excepted()}
