"""A memoised call does what the first call would have done with the same arguments."""

import contextlib
import functools
import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import cute_kernels as ck
import ptxcheck
from cute_kernels.bench.calls import Batch
from cute_kernels.bench.inputs import Inputs
from cute_kernels.bench.layers import GqaLayer, MlaLayer
from cute_kernels.compat import flashinfer, flashmla, vllm
from cute_kernels.ops.backend import executor_for, find_executor
from cute_kernels.runtime import memory, plan
from cute_kernels.runtime.keys import tensors_in
from cute_kernels.runtime.launch import leaves, named_leaves
from cute_kernels.runtime.recorder import Recorder
from cute_kernels.runtime.replay import Plan
from cute_kernels.runtime.signature import to_numbers
from scripts.speed import drop_ins
from scripts.workloads import WORKLOADS
from tests.helpers.accuracy import Random, same_bits
from tests.kernels.cases import as_cases

OPERATORS = [name for name in ck.__all__ if hasattr(torch.ops.cute_kernels, name)]
OPERATOR_WORKLOADS = [each for each in WORKLOADS if each.calls_operators]


@pytest.fixture
def replays(monkeypatch):
    seen, replay = [], Plan.replay
    monkeypatch.setattr(Plan, "replay", lambda self, *rest: seen.append(self) or replay(self, *rest))
    return seen


def calls_of(workload, monkeypatch):
    calls = []
    with monkeypatch.context() as patch:
        for name in OPERATORS:
            patch.setattr(ck, name, functools.partial(lambda op, *a, **k: calls.append((op, a, k)), getattr(ck, name)))
        workload.call()
    assert calls
    return calls


def described(launches, call, result):
    """Each tensor is placed within the storage of an argument or a result, or else among the scratch memory."""
    known = [tensor.untyped_storage().data_ptr() for tensor in tensors_in((*call[1], *call[2].values(), result))]
    rows, scratch = [], []
    for kernel, arguments in launches:
        for name, leaf in named_leaves(arguments):
            if isinstance(leaf, torch.Tensor):
                storage = leaf.untyped_storage().data_ptr()
                place = (known.index(storage), leaf.storage_offset()) if storage in known else leaf.data_ptr() % 64
                scratch += [memory.span(leaf)] * (storage not in known)
                leaf = (leaf.dtype, leaf.shape, leaf.stride(), place if leaf.numel() else None)
            rows.append((kernel, name, leaf))
    overlaps = [
        [a.start - b.start if a.start < b.stop and b.start < a.stop else None for a in scratch] for b in scratch
    ]
    return rows, overlaps


@pytest.mark.parametrize("workload", as_cases(OPERATOR_WORKLOADS), ids=lambda workload: workload.name)
def test_a_replay_on_other_tensors_makes_the_same_launches(workload, launches, replays, monkeypatch):
    for pair in zip(calls_of(workload, monkeypatch), calls_of(workload, monkeypatch), strict=True):
        seen = []
        replays.clear()
        with ptxcheck.checking(sms=workload.sms):
            for call in pair:
                launches.clear()
                result = call[0](*call[1], **call[2])
                seen.append(described(launches, call, result))
        assert len(replays) == 1 and seen[0][0] and seen[0] == seen[1]


@pytest.mark.parametrize("workload", as_cases(OPERATOR_WORKLOADS), ids=lambda workload: workload.name)
def test_a_call_that_launches_does_nothing_else_but_allocate_and_take_views(workload, launches, monkeypatch):
    """A replay would leave anything else out."""
    others = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            others.extend([function] * (not function.is_view and function is not torch.ops.aten.empty.memory_format))
            return function(*args, **(kwargs or {}))

    monkeypatch.setattr(ptxcheck.Session, "empty", lambda _, shape, dtype: torch.empty(shape, dtype=dtype))
    for operator, args, kwargs in calls_of(workload, monkeypatch):
        with ptxcheck.checking(sms=workload.sms), Watch():
            operator.__wrapped__(*args, **kwargs)
    assert launches and not others


