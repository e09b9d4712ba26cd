"""A bottleneck that is put into a kernel comes out of the model under its own name, and costs what it should."""

import functools
import itertools
import json
from dataclasses import replace

import pytest
import torch

import ptxcheck
from ptxcheck.cost.gpus import B200, H100, RTX_PRO_6000
from ptxcheck.cost.model import POWER
from scripts.speed.calibration import mma_cycles
from tests.checker import handwritten
from tests.cost import probe
from tests.kernels.cases import also

CONSUMER, LOADER = "warps 0-3 add_up", "warp 4 load"
EXPECTED = B200.expected


@functools.cache
def run(launches=1, sample_sms=4, gpu=B200, **options):
    with ptxcheck.modelling(gpu=gpu, sample_sms=sample_sms) as model:
        for _ in range(launches):
            probe.launch(**options)
    return model


def worst_stall(estimate, role):
    return next(iter(estimate.stalls[0][role]))


def test_a_deep_ring_streams_at_the_rate_of_hbm():
    estimate, streaming = run().estimate(), 148 * 24 * probe.TILE_BYTES / 7.2e6
    assert estimate.binds == "HBM"
    assert streaming + EXPECTED.launch_us < estimate.microseconds < streaming + EXPECTED.launch_us + 1.5
    assert sum(estimate.critical_path.values()) == pytest.approx(1)


@pytest.mark.parametrize("gpu, sms, tb_per_s", [(H100, 132, 3.0), (RTX_PRO_6000, 188, 1.57)], ids=["h100", "rtx"])
def test_other_gpus_stream_at_their_own_rate_and_are_labelled(gpu, sms, tb_per_s):
    long, short = (run(gpu=gpu, ctas=sms, tiles=tiles).estimate() for tiles in (24, 12))
    rate = sms * 12 * probe.TILE_BYTES / (long.microseconds - short.microseconds)
    assert rate == pytest.approx(tb_per_s * 1e6, rel=0.01)
    assert (long.binds, long.gpu, long.calibrated) == ("HBM", gpu.name, False)


@pytest.mark.parametrize("gpu, waves", [(H100, 1), (RTX_PRO_6000, 2)], ids=["h100", "rtx"])
def test_two_ctas_of_96_kb_share_an_sm_only_where_they_fit(gpu, waves):
    options = {"gpu": gpu, "stages": 1, "tiles": 12, "shared_source": True}
    one, two = (run(ctas=ctas, **options).estimate().microseconds for ctas in (gpu.chip.sms, gpu.chip.sms + 1))
    assert round((two - gpu.expected.launch_us) / (one - gpu.expected.launch_us)) == waves


def test_a_ring_of_one_stage_waits_for_memory():
    estimate = run(stages=1).estimate()
    assert estimate.binds == "memory latency"
    assert estimate.microseconds > 1.7 * run().estimate().microseconds
    assert "ring.wait()" in worst_stall(estimate, CONSUMER)


def test_a_bank_conflict_binds_the_port_and_backs_up_into_the_loader():
    estimate, port = run(conflicts=True, tiles=12).estimate(), 12 * 4 * probe.LOADS * 32 / EXPECTED.clocks(1)
    assert estimate.binds == worst_stall(estimate, CONSUMER) == "shared-memory port"
    assert port < estimate.microseconds < port + 5
    assert "ring.acquire(" in worst_stall(estimate, LOADER)


def test_what_every_cta_reads_comes_from_hbm_once():
    estimate = run(shared_source=True).estimate()
    assert estimate.utilisation["HBM"] < 0.02
    assert estimate.utilisation["L2"] > 0.5


def test_one_cta_too_many_costs_a_wave():
    """Two CTAs fit on an SM. With one stage each they hardly compete."""
    options = {"stages": 1, "tiles": 12, "shared_source": True}
    full, over = (run(ctas=ctas, **options).estimate().microseconds - EXPECTED.launch_us for ctas in (296, 297))
    assert over > 1.7 * full


def test_a_dependent_launch_sets_up_beside_the_previous_one():
    alone = run(tiles=4).estimate().microseconds
    early, late = (run(2, tiles=4, pdl=pdl).estimate() for pdl in (True, False))
    assert "griddepcontrol_wait" in next(iter(early.stalls[1][LOADER]))
    assert alone + EXPECTED.pdl_handoff_us < early.microseconds < late.microseconds
    assert early.ends_us[0] == pytest.approx(alone, rel=0.02)


@pytest.mark.parametrize("ctas, stages", [(100, 2), also(148, 6), also(148, 1), also(400, 3)])
def test_a_sample_of_four_sms_agrees_with_all_148(ctas, stages):
    sample, whole = (run(sample_sms=sms, ctas=ctas, tiles=5, stages=stages) for sms in (4, 148))
    assert sample.estimate().microseconds == pytest.approx(whole.estimate().microseconds, rel=0.08)
    assert sample.launches[0].counts == whole.launches[0].counts


def clocks_of(*bodies, **options):
    with ptxcheck.modelling() as model:
        for body in bodies:
            handwritten.run(body, session=model, **options)
    return EXPECTED.clocks(model.estimate().microseconds - EXPECTED.launch_us)


@pytest.mark.parametrize("pair", ["{%r0, %r1}", "{%r1, %r0}"])
def test_a_packed_pair_waits_for_the_later_of_its_loads(pair):
    loads = "ld.global.b32 %r0, [%data]; ld.shared.b32 %r1, [%smem];"
    assert clocks_of(f"{loads} mov.b64 %d0, {pair}; @%first st.shared.b64 [%bar], %d0;") > 850


