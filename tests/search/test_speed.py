"""The search for the quickest way to a target, with its trials in this process."""

import json
import math

import numpy as np
import pytest
from scipy.optimize import curve_fit

import orchestrator
from orchestrator import InputError, TrainingError
from orchestrator.search.pools import OwnProcessPool
from tests.support.bowl import CURVATURES, bowl, expected_steps
from tests.support.runs import hooked, toy
from tests.support.searches import stop_at_trial

SMALL = {"batch_sizes": [16, 32, 64], "target": 1.5, "budget": "100k examples"}


def search(config, *overrides, **options):
    return orchestrator.tune(config, ["tune.goal=speed", *overrides], in_process=True, **options)


def trials(output):
    return json.loads((output / "search/search.json").read_text())["trials"]


def found(result):
    return [(row.global_batch_size, row.lr, row.steps_to_target) for row in result.batch_sizes]


def test_the_critical_batch_size_of_a_noisy_quadratic_is_found_within_a_factor_of_1_5(tmp_path):
    sizes, target = np.array([32, 64, 128, 256, 512, 1024, 2048]), 0.04
    exact = [expected_steps(size, target) for size in sizes]
    (_, critical), _ = curve_fit(lambda size, a, b: np.log(a * (1 + b / size)), sizes, np.log(exact), (50, 100))
    assert sizes[1] < critical < sizes[-2]

    result = search(bowl(tmp_path, tune={"batch_sizes": sizes.tolist(), "target": target, "budget": "5M examples"}))
    assert 1 / 1.5 < result.critical_batch_size / critical < 1.5
    assert all(0.75 < row.steps_to_target / steps < 1.5 for row, steps in zip(result.batch_sizes, exact, strict=True))
    assert {path.name for path in tmp_path.glob("search/*.png")} == {"steps.png", "time.png", "rates.png"}


@pytest.mark.parametrize("guess", [1e-4, 30])
def test_a_first_guess_far_too_low_or_high_is_widened_from(tmp_path, guess):
    result = search(
        bowl(tmp_path, tune={"batch_sizes": [64]}, training={"duration": "300 steps"}), f"optimizer.lr={guess}"
    )
    (row,) = result.batch_sizes
    assert 0.05 < row.lr < 2 and row.is_rate_bracketed
    assert "cannot be estimated" in " ".join(result.conclusions)


def test_best_yaml_keeps_the_runs_length_in_examples_and_runs_from_anywhere(tmp_path, monkeypatch):
    optimizer = {"warmup": "10 steps", "schedule": "cosine", "scale_lr": {"from_batch_size": 32}}
    config = bowl(
        tmp_path, tune=SMALL | {"budget": "200k examples"}, training={"duration": "200 steps"}, optimizer=optimizer
    )
    orchestrator.run(config, in_process=True)  # a search and a run can share a folder
    result = search(config)
    stored = json.loads((tmp_path / "tune.json").read_text())
    assert stored["recommended"] == result.recommended and stored["format_version"] == 1
    assert stored["trials"] == len(trials(tmp_path)) and stored["examples_spent"] <= 200_000

    monkeypatch.chdir("/")
    plan = orchestrator.plan(tmp_path / "best.yaml")
    assert (plan.global_batch_size, plan.lr) == tuple(result.recommended.values())
    assert (plan.total_examples, plan.warmup_steps * plan.global_batch_size) == (6400, 320)
    best = orchestrator.run(tmp_path / "best.yaml", in_process=True)
    assert best.best["val_loss"] < result.target and best.output == str(tmp_path / "best")
    assert orchestrator.run(config, in_process=True).steps == 200


def test_the_schedule_and_the_evaluation_interval_do_not_change_the_answer(tmp_path):
    plain = search(bowl(tmp_path / "a", tune=SMALL))
    sections = {
        "optimizer": {"schedule": "linear"},
        "evaluation": {"every": "7 steps", "early_stopping": {"patience": 1}},
    }
    assert found(search(bowl(tmp_path / "b", tune=SMALL, **sections))) == found(plain)


def test_a_stopped_search_resumes_without_repeating_a_trial_or_reading_the_data_for_each(tmp_path, monkeypatch):
    whole = search(bowl(tmp_path / "whole", tune=SMALL))
    config, calls = bowl(tmp_path / "resumed", {"marks": str(tmp_path / "marks")}, SMALL), stop_at_trial(monkeypatch, 5)
    with pytest.raises(KeyboardInterrupt):
        search(config)
    assert found(search(config)) == found(whole)
    assert [number for number in calls if number] == [1, 2, 3, 4, 5, *range(5, whole.trials + 1)]
    assert (tmp_path / "marks").read_text().count("train") == 6  # by the driver, the probe and the trials, twice
    calls.clear()
    assert found(search(config)) == found(whole) and not calls