@pytest.mark.parametrize("name", drop_ins.calls())
def test_a_warm_drop_in_calls_no_operator_and_makes_the_launches_of_a_cold_one(name, launches, replays, monkeypatch):
    """The warm call has other tensors, other scales and other hints than the one that was recorded."""
    first, call = (drop_ins.calls()[name] for _ in range(2))
    changes = {"bmm1_scale": 0.3, "softmax_scale": 0.3, "sm_scale": 0.3, "max_seq_len": 77, "max_seqlen_k": 77}
    options = {key: changes.get(key, value) for key, value in call.keywords.items()}
    given = (None, call.args, {key: value for key, value in options.items() if isinstance(value, torch.Tensor)})
    with ptxcheck.checking():
        cold = described(launches, given, call(**options))
    with ptxcheck.checking():
        first()
        launches.clear()
        for module in (flashinfer, flashmla, vllm):
            for operator in set(OPERATORS) & set(vars(module)):
                monkeypatch.setattr(module, operator, None)
        result = call(**options)
    assert len(replays) == 1 and cold[0] and described(launches, given, result) == cold


def test_a_drop_in_that_must_compute_its_arguments_replays_its_operator(launches, replays, monkeypatch):
    recordings, run = [], Recorder.run
    monkeypatch.setattr(Recorder, "run", lambda *call: recordings.append(call) or run(*call))
    query, pool = torch.zeros(1, 2, 4, 576, dtype=torch.bfloat16), torch.zeros(2, 64, 576, dtype=torch.bfloat16)
    selected = torch.zeros(1, 2, 8, dtype=torch.int32)
    with ptxcheck.checking():
        for length in (3, 4, 5, 6):  # each token's count of keys follows from it
            lengths = torch.tensor([length], dtype=torch.int32)
            flashinfer.trtllm_batch_decode_with_kv_cache_mla(query, pool, None, 128, 512, 64, selected, lengths, 8, 8)
    counts = [leaf for leaf in leaves(launches[-1][1]) if isinstance(leaf, torch.Tensor) and leaf.numel() == 2]
    assert len(recordings) == len(replays) == 2 and [5, 6] in [each.flatten().tolist() for each in counts]


@pytest.mark.parametrize("name", ["prolog on one SM", "e4m3 decode"])
def test_a_replayed_kernel_gives_the_same_bits(name, replays):
    (workload,) = (workload for workload in WORKLOADS if workload.name == name)
    with ptxcheck.checking(sms=workload.sms):
        first, second = (tensors_in(workload.call()) for _ in range(2))
    assert len(replays) == 1 and all(map(same_bits, first, second))


def test_views_of_one_buffer_are_told_apart_when_they_move(replays):
    """The first call's tensors interleave, so its launch alone does not say which view came from which."""
    random = Random()
    both, lse = random.normal(5, 3, 3, 72), random.normal(2, 5, 3, dtype=torch.float32)
    pairs = [(both[:, :, 0], both[:, :, 1]), (both[:, :, 2], both[:, :, 0]), (both[:, :, 0], both[:, :, 0])]
    pairs.append((random.normal(5, 3, 3, 72)[:, :, 0], both[:, :, 0]))
    for a, b in pairs:
        with ptxcheck.checking():
            expected = ck.merge_states(a, lse[0], b, lse[1])[0]
        with ptxcheck.checking():
            ck.merge_states(both[:, :, 0], lse[0], both[:, :, 0], lse[1])
            assert same_bits(ck.merge_states(a, lse[0], b, lse[1])[0], expected)
    assert len(replays) == 1


