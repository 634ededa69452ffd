import pytest
import torch
from torch.optim.lr_scheduler import MultiStepLR, ReduceLROnPlateau

import orchestrator
from orchestrator import InputError
from tests.support import plain
from tests.support.hooked import SIZE, Fit, OneCycle, mean_loss, start
from tests.support.recipes import OddOptimizer, Scheduled
from tests.support.runs import column, hooked, last_weights, recipe


@pytest.mark.parametrize(
    ("kind", "steps_logged"), [("warm-up", 0), ("one cycle", 0), ("late milestone", 0), ("by hand", 0), ("plateau", 3)]
)
@pytest.mark.parametrize("workers", [1, 2])
def test_a_learning_rate_set_between_steps_is_refused_at_once(ranks, tmp_path, kind, steps_logged, workers):
    with pytest.raises(InputError, match=r"optimizer\.warmup"):
        ranks.train(recipe(tmp_path, "Scheduled", kind=kind), workers)
    assert not steps_logged or len(column(tmp_path, "lr")) == steps_logged
    assert steps_logged or not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.parametrize(
    ("kind", "used", "said"),
    [
        ("in a hook", [0.1 / step for step in range(1, 7)], "within a step"),
        ("constant", [0.03] * 6, "The first has 0.03"),
        ("never stepped", [0.1] * 6, ""),
    ],
)
@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_the_learning_rate_that_is_logged_is_the_one_used(ranks, tmp_path, kind, used, said, as_on_a_gpu):
    ranks.train(recipe(tmp_path, "Scheduled", kind=kind), 2, as_on_a_gpu=as_on_a_gpu)
    assert column(tmp_path, "lr") == used
    assert plain.largest_difference(last_weights(tmp_path), plain.train_recipe(Scheduled(kind))) < 1e-12
    assert said in ranks.notes if said else ranks.notes == ""


def test_an_optimizer_that_chooses_its_own_learning_rate_trains_unless_a_schedule_would_be_ignored(ranks, tmp_path):
    config = recipe(tmp_path, "OddOptimizer", kind="no learning rate")
    with pytest.raises(InputError, match="relative_step=False"):
        ranks.train(config | {"optimizer": {"warmup": "2 steps"}}, 1)
    ranks.train(config, 1)
    assert column(tmp_path, "lr") == [None] * 6
    expected = plain.train_recipe(OddOptimizer("no learning rate"))
    assert plain.largest_difference(last_weights(tmp_path), expected) < 1e-12


def rates_and_weights(scheduler_for, warmup=1):
    model, rates = start(Fit()), []
    scheduler = scheduler_for(optimizer := torch.optim.SGD(model.parameters(), 0.5))
    for step, batch in enumerate(plain.batches(SIZE, 8, 8), 1):
        group = optimizer.param_groups[0]
        peak, group["lr"] = group["lr"], group["lr"] * min(step / warmup, 1)
        rates.append(group["lr"])
        plain.train(model, optimizer, lambda rows: mean_loss(model, rows), [batch])
        group["lr"] = peak
        is_plateau = isinstance(scheduler, ReduceLROnPlateau)
        scheduler.step(*[mean_loss(model, slice(None), "validation").item()] * is_plateau)
    assert len(set(rates[warmup - 1 :])) > 1
    return rates, model.state_dict()


@pytest.mark.parametrize(
    ("settings", "scheduler_for"),
    [
        ({"schedule": "step"}, lambda one: MultiStepLR(one, [4, 6])),
        ({"schedule": "step", "milestones": "1 epoch", "factor": 0.5}, lambda one: MultiStepLR(one, [3], 0.5)),
        ({"schedule": "plateau", "patience": 0, "warmup": "2 steps"}, lambda one: ReduceLROnPlateau(one, patience=0)),
    ],
)
def test_the_configs_schedules_are_torchs_across_a_resume(ranks, tmp_path, settings, scheduler_for):
    sections = {"training": {"duration": "8 steps"}, "evaluation": {"every": "1 step"}}
    ranks.train_in_parts(hooked(tmp_path, "Fit", optimizer=settings | {"lr": 0.5}, **sections), 2, 1, 2, steps=3)
    rates, expected = rates_and_weights(scheduler_for, warmup=2 if "warmup" in settings else 1)
    assert column(tmp_path, "lr") == pytest.approx(rates, abs=1e-15)
    assert plain.largest_difference(last_weights(tmp_path), expected) < 1e-12


def test_an_extension_keeps_what_an_optimizer_counts_in_its_group_and_logs(ranks, tmp_path):
    """Its scheduler gives NumPy's numbers, from the third step on."""
    orchestrator.run(config := hooked(tmp_path / "extended", "CountsSteps"), in_process=True)
    orchestrator.run(config, {"training.duration": "9 steps"}, in_process=True, extend=True)
    assert column(tmp_path / "extended", "train_steps") == list(range(1, 10))
    ranks.train(hooked(tmp_path / "shared", "CountsSteps"), 2)
    assert column(tmp_path / "shared", "train_steps") == list(range(1, 7))


def test_an_extended_run_goes_on_with_the_scheduler_of_the_new_length(tmp_path):
    orchestrator.run(config := hooked(tmp_path, "OneCycle"), in_process=True)
    orchestrator.run(config, {"training.duration": "12 steps"}, in_process=True, extend=True)
    model, rates = start(task := OneCycle()), []
    optimizer, batches = task.optimizer(model, 0.1), list(plain.batches(SIZE, 8, 12))
    for total_steps in (6, 12):
        for group in optimizer.param_groups:
            group.pop("initial_lr", None)
        scheduler = task.scheduler(optimizer, total_steps)
        for step, batch in enumerate(batches[:total_steps]):
            if step >= total_steps - 6:
                rates.append(scheduler.get_last_lr())
                plain.train(model, optimizer, lambda rows: mean_loss(model, rows), [batch])
            scheduler.step()
    assert [*map(list, zip(column(tmp_path, "lr_first"), column(tmp_path, "lr_1"), strict=True))] == rates
    assert plain.largest_difference(last_weights(tmp_path), model.state_dict()) < 1e-12


@pytest.mark.parametrize(
    ("task", "settings", "key"),
    [
        ("OneCycle", {"optimizer.schedule": "cosine"}, "optimizer.schedule"),
        ("Fit", {"optimizer.milestones": ["1 epoch"]}, "optimizer.milestones"),
        ("Fit", {"optimizer.schedule": "step", "optimizer.patience": 1}, "optimizer.patience"),
    ],
)
def test_a_setting_that_would_have_no_effect_is_refused(tmp_path, task, settings, key):
    with pytest.raises(InputError, match=key):
        orchestrator.plan(hooked(tmp_path, task), settings)
