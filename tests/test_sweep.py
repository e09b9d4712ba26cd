"""The sweep's rule and its exit status, and one short series through the model."""

import pytest

from scripts import sweep


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ({1: 10, 2: 30, 9: 90, 10: 100}, {}),
        ({100: 10, 101: 16}, {(100, 101): 1.6}),
        ({1: 12, 2: 10}, {(1, 2): 1.2}),
        ({1: 12, 2: 11, 3: 10}, {(1, 3): 1.2}),
        ({1: 10, 3: 33, 10: 110}, {(1, 10): 11}),
    ],
    ids=["at the limits", "a step", "less work is slower", "a slow fall", "faster than the work over a decade"],
)
def test_the_rule(times, expected):
    assert sweep.cliffs(times) == pytest.approx(expected)


def test_each_known_cliff_lies_between_points_of_its_series():
    assert all({small, large} <= set(sweep.SERIES[name].sizes) for name, small, large in sweep.KNOWN)


@pytest.mark.parametrize(("beyond", "step", "fails"), [(128, 1.8, False), (128, 2.5, True), (32, 1.8, True)])
def test_a_cliff_fails_the_sweep_unless_it_is_known_and_no_larger(monkeypatch, capsys, beyond, step, fails):
    monkeypatch.setattr("sys.argv", ["sweep", "mla-e4m3"])
    monkeypatch.setattr(sweep.Series, "time", lambda _, size: step if size > beyond else 1)
    if fails:
        with pytest.raises(SystemExit, match=f"mla-e4m3, {beyond} to {beyond + 1}"):
            sweep.main()
    else:
        sweep.main()
    assert f"{beyond} to {beyond + 1}: {step:.2f}×" in capsys.readouterr().out


@pytest.mark.full
def test_glm_has_no_cliff_where_it_stops_splitting_heads():
    times = {tokens: sweep.SERIES["glm-tp8"].time(tokens) for tokens in (128, 129)}
    assert not sweep.cliffs(times)
