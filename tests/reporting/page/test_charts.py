import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator import InputError
from orchestrator.reporting.page import charts
from orchestrator.reporting.page.charts import Chart, Line, Series, as_data, read_series, thinned, trend
from orchestrator.storage.paths import StoragePath


@given(st.lists(st.floats(allow_infinity=False), min_size=1, max_size=200), st.integers(5, 60))
def test_the_ends_the_extremes_and_a_gap_are_always_kept(values, max_points):
    values = np.array(values)
    indices = thinned(values, max_points)
    kept = values[indices]
    assert (indices[0], indices[-1]) == (0, len(values) - 1)
    assert len(indices) <= max_points
    assert np.isnan(kept).any() == np.isnan(values).any()
    if not np.isnan(values).all():
        assert (np.nanmin(kept), np.nanmax(kept)) == (np.nanmin(values), np.nanmax(values))


def test_each_lone_spike_and_gap_among_a_million_values_is_kept():
    values = np.random.default_rng(0).normal(size=1_000_000)
    spikes, dips, gaps = (np.arange(start, 1_000_000, 4999) for start in (10, 11, 12))
    values[spikes], values[dips], values[gaps] = 10, -10, np.nan
    assert {*spikes, *dips, *gaps} <= {*thinned(values, 3000)}


def test_the_trend_neither_lags_nor_follows_a_spike_and_keeps_a_gap():
    values = np.arange(1000.0)
    values[500], values[800] = 1e30, np.nan
    np.testing.assert_array_equal(trend(values, np.array([0, 100, 500, 800])), [0, 100, 501, np.nan])


def test_many_long_lines_share_the_pages_points_and_short_ones_keep_all_theirs():
    def line(length):
        return Line("", 0, Series(np.ones((length, 3)), np.random.default_rng(0).normal(size=length)))

    (chart,) = as_data([Chart("", [line(100), *[line(10_000)] * 60])], str)
    counts = [len(one["values"]) for one in chart["lines"]]
    assert counts[0] == 100
    assert 25_000 < sum(counts) <= 50_000


def test_a_metric_that_is_null_is_a_gap_and_one_that_is_absent_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(charts, "_BYTES_AT_A_TIME", 100)
    (path := StoragePath.of(tmp_path / "metrics.jsonl")).write_text(
        '{"step": 1, "examples": 4, "train_loss": 0.5}\n'
        '{"step": 1, "examples": 4, "val_loss": 0.7}\n'
        '{"step": 2, "examples": 8, "seconds": 1.5, "train_loss": null, "noise_scale": 9}\n'
        "\0\0\0\n"
        '{"step": 3, "examples": 12, "train_loss": 0.25}\n'
        '{"step": 4, "examples": 16, "train_loss": 0.1'
    )
    found, damaged = read_series(path)
    assert (set(found), damaged) == ({"train_loss", "val_loss", "noise_scale"}, [4])
    np.testing.assert_array_equal(found["train_loss"].values, [0.5, np.nan, 0.25])
    np.testing.assert_array_equal(found["train_loss"].at, [[1, 4, np.nan], [2, 8, 1.5], [3, 12, np.nan]])
    assert (found["val_loss"].values.tolist(), found["noise_scale"].steps.tolist()) == ([0.7], [2])


@pytest.mark.parametrize("row", ['{"loss": 1}', '{"step": null}', '{"step": 1, "loss": "low"}', "{}"])
def test_a_row_that_no_run_wrote_is_refused(tmp_path, row):
    (path := StoragePath.of(tmp_path / "metrics.jsonl")).write_text(row + "\n")
    with pytest.raises(InputError, match=r"metrics\.jsonl: a row with"):
        read_series(path)