def test_a_division_round_a_loop_pays_its_latency():
    loop = "again: div.u32 %r0, %r0, %t; add.u32 %r1, %r1, 1; setp.lt.u32 %p0, %r1, 20; @%p0 bra again;"
    assert clocks_of(f"mov.u32 %r1, 0; {loop}") > 20 * 100


def test_a_few_written_bytes_do_not_bring_a_whole_tensor_into_l2():
    source = torch.ones(148 * 8, probe.SIDE, probe.SIDE)
    with ptxcheck.modelling() as model:
        handwritten.run("@%first st.global.b32 [%data], %t;", session=model, data=source)
        probe.launch(tiles=8, source=source)
    estimate = model.estimate()
    assert estimate.utilisation["HBM"] * estimate.microseconds == pytest.approx(source.nbytes / 7.2e6, rel=0.02)


@pytest.mark.parametrize("gpu, fetches", [(H100, 2), (RTX_PRO_6000, 1)], ids=["h100", "rtx"])
def test_a_prefetch_that_leads_by_more_than_the_l2_is_fetched_twice(gpu, fetches):
    """The CTAs prefetch 35 or 49 MB in all, and then load it."""
    steps = [f"[%d0+{4096 * i}]" for i in range(64)]
    body = "mov.u32 %r0, %ctaid.x; mad.lo.u32 %r0, %r0, 8192, %t; mad.wide.u32 %d0, %r0, 32, %data;"
    body += "".join(f"prefetch.global.L2 {step};" for step in steps) + "bar.sync 0;"
    body += "".join(f"ld.global.b32 %r1, {step};" for step in steps)
    data = torch.zeros(gpu.chip.sms, 65536)
    geometry = {"grid": (gpu.chip.sms, 1, 1), "block": (128, 1, 1)}
    with ptxcheck.modelling(gpu=gpu) as model:
        handwritten.run(body, session=model, data=data, target=gpu.chip.arch, **geometry)
    assert model.estimate().hbm_bytes == pytest.approx(fetches * data.nbytes)


@pytest.mark.parametrize("between, fetches", [(1, 1), (28, 2)], ids=["kept", "pushed out"])
def test_what_one_launch_prefetches_is_in_l2_for_a_later_one(between, fetches):
    """The launch between them reads 2.4 or 68 MB."""
    body = "mov.u32 %r0, %ctaid.x; mad.lo.u32 %r0, %r0, 512, %t; mad.wide.u32 %d0, %r0, 32, %data;"
    body += "".join(f"prefetch.global.L2 [%d0+{4096 * i}];" for i in range(4))
    source = torch.ones(148, probe.SIDE, probe.SIDE)
    with ptxcheck.modelling() as model:
        handwritten.run(body, session=model, data=source, grid=(148, 1, 1), block=(128, 1, 1))
        probe.launch(tiles=between)
        probe.launch(tiles=1, source=source)
    assert model.estimate().hbm_bytes == pytest.approx((between + fetches) * source.nbytes, rel=0.07 / between)


def test_there_must_be_something_to_model():
    with ptxcheck.modelling() as model, pytest.raises(ValueError, match="nothing has been launched"):
        model.estimate()


def test_an_l2_left_dirty_is_written_back():
    clean, dirty = (run().estimate(replace(EXPECTED, l2_starts_dirty=dirty)).microseconds for dirty in (False, True))
    assert dirty - clean == pytest.approx(8, abs=0.5)


def test_the_clock_falls_from_the_knee_to_the_sustained_rate():
    assert EXPECTED.ghz_at(0) == EXPECTED.ghz_at(EXPECTED.power_knee) == EXPECTED.ghz > EXPECTED.ghz_at(0.5)
    assert EXPECTED.ghz_at(1) * 1e9 * 8192 * 148 == pytest.approx(1.5e15)


def test_power_slows_a_long_run_of_mmas_but_may_spare_a_burst():
    with ptxcheck.modelling() as model:
        mma_cycles.Multiply(1, 128, 256, "SS", length=32, runs=20)(model)
    (sample,) = model.samples
    model.samples = [replace(sample, strata=[replace(sample.strata[0], weight=148)])]  # the same on every SM
    held, burst = model.estimate(EXPECTED), model.estimate(replace(EXPECTED, burst_us=100))
    assert (held.binds, burst.binds) == (POWER, "tensor cores")
    assert 1.4e9 < 148 * 2 * 128 * 256 * 16 * 32 * 20 / held.microseconds < 1.5e9
    assert held.unthrottled_microseconds == pytest.approx(burst.microseconds)


def test_the_ends_of_the_unknowns_bracket_the_estimate():
    hopeful, expected, wary = (
        run(2, tiles=4).estimate(end).microseconds for end in (B200.hopeful, EXPECTED, B200.wary)
    )
    assert hopeful < expected < wary


def test_the_timeline_has_properly_nested_slices_for_each_role(tmp_path):
    estimate = run(2, tiles=4).estimate(timeline=tmp_path / "timeline.json")
    events = json.loads((tmp_path / "timeline.json").read_text())["traceEvents"]
    tracks = {event["args"]["name"] for event in events if event["name"] == "thread_name"}
    assert {f"CTA {place}, {role}" for place in (0, 1) for role in (CONSUMER, LOADER)} < tracks
    slices = [
        (event["tid"], round(1000 * event["ts"]), round(1000 * (event["ts"] + event["dur"])))
        for event in events
        if event["ph"] == "X"
    ]
    assert max(end for *_, end in slices) / 1000 == pytest.approx(estimate.microseconds, abs=0.5)
    for (track, start, end), (other, later_start, later_end) in itertools.combinations(slices, 2):
        assert track != other or not start < later_start < end < later_end
