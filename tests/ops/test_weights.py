"""`pack` owns every weight, and `wrap` none."""

import pytest
import torch

import cute_kernels as ck
from cute_kernels.runtime.keys import tensors_in
from tests.helpers.accuracy import Random, same_bits
from tests.kernels.cases import Output, Prolog, as_linear, wrapped_prolog

MODES = [None, "int8", "blocks"]


def storages(*values):
    return {tensor.untyped_storage().data_ptr() for tensor in tensors_in(values)}


def prolog(mode):
    """In the layout and types that the kernels read, where a `pack` that spared copies would make none."""
    case = Prolog.random((3,)).quantised(mode, mode, smooth=True)
    return case.replace(weights=[as_linear(each) if each.ndim > 1 else each.float() for each in case.weights])


def output(mode):
    case = Output.random((3,)).quantised(mode, smooth=True)
    return Output(case.attention, as_linear(case.w_uv), as_linear(case.w_o), case.scales)


def wrap_arguments(mode=None):
    case = prolog(mode)
    w_dq, w_uq_qr, w_uk, w_dkv_kr, gamma_cq, gamma_ckv = case.weights
    given = {"w_dq_dkv_kr": as_linear(torch.cat((w_dq, w_dkv_kr), 1)), "w_uq_qr": w_uq_qr, "w_uk": w_uk}
    given |= {"gamma_cq": gamma_cq.bfloat16(), "gamma_ckv": gamma_ckv, **case.scales}
    if mode:
        parts = [given.pop(f"dequant_scale_{name}") for name in ("w_dq", "w_dkv_kr")]
        given["dequant_scale_w_dq_dkv_kr"] = torch.cat(parts, -1)
    return given


@pytest.mark.parametrize("mode", MODES)
def test_pack_shares_no_memory_with_what_it_was_given(mode):
    first, second = prolog(mode), output(mode)
    given = storages(*first.weights, *first.scales.values(), second.w_uv, second.w_o, *second.scales.values())
    assert not given & storages(ck.MlaPrologWeights.pack(*first.weights, **first.scales))
    assert not given & storages(ck.MlaOutputWeights.pack(second.w_uv, second.w_o, **second.scales))


@pytest.mark.parametrize("mode", MODES)
def test_wrap_holds_just_the_memory_that_it_was_given(mode):
    given, case = wrap_arguments(mode), output(mode)
    assert storages(ck.MlaPrologWeights.wrap(**given)) == storages(*given.values())
    w = ck.MlaOutputWeights.wrap(case.w_uv, case.w_o, **case.scales)
    assert storages(w) == storages(case.w_uv, case.w_o, *case.scales.values())


@pytest.mark.parametrize("mode", MODES)
def test_wrapped_weights_give_the_same_bits_on_the_reference(mode):
    first, second = prolog(mode), output(mode)
    assert all(map(same_bits, first.replace(wraps=True).run(), first.run()))
    w = ck.MlaOutputWeights.wrap(second.w_uv, second.w_o, **second.scales)
    assert same_bits(ck.mla_output(second.attention, w), second.run())


def test_an_update_in_place_reaches_all_of_wrapped_weights_and_none_of_packed_ones():
    case, given = prolog(None), wrap_arguments()

    def run(w):
        return ck.mla_prolog(case.x, w, case.cos, case.sin, case.slots, case.cache)

    packed, wrapped = ck.MlaPrologWeights.pack(*case.weights), ck.MlaPrologWeights.wrap(**given)
    before = run(packed)
    for index, weight in enumerate((*case.weights, *given.values())):
        weight.copy_(Random(index).normal(*weight.shape, std=0.05))
    down, *rest = given.values()
    updated = [down[:, :-576], *rest[:2], down[:, -576:], *rest[2:]]
    assert all(map(same_bits, run(packed), before))
    assert all(map(same_bits, run(wrapped), run(wrapped_prolog(updated, {}))))
    assert not any(map(same_bits, run(wrapped), before))


def shifted(vector):
    return torch.cat((vector[:1], vector))[1:]


@pytest.mark.parametrize(
    ("mode", "name", "spoil", "error", "message"),
    [
        ("int8", "w_uk", torch.Tensor.contiguous, ValueError, r"w_uk has strides.*w_uk\.mT\.contiguous\(\)\.mT"),
        (None, "w_uq_qr", torch.Tensor.contiguous, ValueError, "w_uq_qr has strides"),
        (None, "w_uq_qr", lambda w: as_linear(torch.cat((w, w[:1])))[:-1], ValueError, "w_uq_qr.*multiples of 8"),
        (None, "w_dq_dkv_kr", lambda w: w[:, :576], ValueError, r"it must be \[hidden, rank \+ 576\]"),
        (None, "gamma_cq", shifted, ValueError, "gamma_cq starts 2 bytes past"),
        (None, "gamma_ckv", lambda g: g[:1].expand(512), ValueError, "gamma_ckv has strides"),
        ("int8", "dequant_scale_w_uq_qr", lambda s: s[:1].expand(len(s)), ValueError, "scale_w_uq_qr has strides"),
        ("int8", "dequant_scale_w_dq_dkv_kr", lambda s: None, TypeError, "needs dequant_scale_w_dq_dkv_kr"),
        ("int8", "smooth_scales_cq", torch.Tensor.bfloat16, TypeError, "smooth_scales_cq has dtype"),
    ],
)
def test_wrap_refuses_what_the_kernels_cannot_read_in_place(mode, name, spoil, error, message):
    given = wrap_arguments(mode)
    with pytest.raises(error, match=message):
        ck.MlaPrologWeights.wrap(**given | {name: spoil(given[name])})


def test_weights_that_the_first_release_saved_still_load():
    """Pickle makes a bare object, and hands it the fields that were saved."""
    case = prolog(None)
    packed = ck.MlaPrologWeights.pack(*case.weights)
    saved = {name: value for name, value in vars(packed).items() if name not in ("scale_rows", "has_ue8m0_scales")}
    column_scale = torch.nn.functional.pad(packed.gamma_cq / 4, (0, 576), value=1.0)
    loaded = object.__new__(ck.MlaPrologWeights)
    loaded.__setstate__(saved | {"gamma_cq": None, "column_scale": column_scale, "gain": 4.0})
    assert vars(loaded).keys() == vars(packed).keys() and same_bits(loaded.gamma_cq, packed.gamma_cq)