def test_a_warm_call_still_refuses_what_a_cold_one_does(launches, replays):
    random = Random()
    q, k, out, shifted = (random.normal(size) for size in (512, 4096, 512, 520))
    q, k, out = q.view(1, 1, 4, 128), k.view(1, 32, 1, 128), out.view(1, 1, 4, 128)
    with ptxcheck.checking():
        assert all(ck.attention(q, k, k, causal=True, out=out) is out for _ in range(2)) and len(replays) == 1
        launches.clear()
        with pytest.raises(ValueError, match="out may overlap q"):
            ck.attention(q, k, k, causal=True, out=q)
        with pytest.raises(ValueError, match="aligned to 16 bytes"):
            ck.attention(shifted[1:513].view(q.shape), k, k, causal=True, out=out)
        with pytest.raises(TypeError, match="causal"):
            ck.attention(q, k, k, causal=1, out=out)
        with pytest.raises(TypeError, match="window"):
            ck.attention(q, k, k, causal=True, window=[3], out=out)
    assert not launches


def test_weights_that_get_other_memory_are_followed(launches, replays):
    call = GqaLayer(1, 1, hidden=128).glm_qkv(Inputs("cpu"), Batch(1))
    weight = call.arguments["w"].weight
    with ptxcheck.checking():
        for data in (weight.data, weight.clone(), weight.contiguous()):
            weight.data = data
            call()
            assert data.data_ptr() in to_numbers(launches[-1][1])[0]
    assert len(replays) == 1 and launches[-1][0] != launches[0][0]  # the last layout takes another kernel


def test_a_call_with_no_launch_is_not_memoised():
    q, k = Random().normal(1, 1, 4, 128), Random().normal(1, 0, 1, 128)
    with ptxcheck.checking():
        assert not any(ck.attention(q, k, k).any() for _ in range(2))


def test_a_full_table_keeps_most_of_its_plans_and_holds_no_tensor(launches, replays, monkeypatch):
    """The calls come round in turn, and are one more than fit."""
    monkeypatch.setattr(plan, "MAX_PLANS", 16)
    with ptxcheck.checking() as session:
        for tokens in [*range(1, 17)] * 3:
            out, lse = torch.zeros(tokens, 1, 8, dtype=torch.bfloat16), torch.zeros(tokens, 1)
            ck.merge_states(out, lse, out, lse)
            assert 0 < len(session.plans) <= 16
    assert len(replays) >= 16 and "tensor(" not in repr(session.plans)


MLA = MlaLayer(128, 128, 2, topk=8, page_size=16)
GQA = GqaLayer(2, 1, hidden=128, weights="int8", kv_scales="number")
ATTENTION_FLOATS = ("softmax_scale", "k_scale", "v_scale", "softcap")
MLA_FLOATS = ("softmax_scale", "q_scale", "out_scale")


