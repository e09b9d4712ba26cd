"""With `batch_invariant=True`, a row's bits depend on its own query and on the keys that it sees, and no more."""

import pytest
import torch

from tests.helpers.accuracy import same_bits
from tests.kernels.attention_cases import BY_HEAD, BY_TOKEN, problem
from tests.kernels.cases import DEVICE, also, indices
from tests.kernels.mla_cases import FP8, SCALED, SPARSE


def last_token_alone(case, request, end, token):
    """The call that decodes one token of a ragged batch, when its request has `end` keys."""
    options = case.options
    return case.replace(
        q=case.q[token : token + 1],
        cu_seqlens_q=indices([0, 1]),
        block_table=options["block_table"][request : request + 1],
        seq_lens=indices([end]),
    )


@pytest.mark.parametrize("kernel", [None, "decode"])
@pytest.mark.parametrize("format", [BY_TOKEN, also(BY_HEAD)], ids=["by token", "by head"])
@pytest.mark.parametrize("window", [None, 333])
def test_a_token_has_the_same_bits_in_a_prompt_as_when_it_is_decoded(kernels, kernel, format, window):
    case = problem([40, 700, 9], [3, 60, 1], format, causal=True, window=window, pow2=False)
    case.q.mul_(torch.logspace(0, 1.3, 64, device=DEVICE).to(case.q.dtype)[:, None, None])  # so that rescales differ
    with kernels(sms=2):
        together = case.run(kernel=kernel, batch_invariant=True)
    case.check(*together)
    for token, sms in ((3, 148), (45, 6)):
        with kernels(sms=sms):
            alone = last_token_alone(case, 1, 700 - 62 + token, token).run(kernel=kernel, batch_invariant=True)
        assert all(same_bits(own[0], of_all[token]) for own, of_all in zip(alone, together, strict=True))


@pytest.mark.also_on("sm_90a")
def test_a_long_row_has_the_same_bits_when_its_neighbours_add_a_tile_at_each_end(kernels):
    """On `mma.sync`, stretches of the row sums end at keys 2,048 and 4,096. One key between them raises the max."""
    case = problem([4036], [8], BY_TOKEN, causal=True, window=2110, pow2=False)
    heavy = tuple(index[3000] for index in case.rows[0])
    case.k[heavy] = (case.q[3, :1].sign() * 32).to(case.k.dtype)
    case.options["k_scale"][heavy] = 1 / 8
    with kernels(sms=1):
        together = case.run(kernel="decode", batch_invariant=True)
        alone = last_token_alone(case, 0, 4032, 3).run(kernel="decode", batch_invariant=True)
    case.check(*together)
    assert all(same_bits(own[0], of_all[3]) for own, of_all in zip(alone, together, strict=True))


def test_a_scale_for_each_request_is_applied_alike_in_a_batch_of_one(kernels):
    case = problem([150, 150], 2, BY_TOKEN, layout="dense", pow2=False)
    scales = {name: case.options[name][:, :1] for name in ("k_scale", "v_scale")}
    first = {name: tensor[:1] for name, tensor in {"q": case.q, "k": case.k, "v": case.v, **scales}.items()}
    with kernels(sms=4):
        together, _ = case.replace(**scales).run(batch_invariant=True)
        alone, _ = case.replace(**first).run(batch_invariant=True)
    assert same_bits(alone, together[:1])


def test_a_prompt_on_ragged_keys_and_its_decoding_on_pages(kernels):
    paged = problem([150], [20], BY_TOKEN, causal=True, scales="tensor", pow2=False)
    rows = {name: getattr(paged, name)[paged.rows[0]] for name in ("k", "v")}
    prompt = paged.replace(**rows, block_table=None, seq_lens=None, cu_seqlens_k=indices([0, 150]))
    with kernels(sms=2):
        together, _ = prompt.run(batch_invariant=True)
        alone, _ = last_token_alone(paged, 0, 150, 19).run(batch_invariant=True)
    assert same_bits(alone, together[19:])


@pytest.mark.parametrize("path", [SCALED, FP8, also(SPARSE)], ids=str)
def test_an_mla_token_has_the_same_bits_alone_and_in_a_batch(kernels, path):
    case = path.random([600, 130], heads=24, tokens=3)
    case.q[:, 1] *= 6  # its neighbours make the tile rescale more often
    with kernels(sms=2):
        together = case.run(batch_invariant=True)
    case.check(*together)
    first = case.replace(q=case.q[:1, :1], table=case.table[:1], lengths=indices([598]))
    with kernels(sms=148):
        alone = first.run(batch_invariant=True)
    assert all(same_bits(own, of_all[:1, :1]) for own, of_all in zip(alone, together, strict=True))


def test_the_wide_kernel_is_refused():
    with pytest.raises(ValueError, match="batch_invariant=True was given with kernel='wide'"):
        SCALED.replace(kernel="wide").random([9]).run(batch_invariant=True)
