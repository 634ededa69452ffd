import math

import numpy as np
import pytest

from orchestrator.search.curves import easy_target, evaluation_steps, is_hopeless, steps_to


def falling(steps, speed=1.0):
    return [(step, 1 / math.sqrt(speed * step)) for step in steps]


@pytest.mark.parametrize("crossing", [13, 100, 777, 31_000])
@pytest.mark.parametrize("guess", [0.8, 1, 1.5])
def test_the_steps_to_a_target_do_not_depend_on_where_evaluations_fall(crossing, guess):
    curve = falling(evaluation_steps(guess * crossing, 3 * crossing))
    assert steps_to(curve, 1 / math.sqrt(crossing)) == pytest.approx(crossing, rel=0.01)
    assert len(curve) < 25


def test_one_lucky_evaluation_does_not_reach_the_target():
    assert steps_to([(1, 9), (2, 1), (3, 8), (4, 7), (5, 1)], 2) is None
    assert steps_to([(1, 9), (2, 1), (3, 8), (4, 1)], 2) is not None


def test_noise_near_the_target_does_not_bias_the_count():
    generator, steps = np.random.default_rng(0), evaluation_steps(100, 400)
    curves = [[(step, value * (1 + 0.1 * generator.normal())) for step, value in falling(steps)] for _ in range(300)]
    assert np.mean([steps_to(curve, 0.1) for curve in curves]) == pytest.approx(100, rel=0.03)


@pytest.mark.parametrize(("speed", "is_pruned"), [(1.5, False), (0.5, False), (0.2, True)])
def test_only_a_trial_far_behind_is_hopeless(speed, is_pruned):
    steps = evaluation_steps(100, 125)
    assert is_hopeless(falling(steps[:-3], speed), falling(steps), 0.1) == is_pruned


def test_the_automatic_target_stays_clear_of_a_noisy_plateau():
    generator, steps = np.random.default_rng(1), evaluation_steps(600, 1000)
    plateaus = [[(step, 1 + 5 / step**2 + 0.05 * generator.normal()) for step in steps] for _ in range(50)]
    assert np.mean([easy_target(curve) > 1 for curve in plateaus]) >= 0.85
    assert 1 / math.sqrt(700) <= easy_target(falling(steps)) <= 1 / math.sqrt(550)


def test_the_automatic_target_can_be_reached_however_large_the_values_are():
    curve = [(step, 1000 + value) for step, value in falling(evaluation_steps(600, 1000))]
    assert 500 < steps_to(curve, easy_target(curve)) <= 700
