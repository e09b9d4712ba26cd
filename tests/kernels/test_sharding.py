"""Gloo ranks on loopback, each running the compiled kernels in ptxcheck, give the result of one rank."""

import socket
import subprocess
import sys

import pytest
import torch

from cute_kernels.nn.mla_config import MlaConfig
from cute_kernels.nn.mla_weights import LayerTensors
from examples import sharded_mla
from tests.accuracy import BOUND, assert_rows_within, same_bits
from tests.kernels import sharded_rank
from tests.mla_models import Model

BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def launches(merges):
    return [
        kernel
        for attention in ("mla_wide", "mla_decode", "mla_decode")
        for kernel in ("mla_prolog_down", "mla_prolog_up", attention, *["merge_states"] * merges, "linear", "linear")
    ]


@pytest.mark.parametrize(
    ("ranks", "shardings"),
    [(2, (1, 2)), pytest.param(4, (2, 4), marks=pytest.mark.full)],
    ids=["heads, and then context", "both at once, and a context on four"],
)
def test_every_rank_gets_the_result_of_one(tmp_path, arch, ranks, shardings):
    model = Model()
    arguments = (model.config, model.attention.state_dict(), arch)
    expected, launched = sharded_rank.run(*arguments)  # which also compiles for the ranks
    assert launched == launches(0)

    torch.multiprocessing.spawn(sharded_rank.main, (ranks, shardings, tmp_path, *arguments), ranks)
    for context_ranks in shardings:
        results = [torch.load(tmp_path / f"{context_ranks}-{rank}.pt") for rank in range(ranks)]
        for result, launched in results:
            assert launched == launches(context_ranks - 1)
            assert same_bits(result, results[0][0])
            assert_rows_within(result, expected, BOUND[BF16])


def test_fp8_blocks_are_cut_with_their_heads():
    model = Model()
    tensors = LayerTensors(model.quantise(), "", BF16, torch.device("cpu"))
    config = MlaConfig.parse(model.config)
    (prolog, output), (half_prolog, half_output) = (tensors.pack(config, heads) for heads in (range(4), range(2, 4)))
    assert same_bits(half_prolog.up, prolog.up[2:]) and same_bits(half_prolog.up_scale, prolog.up_scale[6:])
    assert same_bits(half_output.output, output.output[:, 256:])
    assert same_bits(half_output.output_scale, output.output_scale[:, 2:])
    with pytest.raises(ValueError, match=r"q_b_proj\.weight has a scale for each 128 channels"):
        tensors.pack(config, range(1, 2))


@pytest.mark.full
def test_the_example_runs_under_torchrun():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [*torchrun, "--nproc-per-node=2", sharded_mla.__file__, "--context-ranks=2"]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert "1 in 2 pages" in printed and float(printed.split()[-1]) < BOUND[BF16]
