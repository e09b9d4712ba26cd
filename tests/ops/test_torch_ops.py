"""The operators under `torch.ops.cute_kernels` and `torch.compile`."""

import dataclasses

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import cute_kernels as ck
import ptxcheck
from cute_kernels.bench.calls import Batch, Call
from cute_kernels.bench.inputs import Inputs
from cute_kernels.bench.layers import GqaLayer, MlaLayer
from cute_kernels.runtime.keys import tensors_in
from cute_kernels.runtime.signature import to_numbers
from tests.helpers.accuracy import same_bits
from tests.kernels.cases import as_cases
from tests.runtime.test_plans import OPERATOR_WORKLOADS, OPERATORS, calls_of

MLA, GQA = (
    MlaLayer(128, 128, 2, topk=8, index_heads=2, page_size=16),
    GqaLayer(2, 1, hidden=128, weights="int8", kv_scales="token"),
)
FP8 = dataclasses.replace(MLA, weights="fp8-blocks", cache="fp8", fp8_query=True)
RECIPES = [*MLA.recipes(), MLA.selected_attention, *GQA.recipes()]
VARIANTS = [*FP8.recipes(), dataclasses.replace(GQA, kv_scales="number", cache="int8", sinks=True).attention]
TAKE_OUT = [MLA.mla_decode, MLA.sparse_mla, MLA.selected_attention, GQA.attention, GQA.merge_states]
TAKE_OUT += [next(recipe for recipe in RECIPES if recipe.__name__ == "select_keys")]
TAKE_OUT += [MLA.mla_decode_output, MLA.sparse_mla_output, MLA.mla_layer]


def make(recipe, requests=3, into=False):
    call = recipe(Inputs("cpu"), Batch(requests, keys=16))
    if into:
        return Call(call.operator, call.arguments | {"out": torch.zeros_like(tensors_in(call())[0])})
    return call


def cases(default, full=()):
    rows = [(*row, ()) for row in default] + [(*row, pytest.mark.full) for row in full]
    return [pytest.param(recipe, into, id=recipe.__name__ + ".into" * into, marks=mark) for recipe, into, mark in rows]


EVERY = [(recipe, False) for recipe in (*RECIPES, *VARIANTS)] + [(recipe, True) for recipe in TAKE_OUT]


