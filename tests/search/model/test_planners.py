"""The planners and the fit, on landscapes whose best point is known. Nothing trains."""

import math
import random

import pytest
from scipy import stats

from orchestrator.formatting import measured
from orchestrator.search.model.forecast import forecast
from orchestrator.search.model.full_length import FullLength
from orchestrator.search.model.horizons import Horizons, design_horizons
from orchestrator.search.model.results import Gain, Point, Run, lowest_point

RUN = 6400


def played(planner, value_of, parts_noise=0.0):
    for one in planner.rounds():
        for point in one.needed:
            assert point not in planner.results
            value, draw = value_of(point), random.Random(repr(point))
            parts = [value + parts_noise * draw.gauss(0, 1) for _ in range(8)]
            planner.results[point] = [Run(value, point.examples, parts, value)]
    assert planner.left >= 0
    return planner


def valley(point, best=0.01, cliff=math.inf, beyond=math.inf):
    value = 1 + 0.05 * math.log(point.lr / best) ** 2 + 0.1 * math.log2(RUN / point.examples)
    return value if point.lr < cliff else beyond


def tried(lr, value_of, runs=9, sizes=None, **options):
    return played(FullLength(Point(32, lr, RUN), sizes, 1000, 0.5, runs * RUN), value_of, **options)


@pytest.mark.parametrize("start", [1e-4, 3e-4, 1e-3, 4e-3, 0.01, 0.03, 0.1, 1])
@pytest.mark.parametrize("beyond", [math.inf, 3.0], ids=["diverges", "learns nothing"])
def test_nine_runs_end_within_two_percent_of_the_best_from_any_start(start, beyond):
    if (start, beyond) == (1, 3.0):
        start = 0.3  # a rate a tenth of the config's has to learn something
    planner = tried(start, lambda point: valley(point, cliff=0.05, beyond=beyond))
    assert valley(planner.verdict().chosen) < 1.02
    assert planner.own in planner.results


def test_a_rate_too_low_to_move_the_weights_is_searched_on_from():
    planner = tried(1e-6, lambda point: min(valley(point), 3.0), runs=24)
    assert planner.verdict().chosen.lr == 0.01


def test_a_gain_within_the_noise_of_the_validation_set_keeps_the_config():
    assert tried(0.005, valley, parts_noise=0.3).verdict().chosen.lr == 0.005
    assert tried(0.005, valley, parts_noise=0.001).verdict().chosen.lr == 0.01


def test_a_gain_that_another_seed_reverses_keeps_the_config():
    verdict = tried(0.005, lambda point: valley(point, best=0.004 if point.seed else 0.01)).verdict()
    assert (verdict.chosen.lr, verdict.other.lr, len(verdict.own_runs)) == (0.005, 0.01, 2)


def test_a_lucky_run_beyond_rates_that_do_badly_is_not_kept():
    verdict = tried(0.1, lambda p: 1.01 if p.lr == 0.1 else valley(p, cliff=0.02, beyond=2), parts_noise=0.2).verdict()
    assert (verdict.chosen.lr, verdict.is_luck) == (0.01, True)


@pytest.mark.parametrize(
    ("best", "listed", "chosen"), [(8, None, 8), (128, None, 128), (8, [16, 64], 16), (32, [64], 32)]
)
def test_the_batch_size_moves_while_that_helps_but_only_to_listed_sizes(best, listed, chosen):
    def value_of(point):
        return valley(point, best=0.01 * math.sqrt(point.size / 32)) + 0.1 * math.log2(point.size / best) ** 2

    assert tried(0.01, value_of, runs=16, sizes=listed).verdict().chosen.size == chosen


def test_a_smaller_batch_is_not_worth_a_tiny_gain():
    def value_of(point):
        return valley(point, best=0.01 * math.sqrt(point.size / 32)) + 0.002 * math.log2(point.size)

    verdict = tried(0.01, value_of).verdict()
    assert (verdict.chosen.size, verdict.other.size) == (32, 16)


def test_the_noise_of_a_gain_is_the_standard_error_of_the_paired_differences():
    ours, theirs = [1.0, 2.0, 4.0, 3.0], [1.2, 2.1, 4.4, 3.1]
    over_seeds = Gain.of([Run(value, 1) for value in ours], over=[Run(value, 1) for value in theirs])
    over_parts = Gain.of([Run(2.5, 1, ours)], over=[Run(2.7, 1, theirs)])
    for gain in (over_seeds, over_parts):
        assert gain.value / gain.noise == pytest.approx(stats.ttest_rel(theirs, ours).statistic)


