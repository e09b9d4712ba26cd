"""`ck.supports` answers as the call itself would, and compiles, launches and writes nothing."""

from dataclasses import replace

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

import cute_kernels as ck
import ptxcheck
from cute_kernels.bench.calls import Batch
from cute_kernels.bench.inputs import Inputs
from cute_kernels.bench.layers import GqaLayer, MlaLayer
from cute_kernels.ops.arguments import tensors_of
from cute_kernels.ops.registry import OPERATORS

MLA = MlaLayer(hidden=256, rank=128, heads=2, topk=64, index_heads=2)
GQA = GqaLayer(2, 1, hidden=256, weights="int8")
RECIPES = {recipe.__name__: recipe for recipe in (*MLA.recipes(), MLA.selected_attention, *GQA.recipes())}
BATCH = Batch(2, keys=64)


def ask(call):
    return ck.supports(call.operator, **call.arguments)


def contents(call):
    tensors = [each.tensor for each in tensors_of(call.arguments, ())]
    return [tensor.flatten().contiguous().view(torch.uint8).clone() for tensor in tensors]


def test_every_operator_is_tried_here():
    assert set(RECIPES) == {operator.__name__ for operator in OPERATORS}


@pytest.mark.parametrize("name", RECIPES)
def test_a_good_call_is_accepted_and_nothing_happens(name, monkeypatch):
    call = RECIPES[name](Inputs("cpu"), BATCH)
    before = contents(call)
    monkeypatch.setattr(ptxcheck.Session, "prepare", lambda *_, **__: pytest.fail("it was compiled"))
    assert ask(call) is None  # of the reference
    with ptxcheck.checking():
        assert ask(call) is None  # of the kernels
    assert all(map(torch.equal, before, contents(call)))


def test_a_call_without_keys_is_accepted_and_its_output_is_not_cleared():
    q, out = torch.ones(2, 1, 1, 2, 64, dtype=torch.bfloat16)
    k = torch.empty(1, 0, 1, 64, dtype=torch.bfloat16)
    with ptxcheck.checking():
        assert ck.supports(ck.attention, q, k, k, out=out) is None
    assert out.eq(1).all()


BEYOND_THE_KERNELS = {
    "fp32": (replace(MLA, dtype=torch.float32).mla_decode, "float32"),
    "a head size": (replace(GQA, head_dim=528).attention, "528 channels"),
    "a page size": (replace(GQA, page_size=24).attention, "pages of 24 rows"),
    "a head's non-rotary size": (replace(MLA, nope=32).mla_prolog, "32 non-rotary channels"),
    "fp16 GLM": (replace(GQA, dtype=torch.float16).glm_qkv, "bfloat16"),
}


@pytest.mark.parametrize("arch", ["sm_100a", "sm_90a"])
@pytest.mark.parametrize("case", BEYOND_THE_KERNELS)
def test_the_reason_is_the_error_that_the_call_raises(case, arch):
    recipe, cause = BEYOND_THE_KERNELS[case]
    call = recipe(Inputs("cpu"), BATCH)
    assert ask(call) is None  # the reference takes it
    with ptxcheck.checking(arch=arch):
        reason = ask(call)
        with pytest.raises((TypeError, ValueError), match=cause) as raised:
            call()
    assert reason == str(raised.value)


def test_meta_tensors_stand_for_a_gpu():
    assert ask(GQA.attention(Inputs("meta"), BATCH)) is None
    assert "pages of 24 rows" in ask(replace(GQA, page_size=24).attention(Inputs("meta"), BATCH))


def test_a_bad_argument_is_a_reason_and_calls_run_again_afterwards():
    call = MLA.mla_decode(Inputs("cpu"), BATCH)
    assert "seq_lens has dtype" in ask(call.with_arguments(seq_lens=torch.ones(2)))
    assert "no_such_option" in ask(call.with_arguments(no_such_option=1))
    assert call().isfinite().all()


def test_a_dispatch_mode_does_not_hide_the_checks():
    call = MLA.mla_decode(Inputs("meta"), BATCH)
    with FlopCounterMode(display=False):
        assert ask(call) is None
        assert "seq_lens has dtype" in ask(call.with_arguments(seq_lens=torch.ones(2)))


def test_fake_tensors_get_no_answer():
    with FakeTensorMode(), pytest.raises(TypeError, match="it needs plain tensors"):
        ck.supports(ck.attention, *torch.ones(3, 1, 1, 1, 64))


def test_only_operators_can_be_asked_about():
    with pytest.raises(TypeError, match=r"it must be one of the functions .*mla_decode"):
        ck.supports(ck.quantise_weight, torch.ones(2, 2), torch.int8)
