"""The benchmark cases: their floors, their inputs, their PyTorch chains and their checks."""

from functools import partial

import pytest
import torch

from cute_kernels.bench.cases import CASES, WrongResult
from cute_kernels.bench.cases.attention import Attention
from cute_kernels.bench.cases.glm import GlmQkvProblem
from cute_kernels.bench.cases.indexer import SelectKeys
from cute_kernels.bench.cases.mla_decode import MlaDecode
from cute_kernels.bench.cases.mla_layer import MlaDecodeStep
from cute_kernels.bench.cases.mla_output import MlaOutput
from cute_kernels.bench.cases.mla_prolog import MlaProlog
from cute_kernels.bench.cases.sparse_mla import SelectedAttention, SparseMla
from cute_kernels.bench.cases.two_pools import TwoPools
from cute_kernels.reference.accuracy import BOUND

DECODE = partial(MlaDecode.random, batch=2, heads=8, keys=150)
GQA = partial(Attention.random, batch=2, keys=150, heads=4, kv_heads=2)
TINY = {
    "prolog": partial(MlaProlog.random, tokens=70, heads=2, hidden=256, rank=128),
    "int8 prolog": partial(MlaProlog.random, tokens=5, heads=2, hidden=256, rank=128, int8=True),
    "prolog in blocks": partial(MlaProlog.random, tokens=5, heads=2, hidden=256, rank=128, blocks=True),
    "output in blocks": partial(MlaOutput.random, tokens=5, heads=2, hidden=256, blocks=True),
    "int8 output": partial(MlaOutput.random, tokens=5, heads=2, hidden=256, int8=True),
    "output": partial(MlaOutput.random, tokens=5, heads=2, hidden=256),
    "layer": partial(MlaDecodeStep.random, batch=3, heads=2, keys=70, hidden=256, rank=128),
    "glm": partial(GlmQkvProblem.random, tokens=5, heads=2, hidden=256),
    "decode": DECODE,
    "decode of three tokens": partial(DECODE, tokens=3, keys=9),
    "decode in fp16": partial(DECODE, format="auto", dtype=torch.float16),
    "decode in e4m3": partial(DECODE, format="fp8", dtype=torch.float8_e4m3fn, page_size=32),
    "sparse": partial(SparseMla.random, tokens=3, heads=8, topk=70),
    "sparse in 4 bits": partial(SparseMla.random, tokens=3, heads=8, topk=70, format="nvfp4_ds_mla"),
    "two pools": partial(TwoPools.random, tokens=3, heads=8, window=20, topk=70),
    "selected": partial(SelectedAttention.random, batch=2, tokens=2, heads=8, topk=70),
    "gqa decode": partial(GQA, group=128),
    "gqa decode in 4 bits": partial(GQA, kv_dtype=torch.float4_e2m1fn_x2, interleaved_scales=True),
    "gqa decode in a window": partial(GQA, page_size=16, window=40),
    "gqa prefill": partial(GQA, tokens=20),
    "gqa prefill, causal": partial(GQA, tokens=150, value_dim=64, causal=True),
    "gqa prefill in e4m3": partial(GQA, tokens=20, dtype=torch.float8_e4m3fn),
    "gqa prefill in int8": partial(GQA, tokens=20, dim=256, kv_dtype=torch.int8, group=128),
    "gqa prefill, dense in bf16": partial(GQA, tokens=20, kv_dtype=torch.bfloat16, page_size=None),
}


@pytest.mark.parametrize("name", CASES)
def test_a_floor_follows_from_the_least_bytes_and_flops(name):
    case = CASES[name]
    stages = case.build("meta").stages
    floors = [max(each.least_bytes / 7.2e6, each.least_tensor_cycles * 8192 / 1.5e9) for each in stages]
    assert sum(floors) == pytest.approx(case.floor_us, rel=0.015)
    assert case.target_us is None or case.floor_us < case.target_us


@pytest.mark.parametrize("name", TINY)
def test_our_operator_passes_the_check(name):
    problem = TINY[name]("cpu")
    assert problem.check(problem.run()) < 1e-2


@pytest.mark.parametrize("name", TINY)
def test_the_unfused_chain_passes_the_check(name):
    problem = TINY[name]("cpu")
    # A second product in blocks rounds the first one's result to e4m3, so a last bit there can change a code.
    has_two = name in ("prolog in blocks", "layer")
    assert problem.check(problem.unfused()) < (BOUND[torch.float8_e4m3fn] if has_two else 1e-2)


@pytest.mark.parametrize("factor", [1.1, torch.nan])
@pytest.mark.parametrize("name", TINY)
def test_one_wrong_row_of_any_output_fails_the_check(name, factor):
    problem = TINY[name]("cpu")
    for index in range(len(problem.unfused())):
        outputs = problem.unfused()
        outputs[index][(-1,) * (outputs[index].ndim - 1)] *= factor
        with pytest.raises(WrongResult, match="1 rows"):
            problem.check(outputs)


def test_a_selection_passes_its_check_unless_a_key_is_wrong():
    problem = SelectKeys.random("cpu", batch=2, tokens=3, heads=4, keys=256, topk=20)
    slots, counts = problem.unfused()
    assert problem.check(problem.run()) == problem.check((slots, counts)) == 0
    slots[1, 2] = slots[1, 1]
    with pytest.raises(WrongResult, match="1 rows"):
        problem.check((slots, counts))


def test_a_prolog_that_leaves_the_cache_unwritten_fails_the_check():
    problem = TINY["prolog"]("cpu")
    outputs = problem.run()
    problem.poison()
    with pytest.raises(WrongResult, match="cached latent"):
        problem.check(outputs)


def test_a_pool_holds_only_the_pages_in_use_shuffled_and_all_different():
    problem = MlaDecode.random("cpu", batch=3, heads=1, keys=8192)
    pages = problem.block_table.flatten().tolist()
    assert pages != sorted(pages) == list(range(len(problem.pool)))
    assert len(problem.pool[:, 0].view(torch.uint8).unique(dim=0)) == len(pages)
    for part in problem.cache.read(torch.arange(3 * 8192)):
        assert ((part.std(-1) - 1).abs() < 0.5).all()
