"""Every pair of option values meets in some case, for each operator."""

import itertools
from random import Random

import pytest

from tests.kernels.cases import BF16, FP16, Output, Prolog
from tests.kernels.mla_cases import FP8, PLAIN, SCALED

pytestmark = pytest.mark.full


def pairwise(**options):
    """Greedily picks the combination that covers the most pairs not yet seen."""
    combinations = list(itertools.product(*([(name, value) for value in values] for name, values in options.items())))
    Random(0).shuffle(combinations)
    pairs = {combination: set(itertools.combinations(combination, 2)) for combination in combinations}
    unseen, chosen = set().union(*pairs.values()), []
    while unseen:
        chosen.append(max(combinations, key=lambda combination: len(pairs[combination] & unseen)))
        unseen -= pairs[chosen[-1]]
    names = ["-".join(str(value).removeprefix("torch.") for _, value in each) for each in chosen]
    return pytest.mark.parametrize(list(options), [[value for _, value in each] for each in chosen], ids=names)


@pairwise(
    kernel=("narrow", "wide"),
    path=(SCALED, PLAIN, FP8),
    heads=(1, 16, 40),
    tokens=(1, 3),
    page=(16, 64, 256),
    sms=(2, 148),
)
def test_decode(kernels, kernel, path, heads, tokens, page, sms):
    case = path.replace(kernel=kernel, page=page).random([290, 2, 0], heads=heads, tokens=tokens)
    with kernels(sms=sms):
        results = case.run()
    case.check(*results)


# Each of these costs up to four compilations, so the prolog has a table where the output has every pair.
PROLOGS = [
    # down, up, smooth, tokens, dtype, nope, sms, arch
    ("int8", None, False, 5, FP16, 192, 28, "sm_100a"),
    (None, "int8", False, 11, BF16, 128, 8, "sm_100a"),
    ("int8", "int8", True, 300, BF16, 128, 3, "sm_100a"),
    ("int8", "int8", False, 40, BF16, 128, 28, "sm_100a"),
    ("e4m3", "e4m3", False, 140, FP16, 192, 2, "sm_100a"),
    ("e4m3", "e4m3", True, 1, FP16, 64, 2, "sm_100a"),
    ("e4m3", "blocks", False, 33, BF16, 128, 2, "sm_100a"),
    ("blocks", "e4m3", False, 300, FP16, 256, 3, "sm_100a"),
    ("int8", "int8", True, 11, BF16, 128, 28, "sm_103a"),
    ("int8", "int8", False, 33, FP16, 192, 2, "sm_103a"),
    (None, None, False, 5, BF16, 128, 28, "sm_103a"),
]


@pytest.mark.parametrize("down, up, smooth, tokens, dtype, nope, sms, arch", PROLOGS, ids=str)
def test_prolog(kernels, down, up, smooth, tokens, dtype, nope, sms):
    sizes = {"hidden": 1040, "rank": 1088} if sms > 3 else {"hidden": 272, "rank": 192}
    case = Prolog.random((tokens,), dtype=dtype, nope=nope, format="auto", **sizes).quantised(down, up, smooth)
    with kernels(tokens, sms):
        results = case.run()
    case.check(*results)


@pairwise(
    mode=(None, "int8", "e4m3", "blocks"),
    tokens=(5, 32, 70, 140),
    dtype=(FP16, BF16),
    smooth=(False, True),
    value=(128, 256),
    sms=(1, 8),
    arch=("sm_100a", "sm_103a"),
)
def test_output(kernels, mode, tokens, dtype, smooth, value, sms, arch):
    case = Output.random((tokens,), heads=7, value=value, hidden=208, dtype=dtype).quantised(mode, smooth)
    with kernels(tokens, sms):
        result = case.run()
    case.check(result)
