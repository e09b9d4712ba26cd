"""Ways to look at what a call compiles and launches."""

import itertools

import pytest

import ptxcheck
from cute_kernels.runtime.executor import Rehearsal, intercepting
from cute_kernels.runtime.target import Target
from tests.kernels.cases import GPU

ONLY_IN_PTXCHECK = pytest.mark.skipif(bool(GPU), reason="it looks at ptxcheck's record of the launches")
PREFILL_KERNEL = pytest.mark.needs_tcgen05("it is about the prefill kernel itself")
_APART = {  # only tcgen05 shares these launches
    "mla_prolog_down_beside_linear": ["mla_prolog_down"],
    "mla_prolog_up_beside_linear": ["mla_prolog_up", "linear", "linear"],
}


def kernels_of(call, rehearses=True, sms=148):
    """Every kernel that a GPU would compile for a first call, or only those that it launches, by their keys."""
    seen = {}
    executor = Rehearsal(Target("sm_100a", sms), lambda *key: seen.update({repr(key): key[0]}))
    if not rehearses:
        executor.rehearse = lambda variants: None
    with intercepting(executor):
        call()
    return seen


def captured(monkeypatch):
    """As in a CUDA graph, launches are kept and not run. Returns the function that replays them."""
    kept, prepare = [], ptxcheck.Session.prepare

    def keep(session, kernel, **arguments):
        start = prepare(session, kernel, **arguments)
        return lambda: kept.append(start)

    monkeypatch.setattr(ptxcheck.Session, "prepare", keep)
    return lambda: [start() for start in kept]


def weight_bytes_loaded(run):
    roles = (role for launch in run.launches for role in launch.roles.items())
    return sum(counts["global bytes loaded"] for name, counts in roles if "load_weight" in name)


def assert_weights_stream_across_launches(model):
    """Both kernels fit on an SM, and the second one's activations wait for the first but its weights do not."""
    first, second = model.samples
    assert second.residency.fits_beside(first.residency)
    waiting = " ".join(role for role, why in model.estimate().stalls[1].items() if "griddepcontrol" in str(why))
    assert "load_activations" in waiting and "load_weight" not in waiting


def as_launched_by(backend, names):
    """From the kernels that a B200 would launch. `mma.sync` has one for MLA, and one for both shares of a batch."""
    if backend == "sm100":
        return list(names)
    pairs = itertools.pairwise([None, *(each for name in names for each in _APART.get(name, [name]))])
    kept = (name for before, name in pairs if (before, name) != ("attention_decode", "attention_prefill"))
    return [{"attention_prefill": "attention_decode", "mla_wide": "mla_decode"}.get(name, name) for name in kept]
