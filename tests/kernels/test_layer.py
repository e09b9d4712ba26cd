"""The demo's layer, from hidden state to hidden state."""

import resource
import subprocess
import sys
import time

import pytest
import torch

from cute_kernels import reference
from examples import deepseek_decode as demo
from tests.accuracy import assert_rows_within, row_errors
from tests.deepseek import Oracle
from tests.kernels.cases import DEVICE, Decode, Output, Prolog


def test_demo_layer_is_as_close_to_hugging_face_as_the_reference_is(kernels):
    oracle = Oracle(demo.HIDDEN, demo.RANK, demo.HEADS)
    layer, plain = demo.Layer(DEVICE, oracle.rotary), demo.Layer("cpu", oracle.rotary)
    oracle.load(*layer.prolog, *layer.output)
    truth = torch.stack([oracle(hidden)[-demo.STEPS :] for hidden in layer.hidden])
    assert pytest.approx(oracle.softmax_scale) == demo.SOFTMAX_SCALE

    for step in range(demo.STEPS):
        tokens = layer.new_tokens(step)
        with kernels(seed=step):
            result = demo.decode_step(layer, tokens)[-1]
        with_fp8_cache = demo.decode_step(plain, plain.new_tokens(step))[-1]  # CPU tensors run the reference
        expected = truth[:, step, None]
        assert_rows_within(result.cpu(), expected, 1.25 * row_errors(with_fp8_cache, expected))

        queries = layer.reference_prolog(tokens.x, tokens.positions)[:2]
        attention, _ = reference.mla_decode(
            *queries, layer.cache, layer.block_table, tokens.seq_lens, softmax_scale=demo.SOFTMAX_SCALE
        )
        assert_rows_within(result, reference.mla_output(attention, *layer.output), 1.5e-2)


@pytest.mark.full
def test_demo_prints_every_kernel():
    printed = subprocess.run([sys.executable, demo.__file__], check=True, capture_output=True, text=True).stdout
    rows = [line.split() for line in printed.splitlines() if line.startswith("mla_") and "µs" not in line]
    assert [row[1] for row in rows] == [
        *("mla_prolog_down", "mla_prolog_up", "mla_decode", "merge_splits", "linear", "linear")
    ]
    assert all(float(row[-1]) < 1e-2 for row in rows)


@pytest.mark.full
def test_layer_at_32_requests_of_128_heads_and_4096_keys(kernels):
    sizes = {"heads": 128, "dtype": torch.float16}
    decode, output = Decode.random([4096] * 32, page=128, **sizes), Output.random((32, 1), hidden=7168, **sizes)
    slots = torch.stack([decode.slots(request, torch.tensor([4095], device=DEVICE)) for request in range(32)])
    prolog = Prolog.random((32, 1), hidden=7168, rank=1536, std=0.02, **sizes)
    prolog = prolog.replace(slots=slots, pools=[], cache=decode.cache)
    started = time.process_time()
    with kernels():
        queries = prolog.run()
        decode = decode.replace(q_nope=queries[0], q_rope=queries[1], scale=1 / 24)
        output.attention, lse = decode.run()
        result = output.run()
    seconds, peak_gib = time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{seconds:.0f} s of CPU time, {peak_gib:.1f} GiB")
    assert seconds < 600 and peak_gib < 8
    prolog.check(*queries)
    decode.check(output.attention, lse)
    output.check(result)


@pytest.mark.full
def test_ten_times_the_keys_take_at_most_twelve_times_as_long(kernels):
    def seconds(keys):
        case, started = Decode.random([keys]), time.process_time()
        with kernels(sms=1):
            case.run()
        return time.process_time() - started

    short, long = (min(seconds(keys) for _ in range(3)) for keys in (2048, 20480))
    print(f"{short:.1f} s and {long:.1f} s")
    assert long <= 12 * short
