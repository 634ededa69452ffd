import numpy as np
import pytest

from orchestrator.search.curves import exponent, fit_critical, useful_workers

SIZES = np.array([16, 32, 64, 128, 256])


def test_exact_steps_give_back_their_critical_size():
    fit = fit_critical(SIZES, 50 * (1 + 90 / SIZES))
    assert (fit.size, fit.fewest_steps) == pytest.approx((90, 50), rel=0.02)
    assert fit.low < 90 < fit.high


def test_the_interval_holds_the_truth_at_least_nine_times_in_ten():
    generator = np.random.default_rng(0)
    fits = [fit_critical(SIZES, 50 * (1 + 90 / SIZES) * generator.lognormal(0, 0.25, 5)) for _ in range(150)]
    assert 0.86 <= np.mean([(fit.low or 0) <= 90 <= (fit.high or np.inf) for fit in fits]) <= 0.98


def test_sizes_that_do_not_bracket_it_give_only_a_bound():
    perfect, flat = fit_critical(SIZES, 6400 / SIZES), fit_critical(SIZES, [50] * 5)
    assert (perfect.size, perfect.high, flat.size, flat.low) == (None,) * 4
    assert perfect.low > 256 and flat.high < 16
    assert fit_critical([16, 32], [100, 60]).size is None


def test_the_exponent_is_the_slope_in_logarithms():
    assert exponent(SIZES, 1e-3 * SIZES**0.3) == pytest.approx(0.3)


def test_workers_are_useful_while_they_compute_for_half_of_a_step():
    loads = [8, 16, 32, 64]
    assert useful_workers(1010, loads, [0.050 + 0.001 * load for load in loads]) == 20
    assert useful_workers(1010, loads, [0.050 - 0.00001 * load for load in loads]) == 1
