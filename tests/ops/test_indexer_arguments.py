"""The indexer's operators refuse a bad argument by name, and write nothing."""

import pytest
import torch

import cute_kernels as ck
import ptxcheck
from cute_kernels.bench.calls import Batch
from cute_kernels.bench.inputs import Inputs
from cute_kernels.bench.layers import Indexer
from tests.helpers.spoilers import every_other, meta, shifted, zeros

INDEXER = Indexer(128, 64, heads=2, topk=8, page_size=16)
PROLOG, SELECT, SCORE = INDEXER.recipes()


def shifted_pool(keys):
    return ck.IndexCache.wrap(shifted(keys.pool), keys.format)


@pytest.mark.parametrize(
    ("recipe", "name", "spoil", "message"),
    [
        (PROLOG, "x", lambda x: x.half(), "x has dtype torch.float16"),
        (PROLOG, "x", every_other, "x has strides"),
        (PROLOG, "cq", lambda cq: cq[:1], r"cq has shape .* \[2, 1, 64\]"),
        (PROLOG, "cos", lambda cos: cos[..., :48], "cos has shape"),
        (PROLOG, "slots", lambda slots: slots.float(), "slots has dtype"),
        (PROLOG, "slots", meta, "slots is on meta"),
        (PROLOG, "w", vars, "w is a dict; it must be a IndexWeights"),
        (PROLOG, "keys", lambda keys: keys.pool, "keys is a Tensor"),
        (PROLOG, "keys", lambda keys: ck.IndexCache.wrap(keys.pool[:1].expand(2, -1, -1), "fp8"), "it is written"),
        (PROLOG, "keys", shifted_pool, "keys.pool starts 1 bytes past"),
        (SELECT, "keys", shifted_pool, "keys.pool starts 1 bytes past"),
        (SELECT, "q", lambda q: q[0], r"q has shape .* \[batch, tokens, heads, 128\]"),
        (SELECT, "q", lambda q: q[:, :, :0], "it must have a head or more"),
        (SELECT, "q", shifted, "q starts 2 bytes past"),
        (SELECT, "weights", lambda weights: weights[..., :1], r"weights has shape .* \[2, 1, 2\]"),
        (SELECT, "block_table", lambda table: table[:1], "block_table has shape"),
        (SELECT, "block_table", lambda table: table[:, :1].expand(2, 2**26 + 1), "pass a narrower block table"),
        (SELECT, "seq_lens", lambda lengths: lengths.float(), "seq_lens has dtype"),
        (SELECT, "topk", lambda _: 0, "topk is 0"),
        (SELECT, "topk", lambda _: 8.0, "topk is a float"),
        (SELECT, "topk", lambda _: 2049, "topk is 2049; the kernels take at most 2048"),
        (SELECT, "out", lambda _: zeros(2, 1, 16, dtype=torch.int32)[..., :8], "out has strides"),
        (SELECT, "out", lambda _: zeros(2, 1, 8, dtype=torch.int64), "out has dtype"),
        (SCORE, "q", lambda q: q.view(torch.uint8), r"q has shape .* 64\]"),
        (SCORE, "q", lambda q: q.view(torch.uint8)[..., :64], "it needs q_scales"),
        (SCORE, "q", shifted, "q starts 1 bytes past"),
        (SCORE, "q_scales", lambda _: zeros(2, 1, 2, 1, dtype=torch.uint8), "q_scales has shape"),
        (SCORE, "lengths", lambda lengths: lengths[:, 0], "lengths has shape"),
        (SCORE, "scores", lambda scores: scores.half(), "scores has dtype"),
        (SCORE, "scores", lambda scores: scores[:1].expand(2, -1, -1), "it is written"),
        (SCORE, "requests", lambda _: zeros(3, dtype=torch.int32), "requests has shape"),
    ],
)
def test_a_bad_argument(recipe, name, spoil, message, launches):
    call = recipe(Inputs("cpu"), Batch(2, keys=32))
    with ptxcheck.checking(), pytest.raises((TypeError, ValueError), match=message):
        call.with_arguments(**{name: spoil(call.arguments.get(name))})()
    assert not launches


@pytest.mark.parametrize(
    ("pool", "format", "message"),
    [
        (zeros(2, 16, 132, dtype=torch.uint8), "auto", "format is 'auto'"),
        (zeros(2, 16, 132, dtype=torch.uint8), "mxfp4", r"it must be \[pages, page, 68\]"),
        (zeros(2, 16, 132), "fp8", "pool has dtype torch.bfloat16"),
        (zeros(2, 0, 132, dtype=torch.uint8), "fp8", "a page must hold a key"),
        (zeros(2, 16, 144, dtype=torch.uint8)[..., :132], "fp8", "each page must be contiguous"),
        (torch.empty(2**27, 16, 132, dtype=torch.uint8, device="meta"), "fp8", "an int32 can name"),
    ],
)
def test_a_bad_pool(pool, format, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ck.IndexCache.wrap(pool, format)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("w_q", zeros(64, 128), r"w_q has shape .* \[rank, 256\]"),
        ("w_k", zeros(128, 128, dtype=torch.float8_e4m3fn), "w_k has dtype"),
        ("w_w", zeros(128, 0), "one for each head"),
        ("beta", zeros(64), "beta has shape"),
        ("w_q", zeros(64, 256, dtype=torch.int8), "needs dequant_scale_w_q"),
    ],
)
def test_bad_weights(name, value, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ck.IndexWeights.pack(**INDEXER.index_weights(Inputs("cpu")) | {name: value})


def test_the_pool_that_is_written_may_overlap_nothing():
    call = PROLOG(Inputs("cpu"), Batch(2, keys=32))
    x = call.arguments["keys"].pool.flatten()[:512].view(torch.bfloat16).view(2, 1, 128)
    with pytest.raises(ValueError, match=r"keys\.pool may overlap x"):
        call.with_arguments(x=x)()
