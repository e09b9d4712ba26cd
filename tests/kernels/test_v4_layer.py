"""`V4Attention` on the compiled kernels is transformers' `DeepseekV4Attention`, past the window and past topk.

tests/integration/test_v4_layer.py has the other cases, and shows how far a wrong layer would miss.
"""

import pytest
import torch

from tests.helpers.accuracy import BOUND, Random, assert_rows_within
from tests.helpers.v4_models import HIDDEN, V4Model, assert_best_were_chosen, serve, spoil
from tests.kernels.audit import NoHostReads
from tests.kernels.cases import BF16, DEVICE, also

FP16, E4M3 = torch.float16, torch.float8_e4m3fn
# A model's changed fields, and the tokens that two requests bring in each step.
SMALL = ({"sliding_window": 8, "compress_rate_hca": 8}, [(18, 2), (1, 1), (1, 1)])
PUBLISHED = ({}, [(200, 2), (55, 5), (1, 1), (1, 1)])


def served(layer, schedule, format, **options):
    layer.allocate_cache(6, 128, format, requests=2, **options)
    device, dtype = layer.weights.device, layer.weights.dtype
    spoil(layer.cache)
    lengths = map(sum, zip(*schedule, strict=True))
    requests = [Random(seed).normal(length, HIDDEN).to(device, dtype) for seed, length in enumerate(lengths)]
    return list(zip(requests, *serve(layer, requests, schedule), strict=True))


def assert_launched(report, ratio):
    if report:  # CUDA tensors have no reference to fall back on
        expected = {"append_mla", "mla_decode", *(("index_scores", "select_keys") if ratio == 4 else ())}
        assert {launch.kernel for launch in report.launches} - {"merge_splits"} == expected


@pytest.mark.parametrize(
    ("ratio", "sizes"), [also(0, SMALL), (4, SMALL), (128, SMALL), *(also(ratio, PUBLISHED) for ratio in (0, 4, 128))]
)
def test_a_prompt_and_decode_steps(kernels, ratio, sizes):
    model = V4Model(ratio, **sizes[0])
    layer = model.layer(dtype=FP16, device=DEVICE)
    with kernels(sms=2) as report, NoHostReads():
        results = served(layer, sizes[1], "auto")
    assert_launched(report, ratio)
    for x, y, chosen in results:
        assert_rows_within(y, model(x, chosen), BOUND[FP16])
        if ratio == 4:
            assert_best_were_chosen(model, chosen, ratio, BOUND[E4M3])


@pytest.mark.parametrize(
    ("ratio", "formats"),
    [
        (4, ("fp8_ds_v4",) * 2),
        also(128, ("fp8_ds_v4",) * 2),
        also(4, ("mxfp8_ds_v41", "nvfp4_ds_v41")),
        also(4, ("fp8",) * 2),
    ],
    ids=str,
)
def test_bf16_on_a_quantised_cache_gives_what_the_reference_does(kernels, ratio, formats):
    model = V4Model(ratio, **SMALL[0])
    layer = model.layer(dtype=BF16, device=DEVICE)
    expected = served(model.layer(dtype=BF16), SMALL[1], formats[0], compressed_format=formats[1])
    with kernels(sms=2) as report, NoHostReads():
        results = served(layer, SMALL[1], formats[0], compressed_format=formats[1])
    assert_launched(report, ratio)
    # A GPU's products round otherwise than the CPU's, and then some keys get another code.
    for (_, y, _), (_, wanted, _) in zip(results, expected, strict=True):
        assert_rows_within(y.cpu(), wanted, BOUND[BF16 if report else E4M3])


@pytest.mark.full
def test_a_padding_tokens_output_is_zeros_whatever_it_holds(kernels):
    layer = V4Model(4, **SMALL[0]).layer(dtype=BF16, device=DEVICE).allocate_cache(2, 64, requests=2)
    x = Random(0, BF16, DEVICE).normal(2, 5, HIDDEN)
    mask = torch.tensor([[0, 1, 1, 1, 1], [0] * 5], dtype=torch.bool, device=DEVICE)
    with kernels(sms=2):
        step = layer.plan(torch.tensor([[1], [0]], device=DEVICE), attention_mask=mask, tokens=5)
        y = layer(x.where(mask[..., None], torch.nan), step)
    assert not y[~mask].any() and y[mask].isfinite().all() and y[mask].any()
