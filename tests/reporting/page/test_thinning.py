import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.reporting.page.charts import Chart, Line, Series, as_data, thinned, trend


@given(st.lists(st.floats(allow_infinity=False), min_size=1, max_size=200), st.integers(5, 60))
def test_the_ends_the_extremes_and_a_gap_are_always_kept(values, most):
    values = np.array(values)
    places = thinned(values, most)
    kept = values[places]
    assert (places[0], places[-1]) == (0, len(values) - 1)
    assert len(places) <= most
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