@pytest.mark.parametrize("arch", ["sm_100a", "sm_90a"])
@pytest.mark.parametrize(
    ("recipe", "names", "options"),
    [
        (MLA.mla_prolog, ("q_scale",), {}),
        (MLA.mla_decode, MLA_FLOATS, {}),
        (MLA.mla_decode, MLA_FLOATS, {"kernel": "wide"}),
        (MLA.sparse_mla, MLA_FLOATS, {}),
        (MLA.selected_attention, ("softmax_scale",), {}),
        (GQA.attention, ATTENTION_FLOATS, {}),
        (GQA.attention, ATTENTION_FLOATS, {"kernel": "prefill"}),
        (GQA.append_kv, ("k_scale", "v_scale"), {}),
        (GQA.glm_qkv, ("k_scale", "v_scale"), {}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_one_plan_serves_any_floats_and_launches_what_a_first_call_would(
    recipe, names, options, arch, launches, replays
):
    call = recipe(Inputs("cpu"), Batch(2, keys=16)).with_arguments(**options)

    def floats_launched(layer):
        launches.clear()
        call.with_arguments(**{name: 0.3 + layer + 0.07 * index for index, name in enumerate(names)})()
        return [leaf for _, given in launches for leaf in leaves(given) if type(leaf) is float]

    with ptxcheck.checking(arch=arch):
        warm = [floats_launched(layer) for layer in range(3)]
    assert len(replays) == 2 and warm[1] != warm[2]
    with ptxcheck.checking(arch=arch) as session:
        session.plans = None
        assert warm == [floats_launched(layer) for layer in range(3)]


@pytest.mark.parametrize(
    ("formula", "plans"),
    [
        (lambda x: 1 / (x * x + 1) - abs(x) ** 0.5, 1),
        (lambda x: math.prod([x, 3.0], start=1.0) if isinstance(x, float) else 0.0, 1),
        (lambda x: x if x > 0 else -x, 2),
        (lambda x: min(x, 2.5), 2),
        (lambda x: 1 / x if x else 0.0, 2),
        (lambda x: math.exp(x), 5),
        (lambda x: float(x), 5),
        (lambda x: {0.0: 7.0}.get(x, 1.0), 5),
    ],
)
def test_whatever_a_launcher_does_with_a_float_a_replay_does_too(formula, plans, launches, replays):
    def probe(x, number):
        executor_for(x.device).prepare("kernel", x=x, number=formula(number))()

    call = plan.memoised(probe, (), ["x", "number"], find_executor)
    numbers = [2.0, -1.0, 0.0, 3.0, 4.5] * 2
    with ptxcheck.checking():
        for number in numbers:
            call(torch.zeros(4), number)
    assert [given["number"] for _, given in launches] == [formula(number) for number in numbers]
    assert len(replays) == len(numbers) - plans


@pytest.mark.parametrize(
    ("floats", "error", "message"),
    [
        ({"softmax_scale": math.nan}, ValueError, "softmax_scale is nan"),
        ({"softmax_scale": -math.inf}, ValueError, "softmax_scale is -inf"),
        ({"softcap": 0.0}, ValueError, "softcap is 0.0"),
        ({"softcap": -2.0}, ValueError, "softcap is -2.0"),
        ({"max_seqlen_q": 1.0}, TypeError, "max_seqlen_q is a float"),
    ],
)
def test_a_plan_does_not_let_a_bad_float_through(floats, error, message, launches):
    call = GQA.attention(Inputs("cpu"), Batch(2, keys=16)).with_arguments(softmax_scale=0.1, softcap=30.0)
    with ptxcheck.checking():
        call()
        with pytest.raises(error, match=message):
            call.with_arguments(**floats)()


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize(
    "effect",
    [lambda x, scratch: scratch.zero_(), lambda x, scratch: x.add_(1), lambda x, scratch: x[0].item()],
    ids=["fills scratch", "writes an argument", "reads a value"],
)
def test_a_call_that_runs_a_torch_operator_gets_no_plan(effect, mode, launches, replays):
    def probe(x):
        executor = executor_for(x.device)
        scratch = executor.empty((4,), torch.float32)
        effect(x, scratch)
        executor.prepare("kernel", x=x, scratch=scratch)()

    call = plan.memoised(probe, ("x",), ["x"], find_executor)
    with ptxcheck.checking(), mode():
        for _ in range(2):
            call(torch.zeros(4))
    assert len(launches) == 2 and not replays


def test_calls_are_replayed_in_inference_mode(launches, replays):
    """There a watch sees operators such as `flatten` before torch has turned them into views."""
    recipes = [*MLA.recipes(), MLA.selected_attention, *GQA.recipes()]
    with torch.inference_mode():
        for call in [recipe(Inputs("cpu"), Batch(2, keys=16)) for recipe in recipes]:
            with ptxcheck.checking():
                call()
                call()
    assert len(replays) == len(recipes)


def test_one_call_rehearses_for_every_batch_size(launches, monkeypatch):
    rehearsals, random = [], Random()
    monkeypatch.setattr(ptxcheck.Session, "rehearse", lambda _, variants: rehearsals.append(variants))

    def probe(x, longest):
        executor = executor_for(x.device)
        executor.rehearse(lambda dry: None)
        executor.prepare("kernel", x=x)()

    call = plan.memoised(probe, (), ["x", "longest"], find_executor)
    with ptxcheck.checking():
        for shape in ((1, 8), (5, 8), (300, 8), (5, 16)):
            call(random.normal(*shape), shape[0])
    assert len(launches) == 4 and len(rehearsals) == 2
