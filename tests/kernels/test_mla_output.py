import pytest
import torch

from tests.accuracy import same_bits
from tests.kernels.cases import BF16, DEVICE, FP16, Output, poisoned

CASES = {
    "several items a CTA": ((70,), 1, {"heads": 3, "hidden": 392}),
    "splits of two and four": ((2, 9), 148, {"heads": 9, "hidden": 136, "dtype": FP16}),
    "several items a cluster": ((130,), 4, {"heads": 5, "value": 216, "hidden": 8}),
}


@pytest.mark.parametrize("leading, sms, options", CASES.values(), ids=CASES)
def test_matches_the_reference(kernels, seed, leading, sms, options):
    case = Output.random(leading, **options)
    with kernels(seed, sms):
        result = case.run()
    case.check(result)


@pytest.mark.parametrize(
    "leading, heads", [((), 1), ((0,), 2), ((2, 0), 2), ((1,), 128), ((33,), 7), ((300,), 1)], ids=str
)
def test_any_token_and_head_count(kernels, leading, heads):
    case = Output.random(leading, heads=heads, hidden=64)
    with kernels():
        result = case.run()
    case.check(result)


def test_small_integers_are_exact(kernels, seed):
    case = Output.random((5,), heads=8, dtype=FP16)
    attention, w_uv, w_o = (tensor.sign() * (tensor.abs() > tensor.std()) for tensor in vars(case).values())
    with kernels(seed):
        result = Output(attention, w_uv, w_o).run()
    values = torch.einsum("thc,hcd->thd", attention.double(), w_uv.double())
    assert torch.equal(result.double(), values.flatten(1) @ w_o.double())


def test_strided_views_give_the_same_bits(kernels):
    clean = Output.random((3, 2))
    heads_first = poisoned(2, 3, 3, 576, dtype=BF16).permute(1, 2, 0, 3)[:, 1:, :, 64:].copy_(clean.attention)
    weights = torch.nn.Linear(256, 256, dtype=BF16, device=DEVICE).weight
    weights.data.copy_(clean.w_o.T)
    with kernels():
        expected, result = clean.run(), Output(heads_first, clean.w_uv.mT.contiguous().mT, weights.T).run()
    assert same_bits(result, expected)
