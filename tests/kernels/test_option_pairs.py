"""Every pair of option values meets in some case, for each operator."""

import itertools
from random import Random

import pytest
import torch

from tests.kernels.cases import BF16, FP16, Decode, Output, Prolog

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
    dtype=(FP16, BF16),
    heads=(1, 16, 40),
    tokens=(1, 3),
    page=(16, 64, 256),
    rule=("pow2", "amax"),
    index=(torch.int32, torch.int64),
    sms=(1, 148),
)
def test_decode(kernels, dtype, heads, tokens, page, rule, index, sms):
    case = Decode.random([290, 2, 0], heads=heads, tokens=tokens, page=page, dtype=dtype, rule=rule)
    case = case.replace(table=case.table.to(index), lengths=case.lengths.to(index))
    with kernels(sms=sms):
        results = case.run()
    case.check(*results)


@pairwise(
    dtype=(FP16, BF16),
    tokens=(1, 17, 65),
    heads=(1, 5),
    cache=(("auto", "pow2"), ("fp8_ds_mla", "pow2"), ("fp8_ds_mla", "amax")),
    fp32_tables=(False, True),
    index=(torch.int32, torch.int64),
    sms=(3, 20, 148),
)
def test_prolog(kernels, dtype, tokens, heads, cache, fp32_tables, index, sms):
    case = Prolog.random((tokens,), hidden=1024, rank=64, heads=heads, dtype=dtype, format=cache[0], rule=cache[1])
    cos, sin = (table.float() if fp32_tables else table for table in (case.cos, case.sin))
    case = case.replace(cos=cos, sin=sin, slots=case.slots.to(index))
    with kernels(sms=sms):
        results = case.run()
    case.check(*results)


@pairwise(dtype=(FP16, BF16), tokens=(1, 17, 65), heads=(1, 9), value=(64, 128, 256), sms=(1, 4, 148))
def test_output(kernels, dtype, tokens, heads, value, sms):
    case = Output.random((tokens,), heads=heads, value=value, hidden=200, dtype=dtype)
    with kernels(sms=sms):
        result = case.run()
    case.check(result)