class PassThrough(TorchDispatchMode):
    """Under any mode, a public function goes through the dispatcher."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.last = (function, args)
        return function(*args, **(kwargs or {}))


def dispatched(call):
    """The overload and the flat arguments that a tracer sees."""
    with PassThrough() as mode:
        call()
    return mode.last


def state(call, result):
    return [each.flatten() for each in (*tensors_in(result), *tensors_in(tuple(call.arguments.values())))]


def test_every_public_operator_is_registered():
    helpers = {"nvfp4_views", "quantise_weight", "supports", "weight_from_nz"}
    functions = {name for name in ck.__all__ if name.islower() and callable(getattr(ck, name))} - helpers
    assert functions == set(torch.ops.cute_kernels) == set(OPERATORS) == {recipe.__name__ for recipe in RECIPES}


@pytest.mark.parametrize(("recipe", "into"), cases(EVERY))
def test_the_dispatcher_gives_the_same_bits_and_its_schema_names_what_is_written(recipe, into, monkeypatch):
    monkeypatch.setattr(
        torch, "allclose", lambda a, b, **_: same_bits(a.flatten(), b.flatten())
    )  # how opcheck looks for a write; torch's own takes no FP8
    eager, traced = make(recipe, into=into), make(recipe, into=into)
    function, args = dispatched(make(recipe, into=into))
    torch.library.opcheck(function, args, test_utils=("test_schema", "test_autograd_registration", "test_faketensor"))
    with PassThrough():
        result = traced()
    assert all(same_bits(*pair) for pair in zip(state(traced, result), state(eager, eager()), strict=True))


@pytest.mark.parametrize(("recipe", "into"), cases([(MLA.mla_prolog, False)], EVERY[1:]))
def test_opcheck_with_dynamic_shapes(recipe, into):
    torch.library.opcheck(*dispatched(make(recipe, into=into)), test_utils="test_aot_dispatch_dynamic")


@pytest.mark.parametrize(("recipe", "into"), cases([(GQA.attention, True)], EVERY))
def test_each_function_compiles_into_one_graph_for_any_token_count(recipe, into, request):
    backend = "inductor" if request.node.get_closest_marker("full") else "aot_eager"
    torch._dynamo.reset()
    counter, operator = CompileCounterWithBackend(backend), make(recipe).operator
    compiled = torch.compile(lambda **given: operator(**given), fullgraph=True, dynamic=True, backend=counter)
    frames = []
    for requests in (3, 5, 7):
        call, expected = make(recipe, requests, into), make(recipe, requests, into)
        pairs = zip(state(call, compiled(**call.arguments)), state(expected, expected()), strict=True)
        assert all(same_bits(*pair) for pair in pairs)
        frames.append(counter.frame_count)
    assert frames[0] == frames[-1]


def step(x, w, cos, sin, slots, pool, block_table, seq_lens, output):
    cache = ck.MlaCache.wrap(pool, "fp8_ds_mla") if isinstance(pool, torch.Tensor) else pool
    q_nope, q_rope, _ = ck.mla_prolog(x * 2, w, cos, sin, slots, cache)
    return ck.mla_output(ck.mla_decode(q_nope, q_rope, cache, block_table, seq_lens, softmax_scale=0.1), output) + x


@pytest.mark.parametrize(
    ("backend", "wraps"),
    [("aot_eager", True), *(pytest.param("inductor", wraps, marks=pytest.mark.full) for wraps in (True, False))],
)
def test_a_compiled_step_launches_its_kernels_on_the_callers_own_pool(backend, wraps, launches):
    """aot_eager writes to a copy and copies that back. Inductor must not, as a pool is gigabytes."""
    torch._dynamo.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend=backend)
    for requests in (3, 5):
        x, w, cos, sin, slots, cache = make(MLA.mla_prolog, requests).arguments.values()
        table, lengths = map(make(MLA.mla_decode, requests).arguments.get, ("block_table", "seq_lens"))
        x = x.clone()  # or dynamo would take its flat base's size, which happens to be a weight's, for a law
        arguments = (x, w, cos, sin, slots, cache.pool if wraps else cache, table, lengths)
        names = []
        for function in (step, compiled):
            launches.clear()
            with ptxcheck.checking(), torch._dynamo.config.patch(error_on_recompile=True):
                function(*arguments, make(MLA.mla_output).arguments["w"])
            names.append([kernel.name for kernel, _ in launches])
        assert names[0] == names[1] and {"mla_prolog_up", "mla_decode", "linear"} <= set(names[1])
        if backend == "inductor":
            users = [kernel.name for kernel, given in launches if cache.pool.data_ptr() in to_numbers(given)[0]]
            assert users == ["mla_prolog_up", "mla_decode"]


@pytest.mark.parametrize("workload", as_cases(OPERATOR_WORKLOADS), ids=lambda workload: workload.name)
def test_fake_results_are_shaped_as_the_kernels_are(workload, launches, monkeypatch):
    for operator, args, kwargs in calls_of(workload, monkeypatch):
        with ptxcheck.checking(sms=workload.sms):
            real = operator(*args, **kwargs)
        with FakeTensorMode(allow_non_fake_inputs=True):
            fake = operator(*args, **kwargs)
        layouts = [
            [(t.shape, t.stride(), t.dtype) for t in tree_leaves(each) if t is not None] for each in (real, fake)
        ]
        assert layouts[0] == layouts[1]


@pytest.mark.parametrize("layout", ["PA_BSND", "PA_NZ"])
@pytest.mark.parametrize("scale", [None, 0.5, torch.full((512,), 0.5)], ids=["none", "scalar", "channel"])
def test_any_cache_survives_the_dispatcher(layout, scale):
    rope_scale = 0.25 if isinstance(scale, torch.Tensor) else None
    caches = [ck.MlaCache.allocate(3, 16, "int8", scale=scale, rope_scale=rope_scale, layout=layout) for _ in range(2)]
    rows = {name: value for name, value in make(MLA.append_mla).arguments.items() if name != "cache"}
    ck.append_mla(**rows, cache=caches[0])
    with PassThrough():
        ck.append_mla(**rows, cache=caches[1])
    assert caches[0].latent.any() and all(same_bits(*(getattr(c, part) for c in caches)) for part in ("latent", "rope"))


def test_results_need_no_gradient_and_bad_arguments_are_refused_by_name():
    call = make(GQA.merge_states)
    call.arguments["out_a"].requires_grad_()
    assert not any(result.requires_grad for result in torch.ops.cute_kernels.merge_states(**call.arguments))
    with pytest.raises(TypeError, match="lse_b has dtype"):
        torch.ops.cute_kernels.merge_states(**call.arguments | {"lse_b": call.arguments["lse_b"].half()})
    with PassThrough(), pytest.raises(TypeError, match="merge_states lacks an argument, or was given one"):
        ck.merge_states(**call.arguments, output=None)