def test_the_bottom_of_a_parabola_is_found_and_a_cliff_does_not_deepen_it():
    assert lowest_point((lr, 2 + math.log(lr / 2.4) ** 2) for lr in (1, 2, 5, 10)) == pytest.approx((2.4, 2))
    assert lowest_point([(1, 1.01), (2, 1.0), (5, 100)])[1] >= 0.99


@pytest.mark.parametrize(
    ("value", "noise", "shown"),
    [
        (0.31234, 0.004, "0.312"),
        (0.31234, 0.2, "0.31"),
        (1234.5, 30, "1,230"),
        (-2.34567, 0, "-2.346"),
        (-0.0, 1, "0"),
        (8.5e24, 0, "8.5e+24"),
    ],
)
def test_a_value_has_no_more_digits_than_were_measured(value, noise, shown):
    assert measured(value, noise) == shown


LONG = 15_000_000  # GPT-2's 15B tokens, in examples


def best_rate(examples, size):
    return 2e-3 * (examples / 1e4) ** -0.25 * (size / 32) ** 0.4


def critical_size(examples):
    return 60 * (examples / 1e4) ** 0.45


def law(point, rate=best_rate):
    effective = point.examples / (1 + point.size / critical_size(point.examples))
    return (2.5 + 25 * effective**-0.25) * (1 + 0.01 * math.log(point.lr / rate(point.examples, point.size)) ** 2)


def predicted(own, value_of, seed=0, epochs=1, noise=0.002, listed=None):
    horizons, draw = design_horizons(own, listed, LONG, 0.04 * LONG), random.Random(seed)
    planner = played(Horizons(own, horizons, 0.5, 0.04 * LONG), lambda p: value_of(p) * (1 + draw.gauss(0, noise)))
    return forecast(planner, epochs, listed)


def test_four_percent_of_a_long_run_predict_it_and_the_intervals_hold_the_truth():
    hits, ratios = [], []
    for seed, off in enumerate([0.1, 1, 10] * 7):
        found = predicted(Point(256, off * best_rate(LONG, 256), LONG), law, seed)
        best = Point(found.size, best_rate(LONG, found.size), LONG)
        ratios.append(found.lr / best.lr)
        pairs = (found.best_lr, best.lr), (found.critical_size, critical_size(LONG)), (found.value, law(best))
        hits.append([estimate.low <= truth <= estimate.high for estimate, truth in pairs])
        assert found.critical_size.high < 20 * found.critical_size.low and found.value.high < 1.3 * found.value.low
    assert sum(1 / 2 < ratio < 2 for ratio in ratios) >= 0.9 * len(ratios)
    assert all(sum(column) >= 0.8 * len(hits) for column in zip(*hits, strict=True))


def test_a_batch_far_past_the_critical_size_is_lowered_and_a_good_config_is_kept():
    found = predicted(Point(16_384, 1e-3, LONG), law)
    assert critical_size(LONG) / 20 < found.size < critical_size(LONG) / 2
    found = predicted(own := Point(128, best_rate(LONG, 128), LONG), law)
    assert (found.size, found.lr) == (own.size, own.lr)


def test_trials_of_a_few_hundred_steps_do_not_change_the_batch_size():
    own = Point(64, 1e-3, 48_000)
    found = forecast(played(Horizons(own, design_horizons(own, None, LONG, 1e6), 0.5, 1e6), law), 1, None)
    assert (found.size, found.critical_size, found.value) == (64, None, None)
    assert "750 steps" in found.doubt_of_critical_size
    assert found.rows[-1].critical_batch_size == pytest.approx(critical_size(3000), rel=0.5)


def test_only_a_listed_size_that_was_tried_is_recommended():
    found = predicted(Point(512, 1e-3, LONG), law, listed=[8, 16, 100_000])
    assert (found.size, found.untried_sizes) == (16, [100_000])


def test_a_trend_that_cannot_last_is_not_extrapolated():
    found = predicted(Point(256, 1e-3, LONG), lambda point: law(point, lambda examples, _: 10 / examples))
    assert (found.size, found.lr, found.best_lr, found.value) == (256, 1e-3, None, None)
    assert "too steep" in found.doubt_of_lr


def test_no_loss_is_predicted_from_a_plateau_or_for_many_epochs():
    def plateau(point):
        return 2.4 + 2e3 / point.examples + 0.02 * math.log(point.lr / 1e-3) ** 2

    for found, words in (
        (predicted(Point(256, 1e-3, LONG), plateau), "levels off"),
        (predicted(Point(256, 1e-3, LONG), law, epochs=90), "90 times"),
    ):
        assert found.value is None and found.best_lr and words in found.doubt_of_value
