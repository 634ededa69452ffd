from fractions import Fraction

import pytest
import torch
from torch.optim import lr_scheduler

from orchestrator.maths.batching import Batching
from orchestrator.maths.schedules import EveryExamples, LrSchedule


def factors(schedule):
    return [schedule.factor(step) for step in range(1, schedule.total_steps + 1)]


def torchs_rates(scheduler_for, steps):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    scheduler, rates = scheduler_for(optimizer), []
    for _ in range(steps):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return rates


def test_cosine_is_torchs_after_the_warm_up():
    cosine = torchs_rates(lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 16, eta_min=0.1), 16)
    assert factors(LrSchedule("cosine", 20, 4, 16, 0.1)) == pytest.approx([0.25, 0.5, 0.75, 1, *cosine])


@pytest.mark.parametrize(("steps", "warmup"), [(17, 0), (20, 5), (3, 0)])
def test_one_cycle_is_torchs(steps, warmup):
    rise = warmup / steps or 0.3
    expected = torchs_rates(lambda o: lr_scheduler.OneCycleLR(o, 1, steps, pct_start=rise, cycle_momentum=False), steps)
    assert factors(LrSchedule("onecycle", steps, warmup, 0, 0)) == pytest.approx(expected, abs=1e-15)


def test_linear_is_torchs():
    linear = torchs_rates(lambda optimizer: lr_scheduler.LinearLR(optimizer, 1.0, 0.2, total_iters=9), 9)
    assert factors(LrSchedule("linear", 9, 0, 9, 0.2)) == pytest.approx(linear)


def test_wsd_warms_up_holds_and_decays():
    assert factors(LrSchedule("wsd", 9, 2, 4, 0)) == [0.5, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]


def test_an_interval_in_examples_is_due_at_the_first_step_that_reaches_each_multiple():
    interval = EveryExamples(Fraction(15, 2), Batching(10, 4))  # examples seen: 4, 8, 10, 14, 18, 20, 24
    assert [step for step in range(1, 8) if interval.is_due(step)] == [2, 5, 7]