def test_the_budget_is_a_cap_and_a_larger_one_goes_on(tmp_path):
    config = bowl(tmp_path, tune=SMALL | {"budget": "4 trials"})
    assert (cut := search(config)).trials == 4 and "budget ran out" in str(cut)
    first = trials(tmp_path)
    assert "budget ran out" not in str(search(config, "tune.budget=auto"))
    assert trials(tmp_path)[:4] == first
    assert 0 < search(bowl(tmp_path / "other", tune=SMALL | {"budget": "6000 examples"})).examples_spent <= 6000


def test_a_target_out_of_reach_gets_no_recommendation(tmp_path):
    result = search(bowl(tmp_path, tune=SMALL | {"target": 1e-9}, training={"duration": "100 steps"}))
    assert (result.recommended, result.critical_batch_size) == (None, None)
    assert [row.steps_to_target for row in result.batch_sizes] == [None] * 3
    assert "an easier tune.target" in " ".join(str(result).split()) and not (tmp_path / "best.yaml").exists()


def test_a_search_from_a_checkpoint_starts_at_its_loss(tmp_path):
    config = bowl(tmp_path, training={"duration": "100 steps"})
    start = orchestrator.run(config, in_process=True).final["val_loss"]
    changes = [f"tune.start_from={tmp_path}", "tune.batch_sizes=[32,64]", "tune.budget=300k examples"]
    result = search(config, *changes, f"tune.target={0.7 * start}")
    assert trials(tmp_path)[0]["ending"]["curve"][0][1] == pytest.approx(start, rel=0.05)
    assert start < CURVATURES.sum() / 20 and all(row.steps_to_target for row in result.batch_sizes)
    assert "holds from 3,200 examples on" in str(result)
    with pytest.raises(InputError, match=r"another training\.seed"):
        search(config, *changes, "training.seed=1", restart=True)
    orchestrator.run(result.best_config, in_process=True)
    again = search(config, f"tune.start_from={tmp_path}/best", "tune.budget=1 trial", restart=True)
    assert again.trials == 1 and trials(tmp_path)[0]["ending"]["curve"][0][1] < CURVATURES.sum() / 20


def test_a_long_run_gets_a_few_percent_and_a_warning_before_anything_trains(tmp_path, capsys, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(OwnProcessPool, "offer", stop)
    config = toy(
        "FixedLength", tmp_path, {"size": 100_000}, training={"duration": "15B tokens", "global_batch_size": 512}
    )
    with pytest.raises(KeyboardInterrupt):
        search(config)
    said = " ".join(capsys.readouterr().out.split())
    assert "tokens (4.0% of the run)" in said and "understates" in said


def test_other_settings_are_refused_and_restart_keeps_the_earlier_search(tmp_path):
    config = bowl(tmp_path, tune=SMALL | {"budget": "2 trials"})
    search(config)
    with pytest.raises(InputError, match=r"tune\.target: 1\.5 there, 2\.0 here"):
        search(config, "tune.target=2")
    earlier = (tmp_path / "tune.json").read_text()
    assert search(config, "tune.target=2", restart=True).target == 2
    assert next(tmp_path.glob("earlier/*/tune.json")).read_text() == earlier


def test_a_task_that_always_fails_ends_the_search_with_its_traceback(tmp_path):
    with pytest.raises(TrainingError, match=r"(?s)Every trial.*bowl\.py.*a typo in the task"):
        search(bowl(tmp_path, {"trouble": "raise"}))
    assert math.isfinite(search(bowl(tmp_path, tune=SMALL | {"budget": "1 trial"})).target)  # it blocks nothing


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("tune.batch_sizes=[16,100000]", "100,000 is more than the 60,000 training examples"),
        ("tune.batch_sizes=[]", "give from 1 to 16 sizes"),
        ("tune.budget=100", "100 what?"),
        ("tune.budget=5 steps", "too few to tell anything"),
        ("tune.start_from=nowhere", "is not a run's folder"),
        ("tune.search=optuna", "how tune.space is sampled"),
        ("optimizer.lr=0", "Give a first guess"),
    ],
)
def test_a_search_that_cannot_work_is_refused_and_leaves_nothing(tmp_path, override, words):
    with pytest.raises(InputError, match=words):
        search(bowl(tmp_path / "out"), override)
    assert not (tmp_path / "out").exists()


def test_a_best_yaml_of_the_users_own_is_not_replaced(tmp_path):
    (tmp_path / "best.yaml").write_text("mine")
    with pytest.raises(InputError, match=r"would replace .*best\.yaml"):
        search(bowl(tmp_path))


def test_the_tasks_scheduler_is_left_out_as_the_configs_schedule_is(tmp_path):
    tune = {"batch_sizes": [4], "budget": "2000 examples"}
    with_one, without = (search(hooked(tmp_path / task, task, tune=tune)) for task in ("Stepped", "Fit"))
    assert found(with_one) == found(without)
