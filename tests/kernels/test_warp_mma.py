"""What only the back end on `mma.sync` does. `pytest tests/kernels --arch sm_90a` runs all the other tests on it."""

import pytest
import torch

import ptxcheck
from cute_kernels.runtime.target import BACKEND_SWITCH, Target
from scripts.workloads import WARP_MMA_WORKLOADS
from tests.helpers.accuracy import same_bits
from tests.kernels.attention_cases import E4M3, E5M2, INT8, Attention, problem
from tests.kernels.audit import audit_binary
from tests.kernels.cases import BF16, FP16, GPU, Output, Prolog, also
from tests.kernels.launches import ONLY_IN_PTXCHECK

HOPPER, RTX = "sm_90a", "sm_120a"


def on(*archs):
    """A GPU runs the test once, as whatever it is."""
    return pytest.mark.parametrize("arch", archs[:1] if GPU else archs)


@on(HOPPER)
@pytest.mark.parametrize("exponent", [-60, 60])
def test_bf16_queries_far_outside_fp16s_range(kernels, exponent):
    case = problem([70, 9], 1)
    case = case.replace(q=case.q * 2.0**exponent, softmax_scale=2.0**-exponent * 128**-0.5)
    with kernels(sms=1):
        results = case.run()
    case.check(*results)


@on(HOPPER)
def test_a_huge_channel_or_row_of_q_costs_the_others_no_bits(kernels):
    """The channel meets zeros in K, so it changes no score."""
    case = problem([70], 1)
    case.k.view(torch.uint8)[..., 5] = 0
    spiked = case.q.clone()
    spiked[0, 0, 0, 5] = 2.0**20
    spiked[0, 0, 1] *= 2.0**50
    with kernels(sms=1):
        plain, _ = case.run()
        out, _ = case.replace(q=spiked).run()
    assert same_bits(out[0, 0, [0, 2, 3]], plain[0, 0, [0, 2, 3]])


@on(HOPPER)
def test_with_kernel_prefill_a_rows_bits_depend_on_neither_its_batch_nor_the_gpus_size(kernels):
    case = problem([700, 90], [1, 20], causal=True)
    starts, table, lengths = (case.options[name] for name in ("cu_seqlens_q", "block_table", "seq_lens"))
    alone = case.replace(q=case.q[:1], cu_seqlens_q=starts[:2], block_table=table[:1], seq_lens=lengths[:1])
    with kernels(sms=1):
        together = case.run(kernel="prefill")
    with kernels(sms=5):
        apart = alone.run(kernel="prefill")
    case.check(*together)
    assert all(same_bits(whole[:1], part) for whole, part in zip(together, apart, strict=True))


@on(HOPPER, RTX)
@pytest.mark.parametrize("tokens", [9, 17, also(33), also(49)])
def test_block_scales_at_each_step_of_16_tokens(kernels, tokens):
    case = Output.random((tokens,), heads=3, hidden=200).quantised("blocks")
    with kernels(sms=1):
        result = case.run()
    case.check(result)


@on(RTX)
def test_a_prolog_of_fp8_blocks_whose_heads_are_shared_by_a_cluster(kernels):
    case = Prolog.random((5,), hidden=256, rank=2048, heads=1).quantised(down="blocks", up="blocks")
    with kernels(sms=4) as report:
        results = case.run()
    case.check(*results)
    assert not report or report.launches[1].geometry.cluster[0] > 1


@ONLY_IN_PTXCHECK
def test_the_switch_gives_a_b200_these_kernels(monkeypatch):
    monkeypatch.setenv(BACKEND_SWITCH, "warp_mma")
    attention = problem([70, 9], 1)
    output = Output.random((5,)).quantised("blocks")
    with ptxcheck.checking(sms=1, arch="sm_100a") as report:
        results = attention.run()
        result = output.run()
    attention.check(*results)
    output.check(result)
    code = [launch.binary.ptx.read_text() for launch in report.launches if launch.kernel != "merge_splits"]
    assert len(code) == 3 and all("mma.sync" in ptx and "tcgen05" not in ptx for ptx in code)


def test_a_misspelt_switch_is_an_error(monkeypatch):
    monkeypatch.setenv(BACKEND_SWITCH, "warp")
    with pytest.raises(ValueError, match=f"{BACKEND_SWITCH} is 'warp'; it must be 'warp_mma'"):
        Target("sm_100a", 148)


# The selector alone has no products, and so is not of this back end.
WITH_PRODUCTS = [each for each in WARP_MMA_WORKLOADS if each.arch == HOPPER and "no scorer" not in each.name]


@ONLY_IN_PTXCHECK
@pytest.mark.parametrize("workload", WITH_PRODUCTS, ids=lambda w: w.name)
def test_hopper_keeps_to_an_rtxs_shared_memory_and_holds_two_ctas(workload):
    with ptxcheck.checking(sms=workload.sms, arch=HOPPER, execute=False) as report:
        workload.call()
    launches = [launch.geometry for launch in report.launches if launch.geometry.shared_bytes > 2**16]
    assert launches and all(each.shared_bytes <= 99 * 1024 and each.blocks_per_sm == 2 for each in launches)


@ONLY_IN_PTXCHECK
@pytest.mark.full
@pytest.mark.parametrize(
    ("tokens", "options"),
    [
        (8, {"dim": 256, "kv": INT8, "scales": 128, "scale_dtype": BF16}),
        (8, {"dim": 256, "kv": E4M3, "dtype": FP16, "scales": (64, 128)}),
        (8, {"dim": 512, "value_dim": 256, "kv": INT8, "scales": 128}),
        (8, {"dim": 192, "value_dim": 128, "kv": INT8, "scales": (32, "token")}),
        (1, {"dim": 512, "kv": E5M2, "scales": 128}),
        (1, {"dim": 512, "kv": INT8, "scales": 32, "scale_dtype": BF16}),
    ],
    ids=str,
)
def test_the_formats_that_need_most_registers_do_not_spill_in_half_an_sm(tokens, options):
    case = Attention.random([9], tokens, heads=4, kv_heads=1, index_dtype=torch.int64, **options)
    with ptxcheck.checking(arch=HOPPER, execute=False) as report:
        case.run()
    audit_binary(report.launches[0].binary)
